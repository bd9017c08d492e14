"""What a run keeps of each rewrite: where in the journal it ends, and what it has relied on."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gerewrite.analysis.reliance import Look, Reliance
from gerewrite.errors import PassError
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, state_of
from gerewrite.ir.journal import Edit
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.report import Caveats, PassReport

if TYPE_CHECKING:
    from gerewrite.verify.runtime.mapped import Feed
    from gerewrite.verify.verdict import Verdict


class Step(NamedTuple):
    """One rewrite of a rule, with the name of the value replaced as its `site`; or one run of a graph pass."""

    item: Pass
    stage: str
    site: str | None
    nodes: Sequence[Node]


class Applied(NamedTuple):
    """A rewrite that has passed its checks, as the report counts it. It labels the journal, so an undo removes it."""

    item: Pass
    # Where in the journal it began. The rewrites of one run of a graph pass share that.
    start: int
    added: Sequence[Node]
    removed: Sequence[Node]
    # The nodes that stay, and read something else or have been edited.
    changed: Sequence[Node]
    unverified: str | None
    caveats: Caveats


@dataclass
class Attempt:
    """What a pass had done when it was refused. The graph has been put back since; this can bring it about again."""

    # The nodes that the error is about.
    nodes: Sequence[Node] = ()
    # The journal's entries at that moment, and where in them the pass began.
    history: Sequence[Edit[Any, Any]] = ()
    start: int = 0
    # Whether a rule failed at one match, so that its earlier rewrites are not to blame.
    is_of_one_match: bool = False
    # A rule's replacement is checked beside its match. This puts it in the match's place.
    splice: Callable[[], object] | None = None
    # For a change of values: the result that differs, and the inputs that showed it.
    result: str = ""
    inputs: Mapping[str, Feed] = field(default_factory=dict)
    # The assumptions that rule those inputs out, if they are empty or not finite.
    assume: Sequence[str] = ()


def attempt_of(error: PassError) -> Attempt:
    """The record that an error carries. Each caller on the error's way out adds what it knows."""
    attempt: Attempt = error.attempt or Attempt()
    error.attempt = attempt
    return attempt


class Undone(NamedTuple):
    """A failure after which the run went on. Made again at `start` in the journal, `edits` lead to its moment."""

    error: PassError
    start: int
    edits: Sequence[Edit[Any, Any]]

    @staticmethod
    def of_pass(error: PassError) -> Undone:
        """For an error that has left the frame of its pass."""
        attempt = attempt_of(error)
        return Undone(error, attempt.start, attempt.history[attempt.start :])


@dataclass
class InFunction:
    """A run inside a function, whose body has a journal of its own. Made again, `history` repeats that run."""

    body: Graph
    history: Sequence[Edit[Any, Any]] = ()
    # These have the last word on its rewrites, since it is the calls that decide.
    reports: Sequence[PassReport] = ()
    # What has stopped the run there.
    error: PassError | None = None


def list_for_review(graph: Graph, record: Applied | Undone | InFunction) -> None:
    """Label the journal with a record, if the run is being reviewed."""
    journal = journal_of(graph)
    if journal.lists_rewrites:
        journal.label(record)


@contextmanager
def running_in_function(graph: Graph, body: Graph) -> Iterator[InFunction]:
    """Passes run on `body` in the block. If the run on `graph` is being reviewed, they are listed, and then undone."""
    record = InFunction(body)
    if not journal_of(graph).lists_rewrites:
        yield record
        return
    list_for_review(graph, record)
    journal = journal_of(body)
    journal.lists_rewrites = True
    with journal.trying():
        try:
            yield record
        except PassError as error:
            record.error = error
            raise
        record.history = list(journal.entries)


@dataclass
class Trace:
    """Passes that run on their own, as under `explain`, have an empty one."""

    reliance: Reliance | None = None
    # Whether each step is marked in the journal, so that a difference in the whole model can be traced to it.
    marks_steps: bool = False
    # Steps that the whole-model check has undone. A site of None bars the whole pass.
    barred: set[tuple[Pass, str | None]] = field(default_factory=set)

    def record(self, graph: Graph, step: Step) -> None:
        """Note that a step ends here."""
        if self.marks_steps:
            journal_of(graph).label(step)

    def bars(self, item: Pass, site: str | None = None) -> bool:
        """Whether the pass may not rewrite this site, or any."""
        return bool(self.barred) and ((item, site) in self.barred or (item, None) in self.barred)

    def watch(self, graph: Graph) -> dict[Value, bool]:
        """Start collecting the values whose types a pass asks about, if it could matter. `unwatch` ends that."""
        asked: dict[Value, bool] = {}
        if self.reliance is not None and (self.reliance.own or self.reliance.has_preconditions):
            state_of(graph).types.inference_context.collect_asked(asked)
        return asked

    def unwatch(self, graph: Graph) -> None:
        """Stop collecting."""
        state_of(graph).types.inference_context.collect_asked(None)

    def preconditions(self, asked: Mapping[Value, bool], verdicts: Iterable[Verdict]) -> list[str]:
        """What a step relies on, given what its pass has asked about, and what its checks have drawn."""
        if self.reliance is None or not self.reliance.has_preconditions:
            return []
        looks = {value: Look.SIZES if saw_sizes else Look.RANK for value, saw_sizes in asked.items()}
        for verdict in verdicts:
            looks |= dict.fromkeys(verdict.leaves, Look.SIZES)
        return self.reliance.preconditions(looks)

    def hand_on(self, pairs: Iterable[tuple[Value, Value]], new_nodes: Container[Node]) -> None:
        """Each new value inherits what is known of an old one, and with that its premises."""
        if self.reliance is not None and self.reliance.has_preconditions:
            for old, new in pairs:
                if new.producer in new_nodes and not new.is_const:
                    self.reliance.hand_on(old, new)
