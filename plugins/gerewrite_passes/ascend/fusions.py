"""The fusions that only `--target ascend` makes. They follow published formulas, and have run on no device."""

from __future__ import annotations

import numpy as np

from gerewrite import (
    Context,
    Value,
    decline,
    has_one_reader,
    named,
    one_of,
    op,
    require,
    require_finite,
    require_one_reader,
    rule,
)
from gerewrite_passes import _ascend_kernels as kernels
from gerewrite_passes._ascend_kernels import IMPORTED_EPSILON, npu, with_kernel
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._targets import for_ascend
from gerewrite_passes._values import Attrs, is_own_weight, is_single_or_half, made_by, with_rank
from gerewrite_passes.transformer import _columns, _heads


def _rms_norm(x: Value, gain: Value, epsilon: float | None) -> Value:
    """The pattern of the fused norm, in GE or in ONNX."""
    return one_of(op.RMSNormalization(x, gain, axis=-1, epsilon=epsilon), npu.NPURmsNorm(x, gain, epsilon=epsilon)[0])


def _epsilon(stated: float | None) -> float:
    return IMPORTED_EPSILON if stated is None else stated


def _is_ones(gain: Value) -> bool:
    return gain.const is not None and bool((gain.const == 1).all())


def _norm_between_casts(x: Value, gain: Value, epsilon: float | None, to: object) -> Value:
    return named("result", op.Cast(named("y", _rms_norm(op.Cast(x, to="float32"), gain, epsilon)), to=to))


@rule(_norm_between_casts, shared=True, only=is_fusable, when=with_kernel("RmsNorm"))
def fold_casts_into_ascend_norm(
    x: Value, gain: Value, epsilon: float | None, y: Value, result: Value, context: Context
) -> Value:
    """Drop the Casts to float32 and back around an RMSNorm, since Ascend's kernel computes in float32 anyway."""
    require(is_single_or_half(x) and result.dtype == x.dtype, "the Casts are not from a narrower float and back")
    require(_is_ones(gain), "its gain has more digits than the narrower float")
    require_one_reader(y)
    return kernels.rms_norm(x, np.ones_like(gain.const, x.dtype), _epsilon(epsilon), context)


@rule(
    lambda x, gain, factor, epsilon=None: named("y", npu.NPURmsNorm(x, gain, epsilon=epsilon)[0]) * factor,
    only=is_fusable,
    when=with_kernel("RmsNorm"),
)
def fold_gain_into_ascend_norm(
    x: Value, gain: Value, factor: Value, epsilon: float | None, y: Value, context: Context
) -> Value:
    """Have an NPURmsNorm apply the gain that follows it."""
    require(_is_ones(gain), "it has a gain already")
    require(factor is not y and _is_gain_for(factor, gain, y), "the factor is not one gain for each feature")
    require_one_reader(y)
    new_gain = factor if factor.shape == gain.shape else op.Reshape(factor, np.array(gain.shape))
    return kernels.rms_norm(x, new_gain, _epsilon(epsilon), context)


def _is_gain_for(factor: Value, gain: Value, y: Value) -> bool:
    """Whether a factor has the gain's shape, but for further axes of size 1 that `y` has too."""
    if factor.shape is None or gain.shape is None or y.rank is None:
        return False
    return with_rank(factor.shape, y.rank) == with_rank(gain.shape, y.rank)


def _norm_of_sum(x: Value, skip: Value, gain: Value, epsilon: float | None = None) -> tuple[Value, Value]:
    total = x + skip
    return named("y", _rms_norm(total, gain, epsilon)), total


@rule(_norm_of_sum, only=is_fusable, when=with_kernel("AddRmsNorm"))
def fuse_add_rms_norm(
    x: Value, skip: Value, gain: Value, epsilon: float | None, y: Value, context: Context
) -> tuple[Value, Value]:
    """Fuse an Add and the RMSNorm after it, for `--target ascend`."""
    require(is_single_or_half(x), "the fused operator computes in float32")
    require(x.shape is not None and x.shape == skip.shape, "one addend may be broadcast")
    require(not _awaits_its_gain(y, gain), "the norm has yet to take over the gain that follows it")
    kernels.require_epsilon(_epsilon(epsilon), x.graph)
    normalised, _, total = kernels.kernel("AddRmsNorm", x.graph, context)(x, skip, gain, epsilon=_epsilon(epsilon))
    return normalised, total


def _awaits_its_gain(y: Value, gain: Value) -> bool:
    if not _is_ones(gain) or not y.uses or not has_one_reader(y):
        return False
    product = y.uses[0].node.portable(op.Mul)
    return product is not None and any(each is not y and _is_gain_for(each, gain, y) for each in product.inputs)


