"""The readers of a match's inner values that are outside it. For them those values would be computed all the same.

Shape nodes among them are served from the match's inputs instead. Exported attention blocks all have such readers, and
could otherwise never be fused.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.dialects.namespace import has_trait, op
from gerewrite.ir import order
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Symbol, terms_of
from gerewrite.ir.internals import inputs_of, live_producer, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value, is_detached
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.rules import Declined, Rule

# For each symbolic size, a value that has it and the axis at which it does.
Sources = dict[Dim, tuple[Value, int]]


class Sharing(NamedTuple):
    """What the outside readers of a match ask of its replacement."""

    # Those that read only a shape, and where the sizes for them are to be had.
    shape_readers: Sequence[Node] = ()
    sizes: Sources | None = None
    # The inner nodes that the replacement must keep, each with the reason to give if it does not.
    obstacles: Sequence[tuple[Node, str]] = ()


_UNSHARED = Sharing()


def sharing_of(rule: Rule, match: Match) -> Sharing:
    """Find the outside readers. Declines at once if the replacement cannot avoid computing their values twice."""
    if rule.shared or (len(match.nodes) == 1 and len(match.nodes[0].outputs) == 1):
        return _UNSHARED
    nodes, roots = set(match.nodes), set(match.roots)
    outside = []
    for node in match.nodes:
        for value in node.outputs:
            if value not in roots and node.is_operator:
                for reader, _ in readers_of(value):
                    if reader not in nodes:
                        outside.append((value, reader))
    return _sharing_with(outside, rule, match) if outside else _UNSHARED


def _sharing_with(outside: Sequence[tuple[Value, Node]], rule: Rule, match: Match) -> Sharing:
    nodes = set(match.nodes)
    nearby = (reader for value, reader in outside if reader.graph is value.graph)
    measuring = [reader for reader in nearby if not reader.domain and has_trait(reader, Trait.READS_SHAPE)]
    inputs = [value for node in match.nodes for value in inputs_of(node) if value and value.producer not in nodes]
    sizes = _sources(inputs, measuring) if measuring else None
    served = [] if sizes is None else measuring
    obstacles = [
        (live_producer(value), _why_needed(value, reader, reads_shape=reader in measuring))
        for value, reader in outside
        if reader not in served
    ]
    if obstacles and not rule.may_keep_inner:
        raise Declined(obstacles[0][1])
    return Sharing(served, sizes, obstacles)


def require_kept(shared: Sharing, match: Match, results: Sequence[Value], new_nodes: Collection[Node]) -> None:
    """Decline unless the replacement's `results` are computed from each inner node that has outside readers."""
    kept: set[Node] = set()
    stack = [value.producer for value in results]
    while stack:
        node = stack.pop()
        if node is not None and node not in kept and (node in new_nodes or node in match.nodes):
            kept.add(node)
            stack += [value.producer for value in order.reads(node)]
    for node, reason in shared.obstacles:
        if node not in kept:
            raise Declined(reason)


def _why_needed(value: Value, reader: Node, *, reads_shape: bool) -> str:
    use = "an output of the graph" if reader.is_output else f"read by {reader.label}"
    reason = f"its inner value {value.name!r} is also {use}"
    return f"{reason}, and its shape does not follow from the match's inputs" if reads_shape else reason


def _sources(inputs: Sequence[Value], readers: Sequence[Node]) -> Sources | None:
    """An input and an axis for each symbol that the readers need; None if one is not to be had."""
    found: Sources = {}
    for value in inputs:
        shape = value.shape or ()
        new_symbols = [dim for dim in shape if isinstance(dim, Symbol) and dim not in found]
        if not new_symbols or value.producer is None or is_detached(value):
            continue
        # An input that is computed from a reader cannot serve it.
        if not any(order.reaches(reader, value.producer) for reader in readers):
            found |= {dim: (value, shape.index(dim)) for dim in new_symbols}
    for reader in readers:
        elements = reader.outputs[0].elements
        if elements is None or not all(dim is not None and _is_available(dim, found) for dim in elements):
            return None
    return found


def _is_available(dim: Dim, found: Sources) -> bool:
    return dim in found or all(factor in found for factors in terms_of(dim) for factor in factors)


class SizeBuilder:
    """Builds sizes from the shapes of a match's inputs. `shapes` has the Shape nodes built so far, by input."""

    def __init__(self, found: Sources) -> None:
        self.shapes: dict[Value, Value] = {}
        self._found = found

    def rebuild(self, reader: Node) -> Value:
        """Build the reader's result anew."""
        result = reader.outputs[0]
        sizes = [dim for dim in result.elements or () if dim is not None]
        if all(isinstance(dim, int) for dim in sizes):
            return op.Const(value=np.array(sizes, result.dtype).reshape(() if result.rank == 0 else -1))
        if result.rank == 0:
            rebuilt = op.Squeeze(self._vector(sizes[0]), axes=[0])
        elif alike := [value for value, _ in self._found.values() if value.shape == tuple(sizes)]:
            rebuilt = self._shape_of(alike[0])
        else:
            rebuilt = op.Concat(*map(self._vector, sizes), axis=0)
        return rebuilt if result.dtype == np.int64 else op.Cast(rebuilt, to=result.dtype)

    def _shape_of(self, value: Value) -> Value:
        if value not in self.shapes:
            self.shapes[value] = op.Shape(value)
        return self.shapes[value]

    def _vector(self, dim: Dim) -> Value | Array:
        """A size as a tensor of one element. One that no input has is a sum of products of those that they have."""
        if isinstance(dim, int):
            return np.array([dim], np.int64)
        if dim in self._found:
            value, axis = self._found[dim]
            return op.Gather(self._shape_of(value), [axis])
        products = []
        for symbols, coefficient in terms_of(dim).items():
            factors = [self._vector(symbol) for symbol in symbols]
            if coefficient != 1 or not factors:
                factors.append(self._vector(coefficient))
            products.append(functools.reduce(operator.mul, factors))
        return functools.reduce(operator.add, products)
