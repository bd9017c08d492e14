"""Forms that are only nearly right. Each runs only if `--approximate` names it, or the operator that it replaces."""

from __future__ import annotations

import math

from gerewrite import Value, is_float, op, require
from gerewrite_passes.lower._rules import cast, lowers, widened
from gerewrite_passes.lower._sizes import dtype_of

# Fitted for the least largest error up to the reach. From there on, Erf is within 7e-6 of 1.
_ERF_REACH = 3.2
_ERF_NUMERATOR = (0.00075933156, 0.043372723, 0.15362343, 1.1283811)
_ERF_DENOMINATOR = (0.0093704458, 0.094776249, 0.4695253, 1.0)


@lowers(lambda x: op.Erf(x), preserves="signature")
def approximate_erf_by_tanh(x: Value) -> Value:
    """Write an Erf as the Tanh of a cubic, as GELU's tanh form does. It is off by at most 3.6e-4."""
    return op.Tanh((x + x * x * x * (2 * 0.044715)) * (2 / math.sqrt(math.pi)))


@lowers(lambda x: op.Erf(x), preserves="signature")
def approximate_erf_by_quotient(x: Value) -> Value:
    """Write an Erf as a quotient of polynomials, with no function but a Clip. It is off by at most 6e-6."""
    near = op.Clip(widened(x), -_ERF_REACH, _ERF_REACH)
    square = near * near
    return cast(near * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR), dtype_of(x))


def _polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    """The coefficients start at the highest power."""
    y = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        y = y * x + coefficient
    return y


@lowers(lambda a, b: a / b, preserves="signature")
def approximate_div(a: Value, b: Value) -> Value:
    """Write a Div as a Mul and a Reciprocal alone. That overflows for a subnormal divisor."""
    require(is_float(a), "its operands are not floats")
    return cast(widened(a) * op.Reciprocal(widened(b)), dtype_of(a))


@lowers(lambda x, exponent: x**exponent, preserves="signature")
def approximate_pow(x: Value, exponent: Value) -> Value:
    """Write a Pow as an Exp and a Log alone. That gives NaN for a negative base, and for 0 to the power of 0."""
    require(is_float(x), "its base is no float")
    return op.Exp(cast(exponent, dtype_of(x)) * op.Log(x))


@lowers(lambda a, b: op.Mod(a, b, fmod=1), preserves="signature")
def approximate_float_mod(a: Value, b: Value) -> Value:
    """Write a Mod of floats with one Floor. That loses the quotient's digits, and may be off by a divisor."""
    require(is_float(a), "its operands are not floats")
    divisor = op.Abs(b)
    return a - op.Sign(a) * op.Floor(op.Abs(a) / divisor) * divisor
