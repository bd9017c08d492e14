"""The two layouts of attention's operands: [batch, heads, tokens, width], and flat, [batch, tokens, heads * width]."""

from __future__ import annotations

from typing import NamedTuple

from gerewrite import Symbol, Value, decline, is_positive, named, one_of, op, require
from gerewrite_passes._values import Dim, Shape, any_reshape, made_by
from gerewrite_passes.transformer import _columns

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
SWAP_LAST_TWO = [0, 1, 3, 2]


class Sizes(NamedTuple):
    """The shape of an operand whose heads have an axis of their own."""

    batch: Dim
    heads: int
    tokens: Dim
    width: int


def sizes_of(x: Value) -> Sizes:
    """Declines unless `x` has that layout, with fixed heads."""
    if x.shape is None or len(x.shape) != 4:
        decline("an operand is not [batch, heads, tokens, width]")
    batch, heads, tokens, width = x.shape
    if not isinstance(heads, int) or not isinstance(width, int) or not heads or not width:
        decline("the number of heads or their width is not fixed")
    return Sizes(batch, heads, tokens, width)


def flattened(x: Value) -> Value:
    """`x` in the flat layout. The merges remove what this adds, if `x` was split from a flat tensor."""
    _, heads, _, width = sizes_of(x)
    return op.Reshape(op.Transpose(x, perm=SWAP_HEADS_AND_TOKENS), [0, 0, heads * width])


def split_into_heads(x: Value, heads: int, width: int) -> Value:
    """The opposite of `flattened`."""
    return op.Transpose(op.Reshape(x, [0, 0, heads, width]), perm=SWAP_HEADS_AND_TOKENS)


def out_of_the_batch(
    q: Value, k_transposed: Value, bias: Value | None, scores: Value, v: Value
) -> tuple[Value, Value, Value | None]:
    """Operands of [batch * heads, rows, columns] with the four axes of their reshaped `scores`, which `v` has too."""
    if q.shape is None or k_transposed.shape is None or scores.shape is None:
        decline("the shape of the scores is not known")
    require((q.rank, k_transposed.rank, scores.rank) == (3, 3, 4), "the Reshape does not split the heads off the batch")
    stack = (q.shape[0], q.shape[1], k_transposed.shape[2])
    require(scores.shape[2:] == stack[1:], "the Reshape may change more than the batch of the scores")
    require_same("the batch of the queries and of the keys", q.shape[0], k_transposed.shape[0])
    batch, heads, _, _ = sizes_of(v)
    require(scores.shape[1] == heads and stack[0] == batch * heads, "the values may have another batch or other heads")

    def unstacked(x: Value) -> Value:
        return op.Reshape(x, op.Concat(size_of(v, 0), [heads], size_of(x, 1), size_of(x, 2), axis=0), allowzero=1)

    is_shared = bias is None or bias.rank in (0, 1, 2) or (bias.rank == 3 and (bias.shape or ())[0] == 1)
    if bias is not None and not is_shared:
        require(bias.shape == stack, "the bias may be broadcast")
        bias = unstacked(bias)
    # The keys were most likely stacked before they were transposed, and the merges can then undo both.
    k = unstacked(op.Transpose(k_transposed, perm=[0, 2, 1]))
    return unstacked(q), op.Transpose(k, perm=SWAP_LAST_TWO), bias


def was_split(x: Value) -> bool:
    """Whether `x` comes from a tensor with tokens before heads, so that flattening it adds no Transpose."""
    if (call := made_by(x, op.Transpose)) and call.attrs["perm"] == SWAP_HEADS_AND_TOKENS:
        return True
    traces = (_columns.trace(x, source) for source in _columns.sources_of(x) if source.rank == 3)
    return any(found is not None and found.rows == (0, 2) for found in traces)


def repeated(name: str, x: Value, wide: Value, narrow: Value) -> Value:
    """The pattern of `x` with each head repeated, as `repeat_kv` and `repeat_interleave` are exported."""
    with_axis = op.Unsqueeze(x, axes=[2])
    spread = named(f"{name}_wide", one_of(op.Expand(with_axis, wide), op.Tile(with_axis, wide)))
    # A single head needs no further axis.
    return named(f"{name}_repeated", one_of(any_reshape(spread, narrow), op.Expand(x, wide)))


def require_even_repeats(keys: tuple[Value, Value | None, Value], values: tuple[Value, Value | None, Value]) -> int:
    """How often each head is repeated, which must be the same for both. Each is given as for `count_repeats`."""
    count = count_repeats(*keys)
    require(count == count_repeats(*values), "keys and values are repeated unevenly")
    return count


def count_repeats(x: Value, wide: Value | None, result: Value) -> int:
    """How often a match of `repeated` has each head. Declines if it repeats more than heads."""
    batch, heads, tokens, width = sizes_of(x)
    count = sizes_of(result).heads // heads
    is_spread = heads == 1 if wide is None else wide.shape == (batch, heads, count, tokens, width)
    is_regrouped = asked_shape(result) == (batch, heads * count, tokens, width)
    require(is_spread and is_regrouped, "more than the heads is repeated")
    return count


def asked_shape(x: Value) -> Shape | None:
    """The shape of keys or values, but with the number of tokens that a Reshape has asked for.

    If that number is 0, the Reshape copies another size instead, and so inference is in doubt. But then it fails,
    unless there is no batch either.
    """
    call = made_by(x, op.Reshape)
    if call is None or x.shape is None or len(x.shape) != 4:
        return x.shape
    tokens = next(iter((call.inputs[1].elements or ())[2:]), None)
    if not isinstance(tokens, Symbol) or not is_positive(tokens + 1):
        return x.shape
    return (*x.shape[:2], tokens, x.shape[3])


def asked_tokens(x: Value) -> Dim:
    """The number of tokens in `asked_shape`, also behind Transposes of the last two axes."""
    axis = 2
    while (call := made_by(x, op.Transpose)) and call.attrs["perm"] == SWAP_LAST_TWO:
        x, axis = call.inputs[0], 5 - axis
    shape = asked_shape(x) if axis == 2 else x.shape
    assert shape is not None
    return shape[axis]


def require_cache(past_k: Value, past_v: Value, k: Value, v: Value) -> None:
    """Decline unless a fused operator can append `k` and `v` to these caches."""
    require(sizes_of(past_k).tokens == sizes_of(past_v).tokens, "the two caches may have different lengths")
    require(sizes_of(k).tokens == sizes_of(v).tokens, "the new keys and values may have different lengths")


def require_same(what: str, a: Dim, b: Dim) -> None:
    """Decline unless two sizes are certainly equal, and say what would make them so."""
    if a != b:
        symbols = [dim for dim in (a, b) if isinstance(dim, Symbol)]
        can_be_assumed = isinstance(a, Symbol) and all(size.is_plain and not size.is_unknown for size in symbols)
        decline(f"{what} may differ", assume=[f"{a}=={b}"] if can_be_assumed else [])


def size_of(x: Value, axis: int) -> Value:
    """One size of `x`, as a vector. It is read before any cache is appended to, since that Concat may be fused."""
    assert x.shape is not None
    size = x.shape[axis]
    if isinstance(size, int):
        return op.Const(value=[size])
    if (call := made_by(x, op.Concat)) and call.attrs["axis"] % len(x.shape) == axis % len(x.shape):
        first, *others = (size_of(each, axis) for each in call.inputs)
        return sum(others, first)
    source = next(_columns.sources_of(x), None)
    if source is not None and source.shape is not None and size in source.shape:
        return size_of(source, source.shape.index(size))
    return op.Gather(op.Shape(x), [axis])
