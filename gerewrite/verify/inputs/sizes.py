"""Chooses sizes for a region's symbolic dims."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Symbol, as_call, as_polynomial, bounds_of, conditions_among, substitute, terms_of
from gerewrite.ops.algebra import Demand

Sizes = dict[Symbol, int]
# Distinct sizes. The later rows are for regions that the first does not fit: kernels, strides, reshapes.
_ROWS = ((3, 5, 2, 7, 4, 6), (17, 19, 23, 18, 21, 22), (24, 48, 72, 96), (6,), (64, 128, 192), (256,))
# Each of this many symbols is tried at its least size, at 1, and beyond the bound of a slice.
_MAX_VARIED = 8
MAX_BOUND = 8192
# So many symbols are changed alone for each period and each extent. Up to this period, every remainder is tried.
_MAX_SINGLED_OUT, _SHORT_PERIOD = 3, 4
# Among so many symbols, each is tried as the sum of two others.
_MAX_SUMMED = 4


class Claim(Demand):
    """What the name of an input's dim, on the left, says of its size. Most samples keep to that, and a few break it."""


def atoms_of(facts: Sequence[Facts]) -> list[Symbol]:
    """The plain symbols in some types and elements, in the order in which they are met."""
    return list(dict.fromkeys(atom for symbol in _symbols(facts) for atom in sorted(symbol.atoms(), key=str)))


def _symbols(facts: Sequence[Facts]) -> list[Symbol]:
    return [dim for each in facts for dim in (*(each.shape or ()), *(each.data or ())) if isinstance(dim, Symbol)]


