"""LayerNorm, RMSNorm and GroupNorm, as exporters write them out. A fusion declines if the opset lacks its operator."""

from __future__ import annotations

import math

import numpy as np

from gerewrite import (
    Context,
    Operator,
    Value,
    as_ints,
    as_scalar,
    decline,
    named,
    one_of,
    op,
    require,
    require_one_reader,
    rule,
)
from gerewrite_passes import _ascend_kernels
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._speeds import require_no_slower
from gerewrite_passes._targets import is_for_onnxruntime
from gerewrite_passes._values import Array, Attrs, any_reshape, is_single_or_half, made_by, rounded

# The unit gain of a fused operator is stored, so it must not be large.
_MAX_GAIN = 1 << 16
# onnxruntime's RMSNorm, which it has in the default domain at every opset.
_simplified_layer_norm = op.onnx.domain("").SimplifiedLayerNormalization


def any_rms_norm(x: Value, gain: Value, **attrs: object) -> Value:
    """The pattern of a fused RMSNorm. It captures onnxruntime's as `simplified`."""
    return one_of(op.RMSNormalization(x, gain, **attrs), named("simplified", _simplified_layer_norm(x, gain, **attrs)))


def centred(x: Value, axes: list[int]) -> Value:
    """The pattern of the first step of a LayerNorm."""
    return x - op.ReduceMean(x, axes=axes)


def divided_by_root_mean_square(x: Value, axes: list[int], epsilon: Value) -> Value:
    """The pattern of an RMSNorm without its gain."""
    mean = op.ReduceMean(one_of(x**2, x * x), axes=axes) + epsilon
    root = op.Sqrt(mean)
    return one_of(x / root, x * one_of(op.Reciprocal(root), 1 / root, mean**-0.5, op.ge.Rsqrt(mean)))


@rule(lambda x, axes, epsilon: divided_by_root_mean_square(centred(x, axes), axes, epsilon), only=is_fusable)
def fuse_layer_norm(x: Value, axes: list[int] | None, epsilon: Value) -> Value:
    """Fuse the centring and scaling of a LayerNorm."""
    ones, attrs = _unit_gain(x, axes, epsilon)
    _require_operator(x, op.LayerNormalization)
    # GE's operator needs a bias.
    bias = np.zeros_like(ones) if x.graph.dialect == "ge" else None
    return op.LayerNormalization(x, ones, bias, **attrs)


@rule(divided_by_root_mean_square, only=is_fusable)
def fuse_rms_norm(x: Value, axes: list[int] | None, epsilon: Value, context: Context) -> Value:
    """Fuse the scaling of an RMSNorm."""
    ones, attrs = _unit_gain(x, axes, epsilon)
    if context.is_for("ascend"):
        return _ascend_kernels.rms_norm(x, ones, attrs["epsilon"], context)
    if not is_for_onnxruntime(x, context) or x.graph.has(op.RMSNormalization):
        _require_operator(x, op.RMSNormalization)
        return op.RMSNormalization(x, ones, **attrs)
    difference = made_by(x, op.Sub)
    is_centred = difference is not None and made_by(difference.inputs[1], op.ReduceMean)
    require(not is_centred, "it is the second half of a LayerNorm, which onnxruntime fuses as a whole")
    y: Value = _simplified_layer_norm(x, ones, **attrs)
    return y


def _require_operator(x: Value, fused: Operator) -> None:
    """The driver would find that out too, but only by building the operator's body, at each norm and in each sweep."""
    require(x.graph.has(fused), f"{fused.name} does not exist at opset {x.graph.opset}")


def _unit_gain(x: Value, axes: list[int] | None, epsilon: Value) -> tuple[Array, Attrs]:
    """A gain of ones for the fused operator, and its attributes. `fold_into_norm` then brings in the real gain."""
    require(is_single_or_half(x), "the fused operator computes in float32")
    if axes is None:
        decline("the mean names no axes")
    shape, count = x.shape or (), len(axes)
    rank = len(shape)
    are_last = count and rank and sorted(axis % rank for axis in axes) == list(range(rank - count, rank))
    require(are_last, "the axes are not the last ones")
    sizes = as_ints(shape[-count:])
    if sizes is None or not 0 < math.prod(sizes) <= _MAX_GAIN:
        decline("the normalised sizes are not fixed, or are very large")
    number = as_scalar(epsilon)
    if number is None or not 0 <= number < math.inf or (epsilon.rank or 0) > rank:
        decline("epsilon is not one number")
    return np.ones(sizes, x.dtype), {"axis": -count, "epsilon": float(number)}


