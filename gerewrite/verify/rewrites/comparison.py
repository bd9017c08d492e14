"""Compares the two sides of a rewrite: by proof where that can be had, and else on samples.

The sites of one structure share a comparison, and with it their loaded models and, where they can, their verdict.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, Facts, is_float
from gerewrite.ir.internals import tensor_of
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.exporting import UnverifiableError, draft, finish
from gerewrite.verify.inputs import plans
from gerewrite.verify.inputs.plans import Coverage, Draw
from gerewrite.verify.regions import Region
from gerewrite.verify.rewrites import reduction
from gerewrite.verify.rewrites.stacks import Backlog, WeightRuns
from gerewrite.verify.runtime.mapped import Feed, Mapped, feed_of, is_large
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import PROVED, Verdict

if TYPE_CHECKING:
    from gerewrite.verify.reals.proof import RealProver
    from gerewrite.verify.solver.logic import Workspace
    from gerewrite.verify.solver.proof import Answer

# The solver is not asked about larger regions.
_MAX_NODES = 300
# A constant above this stands for infinity, and says nothing of how large an ordinary input is.
_MAX_REACH = 1e15
# A weight so many times as large as those that the structure has been tried on may overflow where they did not.
_UNUSUAL = 8


class RegionPair(NamedTuple):
    """The two sides of one rewrite. An input's number is its place in `leaves`."""

    old: Region
    new: Region
    leaves: list[Value]

    @property
    def numbers(self) -> dict[Value, int]:
        """Each input's number."""
        return {leaf: number for number, leaf in enumerate(self.leaves)}

    def constants(self) -> dict[int, Feed]:
        """The known values among the inputs. A weight that a dump lacks is sampled."""
        feeds = {number: feed_of(tensor_of(leaf)) for number, leaf in enumerate(self.leaves)}
        return {number: feed for number, feed in feeds.items() if feed is not None}


@dataclasses.dataclass
class Means:
    """What the comparisons of one run have at hand."""

    seed: int = 0
    # Whether ONNX's own evaluator decides even where onnxruntime is installed.
    reference: bool = False
    # Whether the user has assumed that no value is NaN or infinite, but for what masks put there.
    finite: bool = False
    # Whether the last regions that the exact solver could not prove equal have differed.
    is_wary: bool = False
    backlog: Backlog = dataclasses.field(default_factory=Backlog)

    @functools.cached_property
    def workspace(self) -> Workspace:
        """Imported on first use, since z3 takes as long to load as a small run does."""
        from gerewrite.verify.solver.logic import Workspace

        return Workspace()


class Criteria(NamedTuple):
    """What the two sides of a site are held to."""

    tolerance: float = 0.0
    # Whether no input but a mask holds a NaN or an infinity.
    finite: bool = False
    # Whether something later can tell 0 from -0.
    signed_zeros: bool = False
    # Whether a Softmax may read the results, so that an input may be a mask of the least float.
    makes_scores: bool = False


