"""`ge.graph`: the enums, shapes, descs and tensors."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np

from gerewrite.dialects.ge import descs
from gerewrite.ir import desc as ir
from gerewrite.ir.tensor import Tensor as StoredTensor

_DTYPE_NAMES = (
    "FLOAT FLOAT16 INT8 INT32 UINT8 - INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING DUAL_SUB_INT8 DUAL_SUB_UINT8 "
    "COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL VARIANT BF16 UNDEFINED INT4 "
    "UINT1 INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 "
    "FLOAT4_E1M2 HIFLOAT4 MAX"
)
_enum: Any = enum.IntEnum
DataType = _enum("DataType", {f"DT_{name}": k for k, name in enumerate(_DTYPE_NAMES.split()) if name != "-"})
Format = _enum("Format", {f"FORMAT_{name.removeprefix('FORMAT_')}": k for k, name in enumerate(descs.FORMAT_NAMES)})
Placement = _enum("Placement", {"PLACEMENT_HOST": 0, "PLACEMENT_DEVICE": 1})


def expect(argument: Any, kind: Any, name: str) -> Any:
    """GE checks the type of each argument."""
    if not isinstance(argument, kind):
        raise TypeError(f"{name} cannot be {argument!r:.60}")
    return argument


def data_type_of(dtype: ir.DType | None) -> Any:
    """GE's member for a dtype. Until it is inferred, a desc says float."""
    return DataType.DT_FLOAT if dtype is None else DataType(descs.api_code(dtype))


def dtype_of(data_type: Any) -> ir.DType | None:
    """NumPy's dtype, where it has one."""
    return descs.API_DTYPES.get(expect(data_type, DataType, "a data type"))


def format_name(format: Any) -> str:
    """A format as descs spell it."""
    return str(expect(format, Format, "a format").name.removeprefix("FORMAT_"))


class Uncopyable:
    """GE's handles refuse to be copied."""

    def __copy__(self) -> NoReturn:
        raise RuntimeError(f"a {type(self).__name__} cannot be copied")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self.__copy__()


class Shape(list[int]):
    """Dims, with -1 for an unknown one and `[-2]` for an unknown rank."""

    def __init__(self, dims: Iterable[int] | None = None) -> None:
        super().__init__(expect(dim, int, "a dim") for dim in dims or ())

    def is_unknown_shape(self) -> bool:
        return any(dim < 0 for dim in self)

    def get_shape_size(self) -> int:
        return -1 if self.is_unknown_shape() else math.prod(self) if self else 0


def dims_of(shape: Iterable[int] | None) -> Any:
    """GE's dims as ours."""
    dims = Shape(shape)
    return None if -2 in dims else dims


class TensorDesc(Uncopyable):
    """Holds one of our descs, so that what a pass does not set stays as it was."""

    def __init__(
        self, shape: Iterable[int] | None = None, format: Any = Format.FORMAT_ND, data_type: Any = DataType.DT_FLOAT
    ) -> None:
        self._desc = ir.TensorDesc(dtype_of(data_type), dims_of(shape), format_name(format))

    @classmethod
    def _of(cls, desc: ir.TensorDesc) -> Self:
        wrapper = cls()
        wrapper._desc = desc
        return wrapper

    def get_shape(self) -> Shape:
        return Shape(descs.stored_dims(self._desc.shape))

    def get_origin_shape(self) -> Shape:
        return (
            self.get_shape() if self._desc.origin_shape is None else Shape(descs.stored_dims(self._desc.origin_shape))
        )

    def get_format(self) -> Any:
        return Format.__members__.get(f"FORMAT_{(self._desc.format or 'ND').partition(':')[0]}", Format.FORMAT_RESERVED)

    def get_origin_format(self) -> Any:
        return Format.__members__.get(f"FORMAT_{self._desc.origin_format}", self.get_format())

    def get_data_type(self) -> Any:
        return data_type_of(self._desc.dtype)

    def set_shape(self, shape: Iterable[int]) -> Self:
        return self if Shape(shape) == self.get_shape() else self._set(shape=dims_of(shape))

    def set_origin_shape(self, shape: Iterable[int]) -> Self:
        return self._set(origin_shape=dims_of(shape))

    def set_format(self, format: Any) -> Self:
        return self._set(format=format_name(format))

    def set_origin_format(self, format: Any) -> Self:
        return self._set(origin_format=format_name(format))

    def set_data_type(self, data_type: Any) -> Self:
        return self._set(dtype=dtype_of(data_type))

    def _set(self, **changes: Any) -> Self:
        self._desc = self._desc.replace(**changes)
        return self

    shape, origin_shape, data_type = property(get_shape), property(get_origin_shape), property(get_data_type)
    format, origin_format = property(get_format), property(get_origin_format)

    def __repr__(self) -> str:
        return f"TensorDesc({self._desc})"


