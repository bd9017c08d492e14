"""Builds an ONNX model from the IR. What nobody edited is a copy of the message it came from."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable
from typing import Any

import onnx
from onnx import TensorProto

from gerewrite.dialects.onnx import attributes, calls, functions
from gerewrite.dialects.onnx.dialect import FUNCTIONS_IR, ORIGIN_KEY, OVERLOADS_IR, STREAM_KEY, OnnxDialect, domain_of
from gerewrite.dialects.onnx.inference import READ_FLOATS
from gerewrite.dialects.onnx.tensors import Weights, write_sparse_tensor, write_tensor, write_type
from gerewrite.errors import GerewriteWarning, WriteError
from gerewrite.ir import order
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    control_inputs_of,
    decoded_attrs_of,
    definition_of,
    desc_of,
    dialect_of,
    file_attrs_of,
    input_descs_of,
    input_nodes_of,
    is_edited,
    is_implicit,
    journal_of,
    message_of,
    new_origin_of,
    outer_of,
    output_node_of,
    reserved_names,
    state_of,
    stored_name_of,
    stream_of,
    subgraphs_in,
)
from gerewrite.ir.memo import Memo
from gerewrite.ir.node import Node
from gerewrite.ir.shared_attrs import SharedAttrs
from gerewrite.ir.value import Value

_JSON = json.JSONEncoder(ensure_ascii=False, default=str)
_SIZED_BY_FLOATS = READ_FLOATS | {"OneHot", "Range"}
# No shape has more axes, and hardly a Split more parts.
_MOST_SIZES = 2048


def build_model(graph: Graph) -> tuple[onnx.ModelProto, Weights]:
    """The model's message, and where to find the tensors that it only points to."""
    dialect = dialect_of(graph)
    if not isinstance(dialect, OnnxDialect):
        raise WriteError("a GE graph cannot be written as ONNX; write .air or .txt")
    if state_of(graph).control_edges and (held := next(filter(control_inputs_of, graph.get_all_nodes()), None)):
        first = held.get_in_control_nodes()[0]
        raise WriteError(f"ONNX cannot store the control edge from {first.label} to {held.label}")
    model = onnx.ModelProto()
    model.CopyFrom(dialect.header)
    if dialect.bodies and any(definition_of(node) and definition_of(node).has_body for node in graph.get_all_nodes()):
        model.ir_version = max(model.ir_version, FUNCTIONS_IR)
    writer = _Writer(dialect, model, edited=journal_of(graph).revision > 0)
    writer.graph(graph, model.graph)
    for domain in sorted(writer.domains - dialect.opsets.keys()):
        if domain in dialect.added_opsets:
            model.opset_import.add(domain=domain, version=dialect.added_opsets[domain])
    if writer.edited and dialect.functions and not dialect.is_scratch and not model.training_info:
        calls.drop_uncalled(model, {*dialect.spare_functions, *map(calls.key_of, calls.nodes_within(model.graph))})
    if writer.edited and writer.weights.has_external:
        _inline_size_operands(model, writer.weights)
    return model, writer.weights


