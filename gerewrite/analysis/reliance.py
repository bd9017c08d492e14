"""Which of the things that a model does not enforce its rewrites have relied on.

There are two kinds of precondition: what the user assumes, and what a file states behind an operator of unknown
meaning. Each value has a *basis*: the preconditions that went into its inferred shape. A rewrite relies on the bases of
the values that it looked at. This errs towards listing too much.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gerewrite.analysis.assumptions import Assumption
from gerewrite.analysis.inference import is_opaque
from gerewrite.analysis.input_bounds import InputBound
from gerewrite.ir import order
from gerewrite.ir.desc import is_float
from gerewrite.ir.dims import Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import InputDim
from gerewrite.ir.internals import facts_of, inputs_of, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


class Look(enum.IntEnum):
    """How closely a rewrite has looked at a value. Each needs the preconditions of those before it too."""

    # At its rank, which only a stated shape can have wrong.
    RANK = 1
    # At its dims or its elements; or the check drew it, and so only at sizes that the assumptions allow.
    SIZES = 2


class Precondition(NamedTuple):
    """`needed_from` is the least look at a value for which the precondition matters."""

    sentence: str
    needed_from: Look


_Basis = frozenset[Precondition]
_CERTAIN = _Basis()


class Reliance:
    """`own` has the symbol of each dynamic dim of the inputs, in which the assumptions are written."""

    def __init__(
        self,
        graph: Graph,
        assumptions: Sequence[Assumption],
        own: Mapping[InputDim, Symbol],
        input_bounds: Sequence[InputBound] = (),
    ) -> None:
        self.own = own
        self._input_bounds = input_bounds
        self._inference_context = state_of(graph).types.inference_context
        self._assumed = [(each.names(), Precondition(f"{each.text}, as assumed", Look.SIZES)) for each in assumptions]
        self._bases: dict[Value, _Basis] = {}
        self._stated: dict[str, Precondition] = {}

    @property
    def has_preconditions(self) -> bool:
        """Whether there is anything to rely on."""
        context = self._inference_context
        return bool(self._assumed or self._input_bounds or context.on_trust or "finite" in context.words)

    def preconditions(self, looks: Mapping[Value, Look]) -> list[str]:
        """What a rewrite that has looked at these values relies on. Ask before the graph changes around them."""
        found: set[str] = set()
        for value, look in looks.items():
            found.update(
                precondition.sentence for precondition in self._basis(value) if look >= precondition.needed_from
            )
            if "finite" in self._inference_context.words and not value.is_const and is_float(facts_of(value).dtype):
                found.add("finite, as assumed")
        return sorted(found)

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
        if node is None or node.is_const:
            return _CERTAIN
        if node.is_input and node.graph.parent is None:
            return self._of_input(value)
        preconditions = _CERTAIN.union(*(self._bases.get(each, _CERTAIN) for each in _derived_from(value)))
        if value in self._inference_context.on_trust:
            preconditions |= {self._stated_precondition(node, value)}
        return preconditions

    def _of_input(self, value: Value) -> _Basis:
        """The assumptions about its elements, its sizes, and the sizes in those."""
        names = {size for place, size in self.own.items() if place.input == value.name}
        for _ in self._assumed:
            names = names.union(*(about for about, _ in self._assumed if about & names))
        bounds = (each.text for each in self._input_bounds if each.input == value.name)
        of_elements = (Precondition(f"{text}, as assumed", Look.SIZES) for text in bounds)
        return _Basis(precondition for about, precondition in self._assumed if about & names).union(of_elements)

    def _stated_precondition(self, node: Node, value: Value) -> Precondition:
        """One sentence for each type of operator, since a model may have hundreds of each."""
        if node.is_input:
            subject = "the inputs of subgraphs"
        elif is_opaque(node):
            subject = f"the results of {node.type}"
        else:
            subject = "values behind an operator of unknown meaning"
        sentence = f"{subject}, such as {value.name!r}, have the shapes that the file states"
        return self._stated.setdefault(subject, Precondition(sentence, Look.RANK))


def _derived_from(value: Value) -> list[Value]:
    """The values whose facts inference reads for this one."""
    node = value.producer
    if node is None:
        return []
    if node.is_input:
        return [] if node.graph.parent is None else order.reads(node.graph.parent)
    operands = [each for each in inputs_of(node) if each is not None]
    return operands + [each for subgraph in node.subgraphs for each in subgraph.outputs]
