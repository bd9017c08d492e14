"""Control flow whose outcome is known, and calls of a model's own functions."""

from __future__ import annotations

from gerewrite import (
    Graph,
    Node,
    Value,
    as_scalar,
    decline,
    is_replaceable,
    may_be_overwritten,
    node_rule,
    op,
    require,
    rule,
)


@node_rule(op.onnx.If, op.ge.If, op.ge.Case, only=is_replaceable)
def inline_constant_branches(node: Node) -> tuple[Value, ...]:
    """Replace an If or a Case whose condition is constant with the branch that it takes."""
    branch = _branch_taken(node)
    for inner in branch.get_direct_nodes():
        require(not _may_have_effect(inner), f"{inner.label} may have an effect of its own")
    require(not any(map(may_be_overwritten, node.outputs)), "a reader may write into its result")
    # A GE branch takes the node's operands after the condition, unless its Data nodes name others.
    inputs = [value.producer for value in branch.inputs if value.producer]
    ports = [data.attrs.get("_parent_node_index", port) for port, data in enumerate(inputs, 1)]
    operands = {port.index: port.value for port in node.in_ports}
    require(all(port in operands for port in ports), "its branch reads an input that it lacks")
    return tuple(node.graph.inline(branch, [operands[port] for port in ports]))


def _branch_taken(node: Node) -> Graph:
    choice = as_scalar(node.inputs[0])
    if not isinstance(choice, int):
        decline("its condition is not constant", matched=False)
    if node.type == "Case":
        require(0 <= choice < len(node.subgraphs), "its index names no branch")
        return node.subgraphs[choice]
    # In GE a tensor of rank 1 or more is true if it has any element.
    require(node.graph.dialect == "onnx" or node.in_ports[0].value.rank == 0, "its condition is not a scalar")
    branch: Graph = node.attrs["then_branch" if choice else "else_branch"]
    return branch


def _may_have_effect(node: Node) -> bool:
    """In ONNX a stateful node whose result is read, such as a random one, is copied like any other."""
    if node.get_in_control_nodes():
        return True
    return node.is_stateful and (node.graph.dialect == "ge" or not any(value.is_read for value in node.outputs))


@rule(lambda condition, x, y: op.Where(op.Not(condition), x, y), shared=True, only=is_replaceable)
def fold_not_into_where(condition: Value, x: Value, y: Value) -> Value:
    """Swap the two choices of a Where, in the place of negating its condition."""
    return op.Where(condition, y, x)


@node_rule(opt_in=True)
def inline_functions(node: Node) -> tuple[Value, ...]:
    """Replace each call of one of an ONNX model's own functions with the function's body."""
    results = node.graph.inline_call(node)
    if results is None:
        decline("it calls no function of the model", matched=False)
    return tuple(results)
