"""A model's inputs and outputs, which a pass that claims to keep them must keep."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gerewrite.analysis import inference
from gerewrite.analysis.facts import conflicts, fill
from gerewrite.analysis.invariants import Violation
from gerewrite.ir.desc import UNKNOWN, Facts, facts_of
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node


class Terminal(NamedTuple):
    """One input or output."""

    name: str
    facts: Facts
    node: Node
    port: int | None
    # The part of `facts` that is certain. The rest is only declared, and may be stale.
    inferred: Facts = UNKNOWN


class Signature(NamedTuple):
    """The inputs and outputs of a graph at one moment."""

    inputs: list[Terminal]
    outputs: list[Terminal]

    @classmethod
    def of(cls, graph: Graph) -> Signature:
        """Take them down."""
        inputs = [Terminal(node.name, node.outputs[0].facts(), node, None) for node in graph.input_nodes()]
        output = graph.output_node()
        outputs = []
        for port, value in enumerate(output.operands if output else ()):
            facts = UNKNOWN if value is None else value.facts()
            stated = facts_of(output.input_descs.get(port) if output else None)
            name = graph.output_names[port] if port < len(graph.output_names) else value.name if value else ""
            if output is not None:
                declared = facts if conflicts(facts, stated) else fill(facts, stated)
                outputs.append(Terminal(name, declared, output, port, facts))
        return cls(inputs, outputs)

    def changes(self, graph: Graph, *, keeps_values: bool = False) -> Iterator[Violation]:
        """How the graph's signature now differs from this one. GE's outputs go by position, not name.

        An edit that `keeps_values` may well show that an output's declared shape was wrong all along.
        """
        now = Signature.of(graph)
        free = inference.free_sizes(graph)
        free.update(dim for terminal in self.inputs for dim in terminal.facts.shape or ())
        for side, before, after in (("input", self.inputs, now.inputs), ("output", self.outputs, now.outputs)):
            named = side == "input" or graph.state.dialect.names_values
            old, new = ([terminal.name for terminal in terminals] for terminals in (before, after))
            if len(old) != len(new) or (named and old != new):
                odd = next((t for t in (*after, *before) if (t.name in old) != (t.name in new)), (after or before)[0])
                yield Violation("signature", odd.node, None, f"the model's {side}s were {old}, and are now {new}")
                continue
            for was, is_now in zip(before, after, strict=True):
                if keeps_values and side == "output" and not conflicts(was.inferred, is_now.inferred, free):
                    continue
                if conflicts(was.facts, is_now.facts, free) or (
                    side == "input" and str(was.facts) != str(is_now.facts)
                ):
                    message = f"the model's {side} {was.name!r} was {was.facts}, and is now {is_now.facts}"
                    yield Violation("signature", is_now.node, is_now.port, message)
