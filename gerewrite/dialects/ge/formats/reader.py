"""Builds the IR from a GE model. Every node keeps its message, and attributes are decoded on demand."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from gerewrite.dialects.ge import attributes
from gerewrite.dialects.ge.descs import API_DTYPES, read_desc
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, GeDialect
from gerewrite.dialects.ge.formats import weights
from gerewrite.dialects.ge.formats.edges import split_entry
from gerewrite.dialects.ge.prototypes.catalog import declared, expand
from gerewrite.dialects.ge.schema import ModelDef
from gerewrite.errors import ReadError
from gerewrite.files import node_limit, wire
from gerewrite.files.reading import Source, Span
from gerewrite.ir.builder import ROLES
from gerewrite.ir.desc import PLAIN_FORMATS, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role
from gerewrite.ir.loading import GraphRecord, NodeRecord, ValueRecord, build_graph

MAX_SUBGRAPH_DEPTH = 100
# Old dumps leave out descs, so an edge may name an output that has none. A higher port than this is damage.
_MAX_UNDESCRIBED_OUTPUTS = 1000


def read_binary(source: Source) -> Graph:
    """Read an `.air` file, leaving its large tensors where they are."""
    blobs = wire.Blobs()
    return read_model(GeDialect(read_message(Span(source, 0, source.size), blobs), blobs), source.path)


def read_message(span: Span, blobs: wire.Blobs) -> Any:
    """A binary `ModelDef`, with a token for each large tensor."""
    skeleton = wire.strip(span, ModelDef.DESCRIPTOR, attributes.PAYLOADS, blobs, node_limit.Census(span.source))
    # GE's schema refuses names that are not UTF-8.
    with contextlib.suppress(DecodeError):
        return ModelDef.FromString(skeleton)
    try:
        return wire.parse_escaping(skeleton, ModelDef)
    except DecodeError:
        raise wire.WireError("protobuf cannot parse it") from None


def read_model(dialect: GeDialect, path: Path, *, adopts_orphans: bool = False) -> Graph:
    """Take over the dialect's `header`, which nobody may change afterwards.

    With `adopts_orphans`, each graph that no node names becomes the subgraph of an implicit node.
    """
    if not dialect.header.graph:
        raise ReadError(f"{path}: the GE model has no graph; it may be cut off")
    node_limit.require(sum(len(graph.op) for graph in dialect.header.graph), path)
    reader = _Reader(dialect, path)
    root = reader.graph(0, depth=0)
    for position in sorted(dialect.orphans) if adopts_orphans else ():
        if position in dialect.orphans:
            attrs = {"graph": reader.graph(position, depth=1)}
            root.nodes.append(NodeRecord("subgraph", is_implicit=True, attrs=attrs, has_subgraphs=True))
    graph = build_graph(root, dialect)
    weights.attach(graph, dialect, path)
    return graph


class _Reader:
    def __init__(self, dialect: GeDialect, path: Path) -> None:
        self._dialect = dialect
        self._path = path
        graphs = dialect.header.graph
        # Of two subgraphs with one name, the first counts.
        self._positions = {graphs[position].name: position for position in range(len(graphs) - 1, 0, -1)}
        dialect.orphans = set(range(len(graphs)))

    def graph(self, position: int, depth: int) -> GraphRecord:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ReadError(f"{self._path}: its subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep")
        proto = self._dialect.header.graph[position]
        self._dialect.orphans.remove(position)
        graph = GraphRecord(proto.name, [_node(message) for message in proto.op[:]], proto)
        by_name = {node.name: node for node in reversed(graph.nodes)}
        for node in graph.nodes:
            self._link(node, node.source.input[:], by_name, graph)
            if node.source.subgraph_name:
                self._read_subgraphs(node, depth)
        if proto.output and not any(node.role is Role.OUTPUT for node in graph.nodes):
            output = NodeRecord("NetOutput", role=Role.OUTPUT, is_implicit=True, attrs={})
            self._link(output, proto.output, by_name, graph)
            graph.nodes.append(output)
        return graph

    def _read_subgraphs(self, node: NodeRecord, depth: int) -> None:
        """Read the graphs that a node names, and list them among its attributes by their roles."""
        names = node.source.subgraph_name
        prototype = None if node.domain else declared(node.type)
        roles = [port.name for port in expand(prototype.subgraphs, len(names))] if prototype else []
        stored = node.source.attr
        node.attrs = {key: attributes.decode(stored[key], self._dialect.blobs) for key in sorted(stored)}
        node.has_subgraphs = True
        for index, name in enumerate(names):
            position = self._positions.get(name)
            if position is None or not name:
                continue
            if position not in self._dialect.orphans:
                raise ReadError(f"{self._path}: subgraph {name!r} is named by two nodes, or from within itself")
            role = roles[index] if index < len(roles) else f"_graph_{index}"
            node.attrs[role] = self.graph(position, depth + 1)

    def _link(
        self, node: NodeRecord, entries: Iterable[str], by_name: dict[str, NodeRecord], graph: GraphRecord
    ) -> None:
        inputs: list[ValueRecord | None] = []
        control_inputs = []
        for entry in entries:
            try:
                edge = split_entry(entry)
            except ValueError:
                message = f"input {entry!r} of {_label(node)} does not end in a port number"
                raise ReadError(f"{self._path}: {message}") from None
            if edge is None:
                inputs.append(None)
                continue
            name, port = edge
            producer = by_name.get(name)
            if producer is None or port >= max(len(producer.outputs), _MAX_UNDESCRIBED_OUTPUTS):
                message = f"{_label(node)} reads {entry!r}, which graph {graph.name!r} does not have"
                raise ReadError(f"{self._path}: {message}")
            if port < 0:
                control_inputs.append(producer)
                continue
            if port >= len(producer.outputs):
                undescribed = [ValueRecord() for _ in range(len(producer.outputs), port + 1)]
                producer.outputs = [*producer.outputs, *undescribed]
            inputs.append(producer.outputs[port])
        unconnected = len(node.input_descs or ()) - len(inputs)
        node.inputs = inputs + [None] * unconnected
        node.control_inputs = control_inputs


def _node(message: Any) -> NodeRecord:
    node = NodeRecord(message.type, message.name, message)
    attr = message.attr
    if DOMAIN_KEY in attr:
        node.domain = attr[DOMAIN_KEY].s.decode(errors="replace")
    if not node.domain:
        node.role = ROLES.get(node.type, Role.OP)
    is_source = node.role in (Role.INPUT, Role.CONST)
    node.outputs = [ValueRecord(desc=read_desc(desc, is_source=is_source)) for desc in message.output_desc[:]]
    if is_source and not node.outputs:
        node.outputs = [ValueRecord()]
    node.input_descs = {port: read_desc(desc, is_source=is_source) for port, desc in enumerate(message.input_desc[:])}
    if node.type == "FileConstant" and not node.domain:
        _type_by_attributes(node, attr)
    if "input_layout_info" in attr:
        _apply_layouts(attr["input_layout_info"], node.input_descs)
    if "output_layout_info" in attr:
        _apply_layouts(attr["output_layout_info"], dict(enumerate(value.desc for value in node.outputs)))
    return node


def _type_by_attributes(node: NodeRecord, attr: Any) -> None:
    """TorchAir leaves the output desc of a FileConstant at its defaults, so the attributes count."""
    if not node.outputs:
        node.outputs = [ValueRecord()]
    output = node.outputs[0]
    desc = output.desc or TensorDesc()
    if desc.format not in PLAIN_FORMATS:
        return
    if "dtype" in attr and attr["dtype"].WhichOneof("value") in ("dt", "i"):
        desc.dtype = API_DTYPES.get(attr["dtype"].dt or attr["dtype"].i)
    if "shape" in attr and min(attr["shape"].list.i, default=0) >= 0:
        desc.shape = tuple(attr["shape"].list.i)
    output.desc = desc


def _apply_layouts(info: Any, descs: Mapping[int, TensorDesc | None]) -> None:
    """Before TorchAir optimises a graph, the formats of ports are only in one list of ports and of formats."""
    for port, layout in zip(info.list.i, info.list.s, strict=False):
        desc = descs.get(port)
        if desc is not None and desc.format in (None, "ND"):
            desc.format = layout.decode(errors="replace") or None


def _label(node: NodeRecord) -> str:
    return f"{node.type} {node.name!r}" if node.name else node.type
