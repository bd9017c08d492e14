"""Which fused operators a pass may write: that goes by `--target`, and by the model's dialect and opset."""

from __future__ import annotations

from gerewrite import Context, Value, op, require

microsoft = op.onnx.domain("com.microsoft")


def is_for_onnxruntime(x: Value, context: Context) -> bool:
    """Whether the operators of the domain com.microsoft may be written beside `x`."""
    return context.target == "onnxruntime" and x.graph.dialect == "onnx"


def require_onnxruntime(x: Value, context: Context) -> None:
    """Decline unless they may."""
    require(is_for_onnxruntime(x, context), "it needs an ONNX model and --target onnxruntime", matched=False)


def is_for_ascend(x: Value, context: Context) -> bool:
    """Whether Ascend's fused operators may be written beside `x`."""
    return context.target == "ascend" and x.graph.dialect == "ge"


def require_ascend(x: Value, context: Context) -> None:
    """Decline unless they may."""
    require(is_for_ascend(x, context), "it needs a GE graph and --target ascend", matched=False)


def require_opset(x: Value, name: str, opset: int) -> None:
    """Decline where a portable operator would be written as its body, which is what the rule has matched."""
    require(x.graph.dialect == "onnx", f"GE has no {name}; --target ascend writes its own fused operators")
    has_it = (x.graph.opset or 0) >= opset
    require(has_it, f"{name} came with ONNX's opset {opset}; say --opset {opset}, or --target onnxruntime")
