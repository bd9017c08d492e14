"""`apply`: run the chosen passes, each at its stage, and change nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Literal

from gerewrite import registrations
from gerewrite.errors import ArgumentError
from gerewrite.files import read_log
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.plugins.registry import Hooked, Plugins
from gerewrite.plugins.selection import Passes, choose, with_claims
from gerewrite.plugins.switches import read_switches
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.report import Report
from gerewrite.run import results
from gerewrite.run.dump_options import Dumper, DumpOptions
from gerewrite.run.settings import Samples, make_settings
from gerewrite.run.stage_runner import Pipeline, Progress, Work
from gerewrite.run.waiting import waiting_after
from gerewrite.transforms.preparation import Dims, Preparation, Shapes


@registrations.run()
def apply(
    model: Model,
    passes: Passes,
    *,
    plugins: Plugins = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    on_error: Literal["stop", "skip"] = "stop",
    stage: str | None = None,
    preserves: str | Mapping[str, str] | None = None,
    dump: DumpOptions | None = None,
    samples: Samples = (),
    assume: str | Iterable[str] = (),
    require_verified: bool = True,
    target: str = "onnx",
    opset: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    batch: int | str | None = None,
    switch_file: str | PathLike[str] | None = None,
    switches: str | Mapping[str, bool] | None = None,
    progress: Progress | None = None,
    require_match: bool = False,
    fusion_result: str | PathLike[str] | None = None,
    save_failure: str | PathLike[str] | None = None,
) -> Report:
    """Run passes on a model, in place.

    A name is looked up in the installed plugins and in `plugins`. A pass object runs at `stage`, or
    else where a hook of its own module puts it, or else at the first stage. A pass that fails is
    undone, and raises `PassError` unless `on_error` is `"skip"`; the passes before it stay applied.

    The whole model is compared on `samples`, each a mapping from input names to arrays, or a path as for `--sample`.
    `assume` has what rewrites may rely on: `"usual"`, or facts about sizes such as `"seq>=1"`.
    A rewrite that claims to preserve values and cannot be checked has failed, unless `require_verified` is false.
    `target` says whose fused operators passes may write: `"onnx"`, `"onnxruntime"` or `"ascend"`.

    Before any pass runs, `dims` fixes or renames named sizes on every input, and `batch`, a number or a name,
    changes the first dim of the inputs and the constants that hold the old one.

    With `require_match`, a pass that rewrites nothing raises `NoMatchError`. `fusion_result` is a file to write each
    pass's counts to, as GE does. `save_failure` is a folder for the region and the input of a refused rewrite.
    """
    graph = root_of(model)
    settings = make_settings(options, verify, on_error, samples, assume, require_verified, target, save_failure)
    scheduled = with_claims(choose(passes, plugins, stage, read_switches(switch_file, switches)), preserves)
    preparation = Preparation(opset, dims, batch, shapes, verify, require_verified, settings.samples)
    report = run_prepared(graph, scheduled, settings, preparation, Dumper(dump), progress=progress)
    if require_match:
        results.require_matches(report, [entry.name for entry in report.totals()])
    if fusion_result is not None:
        results.write_fusion_result(report, fusion_result)
    return report


def run_prepared(
    graph: Graph,
    scheduled: Sequence[Hooked],
    settings: Settings,
    preparation: Preparation,
    dumper: Dumper,
    work: Mapping[str, Work] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Run the pipeline. If functions are to be inlined and the opset raised, they are inlined first."""
    inlining = [each for each in scheduled if each.item.name == "inline_functions" and preparation.opset is not None]
    with read_log.keeping_folder():
        # The samples and the assumptions are of the prepared model.
        first = Pipeline(graph, inlining, replace(settings, samples=(), assume=())).run() if inlining else None
        report = Pipeline(graph, scheduled, settings, dumper, work, progress, preparation).run()
        report.waiting = waiting_after(graph, scheduled, report.totals(), settings)
    if first is not None:
        report.passes = [
            *first.passes,
            *(entry for entry in report.passes if entry.matched or entry.name != "inline_functions"),
        ]
        report.ops_before = first.ops_before
    return report


def root_of(model: Model) -> Graph:
    """The graph of a model."""
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a Model, from load(...) or Model(graph), not {type(model).__name__}")
    return model.graph