class Comparison:
    """Raises `UnverifiableError` if the regions cannot be written as ONNX. `facts` has each input's type by number."""

    def __init__(
        self, site: RegionPair, facts: Sequence[Facts], criteria: Criteria, means: Means, *, is_guess: bool
    ) -> None:
        self.facts = facts
        self.is_guess = is_guess
        self._criteria = criteria
        self._tolerance = criteria.tolerance
        self._means = means
        self._numbers = site.numbers
        self._drafts = [draft(side, self._numbers, facts) for side in (site.old, site.new)]
        # Nothing can be proved of inputs whose types are guessed.
        is_small = len(site.old.nodes) + len(site.new.nodes) <= _MAX_NODES
        self._asks_solver = is_small and not is_guess
        self._answers: dict[Hashable, Answer] = {}
        # How many sites have had nothing but samples.
        self._sites = 0
        # The largest element among the weights that have had every kind of sample. Random ones are about 1.
        self._peak = 1.0
        self._proof: Verdict | None = None
        self._on_drawn_weights: Verdict | None = None
        self._of_first_proved: Verdict | None = None
        self._last: tuple[list[Tensor | None], Verdict] | None = None
        self._trial: Trial | UnverifiableError | None = None
        self._reduced: list[Trial] | None = None
        self._weight_runs: dict[Hashable, WeightRuns] = {}
        if is_guess:
            self.trial().probe(site.constants())

    def trial(self) -> Trial:
        """Both sides, loaded in a runtime. A proof may spare that."""
        if self._trial is None:
            try:
                old, new = (Side(finish(each)) for each in self._drafts)
                self._trial = self._new_trial(old, new, self._numbers, self.facts)
            except UnverifiableError as error:
                self._trial = error
        if isinstance(self._trial, UnverifiableError):
            raise self._trial
        return self._trial

    def _new_trial(
        self, old: Region | Side, new: Region | Side, numbers: Mapping[Value, int], facts: Sequence[Facts]
    ) -> Trial:
        criteria = self._criteria
        return Trial(
            old,
            new,
            numbers,
            facts,
            reference=self._means.reference,
            finite=criteria.finite,
            signed_zeros=criteria.signed_zeros,
            makes_scores=criteria.makes_scores,
        )

    def verdict(self, site: RegionPair) -> Verdict:
        """For a site of this structure, on its own weights, unless a proof holds for any."""
        if self._proof is not None:
            return self._proof
        weights = {number: leaf for number, leaf in enumerate(site.leaves) if regions.is_weight(leaf)}
        tensors = [tensor_of(leaf) for leaf in weights.values()]
        if self._last is None or not all(map(_are_alike, self._last[0], tensors)):
            try:
                self._last = tensors, self._new_verdict(site, weights)
            except UnverifiableError as error:
                self._last = tensors, Verdict(unverified=str(error))
        return self._last[1]

    def _new_verdict(self, site: RegionPair, weights: Mapping[int, Value]) -> Verdict:
        given = site.constants()
        # A weight that both sides read may be any tensor. Of one that a rule has computed, the values matter.
        shared = {number for number, leaf in weights.items() if leaf in site.old.leaves and leaf in site.new.leaves}
        known = _solver_constants(given, shared) if self._asks_solver else {}
        answer = self._ask(site, known, exact_floats=False)
        if answer is not None and answer.is_proved:
            verdict = self._proved(site, given)
            verdict = verdict.but(may_flip_zeros=verdict.may_flip_zeros or answer.may_flip_zeros)
            if verdict.is_proved and weights.keys().isdisjoint(known):
                self._proof = verdict
            return verdict
        suggested = answer.samples if answer else ()
        # To fail at a proof takes far longer than to find a difference. So after one, the samples go first.
        sampled = self._sampled_on_its_weights(site, given, weights, suggested) if self._means.is_wary else None
        is_refuted = sampled is not None and sampled.different is not None
        over_reals = None if answer is None or is_refuted else self._real_prover.answer(given, weights)
        if over_reals is not None and over_reals.is_proved:
            peak = _peak([feed for number, feed in given.items() if number in weights])
            verdict = self._sampled_for_rounding(site, given, peak, suggested, seeks_sizes=over_reals.has_premises)
        else:
            verdict = sampled or self._sampled_on_its_weights(site, given, weights, suggested)
            # An approximation parts from the original everywhere.
            if over_reals is not None and verdict.is_equal and not self._tolerance:
                verdict = self._tried_on(over_reals.samples(), given, verdict)
        self._means.is_wary = verdict.different is not None
        if answer is None:
            # A region of constants has had its one run. Where that has not given the same bits, a proof says more.
            is_open = self._asks_solver and verdict.is_equal and not verdict.is_proved
            is_proved = is_open and self._real_prover.answer(given, weights).is_proved
            return verdict.but(is_proved_over_reals=is_proved)
        verdict = verdict.but(holds_for_numbers=answer.holds_for_numbers)
        if answer.has_float_arithmetic and verdict.is_equal and not verdict.is_proved:
            return self._with_exact_floats(site, given, known, verdict)
        return verdict.but(is_provable=answer.is_complete and not answer.has_float_arithmetic)

    def _sampled_for_rounding(
        self, site: RegionPair, given: Mapping[int, Feed], peak: float, suggested: Sequence[Draw], *, seeks_sizes: bool
    ) -> Verdict:
        """For a site that is proved over the reals. Only the first of a structure needs every kind of value."""
        trial, first = self.trial(), self._of_first_proved
        if first is not None and peak <= _UNUSUAL * self._peak and not trial.has_steps(given):
            verdict = self._on_its_weights(site, given, seeks_sizes=seeks_sizes)
            verdict = verdict.but(may_flip_zeros=verdict.may_flip_zeros or first.may_flip_zeros)
        else:
            verdict = self._sampled(site, given, suggested, seeks_sizes=seeks_sizes)
            if verdict.is_equal and math.isfinite(peak):
                self._of_first_proved, self._peak = verdict, max(self._peak, peak)
        return verdict.but(is_proved_over_reals=verdict.is_equal)

    def _sampled_on_its_weights(
        self, site: RegionPair, given: Mapping[int, Feed], weights: Mapping[int, Value], suggested: Sequence[Draw]
    ) -> Verdict:
        self._sites += 1
        are_kept = all(leaf in site.old.leaves and is_float(leaf.dtype) for leaf in weights.values())
        if self._sites == 2 and are_kept and not self.trial().has_steps(given):
            scalars = {number: feed for number, feed in given.items() if number not in weights}
            self._on_drawn_weights = self._sampled(site, scalars, suggested)
        peak = _peak([feed for number, feed in given.items() if number in weights]) if are_kept else 0.0
        is_usual = are_kept and peak <= _UNUSUAL * self._peak
        if is_usual and (drawn := self._on_drawn_weights) is not None and drawn.is_equal:
            # The structure has had every kind of sample twice. What is left to try is these weights.
            verdict = self._on_its_weights(site, given, seeks_sizes=True)
            verdict = verdict.but(may_flip_zeros=verdict.may_flip_zeros or drawn.may_flip_zeros)
        else:
            verdict = self._sampled(site, given, suggested)
            if verdict.is_equal and math.isfinite(peak):
                self._peak = max(self._peak, peak)
        return verdict

    def _on_its_weights(self, site: RegionPair, given: Mapping[int, Feed], *, seeks_sizes: bool) -> Verdict:
        """The samples that each site gets, once its structure has had all the others."""
        if (key := (seeks_sizes, *given)) not in self._weight_runs:
            means, trial = self._means, self.trial()
            run = functools.partial(
                trial.run,
                tolerance=self._tolerance,
                seed=means.seed,
                coverage=Coverage.WEIGHTS,
                seeks_sizes=seeks_sizes,
            )
            weights = [number for number in given if regions.is_weight(site.leaves[number])]
            self._weight_runs[key] = WeightRuns(trial, run, weights, self._tolerance, means.backlog)
        return self._weight_runs[key].verdict(given)

    def _ask(self, site: RegionPair, known: Mapping[int, Array], *, exact_floats: bool) -> Answer | None:
        # One run of a region of constants shows all that there is to see.
        only_computes = all(leaf.is_const for leaf in site.leaves) and any(is_float(each.dtype) for each in self.facts)
        if not self._asks_solver or only_computes:
            return None
        from gerewrite.verify.solver.proof import Question, ask

        key = (exact_floats, *((number, _summary(array)) for number, array in known.items()))
        if key not in self._answers:
            old, new = (each.graph for each in self._drafts)
            question = Question(old, new, self.facts, known, _reach(known), self._criteria.signed_zeros)
            self._answers[key] = ask(self._means.workspace, question, exact_floats=exact_floats)
        return self._answers[key]

    @functools.cached_property
    def _real_prover(self) -> RealProver:
        from gerewrite.verify.reals.proof import RealProver

        old, new = (each.graph for each in self._drafts)
        return RealProver(self._means.workspace, old, new, self.facts)

    def _proved(self, site: RegionPair, given: Mapping[int, Feed]) -> Verdict:
        """A proof is about what operators mean. Whether the runtime can load and run the new ones is another matter."""
        if not site.new.nodes:
            return PROVED
        trial = self.trial()
        coverage = Coverage.NONE if trial.is_large else Coverage.SIZES
        verdict = trial.run(given, self._tolerance, seed=self._means.seed, coverage=coverage)
        return verdict.but(is_proved=verdict.is_equal)

    def _sampled(
        self, site: RegionPair, given: Mapping[int, Feed], suggested: Sequence[Draw], *, seeks_sizes: bool = True
    ) -> Verdict:
        """What a smaller version of the region shows need not be true of it, so only agreement counts there."""
        trial, seed = self.trial(), self._means.seed
        coverage, may_flip_zeros = Coverage.ALL, False
        for smaller in self._smaller(site, given) if trial.is_large else ():
            scaled = {number: feed for number, feed in given.items() if self.facts[number].data is None}
            if (reduced := smaller.run(scaled, self._tolerance, seed=seed, seeks_sizes=seeks_sizes)).is_equal:
                coverage, may_flip_zeros = Coverage.SIZES, reduced.may_flip_zeros
        verdict = trial.run(
            given, self._tolerance, seed=seed, suggested=suggested, coverage=coverage, seeks_sizes=seeks_sizes
        )
        return verdict.but(may_flip_zeros=verdict.may_flip_zeros or may_flip_zeros)

    def _smaller(self, site: RegionPair, given: Mapping[int, Feed]) -> list[Trial]:
        """The trial of the first reduction that is small enough and runs, if there is one."""
        if self._reduced is None:
            self._reduced = []
            constants = [number for number, leaf in enumerate(site.leaves) if leaf.is_const]
            for facts in reduction.reductions(self.facts, constants):
                if reduction.largest_leaf(facts, constants) > plans.BIG // 4:
                    continue
                try:
                    trial = self._new_trial(site.old, site.new, site.numbers, facts)
                    trial.probe({number: feed for number, feed in given.items() if facts[number].data is None})
                except UnverifiableError:
                    continue
                self._reduced.append(trial)
                break
        return self._reduced

    def _with_exact_floats(
        self, site: RegionPair, given: Mapping[int, Feed], known: Mapping[int, Array], sampled: Verdict
    ) -> Verdict:
        """Sides that have differed by an ulp cannot be proved equal, and without a step they cannot part suddenly."""
        trial = self.trial()
        may_part = not self._tolerance and trial.has_steps(given)
        if not (sampled.is_exact or may_part):
            return sampled
        answer = self._ask(site, known, exact_floats=True)
        if answer is not None and answer.is_proved:
            return sampled.but(is_proved=True, may_flip_zeros=answer.may_flip_zeros)
        return sampled if answer is None or self._tolerance else self._tried_on(answer.samples, given, sampled)

    def _tried_on(self, samples: Sequence[Draw], given: Mapping[int, Feed], sampled: Verdict) -> Verdict:
        """What a prover has found counts only if the runtime confirms it."""
        if not samples:
            return sampled
        tried = self.trial().run(given, seed=self._means.seed, suggested=samples, coverage=Coverage.NONE)
        return tried if tried.different else sampled


