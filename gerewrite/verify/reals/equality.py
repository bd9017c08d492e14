"""Whether two forms are equal. Their difference is taken apart until only coefficients are left, which must be 0."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.arithmetic import Arithmetic, negated, scaled
from gerewrite.verify.reals.coefficients import Equation, factor_by_factor, scales_cancel
from gerewrite.verify.reals.comparisons import Comparisons
from gerewrite.verify.reals.forms import UNIT, Atom, Factor, Form, Guard, Scale, Term
from gerewrite.verify.reals.functions import power
from gerewrite.verify.reals.sums import over_coordinates, summands_in_line
from gerewrite.verify.solver.logic import Logic, Truth, UndecidedError, all_of, any_of, negation, same_truth

# How often two sets of terms may be compared, and z3 be asked, for one pair of regions.
_MAX_STEPS = 1500


class Case(NamedTuple):
    """What is taken for granted, and whether constants must be equal to the last bit."""

    guards: tuple[Guard, ...] = ()
    is_exact: bool = False

    def given(self, *guards: Guard) -> Case:
        """A narrower case."""
        return self._replace(guards=(*self.guards, *guards))


class Parting(NamedTuple):
    """Where two forms were not found equal: in which case, at which indices, and in the coefficient of what."""

    guards: Sequence[Guard]
    point: Mapping[Dim, int]
    factors: Sequence[Factor]


class _Entry(NamedTuple):
    """A term of the difference, and the side that it came from."""

    term: Term
    is_new: bool


class Equality:
    """`equations` has all that a proof has needed of the `arrays`."""

    def __init__(self, reals: Arithmetic, comparisons: Comparisons, logic: Logic, arrays: Mapping[str, Array]) -> None:
        self.equations: list[Equation] = []
        self.partings: list[Parting] = []
        self.has_read_weights = False
        self._reals = reals
        self._indices = reals.indices
        self._comparisons = comparisons
        self._logic = logic
        self._arrays = arrays
        self._steps = 0

    def holds(self, old: Form, new: Form, case: Case) -> bool:
        """False only says that no proof was found."""
        if old == new:
            return True
        self._count_step()
        groups: dict[Hashable, list[_Entry]] = {}
        for is_new, form in enumerate((old, negated(new))):
            for term in form:
                groups.setdefault(_outline(term), []).append(_Entry(term, bool(is_new)))
        for entries in groups.values():
            if not self._sums_vanish(entries, case):
                others = [entry._replace(term=over_coordinates(self._reals, entry.term)) for entry in entries]
                if others == entries or not self._sums_vanish(others, case):
                    return False
        return True

    def is_impossible(self, case: Case, truth: Truth = True) -> bool:
        """Whether it is proved that something cannot hold in a case."""
        if truth is False:
            return True
        self._count_step()
        return not self._logic.may_hold(all_of([self._indices.truth(case.guards), truth]))

    def _sums_vanish(self, entries: Sequence[_Entry], case: Case) -> bool:
        opened = [
            _Entry(term, entry.is_new)
            for entry, form in zip(entries, summands_in_line(self._reals, [term for term, _ in entries]), strict=True)
            for term in form
        ]
        return self._vanish_in_each_case(opened, case.given(*self._equivalences(opened, case)))

    def _equivalences(self, entries: Sequence[_Entry], case: Case) -> Iterator[Guard]:
        """z3 knows nothing of real numbers. So it is told which of their comparisons are the same."""
        conditions = dict.fromkeys(
            condition for term, _ in entries for condition in _free_conditions(self._reals, term)
        )
        found = {each.truth.get_id(): each for one in conditions for each in self._comparisons.within(one)}
        for a, b in itertools.combinations(found.values(), 2):
            if self._ratio(a.atom, b.atom, case) is not None:
                yield from self._indices.guards(same_truth(a.truth, b.truth))

    def _vanish_in_each_case(self, entries: Sequence[_Entry], case: Case) -> bool:
        condition = next((each for term, _ in entries for each in _free_conditions(self._reals, term)), None)
        if condition is None:
            return self._vanish(entries, case)
        for guard in (Guard(condition, True), Guard(condition, False)):
            present = [entry for entry in entries if guard.negated() not in entry.term.guards]
            if not present or guard.negated() in case.guards:
                continue
            is_shared = all(guard in entry.term.guards for entry in entries)
            if not is_shared and guard not in case.guards and self.is_impossible(case.given(guard)):
                continue
            settled = [
                _Entry(term._replace(guards=tuple(each for each in term.guards if each != guard)), is_new)
                for term, is_new in present
            ]
            if not self._vanish_in_each_case(settled, case.given(guard)):
                return False
        return True

    def _vanish(self, entries: Sequence[_Entry], case: Case) -> bool:
        """For terms that are all there in this case. Those with equal unknown factors must cancel."""
        alike: list[tuple[tuple[Factor, ...], list[_Entry]]] = []
        for term, is_new in entries:
            factors = term.unknown()
            for model, members in alike:
                if (ratio := self._ratio_of_products(factors, model, case)) is not None:
                    members.append(_Entry(term._replace(scale=term.scale.times(ratio)), is_new))
                    break
            else:
                alike.append((factors, [_Entry(term, is_new)]))
        for factors, members in alike:
            is_defined = Term(UNIT, factors).is_total or _are_on_both_sides(members)
            point = self._failure_of_coefficients(members, case) if is_defined else {}
            if point is not None:
                if self.is_impossible(case):
                    return True
                self.partings.append(Parting(case.guards, point, factors))
                return False
        return True

    def _failure_of_coefficients(self, entries: Sequence[_Entry], case: Case) -> dict[Dim, int] | None:
        """A weight that both sides read alike cancels unread, however large it is."""
        alike: dict[Hashable, list[_Entry]] = {}
        for term, is_new in entries:
            known = term._replace(factors=term.known())
            alike.setdefault(known[1:], []).append(_Entry(known, is_new))
        rest: list[_Entry] = []
        for members in alike.values():
            terms = [term for term, _ in members]
            is_defined = terms[0].is_total or _are_on_both_sides(members)
            rest += [] if is_defined and scales_cancel(terms, is_exact=case.is_exact) else members
        if not rest:
            return None
        left = [term for term, _ in rest]
        if not self._may_differ_by_rounding(rest, case):
            # It may still be a case that the weights rule out, as a table of a mask can.
            left = list(forms.ONE)

        def are_equal(a: Dim, b: Dim) -> bool:
            return self._are_equal([a], [b], case)

        names = (self._indices.names(condition) for condition, _ in case.guards)
        self.has_read_weights |= left != list(forms.ONE) or any(each & self._arrays.keys() for each in names)

        def failure(sums: Sequence[Sequence[Term]]) -> dict[Dim, int] | None:
            equations = []
            for terms in sums:
                try:
                    equation = Equation(
                        self._indices, terms, case.guards, self._arrays, are_equal, is_exact=case.is_exact
                    )
                    if (point := equation.failure(self._arrays)) is not None:
                        return point
                except UndecidedError:
                    return {}
                equations.append(equation)
            self.equations += equations
            return None

        pairs = factor_by_factor(left, is_exact=case.is_exact)
        return None if pairs and failure(pairs) is None else failure([left])

    def _may_differ_by_rounding(self, entries: Sequence[_Entry], case: Case) -> bool:
        """Only what has been folded may. A number that has been changed must not hide in the rounding of weights."""
        numbers = [entry for entry in entries if not entry.term.factors and not entry.term.guards]
        # Even float64 loses a small term beside a large one. So only two arrays can be told to be exactly equal.
        if len(numbers) == len(entries) or _are_on_both_sides(numbers) or (case.is_exact and len(entries) > 2):
            return False
        functions = [(atom, is_new) for term, is_new in entries for atom, _ in term.factors if atom.arguments]
        for atom in (atom for atom, is_new in functions if is_new):
            originals = [other for other, is_new in functions if not is_new and other.name == atom.name]
            if originals and all(self._ratio(other, atom, case) is None for other in originals):
                self.has_read_weights = True
                return False
        return True

    def _ratio_of_products(self, factors: Sequence[Factor], model: Sequence[Factor], case: Case) -> Scale | None:
        """What the model's factors must be multiplied by to give these, if it is a number."""
        left, total = list(model), UNIT
        for atom, exponent in sorted(factors, key=lambda factor: factor not in model):
            for other in sorted((each for each in left if each[1] == exponent), key=lambda each: each[0] is not atom):
                ratio = self._ratio(atom, other[0], case)
                if ratio is not None and (ratio.value > 0 or exponent.denominator == 1):
                    left.remove(other)
                    total = total.times(power(self._reals, (Term(ratio),), exponent)[0].scale)
                    break
            else:
                return None
        return total

    def _ratio(self, a: Atom, b: Atom, case: Case) -> Scale | None:
        """a / b, if it is a number. For comparisons, a positive ratio between what they compare with 0."""
        if a is b:
            return UNIT
        if a.name != b.name or len(a.arguments) != len(b.arguments) or not self._are_equal(a.index, b.index, case):
            return None
        case = case._replace(is_exact=case.is_exact or a.jumps)
        orders = itertools.permutations(b.arguments) if a.name == forms.MAX else [b.arguments]
        for arguments in orders:
            for ratio in _likely_ratios(a, arguments):
                theirs = (scaled(each, ratio) for each in arguments)
                if all(self.holds(own, other, case) for own, other in zip(a.arguments, theirs, strict=True)):
                    return ratio
        return None

    def _are_equal(self, a: Sequence[Dim], b: Sequence[Dim], case: Case) -> bool:
        differs = any_of(negation(self._indices.equal(x, y)) for x, y in zip(a, b, strict=True))
        return self.is_impossible(case, differs)

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise UndecidedError("there are too many cases")


