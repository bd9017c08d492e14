"""Operators that pick, overwrite or clear elements by their indices."""

from __future__ import annotations

import math
from functools import partial
from typing import Annotated, Literal

import numpy as np

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, format_shape, lower_bound, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.algebra import (
    UNBOUNDED,
    as_array,
    axes_of,
    axis_of,
    common_dtype,
    demand,
    integers,
    listed,
    maximum,
    minimum,
    unknown_shape,
    with_data,
)
from gerewrite.ops.declaration import Flag, Sizes, declare, indices
from gerewrite.ops.library.movement import COPYING
from gerewrite.ops.portable import Mismatch, op
from gerewrite.ops.sites import I64, OperandSource, Type, Unbuildable, static

_PICKS = Trait.REARRANGES | Trait.LOOKS_UP | Trait.COMPUTES_NOTHING
Indices = Annotated[Facts, indices(into=0, axis="axis")]
Coordinates = Annotated[Facts, indices(into=0, axis=None)]
# Ends of a slice that onnxruntime takes for "as far as it goes" in either direction. ONNX does so only forwards.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def _gather_operands(site: OperandSource, want: Type, *, by_element: bool = False) -> None:
    shape = site.operand(0, want.dtype, site.with_rank(want.shape, 1)).shape
    size = shape[site.axis("axis", len(shape), 0)]
    picks = tuple(map(static, shape)) if by_element else site.pick("indices", ((2,), (), (1,), (2, 2)))
    if site.is_free(1) and site.literal(1) is None and site.maybe("variable", 0.3):
        site.operand(1, I64, picks, const=0)
    elif not by_element and isinstance(size, int) and site.maybe("in order", 0.2):
        site.constant(1, range(size))
    else:
        # Consecutive indices, which wrap round from the largest to the most negative.
        bound = max(size, 1) if isinstance(size, int) else 1
        counted = site.pick("start", (0, 1, -1)) + np.arange(math.prod(picks))
        site.constant(1, ((counted + bound) % (2 * bound) - bound).reshape(picks))


@declare("Gather", _PICKS | Trait.CONFINES, operands=_gather_operands, int32_ports=(1,))
def _gather(x: Facts, indices: Indices, *, axis: int = 0) -> Facts:
    if x.shape is None or indices.shape is None:
        return Facts(x.dtype)
    axis = axis_of(axis, len(x.shape))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    array, picks, size = as_array(x), integers(indices), x.shape[axis]
    if picks and isinstance(size, int) and not -size <= min(picks) <= max(picks) < size:
        raise Mismatch(f"indices {picks} are out of range for an axis of {size}")
    return with_data(x.dtype, shape, array.take(picks, axis) if array is not None and picks else None)


@declare("GatherElements", _PICKS, operands=partial(_gather_operands, by_element=True), int32_ports=(1,))
def _gather_elements(x: Facts, indices: Indices, *, axis: int = 0) -> Facts:
    return Facts(x.dtype, indices.shape)


def _gather_nd_operands(site: OperandSource, want: Type) -> None:
    shape = site.operand(0, want.dtype, site.with_rank(want.shape, 1)).shape
    site.attr("batch_dims", (0,))
    depth = site.pick("depth", range(1, len(shape) + 1))
    site.constant(1, [[0] * depth, [-1] * depth])


@declare("GatherND", _PICKS, operands=_gather_nd_operands)
def _gather_nd(x: Facts, indices: Coordinates, *, batch_dims: int = 0) -> Facts:
    if x.shape is None or not indices.shape or not isinstance(depth := indices.shape[-1], int):
        return Facts(x.dtype)
    return Facts(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + depth :]))


@declare(
    "NonZero",
    Trait.COUNTS | Trait.SIZED_BY_VALUES | Trait.COMPUTES_NOTHING,
    operands=lambda site, want: site.operand(0, site.some_dtype(), site.with_rank(want.shape, 1)),
)
def _non_zero(x: Facts) -> Facts:
    # For a scalar the specification gives no rows, and the runtime one.
    return Facts(I64, (len(x.shape) if x.shape else unknown_dim(), unknown_dim()))


