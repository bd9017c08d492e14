"""Casts that can be merged, or folded into what they read."""

from __future__ import annotations

import numpy as np

from gerewrite import Value, is_replaceable, op, require, rule
from gerewrite_passes._values import Array, DType

# The bits of an integer that each floating-point type holds exactly.
_MANTISSA = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


@rule(lambda x, via, to: op.Cast(op.Cast(x, to=via), to=to), shared=True, only=is_replaceable)
def merge_casts(x: Value, via: DType, to: DType) -> Value:
    """Skip a Cast that loses nothing, where another follows."""
    require(x.dtype is not None and _holds(via, x.dtype), "the first Cast may lose something")
    require(_is_plain_number(to), "the result is not a plain number")
    if x.dtype is not None and x.dtype.kind in "iu" and via.kind not in "iu" and to.kind in "iu":
        # From a float, an integer out of range is undefined, where from an integer it wraps.
        require(_holds(to, x.dtype), "the result may overflow")
    return op.Cast(x, to=to)


@rule(lambda x, like, **attrs: op.onnx.CastLike(x, like, **attrs))
def resolve_cast_like(x: Value, like: Value) -> Value:
    """Turn a CastLike into a Cast, which can be folded or merged."""
    # The attributes say how to round to 8 bits or fewer, and so mean nothing for plain numbers.
    require(like.dtype is not None and _is_plain_number(like.dtype), "the dtype is unknown, or not a plain number")
    return op.Cast(x, to=like.dtype)


@rule(lambda shape, value, to: op.Cast(op.ConstantOfShape(shape, value=value), to=to), shared=True, only=is_replaceable)
def fold_cast_into_fill(shape: Value, value: Array, to: DType) -> Value:
    """Fill a tensor in the dtype to which it is then cast."""
    is_native = all(_is_plain_number(dtype) and dtype.name != "bfloat16" for dtype in (value.dtype, to))
    require(is_native, "a dtype is not one that every opset can fill")
    if to.kind in "iu":
        limits = np.iinfo(to)
        require(limits.min <= value.item() <= limits.max, "the number is out of the dtype's range")
    with np.errstate(over="ignore"):
        return op.ConstantOfShape(shape, value=value.astype(to))


def _is_plain_number(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype.name in _MANTISSA


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every number of one dtype is also one of the other."""
    if narrow.kind == "b" or wide == narrow:
        return _is_plain_number(wide)
    if narrow.kind in "iu" and wide.kind in "iu":
        return np.can_cast(narrow, wide)
    if narrow.kind in "iu":
        return 8 * narrow.itemsize <= _MANTISSA.get(wide.name, 0)
    return narrow.name in _MANTISSA and wide.name in _MANTISSA and wide.itemsize > narrow.itemsize
