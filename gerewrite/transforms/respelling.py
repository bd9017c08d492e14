"""Puts another spelling in a node's place, when the opset goes up or down."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import onnx

from gerewrite.errors import InvariantError, SpellingError
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import inputs_of, is_implicit, stored_name_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite import splice
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms.headers import set_header
from gerewrite.transforms.respelling_check import LoneNode
from gerewrite.transforms.step import check_step, refuse_unverified
from gerewrite.verify import CheckSettings, regions

# Builds what a node computes, and returns the outputs. It is planned at the old opset and called at the new one.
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


class Doubt(NamedTuple):
    """A node whose new spelling could not be compared with the old one alone."""

    label: str
    reason: str
    # Whether each run of the model runs it.
    always_runs: bool


def respell_nodes(graph: Graph, header: onnx.ModelProto, plans: Mapping[Node, Respell], *, verify: bool) -> list[Doubt]:
    """Give the model a header with another opset, and each of these nodes its spelling there."""
    old = graph.opset or 0
    # What a node means can be read only while the model is still at the old opset.
    originals = {node: LoneNode(node) for node in plans} if verify else {}
    set_header(graph, header)
    verb = "raise" if (graph.opset or 0) > old else "lower"
    checked: set[Hashable] = set()
    doubts = []
    for node, respell in plans.items():
        try:
            respelled = _Respelled(node, respell)
        except SpellingError as error:
            refusal = InvariantError if verb == "raise" else SpellingError
            raise refusal(f"cannot {verb} {node.label} to opset {graph.opset}: {error}") from None
        original = originals.get(node)
        if original is not None and not original.is_dead and original.structure not in checked:
            verdict = original.compare(respelled.pairs, list(respelled.created))
            if verdict.different:
                raise InvariantError(
                    f"at opset {graph.opset}, {node.label} would give other values: {verdict.different}"
                )
            if verdict.unverified:
                doubts.append(Doubt(node.label, verdict.unverified, node.graph is graph))
            # What has been computed from one node's weights says nothing of another's.
            elif not any(regions.is_weight(value) for each in respelled.created for value in each.outputs):
                checked.add(original.structure)
        respelled.install()
    return doubts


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
        self.pairs = [
            (old, new) for old, new in zip(node.outputs, results, strict=False) if old.is_read or old.index == 0
        ]

    def install(self) -> None:
        """Have it take the node's place, its types and its name."""
        node = self._node
        splice.inherit_types(self.pairs, self.created)
        splice.splice(self.pairs, [node], self.created)
        last = self.pairs[0][1].producer
        if stored_name_of(node) and last in self.created and not is_implicit(last):
            edits.set_node_name(last, stored_name_of(node))
