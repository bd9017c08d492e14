"""Which fused operators a pass may write: that goes by `--target`, and by the model's dialect and opset."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from gerewrite import Context, Graph, Operator, Value, decline, first_opset, op, require

microsoft = op.onnx.domain("com.microsoft")


def is_for_onnxruntime(x: Value, context: Context) -> bool:
    """Whether the operators of the domain com.microsoft may be written beside `x`."""
    return context.is_for("onnxruntime") and x.graph.dialect == "onnx"


def has_fusable_dtype(x: Value, context: Context) -> bool:
    """Whether the target's kernels for attention and rotary embeddings take `x`. Only Ascend's take bfloat16."""
    return x.dtype in (np.float32, np.float16) or (context.is_for("ascend") and x.dtype == ml_dtypes.bfloat16)


def for_onnxruntime(graph: Graph, context: Context) -> None:
    """The `when=` of a rule that writes only that runtime's operators."""
    require(
        graph.dialect == "onnx" and context.is_for("onnxruntime"), "it needs an ONNX model and --target onnxruntime"
    )


def for_ascend(graph: Graph, context: Context) -> None:
    """The `when=` of a rule that writes only Ascend's."""
    require(context.is_for("ascend"), "it needs --target ascend")


def fused_as(fused: Operator, *, on_ascend: bool = True) -> Callable[[Graph, Context], None]:
    """The `when=` of a rule that writes a portable operator, or a target's counterpart of it.

    It spares the search where the model can have neither, and names the option that would help.
    """

    def when(graph: Graph, context: Context) -> None:
        if graph.has(fused) or (on_ascend and context.is_for("ascend")):
            return
        if graph.dialect == "ge":
            decline(f"GE has no {fused.name}; --target ascend writes its own fused operators")
        else:
            opset = first_opset(fused)
            reason = f"{fused.name} came with ONNX's opset {opset}; say --opset {opset}, or --target onnxruntime"
            require(context.is_for("onnxruntime"), reason if opset else f"the installed ONNX has no {fused.name}")

    return when
