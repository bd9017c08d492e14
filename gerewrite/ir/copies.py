"""Copies nodes, with their subgraphs, into a graph of the same dialect."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from gerewrite.ir import edits, order
from gerewrite.ir.attrs import FrozenList
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value


def copy_node(builder: GraphBuilder, node: Node, values: MutableMapping[Value, Value]) -> Node:
    """Add a copy that reads `values[v]` where the original reads `v`, and record its outputs there too."""

    def adopt(attribute: Any) -> Any:
        if isinstance(attribute, Graph):
            return copy_subgraph(builder.graph, attribute, values)
        return FrozenList(map(adopt, attribute)) if isinstance(attribute, list) else attribute

    attrs = (
        {key: adopt(value) for key, value in node._attr_dict().items()} if node._subgraphs else dict(node._attr_dict())
    )
    inputs = [None if value is None else values.get(value, value) for value in node._inputs]
    copy = builder.node(node.type, inputs, attrs, len(node._outputs), node.domain)
    copy._definition, copy._overload = node._definition, node._overload
    names_values = node.graph._book.dialect.names_values
    for old, new in zip(node._outputs, copy._outputs, strict=True):
        values[old] = new
        # In ONNX an output without a name is one that is not computed.
        if names_values and not old._name:
            edits.set_value_name(new, old._name)
        if old._desc is not None and (node._role is Role.INPUT or not names_values):
            edits.set_desc(new, old._desc)
    if node._input_descs and not names_values:
        edits.set_input_descs(copy, node._input_descs)
    for before in node.get_in_control_nodes():
        if before in builder.copies:
            edits.set_control(builder.copies[before], copy, True)
    builder.copies[node] = copy
    return copy


def copy_subgraph(outer: Graph, original: Graph, values: MutableMapping[Value, Value], name: str = "") -> Graph:
    """A copy of a subgraph, to give to a node of `outer`."""
    taken = {graph.name for graph in outer._root()._graphs()} if not outer._book.dialect.names_values else set()
    graph = outer.new_subgraph(
        f"{original.name}_{outer._book.tick()}" if not name and original.name in taken else name or original.name
    )
    builder = GraphBuilder(graph)
    for node in order.sort(original)[0]:
        if not node.is_output:
            copy_node(builder, node, values)
    graph.set_outputs([values.get(value, value) for value in original.outputs])
    old, new = original._output_node(), graph._output_node()
    if old is not None and new is not None:
        edits.set_input_descs(new, old._input_descs)
    return graph


def inline(
    builder: GraphBuilder, original: Graph, inputs: Sequence[Value], values: dict[Value, Value] | None = None
) -> list[Value]:
    """Copy a graph's operators and constants, with `inputs` for its own. Returns the copies of its outputs.

    `values` gains the copy of every value.
    """
    values = {} if values is None else values
    values.update(zip(original.inputs, inputs, strict=True))
    for node in order.sort(original)[0]:
        if node._role in (Role.OP, Role.CONST):
            copy = copy_node(builder, node, values)
            if node._name and not any(
                each.graph is builder.graph for each in builder.graph._book.node_names.holders(node._name)
            ):
                edits.set_node_name(copy, node._name)
    return [values.get(value, value) for value in original.outputs]


def keep_names(copies: Mapping[Value, Value]) -> None:
    """Give copies, and their nodes, the names of their originals, with a suffix where a name is taken.

    In ONNX they also take over the originals' messages, and so their doc strings and metadata.
    """
    for original, copy in copies.items():
        book, node, twin = copy.graph._book, original.producer, copy._live_producer()
        if book.dialect.names_values and original._name != copy._name:
            copy.name = book.value_names.fresh(original._name, copy.graph._root()._output_names)
        if node is None or original.index or twin._implicit:
            continue
        if node._name != twin._name:
            edits.set_node_name(twin, node._name and book.node_names.fresh(node._name))
        if book.dialect.names_values:
            edits.set_field(twin.graph, twin, "_source", node._source)
