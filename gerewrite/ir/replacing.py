"""The edit that a rewrite ends with: readers move to the new values, and what has become useless goes."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from gerewrite.ir import edits, events, order, surgery
from gerewrite.ir.events import Move
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


def replace(
    pairs: Sequence[tuple[Value, Value]], matched: Sequence[Node], new_nodes: Container[Node]
) -> tuple[list[Move], dict[Node, None]]:
    """Put the second value of each pair in the place of the first, for all but the matched and the new nodes.

    Returns the readers that have moved, and the nodes that are removed. Their control edges are left to the caller.
    """
    moves: list[Move] = []
    start: list[Node | None] = []
    kept = set()
    for old, new in pairs:
        start += old._producer, new._producer
        is_read = False
        for reader, port in old._uses:
            if reader not in new_nodes:
                is_read = True
                if reader not in matched:
                    moves.append((reader, port, old, new))
        # In a graph without outputs, a value that nothing reads is a result.
        if not is_read:
            kept.add(new._producer)
    state = matched[0]._graph._state
    event = events.Replace(matched[0], moves)
    state.journal.write(event)
    useless = useless_nodes(start, kept, matched)
    event.remove(useless)
    names_values = state.dialect.names_values
    for old, new in pairs if names_values else ():
        # A tensor keeps its name. That of an output is the graph's, and is handed over below.
        is_free = old._producer in useless and old._name and old._name not in state.value_names
        if is_free and new._producer in new_nodes and new._producer not in useless and not new._returns:
            event.rename(new, old._name)
    for reader, port, old, new in moves:
        if reader._role is not Role.OUTPUT:
            continue
        if names_values:
            surgery.hand_over_name(reader, port, new, old)
        elif old._producer in useless and new._producer in new_nodes:
            _take_node_name(old, new)
    return moves, useless


def useless_nodes(
    stack: list[Node | None], kept: Container[Node | None], matched: Sequence[Node], doomed: Node | None = None
) -> dict[Node, None]:
    """Those at and before the `stack` that nothing needs, each after all that read it. `doomed` goes in any case."""
    dead: dict[Node, None] = {}
    # For each value, how many of its uses are those of dead nodes.
    lost: dict[Value, int] = {}
    while stack:
        node = stack.pop()
        if node is None or node in dead:
            continue
        if node is not doomed:
            if _is_read(node, lost) or node in kept or node._role.is_input:
                continue
            if node not in matched and _matters_unread(node, matched[0]._graph):
                continue
        dead[node] = None
        for value in order.reads(node) if node._subgraphs else node._inputs:
            if value is not None:
                count = lost[value] = lost.get(value, 0) + 1
                if count == len(value._uses):
                    stack.append(value._producer)
    return dead


def _matters_unread(node: Node, graph: Graph) -> bool:
    """Whether a node outside the match has an effect, or an ordering that a rewrite in `graph` cannot hand on."""
    if node._after or (node._before and node._graph is not graph):
        return True
    return node._role is Role.OP and node.is_stateful


def _is_read(node: Node, lost: Mapping[Value, int]) -> bool:
    for value in node._outputs:  # noqa: SIM110  (a generator would take twice as long)
        if len(value._uses) > lost.get(value, 0):
            return True
    return False


def _take_node_name(old: Value, new: Value) -> None:
    """In GE a tensor has the name of its node, and only an output of the graph keeps that."""
    if old._producer is None or new._producer is None or old._index != new._index:
        return
    name = old._producer._name
    if not any(holder._graph is new._graph for holder in new._graph._state.node_names.holders(name)):
        edits.set_node_name(new._producer, name)
