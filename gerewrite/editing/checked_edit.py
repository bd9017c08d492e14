"""The context of every checked edit, by a pass or by a transform: all of it stays, or none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gerewrite.analysis import invariants
from gerewrite.analysis.changes import Changes
from gerewrite.analysis.invariants import Violation
from gerewrite.editing import type_records
from gerewrite.errors import GerewriteError, InvariantError
from gerewrite.ir import type_state
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, state_of


class CheckedEdit:
    """An edit in progress. It answers only for the violations that the graph did not have before."""

    def __init__(self, graph: Graph, mark: int) -> None:
        self.graph = graph
        self._mark = mark
        self._known = invariants.check_graph(graph)

    def changes(self) -> Changes:
        """What has been edited so far."""
        return Changes(journal_of(self.graph).edits(self._mark))

    def new_violations(self) -> list[Violation]:
        """The violations that the edit has caused so far."""
        return invariants.beyond(invariants.check_graph(self.graph), self._known)

    def require_valid(self, failure: str, error: type[GerewriteError] = InvariantError) -> None:
        """Raise if there are new violations. The message starts with `failure`."""
        if found := self.new_violations():
            raise error(f"{failure}: {invariants.describe(found)}")

    def require_every_node_valid(self, failure: str, error: type[GerewriteError] = InvariantError) -> None:
        """The same after a change of opset, which can break a node that no edit has touched.

        The shapes are as they were, so a branch that does not fit them is never taken, however it is written now.
        """
        for node in self.graph.get_all_nodes():
            if found := invariants.beyond(invariants.check_node(node, is_touched=False), self._known):
                raise error(f"{failure}: {invariants.describe(found)}")
        excused = {each for each in self.new_violations() if each.code == "shape"}
        remaining = [each for each in invariants.check_graph(self.graph) if each not in excused]
        type_state.remember_check(state_of(self.graph), remaining)


@contextmanager
def checked_edit(graph: Graph, *, keep_signature: bool = False) -> Iterator[CheckedEdit]:
    """Edit a graph in the block, and end with a check. If the block raises, the graph is as it was.

    Types are recorded before and after, so that only what the block affects is inferred and checked again.
    With `keep_signature`, the stated types of the model's inputs and outputs stay as they are.
    """
    type_records.record_types(graph)
    journal = journal_of(graph)
    with journal as mark:
        yield CheckedEdit(graph, mark)
        if len(journal.entries) > mark:
            type_records.record_types(graph, keep_signature=keep_signature)
