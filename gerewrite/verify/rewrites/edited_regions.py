"""Checks the numbers of a graph pass, from what its journal says it changed.

Nodes that came, went or were altered are *inside*. Each other node that now reads something else
is compared port by port, in running order, so that what lies before it is known to be unchanged.
Where a port differs, the node may make up for it (operands swapped, a constant changed with its
reader), so it moves inside and its readers are compared instead.
"""

from __future__ import annotations

import heapq
from typing import NamedTuple

from gerewrite.analysis.changes import Changes
from gerewrite.ir import copies, order
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, input_descs_of, inputs_of, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.exporting import can_run
from gerewrite.verify.rewrites.rewrite_check import Checker
from gerewrite.verify.verdict import Verdict

# How many nodes one difference may be followed through, and how far to look for an edit that offsets it.
_MAX_FOLLOWED, _LOOK_AHEAD = 12, 4


class ChangedValue(NamedTuple):
    """A value that the pass changed, and the edited nodes behind it."""

    value: Value
    nodes: list[Node]
    verdict: Verdict


def _has_no_effect(node: Node) -> bool:
    """For a stateful node: whether no other value can depend on its running. GE's Summary only records its operand."""
    return Trait.RANDOM in node.traits or (node.graph.dialect, node.type) == ("ge", "Summary")


