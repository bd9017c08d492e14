"""Other ways to compute products, reductions, running sums and normalisations."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite import Value, as_ints, as_scalar, decline, is_float, named, one_of, op, require, require_finite
from gerewrite_passes._values import least_of
from gerewrite_passes.lower._rules import cast, lowers, unfuses, widened
from gerewrite_passes.lower._sizes import (
    dtype_of,
    fixed_size,
    one_if_equal,
    positions,
    product,
    reshaped,
    shape_of,
    size_of,
    sizes_of,
    sliced,
    transposed,
    unsqueezed,
    vector,
)


@lowers(lambda a, b, c=None, **attrs: op.Gemm(a, b, c, **attrs))
def lower_gemm(a: Value, b: Value, c: Value | None, attrs: dict[str, Any]) -> Value:
    """Write a Gemm as a MatMul and an Add. With a `beta` of 0, not even a NaN in the addend counts."""
    alpha, beta = attrs["alpha"], attrs["beta"]
    dtype = dtype_of(a)
    if alpha != 1:
        # The product may be beyond float16 until it is scaled.
        a, b, c = widened(a), widened(b), c and widened(c)
    y = (op.Transpose(a) if attrs["transA"] else a) @ (op.Transpose(b) if attrs["transB"] else b)
    y = y if alpha == 1 else y * alpha
    return cast(y if c is None or not beta else y + (c if beta == 1 else c * beta), dtype)


@lowers(lambda x, matrix: x @ matrix)
def lower_matmul_by_gemm(x: Value, matrix: Value) -> Value:
    """Write a MatMul with a matrix as a Gemm."""
    require(is_float(x) and matrix.rank == 2 and x.rank, "its second operand is no matrix of floats")
    *leading, depth = sizes_of(x)
    return reshaped(op.Gemm(reshaped(x, [product(leading), depth]), matrix), [*leading, size_of(matrix, 1)])


def _reduced_axes(x: Value, attrs: dict[str, Any]) -> list[int]:
    rank = len(shape_of(x))
    require(attrs["axes"], "it reduces no axis")
    return sorted(axis % rank for axis in attrs["axes"])


@lowers(lambda x, **attrs: op.ReduceMean(x, **attrs))
def lower_mean_by_sum(x: Value, attrs: dict[str, Any]) -> Value:
    """Write a ReduceMean as a ReduceSum. Runtimes differ on the mean of nothing, and onnxruntime gives 0."""
    require(is_float(x), "its operand does not hold floats")
    total = op.ReduceSum(widened(x), **attrs)
    count = product(size_of(x, axis) for axis in _reduced_axes(x, attrs))
    if isinstance(count, int):
        return cast(total / max(count, 1), dtype_of(x))
    return cast(total / cast(op.Reshape(count + one_if_equal(count, 0), []), dtype_of(total)), dtype_of(x))


@lowers(lambda x, **attrs: op.ReduceSum(x, **attrs))
def lower_sum_by_matmul(x: Value, attrs: dict[str, Any]) -> Value:
    """Write a ReduceSum as a product with ones, for each axis."""
    axes, y = _reduced_axes(x, attrs), widened(x)
    for axis in axes:
        ones = op.ConstantOfShape(vector(size_of(x, axis), 1), value=np.ones(1, y.dtype))
        y = _swapped_with_last(_swapped_with_last(y, axis) @ ones, axis)
    return cast(y if attrs["keepdims"] else op.Squeeze(y, axes=axes), dtype_of(x))


@lowers(lambda x, **attrs: op.ReduceSum(x, **attrs))
def lower_sum_by_mean(x: Value, attrs: dict[str, Any]) -> Value:
    """Write a ReduceSum over fixed axes as a ReduceMean."""
    require(is_float(x), "its operand does not hold floats")
    count = product(fixed_size(x, axis) for axis in _reduced_axes(x, attrs))
    require(count, "it sums nothing")
    return cast(op.ReduceMean(widened(x), **attrs) * count, dtype_of(x))


@lowers(lambda x, **attrs: op.ReduceL2(x, **attrs))
def lower_reduce_l2(x: Value, attrs: dict[str, Any]) -> Value:
    """Write a ReduceL2 as the root of a sum of squares."""
    require(is_float(x), "its operand does not hold floats")
    wide = widened(x)
    return cast(op.Sqrt(op.ReduceSum(wide * wide, **attrs)), dtype_of(x))


def _axes_of_reduction(x: Value, operand: Value | None, attribute: list[int] | None, may_be_none: int) -> list[int]:
    """For a reduction of floats that has no portable form. Its axes are an operand from opset 18 on."""
    require(is_float(x), "its operand does not hold floats")
    axes = as_ints(operand.elements) if operand else attribute or []
    if axes is None:
        decline("its axes are not constant")
    return _reduced_axes(x, {"axes": axes if axes or may_be_none else range(len(shape_of(x)))})


@unfuses(op.onnx.ReduceLogSum, in_float32=True)
def lower_log_sum(
    x: Value, along: Value | None = None, *, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    """Write a ReduceLogSum as the Log of a sum, which may be beyond float16."""
    return op.Log(op.ReduceSum(x, axes=_axes_of_reduction(x, along, axes, noop_with_empty_axes), keepdims=keepdims))


@unfuses(op.onnx.ReduceLogSumExp, in_float32=True)
def lower_log_sum_exp(
    x: Value, along: Value | None = None, *, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    """Write a ReduceLogSumExp with an Exp that cannot overflow. The shift is finite, since inf - inf is NaN."""
    axes = _axes_of_reduction(x, along, axes, noop_with_empty_axes)
    shift = op.Clip(op.ReduceMax(x, axes=axes), least_of(x), -least_of(x))
    y = op.Log(op.ReduceSum(op.Exp(x - shift), axes=axes)) + shift
    return y if keepdims else op.Squeeze(y, axes=axes)


@lowers(lambda x, **attrs: op.ReduceMin(x, **attrs))
def lower_reduce_min(x: Value, attrs: dict[str, Any]) -> Value:
    """Write a ReduceMin as a ReduceMax."""
    require(is_float(x), "its operand does not hold floats")
    return -op.ReduceMax(-x, **attrs)


@lowers(lambda x: one_of(named("mean", op.GlobalAveragePool(x)), op.GlobalMaxPool(x)))
def lower_global_pool_by_reduction(x: Value, mean: Value | None) -> Value:
    """Write a global pool as a reduction."""
    return (op.ReduceMean if mean else op.ReduceMax)(x, axes=list(range(2, len(shape_of(x)))))


@lowers(lambda x: one_of(named("mean", op.GlobalAveragePool(x)), op.GlobalMaxPool(x)))
def lower_global_pool_by_window(x: Value, mean: Value | None) -> Value:
    """Write a global pool as a pool with one window."""
    kernel = [fixed_size(x, axis) for axis in range(2, len(shape_of(x)))]
    return (op.AveragePool if mean else op.MaxPool)(x, kernel_shape=kernel)


@lowers(lambda x, axis: one_of(named("shares", op.Softmax(x, axis=axis)), op.LogSoftmax(x, axis=axis)))
def lower_softmax(x: Value, axis: int, shares: Value | None) -> Value:
    """Write a Softmax or a LogSoftmax with an Exp that cannot overflow."""
    wide, axes = widened(x), [axis % len(shape_of(x))]
    shifted = wide - op.ReduceMax(wide, axes=axes)
    powers = op.Exp(shifted)
    total = op.ReduceSum(powers, axes=axes)
    return cast(powers / total if shares else shifted - op.Log(total), dtype_of(x))


def _per_channel(x: Value, vector: Value) -> Value:
    return unsqueezed(vector, range(1, len(shape_of(x)) - 1))


@lowers(lambda x, gain, bias, mean, variance, e: op.BatchNormalization(x, gain, bias, mean, variance, epsilon=e))
def lower_batch_norm(x: Value, gain: Value, bias: Value, mean: Value, variance: Value, e: float) -> Value:
    """Write a BatchNormalization as a Mul and an Add."""
    wide = widened(x)
    gain, bias, mean, variance = (cast(each, dtype_of(wide)) for each in (gain, bias, mean, variance))
    factor = gain / op.Sqrt(variance + e)
    return cast(wide * _per_channel(x, factor) + _per_channel(x, bias - mean * factor), dtype_of(x))


@lowers(lambda x, gain, bias, epsilon: op.InstanceNormalization(x, gain, bias, epsilon=epsilon))
def lower_instance_norm(x: Value, gain: Value, bias: Value, epsilon: float) -> Value:
    """Write an InstanceNormalization with two means."""
    normal = _standardized(widened(x), epsilon)
    return cast(normal * _per_channel(x, widened(gain)) + _per_channel(x, widened(bias)), dtype_of(x))


@unfuses(op.onnx.GroupNormalization, in_float32=True)
def lower_group_norm(
    x: Value, gain: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Write a GroupNormalization with two means. Before opset 21, its gain and its bias are for each group."""
    batch, channels, *image = sizes = sizes_of(x)
    members = channels // num_groups if isinstance(channels, int) else channels / num_groups
    normal = _standardized(reshaped(x, [batch, num_groups, product([members, *image])]), epsilon)
    if (x.graph.opset or 0) < 21:
        return reshaped(normal * _per_channel(normal, gain) + _per_channel(normal, bias), sizes)
    return reshaped(normal, sizes) * _per_channel(x, gain) + _per_channel(x, bias)


