"""Runs a pipeline's tasks under the user's assumptions, and compares the whole model around them.

A rewrite is checked at the shapes that inference gives its inputs, so one that acts on a wrong inference passes its
own check. The comparison of the whole model does not rely on inference. If it finds a difference, the journal is
bisected for the rewrite to blame.
"""

from __future__ import annotations

import bisect
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from gerewrite import verify
from gerewrite.analysis import assumptions
from gerewrite.analysis.samples import fitted
from gerewrite.editing.preconditions import Preconditions
from gerewrite.editing.stale import correct_stated_shapes, tell_sizes_apart
from gerewrite.errors import ModelCheckError, PassError, UsageError
from gerewrite.ir import type_state
from gerewrite.ir.clone import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of
from gerewrite.rewrite.pass_frame import Settings, listed
from gerewrite.rewrite.records import Attempt, Step, Trace, Undone, attempt_of, list_for_review
from gerewrite.rewrite.report import UNCHECKED, ModelCheck
from gerewrite.verify.checks import CheckSettings

# After this many differences in one comparison, none of its passes may rewrite anything.
_MAX_ATTEMPTS = 12


class Effect(enum.Enum):
    """What a task may do to the model's results."""

    # It runs no pass, and changes no result: a dump, or restating types.
    NONE = enum.auto()
    KEEPS_VALUES = enum.auto()
    # A pass with a weaker claim, or a change of the inputs or the outputs that the user has asked for.
    MAY_CHANGE = enum.auto()


class Task(NamedTuple):
    """One piece of a pipeline. It can be run again after an undo."""

    run: Callable[[], None]
    effect: Effect = Effect.NONE


class Records(Protocol):
    """What a pipeline keeps besides the graph."""

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the records back as they are now."""

    def note_undone(self, step: Step, error: PassError) -> None:
        """Enter a step that the whole-model check has undone."""

    def rewrites(self) -> int:
        """How many the passes have made so far."""

    def announce(self, activity: str) -> None:
        """Show what is running now, since it may take long."""


class Supervisor:
    """Compares the whole model before and after consecutive tasks that claim to keep values.

    `outcomes` has what each such comparison has found.
    """

    def __init__(self, graph: Graph, settings: Settings, records: Records) -> None:
        self.outcomes: list[ModelCheck] = []
        self._graph = graph
        self._settings = settings
        self._records = records
        self._samples = [fitted(sample, graph) for sample in settings.checks.samples]
        self._preconditions = Preconditions(graph, settings.checks.assume, self._samples)
        self._are_preconditions_outdated = False

    def run(self, tasks: Sequence[Task]) -> None:
        """Run them in order."""
        for may_change, group in itertools.groupby(tasks, lambda task: task.effect is Effect.MAY_CHANGE):
            consecutive = list(group)
            if may_change:
                # What the model enforces may change with each of them.
                for task in consecutive:
                    with self._under_preconditions():
                        task.run()
            elif any(task.effect is Effect.KEEPS_VALUES for task in consecutive):
                with self._under_preconditions(keeps_values=True):
                    self._run_checked(consecutive)
            else:
                _run_all(consecutive)

    @contextmanager
    def _under_preconditions(self, *, keeps_values: bool = False) -> Iterator[None]:
        graph = self._graph
        earlier = self._records.rewrites()
        if self._are_preconditions_outdated:
            self._preconditions = Preconditions(graph, assumptions.still_about(graph, self._settings.checks.assume))
        self._are_preconditions_outdated = True
        try:
            with self._preconditions.in_force() as reliance:
                self._settings.trace = Trace(reliance)
                yield
                if self._records.rewrites():
                    correct_stated_shapes(graph)
                if keeps_values and self._records.rewrites() > earlier:
                    tell_sizes_apart(graph)
        finally:
            self._settings.trace = Trace()

    def _run_checked(self, tasks: Sequence[Task]) -> None:
        checks = self._checks()
        if isinstance(checks, ModelCheck):
            self.outcomes.append(checks)
            _run_all(tasks)
            return
        self._settings.trace.marks_steps = True
        method = verify.Method(assumed=self._preconditions.assumed, announce=self._records.announce)
        with journal_of(self._graph).keeping() as start:
            undone = self._run_until_equal(tasks, _ModelComparison(self._graph, checks, method), start)
        for step, record in undone:
            self._records.note_undone(step, record.error)
            list_for_review(self._graph, record)

    def _checks(self) -> CheckSettings | ModelCheck:
        """Those for the model as it is now, or why it is not compared."""
        checks = self._settings.checks
        if not self._settings.checks_whole_model or not (checks.verify or self._samples):
            return ModelCheck("not run", UNCHECKED)
        try:
            return dataclasses.replace(checks, samples=[fitted(sample, self._graph) for sample in self._samples])
        except UsageError as error:
            return ModelCheck("unverified", f"the model's inputs have been changed; {error}")

    def _run_until_equal(
        self, tasks: Sequence[Task], comparison: _ModelComparison, start: int
    ) -> list[tuple[Step, Undone]]:
        """Run the tasks again for as long as they change the model's results, each time without the step to blame."""
        journal = journal_of(self._graph)
        trace = self._settings.trace
        restore_records = self._records.checkpoint()
        undone: list[tuple[Step, Undone]] = []
        while True:
            starts = []
            for task in tasks:
                starts.append(len(journal.entries))
                task.run()
            steps = {end: label for end, label in journal.labels(start) if isinstance(label, Step)}
            found = comparison.after(steps)
            if isinstance(found, ModelCheck):
                self.outcomes.append(found)
                return undone
            end, verdict = comparison.culprit(steps, found)
            history = list(journal.entries)
            task_start = max(each for each in starts if each < end)
            journal.rollback(start if self._settings.skip_errors else task_start)
            error = self._error(steps[end], verdict)
            attempt = attempt_of(error)
            attempt.start = task_start
            if not self._settings.skip_errors:
                attempt.history = history
                raise error
            restore_records()
            undone.append((steps[end], Undone(error, start, history[start:])))
            # Later passes treat a shape as unknown if these inputs show that inference has it wrong.
            refuted = verify.refuted_by(self._graph, found.named_inputs)
            type_state.mark_unknown(refuted)
            was_misled = bool(refuted)
            item, _, site, _ = steps[end]
            offences = sum(step.item is item for step, _ in undone)
            if len(undone) >= _MAX_ATTEMPTS:
                trace.barred.update((step.item, None) for step in steps.values())
            elif offences > 2 and not was_misled:
                # A rule that is wrong at a third site is likely to be wrong at a hundred.
                trace.barred.add((item, None))
            elif site is not None or not was_misled:
                trace.barred.add((item, site))

    def _error(self, step: Step, verdict: verify.Verdict) -> PassError:
        """Ask once the step has been undone, so that its nodes have their own names again."""
        item, _, site, nodes = step
        inputs = verdict.named_inputs
        defined = f" ({item.site})" if item.site else ""
        replay = "" if verdict.sample else self._settings.failure_files.save_model_inputs(item.name, inputs)
        error = ModelCheckError(
            f"pass {item.name!r}{defined} changed the results of the whole model at {listed(nodes)}, and was undone: "
            f"{verdict.different}{replay}",
            item.name,
        )
        error.evidence = verdict
        error.attempt = Attempt(nodes, is_of_one_match=site is not None, result=verdict.tensor or "", inputs=inputs)
        return error


