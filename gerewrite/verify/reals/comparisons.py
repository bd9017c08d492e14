"""Comparisons of real numbers, as conditions that z3 can combine but not look into."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import z3

from gerewrite.ir.dims import Symbol
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.arithmetic import Arithmetic, alone, negated
from gerewrite.verify.reals.forms import Atom, Form, Sign
from gerewrite.verify.reals.functions import unmasked
from gerewrite.verify.solver import logic
from gerewrite.verify.solver.logic import Logic, Truth, UndecidedError, all_of, negation


class Comparison(NamedTuple):
    """A condition for z3, and an atom that says which form it compares with 0."""

    truth: logic.Term
    atom: Atom


class Comparisons:
    """Each is a function of the index variables that it depends on."""

    def __init__(self, reals: Arithmetic, conversation: Logic) -> None:
        self._reals = reals
        self._logic = conversation
        self._atoms: dict[str, Atom] = {}

    def less(self, a: Form, b: Form) -> Truth:
        """a < b."""
        difference = self._reals.subtract(b, a)
        if not any(term.is_infinite for term in difference):
            return self._is_positive(difference)
        # An infinity on the larger side makes it true, and one on the smaller side false.
        is_true = all(term.scale.value > 0 for term in difference if term.is_infinite)
        finite, is_infinite = unmasked(self._reals, negated(difference) if is_true else difference)
        _require_defined(finite)
        if is_true:
            return negation(all_of([negation(is_infinite), negation(self._is_positive(negated(finite)))]))
        return all_of([negation(is_infinite), self._is_positive(finite)])

    def at_most(self, a: Form, b: Form) -> Truth:
        """a <= b. That is the opposite of b < a only for numbers."""
        _require_defined(a + b)
        return negation(self.less(b, a))

    def equal(self, a: Form, b: Form) -> Truth:
        """a == b."""
        for own, other in ((a, b), (b, a)):
            if any(term.is_infinite for term in other) and unmasked(self._reals, other)[1] is True:
                _require_defined(own)
                return unmasked(self._reals, own)[1]
        return all_of([self.at_most(a, b), self.at_most(b, a)])

    def is_nan(self, form: Form) -> Truth:
        """Never, of a real number."""
        _require_defined(unmasked(self._reals, form)[0])
        return False

    def within(self, condition: Symbol) -> Iterator[Comparison]:
        """Those that a condition is made of."""
        yield from filter(None, map(self.of_truth, self._reals.indices.unknowns(condition)))

    def of_truth(self, truth: logic.Term) -> Comparison | None:
        """The comparison that a term of z3's is, at the indices that it has there."""
        indices = self._reals.indices
        if (atom := self._atoms.get(truth.decl().name())) is None:
            return None
        variables = (indices.symbols[name] for name in sorted(atom.variables))
        values = dict(zip(variables, map(indices.from_term, truth.children()), strict=True))
        (term,) = self._reals.instance(alone(atom), values)
        return Comparison(truth, term.factors[0][0])

    def _is_positive(self, form: Form) -> Truth:
        signs = self._reals.signs(form)
        if forms.is_total(form) and (Sign.POSITIVE not in signs or signs is Sign.POSITIVE):
            return signs is Sign.POSITIVE
        indices = self._reals.indices
        atom = self._reals.function(forms.IS_POSITIVE, form, jumps=True)
        self._atoms[name := f"comparison{atom.number}"] = atom
        arguments = [indices.term(indices.symbols[each]) for each in sorted(atom.variables)]
        return self._logic.function(name, arguments, z3.BoolSort(self._logic.context))


def _require_defined(form: Form) -> None:
    if not all(term.is_total or term.is_infinite for term in form):
        raise UndecidedError("what may be NaN is compared")
