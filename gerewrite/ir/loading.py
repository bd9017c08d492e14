"""The one call by which a reader makes a graph. It describes the file in records, and `build_graph` wires them up.

Loading is no edit: nothing is journalled or checked. A broken file gives a broken graph, for `check` to report.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from gerewrite.errors import printable
from gerewrite.ir import events
from gerewrite.ir.attrs import FrozenList
from gerewrite.ir.builder import appended_order
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, subgraphs_in
from gerewrite.ir.node import Node
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.state import ModelState
from gerewrite.ir.value import Value

_VALUE_OF = attrgetter("value")


@dataclass(slots=True, eq=False)
class ValueRecord:
    """A tensor. One that is no node's output becomes a value without a producer."""

    name: str = ""
    desc: TensorDesc | None = None
    # The file's own message about it.
    source: Any = None
    # What `build_graph` has made of it.
    value: Value | None = None


@dataclass(slots=True, eq=False)
class NodeRecord:
    """A node. `source` is its message, which is written back as it is while the node stays unedited."""

    type: str
    name: str = ""
    source: Any = None
    outputs: Sequence[ValueRecord] = ()
    inputs: Sequence[ValueRecord | None] = ()
    domain: str = ""
    overload: str = ""
    role: Role = Role.OP
    is_implicit: bool = False
    # Frozen values, with a `GraphRecord` for each subgraph. None leaves them to be decoded on first use.
    attrs: dict[str, Any] | None = None
    has_subgraphs: bool = False
    input_descs: dict[int, TensorDesc] | None = None
    control_inputs: Sequence[NodeRecord] = ()


@dataclass(slots=True, eq=False)
class GraphRecord:
    """A graph, with its nodes in stored order."""

    name: str
    nodes: list[NodeRecord]
    source: Any = None
    output_names: tuple[str, ...] = ()


def build_graph(record: GraphRecord, dialect: Dialect) -> Graph:
    """A new root graph, with its subgraphs."""
    return _Loader(dialect).graph(record, None)


class _Multiline(str):
    """An operator type with a line break. Messages quote names but not types, so it escapes itself in them."""

    def __format__(self, spec: str) -> str:
        return format(printable(str(self)), spec)


def _value(graph: Graph, producer: Node | None, index: int, record: ValueRecord) -> Value:
    value = Value(graph, producer, index, record.name)
    value._desc = record.desc
    value._source = record.source
    return value


class _Loader:
    def __init__(self, dialect: Dialect) -> None:
        self._state = ModelState(dialect)

    def graph(self, record: GraphRecord, parent: Node | None) -> Graph:
        graph = Graph(record.name, _state=self._state)
        graph._source = record.source
        graph._output_names = record.output_names
        if parent is not None:
            self._state.has_subgraphs = True
            graph._parent = parent
            graph._outer = parent._graph
        # A node may read one that is stored after it, so all exist before any is wired.
        nodes = {each: self._node(graph, each) for each in record.nodes}
        for each, node in nodes.items():
            if each.inputs or each.control_inputs:
                self._wire(node, each, nodes)
            if each.has_subgraphs:
                self._adopt_subgraphs(node, each.attrs or {})
        for node in nodes.values():
            events.enter(node)
        return graph

    def _node(self, graph: Graph, record: NodeRecord) -> Node:
        type = _Multiline(record.type) if isinstance(record.type, str) and "\n" in record.type else record.type
        node = Node(graph, type, record.name, appended_order(graph), record.source, record.domain)
        node._overload = record.overload
        node._role = record.role
        node._implicit = record.is_implicit
        if record.input_descs:
            node._input_descs = record.input_descs
        if record.attrs is not None:
            node._attrs = node._stored_attrs = record.attrs
        for index, each in enumerate(record.outputs):
            each.value = _value(graph, node, index, each)
        node._outputs = tuple(map(_VALUE_OF, record.outputs))
        return node

    def _wire(self, node: Node, record: NodeRecord, nodes: Mapping[NodeRecord, Node]) -> None:
        for each in record.inputs:
            if each is not None and each.value is None:
                each.value = _value(node._graph, None, 0, each)
            node._inputs.append(None if each is None else each.value)
        for before in record.control_inputs:
            edge = events.SetControl(nodes[before], node, self._state.tick())
            edge.store(edge.new)
            node._dirty = False

    def _adopt_subgraphs(self, node: Node, stored: Mapping[str, Any]) -> None:
        attrs = {key: self._attribute(value, node) for key, value in stored.items()}
        node._subgraphs = subgraphs_in(node, attrs)
        node._attrs = node._stored_attrs = attrs

    def _attribute(self, value: Any, node: Node) -> Any:
        if isinstance(value, GraphRecord):
            return self.graph(value, node)
        if isinstance(value, list) and value and isinstance(value[0], GraphRecord):
            return FrozenList(self.graph(each, node) for each in value)
        return value
