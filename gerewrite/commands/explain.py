"""`explain`: say where a pass fires, and why not elsewhere."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from gerewrite.analysis.samples import fitted
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.editing.preconditions import Preconditions
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.model import Model
from gerewrite.options import ExplainOptions
from gerewrite.plugins.selection import choose, with_claims
from gerewrite.rewrite.explanation import Explanation, explain_pass
from gerewrite.rewrite.passes import Context, Pass
from gerewrite.rewrite.records import Trace
from gerewrite.rewrite.report import PassReport
from gerewrite.run.settings import run_settings
from gerewrite.run.waiting import waiting_after
from gerewrite.transforms.preparation import prepare


@takes(ExplainOptions)
def explain(model: Model, item: Pass | str | type, **options: Unpack[ExplainOptions]) -> Explanation:
    """Try one pass on a model, and leave the model as it was."""
    graph = root_of(model)
    settings = replace(run_settings(options), skip_errors=True)
    checks = settings.checks
    hooked = with_claims(choose([item], options["plugins"]), options["preserves"])[0]
    report = PassReport(hooked.item.name, hooked.stage, preserves=hooked.item.preserves)
    with bulk_work(), graph.state.journal.trying():
        prepare(graph, options, replace(checks, required=False))
        samples = [fitted(sample, graph) for sample in checks.samples]
        with Preconditions(graph, checks.assume, samples).in_force() as reliance:
            settings.trace = Trace(reliance)
            context = Context(graph, hooked.stage, settings.options, target=settings.target, samples=checks.samples)
            explanation = explain_pass(graph, hooked.item, context, settings, report)
        explanation.waiting = waiting_after(graph, [hooked], [report], settings, has_run=False)
        return explanation
