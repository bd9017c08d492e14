"""Operators that move, pick or make elements without computing on them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from gerewrite.ir.desc import Facts, tracks_data
from gerewrite.ir.dims import Dim, Shape, format_shape, lower_bound, product, unknown_dim
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import (
    UNBOUNDED,
    agree,
    as_array,
    axes_of,
    axis_of,
    broadcast,
    common_dtype,
    integers,
    listed,
    maximum,
    minimum,
    unknown_shape,
    with_data,
)
from gerewrite.ops.declaration import Sizes, declare, indices
from gerewrite.ops.portable import Content, Mismatch, Port, derived
from gerewrite.ops.sites import F32, I64

MOVES = Trait.REARRANGES | Trait.CONFINES
Indices = Annotated[Facts, indices(into=0, axis="axis")]
Coordinates = Annotated[Facts, indices(into=0, axis=None)]
# Range takes any dtype, so a literal there is like its siblings.
Bound = Annotated[Facts, Port("", content=Content.SIZES)]
_ZERO = np.zeros(1, np.float32)
# Ends of a slice that onnxruntime takes for "as far as it goes" in either direction. ONNX does so only forwards.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def _sizes(facts: Facts) -> Shape | None:
    """A shape tensor's elements, as the dims of a result."""
    elements = listed(facts)
    if elements is not None and any(isinstance(size, int) and size < 0 for size in elements):
        raise Mismatch(f"shape {format_shape(elements)} has a negative size")
    return None if elements is None else tuple(unknown_dim() if size is None else size for size in elements)


@declare("Shape")
def _shape(x: Facts, *, start: int = 0, end: int | None = None) -> Facts:
    if x.shape is None:
        return Facts(I64, unknown_shape(1))
    return with_data(I64, (len(x.shape[start:end]),), x.shape[start:end])


@declare("Size")
def _size(x: Facts) -> Facts:
    return with_data(I64, (), None if x.shape is None else [product(x.shape)])


@declare("Flatten", MOVES)
def _flatten(x: Facts, *, axis: int = 1) -> Facts:
    if x.shape is None:
        return Facts(x.dtype, unknown_shape(2))
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return with_data(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])), x.data)


def _ones(shape: Shape | None) -> list[int] | None:
    if shape is None or not all(isinstance(dim, int) for dim in shape):
        return None
    return [axis for axis, dim in enumerate(shape) if dim == 1]


@declare("Squeeze", MOVES)
def _squeeze(x: Facts, *, axes: Sequence[int] | None = derived(_ones)) -> Facts:
    if x.shape is None or axes is None:
        return Facts(x.dtype)
    dropped = axes_of(axes, len(x.shape))
    for axis in dropped:
        agree(x.shape[axis], 1, f"squeezed dim {axis} and 1")
    return with_data(x.dtype, tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped), x.data)


