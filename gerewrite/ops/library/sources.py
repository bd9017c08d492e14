"""Operators that measure a tensor, or make one from sizes."""

from __future__ import annotations

import math
from typing import Annotated, Any

import numpy as np

from gerewrite.ir.desc import Facts, tracks_data
from gerewrite.ir.dims import MAX_SIZE, product, unknown_dim
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import axis_of, common_dtype, dims_of, maximum, unknown_shape, with_data
from gerewrite.ops.declaration import Sizes, declare
from gerewrite.ops.portable import Content, Mismatch, Port
from gerewrite.ops.sites import F32, I64, OperandSource, Type, numbers_of

# Range takes any dtype, so a literal there is like its siblings.
Bound = Annotated[Facts, Port("", content=Content.SIZES)]
_MEASURES = Trait.READS_SHAPE | Trait.COUNTS | Trait.IGNORES_ZERO_SIGN | Trait.COMPUTES_NOTHING | Trait.OWN_DTYPE
_ZERO = np.zeros(1, np.float32)


def _measured_operand(site: OperandSource, want: Type) -> None:
    site.operand(0, site.some_dtype(), site.shape("x", site.pick("rank", (2, 1, 3))))


def _shape_operands(site: OperandSource, want: Type) -> None:
    _measured_operand(site, want)
    site.attr("start", (0, 1))
    site.attr("end", (None, -1))


@declare("Shape", _MEASURES, operands=_shape_operands, result_range=(0, MAX_SIZE))
def _shape(x: Facts, *, start: int = 0, end: int | None = None) -> Facts:
    if x.shape is None:
        return Facts(I64, unknown_shape(1))
    return with_data(I64, (len(x.shape[start:end]),), x.shape[start:end])


@declare("Size", _MEASURES, operands=_measured_operand)
def _size(x: Facts) -> Facts:
    return with_data(I64, (), None if x.shape is None else [product(x.shape)])


def _constant_of_shape_operands(site: OperandSource, want: Type) -> None:
    site.constant(0, numbers_of(want.shape))
    site.attr("value", lambda: site.array("value", Type(want.dtype, (1,))))


@declare(
    "ConstantOfShape",
    Trait.CONFINES | Trait.COMPUTES_NOTHING | Trait.OWN_DTYPE,
    operands=_constant_of_shape_operands,
    shape_port=0,
)
def _constant_of_shape(shape: Sizes, *, value: object = _ZERO) -> Facts:
    fill = Tensor.of(value).facts()
    result: Any = dims_of(shape)
    tracked = fill.data is not None and tracks_data(fill.dtype, result)
    return with_data(fill.dtype, result, (fill.data or ())[:1] * math.prod(result) if tracked else None)


def _range_operands(site: OperandSource, want: Type) -> None:
    for port, options in enumerate(((0, 1), (4, 5, 0), (1, 2))):
        site.constant(port, site.pick(str(port), options), want.dtype)


@declare(
    "Range",
    Trait.CONFINES | Trait.COUNTS | Trait.SIZED_BY_VALUES,
    operands=_range_operands,
    period_port=2,
    float32_ports=(0, 1, 2),
)
def _range(start: Bound, limit: Bound, delta: Bound) -> Facts:
    dtype = common_dtype(start, limit, delta)
    first, last, step = ((facts.data or (None,))[0] for facts in (start, limit, delta))
    if first is None or last is None or not isinstance(step, int) or step == 0:
        return Facts(dtype, unknown_shape(1))
    span = last - first if step > 0 else first - last
    count = maximum((span + abs(step) - 1) // abs(step), 0)
    tracked = isinstance(count, int) and tracks_data(dtype, (count,))
    return with_data(dtype, (count,), [first + step * i for i in range(int(count))] if tracked else None)


def _one_hot_operands(site: OperandSource, want: Type) -> None:
    rank = len(site.operand(0, I64, want.shape[:-1]).shape)
    site.constant(1, site.pick("depth", (3, 1)))
    site.constant(2, site.pick("values", ([0, 1], [-1, 2])), want.dtype)
    site.axis("axis", rank + 1, -1)


@declare("OneHot", Trait.THRESHOLD, operands=_one_hot_operands, float32_ports=(0, 1, 2))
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
