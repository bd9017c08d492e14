"""Which addresses are taken at which steps. Placing a block takes logarithmic time, however many there are."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

# Disjoint ranges of addresses, as the sorted list of their bounds: start, end, start, end, ...
Ranges = list[int]
# After passing this many ranges, the search for a gap gives up, and takes the address above them all.
_MAX_HOPS = 128


class Occupancy:
    """A segment tree over the steps. Node 1 is the root, and the children of node k are 2k and 2k + 1."""

    def __init__(self, steps: int) -> None:
        self._first_leaf = 1 << steps.bit_length()
        # For each node: what is taken at all of its steps, and what is taken at any.
        self._throughout: dict[int, Ranges] = defaultdict(list)
        self._sometimes: dict[int, Ranges] = defaultdict(list)

    def take(self, steps: range, start: int, end: int) -> None:
        """Mark these addresses as taken during the steps."""
        for node in self._parts(steps):
            _add(self._throughout[node], start, end)
            _add(self._sometimes[node], start, end)
        for node in self._above(steps):
            _add(self._sometimes[node], start, end)

    def taken(self, steps: range) -> list[Ranges]:
        """All that is taken at any of the steps."""
        found = [*map(self._sometimes.get, self._parts(steps)), *map(self._throughout.get, self._above(steps))]
        return [ranges for ranges in found if ranges]

    def _parts(self, steps: range) -> Iterator[int]:
        """The fewest nodes that make up the steps."""
        left, right = self._first_leaf + steps.start, self._first_leaf + steps.stop
        while left < right:
            if left % 2:
                yield left
            if right % 2:
                yield right - 1
            left, right = (left + 1) // 2, right // 2

    def _above(self, steps: range) -> set[int]:
        """The ancestors of the first and the last step, which include those of all the parts."""
        leaves = (self._first_leaf + steps.start, self._first_leaf + steps.stop - 1)
        return {leaf >> level for leaf in leaves for level in range(1, self._first_leaf.bit_length())}


def lowest_gap(taken: Sequence[Ranges], size: int) -> int:
    """The lowest address at which `size` bytes are free."""
    offset = 0
    for _ in range(_MAX_HOPS):
        before = offset
        for ranges in taken:
            # The first range that ends above the offset.
            index = bisect_right(ranges, offset) // 2 * 2
            if index < len(ranges) and ranges[index] < offset + size:
                offset = ranges[index + 1]
        if offset == before:
            return offset
    return max(ranges[-1] for ranges in taken)


def _add(ranges: Ranges, start: int, end: int) -> None:
    """Add a range, and merge it with those that it touches. A bound at an odd index lies within one."""
    left, right = bisect_left(ranges, start), bisect_right(ranges, end)
    ranges[left:right] = [start] * (left % 2 == 0) + [end] * (right % 2 == 0)
