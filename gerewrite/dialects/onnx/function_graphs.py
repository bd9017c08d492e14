"""The body of an ONNX function as a graph to copy or to rewrite: for one call, or for all its calls at once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx

from gerewrite.dialects.onnx import calls, function_bodies, reader
from gerewrite.dialects.onnx.dialect import OVERLOADS_IR, OnnxDialect, domain_of
from gerewrite.dialects.onnx.tensors import all_tensors, write_type
from gerewrite.dialects.onnx.writer import build_model
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import Array, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, facts_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

# In front of its domain, this makes a node opaque to passes.
_OPAQUE = "gerewrite.by_reference:"
# An operand of at most this many elements may be a shape, a list of axes or a threshold.
_SMALL = 64


def onnx_dialect_of(graph: Graph) -> OnnxDialect:
    """The dialect of a graph that is known to be an ONNX graph."""
    dialect = dialect_of(graph)
    assert isinstance(dialect, OnnxDialect)
    return dialect


def function_of(node: Node) -> onnx.FunctionProto | None:
    """The function of its model that a node calls, if it calls one."""
    dialect = dialect_of(node.graph)
    return dialect.function(node) if isinstance(dialect, OnnxDialect) else None


def body_at(call: Node, function: onnx.FunctionProto, *, with_constants: bool = False) -> Graph:
    """The body with the call's attributes in it, and an input of the right type for each operand that it has.

    `with_constants` puts in the small operands whose values are known, in the place of their inputs.
    """
    dialect = onnx_dialect_of(call.graph)
    if call.subgraphs:
        raise SpellingError(f"it hands a subgraph to the function {function.name!r}")
    if calls.key_of(function) in calls.called_from([function], dialect.functions):
        raise SpellingError(f"the function {function.name!r} calls itself")
    if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
        raise SpellingError(f"it has more ports than the function {function.name!r}")
    operands = {name: value for name, value in zip(function.input, call.inputs, strict=False) if value is not None}
    if (set(function.input) - operands.keys()).intersection(function.output):
        raise SpellingError(f"the function {function.name!r} returns an operand that this call leaves out")
    given = [None if value is None else facts_of(value) for value in call.inputs]
    body = function_bodies.of_call(dialect, call, function, given)
    for own, operand in zip(body.inputs, operands.values(), strict=True) if with_constants else ():
        if (array := small_constant(operand)) is not None and not own.is_output:
            body.replace_uses(own, body.add_const(array))
            body.remove_node(live_producer(own))
    return body


def small_constant(value: Value) -> Array | None:
    """An operand's elements, if they are few and known."""
    if value.is_const:
        return value.const if math.prod(value.shape or ()) <= _SMALL else None
    if value.elements is not None and all(isinstance(each, int) for each in value.elements):
        return np.array(value.elements, value.dtype).reshape(value.shape)
    return None


def open_body(function: onnx.FunctionProto, operands: Sequence[TensorDesc], dialect: OnnxDialect) -> Graph:
    """The body for passes to rewrite. A node that takes an attribute from the call is opaque in it."""
    model = _as_model(function, dialect)
    for name, desc in zip(function.input, operands, strict=True):
        write_type(model.graph.input.add(name=name).type, desc.dtype, desc.shape)
    opaque = set()
    for node in calls.nodes_within(model.graph):
        if any(attribute.ref_attr_name for attribute in node.attribute):
            node.domain = _OPAQUE + node.domain
            opaque.add(node.domain)
    for domain in sorted(opaque):
        model.opset_import.add(domain=domain, version=1)
    return reader.read_function(model, dialect.weights, function.name)


def own_domain(node: Node) -> str:
    """A node's domain as the file has it, also if `open_body` has made the node opaque."""
    return node.domain.removeprefix(_OPAQUE)


def close_body(body: Graph, function: onnx.FunctionProto) -> onnx.FunctionProto:
    """The function with what `open_body` gave, and passes have rewritten, for its body."""
    model, weights = build_model(body)
    known = onnx_dialect_of(body).functions
    if model.graph.sparse_initializer or any(calls.key_of(each) not in known for each in model.functions):
        raise SpellingError("a function cannot hold what the passes have added")
    for tensor in all_tensors(model):
        weights.fill(tensor)
    closed = onnx.FunctionProto()
    closed.CopyFrom(function)
    del closed.node[:], closed.value_info[:]
    for tensor in model.graph.initializer:
        closed.node.append(onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    closed.node.extend(model.graph.node)
    closed.output[:] = [info.name for info in model.graph.output]
    foreign = {name for node in closed.node if node.domain for name in node.output}
    closed.value_info.extend(info for info in function.value_info if info.name in foreign)
    for node in calls.nodes_within(closed):
        if node.domain.startswith(_OPAQUE):
            node.domain = node.domain.removeprefix(_OPAQUE)
    needed = {domain_of(node.domain) for node in calls.nodes_within(closed)}
    needed -= {domain_of(entry.domain) for entry in closed.opset_import}
    closed.opset_import.extend(entry for entry in model.opset_import if domain_of(entry.domain) in needed)
    return closed


def _as_model(function: onnx.FunctionProto, dialect: OnnxDialect) -> onnx.ModelProto:
    """A model without inputs that has the function's nodes, and the functions that those call."""
    model = onnx.ModelProto(ir_version=max(dialect.header.ir_version, OVERLOADS_IR))
    own = {domain_of(entry.domain): entry.version for entry in function.opset_import}
    for domain, version in {"": dialect.opset, **dialect.opsets, **own}.items():
        model.opset_import.add(domain=domain, version=version)
    model.functions.extend(calls.called_from([function], dialect.functions).values())
    model.graph.name = function.name
    model.graph.node.extend(function.node)
    model.graph.value_info.extend(function.value_info)
    for name in function.output:
        model.graph.output.add(name=name)
    return model
