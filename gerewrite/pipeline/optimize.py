"""`optimize`: every stage that runs here, with every pass that preserves values and is not opt-in."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from gerewrite.analysis import type_commits
from gerewrite.dialects import ledger
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.model import Model
from gerewrite.pipeline import boundary, selection
from gerewrite.pipeline.apply import root_of, run_prepared
from gerewrite.pipeline.dump_options import Dumper, DumpOptions
from gerewrite.pipeline.settings import Samples, make_settings
from gerewrite.pipeline.stage_runner import Progress, Work
from gerewrite.pipeline.switches import read_switches
from gerewrite.rewrite.report import Report
from gerewrite.transforms.preparation import Preparation


def optimize(
    model: Model,
    passes: selection.Passes = (),
    *,
    skip: selection.Passes = (),
    plugins: Iterable[str | PathLike[str] | types.ModuleType] = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    on_error: Literal["stop", "skip"] = "skip",
    preserves: str | Mapping[str, str] | None = None,
    opset: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    outputs: Sequence[str] = (),
    output_types: Mapping[str, Any] | Any = None,
    switch_file: str | PathLike[str] | None = None,
    switches: str | Mapping[str, bool] | None = None,
    dump: DumpOptions | None = None,
    progress: Progress | None = None,
    samples: Samples = (),
    assume: str | Iterable[str] = (),
    require_verified: bool = False,
    dims: Mapping[str, int | str] | None = None,
    batch: int | str | None = None,
) -> Report:
    """Take a model through GE's portable stages, in place. `passes` are run besides the default ones.

    `shapes` and `dtypes` are those of inputs, by name. `outputs` chooses tensors or nodes as the outputs, and
    `output_types` is one dtype for them all, or a dtype by name. A rewrite that fails is undone with a warning.
    `dims`, `batch`, `samples`, `assume` and `require_verified` are as for `apply`.
    """
    graph = root_of(model)
    settings = make_settings(options, verify, on_error, samples, assume, require_verified)
    scheduled = selection.with_defaults(passes, skip, plugins, read_switches(switch_file, switches), graph.dialect)
    scheduled = selection.with_claims(scheduled, preserves)
    if not isinstance(output_types, Mapping):
        output_types = {} if output_types is None else {"": output_types}
    takes, gives = (
        {name: boundary.dtype_named(each) for name, each in side.items()} for side in (dtypes or {}, output_types)
    )
    work = {
        "PrepareAfterCheckAndUpdateInput": Work(boundary.number_inputs),
        "AfterInfershape": Work(type_commits.state_types),
        "PrepareAfterInferFormatAndShape": Work(type_commits.state_types),
        "PreRunAfterInferShape2": Work(type_commits.state_types),
    }
    if outputs:
        names = [outputs] if isinstance(outputs, str) else outputs
        choose_outputs = functools.partial(boundary.choose_outputs, names=names)
        work["PrepareAfterProcessOutput"] = Work(choose_outputs, keeps_signature=False)
    if takes or gives:
        set_dtypes = functools.partial(boundary.set_dtypes, inputs=takes, outputs=gives)
        work["PrepareAfterUpdateInputOutputByUserOptions"] = Work(set_dtypes, keeps_signature=False)
    preparation = Preparation(opset, dims, batch, shapes, verify, require_verified, settings.samples)
    report = run_prepared(graph, scheduled, settings, preparation, Dumper(dump), work, progress)
    if getattr(graph.state.dialect, "functions", None):
        from gerewrite.pipeline.inside_functions import simplify_functions

        with bulk_work(), ledger.keeping_folder():
            simplify_functions(graph, scheduled, settings, report)
    return report
