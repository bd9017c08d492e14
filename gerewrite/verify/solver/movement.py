"""The meanings of the operators that move elements about, without computing any."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from gerewrite.ir.dims import MAX_ELEMENTS, MAX_SIZE, Dim, Symbol
from gerewrite.verify.solver.logic import UndecidedError, all_of, any_of, implies, negation
from gerewrite.verify.solver.operations import Operation, means
from gerewrite.verify.solver.tensors import Element, Index, SymbolicTensor, Theory


@means("Transpose", "perm")
def _transpose(operation: Operation) -> SymbolicTensor:
    x = operation.operand(0)
    perm = list(operation.attrs.get("perm", reversed(range(x.rank))))
    if sorted(perm) != list(range(x.rank)):
        raise UndecidedError("the perm of a Transpose is none")
    shape = [x.shape[axis] for axis in perm]
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved == sorted(moved):
        return operation.theory.reshaped(x, shape)
    return operation.tensor(x.dtype, shape, lambda index: x.at([index[perm.index(axis)] for axis in range(x.rank)]))


@means("Concat", "axis")
def _concat(operation: Operation) -> SymbolicTensor:
    parts, theory = operation.all_operands(), operation.theory
    first = parts[0]
    axis = operation.axis(operation.attrs["axis"], first.rank)
    for part in parts[1:]:
        # onnxruntime lets an empty operand have any shape. Unless it is empty along the axis, the result is garbage.
        are_alike = operation.same_shapes(_with(part.shape, axis, 0), _with(first.shape, axis, 0))
        is_empty = any_of(theory.integers.equal(dim, 0) for dim in (first.shape[axis], *part.shape[axis : axis + 1]))
        if operation.scope.is_original:
            operation.scope.require(any_of([are_alike, is_empty]))
        operation.scope.restrict(are_alike)
    if len(parts) == 1 or any(part.rank != first.rank for part in parts):
        return first
    starts: list[Dim] = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def element(index: Index, number: int = 0) -> Element:
        def here() -> Element:
            return parts[number].at(_with(index, axis, index[axis] - starts[number]))

        if number == len(parts) - 1:
            return here()
        is_here = theory.integers.less(index[axis], starts[number + 1])
        return theory.choose(is_here, here, lambda: element(index, number + 1), first.dtype)

    return operation.tensor(first.dtype, _with(first.shape, axis, starts[-1]), element)


@means("Split", "axis split num_outputs")
def _split(operation: Operation) -> list[SymbolicTensor]:
    x, integers = operation.operand(0), operation.theory.integers
    axis = operation.axis(operation.attrs.get("axis", 0), x.rank)
    size, count = x.shape[axis], operation.outputs
    lengths = operation.numbers(1, "split")
    if lengths is None:
        lengths = [integers.floor_divide(size, count)] * count
    # Versions differ on parts that are uneven or empty.
    operation.scope.restrict(len(lengths) == count and integers.equal(sum(lengths), size))
    operation.scope.restrict(all_of(integers.less(0, length) for length in lengths))

    def part(start: Dim, length: Dim) -> SymbolicTensor:
        shape = _with(x.shape, axis, length)
        return operation.tensor(x.dtype, shape, lambda index: x.at(_with(index, axis, index[axis] + start)))

    starts: list[Dim] = [0, *itertools.accumulate(lengths)]
    return list(map(part, starts, lengths))


@means("Slice", "starts ends axes")
def _slice(operation: Operation) -> SymbolicTensor:
    x, theory = operation.operand(0), operation.theory
    starts, ends = operation.numbers(1, "starts") or [], operation.numbers(2, "ends") or []
    axes = operation.axes(operation.numbers(3, "axes") or range(len(starts)), x.rank)
    steps = operation.numbers(4, "steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) > 0:
        raise UndecidedError("the lists of a Slice differ in length")
    shape = list(x.shape)
    firsts: list[Dim] = [0] * x.rank
    strides = [1] * x.rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if isinstance(step, Symbol) or not 0 < abs(step) <= MAX_SIZE:
            raise UndecidedError("the step of a Slice is not fixed")
        if step < 0:
            # Going backwards, onnxruntime takes the largest integers for "to the very end", against the standard.
            operation.scope.restrict(theory.integers.less(end, MAX_SIZE))
        firsts[axis], shape[axis] = _sliced(theory, x.shape[axis], start, end, step)
        strides[axis] = step
    if tuple(shape) == x.shape and set(strides) == {1}:
        return x

    def element(index: Index) -> Element:
        return x.at([first + place * stride for first, place, stride in zip(firsts, index, strides, strict=True)])

    return operation.tensor(x.dtype, shape, element)


def _sliced(theory: Theory, size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first index and the length of one axis."""
    integers = theory.integers

    def clamped(place: Dim, least: int, most: Dim) -> Dim:
        if isinstance(place, int) and abs(place) > MAX_ELEMENTS:
            return most if place > 0 else integers.minimum(least, most)
        counted = integers.choose(theory.logic.resolve(integers.less(place, 0)), place + size, place)
        return integers.minimum(integers.maximum(counted, least), most)

    if step > 0:
        first, stop = clamped(start, 0, size), clamped(end, 0, size)
    else:
        first, stop = clamped(start, 0, size - 1), clamped(end, -1, size - 1)
    return first, integers.maximum(-integers.floor_divide(first - stop, step), 0)


