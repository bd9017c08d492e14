"""Compares the two sides of a rewrite: by proof where that can be had, and else on samples.

The sites of one structure share a comparison, and with it their loaded models and, where they can, their verdict.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, Facts, is_float
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.verify import plans, reduction, regions
from gerewrite.verify.lowering import UnverifiableError, draft, finish
from gerewrite.verify.mapped import Feed, Mapped, feed_of
from gerewrite.verify.plans import Coverage, Draw
from gerewrite.verify.regions import Region
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import PROVED, Verdict

if TYPE_CHECKING:
    from gerewrite.verify.solver.logic import Prover
    from gerewrite.verify.solver.proof import Answer

# The solver is not asked about larger regions; nor again about a structure once it has failed on this many sites.
_MAX_NODES, _MAX_FAILED_SITES = 300, 4
# A question with exact float arithmetic may take a hundred times as long as another. A run gets this many.
_EXACT_QUESTIONS = 8
# A constant above this stands for infinity, and says nothing of how large an ordinary input is.
_MAX_REACH = 1e15


class Site(NamedTuple):
    """The two sides of one rewrite. A leaf's number is its place in `leaves`."""

    old: Region
    new: Region
    leaves: list[Value]

    @property
    def numbers(self) -> dict[Value, int]:
        """Each leaf's number."""
        return {leaf: number for number, leaf in enumerate(self.leaves)}

    def constants(self) -> dict[int, Feed]:
        """The known values among the leaves. A weight that a dump lacks is sampled."""
        feeds = {number: feed_of(leaf.tensor()) for number, leaf in enumerate(self.leaves)}
        return {number: feed for number, feed in feeds.items() if feed is not None}


@dataclasses.dataclass
class Means:
    """What the comparisons of one run have at hand."""

    seed: int = 0
    # Whether ONNX's own evaluator decides even where onnxruntime is installed.
    reference: bool = False
    # Whether the user has assumed that no value is NaN or infinite, but for what masks put there.
    finite: bool = False
    exact_questions: int = _EXACT_QUESTIONS

    @functools.cached_property
    def prover(self) -> Prover:
        """Imported on first use, since z3 takes as long to load as a small run does."""
        from gerewrite.verify.solver.logic import Prover

        return Prover()


@functools.cache
def has_solver() -> bool:
    """Whether z3 is installed."""
    return importlib.util.find_spec("z3") is not None


