"""`ge.graph`: dtypes, formats, shapes, descs, tensors and the values of attributes."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from gerewrite.compat.handles import Handle, Uncopyable, expect, unwrap, wrap
from gerewrite.dialects.ge import descs
from gerewrite.dialects.ge.attributes import item_kind
from gerewrite.ir import desc as ir
from gerewrite.ir import dims
from gerewrite.ir.tensor import Tensor as StoredTensor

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


def data_type_of(dtype: ir.DType | None) -> DataType:
    """GE's member for a dtype. Until it is inferred, a desc says float."""
    return DT_FLOAT if dtype is None else DataType(descs.api_code(dtype))


def dtype_of(data_type: DataType) -> ir.DType | None:
    """NumPy's dtype, where it has one."""
    return descs.API_DTYPES.get(expect(data_type, DataType, "a data type"))


def format_name(format: Format) -> str:
    """A format as descs name it."""
    return expect(format, Format, "a format").name.removeprefix("FORMAT_")


def format_named(name: str) -> Format:
    """GE's member for the format of a desc, without its sub-format."""
    return Format.__members__.get(f"FORMAT_{name.partition(':')[0]}", Format["FORMAT_RESERVED"])


class Shape(list[int]):
    """Dims, with -1 for an unknown one and `[-2]` for an unknown rank."""

    def __init__(self, dims: Iterable[int] | None = None) -> None:
        super().__init__(expect(dim, int, "a dim") for dim in dims or ())

    def is_unknown_shape(self) -> bool:
        return any(dim < 0 for dim in self)

    def get_shape_size(self) -> int:
        """As in GE, that of a scalar is 0."""
        if self.is_unknown_shape():
            return -1
        return math.prod(self) if self else 0


def dims_of(shape: Iterable[int] | None) -> dims.Shape | None:
    """GE's dims as ours."""
    given = Shape(shape)
    return None if -2 in given else dims.as_shape(given)


class TensorDesc(Handle[ir.TensorDesc], Uncopyable):
    """Holds one of our descs, so that what a pass does not set stays as it was."""

    def __init__(
        self, shape: Iterable[int] | None = None, format: Format = FORMAT_ND, data_type: DataType = DT_FLOAT
    ) -> None:
        self._target = ir.TensorDesc(dtype_of(data_type), dims_of(shape), format_name(format))

    def get_shape(self) -> Shape:
        return Shape(descs.stored_dims(self._target.shape))

    def get_origin_shape(self) -> Shape:
        origin = self._target.origin_shape
        return self.get_shape() if origin is None else Shape(descs.stored_dims(origin))

    def get_format(self) -> Format:
        return format_named(self._target.format or "ND")

    def get_origin_format(self) -> Format:
        origin = self._target.origin_format
        return self.get_format() if origin is None else format_named(origin)

    def get_data_type(self) -> DataType:
        return data_type_of(self._target.dtype)

    def set_shape(self, shape: Iterable[int]) -> Self:
        # GE's -1 has no name, so setting the same dims again must not take the names of ours away.
        given = Shape(shape)
        return self if given == self.get_shape() else self._set(shape=dims_of(given))

    def set_origin_shape(self, shape: Iterable[int]) -> Self:
        return self._set(origin_shape=dims_of(shape))

    def set_format(self, format: Format) -> Self:
        return self._set(format=format_name(format))

    def set_origin_format(self, format: Format) -> Self:
        return self._set(origin_format=format_name(format))

    def set_data_type(self, data_type: DataType) -> Self:
        return self._set(dtype=dtype_of(data_type))

    def _set(self, **changes: object) -> Self:
        self._target = self._target.replace(**changes)
        return self

    shape = property(get_shape)
    origin_shape = property(get_origin_shape)
    data_type = property(get_data_type)
    format = property(get_format)
    origin_format = property(get_origin_format)

    def __repr__(self) -> str:
        return f"TensorDesc({self._target})"


@dataclass
class TensorContent:
    """What a `Tensor` holds. The array is None where a dump has no weights."""

    array: ir.Array | None
    desc: TensorDesc
    placement: Placement = Placement.PLACEMENT_HOST


