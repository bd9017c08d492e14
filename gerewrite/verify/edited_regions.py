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
from gerewrite.ir import order
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.lowering import can_run
from gerewrite.verify.rewrite_check import Checker
from gerewrite.verify.verdict import Verdict

# How many nodes one difference may be followed through, and how far to look for an edit that offsets it.
_MAX_FOLLOWED, _LOOK_AHEAD = 12, 4


class Difference(NamedTuple):
    """A value that the pass changed, and the edited nodes behind it."""

    value: Value
    nodes: list[Node]
    verdict: Verdict


class EditCheck:
    """After `run`, `unverified` has the reason for each edited node that could not be checked.

    `passed` has the verdict of each comparison that came out equal.
    """

    def __init__(self, changes: Changes, checker: Checker, tolerance: float) -> None:
        self.unverified: dict[Node, str] = {}
        self.passed: list[Verdict] = []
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
        self._ghosts: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}
        self._places: dict[Graph, dict[Node, int]] = {}
        self._queue: list[tuple[tuple[int, ...], Node]] = []
        self._followed: dict[Node, int] = {}

    def run(self) -> Difference | None:
        """The first difference that nothing makes up for."""
        for node in (*self._changes.added, *self._changes.removed, *self._altered):
            self._note_effects(node)
        for node in self._changes.rewired:
            self._visit_later(node, 0)
        sinks = [node for node in self._altered if self._pass_on(node, 0)]
        while self._queue:
            node = heapq.heappop(self._queue)[1]
            ports = zip(self._changes.inputs_before(node), node._inputs, strict=False)
            pairs = [
                (old, new) for old, new in ports if old and new and (old is not new or old.producer in self._inside)
            ]
            if difference := self._compare(node, list(dict.fromkeys(pairs))):
                if not self._may_make_up(node):
                    return difference
                self._inside.add(node)
                sinks += [node] * self._pass_on(node, self._followed[node] + 1)
        return next(filter(None, (self._compare(node, [(v, v) for v in node._outputs]) for node in sinks)), None)

    def _is_altered(self, node: Node) -> bool:
        """Whether the node itself may compute something else."""
        changes = self._changes
        if not node._present or node in changes.added or node.is_output:
            return False
        old, new = changes.attrs.get(node, node._attr_dict()), node._attr_dict()
        if node in changes.altered and any(old.get(key) is not new.get(key) for key in {*old, *new} if key[:1] != "_"):
            return True
        formats = [
            {port: desc.format for port, desc in descs.items()}
            for descs in (changes.input_descs.get(node, node._input_descs), node._input_descs)
        ]
        connected = [
            [k for k, value in enumerate(inputs) if value] for inputs in (changes.inputs_before(node), node._inputs)
        ]
        return connected[0] != connected[1] or (formats[0] != formats[1] and can_run(node))

    def _note_effects(self, node: Node) -> None:
        """Some edits matter although no value shows them."""
        was_read = any(value._uses or value in self._old_uses for value in node._outputs)
        if node._role is Role.INPUT and node in self._altered:
            self.unverified[node] = "the attributes of an input were changed"
        elif node._role is Role.OP and not was_read and node.is_stateful and not node.type.startswith("Random"):
            self.unverified[node] = f"the effects of {node.type} are not known"
        elif node in self._changes.removed and not was_read and node._outputs and not node.graph.outputs:
            self.unverified[node] = "a result of a graph without outputs was removed"

    def _pass_on(self, node: Node, followed: int) -> bool:
        """Queue the readers of a node that is inside. Returns whether it is a result itself."""
        readers = [user for value in node._outputs for user, _ in value._uses]
        for reader in readers:
            self._visit_later(reader, followed)
        return bool(node._outputs) and not readers and not node.graph.outputs

    def _visit_later(self, node: Node, followed: int) -> None:
        if node not in self._inside and node not in self._followed:
            self._followed[node] = followed
            heapq.heappush(self._queue, (self._place(node), node))

    def _place(self, node: Node) -> tuple[int, ...]:
        graph = node.graph
        if graph not in self._places:
            self._places[graph] = {each: position for position, each in enumerate(order.sort(graph)[0])}
        branch = () if graph.parent is None else (*self._place(graph.parent), graph.parent._subgraphs.index(graph))
        return (*branch, self._places[graph][node])

    def _may_make_up(self, node: Node) -> bool:
        if not can_run(node) or self._followed[node] >= _MAX_FOLLOWED:
            return False
        if node in self._touched or any(v and v.is_const and v.producer in self._inside for v in node._inputs):
            return True
        layer = {node}
        for _ in range(_LOOK_AHEAD):
            layer = {after for each in layer for after in order.successors(each) if not after.is_output}
            if any(
                each in self._touched or any(v and v.is_const and v.producer in self._inside for v in each._inputs)
                for each in layer
            ):
                return True
        return not any(value._uses for value in node._outputs)

    def _compare(self, reader: Node, pairs: list[tuple[Value, Value]]) -> Difference | None:
        if not pairs:
            return None
        sides = [(self._before(old), new) for old, new in pairs]

        def is_inside(node: Node) -> bool:
            return node in self._inside or node in self._originals

        verdict = self._checker.compare(sides, is_inside, self._tolerance)
        if verdict.is_equal:
            self.passed.append(verdict)
            return None
        region = regions.collect([value for pair in sides for value in pair], is_inside)
        behind = (*region.nodes, *(leaf.producer for leaf in region.leaves if leaf.producer))
        nodes = list(
            dict.fromkeys(node for each in behind if (node := self._originals.get(each, each)) in self._touched)
        )
        if verdict.unverified:
            self.unverified.update(dict.fromkeys((*nodes, reader), verdict.unverified))
            return None
        return Difference(pairs[verdict.gaps[0].output if verdict.gaps else 0][0], nodes or [reader], verdict)

    def _before(self, value: Value) -> Value:
        """The value as it was: an output of a ghost, which is a node in no graph, if its producer is inside."""
        created, stack = [], [value]
        while stack:
            node = stack.pop().producer
            if node is not None and node in self._inside and node not in self._ghosts and node._role is not Role.INPUT:
                self._ghosts[node] = self._ghost(node)
                created.append(node)
                stack += filter(None, self._changes.inputs_before(node))
        for node in created:
            self._ghosts[node]._inputs = [
                each and self._ghost_value(each) for each in self._changes.inputs_before(node)
            ]
        return self._ghost_value(value)

    def _ghost_value(self, value: Value) -> Value:
        return self._ghosts[value.producer]._outputs[value.index] if value.producer in self._ghosts else value

    def _ghost(self, node: Node) -> Node:
        ghost = Node(node.graph, node.type, node._name, node._order, node._source, node.domain)
        ghost._role, ghost._implicit, ghost._definition, ghost._overload = (
            node._role,
            node._implicit,
            node._definition,
            node._overload,
        )
        ghost._attrs = self._changes.attrs.get(node, node._attr_dict())
        ghost._subgraphs = node._subgraphs_in(ghost._attrs)
        ghost._input_descs = self._changes.input_descs.get(node, node._input_descs)
        ghost._outputs = tuple(Value(node.graph, ghost, value.index, value._name) for value in node._outputs)
        for copy, value in zip(ghost._outputs, node._outputs, strict=True):
            copy._desc, copy._facts, copy._uses = (
                value._desc,
                value._settled or value._infer(),
                self._old_uses.get(value, value._uses),
            )
        self._originals[ghost] = node
        return ghost
