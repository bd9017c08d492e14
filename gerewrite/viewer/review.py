"""Runs passes on a copy of a graph, and keeps each rewrite with its verdict."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gerewrite.analysis.changes import Changes
from gerewrite.errors import PassError
from gerewrite.ir import order
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import graphs_in, journal_of, members_of
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.records import Applied, Attempt
from gerewrite.rewrite.report import Report
from gerewrite.rewrite.rules import Declined
from gerewrite.run.dump_options import Dumper
from gerewrite.run.run import run
from gerewrite.viewer.data import VerdictWord

_EXPLANATIONS: dict[VerdictWord, str] = {
    "proved": "It gives the same values on every input.",
    "verified": "Both sides were run on samples, and agreed.",
    "undone": "It was undone together with the refused rewrite.",
}


@dataclass
class ReviewedRewrite:
    """One rewrite. Its nodes are those of the graph that the passes ran on."""

    rule: str
    added: Sequence[Node]
    removed: Sequence[Node]
    changed: Sequence[Node]
    verdict: VerdictWord
    why: str
    # What it relies on, and what it warns of.
    caveats: Sequence[str] = ()


@dataclass
class Review:
    """A run of passes. If one was refused, `after` is the graph at that moment, with the refused rewrite in it."""

    after: Graph
    # For each node that `after` began with, the node that it is a copy of.
    originals: dict[Node, Node]
    entries: list[ReviewedRewrite] = field(default_factory=list)
    report: Report | None = None
    error: PassError | None = None

    def lines(self) -> list[str]:
        """What the terminal says of the run."""
        if self.report is None:
            return [str(self.error)]
        relied_on = [f"relies on: {sentence}" for sentence in self.report.assumptions]
        return [*str(self.report).split("\n"), f"whole model: {self.report.model_check}", *relied_on]


def review(before: Graph, scheduled: Sequence[Hooked], settings: Settings) -> Review:
    """Run the passes as `apply` does. An error is raised only if no pass had begun."""
    after = Model(before).copy().graph
    outcome = Review(after, dict(zip(_members(after), _members(before), strict=True)))
    journal = journal_of(after)
    journal.lists_rewrites = True
    with journal.keeping():
        try:
            outcome.report = run(after, scheduled, settings, {}, Dumper(None))
        except PassError as error:
            if error.attempt is None:
                raise
            outcome.error = error
            outcome.entries = _up_to_refusal(after, error.pass_name, error.attempt)
        else:
            outcome.entries = [_entry(applied) for _, applied in _applied(after)]
    return outcome


def _members(root: Graph) -> list[Node]:
    return [node for graph in graphs_in(root) for node in members_of(graph)]


def _applied(graph: Graph) -> list[tuple[int, Applied]]:
    """Each rewrite in the journal, with the mark at which it ends."""
    return [(end, label) for end, label in journal_of(graph).labels(0) if isinstance(label, Applied)]


def _entry(applied: Applied) -> ReviewedRewrite:
    item, _, added, removed, changed, unverified, caveats = applied
    verdict: VerdictWord
    if unverified:
        verdict, why = "unverified", unverified
    elif item.preserves != "values":
        verdict, why = "checked", f"It claims to preserve only the {item.preserves}, so no values were compared."
    else:
        verdict = "proved" if caveats.is_proved else "verified"
        why = _EXPLANATIONS[verdict]
    remarks = [f"relies on: {each}" for each in caveats.assumptions]
    return ReviewedRewrite(item.name, added, removed, changed, verdict, why, remarks)


def _up_to_refusal(graph: Graph, rule: str, attempt: Attempt) -> list[ReviewedRewrite]:
    """Bring the graph back to the moment of a refusal. Returns the rewrites until then, the refused one among them."""
    journal = journal_of(graph)
    journal.rollback(0)
    journal.redo(attempt.history)
    if attempt.splice is not None:
        # If control edges forbid it, the replacement is shown beside its match.
        with contextlib.suppress(Declined):
            attempt.splice()
    applied = _applied(graph)
    entries = [_entry(each) for _, each in applied]
    start = max([attempt.start, *(end for end, _ in applied)])
    changes = Changes(journal.edits(start))
    # Types are updated between passes, and that is no part of the refused one.
    edited = {*changes.added, *changes.removed, *changes.rewired, *changes.altered, *attempt.nodes}
    pieces = [piece for piece in changes.pieces() if not edited.isdisjoint(piece)]
    if attempt.is_of_one_match and pieces:
        pieces = [[node for piece in pieces for node in piece]]
    suspects = [ReviewedRewrite(rule, *changes.sides_of(piece), "undone", _EXPLANATIONS["undone"]) for piece in pieces]
    if not suspects and not attempt.is_of_one_match:
        # The rules had finished, and the check of the whole graph has failed.
        own = zip(applied, entries, strict=True)
        suspects = [entry for (end, _), entry in own if end > attempt.start and entry.rule == rule]
    else:
        entries += suspects
    if not suspects:
        # A pass that raises may have edited nothing yet.
        suspects = [ReviewedRewrite(rule, (), (), attempt.nodes, "undone", "")]
        entries += suspects
    refused = _nearest(suspects, attempt.nodes)
    refused.verdict, refused.why, refused.caveats = "refused", "", ()
    return entries


def _nearest(suspects: Sequence[ReviewedRewrite], nodes: Iterable[Node]) -> ReviewedRewrite:
    """The latest rewrite that touched one of the nodes, or else the nearest before them; failing that, the last."""
    owners = {node: entry for entry in suspects for node in (*entry.changed, *entry.added, *entry.removed)}
    queue = deque(nodes)
    seen = set(queue)
    while queue:
        node = queue.popleft()
        if node in owners:
            return owners[node]
        queue.extend(before for before in order.predecessors(node) if before not in seen)
        seen.update(order.predecessors(node))
    return suspects[-1]
