"""The sizes that a model itself keeps from being 0, because it fails on such inputs.

A rewrite has to be right only where the original runs, so it needs no assumption to rely on these.
"""

from __future__ import annotations

from collections.abc import Iterator

from gerewrite.analysis.inference import free_sizes
from gerewrite.ir import order
from gerewrite.ir.dims import Bounds, Dim, Symbol, atom, bounds_of, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ops import OPERATORS


def sizes_never_zero(graph: Graph) -> set[Symbol]:
    """The named sizes that inference still lets be 0, and at whose 0 some node fails whatever the other sizes are."""
    open_sizes = [size for size in free_sizes(graph) if isinstance(size, Symbol) and not size.is_positive]
    candidates = {size for size in open_sizes if not size.is_unknown}
    found: set[Symbol] = set()
    if not candidates:
        return found
    for dim in set(_dims_never_zero(graph)):
        if isinstance(dim, Symbol):
            found.update(size for size in dim.atoms() & candidates if _vanishes_with(dim, size))
    return found


def _vanishes_with(dim: Symbol, size: Symbol) -> bool:
    return bounds_of(replace_atoms(dim, {size: atom(size, Bounds(0, 0))})).most <= 0


def _dims_never_zero(graph: Graph) -> Iterator[Dim]:
    """Only the root graph's live nodes count: a branch may not be taken, and a runtime may skip dead code."""
    reshape = OPERATORS["Reshape"]
    gather = OPERATORS["Gather"]
    reshapes, gathers = graph.find(reshape), graph.find(gather)
    if not reshapes and not gathers:
        return
    trusted = graph.state.types.beliefs.on_trust
    producers = [value.producer for value in graph.outputs if value.producer]
    live = order.ancestors(producers) - order.descendants(value.producer for value in trusted if value.producer)
    for node in reshapes:
        call = node.portable(reshape)
        if call is None or node not in live or call.attrs["allowzero"] or call.inputs[1] is None:
            continue
        target = call.inputs[1].elements or ()
        # The number of elements cannot say what a -1 is beside a 0.
        if -1 in target:
            yield from (dim for size, dim in zip(target, node.outputs[0].shape or (), strict=False) if size != -1)
    for node in gathers:
        call = node.portable(gather)
        if call is None or node not in live or None in call.inputs:
            continue
        x, indices = call.inputs
        axis = call.attrs["axis"]
        # No index lies within an empty axis.
        if indices.elements and x.shape and isinstance(axis, int) and -len(x.shape) <= axis < len(x.shape):
            yield x.shape[axis]
