"""Activations, as exporters write them out. Each fusion declines where the opset lacks the operator."""

from __future__ import annotations

import math

from gerewrite import Context, Value, as_scalar, decline, named, one_of, op, require, rule
from gerewrite_passes import _ascend_kernels
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._speeds import require_no_slower
from gerewrite_passes._targets import fused_as, is_for_onnxruntime, microsoft
from gerewrite_passes._values import is_single_or_half


def _gated(x: Value, step: Value) -> Value:
    """Half of x times one more than `step`, in each order of the products."""
    gate = step + 1
    return one_of(x * gate * 0.5, one_of(x * 0.5, x / 2) * gate, x * one_of(gate * 0.5, gate / 2), x * gate / 2)


@rule(lambda x: _gated(x, op.Erf(one_of(x / math.sqrt(2), x * math.sqrt(0.5)))), only=is_fusable)
def fuse_gelu(x: Value, context: Context) -> Value:
    """Fuse the exact GELU."""
    require(is_single_or_half(x), "runtimes have no Gelu for its dtype")
    if context.is_for("ascend"):
        return _ascend_kernels.gelu(x, "none", context)
    return microsoft.Gelu(x) if _lacks_gelu(x, context) else op.Gelu(x)


def _lacks_gelu(x: Value, context: Context) -> bool:
    """Whether onnxruntime's operators are to stand in for the standard's."""
    return is_for_onnxruntime(x, context) and not x.graph.has(op.Gelu)


def _tanh_gelu(x: Value) -> Value:
    square, cubic = one_of(x * x, x**2), 0.044715
    # ONNX's own function for Gelu takes the root in float32, which gives the next smaller number.
    scale = one_of(math.sqrt(2 / math.pi), 0.7978845)
    factor = one_of(square * cubic, x * cubic * x) + 1
    argument = one_of((x + one_of(x**3, square * x) * cubic) * scale, x * scale * factor, x * factor * scale)
    return _gated(x, op.Tanh(argument))


@rule(_tanh_gelu, only=is_fusable)
def fuse_tanh_gelu(x: Value, context: Context) -> Value:
    """Fuse the GELU that is approximated with Tanh."""
    require(is_single_or_half(x), "runtimes have no Gelu for its dtype")
    if context.is_for("ascend"):
        return _ascend_kernels.gelu(x, "tanh", context)
    return microsoft.FastGelu(x) if _lacks_gelu(x, context) else op.Gelu(x, approximate="tanh")


@rule(lambda x, alpha: x * op.Sigmoid(one_of(x * alpha, x)), only=is_fusable, when=fused_as(op.Swish, on_ascend=False))
def fuse_swish(x: Value, alpha: Value | None, context: Context) -> Value:
    """Fuse x * sigmoid(alpha * x), which is SiLU if alpha is 1."""
    require(is_single_or_half(x), "runtimes have no Swish for its dtype")
    number = 1.0 if alpha is None else as_scalar(alpha)
    if number is None or (alpha is not None and (alpha.rank or 0) > (x.rank or 0)):
        decline("alpha is not one number")
    if is_for_onnxruntime(x, context):
        quick: Value = microsoft.QuickGelu(x, alpha=float(number))
        return quick
    require_no_slower("Swish", context)
    require(x.graph.opset == 24, "onnxruntime runs Swish at opset 24 only")
    return op.Swish(x, alpha=float(number))


def _sixth(y: Value) -> Value:
    return one_of(y / 6, y * (1 / 6))


def _hard_sigmoid(x: Value) -> Value:
    return one_of(_sixth(op.Clip(x + 3, 0, 6)), op.Clip(_sixth(x) + 0.5, 0, 1), op.Clip(_sixth(x + 3), 0, 1))


def _hard_swish_without_gate(x: Value) -> Value:
    """The orders of `x * clip(x + 3, 0, 6) / 6` in which no inner value is the HardSigmoid."""
    clipped = op.Clip(x + 3, 0, 6)
    return one_of(_sixth(x * clipped), _sixth(x) * clipped)


@rule(
    lambda x: one_of(_hard_swish_without_gate(x), x * one_of(_hard_sigmoid(x), op.HardSigmoid(x, alpha=1 / 6))),
    only=is_fusable,
)
def fuse_hard_swish(x: Value) -> Value:
    """Fuse x * clip(x + 3, 0, 6) / 6."""
    require(is_single_or_half(x), "runtimes have no HardSwish for its dtype")
    return op.HardSwish(x)


@rule(lambda x: one_of(_hard_sigmoid(x), named("swish", _hard_swish_without_gate(x))), only=is_fusable)
def fuse_hard_sigmoid(x: Value, swish: Value | None) -> Value:
    """Fuse clip(x + 3, 0, 6) / 6, also inside a HardSwish where the opset has none."""
    require(is_single_or_half(x), "runtimes have no HardSigmoid for its dtype")
    gate = op.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return x * gate if swish else gate