class Tensor(Handle[TensorContent], Uncopyable):
    """A constant. `data` is a number at rank 0, and else nested lists."""

    def __init__(
        self,
        data: Sequence[object] | None = None,
        file_path: str | None = None,
        data_type: DataType = DT_FLOAT,
        format: Format = FORMAT_ND,
        shape: Iterable[int] | None = None,
        placement: Placement = Placement.PLACEMENT_HOST,
    ) -> None:
        dtype = dtype_of(data_type)
        desc = TensorDesc(shape, format, data_type)
        self._target = TensorContent(None, desc, placement)
        if dtype is None or dtype == np.float64:
            raise RuntimeError(f"a Tensor cannot be of {data_type.name}")
        if data is not None and file_path is not None:
            raise RuntimeError("a Tensor takes data or file_path, not both")
        if file_path is not None:
            flat = np.frombuffer(Path(file_path).read_bytes(), dtype)
        elif data is not None:
            flat = np.array(expect(data, list, "data"), dtype)
        else:
            return
        # Without a shape, one element is a scalar and several are a vector.
        array = flat.reshape(desc.shape if shape is not None or flat.size == 1 else -1)
        self._target.array = array
        desc.set_shape(array.shape)

    def get_data(self) -> Any:
        if self._target.array is None:
            raise RuntimeError("the tensor has no data; a dump has weights only with DUMP_GE_GRAPH=1")
        return self._target.array.tolist()

    def get_tensor_desc(self) -> TensorDesc:
        return wrap(TensorDesc, unwrap(self._target.desc))

    def get_data_type(self) -> DataType:
        return self._target.desc.get_data_type()

    def get_format(self) -> Format:
        return self._target.desc.get_format()

    def get_shape(self) -> Shape:
        return self._target.desc.get_shape()

    def get_placement(self) -> Placement:
        return self._target.placement

    def set_format(self, format: Format) -> Self:
        self._target.desc.set_format(format)
        return self

    def set_data_type(self, data_type: DataType) -> Self:
        """The bytes stay as they are, so only a dtype of the same size keeps them readable."""
        dtype, array = dtype_of(data_type), self._target.array
        if array is not None and dtype is not None and dtype.itemsize == array.itemsize:
            self._target.array = array.view(dtype)
        else:
            self._target.array = None
        self._target.desc.set_data_type(data_type)
        return self

    data = property(get_data)
    data_type = property(get_data_type)
    format = property(get_format)
    shape = property(get_shape)
    placement = property(get_placement)

    def __repr__(self) -> str:
        array = self._target.array
        data = "no data" if array is None else np.array2string(array, separator=", ")
        return f"Tensor({unwrap(self._target.desc)}, {data})"


def tensor_of(array: ir.Array | None, desc: ir.TensorDesc) -> Tensor:
    """One of our constants as GE's `Tensor`."""
    return wrap(Tensor, TensorContent(array, wrap(TensorDesc, desc)))


def to_ge(held: object) -> object:
    """One of our attributes, as GE's calls return it."""
    if isinstance(held, list):
        return [to_ge(item) for item in held]
    if isinstance(held, StoredTensor):
        return tensor_of(held.array(), ir.TensorDesc(held.dtype, held.shape))
    if isinstance(held, bytes):
        return held.decode(errors="replace")
    return data_type_of(held) if isinstance(held, np.dtype) else held


def from_ge(given: object, kind: str | None = None) -> object:
    """An attribute that a pass gives, as we keep it. `kind` is what the operator's prototype expects."""
    if isinstance(given, Tensor) and unwrap(given).array is not None:
        return unwrap(given).array
    if not isinstance(given, list | tuple):
        return _item_from_ge(given, kind)
    # Lists nest only where the prototype says so.
    inner = item_kind(kind)
    convert = _item_from_ge if item_kind(inner) is None else from_ge
    return [convert(item, inner) for item in given]


def _item_from_ge(given: object, kind: str | None) -> object:
    if isinstance(given, DataType):
        dtype = dtype_of(given)
        return int(given) if kind == "i" or dtype is None else dtype
    if isinstance(given, float) or (kind == "f" and isinstance(given, int)):
        return float(np.float32(given))
    if not isinstance(given, str | int):
        raise ValueError(f"an attribute cannot be {given!r:.60}")
    return given.value if isinstance(given, enum.Enum) else given
