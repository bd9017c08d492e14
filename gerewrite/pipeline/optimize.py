"""`optimize`: every stage that runs here, with every pass that preserves values and is not opt-in."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from gerewrite.analysis import settling
from gerewrite.analysis.resizing import parse_shapes, set_input_shapes
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.pipeline import boundary, choosing
from gerewrite.pipeline.apply import make_settings, root_of
from gerewrite.pipeline.dumping import Dumper, DumpOptions
from gerewrite.pipeline.running import Pipeline, Progress, Work
from gerewrite.pipeline.switches import read_switches
from gerewrite.rewrite.report import Report


def optimize(
    model: Model,
    passes: choosing.Passes = (),
    *,
    skip: choosing.Passes = (),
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
) -> Report:
    """Take a model through GE's portable stages, in place. `passes` are run besides the default ones.

    `shapes` and `dtypes` are those of inputs, by name. `outputs` chooses tensors or nodes as the outputs, and
    `output_types` is one dtype for them all, or a dtype by name. A rewrite that fails is undone with a warning.
    """
    graph, settings = root_of(model), make_settings(options, verify, on_error)
    scheduled = choosing.with_defaults(passes, skip, plugins, read_switches(switch_file, switches), graph.dialect)
    scheduled = choosing.with_claims(scheduled, preserves)
    if not isinstance(output_types, Mapping):
        output_types = {} if output_types is None else {"": output_types}
    takes, gives = (
        {name: boundary.dtype_named(each) for name, each in side.items()} for side in (dtypes or {}, output_types)
    )

    def prepare(graph: Graph) -> None:
        if opset is not None:
            from gerewrite.rewrite.upgrading import upgrade

            upgrade(graph, opset, verify=verify)
        set_input_shapes(graph, parse_shapes(shapes or {}))

    work: dict[str, Work] = {
        "PreRunBegin": prepare,
        "PrepareAfterCheckAndUpdateInput": boundary.number_inputs,
        "PrepareAfterProcessOutput": lambda graph: boundary.choose_outputs(
            graph, [outputs] if isinstance(outputs, str) else outputs
        ),
        "AfterInfershape": settling.state_types,
        "PrepareAfterInferFormatAndShape": settling.state_types,
        "PrepareAfterUpdateInputOutputByUserOptions": lambda graph: boundary.set_dtypes(graph, takes, gives),
        "PreRunAfterInferShape2": settling.state_types,
    }
    return Pipeline(graph, scheduled, settings, Dumper(dump), work, progress).run()
