"""`apply`: run the chosen passes, each at its stage, and change nothing else."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Literal

from gerewrite.errors import ArgumentError, UsageError
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.pipeline.choosing import Passes, choose, with_claims
from gerewrite.pipeline.dumping import Dumper, DumpOptions
from gerewrite.pipeline.running import Pipeline
from gerewrite.rewrite.checks import Settings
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
) -> Report:
    """Run passes on a model, in place.

    A name is looked up in the installed plugins and in `plugins`. A pass object runs at `stage`, or
    else where a hook of its own module puts it, or else at the first stage. A pass that fails is
    undone, and raises `PassError` unless `on_error` is `"skip"`; the passes before it stay applied.
    """
    settings = make_settings(options, verify, on_error)
    return Pipeline(
        root_of(model), with_claims(choose(passes, plugins, stage), preserves), settings, Dumper(dump)
    ).run()


def root_of(model: Model) -> Graph:
    """The graph of a model."""
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a Model, from load(...) or Model(graph), not {type(model).__name__}")
    return model.graph


def make_settings(options: Mapping[str, str] | None, verify: bool, on_error: str) -> Settings:
    """Check the keywords of `apply`."""
    if on_error not in ("stop", "skip"):
        raise UsageError(f"on_error is 'stop' or 'skip', not {on_error!r}")
    return Settings(verify, on_error == "skip", types.MappingProxyType(dict(options or {})))
