"""The edits that keep a graph whole. `Graph` checks the arguments and makes each one atomic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gerewrite.errors import EditError
from gerewrite.ir import edits, order
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.internals import Role, facts_of, graphs_in, reserved_names
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value

if TYPE_CHECKING:
    from gerewrite.ir.graph import Graph

Use = tuple[Node, int]


def insert(graph: Graph, op: Operator, value: Value, uses: Sequence[Use], stem: str, attrs: Mapping[str, Any]) -> Node:
    """Apply `op` to `value`, and have `uses` read the result."""
    owners = filter(None, (order.enclosing(user, graph) for user, _ in uses))
    anchor = min(owners, key=lambda node: node._order, default=None)
    builder = GraphBuilder(graph, anchor, stem)
    node, outputs = builder.build(op, [value], attrs)
    if not outputs:
        raise EditError(f"{op!r} has no output, so it cannot stand on an edge")
    # Known facts let the rewiring see that nothing downstream has to be inferred again.
    facts_of(outputs[0])
    rewire(uses, outputs[0])
    return node


def bypass(node: Node) -> None:
    """Have the readers of a node's first output read its first input, and remove it."""
    source = next(iter(node._inputs), None)
    if source is None or not node._outputs:
        raise EditError(f"cannot bypass {node.label}: it has no first input or no output")
    if used := [value for value in node._outputs[1:] if value._uses]:
        raise EditError(f"cannot bypass {node.label}: its output {used[0].index} is used too")
    graph = node._graph
    result = node._outputs[0]
    if graph._state.control_edges:
        # Whatever ran before the node still runs before whatever it held back, and the reverse.
        inherited = _control_sources(node, keep=source)
        for successor in dict.fromkeys(order.successors(node)):
            _order_after(inherited, successor)
        for successor in node.get_out_control_nodes():
            _order_after([p for p in order.predecessors(node) if _is_worth_waiting_for(p, source)], successor)
    rewire(list(result._uses), source)
    drop(node)


def replace_uses(old: Value, new: Value) -> None:
    """Have the readers of `old` read `new`, except those that `new` is itself computed from."""
    uses = []
    for user, port in old._uses:
        owner = order.enclosing(user, new._graph)
        if owner is None:
            raise EditError(f"{new.name!r} is inside subgraph {new._graph.name!r}, out of {user.label}'s reach")
        if new._producer is None or not order.reaches(owner, new._producer):
            uses.append((user, port))
    if old._producer is not None and old._graph._state.control_edges:
        sources = _control_sources(old._producer, keep=new)
        for user, _ in uses:
            if (owner := order.enclosing(user, old._graph)) is not None:
                _order_after(sources, owner)
    rewire(uses, new)


def reconnect(node: Node, port: int, old: Value, new: Value) -> None:
    """Have one port read `new`, and still run after whatever control edges held `old` back."""
    owner = order.enclosing(node, new._graph)
    if owner is not None and new._producer is not None and order.reaches(owner, new._producer):
        raise EditError(f"{new.name!r} is computed from {node.label}, so reading it there would make a cycle")
    if old._producer is not None and old._graph._state.control_edges and old._graph is node._graph:
        _order_after(_control_sources(old._producer, keep=new), node)
    rewire([(node, port)], new)


def prune(graph: Graph) -> int:
    """Remove the nodes that nothing needs, here and in subgraphs. Returns how many."""
    removed = 0
    # Inner graphs go first, since their dead nodes may be all that captures an outer value.
    for current in reversed(graphs_in(graph)):
        nodes = current.get_direct_nodes()
        if not current.outputs:
            continue
        live = order.ancestors(n for n in nodes if n._role in (Role.INPUT, Role.OUTPUT) or n.is_stateful)
        for node in reversed(nodes):
            if node not in live:
                drop(node)
                removed += 1
    return removed


def drop(node: Node, *, by_removal: bool = False) -> None:
    """Cut a node's edges and take it out of the graph."""
    for value in node._outputs:
        for user, port in list(value._uses):
            edits.set_input(user, port, None)
    cut_control_edges(node, by_removal=by_removal)
    edits.set_present(node, False)


def cut_control_edges(node: Node, *, by_removal: bool = False) -> None:
    """Remove those that end at a node, and those that start there."""
    for before in list(node._before):
        edits.set_control(before, node, False, by_removal=by_removal)
    for after in list(node._after):
        edits.set_control(node, after, False, by_removal=by_removal)


def rewire(uses: Iterable[Use], value: Value) -> None:
    """Point ports at `value`. A graph output keeps its name."""
    outputs = []
    for user, port in uses:
        if user._role is Role.OUTPUT:
            outputs.append((user, port, user._inputs[port] if port < len(user._inputs) else None))
        edits.set_input(user, port, value)
    if outputs and value._graph._state.dialect.names_values:
        for user, port, previous in outputs:
            hand_over_name(user, port, value, previous)


def hand_over_name(output: Node, port: int, value: Value, previous: Value | None) -> None:
    """Give `value` the name of the output it now feeds, if it is free to take one.

    Where it is not (an input, an outer value, another output), the writer adds an Identity.
    """
    graph = output._graph
    names = graph._output_names
    index = graph._state.value_names
    name = names[port] if port < len(names) else value._name
    twins = previous._uses if previous is not None and previous is not value and previous.is_output else ()
    if any(user is output and names[other : other + 1] == (name,) for user, other in twins):
        # The graph returned one value twice. The port that still does keeps the name.
        name = value._name
    for holder in index.holders(name):
        if holder is value or holder._producer is None or not graph.sees(holder):
            continue
        if holder._producer._role is Role.INPUT or _is_named_output(holder):
            name = value._name
        else:
            edits.set_value_name(holder, index.fresh(f"{name}_inner", reserved_names(graph)))
    if names[port : port + 1] != (name,):
        padded = (*names, *[""] * (port - len(names)))
        edits.set_output_names(graph, (*padded[:port], name, *padded[port + 1 :]))
    is_input = value._producer is None or value._producer._role is Role.INPUT
    # Sibling subgraphs may share a name, but an outer value may not take one used further in.
    is_taken = any(holder._graph.sees(value) for holder in index.holders(name))
    if value._graph is graph and not (is_taken or is_input or _is_named_output(value)):
        edits.set_value_name(value, name)


def _is_named_output(value: Value) -> bool:
    return value.is_output and any(
        user._role is Role.OUTPUT and user._graph._output_names[port : port + 1] == (value._name,)
        for user, port in value._uses
    )


def _control_sources(node: Node, keep: Value) -> list[Node]:
    """The control inputs of `node`, and of the producers that only it needs, short of `keep`."""
    region = {node: None}
    stack = [node]
    while stack:
        for value in order.reads(stack.pop()):
            producer = value._producer
            if producer is None or producer in region or producer is keep._producer or value._graph is not node._graph:
                continue
            if all(user in region for user in order.successors(producer)):
                region[producer] = None
                stack.append(producer)
    return [before for member in region for before in member.get_in_control_nodes() if before not in region]


def _is_worth_waiting_for(node: Node, source: Value) -> bool:
    """Whether waiting for `node` can matter. A bare Const is ready from the start."""
    return node is source._producer or node._role is not Role.CONST or bool(node._before)


def _order_after(sources: Iterable[Node], node: Node) -> None:
    for source in sources:
        if source is not node and source not in order.predecessors(node):
            edits.set_control(source, node, True)
