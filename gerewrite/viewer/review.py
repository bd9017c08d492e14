"""Runs passes on a copy of a graph, and keeps the journal of that run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gerewrite.errors import PassError
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import graphs_in, journal_of, members_of
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.rewrite.records import Applied, InFunction, attempt_of
from gerewrite.rewrite.report import Report
from gerewrite.rewrite.rules import Declined
from gerewrite.viewer.data import VerdictWord

# More passes than this that have done nothing are only counted.
_MAX_IDLE = 8
_IDLE = "matched nothing"
_EXPLANATIONS: dict[VerdictWord, str] = {
    "proved": "It gives the same values on every input.",
    "overReals": "Both sides are one function of real numbers. Rounding, NaN and empty inputs were sampled.",
    "verified": "Both sides were run on samples, and agreed.",
}


@dataclass
class Review:
    """A run of passes. If one was refused, `after` is the graph at that moment, with the refused rewrite in it."""

    after: Graph
    # For each node that `after` began with, the node that it is a copy of.
    originals: dict[Node, Node]
    report: Report | None = None
    error: PassError | None = None

    @property
    def refusal(self) -> PassError | None:
        """The error, unless it arose inside a function, which leaves the model's own graph as it is."""
        labels = journal_of(self.after).labels(0)
        is_inside = any(isinstance(each, InFunction) and each.error is self.error for _, each in labels)
        return None if is_inside else self.error

    def lines(self) -> list[str]:
        """What the terminal says of the run."""
        if self.report is None:
            return [str(self.error)]
        relied_on = [f"relies on: {sentence}" for sentence in self.report.assumptions]
        lines = str(self.report).split("\n")
        active = [line for line in lines if not line.endswith(_IDLE)]
        if len(lines) - len(active) > _MAX_IDLE:
            lines = [*active, f"{len(lines) - len(active)} passes {_IDLE}"]
        return [*lines, f"whole model: {self.report.model_check}", *relied_on]


@contextlib.contextmanager
def reviewing(before: Graph, run: Callable[[Model], Report]) -> Iterator[Review]:
    """Call `run` on a copy. Its journal stays open for the block. An error is raised only if no pass had begun."""
    copy = Model(before).copy()
    after = copy.graph
    review = Review(after, dict(zip(_members(after), _members(before), strict=True)))
    journal = journal_of(after)
    journal.lists_rewrites = True
    with journal.keeping():
        try:
            review.report = run(copy)
        except PassError as error:
            if error.attempt is None:
                raise
            review.error = error
            if review.refusal is not None:
                restore_failure(after, error)
        yield review


def restore_failure(graph: Graph, error: PassError) -> None:
    """Bring a graph back to the moment at which a pass was refused."""
    journal = journal_of(graph)
    journal.rollback(0)
    journal.redo(attempt_of(error).history)
    splice_refused(error)


def splice_refused(error: PassError) -> None:
    """Put a refused replacement in the place of its match. If control edges forbid that, it stays beside it."""
    if (splice := attempt_of(error).splice) is not None:
        with contextlib.suppress(Declined):
            splice()


def _members(root: Graph) -> list[Node]:
    return [node for graph in graphs_in(root) for node in members_of(graph)]


def verdict_of(applied: Applied) -> tuple[VerdictWord, str]:
    """The verdict of a rewrite that has passed its checks, and what that means."""
    item, unverified, caveats = applied.item, applied.unverified, applied.caveats
    verdict: VerdictWord
    if unverified:
        verdict, why = "unverified", unverified
    elif item.preserves != "values":
        verdict, why = "checked", f"It claims to preserve only the {item.preserves}, so no values were compared."
    else:
        verdict = "proved" if caveats.is_proved else "overReals" if caveats.is_proved_over_reals else "verified"
        why = _EXPLANATIONS[verdict]
    return verdict, why
