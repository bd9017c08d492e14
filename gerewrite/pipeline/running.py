"""Takes a graph through the stages: their own work, their passes, and their dumps."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gerewrite.errors import GerewriteWarning
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Role
from gerewrite.pipeline import ordering
from gerewrite.pipeline.dumping import Dumper
from gerewrite.pipeline.plugins import Hooked
from gerewrite.pipeline.stages import TABLE, Stage
from gerewrite.planning import streams, tensors
from gerewrite.rewrite.checks import Settings
from gerewrite.rewrite.driver import run_rules
from gerewrite.rewrite.passes import STREAM_STAGE, Context, GraphPass, Pass
from gerewrite.rewrite.report import PassReport, Report
from gerewrite.rewrite.rules import Rule
from gerewrite.rewrite.runner import run_graph_pass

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
            each.item._require_dialect(graph)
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
        with bulk_work():
            before = _operators(graph)
            for position, stage in enumerate(stages):
                if self._progress:
                    self._progress(position / len(stages), stage.key)
                if stage.key != STREAM_STAGE:
                    self._run_stage(stage)
                    self._dump(stage)
                elif "Before" in stage.name:
                    self._run_stream_passes(stage, stages[position + 1])
            after = _operators(graph)
        for entry in self._entries.values():
            more = [f"pass {entry.name!r}: {len(entry.errors) - _SHOWN} more rewrites were undone"] * (
                len(entry.errors) > _SHOWN
            )
            for message in (*entry.errors[:_SHOWN], *more, *entry.notes):
                warnings.warn(message, GerewriteWarning, 3)
        return Report(list(self._entries.values()), before, after, self._dumper.written if self._dumper else [])

    def _run_stage(self, stage: Stage) -> None:
        if stage.name == "PreRunBegin" and self._prepare:
            self._prepare(self._graph)
        if self._work and stage.key in self._work and self._work[stage.key].run(self._graph):
            self._clock += 1
        context, groups = Context(self._graph, stage.key, self._settings.options), self._groups(stage)
        if stage.kind == "hook":
            for group in groups:
                self._run_group(group, context)
            return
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
        journal, clock = graph._book.journal, self._clock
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
                and not ordering.must_precede(other, each)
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
        notes, started = graph._book.notes, time.perf_counter()
        notes.clear()
        if isinstance(item := group[0].item, GraphPass):
            run_graph_pass(graph, item, context, settings, entries[0])
            entries[0].seconds = time.perf_counter() - started
        else:
            rules = [
                (each.item, entry) for each, entry in zip(group, entries, strict=True) if isinstance(each.item, Rule)
            ]
            run_rules(graph, rules, context, settings)
        next((entry for entry in entries if entry.applied), entries[0]).notes = list(notes)
        self._clock += any(entry.applied for entry in entries)
        for each, entry in zip(group, entries, strict=True):
            self._finished[each.item] = self._clock
            if (earlier := self._entries.setdefault((each.item, each.stage), entry)) is not entry:
                earlier.extend(entry)


def _operators(graph: Graph) -> dict[str, int]:
    counts = Counter(node.type for each in graph._graphs() for node in each._nodes if node._role is Role.OP)
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
