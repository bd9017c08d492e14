"""Reshape and its kin, which keep the order of the elements."""

from __future__ import annotations

import math

import numpy as np

from gerewrite import (
    Application,
    Node,
    Symbol,
    Value,
    as_ints,
    can_stand_for,
    decline,
    has_one_reader,
    is_positive,
    is_replaceable,
    named,
    node_rule,
    op,
    require,
    require_one_reader,
    rule,
)
from gerewrite_passes._values import Shape

_FAMILY = (op.Reshape, op.Flatten, op.Squeeze, op.Unsqueeze, op.Transpose)
# How their types start in either dialect, which is quicker to ask than what a node means.
_TYPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "ExpandDims")
# No longer run of nodes is looked at in one rewrite.
_MAX_RUN = 8


@rule(lambda x, shape, allowzero: named("result", op.Reshape(x, shape, allowzero=allowzero)), only=is_replaceable)
def fold_reshape_targets(x: Value, shape: Value, result: Value) -> Value:
    """Give a Reshape a constant target, with 0 and -1 for its dynamic sizes, in the place of a computed one."""
    require(not shape.is_const, "its target is constant already", matched=False)
    target = _constant_target(x.shape, result.shape)
    require(target, "no constant can say its target")
    require(not _fits_only_some_inputs(x, result), "it runs only at some sizes of the inputs, and a -1 would hide that")
    return op.Reshape(x, np.array(target, np.int64))


def _fits_only_some_inputs(x: Value, result: Value) -> bool:
    """Whether the two count their elements by the same sizes of inputs, and yet differently."""
    if x.shape is None or result.shape is None:
        return False
    sizes = {dim for dim in x.shape if isinstance(dim, Symbol)}
    needed = {atom for dim in result.shape if isinstance(dim, Symbol) for atom in dim.atoms()}
    if not needed or not needed <= sizes or math.prod(x.shape) == math.prod(result.shape):
        return False
    return sizes <= {dim for value in x.graph.inputs for dim in value.shape or ()}


@node_rule(*_FAMILY, only=is_replaceable)
def merge_reshapes(node: Node) -> Value:
    """Turn a run of Reshape, Flatten, Squeeze and Unsqueeze into one node, or none."""
    first, result = node.inputs[0], node.outputs[0]
    require(first and first.producer and first.producer.type.startswith(_TYPES), "it follows no reshape", matched=False)
    # The same elements in other shapes, from the result back.
    run = [result]
    while len(run) < _MAX_RUN and (earlier := _reshaped_from(run[-1])) is not None:
        run.append(earlier)
    require(len(run) > 2, "one of the two moves elements", matched=False)
    for earlier in reversed(run[2:]):
        if result.shape is not None and earlier.shape == result.shape and can_stand_for(earlier, result):
            return earlier
    require_one_reader(run[1])
    return _reshape_at_once(run[2], node)


def _reshape_at_once(source: Value, last: Node) -> Value:
    """One node that gives `source` the shape of `last`'s result."""
    shape = last.outputs[0].shape
    if source.shape is not None and shape is not None:
        if axes := _added_ones(source.shape, shape):
            return op.Unsqueeze(source, axes=axes)
        if axes := _added_ones(shape, source.shape):
            return op.Squeeze(source, axes=axes)
    if target := _constant_target(source.shape, shape):
        return op.Reshape(source, np.array(target, np.int64))
    call = last.portable(op.Reshape)
    if call is None or _may_copy_a_size(call):
        decline("no one Reshape is right at every size")
    return op.Reshape(source, call.inputs[1], **call.attrs)


def _may_copy_a_size(reshape: Application) -> bool:
    """Whether the target may hold a 0 that stands for a size of the Reshape's own input."""
    if reshape.attrs["allowzero"]:
        return False
    sizes = reshape.inputs[1].elements
    return sizes is None or not all(size == -1 or (size is not None and is_positive(size)) for size in sizes)


@node_rule(op.Squeeze, op.Unsqueeze, op.Reshape, only=is_replaceable)
def cancel_reshapes(node: Node) -> Value:
    """Drop two reshapes that undo each other around operators that work on each element alone."""
    result, value = node.outputs[0], node.inputs[0]
    between: list[Application] = []
    while value is not None and len(between) < _MAX_RUN and (call := _unary_elementwise(value)) is not None:
        between.append(call)
        value = call.inputs[0]
    source = _reshaped_from(value) if between and value is not None else None
    if source is None or _reshaped_from(result) is None:
        decline("no reshape comes before the elementwise operators that it follows", matched=False)
    require(source.shape is not None and source.shape == result.shape, "the two reshapes do not undo each other")
    rebuilt = source
    for call in reversed(between):
        # GE's Square is a Mul that reads its one input twice.
        rebuilt = call.op(*[rebuilt] * len(call.inputs), **call.attrs)
    return rebuilt


def _unary_elementwise(value: Value) -> Application | None:
    """The call that makes a value from each element of one other, for one reader."""
    node = value.producer
    if node is None or len(node.inputs) != 1 or not has_one_reader(value):
        return None
    call = node.portable()
    if call is None or not call.op.elementwise or any(each is not node.inputs[0] for each in call.inputs):
        return None
    return call


def _reshaped_from(value: Value) -> Value | None:
    """The value of which this one is another shape."""
    node = value.producer
    call = node.portable() if node is not None and node.type.startswith(_TYPES) else None
    if call is None or call.op not in _FAMILY:
        return None
    source: Value = call.inputs[0]
    if call.op is not op.Transpose:
        return source
    if source.shape is None:
        return None
    # A Transpose that moves only axes of size 1 keeps the order of the elements.
    others = [axis for axis in call.attrs["perm"] or () if source.shape[axis] != 1]
    return source if others == sorted(others) else None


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


def _constant_target(source: Shape | None, result: Shape | None) -> list[int] | None:
    """A constant that reshapes `source` to `result` at every size."""
    source = source or ()
    if not result or (0 in source and 0 not in result):
        return None
    target = []
    for axis, dim in enumerate(result):
        if isinstance(dim, int) and dim:
            target.append(dim)
        elif axis < len(source) and source[axis] == dim:
            target.append(0)
        else:
            target.append(-1)
    if -1 not in target:
        return target
    # The runtime finds the -1 by dividing by the other sizes, so none of those may be 0.
    others = [dim for dim, size in zip(result, target, strict=True) if size != -1]
    is_determined = target.count(-1) == 1 and all(map(is_positive, others))
    return target if is_determined and as_ints(result) is None else None
