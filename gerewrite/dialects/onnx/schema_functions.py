"""The functions by which ONNX's schemas define some operators in terms of simpler ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from gerewrite.dialects.onnx import calls, function_bodies, schemas, upgrades
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.dialects.onnx.tensors import write_type
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import copy_node
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, facts_of, inputs_of, stored_name_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import building
from gerewrite.ir.replay import replay
from gerewrite.ir.value import Value
from gerewrite.ops.library.attention import OPSETS_WITH_FINITE_MASKS, with_infinities

# Functions that differ from their operators by more than rounding, on inputs that a check may not try: what is wrong
# with each, and the opset that has mended it.
_FROM_TWO_MOMENTS = "takes a variance from two moments, which cancel at a large mean"
_INEXACT = {
    "GroupNormalization": (_FROM_TWO_MOMENTS, math.inf),
    "LayerNormalization": (_FROM_TWO_MOMENTS, math.inf),
    "MeanVarianceNormalization": (_FROM_TWO_MOMENTS, 29),
    "Range": ("counts the elements in float32", math.inf),
    "ReduceL2": ("takes the root in float32, and squares in the operand's dtype", math.inf),
    "ReduceLogSumExp": ("overflows in its Exp", 29),
    "Softplus": ("overflows far above 0, and has no digits left far below", 29),
}


def require_exact(type: str, opset: int) -> None:
    """Raise `SpellingError` if the operator's function at that opset is known to give other results."""
    fault, mended = _INEXACT.get(type, ("", 0))
    if opset < mended:
        raise SpellingError(f"ONNX's function for {type} {fault}")


def expand(builder: GraphBuilder, node: Node) -> Sequence[Value]:
    """Build a node's function at the graph's opset, and return what stands for each of the node's outputs.

    An output that the node leaves out stands for itself. Raises `SpellingError` if there is no exact function.
    """
    opset = builder.graph.opset or 0
    if builder.graph.dialect != "onnx" or node.domain or node.subgraphs:
        raise SpellingError(f"ONNX has no function for {node.type}")
    wanted = [bool(stored_name_of(value)) for value in node.outputs]
    require_exact(node.type, opset)
    inputs = _operands(builder, node, wanted)
    body = body_of(builder.graph, node.type, opset, inputs, attrs_of(node), wanted)
    own = body.opset or 0
    if any(upgrades.differs(inner.type, own, opset) for inner in body.get_all_nodes() if inner.graph is not body):
        raise SpellingError(f"ONNX's function for {node.type} is written for opset {own}")
    copies: dict[Value, Value] = {}

    def emit(inner: Node) -> Sequence[Value]:
        copy = copy_node(builder, inner, copies)
        if not upgrades.differs(inner.type, own, opset):
            return copy.outputs
        outputs = upgrades.respell(builder, copy, own)
        builder.graph.remove_node(copy)
        builder.created.remove(copy)
        return outputs

    results = iter(replay(body, copies, emit, [value for value in inputs if value is not None]))
    return [next(results) if is_wanted else value for value, is_wanted in zip(node.outputs, wanted, strict=True)]


def _operands(builder: GraphBuilder, node: Node, wanted: Sequence[bool]) -> list[Value | None]:
    """What the function is given. Attention's would spread a query evenly over the keys that the least float hides."""
    inputs = list(inputs_of(node))
    if node.type == "Attention" and builder.graph.opset in OPSETS_WITH_FINITE_MASKS and any(inputs[3:4]):
        with building(builder):
            mask = with_infinities(inputs[3])
        if mask is not inputs[3] and any(wanted[3:]) and attrs_of(node).get("qk_matmul_output_mode") == 2:
            raise SpellingError("ONNX's function for Attention cannot both read a mask as it is run, and show it")
        inputs[3] = mask
    return inputs


def has_function(type: str, opset: int) -> bool:
    """Whether the operator's definition at that opset comes with a function."""
    schema = schemas.schema_of(type, "", opset)
    native: Any = schema and schema.native
    return bool(native and (native.has_function or native.has_context_dependent_function))


def body_of(
    graph: Graph,
    type: str,
    opset: int,
    inputs: Sequence[Value | None],
    attrs: Mapping[str, Any],
    wanted: Sequence[bool],
) -> Graph:
    """An operator's function at that opset, as a graph with the connected inputs and the `wanted` outputs.

    `graph` has the weights that the attributes may hold. The result may have an earlier opset than the one asked for.
    """
    dialect = onnx_dialect_of(graph)
    schema = schemas.require(type, opset)
    attrs = {**schema.defaults, **attrs}
    call = onnx.NodeProto(op_type=type, attribute=function_bodies.encoded(dialect, attrs).values())
    call.input.extend("" if value is None else f"x{index}" for index, value in enumerate(inputs))
    call.output.extend(f"y{index}" if is_wanted else "" for index, is_wanted in enumerate(wanted))
    function = _function(schema.native, opset, call, inputs)
    if any(inner.domain for inner in calls.nodes_within(function)):
        raise SpellingError(f"ONNX's function for {type} has operators of another domain")
    function.output[:] = [name for name, is_wanted in zip(function.output, wanted, strict=False) if is_wanted]
    given = [None if value is None else facts_of(value) for value in inputs]
    return function_bodies.bound(dialect, function, attrs, given)


def _function(native: Any, opset: int, call: onnx.NodeProto, inputs: Sequence[Value | None]) -> onnx.FunctionProto:
    plain = [version for version in native.function_opset_versions if version <= opset]
    if plain:
        return onnx.FunctionProto.FromString(native.get_function_with_opset_version(max(plain)))
    versions = [version for version in native.context_dependent_function_opset_versions if version <= opset]
    if not versions:
        raise SpellingError(f"ONNX has no function for {call.op_type}")
    types = [onnx.TypeProto() for _ in inputs]
    for proto, value in zip(types, inputs, strict=True):
        if value is not None:
            write_type(proto, value.dtype, value.shape)
    build = native.get_context_dependent_function_with_opset_version
    try:
        data = build(max(versions), call.SerializeToString(), [proto.SerializeToString() for proto in types])
    except (RuntimeError, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        data = b""
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise SpellingError(f"ONNX has no function for {call.op_type} with these attributes and types")
    return function
