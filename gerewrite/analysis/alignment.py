"""Pairs up the nodes of two graphs, to say what was added, removed and changed. Node names do not count."""

from __future__ import annotations

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from gerewrite.analysis.attribute_changes import attribute_changes
from gerewrite.analysis.attribute_text import attributes_of, text_of
from gerewrite.analysis.signature import Signature
from gerewrite.errors import printable
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import control_inputs_of, dialect_of, facts_of, graphs_in, inputs_of, members_of, outer_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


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

    def extend(self, other: Alignment) -> None:
        """Take in the nodes of two further graphs."""
        self.pairs |= other.pairs
        self.removed += other.removed
        self.added += other.added
        self.changed |= other.changed

    def lines(self) -> list[str]:
        """One line for each difference."""
        return [
            *(f"! {line}" for line in self.general),
            *(f"- {node.label}" for node in self.removed),
            *(f"+ {node.label}" for node in self.added),
            *(f"~ {node.label}: {printable(what)}" for node, changes in self.changed.items() for what in changes),
        ]


def align(a: Graph, b: Graph, *, by_origin: bool = False) -> Alignment:
    """Nodes that compute the same pair first, then those of one name, then neighbours of pairs.

    With `by_origin`, an operator of `b` that says a pass made it is new, unless `a` has one of its name and type.
    """
    first = _Digests(a)
    second = _Digests(b)
    fresh = _made_by_passes(first.nodes, second.nodes) if by_origin else set()
    return _alignment(a, b, first, second, _Pairing(first, second, excluded=fresh).run())


def align_copy(a: Graph, b: Graph, originals: Mapping[Node, Node]) -> Alignment:
    """For a `b` that began as a copy of `a`, where nothing need be guessed. `originals` maps its nodes to `a`'s."""
    first = _Digests(a)
    second = _Digests(b)
    return _alignment(a, b, first, second, {originals[node]: node for node in second.nodes if node in originals})


def _alignment(a: Graph, b: Graph, first: _Digests, second: _Digests, pairs: dict[Node, Node]) -> Alignment:
    paired = set(pairs.values())
    changes = {node: _changes(node, pairs, first, second) for node in first.nodes if node in pairs}
    return Alignment(
        pairs=pairs,
        removed=[node for node in first.nodes if node not in pairs],
        added=[node for node in second.nodes if node not in paired],
        changed={node: found for node, found in changes.items() if found},
        general=_general(a, b),
    )


class _Pairing:
    """Pairs nodes in rounds, from the surest evidence to the weakest. A pair, once made, stays."""

    def __init__(self, first: _Digests, second: _Digests, excluded: Iterable[Node]) -> None:
        self._first = first
        self._second = second
        self._pairs: dict[Node, Node] = {}
        # The nodes of the second graph that are no longer to be had.
        self._taken = set(excluded)

    def run(self) -> dict[Node, Node]:
        first = self._first
        second = self._second
        # Nothing but its name tells a constant from an equal one.
        self._pair_by(_value_and_name, first.constants, second.constants)
        # Nodes that compute the same are told apart by what reads them, so pairing goes from the outputs back.
        self._spread_upstream(self._pair_by(_computation, first.ends, second.ends))
        for key in (_computation_and_name, _computation, _type_and_name, _being_the_models_output):
            self._pair_by(key, first.operators, second.operators)
        self._spread_upstream(list(self._pairs))
        self._spread_downstream()
        # Now the constants too.
        self._pair_by(_computation, first.nodes, second.nodes)
        self._pair_the_unmistakable()
        return self._pairs

    def _pair_by(self, key: _Key, nodes: Iterable[Node], others: Iterable[Node]) -> list[Node]:
        """Pair free nodes of equal keys, in their order. Returns those of the first graph that it has paired."""
        waiting: dict[Hashable, deque[Node]] = {}
        for other in others:
            if other not in self._taken:
                waiting.setdefault(key(self._second, other), deque()).append(other)
        paired = []
        for node in nodes:
            found = None if node in self._pairs else key(self._first, node)
            if found is not None and waiting.get(found):
                other = waiting[found].popleft()
                self._pairs[node] = other
                self._taken.add(other)
                paired.append(node)
        return paired

    def _spread_upstream(self, stack: list[Node]) -> None:
        """What paired nodes read at the same port is paired too, if it is of one type."""
        while stack:
            node = stack.pop()
            other = self._pairs[node]
            for mine, theirs in zip(inputs_of(node), inputs_of(other), strict=False):
                if mine and theirs and mine.producer and theirs.producer:
                    stack += self._pair_by(_operator, [mine.producer], [theirs.producer])
            for body, other_body in zip(node.subgraphs, other.subgraphs, strict=False):
                stack += self._pair_by(_being_an_output, members_of(body), members_of(other_body))

    def _spread_downstream(self) -> None:
        for node in self._first.nodes:
            if node not in self._pairs:
                continue
            for mine, theirs in zip(node.outputs, self._pairs[node].outputs, strict=False):
                readers = [port.node for port in mine.uses]
                other_readers = [port.node for port in theirs.uses]
                self._spread_upstream(self._pair_by(_operator, readers, other_readers))

    def _pair_the_unmistakable(self) -> None:
        """What is left pairs only where each graph has one such operator."""
        mine = Counter(self._first.own[node] for node in self._first.operators if self._is_free(node))
        theirs = Counter(self._second.own[node] for node in self._second.operators if self._is_free(node))

        def unique_operator(side: _Digests, node: Node) -> Hashable:
            digest = side.own[node]
            return digest if mine[digest] == theirs[digest] == 1 else None

        self._pair_by(unique_operator, self._first.operators, self._second.operators)

    def _is_free(self, node: Node) -> bool:
        return node not in self._pairs and node not in self._taken


