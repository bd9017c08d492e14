"""`optimize`: every stage that runs here, with every pass that preserves values and is not opt-in."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Literal

from numpy.typing import DTypeLike

from gerewrite import registrations
from gerewrite.commands.apply import root_of, run_prepared
from gerewrite.editing import type_records
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.model import Model
from gerewrite.plugins import selection
from gerewrite.plugins.registry import Plugins
from gerewrite.plugins.switches import read_switches
from gerewrite.rewrite.report import Report
from gerewrite.run import boundary, results
from gerewrite.run.dump_options import Dumper, DumpOptions
from gerewrite.run.settings import Samples, make_settings
from gerewrite.run.stage_runner import Progress, Work
from gerewrite.transforms.preparation import Dims, Preparation, Shapes


@registrations.run()
def optimize(
    model: Model,
    passes: selection.Passes = (),
    *,
    skip: selection.Passes = (),
    plugins: Plugins = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    on_error: Literal["stop", "skip"] = "skip",
    preserves: str | Mapping[str, str] | None = None,
    opset: int | None = None,
    shapes: Shapes | None = None,
    dtypes: Mapping[str, DTypeLike] | DTypeLike | None = None,
    outputs: Sequence[str] = (),
    output_types: Mapping[str, DTypeLike] | DTypeLike | None = None,
    switch_file: str | PathLike[str] | None = None,
    switches: str | Mapping[str, bool] | None = None,
    dump: DumpOptions | None = None,
    progress: Progress | None = None,
    samples: Samples = (),
    assume: str | Iterable[str] = (),
    require_verified: bool = True,
    target: str = "onnx",
    dims: Dims | None = None,
    batch: int | str | None = None,
    require_match: bool = False,
    fusion_result: str | PathLike[str] | None = None,
    save_failure: str | PathLike[str] | None = None,
) -> Report:
    """Take a model through GE's portable stages, in place. `passes` are run besides the default ones.

    `shapes` and `dtypes` are those of inputs, by name; one dtype is for all floating-point inputs. `outputs` chooses
    tensors or nodes as the outputs, and `output_types` is one dtype for them all, or a dtype by name.
    A rewrite that fails is undone with a warning.
    The other keywords are as for `apply`; `require_match` concerns only the passes in `passes`.
    """
    graph = root_of(model)
    settings = make_settings(options, verify, on_error, samples, assume, require_verified, target, save_failure)
    named = selection.as_list(passes)
    scheduled = selection.with_defaults(named, skip, plugins, read_switches(switch_file, switches), graph.dialect)
    scheduled = selection.with_claims(scheduled, preserves)
    work = _stage_work(dtypes, outputs, output_types)
    preparation = Preparation(opset, dims, batch, shapes, verify, require_verified, settings.samples)
    report = run_prepared(graph, scheduled, settings, preparation, Dumper(dump), work, progress)
    if getattr(graph.state.dialect, "functions", None):
        from gerewrite.run.inside_functions import simplify_functions

        with bulk_work(), read_log.keeping_folder():
            simplify_functions(graph, scheduled, settings, report)
    if require_match:
        results.require_matches(report, [selection.name_of(each) for each in named])
    if fusion_result is not None:
        results.write_fusion_result(report, fusion_result)
    return report


def _stage_work(dtypes: object, outputs: Sequence[str], output_types: object) -> dict[str, Work]:
    """What each stage does besides its passes."""
    takes, gives = boundary.dtypes_by_name(dtypes), boundary.dtypes_by_name(output_types)
    work = {
        "PrepareAfterCheckAndUpdateInput": Work(boundary.number_inputs),
        "AfterInfershape": Work(type_records.state_types),
        "PrepareAfterInferFormatAndShape": Work(type_records.state_types),
        "PreRunAfterInferShape2": Work(type_records.state_types),
    }
    if outputs:
        names = [outputs] if isinstance(outputs, str) else outputs
        choose_outputs = functools.partial(boundary.choose_outputs, names=names)
        work["PrepareAfterProcessOutput"] = Work(choose_outputs, keeps_signature=False)
    if takes or gives:
        set_dtypes = functools.partial(boundary.set_dtypes, inputs=takes, outputs=gives)
        work["PrepareAfterUpdateInputOutputByUserOptions"] = Work(set_dtypes, keeps_signature=False)
    return work
