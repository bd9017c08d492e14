"""Ascend's rotary and attention operators, built from what the fusions have matched."""

from __future__ import annotations

import numpy as np

from gerewrite import Context, Trait, Value, call_of, decline, op, require, require_finite
from gerewrite_passes import _ascend_kernels as kernels
from gerewrite_passes._values import Attrs, least_of, made_by, with_rank
from gerewrite_passes.transformer import _masks
from gerewrite_passes.transformer._heads import sizes_of

_MAX_MASK_DEPTH = 12
# As `pre_tokens` and `next_tokens`, this leaves it to the mask alone what a query sees.
_ALL_TOKENS = 2**31 - 1


def rotary(x: Value, cos: Value, sin: Value, interleaved: int, context: Context) -> Value:
    """The tables broadcast against `x`, and have a column for each of its own."""
    operator = kernels.kernel("RotaryPositionEmbedding" if interleaved else "RotaryMul", x.graph, context)
    if x.shape is None or cos.shape is None or sin.shape is None or x.shape[-1:] != cos.shape[-1:]:
        decline("a table does not have a column for each of the operand's")
    shape = with_rank(cos.shape, 4)
    require(shape == with_rank(sin.shape, 4), "the two tables may differ in shape")
    kernels.require_rotary_fits(x.shape, shape, interleaved, context)

    def with_four_axes(table: Value) -> Value:
        missing = list(range(4 - (table.rank or 0)))
        return op.Unsqueeze(table, axes=missing) if missing else table

    y: Value = operator(x, with_four_axes(cos), with_four_axes(sin), **{"mode": 1} if interleaved else {})
    return y


def rotary_of_pairs(x: Value, cos: Value, sin: Value, interleaved: int, context: Context) -> Value:
    """The same with tables that have a column for each pair."""

    def doubled(table: Value) -> Value:
        pairs = np.arange(int((table.shape or ())[-1]))
        return op.Gather(table, pairs.repeat(2), axis=-1) if interleaved else op.Concat(table, table, axis=-1)

    return rotary(x, doubled(cos), doubled(sin), interleaved, context)


def _fused_attention(
    q: Value, k: Value, v: Value, shift: Value | None, hidden: Value | None, scale: float, context: Context
) -> Value:
    """Its operands are [batch, heads, tokens, width]."""
    type = kernels.attention_type(q.graph, context)
    operator = kernels.kernel(type, q.graph, context)
    require(q.graph.has(op.Range), "the fused operator cannot be checked before ONNX's opset 11; say --opset 11")
    kernels.require_attention_fits(type, sizes_of(q), sizes_of(k), shift, hidden, context)
    heads, shared = sizes_of(q).heads, sizes_of(k).heads
    attrs: Attrs = {"num_heads": heads, "input_layout": "BNSD"}
    if type == "FusedInferAttentionScore":
        output: Value = operator(q, k, v, shift, hidden, scale=scale, num_key_value_heads=shared, **attrs)[0]
        return output
    # 0 stands for as many as the queries have, and is all that some chips take.
    attrs |= {"num_key_value_heads": 0 if shared == heads else shared, "scale_value": scale}
    optional: list[object] = [shift, hidden]
    if q.graph.dialect == "onnx":
        # atc's importer takes both or neither. The one that is left out is empty, as torch_npu exports it.
        optional = [shift or np.zeros(0, q.dtype), hidden or np.zeros(0, bool)] if shift or hidden else []
    y: Value = operator(q, k, v, *optional, pre_tokens=_ALL_TOKENS, next_tokens=_ALL_TOKENS, **attrs)
    return y


