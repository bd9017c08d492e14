"""The primitive edits. Nothing else changes a graph once it is loaded.

Each `store_` function is a setter for the journal: it is called with the new value to make an
edit and with the old one to undo it, and keeps use lists, indexes and cached facts in step.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gerewrite.errors import EditError

if TYPE_CHECKING:
    from gerewrite.ir.desc import TensorDesc
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.node import Node
    from gerewrite.ir.value import Value


def set_input(node: Node, index: int, value: Value | None) -> None:
    """Feed a port from `value`, or from nothing."""
    if index >= len(node._inputs):
        set_inputs(node, [*node._inputs, *[None] * (index + 1 - len(node._inputs))])
    node.graph._book.journal.write(store_input, node, index, node._inputs[index], value)


def set_inputs(node: Node, values: list[Value | None]) -> None:
    """Replace all of a node's ports."""
    node.graph._book.journal.write(store_inputs, node, None, node._inputs, values)


def set_present(node: Node, present: bool) -> None:
    """Put a node, with its input edges and subgraphs, into its graph, or take it out."""
    node.graph._book.journal.write(store_present, node, None, not present, present)


def set_control(src: Node, dst: Node, present: bool, *, by_removal: bool = False) -> None:
    """Add or remove a control edge. `by_removal` says that it went only because one end did."""
    book = dst.graph._book
    stamp = book.tick() if present else None
    book.journal.write(store_cut if by_removal else store_control, dst, src, dst._before.get(src), stamp)


def set_attrs(node: Node, attrs: dict[str, Any]) -> None:
    """Replace a node's attributes with `attrs`, which must not change afterwards."""
    require_present(node)
    for subgraph in node._subgraphs_in(attrs):
        node.graph._check_adoptable(subgraph, node)
    node.graph._book.journal.write(store_attrs, node, None, node._attr_dict(), attrs)


def set_desc(value: Value, desc: TensorDesc | None) -> None:
    """Replace the desc of an output."""
    value.graph._book.journal.write(store_desc, value, None, value._desc, desc)


def set_input_descs(node: Node, descs: dict[int, TensorDesc]) -> None:
    """Replace the descs of a node's inputs."""
    node.graph._book.journal.write(store_input_descs, node, None, node._input_descs, descs)


def restate(value: Value, desc: TensorDesc) -> None:
    """Make an output's desc say what is known already, so that no facts are dropped."""
    value.graph._book.journal.write(store_restated, value, "_desc", value._desc, desc)


def restate_inputs(node: Node, descs: dict[int, TensorDesc]) -> None:
    """The same for the descs of a node's inputs."""
    node.graph._book.journal.write(store_restated, node, "_input_descs", node._input_descs, descs)


def set_node_name(node: Node, name: str) -> None:
    """Rename a node."""
    node.graph._book.journal.write(store_node_name, node, None, node._name, name)


def set_value_name(value: Value, name: str) -> None:
    """Rename a value, in a dialect that names values."""
    value.graph._book.journal.write(store_value_name, value, None, value._name, name)


def set_field(graph: Graph, subject: object, field: str, value: object) -> None:
    """Set a plain field, which no index depends on."""
    graph._book.journal.write(setattr, subject, field, getattr(subject, field), value)


def require_present(node: Node) -> None:
    """Refuse a node that has been removed."""
    if not node._present:
        raise EditError(f"{node.label} has been removed from the graph")


def store_input(node: Node, index: int, value: Value | None) -> None:
    old = node._inputs[index]
    _note_rewiring(node)
    node._inputs[index] = value
    if old is not None:
        old._uses.pop((node, index), None)
    if value is not None:
        value._uses[node, index] = None
        _note_order(value.producer, node)
    if not _interchangeable(old, value):
        forget_facts(node)


def store_inputs(node: Node, _: None, values: list[Value | None]) -> None:
    _note_rewiring(node)
    _unlink(node)
    node.graph._book.is_sorted &= bool(node._inputs) or not node._outputs
    node._inputs = values
    _link(node)
    forget_facts(node)


def store_present(node: Node, _: None, present: bool) -> None:
    if present:
        enter(node)
        node.graph._book.pending.added[node] = None
        forget_facts(node)
    else:
        _leave(node)
    for subgraph in node._subgraphs:
        _set_subgraph_present(subgraph, node, present)
    if node.graph.parent is not None and not node._outputs:
        forget_facts(node)


def store_control(dst: Node, src: Node, stamp: int | None) -> None:
    dst._dirty = True
    dst.graph._book.control_edges += (stamp is not None) - (src in dst._before)
    if stamp is None:
        dst._before.pop(src, None)
        src._after.pop(dst, None)
    else:
        # Nodes without control edges share one empty dict, which must stay empty.
        dst._before = dst._before or {}
        src._after = src._after or {}
        dst._before[src] = src._after[dst] = stamp
        dst.graph._book.is_sorted = False


def store_cut(dst: Node, src: Node, stamp: int | None) -> None:
    store_control(dst, src, stamp)


