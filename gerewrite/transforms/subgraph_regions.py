"""Lifts the nodes of a subgraph into the root graph, so that a region of them can be cut out."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.errors import EditError, suggest
from gerewrite.ir import copies, edits, order, surgery
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, desc_of, facts_of, graphs_in, live_producer, outer_of, scopes_of, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.replay import replay_nodes
from gerewrite.ir.value import Value

# GE's operators whose subgraphs take the node's operands as they are, and how many operands they pass over.
_PASSING = {"If": 1, "Case": 1, "PartitionedCall": 0}


def scope_of(root: Graph, names: Sequence[str]) -> Graph:
    """The outermost graph that sees values of all these names. Raises `EditError` if there is not exactly one."""
    candidates = graphs_in(root)
    for name in names:
        if not any(_lookup(graph, name) for graph in graphs_in(root)):
            known = state_of(root).value_names if root.dialect == "onnx" else state_of(root).node_names
            raise EditError(f"graph {root.name!r} has no value {name!r}{suggest(name, known)}")
        candidates = [graph for graph in candidates if _lookup(graph, name)]
    outermost = [graph for graph in candidates if outer_of(graph) not in candidates]
    if not outermost:
        raise EditError(f"{list(names)} lie in subgraphs that do not see each other")
    if len(outermost) > 1:
        homes = " and ".join(f"{graph.name!r}" for graph in outermost)
        raise EditError(f"subgraphs {homes} each have {list(names)}; name a tensor that only one has")
    return outermost[0]


def _lookup(graph: Graph, name: str) -> Value | None:
    state = state_of(graph)
    # A failed lookup is slow, since it looks for a near name.
    if name not in (state.value_names if state.dialect.names_values else state.node_names) and ":" not in name:
        return graph.value(name) if name in graph.output_names else None
    try:
        return graph.value(name)
    except EditError:
        return None


class Hoisted:
    """Copies a subgraph's nodes into the root, in the place of the node that runs it, and makes its outputs the root's.

    What follows that node is left without inputs, to be cut away.
    """

    def __init__(self, inner: Graph) -> None:
        *scopes, root = scopes_of(inner)
        scopes.reverse()
        owners = [_owner(scope) for scope in scopes]
        self._inner = inner
        self._values: dict[Value, Value] = {}
        self._builder = GraphBuilder(root)
        self._after = {node for owner in owners for node in order.descendants([owner])}
        self._passed: set[Value] = set()
        for scope in scopes:
            nodes = [node for node in scope.topological_order() if node not in self._after and not node.is_output]
            replay_nodes(nodes, self._values, self._copy)
        root.set_outputs([])
        surgery.drop(owners[0])
        copies.keep_names({old: new for old, new in self._values.items() if old not in self._passed})
        root.set_outputs([self._values.get(value, value) for value in inner.outputs])

    def _copy(self, node: Node) -> Sequence[Value]:
        owner = _owner(node.graph)
        if node.is_input and node.graph.dialect == "ge" and owner.type in _PASSING:
            position = node.graph.inputs.index(node.outputs[0])
            operand = owner.inputs[node.attrs.get("_parent_node_index", position + _PASSING[owner.type])]
            if operand is not None:
                self._passed.add(node.outputs[0])
                return [self._values.get(operand, operand)]
        facts = [facts_of(value) for value in node.outputs]
        copy = copies.copy_node(self._builder, node, self._values)
        if node.is_input:
            attrs = {key: value for key, value in attrs_of(copy).items() if key != "_parent_node_index"}
            edits.set_attrs(copy, {**attrs, "index": len(copy.graph.inputs) - 1})
        for original, value, known in zip(node.outputs, copy.outputs, facts, strict=True):
            # Only the subgraph may have told the type: of a loop's state, or behind an operator of unknown meaning.
            if node.is_input or (value.dtype is None and known.dtype is not None):
                edits.set_desc(value, (desc_of(value) or TensorDesc()).replace(dtype=known.dtype, shape=known.shape))
            elif (desc := desc_of(original)) is not None:
                edits.update_desc(value, desc)
        return copy.outputs

    def value(self, value: Value) -> Value:
        """What now stands for a value that the subgraph saw."""
        if value.producer is not None:
            self._require_before(value.producer)
        return self._values.get(value, value)

    def node(self, node: Node) -> Node:
        """What now stands for a node of the subgraph, or of a graph around it."""
        self._require_before(node)
        if node.graph not in scopes_of(self._inner):
            raise EditError(f"{node.label} and subgraph {self._inner.name!r} lie in different subgraphs")
        if node.outputs:
            return live_producer(self.value(node.outputs[0]))
        return self._builder.copies.get(node, node)

    def _require_before(self, node: Node) -> None:
        if node in self._after:
            raise EditError(f"{node.label} runs subgraph {self._inner.name!r} or follows it, so no region has both")


def _owner(subgraph: Graph) -> Node:
    assert subgraph.parent is not None
    return subgraph.parent