# What two nodes must have in common to be paired. None pairs with nothing.
_Key = Callable[["_Digests", Node], Hashable]


def _computation(side: _Digests, node: Node) -> Hashable:
    return side.deep[node]


def _computation_and_name(side: _Digests, node: Node) -> Hashable:
    return side.deep[node], node.name


def _value_and_name(side: _Digests, node: Node) -> Hashable:
    return side.deep[node], *(value.name for value in node.outputs)


def _operator(side: _Digests, node: Node) -> Hashable:
    return _type(node)


def _type_and_name(side: _Digests, node: Node) -> Hashable:
    if not node.name and not node.outputs:
        return None
    return _type(node), node.name or node.outputs[0].name


def _being_an_output(side: _Digests, node: Node) -> Hashable:
    return "output" if node.is_output else None


def _being_the_models_output(side: _Digests, node: Node) -> Hashable:
    return "output" if node.is_output and outer_of(node.graph) is None else None


def _made_by_passes(before: list[Node], after: list[Node]) -> set[Node]:
    known = {(node.name, node.type) for node in before}
    return {
        node
        for node in after
        if node.is_operator and node.origin and node.origin.passes and (node.name, node.type) not in known
    }


class _Digests:
    """A graph's nodes, each with a digest of itself (`own`) and of all that it is computed from (`deep`)."""

    def __init__(self, root: Graph) -> None:
        self.nodes = [node for graph in graphs_in(root) for node in graph.topological_order()]
        self.operators = [node for node in self.nodes if not node.is_const]
        self.constants = [node for node in self.nodes if node.is_const]
        self.ends = [node for node in self.operators if not any(value.is_read for value in node.outputs)]
        self.attrs = {node: _attributes(node) for node in self.nodes}
        self.own = {node: _digest(_type(node), sorted(self.attrs[node].items())) for node in self.nodes}
        self.deep: dict[Node | None, bytes] = {}
        for node in self.nodes:
            inputs = [value and (self.deep.get(value.producer), value.index) for value in inputs_of(node)]
            owner = node.graph.parent
            scope = None if owner is None else (self.deep.get(owner), owner.subgraphs.index(node.graph))
            controls = sorted(self.deep.get(before, b"") for before in control_inputs_of(node))
            self.deep[node] = _digest(self.own[node], _trimmed(inputs), scope, controls)


def _type(node: Node) -> tuple[str, str]:
    return node.domain, "Const" if node.is_const else node.type


def _trimmed(items: list[Any]) -> list[Any]:
    while items and items[-1] is None:
        items = items[:-1]
    return items


def _attributes(node: Node) -> dict[str, str]:
    """What defines a node, as text: its attributes, its type if it is an input, and in GE its formats."""
    texts = {key: text_of(value) for key, value in attributes_of(node).items()}
    if node.is_input:
        texts["type"] = str(facts_of(node.outputs[0]))
    if node.is_operator:
        formats = [value.format for value in node.outputs if value.format and value.format != "ND"]
        if formats:
            texts["format"] = ", ".join(formats)
    if (function := getattr(dialect_of(node.graph), "function", lambda _: None)(node)) is not None:
        texts["function"] = _digest(function.SerializeToString(deterministic=True)).hex()[:8]
    return texts


def _digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=16).digest()


def _changes(node: Node, pairs: dict[Node, Node], first: _Digests, second: _Digests) -> list[str]:
    other = pairs[node]
    old = first.attrs[node]
    new = second.attrs[other]
    found = []
    if old != new:
        found = attribute_changes(node, attributes_of(node), attributes_of(other))
        found += [
            f"{key} was {old.get(key, 'unset')}, and is {new.get(key, 'unset')}"
            for key in ("type", "format")
            if old.get(key) != new.get(key)
        ]
        if old.get("function") != new.get("function"):
            found.append("the function that it calls differs")
        # One file may state what is the default at the other's opset.
        found = list(dict.fromkeys(found)) or ["its attributes are stated in another way"]
    owner = node.graph.parent
    if node.is_operator and (owner and pairs.get(owner, owner)) is not other.graph.parent:
        found.append(f"it was in {_graph_text(node.graph)}, and is in {_graph_text(other.graph)}")
    for port, (was, now) in enumerate(zip_longest(inputs_of(node), inputs_of(other))):
        if was is None or now is None or was.producer is None or now.producer is None:
            same = (was and was.name) == (now and now.name)
        else:
            equal_constants = was.is_const and first.own[was.producer] == second.own[now.producer]
            same = equal_constants or (pairs.get(was.producer) is now.producer and was.index == now.index)
        if not same:
            found.append(f"input {port} read {_described(was)}, and reads {_described(now)}")
    if {pairs.get(before) for before in control_inputs_of(node)} != set(control_inputs_of(other)):
        before, after = ([each.name for each in control_inputs_of(side)] for side in (node, other))
        found.append(f"it ran after {before}, and runs after {after}")
    return found


def _graph_text(graph: Graph) -> str:
    return "the main graph" if graph.parent is None else f"a subgraph of {graph.parent.label}"


def _described(operand: Value | None) -> str:
    if operand is None:
        return "nothing"
    return f"{operand.name!r} of {operand.producer.type}" if operand.producer else repr(operand.name)


def _general(a: Graph, b: Graph) -> list[str]:
    signatures = [Signature.of(graph) for graph in (a, b)]
    aspects: dict[str, list[object]] = {
        "dialect": [a.dialect, b.dialect],
        "opset": [a.opset, b.opset],
        "list of inputs": [[each.name for each in signature.inputs] for signature in signatures],
        "list of outputs": [list(graph.output_names) for graph in (a, b)],
    }
    return [f"the {aspect} was {old}, and is {new}" for aspect, (old, new) in aspects.items() if old != new]
