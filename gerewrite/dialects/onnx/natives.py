"""The declarations of the standard's operators that are not portable.

One has a shape function where ONNX's own inference is wrong or says too little. That takes a well-formed node, its
attributes with their defaults, and the facts of each port, and gives a shape for each output. Under the name of a
portable operator, it serves the nodes that are no instance of that one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gerewrite.dialects.onnx.ambiguities import are_odd_axes, is_window_ambiguous
from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, unknown_dim
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ops import OPERATORS, costs
from gerewrite.ops.algebra import integers, unknown_shape
from gerewrite.ops.calls import infer_call, with_scales
from gerewrite.ops.declaration import NATIVES, ONNX, declare, declared_behavior

Attrs = Mapping[str, Any]

declare("Acosh Asin Asinh Atanh BitwiseAnd BitwiseOr BitwiseXor", Trait.ELEMENTWISE, native=ONNX)
declare("Acos", Trait.ELEMENTWISE | Trait.IGNORES_ZERO_SIGN, native=ONNX)
declare("Sinh", Trait.ELEMENTWISE | Trait.EXPONENTIAL, native=ONNX)
declare(
    "Cosh", Trait.ELEMENTWISE | Trait.EXPONENTIAL | Trait.IGNORES_ZERO_SIGN, native=ONNX, result_range=(0, math.inf)
)
declare("Celu Selu", Trait.ELEMENTWISE | Trait.SATURATES, native=ONNX)
declare("Shrink ThresholdedRelu", Trait.ELEMENTWISE | Trait.THRESHOLD, native=ONNX)
declare("Xor", Trait.EXACT, native=ONNX)
declare("CastLike", Trait.CASTS, native=ONNX)
declare("BitCast", native=ONNX, signed_zero_ports=(0,))
declare("Constant", Trait.OWN_DTYPE, native=ONNX)
declare("DequantizeLinear DynamicQuantizeLinear", Trait.QUANTIZES, native=ONNX)
declare("QuantizeLinear", Trait.QUANTIZES | Trait.NAN_UNSPECIFIED, native=ONNX, scale_port=1)
declare("Hardmax", Trait.NAN_UNSPECIFIED, native=ONNX)
declare("Compress Unique", Trait.SIZED_BY_VALUES, native=ONNX)
declare("Scatter", Trait.KEEPS_MAGNITUDE, native=ONNX)
declare("DeformConv", native=ONNX, kernel_port=1, macs=costs.conv)
declare("MatMulInteger", native=ONNX, macs=costs.matmul)
declare("QLinearMatMul", native=ONNX, scale_port=6, macs=costs.matmul)
declare("GroupedMatMul", native=ONNX, macs=costs.matmul)
declare("CausalConvWithState", native=ONNX, macs=costs.conv)
declare("LinearAttention", native=ONNX, macs=costs.by_algorithm)
declare("Bernoulli Dropout Multinomial", Trait.RANDOM, native=ONNX)
declare("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", Trait.RANDOM | Trait.NOISE, native=ONNX)
declare("Loop", Trait.ACCUMULATES, native=ONNX, size_ports=(0,))
declare("Scan", Trait.ACCUMULATES, native=ONNX)
declare("GRU RNN", native=ONNX, batch_axes={0: 1, 4: 0, 5: 1}, macs=costs.recurrence)
declare("LSTM", native=ONNX, batch_axes={0: 1, 4: 0, 5: 1, 6: 1}, macs=costs.recurrence)


def traits_of(type: str) -> Trait:
    """The traits of a standard operator."""
    return declared_behavior(ONNX, type).traits


def types_with(trait: Trait) -> frozenset[str]:
    """The standard operators that have a trait."""
    types = [*OPERATORS, *(type for home, type in NATIVES if home == ONNX)]
    return frozenset(type for type in types if trait in traits_of(type))


def is_always_random(type: str) -> bool:
    """Whether every node of a standard operator draws random numbers. A Dropout does only while it trains."""
    return Trait.RANDOM in traits_of(type) and type != "Dropout"


def shape_like(name: str, attrs: Attrs, *operands: Facts | None) -> Shape | None:
    """The shape that a portable operator gives, whatever the dtypes."""
    op, inputs = OPERATORS[name], [facts and Facts(None, facts.shape) for facts in operands]
    return infer_call(op, inputs, op.complete(inputs, attrs))[0].shape


def _same_rank(x: Facts) -> Shape | None:
    return None if x.shape is None else unknown_shape(len(x.shape))


@declare("GroupNormalization MeanVarianceNormalization", native=ONNX)
def _same_shape(node: Node, attrs: Attrs, x: Facts, *others: Facts | None) -> list[Shape | None]:
    return [x.shape]


@declare("Conv ConvTranspose Slice", native=ONNX)
@declare("DFT", native=ONNX, macs=costs.by_algorithm)
def _only_the_rank(node: Node, attrs: Attrs, x: Facts, *others: Facts | None) -> list[Shape | None]:
    """The three portable ones come here only where runtimes and the specification disagree."""
    return [_same_rank(x)]


@declare("MaxPool AveragePool LpPool", native=ONNX)
def _pool(node: Node, attrs: Attrs, x: Facts) -> list[Shape | None]:
    shape = None
    if not is_window_ambiguous(attrs):
        shape = shape_like("MaxPool", attrs, x)
    elif x.shape is not None:
        shape = (*x.shape[:2], *(unknown_dim() for _ in x.shape[2:]))
    return [shape, shape]


@declare("ConvInteger", native=ONNX, kernel_port=1, macs=costs.conv)
def _conv_integer(node: Node, attrs: Attrs, x: Facts, w: Facts, *others: Facts | None) -> list[Shape | None]:
    return [_same_rank(x) if is_window_ambiguous(attrs) else shape_like("Conv", attrs, x, w, None)]


@declare("QLinearConv", native=ONNX, scale_port=6, macs=partial(costs.conv, weight_port=3))
def _q_linear_conv(node: Node, attrs: Attrs, *inputs: Any) -> Sequence[Shape | None]:
    return _conv_integer(node, attrs, inputs[0], inputs[3])


@declare("ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", native=ONNX)
@declare(
    "ReduceL1 ReduceSumSquare",
    Trait.REDUCES | Trait.ACCUMULATES | Trait.IGNORES_ZERO_SIGN | Trait.KEEPS_MAGNITUDE,
    native=ONNX,
    size_ports=(1,),
    result_range=(0, math.inf),
)
@declare("ReduceLogSum", Trait.ACCUMULATES, native=ONNX, size_ports=(1,))
@declare("ReduceLogSumExp", Trait.NAN_UNSPECIFIED, native=ONNX, size_ports=(1,))
def _reduce(node: Node, attrs: Attrs, x: Facts, axes: Facts | None = None) -> list[Shape | None]:
    chosen = attrs.get("axes") if axes is None else integers(axes)
    if axes is not None and chosen is None:
        return [_same_rank(x) if attrs["keepdims"] else None]
    if x.shape is not None and are_odd_axes(chosen, len(x.shape)):
        return [None]
    return [shape_like("ReduceSum", {**attrs, "axes": chosen or []}, x)]


@declare("Squeeze", native=ONNX)
def _squeeze(node: Node, attrs: Attrs, x: Facts, axes: Facts | None = None) -> list[Shape | None]:
    chosen = integers(axes)
    if x.shape is None or not chosen or are_odd_axes(chosen, len(x.shape)):
        return [None]
    return [shape_like("Squeeze", {"axes": chosen}, x)]


@declare("ArgMax", native=ONNX)
@declare("ArgMin", Trait.NAN_UNSPECIFIED, native=ONNX)
def _arg_extreme(node: Node, attrs: Attrs, x: Facts) -> list[Shape | None]:
    return [shape_like("ArgMax", attrs, x) if x.shape else None]


@declare("Resize", native=ONNX)
@declare("Upsample", Trait.RESIZES, native=ONNX, size_ports=(1,), float32_ports=(1,))
def _resize(node: Node, attrs: Attrs, x: Facts, *others: Facts | None) -> list[Shape | None]:
    """The forms of Resize that are not the portable operator have the sizes that it would."""
    op = OPERATORS["Resize"]
    operands, inputs = list(inputs_of(node)), [x, *others]
    if node.type == "Upsample" or (node.graph.opset or 0) < 11:
        # These have no region of interest.
        operands.insert(1, None)
        inputs.insert(1, None)
    inputs = [*with_scales(op, operands, inputs), None, None, None][: len(op.ports)]
    if scales := attrs.get("scales"):
        inputs[2] = Facts(data=tuple(scales))
    return [infer_call(op, inputs, op.complete(inputs, attrs))[0].shape]


@declare("Attention", native=ONNX)
def _attention(node: Node, attrs: Attrs, q: Facts, k: Facts, v: Facts, *others: Facts | None) -> list[Shape | None]:
    return [shape_like("Attention", attrs, q, k, v, None, None, None), *(unknown_shape(4) for _ in node.outputs[1:])]


@declare("STFT", native=ONNX, size_ports=(1, 3), macs=costs.by_algorithm)
def _stft(
    node: Node, attrs: Attrs, signal: Facts, step: Facts, window: Facts | None = None, length: Facts | None = None
) -> list[Shape | None]:
    if signal.shape is None or len(signal.shape) < 2:
        return [unknown_shape(4)]
    hop, frame = _positive(step), _positive(length)
    if length is None and window is not None and window.shape and isinstance(window.shape[0], int):
        frame = window.shape[0]
    frames: Dim = unknown_dim()
    bins: Dim = unknown_dim()
    if frame is not None:
        bins = frame // 2 + 1 if attrs["onesided"] else frame
        if hop is not None and isinstance(signal.shape[1], int) and signal.shape[1] >= frame:
            frames = (signal.shape[1] - frame) // hop + 1
    return [(signal.shape[0], frames, bins, 2)]


def _positive(facts: Facts | None) -> int | None:
    numbers = integers(facts)
    return numbers[0] if numbers and numbers[0] > 0 else None
