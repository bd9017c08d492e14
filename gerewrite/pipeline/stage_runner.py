"""Takes a graph through the stages: their own work, their passes, and their dumps."""

from __future__ import annotations

import copy
import functools
import itertools
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gerewrite.analysis.stale import correct_stated_shapes
from gerewrite.errors import GerewriteWarning, PassError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Role
from gerewrite.pipeline import pass_order
from gerewrite.pipeline.dump_options import Dumper
from gerewrite.pipeline.plugins import Hooked
from gerewrite.pipeline.stages import TABLE, Stage
from gerewrite.pipeline.supervisor import Effect, Overseer, Task, overall
from gerewrite.planning import streams, tensors
from gerewrite.rewrite.checked_edit import Settings
from gerewrite.rewrite.driver import run_rules
from gerewrite.rewrite.graph_pass_runner import run_graph_pass
from gerewrite.rewrite.passes import STREAM_STAGE, Context, GraphPass, Pass
from gerewrite.rewrite.records import Step
from gerewrite.rewrite.report import PassReport, Report
from gerewrite.rewrite.rules import Rule
from gerewrite.verify import runtimes
from gerewrite.verify.process import WORKER

# Errors of one pass that are shown as warnings. The report has them all.
_SHOWN = 3
# The passes of a portable stage are repeated until none applies, but no more often than this.
MAX_ROUNDS = 30
# Is told the share of the run that is done, and what is running now.
Progress = Callable[[float, str], None]


class Work(NamedTuple):
    """What a stage does besides its passes. `run` returns something true if it gives the passes more to do."""

    run: Callable[[Graph], object]
    # False for what the user has asked to change about the model's inputs or outputs.
    keeps_signature: bool = True