class EditCheck:
    """After `run`, `unverified` has the reason for each edited node that could not be checked.

    `passed` has the verdict of each comparison that came out equal, and `sampled` the edited nodes
    behind those that are no proofs for floats. `unproved` has those that lack a proof over the reals too.
    """

    def __init__(self, changes: Changes, checker: Checker, tolerance: float) -> None:
        self.unverified: dict[Node, str] = {}
        self.passed: list[Verdict] = []
        self.sampled: set[Node] = set()
        self.unproved: set[Node] = set()
        self._changes = changes
        self._checker = checker
        self._tolerance = tolerance
        self._altered = {
            node: None for node in (*changes.altered, *changes.rewired, *changes.input_descs) if self._is_altered(node)
        }
        self._inside = {*changes.added, *changes.removed, *self._altered}
        self._touched = {*self._inside, *changes.rewired}
        self._old_uses: dict[Value | None, dict[tuple[Node, int], None]] = {}
        for node in (*changes.removed, *changes.rewired):
            for port, value in enumerate(changes.inputs_before(node)):
                self._old_uses.setdefault(value, {})[node, port] = None
        # For each node inside, its version from before the pass; and the reverse.
        self._past: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}
        self._places: dict[Graph, dict[Node, int]] = {}
        self._queue: list[tuple[tuple[int, ...], Node]] = []
        self._followed: dict[Node, int] = {}

    def run(self) -> ChangedValue | None:
        """The first difference that nothing makes up for."""
        for node in (*self._changes.added, *self._changes.removed, *self._altered):
            self._note_effects(node)
        for node in self._changes.rewired:
            self._visit_later(node, 0)
        sinks = [node for node in self._altered if self._pass_on(node, 0)]
        while self._queue:
            node = heapq.heappop(self._queue)[1]
            ports = zip(self._changes.inputs_before(node), inputs_of(node), strict=False)
            pairs = [
                (old, new) for old, new in ports if old and new and (old is not new or old.producer in self._inside)
            ]
            if difference := self._compare(node, list(dict.fromkeys(pairs))):
                if not self._may_make_up(node):
                    return difference
                self._inside.add(node)
                if self._pass_on(node, self._followed[node] + 1):
                    sinks.append(node)
        for node in sinks:
            if difference := self._compare(node, [(value, value) for value in node.outputs]):
                return difference
        return None

    def _is_altered(self, node: Node) -> bool:
        """Whether the node itself may compute something else."""
        changes = self._changes
        if node.is_removed or node in changes.added or node.is_output:
            return False
        old, new = changes.attrs.get(node, attrs_of(node)), attrs_of(node)
        if node in changes.altered and any(old.get(key) is not new.get(key) for key in {*old, *new} if key[:1] != "_"):
            return True
        formats = [
            {port: desc.format for port, desc in descs.items()}
            for descs in (changes.input_descs.get(node, input_descs_of(node)), input_descs_of(node))
        ]
        connected = [
            [k for k, value in enumerate(inputs) if value] for inputs in (changes.inputs_before(node), inputs_of(node))
        ]
        return connected[0] != connected[1] or (formats[0] != formats[1] and can_run(node))

    def _note_effects(self, node: Node) -> None:
        """Some edits matter although no value shows them."""
        was_read = any(value.is_read or value in self._old_uses for value in node.outputs)
        if node.is_input and node in self._altered:
            self.unverified[node] = "the attributes of an input were changed"
        elif node.is_operator and not was_read and node.is_stateful and not _has_no_effect(node):
            self.unverified[node] = f"the effects of {node.type} are not known"
        elif node in self._changes.removed and not was_read and node.outputs and not node.graph.outputs:
            self.unverified[node] = "a result of a graph without outputs was removed"

    def _pass_on(self, node: Node, followed: int) -> bool:
        """Queue the readers of a node that is inside. Returns whether it is a result itself."""
        readers = [user for value in node.outputs for user, _ in readers_of(value)]
        for reader in readers:
            self._visit_later(reader, followed)
        return bool(node.outputs) and not readers and not node.graph.outputs

    def _visit_later(self, node: Node, followed: int) -> None:
        if node not in self._inside and node not in self._followed:
            self._followed[node] = followed
            heapq.heappush(self._queue, (self._place(node), node))

    def _place(self, node: Node) -> tuple[int, ...]:
        graph = node.graph
        if graph not in self._places:
            self._places[graph] = {each: position for position, each in enumerate(order.sort(graph)[0])}
        branch = () if graph.parent is None else (*self._place(graph.parent), graph.parent.subgraphs.index(graph))
        return (*branch, self._places[graph][node])

    def _may_make_up(self, node: Node) -> bool:
        if not can_run(node) or self._followed[node] >= _MAX_FOLLOWED:
            return False
        if node in self._touched or any(v and v.is_const and v.producer in self._inside for v in inputs_of(node)):
            return True
        layer = {node}
        for _ in range(_LOOK_AHEAD):
            layer = {after for each in layer for after in order.successors(each) if not after.is_output}
            if any(
                each in self._touched or any(v and v.is_const and v.producer in self._inside for v in inputs_of(each))
                for each in layer
            ):
                return True
        return not any(value.is_read for value in node.outputs)

    def _compare(self, reader: Node, pairs: list[tuple[Value, Value]]) -> ChangedValue | None:
        if not pairs:
            return None
        sides = [(self._before(old), new) for old, new in pairs]

        def is_inside(node: Node) -> bool:
            return node in self._inside or node in self._originals

        verdict = self._checker.compare(sides, is_inside, self._tolerance)
        if verdict.is_equal:
            self.passed.append(verdict)
        if verdict.is_proved:
            return None
        region = regions.collect([value for pair in sides for value in pair], is_inside)
        behind = (*region.nodes, *(leaf.producer for leaf in region.leaves if leaf.producer))
        nodes = list(
            dict.fromkeys(node for each in behind if (node := self._originals.get(each, each)) in self._touched)
        )
        if verdict.is_equal:
            self.sampled.update((*nodes, reader))
            self.unproved.update(() if verdict.is_proved_over_reals else (*nodes, reader))
            return None
        if verdict.unverified:
            self.unverified.update(dict.fromkeys((*nodes, reader), verdict.unverified))
            return None
        return ChangedValue(pairs[verdict.gaps[0].output if verdict.gaps else 0][0], nodes or [reader], verdict)

    def _before(self, value: Value) -> Value:
        """The value as it was before the pass. If its producer is inside, that is a past version, in no graph."""
        created, stack = [], [value]
        changes = self._changes
        while stack:
            node = stack.pop().producer
            if node is None or node not in self._inside or node in self._past or node.is_input:
                continue
            attrs = changes.attrs.get(node, attrs_of(node))
            past = copies.as_it_was(node, attrs, changes.input_descs.get(node, input_descs_of(node)))
            self._past[node] = past
            self._originals[past] = node
            created.append(node)
            stack += filter(None, changes.inputs_before(node))
        for node in created:
            inputs = [each and self._past_value(each) for each in changes.inputs_before(node)]
            readers = [self._old_uses.get(output, readers_of(output)) for output in node.outputs]
            copies.rewire_past(self._past[node], inputs, readers)
        return self._past_value(value)

    def _past_value(self, value: Value) -> Value:
        return self._past[value.producer].outputs[value.index] if value.producer in self._past else value
