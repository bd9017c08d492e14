"""`optimize`: every stage that runs here, with every pass that preserves values and is not opt-in."""

from __future__ import annotations

import functools
from typing import Unpack

from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.editing import type_records
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.model import Model
from gerewrite.options import OptimizeOptions, Passes, as_names
from gerewrite.plugins import selection
from gerewrite.plugins.switches import read_switches
from gerewrite.rewrite.report import Report
from gerewrite.run import boundary, results
from gerewrite.run.dump_options import Dumper
from gerewrite.run.run import run
from gerewrite.run.settings import run_settings
from gerewrite.run.stage_runner import Work


@takes(OptimizeOptions, on_error="skip")
def optimize(model: Model, passes: Passes = (), **options: Unpack[OptimizeOptions]) -> Report:
    """Take a model through GE's portable stages, in place. `passes` are run besides the default ones.

    A rewrite that fails is undone with a warning. `require_match` concerns only the passes in `passes`.
    `dtypes` and `output_types` are each one dtype, or a mapping from names to dtypes.
    """
    graph = root_of(model)
    settings = run_settings(options)
    named = selection.as_list(passes)
    switches = read_switches(options["switch_file"], options["switches"])
    scheduled = selection.with_defaults(named, options["skip"], options["plugins"], switches, graph.dialect)
    scheduled = selection.with_claims(scheduled, options["preserves"])
    work = _stage_work(options)
    report = run(graph, scheduled, settings, options, Dumper(options["dump"]), work, options["progress"])
    if getattr(graph.state.dialect, "functions", None):
        from gerewrite.run.inside_functions import simplify_functions

        with bulk_work(), read_log.keeping_folder():
            simplify_functions(graph, scheduled, settings, report)
    results.conclude(report, [selection.name_of(each) for each in named], options)
    return report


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
