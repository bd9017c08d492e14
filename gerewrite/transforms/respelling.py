"""Puts another spelling in a node's place, when the opset goes up or down."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite import splice

# Builds what a node computes, and returns the outputs. It is planned at the old opset and called at the new one.
Respell = Callable[[GraphBuilder], Sequence[Value]]


def as_portable(node: Node) -> Respell | None:
    """How to build the node again as the portable operator that it is, if it is one."""
    call = node.portable()
    if call is None:
        return None
    # Ports are noted rather than values, since the node's producers may be replaced before it is.
    ports = {value: port for port, value in enumerate(node.operands) if value is not None}
    attrs = {**call.attrs, "outputs": len(node.outputs)} if node.type == "Split" else call.attrs

    def respell(builder: GraphBuilder) -> Sequence[Value]:
        operands = [node.operands[ports[value]] if value in ports else value for value in call.inputs]
        return builder.build(call.op, operands, attrs)[1]

    return respell


class Respelled:
    """A node's new spelling, built beside it. `pairs` has each output that matters, with what will stand for it."""

    def __init__(self, node: Node, respell: Respell) -> None:
        builder = GraphBuilder(node.graph, node, node.name or node.outputs[0].name)
        results = respell(builder)
        self._node = node
        self.created = dict.fromkeys(builder.created)
        self.pairs = [
            (old, new) for old, new in zip(node.outputs, results, strict=False) if old.readers or old.index == 0
        ]

    def install(self) -> None:
        """Have it take the node's place, its types and its name."""
        node = self._node
        splice.inherit_types(self.pairs, self.created)
        splice.splice(self.pairs, [node], self.created)
        last = self.pairs[0][1].producer
        if node.stored_name and last in self.created and not last.is_implicit:
            edits.set_node_name(last, node.stored_name)
