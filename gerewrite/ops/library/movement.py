"""Operators that put the elements of their operands in other places."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from gerewrite.ir.desc import Facts, tracks_data
from gerewrite.ir.dims import Dim, Shape, format_shape, lower_bound, product, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import (
    agree,
    as_array,
    axes_of,
    axis_of,
    broadcast,
    common_dtype,
    dims_of,
    is_matching,
    listed,
    unknown_shape,
    with_data,
)
from gerewrite.ops.declaration import Sizes, declare
from gerewrite.ops.portable import Mismatch, derived
from gerewrite.ops.sites import OperandSource, Type, along_an_axis, numbers_of, static

MOVES = Trait.REARRANGES | Trait.CONFINES | Trait.COMPUTES_NOTHING
COPYING = MOVES | Trait.COPIES | Trait.KEEPS_MASK
RESHAPING = COPYING | Trait.RESHAPES


@declare("Flatten", RESHAPING, operands=along_an_axis(1, least_rank=2))
def _flatten(x: Facts, *, axis: int = 1) -> Facts:
    if x.shape is None:
        return Facts(x.dtype, unknown_shape(2))
    axis = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return with_data(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])), x.data)


def _ones(shape: Shape | None) -> list[int] | None:
    if shape is None or not all(isinstance(dim, int) for dim in shape):
        return None
    return [axis for axis, dim in enumerate(shape) if dim == 1]


def squeeze_operands(site: OperandSource, want: Type, key: str = "axes") -> None:
    """An operand with a dim or two of 1, some of which the attribute `key` names."""
    shape, places = list(want.shape[-3:]), site.fixed(key)
    if not places:
        count = 2 if site.maybe("two", 0.3) else 1
        places = [site.pick(f"at{k}", range(len(shape) + 1)) for k in range(count)]
    if site.is_free(0):
        rank = len(shape) + len(places)
        for place in sorted(axis % rank for axis in places):
            shape.insert(place, 1)
    elif shape and site.maybe("spare", 0.5):
        # Otherwise the only dims of 1 are those that the operand's producer makes, and there is no wrong axis to pick.
        shape[site.pick("spare.at", range(len(shape)))] = 1
    actual = site.operand(0, want.dtype, shape).shape
    ones = [axis for axis, dim in enumerate(actual) if dim == 1]
    site.attr(key, lambda: site.some_axes(key, ones, len(actual)))


@declare("Squeeze", RESHAPING, operands=squeeze_operands)
def _squeeze(x: Facts, *, axes: Sequence[int] | None = derived(_ones)) -> Facts:
    if x.shape is None or axes is None:
        return Facts(x.dtype)
    dropped = axes_of(axes, len(x.shape))
    for axis in dropped:
        agree(x.shape[axis], 1, f"squeezed dim {axis} and 1")
    return with_data(x.dtype, tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped), x.data)


def _unsqueeze_operands(site: OperandSource, want: Type) -> None:
    rank = len(site.operand(0, want.dtype, want.shape[-3:]).shape)

    def some_axes() -> list[int]:
        earlier = site.earlier.get("axes")
        if earlier and site.maybe("axes.echo", 0.4):
            return list(earlier)
        count = 2 if site.maybe("axes.two", 0.25) else 1
        free = list(range(rank + count))
        places = [free.pop(site.pick(f"axes.{k}", range(len(free)))) for k in range(count)]
        return [at - rank - count if site.maybe(f"axes.{k}.negative", 0.3) else at for k, at in enumerate(places)]

    site.attr("axes", some_axes)


@declare("Unsqueeze", RESHAPING, operands=_unsqueeze_operands)
def _unsqueeze(x: Facts, *, axes: Sequence[int]) -> Facts:
    if x.shape is None:
        return Facts(x.dtype)
    dims = list(x.shape)
    for axis in sorted(axes_of(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return with_data(x.dtype, tuple(dims), x.data)


def _reversed_axes(shape: Shape | None) -> list[int] | None:
    return None if shape is None else list(reversed(range(len(shape))))


def _some_perm(site: OperandSource, rank: int) -> list[int]:
    """Any permutation; often a swap of the last two axes, or one that repeats or undoes the previous."""
    ways, earlier = {"swap": 3, "any": 6, "identity": 1}, site.earlier.get("perm", ())
    if earlier and len(earlier) == rank:
        ways |= {"inverse": 3, "echo": 2}
    way = site.weighted("perm.way", ways)
    if way == "inverse":
        return [int(axis) for axis in np.argsort(earlier)]
    if way == "echo":
        return list(earlier)
    if way == "any" and rank <= 5:
        return list(site.pick("perm", list(itertools.permutations(range(rank)))))
    return [*range(rank - 2), rank - 1, rank - 2] if way == "swap" and rank > 1 else list(range(rank))


def transpose_operands(site: OperandSource, want: Type, *, perm_is_input: bool = False) -> None:
    """A free operand is shaped to give the wanted result. Any other decides the rank first."""
    fixed, is_free = site.fixed("perm") or site.literal(1), site.is_free(0)
    shape = site.with_rank(want.shape, 2) if fixed is None else site.with_rank(want.shape, len(fixed), len(fixed))
    if not is_free:
        shape = site.operand(0, want.dtype, shape if fixed is None else [shape[k] for k in np.argsort(fixed)]).shape
    if perm_is_input:
        perm = fixed or _some_perm(site, len(shape))
    else:
        perm = site.attr("perm", lambda: _some_perm(site, len(shape)), _reversed_axes(shape))
    if is_free:
        site.operand(0, want.dtype, [shape[k] for k in np.argsort(perm)])
    site.constant(1, perm)


@declare("Transpose", COPYING, operands=transpose_operands)
def _transpose(x: Facts, *, perm: Sequence[int] | None = derived(_reversed_axes)) -> Facts:
    if x.shape is None or perm is None:
        return Facts(x.dtype, unknown_shape(None if perm is None else len(perm)))
    if sorted(perm) != list(range(len(x.shape))):
        raise Mismatch(f"perm {list(perm)} does not fit rank {len(x.shape)}")
    array = as_array(x)
    return with_data(x.dtype, tuple(x.shape[i] for i in perm), None if array is None else array.transpose(perm))


def concat_operands(site: OperandSource, want: Type, key: str = "axis", axis_port: int | None = None) -> None:
    """Operands that differ along one axis at most. That is the attribute `key`, or else the input at `axis_port`."""
    axis_port = None if axis_port is None else site.ports[axis_port]
    first, *rest = site.rigid_first([port for port in site.ports if port != axis_port])
    dtype, shape = site.operand(first, want.dtype, site.with_rank(want.shape, 1))
    if axis_port is None:
        axis = site.axis(key, len(shape))
    else:
        axis = site.some_axis("axis", len(shape))
        site.constant(axis_port, axis)
        axis %= len(shape)
    for port in rest:
        size = site.dim(f"{port}.size") if site.maybe(f"{port}.other", 0.5) else shape[axis]
        site.operand(port, dtype, (*shape[:axis], size, *shape[axis + 1 :]), const=0.15)


@declare("Concat", MOVES, operands=concat_operands)
def _concat(*xs: Facts, axis: int) -> Facts:
    dtype = common_dtype(*xs)
    shapes = [x.shape for x in xs if x.shape is not None]
    if not shapes:
        return Facts(dtype)
    axis, dims = axis_of(axis, len(shapes[0])), list(shapes[0])
    has_empty, is_ragged = any(0 in shape for shape in shapes), False
    deciding = _deciding_shapes(shapes, has_all=len(shapes) == len(xs))
    for shape in shapes[1:]:
        if len(shape) != len(dims):
            raise Mismatch(f"cannot join {format_shape(shapes[0])} and {format_shape(shape)}")
        for i, dim in enumerate(shape):
            if i == axis:
                dims[i] += dim
            elif has_empty and dims[i] != dim:
                dims[i], is_ragged = unknown_dim(), True
            else:
                dims[i] = agree(dims[i], dim, f"the sizes of axis {i}", is_enforced=len(deciding) == len(xs))
    if not is_ragged and not is_matching() and len(deciding) < len(xs):
        for i in (i for i in range(len(dims)) if i != axis):
            is_unanimous = len(shapes) == len(xs) and len({shape[i] for shape in shapes}) == 1
            if not is_unanimous:
                dims[i] = deciding[0][i] if deciding else unknown_dim()
    if len(shapes) < len(xs) or (is_ragged and any(0 in shape and shape[axis] != 0 for shape in shapes)):
        dims[axis] = unknown_dim()
    arrays = [array for x in xs if (array := as_array(x)) is not None] if tracks_data(dtype, tuple(dims)) else []
    return with_data(dtype, tuple(dims), np.concatenate(arrays, axis) if len(arrays) == len(xs) else None)


def _deciding_shapes(shapes: Sequence[Shape], *, has_all: bool) -> list[Shape]:
    """The operands of a Concat that certainly have the result's other dims.

    onnxruntime passes over an operand that has no elements, whatever its dims. If all are such, it goes by the first.
    """
    zeros = [{dim for dim in shape if lower_bound(dim) < 1} for shape in shapes]
    if full := [shape for shape, own in zip(shapes, zeros, strict=True) if not own]:
        return full
    return [shapes[0]] if has_all and all(zeros[0] <= own for own in zeros) else []


def _count_parts(attrs: Mapping[str, object]) -> int | None:
    split, count = attrs.get("split"), attrs.get("num_outputs")
    if isinstance(split, list | tuple):
        return len(split)
    return count if isinstance(count, int) else None


def _split_operands(site: OperandSource, want: Type) -> None:
    count, shape, fixed = site.output_count or 2, list(site.with_rank(want.shape, 1)), site.fixed("split")
    axis = site.axis("axis", len(shape), 0)
    shape[axis] = sum(fixed) if fixed else count * site.dim("part", least=1)
    size = static(site.operand(0, want.dtype, shape).shape[axis])

    def some_parts() -> list[int]:
        parts = [site.pick("split", (size // count, 1)), *[size // count] * (count - 2)]
        return [*parts, size - sum(parts)]

    if site.attr("split", some_parts):
        site.attr("num_outputs", (None,))
    else:
        site.set_attr("num_outputs", site.attr("num_outputs", (count,), count))


@declare("Split", MOVES, outputs="parts*", count_outputs=_count_parts, operands=_split_operands)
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


def _tile_operands(site: OperandSource, want: Type) -> None:
    rank = len(site.operand(0, *want).shape)
    site.constant(1, [site.pick(str(axis), (1, 2)) for axis in range(rank)])


@declare("Tile", COPYING, operands=_tile_operands, shape_port=1)
def _tile(x: Facts, repeats: Sizes) -> Facts:
    counts = dims_of(repeats)
    if x.shape is None or counts is None:
        known = x.shape if counts is None else counts
        return Facts(x.dtype, unknown_shape(None if known is None else len(known)))
    if len(counts) != len(x.shape):
        raise Mismatch(f"{len(counts)} repeats do not fit rank {len(x.shape)}")
    return Facts(x.dtype, tuple(dim * count for dim, count in zip(x.shape, counts, strict=True)))


def _expand_operands(site: OperandSource, want: Type) -> None:
    shape = site.operand(0, want.dtype, site.broadcastable("from", want.shape, may_widen=False)).shape
    site.constant(1, numbers_of(site.broadcastable("to", shape)))


@declare("Expand", COPYING, operands=_expand_operands, shape_port=1)
def _expand(x: Facts, shape: Sizes) -> Facts:
    result: Any = broadcast([x.shape, dims_of(shape)])
    array = as_array(x) if tracks_data(x.dtype, result) else None
    return with_data(x.dtype, result, None if array is None else np.broadcast_to(array, result))


def _pad_operands(site: OperandSource, want: Type) -> None:
    fixed = site.literal(1)
    least, most = (1, None) if fixed is None else (len(fixed) // 2,) * 2
    dtype, shape = site.operand(0, want.dtype, site.with_rank(want.shape, least, most))
    rank = len(shape)
    # The first axis that is padded: that of an image's height, the very first, or none.
    first = site.pick("where", (min(2, rank - 1), 0, rank), (5, 3, 1))
    pads = [site.pick(f"pad{k}", (1, 0, 2), (4, 3, 1)) if k % rank >= first else 0 for k in range(2 * rank)]
    site.constant(1, pads)
    site.constant(2, site.weighted("value", {0: 3, 2: 1, -1: 1}), dtype)
    site.attr("mode", lambda: site.weighted("mode", {"constant": 3, "edge": 1, "reflect": 1}))


@declare("Pad", Trait.KEEPS_MAGNITUDE, operands=_pad_operands)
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


def _depth_to_space_operands(site: OperandSource, want: Type) -> None:
    block = site.attr("blocksize", (2, 1))
    batch, _, height, width = site.with_rank(want.shape, 4, 4)
    site.operand(0, want.dtype, (batch, site.pick("channels", (2, 1)) * block * block, height, width))


@declare("DepthToSpace", operands=_depth_to_space_operands)
def _depth_to_space(x: Facts, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Facts:
    """Moves channels into square blocks of pixels."""
    if x.shape is None:
        return Facts(x.dtype, unknown_shape(4))
    if len(x.shape) != 4 or blocksize < 1:
        raise Mismatch(f"{format_shape(x.shape)} is no image with blocks of {blocksize}")
    batch, channels, height, width = x.shape
    return Facts(x.dtype, (batch, channels // (blocksize * blocksize), height * blocksize, width * blocksize))
