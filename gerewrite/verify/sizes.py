"""Chooses sizes for a region's symbolic dims."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Symbol, bounds_of, conditions_on, substitute, terms_of
from gerewrite.ops.algebra import Demand

Sizes = dict[Symbol, int]
# Distinct sizes. The later rows are for regions that the first does not fit: kernels, strides, reshapes.
_ROWS = ((3, 5, 2, 7, 4, 6), (17, 19, 23, 18, 21, 22), (24, 48, 72, 96), (6,), (64, 128, 192), (256,))
# Each of this many symbols is tried at its least size, at 1, and beyond the bound of a slice.
_MAX_VARIED = 8
MAX_BOUND = 8192


def atoms_of(facts: Sequence[Facts]) -> list[Symbol]:
    """The plain symbols in some types and elements, in the order in which they are met."""
    return list(dict.fromkeys(atom for symbol in _symbols(facts) for atom in sorted(symbol.atoms(), key=str)))


def _symbols(facts: Sequence[Facts]) -> list[Symbol]:
    return [dim for each in facts for dim in (*(each.shape or ()), *(each.data or ())) if isinstance(dim, Symbol)]


class SizeChooser:
    """Distinct symbols get distinct sizes, unless an operator needs them equal."""

    def __init__(self, facts: Sequence[Facts], demands: Iterable[Demand]) -> None:
        self._dims = [dim for each in facts for dim in each.shape or () if isinstance(dim, Symbol)]
        symbols, self.atoms = _symbols(facts), atoms_of(facts)
        inner = [Facts(None, (each.shape or ())[1:], each.data) for each in facts]
        self._batches = set(self.atoms) - set(atoms_of(inner)) if atoms_of(inner) else set()
        self._elements = [dim for each in facts for dim in each.data or () if isinstance(dim, Symbol)]
        known = set(self.atoms)
        self._conditions = [each for atom in self.atoms for each in conditions_on(atom) if each.atoms() <= known]
        self._demands = [*demands, *(Demand(a, b, True) for name, a, b in _calls(symbols) if name == "broadcast")]
        self._numbers = sorted({dim for each in facts for dim in each.shape or () if isinstance(dim, int) and dim > 1})
        self.bounds = {dim for name, *pair in _calls(symbols) if name == "min" for dim in pair if isinstance(dim, int)}

    def candidates(self) -> Iterator[Sizes]:
        """Sizes to try in turn, until the original runs on one."""
        rows = [*_ROWS, *((size,) for size in (2, 4, *self._numbers[:4], 1))] if self.atoms else _ROWS[:1]
        options = (self._from_row(row, keeps_batch_small) for row in rows for keeps_batch_small in (True, False))
        allowed = self._distinct(self._solve(sizes, set()) for sizes in options)
        # An image smaller than a patch gives one token, and attention over one token shows nothing.
        postponed = []
        for sizes in allowed:
            if all(substitute(dim, sizes) > 1 for dim in self._dims if not dim.is_plain):
                yield sizes
            else:
                postponed.append(sizes)
        yield from postponed

    def _from_row(self, row: Sequence[int], keeps_batch_small: bool) -> Sizes:
        """The larger rows are there for kernels and strides, so a size that only counts images need not grow."""
        sizes = {}
        for atom, size, small in zip(self.atoms, itertools.cycle(row), itertools.cycle(_ROWS[0])):
            if keeps_batch_small and atom in self._batches:
                size = min(size, small)
            least, most = bounds_of(atom)
            sizes[atom] = min(size if size >= least else least + size, most)
        return sizes

    def variations(self, sizes: Sizes) -> Iterator[Sizes]:
        """Sizes that a rewrite is likely to get wrong: 1, beyond the bound of a slice, and the least, such as 0."""
        varied = self.atoms[:_MAX_VARIED]
        changes = [{atom: 1} for atom in varied]
        if beyond := max((bound + 1 for bound in self.bounds if bound < MAX_BOUND), default=0):
            changes += [{atom: beyond} for atom in varied if sizes[atom] < beyond]
        least = {atom: max(bounds_of(atom).least, 0) for atom in self.atoms}
        changes += [{atom: least[atom]} for atom in varied]
        changes.append(least)
        tried = (self._solve({**sizes, **change}, set(change)) for change in changes)
        yield from (each for each in self._distinct(tried) if each != sizes)

    def with_each_at(self, sizes: Sizes, atoms: Iterable[Symbol], size: int) -> Iterator[Sizes]:
        """Sizes in which one of `atoms` after the other has this size. The rest are as small as can be but for 0."""
        small = {atom: min(max(bounds_of(atom).least, 1), sizes[atom]) for atom in self.atoms}
        for atom in atoms:
            if atom in sizes:
                # The rest may be as they are for a reason, such as a kernel that has to fit.
                options = (self._solve({**rest, atom: size}, {atom}) for rest in (small, sizes))
                yield from self._distinct(options)

    def _distinct(self, options: Iterable[Sizes]) -> Iterator[Sizes]:
        seen: list[Sizes] = []
        for sizes in options:
            if sizes not in seen and self.allows(sizes):
                seen.append(sizes)
                yield sizes

    def allows(self, sizes: Sizes) -> bool:
        """Whether they meet the assumptions, and make no dim negative."""
        if not all(bounds_of(atom).least <= sizes[atom] <= bounds_of(atom).most for atom in self.atoms):
            return False
        try:
            for element in self._elements:
                substitute(element, sizes)
            return all(substitute(dim, sizes) >= 0 for dim in (*self._dims, *self._conditions))
        except ZeroDivisionError:
            return False

    def _solve(self, sizes: Sizes, fixed: set[Symbol]) -> Sizes:
        """Meet each demand by changing a plain symbol in it, where there is one."""
        for _ in range(3):
            for left, right, broadcast, _ in self._demands:
                try:
                    a, b = substitute(left, sizes), substitute(right, sizes)
                except (KeyError, ZeroDivisionError):
                    continue
                if a == b or (broadcast and 1 in (a, b)):
                    continue
                for dim, size in ((right, a), (left, b)):
                    if isinstance(dim, Symbol) and dim in sizes and dim not in fixed:
                        sizes[dim] = size
                        fixed = fixed | {dim} if isinstance(left, int) or isinstance(right, int) else fixed
                        break
                else:
                    _shift_one(sizes, left - right, a - b, fixed)
        return sizes


def _shift_one(sizes: Sizes, difference: Dim, excess: int, fixed: set[Symbol]) -> None:
    """Make a difference of sums 0 by changing one of its terms. A size without a name is the likeliest to follow."""
    terms = [(factors[0], scale) for factors, scale in terms_of(difference).items() if len(factors) == 1]
    for atom, scale in sorted(terms, key=lambda term: not term[0].is_unknown):
        if atom in sizes and atom not in fixed and abs(scale) == 1 and sizes[atom] - excess * scale > 0:
            sizes[atom] -= excess * scale
            return


def _calls(dims: Iterable[Dim]) -> Iterator[tuple[str, Dim, Dim]]:
    stack = list(dims)
    while stack:
        if isinstance(dim := stack.pop(), Symbol):
            if dim.call is not None:
                yield dim.call
                stack += dim.call[1:]
            stack += [factor for factors in dim.terms or () for factor in factors]
