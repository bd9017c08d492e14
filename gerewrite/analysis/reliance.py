"""Which of the things that a model does not enforce its rewrites have relied on.

There are three kinds of premise: what the user assumes; that dims of one name have one size; and
what a file states behind an operator of unknown meaning. Each value has a *basis*: the premises that
went into its inferred shape, and for each shared name, the tensor whose dim the name stands for
there. A rewrite relies on the bases of the values that it looked at. This errs towards listing too much.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gerewrite.analysis.assumptions import Assumption, stated_shapes
from gerewrite.analysis.inference import is_opaque
from gerewrite.ir import order
from gerewrite.ir.desc import facts_of
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value


class Look(enum.IntEnum):
    """How closely a rewrite has looked at a value. Each needs the premises of those before it too."""

    # At its rank, which only a stated shape can have wrong.
    RANK = 1
    # The check drew it at the inferred shape, and so only at sizes that the assumptions allow.
    SAMPLED = 2
    # At its dims or its elements.
    SIZES = 3


class Premise(NamedTuple):
    """`needed_from` is the least look at a value for which the premise matters."""

    sentence: str
    needed_from: Look


class _Basis(NamedTuple):
    premises: frozenset[Premise]
    sources: Mapping[Symbol, Node]


_CERTAIN = _Basis(frozenset(), {})


class Reliance:
    """`never_zero` are the names whose bound the model enforces."""

    def __init__(self, graph: Graph, assumptions: Sequence[Assumption], never_zero: Collection[Symbol]) -> None:
        self._beliefs = graph.state.types.beliefs
        self._assumptions = assumptions
        self._never_zero = never_zero
        uses = Counter(name for shape in stated_shapes(graph).values() for dim in shape for name in _atoms(dim))
        self._shared = {name for name, count in uses.items() if count > 1} - self._beliefs.sizes.refuted
        self._bases: dict[Value, _Basis] = {}
        self._stated: dict[str, Premise] = {}

    @property
    def has_premises(self) -> bool:
        """Whether there is anything to rely on."""
        return bool(self._shared or self._assumptions or self._beliefs.on_trust)

    def premises(self, looks: Mapping[Value, Look]) -> list[str]:
        """What a rewrite that has looked at these values relies on. Ask before the graph changes around them."""
        found: set[Premise] = set()
        for value, look in looks.items():
            found.update(premise for premise in self._basis(value).premises if look >= premise.needed_from)
        compared = [self._basis(value) for value, look in looks.items() if look is Look.SIZES]
        found.update(_same_size(name) for name, sources in _sources_by_name(compared).items() if len(sources) > 1)
        return sorted(premise.sentence for premise in found)

    def hand_on(self, old: Value, new: Value) -> None:
        """A new value has inherited what was known of an old one."""
        self._bases[new] = self._basis(old)

    def _basis(self, value: Value) -> _Basis:
        stack = [value]
        opened = set()
        while stack:
            current = stack[-1]
            if current in self._bases:
                stack.pop()
            elif current not in opened:
                opened.add(current)
                stack += [each for each in _derived_from(current) if each not in opened]
            else:
                self._bases[stack.pop()] = self._combine(current)
        return self._bases[value]

    def _combine(self, value: Value) -> _Basis:
        node = value.producer
        if node is None or node.role is Role.CONST:
            return _CERTAIN
        if node.role is Role.INPUT and node.graph.parent is None:
            return self._of_input(node, value)
        operands = _derived_from(value)
        bases = [self._bases.get(each, _CERTAIN) for each in operands]
        premises = frozenset().union(*(basis.premises for basis in bases))
        if value in self._beliefs.on_trust:
            premises |= {self._stated_premise(node, value)}
        facts = value.facts()
        sources = {}
        for name, origins in _sources_by_name(bases).items():
            occurrences = [dim for dim in (*(facts.shape or ()), *(facts.data or ())) if name in _atoms(dim)]
            if len(origins) > 1 and not _only_names_a_dim(node, operands, occurrences):
                premises |= {_same_size(name)}
            if occurrences:
                sources[name] = node if len(origins) > 1 else next(iter(origins))
        return _Basis(premises, sources)

    def _of_input(self, node: Node, value: Value) -> _Basis:
        stated = facts_of(value.desc).shape or ()
        names = {name for dim in stated for name in _atoms(dim)}
        premises = {Premise(f"{each.text}, as assumed", Look.SAMPLED) for each in self._related(names)}
        shared = Counter(name for dim in stated for name in _atoms(dim) if name in self._shared)
        for name, count in shared.items():
            # Another input may be the one that cannot be empty, or the one that an assumption was meant for.
            is_restated = name in self._never_zero or self._beliefs.sizes.meanings.get(name, name) != name
            if count > 1 or is_restated:
                premises.add(_same_size(name))
        for axis, dim in enumerate(stated):
            if isinstance(dim, Symbol) and not dim.is_plain and dim not in self._beliefs.sizes.refuted:
                sentence = f"axis {axis} of the input {value.name!r} has the size {dim}, as its type says"
                premises.add(Premise(sentence, Look.SIZES))
        return _Basis(frozenset(premises), dict.fromkeys(shared, node))

    def _related(self, names: set[Symbol]) -> list[Assumption]:
        """The assumptions about these names, and about the names in those."""
        related: list[Assumption] = []
        for _ in self._assumptions:
            related = [each for each in self._assumptions if each.names() & names]
            names = names.union(*(each.names() for each in related))
        return related

    def _stated_premise(self, node: Node, value: Value) -> Premise:
        """One sentence for each type of operator, since a model may have hundreds of each."""
        if node.role is Role.INPUT:
            subject = "the inputs of subgraphs"
        elif is_opaque(node):
            subject = f"the results of {node.type}"
        else:
            subject = "values behind an operator of unknown meaning"
        sentence = f"{subject}, such as {value.name!r}, have the shapes that the file states"
        return self._stated.setdefault(subject, Premise(sentence, Look.RANK))


def _same_size(name: Symbol) -> Premise:
    return Premise(f"the dims named {str(name)!r} in the model's inputs have one size", Look.SIZES)


def _derived_from(value: Value) -> list[Value]:
    """The values whose facts inference reads for this one."""
    node = value.producer
    if node is None:
        return []
    if node.role is Role.INPUT:
        return [] if node.graph.parent is None else order.reads(node.graph.parent)
    operands = [each for each in node.operands if each is not None]
    return operands + [each for subgraph in node.subgraphs for each in subgraph.outputs]


def _sources_by_name(bases: Iterable[_Basis]) -> dict[Symbol, set[Node]]:
    sources: dict[Symbol, set[Node]] = {}
    for basis in bases:
        for name, source in basis.sources.items():
            sources.setdefault(name, set()).add(source)
    return sources


def _only_names_a_dim(node: Node, operands: Sequence[Value], occurrences: Sequence[Dim | None]) -> bool:
    """Whether a name from two sources ends up as no more than a label for one dim, as in the sum of two [N,4].

    Nothing is then inferred from the two being equal. With sizes among the operands it may have been.
    """
    has_sizes = any(isinstance(element, Symbol) for each in operands for element in each.facts().data or ())
    is_label = len(occurrences) <= 1 and all(isinstance(dim, Symbol) and dim.is_plain for dim in occurrences)
    return is_label and not has_sizes and not node.subgraphs and node.role is Role.OP


def _atoms(dim: Dim | None) -> set[Symbol]:
    return dim.atoms() if isinstance(dim, Symbol) else set()
