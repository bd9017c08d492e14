"""Builds the IR from an ONNX model. Every node keeps its message, and attributes are decoded on demand."""

from __future__ import annotations

import itertools
from collections import ChainMap
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from gerewrite.dialects import wire
from gerewrite.dialects.files import Source, Span, WeightFiles, require_node_count
from gerewrite.dialects.onnx import attributes
from gerewrite.dialects.onnx.dialect import OnnxDialect, domain_of
from gerewrite.dialects.onnx.tensors import PAYLOADS, Weights, all_tensors, read_type
from gerewrite.errors import ReadError
from gerewrite.ir import edits
from gerewrite.ir.builder import appended_order
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import EMPTY, Node, Role
from gerewrite.ir.state import Book
from gerewrite.ir.value import Value


def read_binary(source: Source) -> Graph:
    """Read an `.onnx` file, leaving its large tensors where they are."""
    blobs = wire.Blobs()
    skeleton = wire.strip(Span(source, 0, source.size), onnx.ModelProto.DESCRIPTOR, PAYLOADS, blobs)
    try:
        model = onnx.ModelProto.FromString(skeleton)
    except DecodeError:
        raise wire.WireError(f"protobuf cannot parse it, or it nests over {wire.MAX_DEPTH} messages deep") from None
    weights = Weights(blobs, WeightFiles(source.path))
    return read_model(model, weights, str(source.path), may_be_external=b"location" in skeleton)


def read_model(model: onnx.ModelProto, weights: Weights, where: str, *, may_be_external: bool = True) -> Graph:
    """Take over `model`, which nobody may change afterwards."""
    if not model.HasField("graph"):
        raise ReadError(f"{where}: the ONNX model has no graph; it may be cut off")
    if not model.opset_import and model.ir_version >= 3:
        raise ReadError(f"{where}: the ONNX model imports no opset; it may be cut off")
    for tensor in all_tensors(model) if may_be_external else ():
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            weights.has_external = True
            weights.external(tensor)
    dialect = OnnxDialect(model, weights)
    graph = _Reader(dialect, where).graph(model.graph, None, ChainMap())
    # Protobuf hands out a string that is not UTF-8 as bytes.
    names = itertools.chain(
        graph._book.value_names, graph._book.node_names, graph._by_type, graph._output_names, dialect.opsets
    )
    if any(type(name) is not str for name in names):
        return read_model(wire.parse_escaping(model.SerializeToString(), onnx.ModelProto), weights, where)
    return graph


class _Reader:
    def __init__(self, dialect: OnnxDialect, where: str) -> None:
        self.dialect, self.where, self.nodes = dialect, where, 0
        self.book = Book(dialect)

    def graph(self, proto: onnx.GraphProto, outer: Graph | None, enclosing: ChainMap[str, Value]) -> Graph:
        graph = Graph(proto.name, _book=self.book)
        graph._source, graph._outer = proto, outer
        local: dict[str, Value] = {}
        scope = enclosing.new_child(local)
        self.nodes += len(proto.node)
        require_node_count(self.nodes, self.where)
        nodes = self._sources(graph, proto)
        for node in nodes:
            local.setdefault(node._outputs[0]._name, node._outputs[0])
        first_op = len(nodes)
        for source in proto.node:
            node = Node(graph, source.op_type, source.name, appended_order(graph), source, domain_of(source.domain))
            node._outputs = tuple([Value(graph, node, k, name) for k, name in enumerate(source.output)])
            if node.domain:
                node._overload = source.overload
            if node.type == "Constant" and not node.domain and len(node._outputs) == 1:
                node._role = Role.CONST
            for value in node._outputs:
                local.setdefault(value._name, value)
            nodes.append(node)

        def lookup(name: str) -> Value:
            # A name that nothing defines becomes a value without a producer, for `check` to report.
            return scope.get(name) or local.setdefault(name, Value(graph, None, 0, str(name)))

        for node in nodes[first_op:]:
            source = node._source
            node._inputs = [(local.get(name) or lookup(name)) if name else None for name in source.input]
            if not source.attribute:
                node._attrs = EMPTY
            elif any(
                attributes.stored_kind(a) in (AttributeProto.GRAPH, AttributeProto.GRAPHS) for a in source.attribute
            ):
                self._subgraphs(node, scope)
        output = self._implicit(graph, "NetOutput", Role.OUTPUT, None, {})
        output._inputs = [lookup(info.name) for info in proto.output]
        output._input_descs = {port: read_type(info.type) for port, info in enumerate(proto.output)}
        graph._output_names = tuple(info.name for info in proto.output)
        self._describe(proto, local, output)
        for node in (*nodes, output):
            edits.enter(node)
        return graph

    def _sources(self, graph: Graph, proto: onnx.GraphProto) -> list[Node]:
        """A Data node per input and a Const per initializer. An input's default is its `value`."""
        weights = self.dialect.weights
        tensors = [(t.name, weights.tensor(t)) for t in proto.initializer]
        tensors += [(t.values.name, weights.tensor(t)) for t in proto.sparse_initializer]
        by_name = dict(reversed(tensors))
        nodes, taken = list[Node](), set()
        for info in proto.input:
            attrs: dict[str, Any] = {"value": by_name[info.name]} if info.name in by_name else {}
            taken.add(attrs.get("value"))
            # Before IR version 4 every initializer had to be listed as an input, and was constant.
            if attrs and self.dialect.header.ir_version < 4:
                node = self._implicit(graph, "Const", Role.CONST, info.name, attrs)
            else:
                node = self._implicit(graph, "Data", Role.INPUT, info.name, {"index": len(nodes), **attrs})
            node._source = info
            node._outputs[0]._desc = read_type(info.type)
            nodes.append(node)
        for index, node in enumerate(node for node in nodes if node._role is Role.INPUT):
            node._attr_dict()["index"] = index
        for name, tensor in tensors:
            if tensor not in taken:
                nodes.append(self._implicit(graph, "Const", Role.CONST, name, {"value": tensor}))
        return nodes

    def _implicit(self, graph: Graph, type: str, role: Role, value_name: str | None, attrs: dict[str, Any]) -> Node:
        node = Node(graph, type, "", appended_order(graph))
        node._role, node._implicit = role, True
        node._attrs = node._stored_attrs = attrs
        node._outputs = () if value_name is None else (Value(graph, node, 0, value_name),)
        return node

    def _subgraphs(self, node: Node, scope: ChainMap[str, Value]) -> None:
        def subgraph(proto: onnx.GraphProto) -> Graph:
            graph = self.graph(proto, node.graph, scope)
            graph.parent = node
            return graph

        decoded = {a.name: attributes.decode(a, self.dialect.weights, subgraph) for a in node._source.attribute}
        node._attrs = node._stored_attrs = decoded
        node._subgraphs = node._subgraphs_in(decoded)

    def _describe(self, proto: onnx.GraphProto, local: dict[str, Value], output: Node) -> None:
        for port, value in enumerate(output._inputs):
            if value is not None and value.graph is output.graph and value._desc is None:
                value._desc = output._input_descs[port]
        for info in proto.value_info:
            if (value := local.get(info.name)) is not None and value._source is None:
                value._source = info
                value._desc = value._desc or read_type(info.type)
