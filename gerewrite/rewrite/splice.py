"""Puts a replacement in the place of a match, so that names, orderings and scopes survive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gerewrite.analysis.facts import conflicts, sharpen
from gerewrite.ir import edits, order, surgery, type_state
from gerewrite.ir.node import Node, Origin, Role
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
# An origin lists no more nodes than this, or a long chain of rewrites would take quadratic space.
_MAX_ORIGIN = 64
Pairs = Sequence[tuple[Value, Value]]


def scope_of(nodes: Iterable[Node]) -> dict[str, Any]:
    """The attributes that new nodes inherit from these. Declines if their scopes differ."""
    scope: dict[str, Any] = {}
    for node in nodes:
        attrs = node.frozen_attrs()
        for key in (*SCOPE_ATTRIBUTES, *_INHERITED):
            if key in attrs and scope.setdefault(key, attrs[key]) != attrs[key] and key in SCOPE_ATTRIBUTES:
                raise Declined(f"its nodes differ in {key}: {scope[key]!r} and {attrs[key]!r}")
    return scope


def origin_of(rule: str, nodes: Iterable[Node]) -> Origin:
    """The origin of the nodes that a rule builds in the place of these."""
    passes, replaced = dict[str, None](), dict[str, str]()
    for node in nodes:
        earlier = node.origin
        if earlier is None or not earlier.names:
            replaced[node.name or node.outputs[0].name] = node.type
        else:
            passes.update(dict.fromkeys(earlier.passes))
            replaced.update(zip(earlier.names, (*earlier.types, *[""] * len(earlier.names)), strict=False))
    return Origin(
        (*(name for name in passes if name != rule), rule),
        tuple(replaced)[:_MAX_ORIGIN],
        tuple(replaced.values())[:_MAX_ORIGIN],
    )


def inherit_types(pairs: Pairs, new_nodes: dict[Node, None]) -> None:
    """A new value that equals an old one is known as well as that was, so nothing downstream is inferred again."""
    for old, new in pairs:
        if new.producer in new_nodes and not conflicts(before := old.facts(), after := new.facts()):
            if old in (withdrawn := new.graph.state.types.beliefs.withdrawn) and not new.is_const:
                withdrawn.add(new)
                after = before
            type_state.inherit(new, before, sharpen(before, after))
            if new.desc is None and not new.is_const:
                edits.describe_new_value(new, old)


def splice(pairs: Pairs, matched: Sequence[Node], new_nodes: dict[Node, None]) -> tuple[list[Node], list[Node]]:
    """Redirect the readers of each old value, and remove what has become useless.

    Returns the nodes that were removed, and those that read something else now.
    """
    graph, readers = matched[0].graph, list[Node]()
    names = [(old.name, old.is_output) for old, _ in pairs]
    for old, new in pairs:
        uses = [use for use in old.readers if use[0] not in new_nodes and use[0] not in matched]
        surgery.rewire(uses, new)
        readers += [user for user, _ in uses]
    dead = _useless(pairs, matched, {})
    if graph.state.control_edges:
        _move_control_edges(dead, pairs, new_nodes, readers)
    for node in dead:
        surgery.drop(node)
    for (old, new), (name, is_output) in zip(pairs, names, strict=True):
        if new.producer in new_nodes and old.producer in dead and new.producer is not None:
            _take_name(new, name, is_output, old.index)
    return list(dead), readers


def needed_only_by(pairs: Pairs, root: Node) -> list[Node]:
    """The operators that will go with `root`, the nearest first."""
    return [node for node in _useless(pairs, [root], {root: None}) if node.role is Role.OP and node is not root][
        :_MAX_ORIGIN
    ]


def _useless(pairs: Pairs, matched: Sequence[Node], dead: dict[Node, None]) -> dict[Node, None]:
    """The nodes that only the old values needed, each after all that read it. `dead` are known to be such."""
    kept = [new.producer for _, new in pairs]
    stack = [old.producer for old, _ in pairs] + [value.producer for node in dead for value in order.reads(node)]
    while stack:
        node = stack.pop()
        if node is None or node in dead or node in kept or node.role is Role.INPUT:
            continue
        if _is_read(node, dead):
            continue
        is_foreign = node not in matched
        if is_foreign and (
            node.control_outputs
            or (node.control_inputs and node.graph is not matched[0].graph)
            or (node.role is Role.OP and node.is_stateful)
        ):
            continue
        dead[node] = None
        stack += [value.producer for value in order.reads(node)]
    return dead


def _is_read(node: Node, dead: dict[Node, None]) -> bool:
    for value in node.outputs:
        for user, _ in value.readers:
            if user not in dead and (user.graph is node.graph or order.enclosing(user, node.graph) not in dead):
                return True
    return False


def _move_control_edges(dead: dict[Node, None], pairs: Pairs, new_nodes: dict[Node, None], readers: list[Node]) -> None:
    """What ran before an old node runs before all the new ones, and what ran after one, after them all."""
    graph = pairs[0][0].graph
    earlier = [before for node in dead for before in node.get_in_control_nodes() if before not in dead]
    later = [after for node in dead for after in node.get_out_control_nodes() if after not in dead]
    producers = (value.producer for node in dead for value in order.reads(node) if value.graph is graph)
    inputs = [node for node in producers if node is not None and node not in dead]
    # A value that the replacement no longer reads may have carried an ordering.
    still_read = {value.producer for node in new_nodes for value in order.reads(node)} | {
        new.producer for _, new in pairs
    }
    earlier += [before for node in inputs if node not in still_read for before in node.get_in_control_nodes()]
    operators = {node: None for node in new_nodes if node.role is Role.OP} or new_nodes
    firsts = [node for node in operators if not any(before in operators for before in order.predecessors(node))]
    lasts = [new.producer for _, new in pairs if new.producer in new_nodes]
    if len(lasts) < len(pairs):
        firsts += [owner for reader in readers if (owner := order.enclosing(reader, graph))] + later
    edges = [(before, node) for before in earlier for node in firsts] + [
        (node, after) for node in lasts for after in later
    ]
    edges += [
        (before, after)
        for before in inputs
        if not lasts or before not in still_read
        for after in later
        if before.role is not Role.CONST
    ]
    for src, dst in dict.fromkeys(edges):
        if src is not None and src is not dst and src not in order.predecessors(dst):
            if order.reaches(dst, src):
                raise Declined(f"keeping its control edges would make a cycle through {src.label} and {dst.label}")
            edits.set_control(src, dst, True)


def _take_name(new: Value, name: str, is_output: bool, index: int) -> None:
    """In ONNX a tensor keeps its name. In GE, where that is the node's, only an output of the graph does."""
    state = new.graph.state
    if state.dialect.names_values:
        if not is_output and name and name not in state.value_names and not new.is_output:
            edits.set_value_name(new, name)
    elif is_output and new.producer is not None and index == new.index:
        node_name = name.rpartition(":")[0] if index else name
        if not any(holder.graph is new.graph for holder in state.node_names.holders(node_name)):
            edits.set_node_name(new.producer, node_name)
