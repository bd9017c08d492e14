"""`ge.graph.types`: dtypes, formats and placements, and ours for each."""

from __future__ import annotations

import enum

from gerewrite.compat.handles import expect
from gerewrite.dialects.ge import descs
from gerewrite.ir.desc import DType

_DATA_TYPES = dict(sorted(descs.API_NUMBERS.items(), key=lambda item: item[1]))
_DATA_TYPES["DT_MAX"] = max(_DATA_TYPES.values()) + 1
_FORMATS = {f"FORMAT_{name}": number for number, name in enumerate((*descs.FORMAT_NAMES, "END"))}
_FORMATS["FORMAT_MAX"] = 255

# The members come from the tables that files are read with, where a type checker cannot see them.
DataType = enum.IntEnum("DataType", _DATA_TYPES)  # type: ignore[misc]
Format = enum.IntEnum("Format", _FORMATS)  # type: ignore[misc]
DT_FLOAT, FORMAT_ND = DataType["DT_FLOAT"], Format["FORMAT_ND"]


class Placement(enum.IntEnum):
    """Where a tensor's data is."""

    PLACEMENT_HOST = 0
    PLACEMENT_DEVICE = 1


def data_type_of(dtype: DType | None) -> DataType:
    """GE's member for a dtype. Until it is inferred, a desc says float."""
    return DT_FLOAT if dtype is None else DataType(descs.api_code(dtype))


def dtype_of(data_type: DataType) -> DType | None:
    """NumPy's dtype, where it has one."""
    return descs.API_DTYPES.get(expect(data_type, DataType, "a data type"))


def format_name(format: Format) -> str:
    """A format as descs name it."""
    return expect(format, Format, "a format").name.removeprefix("FORMAT_")


def format_named(name: str) -> Format:
    """GE's member for the format of a desc, without its sub-format."""
    return Format.__members__.get(f"FORMAT_{name.partition(':')[0]}", Format["FORMAT_RESERVED"])
