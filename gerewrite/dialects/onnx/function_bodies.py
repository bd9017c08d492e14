"""The body of a model's function as a graph, bound to the attributes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import onnx

from gerewrite.dialects.onnx import attributes
from gerewrite.dialects.onnx.calls import nodes_within, subgraphs_of
from gerewrite.dialects.onnx.standard_inference import Aliases
from gerewrite.dialects.onnx.tensors import write_type
from gerewrite.errors import ReadError, SpellingError
from gerewrite.ir import type_state
from gerewrite.ir.desc import Facts
from gerewrite.ir.fingerprint import attributes_key
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of
from gerewrite.ir.node import Node

if TYPE_CHECKING:
    from gerewrite.dialects.onnx.dialect import OnnxDialect

# Calls nest on Python's stack, and a malformed file may even have a function call itself.
_MAX_DEPTH = 24
_callers: ContextVar[tuple[int, ...]] = ContextVar("gerewrite.callers", default=())


def infer(
    dialect: OnnxDialect, node: Node, function: onnx.FunctionProto, inputs: Sequence[Facts | None]
) -> list[Facts]:
    """The types that a call returns, by our own inference of the body. The shapes that the body states are not used."""
    callers = _callers.get()
    if id(function) in callers or len(callers) >= _MAX_DEPTH or len(inputs) > len(function.input):
        return []
    aliases = Aliases(inputs)
    given = [facts and aliases.shorten(facts) for facts in inputs]
    key = (
        id(function),
        attributes_key(node),
        *(facts and (str(facts.dtype), facts.shape, facts.data) for facts in given),
    )
    if key not in dialect.inferred:
        token = _callers.set((*callers, id(function)))
        try:
            dialect.inferred[key] = _results(dialect, node, function, given)
        finally:
            _callers.reset(token)
    return [aliases.restore(facts) for facts in dialect.inferred[key]]


def _results(
    dialect: OnnxDialect, node: Node, function: onnx.FunctionProto, given: Sequence[Facts | None]
) -> list[Facts]:
    try:
        graph = of_call(dialect, node, function, given)
    except (ReadError, SpellingError):
        return []
    for value, facts in zip(graph.inputs, filter(None, given), strict=False):
        type_state.assume(value, facts)
    return [facts_of(value) for value in graph.outputs]


def of_call(dialect: OnnxDialect, node: Node, function: onnx.FunctionProto, inputs: Sequence[Facts | None]) -> Graph:
    """The body as a graph of its own, with an input for each connected port of the call."""
    return bound(dialect, function, attrs_of(node), inputs)


def bound(
    dialect: OnnxDialect, function: onnx.FunctionProto, attrs: Mapping[str, Any], inputs: Sequence[Facts | None]
) -> Graph:
    """The same, for a call that has these attributes."""
    return _read(dialect, function, _bound_body(function, encoded(dialect, attrs), inputs))


def encoded(dialect: OnnxDialect, attrs: Mapping[str, Any]) -> dict[str, onnx.AttributeProto]:
    """A call's attributes as messages."""
    arguments = {}
    for name, value in attrs.items():
        if attributes.kind_of(value) is None:
            raise SpellingError(f"ONNX cannot store the attribute {name!r}")
        arguments[name] = onnx.AttributeProto()
        attributes.encode(arguments[name], name, value, None, dialect.weights.blobs, lambda *graphs: None)
    return arguments


def _bound_body(
    function: onnx.FunctionProto, arguments: Mapping[str, onnx.AttributeProto], inputs: Sequence[Facts | None]
) -> onnx.GraphProto:
    """The body with these attributes put in, without the inputs that are left out, and with no shape stated inside."""
    body = onnx.GraphProto(name=function.name, node=function.node)
    omitted = set(function.input)
    for name, facts in zip(function.input, inputs, strict=False):
        if facts is not None:
            write_type(body.input.add(name=name).type, facts.dtype, facts.shape)
            omitted.discard(name)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    values = {**{default.name: default for default in function.attribute_proto}, **arguments}
    for node in nodes_within(body):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        _bind(node, values)
        for graph in subgraphs_of(node):
            del graph.value_info[:]
            # A runtime needs the shapes of a Loop's counter and condition, which no call can change.
            varying = graph.input[2:] if node.op_type == "Loop" else graph.input
            for info in (*varying, *graph.output):
                if info.type.HasField("tensor_type"):
                    info.type.tensor_type.ClearField("shape")
    return body


def _bind(node: onnx.NodeProto, values: Mapping[str, onnx.AttributeProto]) -> None:
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in values:
            attribute.CopyFrom(values[reference])
            attribute.name = name
        elif reference:
            del node.attribute[index]


def _read(dialect: OnnxDialect, function: onnx.FunctionProto, body: onnx.GraphProto) -> Graph:
    """A body of `function` as a graph of its own, which can call the model's other functions."""
    model = onnx.ModelProto(ir_version=max(dialect.header.ir_version, 8), graph=body)
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in dialect.opsets.items())
    model.opset_import.extend(function.opset_import)
    graph = dialect.read_function(model, dialect.weights, function.name)
    inner: Any = dialect_of(graph)
    inner.functions, inner.inferred = dialect.functions, dialect.inferred
    return graph
