"""The hooks: one for each of GE's five RunCustomPass stages, one for the stages between them, and two for targets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from gerewrite.rewrite.passes import Pass
    from gerewrite.rewrite.target import Target

PROJECT = "gerewrite"
PREFIX = "run_custom_pass_"
hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def run_custom_pass_before_infer_shape() -> Iterable[Pass] | None:
    """Passes for the graph as its front end built it."""


@hookspec
def run_custom_pass_after_infer_shape() -> Iterable[Pass] | None:
    """Passes for the graph with its shapes inferred and its constants folded."""


@hookspec
def run_custom_pass_after_builtin_fusion() -> Iterable[Pass] | None:
    """Passes for the graph after the built-in fusions."""


@hookspec
def run_custom_pass_after_origin_graph_optimize() -> Iterable[Pass] | None:
    """Passes for the optimised graph: the last ones that may edit it."""


@hookspec
def run_custom_pass_after_assign_logic_stream() -> Iterable[Pass] | None:
    """Passes that read the graph and set stream ids."""


@hookspec
def run_stage_passes() -> Mapping[str, Iterable[Pass]] | None:
    """Passes for the portable stages, by GE's name of the stage. They are repeated until none applies."""


@hookspec
def add_targets() -> Iterable[Target] | None:
    """Targets that `--target` can name."""


@hookspec
def add_lowering_rules() -> Iterable[Pass] | None:
    """Passes that are tried only on the nodes that a target refuses, whichever target that is."""
