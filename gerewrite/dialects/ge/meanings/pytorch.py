"""What TorchAir writes for PyTorch's operators, where that is no single portable operator."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from gerewrite.dialects.ge.meanings.registry import like, means, wide
from gerewrite.dialects.ge.nodes import attr, ints, layout, operand
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, dtype_of, rank_of, shape_of
from gerewrite.ops.algebra import UNBOUNDED
from gerewrite.ops.portable import Inapplicable, Mismatch

# Each window of an adaptive pooling takes nodes of its own.
_MAX_WINDOWS = 256

means("NotEqual")(lambda node, x, y: op.Not(op.Equal(x, y)))
means("AxpyV2")(lambda node, x, y, alpha: x + y * alpha)
means("OnesLike")(lambda node, x: op.ConstantOfShape(op.Shape(x), value=np.ones(1, dtype_of(x))))


def _as_indices(x: Input) -> Any:
    return x if dtype_of(x) == np.int64 else op.Cast(x, to=np.int64)


def _as_vector(x: Input) -> Any:
    return _as_indices(op.Unsqueeze(x, axes=[0]) if rank_of(x) == 0 else x)


@means("Fill")
def _fill(node: Node, sizes: Input, value: Input) -> object:
    """Its value may be computed, and its one size may be a scalar."""
    return op.Expand(op.Reshape(value, np.zeros(0, np.int64)), _as_vector(sizes))


@means("Range")
def _range(node: Node, *bounds: Input) -> object:
    if {dtype_of(each).name for each in bounds} != {"int32", "int64"}:
        raise Inapplicable("it does not mix the two dtypes of indices")
    return op.Range(*map(_as_indices, bounds))


@means("BroadcastTo")
def _broadcast_to(node: Node, x: Input, sizes: Input) -> object:
    """A -1 keeps a size, also among sizes that are computed."""
    stored = operand(node, 1)
    keeps = [size == -1 for size in (stored and stored.elements) or ()]
    # Adding keeps what inference knows of the other sizes.
    return op.Expand(x, _as_indices(sizes) + 2 * np.array(keeps, np.int64) if any(keeps) else _as_indices(sizes))


@means("StridedSliceV2")
def _slice(node: Node, x: Input, *bounds: Input | None) -> object:
    """The bounds for one axis are scalars, and may be computed."""
    if any(attr(node, f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")):
        raise Inapplicable("it has a mask")
    return op.Slice(x, *(each and _as_vector(each) for each in bounds))


@means("SplitV")
def _split(node: Node, x: Input, *operands: Input) -> object:
    """One part may be -1, for all that the others leave of an axis whose size need not be fixed."""
    sizes, axis = ints(node, 1), ints(node, 2)
    if len(axis) != 1 or len(sizes) != len(node.outputs):
        raise Inapplicable("it does not have one axis, and a size for each output")
    if all(size >= 0 for size in sizes):
        return op.Split(x, split=sizes, axis=axis[0])
    if [size for size in sizes if size < 0] != [-1]:
        raise Inapplicable("not just one of its parts is -1")
    rest = sizes.index(-1)
    # The cuts after that part count from the end.
    cuts = [sum(sizes[:part]) if part <= rest else -sum(sizes[part:]) or UNBOUNDED for part in range(len(sizes) + 1)]
    return tuple(op.Slice(x, [start], [end], axis) for start, end in itertools.pairwise(cuts))


@means("ReverseV2")
def _reverse(node: Node, x: Input, axes: Input) -> object:
    count = len(ints(node, 1))
    return op.Slice(x, [-1] * count, [-UNBOUNDED] * count, ints(node, 1), [-1] * count) if count else op.Identity(x)


@means("ReduceAll ReduceAny")
def _all_or_any(node: Node, x: Input, axes: Input) -> object:
    if dtype_of(x) != np.bool_ or not ints(node, 1):
        raise Inapplicable("it is not of booleans, or names no axes")
    is_all = node.type == "ReduceAll"
    deciding = op.Cast(op.Not(x) if is_all else x, to=np.float32)
    is_decided = op.Greater(op.ReduceSum(deciding, axes=ints(node, 1), keepdims=int(attr(node, "keep_dims"))), 0)
    return op.Not(is_decided) if is_all else is_decided


@means("IndexByTensor")
def _index(node: Node, x: Input, *indices: Input) -> object:
    """`x[:, i, j]`, where the mask has a 1 for each axis that is indexed."""
    axes = [axis for axis, is_indexed in enumerate(attr(node, "indices_mask")) if is_indexed]
    if not axes or len(axes) != len(indices) or axes[-1] >= rank_of(x) or any(dtype_of(i).kind != "i" for i in indices):
        raise Inapplicable("it does not have integer indices for the axes of its mask")
    if len(axes) == 1:
        return op.Gather(x, indices[0], axis=axes[0])
    zeros = functools.reduce(op.Add, (_as_indices(each) * 0 for each in indices))
    coordinates = op.Concat(*(op.Unsqueeze(_as_indices(each) + zeros, axes=[-1]) for each in indices), axis=-1)
    others = [axis for axis in range(rank_of(x)) if axis not in axes]
    picked = op.GatherND(op.Transpose(x, perm=[*axes, *others]), coordinates)
    # The axes of the indices come first, unless they stand for neighbours, whose place they then take.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    count, order = rank_of(zeros), list(range(rank_of(picked)))
    return op.Transpose(picked, perm=[*order[count : count + place], *order[:count], *order[count + place :]])


@means("AdaptiveAvgPool2d")
def _adaptive_pool(node: Node, x: Input) -> object:
    if layout(node) != "NCHW" or rank_of(x) < 2 or len(attr(node, "output_size")) != 2:
        raise Inapplicable("its last two axes are not the height and the width")
    y = wide(x)
    for axis, count in zip((-2, -1), attr(node, "output_size"), strict=True):
        size = shape_of(x)[axis]
        if count == 1:
            windows = [y]
        elif isinstance(size, int) and 1 < count <= _MAX_WINDOWS:
            bounds = [(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]
            windows = [op.Slice(y, [start], [end], [axis]) for start, end in bounds]
        else:
            raise Inapplicable("its windows are not fixed, or are very many")
        y = op.Concat(*(op.ReduceMean(each, axes=[axis]) for each in windows), axis=axis)
    return like(y, x)


def _by_channel(vector: Input, x: Input) -> Any:
    """A number for each channel, to broadcast against an `x` whose channels are first."""
    return op.Reshape(like(vector, x), [-1] + [1] * (rank_of(x) - 2))


@means("PRelu")
def _prelu(node: Node, x: Input, slopes: Input) -> object:
    if rank_of(slopes) != 1 or rank_of(x) < 2 or layout(node) != "NCHW":
        raise Inapplicable("its slopes do not go by the second axis")
    return op.PRelu(x, _by_channel(slopes, x))


@means("GroupNorm GroupNormV2")
def _group_norm(node: Node, x: Input, gamma: Input, beta: Input) -> object:
    groups, features = attr(node, "num_groups"), wide(x)
    if layout(node) != "NCHW" or rank_of(x) < 2 or groups < 1:
        raise Inapplicable("its channels are not on the second axis")
    if isinstance(channels := shape_of(x)[1], int) and channels % groups:
        raise Mismatch(f"{channels} channels do not fall into {groups} groups")
    length = op.ReduceProd(op.Shape(x, start=1), axes=[0]) / groups
    grouped = op.Reshape(features, op.Concat(op.Shape(x, end=1), [groups], length, axis=0), allowzero=1)
    mean = op.ReduceMean(grouped, axes=[2])
    centred = grouped - mean
    variance = op.ReduceMean(centred * centred, axes=[2])
    rstd = op.Reciprocal(op.Sqrt(variance + attr(node, "eps")))
    normalised = op.Reshape(centred * rstd, op.Shape(x), allowzero=1)
    y = normalised * _by_channel(gamma, features) + _by_channel(beta, features)
    spread = variance if node.type == "GroupNorm" else rstd
    return like(y, x), *(like(op.Squeeze(each, axes=[2]), x) for each in (mean, spread))
