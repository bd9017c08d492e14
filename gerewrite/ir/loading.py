"""The steps by which a reader makes a graph: `new_graph`, then its nodes and their edges, and last `finish`.

Loading is no edit: nothing is journalled or checked. A broken file gives a broken graph, for `check` to report.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gerewrite.errors import printable
from gerewrite.ir import events
from gerewrite.ir.builder import appended_order
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, stored_name_of, subgraphs_in
from gerewrite.ir.node import Node
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.state import ModelState
from gerewrite.ir.tensor import Tensor, facts_by_type
from gerewrite.ir.value import Value


def new_graph(name: str, source: Any, owner: Dialect | Node) -> Graph:
    """The root graph of a model in that dialect, or a subgraph of that node. `source` is its message."""
    if isinstance(owner, Node):
        graph = owner._graph.new_subgraph(name)
        graph._parent = owner
        graph._state.has_subgraphs = True
    else:
        graph = Graph(name, _state=ModelState(owner))
    graph._source = source
    return graph


def add_node(graph: Graph, type: str, name: str, source: Any, outputs: Sequence[str], role: Role = Role.OP) -> Node:
    """Append a node with outputs of these names. Its message is written back as it is while it stays unedited."""
    node = Node(graph, type, name, appended_order(graph), source)
    node._role = role
    if len(outputs) == 1:
        node._outputs = (Value(graph, node, 0, outputs[0]),)
    else:
        node._outputs = tuple([Value(graph, node, index, each) for index, each in enumerate(outputs)])
    graph._nodes[node] = None
    return node


def add_implicit(
    graph: Graph, type: str, role: Role, attrs: dict[str, Any], outputs: Sequence[str] = (), source: Any = None
) -> Node:
    """Append a node for something that is none in the file, such as an input of an ONNX graph."""
    node = add_node(graph, type, "", source, outputs, role)
    node._implicit = True
    node._attrs = node._stored_attrs = attrs
    return node


def add_initializers(graph: Graph, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Append an implicit Const for each name and tensor. They are often half of a graph, so they come typed."""
    for name, tensor in tensors:
        node = Node(graph, "Const", "", appended_order(graph))
        node._role = Role.CONST
        node._implicit = True
        node._dirty = False
        node._attrs = node._stored_attrs = {"value": tensor}
        value = Value(graph, node, 0, name)
        value._facts = facts_by_type(tensor.dtype, tensor.shape)
        node._outputs = (value,)
        graph._nodes[node] = None


def add_outputs(node: Node, count: int) -> None:
    """Give a node outputs without names, until it has that many."""
    node._outputs += tuple(Value(node._graph, node, index) for index in range(len(node._outputs), count))


def undefined_value(graph: Graph, name: str) -> Value:
    """What a broken file reads, and never defines."""
    return Value(graph, None, 0, name)


def set_domain(node: Node, domain: str, overload: str = "") -> None:
    """Say whose operator a node is."""
    node._domain = domain
    node._overload = overload


def set_attrs(node: Node, attrs: dict[str, Any], *, has_subgraphs: bool = False) -> None:
    """Give a node frozen attributes. Otherwise they are decoded on first use."""
    node._attrs = node._stored_attrs = attrs
    if has_subgraphs:
        node._subgraphs = subgraphs_in(node, attrs)


def set_name(value: Value, name: str) -> None:
    """Give a value another name than it was made with."""
    value._name = name


def set_desc(value: Value, desc: TensorDesc | None, source: Any = None) -> None:
    """Give a value the type that the file states. `source` is the file's own message about the value."""
    value._desc = desc
    value._source = source


def set_input_descs(node: Node, descs: dict[int, TensorDesc]) -> None:
    """The same for a node's ports."""
    node._input_descs = descs


def connect(node: Node, inputs: list[Value | None], control_inputs: Iterable[Node] = ()) -> None:
    """Give a node its edges. A node may read one that is stored after it, so a reader makes all before this."""
    node._inputs = inputs
    events.link(node)
    for before in control_inputs:
        edge = events.SetControl(before, node, node._graph._state.tick())
        edge.store(edge.new)
        node._dirty = False


def values_by_name(graph: Graph) -> dict[str, Value]:
    """The outputs of its nodes so far. Where a broken file defines a name twice, the first counts."""
    return {value._name: value for node in reversed(graph._nodes) for value in reversed(node._outputs)}


def finish(graph: Graph, output_names: tuple[str, ...] = ()) -> Graph:
    """List a graph's nodes in the model's indexes."""
    graph._output_names = output_names
    graph._sorted = list(graph._nodes)
    by_type = graph._by_type
    for node in graph._nodes:
        node._present = True
        if node._type not in by_type:
            by_type[node._type] = {}
        by_type[node._type][node] = None
    for type in [each for each in by_type if isinstance(each, str) and "\n" in each]:
        escaping = _Multiline(type)
        by_type[escaping] = by_type.pop(type)
        for node in by_type[escaping]:
            node._type = escaping
    graph._state.node_names.add_all([node for node in graph._nodes if node._name], stored_name_of)
    values = [value for node in graph._nodes for value in node._outputs if value._name]
    graph._state.value_names.add_all(values, stored_name_of)
    return graph


class _Multiline(str):
    """An operator type with a line break. Messages quote names but not types, so it escapes itself in them."""

    def __format__(self, spec: str) -> str:
        return format(printable(str(self)), spec)
