"""The standard's quantisation, for which atc's importer has no plugin, as arithmetic.

The results stay, but not the speed of integers. For that, quantise with Ascend's own tools.
"""

from __future__ import annotations

import numpy as np

from gerewrite import Value, op
from gerewrite_passes.lower._rules import cast, unfuses
from gerewrite_passes.lower._sizes import shape_of, unsqueezed
from gerewrite_passes.lower.quantized import dequantized, quantized


@unfuses(op.onnx.DequantizeLinear)
def dequantize_by_mul(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """Write a DequantizeLinear as a Cast, a Sub and a Mul."""
    return dequantized(x, scale, zero_point, axis)


@unfuses(op.onnx.QuantizeLinear)
def quantize_by_round(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1) -> Value:
    """Write a QuantizeLinear as a Div, a Round and a Clip."""
    return quantized(x, scale, zero_point or op.Const(value=np.uint8(0)), axis)


@unfuses(op.onnx.MatMulInteger)
def multiply_in_int32(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """Write a MatMulInteger as a MatMul of int32."""
    left, right = cast(a, np.int32), cast(b, np.int32)
    if a_zero is not None:
        # A vector has a zero point for each row.
        left = left - unsqueezed(cast(a_zero, np.int32), [1] if len(shape_of(a_zero)) == 1 < len(shape_of(a)) else [])
    return left @ (right if b_zero is None else right - cast(b_zero, np.int32))


RULES = [dequantize_by_mul, quantize_by_round, multiply_in_int32]
