"""Steps for QuantizeLinear and DequantizeLinear. What the older operator cannot do is written as arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite.dialects.onnx import schemas
from gerewrite.dialects.onnx.downgrades.calls import FLOAT32, Downgrade, Results, cast, changed, size_along
from gerewrite.dialects.onnx.tensors import DTYPES
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import DType
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import dtype_of, rank_of, shape_of
from gerewrite.ops.algebra import axis_of
from gerewrite.ops.portable import op

_CHANGES = (13, 19, 21, 23, 24, 25, 28)
_IN_A_BYTE = {"int4": np.int8, "int2": np.int8, "uint4": np.uint8, "uint2": np.uint8}


@changed("DequantizeLinear", *_CHANGES)
def _dequantize(call: Downgrade) -> Results | None:
    schema = schemas.require(call.type, call.new)
    for port, value in enumerate(call.inputs):
        is_packed = value is not None and value.is_const and value.dtype.name in _IN_A_BYTE
        if is_packed and value.dtype not in schema.input_types[port][1]:
            call.inputs[port] = call.builder.const(value.const.astype(_IN_A_BYTE[value.dtype.name]))
    x, scale, zero = call.operands(3)
    dtype = DTYPES.get(call.take("output_dtype") or 0) or dtype_of(scale)
    if not _is_native(call, x.dtype):
        steps = cast(x, FLOAT32) if zero is None else cast(x, FLOAT32) - _for_each_element(call, zero)
        return [cast(steps * _for_each_element(call, scale), dtype)]
    if dtype == scale.dtype and dtype in schema.input_types[1][1]:
        return None
    call.inputs[1] = cast(scale, FLOAT32)
    return [cast(call.finished()[0], dtype)]


@changed("QuantizeLinear", *_CHANGES)
def _quantize(call: Downgrade) -> Results | None:
    schema = schemas.require(call.type, call.new)
    x, scale, zero = call.operands(3)
    stated = DTYPES.get(call.get("output_dtype") or 0)
    dtype = (stated or np.dtype(np.uint8)) if zero is None else dtype_of(zero)
    if "saturate" not in schema.kinds:
        call.take("saturate")
    if _is_native(call, dtype) and (zero is not None or stated is None or "output_dtype" in schema.kinds):
        if zero is not None:
            call.take("output_dtype")
        return None
    if dtype.kind not in "iu" or dtype.isbuiltin != 1 or call.get("precision"):
        raise SpellingError(f"at opset {call.new}, QuantizeLinear cannot give {dtype.name} in this way")
    if _is_native(call, dtype) and scale.rank == 0:
        call.take("output_dtype")
        call.inputs = [x, scale, call.builder.const(0, dtype)]
        return None
    steps = op.Round(cast(x, FLOAT32) / _for_each_element(call, scale))
    if zero is not None:
        steps = steps + _for_each_element(call, zero)
    return [cast(op.Clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)]


def _is_per_tensor(parameter: Value) -> bool:
    return parameter.shape in ((), (1,))


def _is_native(call: Downgrade, quantized: DType | None) -> bool:
    """Whether the older operator has this dtype, and scales this fine. If so, an axis without effect is dropped."""
    schema = schemas.require(call.type, call.new)
    if quantized is not None and quantized not in schema.input_types[2][1]:
        return False
    if call.get("block_size"):
        return "block_size" in schema.kinds
    if "axis" not in schema.kinds and _is_per_tensor(call.inputs[1]):
        call.take("axis")
        return True
    return "axis" in schema.kinds


def _for_each_element(call: Downgrade, parameter: Value) -> Any:
    """A scale or a zero point in float32, such that it broadcasts against the input."""
    x = call.inputs[0]
    parameter = cast(parameter, FLOAT32)
    if not shape_of(parameter):
        return parameter
    if _is_per_tensor(parameter):
        return op.Reshape(parameter, [])
    axis = axis_of(call.get("axis"), rank_of(x))
    if block := call.get("block_size"):
        return op.Gather(parameter, op.Range(0, size_along(x, axis), 1) / block, axis=axis)
    return op.Reshape(parameter, [-1] + [1] * (rank_of(x) - 1 - axis))
