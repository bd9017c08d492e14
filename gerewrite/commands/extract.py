"""`extract`: a model that is a region of another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gerewrite.commands.apply import root_of
from gerewrite.errors import EditError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.transforms import extraction, subgraph_regions
from gerewrite.transforms.preparation import Dims, Preparation, Shapes


def extract(
    model: Model,
    nodes: str | Iterable[str] = (),
    *,
    sources: str | Iterable[str] = (),
    targets: str | Iterable[str] = (),
    opset: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    batch: int | str | None = None,
    verify: bool = True,
) -> Model:
    """A new model of the named nodes, or of what lies between the tensors `sources` and `targets`.

    It has the region's shapes and constants. `model` stays as it is. The other keywords are as for `apply`.
    """
    root_of(model)
    nodes, sources, targets = map(_names, (nodes, sources, targets))
    if bool(nodes) == bool(sources or targets):
        raise UsageError("extract takes either --node, or --from and --to")
    region = model.copy()
    with bulk_work():
        Preparation(opset, dims, batch, shapes, verify)(region.graph)
        try:
            if nodes:
                _keep_nodes(region.graph, nodes)
            else:
                _keep_between(region.graph, sources, targets)
        except EditError as error:
            raise UsageError(f"{model.path or model.graph.name}: {error}") from None
    return region


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _keep_nodes(graph: Graph, names: Sequence[str]) -> None:
    nodes = [graph.find_node_by_name(name) for name in names]
    innermost = max((node.graph for node in nodes), key=lambda each: len(list(each.scopes())))
    if innermost is not graph:
        nodes = list(map(subgraph_regions.Hoisted(innermost).node, nodes))
    extraction.keep_nodes(graph, nodes)


def _keep_between(graph: Graph, source_names: Sequence[str], target_names: Sequence[str]) -> None:
    """Without targets, the region ends at the outputs of the graph that has the sources."""
    scope = subgraph_regions.scope_of(graph, [*source_names, *target_names])
    sources = [scope.value(name) for name in source_names]
    targets = [scope.value(name) for name in target_names]
    if scope is not graph:
        hoisted = subgraph_regions.Hoisted(scope)
        sources = [hoisted.value(value) for value in sources]
        targets = [hoisted.value(value) for value in targets]
    extraction.keep_between(graph, sources, targets or graph.outputs)
