"""The readers of a match's inner values that are outside it. For them those values would be computed all the same."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gerewrite.ir import order
from gerewrite.ir.internals import inputs_of, live_producer, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite import shape_readers
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.rules import Declined, Rule


class Sharing(NamedTuple):
    """What the outside readers of a match ask of its replacement."""

    # Those that read only a shape, and where the sizes for them are to be had.
    shape_readers: Sequence[Node] = ()
    sizes: shape_readers.Sources | None = None
    # The inner nodes that the replacement must keep, each with the reason to give if it does not.
    obstacles: Sequence[tuple[Node, str]] = ()


_UNSHARED = Sharing()


def sharing_of(rule: Rule, match: Match) -> Sharing:
    """Find the outside readers. Declines at once if the replacement cannot avoid computing their values twice."""
    if rule.shared or (len(match.nodes) == 1 and len(match.nodes[0].outputs) == 1):
        return _UNSHARED
    nodes, roots = set(match.nodes), set(match.roots)
    outside = [
        (value, reader)
        for node in match.nodes
        if node.is_operator
        for value in node.outputs
        if value not in roots
        for reader, _ in readers_of(value)
        if reader not in nodes
    ]
    if not outside:
        return _UNSHARED
    measuring = [reader for value, reader in outside if shape_readers.is_reader(reader) and reader.graph is value.graph]
    inputs = [value for node in match.nodes for value in inputs_of(node) if value and value.producer not in nodes]
    sizes = shape_readers.sources(inputs, measuring) if measuring else None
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
