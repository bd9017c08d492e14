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
from gerewrite.ir import loading
from gerewrite.ir.builder import ROLES
from gerewrite.ir.desc import PLAIN_FORMATS, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, desc_of, input_descs_of, message_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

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
    graph = reader.graph(0, dialect, depth=0)
    for position in sorted(dialect.orphans) if adopts_orphans else ():
        if position in dialect.orphans:
            holder = loading.add_implicit(graph, "subgraph", Role.OP, {})
            loading.set_attrs(holder, {"graph": loading.finish(reader.graph(position, holder, depth=1))})
    loading.finish(graph)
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

    def graph(self, position: int, owner: GeDialect | Node, depth: int) -> Graph:
        """The caller finishes it."""
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ReadError(f"{self._path}: its subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep")
        proto = self._dialect.header.graph[position]
        self._dialect.orphans.remove(position)
        graph = loading.new_graph(proto.name, proto, owner)
        messages = proto.op[:]
        nodes = [_add_node(graph, message) for message in messages]
        by_name = {node.name: node for node in reversed(nodes)}
        for node, message in zip(nodes, messages, strict=True):
            self._link(node, message.input[:], by_name)
            if message.subgraph_name:
                self._read_subgraphs(node, depth)
        if proto.output and not any(node.is_output for node in nodes):
            self._link(loading.add_implicit(graph, "NetOutput", Role.OUTPUT, {}), proto.output, by_name)
        return graph

    def _read_subgraphs(self, node: Node, depth: int) -> None:
        """Read the graphs that a node names, and list them among its attributes by their roles."""
        names = message_of(node).subgraph_name
        prototype = None if node.domain else declared(node.type)
        roles = [port.name for port in expand(prototype.subgraphs, len(names))] if prototype else []
        stored = message_of(node).attr
        attrs = {key: attributes.decode(stored[key], self._dialect.blobs) for key in sorted(stored)}
        for index, name in enumerate(names):
            position = self._positions.get(name)
            if position is None or not name:
                continue
            if position not in self._dialect.orphans:
                raise ReadError(f"{self._path}: subgraph {name!r} is named by two nodes, or from within itself")
            role = roles[index] if index < len(roles) else f"_graph_{index}"
            attrs[role] = loading.finish(self.graph(position, node, depth + 1))
        loading.set_attrs(node, attrs)

    def _link(self, node: Node, entries: Iterable[str], by_name: dict[str, Node]) -> None:
        inputs: list[Value | None] = []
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
            if producer is None or (port >= _MAX_UNDESCRIBED_OUTPUTS and port >= len(producer.outputs)):
                message = f"{_label(node)} reads {entry!r}, which graph {node.graph.name!r} does not have"
                raise ReadError(f"{self._path}: {message}")
            if port < 0:
                control_inputs.append(producer)
                continue
            if port >= len(producer.outputs):
                loading.add_outputs(producer, port + 1)
            inputs.append(producer.outputs[port])
        inputs += [None] * (len(input_descs_of(node)) - len(inputs))
        loading.connect(node, inputs, control_inputs)


def _add_node(graph: Graph, message: Any) -> Node:
    type, attr = message.type, message.attr
    domain = attr[DOMAIN_KEY].s.decode(errors="replace") if DOMAIN_KEY in attr else ""
    role = Role.OP if domain else ROLES.get(type, Role.OP)
    is_source = role.is_input or role.is_const
    is_file_constant = type == "FileConstant" and not domain
    output_descs = message.output_desc[:]
    count = len(output_descs) or int(is_source or is_file_constant)
    node = loading.add_node(graph, type, message.name, message, [""] * count, role)
    if domain:
        loading.set_domain(node, domain)
    for value, desc in zip(node.outputs, output_descs, strict=False):
        loading.set_desc(value, read_desc(desc, is_source))
    if input_descs := message.input_desc[:]:
        loading.set_input_descs(node, {port: read_desc(desc, is_source) for port, desc in enumerate(input_descs)})
    if is_file_constant:
        _type_by_attributes(node.outputs[0], attr)
    if "input_layout_info" in attr:
        _apply_layouts(attr["input_layout_info"], input_descs_of(node))
    if "output_layout_info" in attr:
        _apply_layouts(attr["output_layout_info"], dict(enumerate(map(desc_of, node.outputs))))
    return node


def _type_by_attributes(output: Value, attr: Any) -> None:
    """TorchAir leaves the output desc of a FileConstant at its defaults, so the attributes count."""
    desc = desc_of(output) or TensorDesc()
    if desc.format not in PLAIN_FORMATS:
        return
    if "dtype" in attr and attr["dtype"].WhichOneof("value") in ("dt", "i"):
        desc.dtype = API_DTYPES.get(attr["dtype"].dt or attr["dtype"].i)
    if "shape" in attr and min(attr["shape"].list.i, default=0) >= 0:
        desc.shape = tuple(attr["shape"].list.i)
    loading.set_desc(output, desc)


def _apply_layouts(info: Any, descs: Mapping[int, TensorDesc | None]) -> None:
    """Before TorchAir optimises a graph, the formats of ports are only in one list of ports and of formats."""
    for port, layout in zip(info.list.i, info.list.s, strict=False):
        desc = descs.get(port)
        if desc is not None and desc.format in (None, "ND"):
            desc.format = layout.decode(errors="replace") or None


def _label(node: Node) -> str:
    return f"{node.type} {node.name!r}" if node.name else node.type
