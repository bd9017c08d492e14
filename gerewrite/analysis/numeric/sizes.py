"""Chooses sizes for a region's symbolic dims."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Symbol, substitute
from gerewrite.ops.algebra import Demand

Sizes = dict[Symbol, int]
# Distinct sizes. The later rows are for regions that the first does not fit: kernels, strides, reshapes.
_ROWS = ((3, 5, 2, 7, 4, 6), (17, 19, 23, 18, 21, 22), (24, 48, 72, 96), (64, 128, 192), (256,))
_MAX_ONES = 4
MAX_BOUND = 8192


class SizeChooser:
    """Distinct symbols get distinct sizes, unless an operator needs them equal."""

    def __init__(self, facts: Sequence[Facts], demands: Iterable[Demand]) -> None:
        self._dims = [dim for each in facts for dim in each.shape or () if isinstance(dim, Symbol)]
        symbols = [*self._dims, *(dim for each in facts for dim in each.data or () if isinstance(dim, Symbol))]
        self.atoms = list(dict.fromkeys(atom for symbol in symbols for atom in sorted(symbol.atoms(), key=str)))
        self._demands = [*demands, *(Demand(a, b, True) for name, a, b in _calls(symbols) if name == "broadcast")]
        self._numbers = sorted({dim for each in facts for dim in each.shape or () if isinstance(dim, int) and dim > 1})
        self.bounds = {dim for name, *pair in _calls(symbols) if name == "min" for dim in pair if isinstance(dim, int)}

    def candidates(self) -> Iterator[Sizes]:
        """Sizes to try in turn, until the original runs on one."""
        rows = [*_ROWS, *((size,) for size in (2, 4, *self._numbers[:4], 1))] if self.atoms else _ROWS[:1]
        yield from self._distinct(self._solve(dict(zip(self.atoms, itertools.cycle(row))), set()) for row in rows)

    def variations(self, sizes: Sizes) -> Iterator[Sizes]:
        """Sizes that a rewrite is likely to get wrong: 1, and beyond the bound of a slice."""
        changes = [{atom: 1} for atom in self.atoms[:_MAX_ONES]]
        if beyond := max((bound + 1 for bound in self.bounds if bound < MAX_BOUND), default=0):
            changes += [{atom: beyond} for atom in self.atoms[:_MAX_ONES] if sizes[atom] < beyond]
        tried = (self._solve({**sizes, **change}, set(change)) for change in changes)
        yield from (each for each in self._distinct(tried) if each != sizes)

    def _distinct(self, options: Iterable[Sizes]) -> Iterator[Sizes]:
        seen: list[Sizes] = []
        for sizes in options:
            try:
                if sizes not in seen and all(substitute(dim, sizes) >= 0 for dim in self._dims):
                    seen.append(sizes)
                    yield sizes
            except ZeroDivisionError:
                continue

    def _solve(self, sizes: Sizes, fixed: set[Symbol]) -> Sizes:
        """Meet each demand by changing a plain symbol in it, where there is one."""
        for _ in range(3):
            for left, right, broadcast in self._demands:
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
        return sizes


def _calls(dims: Iterable[Dim]) -> Iterator[tuple[str, Dim, Dim]]:
    stack = list(dims)
    while stack:
        if isinstance(dim := stack.pop(), Symbol):
            if dim._call is not None:
                yield dim._call
                stack += dim._call[1:]
            stack += [factor for factors in dim._terms or () for factor in factors]
