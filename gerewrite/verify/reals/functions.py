"""The functions of which the algebra knows more than that equal arguments give equal results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from gerewrite.ir.dims import Dim
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.arithmetic import Arithmetic, alone, guarded, negated, scaled
from gerewrite.verify.reals.forms import EXP, ONE, UNIT, ZERO, Factor, Form, Power, Scale, Sign, Term
from gerewrite.verify.solver.logic import Truth, UndecidedError, any_of, negation

# A higher power of a sum is not multiplied out, and one of a number is not worked out.
_MAX_MULTIPLIED, _MAX_POWER = 4, 64
_HALF = Fraction(1, 2)


def power(reals: Arithmetic, base: Form, exponent: Power, *, is_positive: bool = False) -> Form:
    """For an exponent other than 0. A caller may know that the base `is_positive`, where its form does not show it."""
    if (number := forms.as_scale(base)) is not None:
        return _power_of_number(number, exponent)
    if exponent.denominator == 1 and 0 < exponent <= _MAX_MULTIPLIED:
        return reals.multiply(ONE, *[base] * int(exponent))
    if any(term.is_infinite for term in base):
        raise UndecidedError("a power is taken of an infinity")
    signs = Sign.POSITIVE if is_positive else None
    if len(base) > 1 or not base[0].scale.value:
        return alone(reals.bracket(base, signs), exponent)
    (term,) = base
    outside, rest = _factored(reals, term, exponent, only_positive=is_positive)
    # A root cannot be taken of a negative scale, so the sign stays inside.
    sign = Scale(Fraction(-1)) if term.scale.value < 0 and (is_positive or exponent.denominator > 1) else UNIT
    rest = rest._replace(scale=sign)
    parts = [_power_of_number(term.scale.times(sign), exponent)]
    for atom, own in outside:
        if atom.name == EXP:
            parts.append(exp(reals, scaled(atom.arguments[0], Scale(Fraction(exponent)))))
        else:
            parts.append(alone(atom, own * exponent))
    if rest.factors and (rest,) == alone(rest.factors[0][0]):
        parts.append(alone(rest.factors[0][0], exponent))
    elif (rest,) != ONE:
        parts.append(alone(reals.bracket((rest,), signs), exponent))
    return reals.multiply(ONE, *parts)


def divide(reals: Arithmetic, a: Form, b: Form, *, is_positive: bool = False) -> Form:
    """a / b. A caller may know that b `is_positive`."""
    return reals.multiply(a, power(reals, b, -1, is_positive=is_positive))


def root(reals: Arithmetic, form: Form) -> Form:
    """The square root."""
    return power(reals, form, _HALF)


def exp(reals: Arithmetic, exponent: Form) -> Form:
    """0 wherever a mask has put -inf."""
    finite, is_hidden = unmasked(reals, exponent)
    if is_hidden is True:
        raise UndecidedError("everything is masked")
    result = (Term(UNIT, tuple(reals.exponential(finite))),)
    return guarded(result, reals.indices.guards(negation(is_hidden)))


def log(reals: Arithmetic, form: Form) -> Form:
    """Positive factors become summands, so the logarithm of a Softmax is a LogSoftmax."""

    def plain(argument: Form) -> Form:
        is_total = reals.signs(argument) is Sign.POSITIVE
        return alone(reals.function(forms.LOG, argument, is_computable=True, is_total=is_total))

    if not form:
        raise UndecidedError("the logarithm of 0 is taken")
    if len(form) > 1:
        return plain(form)
    outside, rest = _factored(reals, form[0], _HALF, only_positive=True)
    parts = [] if (rest,) == ONE else [plain((rest,))]
    for atom, own in outside:
        inner = atom.arguments[0] if atom.name in (EXP, forms.BRACKET) else alone(atom)
        parts.append(scaled(inner if atom.name == EXP else plain(inner), Scale(Fraction(own))))
    return reals.add(*parts)


def maximum(reals: Arithmetic, a: Form, b: Form) -> Form:
    """The larger."""
    first, second = forms.as_scale(a), forms.as_scale(b)
    if first is not None and second is not None:
        return a if first.value >= second.value else b
    for own, other in ((a, b), (b, a)):
        if unmasked(reals, other)[1] is True:
            return own
    signs = Sign.NOT_NEGATIVE if a == negated(b) else Sign.ANY
    for each in (reals.signs(a), reals.signs(b)):
        if Sign.NEGATIVE not in each:
            signs &= each | Sign.POSITIVE
    return alone(reals.function(forms.MAX, a, b, is_computable=True, signs=signs))


def minimum(reals: Arithmetic, a: Form, b: Form) -> Form:
    """The smaller."""
    return negated(maximum(reals, negated(a), negated(b)))


def mean(reals: Arithmetic, lengths: Sequence[Dim], element: Callable[..., Form]) -> Form:
    """The mean over some axes."""
    is_positive = all(map(reals.indices.is_positive, lengths))
    return divide(reals, reals.total(lengths, element), reals.number(math.prod(lengths)), is_positive=is_positive)


def largest(
    reals: Arithmetic, lengths: Sequence[Dim], element: Callable[..., Form], counts: Callable[..., Truth] | None = None
) -> Form:
    """The maximum over some axes, of the elements that count. Not all of them are taken to be masked."""

    def item(*index: Dim) -> Form:
        finite, is_hidden = unmasked(reals, element(*index))
        shown = guarded(alone(reals.function(forms.ITEM, finite)), reals.indices.guards(negation(is_hidden)))
        return shown if counts is None else reals.choose(counts(*index), lambda: shown, lambda: ZERO)

    is_total = all(map(reals.indices.is_positive, lengths))
    return alone(reals.function(forms.LARGEST, reals.total(lengths, item), is_total=is_total))


def unmasked(reals: Arithmetic, form: Form) -> tuple[Form, Truth]:
    """A form without its infinities, and the condition under which it is -inf."""
    infinite = [term for term in form if term.is_infinite]
    if any(term.scale.value >= 0 for term in infinite):
        raise UndecidedError("a number may be +inf")
    is_hidden = any_of(reals.indices.truth(term.guards) for term in infinite)
    return tuple(term for term in form if not term.is_infinite), is_hidden


def _power_of_number(base: Scale, exponent: Power) -> Form:
    if not base.value and exponent > 0:
        return ZERO
    if not base.value or (base.value < 0 and exponent.denominator > 1) or abs(float(exponent)) > _MAX_POWER:
        raise UndecidedError("a power of a constant is no real number, or is too high")
    # Whoever folds this rounds once more.
    error = base.error * max(abs(float(exponent)), 1)
    if exponent.denominator == 1 or base.value == 1:
        return (Term(Scale(base.value ** int(exponent), error)),)
    value = Fraction(math.pow(base.value, exponent))
    return (Term(Scale(value, error + forms.rounding_of(np.dtype(np.float64)))),)


def _factored(reals: Arithmetic, term: Term, exponent: Power, *, only_positive: bool) -> tuple[list[Factor], Term]:
    """The factors that can be raised to a power by themselves, and the term without them.

    They leave a sum, and so the largest score that is taken off in a Softmax cancels.
    """
    outside: list[Factor] = []
    inside: list[Factor] = []
    for atom, own in term.factors:
        if term.guards and not alone(atom, own)[0].is_total:
            inside.append((atom, own))
        elif atom.name == EXP:
            varying = [each for each in atom.arguments[0] if not reals.variables(each).isdisjoint(term.bound)]
            inside += reals.exponential(tuple(varying))
            outside += reals.exponential(tuple(each for each in atom.arguments[0] if each not in varying))
        else:
            signs = atom.signs & forms.domain(own)
            commutes = signs is Sign.POSITIVE or (exponent.denominator == 1 and not only_positive)
            keeps_domain = signs & forms.domain(exponent) == atom.signs & forms.domain(own * exponent)
            leaves = commutes and keeps_domain and atom.variables.isdisjoint(term.bound)
            (outside if leaves else inside).append((atom, own))
    return outside, term._replace(factors=tuple(inside))
