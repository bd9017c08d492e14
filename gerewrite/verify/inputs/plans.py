"""Which samples a comparison draws: of which kinds, at which sizes, and how many."""

from __future__ import annotations

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, DType, Facts, is_float
from gerewrite.ir.dims import MAX_ELEMENTS, Dim, Shape, is_unknown, substitute
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, cached_facts_of, facts_of, inputs_of
from gerewrite.ir.memo import Memo
from gerewrite.ir.node import Node
from gerewrite.verify.exporting import Exported
from gerewrite.verify.inputs import sampler
from gerewrite.verify.inputs.boundaries import Bound, Boundaries, additive_masks, around, takes_a_mask
from gerewrite.verify.inputs.caches import Caches
from gerewrite.verify.inputs.extents import Extents
from gerewrite.verify.inputs.needs import Needs
from gerewrite.verify.inputs.sampler import Kind
from gerewrite.verify.inputs.sizes import Claim, SizeChooser, Sizes, atoms_of
from gerewrite.verify.runtime.mapped import Feed, Feeds, as_views

# In elements of the leaves. Above the first, a region is made smaller if it can be; above the second, it is not run.
BIG, TOO_BIG = 1 << 19, 1 << 28
# In elements of all the tensors of one run: what a sample at another size may cost, and what counts as cheap.
_MAX_VARIED_WORK, _CHEAP_WORK = 1 << 25, 1 << 26
# What all the samples of a whole model may cost, in the elements of its weights and its results. An operator costs
# as much as some elements. However large the model, it gets a few samples.
_WHOLE_MODEL_WORK, _OPERATOR_WORK = 1 << 29, 1 << 12
_FEWEST_SAMPLES, _MOST_SAMPLES, _MAX_COSTLY_SIZES = 2, 48, 2
# A size beyond the small numbers that models have in their attributes.
_LONGER = 19
_MAX_SHARED_BOUNDS, _MAX_EXTENTS = 2, 3
# Half of these is more than a byte can count, and more than float16 can.
_LONG = (601, 5001)
# Small results are drawn again until this many elements have been compared.
_ENOUGH, _MAX_DRAWS = 32, 8
# What a sample may cost that is aimed at a suspected fault, such as a size beyond a window.
_MAX_AIMED_WORK = 1 << 27
# How many leaves are masked in turn, and how many samples are directed at constants and at bounds.
_MAX_MASKED, _MAX_DIRECTED, _MAX_BOUNDS = 4, 64, 6
# How many samples may go through the rows of one table.
_MAX_SWEEP = 512
# One element need not lie where a mask hides it, so it is drawn so many times.
_SPARSE_DRAWS = 2
# The most that is put into a tensor which decides how large a result is.
_MAX_DIRECTED_SIZE = 1 << 16
# An approximation is not held to its tolerance beyond this.
_MAX_APPROXIMATED = 100


class Coverage(enum.IntEnum):
    """Which samples are drawn, besides those that the solver suggests."""

    NONE = 0
    # What shows all of the weights: small, large and positive ones, and sizes that span each table and kernel.
    WEIGHTS = 1
    # Ordinary ones, at several sizes.
    SIZES = 2
    # Both, and the sizes that the regions' own numbers call for.
    SCALES = 3
    ALL = 4


class Pinned(NamedTuple):
    """One element of one leaf, which the solver has chosen."""

    leaf: int
    place: tuple[int, ...]
    number: float


class Draw(NamedTuple):
    """One sample to draw. With `only`, that leaf alone is of the kind, and the others are ordinary."""

    kind: Kind
    sizes: Sizes
    only: int | None = None
    # For some leaves by number, values to put among their elements.
    numbers: Mapping[int, Array] = {}
    pinned: Sequence[Pinned] = ()
    # Whether it leaves no doubt if it is too large to run.
    is_optional: bool = False


class _Price(NamedTuple):
    """The elements of the leaves at some sizes, and those of what is computed from them."""

    elements: int
    work: int


