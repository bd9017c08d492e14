"""Nodes that change nothing."""

from __future__ import annotations

import numpy as np

from gerewrite import (
    Application,
    Graph,
    Node,
    Value,
    as_ints,
    can_stand_for,
    decline,
    graph_pass,
    has_one_reader,
    is_replaceable,
    named,
    node_rule,
    op,
    require,
    rule,
    sign_of_zero_matters,
    size_in_bytes,
)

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
_SELF_INVERSE = (op.Neg, op.Not)
# These change nothing if they have one operand.
_JOINING = (op.Identity, op.Concat, op.Sum, op.Max, op.Min)
_OTHERS = (op.Cast, op.Transpose, op.Slice, op.Pad, op.Split, op.Clip, op.Where, op.onnx.Dropout, op.ge.StopGradient)


@node_rule(
    *_RESHAPING,
    *_REDUCING,
    *_IDEMPOTENT,
    *_SELF_INVERSE,
    *_JOINING,
    *_OTHERS,
    *(getattr(op, name) for name in _NEUTRAL),
    only=is_replaceable,
)
def remove_no_ops(node: Node) -> Value:
    """Remove Identity, Dropout outside training, x + 0, x * 1, and whatever else gives back its input."""
    source = _equal_value(node)
    if _may_clear_a_sign(node, source):
        require(not sign_of_zero_matters(node.outputs[0]), "it turns -0 into 0, and a later operator tells them apart")
    if can_stand_for(source, node.outputs[0]):
        return source
    require(node.graph.dialect == "onnx" and node.type != "Identity", "its result needs a name or memory of its own")
    return op.Identity(source)


def _equal_value(node: Node) -> Value:
    """The earlier value that the node's result equals. Declines if there is none."""
    if node.type in ("Dropout", "StopGradient"):
        trains = node.is_stateful or ((node.graph.opset or 7) < 7 and not node.attrs.get("is_test"))
        require(not trains, "it may be training")
        return node.in_ports[0].value
    call, result = node.portable(), node.outputs[0]
    if call is None:
        decline("it is not a portable operator", matched=False)
    x: Value = call.inputs[0]
    if call.op.name in _NEUTRAL:
        return _beside_neutral_operand(call, result)
    if call.op is op.Where:
        return _only_choice(call, result)
    if call.op in _IDEMPOTENT or call.op in _SELF_INVERSE:
        inner = x.producer and x.producer.portable(call.op)
        if not inner:
            decline("it is not applied twice", matched=False)
        return x if call.op in _IDEMPOTENT else inner.inputs[0]
    require(_is_identity(call, node), "it may change its input", matched=False)
    return x


def _may_clear_a_sign(node: Node, source: Value) -> bool:
    """-0 + 0 is 0. So is a sum of nothing but -0, and what onnxruntime's Where makes of one."""
    call = node.portable()
    if call is None or (source.dtype is not None and source.dtype.kind in "biu"):
        return False
    if call.op not in (op.Add, op.Sub):
        return call.op in (op.Where, op.ReduceSum, op.ReduceMean)
    is_negative = np.signbit(call.inputs[0 if call.inputs[1] is source else 1].const)
    return bool(is_negative.any() if call.op is op.Sub else not is_negative.all())


def _beside_neutral_operand(call: Application, result: Value) -> Value:
    number, ports = _NEUTRAL[call.op.name]
    neutral = [port for port in ports if _holds_only(call.inputs[port], number)]
    require(neutral, "no operand is neutral", matched=False)
    for port in neutral:
        other: Value = call.inputs[1 - port]
        if not call.inputs[port].rank or _have_same_shape(other, result):
            return other
    decline("the neutral operand may broadcast the other")


def _holds_only(constant: Value, number: int) -> bool:
    if not constant.is_const or size_in_bytes(constant) == 0 or (array := constant.const) is None:
        return False
    # The first element settles it for nearly all weights, which are then not read.
    return bool(array.flat[0] == number and (array == number).all())


def _only_choice(where: Application, result: Value) -> Value:
    condition = where.inputs[0].const
    is_uniform = condition is not None and condition.size and condition.any() == condition.all()
    require(is_uniform, "its condition is not the same everywhere", matched=False)
    chosen: Value = where.inputs[1 if condition.all() else 2]
    require(_have_same_shape(chosen, result), "the other operands may broadcast the chosen one")
    return chosen


def _is_identity(call: Application, node: Node) -> bool:
    operator, inputs, attrs = call
    x, result = inputs[0], node.outputs[0]
    if operator in _RESHAPING:
        return _have_same_shape(x, result)
    if operator in _REDUCING:
        return _have_same_shape(x, result) or bool(attrs["noop_with_empty_axes"] and not attrs["axes"])
    if operator is op.Cast:
        return x.dtype is not None and x.dtype == attrs["to"]
    if operator is op.Transpose:
        return attrs["perm"] is not None and attrs["perm"] == sorted(attrs["perm"])
    if operator is op.Slice:
        steps = [1] if inputs[4] is None else as_ints(inputs[4].elements)
        return _have_same_shape(x, result) and steps is not None and min(steps, default=1) > 0
    if operator is op.Pad:
        pads = as_ints(inputs[1].elements)
        return pads is not None and not any(pads)
    if operator is op.Clip:
        # Without bounds it still makes an infinity finite.
        return inputs[1] is None and inputs[2] is None and x.dtype is not None and x.dtype.kind in "iu"
    if operator is op.Split:
        return len(node.outputs) == 1
    return operator in _JOINING and len(inputs) == 1


def _have_same_shape(x: Value, y: Value) -> bool:
    return x.shape is not None and x.shape == y.shape


@rule(lambda x: named("copy", op.ge.TensorMove(x)), only=is_replaceable)
def remove_tensor_moves(x: Value, copy: Value) -> Value:
    """Remove a copy of an intermediate result that nothing else reads or writes."""
    is_computed = x.producer is not None and x.producer.in_ports and not x.producer.is_stateful
    require(is_computed and has_one_reader(x), "what it copies has another owner")
    require(can_stand_for(x, copy), "its result needs a name or memory of its own")
    return x


@graph_pass
def remove_summaries(graph: Graph) -> None:
    """Remove the Summary nodes, which only record values for TensorBoard."""
    # A graph without outputs returns whatever nothing reads.
    if graph.dialect != "ge" or not graph.outputs:
        return
    for node in graph.find("Summary"):
        if not any(value.is_read for value in node.outputs) and not node.get_out_control_nodes():
            graph.remove_node(node)
