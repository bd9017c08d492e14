"""Fusions of an Add with what follows it, into operators that only onnxruntime has."""

from __future__ import annotations

import math

from gerewrite import Context, Target, Value, as_scalar, decline, is_positive, named, one_of, op, require, rule
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._releases import oldest_release
from gerewrite_passes._speeds import require_no_slower
from gerewrite_passes._targets import for_onnxruntime, microsoft
from gerewrite_passes._values import Attrs, is_single_or_half
from gerewrite_passes.fuse.normalization import any_rms_norm, centred, divided_by_root_mean_square


def _skip_layer_norm(
    x: Value, skip: Value, gain: Value, bias: Value, epsilon: Value, stated_epsilon: float
) -> tuple[Value, Value]:
    total = x + skip
    spelled_out = divided_by_root_mean_square(centred(total, [-1]), [-1], epsilon) * gain + bias
    return one_of(op.LayerNormalization(total, gain, bias, axis=-1, epsilon=stated_epsilon), spelled_out), total


@rule(_skip_layer_norm, only=is_fusable, when=for_onnxruntime)
def fuse_skip_layer_norm(
    x: Value,
    skip: Value,
    gain: Value,
    bias: Value,
    epsilon: Value | None,
    stated_epsilon: float | None,
    context: Context,
) -> tuple[Value, Value]:
    """Fuse an Add and the LayerNorm after it, for `--target onnxruntime`."""
    _require_fusable(x, skip, [gain, bias])
    # Before opset 17 it is the only fused LayerNorm, and one that onnxruntime mostly chooses itself.
    if stated_epsilon is not None:
        require_no_slower("SkipLayerNormalization", context)
    number = _epsilon(epsilon, stated_epsilon)
    y, _, _, total = microsoft.SkipLayerNormalization(x, skip, gain, bias, epsilon=number, outputs=4)
    return y, total


def _skip_rms_norm(x: Value, skip: Value, gain: Value, epsilon: Value, **attrs: object) -> tuple[Value, Value]:
    total = x + skip
    spelled_out = divided_by_root_mean_square(total, [-1], epsilon) * gain
    return one_of(any_rms_norm(total, gain, **attrs), spelled_out), total


@rule(_skip_rms_norm, only=is_fusable, when=for_onnxruntime)
def fuse_skip_rms_norm(
    x: Value, skip: Value, gain: Value, epsilon: Value | None, attrs: Attrs | None, context: Context
) -> tuple[Value, Value]:
    """Fuse an Add and the RMSNorm after it, for `--target onnxruntime`."""
    _require_fusable(x, skip, [gain])
    require_no_slower("SkipSimplifiedLayerNormalization", context)
    stated = {"axis": -1, "epsilon": 1e-5, **(attrs or {})}
    require(stated["axis"] in (-1, len(x.shape or ()) - 1), "it normalises more than the last axis")
    number = _epsilon(epsilon, stated["epsilon"])
    y, _, _, total = microsoft.SkipSimplifiedLayerNormalization(x, skip, gain, epsilon=number, outputs=4)
    return y, total


def _require_fusable(x: Value, skip: Value, weights: list[Value]) -> None:
    require(is_single_or_half(x), "the fused operator computes in float32")
    if x.shape is None or len(x.shape) not in (2, 3) or not isinstance(x.shape[-1], int) or not x.shape[-1]:
        decline("the sum does not have two or three axes, with a fixed width")
    require(x.shape == skip.shape, "one addend may be broadcast")
    for weight in weights:
        require(weight.shape == x.shape[-1:] and weight.dtype == x.dtype, "not one weight of its dtype per channel")


def _epsilon(operand: Value | None, attribute: float | None) -> float:
    number = attribute if operand is None else as_scalar(operand)
    if number is None or not 0 <= number < math.inf or (operand is not None and (operand.rank or 0) > 2):
        decline("epsilon is not one number")
    return float(number)


def _biased_gelu(x: Value, bias: Value) -> Value:
    total = x + bias
    approximate = named("approximate", one_of(op.Gelu(total, approximate="tanh"), microsoft.FastGelu(total)))
    return one_of(op.Gelu(total), microsoft.Gelu(total), approximate)


@rule(_biased_gelu, only=is_fusable, when=for_onnxruntime)
def fuse_biased_gelu(x: Value, bias: Value, approximate: Value | None) -> Value:
    """Fuse a bias and the GELU after it, for `--target onnxruntime`."""
    require(is_single_or_half(x), "runtimes have no Gelu for its dtype")
    require(x.shape and bias.shape == x.shape[-1:] and is_positive(x.shape[-1]), "not one bias per channel")
    y: Value = microsoft.FastGelu(x, bias) if approximate else microsoft.BiasGelu(x, bias)
    return y


PASSES = [fuse_skip_layer_norm, fuse_skip_rms_norm, fuse_biased_gelu]
TARGETS = [
    Target(
        "onnxruntime",
        "Writes the fused operators that onnxruntime has both on the CPU and on CUDA",
        notes=oldest_release,
    ),
    Target("onnxruntime-cpu", "Also writes those that suit only its CPU provider", base="onnxruntime"),
]
