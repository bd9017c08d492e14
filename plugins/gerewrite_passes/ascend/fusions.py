"""The fusions that only `--target ascend` makes. They follow published formulas, and have run on no device."""

from __future__ import annotations

import numpy as np

from gerewrite import Value, decline, has_one_reader, is_replaceable, named, op, require, rule
from gerewrite_passes._targets import for_ascend
from gerewrite_passes._values import Attrs, is_own_weight, is_single_or_half, made_by
from gerewrite_passes.transformer import _columns, _heads


def _norm_of_sum(x: Value, skip: Value, gain: Value, epsilon: float) -> tuple[Value, Value]:
    total = x + skip
    return named("y", op.RMSNormalization(total, gain, axis=-1, epsilon=epsilon)), total


@rule(_norm_of_sum, only=is_replaceable, when=for_ascend)
def fuse_add_rms_norm(x: Value, skip: Value, gain: Value, epsilon: float, y: Value) -> tuple[Value, Value]:
    """Fuse an Add and the RMSNorm after it, for `--target ascend`."""
    require(is_single_or_half(x), "the fused operator computes in float32")
    require(x.shape is not None and x.shape == skip.shape, "one addend may be broadcast")
    require(not _awaits_its_gain(y, gain), "the norm has yet to take over the gain that follows it")
    normalised, _, total = op.ge.AddRmsNorm(x, skip, gain, epsilon=epsilon)
    return normalised, total


def _awaits_its_gain(y: Value, gain: Value) -> bool:
    if gain.const is None or not (gain.const == 1).all() or not y.uses or not has_one_reader(y):
        return False
    product = y.uses[0].node.portable(op.Mul)
    return product is not None and any(each is not y and each.shape == gain.shape for each in product.inputs)


@rule(lambda gate, linear: gate * op.Sigmoid(gate) * linear, only=is_replaceable, when=for_ascend)
def fuse_swiglu(gate: Value, linear: Value) -> Value:
    """Fuse silu(gate) * linear, and the two products that make its operands, for `--target ascend`."""
    require(is_single_or_half(gate), "the fused operator computes in float32")
    if not gate.shape or gate.shape != linear.shape or not isinstance(width := gate.shape[-1], int) or not width:
        decline("the two operands do not have one shape, with a fixed width")
    y: Value = op.ge.SwiGlu(_side_by_side(gate, linear, width), dim=-1)
    return y


def _side_by_side(gate: Value, linear: Value, width: int) -> Value:
    """The two operands as the halves of one tensor, with no Concat where that can be."""
    halves = _columns.span(0, width), _columns.span(width, 2 * width)
    for whole in _columns.sources_of(gate):
        has_two_halves = whole.shape and whole.shape[-1] == 2 * width
        if has_two_halves and (_columns.columns_of(gate, whole), _columns.columns_of(linear, whole)) == halves:
            return whole
    products = [call for each in (gate, linear) if (call := made_by(each, op.MatMul))]
    # The gate is read by its Sigmoid and its Mul.
    if len(products) == 2 and len(gate.uses) == 2 and has_one_reader(linear):
        (x, first), (other, second) = (call.inputs for call in products)
        if x is other and all(is_own_weight(w) and w.rank == 2 and w.const is not None for w in (first, second)):
            merged: Value = x @ np.concatenate([first.const, second.const], axis=1)
            return merged
    return op.Concat(gate, linear, axis=-1)


def _attention_on_repeated_heads(
    q: Value,
    k: Value,
    v: Value,
    k_spread: Value,
    v_spread: Value,
    k_target: Value,
    v_target: Value,
    shift: Value | None = None,
    hidden: Value | None = None,
    **attrs: object,
) -> Value:
    keys, values = _heads.repeated("k", k, k_spread, k_target), _heads.repeated("v", v, v_spread, v_target)
    y: Value = op.ge.FusedInferAttentionScore(q, keys, values, shift, hidden, **attrs)[0]
    return y


@rule(_attention_on_repeated_heads, shared=True, only=is_replaceable, when=for_ascend)
def fold_repeated_heads_into_ascend_attention(
    q: Value,
    k: Value,
    v: Value,
    k_wide: Value | None,
    v_wide: Value | None,
    k_repeated: Value,
    v_repeated: Value,
    shift: Value | None,
    hidden: Value | None,
    attrs: Attrs,
) -> Value:
    """Leave it to FusedInferAttentionScore to repeat the heads of the keys and the values."""
    require(attrs.get("input_layout") == "BNSD", "its heads are not on the second axis")
    _heads.require_even_repeats((k, k_wide, k_repeated), (v, v_wide, v_repeated))
    shared = {"num_key_value_heads": _heads.sizes_of(k).heads}
    y: Value = op.ge.FusedInferAttentionScore(q, k, v, shift, hidden, **{**attrs, **shared})[0]
    return y
