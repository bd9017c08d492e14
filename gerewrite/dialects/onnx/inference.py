"""Types of the nodes that are not portable operators. Only what is certain is stated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gerewrite.dialects import blame
from gerewrite.dialects.onnx import contrib_types, function_bodies, natives, standard_inference
from gerewrite.dialects.onnx.ambiguities import has_odd_flag
from gerewrite.dialects.onnx.schemas import Schema
from gerewrite.ir.desc import UNKNOWN, DType, Facts, other_dtype
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.internals import attrs_of, facts_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ops.declaration import NATIVES, ONNX
from gerewrite.ops.portable import Mismatch

if TYPE_CHECKING:
    from gerewrite.dialects.onnx.dialect import OnnxDialect

# Operators whose output shape follows from the elements of a floating-point input.
READ_FLOATS = natives.types_with(Trait.RESIZES)


def infer(dialect: OnnxDialect, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
    """The facts of a node's outputs."""
    if node.subgraphs:
        return _control_flow(node, inputs) if not node.domain else ()
    if (function := dialect.function(node)) is not None:
        return function_bodies.infer(dialect, node, function, inputs)
    schema, declarations = dialect.schema(node), dialect.table.declarations
    native = NATIVES.get((node.domain or ONNX, node.type))
    if schema is None:
        return () if native is None else contrib_types.infer(native, node, inputs)
    if any(facts is not None and facts.dtype is None for facts in inputs):
        return ()
    # The checks of the node report what is malformed, and ONNX's inference is not safe to run on it.
    if declarations.is_malformed(node) or has_odd_flag(attrs_of(node)):
        return ()
    try:
        # A function with a list of attributes is for the opsets that lack the operator.
        if native is None or native.infer is None or native.attributes is not None:
            return standard_inference.infer_types(dialect, node, schema, inputs)
        shapes = native.infer(node, {**schema.defaults, **attrs_of(node)}, *inputs)
        return [Facts(_output_dtype(schema, index, inputs), shape) for index, shape in enumerate(shapes)]
    except Exception as error:
        return blame.unknown_or_raise(error, node, declarations)


def _output_dtype(schema: Schema, index: int, inputs: Sequence[Facts | None]) -> DType | None:
    """The only dtype that the schema allows, or that of an input with the same type variable."""
    variable, allowed = schema.output_types[min(index, len(schema.output_types) - 1)]
    if len(allowed) == 1:
        return next(iter(allowed))
    for facts, (other, _) in zip(inputs, schema.input_types, strict=False):
        if facts is not None and other == variable:
            return facts.dtype
    return None


def _control_flow(node: Node, inputs: Sequence[Facts | None]) -> list[Facts]:
    """If, Loop and Scan: the types that the subgraphs return."""
    results = [[facts_of(value) for value in subgraph.outputs] for subgraph in node.subgraphs]
    skipped = {"If": 0, "Loop": 1, "Scan": 0}.get(node.type)
    if skipped is None:
        return []
    for subgraph, returned in zip(node.subgraphs, results, strict=True):
        if len(returned) - skipped != len(node.outputs):
            raise Mismatch(f"subgraph {subgraph.name!r} returns {len(returned)} values for {len(node.outputs)} outputs")
    if node.type == "If":
        return [_either(*branches) for branches in zip(*results, strict=True)]
    outputs = [Facts(facts.dtype) for facts in results[0][skipped:]]
    if node.type == "Loop":
        for index, (start, step) in enumerate(zip(inputs[2:], results[0][1:], strict=False)):
            outputs[index] = _either(start or UNKNOWN, step)
    return outputs


def _either(first: Facts, *others: Facts) -> Facts:
    """What holds whichever of them is chosen."""
    dtype, shape = first.dtype, first.shape
    for other in others:
        if dtype is not None and other.dtype is not None and other_dtype(dtype, other.dtype):
            raise Mismatch(f"one output is {dtype.name} on one path and {other.dtype.name} on another")
        dtype = other.dtype if dtype is None else dtype
        if shape is None or other.shape is None or len(shape) != len(other.shape):
            shape = None
        else:
            shape = tuple(a if a == b else unknown_dim() for a, b in zip(shape, other.shape, strict=True))
    return Facts(dtype, shape)
