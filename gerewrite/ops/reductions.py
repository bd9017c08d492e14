"""Operators that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Shape, product, unknown_dim
from gerewrite.ops.algebra import axes_of, axis_of, with_data
from gerewrite.ops.movement import INT64
from gerewrite.ops.portable import Mismatch, portable


def _all_axes(shape: Shape | None) -> list[int] | None:
    return None if shape is None else list(range(len(shape)))


def _reduced(shape: Shape | None, axes: Sequence[int] | None, keepdims: int) -> Shape | None:
    if shape is None or axes is None:
        return None
    gone = axes_of(axes, len(shape))
    return tuple(1 if axis in gone else dim for axis, dim in enumerate(shape) if keepdims or axis not in gone)


# No axes means all of them, as in ONNX; with `noop_with_empty_axes` it means none.
@portable("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL2", "x", axes=_all_axes, keepdims=1, noop_with_empty_axes=0)
def _reduce(x: Facts, *, axes: Sequence[int] | None, keepdims: int, noop_with_empty_axes: int) -> Facts:
    if not axes and not noop_with_empty_axes:
        if not keepdims:
            return Facts(x.dtype, ())
        axes = _all_axes(x.shape)
    return Facts(x.dtype, _reduced(x.shape, axes, keepdims))


@portable("ReduceProd", "x", axes=_all_axes, keepdims=1, noop_with_empty_axes=0)
def _reduce_prod(x: Facts, **attrs: Any) -> Facts:
    result = _reduce(x, **attrs)
    if x.data is None or None in x.data or result.shape is None or product(result.shape) != 1:
        return result
    return with_data(x.dtype, result.shape, [product(dim for dim in x.data if dim is not None)])


@portable("ArgMax", "x", axis=0, keepdims=1, select_last_index=0)
def _arg_max(x: Facts, *, axis: int, keepdims: int, select_last_index: int) -> Facts:
    return Facts(INT64, _reduced(x.shape, [axis], keepdims))


@portable("TopK", "x k:int64", axis=-1, largest=1, sorted=1)
def _top_k(x: Facts, k: Facts, *, axis: int, **attrs: Any) -> list[Facts]:
    shape = x.shape
    if shape is not None:
        axis, count = axis_of(axis, len(shape)), (k.data or (None,))[0]
        if isinstance(count, int) and count < 0:
            raise Mismatch(f"k is {count}")
        shape = (*shape[:axis], unknown_dim() if count is None else count, *shape[axis + 1 :])
    return [Facts(x.dtype, shape), Facts(INT64, shape)]


@portable("CumSum", "x axis:int64", exclusive=0, reverse=0)
def _cum_sum(x: Facts, axis: Facts, **attrs: Any) -> Facts:
    return Facts(x.dtype, x.shape)
