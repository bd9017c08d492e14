"""Adds nodes to a graph: what `op.X(...)` calls when its operands are real values."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gerewrite.errors import ArgumentError
from gerewrite.ir import edits
from gerewrite.ir.desc import DType
from gerewrite.ir.internals import Role, check_visible, live_producer, reserved_names, subgraphs_in, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.ir.shared_attrs import SharedAttrs, shareable
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value, is_detached

if TYPE_CHECKING:
    from gerewrite.ir.graph import Graph

# A node's order is a slot and, in the low bits, a place within the slot. Nodes that are loaded or
# appended take the last place of a new slot, which leaves room before each of them.
PLACE_BITS = 40
LAST_PLACE = (1 << PLACE_BITS) - 1

ROLES = {
    "Data": Role.INPUT,
    "RefData": Role.INPUT,
    "AippData": Role.INPUT,
    "Const": Role.CONST,
    "Constant": Role.CONST,
    "NetOutput": Role.OUTPUT,
}


def appended_order(graph: Graph) -> int:
    """The order of a node that comes after all others."""
    return graph._state.tick() << PLACE_BITS | LAST_PLACE


class GraphBuilder:
    """Builds in `graph`. New nodes are stored just before `anchor`, and named after `stem`."""

    def __init__(self, graph: Graph, anchor: Node | None = None, stem: str = "") -> None:
        self.graph = graph
        self.anchor = anchor
        self.stem = stem
        self.created: list[Node] = []
        # Nodes that are only a part of how one portable operator is written.
        self.parts: list[Node] = []
        # For each node that has been copied with this builder, its copy.
        self.copies: dict[Node, Node] = {}
        # The number of outputs that the caller asked of the operator being written, if any.
        self.outputs: int | None = None
        # The attributes that the caller gave it, rather than left to their defaults.
        self.given: Collection[str] = ()

    def call(self, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Apply `op`. `name=` and `outputs=` among the attributes are for the node itself."""
        outputs = self.build(op, args, attrs)[1]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def build(self, op: Operator, args: Sequence[Any] | None, attrs: Mapping[str, Any]) -> tuple[Node, Sequence[Value]]:
        """Apply `op`, or with no `args` leave its ports open. Returns the last node and the outputs."""
        attrs = {key: value for key, value in attrs.items() if value is not None} if attrs else {}
        name = attrs.pop("name", None)
        self.outputs = attrs.pop("outputs", None)
        for arg in args or ():
            if isinstance(arg, Value):
                is_at_hand = arg._graph is self.graph and arg._producer is not None and arg._producer._present
                if not is_at_hand and not is_detached(arg):
                    check_visible(self.graph, arg)
            elif isinstance(arg, Node):
                raise ArgumentError(f"{op!r} takes values, not {arg!r}; pass node.outputs[0]")
            elif isinstance(arg, tuple) and any(isinstance(item, Value) for item in arg):
                raise ArgumentError(f"{op!r} was given all the outputs of a node as one operand; pick one, as in [0]")
        count = len(self.created)
        with self.graph._state.journal:
            outputs = self.graph._state.dialect.spell(self, op, args or (), attrs)
            node = self.created[-1] if len(self.created) > count else live_producer(outputs[0])
            self.parts += self.created[count:-1]
            if name is not None:
                self._rename(node, name)
        return node, outputs

    def node(
        self, type: str, inputs: Sequence[Value | None], attrs: dict[str, Any], outputs: int = 1, domain: str = ""
    ) -> Node:
        """Add one native node. `attrs` must be frozen already."""
        graph = self.graph
        anchor = self.anchor
        state = graph._state
        inputs = [self.const(tensor_of(v)) if v is not None and is_detached(v) else v for v in inputs]
        names_values = state.dialect.names_values
        stem = f"{self.stem}/{type}" if self.stem else type
        if not names_values:
            stem = stem.replace(":", "_")
        order = appended_order(graph) if anchor is None else anchor._order & ~LAST_PLACE | state.tick()
        node = Node(graph, type, "", order, None, domain)
        node._role = Role.OP if domain else ROLES.get(type, Role.OP)
        node._implicit = names_values and node._role is not Role.OP and type != "Constant"
        if node._implicit:
            names = [state.value_names.fresh(stem, reserved_names(graph))] * outputs
        else:
            node._name = state.node_names.fresh(stem)
            names = [self._value_name(node._name, k) if names_values else "" for k in range(outputs)]
        node._outputs = tuple([Value(graph, node, k, name) for k, name in enumerate(names)])
        node._inputs = inputs
        node._attrs = shareable(attrs)
        if not isinstance(node._attrs, SharedAttrs) and (subgraphs := subgraphs_in(node, attrs)):
            for subgraph in subgraphs:
                graph._check_adoptable(subgraph, node)
            node._subgraphs = subgraphs
        if anchor is not None and node._role is Role.OP and not names_values:
            node._stream = state.dialect.stream_id(anchor) if anchor._stream is None else anchor._stream
        edits.set_present(node, True)
        self.created.append(node)
        return node

    def const(self, value: Any, dtype: DType | None = None) -> Value:
        """Add a Const."""
        return self.node("Const", (), {"value": Tensor.of(value, dtype)})._outputs[0]

    def _value_name(self, node_name: str, index: int) -> str:
        return self.graph._state.value_names.fresh(f"{node_name}_output_{index}", reserved_names(self.graph))

    def _rename(self, node: Node, name: str) -> None:
        node.name = name
        if self.graph._state.dialect.names_values and not node._implicit:
            for value in node._outputs:
                edits.set_value_name(value, self._value_name(name, value.index))
