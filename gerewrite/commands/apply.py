"""`apply`: run the chosen passes, each at its stage, and change nothing else."""

from __future__ import annotations

from typing import Unpack

from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.errors import ArgumentError
from gerewrite.ir.model import Model
from gerewrite.options import ApplyOptions, Passes
from gerewrite.plugins.selection import choose, with_claims
from gerewrite.plugins.switches import read_switches
from gerewrite.rewrite.report import Report
from gerewrite.run import results
from gerewrite.run.dump_options import Dumper
from gerewrite.run.run import run
from gerewrite.run.settings import run_settings


@takes(ApplyOptions)
def apply(model: Model, passes: Passes | None = None, **options: Unpack[ApplyOptions]) -> Report:
    """Run passes on a model, in place.

    A name is looked up in the installed plugins and in `plugins`. A pass object runs at `stage`, or
    else where a hook of its own module puts it, or else at the first stage. A pass that fails is
    undone, and raises `PassError` unless `on_error` is `"skip"`; the passes before it stay applied.

    A sample is a path, or a mapping from input names to arrays. `require_match` raises `NoMatchError`.
    """
    graph = root_of(model)
    if passes is None:
        raise ArgumentError("apply needs passes, or a recipe that has them")
    settings = run_settings(options)
    switches = read_switches(options["switch_file"], options["switches"])
    scheduled = with_claims(choose(passes, options["plugins"], options["stage"], switches), options["preserves"])
    report = run(graph, scheduled, settings, options, Dumper(options["dump"]), progress=options["progress"])
    results.conclude(report, [entry.name for entry in report.totals()], options)
    return report
