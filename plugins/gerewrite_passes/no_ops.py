"""Nodes that change nothing."""

from __future__ import annotations

from typing import Any

from gerewrite import Graph, Node, Value, graph_pass, op, require
from gerewrite_passes._guards import can_stand_for, fixed, has_one_reader, node_rule, size_in_bytes

# The operand that leaves the other as it is, and the ports at which it does.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "Sub": (0, (1,)),
    "Mul": (1, (0, 1)),
    "Div": (1, (1,)),
    "Pow": (1, (1,)),
    "And": (1, (0, 1)),
    "Or": (0, (0, 1)),
}
# These change nothing if they keep the shape.
_RESHAPING = (op.Reshape, op.Flatten, op.Squeeze, op.Unsqueeze, op.Expand, op.Tile)
_REDUCING = (op.ReduceSum, op.ReduceMean, op.ReduceMax, op.ReduceMin, op.ReduceProd)
_IDEMPOTENT = (op.Relu, op.Abs, op.Floor, op.Ceil, op.Round, op.Sign)
_OTHERS = (
    op.Identity,
    op.Cast,
    op.Transpose,
    op.Slice,
    op.Pad,
    op.Concat,
    op.Split,
    op.Sum,
    op.Max,
    op.Min,
    op.Clip,
    op.Where,
    op.Neg,
    op.Not,
)


@node_rule(
    *_RESHAPING,
    *_REDUCING,
    *_IDEMPOTENT,
    *_OTHERS,
    *(getattr(op, name) for name in _NEUTRAL),
    op.onnx.Dropout,
    op.ge.StopGradient,
)
def remove_no_ops(node: Node) -> Value | None:
    """Remove Identity, Dropout outside training, x + 0, x * 1, and whatever else gives back its input."""
    source = _same_as(node)
    if source is None:
        return None
    result = node.outputs[0]
    if not can_stand_for(source, result):
        require(
            node.graph.dialect == "onnx" and node.type != "Identity", "its result needs a name or memory of its own"
        )
        return op.Identity(source)
    return source


def _same_as(node: Node) -> Value | None:
    if node.type in ("Dropout", "StopGradient"):
        trains = node.is_stateful or ((node.graph.opset or 7) < 7 and not node.attrs.get("is_test"))
        return None if trains else node.inputs[0]
    call, y = node.portable(), node.outputs[0]
    if call is None:
        return None
    name, x, attrs = call.op.name, call.inputs[0], call.attrs
    if name in _NEUTRAL:
        number, ports = _NEUTRAL[name]
        return next(
            (call.inputs[1 - k] for k in ports if _is_neutral(call.inputs[k], number, call.inputs[1 - k], y)), None
        )
    if call.op in _IDEMPOTENT or name in ("Neg", "Not"):
        inner = x.producer and x.producer.portable(call.op)
        return (x if call.op in _IDEMPOTENT else inner.inputs[0]) if inner else None
    if name == "Where":
        condition = call.inputs[0].const
        if condition is None or not condition.size or condition.any() != condition.all():
            return None
        chosen: Value = call.inputs[1 if condition.all() else 2]
        return chosen if chosen.shape is not None and chosen.shape == y.shape else None
    return x if _is_identity(call.op, call.inputs, attrs, node) else None


def _is_identity(operator: Any, inputs: list[Any], attrs: dict[str, Any], node: Node) -> bool:
    x, y, name = inputs[0], node.outputs[0], operator.name
    if operator in _RESHAPING:
        return _keeps_shape(x, y)
    if operator in _REDUCING:
        return _keeps_shape(x, y) or bool(attrs["noop_with_empty_axes"] and not attrs["axes"])
    if name == "Cast":
        return x.dtype is not None and x.dtype == attrs["to"]
    if name == "Transpose":
        return attrs["perm"] is not None and attrs["perm"] == sorted(attrs["perm"])
    if name == "Slice":
        steps = [1] if inputs[4] is None else fixed(inputs[4].elements)
        return _keeps_shape(x, y) and steps is not None and min(steps, default=1) > 0
    if name == "Pad":
        return (pads := fixed(inputs[1].elements)) is not None and not any(pads)
    if name == "Clip":
        return inputs[1] is None and inputs[2] is None and x.dtype is not None and x.dtype.kind in "iu"
    if name == "Split":
        return len(node.outputs) == 1
    return name == "Identity" or len(inputs) == 1


def _keeps_shape(x: Value, y: Value) -> bool:
    return x.shape is not None and x.shape == y.shape


def _is_neutral(constant: Value, number: int, other: Value, result: Value) -> bool:
    if not constant.is_const:
        return False
    if constant.rank and (other.shape is None or other.shape != result.shape):
        return False
    if size_in_bytes(constant) == 0 or (array := constant.const) is None:
        return False
    return bool(array.flat[0] == number and (array == number).all())


@node_rule(op.Add, op.Sub, op.Mul, op.Div, op.Where, op.Equal, op.Less, op.Greater, op.And, op.Or)
def remove_needless_broadcasts(node: Node) -> Value | None:
    """Drop an Expand or a fill whose reader would broadcast to the same shape anyway."""
    result = node.outputs[0]
    for index, value in enumerate(node.inputs):
        producer = None if value is None else value.producer
        if (
            value is None
            or producer is None
            or producer.type not in ("Expand", "BroadcastTo", "ConstantOfShape", "Fill")
        ):
            continue
        call, spread = node.portable(), producer.portable()
        if call is None or spread is None or result.shape is None or len(call.inputs) != len(node.inputs):
            continue
        if any(other is not value and other.shape == result.shape for other in call.inputs):
            small = spread.inputs[0] if spread.op is op.Expand else spread.attrs["value"].reshape(())
            built: Value = call.op(*call.inputs[:index], small, *call.inputs[index + 1 :])
            return built
    return None


@node_rule(op.ge.TensorMove)
def remove_tensor_moves(node: Node) -> Value | None:
    """Remove a copy of an intermediate result that nothing else reads or writes."""
    source = node.in_ports[0].value
    is_computed = source.producer is not None and source.producer.in_ports and not source.producer.is_stateful
    require(is_computed and has_one_reader(source), "what it copies has another owner")
    require(can_stand_for(source, node.outputs[0]), "its result needs a name or memory of its own")
    return source


@graph_pass
def remove_summaries(graph: Graph) -> None:
    """Remove the Summary nodes, which only record values for TensorBoard."""
    for node in graph.find("Summary") if graph.dialect == "ge" and graph.outputs else ():
        if not any(value.uses for value in node.outputs) and not node.get_out_control_nodes():
            graph.remove_node(node)
