"""`summarize`: what a model would take on a device. The model stays as it is."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from gerewrite.commands.apply import apply_or_optimize
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.errors import UsageError, suggest
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import graphs_in, journal_of
from gerewrite.ir.model import Model
from gerewrite.options import Passes, Shapes, SummarizeOptions
from gerewrite.planning.planner import recorded_figures, summary_of
from gerewrite.planning.summary import CompiledGraphSummary
from gerewrite.plugins.selection import as_list
from gerewrite.run.settings import check_settings
from gerewrite.transforms.preparation import prepare


@takes(SummarizeOptions, on_error=None)
def summarize(model: Model, passes: Passes = (), **options: Unpack[SummarizeOptions]) -> CompiledGraphSummary:
    """Plan streams and memory as they would be after `passes`, or with `optimize`, after all the stages.

    `shapes` fixes inputs; a list of such mappings are profiles, of which the largest is reported.
    """
    root = root_of(model)
    journal = journal_of(root)
    passes = as_list(passes)
    keywords: Any = {**options, "plugins": list(options["plugins"])}
    summaries = []
    for profile in _profiles(options["shapes"]):
        keywords["shapes"] = profile
        with bulk_work(), journal.trying():
            if options["optimize"] or passes or options["dump"]:
                apply_or_optimize(model, passes, keywords)
            else:
                prepare(root, keywords, replace(check_settings(options), required=False))
            graph = root if options["subgraph"] is None else _named(root, options["subgraph"])
            summary = summary_of(graph, options["options"] or {})
            # What GE has recorded in a file holds only for the graph as it was loaded.
            if not passes and not profile and not options["optimize"]:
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
    graphs = {graph.name: graph for graph in reversed(graphs_in(root))}
    if name not in graphs:
        hint = suggest(name, graphs) or f"; it has {sorted(graphs)}"
        raise UsageError(f"the model has no subgraph {name!r}{hint}")
    return graphs[name]
