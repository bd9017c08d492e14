"""Slices, Concats and scatters that undo or continue each other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gerewrite import (
    Application,
    Node,
    Operator,
    Value,
    as_ints,
    as_scalar,
    can_stand_for,
    decline,
    has_one_reader,
    is_positive,
    is_replaceable,
    named,
    node_rule,
    one_of,
    op,
    require,
    require_one_reader,
    rule,
    slice_indices,
)
from gerewrite_passes._values import Dim

_END = 2**63 - 1


class AxisSlice(NamedTuple):
    """A slice along one axis."""

    start: int
    end: int
    step: int


@rule(
    lambda x, starts, ends, starts2, ends2, axes=None, steps=None, axes2=None, steps2=None: op.Slice(
        named("middle", op.Slice(x, starts, ends, axes, steps)), starts2, ends2, axes2, steps2
    ),
    only=is_replaceable,
)
def merge_slices(
    x: Value,
    middle: Value,
    starts: Value,
    ends: Value,
    axes: Value | None,
    steps: Value | None,
    starts2: Value,
    ends2: Value,
    axes2: Value | None,
    steps2: Value | None,
) -> Value:
    """Turn two Slices with constant bounds into one."""
    require_one_reader(middle)
    merged = _bounds_by_axis(x, starts, ends, axes, steps)
    for axis, bounds in _bounds_by_axis(middle, starts2, ends2, axes2, steps2).items():
        size = x.shape[axis] if x.shape else None
        merged[axis] = _compose(merged[axis], bounds, size) if axis in merged else bounds
    sliced = sorted(merged)
    first, last, strides = map(list, zip(*(merged[axis] for axis in sliced), strict=True))
    return op.Slice(x, first, last, sliced, strides)


def _bounds_by_axis(
    x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None
) -> dict[int, AxisSlice]:
    first, last = _constant_integers(starts), _constant_integers(ends)
    sliced = list(range(len(first))) if axes is None else _constant_integers(axes)
    strides = [1] * len(first) if steps is None else _constant_integers(steps)
    if min(sliced) < 0:
        if x.rank is None:
            decline("an axis is counted from the end, and the rank is unknown")
        sliced = [axis % x.rank for axis in sliced]
    return {axis: AxisSlice(*bounds) for axis, *bounds in zip(sliced, first, last, strides, strict=True)}


def _constant_integers(value: Value) -> list[int]:
    numbers = as_ints(value.elements) if value.is_const else None
    if not numbers:
        decline("the bounds are not constant")
    return numbers


def _compose(first: AxisSlice, second: AxisSlice, size: Dim | None) -> AxisSlice:
    if isinstance(size, int) and size:
        return _compose_at_size(first, second, size)
    require(min(*first, *second) >= 0, "a bound is counted from the end, and the size is not fixed")
    start = first.start + second.start * first.step
    end = first.start + second.end * first.step
    return AxisSlice(min(start, _END), min(end, first.end), min(first.step * second.step, _END))


def _compose_at_size(first: AxisSlice, second: AxisSlice, size: int) -> AxisSlice:
    outer = _indices(size, first)
    inner = _indices(len(outer), second) if outer else outer
    if not inner:
        return AxisSlice(0, 0, 1)
    step = outer.step * inner.step if len(inner) > 1 else 1
    start, last = outer[inner[0]], outer[inner[-1]]
    if step > 0:
        return AxisSlice(start, last + 1, step)
    # An end of -1 would be counted from the back, so "before the first" is written from there too.
    return AxisSlice(start, last - 1 if last else -size - 1, step)


def _indices(size: int, bounds: AxisSlice) -> range:
    # onnxruntime reads the largest integers as "to the end" in either direction.
    require(bounds.step > 0 or bounds.end < 2**31 - 1, "runtimes differ on this slice")
    return slice_indices(size, *bounds)


# To flatten a chain from the inside out would copy its operands again at each link.
@node_rule(op.Concat, only=is_replaceable, backwards=True)
def merge_concats(node: Node) -> Value:
    """Flatten Concats along one axis into one, drop their empty operands, and undo a Split."""
    call = node.portable(op.Concat)
    if call is None:
        decline("it is not a plain Concat", matched=False)
    result, axis = node.outputs[0], call.attrs["axis"]

    def along_axis(other: Node | None, operator: Operator) -> Application | None:
        found = None if other is None else other.portable(operator)
        if other is None or found is None or not is_replaceable(other):
            return None
        offset = found.attrs["axis"] - axis
        return found if not offset or (result.rank and offset % result.rank == 0) else None

    first = call.inputs[0].producer
    if first is not None and first.outputs == tuple(call.inputs) and (split := along_axis(first, op.Split)):
        return op.Identity(split.inputs[0])
    operands: list[Value] = []
    waiting = call.inputs[::-1]
    while waiting:
        value = waiting.pop()
        if (inner := along_axis(value.producer, op.Concat)) and has_one_reader(value) and len(value.uses) == 1:
            waiting += reversed(inner.inputs)
        else:
            operands.append(value)
    operands = _without_empty(operands, axis)
    if operands == call.inputs:
        is_nested = any(value.producer and value.producer.is_a(op.Concat) for value in operands)
        require(is_nested, "no operand is empty or a Concat", matched=False)
        decline("the inner Concat is along another axis, or has other readers")
    require(operands, "all its operands are empty")
    return op.Concat(*operands, axis=axis)


def _without_empty(operands: list[Value], axis: int) -> list[Value]:
    """An empty operand may have any other sizes. Where all are empty, the result has those of the first."""
    first = operands[0]
    kept = [value for value in operands if not value.shape or value.shape[axis] != 0]
    if not kept or kept[0] is first:
        return kept
    has_elements = any(value.shape and all(map(is_positive, value.shape)) for value in kept)
    is_like_next = _other_sizes(first, axis) == _other_sizes(kept[0], axis)
    return kept if has_elements or is_like_next else [first, *kept]


def _other_sizes(value: Value, axis: int) -> list[Dim] | None:
    if not value.shape:
        return None
    return [dim for index, dim in enumerate(value.shape) if index != axis % len(value.shape)]


@node_rule(op.onnx.TopK)
def empty_top_k_to_slice(node: Node) -> tuple[Value, Value]:
    """Turn a TopK of no elements into a Slice. ONNX's shape inference refuses a k that has been folded to 0."""
    require(len(node.inputs) == 2 and as_scalar(node.inputs[1]) == 0, "its k is not a constant 0", matched=False)
    nothing = op.Slice(node.in_ports[0].value, [0], [0], [node.attrs.get("axis", -1)])
    return nothing, op.Cast(nothing, to=np.int64)


