"""A tensor as the solver sees it: a symbolic shape, and a function from an index to an element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import z3

from gerewrite.analysis.input_bounds import range_of
from gerewrite.ir.desc import Array, DType
from gerewrite.ir.dims import ANY_SIZE, Dim, Shape, Symbol
from gerewrite.verify.solver import floats
from gerewrite.verify.solver.floats import Floats
from gerewrite.verify.solver.integers import Integers
from gerewrite.verify.solver.logic import (
    Logic,
    Term,
    Truth,
    UndecidedError,
    Workspace,
    all_of,
    any_of,
    either,
    same_truth,
)

Index: TypeAlias = tuple[Dim, ...]
# By the tensor's dtype: a `Truth`, a `Dim`, or a float term.
Element: TypeAlias = Any

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
# A tensor of up to this many elements is taken element by element; a larger one, at one symbolic index.
MAX_LISTED = 64
# How many elements may be worked out for one pair of regions.
_MAX_STEPS = 4000


def is_supported(dtype: DType | None) -> bool:
    """Whether the solver has numbers of this type."""
    return dtype is not None and dtype.kind in "biuf" and dtype.isbuiltin != 2


class SymbolicTensor:
    """An element at an index outside the shape is well-formed, and means nothing."""

    def __init__(self, theory: Theory, dtype: DType, shape: Sequence[Dim], element: Callable[[Index], Element]) -> None:
        self.dtype = dtype
        self.shape: Shape = tuple(shape)
        # The first tensor that has the same elements in the same row-major order. A Reshape keeps it.
        self.base = self
        self._theory = theory
        self._element = element
        self._elements: dict[Index, Element] = {}

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def at(self, index: Sequence[Dim]) -> Element:
        """One element."""
        index = tuple(index)
        if index not in self._elements:
            self._theory.count_step()
            self._elements[index] = self._element(index)
        return self._elements[index]

    def listed(self) -> list[Element]:
        """All the elements of a small tensor, such as a shape."""
        indices = all_indices(self.shape)
        if indices is None:
            raise UndecidedError("the length of a list of sizes or axes is not fixed")
        return [self.at(index) for index in indices]


def all_indices(shape: Shape) -> list[Index] | None:
    """Each index of a small, fixed shape; None for any other shape."""
    sizes = [dim for dim in shape if not isinstance(dim, Symbol)]
    if len(sizes) < len(shape) or math.prod(sizes) > MAX_LISTED:
        return None
    return list(itertools.product(*map(range, sizes)))


class Theory:
    """The numbers of one proof, and what can be done with elements and indices whatever their type."""

    def __init__(self, workspace: Workspace, *, exact_floats: bool) -> None:
        self.logic = Logic(workspace, exact_floats=exact_floats)
        self.integers = Integers(self.logic)
        self.floats = Floats(self.logic, is_exact=exact_floats)
        self._steps = 0
        self._coordinates: list[Symbol] = []

    def count_step(self) -> None:
        """Raises `UndecidedError` once too many elements have been worked out."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise UndecidedError("the region has too many elements to write down")

    # Elements

    def constant(self, number: Any, dtype: DType) -> Element:
        """A number as an element."""
        if dtype.kind == "f":
            return self.floats.constant(number, dtype)
        return bool(number) if dtype.kind == "b" else int(number)

    def term(self, element: Element, dtype: DType) -> Term:
        """An element for z3."""
        if dtype.kind == "f":
            return element
        return self.logic.term(element) if dtype.kind == "b" else self.integers.term(element)

    def unknown(self, name: str, arguments: Iterable[Term], dtype: DType) -> Element:
        """An element that is some function of the arguments."""
        if dtype.kind in "iu":
            return self.integers.unknown(name, arguments, range_of(dtype))
        sort = self.floats.sort(dtype) if dtype.kind == "f" else z3.BoolSort(self.logic.context)
        return self.logic.function(name, arguments, sort)

    def choose(
        self, condition: Truth, then: Callable[[], Element], otherwise: Callable[[], Element], dtype: DType
    ) -> Element:
        """One of two elements. One that is certainly not chosen is not worked out."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        if dtype.kind == "f":
            return floats.choose(condition, then(), otherwise())
        if dtype.kind == "b":
            return either(condition, then(), otherwise())
        return self.integers.choose(condition, then(), otherwise())

    def same(self, a: Element, b: Element, dtype: DType, *, any_zero: bool) -> Truth:
        """Whether two elements are one result. Every NaN is; with `any_zero`, so are 0 and -0."""
        if dtype.kind == "b":
            return same_truth(a, b)
        if dtype.kind != "f":
            return self.integers.equal(a, b)
        if a.eq(b):
            return True
        return any_of([a == b, any_zero and self.floats.equal(a, b)])

    # Indices

    def positions(self, shape: Shape) -> list[tuple[Index, Truth]]:
        """Indices that together stand for all of a tensor's, each with the condition that it lies within the shape.

        For all but a small tensor that is one index of free variables. All tensors share those, counted
        from the last axis, so that what the original needs of an element is known of its counterpart.
        """
        listed = all_indices(shape)
        if listed is not None:
            return [(index, True) for index in listed]
        while len(self._coordinates) < len(shape):
            self._coordinates.append(self.integers.variable(f"index{len(self._coordinates)}", ANY_SIZE))
        coordinates = self._coordinates[: len(shape)][::-1]
        index = tuple(0 if dim == 1 else each for dim, each in zip(shape, coordinates, strict=True))
        return [(index, all_of(map(self.integers.less, index, shape)))]

    def broadcast_index(self, tensor: SymbolicTensor, index: Index, shape: Shape) -> Index:
        """The index in an operand for one in a result of this shape."""
        extra = len(shape) - tensor.rank
        return tuple(
            place if own == full else self.integers.choose(self.integers.equal(own, 1), 0, place)
            for own, full, place in zip(tensor.shape, shape[extra:], index[extra:], strict=True)
        )

    def flattened(self, index: Index, shape: Shape) -> Dim:
        """The place of an index in row-major order."""
        place: Dim = 0
        for coordinate, dim in zip(index, shape, strict=True):
            place = self.integers.multiply(place, dim) + coordinate
        return place

    # Tensors

    def table(self, elements: Sequence[Element], dtype: DType, shape: Sequence[int]) -> SymbolicTensor:
        """The tensor with these elements, in row-major order."""

        def element(index: Index) -> Element:
            place = self.flattened(index, tuple(shape))
            if not elements:
                return self.constant(0, dtype)
            if not isinstance(place, Symbol):
                return elements[min(max(place, 0), len(elements) - 1)]
            found = elements[-1]
            for k in reversed(range(len(elements) - 1)):
                found = self._pick(self.integers.equal(place, k), elements[k], found, dtype)
            return found

        return SymbolicTensor(self, dtype, shape, element)

    def array(self, array: Array) -> SymbolicTensor:
        """A constant that is small, or the same throughout."""
        if array.size and is_uniform(array):
            only = self.constant(array.flat[0], array.dtype)
            return SymbolicTensor(self, array.dtype, array.shape, lambda index: only)
        return self.table([self.constant(each, array.dtype) for each in array.flat], array.dtype, array.shape)

    def reshaped(self, tensor: SymbolicTensor, shape: Sequence[Dim]) -> SymbolicTensor:
        """The same elements in another shape, which must have as many."""
        base, shape = tensor.base, tuple(shape)
        if shape == base.shape:
            return base
        view = SymbolicTensor(self, base.dtype, shape, lambda index: base.at(self._reindexed(index, shape, base.shape)))
        view.base = base
        return view

    def _pick(self, condition: Truth, then: Element, otherwise: Element, dtype: DType) -> Element:
        return self.choose(condition, lambda: then, lambda: otherwise, dtype)

    def _reindexed(self, index: Index, shape: Shape, target: Shape) -> Index:
        """The index in `target` of the same row-major place.

        Axes are taken in the smallest groups that have as many elements on both sides. Splitting heads
        then needs no division by a symbolic size, which the solver is bad at.
        """
        product = self.integers.product
        result: list[Dim] = []
        start, done = 0, 0
        for stop in range(1, len(shape) + 1):
            size = product(shape[start:stop])
            ends = (end for end in range(done, len(target) + 1) if product(target[done:end]) == size)
            end = next(ends, None)
            if end is not None:
                result += self._unflattened(self.flattened(index[start:stop], shape[start:stop]), target[done:end])
                start, done = stop, end
        return (*result, *self._unflattened(self.flattened(index[start:], shape[start:]), target[done:]))

    def _unflattened(self, place: Dim, shape: Shape) -> Index:
        index: list[Dim] = [0] * len(shape)
        axes = [axis for axis, dim in enumerate(shape) if dim != 1]
        for axis in reversed(axes[1:]):
            index[axis] = self.integers.modulo(place, shape[axis])
            place = self.integers.floor_divide(place, shape[axis])
        if axes:
            index[axes[0]] = place
        return tuple(index)


def is_uniform(array: Array) -> bool:
    """Whether all elements have the same bits."""
    bits = array.reshape(-1).view(f"u{array.dtype.itemsize}")
    return bool((bits[:MAX_LISTED] == bits[:1]).all() and (bits == bits[:1]).all())
