"""Types of the nodes that are not portable operators, by ONNX's own inference, one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import numpy_helper

from gerewrite.dialects.onnx import attributes
from gerewrite.dialects.onnx.tensors import read_type, write_type
from gerewrite.dialects.wire import Blobs
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import MAX_DATA, UNKNOWN, Facts, other_dtype
from gerewrite.ir.dims import Dim, Symbol, unknown_dim
from gerewrite.ir.node import Node
from gerewrite.ops.algebra import integers
from gerewrite.ops.portable import Mismatch

if TYPE_CHECKING:
    from gerewrite.dialects.onnx.dialect import OnnxDialect

# Operators whose output shape follows from the elements of a floating-point input.
READ_FLOATS = frozenset({"Resize", "Upsample"})
_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError, IndexError)


def infer(dialect: OnnxDialect, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
    """The facts of a node's outputs."""
    if node._subgraphs:
        return _control_flow(node, inputs) if not node.domain else ()
    schema, function = dialect.schema(node), dialect.function(node)
    if (schema is None and function is None) or any(facts is not None and facts.dtype is None for facts in inputs):
        return ()
    # ONNX sees each symbol under a short alias, so that nodes which differ only in those share a result.
    symbols = list(dict.fromkeys(d for f in inputs if f and f.shape for d in f.shape if isinstance(d, Symbol)))
    alias: dict[Dim, Dim] = {symbol: Symbol(f"s{index}") for index, symbol in enumerate(symbols)}
    proto = onnx.NodeProto(op_type=node.type, domain=node.domain, output=[f"o{v.index}" for v in node._outputs])
    types: dict[str, onnx.TypeProto] = {}
    data: dict[str, onnx.TensorProto] = {}
    try:
        for name, value in node._attr_dict().items():
            expected = schema.kinds.get(name) if schema else None
            if (kind := attributes.kind_of(value, expected)) is None or (schema and kind != expected):
                return ()
            attributes.encode(proto.attribute.add(), name, value, expected, Blobs(), lambda graph, message: None)
        for index, facts in enumerate(inputs):
            proto.input.append("" if facts is None else f"i{index}")
            if facts is not None:
                shape = None if facts.shape is None else tuple(alias.get(dim, dim) for dim in facts.shape)
                if node.type == "STFT" and not index and shape is not None and len(shape) == 2:
                    # Runtimes take a real signal without the last axis that the definition asks for.
                    shape = (*shape, 1)
                write_type(types.setdefault(f"i{index}", onnx.TypeProto()), facts.dtype, shape)
                if (array := _elements(node, index, facts)) is not None:
                    data[f"i{index}"] = numpy_helper.from_array(array)
    except (SpellingError, ValueError, TypeError):
        return ()
    key = (id(function), *(message.SerializeToString() for message in (proto, *types.values(), *data.values())), *data)
    if key not in dialect.inferred:
        dialect.inferred[key] = _ask_onnx(dialect, node, proto, types, data)
    if isinstance(result := dialect.inferred[key], str):
        raise Mismatch(result)
    original = {short: symbol for symbol, short in alias.items()}
    return [
        Facts(desc.dtype, None if desc.shape is None else tuple(_restore(dim, original) for dim in desc.shape))
        for desc in result
    ]


def _restore(dim: Dim, original: dict[Dim, Dim]) -> Dim:
    return dim if isinstance(dim, int) else original.get(dim) or unknown_dim()


def _elements(node: Node, index: int, facts: Facts) -> Any:
    if (numbers := integers(facts)) is not None:
        return np.array(numbers, facts.dtype).reshape(facts.shape)
    value = node._inputs[index]
    if node.type in READ_FLOATS and value is not None and (tensor := value._tensor()) is not None:
        return tensor.array() if len(tensor.shape) == 1 and tensor.shape[0] <= MAX_DATA else None
    return None


def _ask_onnx(
    dialect: OnnxDialect, node: Node, proto: onnx.NodeProto, types: dict[str, Any], data: dict[str, Any]
) -> Any:
    """The descs of the outputs, or as a str, why the node is wrong."""
    schema, function = dialect.schema(node), dialect.function(node)
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in dialect.opsets.items()]
    try:
        if function is not None:
            ordered = [types.get(name, onnx.TypeProto()) for name in proto.input]
            found = onnx.shape_inference.infer_function_output_types(function, ordered, list(proto.attribute))
            return [read_type(type) for type in found]
        # The checks of the node report these faults, and ONNX's inference is not safe to run on them.
        if schema is None or not _is_well_formed(dialect, node):
            return []
        named = onnx.shape_inference.infer_node_outputs(schema.native, proto, types, data, opset_imports=imports)
        return [read_type(named.get(name, onnx.TypeProto())) for name in proto.output]
    except _FAILURES as error:
        certain = function is None and str(error).startswith("[ShapeInferenceError]")
        # With an input of unknown rank, some operators complain of just that.
        if certain and all(type.tensor_type.HasField("shape") for type in types.values()):
            return " ".join(str(error).removeprefix("[ShapeInferenceError]").split())
        return []


def _is_well_formed(dialect: OnnxDialect, node: Node) -> bool:
    return not any(dialect.check(node, [None if value is None else value._infer() for value in node._inputs]))


def _control_flow(node: Node, inputs: Sequence[Facts | None]) -> list[Facts]:
    """If, Loop and Scan: the types that the subgraphs return."""
    results = [[value._infer() for value in subgraph.outputs] for subgraph in node._subgraphs]
    skipped = {"If": 0, "Loop": 1, "Scan": 0}.get(node.type)
    if skipped is None:
        return []
    for subgraph, returned in zip(node._subgraphs, results, strict=True):
        if len(returned) - skipped != len(node._outputs):
            raise Mismatch(
                f"subgraph {subgraph.name!r} returns {len(returned)} values for {len(node._outputs)} outputs"
            )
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
