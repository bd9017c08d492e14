"""A large region of fixed shapes, made small, so that every kind of sample can be afforded."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim

# Smaller dims are kernels, heads and channels, which a region seldom does without.
_LEAST_REDUCED = 16
# Distinct, and unlike the numbers that shapes usually hold.
_SMALL_SIZES = (7, 11, 13)


def reductions(facts: Sequence[Facts], constants: Collection[int]) -> Iterator[list[Facts]]:
    """The inputs' types with the largest dim made small, then the two largest, and so on.

    A dim changes in every shape and in every list of sizes at once. One that a constant's own shape has
    stays. Whether the region still makes sense shows when it is run.
    """
    held = {dim for number in constants for dim in facts[number].shape or ()}
    dims = {dim for each in facts for dim in each.shape or () if isinstance(dim, int) and dim >= _LEAST_REDUCED}
    largest = sorted(dims - held, reverse=True)[: len(_SMALL_SIZES)]
    for count in range(1, len(largest) + 1):
        smaller = dict(zip(largest[:count], _SMALL_SIZES, strict=False))
        yield [_reduced(each, smaller) for each in facts]


def _reduced(facts: Facts, smaller: Mapping[int, int]) -> Facts:
    def size(dim: Dim) -> Dim:
        return smaller.get(dim, dim) if isinstance(dim, int) else dim

    if facts.data is not None:
        return facts._replace(data=tuple(None if element is None else size(element) for element in facts.data))
    return facts._replace(shape=facts.shape and tuple(map(size, facts.shape)))


def largest_leaf(facts: Sequence[Facts], constants: Collection[int]) -> int:
    """The most elements that an input other than a constant has, leaving out symbolic dims."""
    shapes = (each.shape or () for number, each in enumerate(facts) if number not in constants)
    return max((math.prod(dim for dim in shape if isinstance(dim, int)) for shape in shapes), default=0)
