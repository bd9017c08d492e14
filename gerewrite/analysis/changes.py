"""What a part of the journal amounts to: which nodes came, went and changed, and by whose line."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from gerewrite.analysis.invariants import Violation
from gerewrite.ir import events, order
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.internals import attrs_of, control_inputs_of, inputs_of, state_of, stored_name_of
from gerewrite.ir.journal import Edit, SourceLine
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


class Changes:
    """The net effect of some entries. An edit that a later one reverses is no change."""

    def __init__(self, entries: Sequence[Edit[Any, Any]]) -> None:
        self.entries = entries
        # What each edited node had before the first edit.
        self.inputs: dict[Node, list[Value | None]] = {}
        self.attrs: dict[Node, dict[str, Any]] = {}
        self.input_descs: dict[Node, dict[int, TensorDesc]] = {}
        was_present: dict[Node, bool] = {}
        others = []
        # Going backwards leaves the oldest value of each.
        for edit in reversed(entries):
            if isinstance(edit, events.SetPresent):
                was_present[edit.subject] = edit.old
            elif isinstance(edit, events.SetInput):
                if edit.subject not in self.inputs:
                    self.inputs[edit.subject] = list(inputs_of(edit.subject))
                self.inputs[edit.subject][edit.port] = edit.old
            elif isinstance(edit, events.SetInputs):
                self.inputs[edit.subject] = list(edit.old)
            elif isinstance(edit, events.SetAttrs):
                self.attrs[edit.subject] = edit.old
            else:
                if isinstance(edit, events.SetInputDescs):
                    self.input_descs[edit.subject] = edit.old
                others.append(edit)
        self.added = {node: None for node, was in reversed(was_present.items()) if not was and not node.is_removed}
        self.removed = {node: None for node, was in reversed(was_present.items()) if was and node.is_removed}
        self.rewired = {
            node: None for node, old in self.inputs.items() if self._stayed(node) and old != inputs_of(node)
        }
        self.altered = {
            node: None
            for node, old in self.attrs.items()
            if self._stayed(node) and not _same_attrs(old, attrs_of(node))
        }
        # The nodes and graphs with other names, descs, control edges or streams, which leave every value as it is.
        self.restyled = self._restyled(others)

    def inputs_before(self, node: Node) -> Sequence[Value | None]:
        """What a node read before the changes."""
        return self.inputs.get(node, inputs_of(node))

    def pieces(self) -> list[list[Any]]:
        """The changes, in groups that each count as one rewrite: nodes that came or went together."""
        moved = {**self.added, **self.removed}
        groups = _Groups(moved)

        def moved_producers(values: Iterable[Value | None]) -> list[Node]:
            return [value.producer for value in values if value and value.producer and value.producer in moved]

        for node in moved:
            operands = self.inputs_before(node) if node in self.removed else inputs_of(node)
            groups.merge([node, *moved_producers(operands)])
        for subject in (*self.rewired, *self.altered, *self.restyled):
            if subject in groups:
                continue
            # A rewired node ties what it read to what it reads now, and counts with the first of those.
            neighbours = []
            ports = zip_longest(self.inputs_before(subject), inputs_of(subject)) if subject in self.rewired else ()
            for old, new in ports:
                if old is not new:
                    producers = moved_producers((old, new))
                    groups.merge(producers)
                    neighbours += producers
            groups.add(subject, neighbours[0] if neighbours else subject)
        return groups.members()

    def sides_of(self, piece: Iterable[object]) -> tuple[list[Node], list[Node], list[Node]]:
        """The nodes of a piece that came, those that went, and those that stayed."""
        nodes = [each for each in piece if isinstance(each, Node)]
        added = [node for node in nodes if node in self.added]
        removed = [node for node in nodes if node in self.removed]
        return added, removed, [node for node in nodes if self._stayed(node)]

    def lost_orderings(self) -> Iterator[Violation]:
        """Orderings that went with a removed node's control edges, and that nothing has restored."""
        cuts = [
            (edit.src, edit.subject) for edit in self.entries if isinstance(edit, events.SetControl) and edit.by_removal
        ]
        if not cuts:
            return
        before: dict[Node, list[Node]] = {}
        after: dict[Node, list[Node]] = {}
        # An ordering may have run through removed nodes, by control and by data edges.
        readers = {**self.removed, **self.rewired}
        data = [(v.producer, node) for node in readers for v in self.inputs_before(node) if v and v.producer]
        for src, dst in (*cuts, *data):
            before.setdefault(dst, []).append(src)
            after.setdefault(src, []).append(dst)
        for src, dst in cuts:
            # A constant that waits for nothing is ready from the start, so to run after it means nothing.
            firsts = [
                node for node in _survivors(src, before) if node is src or not node.is_const or control_inputs_of(node)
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

    def site_of(self, violation: Violation) -> SourceLine | None:
        """The line that most likely made a violation: the last edit of its node, or of the nearest before it."""
        blamed = self._edits_to_blame(violation)
        # Breadth first, upstream from the nodes that the violation concerns.
        layer = _concerned(violation)
        seen = set(layer)
        while layer:
            if edited := [blamed[node] for node in layer if node in blamed]:
                _, position = max(edited)
                return self.entries[position].site
            layer = {before for node in layer for before in order.predecessors(node)} - seen
            seen |= layer
        return self.entries[-1].site if self.entries else None

    def _edits_to_blame(self, violation: Violation) -> dict[Node, tuple[bool, int]]:
        """For each edited node, the rank of the edit that is most likely to have made this violation."""
        blamed: dict[Node, tuple[bool, int]] = {}
        for position, edit in enumerate(self.entries):
            node = _owner(edit)
            is_cut = isinstance(edit, events.SetControl) and edit.by_removal
            if not isinstance(node, Node) or (violation.code == "order" and not is_cut):
                continue
            # An edit of the very thing that is wrong outranks every other, and then a later edit an earlier one.
            rank = (_edits_the_very_thing(edit, violation), position)
            blamed[node] = max(rank, blamed.get(node, rank))
        return blamed

    def _stayed(self, node: Node) -> bool:
        return not node.is_removed and node not in self.added

    def _restyled(self, latest_first: Iterable[Edit[Any, Any]]) -> dict[Any, None]:
        first: dict[Hashable, Edit[Any, Any]] = {}
        last: dict[Hashable, Edit[Any, Any]] = {}
        for edit in latest_first:
            edited = _thing_edited(edit)
            first[edited] = edit
            last.setdefault(edited, edit)
        restyled: dict[Any, None] = {}
        for edited, edit in last.items():
            owner = _owner(edit)
            if isinstance(owner, Node) and not self._stayed(owner):
                continue
            if self._is_change_of_its_own(edit, first[edited].old):
                restyled[owner] = None
        return restyled

    def _is_change_of_its_own(self, edit: Edit[Any, Any], old: object) -> bool:
        """Whether the last edit of something leaves it changed, and not as a side effect of replacing nodes."""
        if isinstance(edit, events.SetControl):
            return (old is None) != (edit.new is None) and self._stayed(edit.src)
        if isinstance(edit, events.RenameOutputs):
            return False
        if isinstance(edit, events.RenameValue) and (self.added or self.removed or self.rewired):
            return False
        return bool(old != edit.new)


def _thing_edited(edit: Edit[Any, Any]) -> Hashable:
    """A key that is equal for edits of which the later overwrites the earlier."""
    if isinstance(edit, events.SetControl):
        return edit.subject, edit.src
    if isinstance(edit, events.SetField):
        return edit.subject, edit.field
    return edit.subject, type(edit).__name__


def _edits_the_very_thing(edit: Edit[Any, Any], violation: Violation) -> bool:
    if isinstance(edit, events.RenameNode | events.RenameValue):
        return violation.code.startswith("name")
    return isinstance(edit, events.SetInput) and edit.subject is violation.node and edit.port == violation.port


def _concerned(violation: Violation) -> set[Node]:
    """The nodes of a violation. For a name, also the others that have it."""
    node = violation.node
    nodes = set(violation.members or [node])
    if violation.code.startswith("name"):
        state = state_of(node.graph)
        nodes.update(state.node_names.holders(stored_name_of(node)))
        for output in node.outputs:
            nodes.update(
                value.producer for value in state.value_names.holders(stored_name_of(output)) if value.producer
            )
    return nodes


class _Groups:
    """Disjoint sets, as a union-find forest."""

    def __init__(self, members: Iterable[object]) -> None:
        self._parent = {member: member for member in members}

    def __contains__(self, member: object) -> bool:
        return member in self._parent

    def add(self, member: object, companion: object) -> None:
        """Put a new member into the group of `companion`, which may be itself."""
        self._parent[member] = companion

    def merge(self, members: Sequence[object]) -> None:
        for member in members[1:]:
            self._parent[self._root(member)] = self._root(members[0])

    def members(self) -> list[list[Any]]:
        groups: dict[object, list[object]] = {}
        for member in self._parent:
            groups.setdefault(self._root(member), []).append(member)
        return list(groups.values())

    def _root(self, member: object) -> object:
        while self._parent[member] is not member:
            # Pointing at the grandparent halves the path for the next search.
            grandparent = self._parent[self._parent[member]]
            self._parent[member] = grandparent
            member = grandparent
        return member


def _owner(edit: Edit[Any, Any]) -> object:
    """The node that an edit concerns, or else its subject."""
    return edit.subject.producer if isinstance(edit.subject, Value) else edit.subject


def _same_attrs(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return old.keys() == new.keys() and all(
        value is new[key] or (type(value) is type(new[key]) and value == new[key]) for key, value in old.items()
    )


def _survivors(start: Node, neighbours: dict[Node, list[Node]]) -> list[Node]:
    """`start` if it is still there, or else the nearest nodes beyond it that are."""
    reached = order.closure([start], lambda node: neighbours.get(node, ()) if node.is_removed else ())
    return [node for node in reached if not node.is_removed]
