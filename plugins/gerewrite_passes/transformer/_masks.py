"""Additive masks, made fit for a fused attention."""

from __future__ import annotations

import numpy as np

from gerewrite import Trait, Value, as_scalar, call_of, decline, op, require, require_finite
from gerewrite_passes._values import least_of, made_by
from gerewrite_passes.transformer._heads import asked_shape, size_of

# Beside a score of any real model, a fill at or below this leaves a weight of exactly 0.
_HIDING_FILL = -1e9
# Below this, a sum in float16 has lost the digits of a score.
_HIDING_IN_FLOAT16 = -128.0


def added_by(masked: Value, scores: Value, earlier: Value | None = None) -> Value | None:
    """What to add to get what the one operator between `scores` and `masked` does, if `earlier` has been added."""
    call = call_of(masked)
    if masked is scores or call is None:
        return earlier
    if call.op is op.Add:
        other: Value = call.inputs[1] if call.inputs[0] is scores else call.inputs[0]
        return other if earlier is None else earlier + other
    condition, if_true, if_false = call.inputs
    fill, least = as_scalar(if_false if if_true is scores else if_true), least_of(scores)
    if fill is None or not fill <= _HIDING_FILL or scores.dtype == np.float16:
        decline("a Where fills in a number that is too near the scores to be added to them instead")
    # The number must swallow any score that it is added to, as only the largest do.
    hidden = np.array(fill if fill <= least / 2 else least / 4, scores.dtype)
    # A Where replaces an earlier mask. Added to it, the least float would become -inf.
    kept = np.zeros_like(hidden) if earlier is None else earlier
    return op.Where(condition, kept, hidden) if if_true is scores else op.Where(condition, hidden, kept)


def replaces_scores(masked: Value, scores: Value) -> bool:
    """Whether the operator between the two is a Where."""
    return masked is not scores and made_by(masked, op.Where) is not None


def require_additive(masked: Value, scores: Value) -> None:
    """For a mask that another follows: decline if `added_by` changes its fill, which the other could make up for."""
    if masked is not scores and (call := made_by(masked, op.Where)):
        fill = as_scalar(call.inputs[2] if call.inputs[1] is scores else call.inputs[1])
        require(fill is not None and fill <= least_of(scores) / 2, "a fill that is not the least float meets a mask")


def may_hold(mask: Value, number: float, up_to: float | None = None) -> bool:
    """Whether some element may be this number, or in this range. It is false only for a choice among constants."""
    stack = [mask]
    while stack:
        value = stack.pop()
        call = call_of(value)
        if value.const is not None:
            if ((value.const >= number) & (value.const <= (number if up_to is None else up_to))).any():
                return True
        elif call is not None and call.op is op.Where:
            stack += call.inputs[1:]
        elif call is not None and call.op.traits & (Trait.COPIES | Trait.LOOKS_UP):
            stack.append(call.inputs[0])
        else:
            return True
    return False


def keeping_hidden_rows(mask: Value, *, gives_zeros: bool, is_finite: bool) -> Value:
    """The mask with which Attention gives a wholly masked row what a Softmax gave it.

    A Softmax weighs a row of the least float evenly, and makes NaN of a row of -inf, unless a guard after it
    `gives_zeros`. onnxruntime's Attention gives zeros for both. So half of its largest element is taken off such a
    row. A Softmax is blind to that, but the least float is then no longer the least, and -inf becomes NaN.

    In float16 no number swallows the scores. Such a row has their Softmax, which a kernel ruins if it rounds the sum.
    So there all of the largest element is taken off.
    """
    least = least_of(mask)
    is_half = mask.dtype == np.float16
    hiding = _HIDING_IN_FLOAT16 if is_half else least
    if not may_hold(mask, least, hiding) and (gives_zeros or not may_hold(mask, -np.inf)):
        return mask
    if is_finite and not is_half and mask.shape is not None and mask.shape[1] != 1:
        # A mask for each head is as large as the scores, so it gets one pass only: an ulp off each element.
        require_finite(mask, "a row of -inf would give zeros in place of NaN")
        return op.Mul(mask, np.nextafter(np.float32(1), np.float32(0)))
    top = op.ReduceMax(mask, axes=[3])
    if not gives_zeros:
        is_hidden = op.LessOrEqual(top, hiding)
    elif is_half:
        is_hidden = op.And(op.LessOrEqual(top, hiding), op.GreaterOrEqual(top, least))
    else:
        is_hidden = op.Equal(top, least)
    return mask - op.Where(is_hidden, top if is_half else top * 0.5, 0)


def sees_nothing(mask: Value) -> Value:
    """For each row, whether it is all -inf. The last axis stays, with size 1."""
    return op.Less(op.ReduceMax(mask, axes=[3]), least_of(mask))


def with_four_axes(mask: Value) -> Value:
    """The mask as [batch, heads, queries, keys], where any of these may be 1."""
    if mask.rank is None or mask.rank > 4:
        decline("the mask may have more axes than the scores")
    return mask if mask.rank == 4 else op.Unsqueeze(mask, axes=list(range(4 - mask.rank)))


def spread_over_tokens(mask: Value, q: Value, v: Value) -> Value:
    """The mask with a row for each query and a column for each key. onnxruntime broadcasts only its other axes."""
    assert mask.shape is not None
    assert q.shape is not None
    keys = asked_shape(v)
    assert keys is not None
    has_rows, has_columns = mask.shape[2] == q.shape[2], mask.shape[3] == keys[2]
    if has_rows and has_columns:
        return mask
    one = np.ones(1, np.int64)
    return op.Expand(mask, op.Concat(one if has_rows else size_of(q, 2), one if has_columns else size_of(v, 2), axis=0))
