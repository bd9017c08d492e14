"""Puts a replacement in the place of a match, so that names, orderings and scopes survive."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from gerewrite.analysis.facts import conflicts, sharpen
from gerewrite.ir import edits, order, replacing, surgery, type_state
from gerewrite.ir.internals import attrs_of, desc_of, dialect_of, facts_of, message_of, state_of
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
        is_same = before.same(after)
        if not is_same and conflicts(before, after):
            continue
        marked_unknown = state_of(new.graph).types.inference_context.marked_unknown
        if old in marked_unknown and not new.is_const:
            marked_unknown.add(new)
            is_same = True
        type_state.inherit(new, before, before if is_same else sharpen(before, after))
        if (desc_of(old) or message_of(old)) is not None and desc_of(new) is None and not new.is_const:
            edits.describe_new_value(new, old)


def inherit_attributes(replaced: Iterable[Node], new_nodes: Collection[Node]) -> None:
    """A node that is built again states the attributes that it had, also those that have their default."""
    types = {node.type for node in new_nodes}
    # One node stands for all of a type that state the same, or a large rewrite would take quadratic time.
    distinct: dict[str, dict[Hashable, Node]] = {}
    for old in replaced:
        if old.type in types and old.is_operator:
            distinct.setdefault(old.type, {})[old.domain, *attrs_of(old)] = old
    for node in new_nodes:
        if node.is_operator:
            namesakes = distinct.get(node.type, {}).values()
            edits.add_attrs_to_new_node(node, dialect_of(node.graph).defaults_to_state(node, namesakes))


def splice(pairs: Pairs, matched: Sequence[Node], new_nodes: dict[Node, None]) -> tuple[list[Node], list[Node]]:
    """Redirect the readers of each old value, and remove what has become useless.

    That includes what was built for readers that go with the match; such nodes leave `new_nodes` too.
    Returns the old nodes that were removed, and those that read something else now.
    """
    graph = matched[0].graph
    moves, useless = replacing.replace(pairs, matched, new_nodes)
    dead = useless
    if not useless.keys().isdisjoint(new_nodes):
        dead = {node: None for node in useless if node not in new_nodes}
        for node in useless:
            new_nodes.pop(node, None)
    readers = [move[0] for move in moves]
    inherit_attributes([*dead, *matched], new_nodes)
    if state_of(graph).control_edges:
        pairs = [(old, new) for old, new in pairs if new.producer not in useless]
        staying = [node for node in readers if node not in dead]
        orderings = dict.fromkeys(_inherited_orderings(dead, pairs, new_nodes, staying) if pairs else ())
        for node in useless:
            surgery.cut_control_edges(node)
        _add_control_edges(orderings)
    return list(dead), readers


def needed_only_by(pairs: Pairs, root: Node) -> list[Node]:
    """The operators that will go with `root`, the nearest first."""
    useless = replacing.useless_nodes([root], {new.producer for _, new in pairs}, [root], doomed=root)
    return [node for node in useless if node.is_operator and node is not root]


def _add_control_edges(orderings: Iterable[tuple[Node, Node]]) -> None:
    for src, dst in orderings:
        if src is not dst and src not in order.predecessors(dst):
            if order.reaches(dst, src):
                raise Declined(f"keeping its control edges would make a cycle through {src.label} and {dst.label}")
            edits.set_control(src, dst, True)


def _inherited_orderings(
    dead: dict[Node, None], pairs: Pairs, new_nodes: dict[Node, None], readers: list[Node]
) -> Iterator[tuple[Node, Node]]:
    """Each pair of nodes of which the first ran before the second by way of a dead node.

    What ran before an old node runs before all the new ones, and what ran after one, after them all.
    """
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
