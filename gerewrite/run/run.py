"""One run: prepare a model, and take it through its passes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from gerewrite.files import read_log
from gerewrite.ir.graph import Graph
from gerewrite.options import Prepare
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.report import Report
from gerewrite.run.dump_options import Dumper
from gerewrite.run.stage_runner import Pipeline, Progress, Work
from gerewrite.run.waiting import waiting_after
from gerewrite.transforms.preparation import prepare


def run(
    graph: Graph,
    scheduled: Sequence[Hooked],
    settings: Settings,
    prepare_options: Prepare,
    dumper: Dumper,
    work: Mapping[str, Work] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Run the pipeline. If functions are to be inlined and the opset raised, they are inlined first."""
    raises_opset = prepare_options.get("opset") is not None
    inlining = [each for each in scheduled if each.item.name == "inline_functions" and raises_opset]
    preparation = functools.partial(prepare, options=prepare_options, checks=settings.checks)
    with read_log.keeping_folder():
        # The samples and the assumptions are of the prepared model.
        first = Pipeline(graph, inlining, settings.checking(samples=(), assume=())).run() if inlining else None
        report = Pipeline(graph, scheduled, settings, dumper, work, progress, preparation).run()
        report.waiting = waiting_after(graph, scheduled, report.totals(), settings)
    if first is not None:
        report.passes = [
            *first.passes,
            *(entry for entry in report.passes if entry.matched or entry.name != "inline_functions"),
        ]
        report.ops_before = first.ops_before
    return report
