"""Which columns of a tensor a value holds, however the exporter has written their selection.

The operators between the two are run on a probe that has the columns' numbers in the place of their elements.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gerewrite import Application, Trait, Value, as_ints, call_of, op
from gerewrite_passes._values import Array

# The operators that `_moved` can run on a probe, besides those that only reshape.
_MOVES = (op.Transpose, op.Slice, op.Split, op.Gather, op.Expand, op.Tile)
_MAX_DEPTH = 12
_MAX_WIDTH = 1 << 17


class Columns(NamedTuple):
    """What a value holds of a source, whose last axis has the columns.

    `numbers` has the value's rank. It counts the columns from 1, and a negated one has a minus sign. `rows` says
    where the source's other axes have gone; at those, `numbers` has size 1.
    """

    numbers: Array
    rows: tuple[int, ...]

    def picked(self) -> list[int] | None:
        """The numbers, if they all lie along the last axis, and the rows are in their order."""
        last = self.numbers.ndim - 1
        if last < 0 or last in self.rows or self.numbers.size != self.numbers.shape[last]:
            return None
        return self.numbers.ravel().tolist() if list(self.rows) == sorted(self.rows) else None


def sources_of(value: Value) -> Iterator[Value]:
    """The values that this one only moves elements of, the nearest first."""
    for _ in range(_MAX_DEPTH):
        call = call_of(value)
        if call is None or not _moves(call):
            return
        value = call.inputs[0]
        yield value


def _moves(call: Application) -> bool:
    return Trait.RESHAPES in call.op.traits or call.op in _MOVES


def columns_of(value: Value, source: Value) -> list[int] | None:
    """The numbers of the columns, if the value has the source's rank and differs only along the last axis."""
    found = trace(value, source)
    return found.picked() if found is not None and value.rank == source.rank else None


def span(start: int, stop: int, step: int = 1) -> list[int]:
    """The numbers of the columns `[start:stop:step]`."""
    return list(range(start + 1, stop + 1, step))


def trace(value: Value, source: Value, depth: int = _MAX_DEPTH) -> Columns | None:
    """None unless the value is made of the source's columns alone, and in the same way in each row."""
    if not source.shape or not isinstance(width := source.shape[-1], int) or width > _MAX_WIDTH:
        return None
    if value is source:
        last = len(source.shape) - 1
        return Columns(np.arange(1, width + 1).reshape([1] * last + [width]), tuple(range(last)))
    call = call_of(value)
    if call is None or not depth or value.shape is None or not (_moves(call) or call.op in (op.Neg, op.Concat)):
        return None
    operands = call.inputs if call.op is op.Concat else call.inputs[:1]
    parts = [part for each in operands if (part := trace(each, source, depth - 1)) is not None]
    if len(parts) < len(operands):
        return None
    rows = _rows_after(call, parts[0].rows)
    # An operator that cuts, joins or repeats along a row axis shows in the inferred size there.
    if rows is None or any(axis >= len(value.shape) for axis in rows):
        return None
    if tuple(value.shape[axis] for axis in rows) != source.shape[:-1]:
        return None
    shape = as_ints([1 if axis in rows else dim for axis, dim in enumerate(value.shape)])
    if shape is None or np.prod(shape, dtype=float) > _MAX_WIDTH:
        return None
    numbers = _moved(call, parts, value, shape)
    return None if numbers is None or list(numbers.shape) != shape else Columns(numbers, rows)


def _rows_after(call: Application, rows: tuple[int, ...]) -> tuple[int, ...] | None:
    """Where the row axes of the first operand are in the result."""
    rank = call.inputs[0].rank
    if call.op is op.Transpose:
        return tuple(call.attrs["perm"].index(axis) for axis in rows)
    if call.op is op.Unsqueeze:
        new_rank = rank + len(call.attrs["axes"])
        added = {axis % new_rank for axis in call.attrs["axes"]}
        kept = [axis for axis in range(new_rank) if axis not in added]
        return tuple(kept[axis] for axis in rows)
    if call.op is op.Squeeze and call.attrs["axes"]:
        removed = {axis % rank for axis in call.attrs["axes"]}
        return None if removed & set(rows) else tuple(axis - sum(each < axis for each in removed) for axis in rows)
    if Trait.RESHAPES in call.op.traits:
        return rows if rows == tuple(range(len(rows))) else None
    if call.op is op.Gather:
        along, index_rank = call.attrs["axis"] % rank, call.inputs[1].rank
        if along in rows or index_rank is None:
            return None
        return tuple(axis + index_rank - 1 if axis > along else axis for axis in rows)
    return rows


def _moved(call: Application, parts: list[Columns], result: Value, shape: list[int]) -> Array | None:
    """The operator's result for the probe."""
    numbers, rows = parts[0]
    if call.op is op.Neg:
        return -numbers
    if call.op is op.Transpose:
        return numbers.transpose(call.attrs["perm"])
    if Trait.RESHAPES in call.op.traits:
        return numbers.reshape(shape) if numbers.size == np.prod(shape) else None
    if call.op in (op.Expand, op.Tile):
        if len(shape) != numbers.ndim or not numbers.size:
            return None
        return np.tile(numbers, [wide // narrow for wide, narrow in zip(shape, numbers.shape, strict=True)])
    if call.op is op.Slice:
        return _sliced(call, parts[0])
    axis = call.attrs["axis"] % numbers.ndim
    if axis in rows or any(part.rows != rows for part in parts):
        return None
    if call.op is op.Concat:
        return np.concatenate([part.numbers for part in parts], axis)
    if call.op is op.Gather:
        indices = call.inputs[1].const
        size = numbers.shape[axis]
        is_within = indices is not None and all(-size <= each < size for each in indices.flat)
        return numbers.take(indices, axis) if is_within else None
    assert result.producer is not None
    earlier = as_ints([each.shape[axis] if each.shape else None for each in result.producer.outputs[: result.index]])
    return None if earlier is None else numbers.take(sum(earlier) + np.arange(shape[axis]), axis)


def _sliced(call: Application, operand: Columns) -> Array | None:
    numbers = operand.numbers
    starts, ends, axes, steps = (each and as_ints(each.elements) for each in call.inputs[1:])
    if starts is None or ends is None:
        return None
    axes = list(range(len(starts))) if call.inputs[3] is None else axes
    steps = [1] * len(starts) if call.inputs[4] is None else steps
    if axes is None or steps is None:
        return None
    index = [slice(None)] * numbers.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=False):
        if axis % numbers.ndim in operand.rows or step < 1:
            return None
        index[axis] = slice(start, end, step)
    return numbers[tuple(index)]
