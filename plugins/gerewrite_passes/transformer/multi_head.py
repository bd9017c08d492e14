"""What onnxruntime's MultiHeadAttention takes over from the operators around it."""

from __future__ import annotations

from gerewrite import Context, Value, is_replaceable, one_of, op, require, rule
from gerewrite_passes._targets import for_onnxruntime, microsoft
from gerewrite_passes.transformer import _heads, cuda
from gerewrite_passes.transformer._heads import flattened, size_of, sizes_of, was_split

# Between [batch, tokens, shared heads, group, width] and [batch, tokens, group, shared heads, width].
_SWAP_HEADS_AND_GROUP = [0, 1, 3, 2, 4]


def _attention(q: Value, k: Value, v: Value, bias: Value | None, heads: int, scale: float) -> Value:
    y: Value = microsoft.MultiHeadAttention(q, k, v, None, None, bias, num_heads=heads, scale=scale, outputs=1)
    return y


def _any_attention(q: Value, k: Value, v: Value, bias: Value, heads: int, scale: float) -> Value:
    """The pattern of what `fuse_attention` writes."""
    plain = microsoft.MultiHeadAttention(q, k, v, num_heads=heads, scale=scale, outputs=1)
    return one_of(_attention(q, k, v, bias, heads, scale), plain)


@rule(
    lambda q, k, v, k_spread, v_spread, k_target, v_target, bias, heads, scale: _any_attention(
        q, _heads.repeated("k", k, k_spread, k_target), _heads.repeated("v", v, v_spread, v_target), bias, heads, scale
    ),
    shared=True,
    only=is_replaceable,
    when=for_onnxruntime,
)
def group_queries_of_multi_head_attention(
    q: Value,
    k: Value,
    v: Value,
    k_wide: Value | None,
    v_wide: Value | None,
    k_repeated: Value,
    v_repeated: Value,
    bias: Value | None,
    scale: float,
) -> Value:
    """Hand MultiHeadAttention the queries that share a head as further tokens, so that no key or value is repeated.

    Unlike GroupQueryAttention, this needs no causal mask, and runs at any batch.
    """
    group = _heads.require_even_repeats((k, k_wide, k_repeated), (v, v_wide, v_repeated))
    require(bias is None or (bias.rank == 4 and (bias.shape or ())[1] == 1), "the mask differs from head to head")
    _, shared, _, key_width = sizes_of(k)
    value_width = sizes_of(v).width
    require(q.shape and q.shape[2:] == (shared * group * key_width,), "the queries are packed, or of another width")
    tokens = size_of(q, 1)
    rows = tokens * group

    by_group = op.Transpose(op.Reshape(q, [0, 0, shared, group, key_width]), perm=_SWAP_HEADS_AND_GROUP)
    queries = op.Reshape(by_group, op.Concat([0], rows, [shared * key_width], axis=0))
    if bias is not None:
        row_count = op.Squeeze(size_of(bias, 2) * group, axes=[0])
        bias = op.Gather(bias, op.Range(0, row_count, 1) / group, axis=2)
    y = _attention(queries, k, v, bias, shared, scale)
    by_group = op.Reshape(y, op.Concat([0], tokens, [group, shared, value_width], axis=0))
    return op.Reshape(op.Transpose(by_group, perm=_SWAP_HEADS_AND_GROUP), [0, 0, shared * group * value_width])


def _attention_after_cache(
    q: Value, k: Value, v: Value, past_k: Value, past_v: Value, bias: Value, heads: int, scale: float
) -> tuple[Value, Value, Value]:
    keys, values = op.Concat(past_k, k, axis=2), op.Concat(past_v, v, axis=2)
    return _any_attention(q, keys, values, bias, heads, scale), keys, values


@rule(_attention_after_cache, only=is_replaceable, when=for_onnxruntime)
def fold_cache_into_multi_head_attention(
    q: Value,
    k: Value,
    v: Value,
    past_k: Value,
    past_v: Value,
    bias: Value | None,
    heads: int,
    scale: float,
    context: Context,
) -> tuple[Value, ...]:
    """Have MultiHeadAttention append the new keys and values to their caches."""
    _heads.require_cache(past_k, past_v, k, v)
    require(sizes_of(k).heads == sizes_of(v).heads == heads, "its operands have another number of heads")
    require(q.shape and q.shape[0] == sizes_of(k).batch, "the queries may have another batch")
    require(sizes_of(k).width == sizes_of(v).width, "with a cache, the kernel wants keys and values of one width")
    if not context.is_for("onnxruntime-cpu"):
        cuda.require_appendable(q, k, bias)
    operands = q, flattened(k), flattened(v), None, None, bias, past_k, past_v
    return tuple(microsoft.MultiHeadAttention(*operands, num_heads=heads, scale=scale, outputs=3))


@rule(_any_attention, only=is_replaceable, when=for_onnxruntime)
def fold_heads_into_multi_head_attention(
    q: Value, k: Value, v: Value, bias: Value | None, heads: int, scale: float
) -> Value:
    """Have MultiHeadAttention split its keys and values into heads."""
    require(k.rank == v.rank == 4, "its keys and values are flat already", matched=False)
    require(was_split(k) and was_split(v), "its keys and values were not split from flat tensors")
    require(sizes_of(k).heads == sizes_of(v).heads == heads, "its operands have another number of heads")
    return _attention(q, flattened(k), flattened(v), bias, heads, scale)
