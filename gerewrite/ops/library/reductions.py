"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import MAX_SIZE, Shape, product, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import axes_of, axis_of, with_data
from gerewrite.ops.declaration import Flag, Sizes, declare
from gerewrite.ops.portable import Mismatch, derived
from gerewrite.ops.sites import I64, OperandSource, Type, Unbuildable, along_an_axis

KeepDims = Literal[1, 0]
REDUCTION = Trait.REDUCES | Trait.CONFINES | Trait.KEEPS_SIGN | Trait.KEEPS_MAGNITUDE
_SUMMING = Trait.SUMS | Trait.ACCUMULATES | Trait.COUNTS


def _all_axes(shape: Shape | None) -> list[int] | None:
    return None if shape is None else list(range(len(shape)))


def _reduced(shape: Shape | None, axes: Sequence[int] | None, keepdims: int) -> Shape | None:
    if shape is None or axes is None:
        return None
    gone = axes_of(axes, len(shape))
    return tuple(1 if axis in gone else dim for axis, dim in enumerate(shape) if keepdims or axis not in gone)


def grow_reduced(site: OperandSource, want: Type, *, keeps: bool, may_be_empty: bool) -> int:
    """Grow the operand of a reduction, and return its rank."""
    rank = len(want.shape) if keeps else len(want.shape) + 1
    shape = site.operand(0, want.dtype, site.with_rank(want.shape, max(1, min(rank, 4)))).shape
    if 0 in shape and not may_be_empty:
        raise Unbuildable("runtimes differ on the mean and the extremes of nothing")
    return len(shape)


def _reduce_operands(site: OperandSource, want: Type, *, may_be_empty: bool = False) -> None:
    rank = grow_reduced(site, want, keeps=site.attr("keepdims", (1, 0), 1), may_be_empty=may_be_empty)
    site.attr("axes", lambda: site.some_axes("axes", range(rank), rank))
    site.attr("noop_with_empty_axes", (0,))


# No axes means all of them, as in ONNX; with `noop_with_empty_axes` it means none.
@declare("ReduceSum", REDUCTION | _SUMMING | Trait.ROUNDS_ALIKE, operands=partial(_reduce_operands, may_be_empty=True))
@declare("ReduceMean", REDUCTION | Trait.ROUNDS_ALIKE, operands=_reduce_operands)
@declare("ReduceL2", Trait.CONFINES | Trait.IGNORES_ZERO_SIGN, operands=_reduce_operands, result_range=(0, math.inf))
@declare("ReduceMax", REDUCTION | Trait.NAN_UNSPECIFIED, operands=_reduce_operands, empty_result=-math.inf)
@declare("ReduceMin", REDUCTION | Trait.NAN_UNSPECIFIED, operands=_reduce_operands)
def _reduce(
    x: Facts, *, axes: Sequence[int] | None = derived(_all_axes), keepdims: KeepDims = 1, noop_with_empty_axes: Flag = 0
) -> Facts:
    if not axes and not noop_with_empty_axes:
        if not keepdims:
            return Facts(x.dtype, ())
        axes = _all_axes(x.shape)
    return Facts(x.dtype, _reduced(x.shape, axes, keepdims))


@declare("ReduceProd", REDUCTION | Trait.ACCUMULATES, operands=_reduce_operands)
def _reduce_prod(
    x: Facts, *, axes: Sequence[int] | None = derived(_all_axes), keepdims: KeepDims = 1, noop_with_empty_axes: Flag = 0
) -> Facts:
    result = _reduce(x, axes=axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
    if x.data is None or None in x.data or result.shape is None or product(result.shape) != 1:
        return result
    return with_data(x.dtype, result.shape, [product(dim for dim in x.data if dim is not None)])


@declare("ArgMax", Trait.NAN_UNSPECIFIED, operands=along_an_axis(0), result_range=(0, MAX_SIZE))
def _arg_max(x: Facts, *, axis: int = 0, keepdims: KeepDims = 1, select_last_index: Flag = 0) -> Facts:
    return Facts(I64, _reduced(x.shape, [axis], keepdims))


def _top_k_operands(site: OperandSource, want: Type) -> None:
    along_an_axis(-1)(site, want)
    site.constant(1, [site.pick("k", (1, 2))])


@declare("TopK", Trait.NAN_UNSPECIFIED, outputs="values indices", operands=_top_k_operands)
def _top_k(x: Facts, k: Sizes, *, axis: int = -1, largest: Flag = 1, sorted: int = 1) -> list[Facts]:
    shape = x.shape
    if shape is not None:
        axis, count = axis_of(axis, len(shape)), (k.data or (None,))[0]
        if isinstance(count, int) and count < 0:
            raise Mismatch(f"k is {count}")
        shape = (*shape[:axis], unknown_dim() if count is None else count, *shape[axis + 1 :])
    return [Facts(x.dtype, shape), Facts(I64, shape)]


def _cum_sum_operands(site: OperandSource, want: Type) -> None:
    shape = site.operand(0, want.dtype, site.with_rank(want.shape, 1)).shape
    site.constant(1, site.some_axis("axis", max(len(shape), 1)))


@declare("CumSum", _SUMMING | Trait.KEEPS_SIGN | Trait.KEEPS_MAGNITUDE, operands=_cum_sum_operands, int32_ports=(1,))
def _cum_sum(x: Facts, axis: Sizes, *, exclusive: Flag = 0, reverse: Flag = 0) -> Facts:
    return Facts(x.dtype, x.shape)
