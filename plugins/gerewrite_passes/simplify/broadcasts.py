"""Expands and fills whose work another operator does anyway."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gerewrite import (
    Node,
    Value,
    as_ints,
    call_of,
    decline,
    is_replaceable,
    named,
    node_rule,
    op,
    require,
    require_one_reader,
    rule,
)
from gerewrite_passes._values import Array, Shape, with_rank

_BROADCASTING = (
    *(op.Add, op.Sub, op.Mul, op.Div, op.Pow, op.Max, op.Min, op.Sum, op.Where),
    *(op.Equal, op.Less, op.Greater, op.LessOrEqual, op.GreaterOrEqual, op.And, op.Or),
)
_BROADCASTING_IN_ONNX = {
    name: getattr(op.onnx, name) for name in ("Mod", "Xor", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
}
_SPREADING_TYPES = frozenset({"Expand", "BroadcastTo", "ConstantOfShape", "Fill"})


@rule(lambda x, first, second: op.Expand(named("middle", op.Expand(x, first)), second), only=is_replaceable)
def merge_expands(x: Value, first: Value, middle: Value, second: Value) -> Value:
    """Turn two Expands with constant targets into one."""
    require_one_reader(middle)
    inner, outer = as_ints(first.elements), as_ints(second.elements)
    if inner is None or outer is None:
        decline("a target is not constant")
    rank = max(len(inner), len(outer))
    pairs = zip(with_rank(tuple(inner), rank), with_rank(tuple(outer), rank), strict=True)
    return op.Expand(x, np.array([b if a == 1 else a for a, b in pairs], np.int64))


@node_rule(*_BROADCASTING, *_BROADCASTING_IN_ONNX.values(), only=is_replaceable)
def remove_needless_broadcasts(node: Node) -> Value:
    """Drop an Expand or a fill whose reader would broadcast to the same shape anyway."""
    producers = [value and value.producer for value in node.inputs]
    spread = [index for index, producer in enumerate(producers) if producer and producer.type in _SPREADING_TYPES]
    require(spread, "no operand is an Expand or a fill", matched=False)
    operands, rebuild = _operands_and_builder(node)
    wanted = node.outputs[0].shape
    if wanted is None:
        decline("the shape of its result is unknown")
    for index in spread:
        source = call_of(operands[index])
        if source is None:
            continue
        small: Value | Array = source.inputs[0] if source.op is op.Expand else source.attrs["value"].reshape(())
        others = [value.shape for value in operands if value is not operands[index]]
        if _broadcast_to([small.shape, *others], wanted):
            return rebuild([*operands[:index], small, *operands[index + 1 :]])
    decline("without the Expand its result may have another shape")


def _operands_and_builder(node: Node) -> tuple[list[Value], Callable[[Sequence[Value | Array]], Value]]:
    """The node's operands, and a function that builds the same operator on others."""
    if node.graph.dialect == "onnx" and node.type in _BROADCASTING_IN_ONNX:
        require((node.graph.opset or 0) >= 7, "before opset 7 it does not broadcast")
        native, attrs = _BROADCASTING_IN_ONNX[node.type], dict(node.attrs)
        return [port.value for port in node.in_ports], lambda operands: native(*operands, **attrs)
    call = node.portable()
    if call is None or len(call.inputs) != len(node.inputs):
        decline("it is not a plain elementwise operator")
    is_variadic = call.op in (op.Max, op.Min, op.Sum)
    require(not is_variadic or (node.graph.opset or 8) >= 8, "before opset 8 it does not broadcast")
    return call.inputs, lambda operands: call.op(*operands)


def _broadcast_to(shapes: Sequence[Shape | None], wanted: Shape) -> bool:
    """Whether operands that are known to fit into `wanted` have its rank and each of its sizes among them."""
    known = [shape for shape in shapes if shape is not None]
    if not any(len(shape) == len(wanted) for shape in known):
        return False
    aligned = [with_rank(shape, len(wanted)) for shape in known]
    return all(dim == 1 or any(shape[axis] == dim for shape in aligned) for axis, dim in enumerate(wanted))
