"""Which fused operators are not worth writing.

Nothing is timed during a run, since the result would then depend on the machine's load. `benchmarks/fusions.py`
measures each fused form, and prints what is recorded here beside it.
"""

from __future__ import annotations

from typing import NamedTuple

from gerewrite import Context, require


class Slowdown(NamedTuple):
    """Of a fused form in a default session of onnxruntime 1.32 on the CPU, in float32, at its worst size."""

    times: float
    # The targets that do without it.
    targets: tuple[str, ...] = ("onnx", "onnxruntime")


SLOWDOWNS = {
    "Attention with a cap": Slowdown(3.8),
    "MultiHeadAttention with the heads in the batch": Slowdown(1.6, ("onnxruntime",)),
    # These two have no kernel, and are run as their function bodies.
    "GroupNormalization": Slowdown(1.7),
    "Swish": Slowdown(2.7),
    "SkipLayerNormalization": Slowdown(3.9),
    # On CUDA it saves a pass over the memory. On the CPU a norm is too small a part of a layer for the loss to show.
    "SkipSimplifiedLayerNormalization": Slowdown(1.6, ("onnxruntime-cpu",)),
}


def require_no_slower(form: str, context: Context) -> None:
    """Decline if the form is known to be slower where the model will run. Of other backends nothing is known."""
    times, targets = SLOWDOWNS[form]
    # Any backend takes the standard's operators, so the target `onnx` counts only by its own name.
    is_slower = any(context.target == name if name == "onnx" else context.is_for(name) for name in targets)
    require(not is_slower, f"{form} takes up to {times} times as long in onnxruntime on the CPU")
