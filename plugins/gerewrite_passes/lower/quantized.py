"""Operators on quantised tensors: onnxruntime's as the standard's, and the standard's as arithmetic."""

from __future__ import annotations

import math

import numpy as np

from gerewrite import Context, Operator, Value, decline, op, require
from gerewrite_passes._targets import microsoft
from gerewrite_passes._values import Array
from gerewrite_passes.lower._rules import cast, plus, unfuses, widened
from gerewrite_passes.lower._sizes import dtype_of, fixed_size, shape_of, sliced, unsqueezed


def _stored(value: Value) -> Array:
    if value.const is None:
        decline(f"{value.name!r} is not a constant")
    return value.const


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """The first numbers along the last axis. A byte holds its first in its lowest bits."""
    require(bits in (2, 4, 8), f"numbers of {bits} bits are not handled")
    numbers: Array = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return numbers.reshape(*packed.shape[:-1], -1)[..., :count].astype(np.int16)


def _narrowest(numbers: Array) -> Array:
    """Whole numbers in one byte each, if they fit."""
    narrow = numbers.astype(np.int8)
    return narrow if np.array_equal(narrow, numbers) else numbers


@unfuses(microsoft.MatMulNBits, in_float32=True)
def unfuse_packed_matmul(
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    context: Context,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """Write MatMulNBits as a MatMul. The file keeps a byte for each weight, and the runtime scales it as it loads.

    `accuracy_level` allows a kernel to round the activations, at 4 to int8. This is the node without that.
    """
    blocks = math.ceil(K / block_size)
    require(not weight_prepacked, "its weights are packed for a GPU")
    require(_stored(packed).size * 8 == N * blocks * block_size * bits > 0, "its weights do not have the stated size")
    if accuracy_level == 4:
        context.remark("a runtime may round the activations of these to int8; the result computes them in full")
    is_offset_packed = zero_points is None or zero_points.dtype == np.uint8

    # In this layout the numbers are [block, row in it, column], and there is one scale for each block and column.
    numbers = _unpacked(_stored(packed).reshape(N, blocks, -1), bits, block_size).transpose(1, 2, 0)
    if zero_points is None:
        offsets = np.full((blocks, N), 2 ** (bits - 1), np.int16)
    elif is_offset_packed:
        offsets = _unpacked(_stored(zero_points).reshape(N, -1), bits, blocks).T
    else:
        offsets = np.zeros((blocks, N), np.int16)

    def for_each_row(table: Value) -> Value:
        by_block = op.Transpose(op.Reshape(table, [N, blocks]))
        return unsqueezed(by_block, [1]) if groups is None else op.Gather(by_block, block_of_row)

    block_of_row = np.arange(blocks)[:, None] if groups is None else np.resize(_stored(groups), (blocks, block_size))
    weights = cast(op.Const(value=_narrowest(numbers - offsets[block_of_row])), dtype_of(x))
    if zero_points is not None and not is_offset_packed:
        weights = weights - for_each_row(zero_points)
    matrix = op.Reshape(weights * for_each_row(scales), [blocks * block_size, N])
    return plus(x @ (sliced(matrix, 0, K, 0) if K % block_size else matrix), bias)


@unfuses(microsoft.GatherBlockQuantized)
def unfuse_packed_gather(
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Write GatherBlockQuantized as look-ups of bytes and of their scales."""
    require(table.rank == 2 and gather_axis % 2 == 0 and quantize_axis % 2 == 1, "it is no table with blocks in rows")
    require(dtype_of(table).name in ("uint8", "int4", "uint4"), f"a table of {dtype_of(table).name} is not handled")
    is_packed = table.dtype == np.uint8

    def numbers_in(value: Value, count: int) -> Array:
        return _unpacked(_stored(value), bits, count) if is_packed else _stored(value).astype(np.int16)

    rows, width = fixed_size(table, 0), fixed_size(table, 1) * (8 // bits if is_packed else 1)
    block_of_column = np.arange(width) // block_size
    if zero_points is None:
        numbers = numbers_in(table, width) - 2 ** (bits - 1) * is_packed
    else:
        numbers = numbers_in(table, width) - numbers_in(zero_points, fixed_size(scales, 1))[:, block_of_column]
    # An index beyond the table gives zeros.
    is_within = op.And(op.Greater(indices, -rows - 1), op.Less(indices, rows))
    indices = op.Where(is_within, indices, 0)
    last = len(shape_of(indices))
    factors = op.Gather(op.Gather(scales, indices), block_of_column, axis=last)
    y = cast(op.Gather(_narrowest(numbers), indices), dtype_of(scales)) * factors
    return op.Where(unsqueezed(is_within, [last]), y, 0)


def _along(x: Value, parameter: Value, axis: int) -> Value:
    """A scale or a zero point, which may have an element for each place on an axis of `x`."""
    if shape_of(parameter) in ((), (1,)):
        return op.Reshape(parameter, [])
    rank = len(shape_of(x))
    return unsqueezed(parameter, range(1, rank - axis % rank))


@unfuses(microsoft.DequantizeLinear)
def unfuse_dequantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """Write onnxruntime's DequantizeLinear as the standard's, or as arithmetic where the opset's takes less."""
    if _suits_standard(x, scale, x):
        return _standard(op.onnx.DequantizeLinear, x, scale, zero_point, axis)
    return dequantized(x, scale, zero_point, axis)


def dequantized(x: Value, scale: Value, zero_point: Value | None, axis: int) -> Value:
    """A DequantizeLinear as arithmetic."""
    numbers = cast(x, np.float32)
    if zero_point is not None:
        numbers = numbers - _along(x, cast(zero_point, np.float32), axis)
    return cast(numbers * _along(x, widened(scale), axis), dtype_of(scale))


@unfuses(microsoft.QuantizeLinear)
def unfuse_quantize(x: Value, scale: Value, zero_point: Value, *, axis: int = 1) -> Value:
    """Write onnxruntime's QuantizeLinear as the standard's, or as arithmetic where the opset's takes less."""
    if _suits_standard(x, scale, zero_point):
        return _standard(op.onnx.QuantizeLinear, x, scale, zero_point, axis)
    return quantized(x, scale, zero_point, axis)


def quantized(x: Value, scale: Value, zero_point: Value, axis: int) -> Value:
    """A QuantizeLinear as arithmetic."""
    require(dtype_of(zero_point).kind in "iu", f"this opset has no {dtype_of(zero_point).name}")
    limits = np.iinfo(dtype_of(zero_point))
    numbers = op.Round(widened(x) / _along(x, widened(scale), axis)) + _along(x, cast(zero_point, np.float32), axis)
    return cast(op.Clip(numbers, limits.min, limits.max), dtype_of(zero_point))


def _standard(operator: Operator, x: Value, scale: Value, zero_point: Value | None, axis: int) -> Value:
    y: Value = operator(x, scale, zero_point, **({"axis": axis} if scale.shape else {}))
    return y


def _suits_standard(x: Value, scale: Value, numbers: Value) -> bool:
    opset = x.graph.opset or 0
    is_plain = numbers.dtype in (np.int8, np.uint8) and scale.dtype == np.float32
    return opset >= 21 or (is_plain and opset >= (13 if shape_of(scale) else 10))


@unfuses(microsoft.MatMulIntegerToFloat)
def unfuse_integer_matmul(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Write MatMulIntegerToFloat as a MatMulInteger and its scales."""
    return plus(_scaled_product(a, b, a_scale * b_scale, a_zero_point, b_zero_point), bias)


@unfuses(microsoft.DynamicQuantizeMatMul)
def unfuse_dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    """Write DynamicQuantizeMatMul as a DynamicQuantizeLinear, a MatMulInteger and its scales."""
    numbers, scale, zero_point = op.onnx.DynamicQuantizeLinear(a)
    return plus(_scaled_product(numbers, b, scale * b_scale, zero_point, b_zero_point), bias)


def _scaled_product(a: Value, b: Value, scale: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return cast(cast(op.onnx.MatMulInteger(a, b, a_zero, b_zero), np.float32) * widened(scale), dtype_of(scale))


@unfuses(op.onnx.DequantizeLinear)
def lower_dequantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """Write a DequantizeLinear as a Cast, a Sub and a Mul."""
    return dequantized(x, scale, zero_point, axis)


@unfuses(op.onnx.QuantizeLinear)
def lower_quantize(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """Write a QuantizeLinear as a Div, a Round and a Clip."""
    return quantized(x, scale, zero_point or op.Const(value=np.uint8(0)), axis)


@unfuses(op.onnx.MatMulInteger)
def lower_integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """Write a MatMulInteger as a MatMul of int32."""
    left, right = cast(a, np.int32), cast(b, np.int32)
    if a_zero is not None:
        # A vector has a zero point for each row.
        left = left - unsqueezed(cast(a_zero, np.int32), [1] if len(shape_of(a_zero)) == 1 < len(shape_of(a)) else [])
    return left @ (right if b_zero is None else right - cast(b_zero, np.int32))
