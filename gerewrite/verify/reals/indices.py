"""Index variables, in the solver's algebra of integers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import z3

from gerewrite.ir import dims
from gerewrite.ir.dims import Bounds, Dim, Symbol, bounds_of, lower_bound, terms_of
from gerewrite.verify.reals.forms import Guard
from gerewrite.verify.solver import logic
from gerewrite.verify.solver.integers import Integers, exact_quotient
from gerewrite.verify.solver.logic import Logic, Truth, UndecidedError, all_of

Result = TypeVar("Result")
# The bounds of a number of which nothing is known.
UNBOUNDED = Bounds(-(2**80), 2**80)


class _SplitError(Exception):
    """A variable is divided by a factor of its length. Written as two digits, it would need no division."""

    def __init__(self, variable: Symbol, lengths: tuple[Dim, Dim]) -> None:
        self.variable = variable
        self.lengths = lengths


class Indices(Integers):
    """The variable of a sum, or of an axis of the result, runs from 0 to its length."""

    def __init__(self, conversation: Logic) -> None:
        super().__init__(conversation)
        self.lengths: dict[Symbol, Dim] = {}
        # The values of each variable that has a fixed number of them.
        self.ranges: dict[str, range] = {}
        # Each variable by its name.
        self.symbols: dict[str, Symbol] = {}
        self._names: dict[Dim, frozenset[str]] = {}
        self._parts: dict[int, list[logic.Term]] = {}

    def fresh(self, length: Dim | None = None) -> Symbol:
        """A new variable. Without a length it is any integer."""
        bounds = UNBOUNDED if length is None else Bounds(0, max(bounds_of(length).most - 1, 0))
        variable = dims.atom(f"i{len(self.symbols)}", bounds)
        self.symbols[variable] = variable
        self._terms[variable] = z3.Int(variable, self._logic.context)
        if length is not None:
            self.lengths[variable] = length
        if isinstance(length, int):
            self.ranges[variable] = range(length)
        return variable

    def over(self, lengths: Sequence[Dim], body: Callable[..., Result]) -> tuple[list[Symbol], Result]:
        """Call `body` with a generic index for each length. Returns the variables that those are made of."""
        digits = [[] if length == 1 else [self.fresh(length)] for length in lengths]
        while True:
            try:
                return list(itertools.chain(*digits)), body(*map(self._number_of, digits))
            except _SplitError as split:
                axis = next((axis for axis in digits if split.variable in axis), None)
                if axis is None:
                    raise
                place = axis.index(split.variable)
                axis[place : place + 1] = map(self.fresh, split.lengths)

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        """Undoes the merging of axes without a division, which z3 is bad at, and which hides what a sum runs over."""
        if b == 0 or self.variables(b) or not self.variables(a):
            return super().floor_divide(a, b)
        by_variables: dict[frozenset[str], Dim] = {}
        for part in summands(a):
            by_variables[self.variables(part)] = by_variables.get(self.variables(part), 0) + part
        quotient: Dim = 0
        for part in by_variables.values():
            if isinstance(part, int) and isinstance(b, int):
                quotient += part // b
            else:
                quotient += exact_quotient(part, b) or 0
        rest = a - quotient * b
        if lower_bound(rest) >= 0 and lower_bound(b - self._at_most(rest)) > 0:
            return quotient
        for variable in sorted(self.variables(rest)):
            self._split_if_it_helps(self.symbols[variable], rest, b)
        return quotient + super().floor_divide(rest, b)

    def modulo(self, a: Dim, b: Dim) -> Dim:
        """A polynomial, so that it cancels when the axes are merged again."""
        return a - self.floor_divide(a, b) * b if self.variables(a) and not self.variables(b) else super().modulo(a, b)

    def is_in_range(self, variable: Symbol) -> Truth:
        """Its bounds are not told to z3, since what it stands for may be counted from elsewhere."""
        term = self.term(variable)
        return all_of([term >= 0, term < self.term(self.lengths[variable])])

    def is_positive(self, size: Dim) -> bool:
        """Whether that is certain."""
        return not self.variables(size) and self._logic.resolve(self.less(0, size)) is True

    def stride(self, index: Dim, variable: Symbol) -> Dim | None:
        """By how much an index grows with a variable. None unless it is linear in it."""
        stride = exact_quotient(sum(part for part in summands(index) if variable in self.names(part)), variable)
        return None if stride is None or self.variables(stride) else stride

    def guards(self, truth: Truth) -> tuple[Guard, ...]:
        """A truth as the guards of a term: one, or none if it always holds."""
        if truth is True:
            return ()
        formula, holds = self._logic.term(truth), True
        while z3.is_not(formula):
            formula, holds = formula.arg(0), not holds
        condition = self.define(formula, Bounds(0, 1))
        assert isinstance(condition, Symbol)
        return (Guard(condition, holds),)

    def truth(self, guards: Iterable[Guard]) -> Truth:
        """That all these hold."""
        return all_of(self.term(condition) if holds else z3.Not(self.term(condition)) for condition, holds in guards)

    def from_term(self, term: logic.Term) -> Dim:
        """The opposite of `term`."""
        return self.symbols.get(term.decl().name()) or self.define(term, UNBOUNDED)

    def names(self, number: Dim) -> frozenset[str]:
        """All the variables, sizes and tensors that a number or a condition depends on."""
        if not isinstance(number, Symbol):
            return frozenset()
        if number not in self._names:
            if number.is_plain:
                names = frozenset(part.decl().name() for part in self.unknowns(number))
            else:
                names = frozenset[str]().union(*map(self.names, number.atoms()))
            if any(name.startswith("long") for name in names):
                raise UndecidedError("an index has grown too long to tell what it depends on")
            self._names[number] = names
        return self._names[number]

    def variables(self, number: Dim) -> frozenset[str]:
        """The variables among its `names`."""
        return frozenset(self.symbols.keys() & self.names(number))

    def unknowns(self, symbol: Symbol) -> list[logic.Term]:
        """The parts of a symbol's term that z3 does not interpret."""
        return self._unknowns_in(self.term(symbol))

    def substituted(self, number: Dim, values: Mapping[Symbol, Dim]) -> Dim:
        """With other numbers in the place of some variables."""
        if not isinstance(number, Symbol) or self.names(number).isdisjoint(values):
            return number
        replacements = dict(values)
        for atom in sorted(number.atoms() - values.keys(), key=str):
            if pairs := [(self.term(old), self.term(new)) for old, new in values.items() if old in self.names(atom)]:
                replacements[atom] = self.define(z3.substitute(self.term(atom), *pairs), UNBOUNDED)
        return dims.replace_atoms(number, replacements)

    def _unknowns_in(self, term: logic.Term) -> list[logic.Term]:
        # The terms that `define` holds keep their parts alive, so no id is given out twice.
        key = term.get_id()
        if key not in self._parts:
            found = {each.get_id(): each for child in term.children() for each in self._unknowns_in(child)}
            if term.decl().kind() == z3.Z3_OP_UNINTERPRETED:
                found[key] = term
            self._parts[key] = list(found.values())
        return self._parts[key]

    def _number_of(self, digits: Sequence[Symbol]) -> Dim:
        number: Dim = 0
        for digit in digits:
            number = number * self.lengths[digit] + digit
        return number

    def _at_most(self, number: Dim) -> Dim:
        """A bound on a number, in which variables have their last values."""
        total: Dim = 0
        for factors, scale in terms_of(number).items():
            grows = scale > 0 and all(lower_bound(each) >= 0 for each in factors)
            largest = (self.lengths[each] - 1 if grows and each in self.lengths else each for each in factors)
            total += dims.product(largest) * scale
        return total

    def _split_if_it_helps(self, variable: Symbol, dividend: Dim, divisor: Dim) -> None:
        stride = self.stride(dividend, variable)
        low = exact_quotient(divisor, stride) if stride else None
        high = exact_quotient(self.lengths[variable], low) if low and lower_bound(low) >= 0 else None
        if low and high and 1 not in (low, high):
            raise _SplitError(variable, (high, low))


def summands(number: Dim) -> Iterator[Dim]:
    """The terms of a polynomial."""
    return (dims.product(factors) * scale for factors, scale in terms_of(number).items())
