"""A model's inputs and outputs, which a pass that claims to keep them must keep."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gerewrite.analysis import inference
from gerewrite.analysis.facts import conflicts, fill
from gerewrite.analysis.invariants import Violation
from gerewrite.ir.desc import UNKNOWN, Facts, stated_facts
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, facts_of, input_descs_of, input_nodes_of, inputs_of, output_node_of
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
        """The signature that a graph has now."""
        inputs = [Terminal(node.name, facts_of(node.outputs[0]), node, None) for node in input_nodes_of(graph)]
        output = output_node_of(graph)
        if output is None:
            return cls(inputs, [])
        return cls(inputs, [_output(output, port) for port in range(len(inputs_of(output)))])

    def changes(self, graph: Graph, *, keeps_values: bool = False) -> Iterator[Violation]:
        """How the graph's signature now differs from this one. GE's outputs go by position, not name.

        An edit that `keeps_values` may well show that an output's declared shape was wrong all along.
        """
        now = Signature.of(graph)
        free = inference.free_sizes(graph)
        free.update(dim for terminal in self.inputs for dim in terminal.facts.shape or ())
        if renamed := _other_names("input", self.inputs, now.inputs, by_name=True):
            yield renamed
        else:
            for old, new in zip(self.inputs, now.inputs, strict=True):
                if conflicts(old.facts, new.facts, free) or str(old.facts) != str(new.facts):
                    yield _other_type("input", old, new)
        if renamed := _other_names("output", self.outputs, now.outputs, by_name=dialect_of(graph).names_values):
            yield renamed
            return
        for old, new in zip(self.outputs, now.outputs, strict=True):
            is_excused = keeps_values and not conflicts(old.inferred, new.inferred, free)
            if not is_excused and conflicts(old.facts, new.facts, free):
                yield _other_type("output", old, new)


def _output(node: Node, port: int) -> Terminal:
    value = inputs_of(node)[port]
    names = node.graph.output_names
    own_name = "" if value is None else value.name
    name = names[port] if port < len(names) else own_name
    inferred = UNKNOWN if value is None else facts_of(value)
    stated = stated_facts(input_descs_of(node).get(port))
    declared = inferred if conflicts(inferred, stated) else fill(inferred, stated)
    return Terminal(name, declared, node, port, inferred)


def _other_names(side: str, before: list[Terminal], after: list[Terminal], *, by_name: bool) -> Violation | None:
    old = [terminal.name for terminal in before]
    new = [terminal.name for terminal in after]
    if len(old) == len(new) and (old == new or not by_name):
        return None
    # The violation is put at one that has come or gone, or if they only changed places, at the first.
    on_one_side = [terminal for terminal in (*after, *before) if (terminal.name in old) != (terminal.name in new)]
    culprit = (on_one_side or after or before)[0]
    return Violation("signature", culprit.node, None, f"the model's {side}s were {old}, and are now {new}")


def _other_type(side: str, old: Terminal, new: Terminal) -> Violation:
    message = f"the model's {side} {old.name!r} was {old.facts}, and is now {new.facts}"
    return Violation("signature", new.node, new.port, message)


def output_names(graph: Graph) -> list[str]:
    """The names under which a graph returns its outputs."""
    return list(graph.output_names) or [value.name for value in graph.outputs]
