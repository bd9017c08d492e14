"""One run: prepare a model, take it through its passes, and report on all its steps together."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from gerewrite.errors import GerewriteWarning, LoweringError
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, journal_of
from gerewrite.ir.node import Node
from gerewrite.options import Prepare, as_names
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import Context
from gerewrite.rewrite.report import ModelCheck, Report
from gerewrite.rewrite.target import ChosenTarget
from gerewrite.run.dump_options import Dumper
from gerewrite.run.preparing import Preparation, with_opset_of
from gerewrite.run.stage_runner import Pipeline, Progress, Work
from gerewrite.run.waiting import waiting_after
from gerewrite.targets import listing
from gerewrite.targets.lowering import Failure
from gerewrite.targets.names import check_names
from gerewrite.transforms.preparation import is_asked
from gerewrite.transforms.step import require_loadable


def run(
    graph: Graph,
    scheduled: Sequence[Hooked],
    settings: Settings,
    prepare_options: Prepare,
    dumper: Dumper | None = None,
    work: Mapping[str, Work] | None = None,
    progress: Progress | None = None,
) -> Report:
    """With `work`, as for `Pipeline`, the passes also run inside the model's functions."""
    target = settings.target
    check_names(target, graph)
    prepare_options = with_opset_of(target, graph, prepare_options)
    preparation = Preparation(prepare_options, scheduled, settings)
    pipeline = Pipeline(graph, scheduled, settings, dumper, work, progress, preparation.run, lowers=True)
    may_be_refused = target.is_strict or (prepare_options.get("opset") or math.inf) < (graph.opset or 0)
    with bulk_work(), read_log.keeping_folder(), _undone_if_refused(graph) if may_be_refused else nullcontext():
        report = pipeline.run()
        if is_asked(prepare_options):
            require_loadable(graph, settings.checks)
        report.waiting = waiting_after(graph, scheduled, report.totals(), settings)
        if work is not None and getattr(dialect_of(graph), "functions", None):
            from gerewrite.run.inside_functions import simplify_functions

            simplify_functions(graph, scheduled, settings, report)
        if target.is_strict:
            _require_legal(graph, target, pipeline.failures)
    for earlier in reversed(preparation.reports):
        _put_first(earlier, report)
    context = Context(graph, "Build", settings.options, target=target)
    report.notes = [line for each in target.lineage if each.notes for line in as_names(each.notes(graph, context))]
    if settings.checks.samples and scheduled:
        _warn_unless_compared(report)
    return report


@contextmanager
def _undone_if_refused(graph: Graph) -> Iterator[None]:
    """A model that is half lowered is of no use to anyone."""
    journal = journal_of(graph)
    with journal.keeping() as start:
        try:
            yield
        except LoweringError:
            journal.rollback(start)
            raise


def _require_legal(graph: Graph, target: ChosenTarget, failures: Mapping[Node, Failure]) -> None:
    left = listing.unsupported_in(graph, target, failures)
    if any(each.kind != "advice" for each in left):
        raise listing.refusal(left)
    if graph.dialect == "onnx":
        from gerewrite.targets.imports import drop_unused

        drop_unused(graph)


def _put_first(earlier: Report, report: Report) -> None:
    """Enter what has run while the model was being prepared."""
    active = [entry for entry in earlier.passes if entry.matched or entry.name == "inline_functions"]
    names = {entry.name for entry in active}
    report.passes = [*active, *(entry for entry in report.passes if entry.matched or entry.name not in names)]
    report.assumptions = list(dict.fromkeys((*earlier.assumptions, *report.assumptions)))
    report.model_check = ModelCheck.least_sure([earlier.model_check, report.model_check])


def _warn_unless_compared(report: Report) -> None:
    changing = [entry for entry in report.passes if entry.applied and entry.preserves != "values"]
    # A pass that changes values and reports on that has had its own use for the samples.
    is_accounted_for = all(entry.remarks for entry in changing) and bool(changing)
    if report.model_check.verdict != "equal" and not is_accounted_for:
        message = f"the whole model was not compared on the samples: {report.model_check.detail}"
        warnings.warn(message, GerewriteWarning, 4)