def _inline_size_operands(model: onnx.ModelProto, weights: Weights) -> None:
    """Shape inference cannot read an external tensor, and an edit may have made one the target of a Reshape."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    nodes = [node for body in bodies for node in calls.nodes_within(body)]
    functions = {(domain_of(function.domain), function.name) for function in model.functions}
    # Any vector of integers may hold sizes or axes. Floats do only at a few operators, which a function may hold.
    readers = (n for n in nodes if n.op_type in _SIZED_BY_FLOATS or (domain_of(n.domain), n.op_type) in functions)
    float_sizes = {name for node in readers for name in node.input}
    subgraphs = (attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g"))
    tensors = [(tensor.name, tensor) for graph in (model.graph, *subgraphs) for tensor in graph.initializer]
    constants = (node for node in nodes if node.op_type == "Constant" and node.output)
    tensors += [(node.output[0], attribute.t) for node in constants for attribute in node.attribute]
    for name, tensor in tensors:
        is_short = len(tensor.dims) <= 1 and sum(tensor.dims) <= _MOST_SIZES
        may_be_sizes = tensor.data_type in (TensorProto.INT32, TensorProto.INT64) or name in float_sizes
        if tensor.data_location == TensorProto.EXTERNAL and is_short and may_be_sizes:
            weights.fill(tensor)


class _Writer:
    def __init__(self, dialect: OnnxDialect, model: onnx.ModelProto, edited: bool) -> None:
        self.dialect = dialect
        self.model = model
        self.overloads: dict[Graph, str] = {}
        self.edited = edited
        self.weights = Weights(dialect.weights.blobs.copy(), dialect.weights.files)
        self.weights.has_external = dialect.weights.has_external
        # The domains of new and edited nodes.
        self.domains: set[str] = set()
        # For new nodes, by their operator and attributes: a message that has only those attributes.
        self._encoded = Memo()

    def graph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        source = message_of(graph) or onnx.GraphProto()
        if outer_of(graph) is not None:
            proto.CopyFrom(source)
        if not self.edited and message_of(graph) is not None:
            return
        for field in ("node", "input", "output", "value_info"):
            proto.ClearField(field)
        if graph.name != source.name:
            proto.name = graph.name
        nodes = order.sort(graph)[0]
        sources = [node for node in graph.get_direct_nodes() if is_implicit(node) and node.outputs]
        as_nodes = [node for node in sources if self._needs_constant_node(node)]
        for node in as_nodes:
            self._constant(node, proto)
        sources = [node for node in sources if node not in as_nodes]
        self._inputs(graph, sources, proto)
        self._initializers(sources, source, proto)
        add = proto.node.append
        for node in nodes:
            if is_implicit(node):
                continue
            if outer_of(graph) is not None and _is_misinferred_slice(node):
                self._slice_with_hidden_ends(node, proto)
            elif is_edited(node) or node.subgraphs or stream_of(node) is not None:
                self._node(node, proto.node.add())
            else:
                add(message_of(node))
        self._outputs(graph, source, proto)
        self._value_info(graph, nodes, source, proto)
        self._annotations(sources, nodes, source, proto)

    def _needs_constant_node(self, node: Node) -> bool:
        """Before IR version 4 an initializer must be an input too, so a new one would change the inputs."""
        if self.model.ir_version >= 4 or not node.is_const or file_attrs_of(node):
            return False
        return outer_of(node.graph) is not None or self._fits_constant_node(node)

    def _fits_constant_node(self, node: Node) -> bool:
        dtype = node.outputs[0].dtype
        return self.dialect.opset >= 9 or (dtype is not None and dtype.kind == "f")

    def _constant(self, node: Node, proto: onnx.GraphProto) -> None:
        """Before opset 9 a Constant holds only floats. A subgraph then takes any other from the main graph."""
        tensor = attrs_of(node)["value"]
        if self._fits_constant_node(node):
            constant = proto.node.add(op_type="Constant", output=[node.name])
            self._attribute(constant.attribute.add(), "value", tensor, None)
            return
        main = self.model.graph
        taken = {each.name for each in main.initializer} | reserved_names(node.graph.root())
        name = state_of(node.graph).value_names.fresh(f"{node.name}_{node.graph.name}", taken)
        write_tensor(main.initializer.add(), tensor, self.weights.blobs)
        main.initializer[-1].name = name
        self._info(main.input.add(), None, name, _desc_of(node.outputs[0]))
        proto.node.add(op_type="Identity", input=[name], output=[node.name])

    def _inputs(self, graph: Graph, sources: list[Node], proto: onnx.GraphProto) -> None:
        ranked = iter(input_nodes_of(graph))
        for node in sources:
            if node.is_input:
                node = next(ranked)
            elif self.model.ir_version >= 4 or (message_of(node) is None and file_attrs_of(node)):
                continue
            value = node.outputs[0]
            self._info(proto.input.add(), message_of(node), stored_name_of(value), desc_of(value) or _desc_of(value))

    def _initializers(self, sources: list[Node], source: onnx.GraphProto, proto: onnx.GraphProto) -> None:
        holders = [node for node in sources if "value" in attrs_of(node)]
        stored = [t.name for t in source.initializer[:]] + [t.values.name for t in source.sparse_initializer]
        if len(holders) == len(stored) and all(
            decoded_attrs_of(node) is file_attrs_of(node) and node.name == name
            for node, name in zip(holders, stored, strict=True)
        ):
            return
        del proto.initializer[:], proto.sparse_initializer[:]
        rank = {name: index for index, name in enumerate(stored)}
        for node in sorted(holders, key=lambda node: rank.get(_stored_name(node), len(stored))):
            tensor = attrs_of(node)["value"]
            before = file_attrs_of(node).get("value")
            if isinstance(tensor.source, onnx.SparseTensorProto):
                write_sparse_tensor(proto.sparse_initializer.add(), tensor, self.weights.blobs)
                proto.sparse_initializer[-1].values.name = node.name
                continue
            message = proto.initializer.add()
            write_tensor(message, tensor, self.weights.blobs)
            message.name = node.name
            if before is not None and before is not tensor and isinstance(before.source, onnx.TensorProto):
                message.metadata_props.extend(before.source.metadata_props)
                if before.source.doc_string:
                    message.doc_string = before.source.doc_string

    def _node(self, node: Node, proto: onnx.NodeProto) -> None:
        if message_of(node) is None:
            if node.domain:
                proto.domain = node.domain
            calls_own_function = definition_of(node) is not None and definition_of(node).has_body
            overload = self._function(node) if calls_own_function else node.overload
            if overload:
                proto.overload = overload
            if new_origin_of(node) is not None:
                proto.metadata_props.add(key=ORIGIN_KEY, value=_JSON.encode(new_origin_of(node)))
        else:
            proto.CopyFrom(message_of(node))
        proto.op_type = node.type
        self.domains.add(node.domain)
        if stored_name_of(node) != proto.name:
            proto.name = stored_name_of(node)
        proto.input[:] = ["" if value is None else stored_name_of(value) for value in node.inputs]
        proto.output[:] = [stored_name_of(value) for value in node.outputs]
        decoded = decoded_attrs_of(node)
        has_any = decoded or (decoded is not None and message_of(node) is not None)
        if message_of(node) is None and isinstance(decoded, SharedAttrs):
            key = node.domain, node.type, decoded.text
            if key not in self._encoded:
                self._attributes(node, self._encoded.keep(key, onnx.NodeProto()))
            proto.MergeFrom(self._encoded[key])
        elif has_any and (decoded is not file_attrs_of(node) or node.subgraphs):
            self._attributes(node, proto)
        if stream_of(node) is not None:
            _set_metadata(proto, STREAM_KEY, str(stream_of(node)))

    def _slice_with_hidden_ends(self, node: Node, proto: onnx.GraphProto) -> None:
        """Shape inference does not look through an Identity."""
        taken = {name for each in proto.node for name in each.output} | reserved_names(node.graph)
        name = state_of(node.graph).value_names.fresh(f"{node.outputs[0].name}_ends", taken)
        proto.node.add(op_type="Identity", input=[stored_name_of(node.in_ports[2].value)], output=[name])
        self._node(node, proto.node.add())
        proto.node[-1].input[2] = name

    def _function(self, node: Node) -> str:
        """Add the function that a custom operator's node calls. Returns its overload."""
        body = self.dialect.body_of(node)
        if body not in self.overloads:
            traced, weights = build_model(body)
            function = functions.from_model(
                traced, weights, definition_of(node), len(node.inputs), list(attrs_of(node))
            )
            self.domains.update(entry.domain for entry in function.opset_import)
            self.dialect.added_opsets |= {e.domain: e.version for e in function.opset_import if e.domain}
            self.overloads[body] = functions.overload_for(self.model, function)
            if self.overloads[body]:
                self.model.ir_version = max(self.model.ir_version, OVERLOADS_IR)
            if self.overloads[body] and not self.dialect.is_scratch:
                warnings.warn(
                    f"the sites of {node.type} need different bodies, which are saved as overloads; "
                    "onnxruntime before 1.28 runs one body at all of them, and gives wrong results",
                    GerewriteWarning,
                    2,
                )
        return self.overloads[body]

    def _attributes(self, node: Node, proto: onnx.NodeProto) -> None:
        stored = {attribute.name: attribute for attribute in message_of(node).attribute} if message_of(node) else {}
        schema = self.dialect.schema(node)
        del proto.attribute[:]
        for name, value in attrs_of(node).items():
            message = proto.attribute.add()
            if name in stored:
                message.CopyFrom(stored[name])
            if value is not file_attrs_of(node).get(name) or subgraphs_in(node, {name: value}):
                self._attribute(message, name, value, schema.kinds.get(name) if schema else message.type)

    def _attribute(self, proto: onnx.AttributeProto, name: str, value: Any, expected: int | None) -> None:
        if attributes.kind_of(value, expected) is None:
            raise WriteError(f"ONNX cannot store {value!r:.60} as the attribute {name!r}")
        attributes.encode(proto, name, value, expected, self.weights.blobs, self.graph)

    def _outputs(self, graph: Graph, source: onnx.GraphProto, proto: onnx.GraphProto) -> None:
        output = output_node_of(graph)
        if output is None:
            return
        stored = {id(info.type): info for info in source.output}
        made = set()
        for port, value in enumerate(output.inputs):
            if value is None:
                continue
            name = graph.output_names[port]
            desc = input_descs_of(output).get(port) or _desc_of(value)
            # ONNX compares an initializer with the type of the output that it is, even a blank one.
            if desc.dtype is None and value.is_const and value.producer and message_of(value.producer) is None:
                desc = _desc_of(value)
            untouched = port < len(source.output) and source.output[port].name == name
            foreign = value.graph is not graph and not untouched
            # A graph can return only its own values, under their own names. For any other it needs an Identity.
            if (stored_name_of(value) != name or foreign) and name not in made:
                if stored_name_of(value) == name:
                    name = state_of(graph).value_names.fresh(f"{name}_{graph.name}", reserved_names(graph))
                proto.node.add(op_type="Identity", input=[stored_name_of(value)], output=[name])
                made.add(name)
            self._info(proto.output.add(), stored.get(id(message_of(desc))), name, desc)

    def _value_info(self, graph: Graph, nodes: Iterable[Node], source: onnx.GraphProto, proto: onnx.GraphProto) -> None:
        values = [value for node in nodes for value in node.outputs]
        described = {id(message_of(value)): value for value in values if message_of(value) is not None}
        defined = _defined_names(source) if len(described) < len(source.value_info) else set()
        for info in source.value_info:
            if (value := described.get(id(info))) is not None:
                if _is_described_as_stored(value):
                    proto.value_info.append(info)
                else:
                    self._info(proto.value_info.add(), info, stored_name_of(value), desc_of(value))
                continue
            # An entry for no value of this graph stays if it never had one, or repeats another entry.
            is_stray = info.name not in defined and info.name not in state_of(graph).value_names
            holders = state_of(graph).value_names.holders(info.name)
            if is_stray or any(message_of(each) is not None and message_of(each).name == info.name for each in holders):
                proto.value_info.append(info)
        for value in values:
            if value.is_const and desc_of(value) is None:
                continue
            desc = desc_of(value) if _is_described_by_a_pass(value) else self._type_beyond_inference(value)
            if desc is not None and stored_name_of(value) not in reserved_names(graph):
                self._info(proto.value_info.add(), None, stored_name_of(value), desc)

    def _type_beyond_inference(self, value: Value) -> TensorDesc | None:
        """What an edited model states behind an operator that ONNX does not know. Quantisers need the dtype there.

        Only fixed sizes are stated, since a runtime takes dims of one name to be equal.
        """
        node = value.producer
        if not self.edited or self.dialect.is_scratch or node is None or is_implicit(node):
            return None
        is_inferred = self.dialect.schema(node) or self.dialect.function(node) or definition_of(node)
        if is_inferred or message_of(value) is not None or not stored_name_of(value) or value.dtype is None:
            return None
        shape = value.shape and tuple(dim if isinstance(dim, int) else unknown_dim() for dim in value.shape)
        return TensorDesc(value.dtype, shape)

    def _annotations(
        self, sources: list[Node], nodes: list[Node], source: onnx.GraphProto, proto: onnx.GraphProto
    ) -> None:
        """Quantisation annotations name tensors, so they follow a rename."""
        if not source.quantization_annotation:
            return
        renamed = {_stored_name(node): node.name for node in sources}
        for node in nodes:
            if not is_implicit(node) and message_of(node) is not None:
                renamed.update(zip(message_of(node).output, map(stored_name_of, node.outputs), strict=True))
        for annotation in proto.quantization_annotation:
            annotation.tensor_name = renamed.get(annotation.tensor_name, annotation.tensor_name)
            for entry in annotation.quant_parameter_tensor_names:
                entry.value = renamed.get(entry.value, entry.value)

    def _info(self, proto: onnx.ValueInfoProto, source: Any, name: str, desc: TensorDesc | None) -> None:
        if source is not None:
            proto.CopyFrom(source)
        elif desc is not None and isinstance(message_of(desc), onnx.TypeProto):
            proto.type.CopyFrom(message_of(desc))
        proto.name = name
        if desc is not None:
            write_type(proto.type, desc.dtype, desc.shape)


