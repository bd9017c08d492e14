"""Operators that copy a tensor, and overwrite or update some of its elements."""

from __future__ import annotations

from typing import Literal

import numpy as np

from gerewrite.ir.desc import Facts
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import common_dtype, demand
from gerewrite.ops.declaration import declare
from gerewrite.ops.library.indexing import Coordinates, Indices
from gerewrite.ops.sites import OperandSource, Type, Unbuildable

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