class Comparison:
    """Raises `UnverifiableError` if the regions cannot be written as ONNX. `facts` has each leaf's type by number."""

    def __init__(self, site: Site, facts: Sequence[Facts], tolerance: float, means: Means, *, is_guess: bool) -> None:
        self.facts = facts
        self._tolerance = tolerance
        self._means = means
        self._numbers = site.numbers
        self._drafts = [draft(side, self._numbers, facts) for side in (site.old, site.new)]
        # Nothing can be proved of leaves whose types are guessed.
        is_small = len(site.old.nodes) + len(site.new.nodes) <= _MAX_NODES
        self._failures_left = _MAX_FAILED_SITES if is_small and not is_guess and has_solver() else 0
        self._sites = 0
        self._for_any_weights: Verdict | None = None
        self._last: tuple[list[Tensor | None], Verdict] | None = None
        self._trial: Trial | UnverifiableError | None = None
        self._reduced: list[Trial] | None = None
        if is_guess:
            self.trial().probe(site.constants())

    def trial(self) -> Trial:
        """Both sides, loaded in a runtime. A proof may spare that."""
        if self._trial is None:
            try:
                old, new = (Side(finish(each)) for each in self._drafts)
                self._trial = Trial(old, new, self._numbers, self.facts, reference=self._means.reference)
            except UnverifiableError as error:
                self._trial = error
        if isinstance(self._trial, UnverifiableError):
            raise self._trial
        return self._trial

    def verdict(self, site: Site) -> Verdict:
        """For a site of this structure."""
        if self._for_any_weights is not None:
            return self._for_any_weights
        weights = {number: leaf for number, leaf in enumerate(site.leaves) if regions.is_weight(leaf)}
        tensors = [leaf.tensor() for leaf in weights.values()]
        if self._last is None or self._last[0] != tensors:
            try:
                self._last = tensors, self._new_verdict(site, weights)
            except UnverifiableError as error:
                self._last = tensors, Verdict(unverified=str(error))
        return self._last[1]

    def _new_verdict(self, site: Site, weights: Mapping[int, Value]) -> Verdict:
        self._sites += 1
        given = site.constants()
        # A weight that both sides read may be any tensor. Of one that a rule has computed, the values matter.
        shared = {number for number, leaf in weights.items() if leaf in site.old.leaves and leaf in site.new.leaves}
        known = _solver_constants(given, shared) if self._failures_left else {}
        answer = self._ask(site, known, exact_floats=False)
        if answer is not None and answer.is_proved:
            verdict = self._proved(site, given)
            if verdict.is_proved and weights.keys().isdisjoint(known):
                self._for_any_weights = verdict
            return verdict
        suggested = answer.samples if answer else ()
        are_kept = all(leaf in site.old.leaves and is_float(leaf.dtype) for leaf in weights.values())
        if self._sites == 2 and are_kept:
            scalars = {number: feed for number, feed in given.items() if number not in weights}
            verdict = self._sampled(site, scalars, suggested)
            if verdict.is_equal:
                self._for_any_weights = verdict
                return verdict
        verdict = self._sampled(site, given, suggested)
        if answer is not None and answer.has_float_arithmetic and verdict.is_equal and not verdict.is_proved:
            verdict = self._with_exact_floats(site, given, known, verdict)
        if answer is not None and not verdict.is_proved:
            self._failures_left -= 1
        return verdict

    def _ask(self, site: Site, known: Mapping[int, Array], *, exact_floats: bool) -> Answer | None:
        # One run of a region of constants shows all that there is to see.
        only_computes = all(leaf.is_const for leaf in site.leaves) and any(is_float(each.dtype) for each in self.facts)
        if not self._failures_left or only_computes:
            return None
        from gerewrite.verify.solver.proof import Question, ask

        old, new = (each.graph for each in self._drafts)
        question = Question(old, new, self.facts, known, _reach(known))
        return ask(self._means.prover, question, exact_floats=exact_floats)

    def _proved(self, site: Site, given: Mapping[int, Feed]) -> Verdict:
        """A proof is about what operators mean. Whether the runtime can load and run the new ones is another matter."""
        if not site.new.nodes:
            return PROVED
        trial = self.trial()
        coverage = Coverage.NONE if trial.is_large else Coverage.SIZES
        verdict = trial.run(given, self._tolerance, seed=self._means.seed, coverage=coverage)
        return dataclasses.replace(verdict, is_proved=verdict.is_equal)

    def _sampled(self, site: Site, given: Mapping[int, Feed], suggested: Sequence[Draw]) -> Verdict:
        """What a smaller version of the region shows need not be true of it, so only agreement counts there."""
        trial, seed = self.trial(), self._means.seed
        coverage = Coverage.ALL
        for smaller in self._smaller(site, given) if trial.is_large else ():
            scaled = {number: feed for number, feed in given.items() if self.facts[number].data is None}
            if smaller.run(scaled, self._tolerance, seed=seed).is_equal:
                coverage = Coverage.SIZES
        return trial.run(given, self._tolerance, seed=seed, suggested=suggested, coverage=coverage)

    def _smaller(self, site: Site, given: Mapping[int, Feed]) -> list[Trial]:
        """The trial of the first reduction that is small enough and runs, if there is one."""
        if self._reduced is None:
            self._reduced = []
            constants = [number for number, leaf in enumerate(site.leaves) if leaf.is_const]
            for facts in reduction.reductions(self.facts, constants):
                if reduction.largest_leaf(facts, constants) > plans.BIG // 4:
                    continue
                try:
                    trial = Trial(site.old, site.new, site.numbers, facts, reference=self._means.reference)
                    trial.probe({number: feed for number, feed in given.items() if facts[number].data is None})
                except UnverifiableError:
                    continue
                self._reduced.append(trial)
                break
        return self._reduced

    def _with_exact_floats(
        self, site: Site, given: Mapping[int, Feed], known: Mapping[int, Array], sampled: Verdict
    ) -> Verdict:
        """Sides that have differed by an ulp cannot be proved equal, and without a step they cannot part suddenly."""
        trial = self.trial()
        may_part = not self._tolerance and trial.has_steps(given)
        if not (sampled.is_exact or may_part) or not self._means.exact_questions:
            return sampled
        self._means.exact_questions -= 1
        answer = self._ask(site, known, exact_floats=True)
        if answer is None or answer.is_proved:
            return dataclasses.replace(sampled, is_proved=answer is not None)
        if not answer.samples or self._tolerance:
            return sampled
        tried = trial.run(given, seed=self._means.seed, suggested=answer.samples, coverage=Coverage.NONE)
        return tried if tried.different else sampled


def _solver_constants(given: Mapping[int, Feed], left_open: set[int]) -> dict[int, Array]:
    """The constants that the solver is to take at their values: those that it can write down."""
    from gerewrite.verify.solver.interpreter import can_write_down

    arrays = {number: feed for number, feed in given.items() if not isinstance(feed, Mapped)}
    return {number: array for number, array in arrays.items() if number not in left_open and can_write_down(array)}


def _reach(constants: Mapping[int, Array]) -> float:
    """The size of the largest constant."""
    sizes = (abs(array.reshape(-1)[:256].astype(np.float64)) for array in constants.values())
    return max((float(size[size <= _MAX_REACH].max(initial=0)) for size in sizes), default=0.0)
