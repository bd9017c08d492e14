"""The fused norms, gated activations and rotary embeddings of language models, and the writes into their caches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gerewrite.dialects.ge.meanings.registry import like, means, require_no_write_to_state, wide
from gerewrite.dialects.ge.nodes import attr
from gerewrite.dialects.ge.spellings.general import SCATTERS_IN_PLACE, spanned_axes
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, rank_of, shape_of
from gerewrite.ops.algebra import axis_of, require_fits
from gerewrite.ops.portable import Inapplicable, Mismatch

_HALF, _INTERLEAVE, _QUARTER, _INTERLEAVE_TO_HALF = range(4)
_ROTARY_MODES = {"half": _HALF, "interleave": _INTERLEAVE, "quarter": _QUARTER}
# The axis of the heads in each layout of ApplyRotaryPosEmb: BSND, SBND and BNSD.
_HEAD_AXES = {1: 2, 2: 2, 3: 1}
_REDUCTIONS = {type: reduction for reduction, type in SCATTERS_IN_PLACE.items()}


def rms_normalised(node: Node, x: Input, gamma: Input) -> tuple[Any, Any]:
    """`x` over its root mean square, times `gamma`; and the reciprocal of that root. Both are `wide`."""
    axes, x = spanned_axes(x, gamma), wide(x)
    rstd = op.Reciprocal(op.Sqrt(op.ReduceMean(x * x, axes=axes) + attr(node, "epsilon")))
    return x * rstd * like(gamma, x), rstd


def residual_sum(x1: Input, x2: Input) -> Any:
    """The fused operators add tensors of one shape."""
    for one, other in ((x1, x2), (x2, x1)):
        require_fits(one.shape, other.shape, "a term of")
    return x1 + x2


@means("RmsNorm GemmaRmsNorm")
def _rms_norm(node: Node, x: Input, gamma: Input) -> tuple[Any, Any]:
    y, rstd = rms_normalised(node, x, wide(gamma) + 1 if node.type == "GemmaRmsNorm" else gamma)
    return like(y, x), rstd


@means("AddRmsNorm InplaceAddRmsNorm")
def _add_rms_norm(node: Node, x1: Input, x2: Input, gamma: Input) -> tuple[Any, Any, Any]:
    if node.type == "InplaceAddRmsNorm":
        require_no_write_to_state(node, 0, 1)
    total = residual_sum(x1, x2)
    return *_rms_norm(node, total, gamma), total


@means("AddRmsNormCast")
def _add_rms_norm_cast(node: Node, x1: Input, x2: Input, gamma: Input) -> object:
    y, rstd, total = _add_rms_norm(node, x1, x2, gamma)
    return op.Cast(y, to=np.float32), y, rstd, total


@means("AddLayerNorm")
def _add_layer_norm(node: Node, x1: Input, x2: Input, gamma: Input, beta: Input, bias: Input | None = None) -> object:
    total = residual_sum(wide(x1), wide(x2))
    if bias is not None:
        total = total + like(bias, total)
    axes = spanned_axes(total, gamma)
    mean = op.ReduceMean(total, axes=axes)
    centred = total - mean
    rstd = op.Reciprocal(op.Sqrt(op.ReduceMean(centred * centred, axes=axes) + attr(node, "epsilon")))
    y = centred * rstd * like(gamma, total) + like(beta, total)
    # Of a float32 and a narrower term, the results are float32.
    widest = x2 if wide(x2) is x2 else x1
    return like(y, widest), mean, rstd, like(total, widest) if attr(node, "additional_output") else None


def _equal_parts(x: Input, axis: int, count: int) -> Any:
    axis = axis_of(axis, rank_of(x))
    size = shape_of(x)[axis]
    if isinstance(size, int) and size % count:
        raise Mismatch(f"an axis of {size} does not have {count} equal parts")
    return op.Split(x, num_outputs=count, axis=axis)


@means("SwiGlu")
def _swiglu(node: Node, x: Input) -> object:
    gate, linear = _equal_parts(wide(x), attr(node, "dim"), 2)
    return like(gate * op.Sigmoid(gate) * linear, x)


def _gelu(x: Any, *, by_tanh: bool) -> Any:
    """ONNX has a Gelu only at later opsets than those that GE's importer takes."""
    step = op.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) if by_tanh else op.Erf(x / math.sqrt(2))
    return x * (step + 1) * 0.5


@means("GeluV2")
def _gelu_v2(node: Node, x: Input) -> object:
    if attr(node, "approximate") not in ("none", "tanh"):
        raise Inapplicable("its approximation is not known")
    return like(_gelu(wide(x), by_tanh=attr(node, "approximate") == "tanh"), x)


@means("GeGluV2")
def _geglu(node: Node, x: Input) -> object:
    if attr(node, "approximate") not in (0, 1):
        raise Inapplicable("its approximation is not known")
    linear, gate = _equal_parts(wide(x), attr(node, "dim"), 2)
    if attr(node, "activate_left"):
        linear, gate = gate, linear
    gelu = _gelu(gate, by_tanh=attr(node, "approximate"))
    return like(linear * gelu, x), like(gelu, x)


def _rotated(x: Input, cos: Input, sin: Input, mode: int) -> object:
    """`x * cos + turned * sin`, where `turned` has each pair of features (a, b) as (-b, a)."""
    if not rank_of(x) == rank_of(cos) == rank_of(sin) == 4:
        raise Inapplicable("its operands do not have four axes")
    width = shape_of(x)[3]
    if not isinstance(width, int) or not width or any(shape_of(table)[3] == 1 for table in (cos, sin)):
        raise Inapplicable("the width of a head is not known, or the tables do not have it")
    if width % (4 if mode == _QUARTER else 2):
        raise Mismatch(f"a head of {width} does not fall into pairs")
    for table in (cos, sin):
        require_fits(table.shape, x.shape, "a table for")
    features, columns = wide(x), np.arange(width)
    if mode == _INTERLEAVE_TO_HALF:
        features = op.Gather(features, np.concatenate([columns[::2], columns[1::2]]), axis=3)
    distance = {_INTERLEAVE: 1, _QUARTER: width // 4}.get(mode, width // 2)
    is_first = columns // distance % 2 == 0
    partners = op.Gather(features, np.where(is_first, columns + distance, columns - distance), axis=3)
    turned = partners * np.where(is_first, -1, 1).astype(features.dtype)
    return like(features * like(cos, features) + turned * like(sin, features), x)


means("RotaryMul")(lambda node, x, cos, sin: _rotated(x, cos, sin, _HALF))


@means("RotaryPositionEmbedding")
def _rotary(node: Node, x: Input, cos: Input, sin: Input) -> object:
    if attr(node, "mode") not in range(4):
        raise Inapplicable(f"its mode is {attr(node, 'mode')}")
    return _rotated(x, cos, sin, attr(node, "mode"))


@means("ApplyRotaryPosEmb")
def _apply_rotary(node: Node, query: Input, key: Input, cos: Input, sin: Input) -> object:
    require_no_write_to_state(node, 0, 1)
    mode, heads = _ROTARY_MODES.get(str(attr(node, "rotary_mode"))), _HEAD_AXES.get(attr(node, "layout"))
    if mode is None or heads is None or any(shape_of(table)[heads:][:1] != (1,) for table in (cos, sin)):
        raise Inapplicable("its mode or its layout is not known, or its tables are not the same for all heads")
    return _rotated(query, cos, sin, mode), _rotated(key, cos, sin, mode)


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
