"""Integers: sizes, indices and the elements of integer tensors.

Each is a `Dim`: a Python int, or a polynomial with known bounds. Most questions about shapes are
settled by comparing those, without z3. Whatever is no polynomial, such as a choice or an element of
an input, is a plain symbol that stands for a term of z3's.
"""

from __future__ import annotations

from collections.abc import Iterable

import z3

from gerewrite.analysis.input_bounds import range_of
from gerewrite.ir import dims
from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Bounds, Dim, Symbol, as_call, as_polynomial, bounds_of, terms_of
from gerewrite.verify.solver.logic import Logic, Term, Truth, all_of

_MAX_QUOTIENT_TERMS = 32


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives the dividend when it is multiplied by the divisor, if there is one."""

    def leading(polynomial: Dim) -> Dim:
        terms = terms_of(polynomial)
        factors = max(terms, key=lambda factors: (len(factors), sorted(map(str, factors), reverse=True)))
        return dims.product(factors) * terms[factors]

    quotient: Dim = 0
    for _ in range(_MAX_QUOTIENT_TERMS):
        if dividend == 0 or divisor == 0:
            break
        step = dims.floor_divide(leading(dividend), leading(divisor))
        if step * leading(divisor) != leading(dividend):
            break
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient if dividend == 0 and divisor != 0 else None


class Integers:
    """Arithmetic is exact. `wrap` makes a machine integer of a result."""

    def __init__(self, logic: Logic) -> None:
        self._logic = logic
        self.sort = z3.IntSort(logic.context)
        self._terms: dict[Dim, Term] = {}
        self._symbols: dict[int, Symbol] = {}
        # The region's own symbols, renamed in the order in which they are met. The names of unknown
        # dims differ from run to run, and z3's search must not.
        self.sizes: dict[Symbol, Symbol] = {}
        # For each result that may not fit its type, that it does: for the original's arithmetic, which a sample must
        # not overflow; and for casts and the replacement's arithmetic, where an overflow may be the fault.
        self.no_overflow: list[Truth] = []
        self.usually_fit: list[Truth] = []
        self.has_product_of_sizes = False

    def size(self, dim: Dim) -> Dim:
        """A dim of the region's."""
        if not isinstance(dim, Symbol):
            return dim
        for atom in sorted(dim.atoms(), key=str):
            if atom not in self.sizes:
                self.sizes[atom] = self.variable(f"size{len(self.sizes)}", bounds_of(atom))
        return dims.replace_atoms(dim, self.sizes)

    def variable(self, name: str, bounds: Bounds) -> Symbol:
        """Any number within the bounds."""
        symbol = dims.atom(name, bounds)
        self._terms[symbol] = self._bounded(z3.Int(name, self._logic.context), bounds, is_new=True)
        return symbol

    def unknown(self, name: str, arguments: Iterable[Term], bounds: Bounds) -> Dim:
        """Some function of the arguments, with a result within the bounds."""
        term = self._logic.function(name, arguments, self.sort)
        if term.get_id() not in self._symbols:
            self._bounded(term, bounds, is_new=True)
        return self.define(term, bounds)

    def define(self, term: Term, bounds: Bounds) -> Dim:
        """The symbol for a term that is known to lie within the bounds."""
        if bounds.least == bounds.most:
            return bounds.least
        key = term.get_id()
        if key not in self._symbols:
            symbol = dims.atom(f"term{len(self._symbols)}", bounds)
            self._symbols[key] = symbol
            self._terms[symbol] = term
        return self._symbols[key]

    def term(self, number: Dim) -> Term:
        """A number for z3."""
        if number not in self._terms:
            self._terms[number] = self._new_term(number)
        return self._terms[number]

    def equal(self, a: Dim, b: Dim) -> Truth:
        """a == b."""
        if a == b:
            return True
        least, most = bounds_of(a - b)
        return False if least > 0 or most < 0 else self.term(a) == self.term(b)

    def less(self, a: Dim, b: Dim) -> Truth:
        """a < b."""
        least, most = bounds_of(a - b)
        if most < 0 or least >= 0:
            return most < 0
        return self.term(a) < self.term(b)

    def within(self, number: Dim, start: Dim, stop: Dim) -> Truth:
        """start <= number < stop."""
        return all_of([self.less(start - 1, number), self.less(number, stop)])

    def choose(self, condition: Truth, then: Dim, otherwise: Dim) -> Dim:
        """`then` where the condition holds, and `otherwise` elsewhere."""
        if condition is True or then == otherwise:
            return then
        if condition is False:
            return otherwise
        a, b = bounds_of(then), bounds_of(otherwise)
        term = z3.If(condition, self.term(then), self.term(otherwise))
        return self.define(term, Bounds(min(a.least, b.least), max(a.most, b.most)))

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """The smaller."""
        if self.less(b, a) is False:
            return a
        return b if self.less(a, b) is False else dims.opaque("min", a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        """The larger."""
        if self.less(a, b) is False:
            return a
        return b if self.less(b, a) is False else dims.opaque("max", a, b)

    def multiply(self, a: Dim, b: Dim) -> Dim:
        """a * b."""
        if not isinstance(a, Symbol) or not isinstance(b, Symbol):
            return a * b
        # Only a product of sizes becomes a polynomial, since `dims.fits` takes each for one.
        if (a.atoms() | b.atoms()) <= set(self.sizes.values()):
            return a * b
        corners = [x * y for x in bounds_of(a) for y in bounds_of(b)]
        first, second = sorted((a, b), key=str)
        return self.define(self.term(first) * self.term(second), Bounds(min(corners), max(corners)))

    def product(self, numbers: Iterable[Dim]) -> Dim:
        """All multiplied."""
        total: Dim = 1
        for number in numbers:
            total = self.multiply(total, number)
        return total

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        """a // b, as in Python. Where b is 0 the result means nothing."""
        if b == 0:
            return 0
        if isinstance(b, Symbol) and bounds_of(b).least <= 0:
            # What cancels in a polynomial, and the bounds of a quotient, hold only for a positive divisor.
            reach = max(map(abs, bounds_of(a)))
            return self.define(self._floor_quotient(self.term(a), self.term(b)), Bounds(-reach, reach))
        if isinstance(b, int) and b < 0:
            return dims.floor_divide(-a, -b)
        return dims.floor_divide(a, b)

    def truncated_divide(self, a: Dim, b: Dim) -> Dim:
        """a / b, as in C."""
        is_negative = self.less(a, 0)
        divisor_is_negative = self.less(b, 0)
        quotient = self.floor_divide(self.choose(is_negative, -a, a), self.choose(divisor_is_negative, -b, b))
        signed = self.choose(is_negative, -quotient, quotient)
        return self.choose(divisor_is_negative, -signed, signed)

    def modulo(self, a: Dim, b: Dim) -> Dim:
        """a % b, as in Python."""
        if isinstance(a, Symbol) and isinstance(b, int) and b > 0:
            return self.define(self.term(a) % b, Bounds(0, b - 1))
        return a - self.multiply(self.floor_divide(a, b), b)

    def wrap(self, number: Dim, dtype: DType, *, must_fit: bool) -> Dim:
        """The number as the type holds it: modulo 2 to the number of its bits."""
        least, most = range_of(dtype)
        fits = dims.fits(number, Bounds(least, most)) or self.within(number, least, most + 1)
        if fits is True:
            return number
        if not isinstance(number, Symbol):
            return (number - least) % (most - least + 1) + least
        (self.no_overflow if must_fit else self.usually_fit).append(fits)
        term = self.term(number)
        return self.define(z3.If(fits, term, (term - least) % (most - least + 1) + least), Bounds(least, most))

    def _bounded(self, term: Term, bounds: Bounds, *, is_new: bool = False) -> Term:
        is_range = is_new and bounds.least <= bounds.most
        self._logic.assume(z3.And(term >= bounds.least, term <= bounds.most), is_range=is_range)
        return term

    def _new_term(self, number: Dim) -> Term:
        if not isinstance(number, Symbol):
            return z3.IntVal(number, self._logic.context)
        if (terms := as_polynomial(number)) is not None:
            return z3.Sum([self._product_term(factors, scale) for factors, scale in terms.items()])
        if (call := as_call(number)) is None:
            # An expression that grew too long, of which only the bounds are left.
            return self._bounded(z3.Int(f"long{len(self._terms)}", self._logic.context), bounds_of(number))
        function, a, b = call[0], *map(self.term, call[1:])
        if function == "floordiv":
            return a / b if bounds_of(call[2]).least > 0 else self._floor_quotient(a, b)
        takes_first = {"min": a <= b, "max": a >= b, "broadcast": a != 1, "nonzero": a != 0}[function]
        chosen = z3.If(takes_first, a, b)
        # That the other two give a size, which is not negative, follows from no formula.
        return chosen if function in ("min", "max") else self._bounded(chosen, bounds_of(number))

    def _product_term(self, factors: tuple[Symbol, ...], scale: int) -> Term:
        self.has_product_of_sizes |= len(factors) > 1
        terms = [self.term(factor) for factor in factors]
        if scale != 1 or not terms:
            terms.append(self.term(scale))
        return terms[0] if len(terms) == 1 else z3.Product(terms)

    @staticmethod
    def _floor_quotient(a: Term, b: Term) -> Term:
        """z3's division rounds down only for a positive divisor, and by 0 it gives any number at all."""
        return z3.If(b == 0, 0, z3.If(b > 0, a / b, -a / -b))
