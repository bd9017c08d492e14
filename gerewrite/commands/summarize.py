"""`summarize`: what a model would take on a device. The model stays as it is."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gerewrite import registrations
from gerewrite.commands import optimize as optimizing
from gerewrite.commands.apply import apply, root_of
from gerewrite.errors import UsageError, suggest
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.planning.planner import recorded_figures, summary_of
from gerewrite.planning.summary import CompiledGraphSummary
from gerewrite.plugins.registry import Plugins
from gerewrite.plugins.selection import Passes, as_list
from gerewrite.transforms.preparation import Dims, Preparation, Shapes


@registrations.run()
def summarize(
    model: Model,
    passes: Passes = (),
    *,
    shapes: Shapes | Sequence[Shapes] | None = None,
    subgraph: str | None = None,
    options: Mapping[str, str] | None = None,
    plugins: Plugins = (),
    optimize: bool = False,
    opset: int | None = None,
    dims: Dims | None = None,
    batch: int | str | None = None,
    verify: bool = True,
    **keywords: Any,
) -> CompiledGraphSummary:
    """Plan streams and memory as they would be after `passes`, or with `optimize`, after all the stages.

    `shapes` fixes inputs; a list of such mappings are profiles, of which the largest is reported. Further keywords are
    those of `apply` or `optimize`.
    """
    root = root_of(model)
    journal = root.state.journal
    passes = as_list(passes)
    plugins = list(plugins)
    run = optimizing.optimize if optimize else apply
    summaries = []
    for profile in _profiles(shapes):
        preparation = Preparation(opset, dims, batch, profile, verify, require_verified=False)
        with bulk_work(), journal.trying():
            if optimize or passes or keywords:
                sizes: dict[str, Any] = {"opset": opset, "dims": dims, "batch": batch, "shapes": profile}
                run(model, passes, plugins=plugins, options=options, verify=verify, **sizes, **keywords)
            else:
                preparation(root)
            graph = root if subgraph is None else _named(root, subgraph)
            summary = summary_of(graph, options or {})
            # What GE has recorded in a file holds only for the graph as it was loaded.
            if not passes and not profile and not optimize:
                summary.recorded = {} if journal.revision else recorded_figures(graph)
        summaries.append(summary)
    return max(summaries, key=lambda each: (not each.is_static(), each.estimate.feature, _output_elements(each)))


def _profiles(shapes: Shapes | Sequence[Shapes] | None) -> Sequence[Shapes]:
    if not shapes:
        return [{}]
    return [shapes] if isinstance(shapes, Mapping) else shapes


def _output_elements(summary: CompiledGraphSummary) -> int:
    return sum(map(math.prod, summary.get_output_shapes())) if summary.is_static() else 0


def _named(root: Graph, name: str) -> Graph:
    graphs = {graph.name: graph for graph in reversed(root.graphs())}
    if name not in graphs:
        hint = suggest(name, graphs) or f"; it has {sorted(graphs)}"
        raise UsageError(f"the model has no subgraph {name!r}{hint}")
    return graphs[name]
