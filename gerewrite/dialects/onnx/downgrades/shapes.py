"""Steps for the operators that take shapes, axes and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gerewrite.dialects.onnx.downgrades.calls import INT64, Downgrade, Results, cast, changed, known, size_along
from gerewrite.dialects.table import split_parts
from gerewrite.errors import SpellingError
from gerewrite.ir.dims import Dim, bounds_of, lower_bound
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import rank_of
from gerewrite.ops.algebra import axes_of, axis_of
from gerewrite.ops.portable import op

_BOOL = np.dtype(bool)
_END = np.iinfo(np.int64).max


@changed("Shape", 15)
def _shape(call: Downgrade) -> Results | None:
    start, end = call.take("start"), call.take("end")
    if not start and end is None:
        return None
    return [op.Slice(op.Shape(call.inputs[0]), [start], [_END if end is None else end])]


@changed("Reshape", 14)
def _reshape(call: Downgrade) -> Results | None:
    """Without `allowzero`, a size of 0 stands for the input's dim at that place."""
    if not call.take("allowzero"):
        return None
    x, shape = call.inputs
    sizes = shape.elements if known(shape) is None else known(shape)
    if sizes is not None and not any(map(_may_be_zero, sizes)):
        return None
    if sizes is not None and (fixed := _as_fixed_sizes(x, sizes)) is not None:
        return [op.Reshape(x, fixed)]
    if sizes is None or any(size is None or lower_bound(size) < 0 for size in sizes):
        shape = _without_minus_one(call, x, shape)
    # The input first gets a dim of 0 wherever the result has one, and a dim of 1 elsewhere.
    zeros_and_ones = op.Concat(cast(cast(shape, _BOOL), INT64), [1], axis=0)
    return [op.Reshape(op.Expand(op.Reshape(x, [-1]), zeros_and_ones), shape)]


def _may_be_zero(size: Dim | None) -> bool:
    return size is None or bounds_of(size).least <= 0 <= bounds_of(size).most


def _as_fixed_sizes(x: Value, sizes: Any) -> list[int] | None:
    """A constant shape that gives these sizes even where some are 0, if there is one."""
    dims = dict(enumerate(x.shape or ()))
    copied = [axis for axis, size in enumerate(sizes) if _may_be_zero(size) and size is not None]
    copied = [axis for axis in copied if dims.get(axis) == sizes[axis]]
    others = [size for axis, size in enumerate(sizes) if axis not in copied]
    computed = [size for size in others if not isinstance(size, int) or size <= 0]
    if len(computed) > 1:
        return None
    rest = [dim for axis, dim in dims.items() if axis not in copied]
    missing: Any
    if not computed or not copied:
        missing = -1
    elif computed == [-1] and all(isinstance(dim, int) and dim > 0 for dim in rest):
        # A -1 cannot stand beside a 0.
        missing = math.prod(rest) // -math.prod(others)
    else:
        return None
    return [0 if axis in copied else missing if size in computed else size for axis, size in enumerate(sizes)]


def _without_minus_one(call: Downgrade, x: Value, shape: Value) -> Value:
    """ONNX forbids a -1 beside a 0. onnxruntime then leaves the zeros out, of both shapes, to work out the -1."""
    is_zero = cast(op.Equal(shape, 0), INT64)
    dims = op.Shape(x)
    dims = dims + cast(op.Equal(dims, 0), INT64) * op.ReduceMax(op.Concat(is_zero, [0], axis=0))
    missing = op.ReduceProd(op.Concat(dims, [-1], axis=0)) / op.ReduceProd(op.Concat(shape + is_zero, [1], axis=0))
    resolved: Value = op.Where(op.Less(shape, 0), missing, shape)
    return resolved


def _is_among(axes: Value, rank: int) -> Value:
    """For each axis of that rank, whether it is one of some computed `axes`."""
    from_the_front = op.Mod(op.Reshape(axes, [-1]), max(rank, 1))
    matches = op.Equal(np.arange(rank).reshape(-1, 1), op.Concat(from_the_front, [-1], axis=0))
    return cast(op.ReduceMax(cast(matches, INT64), axes=[1], keepdims=0), _BOOL)


def _count_of(axes: Value) -> int:
    if axes.shape is None or not all(isinstance(dim, int) for dim in axes.shape):
        raise SpellingError("its axes are computed, and their number is not known")
    return math.prod(axes.shape)  # type: ignore[arg-type]


@changed("Squeeze Unsqueeze", 13)
def _squeeze(call: Downgrade) -> Results | None:
    x, axes = call.operands(2)
    call.inputs = [x]
    if axes is None:
        return None
    if known(axes) is not None or not _count_of(axes):
        if known(axes):
            call.attrs["axes"] = known(axes)
        # onnxruntime takes an empty list for none, and so drops every axis of size 1.
        return None if known(axes) or call.type == "Squeeze" else [x]
    if call.type == "Squeeze":
        shape = call.add("Compress", op.Shape(x), op.Not(_is_among(axes, rank_of(x))))
    else:
        is_old = cast(op.Not(_is_among(axes, rank_of(x) + _count_of(axes))), INT64)
        shape = op.Gather(op.Concat([1], op.Shape(x), axis=0), op.CumSum(is_old, 0) * is_old)
    return [call.add("Reshape", x, shape, allowzero=1)]


# What each reduction makes of a single element.
_OF_ONE_ELEMENT = {
    "ReduceL1": lambda x: op.Abs(x),
    "ReduceL2": lambda x: op.Abs(x),
    "ReduceLogSum": lambda x: op.Log(x),
    "ReduceSumSquare": lambda x: x * x,
}


