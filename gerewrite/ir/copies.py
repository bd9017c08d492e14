"""Copies nodes, with their subgraphs, into a graph of the same dialect."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from gerewrite.ir import edits, events, type_state
from gerewrite.ir.attrs import FrozenList
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    Role,
    attrs_of,
    facts_of,
    graphs_in,
    live_producer,
    output_node_of,
    reserved_names,
    subgraphs_in,
)
from gerewrite.ir.node import Node
from gerewrite.ir.replay import replay
from gerewrite.ir.shared_attrs import SharedAttrs
from gerewrite.ir.value import Value


def copy_node(builder: GraphBuilder, node: Node, values: MutableMapping[Value, Value]) -> Node:
    """Add a copy that reads `values[v]` where the original reads `v`, and record its outputs there too."""

    attrs = attrs_of(node) if isinstance(attrs_of(node), SharedAttrs) else dict(attrs_of(node))
    if node._subgraphs:
        attrs = {key: _with_copied_graphs(value, builder.graph, values) for key, value in attrs.items()}
    inputs = [None if value is None else values.get(value, value) for value in node._inputs]
    copy = builder.node(node.type, inputs, attrs, len(node._outputs), node.domain)
    copy._definition = node._definition
    copy._overload = node._overload
    names_values = node.graph._state.dialect.names_values
    for old, new in zip(node._outputs, copy._outputs, strict=True):
        values[old] = new
        # In ONNX an output without a name is one that is not computed.
        if names_values and not old._name:
            edits.set_value_name(new, old._name)
        if old._desc is not None and (node._role is Role.INPUT or not names_values):
            edits.set_desc(new, old._desc)
    if node._input_descs and not names_values:
        edits.set_input_descs(copy, node._input_descs)
    copy_control_edges(builder, node, copy)
    return copy


def copy_control_edges(builder: GraphBuilder, node: Node, copy: Node) -> None:
    """Note `copy` as that of `node`, and have it run after the copies of what `node` runs after."""
    for before in node.get_in_control_nodes() if node._before else ():
        if before in builder.copies:
            edits.set_control(builder.copies[before], copy, True)
    builder.copies[node] = copy


def _with_copied_graphs(attribute: object, outer: Graph, values: MutableMapping[Value, Value]) -> object:
    if isinstance(attribute, Graph):
        return copy_subgraph(outer, attribute, values)
    if isinstance(attribute, list):
        return FrozenList(_with_copied_graphs(item, outer, values) for item in attribute)
    return attribute


def copy_subgraph(outer: Graph, original: Graph, values: MutableMapping[Value, Value], name: str = "") -> Graph:
    """A copy of a subgraph, to give to a node of `outer`."""
    graph = outer.new_subgraph(name or _free_graph_name(outer, original.name))
    builder = GraphBuilder(graph)
    graph.set_outputs(replay(original, values, lambda node: copy_node(builder, node, values).outputs))
    old = output_node_of(original)
    new = output_node_of(graph)
    if old is not None and new is not None:
        edits.set_input_descs(new, old._input_descs)
    return graph


def _free_graph_name(outer: Graph, name: str) -> str:
    """GE finds a subgraph by its name, so no two may share one. ONNX does not care."""
    state = outer._state
    if state.dialect.names_values or all(graph.name != name for graph in graphs_in(outer.root())):
        return name
    return f"{name}_{state.tick()}"


def inline(
    builder: GraphBuilder, original: Graph, inputs: Sequence[Value], values: dict[Value, Value] | None = None
) -> list[Value]:
    """Copy a graph's operators and constants, with `inputs` for its own. Returns the copies of its outputs.

    `values` gains the copy of every value.
    """
    copies = {} if values is None else values
    names = builder.graph._state.node_names

    def emit(node: Node) -> Sequence[Value]:
        copy = copy_node(builder, node, copies)
        if node._name and all(holder.graph is not builder.graph for holder in names.holders(node._name)):
            edits.set_node_name(copy, node._name)
        return copy.outputs

    return replay(original, copies, emit, inputs)


def keep_names(copies: Mapping[Value, Value]) -> None:
    """Give copies, and their nodes, the names of their originals, with a suffix where a name is taken.

    In ONNX they also take over the originals' messages, and so their doc strings and metadata.
    """
    for original, copy in copies.items():
        state = copy.graph._state
        node = original.producer
        twin = live_producer(copy)
        if state.dialect.names_values and original._name != copy._name:
            copy.name = state.value_names.fresh(original._name, reserved_names(copy.graph.root()))
        if node is None or original.index or twin._implicit:
            continue
        if node._name != twin._name:
            edits.set_node_name(twin, node._name and state.node_names.fresh(node._name))
        if state.dialect.names_values:
            state.journal.write(events.SetField(twin, "_source", node._source))


def as_it_was(node: Node, attrs: dict[str, Any], input_descs: Mapping[int, TensorDesc]) -> Node:
    """A node in no graph that stands for `node` before some edits, with the attributes and types that it had then.

    It reads nothing until `rewire_past` is called.
    """
    past = Node(node.graph, node.type, node._name, node._order, node._source, node.domain)
    past._role = node._role
    past._implicit = node._implicit
    past._definition = node._definition
    past._overload = node._overload
    past._attrs = attrs
    past._subgraphs = subgraphs_in(node, attrs)
    past._input_descs = dict(input_descs)
    past._outputs = tuple(Value(node.graph, past, value.index, value._name) for value in node._outputs)
    for copy, value in zip(past._outputs, node._outputs, strict=True):
        copy._desc = value._desc
        type_state.record(copy, value._recorded or facts_of(value))
    return past


def rewire_past(past: Node, inputs: Sequence[Value | None], readers: Sequence[Iterable[tuple[Node, int]]]) -> None:
    """Give a node from `as_it_was` its inputs, and each output its readers. No node of the graph notices."""
    past._inputs = list(inputs)
    for value, uses in zip(past._outputs, readers, strict=True):
        value._uses = dict.fromkeys(uses)
        value._returns = sum(reader.is_output for reader, _ in value._uses)
