"""What the built-in passes ask of values: their dtypes, sizes and constant elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gerewrite import Application, Symbol, Value, has_one_reader, op, require

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Attrs: TypeAlias = dict[str, Any]
Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]
# A rewrite may add this many bytes of constants for each node that it removes.
SLACK_BYTES = 1024
# Runtimes choose their integer kernels by these nodes, so they are neither folded nor merged.
QUANTIZERS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})


def call_of(value: Value | None) -> Application | None:
    """The portable operator that makes a value, with its operands and attributes."""
    return None if value is None or value.producer is None else value.producer.portable()


def require_one_reader(value: Value) -> None:
    """Decline if a value that the rewrite should save would still have to be computed."""
    require(has_one_reader(value), f"{value.name!r} has other readers")


def is_float(value: Value) -> bool:
    """Whether its dtype is a floating-point one of at least 16 bits."""
    return value.dtype is not None and (value.dtype.kind == "f" or value.dtype.name == "bfloat16")


def is_single_or_half(value: Value) -> bool:
    """Whether its dtype is a floating-point one of 16 or 32 bits, which is all that most fused kernels take."""
    return is_float(value) and value.dtype is not None and value.dtype.itemsize <= 4


def is_positive(dim: Dim) -> bool:
    """Whether a size is certainly not 0."""
    return dim.is_positive if isinstance(dim, Symbol) else dim > 0


def fixed(dims: Sequence[Dim | None] | None) -> list[int] | None:
    """A shape or some elements, if all are numbers."""
    numbers = [dim for dim in dims or () if isinstance(dim, int)]
    return numbers if dims is not None and len(numbers) == len(dims) else None


def with_rank(shape: Shape, rank: int) -> Shape:
    """A shape as broadcasting reads it, with ones in front."""
    return (1,) * (rank - len(shape)) + shape


def size_in_bytes(value: Value) -> int | None:
    """The size of a tensor whose type is fixed."""
    shape = fixed(value.shape)
    return None if shape is None or value.dtype is None else math.prod(shape) * value.dtype.itemsize


def scalar(value: Value | None) -> float | None:
    """The number that a constant of one element holds, or None."""
    if value is None or not value.is_const or any(dim != 1 for dim in value.shape or ()) or value.const is None:
        return None
    number: float = value.const.item()
    return number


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
    call = call_of(value)
    if call is None or call.op not in (op.Mul, op.Div):
        return None
    x, number = call.inputs
    if call.op is op.Mul and scalar(number) is None:
        x, number = number, x
    factor = scalar(number)
    if not factor or not math.isfinite(factor) or x.rank != value.rank:
        return None
    return x, factor if call.op is op.Mul else 1 / factor
