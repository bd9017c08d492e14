"""Dtypes, formats and tensor descs, between GE's messages and the IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.schema import DataType, TensorDescriptor
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import PLAIN_FORMATS, DType, TensorDesc, other_dtype
from gerewrite.ir.dims import Shape, unknown_dim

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

FORMATS = {
    0: "NCHW", 1: "NHWC", 2: "ND", 3: "NC1HWC0", 4: "FRACTAL_Z", 12: "NC1HWC0_C04", 13: "FRACTAL_Z_C04",
    14: "CHWN", 16: "HWCN", 27: "NDHWC", 29: "FRACTAL_NZ", 30: "NCDHW", 31: "DHWCN", 32: "NDC1HWC0",
    33: "FRACTAL_Z_3D", 34: "CN", 35: "NC", 36: "DHWNC", 40: "FORMAT_RESERVED", 47: "NCL",
}  # fmt: skip
_PLACEMENT = ("size", "weight_size", "reuse_input", "output_tensor", "input_tensor", "reuse_input_index", "data_offset")
_INT_LIST = 2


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


def read_desc(proto: Any, *, is_source: bool = False) -> TensorDesc:
    """Read a desc. One that shape inference has not reached holds GE's defaults, and reads as unknown.

    A tensor's desc, or that of a graph input (`is_source`), is set from the start.
    """
    attr = proto.attr
    desc = TensorDesc(source=proto)
    desc.dtype = None if "__tensor_desc_data_type__" in attr else DTYPES.get(proto.dtype)
    desc.format = _format(proto.layout, attr.get("format_for_int"))
    if (origin := attr.get("origin_format")) is not None:
        desc.origin_format = _format(origin.s.decode(errors="replace"), attr.get("origin_format_for_int"))
    flag, origin = attr.get("origin_shape_initialized"), attr.get("origin_shape")
    if (origin is not None) if flag is None else flag.b:
        desc.origin_shape = _shape(() if origin is None else origin.list.i)
    if proto.shape.dim or (proto.dtype and (is_source or desc.origin_shape is not None)):
        desc.shape = _shape(proto.shape.dim)
    elif proto.dtype == _WIRE[np.dtype(np.float32)]:
        desc.dtype = None
    return desc


def _format(text: str, number: Any) -> str | None:
    if number is not None and (name := FORMATS.get(number.i & 0xFF)) not in (None, text.partition(":")[0]):
        text = str(name)
    return None if text in ("", "RESERVED", "FORMAT_RESERVED") else text


def _shape(dims: Sequence[int]) -> Shape | None:
    return None if -2 in dims else tuple([dim if dim >= 0 else unknown_dim() for dim in dims])


def stored_dims(shape: Shape | None) -> list[int]:
    """A shape as GE writes it."""
    return [-2] if shape is None else [dim if isinstance(dim, int) else -1 for dim in shape]


def write_desc(proto: Any, desc: TensorDesc, *, borrowed: bool = False, is_source: bool = False) -> None:
    """Make `proto` state `desc`. What `desc` was read from is the start, and only what differs changes.

    A desc `borrowed` from another port leaves that port's place in memory behind.
    """
    if isinstance(desc.source, TensorDescriptor):
        old = read_desc(desc.source, is_source=is_source)
        proto.CopyFrom(desc.source)
        for field in _PLACEMENT if borrowed else ():
            proto.ClearField(field)
            proto.attr.pop(field, None)
    else:
        old = TensorDesc()
        proto.Clear()
        proto.dtype, proto.layout, proto.has_out_attr, proto.device_type = (
            _WIRE[np.dtype(np.float32)],
            "ND",
            True,
            "NPU",
        )
        proto.shape.SetInParent()
        proto.attr["origin_format"].s = (desc.format or "ND").encode()
    attr = proto.attr
    if desc.dtype is not None and other_dtype(desc.dtype, old.dtype):
        origin = attr.get("origin_data_type")
        if (
            origin is None
            or old.dtype is None
            or origin.s.decode() in (dtype_name(old.dtype), "DT_UNDEFINED", "RESERVED")
        ):
            attr["origin_data_type"].s = dtype_name(desc.dtype).encode()
        proto.dtype = wire_code(desc.dtype)
        attr.pop("__tensor_desc_data_type__", None)
        proto.ClearField("size")
    if desc.format not in (None, old.format):
        proto.layout = desc.format
        attr.pop("format_for_int", None)
    if desc.origin_format is not None and desc.origin_format != old.origin_format:
        attr["origin_format"].s = desc.origin_format.encode()
        attr.pop("origin_format_for_int", None)
    _write_shapes(proto, desc, old)


def _write_shapes(proto: Any, desc: TensorDesc, old: TensorDesc) -> None:
    dims, origin = stored_dims(desc.shape), stored_dims(desc.origin_shape)
    reshaped = dims != stored_dims(old.shape) or (old.dtype is None and desc.dtype is not None and not proto.shape.dim)
    if reshaped:
        proto.shape.SetInParent()
        proto.shape.dim[:] = dims
        proto.real_dim_cnt = len(desc.shape or ())
        proto.ClearField("size")
        for key in ("shape_range", "origin_shape_range", "value_range"):
            proto.attr.pop(key, None)
    restated = desc.origin_shape is not None and origin != stored_dims(old.origin_shape)
    if restated or (reshaped and desc.format in PLAIN_FORMATS):
        listed = proto.attr["origin_shape"].list
        listed.i[:], listed.val_type = origin if restated else dims, _INT_LIST
        proto.attr["origin_shape_initialized"].b = True


def write_unconnected(proto: Any) -> None:
    """Fill the desc of an optional input that is left out."""
    proto.Clear()
    proto.shape.SetInParent()
    proto.layout, proto.has_out_attr, proto.device_type = "FORMAT_RESERVED", True, "NPU"
    proto.attr["origin_format"].s = b"ND"
