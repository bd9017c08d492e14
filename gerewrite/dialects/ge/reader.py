"""Builds the IR from a GE model. Every node keeps its message, and attributes are decoded on demand."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from gerewrite.dialects import raw_names, wire
from gerewrite.dialects.files import Source, Span, WeightFiles, require_node_count
from gerewrite.dialects.ge import attributes
from gerewrite.dialects.ge.descs import read_desc
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, GeDialect
from gerewrite.dialects.ge.edges import split_entry
from gerewrite.dialects.ge.prototypes import expand, prototype_of
from gerewrite.dialects.ge.schema import ModelDef
from gerewrite.errors import GerewriteWarning, ReadError
from gerewrite.ir import edits
from gerewrite.ir.builder import ROLES, appended_order
from gerewrite.ir.graph import MAX_PORTS, Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.state import Book
from gerewrite.ir.value import Value

MAX_SUBGRAPH_DEPTH = 100


def read_binary(source: Source) -> Graph:
    """Read an `.air` file, leaving its large tensors where they are."""
    blobs = wire.Blobs()
    return read_model(GeDialect(read_message(Span(source, 0, source.size), blobs), blobs), source.path)


def read_message(span: Span, blobs: wire.Blobs) -> Any:
    """A binary `ModelDef`, with a token for each large tensor."""
    try:
        return wire.parse(wire.strip(span, ModelDef.DESCRIPTOR, attributes.PAYLOADS, blobs), ModelDef)
    except DecodeError:
        raise wire.WireError("protobuf cannot parse it") from None


def read_model(dialect: GeDialect, path: Path, *, needs_weights: bool = True, adopts_orphans: bool = False) -> Graph:
    """Take over the dialect's `header`, which nobody may change afterwards.

    Without `needs_weights`, a FileConstant's file may be missing, as it is when a dump has left its machine.
    """
    if not dialect.header.graph:
        raise ReadError(f"{path}: the GE model has no graph; it may be cut off")
    require_node_count(sum(len(graph.op) for graph in dialect.header.graph), path)
    reader = _Reader(dialect, path, needs_weights)
    root = reader.graph(0, None)
    waiting = [(root, 0)]
    while waiting:
        graph, depth = waiting.pop()
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ReadError(f"{path}: its subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep")
        for node in graph._nodes:
            if node._source is not None and node._source.subgraph_name:
                waiting += [(subgraph, depth + 1) for subgraph in reader.subgraphs(node)]
    for position in sorted(dialect.orphans) if adopts_orphans else ():
        holder = Node(root, "subgraph", "", appended_order(root))
        holder._implicit, holder._subgraphs = True, (reader.graph(position, holder),)
        holder._attrs = holder._stored_attrs = {"graph": holder._subgraphs[0]}
        edits.enter(holder)
    return root


def location_key(op: Any) -> str | None:
    """The attribute that names the file with a node's weights, if one does."""
    return next((key for key in ("location", "file_path") if key in op.attr and op.attr[key].s), None)