@means("Gather", "axis")
def _gather(operation: Operation) -> SymbolicTensor:
    (x, indices), theory = operation.all_operands(), operation.theory
    integers = theory.integers
    axis = operation.axis(operation.attrs.get("axis", 0), x.rank)
    size, after = x.shape[axis], axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    # A kernel need not look at the indices of an empty result.
    is_unchecked = operation.scope.is_original and any_of(integers.equal(dim, 0) for dim in shape)
    operation.require_each(
        indices.shape, lambda index: implies(negation(is_unchecked), integers.within(indices.at(index), -size, size))
    )

    def element(index: Index) -> Element:
        place = indices.at(index[axis:after])
        counted = integers.choose(integers.less(place, 0), place + size, place)
        return x.at((*index[:axis], counted, *index[after:]))

    return operation.tensor(x.dtype, shape, element)


@means("Tile")
def _tile(operation: Operation) -> SymbolicTensor:
    x, integers = operation.operand(0), operation.theory.integers
    repeats = operation.operand(1).listed()
    if len(repeats) != x.rank:
        raise UndecidedError("a Tile has too few or too many repeats")
    operation.scope.restrict(negation(any_of(integers.less(count, 0) for count in repeats)))

    def element(index: Index) -> Element:
        places = zip(index, x.shape, repeats, strict=True)
        return x.at([place if count == 1 else integers.modulo(place, size) for place, size, count in places])

    return operation.tensor(x.dtype, list(map(integers.multiply, x.shape, repeats)), element)


@means("Pad", "mode pads value")
def _pad(operation: Operation) -> SymbolicTensor:
    x, theory = operation.operand(0), operation.theory
    integers = theory.integers
    pads, filler = operation.numbers(1, "pads") or [], operation.optional(2)
    axes = operation.axes(operation.numbers(3, "axes") or range(x.rank), x.rank)
    if len(pads) != 2 * len(axes):
        raise UndecidedError("a Pad has too few or too many pads")
    if all(pad == 0 for pad in pads):
        return x
    if operation.attrs.get("mode", "constant") != "constant" or (filler and filler.shape not in ((), (1,))):
        raise UndecidedError("the solver pads only with a constant")
    # The kernel crops before it pads, which is not the same where a crop reaches into the padding.
    operation.scope.restrict(negation(any_of(integers.less(pad, 0) for pad in pads)))
    before: list[Dim] = [0] * x.rank
    shape = list(x.shape)
    for axis, front, back in zip(axes, pads, pads[len(axes) :], strict=False):
        before[axis] = front
        shape[axis] += front + back
    value = filler.listed()[0] if filler else theory.constant(operation.attrs.get("value", 0), x.dtype)

    def element(index: Index) -> Element:
        inner = [place - front for place, front in zip(index, before, strict=True)]
        is_inside = all_of(integers.within(inner[axis], 0, x.shape[axis]) for axis in axes)
        return theory.choose(is_inside, functools.partial(x.at, inner), lambda: value, x.dtype)

    return operation.tensor(x.dtype, shape, element)


@means("Trilu", "upper")
def _trilu(operation: Operation) -> SymbolicTensor:
    x, offset, theory = operation.operand(0), operation.optional(1), operation.theory
    if x.rank < 2 or (offset and offset.shape not in ((), (1,))):
        raise UndecidedError("a Trilu has operands of other ranks than it takes")
    k = offset.listed()[0] if offset else 0
    operation.scope.restrict(theory.integers.within(k, -2 * MAX_SIZE, 2 * MAX_SIZE))

    def element(index: Index) -> Element:
        diagonal, column = index[-2] + k, index[-1]
        low, high = (diagonal, column) if operation.attrs.get("upper", 1) else (column, diagonal)
        is_kept = theory.integers.less(low, high + 1)
        return theory.choose(is_kept, lambda: x.at(index), lambda: theory.constant(0, x.dtype), x.dtype)

    return operation.tensor(x.dtype, x.shape, element)


def _with(numbers: Sequence[Dim], axis: int, number: Dim) -> tuple[Dim, ...]:
    return (*numbers[:axis], number, *numbers[axis + 1 :])