def _solver_constants(given: Mapping[int, Feed], left_open: set[int]) -> dict[int, Array]:
    """The constants that the solver is to take at their values: those that it can write down."""
    from gerewrite.verify.solver.interpreter import can_write_down

    arrays = {number: feed for number, feed in given.items() if not isinstance(feed, Mapped)}
    return {number: array for number, array in arrays.items() if number not in left_open and can_write_down(array)}


def _are_alike(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two weights of one type are known to be equal, as the ones are that a rule makes at each site."""
    if a is b or a is None or b is None or is_large(a):
        return a is b
    first, second = a.array(), b.array()
    return first is not None and second is not None and first.tobytes() == second.tobytes()


def _peak(weights: Sequence[Feed]) -> float:
    """The size of the largest element, or NaN if there is one. Weights that lie in their file are not read for this."""
    arrays = [feed for feed in weights if not isinstance(feed, Mapped) and feed.size]
    sizes = [abs(float(end)) for array in arrays for end in (array.min(), array.max())]
    return math.nan if any(map(math.isnan, sizes)) else max(sizes, default=0.0)


def _summary(array: Array) -> bytes:
    """Enough of a constant that the solver can write down to tell it from another of its type."""
    return array.reshape(-1)[:256].tobytes()


def _reach(constants: Mapping[int, Array]) -> float:
    """The size of the largest constant."""
    sizes = (abs(array.reshape(-1)[:256].astype(np.float64)) for array in constants.values())
    return max((float(size[size <= _MAX_REACH].max(initial=0)) for size in sizes), default=0.0)
