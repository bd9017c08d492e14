"""Runs a pipeline's tasks under the user's premises, and checks the whole model around each stretch of them."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gerewrite.analysis import assumptions
from gerewrite.analysis.samples import fitted
from gerewrite.editing.preconditions import Preconditions
from gerewrite.editing.stale import correct_stated_shapes, tell_sizes_apart
from gerewrite.errors import PassError, UsageError
from gerewrite.ir.graph import Graph
from gerewrite.rewrite.pass_frame import UNCHECKED, Settings
from gerewrite.rewrite.records import Step, Trace, attempt_of
from gerewrite.rewrite.report import ModelCheck

if TYPE_CHECKING:
    from gerewrite.run.model_check import StretchCheck

# After this many differences in one stretch, none of its passes may rewrite anything.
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
    """Groups tasks into stretches that claim to keep values, and checks the whole model around each.

    `outcomes` has what the check of each stretch has found.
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
            stretch = list(group)
            if may_change:
                # What the model enforces may change with each of them.
                for task in stretch:
                    with self._under_preconditions():
                        task.run()
            elif any(task.effect is Effect.KEEPS_VALUES for task in stretch):
                with self._under_preconditions(keeps_values=True):
                    self._run_checked(stretch)
            else:
                _run_all(stretch)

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
        check = self._start_check()
        if check is None:
            _run_all(tasks)
            return
        self._settings.trace.marks_steps = True
        with self._graph.state.journal.keeping() as start:
            undone = self._run_until_equal(tasks, check, start)
        for step, error in undone:
            self._records.note_undone(step, error)
        assert check.outcome is not None
        self.outcomes.append(check.outcome)

    def _start_check(self) -> StretchCheck | None:
        """The check for the stretch that starts now, unless it cannot run."""
        settings = self._settings
        if not settings.checks_whole_model or not (settings.checks.verify or self._samples):
            self.outcomes.append(ModelCheck("not run", UNCHECKED))
            return None
        from gerewrite.run.model_check import StretchCheck

        try:
            samples = [fitted(sample, self._graph) for sample in self._samples]
        except UsageError as error:
            self.outcomes.append(ModelCheck("unverified", f"the model's inputs have been changed; {error}"))
            return None
        check = StretchCheck(self._graph, settings, samples, self._preconditions.assumed, self._records.announce)
        if check.outcome is not None:
            self.outcomes.append(check.outcome)
            return None
        return check

    def _run_until_equal(self, tasks: Sequence[Task], check: StretchCheck, start: int) -> list[tuple[Step, PassError]]:
        """Run the stretch again for as long as it changes the model, each time without the step to blame."""
        journal = self._graph.state.journal
        trace = self._settings.trace
        restore_records = self._records.checkpoint()
        undone: list[tuple[Step, PassError]] = []
        while True:
            starts = []
            for task in tasks:
                starts.append(len(journal.entries))
                task.run()
            steps = [(end, label) for end, label in journal.labels(start) if isinstance(label, Step)]
            if (finding := check.compare([step for _, step in steps])) is None:
                return undone
            culprit = check.culprit(steps, finding)
            if not self._settings.skip_errors:
                history = list(journal.entries)
                journal.rollback(max(each for each in starts if each < culprit.position))
                error = check.error(culprit)
                attempt_of(error).history = history
                raise error
            journal.rollback(start)
            restore_records()
            undone.append((culprit.step, check.error(culprit)))
            was_misled = check.mark_refuted_unknown(finding)
            item = culprit.step.item
            site = culprit.step.site
            offences = sum(step.item is item for step, _ in undone)
            if len(undone) >= _MAX_ATTEMPTS:
                trace.barred.update((step.item, None) for _, step in steps)
            elif offences > 2 and not was_misled:
                # A rule that is wrong at a third site is likely to be wrong at a hundred.
                trace.barred.add((item, None))
            elif site is not None or not was_misled:
                trace.barred.add((item, site))


def _run_all(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task.run()


def overall(outcomes: Sequence[ModelCheck], changing: Sequence[str]) -> ModelCheck:
    """One answer for all the stretches. `changing` names the passes that have changed values, as they may."""
    ranks = ("unverified", "not run", "equal")
    least_sure = min(
        outcomes,
        key=lambda outcome: (ranks.index(outcome.verdict), -outcome.samples - outcome.drawn),
        default=ModelCheck("not run", "no pass that claims to preserve values has run"),
    )
    if not changing:
        return least_sure
    detail = f"{', '.join(changing)} does not claim to preserve values"
    if outcomes and least_sure.verdict == "equal":
        detail += "; the other rewrites have left the whole model equal"
    return ModelCheck("not run", detail)
