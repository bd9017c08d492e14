"""Adds, multiplies and sums forms.

Nothing here cancels what may be undefined: x / x is not 1, and 0 * log(x) keeps its logarithm. So two forms that are
found equal are also undefined on the same inputs.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Dim, Symbol, lower_bound, terms_of
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.forms import BRACKET, EXP, UNIT, ZERO, Atom, Factor, Form, Guard, Power, Scale, Sign, Term
from gerewrite.verify.reals.indices import Indices
from gerewrite.verify.solver.logic import Truth, UndecidedError

_MAX_TERMS = 256
# A constant such as 3 or 0.25 is what its author meant, and not something near it.
_MAX_PLAIN = 64


class Arithmetic:
    """A product of two sums keeps its brackets, unless it `expands`.

    Multiplied out, (x + 1000) * (x + 1000) + 0.01 has a constant that rounds away the 0.01, which at x = -1000 is all
    of its value. So expanded forms must be compared exactly.
    """

    def __init__(self, indices: Indices, *, expands: bool) -> None:
        self.indices = indices
        self.expands = expands
        self.has_brackets = self.has_infinities = False
        # The tensors whose elements are known.
        self.tables: set[str] = set()
        self._atoms: dict[Hashable, Atom] = {}

    def atom(self, name: str, index: Sequence[Dim] = (), arguments: Sequence[Form] = (), **facts: Any) -> Atom:
        """The one atom with these fields."""
        return self._unique(Atom(name, tuple(index), tuple(arguments), **facts))

    def function(self, name: str, *arguments: Form, is_computable: bool = False, **facts: Any) -> Atom:
        """A function of real numbers. One that `is_computable` by `evaluation` is known if its arguments are."""
        terms = list(itertools.chain(*arguments))
        if any(term.is_infinite for term in terms):
            raise UndecidedError(f"{name} is taken of an infinity")
        facts["is_total"] = facts.get("is_total", True) and all(term.is_total for term in terms)
        if is_computable and all(map(self.is_known, arguments)):
            facts.update(is_known=True, error=2 * max((term.error for term in terms), default=0.0))
        return self.atom(name, (), arguments, **facts)

    def bracket(self, form: Form, signs: Sign | None = None) -> Atom:
        """A form as one factor."""
        return self.function(BRACKET, form, is_computable=True, signs=signs or self.signs(form))

    def constant(self, number: float, dtype: DType) -> Form:
        """A number that was stored in this type."""
        if math.isnan(number):
            raise UndecidedError("a constant is NaN")
        if math.isinf(number):
            self.has_infinities = True
            infinity = self.atom(forms.INFINITY, signs=Sign.POSITIVE, is_total=False)
            return (Term(Scale(Fraction(int(np.sign(number)))), ((infinity, 1),)),)
        value = Fraction(float(number))
        is_plain = abs(value.numerator) <= _MAX_PLAIN and value.denominator <= _MAX_PLAIN
        return (Term(Scale(value, 0.0 if is_plain else forms.rounding_of(dtype))),) if value else ZERO

    def number(self, integer: Dim) -> Form:
        """An integer as a real number."""

        def atom(part: Symbol) -> Atom:
            signs = Sign.ANY if lower_bound(part) < 0 else Sign.NOT_NEGATIVE
            if lower_bound(part) > 0 or self.indices.is_positive(part):
                signs = Sign.POSITIVE
            return self.atom(forms.NUMBER, [part], signs=signs, is_known=self.is_computable(part))

        polynomial = terms_of(integer).items()
        products = ((scale, [(atom(part), 1) for part in parts]) for parts, scale in polynomial)
        return _collected(Term(Scale(Fraction(scale)), _merged(factors)) for scale, factors in products)

    def add(self, *summands: Form) -> Form:
        """The sum."""
        return _collected(itertools.chain(*summands))

    def subtract(self, a: Form, b: Form) -> Form:
        """a - b."""
        return self.add(a, negated(b))

    def multiply(self, a: Form, b: Form, *others: Form) -> Form:
        """The product."""
        if others:
            return self.multiply(self.multiply(a, b), *others)
        for own, other in ((a, b), (b, a)):
            if any(term.is_infinite for term in own) and not (other and forms.as_scale(other)):
                raise UndecidedError("an infinity is multiplied by what may be 0")
        if _is_a_sum(a) and _is_a_sum(b) and not self.expands:
            # What is known is a coefficient, and that is multiplied into the other sum.
            first, second = self.is_known(a), self.is_known(b)
            a = a if second and not first else alone(self.bracket(a))
            b = b if first and not second else alone(self.bracket(b))
            self.has_brackets = True
        products = (self._product(x, y) for x, y in itertools.product(a, b))
        return self.add(*products, _times_zero(a, b), _times_zero(b, a))

    def total(self, lengths: Sequence[Dim], summand: Callable[..., Form]) -> Form:
        """The sum over some axes. `summand` takes an index for each."""
        if 0 in lengths:
            return ZERO
        variables, form = self.indices.over(lengths, summand)
        parts = []
        for term in form:
            if term.is_infinite:
                raise UndecidedError("infinities are summed")
            free = self.variables(term)
            summed = term._replace(bound=(*term.bound, *(each for each in variables if each in free)))
            repeats = math.prod(self.indices.lengths[each] for each in variables if each not in free)
            parts += [self._product(summed, count) for count in self.number(repeats)]
        return self.add(*parts)

    def choose(self, condition: Truth, then: Callable[[], Form], otherwise: Callable[[], Form]) -> Form:
        """One of two forms. One that is certainly not chosen is not worked out."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        first, second = then(), otherwise()
        if first == second:
            return first
        (guard,) = self.indices.guards(condition)
        return self.add(guarded(first, [guard]), guarded(second, [guard.negated()]))

    def signs(self, form: Form) -> Sign:
        """The signs that a form may have, wherever it is defined."""
        found, is_never_zero = Sign(0), False
        for term in form:
            own = forms.signs_of_product(term.scale.value, term.factors)
            found |= own
            if Sign.ZERO not in own and not term.guards:
                is_never_zero |= all(self.indices.is_positive(self.indices.lengths[each]) for each in term.bound)
        if Sign.NOT_ZERO in found:
            return Sign.ANY
        return found & Sign.NOT_ZERO if is_never_zero else found | Sign.ZERO

    def variables(self, term: Term) -> frozenset[str]:
        """Those that it depends on, and does not sum over."""
        guards = (self.indices.variables(condition) for condition, _ in term.guards)
        return frozenset[str]().union(*guards, *(atom.variables for atom, _ in term.factors)).difference(term.bound)

    def is_computable(self, number: Dim) -> bool:
        """Whether an integer or a condition follows from the weights, and from variables with a fixed range."""
        return all(name in self.indices.ranges or name in self.tables for name in self.indices.names(number))

    def is_known(self, form: Form) -> bool:
        """Whether it can be computed from the weights alone."""
        return all(
            not term.unknown()
            and all(map(self.is_computable, (*term.bound, *(condition for condition, _ in term.guards))))
            for term in form
        )

    def substituted(self, term: Term, values: Mapping[Symbol, Dim]) -> Term:
        """With other numbers in the place of some variables. These no longer count as bound."""
        guards = []
        for condition, holds in term.guards:
            other = self.indices.substituted(condition, values)
            assert isinstance(other, Symbol)
            guards.append(Guard(other, holds))
        factors = tuple((self._substituted_atom(atom, values), power) for atom, power in term.factors)
        return Term(term.scale, factors, tuple(guards), tuple(each for each in term.bound if each not in values))

    def instance(self, form: Form, values: Mapping[Symbol, Dim]) -> Form:
        """With other numbers in the place of some of its free variables."""
        return tuple(
            self.substituted(term, {old: new for old, new in values.items() if old not in term.bound}) for term in form
        )

    def moved(self, atom: Atom, index: Sequence[Dim]) -> Atom:
        """Another element of the same tensor."""
        return self._unique(dataclasses.replace(atom, index=tuple(index)))

    def _substituted_atom(self, atom: Atom, values: Mapping[Symbol, Dim]) -> Atom:
        if atom.variables.isdisjoint(values):
            return atom
        index = tuple(self.indices.substituted(place, values) for place in atom.index)
        arguments = tuple(self.instance(argument, values) for argument in atom.arguments)
        return self._unique(dataclasses.replace(atom, index=index, arguments=arguments))

    def _unique(self, atom: Atom) -> Atom:
        key = (atom.name, atom.index, atom.arguments, atom.signs, atom.is_total)
        if key not in self._atoms:
            inner = map(self.variables, itertools.chain(*atom.arguments))
            variables = frozenset[str]().union(*map(self.indices.variables, atom.index), *inner)
            self._atoms[key] = dataclasses.replace(atom, variables=variables, number=len(self._atoms))
        return self._atoms[key]

    def _product(self, a: Term, b: Term) -> Form:
        # A sum that is multiplied by itself runs over two variables.
        fresh = {each: self.indices.fresh(self.indices.lengths[each]) for each in b.bound if each in a.bound}
        if fresh:
            b = self.substituted(b, fresh)
        factors = [*a.factors, *b.factors]
        exponentials = [atom for atom, _ in factors if atom.name == EXP]
        if len(exponentials) > 1:
            exponent = self.add(*(atom.arguments[0] for atom in exponentials))
            factors = [*(factor for factor in factors if factor[0].name != EXP), *self.exponential(exponent)]
        term = Term(a.scale.times(b.scale), _merged(factors), a.guards, (*a.bound, *b.bound, *fresh.values()))
        for atom, power in term.factors:
            # The square of a root is what was under it.
            if atom.name == BRACKET and power == 1 and (self.expands or len(atom.arguments[0]) == 1):
                rest = term._replace(factors=tuple(each for each in term.factors if each != (atom, power)))
                return guarded(self.multiply((rest,), atom.arguments[0]), b.guards)
        return guarded((term,), b.guards)

    def exponential(self, exponent: Form) -> list[Factor]:
        """The factors of e to a finite power. A term has at most one such factor, so that exponents cancel."""
        return [(self.function(EXP, exponent, is_computable=True, signs=Sign.POSITIVE), 1)] if exponent else []


