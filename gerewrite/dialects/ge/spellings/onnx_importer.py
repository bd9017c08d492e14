"""Where GE's ONNX importer does not write what the portable spelling would: the graph that a pass sees in GE.

Where that importer would change a model's meaning, the conversion keeps it; see `transforms/importer_limits.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.nodes import add, add_one
from gerewrite.dialects.ge.spellings import images
from gerewrite.dialects.ge.spellings.general import scatter_into_copy
from gerewrite.errors import SpellingError
from gerewrite.ir import order
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc, is_float
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, inputs_of, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call
from gerewrite.ir.value import Value
from gerewrite.ops import op

# Gives the counterparts of values; and translates a subgraph into another, given those of what it reads.
Operands = Callable[[Sequence["Value | None"]], list[Any]]
Translate = Callable[[Graph, Graph, dict[Value, Value]], list[Value]]


def build(
    b: GraphBuilder, node: Node, recognized: tuple[Any, Call] | None, operands: Operands, translate: Translate
) -> Any:
    """The results of a standard ONNX node; None to leave it to the portable spelling."""
    stored, opset, type = attrs_of(node), node.graph.opset or 0, node.type
    if type == "If":
        return _branches(b, node, operands, translate)
    if type == "Dropout" and not node.is_stateful:
        return op.Identity(operands(inputs_of(node)[:1])[0])
    if type == "LayerNormalization" and recognized is None:
        x, scale, bias = operands([*inputs_of(node), None][:3])
        epsilon = stored.get("epsilon", 1e-5)
        y, mean, variance = op.LayerNormalization(
            x, scale, bias, axis=stored.get("axis", -1), epsilon=epsilon
        ).producer.outputs
        return y, mean, add_one(b, "Rsqrt", add_one(b, "Adds", variance, value=epsilon))
    if type in ("Softmax", "LogSoftmax") and opset < 13:
        return add_one(b, f"{type}V2", *operands(inputs_of(node)), axes=[stored.get("axis", 1)], need_fusion=1)
    if type == "Scatter":
        return op.ScatterElements(*operands(inputs_of(node)), axis=stored.get("axis", 0))
    if type in ("QuantizeLinear", "DequantizeLinear"):
        return _linear_quantisation(node, *operands([*inputs_of(node), None][:3]))
    return None if recognized is None else _portable(b, node, recognized[1], operands)


def _portable(b: GraphBuilder, node: Node, call: Call, operands: Operands) -> Any:
    attrs, type = call.attrs, node.type
    if type == "MatMul":
        return add_one(b, "BatchMatMulV2", *operands(inputs_of(node)))
    if type == "Gemm":
        x, w, c = operands(call.inputs)
        y = add_one(b, "MatMulV2", x, w, transpose_x1=bool(attrs["transA"]), transpose_x2=bool(attrs["transB"]))
        y = _scaled(b, y, attrs["alpha"])
        return y if c is None else add_one(b, "Add", y, _scaled(b, c, attrs["beta"]))
    if type in ("Squeeze", "Unsqueeze") and (node.graph.opset or 0) >= 13:
        return add_one(b, f"{type}V3", *operands(inputs_of(node)))
    if type == "Sum":
        return add_one(b, "AccumulateNV2", *operands(inputs_of(node)))
    if type == "Div" and is_float(node.outputs[0].dtype):
        return add_one(b, "RealDiv", *operands(inputs_of(node)))
    if type in ("Elu", "HardSigmoid"):
        return add_one(b, type, *operands(inputs_of(node)), **attrs)
    if type == "Concat" and len(inputs_of(node)) == 1:
        return add_one(b, "Identity", *operands(inputs_of(node)))
    if type == "Reshape":
        return add_one(b, "Reshape", *operands(call.inputs), allowzero=attrs["allowzero"])
    if type == "ScatterND":
        return scatter_into_copy(b, operands(call.inputs), attrs["reduction"])
    if type == "Resize" and attrs["mode"] == "nearest" and (flags := images.nearest_flags(call.inputs, attrs)):
        return images.write_nearest(b, operands(call.inputs), flags)
    if type == "TopK":
        x, k = operands(call.inputs)
        settings = {"dim": attrs["axis"], "largest": bool(attrs["largest"]), "sorted": bool(attrs["sorted"])}
        values, indices = add(b, "TopK", [x, k], **settings).outputs
        return values, op.Cast(indices, to=np.int64)
    return None


def _scaled(b: GraphBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else add_one(b, "Muls", x, value=factor)


def _linear_quantisation(node: Node, x: Value, scale: Value, zero: Value | None) -> Any:
    """GE's Quantize rounds after it has added the zero point, which breaks ties differently."""
    stored, is_quantising = attrs_of(node), node.type == "QuantizeLinear"
    integer = node.outputs[0].dtype if is_quantising else x.dtype
    is_plain = not any(stored.get(name) for name in ("block_size", "precision"))
    if integer is None or integer.kind not in "iu" or not is_plain or scale.dtype != np.float32 or scale.rank is None:
        raise SpellingError("only integers with float32 scales, and without blocks, are converted")
    if scale.shape not in ((), (1,)):
        if x.rank is None:
            raise SpellingError("the rank of its input is not known")
        later = list(range(1, x.rank - stored.get("axis", 1) % x.rank))
        if later:
            scale, zero = op.Unsqueeze(scale, axes=later), zero and op.Unsqueeze(zero, axes=later)
    floats, shift = op.Cast(x, to=np.float32), 0 if zero is None else op.Cast(zero, to=np.float32)
    if not is_quantising:
        return op.Cast((floats - shift) * scale, to=node.outputs[0].dtype)
    limits = np.iinfo(integer)
    return op.Cast(op.Clip(op.Round(floats / scale) + shift, limits.min, limits.max), to=integer)


def _branches(b: GraphBuilder, node: Node, operands: Operands, translate: Translate) -> Sequence[Value]:
    """What the branches capture becomes inputs."""
    condition, *captured = order.reads(node)
    captured = list(dict.fromkeys(captured))
    branches = {}
    if condition.shape is None:
        raise SpellingError("the rank of its condition is not known")
    for role in ("then_branch", "else_branch"):
        branch = branches[role] = b.graph.new_subgraph(f"{b.stem}_{role}_{state_of(b.graph).tick()}")
        names = state_of(b.graph).node_names
        inner = {
            value: branch.add_input(names.fresh(f"{branch.name}_{k}"), TensorDesc(value.dtype, value.shape))
            for k, value in enumerate(captured)
        }
        branch.set_outputs(translate(attrs_of(node)[role], branch, inner))
    flag, *rest = operands([condition, *captured])
    return add(b, "If", [op.Squeeze(flag) if condition.shape else flag, *rest], **branches).outputs