class Tensor(Uncopyable):
    """A constant. `data` is a number at rank 0, and else nested lists."""

    def __init__(
        self,
        data: list[Any] | None = None,
        file_path: str | None = None,
        data_type: Any = DataType.DT_FLOAT,
        format: Any = Format.FORMAT_ND,
        shape: Iterable[int] | None = None,
        placement: Any = Placement.PLACEMENT_HOST,
    ) -> None:
        dtype, self._desc, self._placement = dtype_of(data_type), TensorDesc(shape, format, data_type), placement
        if dtype is None or data_type is DataType.DT_DOUBLE:
            raise RuntimeError(f"a Tensor cannot be of {data_type.name}")
        if data is not None and file_path is not None:
            raise RuntimeError("a Tensor takes data or file_path, not both")
        self._array: ir.Array | None = None
        if data is not None or file_path is not None:
            flat = (
                np.array(expect(data, list, "data"), dtype)
                if file_path is None
                else np.frombuffer(Path(file_path).read_bytes(), dtype)
            )
            self._array = flat.reshape(self._desc.shape if shape is not None or flat.size == 1 else -1)
            self._desc.set_shape(self._array.shape)

    @classmethod
    def _of(cls, array: ir.Array | None, desc: ir.TensorDesc) -> Self:
        wrapper = cls()
        wrapper._array, wrapper._desc = array, TensorDesc._of(desc)
        return wrapper

    def get_data(self) -> Any:
        if self._array is None:
            raise RuntimeError("the tensor has no data; a dump has weights only with DUMP_GE_GRAPH=1")
        return self._array.tolist()

    def get_tensor_desc(self) -> TensorDesc:
        return TensorDesc._of(self._desc._desc)

    def get_data_type(self) -> Any:
        return self._desc.data_type

    def get_format(self) -> Any:
        return self._desc.format

    def get_shape(self) -> Shape:
        return self._desc.get_shape()

    def get_placement(self) -> Any:
        return self._placement

    def set_format(self, format: Any) -> Self:
        self._desc.set_format(format)
        return self

    def set_data_type(self, data_type: Any) -> Self:
        """The bytes stay as they are, so only a dtype of the same size keeps them readable."""
        dtype, array = dtype_of(data_type), self._array
        self._array = (
            array.view(dtype) if array is not None and dtype is not None and dtype.itemsize == array.itemsize else None
        )
        self._desc.set_data_type(data_type)
        return self

    data, data_type, format = property(get_data), property(get_data_type), property(get_format)
    shape, placement = property(get_shape), property(get_placement)


def to_ge(held: Any) -> Any:
    """One of our attributes, as GE's calls return it."""
    if isinstance(held, list):
        return list(map(to_ge, held))
    if isinstance(held, StoredTensor):
        return Tensor._of(held.array(), ir.TensorDesc(held.dtype, held.shape))
    if isinstance(held, bytes):
        return held.decode(errors="replace")
    return data_type_of(held) if isinstance(held, np.dtype) else held


def from_ge(given: Any, kind: str | None = None, *, is_nested: bool = False) -> Any:
    """An attribute that a pass gives, as we keep it. `kind` is what the operator's prototype expects."""
    if isinstance(given, list | tuple) and not is_nested:
        return [from_ge(item, kind and kind.strip("[]"), is_nested=True) for item in given]
    if isinstance(given, Tensor) and not is_nested and given._array is not None:
        return given._array
    if isinstance(given, DataType):
        return int(given) if kind == "i" or dtype_of(given) is None else dtype_of(given)
    if isinstance(given, float) or (kind == "f" and isinstance(given, int)):
        return float(np.float32(given))
    if not isinstance(given, str | int):
        raise ValueError(f"an attribute cannot be {given!r:.60}")
    return int(given) if isinstance(given, enum.Enum) else given