class Pipeline:
    """One run of `scheduled`, which is in running order.

    With `work`, which maps stages to what they do besides passes, it goes through every stage that runs here.
    Without, it visits the hooks, the stages of its passes, and the first and the last marker.
    """

    def __init__(
        self,
        graph: Graph,
        scheduled: Sequence[Hooked],
        settings: Settings,
        dumper: Dumper | None = None,
        work: Mapping[str, Work] | None = None,
        progress: Progress | None = None,
        prepare: Callable[[Graph], None] | None = None,
    ) -> None:
        self._prepare = prepare
        self._graph = graph
        self._scheduled = scheduled
        self._settings = settings
        self._dumper = dumper
        self._work = work
        self._progress = progress
        self._entries: dict[tuple[Pass, str], PassReport] = {}
        # Counts the changes to the graph; and for each pass, that count when it last had nothing left to do.
        self._clock = 0
        self._finished: dict[Pass, int] = {}

    def run(self) -> Report:
        """Run, and report."""
        graph, keys = self._graph, {each.stage for each in self._scheduled}
        for each in self._scheduled:
            each.item.require_dialect(graph)
        stages = [
            stage
            for stage in TABLE
            if stage.runs
            and (
                self._work is not None
                or stage.kind == "hook"
                or stage.key in keys
                or stage.name in ("PreRunBegin", "Build")
            )
        ]
        # The passes start from the opset and the shapes that were asked for, and so do the checks.
        begun = 1 + next(position for position, stage in enumerate(stages) if stage.name == "PreRunBegin")
        tasks = [self._tasks(stages, position) for position in range(len(stages))]
        if self._settings.verify:
            WORKER.start()
        requests = WORKER.requests
        with bulk_work():
            before = _operators(graph)
            for task in itertools.chain.from_iterable(tasks[:begun]):
                task.run()
            overseer = Overseer(graph, self._settings, self)
            overseer.run(list(itertools.chain.from_iterable(tasks[begun:])))
            if any(entry.applied for entry in self._entries.values()):
                correct_stated_shapes(graph)
            after = _operators(graph)
        entries = list(self._entries.values())
        changing = dict.fromkeys(entry.name for entry in entries if entry.applied and entry.preserves != "values")
        report = Report(
            passes=entries,
            ops_before=before,
            ops_after=after,
            dumps=self._dumper.written if self._dumper else [],
            assumptions=list(dict.fromkeys(sentence for entry in entries for sentence in entry.assumptions)),
            model_check=overall(overseer.outcomes, list(changing)),
            runtime=runtimes.description() if self._settings.verify or WORKER.requests > requests else "none",
        )
        _warn(report, has_samples=bool(self._settings.samples))
        return report

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets the reports and removes the dumps from now on."""
        entries, clock, finished = copy.deepcopy(list(self._entries.values())), self._clock, dict(self._finished)
        keys, dumps = list(self._entries), self._dumper.written if self._dumper else []
        count = len(dumps)

        def restore() -> None:
            self._entries = dict(zip(keys, copy.deepcopy(entries), strict=True))
            self._clock, self._finished = clock, dict(finished)
            while len(dumps) > count:
                Path(dumps.pop()).unlink(missing_ok=True)

        return restore

    def note_undone(self, step: Step, error: PassError) -> None:
        """Enter a step that the whole-model check has undone."""
        entry = self._entries[step.item, step.stage]
        entry.undone += 1
        entry.matched = max(entry.matched, entry.applied + entry.undone)
        entry.errors.append(str(error))

    def _tasks(self, stages: Sequence[Stage], position: int) -> list[Task]:
        """All that one stage does."""
        stage, tasks = stages[position], []
        if self._progress:
            tasks.append(Task(functools.partial(self._progress, position / len(stages), stage.key)))
        if stage.key == STREAM_STAGE:
            if "Before" in stage.name:
                tasks.append(Task(functools.partial(self._run_stream_passes, stage, stages[position + 1])))
            return tasks
        if stage.name == "PreRunBegin" and self._prepare:
            tasks.append(Task(functools.partial(self._prepare, self._graph)))
        if self._work and (work := self._work.get(stage.key)):
            effect = Effect.NONE if work.keeps_signature else Effect.MAY_CHANGE
            tasks.append(Task(functools.partial(self._do_work, work), effect))
        context, groups = Context(self._graph, stage.key, self._settings.options), self._groups(stage)
        if stage.kind == "hook":
            tasks += [Task(functools.partial(self._run_group, group, context), _effect([group])) for group in groups]
        elif groups:
            tasks.append(Task(functools.partial(self._run_to_fixpoint, stage, groups, context), _effect(groups)))
        return [*tasks, Task(functools.partial(self._dump, stage))]

    def _do_work(self, work: Work) -> None:
        if work.run(self._graph):
            self._clock += 1

    def _run_to_fixpoint(self, stage: Stage, groups: Sequence[Sequence[Hooked]], context: Context) -> None:
        for _ in range(MAX_ROUNDS):
            started = self._clock
            for group in groups:
                if any(self._finished.get(each.item) != self._clock for each in group):
                    self._run_group(group, context)
            if started == self._clock:
                return
        warnings.warn(f"the passes of {stage.name} had not settled after {MAX_ROUNDS} rounds", GerewriteWarning, 4)

    def _run_stream_passes(self, before: Stage, after: Stage) -> None:
        """Assign streams by GE's rules, and let the passes change them. A graph on one stream need not say so."""
        graph, options, groups = self._graph, self._settings.options, self._groups(before)
        if not groups and self._work is None:
            return
        assigned, is_single = streams.streams_of(graph, options), streams.is_single_stream(options)
        journal, clock = graph.state.journal, self._clock
        with journal as mark:
            if groups or is_single or max(assigned.values(), default=0) > 0:
                streams.store(graph, assigned)
            context = Context(graph, STREAM_STAGE, options, assigned)
            for group in () if is_single else groups:
                self._dump(before, group[0].item.name)
                try:
                    self._run_group(group, context)
                finally:
                    self._dump(after, group[0].item.name)
            if self._clock != clock:
                streams.store(graph, streams.without_gaps({node: context.get_stream_id(node) for node in assigned}))
            elif (
                self._work is None
                or tensors.is_compiled(graph)
                or (max(assigned.values(), default=0) <= 0 and not is_single)
            ):
                journal.rollback(mark)

    def _dump(self, stage: Stage, pass_name: str = "") -> None:
        if self._dumper:
            self._dumper.after(stage, self._graph, pass_name)

    def _groups(self, stage: Stage) -> list[list[Hooked]]:
        """Neighbouring rules run together, unless a constraint says that one comes after another."""
        found: list[list[Hooked]] = []
        for each in self._scheduled:
            if each.stage != stage.key:
                continue
            group = found[-1] if found else []
            fits = (
                isinstance(other.item, Rule)
                and not other.item.driver
                and other.item is not each.item
                and not pass_order.must_precede(other, each)
                for other in group
            )
            if group and isinstance(each.item, Rule) and not each.item.driver and all(fits):
                group.append(each)
            else:
                found.append([each])
        return found

    def _run_group(self, group: Sequence[Hooked], context: Context) -> None:
        """Run one graph pass, or some rules to their common fixpoint."""
        graph, settings = self._graph, self._settings
        entries = [PassReport(each.item.name, each.stage, preserves=each.item.preserves) for each in group]
        notes, started = graph.state.notes, time.perf_counter()
        notes.clear()
        if isinstance(item := group[0].item, GraphPass):
            run_graph_pass(graph, item, context, settings, entries[0])
            entries[0].seconds = time.perf_counter() - started
        else:
            rules = [
                (each.item, entry) for each, entry in zip(group, entries, strict=True) if isinstance(each.item, Rule)
            ]
            run_rules(graph, rules, context, settings)
        next((entry for entry in entries if entry.applied), entries[0]).notes.extend(notes)
        self._clock += any(entry.applied for entry in entries)
        for each, entry in zip(group, entries, strict=True):
            self._finished[each.item] = self._clock
            if (earlier := self._entries.setdefault((each.item, each.stage), entry)) is not entry:
                earlier.extend(entry)


def _effect(groups: Sequence[Sequence[Hooked]]) -> Effect:
    keeps_values = all(each.item.preserves == "values" for group in groups for each in group)
    return Effect.KEEPS_VALUES if keeps_values else Effect.MAY_CHANGE


def _warn(report: Report, *, has_samples: bool) -> None:
    messages = []
    for entry in report.passes:
        messages += entry.errors[:_SHOWN]
        if len(entry.errors) > _SHOWN:
            messages.append(f"pass {entry.name!r}: {len(entry.errors) - _SHOWN} more rewrites were undone")
        messages += entry.notes
    if has_samples and report.model_check.verdict != "equal":
        messages.append(f"the whole model was not compared on the samples: {report.model_check.detail}")
    for message in messages:
        warnings.warn(message, GerewriteWarning, 4)


def _operators(graph: Graph) -> dict[str, int]:
    counts = Counter(node.type for each in graph.graphs() for node in each.members if node.role is Role.OP)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
