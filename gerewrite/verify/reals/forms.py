"""One element of a tensor, written as a sum of products over the real numbers."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Dim, Symbol

# The names of the atoms that the algebra itself knows. An element of a tensor has the tensor's name, and any other
# function has its operator's.
BRACKET, EXP, LOG, MAX, NUMBER, INFINITY = "bracket", "exp", "log", "max", "number", "infinity"
# The largest of some numbers is a function of their multiset, which is written as a sum of `ITEM`s.
LARGEST, ITEM = "largest", "item"
IS_POSITIVE = "is positive"
# A positive factor of their arguments can be taken out of these.
HOMOGENEOUS = (BRACKET, MAX, IS_POSITIVE)


class Sign(enum.Flag):
    """The signs that a number may have."""

    NEGATIVE = 1
    ZERO = 2
    POSITIVE = 4
    NOT_NEGATIVE = ZERO | POSITIVE
    NOT_ZERO = NEGATIVE | POSITIVE
    ANY = NEGATIVE | ZERO | POSITIVE


class Scale(NamedTuple):
    """An exact number, and by what share of itself it may be off, since the constants in it were rounded."""

    value: Fraction
    error: float = 0.0

    def times(self, other: Scale) -> Scale:
        """The product."""
        return Scale(self.value * other.value, self.error + other.error)

    def plus(self, other: Scale) -> Scale:
        """The sum. Numbers that cancel do not make it any less certain, or 1e9 - 1e9 + 1 would pass for 0."""
        value = self.value + other.value
        slack = abs(self.value) * self.error + abs(other.value) * other.error
        return Scale(value, min(slack / abs(value), max(self.error, other.error)) if value else 0.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Atom:
    """A factor that is not taken apart: an element of a tensor at an `index`, or a function of some `arguments`.

    `Arithmetic.atom` makes each only once, so atoms compare by identity.
    """

    name: str
    index: tuple[Dim, ...] = ()
    arguments: tuple[Form, ...] = ()
    signs: Sign = Sign.ANY
    # Whether it is a real number whatever the inputs are, as a logarithm is not.
    is_total: bool = True
    # Whether it can be computed from the weights alone; and then, by what share of itself that may be off.
    is_known: bool = False
    error: float = 0.0
    # Whether it jumps. The rounding of a constant in its arguments is then no small matter.
    jumps: bool = False
    # The index variables that it depends on, and its place in the order of factors.
    variables: frozenset[str] = frozenset()
    number: int = 0


class Guard(NamedTuple):
    """That a condition holds, or that it does not. The symbol stands for a formula of z3's."""

    condition: Symbol
    holds: bool

    def negated(self) -> Guard:
        """The opposite."""
        return Guard(self.condition, not self.holds)


Power: TypeAlias = int | Fraction
Factor: TypeAlias = tuple[Atom, Power]


class Term(NamedTuple):
    """A scale times some factors, summed over all values of the `bound` variables at which the guards hold."""

    scale: Scale
    factors: tuple[Factor, ...] = ()
    guards: tuple[Guard, ...] = ()
    bound: tuple[Symbol, ...] = ()

    @property
    def is_total(self) -> bool:
        """Whether it is a real number whatever the inputs are."""
        return all(atom.is_total and atom.signs in domain(power) for atom, power in self.factors)

    @property
    def is_infinite(self) -> bool:
        """Whether it is the infinity of a mask or of a bound."""
        return any(atom.name == INFINITY for atom, _ in self.factors)

    @property
    def error(self) -> float:
        """By what share of itself its known part may be off."""
        return self.scale.error + sum(atom.error * abs(float(power)) for atom, power in self.factors)

    def known(self) -> tuple[Factor, ...]:
        """The factors that can be computed from the weights."""
        return tuple(factor for factor in self.factors if factor[0].is_known)

    def unknown(self) -> tuple[Factor, ...]:
        """The others."""
        return tuple(factor for factor in self.factors if not factor[0].is_known)


Form: TypeAlias = tuple[Term, ...]

UNIT = Scale(Fraction(1))
ZERO: Form = ()
ONE: Form = (Term(UNIT),)


def rounding_of(dtype: DType) -> float:
    """By what share of itself a stored number may be off: an ulp, or half of one in float16, which has few to spare."""
    return float(np.finfo(dtype).eps) / (2 if dtype.itemsize < 4 else 1)


def exactly(number: Power) -> Form:
    """A number that was never rounded."""
    return (Term(Scale(Fraction(number))),) if number else ZERO


def as_scale(form: Form) -> Scale | None:
    """The number that a form is, if it is no more than that."""
    if not form:
        return Scale(Fraction(0))
    return form[0].scale if form == (Term(form[0].scale),) else None


def is_total(form: Form) -> bool:
    """Whether it is a real number whatever the inputs are."""
    return all(term.is_total for term in form)


def domain(power: Power) -> Sign:
    """The signs of the numbers that can be raised to a power."""
    signs = Sign.ANY if power.denominator == 1 else Sign.NOT_NEGATIVE
    return signs & Sign.NOT_ZERO if power < 0 else signs


def signs_of_product(scale: Fraction, factors: Iterable[Factor]) -> Sign:
    """Wherever it is defined."""
    may_be_zero, signs = False, Sign.POSITIVE if scale > 0 else Sign.NEGATIVE
    for atom, power in factors:
        own = atom.signs & domain(power)
        may_be_zero |= Sign.ZERO in own
        if Sign.NEGATIVE in own and power % 2:
            signs = Sign.NOT_ZERO
    if not scale:
        return Sign.ZERO
    return signs | Sign.ZERO if may_be_zero else signs