def alone(atom: Atom, power: Power = 1) -> Form:
    """An atom as a form."""
    return (Term(UNIT, ((atom, power),)),)


def scaled(form: Form, scale: Scale) -> Form:
    """Times a number that is not 0."""
    return tuple(term._replace(scale=term.scale.times(scale)) for term in form)


def negated(form: Form) -> Form:
    """Times -1."""
    return scaled(form, Scale(Fraction(-1)))


def guarded(form: Form, guards: Sequence[Guard]) -> Form:
    """The form where the guards hold, and 0 elsewhere, even where the form is undefined."""
    opposites = {guard.negated() for guard in guards}
    return tuple(
        term._replace(guards=tuple(sorted({*term.guards, *guards}, key=lambda guard: str(guard.condition))))
        for term in form
        if opposites.isdisjoint(term.guards)
    )


def _collected(terms: Iterable[Term]) -> Form:
    """Like terms, added up."""
    found: dict[Hashable, Term] = {}
    for term in terms:
        like = found.get(key := term[1:])
        found[key] = term if like is None else term._replace(scale=like.scale.plus(term.scale))
        if like is not None and term.is_infinite and like.scale.value * term.scale.value < 0:
            raise UndecidedError("an infinity is taken from another")
    if len(found) > _MAX_TERMS:
        raise UndecidedError("an element has too many terms")
    return tuple(term for term in found.values() if term.scale.value or not term.is_total)


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """Powers of one atom as one power, if that is defined for the same numbers."""
    merged: list[Factor] = []
    for atom, power in sorted(factors, key=lambda factor: (factor[0].number, factor[1])):
        if merged and merged[-1][0] is atom:
            earlier = merged[-1][1]
            both = earlier + power
            apart = atom.signs & forms.domain(earlier) & forms.domain(power)
            if apart == atom.signs & forms.domain(both) and (both or atom.is_total):
                merged[-1:] = [(atom, both)] if both else []
                continue
        merged.append((atom, power))
    return tuple(merged)


def _is_a_sum(form: Form) -> bool:
    """Whether two of its terms may be there at once. Those of a Concat or a Where are not."""
    pairs = itertools.combinations(form, 2)
    return any(all(guard.negated() not in b.guards for guard in a.guards) for a, b in pairs)


def _times_zero(form: Form, other: Form) -> Form:
    """What may be undefined in a form is so in a product too, even where the other factor has no term."""
    if any(not term.guards for term in other):
        return ZERO
    return tuple(term._replace(scale=Scale(Fraction(0))) for term in form if not term.is_total)