def _slice_operands(site: OperandSource, want: Type) -> None:
    axes = site.literal(3) or []
    least_rank = max([1, *(axis + 1 if axis >= 0 else -axis for axis in axes)])
    shape = site.operand(0, want.dtype, site.with_rank(want.shape, least_rank)).shape
    length = next((len(fixed) for port in range(1, 5) if isinstance(fixed := site.literal(port), list)), None)
    if not axes and site.has(3):
        axes = site.some_axes("axes", range(len(shape)), len(shape))
    elif not axes:
        axes = list(range(length or min(len(shape), 2 if site.maybe("two", 0.3) else 1)))
    axes = site.earlier["axes"] = axes[:length]
    starts, ends, steps = [], [], []
    for k, axis in enumerate(axes):
        step = site.weighted(f"step{k}", {1: 6, 2: 2, -1: 2}) if site.has(4) else 1
        size = shape[axis] if isinstance(shape[axis], int) else 4
        far_end = UNBOUNDED if step > 0 else -UNBOUNDED
        starts.append(site.weighted(f"start{k}", {0: 5, 1: 3, -1: 9 if step < 0 else 1, -2: 1}))
        ends.append(site.pick(f"end{k}", (far_end, size, 2, 1, -1), (4, 2, 2, 1, 2)))
        steps.append(step)
    for port, numbers in enumerate((starts, ends, axes, steps), 1):
        site.constant(port, numbers)


@declare("Slice", COPYING | Trait.LOOKS_UP, operands=_slice_operands, period_port=4, int32_ports=(1, 2, 3, 4))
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
            array = array.take(slice_indices(array.shape[axis], *bounds), axis)
        else:
            array = None
    return with_data(x.dtype, tuple(dims), array)


def slice_indices(size: int, start: int, end: int, step: int) -> range:
    """The indices that a Slice takes from an axis.

    Going backwards, ONNX clamps the start to 0 where Python clamps it to -1.
    """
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
        return len(slice_indices(size, start, end, step))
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


Reduction = Literal["none", "add", "mul", "max", "min"]


def _scatter_nd_operands(site: OperandSource, want: Type) -> None:
    dtype, shape = site.operand(0, want.dtype, site.with_rank(want.shape, 1))
    if not shape or shape[0] == 0:
        raise Unbuildable
    site.constant(1, [[site.pick("row", (0, -1))]])
    site.operand(2, dtype, (1, *shape[1:]))


@declare("ScatterND", Trait.KEEPS_MAGNITUDE, operands=_scatter_nd_operands)
def _scatter_nd(x: Facts, indices: Coordinates, updates: Facts, *, reduction: Reduction = "none") -> Facts:
    if x.shape is not None and indices.shape and updates.shape is not None and isinstance(indices.shape[-1], int):
        slices = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
        for needed, given in zip(slices, updates.shape, strict=False) if len(slices) == len(updates.shape) else ():
            demand(needed, given)
    return Facts(common_dtype(x, updates), x.shape)


def _scatter_elements_operands(site: OperandSource, want: Type) -> None:
    dtype, shape = site.operand(0, want.dtype, site.with_rank(want.shape, 1))
    if not shape or 0 in shape:
        raise Unbuildable
    site.axis("axis", len(shape), 0)
    one_element = (1,) * len(shape)
    site.constant(1, np.full(one_element, site.pick("index", (0, -1))))
    site.operand(2, dtype, one_element)


@declare("ScatterElements", Trait.KEEPS_MAGNITUDE, operands=_scatter_elements_operands)
def _scatter_elements(
    x: Facts, indices: Indices, updates: Facts, *, axis: int = 0, reduction: Reduction = "none"
) -> Facts:
    return Facts(common_dtype(x, updates), x.shape)


def _trilu_operands(site: OperandSource, want: Type) -> None:
    site.operand(0, want.dtype, site.with_rank(want.shape, 2))
    site.constant(1, site.pick("k", (0, 1, -1, 5)))


def _trilu_body(x: Value, k: Value | None, *, upper: int) -> list[Value]:
    shape = op.Shape(x)
    rows, columns = (op.Range(0, op.Gather(shape, axis), 1) for axis in (-2, -1))
    # The number of the diagonal that each element lies on.
    diagonal = columns - op.Unsqueeze(rows, axes=[1])
    is_beyond = op.Less if upper else op.Greater
    return [op.Where(is_beyond(diagonal, 0 if k is None else k), 0, x)]


@declare(
    "Trilu", Trait.SELECTS | Trait.KEEPS_MAGNITUDE | Trait.COMPUTES_NOTHING, body=_trilu_body, operands=_trilu_operands
)
def _trilu(x: Facts, k: Sizes | None = None, *, upper: Flag = 1) -> Facts:
    """The upper or the lower triangle of each matrix, with zeros elsewhere."""
    if x.shape is not None and len(x.shape) < 2:
        raise Mismatch(f"{format_shape(x.shape)} holds no matrix")
    return Facts(x.dtype, x.shape)
