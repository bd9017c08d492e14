"""The commands that run passes: `apply` the chosen ones, `optimize` with all that are safe, or `explain` one."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from gerewrite.analysis.samples import fitted
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.editing import type_records
from gerewrite.editing.preconditions import Preconditions
from gerewrite.errors import ArgumentError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.internals import journal_of
from gerewrite.ir.model import Model
from gerewrite.options import ApplyOptions, ExplainOptions, OptimizeOptions, Passes, as_names, only
from gerewrite.plugins.registry import loader
from gerewrite.plugins.selection import as_list, choose, name_of, with_claims, with_defaults
from gerewrite.plugins.switches import read_switches
from gerewrite.rewrite.explanation import Explanation, explain_pass
from gerewrite.rewrite.passes import Context, Pass
from gerewrite.rewrite.records import Trace
from gerewrite.rewrite.report import PassReport, Report
from gerewrite.run import boundary, results
from gerewrite.run.dump_options import Dumper
from gerewrite.run.preparing import with_opset_of
from gerewrite.run.run import run
from gerewrite.run.settings import run_settings
from gerewrite.run.stage_runner import Work
from gerewrite.run.waiting import waiting_after
from gerewrite.targets.choice import asks_for_lowering
from gerewrite.transforms.preparation import prepare


@takes(ApplyOptions)
def apply(model: Model, passes: Passes | None = None, **options: Unpack[ApplyOptions]) -> Report:
    """Run passes on a model, in place.

    A name is looked up in the installed plugins and in `plugins`. A pass object runs at `stage`, or
    else where a hook of its own module puts it, or else at the first stage. A pass that fails is
    undone, and raises `PassError` unless `on_error` is `"skip"`; the passes before it stay applied.

    A sample is a path, or a mapping from input names to arrays. `require_match` raises `NoMatchError`.
    """
    graph = root_of(model)
    if passes is None and not asks_for_lowering(options):
        raise ArgumentError("apply needs passes, or a recipe that has them")
    plugins = loader(options["plugins"])
    settings = run_settings(options, plugins)
    switches = read_switches(options["switch_file"], options["switches"])
    scheduled = with_claims(choose(passes or (), plugins, options["stage"], switches), options["preserves"])
    report = run(graph, scheduled, settings, options, Dumper(options["dump"]), progress=options["progress"])
    results.conclude(report, [entry.name for entry in report.totals()], options)
    return report


@takes(OptimizeOptions, on_error="skip")
def optimize(model: Model, passes: Passes = (), **options: Unpack[OptimizeOptions]) -> Report:
    """Take a model through GE's portable stages, in place. `passes` are run besides the default ones.

    A rewrite that fails is undone with a warning. `require_match` concerns only the passes in `passes`.
    `dtypes` and `output_types` are each one dtype, or a mapping from names to dtypes.
    """
    graph = root_of(model)
    plugins = loader(options["plugins"])
    settings = run_settings(options, plugins)
    named = as_list(passes)
    switches = read_switches(options["switch_file"], options["switches"])
    scheduled = with_defaults(named, options["skip"], plugins, switches, graph.dialect)
    scheduled = with_claims(scheduled, options["preserves"])
    work = _stage_work(options)
    report = run(graph, scheduled, settings, options, Dumper(options["dump"]), work, options["progress"])
    results.conclude(report, [name_of(each) for each in named], options)
    return report


def apply_or_optimize(model: Model, passes: Passes, options: Mapping[str, Any]) -> Report:
    """For a command that has the option `optimize`, and the options of both. Its `on_error` may be None."""
    command, group = (optimize, OptimizeOptions) if options["optimize"] else (apply, ApplyOptions)
    keywords: Any = only(group, options) | {"recipe": None}
    if options["on_error"] is None:
        # Each of the two commands has its own default.
        del keywords["on_error"]
    return command(model, passes, **keywords)


def _stage_work(options: OptimizeOptions) -> dict[str, Work]:
    """What each stage does besides its passes."""
    inputs = boundary.dtypes_by_name(options["dtypes"])
    outputs = boundary.dtypes_by_name(options["output_types"])
    work = {
        "PrepareAfterCheckAndUpdateInput": Work(boundary.number_inputs),
        "AfterInfershape": Work(type_records.state_types),
        "PrepareAfterInferFormatAndShape": Work(type_records.state_types),
        "PreRunAfterInferShape2": Work(type_records.state_types),
    }
    if options["outputs"]:
        choose_outputs = functools.partial(boundary.choose_outputs, names=as_names(options["outputs"]))
        work["PrepareAfterProcessOutput"] = Work(choose_outputs, keeps_signature=False)
    if inputs or outputs:
        set_dtypes = functools.partial(boundary.set_dtypes, inputs=inputs, outputs=outputs)
        work["PrepareAfterUpdateInputOutputByUserOptions"] = Work(set_dtypes, keeps_signature=False)
    return work


@takes(ExplainOptions)
def explain(model: Model, item: Pass | str | type, **options: Unpack[ExplainOptions]) -> Explanation:
    """Try one pass on a model, and leave the model as it was."""
    graph = root_of(model)
    plugins = loader(options["plugins"])
    settings = replace(run_settings(options, plugins), skip_errors=True)
    checks = settings.checks
    hooked = with_claims(choose([item], plugins), options["preserves"])[0]
    report = PassReport(hooked.item.name, hooked.stage, preserves=hooked.item.preserves)
    with bulk_work(), journal_of(graph).trying():
        prepare(graph, with_opset_of(settings.target, graph, options), replace(checks, required=False))
        samples = [fitted(sample, graph) for sample in checks.samples]
        with Preconditions(graph, checks.assume, samples).in_force() as reliance:
            settings.trace = Trace(reliance)
            context = Context(graph, hooked.stage, settings.options, target=settings.target, samples=checks.samples)
            explanation = explain_pass(graph, hooked.item, context, settings, report)
        explanation.waiting = waiting_after(graph, [hooked], [report], settings, has_run=False)
        return explanation
