"""A node's twin: a GE node alone in a throwaway graph, whose meaning and types stand for the node's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import Facts, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, facts_of, inputs_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.replay import emit_portable
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Inapplicable

# Adds the twin to a graph, given what it reads.
Add = Callable[[GraphBuilder, list[Value | None]], Node]


@dataclass(frozen=True)
class Twin:
    """Its operands correspond to those of the original one to one."""

    node: Node

    @classmethod
    def of(cls, original: Node, types: Sequence[Facts | None], add: Add) -> Twin:
        """`types` has what the twin takes at each port. Raises `Inapplicable` if it has no meaning either."""
        graph = Graph("twin", "ge")
        operands = [
            None if value is None or facts is None else _stand_in(graph, value, facts)
            for value, facts in zip(inputs_of(original), types, strict=True)
        ]
        node = add(GraphBuilder(graph), operands)
        # A meaning may depend on which outputs are read.
        graph.set_outputs([new for old, new in zip(original.outputs, node.outputs, strict=False) if old.is_read])
        dialect = dialect_of(graph)
        if dialect.is_stateful(node) or (dialect.meaning(node) is None and dialect.recognize(node) is None):
            raise Inapplicable(f"the meaning of this {original.type} is not known")
        return cls(node)

    def results(self) -> list[Facts]:
        """The types of its outputs."""
        return [facts_of(value) for value in self.node.outputs]

    def emit(self, operands: Sequence[Value | None]) -> Sequence[Value | None]:
        """Build what it computes of other operands, in portable operators."""
        values = {own: given for own, given in zip(inputs_of(self.node), operands, strict=False) if own and given}
        builder = GraphBuilder(next(iter(values.values())).graph)
        results = emit_portable(builder, self.node, values)
        if results is None:
            raise Inapplicable(f"the meaning of this {self.node.type} is not known")
        return results


def _stand_in(graph: Graph, value: Value, facts: Facts) -> Value:
    """A constant stays one, since a meaning may read its elements."""
    tensor = tensor_of(value) if value.is_const and value.shape == facts.shape else None
    if tensor is not None:
        return graph.add_const(tensor)
    return graph.add_input(f"x{len(graph.inputs)}", TensorDesc(facts.dtype, facts.shape, facts.format))
