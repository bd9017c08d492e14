"""Folds a scale and a shift per channel into the convolution, the matrix product or the norm beside it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gerewrite import Value, call_of, decline, is_float, named, one_of, op, require, require_one_reader, rule
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._values import Array, Attrs, is_own_weight, rounded, with_rank

# A shift that is applied after the sum no longer cancels exactly against its input. Pixels need no more than this.
_MAX_SHIFT = 256


class Affine(NamedTuple):
    """`x * scale + shift`, where each is None or has one element per channel."""

    scale: Array | None
    shift: Array | None


def _by_channel(y: Value, k: Value, offset: Value, mean: Value, variance: Value, eps: Value, layout: Value) -> Value:
    """The pattern of each way to scale or shift `y` by `k`. It captures its result as `affine`."""
    batch_norm = op.BatchNormalization(y, k, offset, mean, variance, epsilon=eps)
    bias_add = op.ge.BiasAdd(y, k, data_format=layout)
    return named("affine", one_of(y * k, y + k, y - k, k - y, y / k, batch_norm, bias_add))


@rule(
    lambda x, w, k, offset, mean, variance, eps, layout, b=None, **attrs: _by_channel(
        named("y", one_of(op.Conv(x, w, b, **attrs), named("transposed", op.ConvTranspose(x, w, b, **attrs)))),
        *(k, offset, mean, variance, eps, layout),
    ),
    only=is_fusable,
)
def fold_into_conv(
    x: Value, w: Value, b: Value | None, attrs: Attrs, y: Value, transposed: Value | None, k: Value, affine: Value
) -> Value:
    """Fold a BatchNorm, or a Mul or an Add by channel, into the convolution before it."""
    scale, shift = _read_affine(affine, y, k, axis=1)
    require_one_reader(y)
    is_checkable = transposed is None or attrs["group"] == 1 or y.dtype != np.float64
    require(is_checkable, "no runtime adds the bias of a grouped ConvTranspose correctly in float64")
    bias = _folded_bias(_known_bias(b), scale, shift, y)
    filters: Value | Array = w
    if scale is not None and transposed is not None:
        filters = rounded(_scaled_second_axis(_weights(w), scale, attrs["group"]), w.dtype)
    elif scale is not None:
        weights = _weights(w)
        filters = rounded(weights * scale.reshape(-1, *[1] * (weights.ndim - 1)), w.dtype)
    convolution = op.Conv if transposed is None else op.ConvTranspose
    return convolution(x, filters, bias, **attrs)


@rule(
    lambda x, w, k, offset, mean, variance, eps, layout, c=None, **attrs: _by_channel(
        named("y", one_of(op.Gemm(x, w, c, **attrs), op.MatMul(x, w))), k, offset, mean, variance, eps, layout
    ),
    only=is_fusable,
)
def fold_into_gemm(
    x: Value, w: Value, c: Value | None, attrs: Attrs | None, y: Value, k: Value, affine: Value
) -> Value:
    """Fold a BatchNorm, or a Mul or an Add by column, into the matrix product before it."""
    require(w.rank == 2, "the weights are not a matrix")
    scale, shift = _read_affine(affine, y, k, axis=-1)
    is_matmul = attrs is None
    require(scale is not None or not is_matmul, "a MatMul and its bias are left to fuse_matmul_add")
    require_one_reader(y)
    require(c is None or is_own_weight(c), "the bias is not constant, or is large and shared")
    require(shift is None or x.rank == 2, "only a product of matrices has a bias")
    attrs = {"beta": 1.0, "transB": 0, **(attrs or {})}
    weights: Value | Array = w
    if scale is not None:
        weights = rounded(_weights(w) * (scale[:, None] if attrs["transB"] else scale), w.dtype)
    if is_matmul and shift is None:
        return op.MatMul(x, weights)
    bias = _known_bias(c)
    if bias is not None:
        require(attrs["beta"], "runtimes differ on a bias that is scaled by 0")
        bias = bias * attrs["beta"]
    return op.Gemm(x, weights, _folded_bias(bias, scale, shift, y), **{**attrs, "beta": 1.0})


def _norm_by_channel(x: Value, gain: Value, bias: Value, **attrs: object) -> Value:
    in_groups = named("in_groups", op.onnx.GroupNormalization(x, gain, bias, **attrs))
    return named("y", one_of(op.InstanceNormalization(x, gain, bias, **attrs), in_groups))


@rule(
    lambda x, gain, bias, k, offset, mean, variance, eps, layout, **attrs: _by_channel(
        _norm_by_channel(x, gain, bias, **attrs), k, offset, mean, variance, eps, layout
    ),
    only=is_fusable,
)
def fold_into_instance_norm(
    x: Value, gain: Value, bias: Value, attrs: Attrs, y: Value, in_groups: Value | None, k: Value, affine: Value
) -> Value:
    """Fold a Mul or an Add by channel into the InstanceNormalization or the GroupNormalization before it."""
    scale, shift = _read_affine(affine, y, k, axis=1)
    require_one_reader(y)
    require(y.shape and gain.shape == bias.shape == y.shape[1:2], "it does not have a gain for each channel")
    new_gain = gain if scale is None else rounded(_weights(gain) * scale, y.dtype)
    new_bias = _folded_bias(_known_bias(bias), scale, shift, y)
    norm = op.InstanceNormalization if in_groups is None else op.onnx.GroupNormalization
    result: Value = norm(x, new_gain, new_bias, **attrs)
    return result


@rule(lambda x, k, w, b=None, **attrs: op.Conv(named("scaled", one_of(x * k, x / k)), w, b, **attrs), only=is_fusable)
def fold_scale_before_conv(x: Value, k: Value, scaled: Value, w: Value, b: Value | None, attrs: Attrs) -> Value:
    """Fold a Mul by channel into the convolution after it."""
    scale, _ = _read_affine(scaled, x, k, axis=1)
    assert scale is not None
    require_one_reader(scaled)
    return op.Conv(x, rounded(_scaled_second_axis(_weights(w), scale, attrs["group"]), w.dtype), b, **attrs)


def _shifted(x: Value, k: Value, offset: Value, mean: Value, variance: Value, eps: Value) -> Value:
    batch_norm = op.BatchNormalization(x, k, offset, mean, variance, epsilon=eps)
    return named("shifted", one_of(x + k, x - k, k - x, batch_norm))


@rule(
    lambda x, k, offset, mean, variance, eps, w, b=None, **attrs: op.Conv(
        _shifted(x, k, offset, mean, variance, eps), w, b, **attrs
    ),
    only=is_fusable,
)
def fold_shift_before_conv(x: Value, k: Value, shifted: Value, w: Value, b: Value | None, attrs: Attrs) -> Value:
    """Fold a BatchNorm, or an Add by channel, into the convolution after it, if that does not pad."""
    scale, shift = _read_affine(shifted, x, k, axis=1)
    assert shift is not None
    is_padded = attrs["auto_pad"] not in ("NOTSET", "VALID") or any(attrs.get("pads", ()))
    require(not is_padded, "the convolution pads, and the padding would get the shift too")
    require_one_reader(shifted)
    require(x.dtype in (np.float32, np.float64), "in half precision the sum would lose digits")
    require(abs(shift).max() <= _MAX_SHIFT, "the shift is so large that the sum would lose digits")
    weights, groups, old_bias = _weights(w), attrs["group"], _known_bias(b)
    # Each output channel gains what its filter makes of the shift alone.
    bias = _scaled_second_axis(weights, shift, groups).reshape(len(weights), -1).sum(1)
    if old_bias is not None:
        bias += old_bias
    filters = w if scale is None else rounded(_scaled_second_axis(weights, scale, groups), w.dtype)
    return op.Conv(x, filters, rounded(bias, w.dtype), **attrs)


def _read_affine(result: Value, x: Value, k: Value, axis: int) -> Affine:
    """The scale and the shift along `axis` that make `result` of `x`. Declines if there are none."""
    require(k.is_const, "the other operand is not constant")
    require(is_float(x), "the tensor is not of a floating-point dtype")
    call = call_of(result)
    if call is None:
        return _read_bias_add(result, x, k, axis)
    if call.op is op.BatchNormalization:
        require(axis == 1 or x.rank == 2, "the BatchNorm works along another axis")
        return read_batch_norm(call.inputs[1:], call.attrs["epsilon"])
    numbers = _per_channel(k, x, axis)
    if call.op is op.Mul:
        return Affine(numbers, None)
    if call.op is op.Div:
        with np.errstate(all="ignore"):
            return Affine(1 / numbers, None)
    if call.op is op.Add:
        return Affine(None, numbers)
    if call.inputs[0] is x:
        return Affine(None, -numbers)
    return Affine(-np.ones_like(numbers), numbers)


def _read_bias_add(result: Value, x: Value, bias: Value, axis: int) -> Affine:
    node = result.producer
    assert node is not None
    # The format of the input's desc wins over the attribute.
    layout = node.get_input_desc(0).format
    if layout not in ("NCHW", "NHWC"):
        layout = node.attrs.get("data_format")
    is_along_axis = x.rank == 2 or (layout == "NCHW") == (axis == 1)
    require(x.shape and is_along_axis and bias.shape == (x.shape[axis],), "the bias is not one number per channel")
    return Affine(None, _in_float64(bias))


def read_batch_norm(statistics: list[Value], epsilon: float) -> Affine:
    """The scale and the shift of a BatchNorm. Declines unless its statistics are constant."""
    require(all(each.is_const and each.rank == 1 for each in statistics), "the statistics are not constant vectors")
    require(len({each.shape for each in statistics}) == 1, "the statistics are of different lengths")
    gain, offset, mean, variance = map(_in_float64, statistics)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + np.float32(epsilon))
        return Affine(scale, offset - mean * scale)


def _per_channel(constant: Value, x: Value, axis: int) -> Array:
    """A constant as one number for each channel of `x`. Declines if it varies along another axis, or adds one."""
    shape, own = x.shape or (), constant.shape or ()
    require(len(shape) >= max(len(own), 2), "the rank is unknown, or too low")
    channels = shape[axis]
    if not isinstance(channels, int) or not 0 < channels < 1 << 24:
        decline("the number of channels is not fixed")
    others = list(with_rank(own, len(shape)))
    along_axis = others.pop(axis)
    require(along_axis in (1, channels) and set(others) == {1}, "the constant is not one number per channel")
    return np.broadcast_to(_in_float64(constant).ravel(), channels)


def _in_float64(constant: Value) -> Array:
    if constant.const is None:
        decline("the file does not hold the weights")
    return np.asarray(constant.const, np.float64)


def _weights(w: Value) -> Array:
    require(is_own_weight(w), "the weights are not constant, or are large and shared")
    weights = _in_float64(w)
    require(weights.size, "the weights are empty")
    return weights


def _known_bias(bias: Value | None) -> Array | None:
    if bias is None:
        return None
    require(bias.is_const, "the bias is not a known constant")
    return _in_float64(bias)


def _scaled_second_axis(weights: Array, factors: Array, groups: int) -> Array:
    """The second axis of a filter has one group's channels: the input's in a Conv, the output's in a ConvTranspose."""
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    with np.errstate(all="ignore"):
        scaled: Array = grouped * factors.reshape(groups, 1, -1, 1)
    return scaled.reshape(weights.shape)


def _folded_bias(bias: Array | None, scale: Array | None, shift: Array | None, y: Value) -> Array | None:
    """`bias * scale + shift`, where each may be absent."""
    with np.errstate(all="ignore"):
        if bias is not None and scale is not None:
            bias = bias * scale
        if shift is not None:
            bias = shift if bias is None else bias + shift
    return None if bias is None else rounded(bias, y.dtype)