def _scatter_by_rows(x: Value, indices: Value, count: Value, updates: Value) -> Value:
    counted = op.Range(0, count, 1)
    rows = one_of(op.Unsqueeze(counted, axes=[1]), op.Reshape(counted, [-1, 1]), indices)
    return named("result", op.onnx.ScatterND(x, rows, updates))


@rule(_scatter_by_rows, shared=True)
def remove_whole_scatters(x: Value, indices: Value | None, count: Value | None, updates: Value, result: Value) -> Value:
    """Replace a ScatterND that overwrites every row in order, as `x[:] = new` is exported, with its updates."""
    if not x.shape:
        decline("the number of rows is unknown")
    rows = x.shape[0]
    if count is not None:
        require(count.elements == (rows,), "the range is not known to cover every row")
    else:
        numbers = None if indices is None else indices.const
        is_column = numbers is not None and numbers.shape == (rows, 1)
        require(
            is_column and numbers is not None and np.array_equal(numbers[:, 0], np.arange(len(numbers))),
            "the indices are not known to be every row in order",
        )
    is_alike = updates.shape is not None and len(updates.shape) == len(x.shape) and updates.dtype == x.dtype
    sizes = zip(updates.shape or (), x.shape, strict=False)
    # A size of the result that is a number must stay one, and one that is not must not become one.
    are_sizes_kept = all(new == old for new, old in sizes if isinstance(new, int) or isinstance(old, int))
    require(is_alike and are_sizes_kept, "the updates have another type")
    return updates if can_stand_for(updates, result) else op.Identity(updates)
