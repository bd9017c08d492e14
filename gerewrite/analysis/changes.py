"""What a stretch of the journal amounts to: which nodes came, went and changed, and by whose line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gerewrite.analysis.invariants import Violation
from gerewrite.ir import edits, order
from gerewrite.ir.journal import Entry, Site
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value


class Changes:
    """The net effect of some entries. An edit that a later one reverses is no change."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        was_present: dict[Node, bool] = {}
        # The first old value of each thing edited.
        self.inputs: dict[Node, list[Value | None]] = {}
        self.attrs: dict[Node, dict[str, Any]] = {}
        self.input_descs: dict[Node, Any] = {}
        others: dict[tuple[Any, Any, Any], tuple[Any, Any]] = {}
        for setter, subject, key, old, new, _ in reversed(entries):
            if setter is edits.store_present:
                was_present[subject] = old
            elif setter is edits.store_input:
                self.inputs.setdefault(subject, list(subject._inputs))[key] = old
            elif setter is edits.store_inputs:
                self.inputs[subject] = list(old)
            elif setter is edits.store_attrs:
                self.attrs[subject] = old
            else:
                if setter is edits.store_input_descs:
                    self.input_descs[subject] = old
                slot = (edits.store_control if setter is edits.store_cut else setter, subject, key)
                others[slot] = (old, others.get(slot, (old, new))[1])
        self.added = {node: None for node, was in reversed(was_present.items()) if node._present and not was}
        self.removed = {node: None for node, was in reversed(was_present.items()) if was and not node._present}
        self.rewired = {node: None for node, old in self.inputs.items() if self._stayed(node) and old != node._inputs}
        self.altered = {
            node: None
            for node, old in self.attrs.items()
            if self._stayed(node) and not _same_attrs(old, node._attr_dict())
        }
        # Names, descs, control edges and streams: changes that leave every value as it is.
        self.restyled: dict[Any, None] = {}
        for (setter, subject, key), (old, new) in others.items():
            owner = subject.producer if isinstance(subject, Value) else subject
            changed = (old is None) != (new is None) if setter is edits.store_control else old != new
            incidental = (
                (setter is edits.store_control and not self._stayed(key))
                or key == "_output_names"
                or (setter is edits.store_value_name and (self.added or self.removed or self.rewired))
            )
            if changed and not incidental and (not isinstance(owner, Node) or self._stayed(owner)):
                self.restyled[owner] = None

    def inputs_before(self, node: Node) -> Sequence[Value | None]:
        """What a node read before the changes."""
        return self.inputs.get(node, node._inputs)

    def pieces(self) -> list[list[Any]]:
        """The changes, in groups that each count as one rewrite: nodes that came or went together."""
        moved = {**self.added, **self.removed}
        leader: dict[Any, Any] = {node: node for node in moved}

        def find(node: Node) -> Any:
            while leader[node] is not node:
                leader[node] = node = leader[leader[node]]
            return node

        def join(values: Iterable[Value | None], node: Node | None = None) -> Node | None:
            for value in values:
                if value is not None and value.producer in moved and value.producer is not None:
                    node = node or value.producer
                    leader[find(value.producer)] = find(node)
            return node

        for node in moved:
            join(self.inputs_before(node) if node in self.removed else node._inputs, node)
        for node in (*self.rewired, *self.altered, *self.restyled):
            if node in leader:
                continue
            before = [*self.inputs_before(node), *[None] * len(node._inputs)] if node in self.rewired else []
            near = [
                join(pair)
                for pair in zip(before, node._inputs if before else (), strict=False)
                if pair[0] is not pair[1]
            ]
            leader[node] = next(filter(None, near), node)
        groups: dict[Any, list[Any]] = {}
        for node in leader:
            groups.setdefault(find(node), []).append(node)
        return list(groups.values())

    def lost_orderings(self) -> Iterator[Violation]:
        """Orderings that went with a removed node's control edges, and that nothing has restored."""
        cuts = [(key, subject) for setter, subject, key, *_ in self.entries if setter is edits.store_cut]
        if not cuts:
            return
        before: dict[Node, list[Node]] = {}
        after: dict[Node, list[Node]] = {}
        readers = {**self.removed, **self.rewired}
        data = [(v.producer, node) for node in readers for v in self.inputs_before(node) if v and v.producer]
        for src, dst in (*cuts, *data):
            before.setdefault(dst, []).append(src)
            after.setdefault(src, []).append(dst)
        for src, dst in cuts:
            firsts = [
                node for node in _survivors(src, before) if node is src or node._role is not Role.CONST or node._before
            ]
            for last in _survivors(dst, after):
                for first in firsts:
                    owner = order.enclosing(last, first.graph)
                    if owner is not None and not order.reaches(first, owner):
                        message = (
                            f"it no longer runs after {first.label}, since the control edge from {src.label} to "
                            f"{dst.label} went with a removed node; add a control edge, or remove the old one first"
                        )
                        yield Violation("order", last, None, message, frozenset((src, dst)))

    def site_of(self, violation: Violation) -> Site | None:
        """The line that most likely made a violation: the last edit of its node, or of the nearest before it."""
        last: dict[Node, tuple[int, Site | None]] = {}
        for position, (setter, subject, key, _, _, site) in enumerate(self.entries):
            node = subject.producer if isinstance(subject, Value) else subject
            if violation.code == "order" and setter is not edits.store_cut:
                continue
            if violation.code.startswith("name") and setter in (edits.store_node_name, edits.store_value_name):
                position += len(self.entries)
            if node is violation.node and setter is edits.store_input and key == violation.port:
                position += len(self.entries)
            if isinstance(node, Node) and position >= last.get(node, (0, None))[0]:
                last[node] = position, site
        layer = seen = set(violation.members or [violation.node])
        if violation.code.startswith("name"):
            book = violation.node.graph._book
            layer |= set(book.node_names.holders(violation.node._name))
            layer |= {
                v.producer for own in violation.node._outputs for v in book.value_names.holders(own._name) if v.producer
            }
        while layer:
            if edited := [last[node] for node in layer if node in last]:
                return max(edited, key=lambda pair: pair[0])[1]
            layer = {before for node in layer for before in order.predecessors(node)} - seen
            seen = seen | layer
        return self.entries[-1][-1] if self.entries else None

    def _stayed(self, node: Node) -> bool:
        return node._present and node not in self.added


def _same_attrs(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return old.keys() == new.keys() and all(
        value is new[key] or (type(value) is type(new[key]) and value == new[key]) for key, value in old.items()
    )


def _survivors(start: Node, neighbours: dict[Node, list[Node]]) -> list[Node]:
    """`start` if it is still there, or else the nearest nodes beyond it that are."""
    seen, stack = {start: None}, [start]
    while stack:
        node = stack.pop()
        for other in () if node._present else neighbours.get(node, ()):
            if other not in seen:
                seen[other] = None
                stack.append(other)
    return [node for node in seen if node._present]
