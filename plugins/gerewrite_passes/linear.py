"""Fusions around a matrix product."""

from __future__ import annotations

from gerewrite import Node, Value, op, require, rule
from gerewrite_passes._guards import QUANTIZERS, is_float, node_rule


@rule(lambda x, w, b: op.MatMul(x, w) + b, only=lambda node: not node.has_device_format)
def fuse_matmul_add(x: Value, w: Value, b: Value) -> Value:
    """Fuse a product of matrices and its bias into one Gemm or MatMulV2."""
    require(x.rank == 2 and w.rank == 2, "operands are not matrices")
    require(w.shape is not None and b.shape == w.shape[1:], "not one bias per column")
    require(not _is_dequantized(w), "its weights are quantised")
    return op.Linear(x, w, b)


@node_rule(op.Add)
def fuse_gemm_addend(node: Node) -> Value | None:
    """Have an ONNX Gemm add anything that does not widen its product."""
    for product, addend in (node.inputs, node.inputs[::-1]) if node.graph.dialect == "onnx" else ():
        if (
            product is None
            or addend is None
            or product.producer is None
            or product.producer.type not in ("MatMul", "Gemm")
        ):
            continue
        call = product.producer.portable()
        if (
            call is None
            or any(call.inputs[2:])
            or len(product.uses) > 1
            or any(each.rank != 2 for each in call.inputs[:2])
        ):
            continue
        fits = (
            addend.shape is not None
            and len(addend.shape) <= 2
            and all(a in (1, b) for a, b in zip(addend.shape[::-1], (product.shape or ())[::-1], strict=False))
        )
        if fits and is_float(product) and not _is_dequantized(call.inputs[1]):
            return op.Gemm(*call.inputs[:2], addend, **{**call.attrs, "beta": 1.0})
    return None


def _is_dequantized(w: Value) -> bool:
    return w.producer is not None and w.producer.type in QUANTIZERS
