"""The decisions that make one generated graph.

Each has a key, such as `x.rank`, and its first option is the simplest. So a graph can be varied or
shrunk one decision at a time, while all the others stay as they were.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
# Picks an index, given the weight of each option.
Source = Callable[[Sequence[float]], int]


def simplest(weights: Sequence[float]) -> int:
    """Always the first option."""
    return 0


def seeded(rng: random.Random) -> Source:
    """By the weights."""
    return lambda weights: rng.choices(range(len(weights)), weights)[0]


class Choices:
    """Repeats the `fixed` decisions, and takes the others from `source`. `made` has all that were asked for."""

    def __init__(self, source: Source = simplest, fixed: Mapping[str, int] | None = None) -> None:
        self.made: dict[str, int] = {}
        self.counts: dict[str, int] = {}
        self._source = source
        self._fixed = fixed or {}

    def pick(self, key: str, options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        """One of `options`."""
        if key not in self.made:
            fixed = self._fixed.get(key)
            self.made[key] = self._source(weights or [1] * len(options)) if fixed is None else fixed
            self.counts[key] = len(options)
        return options[self.made[key] % len(options)]

    def weighted(self, key: str, options: Mapping[T, float]) -> T:
        """One of the keys of `options`."""
        return self.pick(key, list(options), list(options.values()))

    def maybe(self, key: str, chance: float) -> bool:
        """True with that probability."""
        return self.pick(key, (False, True), (1 - chance, chance))
