"""`apply`: run the chosen passes, each at its stage, and change nothing else."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal

from gerewrite.analysis.resizing import parse_shapes, set_input_shapes
from gerewrite.dialects import ledger
from gerewrite.errors import ArgumentError
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.pipeline.choosing import Passes, choose, with_claims
from gerewrite.pipeline.dumping import Dumper, DumpOptions
from gerewrite.pipeline.running import Pipeline, Progress
from gerewrite.pipeline.settings import Samples, make_settings
from gerewrite.pipeline.switches import read_switches
from gerewrite.rewrite.report import Report


def apply(
    model: Model,
    passes: Passes,
    *,
    plugins: Iterable[str | PathLike[str] | types.ModuleType] = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    on_error: Literal["stop", "skip"] = "stop",
    stage: str | None = None,
    preserves: str | Mapping[str, str] | None = None,
    dump: DumpOptions | None = None,
    samples: Samples = (),
    assume: str | Iterable[str] = (),
    require_verified: bool = False,
    opset: int | None = None,
    shapes: Mapping[str, Any] | None = None,
    switch_file: str | PathLike[str] | None = None,
    switches: str | Mapping[str, bool] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Run passes on a model, in place.

    A name is looked up in the installed plugins and in `plugins`. A pass object runs at `stage`, or
    else where a hook of its own module puts it, or else at the first stage. A pass that fails is
    undone, and raises `PassError` unless `on_error` is `"skip"`; the passes before it stay applied.

    The whole model is compared on `samples`, each a mapping from input names to arrays, or an `.npz` file.
    `assume` has facts about named sizes that rewrites may rely on, such as `"seq>=1"`.
    """
    graph = root_of(model)
    settings = make_settings(options, verify, on_error, samples, assume, require_verified)
    scheduled = with_claims(choose(passes, plugins, stage, read_switches(switch_file, switches)), preserves)
    preparation = functools.partial(prepare, opset=opset, shapes=shapes, verify=verify)
    with ledger.keeping_folder():
        return Pipeline(graph, scheduled, settings, Dumper(dump), progress=progress, prepare=preparation).run()


def prepare(graph: Graph, *, opset: int | None, shapes: Mapping[str, Any] | None, verify: bool) -> None:
    """Give the graph the opset and the input shapes that were asked for, before any pass runs."""
    wanted = parse_shapes(shapes or {})
    if opset is not None:
        from gerewrite.rewrite.upgrading import upgrade

        upgrade(graph, opset, verify=verify)
    set_input_shapes(graph, wanted)


def root_of(model: Model) -> Graph:
    """The graph of a model."""
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a Model, from load(...) or Model(graph), not {type(model).__name__}")
    return model.graph