@declare("Unsqueeze", MOVES)
def _unsqueeze(x: Facts, *, axes: Sequence[int]) -> Facts:
    if x.shape is None:
        return Facts(x.dtype)
    dims = list(x.shape)
    for axis in sorted(axes_of(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return with_data(x.dtype, tuple(dims), x.data)


def _reversed_axes(shape: Shape | None) -> list[int] | None:
    return None if shape is None else list(reversed(range(len(shape))))


@declare("Transpose", MOVES)
def _transpose(x: Facts, *, perm: Sequence[int] | None = derived(_reversed_axes)) -> Facts:
    if x.shape is None or perm is None:
        return Facts(x.dtype, unknown_shape(None if perm is None else len(perm)))
    if sorted(perm) != list(range(len(x.shape))):
        raise Mismatch(f"perm {list(perm)} does not fit rank {len(x.shape)}")
    array = as_array(x)
    return with_data(x.dtype, tuple(x.shape[i] for i in perm), None if array is None else array.transpose(perm))


@declare("Concat", MOVES)
def _concat(*xs: Facts, axis: int) -> Facts:
    dtype = common_dtype(*xs)
    shapes = [x.shape for x in xs if x.shape is not None]
    if not shapes:
        return Facts(dtype)
    axis, dims = axis_of(axis, len(shapes[0])), list(shapes[0])
    # onnxruntime passes over an operand that has no elements, whatever its dims.
    has_empty, is_ragged = any(0 in shape for shape in shapes), False
    for shape in shapes[1:]:
        if len(shape) != len(dims):
            raise Mismatch(f"cannot join {format_shape(shapes[0])} and {format_shape(shape)}")
        for i, dim in enumerate(shape):
            if i == axis:
                dims[i] += dim
            elif has_empty and dims[i] != dim:
                dims[i], is_ragged = unknown_dim(), True
            else:
                dims[i] = agree(dims[i], dim, f"the sizes of axis {i}")
    if len(shapes) < len(xs) or (is_ragged and any(0 in shape and shape[axis] != 0 for shape in shapes)):
        dims[axis] = unknown_dim()
    arrays = [array for x in xs if (array := as_array(x)) is not None] if tracks_data(dtype, tuple(dims)) else []
    return with_data(dtype, tuple(dims), np.concatenate(arrays, axis) if len(arrays) == len(xs) else None)


def _count_parts(attrs: Mapping[str, object]) -> int | None:
    split, count = attrs.get("split"), attrs.get("num_outputs")
    if isinstance(split, list | tuple):
        return len(split)
    return count if isinstance(count, int) else None


@declare("Split", MOVES, outputs="parts*", count_outputs=_count_parts)
def _split(
    x: Facts, *, split: Sequence[int] | None = None, axis: int = 0, num_outputs: int | None = None
) -> list[Facts]:
    count = len(split) if split is not None else num_outputs or 1
    if x.shape is None:
        return [Facts(x.dtype)] * count
    axis = axis_of(axis, len(x.shape))
    size = x.shape[axis]
    if split is None:
        part = (size + count - 1) // count
        sizes: Sequence[Dim] = [part] * (count - 1) + [size - part * (count - 1)]
    else:
        agree(size, sum(split), "the size of the axis and the sum of its parts")
        sizes = split
    if any(isinstance(part, int) and part < 0 for part in sizes):
        raise Mismatch(f"cannot split {size} into {count} parts")
    array, bounds = as_array(x), [part for part in sizes if isinstance(part, int)]
    parts: Sequence[Any] = [None] * count if array is None else np.split(array, np.cumsum(bounds)[:-1], axis)
    shapes = [(*x.shape[:axis], part, *x.shape[axis + 1 :]) for part in sizes]
    return [with_data(x.dtype, shape, part) for shape, part in zip(shapes, parts, strict=True)]


@declare("Gather", MOVES)
def _gather(x: Facts, indices: Indices, *, axis: int = 0) -> Facts:
    if x.shape is None or indices.shape is None:
        return Facts(x.dtype)
    axis = axis_of(axis, len(x.shape))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    array, picks, size = as_array(x), integers(indices), x.shape[axis]
    if picks and isinstance(size, int) and not -size <= min(picks) <= max(picks) < size:
        raise Mismatch(f"indices {picks} are out of range for an axis of {size}")
    return with_data(x.dtype, shape, array.take(picks, axis) if array is not None and picks else None)


@declare("GatherElements", Trait.REARRANGES)
def _gather_elements(x: Facts, indices: Indices, *, axis: int = 0) -> Facts:
    return Facts(x.dtype, indices.shape)


@declare("GatherND", Trait.REARRANGES)
def _gather_nd(x: Facts, indices: Coordinates, *, batch_dims: int = 0) -> Facts:
    if x.shape is None or not indices.shape or not isinstance(depth := indices.shape[-1], int):
        return Facts(x.dtype)
    return Facts(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + depth :]))