@changed("ReduceSum", 13)
@changed("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare", 18)
def _reduce(call: Downgrade) -> Results | None:
    x, axes = call.operands(2)
    call.inputs = [x]
    is_noop = call.take("noop_with_empty_axes")
    if axes is None or known(axes) == [] or axes.shape == (0,):
        return [_OF_ONE_ELEMENT.get(call.type, op.Identity)(x)] if is_noop else None
    if known(axes) is not None:
        call.attrs["axes"] = known(axes)
        return None
    rank = rank_of(x)
    is_reduced = _is_among(axes, rank)
    if not is_noop and not (axes.shape and lower_bound(axes.shape[0]) > 0):
        is_reduced = op.Or(is_reduced, op.Equal(op.Size(axes), 0))
    # Each axis becomes two, of which one has size 1. The second of each pair is reduced.
    shape = op.Shape(x)
    pairs = [op.Unsqueeze(op.Where(is_reduced, *sizes), axes=[1]) for sizes in ((1, shape), (shape, 1))]
    paired = call.add("Reshape", x, op.Reshape(op.Concat(*pairs, axis=1), [-1]), allowzero=1)
    seconds = call.builder.const(np.arange(rank) * 2 + 1)
    y = Downgrade(call.builder, call.type, [paired, seconds], {"keepdims": 0}, [True], call.old).write()[0]
    if call.get("keepdims"):
        return [y]
    return [call.add("Reshape", y, call.add("Compress", shape, op.Not(is_reduced)), allowzero=1)]


@changed("Split", 18)
def _split_by_count(call: Downgrade) -> Results | None:
    """`num_outputs` allows a last part that is smaller."""
    count = call.take("num_outputs")
    x, split = call.operands(2)
    if count is None or split is not None:
        return None
    axis = call.get("axis")
    size = None if x.shape is None else x.shape[axis_of(axis, len(x.shape))]
    if size is not None and size // count * count == size:
        return None
    if isinstance(size, int):
        sizes = call.builder.const(split_parts(call.builder, x, None, axis, count)[1], INT64)
    else:
        total = size_along(x, axis)
        part = (total + (count - 1)) / count
        sizes = op.Where(np.arange(count) < count - 1, part, total - part * (count - 1))
    call.inputs = [x, sizes]
    return None


@changed("Split", 13)
def _split_by_sizes(call: Downgrade) -> Results | None:
    x, split = call.operands(2)
    call.inputs = [x]
    if split is None or split.shape == (0,):
        return None
    if split.is_const or known(split):
        call.attrs["split"] = known(split) or split.const.tolist()
        return None
    ends = op.CumSum(split, 0)
    starts = ends - split
    parts = range(len(call.wanted))
    return [op.Slice(x, op.Gather(starts, [part]), op.Gather(ends, [part]), [call.get("axis")]) for part in parts]


def for_every_axis(values: Value, axes: list[int], defaults: Any, count: int) -> Value:
    """`count` elements: `values` at the places in `axes`, and `defaults` at the others."""
    picks = [axes.index(axis) if axis in axes else len(axes) + axis for axis in range(count)]
    spread: Value = op.Gather(op.Concat(values, defaults, axis=0), picks)
    return spread


@changed("Pad", 18)
def _pad_some_axes(call: Downgrade) -> None:
    x, pads, fill, axes = call.operands(4)
    if axes is None:
        return
    rank = rank_of(x)
    zeros = np.zeros(2 * rank, INT64)
    if (listed := known(axes)) is not None:
        listed = axes_of(listed, rank)
        pads = for_every_axis(pads, [*listed, *(axis + rank for axis in listed)], zeros, 2 * rank)
    else:
        axes = op.Mod(cast(axes, INT64), rank)
        pads = op.ScatterElements(zeros, op.Concat(axes, axes + rank, axis=0), pads)
    call.inputs = [x, pads] if fill is None else [x, pads, fill]


@changed("Pad", 19)
def _pad_by_wrapping(call: Downgrade) -> Results | None:
    if call.get("mode") != "wrap":
        return None
    _pad_some_axes(call)
    x, pads = call.operands(2)
    rank = rank_of(x)
    listed = known(pads)
    if listed is None or min(listed, default=0) < 0:
        # Negative pads cut the input before it is wrapped.
        cuts = op.Where(op.Less(pads, 0), pads, 0)
        x, pads = call.add("Pad", x, cuts), pads - cuts
    for axis in range(rank):
        if listed is None or max(listed[axis::rank]) > 0:
            size = size_along(x, axis)
            positions = op.Range(-op.Gather(pads, axis), size + op.Gather(pads, axis + rank), 1)
            x = op.Gather(x, op.Mod(positions, op.Where(op.Equal(size, 0), 1, size)), axis=axis)
    return [x]


@changed("Softmax LogSoftmax Hardmax", 13)
def _softmax(call: Downgrade) -> Results | None:
    """The older operator takes all the axes from its own on as one. That is the same only for the last."""
    (x,) = call.inputs
    axis = call.attrs["axis"] = call.get("axis")
    if axis == -1 or (x.shape is not None and all(dim == 1 for dim in x.shape[axis:][1:])):
        return None
    order = list(range(rank_of(x)))
    axis = axis_of(axis, len(order))
    order[axis], order[-1] = order[-1], order[axis]
    return [op.Transpose(call.add(call.type, op.Transpose(x, perm=order), axis=len(order) - 1), perm=order)]


@changed("SpaceToDepth", 28)
def _space_to_depth(call: Downgrade) -> Results | None:
    return None if call.get("mode") == "DCR" else call.by_definition()
