"""Folds a scale and a shift per channel, or a padding, into the convolution or the matrix product beside it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gerewrite import Node, Value, op, require
from gerewrite_passes._guards import (
    Array,
    fixed,
    has_one_reader,
    is_float,
    is_own_weight,
    node_rule,
    padded,
    rounded,
    scalar,
)

_AFFINE = (op.BatchNormalization, op.Mul, op.Add, op.Sub, op.Div, op.ge.BiasAdd)


class Affine(NamedTuple):
    """`x * scale + shift`, where each is None or has one element per channel."""

    x: Value
    scale: Array | None
    shift: Array | None


@node_rule(*_AFFINE)
def fold_into_conv(node: Node) -> Value | None:
    """Fold a BatchNorm, or a Mul or an Add by channel, into the convolution before it."""
    affine = _after(node, ("Conv",), 1)
    conv = affine and affine.x.producer and affine.x.producer.portable()
    if affine is None or not conv or conv.op not in (op.Conv, op.ConvTranspose):
        return None
    x, w, b = conv.inputs
    require(b is None or b.const is not None, "the bias is not a known constant")
    if affine.scale is not None:
        weights = _weights(w)
        if conv.op is op.Conv:
            scaled = weights * affine.scale.reshape(-1, *[1] * (weights.ndim - 1))
        else:
            groups = conv.attrs["group"]
            grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
            scaled = (grouped * affine.scale.reshape(groups, 1, -1, 1)).reshape(weights.shape)
        w = rounded(scaled, w.dtype)
    built: Value = conv.op(x, w, _bias(None if b is None else b.const, affine), **conv.attrs)
    return built


@node_rule(*_AFFINE)
def fold_into_gemm(node: Node) -> Value | None:
    """Fold a BatchNorm, or a Mul or an Add by column, into the matrix product before it."""
    affine = _after(node, ("Gemm", "GEMM", "MatMul", "BatchMatMul"), -1)
    product = (
        affine and affine.x.producer and (affine.x.producer.portable(op.Gemm) or affine.x.producer.portable(op.MatMul))
    )
    if affine is None or not product or product.inputs[1].rank != 2:
        return None
    x, w, c = padded(product.inputs, 3)
    attrs = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, **product.attrs}
    if affine.scale is None and product.op is op.MatMul:
        return None
    require(c is None or (is_own_weight(c) and c.const is not None), "the bias is not a known constant")
    require(affine.shift is None or x.rank == 2, "only a product of matrices has a bias")
    if affine.scale is not None:
        w = rounded(_weights(w) * (affine.scale[:, None] if attrs["transB"] else affine.scale), w.dtype)
    if product.op is op.MatMul and affine.shift is None:
        return op.MatMul(x, w)
    require(c is None or attrs["beta"], "runtimes differ on a bias that is scaled by 0")
    return op.Gemm(
        x, w, _bias(None if c is None else c.const.astype(np.float64) * attrs["beta"], affine), **{**attrs, "beta": 1.0}
    )


@node_rule(op.Conv)
def fold_scale_before_conv(node: Node) -> Value | None:
    """Fold a Mul by channel into the convolution after it. An Add cannot follow, since the padding does not get it."""
    scaled = node.inputs[0]
    if (
        scaled is None
        or scaled.producer is None
        or scaled.producer.type not in ("Mul", "Div")
        or not has_one_reader(scaled)
    ):
        return None
    conv, affine = node.portable(op.Conv), _read(scaled.producer, 1)
    if conv is None or affine is None or affine.scale is None or scaled in conv.inputs[1:]:
        return None
    _, w, b = conv.inputs
    weights, groups = _weights(w), conv.attrs["group"]
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return op.Conv(
        affine.x,
        rounded((grouped * affine.scale.reshape(groups, 1, -1, 1)).reshape(weights.shape), w.dtype),
        b,
        **conv.attrs,
    )


@node_rule(op.Conv)
def fold_pad_into_conv(node: Node) -> Value | None:
    """Add a padding with zeros to that of the convolution after it."""
    source = node.inputs[0]
    pad = (
        source.producer.portable(op.Pad)
        if source and source.producer and source.producer.type.startswith("Pad")
        else None
    )
    conv = pad and node.portable(op.Conv)
    if not pad or not conv or not (amounts := fixed(pad.inputs[1].elements)):
        return None
    x, _, fill = pad.inputs
    before, after = amounts[: len(amounts) // 2], amounts[len(amounts) // 2 :]
    require(pad.attrs["mode"] == "constant" and (fill is None or scalar(fill) == 0), "it does not pad with zeros")
    require(min(amounts) >= 0 and not any((*before[:2], *after[:2])), "it cuts, or pads the batch or the channels")
    require(
        conv.attrs["auto_pad"] in ("NOTSET", "VALID") and conv.attrs["pads"] is not None,
        "the convolution chooses its own padding",
    )
    own = conv.attrs["pads"] if conv.attrs["auto_pad"] == "NOTSET" else [0] * (len(amounts) - 4)
    pads = [a + b for a, b in zip((*before[2:], *after[2:]), own, strict=True)]
    return op.Conv(x, *conv.inputs[1:], **{**conv.attrs, "pads": pads, "auto_pad": "NOTSET"})


def _after(node: Node, types: tuple[str, ...], axis: int) -> Affine | None:
    """The node as a scale and a shift of a result that only it reads."""
    for value in node.inputs[:2]:
        if value is not None and value.producer is not None and value.producer.type.startswith(types):
            affine = _read(node, axis) if len(value.uses) == 1 else None
            return affine if affine is not None and affine.x is value else None
    return None


def _read(node: Node, axis: int) -> Affine | None:
    if node.type == "BiasAdd":
        x, bias = (port.value for port in node.in_ports)
        layout = node.get_input_desc(0).format
        is_first = (layout if layout in ("NCHW", "NHWC") else node.attrs.get("data_format")) == "NCHW"
        fits = x.shape and (x.rank == 2 or is_first == (axis == 1)) and bias.shape == (x.shape[axis],)
        return (
            Affine(x, None, bias.const.astype(np.float64)) if fits and is_float(x) and bias.const is not None else None
        )
    call = node.portable()
    if call is None:
        return None
    if call.op is op.BatchNormalization:
        x, *statistics = call.inputs
        arrays = [each.const for each in statistics]
        if any(each is None or each.ndim != 1 for each in arrays) or not is_float(x) or (axis != 1 and x.rank != 2):
            return None
        gain, offset, mean, variance = (each.astype(np.float64) for each in arrays)
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + np.float32(call.attrs["epsilon"]))
            return Affine(x, scale, offset - mean * scale)
    port = int(call.inputs[1].is_const)
    x, factors = call.inputs[1 - port], _per_channel(call.inputs[port], call.inputs[1 - port], axis)
    if factors is None or (call.op is op.Div and not port):
        return None
    if call.op in (op.Add, op.Sub):
        return (
            Affine(x, None, factors if call.op is op.Add else -factors)
            if call.op is op.Add or port
            else Affine(x, -np.ones_like(factors), factors)
        )
    with np.errstate(all="ignore"):
        return Affine(x, factors if call.op is op.Mul else 1 / factors, None)


def _per_channel(constant: Value, x: Value, axis: int) -> Array | None:
    shape, own = x.shape, constant.shape
    if not constant.is_const or not shape or own is None or len(own) > len(shape) or len(shape) < 2 or not is_float(x):
        return None
    channels, aligned = shape[axis], (1,) * (len(shape) - len(own)) + own
    if (
        not isinstance(channels, int)
        or not 0 < channels < 1 << 24
        or any(dim != 1 and (k != axis % len(shape) or dim != channels) for k, dim in enumerate(aligned))
    ):
        return None
    return None if constant.const is None else np.broadcast_to(constant.const.astype(np.float64).ravel(), channels)


def _weights(w: Value) -> Array:
    require(is_own_weight(w), "the weights are not constant, or are large and shared")
    array: Any = w.const
    require(array is not None and array.size, "the file does not hold the weights")
    return np.asarray(array, np.float64)


def _bias(old: Array | None, affine: Affine) -> Array | None:
    if old is None and affine.shift is None:
        return None
    with np.errstate(all="ignore"):
        scaled = 0.0 if old is None else old.astype(np.float64) * (1.0 if affine.scale is None else affine.scale)
        return rounded(np.asarray(scaled + (0.0 if affine.shift is None else affine.shift)), affine.x.dtype)
