"""Pairs up the nodes of two graphs, to say what was added, removed and changed. Node names do not count."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gerewrite.analysis.attribute_text import attributes_of, text_of
from gerewrite.analysis.signature import Signature
from gerewrite.ir import order
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role


@dataclass
class Alignment:
    """`pairs` maps each node of the first graph that the second also has. `changed` says how some differ."""

    pairs: dict[Node, Node] = field(default_factory=dict)
    removed: list[Node] = field(default_factory=list)
    added: list[Node] = field(default_factory=list)
    changed: dict[Node, list[str]] = field(default_factory=dict)
    # Differences of the model as a whole.
    general: list[str] = field(default_factory=list)

    @property
    def is_same(self) -> bool:
        """Whether the graphs are the same, up to the names of inner nodes and values."""
        return not (self.removed or self.added or self.changed or self.general)

    def lines(self) -> list[str]:
        """One line for each difference."""
        return [
            *(f"! {line}" for line in self.general),
            *(f"- {node.label}" for node in self.removed),
            *(f"+ {node.label}" for node in self.added),
            *(f"~ {node.label}: {what}" for node, changes in self.changed.items() for what in changes),
        ]


def align(a: Graph, b: Graph, *, by_origin: bool = False) -> Alignment:
    """Nodes that compute the same pair first, then those of one name, then neighbours of pairs.

    With `by_origin`, an operator of `b` that says a pass made it is new, unless `a` has one of its name and type.
    """
    result = Alignment()
    sides = [_Side(a), _Side(b)]
    first, second = sides
    fresh = _made_by_passes(first.nodes, second.nodes) if by_origin else set()
    taken = set(fresh)

    def pair_by(key: Callable[[_Side, Node], Hashable], nodes: Iterable[Node], others: Iterable[Node]) -> list[Node]:
        waiting: dict[Hashable, deque[Node]] = {}
        for other in others:
            if other not in taken:
                waiting.setdefault(key(second, other), deque()).append(other)
        made = []
        for node in nodes:
            if node not in result.pairs and (found := key(first, node)) is not None and waiting.get(found):
                result.pairs[node] = waiting[found].popleft()
                taken.add(result.pairs[node])
                made.append(node)
        return made

    def spread(seeds: list[Node]) -> None:
        while seeds:
            node = seeds.pop()
            other = result.pairs[node]
            for mine, theirs in zip(node.operands, other.operands, strict=False):
                if mine and theirs and mine.producer and theirs.producer:
                    seeds += pair_by(lambda _, each: _type(each), [mine.producer], [theirs.producer])
            for ours, yours in zip(node.subgraphs, other.subgraphs, strict=False):
                seeds += pair_by(lambda _, each: each.is_output or None, ours.members, yours.members)

    operators = [[node for node in side.nodes if node.role is not Role.CONST] for side in sides]
    # Twins are told apart by what reads them, so pairing goes from the outputs back.
    ends = [[node for node in nodes if not any(value.readers for value in node.outputs)] for nodes in operators]
    spread(pair_by(lambda side, node: side.deep[node], *ends))
    keys: list[Callable[[_Side, Node], Hashable]] = [
        lambda side, node: (side.deep[node], node.name),
        lambda side, node: side.deep[node],
        lambda _, node: (_type(node), node.name or node.outputs[0].name) if node.name or node.outputs else None,
        lambda _, node: (node.is_output and node.graph.outer is None) or None,
    ]
    for key in keys:
        pair_by(key, *operators)
    spread(list(result.pairs))
    for node in first.nodes:
        for mine, theirs in zip(node.outputs, result.pairs[node].outputs, strict=False) if node in result.pairs else ():
            spread(
                pair_by(
                    lambda _, each: _type(each), (port.node for port in mine.uses), (port.node for port in theirs.uses)
                )
            )
    pair_by(lambda side, node: side.deep[node], first.nodes, second.nodes)
    # What is left pairs only where there is no choice.
    left = [
        Counter(side.own[node] for node in nodes if node not in result.pairs and node not in taken)
        for side, nodes in zip(sides, operators, strict=True)
    ]
    pair_by(lambda side, node: side.own[node] if all(each[side.own[node]] == 1 for each in left) else None, *operators)
    result.removed = [node for node in first.nodes if node not in result.pairs]
    result.added = [node for node in second.nodes if node not in taken or node in fresh]
    result.changed = {
        node: found
        for node in first.nodes
        if node in result.pairs and (found := _changes(node, result.pairs, first, second))
    }
    result.general = _general(a, b)
    return result


def _made_by_passes(before: list[Node], after: list[Node]) -> set[Node]:
    known = {(node.name, node.type) for node in before}
    return {
        node
        for node in after
        if node.role is Role.OP and node.origin and node.origin.passes and (node.name, node.type) not in known
    }


class _Side:
    """A graph's nodes, each with a digest of itself (`own`) and of all that it is computed from (`deep`)."""

    def __init__(self, root: Graph) -> None:
        self.nodes = [node for graph in root.graphs() for node in order.sort(graph)[0]]
        self.attrs = {node: _attributes(node) for node in self.nodes}
        self.own = {node: _digest(_type(node), sorted(self.attrs[node].items())) for node in self.nodes}
        self.deep: dict[Node | None, bytes] = {}
        for node in self.nodes:
            inputs = [value and (self.deep.get(value.producer), value.index) for value in node.operands]
            scope = node.graph.parent and (
                self.deep.get(node.graph.parent),
                node.graph.parent.subgraphs.index(node.graph),
            )
            controls = sorted(self.deep.get(before, b"") for before in node.control_inputs)
            self.deep[node] = _digest(self.own[node], _trimmed(inputs), scope, controls)