class _Reader:
    def __init__(self, dialect: GeDialect, path: Path, needs_weights: bool) -> None:
        self.needs_weights = needs_weights
        self.dialect = dialect
        self.path = path
        self.book = Book(dialect)
        self.files = WeightFiles(path)
        graphs = dialect.header.graph
        self.positions = {graphs[position].name: position for position in range(len(graphs) - 1, 0, -1)}
        dialect.orphans = set(range(len(graphs)))

    def graph(self, position: int, parent: Node | None) -> Graph:
        proto = self.dialect.header.graph[position]
        self.dialect.orphans.remove(position)
        graph = Graph(proto.name, _book=self.book)
        graph._source, graph.parent, graph._outer = proto, parent, parent.graph if parent else None
        nodes = [self._node(graph, source) for source in proto.op]
        by_name = {node._name: node for node in reversed(nodes)}
        for node in nodes:
            self._link(node, node._source.input, by_name)
            node._inputs += [None] * (len(node._input_descs) - len(node._inputs))
        if proto.output and not any(node.is_output for node in nodes):
            output = Node(graph, "NetOutput", "", appended_order(graph))
            output._role, output._implicit, output._attrs = Role.OUTPUT, True, {}
            self._link(output, proto.output, by_name)
            nodes.append(output)
        for node in nodes:
            edits.enter(node)
            node._dirty = False
        return graph

    def subgraphs(self, node: Node) -> tuple[Graph, ...]:
        """Read the graphs that a node names, and list them among its attributes by their roles."""
        names, prototype = node._source.subgraph_name, prototype_of(node)
        roles = [port.name for port in expand(prototype.subgraphs, len(names))] if prototype else []
        attrs = node._attr_dict()
        for index, name in enumerate(names):
            if (position := self.positions.get(name)) is None or not name:
                continue
            if position not in self.dialect.orphans:
                raise ReadError(f"{self.path}: subgraph {name!r} is named by two nodes, or from within itself")
            attrs[roles[index] if index < len(roles) else f"_graph_{index}"] = self.graph(position, node)
        node._subgraphs = node._subgraphs_in(attrs)
        return node._subgraphs

    def _node(self, graph: Graph, source: Any) -> Node:
        node = Node(graph, source.type, source.name, appended_order(graph), source)
        if DOMAIN_KEY in source.attr:
            node.domain = source.attr[DOMAIN_KEY].s.decode(errors="replace")
        node._role = Role.OP if node.domain else ROLES.get(node.type, Role.OP)
        is_source = node._role in (Role.INPUT, Role.CONST)
        node._outputs = tuple([Value(graph, node, index) for index in range(len(source.output_desc))])
        for value, desc in zip(node._outputs, source.output_desc, strict=True):
            value._desc = read_desc(desc, is_source=is_source)
        if is_source and not node._outputs:
            node._outputs = (Value(graph, node, 0),)
        if source.input_desc:
            node._input_descs = {k: read_desc(desc, is_source=is_source) for k, desc in enumerate(source.input_desc)}
        if node._role is Role.CONST and "location" in source.attr:
            self._find_weights(node, "location")
        elif node.type == "FileConstant" and (key := location_key(source)):
            try:
                self._find_weights(node, key)
            except ReadError as error:
                # An absolute path is for the machine that runs the model, and is written back as it is.
                if self.needs_weights and not source.attr[key].s.startswith(b"/"):
                    raise
                warnings.warn(f"{error}; its value is unknown, and its path stays as it is", GerewriteWarning, 2)
        return node

    def _find_weights(self, node: Node, key: str) -> None:
        attr = node._source.attr
        location = raw_names.decode(attr[key].s)
        if not location or (node._role is Role.CONST and ("value" not in attr or attr["value"].t.data)):
            return
        offset, length = (attr[name].i if name in attr else 0 for name in ("offset", "length"))
        span = self.dialect.outside[node] = self.files.span(node._name, location, offset, length or None)
        self.dialect.side_files[location] = Span(span.source, 0, span.source.size)

    def _link(self, node: Node, entries: Any, by_name: dict[str, Node]) -> None:
        for entry in entries:
            try:
                edge = split_entry(entry)
            except ValueError:
                raise ReadError(f"{self.path}: input {entry!r} of {node.label} does not end in a port number") from None
            if edge is None:
                node._inputs.append(None)
                continue
            producer, port = by_name.get(edge[0]), edge[1]
            if producer is None or port >= max(len(producer._outputs), MAX_PORTS // 1000):
                raise ReadError(
                    f"{self.path}: {node.label} reads {entry!r}, which graph {node.graph.name!r} does not have"
                )
            if port < 0:
                edits.store_control(node, producer, self.book.tick())
                continue
            if port >= len(producer._outputs):
                missing = range(len(producer._outputs), port + 1)
                producer._outputs += tuple(Value(node.graph, producer, index) for index in missing)
            node._inputs.append(producer._outputs[port])
