"""Goes through the journal of a run again, to list each rewrite with its verdict, and to draw it as it was made.

That leaves the run itself alone, so it does just what it would without a page.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gerewrite.analysis.changes import Changes
from gerewrite.errors import PassError
from gerewrite.ir import events, order
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of
from gerewrite.ir.node import Node
from gerewrite.rewrite.records import Applied, InFunction, Undone, attempt_of
from gerewrite.viewer.data import NodeData, VerdictWord
from gerewrite.viewer.review import restore_failure, splice_refused, verdict_of
from gerewrite.viewer.steps import StepGraph
from gerewrite.viewer.tables import Tables
from gerewrite.viewer.titles import main_node, title_of

# The nodes that a rewrite has added, removed and changed.
_Sides = tuple[Sequence[Node], Sequence[Node], Sequence[Node]]
_GoTo = Callable[[int], None]

_NO_PASS = "No pass has made this edit. It is the work of an option, such as --opset or --dtype, or of a stage."
_UNDONE_WITH = "It was undone together with the rewrite at fault."


@dataclass
class Step:
    """One rewrite. `start` is where in the journal it began."""

    graph: StepGraph
    title: str
    main: Node | None
    start: int
    rule: str = ""
    verdict: VerdictWord | None = None
    why: str = _NO_PASS
    caveats: Sequence[str] = ()
    # The failure that it is blamed for.
    error: PassError | None = None
    # The function that it is in.
    function: str | None = None

    def has_removed(self, node: Node) -> bool:
        """Whether it has removed one of its nodes for good."""
        return self.verdict != "undone" and self.graph.nodes[self.graph.members[node]].get("status") == "removed"


class Replay:
    """Of the journal of one graph, which must still be open."""

    def __init__(self, graph: Graph, tables: Tables) -> None:
        self._journal = journal_of(graph)
        self._tables = tables

    def steps(self, refusal: PassError | None = None) -> list[Step]:
        """All that the run has done. With a `refusal`, the journal must end at its moment."""
        if refusal is None:
            return self._between(0, len(self._journal.entries))
        steps = self._between(0, self._start_of_failure(refusal))
        failed = self._failed_edits(refusal)
        _blame(failed or _made_by_culprits(steps, refusal), refusal, "refused")
        return [*steps, *failed]

    def _between(self, first: int, last: int) -> list[Step]:
        journal = self._journal
        end = len(journal.entries)
        labels = [(at, each) for at, each in journal.labels(first) if isinstance(each, Applied | Undone | InFunction)]
        steps: list[Step] = []
        with journal.travelling() as go_to:
            done = first
            for _, group in itertools.groupby(labels, _run_of):
                positions, records = zip(*group, strict=True)
                if positions[0] > last:
                    break
                start = records[0].start if isinstance(records[0], Applied) else positions[0]
                steps += self._without_a_pass(done, start, go_to)
                done = positions[-1]
                steps += self._of_records(records, start, done, go_to)
            steps += self._without_a_pass(done, last, go_to)
            go_to(end)
        return steps

    def _of_records(self, records: Sequence[object], start: int, end: int, go_to: _GoTo) -> list[Step]:
        match records[0]:
            case InFunction() as inside:
                return _in_function(inside, self._tables)
            case Undone() as undone:
                go_to(undone.start)
                return self._undone(undone)
        applied = [each for each in records if isinstance(each, Applied)]
        steps = self._draw([(each.added, each.removed, each.changed) for each in applied], start, end, go_to)
        for step, each in zip(steps, applied, strict=True):
            step.rule = each.item.name
            step.verdict, step.why = verdict_of(each)
            step.caveats = [f"relies on: {sentence}" for sentence in each.caveats.assumptions]
        return steps

    def _without_a_pass(self, start: int, end: int, go_to: _GoTo) -> list[Step]:
        if start >= end:
            return []
        go_to(end)
        steps = self._draw(self._pieces(start), start, end, go_to)
        # A stage also notes things in private attributes.
        return [step for step in steps if any(map(_is_visible_change, step.graph.nodes))]

    def _undone(self, undone: Undone) -> list[Step]:
        error = undone.error
        with self._journal.trying():
            self._journal.redo(undone.edits)
            splice_refused(error)
            steps = self._failed_edits(error)
            if not steps:
                made = self._between(attempt_of(error).start, len(self._journal.entries))
                steps = _made_by_culprits(made, error)
            _blame(steps, error, "undone")
        return steps

    def _start_of_failure(self, error: PassError) -> int:
        """Where the last rewrite that passed its checks has ended, or else where the pass began."""
        start = attempt_of(error).start
        return max((end for end, each in self._journal.labels(start) if isinstance(each, Applied)), default=start)

    def _failed_edits(self, error: PassError) -> list[Step]:
        """What a pass had done since then. There is nothing if rules had finished, and then failed as a whole."""
        attempt = attempt_of(error)
        start, end = self._start_of_failure(error), len(self._journal.entries)
        pieces = self._pieces(start, attempt.nodes, as_one=attempt.is_of_one_match)
        if not pieces and not attempt.is_of_one_match and start > attempt.start:
            return []
        with self._journal.travelling() as go_to:
            steps = self._draw(pieces or [((), (), attempt.nodes)], start, end, go_to)
        for step in steps:
            step.rule = error.pass_name
        if not pieces:
            steps[0].title = "stopped before it had replaced anything"
            for data in steps[0].graph.nodes:
                data.pop("status", None)
        return steps

    def _pieces(self, start: int, others: Iterable[Node] = (), *, as_one: bool = False) -> list[_Sides]:
        """The edits since `start`, in groups. Those that only update types or names are left out, but for `others`."""
        changes = Changes(self._journal.edits(start))
        edited = {*changes.added, *changes.removed, *changes.rewired, *changes.altered, *others}
        pieces = [piece for piece in changes.pieces() if not edited.isdisjoint(piece)]
        if as_one and pieces:
            pieces = [[node for piece in pieces for node in piece]]
        return [changes.sides_of(piece) for piece in pieces]

    def _draw(self, pieces: Sequence[_Sides], start: int, end: int, go_to: _GoTo) -> list[Step]:
        if not pieces:
            return []
        go_to(end)
        altered = {edit.subject for edit in self._journal.edits(start) if isinstance(edit, events.SetAttrs)}
        go_to(start)
        drafts = []
        for added, removed, changed in pieces:
            # That a node now reads a new one in the place of an old one is no change of its own.
            leaving = set(removed)
            stayed = [node for node in dict.fromkeys(changed) if not node.is_removed and node not in leaving]
            stayed = [node for node in stayed if node in altered] if added or removed else stayed
            # A graph pass may have built a node, and removed it with its graph.
            gone = _in_order(node for node in removed if not node.is_removed)
            drafts.append((StepGraph(gone, stayed, self._tables), added, gone, stayed))
        go_to(end)
        steps = []
        for graph, added, gone, stayed in drafts:
            made = _in_order(node for node in added if not node.is_removed)
            graph.finish(made)
            main = main_node(made or gone or stayed) if graph.members else None
            steps.append(Step(graph, title_of(gone, made, stayed), main, start))
        return steps


def _run_of(label: tuple[int, object]) -> tuple[str, int]:
    """The rewrites of one run of a graph pass share their start, and are drawn together. Other labels stand alone."""
    position, record = label
    return ("starts at", record.start) if isinstance(record, Applied) else ("stands at", position)


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    """Each after those among them that it reads."""
    wanted = dict.fromkeys(nodes)
    sources = {node: [each for each in order.predecessors(node) if each in wanted] for node in wanted}
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError:
        return list(wanted)


def _is_visible_change(data: NodeData) -> bool:
    return data.get("status") in ("added", "removed") or bool(data.get("changes"))


def _in_function(inside: InFunction, tables: Tables) -> list[Step]:
    journal = journal_of(inside.body)
    with journal.keeping():
        if inside.error is None:
            journal.redo(inside.history)
        else:
            restore_failure(inside.body, inside.error)
        steps = Replay(inside.body, tables).steps(inside.error)
    reports = {report.name: report for report in inside.reports}
    for step in steps:
        step.function = inside.body.name
        if step.verdict == "undone" or (report := reports.get(step.rule)) is None:
            continue
        if not report.applied:
            step.verdict, step.why = "undone", report.errors[-1]
        elif report.reasons:
            step.verdict, step.why = "unverified", next(iter(report.reasons))
        elif step.verdict == "unverified":
            step.verdict, step.why = "verified", "The new body was compared with the old one at every call."
    return steps


def _made_by_culprits(steps: Iterable[Step], error: PassError) -> list[Step]:
    """The rewrites that went with rules which have failed as a whole."""
    names = {error.pass_name, *(rule.name for rule in getattr(error, "rules", ()))}
    start = attempt_of(error).start
    return [step for step in steps if step.start >= start and step.rule in names and step.verdict != "undone"]


def _blame(suspects: Sequence[Step], error: PassError, verdict: VerdictWord) -> None:
    """All are undone, and one gets the error."""
    if not suspects:
        return
    for step in suspects:
        step.verdict, step.why, step.caveats = "undone", _UNDONE_WITH, ()
    nodes = attempt_of(error).nodes
    owners = {node: step for step in suspects for node in step.graph.members}
    culprit = _nearest(owners, nodes) or suspects[-1]
    culprit.verdict, culprit.why, culprit.error = verdict, "", error
    is_certain = len(suspects) == 1 or len({id(owners[node]) for node in nodes if node in owners}) == 1
    if not is_certain:
        culprit.why = (
            f"The error does not say which of the pass's {len(suspects):,} edits is at fault. This is a guess."
        )


def _nearest(owners: Mapping[Node, Step], nodes: Iterable[Node]) -> Step | None:
    """The step that touched one of the nodes, or else the nearest node before them."""
    queue = deque(nodes)
    seen = set(queue)
    while queue:
        node = queue.popleft()
        if node in owners:
            return owners[node]
        queue.extend(before for before in order.predecessors(node) if before not in seen)
        seen.update(order.predecessors(node))
    return None
