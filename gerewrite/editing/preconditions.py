"""The preconditions of a run of passes: what the user assumes, and what the model enforces."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gerewrite.analysis import assumptions, implied, input_bounds, invariants
from gerewrite.analysis.assumptions import Assumption, atoms_in
from gerewrite.analysis.reliance import Reliance
from gerewrite.analysis.samples import Sample
from gerewrite.editing import type_records
from gerewrite.errors import UsageError
from gerewrite.ir.dims import ANY_SIZE, Symbol, bounds_of, conditions_on
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.internals import state_of

# What is found of sizes lets inference find more. Real models need two or three rounds.
_MAX_ROUNDS = 6


class Preconditions:
    """Of a model as it is now. Raises `UsageError` if an assumption cannot hold, or a sample breaks it.

    `assumed` has the inputs' sizes by the user's word alone, and `sizes` with what the model enforces too.
    """

    def __init__(self, graph: Graph, assume: Sequence[str], samples: Sequence[Sample] = ()) -> None:
        self._graph = graph
        self._words = assumptions.words_in(assume)
        self._own = assumptions.own_sizes(graph)
        self._known, self._input_bounds = assumptions.read_assumptions(assume, graph, self._own)
        bounds = input_bounds.combined(self._input_bounds)
        self._has_comparisons = any(each.text != "names" for each in self._known)
        if assumptions.sizes_under(self._known, self._own) is None:
            raise UsageError(f"--assume: no sizes satisfy {' and '.join(repr(each.text) for each in self._known)}")
        type_records.record_types(graph)
        if self._own and "nonempty" in self._words:
            self._add(self._nonempty())
        for _ in range(_MAX_ROUNDS if self._own else 0):
            if not self._add_implied():
                break
        self._assumptions = [each for each in self._known if each.text]
        for sample in samples:
            assumptions.require_met(self._assumptions, sample, self._own)
            input_bounds.require_within(self._input_bounds, sample)
            if "finite" in self._words:
                assumptions.require_finite_sample(sample)
        self.assumed = replace(self._sizes_under(self._assumptions), input_bounds=bounds)
        self.sizes = self._sizes_under(self._known)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[Reliance]:
        """Have inference use them in the block. They hold only while the graph computes what it does now."""
        graph = self._graph
        inference_context = state_of(graph).types.inference_context
        try:
            if not self._changes_nothing(self.sizes):
                known = invariants.check_graph(graph)
                type_records.reinfer_with(graph, self.sizes)
                found = invariants.beyond(invariants.check_graph(graph), known) if self._has_comparisons else ()
                if found:
                    raise UsageError(f"--assume: the model runs at no such sizes: {invariants.describe(found)}")
            inference_context.words = frozenset(self._words)
            inference_context.input_bounds = self.assumed.input_bounds
            yield Reliance(graph, self._assumptions, self._own, self._input_bounds)
        finally:
            inference_context.input_bounds = {}
            inference_context.words = frozenset()
            if inference_context.sizes:
                type_records.reinfer_with(graph, NamedSizes())

    def _sizes_under(self, known: Sequence[Assumption]) -> NamedSizes:
        sizes = assumptions.sizes_under(known, self._own) or NamedSizes({}, self._own)
        return replace(sizes, trusts_names="names" in self._words)

    def _changes_nothing(self, sizes: NamedSizes) -> bool:
        """Whether the facts are as they are by the file's names, so that they need not be inferred again."""
        if state_of(self._graph).types.inference_context.on_trust and not sizes.trusts_names:
            return False
        is_bounded = any(bounds_of(size) != ANY_SIZE or conditions_on(size) for size in atoms_in(sizes.dims.values()))
        return not is_bounded and all(place.stated == dim for place, dim in sizes.dims.items())

    def _add(self, found: Assumption) -> bool:
        """Returns whether it is new. One that contradicts the others is left out, which is always safe."""
        if not found.names() or found in self._known:
            return False
        if assumptions.sizes_under([*self._known, found], self._own) is None:
            return False
        self._known.append(found)
        return True

    def _add_implied(self) -> bool:
        """One round of inference. Returns whether it has shown anything new."""
        graph = self._graph
        sizes = self._sizes_under(self._known)
        has_several = len(atoms_in(sizes.dims.values())) > 1
        if not has_several and self._changes_nothing(sizes):
            return self._add(implied.least_sizes(graph))
        matching = "matching" in self._words
        with type_records.supposing(graph, sizes):
            found = [implied.equations(graph, matching=matching), implied.least_sizes(graph)]
        if matching:
            # These bounds come from facts that rest on the assumption.
            found = [each._replace(text="matching") for each in found]
        return sum(map(self._add, found)) > 0

    def _nonempty(self) -> Assumption:
        """The outputs' shapes are plainest where no size is 0 or is broadcast, so that is where they are read off."""
        # A size may have to be 0, as under `--assume 'past==0'`.
        free = [place for place, dim in self._sizes_under(self._known).dims.items() if bounds_of(dim).most > 0]
        positive = Assumption("", (), [self._own[place] - 1 for place in free])
        with type_records.supposing(self._graph, self._sizes_under([*self._known, positive])):
            equal = implied.equations(self._graph, matching=True)
        merged = self._sizes_under([*self._known, positive, equal])
        emptying: set[Symbol] = set()
        # But the last token alone, `x[-1:]`, is seen to be missing only where its size may be 0.
        for sizes in (merged, self._sizes_under([*self._known, equal])):
            with type_records.supposing(self._graph, sizes):
                implied.equations(self._graph, matching=True)
                emptying |= implied.sizes_that_empty_an_output(self._graph)
        bounds = [self._own[place] - 1 for place, dim in merged.dims.items() if dim in emptying]
        return Assumption("nonempty", (), bounds)
