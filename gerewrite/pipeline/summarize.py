"""`summarize`: what a model would take on a device. The model stays as it is."""

from __future__ import annotations

import math
import types
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from gerewrite.errors import UsageError, suggest
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.pipeline import optimize as optimizing
from gerewrite.pipeline.apply import apply, root_of
from gerewrite.pipeline.selection import Passes
from gerewrite.planning.planner import recorded_figures, summary_of
from gerewrite.planning.summary import CompiledGraphSummary
from gerewrite.rewrite.passes import Pass
from gerewrite.transforms.input_shapes import parse_shapes, set_input_shapes


def summarize(
    model: Model,
    passes: Passes = (),
    *,
    shapes: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    subgraph: str | None = None,
    options: Mapping[str, str] | None = None,
    plugins: Iterable[str | PathLike[str] | types.ModuleType] = (),
    optimize: bool = False,
    **keywords: Any,
) -> CompiledGraphSummary:
    """Plan streams and memory as they would be after `passes`, or with `optimize`, after all the stages.

    `shapes` fixes inputs; a list of such mappings are profiles, of which the largest is reported. Further keywords are
    those of `apply` or `optimize`.
    """
    root, journal, summaries = root_of(model), model.graph.state.journal, []
    passes, plugins = [passes] if isinstance(passes, Pass | str | type) else list(passes), list(plugins)
    for profile in [shapes or {}] if isinstance(shapes, Mapping | None) else shapes or [{}]:
        with bulk_work(), journal as mark:
            if optimize:
                optimizing.optimize(model, passes, plugins=plugins, options=options, shapes=profile, **keywords)
            else:
                set_input_shapes(root, parse_shapes(profile))
                if passes or keywords:
                    apply(model, passes, plugins=plugins, options=options, **keywords)
            graph = root if subgraph is None else _named(root, subgraph)
            summaries.append(summary := summary_of(graph, options or {}))
            if not (passes or profile or optimize):
                summary.recorded = recorded_figures(graph) if not journal.revision else {}
            journal.rollback(mark)
    return max(summaries, key=lambda each: (not each.is_static(), each.estimate.feature, _output_elements(each)))


def _output_elements(summary: CompiledGraphSummary) -> int:
    return sum(map(math.prod, summary.get_output_shapes())) if summary.is_static() else 0


def _named(root: Graph, name: str) -> Graph:
    graphs = {graph.name: graph for graph in reversed(root.graphs())}
    if name not in graphs:
        raise UsageError(f"the model has no subgraph {name!r}{suggest(name, graphs) or f'; it has {sorted(graphs)}'}")
    return graphs[name]
