"""Neighbouring Casts, Slices, Concats and Clips that can be one."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite import Node, Value, op, require
from gerewrite_passes._guards import Dim, fixed, has_one_reader, node_rule, rule, scalar

# The bits of an integer that each floating-point type holds exactly.
_MANTISSA = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_END = 2**63 - 1
Bounds = tuple[int, int, int]


@rule(lambda x, via, to: op.Cast(op.Cast(x, to=via), to=to), shared=True)
def merge_casts(x: Value, via: Any, to: Any) -> Value:
    """Skip a Cast that loses nothing, where another follows."""
    require(x.dtype is not None and _holds(via, x.dtype), "the first Cast may lose something")
    require(to.kind in "biu" or to.name in _MANTISSA, "the result is not a plain number")
    # From a float, an integer out of range is undefined, where from an integer it wraps.
    require(
        x.dtype is None or to.kind not in "iu" or via.kind in "iu" or x.dtype.kind not in "iu" or _holds(to, x.dtype),
        "the result may overflow",
    )
    return op.Cast(x, to=to)


@node_rule(op.onnx.CastLike)
def resolve_cast_like(node: Node) -> Value | None:
    """Turn a CastLike into a Cast, which can be folded or merged."""
    dtype = node.in_ports[1].value.dtype
    return (
        op.Cast(node.inputs[0], to=dtype)
        if dtype is not None and (dtype.kind in "biu" or dtype.name in _MANTISSA)
        else None
    )


def _holds(wide: Any, narrow: Any) -> bool:
    if narrow.kind == "b" or wide == narrow:
        return bool(wide.kind in "biu" or wide.name in _MANTISSA)
    if narrow.kind in "iu":
        return np.can_cast(narrow, wide) if wide.kind in "iu" else 8 * narrow.itemsize <= _MANTISSA.get(wide.name, 0)
    return narrow.name in _MANTISSA and wide.name in _MANTISSA and wide.itemsize > narrow.itemsize


@node_rule(op.Slice)
def merge_slices(node: Node) -> Value | None:
    """Turn two Slices with constant bounds into one."""
    middle = node.inputs[0]
    if middle is None or middle.producer is None or "Slice" not in middle.producer.type or not has_one_reader(middle):
        return None
    first, second = _bounds(middle.producer), _bounds(node)
    if first is None or second is None:
        return None
    x, merged = first[0], dict(first[1])
    for axis, bounds in second[1].items():
        both = _compose(merged[axis], bounds, x.shape[axis] if x.shape else None) if axis in merged else bounds
        if both is None:
            return None
        merged[axis] = both
    axes = sorted(merged)
    starts, ends, steps = ([merged[axis][k] for axis in axes] for k in range(3))
    return op.Slice(x, starts, ends, axes, steps)


def _bounds(node: Node) -> tuple[Value, dict[int, Bounds]] | None:
    call = node.portable(op.Slice)
    if call is None:
        return None
    x, *operands = call.inputs
    if any(each is not None and (not each.is_const or not fixed(each.elements)) for each in operands):
        return None
    starts, ends, axes, steps = (each and each.elements for each in operands)
    axes = axes or range(len(starts))
    if x.rank is None and min(axes) < 0:
        return None
    columns = zip(axes, starts, ends, steps or [1] * len(starts), strict=True)
    return x, {axis + (x.rank if axis < 0 else 0): (start, end, step) for axis, start, end, step in columns}


def _compose(first: Bounds, second: Bounds, size: Dim | None) -> Bounds | None:
    if isinstance(size, int) and size:
        outer = _picked(size, first)
        inner = _picked(len(outer), second) if outer else outer
        if not inner:
            return 0, 0, 1
        step = outer.step * inner.step if len(inner) > 1 else 1
        start, last = outer[inner[0]], outer[inner[-1]]
        return start, last + 1 if step > 0 else last - 1 if last else -size - 1, step
    if min(*first, *second) < 0:
        return None
    start, end, step = first
    return min(start + second[0] * step, _END), min(end, start + second[1] * step), min(step * second[2], _END)


def _picked(size: int, bounds: Bounds) -> range:
    """The indices of a slice. Going backwards, ONNX clamps the start to 0 where Python clamps it to -1."""
    start, end, step = bounds
    # onnxruntime reads the largest integers as "to the end" in either direction.
    require(step > 0 or end < 2**31 - 1, "runtimes differ on this slice")
    return range(size)[max(start, -size) : end : step]


@node_rule(op.Concat)
def merge_concats(node: Node) -> Value | None:
    """Flatten Concats along one axis into one, drop their empty operands, and undo a Split."""
    call, rank = node.portable(op.Concat), node.outputs[0].rank
    if call is None:
        return None
    axis, operands, first = call.attrs["axis"], list[Value](), call.inputs[0].producer
    split = first.portable(op.Split) if first is not None and first.outputs == tuple(call.inputs) else None
    if split and (split.attrs["axis"] == axis or (rank and (split.attrs["axis"] - axis) % rank == 0)):
        return op.Identity(split.inputs[0])
    for value in call.inputs:
        inner = (
            value.producer.portable(op.Concat) if value.producer and value.producer.type.startswith("Concat") else None
        )
        if (
            inner
            and len(value.uses) == 1
            and (inner.attrs["axis"] == axis or (rank and (inner.attrs["axis"] - axis) % rank == 0))
        ):
            operands += inner.inputs
        elif not value.shape or value.shape[axis] != 0:
            operands.append(value)
    return op.Concat(*operands, axis=axis) if operands and operands != call.inputs else None


@node_rule(op.Clip, op.Relu)
def merge_clips(node: Node) -> Value | None:
    """Turn two Clips, or a Clip and a Relu, into one Clip."""
    middle = node.inputs[0]
    if middle is None or middle.producer is None or not middle.producer.type.startswith(("Clip", "Relu")):
        return None
    first, second = _limits(middle.producer), _limits(node)
    if first is None or second is None or not has_one_reader(middle) or node.type == middle.producer.type == "Relu":
        return None
    (x, *inner), (_, low, high) = first, second
    low, high = (min(max(bound, low), high) for bound in inner)
    return op.Clip(x, None if low == -np.inf else low, None if high == np.inf else high)


def _limits(node: Node) -> tuple[Value, Any, Any] | None:
    if (call := node.portable(op.Relu)) is not None:
        return call.inputs[0], 0, np.inf
    if (call := node.portable(op.Clip)) is None:
        return None
    x, *bounds = call.inputs
    low, high = (
        default if bound is None else scalar(bound) for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    is_usable = low is not None and high is not None and low <= high and low != np.inf and high != -np.inf
    return (
        (x, low, high)
        if is_usable and not any(bound is not None and bound.rank and not x.rank for bound in bounds)
        else None
    )


@node_rule(op.Expand)
def merge_expands(node: Node) -> Value | None:
    """Turn two Expands with constant targets into one."""
    outer = node.portable(op.Expand)
    middle = outer and outer.inputs[0]
    inner = middle.producer.portable(op.Expand) if middle and middle.producer and has_one_reader(middle) else None
    targets = [fixed(call.inputs[1].elements) for call in (inner, outer) if call]
    if inner is None or None in targets:
        return None
    rank = max(len(target or ()) for target in targets)
    first, second = ([1] * (rank - len(target or ())) + (target or []) for target in targets)
    return op.Expand(
        inner.inputs[0], np.array([b if a == 1 else a for a, b in zip(first, second, strict=True)], np.int64)
    )