def _outline(term: Term) -> Hashable:
    """What terms must have in common to be alike."""
    return tuple(sorted((atom.name, exponent) for atom, exponent in term.unknown()))


def _free_conditions(reals: Arithmetic, term: Term) -> Iterator[Symbol]:
    """Those of its guards, but for the ones within a sum of weights."""
    return (condition for condition, _ in term.guards if reals.indices.names(condition).isdisjoint(term.bound))


def _are_on_both_sides(entries: Iterable[_Entry]) -> bool:
    """What may be undefined does not cancel within one side."""
    return len({is_new for _, is_new in entries}) == 2


def _likely_ratios(atom: Atom, others: Sequence[Form]) -> list[Scale]:
    """A number can be taken out of a bracket, and a positive one out of a maximum or a comparison with 0."""
    ratios = {Fraction(1): UNIT}
    for own, theirs in zip(atom.arguments, others, strict=True) if atom.name in forms.HOMOGENEOUS else ():
        # A term of inputs tells the ratio. So may a number, where that term has a factor of its own inside.
        first = next((term for term in own if term.unknown()), None)
        for a, b in itertools.product((term for term in own if term is first or not term.factors), theirs):
            if _outline(a) == _outline(b) and a.scale.value and b.scale.value:
                value = a.scale.value / b.scale.value
                ratios.setdefault(value, Scale(value, a.scale.error + b.scale.error))
    return [ratio for ratio in ratios.values() if ratio.value > 0 or atom.name == forms.BRACKET]
