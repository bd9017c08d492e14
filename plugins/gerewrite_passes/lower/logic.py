"""Other ways to compare, to combine conditions, and to choose by one."""

from __future__ import annotations

import numpy as np

from gerewrite import Value, is_float, may_be_a_mask, named, one_of, op, require, require_finite
from gerewrite_passes.lower._rules import cast, lowers
from gerewrite_passes.lower._sizes import dtype_of, positions, product, reshaped, sizes_of
from gerewrite_passes.lower.arithmetic import require_any_zero_will_do


@lowers(lambda a, b: op.Less(a, b))
def lower_less(a: Value, b: Value) -> Value:
    """Write a Less as a Greater."""
    return op.Greater(b, a)


@lowers(lambda a, b: op.Greater(a, b))
def lower_greater(a: Value, b: Value) -> Value:
    """Write a Greater as a Less."""
    return op.Less(b, a)


@lowers(lambda a, b: one_of(op.GreaterOrEqual(a, b), op.LessOrEqual(b, a)))
def lower_or_equal(a: Value, b: Value) -> Value:
    """Write a GreaterOrEqual or a LessOrEqual with the strict comparison. A NaN is not less, and not equal either."""
    return op.Or(op.Greater(a, b), op.Equal(a, b)) if is_float(a) else op.Not(op.Less(a, b))


@lowers(lambda a, b: op.Equal(a, b))
def lower_equal(a: Value, b: Value) -> Value:
    """Write an Equal as "neither less nor greater, and no NaN"."""
    require(is_float(a) or dtype_of(a).kind in "iu", "its operands are not numbers")
    is_equal = op.Not(op.Or(op.Less(a, b), op.Greater(a, b)))
    return op.And(is_equal, op.And(_is_a_number(a), _is_a_number(b))) if is_float(a) else is_equal


def _is_a_number(x: Value) -> Value:
    return op.Or(op.Less(x, 1), op.Greater(x, 0))


@lowers(lambda x: op.IsNaN(x))
def lower_is_nan(x: Value) -> Value:
    """Write an IsNaN as "not equal to itself"."""
    return op.Not(op.Equal(x, x))


@lowers(lambda x: op.Not(x))
def lower_not(x: Value) -> Value:
    """Write a Not as arithmetic on 0 and 1."""
    return cast(1 - cast(x, np.float32), bool)


@lowers(lambda a, b: op.And(a, b))
def lower_and(a: Value, b: Value) -> Value:
    """Write an And as a product of 0 and 1."""
    return cast(cast(a, np.float32) * cast(b, np.float32), bool)


@lowers(lambda a, b: op.Or(a, b))
def lower_or(a: Value, b: Value) -> Value:
    """Write an Or as a sum of 0 and 1."""
    return cast(cast(a, np.float32) + cast(b, np.float32), bool)


def _where(condition: Value, a: Value, b: Value) -> Value:
    return named("y", op.Where(condition, a, b))


@lowers(_where)
def lower_where_by_mul(condition: Value, a: Value, b: Value, y: Value) -> Value:
    """Write a Where as a sum of products with 0 and 1. But 0 times an infinity or a NaN is NaN."""
    if y.dtype == bool:
        return op.Or(op.And(condition, a), op.And(op.Not(condition), b))
    require(is_float(y) or dtype_of(y).kind in "iu", "its operands are not numbers")
    require_any_zero_will_do(y)
    for x in (a, b):
        if x.const is None:
            require_finite(x, "an operand may be NaN or infinite")
        require(not may_be_a_mask([y]) if x.const is None else np.isfinite(x.const).all(), "it may hold a mask's -inf")
    chosen = cast(condition, dtype_of(y))
    return a * chosen + b * (1 - chosen)


@lowers(_where)
def lower_where_by_extremes(condition: Value, a: Value, b: Value, y: Value) -> Value:
    """Write a Where with Min and Max, which turn the other operand into -inf. That suits masks, but not a NaN."""
    require(is_float(y), "its operands are not floats", matched=False)
    for x in (a, b):
        if x.const is None:
            require_finite(x, "an operand may be NaN")
        require(x.const is None or not np.isnan(x.const).any(), "an operand holds a NaN")
    gate = (cast(condition, dtype_of(y)) - 0.5) * np.inf
    return op.Max(op.Min(a, gate), op.Min(b, -gate))


@lowers(_where)
def lower_where_by_gather(condition: Value, a: Value, b: Value) -> Value:
    """Write a Where as a look-up among the elements of both operands. That is right for any values."""
    in_a, in_b = (reshaped(positions(product(sizes_of(x))), sizes_of(x)) for x in (a, b))
    in_a = in_a + (count if isinstance(count := product(sizes_of(b)), int) else op.Squeeze(count, axes=[0]))
    chosen = cast(condition, np.int64)
    return op.Gather(op.Concat(op.Reshape(b, [-1]), op.Reshape(a, [-1]), axis=0), in_a * chosen + in_b * (1 - chosen))