class Plan:
    """`facts` has the type of each leaf by number, and `weights` the numbers of the floating-point constants.

    With `finite`, no leaf but a mask is drawn with a NaN or an infinity in it.
    """

    def __init__(
        self, old: Exported, new: Exported, facts: Sequence[Facts], weights: set[int], *, finite: bool
    ) -> None:
        self.facts = facts
        self.weights = weights
        self._changes_weights = bool(weights & (set(old.leaves.values()) ^ set(new.leaves.values())))
        self.needs = Needs(old.graph, new.graph)
        names = {f"leaf{number}" for number in range(len(facts))}
        self._caches = Caches(old.graph)
        # Of an infinite score, onnxruntime's attention with a cache makes 0 or NaN, as the bits fall. No formula does.
        finite = finite or bool(self._caches.steps() and not Caches(new.graph).steps())
        self._finite = names - additive_masks(old.graph) if finite else set()
        self._masks = names - self._finite if finite else set()
        # An original that tests for NaN can hide its own overflow, which has been assumed away.
        self._hides_overflow = finite and any(node.type in ("IsNaN", "IsInf") for node in old.graph.get_all_nodes())
        self.extents = Extents(old.graph, new.graph)
        demands = [*old.demands, *_alike_in_look_ups(old.graph)]
        self.chooser = SizeChooser(facts, demands, self.extents.periods, self.extents.reach)
        self.chooser.slices |= self.needs.slice_bounds
        self.chooser.steps = self._caches.steps()
        # What a fused operator costs, as for the scores of an attention, shows only where it is written out.
        plainer = new if old.opaque and not new.opaque else old
        computed = (value for node in plainer.graph.get_all_nodes() if inputs_of(node) for value in node.outputs)
        # The operands of a ConcatFromSequence show only once it has been unpacked.
        is_packed = any(node.type == "ConcatFromSequence" for node in old.graph.get_all_nodes())
        joining = (node for node in (new if is_packed else old).graph.get_all_nodes() if node.type == "Concat")
        self._joins = {(_operand_shapes(node), attrs_of(node).get("axis", 0)) for node in joining}
        products = (node for node in old.graph.get_all_nodes() if node.type == "MatMulInteger")
        self._depths = {depth for node in products for depth in _operand_shapes(node)[0][-1:]}
        self._shapes = Counter((cached_facts_of(value) or Facts()).shape or () for value in computed)
        self._leaf_shapes = Counter(each.shape or () for each in facts)
        # Each choice of sizes is priced many times over.
        self._prices = Memo()

    def free(self, given: Mapping[int, Feed]) -> list[int]:
        """The leaves that there is something to draw for."""
        return [number for number, facts in enumerate(self.facts) if number not in given and not _is_fixed(facts)]

    def elements(self, sizes: Sizes, leaves: Iterable[int] | None = None) -> int:
        """How many elements these leaves have, or all."""
        if leaves is None:
            return self._price(sizes).elements
        return sum(_count(self.facts[number].shape or (), sizes) for number in leaves)

    def work(self, sizes: Sizes) -> int:
        """An estimate of what one run of the original costs: the elements that it computes."""
        return self._price(sizes).work

    def _price(self, sizes: Sizes) -> _Price:
        key = tuple(sizes.items())
        known: _Price | None = self._prices.get(key)
        return known or self._prices.keep(key, _Price(_total(self._leaf_shapes, sizes), _total(self._shapes, sizes)))

    def largest(self, sizes: Sizes) -> int:
        """How many elements the largest result of the original has."""
        return max((_count(shape, sizes) for shape in self._shapes), default=0)

    def cheapest_first(self) -> Iterator[Sizes]:
        """Sizes to try a whole model at, until it runs: all that are cheap, and then a few of the others."""
        costly = []
        for sizes in self.chooser.candidates():
            if self.work(sizes) <= _CHEAP_WORK:
                yield sizes
            else:
                costly.append(sizes)
        yield from sorted(costly, key=self.work)[:_MAX_COSTLY_SIZES]

    def for_whole_model(
        self, given: Mapping[int, Feed], sizes: Sizes, boundaries: Boundaries, more: Iterable[Draw]
    ) -> list[Draw]:
        """The samples that follow an ordinary one. The sorts take turns, so that a short list has each of them."""
        directed = self.directed(given, sizes, boundaries, approximate=False)
        # Most models have a step at 0, and random floats lie on both sides of it.
        telling = [draw for draw in directed if not all(map(_is_float_zero, draw.numbers.values()))]
        positive = [Draw(sampler.POSITIVE, sizes)] if self.free(given) else []
        masks = self.masks(given, sizes, boundaries)
        longer = itertools.islice(self._affordable(self.chooser.at_size(sizes, _LONGER), BIG), _MAX_EXTENTS)
        sorts = [telling, self.even_and_odd(sizes), self.other_sizes(sizes), positive, masks, longer, more]
        in_turn = (draw for draws in itertools.zip_longest(*sorts) for draw in draws if draw is not None)
        most = max(_CHEAP_WORK, 2 * self.work(sizes))
        affordable = (draw for draw in in_turn if self.work(draw.sizes) <= most)
        cost = self.elements(sizes) + self.work(sizes) + _OPERATOR_WORK * self._shapes.total()
        count = min(max(_WHOLE_MODEL_WORK // max(cost, 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
        return list(itertools.islice(affordable, count))

    def read(self, given: Mapping[int, Feed]) -> list[int]:
        """The free leaves whose elements matter."""
        return [number for number in self.free(given) if f"leaf{number}" in self.needs.read]

    def kinds(self, given: Mapping[int, Feed], sizes: Sizes, produced: int, *, approximate: bool) -> Iterator[Draw]:
        """The samples that follow an ordinary one at these sizes, whose results had `produced` elements."""
        free = self.read(given)
        if not free:
            return
        kinds = sampler.kinds_for(self.needs, [self._dtype(number) for number in free], approximate=approximate)
        may_be_infinite = any(f"leaf{number}" not in self._finite for number in free)
        kinds = [kind for kind in kinds if may_be_infinite or kind not in sampler.NOT_FINITE]
        kinds = [kind for kind in kinds if not (self._hides_overflow and kind in sampler.TESTING_OVERFLOW)]
        yield from (Draw(kind, sizes) for kind in kinds)
        floats = [number for number in free if is_float(self.facts[number].dtype) and number not in self.weights]
        if self.needs.is_elementwise and not approximate:
            yield from (Draw(sampler.VAST, sizes, number) for number in floats[:_MAX_MASKED])
        if sampler.INFINITE in kinds:
            # With infinities in every leaf the original is mostly NaN, and shows little.
            floats = [number for number in floats if f"leaf{number}" not in self._finite]
            yield from (Draw(sampler.MASKED, sizes, number) for number in floats[:_MAX_MASKED])
            if not self.needs.is_elementwise:
                # Runtimes differ only in how much of its row a Softmax spoils.
                takes_nan = all(takes_a_mask(node, 0) for node in self.needs.unspecified_on_nan)
                sparse = [sampler.ONE_INFINITY, *[sampler.ONE_NAN] * takes_nan] * _SPARSE_DRAWS
                sparse += sampler.HIDDEN_NANS if self.needs.selects else []
                yield from (Draw(kind, sizes, number) for number in floats[:_MAX_MASKED] for kind in sparse)
        for _ in range(min(math.ceil(_ENOUGH / max(produced, 1)), _MAX_DRAWS) - 1):
            yield from (Draw(kind, sizes) for kind in (sampler.ORDINARY, *kinds) if kind is not sampler.ZERO)

    def masks(self, given: Mapping[int, Feed], sizes: Sizes, boundaries: Boundaries) -> Iterator[Draw]:
        """Each leaf that may be a mask, wholly set, wholly clear and with one clear row, beside ordinary others."""
        counts = self.needs.bounds.keys() | self.needs.sizes
        free = [number for number in self.read(given) if f"leaf{number}" not in counts]
        bools = [number for number in free if self._dtype(number).kind == "b"]
        integers = [number for number in free if self._dtype(number).kind in "iu"]
        for number in (*bools, *integers)[:_MAX_MASKED]:
            mixed = sampler.MASKED if number in bools else sampler.BINARY
            yield from (Draw(kind, sizes, number) for kind in (sampler.ALL_FALSE, sampler.ALL_TRUE, mixed))
        additive = [number for number in free if f"leaf{number}" in boundaries.additive_masks - self._weight_names()]
        yield from (Draw(sampler.MASKED_FINITELY, sizes, number) for number in additive[:_MAX_MASKED])

    def masked_scores(self, given: Mapping[int, Feed], sizes: Sizes) -> Iterator[Draw]:
        """For a region that may make the scores of a later Softmax: each leaf as a finite mask, and then all."""
        floats = [number for number in self.read(given) if is_float(self._dtype(number)) and number not in self.weights]
        if floats and self.needs.is_elementwise:
            yield from (Draw(sampler.AT_THE_LEAST, sizes, number) for number in (*floats[:_MAX_MASKED], None))

    def masks_beyond_bounds(self, given: Mapping[int, Feed], sizes: Sizes, boundaries: Boundaries) -> Iterator[Draw]:
        """The masks again, at sizes just past each bound. There a window and a padding first hide the same key."""
        for bound in (*boundaries.bounds[:_MAX_BOUNDS], *boundaries.shared_bounds[:_MAX_SHARED_BOUNDS]):
            for beyond in self.chooser.with_each_at(sizes, bound.atoms, bound.number + 2):
                if self.work(beyond) + self.elements(beyond) <= BIG:
                    yield from self.masks(given, beyond, boundaries)

    def directed(
        self, given: Mapping[int, Feed], sizes: Sizes, boundaries: Boundaries, *, approximate: bool
    ) -> list[Draw]:
        """Samples at each value where an operator jumps or bends, and around it: one leaf at a time, then all."""
        draws: list[Draw] = []
        exact: dict[int, list[Array]] = {}
        for number in self.read(given):
            name, dtype = f"leaf{number}", self._dtype(number)
            if dtype.kind not in "iuf" or number in self.weights:
                continue
            limit = _MAX_APPROXIMATED if approximate and dtype.kind == "f" else math.inf
            if name in self.needs.sizes:
                limit = _MAX_DIRECTED_SIZE
            room = max(self.elements(sizes, [number]), 1)
            for target in boundaries.values.get(name, ()):
                found = around(target, dtype) if abs(target) <= limit else None
                if found is None:
                    continue
                exact.setdefault(number, []).append(found[0])
                # The target comes by itself too, since the original may fail on a neighbour, as on an index.
                groups = [found[0], *np.split(found[1], range(room, found[1].size, room))] if target else found[:1]
                draws += [Draw(sampler.DIRECTED, sizes, numbers={number: group}) for group in groups]
        together = {number: np.concatenate(found) for number, found in exact.items()}
        joint = [Draw(sampler.DIRECTED, sizes, numbers=together)] if len(together) > 1 else []
        # If there are too many, those at a target itself go first.
        draws.sort(key=lambda draw: max(group.size for group in draw.numbers.values()) > 1)
        return joint + draws[:_MAX_DIRECTED]

    def around_bounds(self, sizes: Sizes, bounds: Sequence[Bound]) -> tuple[list[Draw], Bound | None]:
        """Ordinary samples at sizes just below, at and beyond each bound; and a bound that is too far to reach."""
        draws, unreached = [], None
        for bound in sorted(bounds, key=lambda bound: bound.number, reverse=True)[:_MAX_BOUNDS]:
            beyond = list(self.chooser.with_each_at(sizes, bound.atoms, bound.number + 1))
            affordable = [each for each in beyond if self.can_aim_at(each)]
            if beyond and not affordable:
                unreached = bound
            for size in (bound.number - 1, bound.number):
                nearer = self.chooser.with_each_at(sizes, bound.atoms, size)
                affordable += [each for each in nearer if self.work(each) <= _MAX_VARIED_WORK]
            draws += [Draw(sampler.ORDINARY, each) for each in affordable]
        return draws, unreached

    def can_aim_at(self, sizes: Sizes) -> bool:
        """Whether a sample at these sizes is affordable, where there is reason to suspect it."""
        usual = next(self.chooser.candidates(), sizes)
        extra = self.work(sizes) - self.work(usual) + self.elements(sizes) - self.elements(usual)
        return extra <= _MAX_AIMED_WORK

    def other_sizes(self, sizes: Sizes) -> Iterator[Draw]:
        """Ordinary samples at the sizes that a rewrite is likely to get wrong."""
        limit = max(_MAX_VARIED_WORK, self.work(sizes))
        for other in self.chooser.variations(sizes):
            if self.work(other) <= limit and self.elements(other) <= self.elements(sizes) + 16 * BIG:
                yield Draw(sampler.ORDINARY, other)

    def even_and_odd(self, sizes: Sizes) -> Iterator[Draw]:
        """Ordinary samples with all sizes even, and with all odd."""
        return self._affordable(self.chooser.at_remainders(sizes, 2, singly=False), max(BIG, 4 * self.work(sizes)))

    def at_extents(self, sizes: Sizes) -> Iterator[Draw]:
        """Ordinary samples at the sizes that the regions' strides, kernels and other numbers call for."""
        chooser, extents = self.chooser, self.extents
        for period in extents.periods[-_MAX_EXTENTS:] or ([2] if extents.reach else []):
            yield from self._affordable(chooser.at_remainders(sizes, period, singly=True), _MAX_VARIED_WORK)
        for left, right in extents.compared[-_MAX_EXTENTS:]:
            yield from self._affordable(chooser.around_equality(sizes, left, right), _MAX_VARIED_WORK)
        # Most such numbers are no limits, so they get less.
        for limit in extents.limits[-_MAX_EXTENTS:]:
            yield from self._affordable(chooser.at_size(sizes, limit + 1), BIG)
        for size in _LONG if extents.casts_counts else ():
            yield from self._affordable(chooser.with_each_at(sizes, chooser.atoms[-_MAX_EXTENTS:], size), BIG)

    def along_long_axes(self, sizes: Sizes) -> Iterator[Draw]:
        """Samples with one axis long, and of one sign, so that what is accumulated along it does not cancel."""
        atoms = self.chooser.atoms[-_MAX_EXTENTS:] if self.extents.accumulates else []
        for draw in self._affordable(self.chooser.with_each_at(sizes, atoms, _LONG[0]), BIG):
            yield from (draw._replace(kind=kind) for kind in (sampler.POSITIVE, sampler.NEGATIVE))

    def through_tables(self, sizes: Sizes) -> Iterator[Draw]:
        """Ordinary samples at sizes that take in half of each table, all of it, and more."""
        for extent in self.extents.tables[-_MAX_EXTENTS:]:
            for size in (extent // 2 + 1, extent, extent + 1):
                yield from self._affordable(self.chooser.at_size(sizes, size), _MAX_VARIED_WORK)

    def through_rows(self, given: Mapping[int, Feed], sizes: Sizes) -> Iterator[Draw]:
        """Where the indices are too few at any size, samples that between them look up each row of a changed table."""
        for number in self.read(given) if self._changes_weights else ():
            rows = self._rows(number)
            room = self.elements(sizes, [number])
            if not room or atoms_of([self.facts[number]]) or self._dtype(number).kind not in "iu":
                continue
            rows = min(rows, np.iinfo(self._dtype(number)).max)
            most = min(_MAX_SWEEP, _MAX_VARIED_WORK // max(self.work(sizes), 1))
            for start in range(0, rows, room)[:most]:
                yield Draw(sampler.ORDINARY, sizes, numbers={number: np.arange(start, min(start + room, rows))})

    def at_outlying_rows(self, given: Mapping[int, Feed], sizes: Sizes) -> Iterator[Draw]:
        """Samples that look up those rows of each table which are likeliest to overflow or to lose digits."""
        for number in self.read(given):
            rows = self._rows(number)
            if not rows or self._dtype(number).kind not in "iu" or rows > np.iinfo(self._dtype(number)).max:
                continue
            weights = as_views({str(each): given[each] for each in sorted(self.weights & given.keys())})
            tables = [array for array in weights.values() if array.size and array.shape[:1] == (rows,)]
            for row in sorted({row for table in tables for row in _outlying_rows(table)}):
                yield Draw(sampler.ORDINARY, sizes, numbers={number: np.array([row])})

    def _rows(self, number: int) -> int:
        """How many rows the shortest table has that an input looks up. 0 if there is none."""
        limits = self.needs.bounds.get(f"leaf{number}", ())
        return min((limit for limit in limits if isinstance(limit, int)), default=0)

    def _affordable(self, options: Iterable[Sizes], most: int) -> Iterator[Draw]:
        fixed = self.elements(dict.fromkeys(self.chooser.atoms, 1))
        return (
            Draw(sampler.ORDINARY, each)
            for each in options
            if max(self.work(each), self.elements(each) - fixed) <= most
        )

    def is_possible(self, sizes: Sizes) -> bool:
        """Whether the sizes meet the assumptions, and any machine could hold such tensors."""
        return self.chooser.allows(sizes) and self.work(sizes) + self.elements(sizes) <= MAX_ELEMENTS

    def is_defined(self, sizes: Sizes) -> bool:
        """onnxruntime takes any empty operand in a Concat, and leaves its share of the result unwritten."""
        for shapes, axis in self._joins if 0 in sizes.values() else ():
            actual = [[_size(dim, sizes) for dim in shape] for shape in shapes if -len(shape) <= axis < len(shape)]
            has_a_gap = any(0 in shape and shape[axis] for shape in actual)
            if has_a_gap and any(0 not in shape for shape in actual):
                return False
        # Nor does it write a MatMulInteger that sums over nothing.
        return all(_size(depth, sizes) for depth in self._depths) and self._caches.can_run_at(sizes)

    def batches(self, draws: Sequence[Draw], *, one_by_one: bool) -> Iterator[list[Draw]]:
        """The draws in groups that are small enough to hold at once."""
        batch: list[Draw] = []
        elements = 0
        for _, alike in itertools.groupby(draws, lambda draw: draw.sizes):
            group = list(alike)
            cost = self.elements(group[0].sizes) + self.work(group[0].sizes)
            for draw in group:
                if batch and (one_by_one or elements + cost > BIG):
                    yield batch
                    batch, elements = [], 0
                batch.append(draw)
                elements += cost
        if batch:
            yield batch

    def feeds(self, draw: Draw, given: Mapping[int, Feed], rng: np.random.Generator, *, small_integers: bool) -> Feeds:
        """An array for each leaf."""
        feeds: dict[str, Feed] = {}
        for number, facts in enumerate(self.facts):
            name = f"leaf{number}"
            if number in given:
                feeds[name] = given[number]
                continue
            kind = self._kind_for(number, draw)
            if number in self.weights and name not in self.needs.sizes:
                array = sampler.draw_weight(facts, kind, rng)
            else:
                numbers = draw.numbers.get(number)
                array = sampler.draw(
                    name, facts, draw.sizes, kind, self.needs, rng, small_integers=small_integers, numbers=numbers
                )
            self._pin(array, [each for each in draw.pinned if each.leaf == number])
            feeds[name] = sampler.within(array, facts.bounds, kind) if facts.bounds else array
        drawn = {f"leaf{number}" for number in range(len(self.facts)) if number not in given}
        return feeds | {name: array for name, array in self._caches.lengths(draw.sizes, rng) if name in drawn}

    def _kind_for(self, number: int, draw: Draw) -> Kind:
        must_be_finite = f"leaf{number}" in self._finite and is_float(self.facts[number].dtype)
        if draw.only not in (None, number) or (must_be_finite and draw.kind in sampler.NOT_FINITE):
            return sampler.ORDINARY
        # What a mask puts there is -inf.
        return sampler.MASKED if f"leaf{number}" in self._masks and draw.kind in sampler.NOT_FINITE else draw.kind

    def _pin(self, array: Array, pinned: Sequence[Pinned]) -> None:
        for _, index, number in pinned:
            # The solver also chooses elements that lie outside a tensor, in branches that are not taken.
            if all(0 <= place < size for place, size in zip(index, array.shape, strict=True)):
                least, most = self.needs.limits or (number, number)
                array[index] = min(max(number, least), most)

    def _dtype(self, number: int) -> DType:
        return np.dtype(self.facts[number].dtype)

    def _weight_names(self) -> set[str]:
        return {f"leaf{number}" for number in self.weights}


def _alike_in_look_ups(graph: Graph) -> Iterator[Claim]:
    """On its other axes, the table of a GatherElements is as long as the indices or longer. Unknown sizes follow."""
    for node in graph.get_all_nodes():
        if node.type == "GatherElements" and not node.domain:
            table, indices = _operand_shapes(node)
            for axis, (size, asked) in enumerate(zip(table, indices, strict=False)):
                if is_unknown(size) and size != asked and axis != attrs_of(node).get("axis", 0) % len(table):
                    yield Claim(asked, size)


def _is_float_zero(numbers: Array) -> bool:
    return is_float(numbers.dtype) and not numbers.any()


def _operand_shapes(node: Node) -> tuple[Shape, ...]:
    return tuple(facts_of(value).shape or () for value in inputs_of(node) if value is not None)


def _total(shapes: Counter[Shape], sizes: Sizes) -> int:
    return sum(count * _count(shape, sizes) for shape, count in shapes.items())


def _count(shape: Shape, sizes: Sizes) -> int:
    return math.prod([_size(dim, sizes) for dim in shape])


def _size(dim: Dim, sizes: Sizes) -> int:
    """A size that only the run will tell counts as 1."""
    try:
        return max(substitute(dim, sizes), 0)
    except (KeyError, ZeroDivisionError):
        return 1


def _is_fixed(facts: Facts) -> bool:
    return facts.data is not None and None not in facts.data


def _outlying_rows(table: Array) -> list[int]:
    """The highest, the lowest, the one nearest to 0, and the one whose elements differ least for their size."""
    within_rows = tuple(range(1, table.ndim))
    highest, lowest = table.max(within_rows).astype(float), table.min(within_rows).astype(float)
    size = np.maximum(highest, -lowest)
    with np.errstate(all="ignore"):
        spread = np.nan_to_num((highest - lowest) / size, nan=np.inf)
    return [int(np.argmin(each)) for each in (-highest, lowest, size, spread)]
