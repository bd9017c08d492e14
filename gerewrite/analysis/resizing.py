"""Gives a model's inputs other shapes, and finds the node that cannot follow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from gerewrite.analysis import inference, invariants, settling
from gerewrite.analysis.invariants import Violation
from gerewrite.errors import ArgumentError, InvariantError, UsageError, suggest
from gerewrite.ir.dims import Dim, Shape, Symbol, as_shape, format_dim, format_shape, parse_shape
from gerewrite.ir.graph import Graph
from gerewrite.ops import algebra
from gerewrite.ops.portable import Mismatch


def parse_shapes(shapes: Mapping[str, Any]) -> dict[str, Shape]:
    """Take each shape as a sequence of dims, or as text such as `N,128`."""
    try:
        return {
            name: parse_shape(each) if isinstance(each, str) else as_shape(each) or () for name, each in shapes.items()
        }
    except ArgumentError as error:
        raise UsageError(f"--shape: {error}") from None


def set_input_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Set the shapes and infer the rest again, or raise and change nothing."""
    inputs = {value.name: value for value in graph.inputs}
    for name in shapes:
        if name not in inputs:
            raise UsageError(f"the model has no input {name!r}{suggest(name, inputs) or f'; it has {list(inputs)}'}")
    if not shapes:
        return
    settling.settle(graph)
    known, old_sizes = invariants.check_graph(graph), inference.free_sizes(graph)
    with graph.transaction():
        for name, shape in shapes.items():
            inputs[name].shape = shape
        found = invariants.beyond(invariants.check_graph(graph), known)
        found = found or list(_fixed_sizes(graph, inference.free_sizes(graph) - old_sizes))
        if found:
            asked = ", ".join(f"{name}={format_shape(shape)}" for name, shape in shapes.items())
            raise InvariantError(f"the model cannot follow the shape {asked}: {invariants.describe(found)}")
        settling.settle(graph)


def _fixed_sizes(graph: Graph, new: set[Dim]) -> Iterator[Violation]:
    """Nodes that work for only one value of a size that has just been made symbolic."""
    for node in graph.get_direct_nodes() if new else ():
        with algebra.recording() as demands, contextlib.suppress(Mismatch):
            if node._inputs and inference.is_disturbed(node):
                graph._book.dialect.infer(node, inference.port_facts(node))
        for left, right, _ in demands:
            for size, number in ((left, right), (right, left)):
                if isinstance(size, Symbol) and isinstance(number, int) and not size._call and size.atoms() <= new:
                    yield Violation("shape", node, None, f"it works only if {format_dim(size)} is {number}")
