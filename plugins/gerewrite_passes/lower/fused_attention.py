"""onnxruntime's attentions and its rotary embedding, in standard operators. They follow its CPU kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite import Node, Pass, Value, decline, op, require
from gerewrite_passes._targets import microsoft
from gerewrite_passes._values import least_of
from gerewrite_passes.lower._rules import cast, plus, unfuses
from gerewrite_passes.lower._sizes import (
    Size,
    dtype_of,
    fixed_size,
    positions,
    product,
    shape_of,
    size_of,
    size_value,
    sliced,
    unsqueezed,
    vector,
)
from gerewrite_passes.transformer._heads import SWAP_LAST_TWO, flattened, split_into_heads


def _heads_of(x: Value, heads: int) -> Value:
    """[batch, tokens, heads * width] as [batch, heads, tokens, width]."""
    require(x.rank == 3 and heads > 0 and fixed_size(x, 2) % heads == 0, "an operand cannot be split into heads")
    return split_into_heads(x, heads, fixed_size(x, 2) // heads)


def _parts(x: Value, widths: Sequence[int]) -> list[Value]:
    """The last axis, cut into these widths. A constant is cut at once."""
    ends = np.cumsum(widths).tolist()
    require(fixed_size(x, -1) == ends[-1], f"{x.name!r} is not as wide as its parts")
    if x.const is not None:
        return [op.Const(value=part) for part in np.split(x.const, ends[:-1], axis=-1)]
    return [sliced(x, end - width, end, len(shape_of(x)) - 1) for width, end in zip(widths, ends, strict=True)]


def _scores(q: Value, keys: Value, scale: float) -> Value:
    return (q @ op.Transpose(keys, perm=SWAP_LAST_TWO)) * (scale or fixed_size(q, 3) ** -0.5)


def _attended(
    q: Value, keys: Value, values: Value, mask: Value | None, bias: Value | None, cached: Size | None, scale: float
) -> Value:
    """`mask` and `bias` are added to the scores. With the number of `cached` tokens, the attention is causal."""
    if cached is not None:
        count = size_of(q, 2)
        queries = unsqueezed(positions(count), [1])
        is_ahead = op.Greater(positions(size_of(keys, 2)), queries + vector(cached))
        # The last query sees every key, even where there are more new keys than queries.
        is_ahead = op.And(is_ahead, op.Less(queries + 1, vector(count)))
        mask = op.Where(is_ahead, np.array(least_of(q), q.dtype), np.zeros((), q.dtype) if mask is None else mask)
    # The mask comes last. Where it hides a whole row, the order decides which digits of the scores are left.
    scores = plus(plus(_scores(q, keys, scale), bias), mask)
    return flattened(op.Softmax(scores, axis=3) @ values)


def _padding_mask(mask: Value, keys: Value, filter_value: float) -> Value:
    """What is added to the scores for a mask of ones and zeros, or for one of lengths."""
    if mask.rank == 1:
        is_seen = _within_lengths(cast(mask, np.int64), keys)
    else:
        require(mask.rank in (2, 3), "its mask has neither one, two nor three axes")
        is_seen = op.Greater(mask, 0)
    addend = op.Where(is_seen, np.zeros((), keys.dtype), np.array(filter_value, keys.dtype))
    return unsqueezed(addend, [1] if mask.rank == 3 else [1, 2])


def _within_lengths(mask: Value, keys: Value) -> Value:
    """The mask begins with the end of each sequence. The starts follow, if it is just twice as long as the batch."""
    batch, places = size_of(keys, 0), positions(size_of(keys, 2))
    if shape_of(mask)[0] == shape_of(keys)[0]:
        return op.Less(places, unsqueezed(mask, [1]))
    twice = product([batch, 2])
    has_starts = cast(op.Equal(size_value(mask, 0), vector(twice)), np.int64)
    ends = sliced(mask, 0, batch, 0)
    starts = sliced(op.Concat(mask, mask, axis=0), batch, twice, 0) * has_starts
    return op.And(op.Less(places, unsqueezed(ends, [1])), op.Less(unsqueezed(starts - 1, [1]), places))


@unfuses(microsoft.Attention, in_float32=True)
def unfuse_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Value, Value]:
    """Write onnxruntime's Attention as three projections, two products and a Softmax."""
    require(not do_rotary, "with do_rotary it runs only on a GPU, so there is nothing to check its angles against")
    require(not past_present_share_buffer, "its cache is one buffer that it writes into")
    widths = qkv_hidden_sizes or [fixed_size(weights, 1) // 3] * 3
    biases = [None] * 3 if bias is None else _parts(bias, widths)
    projected = (plus(x @ matrix, part) for matrix, part in zip(_parts(weights, widths), biases, strict=True))
    q, keys, values = (_heads_of(each, num_heads) for each in projected)
    if past is not None:
        keys = op.Concat(op.Gather(past, 0), keys, axis=2)
        values = op.Concat(op.Gather(past, 1), values, axis=2)
    addend = None if mask is None else _padding_mask(mask, keys, mask_filter_value)
    if mask and addend and mask.rank == 2 and shape_of(mask)[1] != shape_of(keys)[2]:
        # The kernel ignores a mask of one column, which would cost the scores their last digits.
        addend = addend * cast(op.Equal(size_value(mask, 1), vector(size_of(keys, 2))), dtype_of(q))
    cached = (0 if past is None else size_of(past, 3)) if unidirectional else None
    y = _attended(q, keys, values, addend, attention_bias, cached, scale)
    return y, op.Concat(unsqueezed(keys, [0]), unsqueezed(values, [0]), axis=0)


def _unpacked(x: Value, count: int) -> list[Value]:
    """The operands in [batch, tokens, heads, count, width], each as [batch, tokens, heads * width]."""
    require(x.rank == 5 and fixed_size(x, 3) == count, "its operands have a layout that is not known")
    width = fixed_size(x, 2) * fixed_size(x, 4)
    return [op.Reshape(op.Gather(x, index, axis=3), [0, 0, width]) for index in range(count)]


@unfuses(microsoft.MultiHeadAttention, in_float32=True)
def unfuse_multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, ...]:
    """Write MultiHeadAttention as two products and a Softmax."""
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    # Keys and values that come in heads are those of an earlier run. They have their bias already.
    is_reused = k.rank == 4
    require(not is_reused or past_key is None, "it has a cache, beside keys that are in heads already")
    require((past_key is None) == (past_value is None), "it has only one of its two caches")
    if bias is not None:
        width = fixed_size(q, 2)
        for_q, for_k, for_v = _parts(bias, [width, width, fixed_size(bias, 0) - 2 * width])
        q, k, v = (q + for_q, k, v) if is_reused else (q + for_q, k + for_k, v + for_v)
    keys, values = (k, v) if is_reused else (_heads_of(k, num_heads), _heads_of(v, num_heads))
    if past_key is not None:
        keys, values = op.Concat(past_key, keys, axis=2), op.Concat(past_value, values, axis=2)
    addend = None if mask is None else _padding_mask(mask, keys, mask_filter_value)
    cached = (0 if past_key is None else size_of(past_key, 2)) if unidirectional else None
    y = _attended(_heads_of(q, num_heads), keys, values, addend, attention_bias, cached, scale)
    return (y,) if is_reused else (y, keys, values)


