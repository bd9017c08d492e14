"""Puts a replacement in the place of a match, so that names, orderings and scopes survive."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from gerewrite.analysis.facts import conflicts, sharpen
from gerewrite.ir import edits, order, surgery, type_state
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    control_inputs_of,
    control_outputs_of,
    desc_of,
    dialect_of,
    facts_of,
    readers_of,
    state_of,
)
from gerewrite.ir.node import Node, Origin
from gerewrite.ir.value import Value
from gerewrite.rewrite.rules import Declined

# GE's attributes that put a node in a scope. Nodes of different scopes must not be merged.
SCOPE_ATTRIBUTES = (
    "_user_stream_label", "_stream_label", "_super_kernel_scope", "_super_kernel_options", "_op_aicore_num",
    "_op_vectorcore_num", "_deterministic", "_deterministic_level",
)  # fmt: skip
_INHERITED = (
    "_op_compile_strategy",
    "_keep_dtype",
    "_op_debug_compile",
    "_recompute",
    "_optimizer",
    "_backward",
    "_parallel_group_id",
)
_HANDED_ON = frozenset((*SCOPE_ATTRIBUTES, *_INHERITED))
# An origin lists no more nodes than this, or a long chain of rewrites would take quadratic space.
_MAX_ORIGIN = 64
_NODE_OF_USE = itemgetter(0)
_PRODUCER = attrgetter("producer")
Pairs = Sequence[tuple[Value, Value]]


def scope_of(nodes: Iterable[Node]) -> dict[str, Any]:
    """The attributes that new nodes inherit from these. Declines if their scopes differ."""
    scope: dict[str, Any] = {}
    for node in nodes:
        attrs = attrs_of(node)
        for key in () if _HANDED_ON.isdisjoint(attrs) else (*SCOPE_ATTRIBUTES, *_INHERITED):
            if key in attrs and scope.setdefault(key, attrs[key]) != attrs[key] and key in SCOPE_ATTRIBUTES:
                raise Declined(f"its nodes differ in {key}: {scope[key]!r} and {attrs[key]!r}")
    return scope


def origin_of(rule: str, nodes: Iterable[Node]) -> Origin:
    """The origin of the nodes that a rule builds in the place of these."""
    passes: dict[str, None] = {}
    replaced: dict[str, str] = {}
    for node in nodes:
        earlier = node.origin
        if earlier is None or not earlier.names:
            replaced[node.name or node.outputs[0].name] = node.type
        else:
            passes.update(dict.fromkeys(earlier.passes))
            # A file may list the names without their types.
            types = itertools.chain(earlier.types, itertools.repeat(""))
            replaced.update(zip(earlier.names, types, strict=False))
    # The newest rule comes last, and once.
    passes.pop(rule, None)
    return Origin((*passes, rule), tuple(replaced)[:_MAX_ORIGIN], tuple(replaced.values())[:_MAX_ORIGIN])


def inherit_types(pairs: Pairs, new_nodes: dict[Node, None]) -> None:
    """A new value that equals an old one is known as well as that was, so nothing downstream is inferred again."""
    for old, new in pairs:
        if new.producer not in new_nodes:
            continue
        before, after = facts_of(old), facts_of(new)
        if before is after or not conflicts(before, after):
            marked_unknown = state_of(new.graph).types.inference_context.marked_unknown
            if old in marked_unknown and not new.is_const:
                marked_unknown.add(new)
                after = before
            type_state.inherit(new, before, before if before.same(after) else sharpen(before, after))
            if desc_of(new) is None and not new.is_const:
                edits.describe_new_value(new, old)


def inherit_attributes(replaced: Iterable[Node], new_nodes: Iterable[Node]) -> None:
    """A node that is built again states the attributes that it had, also those that have their default."""
    built = [node for node in new_nodes if node.is_operator]
    types = {node.type for node in built}
    # One node stands for all of a type that state the same, or a large rewrite would take quadratic time.
    distinct = {
        (old.domain, old.type, *attrs_of(old)): old for old in replaced if old.type in types and old.is_operator
    }
    for node in built:
        edits.add_attrs_to_new_node(node, dialect_of(node.graph).defaults_to_state(node, distinct.values()))


def splice(pairs: Pairs, matched: Sequence[Node], new_nodes: dict[Node, None]) -> tuple[list[Node], list[Node]]:
    """Redirect the readers of each old value, and remove what has become useless.

    That includes what was built for readers that go with the match; such nodes leave `new_nodes` too.
    Returns the old nodes that were removed, and those that read something else now.
    """
    graph = matched[0].graph
    readers: list[Node] = []
    names = {}
    # In a graph without outputs, a value that nothing reads is a result.
    results = []
    for old, new in pairs:
        names[old] = old.name, old.is_output
        if all(user in new_nodes for user, _ in readers_of(old)):
            results.append(new)
    for old, new in pairs:
        uses = [use for use in readers_of(old) if use[0] not in new_nodes and use[0] not in matched]
        surgery.rewire(uses, new)
        readers += map(_NODE_OF_USE, uses)
    useless = _useless(itertools.chain.from_iterable(pairs), results, matched, {})
    dead = useless
    if not useless.keys().isdisjoint(new_nodes):
        dead = {node: None for node in useless if node not in new_nodes}
        for node in useless:
            new_nodes.pop(node, None)
    pairs = [(old, new) for old, new in pairs if new.producer not in useless]
    inherit_attributes([*dead, *matched], new_nodes)
    if pairs and state_of(graph).control_edges:
        _move_control_edges(dead, pairs, new_nodes, [node for node in readers if node not in dead])
    for node in useless:
        surgery.drop(node)
    for old, new in pairs:
        if new.producer in new_nodes and old.producer in dead:
            _take_name(new, *names[old], old.index)
    return list(dead), readers


def needed_only_by(pairs: Pairs, root: Node) -> list[Node]:
    """The operators that will go with `root`, the nearest first."""
    useless = _useless([old for old, _ in pairs], [new for _, new in pairs], [root], {root: None})
    return [node for node in useless if node.is_operator and node is not root]


def _useless(
    start: Iterable[Value], results: Sequence[Value], matched: Sequence[Node], dead: dict[Node, None]
) -> dict[Node, None]:
    """The nodes at and before `start` that nothing needs, each after all that read it. `dead` are known to be such."""
    kept = set(map(_PRODUCER, results))
    stack = list(map(_PRODUCER, itertools.chain(start, *map(order.reads, dead))))
    while stack:
        node = stack.pop()
        if node is None or node in dead or node in kept or node.is_input or _is_read(node, dead):
            continue
        if node in matched or not _matters_unread(node, matched[0].graph):
            dead[node] = None
            stack += map(_PRODUCER, order.reads(node))
    return dead


def _matters_unread(node: Node, graph: Graph) -> bool:
    """Whether a node outside the match has an effect, or an ordering that a rewrite in `graph` cannot hand on."""
    if control_outputs_of(node) or (control_inputs_of(node) and node.graph is not graph):
        return True
    return node.is_operator and node.is_stateful


def _is_read(node: Node, dead: dict[Node, None]) -> bool:
    for value in node.outputs:
        for user, _ in readers_of(value):
            if user not in dead and (user.graph is node.graph or order.enclosing(user, node.graph) not in dead):
                return True
    return False


def _move_control_edges(dead: dict[Node, None], pairs: Pairs, new_nodes: dict[Node, None], readers: list[Node]) -> None:
    """What ran before an old node runs before all the new ones, and what ran after one, after them all."""
    for src, dst in dict.fromkeys(_inherited_orderings(dead, pairs, new_nodes, readers)):
        if src is not dst and src not in order.predecessors(dst):
            if order.reaches(dst, src):
                raise Declined(f"keeping its control edges would make a cycle through {src.label} and {dst.label}")
            edits.set_control(src, dst, True)


def _inherited_orderings(
    dead: dict[Node, None], pairs: Pairs, new_nodes: dict[Node, None], readers: list[Node]
) -> Iterator[tuple[Node, Node]]:
    """Each pair of nodes of which the first ran before the second by way of a dead node."""
    graph = pairs[0][0].graph
    earlier = [before for node in dead for before in node.get_in_control_nodes() if before not in dead]
    later = [after for node in dead for after in node.get_out_control_nodes() if after not in dead]
    producers = (value.producer for node in dead for value in order.reads(node) if value.graph is graph)
    inputs = [node for node in producers if node is not None and node not in dead]
    # A value that the replacement no longer reads may have carried an ordering.
    still_read = {value.producer for node in new_nodes for value in order.reads(node)}
    still_read.update(new.producer for _, new in pairs)
    earlier += [before for node in inputs if node not in still_read for before in node.get_in_control_nodes()]

    operators = {node: None for node in new_nodes if node.is_operator} or new_nodes
    firsts = [node for node in operators if not any(before in operators for before in order.predecessors(node))]
    lasts = [new.producer for _, new in pairs if new.producer is not None and new.producer in new_nodes]
    if len(lasts) < len(pairs):
        # A result is an existing value. No new node can wait in its place, so its readers do.
        firsts += [owner for reader in readers if (owner := order.enclosing(reader, graph))]
        firsts += later
    yield from itertools.product(earlier, firsts)
    yield from itertools.product(lasts, later)
    # What ran after the match also ran after its inputs, which no path through the new nodes may say any more.
    cut_off = [node for node in inputs if not node.is_const and (not lasts or node not in still_read)]
    yield from itertools.product(cut_off, later)


def _take_name(new: Value, name: str, is_output: bool, index: int) -> None:
    """In ONNX a tensor keeps its name. In GE, where that is the node's, only an output of the graph does."""
    state = state_of(new.graph)
    if state.dialect.names_values:
        if not is_output and name and name not in state.value_names and not new.is_output:
            edits.set_value_name(new, name)
    elif is_output and new.producer is not None and index == new.index:
        node_name = name.rpartition(":")[0] if index else name
        if not any(holder.graph is new.graph for holder in state.node_names.holders(node_name)):
            edits.set_node_name(new.producer, node_name)
