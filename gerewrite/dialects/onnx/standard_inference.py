"""Asks ONNX's own inference about one node. Its answer is sometimes wrong, so not all of it is used.

Its dtypes are taken as they are. Its shapes are taken only for the operators listed here, each of which a test holds
against onnxruntime. So an operator that a later ONNX brings has an unknown shape until it is tested and listed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import numpy_helper

from gerewrite.dialects.onnx import attributes
from gerewrite.dialects.onnx.schemas import Schema
from gerewrite.dialects.onnx.tensors import read_type, write_type
from gerewrite.errors import SpellingError
from gerewrite.files.wire import Blobs
from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Symbol, unknown_dim
from gerewrite.ir.internals import attrs_of
from gerewrite.ir.node import Node
from gerewrite.ops.algebra import integers
from gerewrite.ops.portable import Mismatch

if TYPE_CHECKING:
    from gerewrite.dialects.onnx.dialect import OnnxDialect

TRUSTED = frozenset(
    "Acos Acosh Asin Asinh Atanh BatchNormalization Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr "
    "BitwiseXor BlackmanWindow Cast CastLike Celu Compress Cosh DepthToSpace DequantizeLinear Det Dropout "
    "DynamicQuantizeLinear EyeLike GRU GlobalLpPool GlobalMaxPool GridSample HammingWindow HannWindow Hardmax "
    "InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LogSoftmax LpNormalization MatMulInteger Mean Mod "
    "NonMaxSuppression Pad QLinearMatMul QuantizeLinear RNN RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike ReverseSequence RoiAlign RotaryEmbedding Scatter ScatterElements ScatterND Selu Shrink Sinh "
    "Softmax SpaceToDepth Split Swish ThresholdedRelu Trilu Unique Unsqueeze Xor".split()
)
_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError, IndexError)


class Aliases:
    """Short names for the symbols of a node's inputs, so that nodes which differ only in those share a result."""

    def __init__(self, inputs: Sequence[Facts | None]) -> None:
        dims = (dim for facts in inputs if facts for dim in facts.shape or ())
        symbols = dict.fromkeys(dim for dim in dims if isinstance(dim, Symbol))
        self._short: dict[Dim | None, Dim] = {symbol: Symbol(f"s{index}") for index, symbol in enumerate(symbols)}
        self._original = {self._short[symbol]: symbol for symbol in symbols}

    def shorten(self, facts: Facts) -> Facts:
        """The facts in short names. An element that has none becomes unknown."""
        shape = facts.shape and tuple(self._short.get(dim, dim) for dim in facts.shape)
        data = facts.data and tuple(item if isinstance(item, int) else self._short.get(item) for item in facts.data)
        return Facts(facts.dtype, shape, data)

    def restore(self, facts: Facts) -> Facts:
        """The type in the original symbols. Any other symbol becomes a new unknown."""
        return Facts(facts.dtype, facts.shape and tuple(map(self._restore, facts.shape)))

    def _restore(self, dim: Dim) -> Dim:
        return dim if isinstance(dim, int) else self._original.get(dim) or unknown_dim()


def infer_types(dialect: OnnxDialect, node: Node, schema: Schema, inputs: Sequence[Facts | None]) -> list[Facts]:
    """The reliable part of what ONNX infers for a well-formed node's outputs. May raise `Mismatch`."""
    is_trusted = not node.domain and node.type in TRUSTED
    aliases = Aliases(inputs)
    given = [facts and aliases.shorten(facts) for facts in inputs]
    if not is_trusted:
        # With no shapes to find fault with, it still tells the dtypes.
        given = [facts and Facts(facts.dtype) for facts in given]
    answer = _ask(dialect, node, schema, given)
    if isinstance(answer, str):
        if is_trusted and all(map(_is_ordinary, filter(None, inputs))):
            raise Mismatch(answer)
        return []
    if is_trusted:
        return [aliases.restore(facts) for facts in answer]
    return [Facts(facts.dtype) for facts in answer]


def _is_ordinary(facts: Facts) -> bool:
    """Whether a complaint about such an input counts.

    Some operators complain just that a rank is unknown, and runtimes let much pass where there are no elements.
    """
    return facts.shape is not None and 0 not in facts.shape and 0 not in (facts.data or ())


def _ask(dialect: OnnxDialect, node: Node, schema: Schema, inputs: Sequence[Facts | None]) -> list[Facts] | str:
    """The types of the outputs, or why the shapes do not fit."""
    proto = onnx.NodeProto(op_type=node.type, domain=node.domain, output=[f"o{v.index}" for v in node.outputs])
    types: dict[str, onnx.TypeProto] = {}
    data: dict[str, onnx.TensorProto] = {}
    try:
        for name, value in attrs_of(node).items():
            if name in schema.kinds:
                attributes.encode(proto.attribute.add(), name, value, schema.kinds[name], Blobs(), lambda *graphs: None)
        for index, facts in enumerate(inputs):
            proto.input.append("" if facts is None else f"i{index}")
            if facts is not None:
                write_type(types.setdefault(f"i{index}", onnx.TypeProto()), facts.dtype, facts.shape)
                if (numbers := integers(facts)) is not None:
                    shape: Any = facts.shape
                    data[f"i{index}"] = numpy_helper.from_array(np.array(numbers, facts.dtype).reshape(shape))
    except SpellingError:
        return []
    messages = (proto, *types.values(), *data.values())
    key = (schema.native.since_version, *(message.SerializeToString() for message in messages), *data)
    if key not in dialect.inferred:
        dialect.inferred[key] = _run_inference(dialect, schema, proto, types, data)
    answer: list[Facts] | str = dialect.inferred[key]
    return answer


def _run_inference(
    dialect: OnnxDialect, schema: Schema, proto: onnx.NodeProto, types: dict[str, Any], data: dict[str, Any]
) -> list[Facts] | str:
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in dialect.opsets.items()]
    try:
        named = onnx.shape_inference.infer_node_outputs(schema.native, proto, types, data, opset_imports=imports)
    except _FAILURES as error:
        if str(error).startswith("[ShapeInferenceError]"):
            return " ".join(str(error).removeprefix("[ShapeInferenceError]").split())
        return []
    descs = [read_type(named.get(name, onnx.TypeProto())) for name in proto.output]
    return [Facts(desc.dtype, desc.shape) for desc in descs]
