"""One run: prepare a model, take it through its passes, and report on all its steps together."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence

from gerewrite.errors import GerewriteWarning
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of
from gerewrite.options import Prepare
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.report import ModelCheck, Report
from gerewrite.run.dump_options import Dumper
from gerewrite.run.stage_runner import Pipeline, Progress, Work
from gerewrite.run.waiting import waiting_after
from gerewrite.transforms.preparation import is_asked, prepare
from gerewrite.transforms.step import require_loadable


def run(
    graph: Graph,
    scheduled: Sequence[Hooked],
    settings: Settings,
    prepare_options: Prepare,
    dumper: Dumper,
    work: Mapping[str, Work] | None = None,
    progress: Progress | None = None,
) -> Report:
    """With `work`, as for `Pipeline`, the passes also run inside the model's functions."""
    preparation = functools.partial(prepare, options=prepare_options, checks=settings.checks)
    # A change of opset inlines some functions itself, and would leave this pass nothing to report.
    inlining = [each for each in scheduled if each.item.name == "inline_functions" and prepare_options.get("opset")]
    with bulk_work(), read_log.keeping_folder():
        # The samples and the assumptions are of the prepared model.
        first = Pipeline(graph, inlining, settings.checking(samples=(), assume=())).run() if inlining else None
        report = Pipeline(graph, scheduled, settings, dumper, work, progress, preparation).run()
        if is_asked(prepare_options):
            require_loadable(graph, settings.checks)
        report.waiting = waiting_after(graph, scheduled, report.totals(), settings)
        if work is not None and getattr(dialect_of(graph), "functions", None):
            from gerewrite.run.inside_functions import simplify_functions

            simplify_functions(graph, scheduled, settings, report)
    if first is not None:
        later = [entry for entry in report.passes if entry.matched or entry.name != "inline_functions"]
        report.passes = [*first.passes, *later]
        report.ops_before = first.ops_before
        report.model_check = ModelCheck.least_sure([first.model_check, report.model_check])
    if settings.checks.samples:
        _warn_unless_compared(report)
    return report


def _warn_unless_compared(report: Report) -> None:
    changing = [entry for entry in report.passes if entry.applied and entry.preserves != "values"]
    # A pass that changes values and reports on that has had its own use for the samples.
    is_accounted_for = all(entry.remarks for entry in changing) and bool(changing)
    if report.model_check.verdict != "equal" and not is_accounted_for:
        message = f"the whole model was not compared on the samples: {report.model_check.detail}"
        warnings.warn(message, GerewriteWarning, 4)
