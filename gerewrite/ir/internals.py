"""What gerewrite's own packages may read of a node, a value or a graph, beyond the public API.

These are functions and not attributes, so that an editor does not offer them to the author of a pass. Many return
the live list, dict or message, which nobody may change: edits go through `edits.py`. Those made by `attrgetter` run
in C, and cost no more than an attribute.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

from gerewrite.errors import ArgumentError, EditError
from gerewrite.ir import protocols

if TYPE_CHECKING:
    from gerewrite.ir.desc import Facts, TensorDesc
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.journal import Journal
    from gerewrite.ir.node import Node, Origin
    from gerewrite.ir.state import ModelState
    from gerewrite.ir.tensor import Tensor
    from gerewrite.ir.value import Value

# A port number above this is a mistake, and would allocate that many gaps.
MAX_PORTS = 1_000_000


class Role:
    """What a node is to its graph, whatever the dialect calls it. Not an `Enum`, whose members are slow to look up."""

    OP: ClassVar[Role]
    INPUT: ClassVar[Role]
    CONST: ClassVar[Role]
    OUTPUT: ClassVar[Role]

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_operator = name == "OP"
        self.is_input = name == "INPUT"
        self.is_const = name == "CONST"
        self.is_output = name == "OUTPUT"

    def __reduce__(self) -> str:
        """A copy is the member itself."""
        return f"Role.{self._name}"


Role.OP, Role.INPUT, Role.CONST, Role.OUTPUT = map(Role, ("OP", "INPUT", "CONST", "OUTPUT"))

# What the file has

# The message that it was read from, if any.
message_of: Callable[[Node | Value | Graph | TensorDesc], Any] = attrgetter("_source")
# The name that the file has for the node or the value itself. In GE, a value has none.
stored_name_of: Callable[[Node | Value], str] = attrgetter("_name")
# Whether the file has no such node, as for ONNX's inputs, initializers and outputs.
is_implicit: Callable[[Node], bool] = attrgetter("_implicit")
# Whether the node's message cannot be written back as it is.
is_edited: Callable[[Node], bool] = attrgetter("_dirty")
# The attributes as decoded from the file. Writers encode only those that are other objects now.
file_attrs_of: Callable[[Node], Mapping[str, Any]] = attrgetter("_stored_attrs")
# An origin that the file does not have yet.
new_origin_of: Callable[[Node], Origin | None] = attrgetter("_origin")

# Nodes

role_of: Callable[[Node], Role] = attrgetter("_role")
# A number that sorts nodes into their stored order.
position_of: Callable[[Node], int] = attrgetter("_order")
# As `node.inputs`, but a node that is in no graph keeps them. The checks look at such nodes, through the dialects.
inputs_of: Callable[[Node], Sequence[Value | None]] = attrgetter("_inputs")
# The descs that are stated for its ports.
input_descs_of: Callable[[Node], Mapping[int, TensorDesc]] = attrgetter("_input_descs")
# The nodes that control edges put before it and after it, unsorted.
control_inputs_of: Callable[[Node], Collection[Node]] = attrgetter("_before")
control_outputs_of: Callable[[Node], Collection[Node]] = attrgetter("_after")
# As `attrs_of`, but None until they are decoded.
decoded_attrs_of: Callable[[Node], Mapping[str, Any] | None] = attrgetter("_attrs")
# The stream that a pass or the planner has put it on.
stream_of: Callable[[Node], int | None] = attrgetter("_stream")
# Why inference last failed here, if it did.
type_fault_of: Callable[[Node], str | None] = attrgetter("_fault")
# The custom operator that a pass built it as.
definition_of: Callable[[Node], Any] = attrgetter("_definition")


def attrs_of(node: Node) -> dict[str, Any]:
    """A node's attributes in their stored form, where a tensor is not read yet."""
    if node._attrs is None:
        node._stored_attrs = node._graph._state.dialect.decode_attrs(node)
        node._attrs = node._stored_attrs
    return node._attrs


def shown_name_of(node: Node) -> str:
    """What lists and reports call a node. One without a name goes by that of its first result."""
    return node.name or next((value.name for value in node.outputs), "")


def subgraphs_in(node: Node, attrs: Mapping[str, Any]) -> tuple[Graph, ...]:
    """The graphs among some attributes of a node."""
    graph_type = type(node._graph)
    found: list[Graph] = []
    for value in attrs.values():
        if isinstance(value, graph_type):
            found.append(value)
        elif isinstance(value, list):
            found += [item for item in value if isinstance(item, graph_type)]
    return tuple(found)


