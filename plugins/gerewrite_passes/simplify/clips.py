"""Clip, Relu, Max and Min, of which two in a row are often one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gerewrite import (
    Value,
    as_scalar,
    call_of,
    decline,
    is_float,
    is_replaceable,
    named,
    one_of,
    op,
    require,
    require_one_reader,
    rule,
)
from gerewrite_passes._values import is_own_weight


class ClipRange(NamedTuple):
    """The range to which an operator limits its input."""

    low: float
    high: float

    def then(self, outer: ClipRange) -> ClipRange:
        """The range after both. Where the two do not overlap, it is the nearer end of the outer one."""
        low, high = (min(max(bound, outer.low), outer.high) for bound in self)
        return ClipRange(low, high)


_RELU = ClipRange(0, math.inf)


def _two_clips(
    x: Value, a: Value | None = None, b: Value | None = None, c: Value | None = None, d: Value | None = None
) -> Value:
    clipped, rectified = op.Clip(x, a, b), named("relu_first", op.Relu(x))
    return one_of(op.Clip(one_of(clipped, rectified), c, d), named("relu_last", op.Relu(clipped)))


@rule(_two_clips, only=is_replaceable)
def merge_clips(
    x: Value,
    a: Value | None,
    b: Value | None,
    c: Value | None,
    d: Value | None,
    relu_first: Value | None,
    relu_last: Value | None,
) -> Value:
    """Turn two Clips, or a Clip and a Relu, into one Clip."""
    inner = _RELU if relu_first else _limits(x, a, b)
    outer = _RELU if relu_last else _limits(x, c, d)
    low, high = inner.then(outer)
    return op.Clip(x, None if low == -math.inf else low, None if high == math.inf else high)


@rule(lambda x, a, b: one_of(named("largest", op.Max(op.Max(x, a), b)), op.Min(op.Min(x, a), b)), only=is_replaceable)
def merge_extrema(x: Value, a: Value, b: Value, largest: Value | None) -> Value:
    """Turn two Max, or two Min, with constants into one."""
    if not is_own_weight(a) or not is_own_weight(b) or a.const is None or b.const is None:
        decline("the bounds are not both constant")
    try:
        size = math.prod(np.broadcast_shapes(a.const.shape, b.const.shape))
    except ValueError:
        decline("the bounds do not broadcast")
    require(size <= max(a.const.size, b.const.size), "one bound would be larger than the two")
    if largest:
        return op.Max(x, np.asarray(np.maximum(a.const, b.const)))
    return op.Min(x, np.asarray(np.minimum(a.const, b.const)))


def _bounded_twice(x: Value, floor: Value, ceiling: Value, a: Value | None = None, b: Value | None = None) -> Value:
    """A Max and a Min in either order, or one of them on either side of a Clip or a Relu."""

    def clipped(y: Value) -> Value:
        return one_of(named("clip", op.Clip(y, a, b)), named("relu", op.Relu(y)))

    raised, exported = op.Max(x, floor), op.Min(x, ceiling)
    return one_of(
        op.Min(named("inner", one_of(raised, clipped(x))), ceiling),
        op.Max(named("inner", one_of(exported, clipped(x))), floor),
        clipped(named("inner", one_of(raised, exported))),
    )


@rule(_bounded_twice, only=is_replaceable)
def fuse_clip(
    x: Value,
    floor: Value | None,
    ceiling: Value | None,
    a: Value | None,
    b: Value | None,
    clip: Value | None,
    relu: Value | None,
    inner: Value,
) -> Value:
    """Fuse a Max and a Min with constants into a Clip, or either into the Clip or the Relu beside it."""
    # A match has two of these four.
    steps: dict[object, ClipRange] = {}
    if floor:
        steps[op.Max] = _limits(x, floor, None)
    if ceiling:
        steps[op.Min] = _limits(x, None, ceiling)
    if clip:
        steps[op.Clip] = _limits(x, a, b)
    if relu:
        steps[op.Relu] = _RELU
    inner_call = call_of(inner)
    assert inner_call is not None
    first = steps.pop(inner_call.op)
    (second,) = steps.values()
    require_one_reader(inner)
    require(inner.elements is None, "it works on sizes, which inference follows through a Max but not a Clip")
    require(is_float(x) or x.dtype in (np.int32, np.int64), "runtimes have no Clip for its dtype")
    low, high = first.then(second)
    # A Clip takes a bound that is left out for the largest finite number, and so would change an infinity.
    require(math.isfinite(low) and math.isfinite(high), "the result is bounded on one side only")
    return op.Clip(x, low, high)


def _limits(x: Value, lower: Value | None, upper: Value | None) -> ClipRange:
    low = -math.inf if lower is None else as_scalar(lower)
    high = math.inf if upper is None else as_scalar(upper)
    if low is None or high is None:
        decline("a bound is not one constant number")
    require(low <= high and low != math.inf and high != -math.inf, "the bounds leave no finite number")
    ranks = [bound.rank or 0 for bound in (lower, upper) if bound is not None]
    require(max(ranks, default=0) <= (x.rank or 0), "a bound may add axes to the result")
    return ClipRange(low, high)