def attention(
    q: Value, k: Value, v: Value, mask: Value | None, scale: float, context: Context, *, gives_zeros: bool
) -> Value:
    """`mask` has four axes, and is added to the scores. With `gives_zeros`, a row that is all -inf gives zeros."""
    require(sizes_of(q).width == sizes_of(v).width, "the heads of the queries and of the values differ in width")
    if mask is None:
        return _fused_attention(q, k, v, None, None, scale, context)
    mask = _masks.spread_over_tokens(mask, q, v)
    numbers = _numbers_in(mask)
    fills = (numbers or set()) - {0}
    is_for_all_heads = mask.shape is not None and mask.shape[1] == 1
    # A mask that is added needs no assumption, so it serves until there is one.
    may_hide = context.assumes("finite") or not kernels.adds_to_scores(context)
    if may_hide and len(fills) == 1 and is_for_all_heads and _swallows_scores(fill := fills.pop(), mask):
        require_finite(q, "a masked score may be NaN or infinite, and Ascend's attention does not compute those")
        return _attention_with_hidden_keys(q, k, v, _hidden(mask), scale, fill, context, gives_zeros=gives_zeros)
    shift = op.Expand(mask, [1, sizes_of(q).heads, 1, 1]) if is_for_all_heads else mask
    y = _fused_attention(q, k, v, shift, None, scale, context)
    return op.Where(_masks.sees_nothing(mask), 0, y) if gives_zeros and _masks.may_hold(mask, -np.inf) else y


def _swallows_scores(fill: float, mask: Value) -> bool:
    """Whether any score that is added to this number is lost. The least float16 is too small for that."""
    return fill == -np.inf or (mask.dtype == np.float32 and fill <= least_of(mask) / 4)


def _attention_with_hidden_keys(
    q: Value, k: Value, v: Value, hidden: Value, scale: float, fill: float, context: Context, *, gives_zeros: bool
) -> Value:
    """A kernel's result for a query that sees no key is unreliable, so where the original had one, it is made here."""
    if fill == -np.inf and not gives_zeros:
        return _fused_attention(q, k, v, None, hidden, scale, context)
    is_visible = _negated(hidden)
    sees_something = op.Greater(op.ReduceSum(op.Cast(is_visible, to=np.float32), axes=[3]), 0)
    if fill == -np.inf:
        return op.Where(sees_something, _fused_attention(q, k, v, None, hidden, scale, context), 0)
    # A Softmax weighs a row of one finite number evenly. So does a query of zeros that sees every key.
    return _fused_attention(op.Where(sees_something, q, 0), k, v, None, op.And(hidden, sees_something), scale, context)


def _numbers_in(mask: Value, depth: int = _MAX_MASK_DEPTH) -> set[float] | None:
    """The numbers that a mask may hold, if it is chosen among constants."""
    if mask.const is not None:
        return set(np.unique(mask.const).tolist())
    call = call_of(mask)
    if call is None or not depth or (call.op is not op.Where and Trait.COPIES not in call.op.traits):
        return None
    sources = call.inputs[1:] if call.op is op.Where else call.inputs[:1]
    parts = [numbers for each in sources if (numbers := _numbers_in(each, depth - 1)) is not None]
    return set().union(*parts) if len(parts) == len(sources) else None


def _hidden(mask: Value) -> Value:
    """Where such a mask is not 0, computed without its floats."""
    call = call_of(mask)
    if mask.const is not None or call is None:
        return op.Const(value=mask.const != 0)
    if call.op is not op.Where:
        moved: Value = call.op(_hidden(call.inputs[0]), *call.inputs[1:], **call.attrs)
        return moved
    condition, if_true, if_false = call.inputs
    are_numbers = (each.const is not None and each.const.size == 1 for each in (if_true, if_false))
    if condition.shape == mask.shape and all(are_numbers):
        hides_if_true, hides_if_false = bool(if_true.const.item()), bool(if_false.const.item())
        if hides_if_true != hides_if_false:
            return condition if hides_if_true else _negated(condition)
    return op.Or(op.And(condition, _hidden(if_true)), op.And(_negated(condition), _hidden(if_false)))


def _negated(condition: Value) -> Value:
    call = made_by(condition, op.Not)
    return call.inputs[0] if call else op.Not(condition)
