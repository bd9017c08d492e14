"""`extract`: a model that is a region of another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.errors import EditError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import scopes_of
from gerewrite.ir.model import Model
from gerewrite.options import ExtractOptions, Names, as_names
from gerewrite.rewrite.report import ModelCheck
from gerewrite.run.settings import check_settings
from gerewrite.transforms import extraction, subgraph_regions
from gerewrite.transforms.preparation import prepare
from gerewrite.transforms.step import fitted_checks
from gerewrite.verify import CheckSettings


@takes(ExtractOptions)
def extract(model: Model, nodes: Names = (), **options: Unpack[ExtractOptions]) -> Model:
    """A new model of the named nodes, or of what lies between the tensors `sources` and `targets`.

    It has the region's shapes and constants. `model` stays as it is.
    """
    return checked_extract(model, nodes, options)[0]


def checked_extract(model: Model, nodes: Names, options: ExtractOptions) -> tuple[Model, ModelCheck]:
    """`extract`, and how its check went."""
    root_of(model)
    nodes, sources, targets = map(as_names, (nodes, options["sources"], options["targets"]))
    if bool(nodes) == bool(sources or targets):
        raise UsageError("extract takes either --node, or --from and --to")
    checks = check_settings(options)
    region = model.copy()
    with bulk_work():
        prepare(region.graph, options, checks)
        checks = fitted_checks(checks, region.graph)
        try:
            if nodes:
                return region, _keep_nodes(region.graph, nodes, checks)
            return region, _keep_between(region.graph, sources, targets, checks)
        except EditError as error:
            raise UsageError(f"{model.path or model.graph.name}: {error}") from None


def _keep_nodes(graph: Graph, names: Sequence[str], checks: CheckSettings) -> ModelCheck:
    nodes = [graph.find_node_by_name(name) for name in names]
    innermost = max((node.graph for node in nodes), key=lambda each: len(list(scopes_of(each))))
    if innermost is not graph:
        nodes = list(map(subgraph_regions.Hoisted(innermost).node, nodes))
    return extraction.keep_nodes(graph, nodes, checks)


def _keep_between(
    graph: Graph, source_names: Sequence[str], target_names: Sequence[str], checks: CheckSettings
) -> ModelCheck:
    """Without targets, the region ends at the outputs of the graph that has the sources."""
    scope = subgraph_regions.scope_of(graph, [*source_names, *target_names])
    sources = [scope.value(name) for name in source_names]
    targets = [scope.value(name) for name in target_names]
    if scope is not graph:
        hoisted = subgraph_regions.Hoisted(scope)
        sources = [hoisted.value(value) for value in sources]
        targets = [hoisted.value(value) for value in targets]
    return extraction.keep_between(graph, sources, targets or graph.outputs, checks)
