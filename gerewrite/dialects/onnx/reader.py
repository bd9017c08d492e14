"""Builds the IR from an ONNX model. Every node keeps its message, and attributes are decoded on demand."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from gerewrite.dialects.onnx import attributes
from gerewrite.dialects.onnx.dialect import DEFAULT_OPSET, OnnxDialect, domain_of
from gerewrite.dialects.onnx.tensors import PAYLOADS, Weights, all_tensors, read_type
from gerewrite.errors import ReadError, UsageError
from gerewrite.files import node_limit, wire
from gerewrite.files.reading import Source, Span, WeightFiles
from gerewrite.ir import loading
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, desc_of, message_of, nodes_by_type, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.shared_attrs import EMPTY
from gerewrite.ir.value import Value

_GRAPH_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def read_binary(source: Source) -> Graph:
    """Read an `.onnx` file, leaving its large tensors where they are."""
    blobs = wire.Blobs()
    census = node_limit.Census(source)
    skeleton = wire.strip(Span(source, 0, source.size), onnx.ModelProto.DESCRIPTOR, PAYLOADS, blobs, census)
    try:
        model = onnx.ModelProto.FromString(skeleton)
    except DecodeError:
        raise wire.WireError(f"protobuf cannot parse it, or it nests over {wire.MAX_DEPTH} messages deep") from None
    weights = Weights(blobs, WeightFiles(source.path))
    return read_model(model, weights, str(source.path), may_be_external=b"location" in skeleton)


def read_parsed(model: onnx.ModelProto, path: Path) -> Graph:
    """Read what has been parsed from a text file. Any external weights are beside that."""
    return read_model(model, Weights(None, WeightFiles(path)), str(path))


def blank_dialect(opset: int | None = None) -> OnnxDialect:
    """The dialect of a model that is built from nothing."""
    opset = DEFAULT_OPSET if opset is None else opset
    if not isinstance(opset, int) or not 1 <= opset <= onnx.defs.onnx_opset_version():
        raise UsageError(f"opset {opset!r} is not between 1 and {onnx.defs.onnx_opset_version()}")
    header = onnx.ModelProto(producer_name="gerewrite", opset_import=[onnx.helper.make_opsetid("", opset)])
    header.ir_version = max(8, onnx.helper.find_min_ir_version_for(header.opset_import, ignore_unknown=True))
    return OnnxDialect(header, Weights(), read_function)


def read_function(body: onnx.ModelProto, weights: Weights, name: str) -> Graph:
    """Read a model that has been made of a function's body."""
    return read_model(body, weights, f"the function {name!r}", may_be_external=False)


def read_model(model: onnx.ModelProto, weights: Weights, where: str, *, may_be_external: bool = True) -> Graph:
    """Take over `model`, which nobody may change afterwards."""
    if not model.HasField("graph"):
        raise ReadError(f"{where}: the ONNX model has no graph; it may be cut off")
    if not model.opset_import and model.ir_version >= 3:
        raise ReadError(f"{where}: the ONNX model imports no opset; it may be cut off")
    if may_be_external:
        for tensor in all_tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                weights.has_external = True
                weights.external(tensor)
    dialect = OnnxDialect(model, weights, read_function)
    graph = _Reader(dialect, where).graph(model.graph, dialect, ChainMap())
    # Protobuf hands out a string that is not UTF-8 as bytes.
    state = state_of(graph)
    names = itertools.chain(
        state.value_names, state.node_names, nodes_by_type(graph), graph.output_names, dialect.opsets
    )
    if bytes in map(type, names):
        return read_model(wire.parse_escaping(model.SerializeToString(), onnx.ModelProto), weights, where)
    return graph


