"""The order of passes: by stage, then by `after=` and `before=`, and otherwise as given."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gerewrite.errors import PluginError
from gerewrite.plugins.registry import Hooked
from gerewrite.plugins.stages import ORDER


def schedule(chosen: Sequence[Hooked]) -> list[Hooked]:
    """Sort passes into running order. A constraint on a pass that does not run at that stage is ignored."""
    return [each for stage in ORDER for each in _within_stage([each for each in chosen if each.stage == stage])]


def must_precede(first: Hooked, second: Hooked) -> bool:
    """Whether a constraint of either puts `first` before `second`."""
    if not second.item.after and not first.item.before:
        return False
    second_waits = first.item.name in second.item.after or first.full_name in second.item.after
    first_leads = second.item.name in first.item.before or second.full_name in first.item.before
    return second_waits or first_leads


def _within_stage(passes: list[Hooked]) -> list[Hooked]:
    # The pairs of positions at which the first pass must precede the second.
    edges = [
        (a, b)
        for (a, first), (b, second) in itertools.permutations(enumerate(passes), 2)
        if (first.item.before or second.item.after) and first.item is not second.item and must_precede(first, second)
    ]
    # Most are in order already, which saves importing networkx.
    if all(a < b for a, b in edges):
        return passes
    import networkx

    constraints: networkx.DiGraph[int] = networkx.DiGraph(edges)
    constraints.add_nodes_from(range(len(passes)))
    if not networkx.is_directed_acyclic_graph(constraints):
        names = [passes[edge[0]].item.name for edge in networkx.find_cycle(constraints)]
        raise PluginError(f"after= and before= put passes in a cycle: {' -> '.join([*names, names[0]])}")
    return [passes[index] for index in networkx.lexicographical_topological_sort(constraints)]
