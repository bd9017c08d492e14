"""Compares the weights of two sides as arrays, element by element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.evaluation import Grid
from gerewrite.verify.reals.forms import Atom, Guard, Term
from gerewrite.verify.reals.indices import Indices
from gerewrite.verify.solver.logic import UndecidedError

# So many elements are compared at a time, with the variables of guards, and in all.
_SLAB, _MAX_GUARDED, _MAX_POINTS = 1 << 18, 1 << 23, 1 << 30
# What the comparison itself may lose, in float64.
_OWN_ERROR = 8 * forms.rounding_of(np.dtype(np.float64))


def scales_cancel(terms: Sequence[Term], *, is_exact: bool) -> bool:
    """Whether the scales of some terms add up to 0, to the rounding of their constants."""
    slack = sum(abs(term.scale.value) * (0 if is_exact else _OWN_ERROR + term.scale.error) for term in terms)
    return abs(sum((term.scale.value for term in terms), Fraction(0))) <= slack


def factor_by_factor(terms: Sequence[Term], *, is_exact: bool) -> list[list[Term]]:
    """Where two products of weights are to cancel, pairs of their factors that would be enough to compare.

    A gated layer multiplies two matrices along different indices. All their products would be the width cubed.
    """
    if len(terms) != 2 or any(term.guards or term.bound for term in terms):
        return []
    first, second = ({(atom.variables, power): (atom, power) for atom, power in term.factors} for term in terms)
    are_apart = len(first) == len(terms[0].factors) == len(terms[1].factors) > 1
    if not are_apart or first.keys() != second.keys() or not scales_cancel(terms, is_exact=is_exact):
        return []
    minus_one = forms.UNIT._replace(value=Fraction(-1))
    return [[Term(forms.UNIT, (first[key],)), Term(minus_one, (second[key],))] for key in first]


class Equation:
    """That some terms of weights add up to 0 wherever the guards hold. It can be checked on the weights of any site.

    An index that the weights do not settle, such as a token's id, may be any row of its table.
    """

    def __init__(
        self,
        indices: Indices,
        terms: Sequence[Term],
        guards: Sequence[Guard],
        arrays: Mapping[str, Array],
        are_equal: Callable[[Dim, Dim], bool],
        *,
        is_exact: bool,
    ) -> None:
        self._indices = indices
        self._terms = terms
        self._guards = guards
        self._is_exact = is_exact
        tables = sorted(_certainly_read(terms, arrays), key=lambda atom: -arrays[atom.name].size)
        self._least = 0.0 if is_exact else max((_underflow(term, arrays) for term in terms), default=0.0)
        rows: dict[Dim, range] = {}
        self._aliases: dict[Dim, Dim] = {}
        reads = [read for atom in tables for read in zip(atom.index, arrays[atom.name].shape, strict=True)]
        for place, size in sorted(reads, key=lambda read: len(str(read[0]))):
            if not indices.names(place) <= {*indices.ranges, *arrays, *rows}:
                row = self._aliases[place] = next((each for each in rows if are_equal(each, place)), place)
                rows[row] = rows.get(row, range(size))[:size]
        # In the order of the largest table, so that a slab of the grid is one piece of its memory.
        places = [*(place for atom in tables for place in reversed(atom.index)), *_places(terms)]
        bound = {variable for term in _nested(terms) for variable in term.bound}
        self._axes: dict[Dim, range] = {}
        for place in places:
            row = self._aliases.get(place, place)
            self._axes |= {row: rows[row]} if row in rows else self._ranges(indices.variables(place) - bound)
        if (
            any(indices.variables(row) & bound for row in rows)
            or math.prod(map(len, self._axes.values())) > _MAX_POINTS
        ):
            raise UndecidedError("a coefficient cannot be listed")

    def failure(self, arrays: Mapping[str, Array]) -> dict[Dim, int] | None:
        """A point at which it does not hold. Raises `UndecidedError` if it cannot be computed."""
        for axes in self._slabs():
            grid = Grid(self._indices, arrays, axes, self._aliases)
            total, allowed = np.zeros(()), np.full((), self._least)
            with np.errstate(all="ignore"):
                for term in self._terms:
                    value, size = grid.term(term)
                    total = total + value
                    allowed = allowed + size * (0 if self._is_exact else _OWN_ERROR + term.error)
                is_wrong = ~((abs(total) <= allowed) & np.isfinite(allowed))
                if is_wrong.any() and (point := self._point_that_counts(grid, is_wrong)) is not None:
                    return point
        return None

    def _slabs(self) -> Iterator[Mapping[Dim, range]]:
        if not self._axes:
            yield {}
            return
        *others, (cut, values) = self._axes.items()
        step = max(_SLAB // max(math.prod(len(each) for _, each in others), 1), 1)
        yield from ({**self._axes, cut: values[start : start + step]} for start in range(0, len(values), step))

    def _point_that_counts(self, grid: Grid, is_wrong: Array) -> dict[Dim, int] | None:
        """A guard that cannot be computed is left out, which only asks for more."""
        for guard in self._guards:
            added = self._ranges(self._indices.variables(guard.condition) - grid.axes.keys())
            if added and math.prod(map(len, (*grid.axes.values(), *added.values()))) > _MAX_GUARDED:
                continue
            wider = grid.extended(added)
            try:
                is_wrong, grid = is_wrong & wider.holds(guard), wider
            except UndecidedError:
                continue
        if not is_wrong.any():
            return None
        place = np.unravel_index(np.argmax(is_wrong), is_wrong.shape)[::-1]
        steps = zip(grid.axes.items(), place, is_wrong.shape[::-1], strict=False)
        return {number: values[step] for (number, values), step, size in steps if size == len(values)}

    def _ranges(self, variables: Iterable[str]) -> dict[Dim, range]:
        indices = self._indices
        return {indices.symbols[name]: indices.ranges[name] for name in sorted(variables) if name in indices.ranges}


def _underflow(term: Term, arrays: Mapping[str, Array]) -> float:
    """What a term that is one weight may have lost, since a tiny weight is rounded to a multiple of the least float."""
    if len(term.factors) != 1:
        return 0.0
    ((atom, power),) = term.factors
    if power != 1 or atom.name not in arrays or atom.error < forms.rounding_of(arrays[atom.name].dtype):
        return 0.0
    return float(abs(term.scale.value)) * float(np.finfo(arrays[atom.name].dtype).smallest_subnormal)


def _certainly_read(terms: Iterable[Term], arrays: Mapping[str, Array]) -> Iterator[Atom]:
    """The elements of weights that stand under no guard of their own, and so lie within their arrays."""
    for term in terms:
        for atom, _ in () if term.guards else term.factors:
            if atom.name in arrays:
                yield atom
            yield from _certainly_read(itertools.chain(*atom.arguments), arrays)


def _nested(terms: Iterable[Term]) -> Iterator[Term]:
    for term in terms:
        yield term
        for atom, _ in term.factors:
            yield from _nested(itertools.chain(*atom.arguments))


def _places(terms: Iterable[Term]) -> Iterator[Dim]:
    """Every index and every condition."""
    for term in _nested(terms):
        yield from (condition for condition, _ in term.guards)
        yield from (place for atom, _ in term.factors for place in atom.index)