@declare("Slice", MOVES)
def _slice(x: Facts, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Facts:
    if x.shape is None:
        return Facts(x.dtype)
    begin, end = listed(starts), listed(ends)
    which = integers(axes)
    if axes is None and begin is not None:
        which = list(range(len(begin)))
    if which is None:
        return Facts(x.dtype, unknown_shape(len(x.shape)))
    blank = (None,) * len(which)
    strides = (1,) * len(which) if steps is None else listed(steps)
    columns = [blank if column is None else column for column in (begin, end, strides)]
    if any(len(column) != len(which) for column in columns):
        raise Mismatch("starts, ends, axes and steps differ in length")
    dims, array = list(x.shape), as_array(x)
    for axis, *bounds in zip(axes_of(which, len(dims)), *columns, strict=True):
        dims[axis] = _slice_length(dims[axis], *bounds)
        if array is not None and all(isinstance(bound, int) for bound in (dims[axis], *bounds)):
            array = array.take(_slice_range(array.shape[axis], *bounds), axis)
        else:
            array = None
    return with_data(x.dtype, tuple(dims), array)


def _slice_range(size: int, start: int, end: int, step: int) -> range:
    """The indices of a slice. Going backwards, ONNX clamps the start to 0 where Python clamps it to -1."""
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice_length(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if step == 0:
        raise Mismatch("a step is 0")
    if start is None or end is None or not isinstance(step, int):
        return unknown_dim()
    if step < 0 and isinstance(end, int) and end in OPEN_ENDS:
        return unknown_dim()
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(_slice_range(size, start, end, step))
    if step < 0:
        whole = (
            isinstance(start, int)
            and isinstance(end, int)
            and (start == -1 or start >= UNBOUNDED)
            and end <= -UNBOUNDED
        )
        return (size - step - 1) // -step if whole else unknown_dim()
    first, stop = _from_the_front(start, size), _from_the_front(end, size)
    if first is None or stop is None:
        return unknown_dim()
    # A start beyond the end, or an end before the start, needs no clamping: the length is 0 either way.
    if lower_bound(start) < 0:
        first = maximum(first, 0)
    if lower_bound(end) >= 0:
        stop = minimum(stop, size)
    return (maximum(stop - first, 0) + step - 1) // step


def _from_the_front(bound: Dim, size: Dim) -> Dim | None:
    """A bound of a forward slice as an offset from the front; None if it may count from either end."""
    if isinstance(bound, int) and abs(bound) >= UNBOUNDED:
        return size if bound > 0 else 0
    if lower_bound(bound) >= 0:
        return bound
    return size + bound if lower_bound(-bound) > 0 else None


@declare("Tile", MOVES)
def _tile(x: Facts, repeats: Sizes) -> Facts:
    counts = _sizes(repeats)
    if x.shape is None or counts is None:
        known = x.shape if counts is None else counts
        return Facts(x.dtype, unknown_shape(None if known is None else len(known)))
    if len(counts) != len(x.shape):
        raise Mismatch(f"{len(counts)} repeats do not fit rank {len(x.shape)}")
    return Facts(x.dtype, tuple(dim * count for dim, count in zip(x.shape, counts, strict=True)))


@declare("Expand", MOVES)
def _expand(x: Facts, shape: Sizes) -> Facts:
    result: Any = broadcast([x.shape, _sizes(shape)])
    array = as_array(x) if tracks_data(x.dtype, result) else None
    return with_data(x.dtype, result, None if array is None else np.broadcast_to(array, result))


@declare("ConstantOfShape", Trait.CONFINES)
def _constant_of_shape(shape: Sizes, *, value: object = _ZERO) -> Facts:
    fill = Tensor.of(value).facts()
    result: Any = _sizes(shape)
    tracked = fill.data is not None and tracks_data(fill.dtype, result)
    return with_data(fill.dtype, result, (fill.data or ())[:1] * math.prod(result) if tracked else None)


@declare("Range", Trait.CONFINES)
def _range(start: Bound, limit: Bound, delta: Bound) -> Facts:
    dtype = common_dtype(start, limit, delta)
    first, last, step = ((facts.data or (None,))[0] for facts in (start, limit, delta))
    if first is None or last is None or not isinstance(step, int) or step == 0:
        return Facts(dtype, unknown_shape(1))
    span = last - first if step > 0 else first - last
    count = maximum((span + abs(step) - 1) // abs(step), 0)
    tracked = isinstance(count, int) and tracks_data(dtype, (count,))
    return with_data(dtype, (count,), [first + step * i for i in range(int(count))] if tracked else None)


@declare("Pad")
def _pad(x: Facts, pads: Sizes, constant_value: Facts | None = None, *, mode: str = "constant") -> Facts:
    dtype, amounts = common_dtype(x, constant_value), listed(pads)
    if x.shape is None:
        return Facts(dtype, unknown_shape(None if amounts is None else len(amounts) // 2))
    rank = len(x.shape)
    amounts = (None,) * (2 * rank) if amounts is None else amounts
    if len(amounts) != 2 * rank:
        raise Mismatch(f"{len(amounts)} pads do not fit rank {rank}")
    sides = zip(x.shape, amounts[:rank], amounts[rank:], strict=True)
    dims = tuple(unknown_dim() if a is None or b is None else dim + a + b for dim, a, b in sides)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise Mismatch(f"pads {format_shape(amounts)} cut more than {format_shape(x.shape)} has")
    return Facts(dtype, dims)


@declare("OneHot")
def _one_hot(
    indices: Annotated[Facts, Port("", dtype=I64)],
    depth: Sizes,
    values: Annotated[Facts, Port("", dtype=F32)],
    *,
    axis: int = -1,
) -> Facts:
    if indices.shape is None:
        return Facts(values.dtype)
    dims, size = list(indices.shape), (depth.data or (None,))[0]
    if isinstance(size, int) and size < 0:
        raise Mismatch(f"the depth is {size}")
    dims.insert(axis_of(axis, len(dims) + 1), unknown_dim() if size is None else size)
    return Facts(values.dtype, tuple(dims))