def _standardized(x: Value, epsilon: float) -> Value:
    """Over all axes after the channels."""
    axes = list(range(2, len(shape_of(x))))
    centred = x - op.ReduceMean(x, axes=axes)
    return centred / op.Sqrt(op.ReduceMean(centred * centred, axes=axes) + epsilon)


def _swapped_with_last(x: Value, axis: int) -> Value:
    perm = list(range(len(shape_of(x))))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return transposed(x, perm)


def _cum_sum(x: Value, along: Value, exclusive: int, reverse: int) -> Value:
    return op.CumSum(x, along, exclusive=exclusive, reverse=reverse)


def _axis_in(along: Value, x: Value) -> int:
    axis = as_scalar(along)
    if axis is None or not shape_of(x):
        decline("its axis is not constant")
    return int(axis) % len(shape_of(x))


@lowers(_cum_sum)
def lower_cum_sum_by_shifts(x: Value, along: Value, exclusive: int, reverse: int) -> Value:
    """Write a CumSum as Adds of the tensor to itself, moved by 1, 2, 4 and so on."""
    axis = _axis_in(along, x)
    length, rank = fixed_size(x, axis), len(shape_of(x))
    require(length, "its axis is empty")

    def moved(y: Value, distance: int) -> Value:
        pads = [distance if place == axis + rank * reverse else 0 for place in range(2 * rank)]
        return sliced(op.Pad(y, pads), distance * reverse, length + distance * reverse, axis)

    y = moved(widened(x), 1) if exclusive else widened(x)
    for step in range((length - 1).bit_length()):
        y = y + moved(y, 2**step)
    return cast(y, dtype_of(x))


