"""Builds the IR from a GE model. Every node keeps its message, and attributes are decoded on demand."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from gerewrite.dialects.ge import attributes
from gerewrite.dialects.ge.descs import API_DTYPES, read_desc
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, GeDialect
from gerewrite.dialects.ge.formats import weights
from gerewrite.dialects.ge.formats.edges import split_entry
from gerewrite.dialects.ge.prototypes.catalog import declared, expand
from gerewrite.dialects.ge.schema import GraphDef, ModelDef, OpDef, PackedModel, recast
from gerewrite.errors import ReadError
from gerewrite.files import node_limit, wire
from gerewrite.files.reading import Source, Span
from gerewrite.ir import loading
from gerewrite.ir.builder import ROLES
from gerewrite.ir.desc import PLAIN_FORMATS, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, attrs_of, input_descs_of, message_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

MAX_SUBGRAPH_DEPTH = 100
# Old dumps leave out descs, so an edge may name an output that has none. A higher port than this is damage.
_MAX_UNDESCRIBED_OUTPUTS = 1000
_READ_HERE = frozenset({DOMAIN_KEY, "input_layout_info", "output_layout_info"})


def read_binary(source: Source) -> Graph:
    """Read an `.air` file, leaving its large tensors where they are."""
    blobs = wire.Blobs()
    skeleton = _skeleton(Span(source, 0, source.size), blobs)
    with contextlib.suppress(DecodeError):
        return read_model(GeDialect(PackedModel.FromString(skeleton), blobs), source.path)
    return read_model(GeDialect(_parsed(skeleton), blobs), source.path)


def read_message(span: Span, blobs: wire.Blobs) -> Any:
    """A binary `ModelDef`, with a token for each large tensor."""
    return _parsed(_skeleton(span, blobs))


def _skeleton(span: Span, blobs: wire.Blobs) -> bytes:
    return wire.strip(span, ModelDef.DESCRIPTOR, attributes.PAYLOADS, blobs, node_limit.Census(span.source))


def _parsed(skeleton: bytes) -> Any:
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
            loading.set_attrs(
                holder, {"graph": loading.finish(reader.graph(position, holder, depth=1))}, has_subgraphs=True
            )
    loading.finish(graph)
    # The graphs that no node names are only written back, but a damaged one must not be.
    for position in dialect.orphans:
        recast(dialect.header.graph[position], GraphDef)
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
        nodes = [_add_node(graph, message, self._dialect.attrs_of_message(message)) for message in messages]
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
        attrs = dict(attrs_of(node))
        for index, name in enumerate(names):
            position = self._positions.get(name)
            if position is None or not name:
                continue
            if position not in self._dialect.orphans:
                raise ReadError(f"{self._path}: subgraph {name!r} is named by two nodes, or from within itself")
            role = roles[index] if index < len(roles) else f"_graph_{index}"
            attrs[role] = loading.finish(self.graph(position, node, depth + 1))
        loading.set_attrs(node, attrs, has_subgraphs=True)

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


def _add_node(graph: Graph, message: Any, attrs: dict[str, Any]) -> Node:
    type = message.type
    # The few nodes that need more than their decoded attributes are parsed whole.
    stored = recast(message, OpDef).attr if type == "FileConstant" or not _READ_HERE.isdisjoint(attrs) else {}
    domain = stored[DOMAIN_KEY].s.decode(errors="replace") if DOMAIN_KEY in stored else ""
    role = Role.OP if domain else ROLES.get(type, Role.OP)
    is_source = role.is_input or role.is_const
    outputs = [read_desc(desc, is_source) for desc in message.packed_output_desc[:]]
    inputs = [read_desc(desc, is_source) for desc in message.packed_input_desc[:]]
    if type == "FileConstant" and not domain:
        outputs[:1] = [_typed_by_attributes(next(iter(outputs), TensorDesc()), stored)]
    if stored:
        _apply_layouts(stored.get("input_layout_info"), inputs)
        _apply_layouts(stored.get("output_layout_info"), outputs)
    node = loading.add_node(graph, type, message.name, message, [""] * (len(outputs) or is_source), role)
    loading.set_attrs(node, attrs)
    if domain:
        loading.set_domain(node, domain)
    for value, desc in zip(node.outputs, outputs, strict=False):
        loading.set_desc(value, desc)
    if inputs:
        loading.set_input_descs(node, dict(enumerate(inputs)))
    return node


def _typed_by_attributes(desc: TensorDesc, attr: Any) -> TensorDesc:
    """TorchAir leaves the output desc of a FileConstant at its defaults, so the attributes count."""
    if desc.format not in PLAIN_FORMATS:
        return desc
    if "dtype" in attr and attr["dtype"].WhichOneof("value") in ("dt", "i"):
        desc = desc.replace(dtype=API_DTYPES.get(attr["dtype"].dt or attr["dtype"].i))
    if "shape" in attr and min(attr["shape"].list.i, default=0) >= 0:
        desc = desc.replace(shape=tuple(attr["shape"].list.i))
    return desc


def _apply_layouts(info: Any, descs: list[TensorDesc]) -> None:
    """Before TorchAir optimises a graph, the formats of ports are only in one list of ports and of formats."""
    for port, layout in zip(info.list.i, info.list.s, strict=False) if info else ():
        if 0 <= port < len(descs) and descs[port].format in (None, "ND"):
            descs[port] = descs[port].replace(format=layout.decode(errors="replace") or None)


def _label(node: Node) -> str:
    return f"{node.type} {node.name!r}" if node.name else node.type
