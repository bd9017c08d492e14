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

from gerewrite.errors import GerewriteWarning, PassError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import graphs_in, journal_of, members_of, state_of
from gerewrite.ir.node import Node
from gerewrite.planning import streams, tensors
from gerewrite.plugins import pass_order
from gerewrite.plugins.registry import Hooked
from gerewrite.plugins.stages import TABLE, Stage
from gerewrite.rewrite.driver import run_rules
from gerewrite.rewrite.graph_pass_runner import run_graph_pass
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import STREAM_STAGE, Context, GraphPass, Pass, require_dialect, take_remarks
from gerewrite.rewrite.records import Step
from gerewrite.rewrite.report import NO_PASS, ModelCheck, PassReport, Report
from gerewrite.rewrite.rules import Rule
from gerewrite.run import later_hooks
from gerewrite.run.dump_options import Dumper
from gerewrite.run.supervisor import Effect, Supervisor, Task
from gerewrite.targets.lowering import Failure, Lowering
from gerewrite.verify.process import WORKER
from gerewrite.verify.runtime import runtimes

# Errors of one pass that are shown as warnings. The report has them all.
_SHOWN = 3
# The passes of a portable stage are repeated until none applies, but no more often than this.
MAX_ROUNDS = 30
# Nodes are lowered once the fusions have had their chance, and again after the last hook that may add any.
_BEFORE_CLEAN_UP = "OptimizeStage1_1"
_LAST_EDITING_HOOK = "after_origin_graph_optimize"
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
    If it `lowers`, `failures` has the nodes that the target still refuses at the end.
    """

    def __init__(
        self,
        graph: Graph,
        scheduled: Sequence[Hooked],
        settings: Settings,
        dumper: Dumper | None = None,
        work: Mapping[str, Work] | None = None,
        progress: Progress | None = None,
        prepare: Callable[[Graph], list[ModelCheck]] | None = None,
        *,
        lowers: bool = False,
    ) -> None:
        self.failures: dict[Node, Failure] = {}
        self._lowers = lowers and settings.target.is_strict
        self._prepare = prepare
        self._outcomes: list[ModelCheck] = []
        self._graph = graph
        self._scheduled = scheduled
        self._settings = settings
        self._dumper = dumper
        self._work = work
        self._progress = progress
        self._share_done = 0.0
        self._entries: dict[tuple[Pass, str], PassReport] = {}
        # How many times a stage's work or a group of passes has changed the graph.
        self._changes = 0
        # For each pass, that count when it last ended. While the count stays there, it has nothing left to do.
        self._finished: dict[Pass, int] = {}
        # For each rule that matched nothing at an early hook, where it would.
        self._advice: dict[Hooked, str] = {}

    def run(self) -> Report:
        """Run, and report."""
        graph = self._graph
        for each in self._scheduled:
            require_dialect(each.item, graph)
        stages = self._stages()
        # The passes start from the opset and the shapes that were asked for, and so do the checks.
        begun = 1 + next(position for position, stage in enumerate(stages) if stage.name == "PreRunBegin")
        tasks = [self._tasks(stages, position) for position in range(len(stages))]
        if self._settings.checks.verify:
            WORKER.start()
        requests = WORKER.requests
        with bulk_work():
            before = _operators(graph)
            for task in itertools.chain.from_iterable(tasks[:begun]):
                task.run()
            supervisor = Supervisor(graph, self._settings, self)
            supervisor.run(list(itertools.chain.from_iterable(tasks[begun:])))
            after = _operators(graph)
        for hooked, advice in self._advice.items():
            self._entries[hooked.item, hooked.stage].notes.append(advice)
        entries = list(self._entries.values())
        changing = dict.fromkeys(entry.name for entry in entries if entry.applied and entry.preserves != "values")
        report = Report(
            passes=entries,
            ops_before=before,
            ops_after=after,
            dumps=self._dumper.written if self._dumper else [],
            assumptions=list(dict.fromkeys(sentence for entry in entries for sentence in entry.assumptions)),
            model_check=_overall([*self._outcomes, *supervisor.outcomes], list(changing)),
            runtime=runtimes.description() if self._settings.checks.verify or WORKER.requests > requests else "none",
        )
        _warn(report)
        return report

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets the reports and removes the dumps from now on."""
        entries = {key: copy.deepcopy(entry) for key, entry in self._entries.items()}
        changes = self._changes
        finished = dict(self._finished)
        advice = dict(self._advice)
        dumps = self._dumper.written if self._dumper else []
        count = len(dumps)

        def restore() -> None:
            self._entries = {key: copy.deepcopy(entry) for key, entry in entries.items()}
            self._changes = changes
            self._finished = dict(finished)
            self._advice = dict(advice)
            while len(dumps) > count:
                Path(dumps.pop()).unlink(missing_ok=True)

        return restore

    def note_undone(self, step: Step, error: PassError) -> None:
        """Enter a step that the whole-model check has undone."""
        # A lowering rule has no entry until it has rewritten something.
        entry = self._entries.setdefault((step.item, step.stage), PassReport(step.item.name, step.stage))
        entry.undone += 1
        entry.matched = max(entry.matched, entry.applied + entry.undone)
        entry.errors.append(str(error))

    def rewrites(self) -> int:
        """How many the passes have made so far."""
        return sum(entry.applied for entry in self._entries.values())

    def announce(self, activity: str) -> None:
        """Show what is running now."""
        if self._progress:
            self._progress(self._share_done, activity)

    def _begin_stage(self, share_done: float, stage: Stage) -> None:
        self._share_done = share_done
        self.announce(stage.key)

    def _stages(self) -> list[Stage]:
        """The stages that this run visits."""
        stages = [stage for stage in TABLE if stage.runs]
        if self._work is not None:
            return stages
        wanted = {"PreRunBegin", "Build", *(each.stage for each in self._scheduled)}
        return [stage for stage in stages if stage.kind == "hook" or stage.key in wanted]

    def _tasks(self, stages: Sequence[Stage], position: int) -> list[Task]:
        """All that one stage does."""
        stage = stages[position]
        tasks = [Task(functools.partial(self._begin_stage, position / len(stages), stage))]
        if stage.key == STREAM_STAGE:
            if "Before" in stage.name:
                tasks.append(Task(functools.partial(self._run_stream_passes, stage, stages[position + 1])))
            return tasks
        if stage.name == "PreRunBegin" and (prepare := self._prepare):
            tasks.append(Task(lambda: self._outcomes.extend(prepare(self._graph))))
        if self._work and (work := self._work.get(stage.key)):
            effect = Effect.NONE if work.keeps_signature else Effect.MAY_CHANGE
            tasks.append(Task(functools.partial(self._do_work, work), effect))
        settings = self._settings
        context = Context(
            self._graph, stage.key, settings.options, target=settings.target, samples=settings.checks.samples
        )
        groups = self._groups(stage)
        if self._lowers and stage.key == _BEFORE_CLEAN_UP:
            tasks += self._lowering_tasks(context)
        if self._work is not None and stage.key in later_hooks.LATER_HOOKS:
            tasks.append(Task(functools.partial(self._try_idle_rules, context)))
        if stage.kind == "hook":
            tasks += [Task(functools.partial(self._run_group, group, context), _effect([group])) for group in groups]
        elif groups:
            tasks.append(Task(functools.partial(self._run_to_fixpoint, stage, groups, context), _effect(groups)))
        if self._lowers and stage.key == _LAST_EDITING_HOOK:
            tasks += self._lowering_tasks(context)
        return [*tasks, Task(functools.partial(self._dump, stage))]

    def _lowering_tasks(self, context: Context) -> list[Task]:
        """Approximations come apart, so that the whole model is compared around all that is exact."""
        tasks = [Task(functools.partial(self._lower, context), Effect.KEEPS_VALUES)]
        if self._settings.target.approximate:
            tasks.append(Task(functools.partial(self._lower, context, approximating=True), Effect.MAY_CHANGE))
        return tasks

    def _lower(self, context: Context, *, approximating: bool = False) -> None:
        lowering = Lowering(self._graph, context, self._settings, approximating=approximating)
        lowering.run()
        self.failures = lowering.failures
        for item, entry in lowering.reports.items():
            self._changes += bool(entry.applied)
            self._enter(item, entry)

    def _enter(self, item: Pass, entry: PassReport) -> None:
        if (earlier := self._entries.setdefault((item, entry.stage), entry)) is not entry:
            earlier.extend(entry)

    def _try_idle_rules(self, context: Context) -> None:
        """Note which of the rules that matched nothing at an early hook would match at this one."""
        matched = {item for (item, _), entry in self._entries.items() if entry.matched}
        run_later = {each.item for each in self._scheduled if each.stage in later_hooks.LATER_HOOKS}
        for each in filter(later_hooks.is_early_rule, self._scheduled):
            if each.item in matched or each.item in run_later or each in self._advice:
                continue
            if advice := later_hooks.advice(self._graph, each, context):
                self._advice[each] = advice

    def _do_work(self, work: Work) -> None:
        if work.run(self._graph):
            self._changes += 1

    def _run_to_fixpoint(self, stage: Stage, groups: Sequence[Sequence[Hooked]], context: Context) -> None:
        for number in range(MAX_ROUNDS):
            started = self._changes
            for group in groups:
                if any(self._finished.get(each.item) != self._changes for each in group):
                    # The sweep that finds nothing more to do can wait until the later groups have had their first turn.
                    self._run_group(group, context, sweeps_once=number == 0 and group is not groups[-1])
            if started == self._changes:
                return
        warnings.warn(f"the passes of {stage.name} had not settled after {MAX_ROUNDS} rounds", GerewriteWarning, 4)

    def _run_stream_passes(self, before: Stage, after: Stage) -> None:
        """Assign streams by GE's rules, and let the passes change them. A graph on one stream need not say so."""
        graph = self._graph
        options = self._settings.options
        groups = self._groups(before)
        is_optimizing = self._work is not None
        if not groups and not is_optimizing:
            return
        assigned = streams.streams_of(graph, options)
        is_single = streams.is_single_stream(options)
        is_worth_stating = is_single or max(assigned.values(), default=0) > 0
        changes = self._changes
        with journal_of(graph) as mark:
            if groups or is_worth_stating:
                streams.store(graph, assigned)
            context = Context(graph, STREAM_STAGE, options, assigned, self._settings.target)
            # GE runs no stream pass where one stream has been asked for.
            if not is_single:
                for group in groups:
                    self._run_between_dumps(group, context, before, after)
            if self._changes != changes:
                streams.store(graph, streams.without_gaps({node: context.get_stream_id(node) for node in assigned}))
            elif not is_optimizing or not is_worth_stating or tensors.is_compiled(graph):
                journal_of(graph).rollback(mark)

    def _run_between_dumps(self, group: Sequence[Hooked], context: Context, before: Stage, after: Stage) -> None:
        self._dump(before, group[0].item.name)
        try:
            self._run_group(group, context)
        finally:
            self._dump(after, group[0].item.name)

    def _dump(self, stage: Stage, pass_name: str = "") -> None:
        if self._dumper:
            self._dumper.after(stage, self._graph, pass_name)

    def _groups(self, stage: Stage) -> list[list[Hooked]]:
        """Neighbouring rules run together, unless a constraint says that one comes after another."""
        found: list[list[Hooked]] = []
        for each in self._scheduled:
            if each.stage != stage.key:
                continue
            if found and _can_join(found[-1], each):
                found[-1].append(each)
            else:
                found.append([each])
        return found

    def _run_group(self, group: Sequence[Hooked], context: Context, *, sweeps_once: bool = False) -> None:
        """Run one graph pass, or some rules to their common fixpoint."""
        graph = self._graph
        settings = self._settings
        entries = [PassReport(each.item.name, each.stage, preserves=each.item.preserves) for each in group]
        notes = state_of(graph).notes
        started = time.perf_counter()
        notes.clear()
        item = group[0].item
        sweeps_once = sweeps_once and isinstance(item, Rule) and not item.driver
        if isinstance(item, GraphPass):
            run_graph_pass(graph, item, context, settings, entries[0])
            entries[0].seconds = time.perf_counter() - started
        else:
            rules = [
                (each.item, entry) for each, entry in zip(group, entries, strict=True) if isinstance(each.item, Rule)
            ]
            run_rules(graph, rules, context, settings, sweeps_once=sweeps_once)
        active = [entry for entry in entries if entry.applied]
        # The notes do not say which rule of the group made them.
        speaker = (active or entries)[0]
        speaker.notes.extend(notes)
        remarks = take_remarks(context)
        if speaker.applied or not speaker.undone:
            speaker.remarks += remarks
        if active:
            self._changes += 1
        for each, entry in zip(group, entries, strict=True):
            if not (sweeps_once and active):
                self._finished[each.item] = self._changes
            self._enter(each.item, entry)