def _rotated(x: Value, cos: Value, sin: Value, places: Value, interleaved: int) -> Value:
    """`x` is [batch, heads, tokens, width]. The tables say how much of each head turns."""
    turned = 2 * fixed_size(cos, 1)
    attrs = {"rotary_embedding_dim": turned, "num_heads": fixed_size(x, 1)} if turned < fixed_size(x, 3) else {}
    # With positions as an operand, onnxruntime's kernel would want a row in the tables for each token.
    return op.RotaryEmbedding(x, op.Gather(cos, places), op.Gather(sin, places), interleaved=interleaved, **attrs)


@unfuses(microsoft.RotaryEmbedding, in_float32=True)
def unfuse_rotary_embedding(
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """Write onnxruntime's RotaryEmbedding as the standard's."""
    require(not is_packed_batching and scale == 1, "is_packed_batching and scale are not handled")
    is_flat = x.rank == 3
    if is_flat:
        x = _heads_of(x, num_heads if rotary_embedding_dim else fixed_size(x, 2) // (2 * fixed_size(cos, 1)))
    if len(shape_of(places)) < 2:
        # One number is the position at which every sequence starts.
        places = op.Expand(positions(size_of(x, 2)) + places, vector(size_of(x, 0), 1))
    if 0 < rotary_embedding_dim < 2 * fixed_size(cos, 1):
        cos, sin = (sliced(table, 0, rotary_embedding_dim // 2, 1) for table in (cos, sin))
    y = _rotated(x, cos, sin, places, interleaved)
    return flattened(y) if is_flat else y


def _updated_cache(past: Value | None, new: Value, starts: Value, places: Value) -> Value:
    """For each sequence: its past up to its start, then the new tokens, then zeros at the other `places`."""
    if past is None:
        return new
    heads, width = fixed_size(new, 1), fixed_size(new, 3)
    cached, count = size_value(past, 2), size_value(new, 2)
    stock = op.Concat(past, new, axis=2)
    among_new = places - starts
    is_filled = op.Less(among_new, count)
    rows = op.Where(op.Less(among_new, 0), places, among_new + cached) * cast(is_filled, np.int64)
    # One Gather serves all sequences, since the rows of all are numbered through.
    first_rows = op.Reshape(positions(product([size_of(new, 0), heads])) * (cached + count), [-1, heads, 1])
    gathered = op.Gather(op.Reshape(stock, [-1, width]), first_rows + unsqueezed(rows, [1]))
    return op.Where(unsqueezed(is_filled, [1, 3]), gathered, 0)


def _softmax_beside_sink(scores: Value, sink: Value) -> Value:
    """Each head has one more score, which takes its share of the weight and stands for no value."""
    column = op.Expand(op.Reshape(sink, [1, -1, 1, 1]), vector(*(size_of(scores, axis) for axis in range(3)), 1))
    return sliced(op.Softmax(op.Concat(scores, column, axis=3), axis=3), 0, -1, 3)


def _group_query_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_places: Value | None = None,
    total: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Value, Value, Value]:
    """Write GroupQueryAttention out, with its cache, for sequences that may each have another length."""
    if last_places is None or total is None or (k is None) != (v is None) or (do_rotary and not (cos and sin)):
        decline("an input is missing")
    require(past_key is None or past_key.dtype == q.dtype, "its cache is quantised")
    require(local_window_size != 0, "its window is empty")
    if k is None or v is None:
        width = fixed_size(q, 2) // (num_heads + 2 * kv_num_heads)
        q, k, v = _parts(q, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = _heads_of(q, num_heads), _heads_of(k, kv_num_heads), _heads_of(v, kv_num_heads)

    # From here on a row is a sequence. A first prompt starts at 0, and is padded at its end.
    count = size_of(q, 2)
    total = op.Reshape(cast(total, np.int64), [1])
    lengths = op.Reshape(cast(last_places, np.int64), [-1, 1]) + 1
    is_prompt = op.Equal(total, vector(count))
    starts = op.Where(is_prompt, 0, lengths - vector(count))
    query_places = starts + positions(count)
    if do_rotary and cos and sin:
        turns = query_places
        if position_ids is not None:
            # Of a first prompt's positions, only the very first is read.
            turns = op.Where(is_prompt, query_places + sliced(op.Reshape(position_ids, [-1]), 0, 1, 0), position_ids)
        q, k = (_rotated(each, cos, sin, turns, rotary_interleaved) for each in (q, k))

    # A cache that is longer than all sequences keeps its length.
    room = count if past_key is None else size_of(past_key, 2)
    key_places = positions(room if past_key is None else op.Where(op.Less(total, vector(room)), vector(room), total))
    keys, values = (_updated_cache(past, new, starts, key_places) for past, new in ((past_key, k), (past_value, v)))

    # onnxruntime has two kernels. They differ in what a token of padding sees, and one that sees nothing gets.
    is_tiled = not (softcap > 0 or sink or smooth_softmax)
    if local_window_size > 0 and not is_tiled:
        query_places = op.Where(op.Less(query_places, lengths), query_places, lengths - 1)
    is_within = op.Less(key_places, lengths)
    is_seen = unsqueezed(is_within, [1, 2])
    distances = unsqueezed(query_places, [1, 3]) - key_places
    if causal:
        is_seen = op.And(is_seen, op.Greater(distances, -1))
    if local_window_size > 0:
        is_seen = op.And(is_seen, op.Less(distances, local_window_size))

    shared_heads = np.arange(num_heads) // (num_heads // kv_num_heads)
    scores = _scores(q, op.Gather(keys, shared_heads, axis=1), scale)
    if softcap > 0:
        scores = op.Tanh(scores / softcap) * softcap
    if attention_bias is not None:
        scores = scores + op.Gather(attention_bias, op.Where(op.Less(key_places, total), key_places, 0), axis=3)
    scores = op.Where(is_seen, scores, -np.inf)
    if sink is not None or smooth_softmax:
        weights = _softmax_beside_sink(scores, sink or op.Const(value=np.zeros(1, q.dtype)))
    else:
        weights = op.Softmax(scores, axis=3)
    # The kernel never reads the padding, so not even a NaN there counts.
    read = op.Where(unsqueezed(is_within, [1, 3]), values, 0)
    y = weights @ op.Gather(read, shared_heads, axis=1)
    if is_tiled and (attention_bias is not None or local_window_size > 0):
        # A query gets zeros if it has no score above the least float.
        best = op.ReduceMax(scores, axes=[3])
        y = op.Where(op.Or(op.Equal(best, least_of(q)), op.Equal(best, -np.inf)), 0, y)
    return flattened(y), keys, values


def _is_capped(node: Node) -> bool:
    return bool(node.attrs.get("softcap", 0) > 0)


def _rule_for_grouped_queries(name: str, **options: Any) -> Pass:
    function = functools.wraps(_group_query_attention)(functools.partial(_group_query_attention))
    function.__name__ = name
    return unfuses(microsoft.GroupQueryAttention, in_float32=True, **options)(function)


unfuse_group_query_attention = _rule_for_grouped_queries(
    "unfuse_group_query_attention", only=lambda node: not _is_capped(node)
)
# Scores at the cap are nearly equal, and moving the inputs does not move them. So no run shows how their Tanh rounds.
unfuse_capped_group_query_attention = _rule_for_grouped_queries(
    "unfuse_capped_group_query_attention", only=_is_capped, tolerance=1e-6
)
