"""The premises of a run of passes: what the user assumes, what the samples refute, and what the model enforces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gerewrite.analysis import assumptions, invariants, type_commits
from gerewrite.analysis.enforced import sizes_never_zero
from gerewrite.analysis.reliance import Reliance
from gerewrite.analysis.samples import Sample
from gerewrite.errors import UsageError
from gerewrite.ir.beliefs import NamedSizes
from gerewrite.ir.dims import Bounds, Symbol, atom, bounds_of, conditions_on, replace_atoms
from gerewrite.ir.graph import Graph


class Premises:
    """`assumed` is how names are read by the user's word alone, before inference adds to it."""

    def __init__(self, graph: Graph, assume: Sequence[str], samples: Sequence[Sample] = ()) -> None:
        self._graph = graph
        self._assumptions = assumptions.read_assumptions(assume, graph)
        refuted = assumptions.refuted_by(samples, graph, self._assumptions)
        self.assumed = assumptions.assumed_sizes(self._assumptions, refuted)

    @contextmanager
    def in_force(self) -> Iterator[Reliance]:
        """Have inference use them in the block. They hold only while the graph computes what it does now."""
        graph = self._graph
        try:
            self._assume()
            never_zero: set[Symbol] = set()
            while found := sizes_never_zero(graph) - never_zero:
                never_zero |= found
                type_commits.believe(graph, _at_least_one(graph.state.types.beliefs.sizes, found))
            yield Reliance(graph, self._assumptions, never_zero)
        finally:
            if graph.state.types.beliefs.sizes:
                type_commits.believe(graph, NamedSizes())

    def _assume(self) -> None:
        graph = self._graph
        type_commits.commit_types(graph)
        if not self.assumed:
            return
        known = invariants.check_graph(graph)
        type_commits.believe(graph, self.assumed)
        if found := invariants.beyond(invariants.check_graph(graph), known):
            raise UsageError(f"--assume: the model runs at no such sizes: {invariants.describe(found)}")


def _at_least_one(sizes: NamedSizes, names: set[Symbol]) -> NamedSizes:
    raised = {name: atom(name, Bounds(1, max(bounds_of(name).most, 1)), conditions_on(name)) for name in names}
    meanings = {name: replace_atoms(dim, raised) for name, dim in sizes.meanings.items()}
    return replace(sizes, meanings=meanings | raised)