@rule(
    lambda gate, linear: one_of(gate * op.Sigmoid(gate), named("swish", op.ge.Swish(gate))) * linear,
    only=is_fusable,
    when=with_kernel("SwiGlu"),
)
def fuse_swiglu(gate: Value, linear: Value, swish: Value | None) -> Value:
    """Fuse silu(gate) * linear, and the two products that make its operands, for `--target ascend`."""
    require(is_single_or_half(gate), "the fused operator computes in float32")
    if not gate.shape or gate.shape != linear.shape or not isinstance(width := gate.shape[-1], int) or not width:
        decline("the two operands do not have one shape, with a fixed width")
    # Without a Swish, the gate is read by its Sigmoid and its Mul.
    are_private = len(gate.uses) == (1 if swish else 2) and has_one_reader(linear)
    y: Value = op.ge.SwiGlu(_side_by_side(gate, linear, width, are_private=are_private), dim=-1)
    return y


def _side_by_side(gate: Value, linear: Value, width: int, *, are_private: bool) -> Value:
    """The two operands as the halves of one tensor, with no Concat where that can be."""
    halves = _columns.span(0, width), _columns.span(width, 2 * width)
    for whole in _columns.sources_of(gate):
        has_two_halves = whole.shape and whole.shape[-1] == 2 * width
        if has_two_halves and (_columns.columns_of(gate, whole), _columns.columns_of(linear, whole)) == halves:
            return whole
    products = [call for each in (gate, linear) if (call := made_by(each, op.MatMul))]
    if len(products) == 2 and are_private:
        (x, first), (other, second) = (call.inputs for call in products)
        if x is other and all(is_own_weight(w) and w.rank == 2 and w.const is not None for w in (first, second)):
            merged: Value = x @ np.concatenate([first.const, second.const], axis=1)
            return merged
    return op.Concat(gate, linear, axis=-1)


@rule(
    lambda is_hidden, logits, v: op.Where(is_hidden, 0.0, named("weights", op.Softmax(logits, axis=-1))) @ v,
    only=is_fusable,
    when=for_ascend,
)
def move_hidden_rows_after_attention(is_hidden: Value, weights: Value, v: Value, context: Context) -> Value:
    """Zero whole rows in the result, where Attention's body does so in the weights. The rest can then be fused."""
    kernels.kernel(kernels.attention_type(v.graph, context), v.graph, context)
    require(is_hidden.shape and is_hidden.shape[-1] == 1, "it hides single weights")
    require(min(weights.rank or 0, v.rank or 0) > 1, "an operand of the product may be a vector")
    require_finite(v, "a value may be NaN or infinite, which a weight of 0 does not hide")
    return op.Where(is_hidden, 0, weights @ v)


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
    keys = one_of(_heads.repeated("k", k, k_spread, k_target), op.Gather(k, named("picks", k_spread), axis=1))
    values = one_of(_heads.repeated("v", v, v_spread, v_target), op.Gather(v, named("picks", v_spread), axis=1))
    operands = q, keys, values
    fused = one_of(
        op.ge.FusedInferAttentionScore(*operands, shift, hidden, **attrs)[0],
        op.ge.PromptFlashAttention(*operands, shift, hidden, **attrs),
        npu.NPUPromptFlashAttention(*operands, shift, hidden, **attrs),
    )
    return named("y", fused)


@rule(_attention_on_repeated_heads, shared=True, only=is_fusable, when=for_ascend)
def fold_repeated_heads_into_ascend_attention(
    q: Value,
    k: Value,
    v: Value,
    k_wide: Value | None,
    v_wide: Value | None,
    k_repeated: Value | None,
    v_repeated: Value | None,
    picks: Value | None,
    shift: Value | None,
    hidden: Value | None,
    attrs: Attrs,
    y: Value,
    context: Context,
) -> Value:
    """Leave it to Ascend's attention to repeat the heads of the keys and the values."""
    require(attrs.get("input_layout") == "BNSD", "its heads are not on the second axis")
    if k_repeated and v_repeated:
        _heads.require_even_repeats((k, k_wide, k_repeated), (v, v_wide, v_repeated))
    else:
        require(not k_repeated and not v_repeated, "keys and values are repeated in different ways")
        _require_picks_in_groups(picks, q, k, v)
    assert y.producer is not None
    type = y.producer.type.removeprefix("NPU")
    kernels.require_attention_fits(type, _heads.sizes_of(q), _heads.sizes_of(k), shift, hidden, context)
    operands = [q, k, v, shift, hidden] if shift or hidden else [q, k, v]
    shared = {"num_key_value_heads": _heads.sizes_of(k).heads}
    results = kernels.kernel(type, q.graph, context)(*operands, **{**attrs, **shared})
    fused: Value = results[0] if isinstance(results, tuple) else results
    return fused


def _require_picks_in_groups(picks: Value | None, q: Value, k: Value, v: Value) -> None:
    """Decline unless a Gather of these heads gives each group of queries its own. Attention's body repeats so."""
    heads, shared = _heads.sizes_of(q).heads, _heads.sizes_of(k).heads
    require(_heads.sizes_of(v).heads == shared, "the keys and the values have different numbers of heads")
    in_groups = np.arange(shared).repeat(heads // shared)
    require(picks and picks.const is not None and np.array_equal(picks.const, in_groups), "other heads are picked")