def _is_misinferred_slice(node: Node) -> bool:
    """Whether it is a Slice on which runtimes disagree: one that goes backwards to the largest integer.

    Once an edit has made the size known, ONNX infers an empty result, and onnxruntime slices to the front. A subgraph
    then fails on the buffer that it has set aside for the inferred shape.
    """
    is_complete = len(node.inputs) == 5 and all(value is not None for value in node.inputs[:3])
    return node.type == "Slice" and not node.domain and is_complete and node.portable() is None


def _is_described_as_stored(value: Value) -> bool:
    desc = desc_of(value)
    has_stored_desc = desc is not None and message_of(desc) is not None
    return has_stored_desc and value.producer is not None and not is_edited(value.producer)


def _is_described_by_a_pass(value: Value) -> bool:
    """Whether an operator's result has a type that the file has no entry for."""
    desc = desc_of(value)
    if desc is None or message_of(desc) is not None or desc.dtype is None or message_of(value) is not None:
        return False
    return value.producer is not None and not is_implicit(value.producer)


def _desc_of(value: Value) -> TensorDesc:
    return (desc_of(value) or TensorDesc()).replace(dtype=value.dtype, shape=value.shape)


def _stored_name(node: Node) -> str:
    """The name that an input or initializer has in the file."""
    if message_of(node) is not None:
        return str(message_of(node).name)
    message = file_attrs_of(node)["value"].source if "value" in file_attrs_of(node) else onnx.TensorProto()
    return str(message.values.name if isinstance(message, onnx.SparseTensorProto) else message.name)


def _defined_names(graph: onnx.GraphProto) -> set[str]:
    named: list[Any] = [*graph.input, *graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]
    return {name for node in graph.node for name in node.output} | {item.name for item in named}


def _set_metadata(proto: onnx.NodeProto, key: str, value: str) -> None:
    entry = next((entry for entry in proto.metadata_props if entry.key == key), None)
    (entry or proto.metadata_props.add(key=key)).value = value