class SizeChooser:
    """Distinct symbols get distinct sizes, unless an operator needs them equal.

    `periods` are numbers that operators divide sizes by, and `reach` is the span of the widest kernel.
    """

    def __init__(
        self, facts: Sequence[Facts], demands: Iterable[Demand], periods: Sequence[int] = (), reach: int = 0
    ) -> None:
        self._periods = periods
        self._reach = reach
        self._dims = [dim for each in facts for dim in each.shape or () if isinstance(dim, Symbol)]
        symbols, self.atoms = _symbols(facts), atoms_of(facts)
        inner = [Facts(None, (each.shape or ())[1:], each.data) for each in facts]
        self._leading = set(self.atoms) - set(atoms_of(inner))
        self._batches = self._leading if atoms_of(inner) else set()
        self._elements = [dim for each in facts for dim in each.data or () if isinstance(dim, Symbol)]
        self._conditions = conditions_among(self.atoms)
        self._demands = [*demands, *(Demand(a, b, True) for name, a, b in _calls(symbols) if name == "broadcast")]
        self._numbers = sorted({dim for each in facts for dim in each.shape or () if isinstance(dim, int) and dim > 1})
        clamps = [dim for name, *pair in _calls(symbols) if name == "min" for dim in pair]
        self._clamps = {dim for dim in clamps if isinstance(dim, int)}
        self._clamped = {atom for dim in clamps if isinstance(dim, Symbol) for atom in dim.atoms()}
        # The starts and ends of the region's own slices, for its owner to add.
        self.slices: set[int] = set()
        # For each kind of step that a cache allows, the equations between its sizes. The owner adds these too.
        self.steps: Sequence[Sequence[Demand]] = ()

    def candidates(self) -> Iterator[Sizes]:
        """Sizes to try in turn, until the original runs on one."""
        usual = self._solve(self._from_row(_ROWS[0], keeps_batch_small=True), set())
        others = (self._solve(sizes, set()) for sizes in self._options())
        allowed = self._distinct(itertools.chain(self._at_steps(), [usual], self._sums(usual), others))
        # An image smaller than a patch gives one token, and attention over one token shows nothing.
        postponed = []
        for sizes in allowed:
            if all(substitute(dim, sizes) > 1 for dim in self._dims if not dim.is_plain):
                yield sizes
            else:
                postponed.append(sizes)
        yield from postponed

    def _at_steps(self) -> Iterator[Sizes]:
        """Sizes for each step of a cache, whatever the names of the dims claim."""
        demands = [each for each in self._demands if not isinstance(each, Claim)]
        for step in self.steps:
            yield self._solve(self._from_row(_ROWS[0], keeps_batch_small=True), set(), [*step, *demands])

    def typical(self, size: int) -> Iterator[Sizes]:
        """As `candidates`, but first with a batch of 1 and all else at one size: more like an input in real use."""
        single = {atom: max(bounds_of(atom).least, 1) for atom in self._leading}
        usual = self._solve(self._from_row((size,), keeps_batch_small=True) | single, set())
        yield from self._distinct(itertools.chain([usual], self._sums(usual), self.candidates()))

    def _sums(self, usual: Sizes) -> Iterator[Sizes]:
        """A mask is as wide as the cache and the tokens together. No shape need say so, and its name may deny it."""
        claims = [each for each in self._demands if isinstance(each, Claim)]
        followers = {claim.right for claim in claims if claim.left in usual}
        inner = [atom for atom in self.atoms if atom not in self._batches and atom not in followers][:_MAX_SUMMED]
        for total in reversed(inner):
            demands = [each for each in self._demands if not (isinstance(each, Claim) and each.right == total)]
            for a, b in itertools.combinations([atom for atom in inner if atom != total], 2):
                yield self._solve({**usual, total: usual[a] + usual[b]}, {total}, demands)

    def _options(self) -> Iterator[Sizes]:
        periods = list(dict.fromkeys([*self._periods[-_MAX_VARIED:], math.lcm(*self._periods[-_MAX_VARIED:])]))
        multiples = [tuple(self._multiple(period, 2 + k) for k in range(3)) for period in periods]
        rows = [*sorted([*_ROWS[1:], *multiples], key=min), *((size,) for size in (2, 4, *self._numbers[:4], 1))]
        for row in rows if self.atoms else ():
            yield from (self._from_row(row, keeps_batch_small) for keeps_batch_small in (True, False))
        # A Reshape to a fixed shape takes one number of elements.
        least = self._from_row((1,), keeps_batch_small=True)
        yield from ({**least, atom: period} for period in periods for atom in self.atoms[:_MAX_VARIED])

    def _multiple(self, period: int, count: int) -> int:
        """That many periods, or enough more to span the widest kernel."""
        return period * (count + max(self._reach - 1, 0) // period)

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
        if beyond := max((bound + 1 for bound in self._clamps | self.slices if bound < MAX_BOUND), default=0):
            short = [atom for atom in varied if sizes[atom] < beyond and (self.slices or atom in self._clamped)]
            changes += [{**self._with_few_batches(sizes), atom: beyond} for atom in short]
        least = {atom: max(bounds_of(atom).least, 0) for atom in self.atoms}
        changes += [{atom: least[atom]} for atom in varied]
        changes.append(least)
        tried = (self._solve({**sizes, **change}, set(change)) for change in changes)
        options = itertools.chain(tried, self._at_steps(), self._against_claims(sizes))
        yield from (each for each in self._distinct(options) if each != sizes)

    def _against_claims(self, sizes: Sizes) -> Iterator[Sizes]:
        """For each of a few names, sizes at which one of its dims is 1 or is longer, and the others stay."""
        claims = [each for each in self._demands if isinstance(each, Claim)]
        first_dims = {claim.left: claim.right for claim in reversed(claims)}
        for name, own in list(reversed(first_dims.items()))[:_MAX_SINGLED_OUT]:
            if isinstance(own, Symbol) and own in sizes:
                yield from ({**sizes, own: size} for size in (1, sizes[own] + 2))
                if isinstance(name, Symbol) and name in sizes:
                    yield {**sizes, name: 1}

    def at_remainders(self, sizes: Sizes, period: int, *, singly: bool) -> Iterator[Sizes]:
        """Sizes past the kernels' reach at a multiple of the period and beside it: all at once, or also `singly`."""
        remainders = range(period) if period <= _SHORT_PERIOD else (0, 1, period // 2, period - 1)
        for remainder in remainders:
            lengths = {atom: self._multiple(period, 1 + k % 2) + remainder for k, atom in enumerate(self.atoms)}
            # No size shrinks, since the original may need it as large as it is.
            changes = {
                atom: size + max(-((size - sizes[atom]) // period), 0) * period for atom, size in lengths.items()
            }
            yield from self._changed(sizes, changes, singly=singly)

    def around_equality(self, sizes: Sizes, left: Dim, right: Dim) -> Iterator[Sizes]:
        """Sizes at which one dim is just below another, equal to it, and just above."""
        options = []
        for gap in (-1, 0, 1):
            changed, difference = dict(sizes), left - right - gap
            with contextlib.suppress(KeyError, ZeroDivisionError):
                _shift_one(changed, difference, substitute(difference, sizes), set())
                options.append(self._solve(changed, {atom for atom in sizes if changed[atom] != sizes[atom]}))
        return self._distinct(options)

    def at_size(self, sizes: Sizes, size: int) -> Iterator[Sizes]:
        """Sizes with all the symbols at one size, and with each alone."""
        return self._changed(sizes, dict.fromkeys(self.atoms, size), singly=True)

    def _changed(self, sizes: Sizes, changes: Sizes, *, singly: bool) -> Iterator[Sizes]:
        """With the changes made but for a batch, and with each alone. A change that breaks a bound is left out."""
        changes = {
            atom: size for atom, size in changes.items() if bounds_of(atom).least <= size <= bounds_of(atom).most
        }
        inner = {atom: size for atom, size in changes.items() if atom not in self._batches}
        options = [self._solve({**sizes, **self._with_few_batches(sizes), **inner}, set())]
        for atom in list(changes)[-_MAX_SINGLED_OUT:] if singly else ():
            options.append(self._solve({**sizes, atom: changes[atom]}, {atom}))
        yield from (each for each in self._distinct(options) if each != sizes)

    def _with_few_batches(self, sizes: Sizes) -> Sizes:
        return {atom: min(sizes[atom], max(bounds_of(atom).least, 2)) for atom in self._batches}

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

    def _solve(self, sizes: Sizes, fixed: set[Symbol], demands: Sequence[Demand] | None = None) -> Sizes:
        """Meet each demand by changing a plain symbol in it, where there is one."""
        for _ in range(3):
            before = dict(sizes), fixed
            for left, right, broadcast, _ in self._demands if demands is None else demands:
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
            if (sizes, fixed) == before:
                break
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
            if (call := as_call(dim)) is not None:
                yield call
                stack += call[1:]
            stack += [factor for factors in as_polynomial(dim) or () for factor in factors]