def _scaled_or_shifted_norm(
    x: Value, gain: Value, factor: Value, addend: Value, bias: Value | None = None, **attrs: object
) -> Value:
    layer_norm = named("layer_norm", op.LayerNormalization(x, gain, bias, **attrs))
    rms_norm = any_rms_norm(x, gain, **attrs)
    return one_of(named("y", one_of(layer_norm, rms_norm)) * factor, named("y", layer_norm) + addend)


@rule(_scaled_or_shifted_norm, only=is_fusable)
def fold_into_norm(
    x: Value,
    gain: Value,
    bias: Value | None,
    attrs: Attrs,
    y: Value,
    layer_norm: Value | None,
    simplified: Value | None,
    factor: Value | None,
    addend: Value | None,
) -> Value:
    """Have a LayerNorm or an RMSNorm apply the gain or the bias that follows it."""
    require_one_reader(y)
    require(y not in (factor, addend), "the other operand is the normalised tensor itself")
    sizes = as_ints(x.shape[attrs.get("axis", -1) :]) if x.shape else None
    if sizes is None or gain.shape != tuple(sizes) or gain.dtype != x.dtype:
        decline("its gain does not have the fixed shape of the normalised axes, or has another dtype")
    new_gain: Value | Array = gain
    new_bias: Value | Array | None = bias
    if addend is not None:
        term = _fitted(addend, sizes, x)
        new_bias = term if bias is None else _combined(np.add, bias, term)
    elif factor is not None:
        term = _fitted(factor, sizes, x)
        new_gain = _combined(np.multiply, gain, term)
        if bias is not None and (bias.const is None or bias.const.any()):
            new_bias = _combined(np.multiply, bias, term)
    if layer_norm is None:
        result: Value = (_simplified_layer_norm if simplified else op.RMSNormalization)(x, new_gain, **attrs)
        return result
    return op.LayerNormalization(x, new_gain, new_bias, **attrs)


def _fitted(operand: Value, sizes: list[int], x: Value) -> Value | Array:
    """The operand in the shape of the normalised axes. Declines if it varies along another."""
    if operand.shape == tuple(sizes):
        return operand
    array = operand.const
    if array is None or array.ndim > (x.rank or 0):
        decline("the other operand does not have the shape of the normalised axes")
    leading, own = array.shape[: -len(sizes)], array.shape[-len(sizes) :]
    fits = math.prod(leading) == 1 and all(a in (1, b) for a, b in zip(own[::-1], sizes[::-1], strict=False))
    require(fits, "the other operand varies along an axis that is not normalised")
    return np.broadcast_to(array.reshape(own), sizes)


def _combined(function: np.ufunc, weight: Value, term: Value | Array) -> Value | Array:
    """`function(weight, term)`. The term need not be constant if the weight has no effect."""
    array = weight.const
    if array is not None and (array == function.identity).all():
        return term
    other = term.const if isinstance(term, Value) else term
    if array is None or other is None:
        decline("it has such a weight already, and one of them is not constant")
    with np.errstate(all="ignore"):
        return rounded(function(np.asarray(array, np.float64), np.asarray(other, np.float64)), weight.dtype)


def _normalized_in_groups(x: Value, groups: Value, gain: Value, bias: Value, epsilon: float, shape: Value) -> Value:
    grouped = named("grouped", any_reshape(x, groups))
    return named("result", any_reshape(op.InstanceNormalization(grouped, gain, bias, epsilon=epsilon), shape))


@rule(_normalized_in_groups, only=is_fusable)
def fuse_group_norm(
    x: Value, grouped: Value, gain: Value, bias: Value, epsilon: float, result: Value, context: Context
) -> Value:
    """Fuse a GroupNorm that is written as an InstanceNormalization between two Reshapes."""
    if x.shape is None or grouped.shape is None or min(len(x.shape), len(grouped.shape)) < 3:
        decline("the tensors are not known to be [batch, channels, ...]")
    require(result.shape == x.shape and grouped.shape[0] == x.shape[0], "the Reshapes do more than group the channels")
    channels, groups = x.shape[1], grouped.shape[1]
    if not isinstance(channels, int) or not isinstance(groups, int) or not 0 < groups <= channels or channels % groups:
        decline("the groups are not of a fixed number of whole channels")
    if groups == channels:
        return op.InstanceNormalization(x, gain, bias, epsilon=epsilon)
    require((x.graph.opset or 0) >= 21, "GroupNormalization came with ONNX's opset 21")
    require_no_slower("GroupNormalization", context)
    require(is_single_or_half(x), "the fused operator computes in float32")
    if gain.const is None or bias.const is None:
        decline("the gain or the bias of the groups is not constant")
    per_channel = (np.repeat(each, channels // groups) for each in (gain.const, bias.const))
    y: Value = op.onnx.GroupNormalization(x, *per_channel, num_groups=groups, epsilon=epsilon)
    return y
