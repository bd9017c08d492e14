"""Where GE's ONNX importer does not write what the portable spelling would: the graph that a pass sees in GE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.nodes import add
from gerewrite.errors import SpellingError
from gerewrite.ir import order
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call
from gerewrite.ir.value import Value
from gerewrite.ops import op

# Gives the counterparts of values; and translates a subgraph into another, given those of what it reads.
Operands = Callable[[Sequence["Value | None"]], list[Any]]
Translate = Callable[[Graph, Graph, dict[Value, Value]], list[Value]]


def build(
    b: GraphBuilder, node: Node, lifted: tuple[Any, Call] | None, operands: Operands, translate: Translate
) -> Any:
    """The results of a standard ONNX node; None to leave it to the portable spelling."""
    stored, opset, type = node.frozen_attrs(), node.graph.opset or 0, node.type
    if type == "If":
        return _branches(b, node, operands, translate)
    if type == "Dropout" and not node.is_stateful:
        return op.Identity(operands(node.operands[:1])[0])
    if type == "LayerNormalization" and lifted is None:
        x, scale, bias = operands([*node.operands, None][:3])
        epsilon = stored.get("epsilon", 1e-5)
        y, mean, variance = op.LayerNormalization(
            x, scale, bias, axis=stored.get("axis", -1), epsilon=epsilon
        ).producer.outputs
        return y, mean, _one(b, "Rsqrt", _one(b, "Adds", variance, value=epsilon))
    if type in ("Softmax", "LogSoftmax") and opset < 13:
        return _one(b, f"{type}V2", *operands(node.operands), axes=[stored.get("axis", 1)], need_fusion=1)
    if lifted is None:
        return None
    attrs = lifted[1].attrs
    if type == "MatMul":
        return _one(b, "BatchMatMulV2", *operands(node.operands))
    if type == "Gemm":
        x, w, c = operands(lifted[1].inputs)
        y = _one(b, "MatMulV2", x, w, transpose_x1=bool(attrs["transA"]), transpose_x2=bool(attrs["transB"]))
        y = _scaled(b, y, attrs["alpha"])
        return y if c is None else _one(b, "Add", y, _scaled(b, c, attrs["beta"]))
    if type in ("Squeeze", "Unsqueeze") and opset >= 13:
        return _one(b, f"{type}V3", *operands(node.operands))
    if type == "Sum":
        return _one(b, "AccumulateNV2", *operands(node.operands))
    if type == "Concat" and len(node.operands) == 1:
        return _one(b, "Identity", *operands(node.operands))
    if type == "Reshape":
        return _one(b, "Reshape", *operands(lifted[1].inputs), allowzero=attrs["allowzero"])
    if type == "TopK":
        x, k = operands(lifted[1].inputs)
        flags = {"dim": attrs["axis"], "largest": bool(attrs["largest"]), "sorted": bool(attrs["sorted"])}
        values, indices = add(b, "TopK", [x, k], **flags).outputs
        return values, op.Cast(indices, to=np.int64)
    return None


def _one(b: GraphBuilder, type: str, *inputs: Value | None, **attrs: Any) -> Value:
    return add(b, type, inputs, **attrs).outputs[0]


def _scaled(b: GraphBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else _one(b, "Muls", x, value=factor)


def _branches(b: GraphBuilder, node: Node, operands: Operands, translate: Translate) -> Sequence[Value]:
    """What the branches capture becomes inputs."""
    condition, *captured = order.reads(node)
    captured = list(dict.fromkeys(captured))
    branches = {}
    if condition.shape is None:
        raise SpellingError("the rank of its condition is not known")
    for role in ("then_branch", "else_branch"):
        branch = branches[role] = b.graph.new_subgraph(f"{b.stem}_{role}_{b.graph.state.tick()}")
        names = b.graph.state.node_names
        inner = {
            value: branch.add_input(names.fresh(f"{branch.name}_{k}"), TensorDesc(value.dtype, value.shape))
            for k, value in enumerate(captured)
        }
        branch.set_outputs(translate(node.frozen_attrs()[role], branch, inner))
    flag, *rest = operands([condition, *captured])
    return add(b, "If", [op.Squeeze(flag) if condition.shape else flag, *rest], **branches).outputs
