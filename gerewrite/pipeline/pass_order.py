"""The order of passes: by stage, then by `after=` and `before=`, and otherwise as given."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.errors import PluginError
from gerewrite.pipeline.plugins import Hooked
from gerewrite.pipeline.stages import ORDER


def schedule(chosen: Sequence[Hooked]) -> list[Hooked]:
    """Sort passes into running order. A constraint on a pass that does not run at that stage is ignored."""
    return [each for stage in ORDER for each in _within_stage([each for each in chosen if each.stage == stage])]


def must_precede(first: Hooked, second: Hooked) -> bool:
    """Whether a constraint of either puts `first` before `second`."""
    return bool(
        {first.item.name, first.full_name} & {*second.item.after}
        or {second.item.name, second.full_name} & {*first.item.before}
    )


def _within_stage(passes: list[Hooked]) -> list[Hooked]:
    constrained = [index for index, each in enumerate(passes) if each.item.after or each.item.before]
    pairs = {pair for a in constrained for b in range(len(passes)) for pair in ((a, b), (b, a))}
    edges = sorted(
        (a, b) for a, b in pairs if passes[a].item is not passes[b].item and must_precede(passes[a], passes[b])
    )
    if all(a < b for a, b in edges):
        return passes
    import networkx

    constraints: networkx.DiGraph[int] = networkx.DiGraph(edges)
    constraints.add_nodes_from(range(len(passes)))
    if not networkx.is_directed_acyclic_graph(constraints):
        names = [passes[edge[0]].item.name for edge in networkx.find_cycle(constraints)]
        raise PluginError(f"after= and before= put passes in a cycle: {' -> '.join([*names, names[0]])}")
    return [passes[index] for index in networkx.lexicographical_topological_sort(constraints)]
