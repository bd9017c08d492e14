"""onnxruntime's fused norms, activations, products and convolutions, in standard operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gerewrite import Value, op, require
from gerewrite_passes._targets import microsoft
from gerewrite_passes.lower import arithmetic
from gerewrite_passes.lower._rules import cast, plus, unfuses
from gerewrite_passes.lower._sizes import (
    fixed_size,
    one_if_equal,
    positions,
    product,
    reshaped,
    shape_of,
    size_of,
    size_value,
    sizes_of,
    sliced,
    transposed,
    unsqueezed,
)

_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
# Far below 0, a GELU is x times what is left of 1 - 1. The kernels have no float64 in which to show that as rounding.
_GELU_TOLERANCE = 1e-6
# Each takes a value, and the parameters that a fused operator has for it.
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Relu": lambda x: op.Relu(x),
    "Tanh": lambda x: op.Tanh(x),
    "Sigmoid": lambda x: op.Sigmoid(x),
    "Softplus": lambda x: op.Softplus(x),
    "Softsign": lambda x: op.Softsign(x),
    "Elu": lambda x, alpha: op.Elu(x, alpha=alpha),
    "LeakyRelu": lambda x, alpha: op.LeakyRelu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: op.HardSigmoid(x, alpha=alpha, beta=beta),
    "Clip": lambda x, least, most: op.Clip(x, least, most),
}
# onnxruntime keeps two norms in the standard's domain, at every opset.
_default = op.onnx.domain("")


@unfuses(_default.SimplifiedLayerNormalization)
def unfuse_simplified_layer_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Write SimplifiedLayerNormalization as RMSNormalization."""
    require(x.dtype == gain.dtype, "its gain has another dtype")
    return op.RMSNormalization(x, gain, axis=axis, epsilon=epsilon, stash_type=stash_type)


