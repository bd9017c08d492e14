"""Dtypes, formats and tensor descs, between GE's messages and the IR."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.schema import DataType, TensorDescriptor
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import PLAIN_FORMATS, DType, TensorDesc, desc_as_given, other_dtype
from gerewrite.ir.dims import Shape, Symbol, as_dim, is_unknown, unknown_dim
from gerewrite.ir.internals import message_of
from gerewrite.ir.memo import Memo

_NUMPY_NAMES = {
    "FLOAT": "float32", "DOUBLE": "float64", "STRING": "object", "BF16": "bfloat16",
    **{name: name.lower() for name in (
        "FLOAT16", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64", "UINT32", "UINT64", "BOOL",
        "COMPLEX64", "COMPLEX128", "INT4", "FLOAT8_E5M2", "FLOAT8_E4M3FN",
    )},
}  # fmt: skip
# By the numbers of a desc's `dtype` field. Quantised and opaque types have no NumPy dtype.
DTYPES: dict[int, DType] = {
    DataType.values_by_name[f"DT_{name}"].number: np.dtype(dtype) for name, dtype in _NUMPY_NAMES.items()
}
_WIRE = {dtype: code for code, dtype in DTYPES.items()}
# The numbers that attributes use, by those of the `dtype` field.
_API = [28, 0, 1, 2, 4, 6, 7, 3, 9, 8, 10, 12, 11, *range(13, 28), *range(29, 43)]
API_DTYPES = {_API[code]: dtype for code, dtype in DTYPES.items()}
API_NUMBERS: dict[str, int] = {value.name: _API[value.number] for value in DataType.values}

# By number, from 0.
FORMAT_NAMES = (
    "NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0 "
    "FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN "
    "FRACTAL_DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK "
    "HASHTABLE_LOOKUP_LOOKUPS HASHTABLE_LOOKUP_KEYS HASHTABLE_LOOKUP_VALUE HASHTABLE_LOOKUP_OUTPUT "
    "HASHTABLE_LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ FRACTAL_NZ "
    "NCDHW DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G "
    "RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN NYUV NYUV_A NCL FRACTAL_Z_WINO C1HWC0 "
    "FRACTAL_NZ_C0_16 FRACTAL_NZ_C0_32 FRACTAL_NZ_C0_2 FRACTAL_NZ_C0_4 FRACTAL_NZ_C0_8"
).split()
_PLACEMENT = ("size", "weight_size", "reuse_input", "output_tensor", "input_tensor", "reuse_input_index", "data_offset")
_STRING_LIST, _INT_LIST = 1, 2
# GE has no names for sizes, only -1. Those of a model's inputs are kept in this private attribute of their descs.
_SIZE_NAMES = "_gerewrite_size_names"
# Most descs of a file repeat an earlier one. These are by their bytes.
_read_before = Memo()


def wire_code(dtype: DType) -> int:
    """A dtype's number in a desc."""
    if dtype not in _WIRE:
        raise SpellingError(f"GE has no dtype {dtype.name}")
    return _WIRE[dtype]


def api_code(dtype: DType) -> int:
    """A dtype's number in an attribute."""
    return _API[wire_code(dtype)]


def dtype_name(dtype: DType) -> str:
    """A dtype as GE prints it: `DT_FLOAT`."""
    return str(DataType.values_by_number[wire_code(dtype)].name)


def read_desc(stored: bytes, is_source: bool = False) -> TensorDesc:
    """Read a desc. One that shape inference has not reached holds GE's defaults, and reads as unknown.

    Those defaults are float32 and no dims, just as for a real scalar. An origin shape tells the two apart. The desc
    of a constant or of a graph input (`is_source`) is set from the start. Equal descs may be one object.
    """
    known = _read_before.get((stored, is_source))
    if known is None:
        desc = _decode(TensorDescriptor.FromString(stored), is_source)
        is_fixed = not any(map(is_unknown, (*(desc.shape or ()), *(desc.origin_shape or ()))))
        known = _read_before.keep((stored, is_source), (desc, is_fixed))
    like: TensorDesc = known[0]
    if known[1]:
        return like
    shape, origin_shape = like.shape and _renewed(like.shape), like.origin_shape and _renewed(like.origin_shape)
    return desc_as_given(like.dtype, shape, like.format, origin_shape, like.origin_format, message_of(like))


def _renewed(shape: Shape) -> Shape:
    """Each -1 in a file is a size of its own."""
    return tuple([dim if isinstance(dim, int) or not dim.is_unknown else unknown_dim() for dim in shape])


def _decode(proto: Any, is_source: bool) -> TensorDesc:
    attr = proto.attr
    desc = TensorDesc(_source=proto)
    desc.dtype = None if "__tensor_desc_data_type__" in attr else DTYPES.get(proto.dtype)
    desc.format = _format(proto.layout, attr.get("format_for_int"))
    if (origin := attr.get("origin_format")) is not None:
        desc.origin_format = _format(origin.s.decode(errors="replace"), attr.get("origin_format_for_int"))
    flag, origin = attr.get("origin_shape_initialized"), attr.get("origin_shape")
    has_origin_shape = origin is not None if flag is None else flag.b
    if has_origin_shape:
        desc.origin_shape = _shape(() if origin is None else origin.list.i)
    is_scalar = proto.dtype and (is_source or desc.origin_shape is not None)
    if proto.shape.dim or is_scalar:
        desc.shape = _shape(proto.shape.dim)
        if is_source and _SIZE_NAMES in attr:
            desc.shape = _named(desc.shape, attr[_SIZE_NAMES].list.s)
    elif proto.dtype == _WIRE[np.dtype(np.float32)]:
        desc.dtype = None
    return desc


