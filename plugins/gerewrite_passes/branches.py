"""Control flow whose outcome is known."""

from __future__ import annotations

from gerewrite import Graph, Node, Value, op, require
from gerewrite_passes._guards import may_be_overwritten, node_rule, scalar


@node_rule(op.onnx.If, op.ge.If, op.ge.Case)
def inline_constant_branches(node: Node) -> tuple[Value, ...] | None:
    """Replace an If or a Case whose condition is constant with the branch that it takes."""
    choice = scalar(node.inputs[0])
    if not isinstance(choice, int):
        return None
    if node.type == "Case":
        require(0 <= choice < len(node.subgraphs), "its index names no branch")
        branch: Graph = node.subgraphs[choice]
    else:
        # In GE a tensor of rank 1 or more is true if it has any element.
        require(node.graph.dialect == "onnx" or node.in_ports[0].value.rank == 0, "its condition is not a scalar")
        branch = node.attrs["then_branch" if choice else "else_branch"]
    for inner in branch.get_direct_nodes():
        has_effect = inner.is_stateful and (
            node.graph.dialect == "ge" or not any(value.uses for value in inner.outputs)
        )
        require(not has_effect and not inner.get_in_control_nodes(), f"{inner.label} may have an effect of its own")
    require(not any(map(may_be_overwritten, node.outputs)), "a reader may write into its result")
    ports = [
        value.producer.attrs.get("_parent_node_index", k + 1) for k, value in enumerate(branch.inputs) if value.producer
    ]
    operands = {port.index: port.value for port in node.in_ports}
    require(all(port in operands for port in ports), "its branch reads an input that it lacks")
    return tuple(node.graph.inline(branch, [operands[port] for port in ports]))
