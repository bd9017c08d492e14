"""Operators that write into a tensor, as into a cache of keys and values."""

from __future__ import annotations

import numpy as np

from gerewrite.dialects.ge.meanings.registry import means, require_no_write_to_state
from gerewrite.dialects.ge.nodes import attr
from gerewrite.dialects.ge.spellings.general import SCATTERS_IN_PLACE
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, rank_of, shape_of
from gerewrite.ops.algebra import axis_of
from gerewrite.ops.portable import Inapplicable

_REDUCTIONS = {type: reduction for reduction, type in SCATTERS_IN_PLACE.items()}

means("TensorScatterUpdate")(lambda node, x, indices, updates: op.ScatterND(x, op.Cast(indices, to=np.int64), updates))


@means(" ".join(_REDUCTIONS))
def _scatter_nd(node: Node, x: Input, indices: Input, updates: Input) -> object:
    require_no_write_to_state(node, 0)
    return op.ScatterND(x, op.Cast(indices, to=np.int64), updates, reduction=_REDUCTIONS[node.type])


@means("Scatter")
def _scatter(node: Node, cache: Input, indices: Input, updates: Input) -> object:
    """Each item of `updates` overwrites a run of positions in one item of the batch."""
    require_no_write_to_state(node, 0)
    rank = rank_of(cache)
    axis = axis_of(attr(node, "axis"), rank)
    if attr(node, "reduce") not in ("update", "none") or axis == 0 or rank_of(updates) != rank:
        raise Inapplicable("it does not overwrite along an axis other than the batch")
    starts, sizes = op.Cast(indices, to=np.int64), op.Shape(updates)
    if rank_of(indices) == 1:
        items = op.Range(0, op.Gather(sizes, 0), 1)
        starts = op.Concat(op.Unsqueeze(items, axes=[1]), op.Unsqueeze(starts, axes=[1]), axis=1)
    elif shape_of(indices)[1:] != (2,):
        raise Inapplicable("its indices are neither positions nor pairs of an item and a position")
    steps = op.Unsqueeze(op.Range(0, op.Gather(sizes, axis), 1), axes=[1]) * np.array([0, 1], np.int64)
    coordinates = op.Unsqueeze(starts, axes=[1]) + steps
    # With the axis next to the batch, the coordinates index the first two. The swap is its own inverse.
    swap = list(range(rank))
    swap[1], swap[axis] = axis, 1
    written = op.ScatterND(op.Transpose(cache, perm=swap), coordinates, op.Transpose(updates, perm=swap))
    return op.Transpose(written, perm=swap)
