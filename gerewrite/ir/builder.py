"""Adds nodes to a graph: what `op.X(...)` calls when its operands are real values."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gerewrite.errors import ArgumentError
from gerewrite.ir import edits, events, forms
from gerewrite.ir.desc import DType
from gerewrite.ir.internals import Role, attrs_of, check_visible, live_producer, reserved_names, subgraphs_in, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.ir.shared_attrs import SharedAttrs, shareable
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.type_state import is_typed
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


class _Spelling(NamedTuple):
    """The one node as which a call is written. It reads the call's operands at these `ports`."""

    type: str
    domain: str
    ports: Sequence[int | None]
    attrs: dict[str, Any]
    outputs: int
    # How many of the outputs the call gives.
    results: int
    form: forms.Form | None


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
        key = forms.key_of_call(self.graph, op, args, attrs)
        if key is None:
            outputs = self.build(op, args, attrs)[1]
        elif (answer := self.graph._state.dialect.forms.get(key)) is None:
            outputs = self._build_and_keep(key, op, args, attrs)
        else:
            known: _Spelling = forms.recall(answer, self.graph, args)
            node = self._add(known.type, forms.picked(args, known.ports), known.attrs, known.outputs, known.domain)
            node._form = known.form
            outputs = node._outputs[: known.results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _build_and_keep(
        self, key: Hashable, op: Operator, args: Sequence[Value | None], attrs: Mapping[str, Any]
    ) -> Sequence[Value]:
        """Make the first call of its kind. If that gives one node, the others are not worked out again."""
        state = self.graph._state
        has_types, count, revision = is_typed(args), len(self.created), state.journal.revision
        (node, results), looks = forms.observe(self.graph, args, lambda: self.build(op, args, attrs))
        is_one_node = len(self.created) == count + 1 and state.journal.revision == revision + 1
        ports = forms.ports_of(node._inputs, args) if has_types and is_one_node else None
        if looks is not None and ports is not None and tuple(results) == node._outputs[: len(results)]:
            form = forms.form_of(node) if len(node._outputs) == 1 else None
            known = _Spelling(node._type, node._domain, ports, attrs_of(node), len(node._outputs), len(results), form)
            state.dialect.forms.keep(key, forms.Answer(known, looks))
        return results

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
        inputs = [self.const(tensor_of(v)) if v is not None and is_detached(v) else v for v in inputs]
        return self._add(type, inputs, shareable(attrs), outputs, domain)

    def _add(self, type: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: int, domain: str) -> Node:
        graph = self.graph
        anchor = self.anchor
        state = graph._state
        order = appended_order(graph) if anchor is None else anchor._order & ~LAST_PLACE | state.tick()
        node = Node(graph, type, "", order, None, domain)
        if type in ROLES and not domain:
            node._role = ROLES[type]
        node._inputs = inputs
        node._attrs = attrs
        stem = f"{self.stem}/{type}" if self.stem else type
        if state.dialect.names_values:
            self._name_with_values(node, stem, outputs)
        else:
            node._name = state.node_names.fresh(stem.replace(":", "_"))
            node._outputs = tuple(map(functools.partial(Value, graph, node), range(outputs)))
            if anchor is not None and node._role is Role.OP:
                node._stream = state.dialect.stream_id(anchor) if anchor._stream is None else anchor._stream
        if not isinstance(attrs, SharedAttrs) and (subgraphs := subgraphs_in(node, attrs)):
            for subgraph in subgraphs:
                graph._check_adoptable(subgraph, node)
            node._subgraphs = subgraphs
        state.journal.write(events.SetPresent(node, False, True))
        self.created.append(node)
        return node

    def _name_with_values(self, node: Node, stem: str, outputs: int) -> None:
        """Name a node in a dialect that names values, and give it its outputs. An implicit one has only their name."""
        graph = self.graph
        node._implicit = node._role is not Role.OP and node._type != "Constant"
        if not node._implicit:
            stem = node._name = graph._state.node_names.fresh(stem)
        values = []
        for index in range(outputs):
            name = stem if node._implicit else f"{stem}_output_{index}"
            values.append(Value(graph, node, index, graph._state.value_names.fresh(name, reserved_names(graph))))
        node._outputs = tuple(values)

    def const(self, value: Any, dtype: DType | None = None) -> Value:
        """Add a Const."""
        return self.node("Const", (), {"value": Tensor.of(value, dtype)})._outputs[0]

    def _rename(self, node: Node, name: str) -> None:
        node.name = name
        if self.graph._state.dialect.names_values and not node._implicit:
            for value in node._outputs:
                fresh = self.graph._state.value_names.fresh(f"{name}_output_{value.index}", reserved_names(self.graph))
                edits.set_value_name(value, fresh)