def _format(text: str, number: Any) -> str | None:
    """The number wins over the text, which may also have a sub-format: `FRACTAL_Z:96`."""
    if number is not None and number.i & 0xFF < len(FORMAT_NAMES):
        name = FORMAT_NAMES[number.i & 0xFF]
        if name != text.partition(":")[0]:
            text = name
    return None if text in ("", "RESERVED", "FORMAT_RESERVED") else text


def _shape(dims: Sequence[int]) -> Shape | None:
    return None if -2 in dims else tuple([dim if dim >= 0 else unknown_dim() for dim in dims])


def _named(shape: Shape | None, names: Sequence[bytes]) -> Shape | None:
    """A size that another tool has fixed since stays fixed."""
    if shape is None or len(shape) != len(names):
        return shape
    named = (as_dim(name.decode(errors="replace")) if name else None for name in names)
    return tuple(
        new if is_unknown(old) and isinstance(new, Symbol) else old for old, new in zip(shape, named, strict=True)
    )


def write_size_names(proto: Any, shape: Shape | None) -> None:
    """Keep the names of an input's sizes, which say that two of them are equal."""
    names = [str(dim).encode() if isinstance(dim, Symbol) and not dim.is_unknown else b"" for dim in shape or ()]
    if any(names):
        listed = proto.attr[_SIZE_NAMES].list
        listed.s[:] = names
        listed.val_type = _STRING_LIST
    else:
        proto.attr.pop(_SIZE_NAMES, None)


def stored_dims(shape: Shape | None) -> list[int]:
    """A shape as GE writes it."""
    return [-2] if shape is None else [dim if isinstance(dim, int) else -1 for dim in shape]


def written_key(desc: TensorDesc) -> Hashable:
    """All that `write_desc` reads of a desc. Whoever keeps it must keep the desc too, since it has an `id`."""
    origin_dims = None if desc.origin_shape is None else tuple(stored_dims(desc.origin_shape))
    return (
        id(message_of(desc)),
        desc.dtype,
        tuple(stored_dims(desc.shape)),
        desc.format,
        origin_dims,
        desc.origin_format,
    )


def write_desc(proto: Any, desc: TensorDesc, *, borrowed: bool = False, is_source: bool = False) -> None:
    """Make `proto` state `desc`. What `desc` was read from is the start, and only what differs changes.

    A desc `borrowed` from another port leaves that port's name and place in memory behind.
    """
    if isinstance(message_of(desc), TensorDescriptor):
        old = _decode(message_of(desc), is_source)
        proto.CopyFrom(message_of(desc))
        if borrowed:
            for field in ("name", *_PLACEMENT):
                proto.ClearField(field)
                proto.attr.pop(field, None)
            proto.attr.pop(_SIZE_NAMES, None)
    else:
        old = TensorDesc()
        _write_unknown(proto, desc.format or "ND")
    attr = proto.attr
    if desc.dtype is not None and other_dtype(desc.dtype, old.dtype):
        _write_dtype(proto, desc.dtype, old.dtype)
    if desc.format not in (None, old.format):
        proto.layout = desc.format
        attr.pop("format_for_int", None)
    if desc.origin_format is not None and desc.origin_format != old.origin_format:
        attr["origin_format"].s = desc.origin_format.encode()
        attr.pop("origin_format_for_int", None)
    _write_shapes(proto, desc, old)


def _write_unknown(proto: Any, origin_format: str) -> None:
    """Start a new desc, which claims neither a dtype nor a rank."""
    proto.Clear()
    proto.shape.dim[:] = stored_dims(None)
    proto.layout = "ND"
    proto.has_out_attr = True
    proto.device_type = "NPU"
    proto.attr["origin_format"].s = origin_format.encode()


def _write_dtype(proto: Any, dtype: DType, old: DType | None) -> None:
    # The framework's dtype follows, unless the compiler had made the two differ.
    origin = proto.attr.get("origin_data_type")
    if origin is None or old is None or origin.s.decode() in (dtype_name(old), "DT_UNDEFINED", "RESERVED"):
        proto.attr["origin_data_type"].s = dtype_name(dtype).encode()
    proto.dtype = wire_code(dtype)
    proto.attr.pop("__tensor_desc_data_type__", None)
    proto.ClearField("size")


def _write_shapes(proto: Any, desc: TensorDesc, old: TensorDesc) -> None:
    dims, origin_dims = stored_dims(desc.shape), stored_dims(desc.origin_shape)
    # Beside a dtype, no dims would now read as a scalar.
    gains_dtype = old.dtype is None and desc.dtype is not None and not proto.shape.dim
    is_reshaped = gains_dtype or dims != stored_dims(old.shape)
    if is_reshaped:
        proto.shape.SetInParent()
        proto.shape.dim[:] = dims
        proto.real_dim_cnt = len(desc.shape or ())
        proto.ClearField("size")
        for key in ("shape_range", "origin_shape_range", "value_range"):
            proto.attr.pop(key, None)
    if desc.origin_shape is not None and origin_dims != stored_dims(old.origin_shape):
        _write_origin_shape(proto, origin_dims)
    elif is_reshaped and desc.format in PLAIN_FORMATS:
        _write_origin_shape(proto, dims)


def _write_origin_shape(proto: Any, dims: Sequence[int]) -> None:
    listed = proto.attr["origin_shape"].list
    listed.i[:] = dims
    listed.val_type = _INT_LIST
    proto.attr["origin_shape_initialized"].b = True


def write_unconnected(proto: Any) -> None:
    """Fill the desc of an optional input that is left out."""
    _write_unknown(proto, "ND")
    proto.shape.ClearField("dim")
    proto.layout = "FORMAT_RESERVED"
