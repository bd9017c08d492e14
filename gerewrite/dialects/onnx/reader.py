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
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, nodes_by_type, state_of
from gerewrite.ir.loading import GraphRecord, NodeRecord, ValueRecord, build_graph
from gerewrite.ir.shared_attrs import EMPTY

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
    graph = build_graph(_Reader(dialect, where).graph(model.graph, ChainMap()), dialect)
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

    def graph(self, proto: onnx.GraphProto, enclosing: ChainMap[str, ValueRecord]) -> GraphRecord:
        self._node_count += len(proto.node)
        node_limit.require(self._node_count, self._where)
        sources = self._sources(proto)
        # Here and below: a slice of a repeated field is several times quicker than a loop over it.
        operators = list(map(_operator, proto.node[:]))
        # Where a broken file defines a name twice, readers get the first.
        local: dict[str, ValueRecord] = {}
        for node in (*sources, *operators):
            for value in node.outputs:
                local.setdefault(value.name, value)
        scope = enclosing.new_child(local)

        def lookup(name: str) -> ValueRecord:
            # A name that nothing defines becomes a value without a producer, for `check` to report.
            return scope.get(name) or local.setdefault(name, ValueRecord(str(name)))

        for node in operators:
            node.inputs = [(local.get(name) or lookup(name)) if name else None for name in node.source.input[:]]
            self._read_subgraphs(node, scope)
        output = _implicit("NetOutput", Role.OUTPUT, {})
        output.inputs = [lookup(info.name) for info in proto.output]
        output.input_descs = {port: read_type(info.type) for port, info in enumerate(proto.output)}
        for info, desc in zip(proto.output, output.input_descs.values(), strict=True):
            if (returned := local.get(info.name)) is not None and returned.desc is None:
                returned.desc = desc
        for info in proto.value_info:
            if (described := local.get(info.name)) is not None and described.source is None:
                described.source = info
                described.desc = described.desc or read_type(info.type)
        output_names = tuple(info.name for info in proto.output)
        return GraphRecord(proto.name, [*sources, *operators, output], proto, output_names)

    def _sources(self, proto: onnx.GraphProto) -> list[NodeRecord]:
        """A Data node per input and a Const per initializer. An input's default is its `value`."""
        weights = self._dialect.weights
        tensors = [(each.name, weights.tensor(each)) for each in proto.initializer[:]]
        tensors += [(each.values.name, weights.tensor(each)) for each in proto.sparse_initializer]
        by_name = dict(reversed(tensors))
        nodes = []
        taken = set()
        indices = itertools.count()
        for info in proto.input:
            attrs: dict[str, Any] = {"value": by_name[info.name]} if info.name in by_name else {}
            taken.add(attrs.get("value"))
            # Before IR version 4 every initializer had to be listed as an input, and was constant.
            if attrs and self._dialect.header.ir_version < 4:
                node = _implicit("Const", Role.CONST, attrs)
            else:
                node = _implicit("Data", Role.INPUT, {"index": next(indices), **attrs})
            node.source = info
            node.outputs = [ValueRecord(info.name, read_type(info.type))]
            nodes.append(node)
        for name, tensor in tensors:
            if tensor not in taken:
                nodes.append(_implicit("Const", Role.CONST, {"value": tensor}, ValueRecord(name)))
        return nodes

    def _read_subgraphs(self, node: NodeRecord, scope: ChainMap[str, ValueRecord]) -> None:
        """Attributes are decoded on first use, unless a subgraph is among them."""
        stored = node.source.attribute
        if not stored:
            node.attrs = EMPTY
        elif any(attributes.stored_kind(each) in _GRAPH_KINDS for each in stored):
            subgraph = functools.partial(self.graph, enclosing=scope)
            node.attrs = {each.name: attributes.decode(each, self._dialect.weights, subgraph) for each in stored}
            node.has_subgraphs = True


def _operator(message: onnx.NodeProto) -> NodeRecord:
    node = NodeRecord(message.op_type, message.name, message, list(map(ValueRecord, message.output[:])))
    if message.domain and (domain := domain_of(message.domain)):
        node.domain = domain
        node.overload = message.overload
    elif node.type == "Constant" and len(node.outputs) == 1:
        node.role = Role.CONST
    return node


def _implicit(type: str, role: Role, attrs: dict[str, Any], *outputs: ValueRecord) -> NodeRecord:
    return NodeRecord(type, outputs=outputs, role=role, is_implicit=True, attrs=attrs)