def _type(node: Node) -> tuple[str, str]:
    return node.domain, "Const" if node.role is Role.CONST else node.type


def _trimmed(items: list[Any]) -> list[Any]:
    while items and items[-1] is None:
        items = items[:-1]
    return items


def _attributes(node: Node) -> dict[str, str]:
    """What defines a node, as text: its attributes, its type if it is an input, and in GE its formats."""
    texts = {key: text_of(value) for key, value in attributes_of(node).items()}
    if node.role is Role.INPUT:
        texts["type"] = str(node.outputs[0].facts())
    if node.role is Role.OP and (
        formats := [value.format for value in node.outputs if value.format not in (None, "ND")]
    ):
        texts["format"] = ", ".join(map(str, formats))
    if (function := getattr(node.graph.state.dialect, "function", lambda _: None)(node)) is not None:
        texts["function"] = _digest(function.SerializeToString(deterministic=True)).hex()[:8]
    return texts


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=16).digest()


def _changes(node: Node, pairs: dict[Node, Node], first: _Side, second: _Side) -> list[str]:
    other = pairs[node]
    old = first.attrs[node]
    new = second.attrs[other]
    defaults = {
        key: text_of(value)
        for key, value in (node.graph.state.dialect.definition(node) or {}).items()
        if value is not None
    }
    found = [
        f"{key} was {old.get(key) or defaults.get(key, 'unset')}, and is {new.get(key) or defaults.get(key, 'unset')}"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]
    for port in range(max(len(node.operands), len(other.operands))):
        was, now = (each.operands[port] if port < len(each.operands) else None for each in (node, other))
        if was is None or now is None or was.producer is None or now.producer is None:
            same = (was and was.name) == (now and now.name)
        else:
            equal_constants = was.is_const and first.own[was.producer] == second.own[now.producer]
            same = equal_constants or (pairs.get(was.producer) is now.producer and was.index == now.index)
        if not same:
            names = [
                "nothing"
                if value is None
                else f"{value.name!r} of {value.producer.type}"
                if value.producer
                else repr(value.name)
                for value in (was, now)
            ]
            found.append(f"input {port} read {names[0]}, and reads {names[1]}")
    if {pairs.get(before) for before in node.control_inputs} != set(other.control_inputs):
        before, after = ([each.name for each in side.control_inputs] for side in (node, other))
        found.append(f"it ran after {before}, and runs after {after}")
    return found


def _general(a: Graph, b: Graph) -> list[str]:
    signatures = [Signature.of(graph) for graph in (a, b)]
    aspects: dict[str, list[Any]] = {
        "dialect": [a.dialect, b.dialect],
        "opset": [a.opset, b.opset],
        "list of inputs": [[each.name for each in signature.inputs] for signature in signatures],
        "list of outputs": [list(graph.output_names) for graph in (a, b)],
    }
    return [f"the {aspect} was {old}, and is {new}" for aspect, (old, new) in aspects.items() if old != new]