def check_port(node: Node, index: int, count: int, side: str) -> None:
    """Refuse an index that is not one of `count` ports."""
    if not isinstance(index, int):
        raise ArgumentError(f"a port index is an int, not {index!r}")
    if not 0 <= index < count:
        raise EditError(f"{node.label} has no {side} {index}; it has {count}")


def require_present(node: Node) -> None:
    """Refuse a node that has been removed."""
    if not node._present:
        raise EditError(f"{node.label} has been removed from the graph")


# Values

# Each node and port that reads it, unsorted.
readers_of: Callable[[Value], Collection[tuple[Node, int]]] = attrgetter("_uses")
# The type that the file or a pass states.
desc_of: Callable[[Value], TensorDesc | None] = attrgetter("_desc")
# The format that a desc states.
format_of: Callable[[TensorDesc], str | None] = attrgetter("format")
# As `facts_of`, but None until they are computed.
cached_facts_of: Callable[[Value], Facts | None] = attrgetter("_facts")
# What held when types were last recorded.
recorded_facts_of: Callable[[Value], Facts | None] = attrgetter("_recorded")


def facts_of(value: Value) -> Facts:
    """All that is known of a value. Unlike `value.shape`, asking does not count as relying on it."""
    return value._facts or protocols.services().infer(value)


def tensor_of(value: Value) -> Tensor | None:
    """What a Const holds, not read yet."""
    if value._producer is None or value._producer._role is not Role.CONST:
        return None
    return value._graph._state.dialect.tensor(value._producer)


def live_producer(value: Value) -> Node:
    """A value's producer. Raises `EditError` if that is not in the graph."""
    if value._producer is None:
        raise EditError(f"nothing produces {value.name!r}")
    require_present(value._producer)
    return value._producer


# Graphs

# What a graph shares with all graphs of its model.
state_of: Callable[[Graph], ModelState] = attrgetter("_state")
dialect_of: Callable[[Graph], protocols.Dialect] = attrgetter("_state.dialect")
journal_of: Callable[[Graph], Journal] = attrgetter("_state.journal")
# The graph around it, even before a node has adopted it.
outer_of: Callable[[Graph], Graph | None] = attrgetter("_outer")
# Its own nodes, unsorted.
members_of: Callable[[Graph], Collection[Node]] = attrgetter("_nodes")
# Its own nodes of each native type.
nodes_by_type: Callable[[Graph], Mapping[str, Collection[Node]]] = attrgetter("_by_type")
# The attributes that passes have set on a GE graph.
graph_attrs_of: Callable[[Graph], Mapping[str, Any]] = attrgetter("_attrs")


def graphs_in(outermost: Graph) -> list[Graph]:
    """A graph and its subgraphs, each before its own."""
    if not outermost._state.has_subgraphs:
        return [outermost]
    graphs = []
    stack = [outermost]
    while stack:
        graph = stack.pop()
        graphs.append(graph)
        owners = sorted((node for node in graph._nodes if node._subgraphs), key=position_of)
        stack += reversed([subgraph for node in owners for subgraph in node._subgraphs])
    return graphs


def scopes_of(innermost: Graph) -> Iterator[Graph]:
    """A graph, then each one around it."""
    graph: Graph | None = innermost
    while graph is not None:
        yield graph
        graph = graph._outer


def input_nodes_of(graph: Graph) -> list[Node]:
    """The Data nodes, by their `index`."""
    types = ("Data", "RefData", "AippData", "Input")
    nodes = [node for type in types for node in graph._by_type.get(type, ()) if node._role is Role.INPUT]

    def rank(node: Node) -> tuple[int, int]:
        index = attrs_of(node).get("index")
        return index if isinstance(index, int) else MAX_PORTS, node._order

    return sorted(nodes, key=rank)


def output_node_of(graph: Graph) -> Node | None:
    """The NetOutput, if the graph has one."""
    nodes = (node for node in graph._by_type.get("NetOutput", ()) if node._role is Role.OUTPUT)
    return min(nodes, key=position_of, default=None)


def reserved_names(graph: Graph) -> frozenset[str]:
    """The names of a graph's outputs, which no new value may take."""
    if graph._reserved[0] is not graph._output_names:
        graph._reserved = graph._output_names, frozenset(graph._output_names)
    return graph._reserved[1]


def check_visible(graph: Graph, value: Value) -> None:
    """Refuse a value that the graph's nodes cannot read."""
    if value._producer is None or not value._producer._present:
        live_producer(value)
    if value._graph is not graph and not graph.sees(value):
        raise EditError(f"{value.name!r} belongs to graph {value.graph.name!r}, which {graph.name!r} cannot read")