@unfuses(
    _default.LayerNormalization, when=lambda graph, _: require(not graph.has(op.LayerNormalization), "it is ONNX's")
)
def unfuse_early_layer_norm(
    x: Value, gain: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Write out the LayerNormalization that onnxruntime has before the standard does."""
    require(x.dtype == gain.dtype, "its gain has another dtype")
    return op.LayerNormalization(x, gain, bias, axis=axis, epsilon=epsilon, stash_type=stash_type)


def _with_skip(x: Value, skip: Value, bias: Value | None) -> Value:
    """The kernel repeats a smaller `skip` from its start, which is more than broadcasting does."""
    if x.rank == skip.rank == 3 and shape_of(skip)[0] not in (1, shape_of(x)[0]):
        rows, count = positions(size_of(x, 0)), size_value(skip, 0)
        count = count + one_if_equal(count, 0)
        skip = op.Gather(skip, rows - rows / count * count)
    return plus(x + skip, bias)


@unfuses(microsoft.SkipLayerNormalization, in_float32=True)
def unfuse_skip_layer_norm(
    x: Value, skip: Value, gain: Value, shift: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    """Write SkipLayerNormalization as an Add and a LayerNormalization."""
    total = _with_skip(x, skip, bias)
    return op.LayerNormalization(total, gain, shift, epsilon=epsilon), None, None, total


@unfuses(microsoft.SkipSimplifiedLayerNormalization, in_float32=True)
def unfuse_skip_rms_norm(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    """Write SkipSimplifiedLayerNormalization as an Add and an RMSNormalization."""
    total = _with_skip(x, skip, bias)
    return op.RMSNormalization(total, gain, epsilon=epsilon), None, None, total


@unfuses(microsoft.EmbedLayerNormalization, in_float32=True)
def unfuse_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    gain: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """Write EmbedLayerNormalization as look-ups and a LayerNormalization. Its second result counts a mask's ones."""
    require(words and places and gain, "an input is missing")
    total = op.Gather(words, ids) + op.Gather(places, position_ids or positions(size_of(ids, 1)))
    if segment_ids is not None:
        total = total + op.Gather(segments, segment_ids)
    ones = ids * 0 if mask is None else cast(op.Equal(mask, 1), np.int32)
    lengths = op.ReduceSum(ones, axes=[1], keepdims=0)
    return op.LayerNormalization(total, gain, shift, epsilon=epsilon), lengths, total


def _group_norm(x: Value, gain: Value, shift: Value, groups: int, epsilon: float, is_last: int, swish: int) -> Value:
    require(x.rank == 4, "its operand is no image")
    x = transposed(x, _TO_CHANNELS_FIRST) if is_last else x
    batch, *others = sizes_of(x)
    grouped = reshaped(x, [batch, groups, product([fixed_size(x, 1) // groups, *others[1:]])])
    normal = op.InstanceNormalization(grouped, np.ones(groups, x.dtype), np.zeros(groups, x.dtype), epsilon=epsilon)
    y = reshaped(normal, [batch, *others]) * unsqueezed(gain, [1, 2]) + unsqueezed(shift, [1, 2])
    y = y * op.Sigmoid(y) if swish else y
    return transposed(y, _TO_CHANNELS_LAST) if is_last else y


@unfuses(microsoft.GroupNorm, in_float32=True)
def unfuse_group_norm(
    x: Value, gain: Value, shift: Value, *, groups: int, activation: int, epsilon: float = 1e-5, channels_last: int = 1
) -> Value:
    """Write GroupNorm as an InstanceNormalization of its groups."""
    return _group_norm(x, gain, shift, groups, epsilon, channels_last, activation)


@unfuses(microsoft.SkipGroupNorm, in_float32=True)
def unfuse_skip_group_norm(
    x: Value,
    gain: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> tuple[Value, Value]:
    """Write SkipGroupNorm as an Add and an InstanceNormalization."""
    require(channels_last, "its channels do not come last")
    total = plus(x + (unsqueezed(skip, [1, 2]) if len(shape_of(skip)) == 2 else skip), bias)
    return _group_norm(total, gain, shift, groups, epsilon, channels_last, activation), total


def _gelu(x: Value, approximate: str = "none") -> Value:
    return op.Gelu(x, approximate=approximate) if x.graph.has(op.Gelu) else arithmetic.lower_gelu(x, approximate)


@unfuses(microsoft.Gelu, microsoft.BiasGelu, tolerance=_GELU_TOLERANCE)
def unfuse_gelu(x: Value, bias: Value | None = None) -> Value:
    """Write onnxruntime's Gelu and BiasGelu as the standard's Gelu."""
    return _gelu(plus(x, bias))


@unfuses(microsoft.FastGelu, tolerance=_GELU_TOLERANCE)
def unfuse_fast_gelu(x: Value, bias: Value | None = None) -> Value:
    """Write FastGelu as the standard's Gelu by Tanh."""
    return _gelu(plus(x, bias), "tanh")


@unfuses(microsoft.QuickGelu, in_float32=True, tolerance=_GELU_TOLERANCE)
def unfuse_quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    """Write QuickGelu with a Sigmoid."""
    return x * op.Sigmoid(x if alpha == 1 else x * alpha)


@unfuses(microsoft.BiasSplitGelu)
def unfuse_bias_split_gelu(x: Value, bias: Value) -> Value:
    """Write BiasSplitGelu as one half times the Gelu of the other."""
    total, half = x + bias, fixed_size(bias, 0) // 2
    return sliced(total, 0, half, -1) * _gelu(sliced(total, half, 2 * half, -1))


@unfuses(microsoft.BiasAdd)
def unfuse_bias_add(x: Value, bias: Value, skip: Value) -> Value:
    """Write BiasAdd as two Adds."""
    return x + bias + skip


def _factor(x: Value, swaps: int, has_batch_inside: int) -> Value:
    if not swaps and not has_batch_inside:
        return x
    axes = list(range(len(shape_of(x))))
    if has_batch_inside:
        axes = [*axes[1:-1], 0, axes[-1]]
    return transposed(x, [*axes[:-2], *axes[-2:][::-1]] if swaps else axes)


@unfuses(microsoft.FusedMatMul, microsoft.TransposeMatMul)
def unfuse_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    """Write FusedMatMul as Transposes, a MatMul and a Mul."""
    y = _factor(a, transA, transBatchA) @ _factor(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


def _activated(x: Value, name: str, parameters: Sequence[float]) -> Value:
    function = _ACTIVATIONS.get(name)
    require(function and function.__code__.co_argcount == 1 + len(parameters), f"its activation {name} is not handled")
    return _ACTIVATIONS[name](x, *parameters)


@unfuses(microsoft.FusedGemm)
def unfuse_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attrs: Any,
) -> Value:
    """Write FusedGemm as a Gemm and its activation."""
    require(attrs.keys() <= {"alpha", "beta", "transA", "transB"}, "it has an attribute that is not handled")
    parameters = [each for each in (activation_alpha, activation_beta) if each is not None]
    return _activated(op.Gemm(a, b, c, **attrs), activation, parameters)


def _conv(x: Value, filters: Value, bias: Value | None, attrs: dict[str, Any]) -> Value:
    known = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}
    require(attrs.keys() <= known, "it has an attribute that is not handled")
    y: Value = op.onnx.Conv(x, filters, *filter(None, [bias]), **attrs)
    return y


@unfuses(microsoft.FusedConv)
def unfuse_conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    """Write FusedConv as a Conv, an Add and its activation."""
    return _activated(plus(_conv(x, filters, bias, attrs), addend), activation, activation_params)


@unfuses(microsoft.NhwcConv)
def unfuse_channels_last_conv(x: Value, filters: Value, bias: Value | None = None, **attrs: Any) -> Value:
    """Write NhwcConv as a Conv between Transposes."""
    require(x.rank == 4, "its operand is no image")
    y = _conv(transposed(x, _TO_CHANNELS_FIRST), transposed(filters, _TO_CHANNELS_FIRST), bias, attrs)
    return transposed(y, _TO_CHANNELS_LAST)