def _triangle(x: Value, axis: int, exclusive: int, reverse: int) -> Value:
    """Whether the element of each row is a part of the sum of each column."""
    places = positions(size_of(x, axis))
    ahead = places - unsqueezed(places, [1])
    return op.Less(ahead, 1 - exclusive) if reverse else op.Greater(ahead, exclusive - 1)


@lowers(_cum_sum)
def lower_cum_sum_by_matmul(x: Value, along: Value, exclusive: int, reverse: int) -> Value:
    """Write a CumSum as a product with a triangle of ones."""
    axis = _axis_in(along, x)
    require_finite(x, "a NaN or an infinity would reach the sums before it")
    triangle = cast(_triangle(x, axis, exclusive, reverse), dtype_of(x))
    return _swapped_with_last(_swapped_with_last(x, axis) @ triangle, axis)


@lowers(_cum_sum)
def lower_cum_sum_by_where(x: Value, along: Value, exclusive: int, reverse: int) -> Value:
    """Write a CumSum as a sum over a masked copy for each place. That is right for any values and any length."""
    axis, rank = _axis_in(along, x), len(shape_of(x))
    triangle = unsqueezed(_triangle(x, axis, exclusive, reverse), range(2, rank - axis + 1))
    return op.ReduceSum(op.Where(triangle, unsqueezed(x, [axis + 1]), 0), axes=[axis], keepdims=0)
