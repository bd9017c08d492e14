"""Transposes: merging them, and moving them until they meet."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from gerewrite import (
    Application,
    Node,
    Value,
    call_of,
    decline,
    has_one_reader,
    is_positive,
    named,
    node_rule,
    one_of,
    op,
    require,
    rule,
)
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._values import any_reshape, is_own_weight

# No more operators than this are laid out anew in one rewrite.
_MAX_REGION = 32
_ALONG_AXIS = (op.Concat, op.Softmax, op.LogSoftmax)
# The values that are to be laid out anew, each with the call that makes it, and each before its operands.
Region: TypeAlias = dict[Value, Application]


@rule(lambda x, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q), shared=True, only=is_fusable)
def merge_transposes(x: Value, p: list[int] | None, q: list[int] | None) -> Value:
    """Turn two Transposes into one."""
    given = q if p is None else p
    if given is None:
        return x
    # Without an order of axes, a Transpose reverses them.
    backwards = list(reversed(range(len(given))))
    first, second = (backwards if perm is None else perm for perm in (p, q))
    require(len(first) == len(second), "they are for different ranks")
    return op.Transpose(x, perm=[first[axis] for axis in second])


@node_rule(op.Transpose, only=is_fusable)
def move_transposes(node: Node) -> Value:
    """Move a Transpose up through elementwise operators, where it then cancels or merges with others."""
    call = node.portable(op.Transpose)
    if call is None or call.attrs["perm"] is None:
        decline("its order of axes is unknown", matched=False)
    x, perm = call.inputs[0], call.attrs["perm"]
    region, leaves = _region_before(node, x, len(perm))
    require(region, "it follows no elementwise operator that only it reads", matched=False)
    require(sum(_cost(leaf, perm, region) for leaf in leaves) <= 0, "moving it would not save a Transpose")
    moved = {leaf: _transposed(leaf, perm) for leaf in leaves}
    for value, (operator, inputs, attrs) in reversed(region.items()):
        if operator in _ALONG_AXIS:
            attrs["axis"] = perm.index(attrs["axis"] % len(perm))
        moved[value] = operator(*(moved.get(each, each) for each in inputs), **attrs)
    return moved[x]


def _region_before(transpose: Node, x: Value, rank: int) -> tuple[Region, list[Value]]:
    """The operators that can work in any layout and that only the Transpose needs; and the values that they read."""
    region: Region = {}
    leaves: dict[Value, None] = {}
    stack = [x]
    while stack:
        value = stack.pop()
        if value in region:
            continue
        call = _layout_free_call(value, rank) if len(region) < _MAX_REGION else None
        if call is None or not all(use.node is transpose or _is_inside(use.node, region) for use in value.uses):
            leaves[value] = None
            continue
        region[value] = call
        # It was a leaf while another of its readers was still outside.
        leaves.pop(value, None)
        # The bounds of a Clip are scalars in any layout.
        operands = call.inputs[:1] if call.op is op.Clip else call.inputs
        stack += [each for each in operands if each is not None]
    return region, list(leaves)


def _is_inside(node: Node, region: Region) -> bool:
    return bool(node.outputs) and node.outputs[0] in region


def _layout_free_call(value: Value, rank: int) -> Application | None:
    if value.producer is None or not value.producer.in_ports or value.rank != rank or value.format not in (None, "ND"):
        return None
    call = value.producer.portable()
    if call is None or call.op.elementwise or call.op is op.Concat:
        return call
    # Before opset 13, Softmax has no axis but the last.
    return call if call.op in _ALONG_AXIS and (value.graph.opset or 13) >= 13 else None


def _in_one_step(value: Value, perm: list[int]) -> tuple[Value, list[int]] | None:
    """If a Transpose makes `value`: its input, and the order that does both that Transpose and `perm`."""
    call = value.producer and value.producer.portable(op.Transpose)
    if not call or call.attrs["perm"] is None or len(call.attrs["perm"]) != len(perm):
        return None
    return call.inputs[0], [call.attrs["perm"][axis] for axis in perm]


def _has_one_element(value: Value) -> bool:
    return value.shape is not None and all(dim == 1 for dim in value.shape)


def _cost(leaf: Value, perm: list[int], region: Region) -> float:
    """How many more Transposes there are once `leaf` is laid out anew."""
    if _has_one_element(leaf) or (is_own_weight(leaf) and leaf.const is not None):
        return 0
    if leaf.rank != len(perm):
        return math.inf
    merged = _in_one_step(leaf, perm)
    if merged is None:
        return 1
    added = 0 if merged[1] == sorted(perm) else 1
    removed = 1 if all(_is_inside(use.node, region) for use in leaf.uses) else 0
    return added - removed


def _transposed(leaf: Value, perm: list[int]) -> Value:
    if _has_one_element(leaf):
        return leaf
    if is_own_weight(leaf) and (array := leaf.const) is not None:
        full_rank = array.reshape((1,) * (len(perm) - array.ndim) + array.shape)
        return op.Const(value=np.transpose(full_rank, perm))
    x, order = _in_one_step(leaf, perm) or (leaf, perm)
    return x if order == sorted(order) else op.Transpose(x, perm=order)


def _of_transposed_operands(x: Value, y: Value, *rest: Value, perm: list[int], axis: int) -> Value:
    a, b, *more = (op.Transpose(each, perm=perm) for each in (x, y, *rest))
    joined = (op.Max(a, b, *more), op.Min(a, b, *more), op.Sum(a, b, *more), op.Concat(a, b, *more, axis=axis))
    return named("result", one_of(a + b, a - b, a * b, a / b, *joined))


@rule(_of_transposed_operands, only=is_fusable)
def sink_transposes(result: Value, perm: list[int] | None, axis: int | None) -> Value:
    """Transpose a result once, where all the operands were transposed alike."""
    if perm is None:
        decline("the rank is not known, nor with it the order of the axes")
    call = call_of(result)
    assert call is not None
    require(len(set(call.inputs)) > 1, "there is one Transpose already")
    require(all(map(has_one_reader, call.inputs)), "a Transpose has other readers")
    sources = [each.producer.portable(op.Transpose).inputs[0] for each in call.inputs]
    attrs = {} if axis is None else {"axis": perm[axis]}
    return op.Transpose(call.op(*sources, **attrs), perm=perm)


def _transposed_as_a_stack(x: Value, stacked: Value, unstacked: Value) -> Value:
    stack = named("stack", any_reshape(x, stacked))
    return named("result", any_reshape(op.Transpose(stack, perm=[0, 2, 1]), unstacked))


@rule(_transposed_as_a_stack, only=is_fusable)
def merge_transposed_matrices(x: Value, stacked: Value, unstacked: Value, stack: Value, result: Value) -> Value:
    """Swap the last two axes with one Transpose, where the others were merged for that and split again."""
    if x.shape is None or len(x.shape) < 3 or stack.shape is None:
        decline("it is not a stack of matrices")
    *leading, rows, columns = x.shape
    swapped = (*leading, columns, rows)
    is_swap = stack.shape[1:] == (rows, columns) and result.shape == swapped
    # A 0 in a target copies another size, so the shapes are in doubt where a size may be 0. But the first size would
    # copy a 0, and the last has nothing to copy, so that the original fails.
    is_asked = (stacked.elements or ())[1:] == (rows, columns) and unstacked.elements == swapped
    is_safe = len(swapped) > 3 and all(map(is_positive, swapped[1:-1]))
    require(is_swap or (is_asked and is_safe), "the Reshapes may change the matrices")
    rank = len(x.shape)
    return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