class _ModelComparison:
    """Of a graph with a copy of it as it is now. Steps are given by where they end in the journal."""

    def __init__(self, graph: Graph, checks: CheckSettings, method: verify.Method) -> None:
        self._graph = graph
        self._original = clone(graph)
        self._checks = checks
        self._method = method

    def after(self, steps: Mapping[int, Step]) -> verify.Verdict | ModelCheck:
        """A difference, or else what to report."""
        if not steps and not self._checks.samples:
            return ModelCheck("equal", "no rewrite has changed it", share=1.0)
        tolerance = max((step.item.tolerance for step in steps.values()), default=0.0)
        self._method = dataclasses.replace(self._method, tolerance=tolerance)
        checks = self._checks if steps else dataclasses.replace(self._checks, verify=False)
        verdict = verify.check_model(self._original, self._graph, checks, self._method)
        if not verdict.different:
            return ModelCheck.of(verdict)
        # With no step to blame, it is the runtime that does not repeat itself.
        return verdict if steps else ModelCheck("unverified", verdict.different)

    def culprit(self, steps: Mapping[int, Step], difference: verify.Verdict) -> tuple[int, verify.Verdict]:
        """The end of the first step after which the difference shows, and how. The graph is left there."""
        ends = list(steps)
        verdicts = {ends[-1]: difference}
        checks = dataclasses.replace(self._checks, samples=())
        method = dataclasses.replace(self._method, replay=difference)
        with journal_of(self._graph).travelling() as go_to:

            def differs(end: int) -> bool:
                go_to(end)
                verdicts[end] = verify.check_model(self._original, self._graph, checks, method)
                return verdicts[end].different is not None

            end = ends[bisect.bisect_left(ends[:-1], True, key=differs)]
            go_to(end)
        return end, verdicts[end]


def _run_all(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task.run()
