"""The shapes of standard operators that are not portable, where ONNX's own inference is wrong or says too little."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gerewrite.dialects.onnx.ambiguities import are_odd_axes, is_window_ambiguous
from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, unknown_dim
from gerewrite.ir.node import Node
from gerewrite.ops import OPERATORS
from gerewrite.ops.algebra import integers, unknown_shape
from gerewrite.ops.calls import infer_call, with_scales

Attrs = Mapping[str, Any]
# Takes a well-formed node, its attributes with their defaults, and the facts of each port; gives a shape per output.
ShapeFunction = Callable[..., Sequence["Shape | None"]]
SHAPES: dict[str, ShapeFunction] = {}


def _shapes(types: str) -> Callable[[ShapeFunction], ShapeFunction]:
    def register(function: ShapeFunction) -> ShapeFunction:
        SHAPES.update(dict.fromkeys(types.split(), function))
        return function

    return register


def shape_like(name: str, attrs: Attrs, *operands: Facts | None) -> Shape | None:
    """The shape that a portable operator gives, whatever the dtypes."""
    op, inputs = OPERATORS[name], [facts and Facts(None, facts.shape) for facts in operands]
    return infer_call(op, inputs, op.complete(inputs, attrs))[0].shape


def _same_rank(x: Facts) -> Shape | None:
    return None if x.shape is None else unknown_shape(len(x.shape))


@_shapes("GroupNormalization MeanVarianceNormalization")
def _same_shape(node: Node, attrs: Attrs, x: Facts, *others: Facts | None) -> list[Shape | None]:
    return [x.shape]


@_shapes("Conv ConvTranspose DFT Slice")
def _only_the_rank(node: Node, attrs: Attrs, x: Facts, *others: Facts | None) -> list[Shape | None]:
    """The three portable ones come here only in a disputed configuration."""
    return [_same_rank(x)]


@_shapes("MaxPool AveragePool LpPool")
def _pool(node: Node, attrs: Attrs, x: Facts) -> list[Shape | None]:
    shape = None
    if not is_window_ambiguous(attrs):
        shape = shape_like("MaxPool", attrs, x)
    elif x.shape is not None:
        shape = (*x.shape[:2], *(unknown_dim() for _ in x.shape[2:]))
    return [shape, shape]


@_shapes("ConvInteger")
def _conv_integer(node: Node, attrs: Attrs, x: Facts, w: Facts, *others: Facts | None) -> list[Shape | None]:
    return [_same_rank(x) if is_window_ambiguous(attrs) else shape_like("Conv", attrs, x, w, None)]


@_shapes("QLinearConv")
def _q_linear_conv(node: Node, attrs: Attrs, *inputs: Any) -> Sequence[Shape | None]:
    return _conv_integer(node, attrs, inputs[0], inputs[3])


@_shapes(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
def _reduce(node: Node, attrs: Attrs, x: Facts, axes: Facts | None = None) -> list[Shape | None]:
    chosen = attrs.get("axes") if axes is None else integers(axes)
    if axes is not None and chosen is None:
        return [_same_rank(x) if attrs["keepdims"] else None]
    if x.shape is not None and are_odd_axes(chosen, len(x.shape)):
        return [None]
    return [shape_like("ReduceSum", {**attrs, "axes": chosen or []}, x)]


@_shapes("Squeeze")
def _squeeze(node: Node, attrs: Attrs, x: Facts, axes: Facts | None = None) -> list[Shape | None]:
    chosen = integers(axes)
    if x.shape is None or not chosen or are_odd_axes(chosen, len(x.shape)):
        return [None]
    return [shape_like("Squeeze", {"axes": chosen}, x)]


@_shapes("ArgMax ArgMin")
def _arg_extreme(node: Node, attrs: Attrs, x: Facts) -> list[Shape | None]:
    return [shape_like("ArgMax", attrs, x) if x.shape else None]


@_shapes("Resize Upsample")
def _resize(node: Node, attrs: Attrs, x: Facts, *others: Facts | None) -> list[Shape | None]:
    """The forms of Resize that are not the portable operator have the sizes that it would."""
    op = OPERATORS["Resize"]
    operands, inputs = list(node.operands), [x, *others]
    if node.type == "Upsample" or (node.graph.opset or 0) < 11:
        # These have no region of interest.
        operands.insert(1, None)
        inputs.insert(1, None)
    inputs = [*with_scales(op, operands, inputs), None, None, None][: len(op.ports)]
    if scales := attrs.get("scales"):
        inputs[2] = Facts(data=tuple(scales))
    return [infer_call(op, inputs, op.complete(inputs, attrs))[0].shape]


@_shapes("Attention")
def _attention(node: Node, attrs: Attrs, q: Facts, k: Facts, v: Facts, *others: Facts | None) -> list[Shape | None]:
    return [shape_like("Attention", attrs, q, k, v, None, None, None), *(unknown_shape(4) for _ in node.outputs[1:])]


@_shapes("STFT")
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
