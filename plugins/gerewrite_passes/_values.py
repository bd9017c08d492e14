"""What the built-in passes ask of values: their dtypes, sizes and constant elements."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gerewrite import (
    Application,
    Operator,
    Symbol,
    Value,
    as_scalar,
    call_of,
    has_one_reader,
    is_float,
    one_of,
    op,
    require,
    size_in_bytes,
)

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Attrs: TypeAlias = dict[str, Any]
Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]
# A rewrite may add this many bytes of constants for each node that it removes.
SLACK_BYTES = 1024


def made_by(value: Value | None, *operators: Operator) -> Application | None:
    """The call that makes a value, if it is of one of these portable operators."""
    call = call_of(value)
    return call if call is not None and call.op in operators else None


def is_single_or_half(value: Value) -> bool:
    """Whether its dtype is a floating-point one of 16 or 32 bits, which is all that most fused kernels take."""
    return is_float(value) and value.dtype is not None and value.dtype.itemsize <= 4


def with_rank(shape: Shape, rank: int) -> Shape:
    """A shape as broadcasting reads it, with ones in front."""
    return (1,) * (rank - len(shape)) + shape


def is_own_weight(value: Value | None) -> bool:
    """Whether a changed copy of a constant takes its place, or is too small to matter."""
    if value is None or not value.is_const:
        return False
    return has_one_reader(value) or (size_in_bytes(value) or 0) <= 4 * SLACK_BYTES


def rounded(array: Array, dtype: DTypeLike | None) -> Array:
    """Computed weights in their own dtype. Declines if that dtype cannot hold them."""
    with np.errstate(all="ignore"):
        result: Array = np.asarray(array).astype(dtype)
        error = abs(result.astype(np.float64) - array)
    require(np.isfinite(error).all(), "a folded weight would not be finite")
    if result.dtype == np.float16 and result.size:
        # Below 1e-4 float16 starts to lose digits. That matters where all the weights of a row are so small.
        rows = len(array) if array.ndim > 1 else 1
        largest = abs(array).reshape(rows, -1).max(1)
        require(((largest == 0) | (largest > 1e-4)).all(), "folded weights would underflow")
    return result


def least_of(value: Value) -> float:
    """The most negative finite number of its floating-point dtype."""
    return float(ml_dtypes.finfo(value.dtype).min)  # type: ignore[no-untyped-call]


def unscaled(value: Value) -> tuple[Value, float] | None:
    """If the value is another times or over a constant number: that other, and the factor."""
    call = made_by(value, op.Mul, op.Div)
    if call is None:
        return None
    x, number = call.inputs
    if call.op is op.Mul and as_scalar(number) is None:
        x, number = number, x
    factor = as_scalar(number)
    if not factor or not math.isfinite(factor) or x.rank != value.rank:
        return None
    return x, factor if call.op is op.Mul else 1 / factor


def any_reshape(x: Value, target: Value) -> Value:
    """The pattern of a Reshape, with or without `allowzero`."""
    return one_of(op.Reshape(x, target), op.Reshape(x, target, allowzero=1))