class _Reader:
    def __init__(self, dialect: OnnxDialect, where: str) -> None:
        self._dialect = dialect
        self._where = where
        self._node_count = sum(len(function.node) for function in dialect.header.functions)

    def graph(self, proto: onnx.GraphProto, owner: OnnxDialect | Node, enclosing: ChainMap[str, Value]) -> Graph:
        self._node_count += len(proto.node)
        node_limit.require(self._node_count, self._where)
        graph = loading.new_graph(proto.name, proto, owner)
        self._add_sources(graph, proto)
        # Here and below: a slice of a repeated field is several times quicker than a loop over it.
        messages = proto.node[:]
        operators = [_add_operator(graph, message) for message in messages]
        local = loading.values_by_name(graph)
        scope = enclosing.new_child(local)

        def lookup(name: str) -> Value:
            # A name that nothing defines becomes a value without a producer, for `check` to report.
            return scope.get(name) or local.setdefault(name, loading.undefined_value(graph, str(name)))

        for node, message in zip(operators, messages, strict=True):
            loading.connect(node, [(local.get(name) or lookup(name)) if name else None for name in message.input[:]])
            if stored := message.attribute:
                self._read_subgraphs(node, stored[:], scope)
            else:
                loading.set_attrs(node, EMPTY)
        output = loading.add_implicit(graph, "NetOutput", Role.OUTPUT, {})
        loading.connect(output, [lookup(info.name) for info in proto.output])
        _describe(proto, output, local)
        return loading.finish(graph, tuple(info.name for info in proto.output))

    def _add_sources(self, graph: Graph, proto: onnx.GraphProto) -> None:
        """A Data node per input and a Const per initializer. An input's default is its `value`."""
        weights = self._dialect.weights
        tensors = [(each.name, weights.tensor(each)) for each in proto.initializer[:]]
        tensors += [(each.values.name, weights.tensor(each)) for each in proto.sparse_initializer]
        inputs = {info.name for info in proto.input}
        defaults = {name: tensor for name, tensor in reversed(tensors) if name in inputs}
        indices = itertools.count()
        for info in proto.input:
            attrs: dict[str, Any] = {"value": defaults[info.name]} if info.name in defaults else {}
            # Before IR version 4 every initializer had to be listed as an input, and was constant.
            if attrs and self._dialect.header.ir_version < 4:
                node = loading.add_implicit(graph, "Const", Role.CONST, attrs, [info.name], info)
            else:
                attrs = {"index": next(indices), **attrs}
                node = loading.add_implicit(graph, "Data", Role.INPUT, attrs, [info.name], info)
            loading.set_desc(node.outputs[0], read_type(info.type))
        if defaults:
            tensors = [(name, tensor) for name, tensor in tensors if defaults.get(name) is not tensor]
        loading.add_initializers(graph, tensors)

    def _read_subgraphs(self, node: Node, stored: list[AttributeProto], scope: ChainMap[str, Value]) -> None:
        """Attributes are decoded on first use, unless a subgraph is among them."""
        if any(attributes.stored_kind(each) in _GRAPH_KINDS for each in stored):
            weights = self._dialect.weights
            subgraph = functools.partial(self.graph, owner=node, enclosing=scope)
            attrs = {each.name: attributes.decode(each, weights, subgraph) for each in stored}
            loading.set_attrs(node, attrs, has_subgraphs=True)


def _add_operator(graph: Graph, message: onnx.NodeProto) -> Node:
    type, outputs = message.op_type, message.output[:]
    domain = message.domain and domain_of(message.domain)
    role = Role.CONST if type == "Constant" and len(outputs) == 1 and not domain else Role.OP
    node = loading.add_node(graph, type, message.name, message, outputs, role)
    if domain:
        loading.set_domain(node, domain, message.overload)
    return node


def _describe(proto: onnx.GraphProto, output: Node, values: dict[str, Value]) -> None:
    """Give a graph's outputs and its own values the types that it states."""
    descs = [read_type(info.type) for info in proto.output]
    loading.set_input_descs(output, dict(enumerate(descs)))
    for info, desc in zip(proto.output, descs, strict=True):
        if (returned := values.get(info.name)) is not None and desc_of(returned) is None:
            loading.set_desc(returned, desc)
    for info in proto.value_info:
        if (described := values.get(info.name)) is not None and message_of(described) is None:
            loading.set_desc(described, desc_of(described) or read_type(info.type), info)
