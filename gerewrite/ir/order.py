"""Walks over a graph's dependencies. All are iterative: real graphs are deeper than Python's stack."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from gerewrite.ir.internals import graphs_in

if TYPE_CHECKING:
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.node import Node
    from gerewrite.ir.value import Value


def reads(node: Node) -> list[Value]:
    """The values that a node needs: its inputs, and what its subgraphs capture."""
    values = list(filter(None, node._inputs))
    for subgraph in node._subgraphs:
        inner = set(graphs_in(subgraph))
        for user in subgraph.get_all_nodes():
            values += [value for value in user._inputs if value is not None and value._graph not in inner]
    return values


def predecessors(node: Node) -> list[Node]:
    """The nodes of the same graph that must run directly before this one."""
    graph = node._graph
    values = reads(node) if node._subgraphs else node._inputs
    nodes = [v._producer for v in values if v is not None and v._producer is not None and v._graph is graph]
    return nodes + node.get_in_control_nodes() if node._before else nodes


def successors(node: Node) -> Iterator[Node]:
    """The nodes of the same graph that must run directly after this one."""
    for value in node._outputs:
        for user, _ in value._uses:
            if (owner := enclosing(user, node._graph)) is not None:
                yield owner
    yield from node._after


def enclosing(node: Node, graph: Graph) -> Node | None:
    """`node` if it is in `graph`; otherwise the node of `graph` whose subgraph holds it."""
    current: Node | None = node
    while current is not None and current._graph is not graph:
        current = current._graph.parent
    return current


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that must run before them."""
    return set(closure(nodes, predecessors))


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that must run after them."""
    return set(closure(nodes, successors))


def closure(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    """`nodes`, their neighbours, those of these and so on, in the order in which they are met."""
    seen = dict.fromkeys(nodes)
    stack = list(seen)
    while stack:
        for other in neighbours(stack.pop()):
            if other not in seen:
                seen[other] = None
                stack.append(other)
    return seen


def oddly_wired(nodes: Iterable[Node]) -> set[Node]:
    """Those with an edge that leaves their graph, or is not known alike at both ends. Nearly all graphs have none."""
    found = set()
    for node in nodes:
        graph = node._graph
        for port, value in enumerate(node._inputs):
            if value is None:
                if node.is_output:
                    found.add(node)
            elif value._graph is not graph or (node, port) not in value._uses:  # noqa: SIM114
                found.add(node)
            elif value._producer is None or not value._producer._present:
                found.add(node)
        for value in node._outputs:
            for user, port in value._uses:
                is_at_hand = user._present and user._graph is graph
                if not is_at_hand or port >= len(user._inputs) or user._inputs[port] is not value:
                    found.add(node)
    return found


def reaches(src: Node, dst: Node) -> bool:
    """Whether `dst` is `src` or must run after it.

    Searches from both ends in turn, so the cost is that of the smaller side.
    """
    if src is dst:
        return True
    # In a sorted graph, nothing leads to a node that is stored earlier.
    if src._graph._state.is_sorted and src._order > dst._order and src._inputs and src._graph is dst._graph:
        return False
    forward = [src]
    backward = [dst]
    after_src = {src}
    before_dst = {dst}
    while forward and backward:
        if _meets(successors(forward.pop()), before_dst, after_src, forward):
            return True
        if _meets(predecessors(backward.pop()), after_src, before_dst, backward):
            return True
    return False


def _meets(neighbours: Iterable[Node], other_side: set[Node], seen: set[Node], stack: list[Node]) -> bool:
    """One step of a search. Returns whether it has met the search from the other end."""
    for node in neighbours:
        if node in other_side:
            return True
        if node not in seen:
            seen.add(node)
            stack.append(node)
    return False


def is_sorted(nodes: Iterable[Node]) -> bool:
    """Whether each node is stored after all that it needs."""
    for node in nodes:
        place = node._order
        if node._subgraphs or node._before:
            if any(before._order >= place for before in predecessors(node)):
                return False
            continue
        for value in node._inputs:
            if value and value._producer and value._producer._order >= place and value._graph is node._graph:
                return False
    return True


def sort(graph: Graph) -> tuple[list[Node], list[list[Node]]]:
    """Order a graph's own nodes so that each follows what it needs, and list the cycles met.

    A node moves only to get ahead of one that needs it, so a sorted graph keeps its order.
    """
    stored = graph.get_direct_nodes()
    if is_sorted(stored):
        return stored, []
    done: dict[Node, None] = {}
    cycles: list[list[Node]] = []
    for root in stored:
        if root in done:
            continue
        waiting = [before for before in predecessors(root) if before not in done]
        if not waiting:
            done[root] = None
            continue
        # The depth-first path, as an ordered dict: each node on it with the predecessors that are still to be tried.
        path = {root: iter(waiting)}
        while path:
            node = next(reversed(path))
            before = next((before for before in path[node] if before not in done), None)
            if before is None:
                path.popitem()
                done[node] = None
            elif before in path:
                cycle = []
                for member in reversed(path):
                    cycle.append(member)
                    if member is before:
                        break
                cycles.append(cycle)
            else:
                path[before] = iter(predecessors(before))
    return list(done), cycles


def sort_model(root: Graph) -> list[tuple[Graph, list[Node], bool]]:
    """Each graph of a model with its nodes in running order, and whether it has cycles.

    Notes whether all are stored in that order already, which lets `reaches` answer most questions at once.
    """
    graphs = []
    is_stored_so = True
    for graph in graphs_in(root):
        nodes = graph.get_direct_nodes()
        cycles: list[list[Node]] = []
        if not is_sorted(nodes):
            is_stored_so = False
            nodes, cycles = sort(graph)
        graphs.append((graph, nodes, bool(cycles)))
    root._state.is_sorted = is_stored_so
    return graphs
