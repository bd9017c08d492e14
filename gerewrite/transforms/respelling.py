"""Puts another spelling in a node's place, when the opset goes up or down."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from gerewrite.analysis import assumptions
from gerewrite.errors import SpellingError
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, inputs_of, is_implicit, stored_name_of, type_fault_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite import splice
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms.respelling_check import LoneNode
from gerewrite.transforms.step import check_step, refuse_unverified
from gerewrite.verify import CheckSettings, Verdict, regions

# Builds what a node computes, and returns the outputs. It is planned at the old opset and called at the new one.
# If the node can stay as it is, this builds nothing.
Respell = Callable[[GraphBuilder], Sequence[Value]]


def as_portable(node: Node) -> Respell | None:
    """How to build the node again as the portable operator that it is, if it is one."""
    call = node.portable()
    if call is None:
        return None
    # Ports are noted rather than values, since the node's producers may be replaced before it is.
    ports = {value: port for port, value in enumerate(inputs_of(node)) if value is not None}
    attrs = {**call.attrs, "outputs": len(node.outputs)} if node.type == "Split" else call.attrs

    def respell(builder: GraphBuilder) -> Sequence[Value]:
        operands = [inputs_of(node)[ports[value]] if value in ports else value for value in call.inputs]
        return builder.build(call.op, operands, attrs)[1]

    return respell


def needed_outputs(node: Node) -> list[Value]:
    """The outputs that a spelling must have: the first that the node computes, and any other that is read."""
    computed = list(filter(stored_name_of, node.outputs)) or [node.outputs[0]]
    return [value for value in computed if value.is_read or value is computed[0]]


class Doubt(NamedTuple):
    """A node whose new spelling could not be compared with the old one alone."""

    label: str
    reason: str
    # Whether each run of the model runs it.
    always_runs: bool


class Respelling:
    """The new spellings of a graph's nodes. It is made at the old opset, and used once the graph has the new one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._old_dialect = dialect_of(graph).scratch()
        # Inference shows that these cannot run, so the model runs only where their branch is not taken.
        inner = (node for subgraph in graph.get_all_subgraphs() for node in subgraph.get_direct_nodes())
        self._dead = set(filter(type_fault_of, inner))
        self._built: dict[Node, _Respelled] = {}
        # The nodes that cannot be written at the new opset, each with the reason.
        self.obstacles: dict[Node, str] = {}

    def build(self, plans: Mapping[Node, Respell]) -> None:
        """Build each node's spelling beside it."""
        for node, respell in plans.items():
            try:
                respelled = _Respelled(node, respell)
            except SpellingError as error:
                self.obstacles[node] = str(error)
                continue
            if respelled.created:
                self._built[node] = respelled

    def install(self, checks: CheckSettings) -> list[Doubt]:
        """Put the spellings in their nodes' places. One that gives other values makes its node an obstacle."""
        verdicts: dict[Hashable, Verdict] = {}
        finite = "finite" in assumptions.words_in(checks.assume)
        doubts = []
        for node, respelled in self._built.items():
            if checks.verify and node.is_operator and node not in self._dead and not self._is_restated(node):
                key = respelled.structure()
                if key not in verdicts:
                    original = LoneNode(node, self._old_dialect)
                    verdicts[key] = original.compare(respelled.pairs, list(respelled.created), finite=finite)
                if verdicts[key].different:
                    self.obstacles[node] = f"it would give other values: {verdicts[key].different}"
                elif reason := verdicts[key].unverified:
                    doubts.append(Doubt(node.label, reason, node.graph is self._graph))
            respelled.install()
        return doubts

    def _is_restated(self, node: Node) -> bool:
        """Whether it only loses attributes that have their defaults. It is then as safe as a node that stays."""
        first, *others = self._built[node].created
        if others or first.type != node.type or list(inputs_of(first)) != list(inputs_of(node)):
            return False
        defaults = self._old_dialect.definition(node) or {}
        lost = attrs_of(node).keys() - attrs_of(first).keys()
        return bool(lost) and attrs_of(node) == attrs_of(first) | {name: defaults.get(name) for name in lost}


def settle(before: Graph, graph: Graph, doubts: Sequence[Doubt], checks: CheckSettings) -> ModelCheck:
    """Compare the whole model, and refuse the nodes that this does not cover either.

    A runtime may have another kernel even for a node that stays as it is.
    """
    check = check_step(before, graph, checks, f"at opset {graph.opset}, the model would give other results")
    is_covered = check.verdict == "equal" and check.share == 1
    for label, reason, always_runs in doubts:
        if not (always_runs and is_covered):
            refuse_unverified(f"{label} at opset {graph.opset}", reason, checks)
    return check


class _Respelled:
    """A node's new spelling, built beside it. `pairs` has each output that matters, with what will stand for it."""

    def __init__(self, node: Node, respell: Respell) -> None:
        builder = GraphBuilder(node.graph, node, node.name or node.outputs[0].name)
        results = respell(builder)
        self._node = node
        self.created = dict.fromkeys(builder.created)
        self.pairs = [(old, results[old.index]) for old in needed_outputs(node)]

    def structure(self) -> Hashable:
        """A key that is the same for nodes whose check would go alike."""
        # What has been computed from one node's weights says nothing of another's.
        if any(regions.is_weight(value) for each in self.created for value in each.outputs):
            return self
        old = regions.collect(self._node.outputs, lambda each: each is self._node)
        return regions.structure([old], old.leaves)

    def install(self) -> None:
        """Have it take the node's place, its types and its name."""
        node = self._node
        splice.inherit_types(self.pairs, self.created)
        splice.splice(self.pairs, [node], self.created)
        last = self.pairs[0][1].producer
        if stored_name_of(node) and last in self.created and not is_implicit(last):
            edits.set_node_name(last, stored_name_of(node))
