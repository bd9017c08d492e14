"""Attention. One rule fuses its core, and the others fold into the fused operator what surrounds that."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gerewrite import (
    Context,
    Node,
    Value,
    as_scalar,
    decline,
    first_opset,
    is_positive,
    named,
    node_rule,
    one_of,
    op,
    require,
    require_finite,
    require_one_reader,
    require_positive,
    rule,
)
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._speeds import require_no_slower
from gerewrite_passes._targets import fused_as, has_fusable_dtype, is_for_onnxruntime, microsoft
from gerewrite_passes._values import Attrs, any_reshape, unscaled
from gerewrite_passes.transformer import _ascend_operators, _heads, _masks, cuda
from gerewrite_passes.transformer._heads import flattened, require_same, sizes_of, split_into_heads, was_split

# Beyond these a scale is not safe in the 32 bits of an attribute.
_LEAST_SCALE, _MOST_SCALE = 1e-12, 1e12


def _scaled(x: Value, factor: Value) -> Value:
    return one_of(x * factor, x / factor, x)


def _masked(scores: Value, mask: Value, fill: Value) -> Value:
    return one_of(scores + mask, op.Where(mask, scores, fill), op.Where(mask, fill, scores), scores)


def _cast(x: Value) -> Value:
    """Exports in half precision take their Softmax in float32."""
    return one_of(op.Cast(x, to="float32"), op.Cast(x, to="float16"), op.Cast(x, to="bfloat16"), x)


def _attention(
    q: Value,
    k_transposed: Value,
    v: Value,
    q_factor: Value,
    k_factor: Value,
    first_factor: Value,
    second_factor: Value,
    cap: Value,
    bias: Value,
    by_head: Value,
    first_mask: Value,
    first_fill: Value,
    second_mask: Value,
    second_fill: Value,
) -> Value:
    product = named("queries", _scaled(q, q_factor)) @ named("keys", _scaled(k_transposed, k_factor))
    scaled = named("scaled", _scaled(_scaled(named("product", product), first_factor), second_factor))
    # DeBERTa computes the scores with the heads in the batch, and then gives those an axis of their own.
    unstacked = named("unstacked", any_reshape(one_of(scaled + bias, scaled), by_head))
    scores = named("scores", _cast(one_of(op.Tanh(scaled) * cap, unstacked, scaled)))
    masked = named("masked", _masked(scores, first_mask, first_fill))
    logits = named("logits", _masked(masked, second_mask, second_fill))
    weights = op.Softmax(_cast(logits), axis=-1)
    guarded = named("guard", op.Where(op.IsNaN(weights), 0.0, weights))
    return named("result", _cast(one_of(guarded, weights)) @ v)


class _Block(NamedTuple):
    """What a match computes. All the tensors have four axes and one dtype."""

    q: Value
    k: Value
    v: Value
    mask: Value | None
    scale: float
    softcap: float
    # Whether a row that is all -inf gives zeros, and not NaN.
    gives_zeros: bool


@rule(_attention, only=is_fusable, when=fused_as(op.Attention))
def fuse_attention(
    q: Value,
    k_transposed: Value,
    v: Value,
    queries: Value,
    keys: Value,
    product: Value,
    scaled: Value,
    cap: Value | None,
    bias: Value | None,
    unstacked: Value | None,
    scores: Value,
    masked: Value,
    logits: Value,
    guard: Value | None,
    result: Value,
    context: Context,
) -> Value:
    """Fuse softmax(q @ k.T * scale + mask) @ v."""
    require(all(has_fusable_dtype(each, context) for each in (q, logits, v)), "it is not of float32 or float16")
    softcap = 0.0 if cap is None else as_scalar(cap)
    if softcap is None or (cap is not None and not _LEAST_SCALE < softcap < _MOST_SCALE):
        decline("the cap of the scores is not a positive constant")
    scale = _factor(queries, q) * _factor(keys, k_transposed) * _factor(scaled, product) * (softcap or 1)
    require(_LEAST_SCALE < scale < _MOST_SCALE, "the scale is not positive, or is extreme")
    if softcap:
        require_no_slower("Attention with a cap", context)

    if unstacked is not None:
        if bias is not None:
            require_no_slower("MultiHeadAttention with the heads in the batch", context)
        q, k_transposed, bias = _heads.out_of_the_batch(q, k_transposed, bias, unstacked, v)
        require(bias is None or bias.dtype == scores.dtype, "the scores are cast between their bias and their mask")
        product = unstacked
    require(q.rank in (3, 4) and q.rank == k_transposed.rank == v.rank, "the operands do not all have 3 axes, or all 4")
    _require_no_broadcast(q, product, logits, result)
    mask = _sum_of_masks(scores, masked, logits, bias)

    dtype = np.result_type(*(each.dtype for each in (q, v, mask) if each is not None))
    has_heads = q.rank == 4

    def fitted(x: Value) -> Value:
        x = x if has_heads or x.rank in (0, 1, 2) else op.Unsqueeze(x, axes=[1])
        return x if x.dtype == dtype else op.Cast(x, to=dtype)

    k = op.Transpose(fitted(k_transposed), perm=_heads.SWAP_LAST_TWO)
    mask = mask and _masks.with_four_axes(fitted(mask))
    block = _Block(fitted(q), k, fitted(v), mask, scale, softcap, gives_zeros=guard is not None)
    _require_fitting_operands(block)
    if logits.shape is None or product.shape is None or logits.shape[-1] != product.shape[-1]:
        # The mask could stretch a single key over all the values.
        require_same("the numbers of keys and of values", *(_heads.asked_tokens(each) for each in (block.k, block.v)))
    if guard is not None:
        require_finite(q, "a score may be NaN, of which the guard after the Softmax makes a weight of 0")
    if _masks.replaces_scores(masked, scores) or _masks.replaces_scores(logits, masked):
        require_finite(q, "a score that the Where hides may be NaN or infinite, which an added mask would not hide")
    y = _for_target(block, context)
    if guard is not None and mask is None:
        y = op.Where(op.IsNaN(y), 0, y)
    y = y if has_heads else op.Squeeze(y, axes=[1])
    return y if dtype == v.dtype else op.Cast(y, to=v.dtype)


def _factor(value: Value, source: Value) -> float:
    """The number by which `source` has been scaled to give `value`."""
    total = 1.0
    while value is not source:
        step = unscaled(value)
        if step is None:
            decline("a scale is not a constant number")
        value, factor = step
        total *= factor
    return total


def _sum_of_masks(scores: Value, masked: Value, logits: Value, bias: Value | None) -> Value | None:
    if sum((bias is not None, masked is not scores, logits is not masked)) > 1:
        _masks.require_additive(masked, scores)
        _masks.require_additive(logits, masked)
    return _masks.added_by(logits, masked, _masks.added_by(masked, scores, bias))


def _require_no_broadcast(q: Value, product: Value, logits: Value, result: Value) -> None:
    """A fused operator gives a row for each query, whatever the other operands are."""
    assert q.shape is not None
    for value in (product, logits, result):
        if value.shape is None or value.rank != q.rank:
            decline("the mask may have more axes than the scores")
        for own, broadcast in zip(q.shape[:-1], value.shape, strict=False):
            require_same("a size of the queries and of the other operands", own, broadcast)


def _require_fitting_operands(block: _Block) -> None:
    q, k, v = sizes_of(block.q), sizes_of(block.k), sizes_of(block.v)
    require(k.heads == v.heads, "the keys and the values have different numbers of heads")
    for other in (k, v):
        require_same("the batch of the queries and of the keys", q.batch, other.batch)


def _for_target(block: _Block, context: Context) -> Value:
    if context.is_for("ascend"):
        require(not block.softcap, "Ascend's attention has no cap on its scores")
        q, k, v, mask, scale, _, gives_zeros = block
        return _ascend_operators.attention(q, k, v, mask, scale, context, gives_zeros=gives_zeros)
    has_own_heads = sizes_of(block.q).heads == sizes_of(block.k).heads
    if is_for_onnxruntime(block.q, context) and has_own_heads and not block.softcap:
        return _multi_head_attention(block, context)
    return _standard_attention(block, context)


def _standard_attention(block: _Block, context: Context) -> Value:
    q, k, v, mask, scale, softcap, gives_zeros = block
    reason = "MultiHeadAttention has no cap and broadcasts no head, so this needs Attention"
    require(q.graph.has(op.Attention), f"{reason}; say --opset {first_opset(op.Attention)}")
    batch, _, tokens, _ = sizes_of(q)
    # Even `nonempty` lets the tokens be none, if the model has a result then, as one that pools them does.
    needed = [batch] if context.assumes("nonempty") else [batch, tokens]
    require_positive(needed, "there may be no queries, and Attention fails on that")
    if mask is not None:
        kept = _masks.keeping_hidden_rows(mask, gives_zeros=gives_zeros, is_finite=context.assumes("finite"))
        mask = _masks.spread_over_tokens(kept, q, v)
    if not any(is_positive(sizes_of(each).tokens) for each in (k, v)):
        # One key and one value of zeros give the same zeros as none.
        pads = _pads_if_empty(v)
        k, v, mask = _padded(k, pads, 2), _padded(v, pads, 2), mask and _padded(mask, pads, 3)
    if is_positive(tokens):
        return op.Attention(q, k, v, mask, scale=scale, softcap=softcap)
    pads = _pads_if_empty(q)
    y = op.Attention(_padded(q, pads, 2), k, v, mask and _padded(mask, pads, 2), scale=scale, softcap=softcap)
    return op.Slice(y, [0], _heads.size_of(q, 2), [2])


def _pads_if_empty(x: Value) -> Value:
    """What to add before and after the tokens of `x` to make them at least one. Attention fails on none."""
    return op.Concat([0], op.Max(1 - _heads.size_of(x, 2), 0), axis=0)


def _padded(x: Value, pads: Value, axis: int) -> Value:
    result: Value = op.onnx.Pad(x, pads, None, np.array([axis], np.int64))
    return result


def _multi_head_attention(block: _Block, context: Context) -> Value:
    q, k, v, mask, scale, _, gives_zeros = block
    _, heads, _, width = sizes_of(v)
    bias = mask if mask is None or context.is_for("onnxruntime-cpu") else cuda.without_overflow(mask)
    bias = bias and _masks.spread_over_tokens(bias, q, v)
    if sizes_of(k).width != width:
        # The kernel takes values of another width only in the flat layout.
        k, v = flattened(k), flattened(v)
    flat = microsoft.MultiHeadAttention(flattened(q), k, v, None, None, bias, num_heads=heads, scale=scale, outputs=1)
    if mask is None or not gives_zeros or not _masks.may_hold(mask, -np.inf):
        return split_into_heads(flat, heads, width)
    # This kernel makes NaN of a row of -inf, as a Softmax does.
    is_hidden = _masks.sees_nothing(mask)
    if mask.shape is not None and mask.shape[1] == 1:
        return split_into_heads(op.Where(op.Squeeze(is_hidden, axes=[1]), 0, flat), heads, width)
    return op.Where(is_hidden, 0, split_into_heads(flat, heads, width))


def _without_head_counts(attrs: Attrs) -> Attrs:
    """With four axes the operands themselves say how many heads there are."""
    return {key: value for key, value in attrs.items() if key not in ("q_num_heads", "kv_num_heads")}


@rule(
    lambda q, k, v, k_spread, v_spread, k_target, v_target, mask=None, **attrs: op.Attention(
        q,
        _heads.repeated("k", k, k_spread, k_target),
        _heads.repeated("v", v, v_spread, v_target),
        mask,
        outputs=1,
        **attrs,
    ),
    shared=True,
    only=is_fusable,
)
def fold_repeated_heads_into_attention(
    q: Value,
    k: Value,
    v: Value,
    k_wide: Value | None,
    v_wide: Value | None,
    k_repeated: Value,
    v_repeated: Value,
    mask: Value | None,
    attrs: Attrs,
) -> Value:
    """Leave it to Attention to repeat the heads of the keys and the values."""
    _heads.require_even_repeats((k, k_wide, k_repeated), (v, v_wide, v_repeated))
    return op.Attention(q, k, v, mask, **_without_head_counts(attrs))


def _attention_after_cache(
    q: Value, k: Value, v: Value, past_k: Value, past_v: Value, mask: Value | None = None, **attrs: object
) -> tuple[Value, Value, Value]:
    keys, values = op.Concat(past_k, k, axis=2), op.Concat(past_v, v, axis=2)
    return op.Attention(q, keys, values, mask, outputs=1, **attrs), keys, values


@rule(_attention_after_cache, only=is_fusable)
def fold_cache_into_attention(
    q: Value, k: Value, v: Value, past_k: Value, past_v: Value, mask: Value | None, attrs: Attrs
) -> tuple[Value, ...]:
    """Have Attention append the new keys and values to their caches."""
    require(not attrs["is_causal"], "with a cache, is_causal would count the cached tokens")
    _heads.require_cache(past_k, past_v, k, v)
    # The kernel wants at least one new key. There is one if there is a query for each.
    require(q.shape and sizes_of(k).tokens == q.shape[-2], "what is appended is not a token for each query")
    return _all_of(op.Attention(q, k, v, mask, past_k, past_v, outputs=3, **_without_head_counts(attrs)))


def _all_of(results: Value | tuple[Value, ...]) -> tuple[Value, ...]:
    """The outputs of a call, however many it has."""
    return results if isinstance(results, tuple) else (results,)


@node_rule(op.Attention, only=is_fusable)
def fold_heads_into_attention(node: Node) -> tuple[Value, ...]:
    """Have Attention split its operands into heads, and join the heads of its result."""
    call = node.portable(op.Attention)
    if call is None or call.inputs[0].rank != 4:
        decline("its operands are not split into heads", matched=False)
    q, k, v, *others = call.inputs
    require(all(map(was_split, (q, k, v))), "not all of its operands were split from flat tensors")
    require(len(node.outputs) <= 3, "it has an output for its scores")
    heads, (_, shared, _, width) = sizes_of(q).heads, sizes_of(v)
    attrs = {**call.attrs, "q_num_heads": heads, "kv_num_heads": shared}
    y, *present = _all_of(op.Attention(*map(flattened, (q, k, v)), *others, outputs=len(node.outputs), **attrs))
    return split_into_heads(y, heads, width), *present


@node_rule(op.Attention, microsoft.MultiHeadAttention, only=is_fusable)
def fold_scale_into_attention(node: Node) -> tuple[Value, ...] | Value:
    """Have a fused attention apply the factor by which its queries are scaled."""
    q, *others = node.inputs
    step = q and unscaled(q)
    if q is None or not step:
        decline("its queries are not scaled", matched=False)
    require_one_reader(q)
    source, factor = step
    scale = node.attrs.get("scale", 0) * factor
    require(_LEAST_SCALE < scale < _MOST_SCALE, "it states no scale, or the product is not positive")
    if node.domain:
        # Otherwise the first operand may hold the keys and the values too.
        require(q.rank == 3 and any(others[:1]), "its queries may be packed with the keys and the values")
        require(not any(others[2:3]), "it adds a bias to its queries")
    operator = microsoft.MultiHeadAttention if node.domain else op.onnx.Attention
    # The fourth output has the scores, which stay as they are.
    results: tuple[Value, ...] | Value = operator(
        source, *others, outputs=len(node.outputs), **{**node.attrs, "scale": scale}
    )
    return results