def store_attrs(node: Node, _: None, attrs: dict[str, Any]) -> None:
    node.graph._book.pending.attrs.setdefault(node, node._attr_dict())
    node._attrs = attrs
    node._dirty = True
    subgraphs = node._subgraphs_in(attrs)
    for subgraph in node._subgraphs:
        if subgraph not in subgraphs:
            _set_subgraph_present(subgraph, node, False)
    for subgraph in subgraphs:
        if subgraph not in node._subgraphs:
            _set_subgraph_present(subgraph, node, True)
    node.graph._book.is_sorted &= not subgraphs
    node._subgraphs = subgraphs
    forget_facts(node)


def store_desc(value: Value, _: None, desc: TensorDesc | None) -> None:
    value.graph._book.pending.descs.setdefault(value, value._desc)
    value._desc = desc
    if value.producer is not None:
        value.producer._dirty = True
        forget_facts(value.producer)


def store_input_descs(node: Node, _: None, descs: dict[int, TensorDesc]) -> None:
    node.graph._book.pending.input_descs.setdefault(node, node._input_descs)
    node._input_descs = descs
    node._dirty = True
    forget_facts(node)


def store_restated(subject: Any, field: str, descs: object) -> None:
    setattr(subject, field, descs)
    (subject.producer if field == "_desc" else subject)._dirty = True


def store_node_name(node: Node, _: None, name: str) -> None:
    names = node.graph._book.node_names
    names.discard(node._name, node)
    node._name = name
    names.add(name, node)
    node._dirty = True


def store_value_name(value: Value, _: None, name: str) -> None:
    names = value.graph._book.value_names
    names.discard(value._name, value)
    value._name = name
    names.add(name, value)
    for node in (value.producer, *(user for user, _ in value._uses)):
        if node is not None:
            node._dirty = True


def enter(node: Node) -> None:
    """List a node in every index. Readers call this directly, as loading is no edit."""
    graph = node.graph
    node._present = True
    graph._nodes[node] = None
    graph._by_type.setdefault(node.type, {})[node] = None
    graph._book.node_names.add(node._name, node)
    for value in node._outputs:
        graph._book.value_names.add(value._name, value)
    _link(node)


def forget_facts(start: Node) -> None:
    """Drop the cached facts of a node and of all that depends on it.

    The walk ends at nodes that have none, because nothing downstream of those has any.
    """
    stack = [start]
    while stack:
        node = stack.pop()
        if not node._outputs or node.is_output:
            if node.graph.parent is None:
                continue
            node = node.graph.parent
        else:
            # The inputs of a body follow from those of the node that runs it.
            for subgraph in node._subgraphs:
                stack += subgraph._by_type.get("Data", ())
        for value in node._outputs:
            if value._facts is not None:
                value._facts = None
                stack.extend(user for user, _ in value._uses)


def _leave(node: Node) -> None:
    graph = node.graph
    node._present = False
    del graph._nodes[node]
    del graph._by_type[node.type][node]
    graph._book.node_names.discard(node._name, node)
    for value in node._outputs:
        graph._book.value_names.discard(value._name, value)
    _unlink(node)


def _link(node: Node) -> None:
    for index, value in enumerate(node._inputs):
        if value is not None:
            value._uses[node, index] = None
            _note_order(value.producer, node)


def _note_order(src: Node | None, dst: Node) -> None:
    """A new edge may run against the stored order."""
    book = dst.graph._book
    if book.is_sorted and src is not None and (src._inputs or src._before or src._subgraphs):
        owner: Node | None = dst
        while owner is not None and owner.graph is not src.graph:
            owner = owner.graph.parent
        book.is_sorted = owner is not None and src._order < owner._order


def _unlink(node: Node) -> None:
    for index, value in enumerate(node._inputs):
        if value is not None:
            value._uses.pop((node, index), None)


def _note_rewiring(node: Node) -> None:
    node._dirty = True
    pending = node.graph._book.pending
    if node not in pending.inputs:
        pending.inputs[node] = tuple(node._inputs)


def _interchangeable(old: Value | None, new: Value | None) -> bool:
    """Whether inference cannot tell the two values apart."""
    if old is None or new is None or old._facts is None or new._facts is None:
        return False
    return old._facts.same(new._facts) and not (old.is_const or new.is_const)


def _set_subgraph_present(subgraph: Graph, parent: Node, present: bool) -> None:
    """Hook a subgraph's nodes into the model's names and use lists, or unhook them."""
    book = parent.graph._book
    subgraph.parent = parent if present else None
    subgraph._outer = parent.graph
    for graph in _graphs_within(subgraph):
        graph._book = book
        for node in graph._nodes:
            node._present = present
            book.node_names.discard(node._name, node)
            for value in node._outputs:
                book.value_names.discard(value._name, value)
            if present:
                enter(node)
                book.pending.added[node] = None
            else:
                _unlink(node)


def _graphs_within(graph: Graph) -> Iterator[Graph]:
    stack = [graph]
    while stack:
        yield (current := stack.pop())
        stack.extend(subgraph for node in current._nodes for subgraph in node._subgraphs)
