"""RotaryEmbedding: over halves or interleaved pairs, over a whole head or a part, in either layout."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gerewrite import Context, Value, call_of, decline, is_positive, is_replaceable, named, one_of, op, require, rule
from gerewrite_passes._targets import fused_as, has_fusable_dtype, is_for_onnxruntime, microsoft
from gerewrite_passes._values import any_reshape, made_by, with_rank
from gerewrite_passes.transformer import _ascend_operators, _columns
from gerewrite_passes.transformer._columns import columns_of, span
from gerewrite_passes.transformer._heads import (
    SWAP_HEADS_AND_TOKENS,
    flattened,
    size_of,
    sizes_of,
    split_into_heads,
    was_split,
)

_MAX_TABLE_DEPTH = 12


class _Pairs(NamedTuple):
    """The numbers of the columns that are turned together."""

    first: list[int]
    second: list[int]
    interleaved: int

    def arranged(self, first: list[int], second: list[int]) -> list[int]:
        """The one list at the places of the first columns, and the other at those of the second."""
        if self.interleaved:
            return [each for pair in zip(first, second, strict=True) for each in pair]
        return first + second


def _pairings(width: int) -> list[_Pairs]:
    half = width // 2
    return [_Pairs(span(0, half), span(half, width), 0), _Pairs(span(0, width, 2), span(1, width, 2), 1)]


def _joined(a: Value, b: Value, target: Value) -> Value:
    """Two tensors one after the other along the last axis, or interleaved."""
    pairs = op.Concat(op.Unsqueeze(a, axes=[-1]), op.Unsqueeze(b, axes=[-1]), axis=-1)
    return one_of(op.Concat(a, b, axis=-1), named("interleaved", any_reshape(pairs, target)))


def _rotation(x: Value, cos: Value, sin: Value, first: Value, second: Value, target: Value, rest: Value) -> Value:
    rotated = named("rotated", x * cos + named("turned", _joined(-second, first, target)) * sin)
    return one_of(op.Concat(rotated, rest, axis=-1), rotated)


@rule(_rotation, shared=True, only=is_replaceable, when=fused_as(op.RotaryEmbedding))
def fuse_rotary_embedding(
    x: Value, cos: Value, sin: Value, turned: Value, rotated: Value, rest: Value | None, context: Context
) -> Value:
    """Fuse x * cos + rotate_half(x) * sin, whose tables have each angle twice."""
    width = _require_fusable(x, context)
    require(rotated.shape == x.shape, "the tables may be larger than the operand")
    whole, numbers = _whole(x, rest), None
    # The parts may have been cut from the whole head at once.
    for source in (x, whole):
        numbers = numbers or columns_of(turned, source)
    pairings = [each for each in _pairings(width) if numbers == each.arranged([-n for n in each.second], each.first)]
    require(pairings, "what is turned is neither the two halves of the operand nor its pairs")
    if context.is_for("ascend"):
        y = _ascend_operators.rotary(x, cos, sin, pairings[0].interleaved, context)
        return y if rest is None else op.Concat(y, rest, axis=-1)
    cos, sin = (_half_table(table, pairings[0], width) for table in (cos, sin))
    return _rotary_embedding(whole, cos, sin, pairings[0].interleaved, context)


def _rotation_of_pairs(first: Value, second: Value, cos: Value, sin: Value, target: Value, rest: Value) -> Value:
    turned = first * cos - second * sin, second * cos + first * sin
    return named("rotated", one_of(_joined(*turned, target), op.Concat(*turned, rest, axis=-1)))


@rule(_rotation_of_pairs, shared=True, only=is_replaceable, when=fused_as(op.RotaryEmbedding))
def fuse_rotated_pairs(
    first: Value,
    second: Value,
    cos: Value,
    sin: Value,
    rotated: Value,
    interleaved: Value | None,
    rest: Value | None,
    context: Context,
) -> Value:
    """Fuse a rotation that computes the two members of each pair apart."""
    width = _require_fusable(rotated, context)
    if rest is not None:
        width -= _require_fusable(rest, context)
    pairs = _pairings(width)[interleaved is not None]
    require(all(table.shape and table.shape[-1] == width // 2 for table in (cos, sin)), "not one angle for each pair")
    x = _head_with(first, second, pairs, rotated)
    if x.shape and x.shape[3] != width:
        x = op.Slice(x, [0], [width], [3])
    if context.is_for("ascend"):
        y = _ascend_operators.rotary_of_pairs(x, cos, sin, pairs.interleaved, context)
    else:
        y = _rotary_embedding(x, cos, sin, pairs.interleaved, context)
    return y if rest is None else op.Concat(y, rest, axis=-1)


def _head_with(first: Value, second: Value, pairs: _Pairs, rotated: Value) -> Value:
    """The operand that begins with these pairs, and has the rows of the result."""
    for x in _columns.sources_of(first):
        has_rows = x.shape and rotated.shape and x.shape[:-1] == rotated.shape[:-1]
        if has_rows and (columns_of(first, x), columns_of(second, x)) == (pairs.first, pairs.second):
            return x
    decline("what is turned is neither the two halves of one operand nor its pairs")


def _require_fusable(x: Value, context: Context) -> int:
    """Returns the number of columns that are turned."""
    require(has_fusable_dtype(x, context), "runtimes have no RotaryEmbedding for its dtype")
    if x.shape is None or len(x.shape) != 4 or not isinstance(width := x.shape[3], int) or not width or width % 2:
        decline("the operand does not have four axes, with a fixed and even width")
    return width


def _whole(x: Value, rest: Value | None) -> Value:
    """The head whose first columns are `x`, and whose others are `rest`."""
    if rest is None:
        return x
    for whole in _columns.sources_of(x):
        numbers, others = columns_of(x, whole), columns_of(rest, whole)
        if numbers and others and whole.shape and numbers + others == span(0, int(whole.shape[-1])):
            return whole
    decline("what follows the turned columns is not the rest of the same head")


def _half_table(table: Value, pairs: _Pairs, width: int, depth: int = _MAX_TABLE_DEPTH) -> Value:
    """One column for each pair, computed as the table is from the point where its columns were doubled."""
    once = span(0, width // 2)
    if not depth or not table.shape or table.shape[-1] != width:
        decline("a table does not have a column for each of the operand's")
    if (array := table.const) is not None:
        first, second = (array[..., np.array(numbers) - 1] for numbers in (pairs.first, pairs.second))
        require(np.array_equal(first, second), "a table has two angles for one pair")
        return op.Const(value=first)
    call = call_of(table)
    if call is None:
        decline("a table is not known to have one angle for each pair")
    x, *others = call.inputs
    for source in (x, *_columns.sources_of(table)):
        if source.shape and source.shape[-1] == len(once):
            found = _columns.trace(table, source)
            if found is not None and found.picked() == pairs.arranged(once, once):
                added = [axis for axis in range(len(table.shape) - 1) if axis not in found.rows]
                return op.Unsqueeze(source, axes=added) if added else source

    def halved(operand: Value) -> Value:
        is_broadcast = operand.shape is not None and operand.shape[-1:] in ((), (1,))
        return operand if is_broadcast else _half_table(operand, pairs, width, depth - 1)

    if call.op.elementwise:
        operands = [each and halved(each) for each in call.inputs]
    else:
        require(_works_on_rows(table), "a table is not known to have one angle for each pair")
        operands = [halved(x), *others]
    half: Value = call.op(*operands, **call.attrs)
    return half


def _works_on_rows(table: Value) -> bool:
    """Whether the operator that makes a table only picks or arranges the rows of its first operand."""
    call = call_of(table)
    if call is None or not table.shape or not call.inputs[0].shape:
        return False
    last = len(call.inputs[0].shape) - 1
    if call.op is op.Gather:
        return call.attrs["axis"] not in (-1, last)
    if call.op is op.Slice:
        axes = call.inputs[3] and call.inputs[3].elements
        return bool(axes) and not {-1, last, None} & set(axes)
    if call.op is op.Transpose:
        return bool(call.attrs["perm"][-1] == last)
    return call.op in (op.Unsqueeze, op.Squeeze) and call.inputs[0].shape[-1] == table.shape[-1]


def _rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: int, context: Context) -> Value:
    """The tables broadcast against `x`, but have a column for each pair."""
    if cos.shape is None or sin.shape is None or x.shape is None or max(len(cos.shape), len(sin.shape)) > 4:
        decline("the shape of a table is not known")
    shapes = [with_rank(table.shape or (), 4) for table in (cos, sin)]
    # Every head turns alike, which tells the axis of the heads.
    axes = [axis for axis in (1, 2) if all(shape[axis] == 1 for shape in shapes) and isinstance(x.shape[axis], int)]
    require(axes, "the tables differ from head to head, or the number of heads is not fixed")
    has_tokens_first = axes[0] == 2
    if has_tokens_first:
        x = op.Transpose(x, perm=SWAP_HEADS_AND_TOKENS)
    _, heads, _, width = sizes_of(x)
    turned = 2 * int(cos.shape[-1])
    cos, sin = (_row_for_each_token(table, x, axes[0]) for table in (cos, sin))

    is_flat = was_split(x)
    operand = flattened(x) if is_flat else x
    attrs = {"interleaved": interleaved}
    if is_flat or turned < width:
        attrs["num_heads"] = heads
    if turned < width:
        attrs["rotary_embedding_dim"] = turned
    if is_for_onnxruntime(x, context):
        y = _with_positions(operand, cos, sin, attrs)
    else:
        y = op.RotaryEmbedding(operand, cos, sin, **attrs)
    y = split_into_heads(y, heads, width) if is_flat else y
    return op.Transpose(y, perm=SWAP_HEADS_AND_TOKENS) if has_tokens_first else y


def _row_for_each_token(table: Value, x: Value, heads_axis: int) -> Value:
    """The table as [batch, tokens, pairs]. Kernels do not broadcast it."""
    if (call := made_by(table, op.Unsqueeze)) and table.rank == 4 and call.attrs["axes"] == [heads_axis]:
        table = call.inputs[0]
    else:
        missing = list(range(4 - (table.rank or 0)))
        table = op.Squeeze(op.Unsqueeze(table, axes=missing) if missing else table, axes=[heads_axis])
    batch, _, tokens, _ = sizes_of(x)
    if table.shape is not None and table.shape[:2] == (batch, tokens):
        return table
    return op.Expand(table, op.Concat(size_of(x, 0), size_of(x, 2), [1], axis=0))


def _with_positions(x: Value, cos: Value, sin: Value, attrs: dict[str, int]) -> Value:
    """onnxruntime's operator looks its rows up by position. Here each token has a row, so they are simply counted."""
    sizes = op.Shape(cos)
    batch, tokens = op.Gather(sizes, 0), op.Gather(sizes, 1)
    positions = op.Unsqueeze(op.Range(0, batch, 1) * tokens, axes=[1]) + op.Range(0, tokens, 1)
    tables = [op.Flatten(table, axis=2) for table in (cos, sin)]
    if not (cos.shape and is_positive(cos.shape[0])):
        # The kernel wants a row for each token of a sequence, even in an empty batch.
        pads = op.Concat([0, 0], op.Unsqueeze(tokens, axes=[0]), [0], axis=0)
        tables = [op.Pad(table, pads) for table in tables]
    y: Value = microsoft.RotaryEmbedding(x, positions, *tables, **attrs)
    return y
