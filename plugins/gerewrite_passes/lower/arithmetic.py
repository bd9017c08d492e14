"""Other ways to compute an elementwise operator. Each is right for every operand, NaN and infinities among them."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from gerewrite import (
    Context,
    Value,
    as_scalar,
    decline,
    is_float,
    named,
    one_of,
    op,
    require,
    require_finite,
    sign_of_zero_matters,
)
from gerewrite_passes._values import least_of
from gerewrite_passes.lower._rules import cast, lowers, widened
from gerewrite_passes.lower._sizes import dtype_of

# Beyond this exponent, repeated products round worse than a logarithm does.
_MAX_MULTIPLIED = 64
# float64 holds a quotient of so many bits times a float32 exactly.
_QUOTIENT_BITS = 28


def _require_float(x: Value) -> None:
    require(is_float(x), "its operands are not floats")


def _require_signed(x: Value) -> None:
    require(dtype_of(x).kind != "u", "its operands are unsigned")


def require_any_zero_will_do(result: Value) -> None:
    """For a form that may give 0 for -0."""
    require(not (is_float(result) and sign_of_zero_matters(result)), "a later operator can tell 0 from -0")


@lowers(lambda a, b: a - b)
def lower_sub(a: Value, b: Value) -> Value:
    """Write a Sub as an Add."""
    _require_signed(a)
    return a + b * -1


@lowers(lambda x: -x)
def lower_neg_by_mul(x: Value) -> Value:
    """Write a Neg as a Mul."""
    return x * -1


@lowers(lambda x: -x)
def lower_neg_by_sub(x: Value) -> Value:
    """Write a Neg as a Sub. From -0.0, so that 0 changes its sign too."""
    return -0.0 - x


@lowers(lambda x: op.Reciprocal(x))
def lower_reciprocal(x: Value) -> Value:
    """Write a Reciprocal as a Div."""
    return 1 / x


@lowers(lambda a, b: a / b)
def lower_div(a: Value, b: Value) -> Value:
    """Write a Div as a Mul. The reciprocal of a subnormal number overflows, so there both operands are scaled up."""
    _require_float(a)
    dividend, divisor = widened(a), widened(b)
    limits = np.finfo(np.float64 if a.dtype == np.float64 else np.float32)
    is_normal = b.dtype == np.float16 or (b.const is not None and not (abs(b.const) < limits.tiny).any())
    if not is_normal:
        is_subnormal = op.Less(op.Abs(divisor), float(limits.tiny))
        scale = cast(is_subnormal, dtype_of(divisor)) * (2.0**limits.nmant - 1) + 1
        dividend, divisor = dividend * scale, divisor * scale
    return cast(dividend * op.Reciprocal(divisor), dtype_of(a))


@lowers(lambda *xs: op.Sum(*xs))
def lower_sum(xs: list[Value]) -> Value:
    """Write a Sum as Adds."""
    return functools.reduce(operator.add, xs)


@lowers(lambda x: op.Ceil(x))
def lower_ceil(x: Value) -> Value:
    """Write a Ceil as a Floor."""
    return -op.Floor(-x)


@lowers(lambda x: op.Sign(x))
def lower_sign(x: Value) -> Value:
    """Write a Sign as two comparisons. A NaN stays one."""
    _require_signed(x)
    sign = cast(op.Greater(x, 0), dtype_of(x)) - cast(op.Less(x, 0), dtype_of(x))
    return op.Where(op.IsNaN(x), x, sign) if is_float(x) else sign


@lowers(lambda x: named("y", op.Abs(x)))
def lower_abs(x: Value, y: Value) -> Value:
    """Write an Abs as a Max."""
    _require_signed(x)
    require_any_zero_will_do(y)
    return op.Max(x, -x)


def _multiplied(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def _as_base_of_a_root(x: Value, *, is_finite: bool) -> Value:
    """To a power that is not whole, -inf counts as inf and -0 as 0. Other negative numbers give NaN."""
    return x + 0.0 if is_finite else op.Where(op.Equal(x, -np.inf), np.inf, x + 0.0)


def _one_exponent(x: Value, exponent: Value) -> float:
    number = as_scalar(exponent)
    if number is None or (exponent.rank or 0) > (x.rank or 0) or not math.isfinite(number):
        decline("the exponent is not one finite number")
    return number


@lowers(lambda x, exponent: x**exponent)
def lower_pow_by_mul(x: Value, exponent: Value, context: Context) -> Value:
    """Write a Pow to a whole or a half number as Muls and a Sqrt."""
    number, dtype = _one_exponent(x, exponent), dtype_of(x)
    require(2 * number % 1 == 0 and abs(number) <= _MAX_MULTIPLIED, "the exponent is no small whole or half number")
    count, has_root = int(abs(number)), bool(number % 1)
    require(is_float(x) or (number >= 0 and not has_root), "the power of an integer is no integer")
    if number in (0, 1):
        return x if number else op.Expand(np.ones((), dtype), op.Shape(x))
    x = x if number == 2 else widened(x)
    factors = []
    if has_root:
        x = _as_base_of_a_root(x, is_finite=context.assumes("finite"))
        factors.append(op.Sqrt(x) if number > 0 else op.Reciprocal(op.Sqrt(x)))
    if count:
        factors.append(_multiplied(x if number > 0 else op.Reciprocal(x), count))
    return cast(functools.reduce(operator.mul, factors), dtype)


@lowers(lambda x, exponent: x**exponent)
def lower_pow_by_exp(x: Value, exponent: Value, context: Context) -> Value:
    """Write a Pow as an Exp and a Log, and put right the signs and the corners that those get wrong."""
    require(x.dtype != np.float64, "its operands are float64", matched=False)
    return _power_by_exp(x, exponent, context)


@lowers(lambda x, exponent: x**exponent, tolerance=1e-13)
def lower_float64_pow_by_exp(x: Value, exponent: Value, context: Context) -> Value:
    """Write a Pow of float64 as an Exp and a Log. No wider dtype can show that its last digits are rounding."""
    require(x.dtype == np.float64, "its operands are not float64", matched=False)
    return _power_by_exp(x, exponent, context)


def _power_by_exp(x: Value, exponent: Value, context: Context) -> Value:
    _require_float(x)
    base = widened(x)
    power = cast(exponent, dtype_of(base))
    if x.const is not None and ((x.const > 0) & (x.const != 1) & np.isfinite(x.const)).all():
        return cast(op.Exp(power * np.asarray(np.log(x.const.astype(np.float64)), base.dtype)), dtype_of(x))
    if exponent.const is not None and (np.isfinite(exponent.const) & (exponent.const % 1 != 0)).all():
        base = _as_base_of_a_root(base, is_finite=context.assumes("finite"))
        return cast(op.Exp(power * op.Log(base)), dtype_of(x))
    size = op.Abs(base)
    y = op.Exp(op.Where(op.Equal(size, 1), 0, power) * op.Log(op.Where(op.Equal(power, 0), 1, size)))
    # The reciprocal shows the sign of -0, and of -inf the number itself does.
    is_negative = op.Less(base + op.Reciprocal(base), 0)
    # The exponent has lost its last digits in the base's dtype.
    exact = widened(exponent)
    if not is_float(exact):
        is_odd = op.Not(op.Equal(exact / 2 * 2, exact))
        return cast(op.Where(op.And(is_negative, is_odd), -y, y), dtype_of(x))
    is_odd = op.Equal(exact - op.Floor(exact * 0.5) * 2, 1)
    has_no_root = op.And(op.And(op.Less(base, 0), op.Less(size, np.inf)), op.Not(op.Equal(op.Floor(exact), exact)))
    return cast(op.Where(has_no_root, np.nan, op.Where(op.And(is_negative, is_odd), -y, y)), dtype_of(x))


@lowers(lambda a, b, fmod: op.Mod(a, b, fmod=fmod))
def lower_integer_mod(a: Value, b: Value, fmod: int) -> Value:
    """Write a Mod of integers with a Div, which rounds towards 0."""
    require(dtype_of(a).kind in "iu", "its operands are not integers", matched=False)
    # The least integer over -1 overflows, and the processor traps. Over 1, the remainder is 0 as well.
    may_trap = dtype_of(a).kind == "i" and (b.const is None or (b.const == -1).any())
    divisor = b + cast(op.Equal(b, -1), dtype_of(b)) * 2 if may_trap else b
    rest = a - a / divisor * divisor
    if fmod or dtype_of(a).kind == "u":
        return rest
    if b.const is not None and (b.const > 0).all():
        has_wrong_sign = op.Less(rest, 0)
    else:
        has_wrong_sign = op.Or(op.And(op.Less(rest, 0), op.Greater(b, 0)), op.And(op.Greater(rest, 0), op.Less(b, 0)))
    return rest + b * cast(has_wrong_sign, dtype_of(a))


@lowers(lambda a, b: op.Mod(a, b, fmod=1))
def lower_float_mod(a: Value, b: Value) -> Value:
    """Write a Mod of floats as a long division in float64. One Floor would be wrong for a large quotient."""
    require(a.dtype in (np.float16, np.float32), "its operands are neither float16 nor float32", matched=is_float(a))
    limits = np.finfo(dtype_of(a))
    least = float(limits.smallest_subnormal)
    if b.const is not None:
        least = max(least, float(np.fmin.reduce(abs(b.const), axis=None, initial=1)))
    steps = math.ceil((limits.maxexp - math.log2(least)) / _QUOTIENT_BITS)
    rest, divisor = cast(op.Abs(a), np.float64), cast(op.Abs(b), np.float64)
    for step in reversed(range(steps)):
        multiple = divisor * 2.0 ** (step * _QUOTIENT_BITS)
        rest = rest - op.Floor(rest / multiple) * multiple
    remainder = cast(rest, dtype_of(a))
    return op.Where(op.Less(op.Abs(a), op.Abs(b)), a, op.Where(op.Less(a, 0), -remainder, remainder))


@lowers(lambda x: named("y", op.Relu(x)))
def lower_relu(x: Value, y: Value) -> Value:
    """Write a Relu as a Max."""
    require_any_zero_will_do(y)
    return op.Max(x, 0)


@lowers(lambda x, least=None, most=None: named("y", op.Clip(x, least, most)))
def lower_clip(x: Value, least: Value | None, most: Value | None, y: Value) -> Value:
    """Write a Clip as a Max and a Min. A bound that is left out is the end of the finite numbers."""
    require_any_zero_will_do(y)
    ends = (least_of(x), -least_of(x)) if is_float(x) else (np.iinfo(dtype_of(x)).min, np.iinfo(dtype_of(x)).max)
    return op.Min(op.Max(x, least or ends[0]), most or ends[1])


@lowers(lambda x, bound: named("y", one_of(named("larger", op.Max(x, bound)), op.Min(x, bound))))
def lower_extreme_by_clip(x: Value, bound: Value, larger: Value | None, y: Value) -> Value:
    """Write a Max or a Min with one number as a Clip."""
    _require_float(x)
    require_any_zero_will_do(y)
    number = as_scalar(bound)
    require(number is not None and not math.isnan(number) and x.rank == y.rank, "no operand is one number")
    return op.Clip(x, number, np.inf) if larger else op.Clip(x, -np.inf, number)


@lowers(lambda *xs: named("y", op.Min(*xs)))
def lower_min_by_max(xs: list[Value], y: Value) -> Value:
    """Write a Min as a Max."""
    _require_float(y)
    require_any_zero_will_do(y)
    return -op.Max(*(-x for x in xs))


@lowers(lambda *xs: named("y", one_of(named("larger", op.Max(*xs)), op.Min(*xs))))
def lower_extreme_by_where(xs: list[Value], larger: Value | None, y: Value) -> Value:
    """Write a Max or a Min as a Where. A NaN in any operand is the result."""
    require_any_zero_will_do(y)
    best = xs[0]
    for x in xs[1:]:
        is_better = op.Greater(x, best) if larger else op.Less(x, best)
        best = op.Where(op.Or(is_better, op.IsNaN(x)) if is_float(x) else is_better, x, best)
    return best


def _leaky(x: Value, slope: Value, alpha: float) -> Value:
    return named("y", one_of(op.PRelu(x, slope), op.LeakyRelu(x, alpha=alpha)))


@lowers(_leaky)
def lower_leaky_relu_by_relu(x: Value, slope: Value | None, alpha: float | None, y: Value) -> Value:
    """Write a LeakyRelu or a PRelu as two Relus."""
    _require_float(x)
    require_any_zero_will_do(y)
    if slope is not None and (slope.const is None or not np.isfinite(slope.const).all()):
        require_finite(slope, "the slope may be NaN or infinite")
    return op.Relu(x) - op.Relu(-x) * (slope or alpha)


@lowers(_leaky)
def lower_leaky_relu_by_where(x: Value, slope: Value | None, alpha: float | None) -> Value:
    """Write a LeakyRelu or a PRelu as a Where."""
    return op.Where(op.Less(x, 0), x * (slope or alpha), x)


@lowers(lambda x, alpha, beta: op.HardSigmoid(x, alpha=alpha, beta=beta))
def lower_hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    """Write a HardSigmoid as a Clip."""
    return op.Clip(x * alpha + beta, 0, 1)


@lowers(lambda x: op.HardSwish(x))
def lower_hard_swish(x: Value) -> Value:
    """Write a HardSwish with a HardSigmoid."""
    return x * op.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@lowers(lambda x: op.Mish(x))
def lower_mish(x: Value) -> Value:
    """Write a Mish with a Softplus."""
    return x * op.Tanh(op.Softplus(x))


@lowers(lambda x, approximate: op.Gelu(x, approximate=approximate))
def lower_gelu(x: Value, approximate: str) -> Value:
    """Write a Gelu with an Erf, or with the Tanh that it names."""
    wide = widened(x)
    if approximate == "tanh":
        curve = op.Tanh((wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = op.Erf(wide / math.sqrt(2))
    return cast(wide * 0.5 * (curve + 1), dtype_of(x))


@lowers(lambda x: op.Sigmoid(x))
def lower_sigmoid(x: Value) -> Value:
    """Write a Sigmoid with an Exp."""
    return cast(1 / (1 + op.Exp(-widened(x))), dtype_of(x))


@lowers(lambda x: op.Softplus(x))
def lower_softplus(x: Value) -> Value:
    """Write a Softplus with an Exp that cannot overflow. Far below 0, its result is all in what `1 + power` loses."""
    wide = widened(x)
    power = op.Exp(-op.Abs(wide))
    rounded = 1 + power
    lost = power - (rounded - 1)
    return cast(op.Relu(wide) + (op.Log(rounded) + lost), dtype_of(x))
