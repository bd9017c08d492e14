"""Opt-in passes that take an axis apart with one Split."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gerewrite import Graph, Node, Value, as_ints, graph_pass, is_movable, op, slice_indices
from gerewrite_passes.ascend.rewrites import replace_all


class Pick(NamedTuple):
    """A node that takes some indices, counted from the front, of a fixed axis. A scalar index drops the axis."""

    node: Node
    x: Value
    axis: int
    indices: Sequence[int]
    drops_axis: bool = False


@graph_pass(opt_in=True)
def gathers_to_split(graph: Graph) -> None:
    """Replace Gathers that take an axis apart, each a constant index or a run of them, with one Split."""
    _split(graph, map(_gathered, graph.find(op.Gather)))


@graph_pass(opt_in=True)
def slices_to_split(graph: Graph) -> None:
    """Replace Slices that take an axis apart with one Split."""
    _split(graph, map(_sliced, graph.find(op.Slice)))


def _gathered(node: Node) -> Pick | None:
    call = node.portable(op.Gather)
    if call is None:
        return None
    x, indices = call.inputs
    numbers = as_ints(indices.elements) if indices.is_const and indices.rank <= 1 else None
    size = x.shape[call.attrs["axis"]] if x.shape else None
    if not numbers or not isinstance(size, int) or not size:
        return None
    return Pick(node, x, call.attrs["axis"] % x.rank, [number % size for number in numbers], indices.rank == 0)


def _sliced(node: Node) -> Pick | None:
    call = node.portable(op.Slice)
    if call is None or not (shape := call.inputs[0].shape) or not (result := node.outputs[0].shape):
        return None
    x, *operands = call.inputs
    starts, ends, axes, steps = ([] if each is None else as_ints(each.elements) for each in operands)
    if not starts or not ends or axes is None or steps is None:
        return None
    bounds = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    # Exporters also list axes that they take whole.
    cuts = [(axis, start, end, step) for axis, start, end, step in bounds if result[axis] != shape[axis] or step != 1]
    if len(cuts) != 1 or not isinstance(size := shape[cuts[0][0]], int):
        return None
    ((axis, start, end, step),) = cuts
    return Pick(node, x, axis % len(shape), slice_indices(size, start, end, step))


def _split(graph: Graph, picks: Iterable[Pick | None]) -> None:
    # By tensor and axis, and then by first index.
    groups: dict[tuple[Value, int], dict[int, Pick]] = {}
    for pick in filter(None, picks):
        node, x, axis, indices, _ = pick
        # Sizes are picked from a shape in the same way, and cost nothing.
        is_worth_it = node.outputs[0].is_read and x.graph is graph and x.elements is None
        if is_worth_it and is_movable(node) and indices and _is_a_run(indices):
            groups.setdefault((x, axis), {}).setdefault(indices[0], pick)
    # The sizes are read first, since an earlier Split may replace a later one's input.
    tilings = [(axis, _tiling(by_start, (x.shape or ())[axis])) for (x, axis), by_start in groups.items()]
    for axis, tiling in tilings:
        if len(tiling) < 2:
            continue
        parts = op.Split(tiling[0].node.inputs[0], split=[len(pick.indices) for pick in tiling], axis=axis)
        results = [
            op.Squeeze(part, axes=[axis]) if pick.drops_axis else part for part, pick in zip(parts, tiling, strict=True)
        ]
        replace_all(graph, [pick.node for pick in tiling], results)


def _is_a_run(indices: Sequence[int]) -> bool:
    run = range(indices[0], indices[0] + len(indices))
    return indices == run or list(indices) == list(run)


def _tiling(by_start: dict[int, Pick], size: object) -> list[Pick]:
    """The picks that cover the whole axis, one after the other; none if there is a gap."""
    tiling, start = [], 0
    while start in by_start:
        tiling.append(by_start[start])
        start += len(by_start[start].indices)
    return tiling if start == size else []