def _can_join(group: Sequence[Hooked], later: Hooked) -> bool:
    are_plain_rules = all(isinstance(each.item, Rule) and not each.item.driver for each in (group[0], later))
    conflicts = (each.item is later.item or pass_order.must_precede(each, later) for each in group)
    return are_plain_rules and not any(conflicts)


def _effect(groups: Sequence[Sequence[Hooked]]) -> Effect:
    keeps_values = all(each.item.preserves == "values" for group in groups for each in group)
    return Effect.KEEPS_VALUES if keeps_values else Effect.MAY_CHANGE


def _overall(outcomes: Sequence[ModelCheck], changing: Sequence[str]) -> ModelCheck:
    """`changing` names the passes that have changed values, as they may."""
    least_sure = ModelCheck.least_sure(outcomes, NO_PASS)
    if not changing:
        return least_sure
    detail = f"{', '.join(changing)} does not claim to preserve values"
    if least_sure.verdict == "equal":
        detail += "; the other rewrites have left the whole model equal"
    return ModelCheck("not run", detail)


def _warn(report: Report) -> None:
    messages = []
    for entry in report.passes:
        messages += entry.errors[:_SHOWN]
        if len(entry.errors) > _SHOWN:
            messages.append(f"pass {entry.name!r}: {len(entry.errors) - _SHOWN} more rewrites were undone")
        messages += entry.notes
    for message in messages:
        warnings.warn(message, GerewriteWarning, 4)


def _operators(graph: Graph) -> dict[str, int]:
    counts = Counter(node.type for each in graphs_in(graph) for node in members_of(each) if node.is_operator)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
