"""Which samples a comparison draws: of which kinds, at which sizes, and how many."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Facts, is_float
from gerewrite.ir.dims import Dim, Shape, substitute
from gerewrite.verify import sampler
from gerewrite.verify.lowering import Lowered
from gerewrite.verify.mapped import Feed, Feeds
from gerewrite.verify.sampler import Kind
from gerewrite.verify.sizes import SizeChooser, Sizes

# In elements of the leaves. Above the first, fewer samples are drawn; above the second, none.
BIG, TOO_BIG = 1 << 19, 1 << 28
# In elements of all the tensors of one run: what a sample at another size may cost, and what counts as cheap.
_MAX_VARIED_WORK, CHEAP_WORK = 1 << 25, 1 << 26
# Small results are drawn again until this many elements have been compared.
_ENOUGH, _MAX_DRAWS = 32, 8
_MAX_MASKED = 4


class Draw(NamedTuple):
    """One sample to draw. With `only`, that leaf alone is of the kind, and the others are ordinary."""

    kind: Kind
    sizes: Sizes
    only: int | None = None


class Plan:
    """`facts` has the type of each leaf by number, and `weights` the numbers of the floating-point constants."""

    def __init__(self, old: Lowered, new: Lowered, facts: Sequence[Facts], weights: set[int]) -> None:
        self.facts = facts
        self.weights = weights
        self.needs = sampler.Needs([old.graph, new.graph])
        self.chooser = SizeChooser(facts, old.demands)
        self.chooser.bounds |= self.needs.slice_bounds
        computed = (value for node in old.graph.get_all_nodes() if node.operands for value in node.outputs)
        self._shapes = Counter((value.cached_facts or Facts()).shape or () for value in computed)

    def free(self, given: Mapping[int, Feed]) -> list[int]:
        """The leaves that there is something to draw for."""
        return [number for number, facts in enumerate(self.facts) if number not in given and not _is_fixed(facts)]

    def elements(self, sizes: Sizes, leaves: Iterable[int] | None = None) -> int:
        """How many elements these leaves have, or all."""
        numbers = range(len(self.facts)) if leaves is None else leaves
        return sum(_count(self.facts[number].shape or (), sizes) for number in numbers)

    def work(self, sizes: Sizes) -> int:
        """An estimate of what one run of the original costs: the elements that it computes."""
        return sum(count * _count(shape, sizes) for shape, count in self._shapes.items())

    def kinds(self, given: Mapping[int, Feed], sizes: Sizes, produced: int, *, approximate: bool) -> Iterator[Draw]:
        """The samples that follow an ordinary one at these sizes, whose results had `produced` elements."""
        free = [number for number in self.free(given) if f"leaf{number}" in self.needs.read]
        if not free:
            return
        dtypes = [np.dtype(self.facts[number].dtype) for number in free]
        kinds = self.needs.kinds(dtypes, approximate=approximate)
        if max(self.elements(sizes, free), produced) > BIG or self.elements(sizes) > 16 * BIG:
            kinds = [kind for kind in kinds if kind in (sampler.SMALL, sampler.LARGE, sampler.POSITIVE)]
        yield from (Draw(kind, sizes) for kind in kinds)
        if sampler.INFINITE in kinds:
            # With infinities in every leaf the original is mostly NaN, and shows little.
            floats = [number for number in free if is_float(self.facts[number].dtype) and number not in self.weights]
            yield from (Draw(sampler.MASKED, sizes, number) for number in floats[:_MAX_MASKED])
        for _ in range(min(math.ceil(_ENOUGH / max(produced, 1)), _MAX_DRAWS) - 1):
            yield from (Draw(kind, sizes) for kind in (sampler.ORDINARY, *kinds) if kind is not sampler.ZERO)

    def other_sizes(self, sizes: Sizes) -> Iterator[Draw]:
        """Ordinary samples at the sizes that a rewrite is likely to get wrong."""
        limit = max(_MAX_VARIED_WORK, self.work(sizes))
        for other in self.chooser.variations(sizes):
            if self.work(other) <= limit and self.elements(other) <= self.elements(sizes) + 16 * BIG:
                yield Draw(sampler.ORDINARY, other)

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

    def feeds(self, draw: Draw, given: Mapping[int, Feed], rng: np.random.Generator, *, timid: bool) -> Feeds:
        """An array for each leaf."""
        feeds = {}
        for number, facts in enumerate(self.facts):
            name = f"leaf{number}"
            kind = draw.kind if draw.only in (None, number) else sampler.ORDINARY
            if number in given:
                feeds[name] = given[number]
            elif number in self.weights and name not in self.needs.sizes:
                feeds[name] = sampler.draw_weight(facts, kind, rng)
            else:
                feeds[name] = sampler.draw(name, facts, draw.sizes, kind, self.needs, rng, timid=timid)
        return feeds


def _count(shape: Shape, sizes: Sizes) -> int:
    return math.prod(_size(dim, sizes) for dim in shape)


def _size(dim: Dim, sizes: Sizes) -> int:
    """A size that only the run will tell counts as 1."""
    try:
        return max(substitute(dim, sizes), 0)
    except (KeyError, ZeroDivisionError):
        return 1


def _is_fixed(facts: Facts) -> bool:
    return facts.data is not None and None not in facts.data
