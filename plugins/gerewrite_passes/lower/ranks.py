"""Keeps tensors within a target's limit on rank.

A tensor of too many axes is held as one of fewer, with the same elements in the same order. So a Reshape costs nothing,
and each other operator sees its operands with those neighbouring axes merged that it treats alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite import Application, Context, Graph, Node, Trait, Value, as_ints, graph_pass, is_movable, is_positive, op
from gerewrite_passes._values import Dim, Shape, with_rank
from gerewrite_passes.lower._sizes import (
    Size,
    as_value,
    asked_size,
    one_if_equal,
    product,
    reshaped,
    shape_of,
    size_of,
    sizes_of,
    vector,
)
from gerewrite_passes.lower.movement import resized_axes


class _Tensor(NamedTuple):
    """The elements of a tensor in any shape, and the sizes that it really has."""

    elements: Value
    sizes: list[Size]

    def viewed(self, groups: Iterable[Iterable[int]]) -> Value:
        """With one axis for each group of neighbouring axes."""
        return reshaped(self.elements, [product(self.sizes[axis] for axis in group) for group in groups])

    def around(self, axis: int) -> Value:
        """As [before, axis, after]; without `after` for the last axis."""
        after = range(axis + 1, len(self.sizes))
        return self.viewed([range(axis), [axis], *filter(None, [after])])

    def resized(self, axis: int, elements: Value) -> _Tensor:
        """The tensor that an operator has made of `around(axis)`."""
        return _Tensor(elements, [*self.sizes[:axis], size_of(elements, 1), *self.sizes[axis + 1 :]])

    def expanded(self, axis: int, size: Size) -> _Tensor:
        """With one axis broadcast."""
        view = self.around(axis)
        return self.resized(axis, op.Expand(view, vector(size, *[1] * (len(shape_of(view)) - 2))))

    def with_rank(self, rank: int) -> _Tensor:
        """With ones in front."""
        return _Tensor(self.elements, [*[1] * (rank - len(self.sizes)), *self.sizes])


@graph_pass
def lower_ranks(graph: Graph, context: Context) -> None:
    """Compute with merged axes wherever a tensor has more than the target takes."""
    limit = context.max_rank
    if limit is None:
        return
    held: dict[Value, _Tensor] = {}
    unhandled = []
    for node in graph.topological_order():
        if not _too_high(node, limit):
            continue
        call = node.portable() if is_movable(node) else None
        operands = [value for value in call.inputs if value is not None] if call else []
        results: Sequence[_Tensor] = ()
        if call and operands and all(value.rank is not None for value in (*operands, *node.outputs)):
            results = _rebuilt(
                node, call, {value: held.get(value) or _as_tensor(value, limit) for value in operands}, limit
            )
        for result, (elements, sizes) in zip(node.outputs, results, strict=False):
            fixed = zip(shape_of(result), sizes, strict=True)
            held[result] = _Tensor(elements, [dim if isinstance(dim, int) else size for dim, size in fixed])
        if not results and not node.is_const:
            unhandled.append(node)
    stuck = _joined_to(unhandled, limit)
    # The tensors of too many axes then have no readers left.
    for result, tensor in reversed(held.items()):
        if result.producer not in stuck and len(tensor.sizes) <= limit:
            graph.replace_uses(result, reshaped(*tensor))
    if held:
        graph.prune()


def _too_high(node: Node, limit: int) -> list[Value]:
    return [value for value in (*node.inputs, *node.outputs) if value and (value.rank or 0) > limit]


def _joined_to(nodes: Iterable[Node], limit: int) -> set[Node]:
    """These nodes, and all that tensors of too many axes join to them. Rewriting those would mend nothing."""
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            for value in _too_high(node, limit):
                stack += filter(None, [] if value.is_const else [value.producer, *(port.node for port in value.uses)])
    return found


def _as_tensor(value: Value, limit: int) -> _Tensor:
    array = value.const if len(shape_of(value)) > limit else None
    return _Tensor(value if array is None else value.graph.add_const(array.ravel()), sizes_of(value))


def _rebuilt(node: Node, call: Application, tensors: Mapping[Value, _Tensor], limit: int) -> Sequence[_Tensor]:
    """The results of a node; or none, if its operator is not handled."""
    x, attrs, result = tensors[call.inputs[0]], call.attrs, node.outputs[0]
    if call.op is op.Shape:
        sizes = x.sizes[attrs["start"] : attrs["end"]]
        return [_Tensor(as_value(result, *sizes), [len(sizes)])] if sizes else []
    if call.op is op.Size:
        return [_Tensor(op.Size(x.elements), [])]
    if call.op is op.Reshape:
        return [_Tensor(x.elements, _reshaped_sizes(x, call.inputs[1], shape_of(result), attrs["allowzero"]))]
    if call.op in (op.Flatten, op.Squeeze, op.Unsqueeze):
        return [_Tensor(x.elements, resized_axes(call, x.sizes))]
    if call.op is op.Transpose:
        return [_transposed(x, attrs["perm"], limit)]
    if Trait.ELEMENTWISE in call.op.traits or call.op is op.PRelu:
        return [_broadcast(call, tensors, shape_of(result), limit, kept=0)]
    if call.op is op.MatMul:
        are_matrices = all(len(shape_of(value)) > 1 for value in call.inputs)
        return [_broadcast(call, tensors, shape_of(result), limit, kept=2)] if are_matrices else []
    if call.op in (op.LayerNormalization, op.RMSNormalization):
        axis = attrs["axis"] % len(x.sizes)
        if any(len(tensors[value].sizes) > len(x.sizes) - axis for value in call.inputs[1:] if value):
            return []
        view = x.viewed([range(axis), *([each] for each in range(axis, len(x.sizes)))])
        return [_Tensor(call.op(view, *call.inputs[1:], **{**attrs, "axis": 1}), x.sizes)]
    if call.op in (op.Expand, op.Tile, op.Slice, op.Pad) or (Trait.REDUCES in call.op.traits and attrs.get("axes")):
        return _axis_by_axis(call, x, shape_of(result))
    return _along_one_axis(node, call, tensors)


def _reshaped_sizes(x: _Tensor, target: Value, shape: Shape, allowzero: int) -> list[Size]:
    """The sizes that a Reshape gives, where a 0 may stand for the old size and a -1 for the rest."""
    sizes: list[Size] = []
    maybe_open = []
    for axis, dim in enumerate(shape):
        size = dim if isinstance(dim, int) else asked_size(target, axis)
        element = target.elements[axis] if target.elements else None
        is_plain = isinstance(dim, int) or element == dim
        if not is_plain and not allowzero and axis < len(x.sizes):
            old = x.sizes[axis]
            size = (size or old) if isinstance(size, int) else size + one_if_equal(size, 0) * old
        if not is_plain and (element is None or not is_positive(element + 1)):
            maybe_open.append(axis)
        sizes.append(size)
    if maybe_open:
        # The product is negative if there is a -1. If not, the quotient is not used, and only must not divide by 0.
        known = as_value(target, product(sizes))
        rest = as_value(target, product(x.sizes)) / (one_if_equal(known, 0) - known)
        for axis in maybe_open:
            size = sizes[axis]
            sizes[axis] = rest if isinstance(size, int) else size + one_if_equal(size, -1) * (rest + 1)
    return sizes


def _transposed(x: _Tensor, perm: Sequence[int], limit: int) -> _Tensor:
    """Axes that stay neighbours move as one. While there are too many such runs, the next is brought to its place."""
    elements = x.elements
    order, wanted = ([axis for axis in axes if x.sizes[axis] != 1] for axes in (range(len(perm)), perm))
    while order != wanted:
        following = dict(itertools.pairwise(wanted))
        runs = [order[:1]]
        for before, axis in itertools.pairwise(order):
            runs += [[]] * (following.get(before) != axis)
            runs[-1] = [*runs[-1], axis]
        moved = sorted(runs, key=lambda run: wanted.index(run[0]))
        if len(runs) > limit:
            # The first run is in its place if it is the first that is wanted.
            done = runs[:1] if runs[0] == moved[0] else []
            start = runs.index(moved[len(done)])
            end = start + 1 if limit > 3 else len(runs)
            blocks = done, runs[len(done) : start], runs[start:end], runs[end:]
            first, skipped, pulled, rest = ([axis for run in block for axis in run] for block in blocks)
            runs, moved = (
                [run for run in each if run]
                for each in ((first, skipped, pulled, rest), (first, pulled, skipped, rest))
            )
        elements = op.Transpose(_Tensor(elements, x.sizes).viewed(runs), perm=[runs.index(run) for run in moved])
        order = [axis for run in moved for axis in run]
    return _Tensor(elements, [x.sizes[axis] for axis in perm])


def _broadcast(call: Application, tensors: Mapping[Value, _Tensor], shape: Shape, limit: int, kept: int) -> _Tensor:
    """An operator that broadcasts its operands, in all axes but the last few, which are `kept` apart."""
    rank = len(shape)
    operands = {value: tensors[value].with_rank(rank) for value in call.inputs if value and value.rank}
    shapes = [with_rank(shape_of(value), rank) for value in operands]
    batch = [axis for axis in range(rank - kept) if shape[axis] != 1]
    sizes = [
        _broadcast_size([each.sizes[axis] for each in operands.values()], {each[axis] for each in shapes})
        for axis in range(rank)
    ]

    def which_are_stretched(axis: int) -> object:
        """An axis where that shows only at run time is like no other."""
        dims = [each[axis] for each in shapes]
        return [dim == 1 for dim in dims] if len({*dims, 1}) == 2 else axis

    groups = [list(group) for _, group in itertools.groupby(batch, which_are_stretched)]
    if len(groups) + kept > limit:
        for (value, operand), own in zip(operands.items(), shapes, strict=True):
            for axis in (axis for axis in batch if own[axis] != shape[axis]):
                operand = operand.expanded(axis, sizes[axis])
            operands[value] = operand
        groups = [batch]
    groups += [[axis] for axis in range(rank - kept, rank)]
    y = call.op(
        *(operands[value].viewed(groups) if value in operands else value for value in call.inputs), **call.attrs
    )
    return _Tensor(y, [*sizes[: rank - kept], *sizes_of(y)[len(groups) - kept :]])


def _broadcast_size(sizes: Sequence[Size], dims: set[Dim]) -> Size:
    first, *others = [size for size in sizes if size != 1] or [1]
    for other in others if len({*dims, 1}) > 2 else ():
        first = first if isinstance(first, int) else first + one_if_equal(first, 1) * (other - 1)
    return first


def _axis_by_axis(call: Application, x: _Tensor, shape: Shape) -> Sequence[_Tensor]:
    """An operator that may act on several axes, and gives the same if it does so on one after the other."""
    operand, *others = call.inputs
    rank = len(x.sizes)
    if call.op is op.Expand:
        x, skipped = x.with_rank(len(shape)), len(shape) - int(shape_of(others[0])[0])
        for axis, dim in list(enumerate(with_rank(shape_of(operand), len(shape))))[skipped:]:
            x = x if dim == shape[axis] else x.expanded(axis, asked_size(others[0], axis - skipped))
    elif call.op is op.Tile:
        for axis in range(rank):
            if (count := asked_size(others[0], axis)) != 1:
                x = x.resized(axis, op.Tile(x.around(axis), vector(1, count, *[1] * (axis < rank - 1))))
    elif call.op is op.Pad:
        for axis in range(rank):
            before, after = asked_size(others[0], axis), asked_size(others[0], rank + axis)
            if (before, after) != (0, 0):
                last = [0] * (axis < rank - 1)
                x = x.resized(
                    axis, op.Pad(x.around(axis), vector(0, before, *last, 0, after, *last), *others[1:], **call.attrs)
                )
    elif call.op is op.Slice:
        starts, ends, named_axes, steps = others
        length = as_ints(starts.shape)
        axes = as_ints(named_axes.elements) if named_axes else length and list(range(length[0]))
        if not axes:
            return []
        for place, axis in enumerate(axes):
            start, end, step = (each and op.Gather(each, [place]) for each in (starts, ends, steps))
            x = x.resized(axis % rank, op.Slice(x.around(axis % rank), start, end, np.ones(1, starts.dtype), step))
    else:
        axes = [axis % rank for axis in call.attrs["axes"]]
        for axis in axes:
            x = x.resized(axis, call.op(x.around(axis), axes=[1]))
        sizes = [size for axis, size in enumerate(x.sizes) if call.attrs["keepdims"] or axis not in axes]
        x = _Tensor(x.elements, sizes)
    return [x]


def _along_one_axis(node: Node, call: Application, tensors: Mapping[Value, _Tensor]) -> Sequence[_Tensor]:
    x, others, attrs = tensors[call.inputs[0]], call.inputs[1:], {**call.attrs, "axis": 1}
    if call.op is op.CumSum and (axes := as_ints(others[0].elements)):
        return [_Tensor(op.CumSum(x.around(axes[0] % len(x.sizes)), 1, **call.attrs), x.sizes)]
    if call.op not in (op.Concat, op.Gather, op.Split, op.TopK, op.ArgMax, op.Softmax, op.LogSoftmax):
        return []
    axis = call.attrs["axis"] % len(x.sizes)
    before, after = x.sizes[:axis], x.sizes[axis + 1 :]
    if call.op is op.Gather:
        indices = tensors[others[0]]
        y = op.Gather(x.around(axis), op.Reshape(indices.elements, [-1]), axis=1)
        return [_Tensor(y, [*before, *indices.sizes, *after])]
    if call.op is op.Concat:
        others = [tensors[value].around(axis) for value in others]
    results = call.op(x.around(axis), *others, **attrs)
    if not attrs.get("keepdims", 1):
        return [_Tensor(results, [*before, *after])]
    return [x.resized(axis, each) for each in ([results] if isinstance(results, Value) else results)]
