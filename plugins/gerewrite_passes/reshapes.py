"""Reshape and its kin, which keep the order of the elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite import Node, Value, op, require
from gerewrite_passes._guards import Dim, can_stand_for, fixed, has_one_reader, is_positive, node_rule

_FAMILY = (op.Reshape, op.Flatten, op.Squeeze, op.Unsqueeze, op.Transpose)
_TYPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "ExpandDims")
Shape = tuple[Dim, ...]


@node_rule(op.Reshape)
def fold_reshape_targets(node: Node) -> Value | None:
    """Give a Reshape a constant target, with 0 and -1 for its dynamic sizes, in the place of a computed one."""
    call, result = node.portable(op.Reshape), node.outputs[0]
    if call is None or call.inputs[1].is_const:
        return None
    x = call.inputs[0]
    target = result.shape and _target(x.shape or (), result.shape)
    require(target, "no constant can say its target")
    return op.Reshape(x, np.array(target, np.int64))


@node_rule(*_FAMILY)
def merge_reshapes(node: Node) -> Value | None:
    """Turn a run of Reshape, Flatten, Squeeze and Unsqueeze into one node, or none."""
    first = node.inputs[0]
    if first is None or first.producer is None or not first.producer.type.startswith(_TYPES):
        return None
    chain, result = [node.outputs[0]], node.outputs[0]
    while len(chain) < 8 and (source := _reshaped(chain[-1])) is not None:
        chain.append(source)
    for source in reversed(chain[2:]):
        if result.shape is not None and source.shape == result.shape and can_stand_for(source, result):
            return source
    if len(chain) < 3 or not has_one_reader(chain[1]):
        return None
    source, call = chain[2], node.portable(op.Reshape)
    if source.shape is not None and result.shape is not None:
        if (axes := _added_ones(source.shape, result.shape)) and source.shape != result.shape:
            return op.Unsqueeze(source, axes=axes)
        if axes := _added_ones(result.shape, source.shape):
            return op.Squeeze(source, axes=axes)
    if result.shape and (target := _target(source.shape or (), result.shape)):
        return op.Reshape(source, np.array(target, np.int64))
    if call is not None:
        # A 0 copies a size of the Reshape's own input.
        sizes = call.inputs[1].elements
        if call.attrs["allowzero"] or (
            sizes is not None and all(each == -1 or (each is not None and is_positive(each)) for each in sizes)
        ):
            return op.Reshape(source, call.inputs[1], **call.attrs)
    return None


@node_rule(op.Squeeze, op.Unsqueeze, op.Reshape)
def cancel_reshapes(node: Node) -> Value | None:
    """Drop two reshapes that undo each other around operators that work on each element alone."""
    result, value, steps = node.outputs[0], node.inputs[0], list[Any]()
    while (
        value is not None
        and value.producer is not None
        and len(value.producer.inputs) == 1
        and len(steps) < 8
        and has_one_reader(value)
    ):
        call = value.producer.portable()
        if call is None or not call.op.elementwise or any(each is not value.producer.inputs[0] for each in call.inputs):
            break
        steps.append(call)
        value = call.inputs[0]
    source = _reshaped(value) if steps and value is not None else None
    if source is None or source.shape is None or source.shape != result.shape or _reshaped(result) is None:
        return None
    for call in reversed(steps):
        source = call.op(*[source] * len(call.inputs), **call.attrs)
    return source


def _reshaped(value: Value) -> Value | None:
    """What `value` is another shape of."""
    node = value.producer
    call = node.portable() if node is not None and node.type.startswith(_TYPES) else None
    if call is None or call.op not in _FAMILY:
        return None
    source: Value = call.inputs[0]
    if call.op is op.Transpose:
        moved = [axis for axis in call.attrs["perm"] or () if source.shape is not None and source.shape[axis] != 1]
        return source if source.shape is not None and moved == sorted(moved) else None
    return source


def _added_ones(small: Shape, large: Shape) -> list[int] | None:
    """The axes at which `large` has a 1 that `small` lacks, if that is all the difference."""
    axes, rest = [], list(small)
    for axis, dim in enumerate(large):
        if rest and rest[0] == dim:
            rest.pop(0)
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes


def _target(source: Shape, result: Shape) -> list[int] | None:
    """A constant that reshapes `source` to `result` at every size. Beside a size of 0, a -1 has no meaning."""
    target = [
        dim if isinstance(dim, int) and dim else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result)
    ]
    if 0 in source and 0 not in result:
        return None
    if -1 in target and not all(is_positive(dim) for dim, size in zip(result, target, strict=True) if size != -1):
        return None
    return target if target.count(-1) <= 1 and not (-1 in target and fixed(result) is not None) else None
