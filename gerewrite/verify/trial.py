"""Two regions, loaded and run side by side on the same samples."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gerewrite.ir.desc import Array, Facts, is_float
from gerewrite.ir.dims import format_dim, format_shape
from gerewrite.ir.value import Value
from gerewrite.verify import sides
from gerewrite.verify.exporting import UnverifiableError, export
from gerewrite.verify.inputs import plans, sampler
from gerewrite.verify.inputs.boundaries import Boundaries
from gerewrite.verify.inputs.plans import Coverage, Draw, Plan
from gerewrite.verify.inputs.sampler import Kind
from gerewrite.verify.inputs.sizes import Sizes
from gerewrite.verify.process import CrashError, RunError, StallError
from gerewrite.verify.regions import Region
from gerewrite.verify.runtime.mapped import Feed, Feeds
from gerewrite.verify.runtime.runtimes import Outcome
from gerewrite.verify.sides import Nudging, Side, UnloadableError
from gerewrite.verify.tolerance import Gap, Standard, epsilon, flipped_zero, is_lost_in_noise, judge
from gerewrite.verify.verdict import Fault, Verdict
from gerewrite.verify.worker import Limits

# A run on random inputs gets this long, and a second more for each million elements. A user's sample has no limit.
_SECONDS, _SECONDS_WITH_LOOP, _ELEMENTS_PER_SECOND = 10, 3, 1e6
# How many times as long a replacement may take.
_SLOWDOWN = 3
# A run on random inputs may take this much memory, and more for large tensors.
_BYTES, _BYTES_PER_ELEMENT = 3 << 30, 16
# An original that fails at small sizes is tried at larger ones, but not on more elements than this.
_MOST_IN_SEARCH = 1 << 23
# After each crash the runtime has to start again.
_MAX_CRASHES = 3
# How often a random original must repeat itself before its results are compared, and before a difference counts.
_REPEATS, _REPEATS_FOR_A_FAULT = 1, 16
# A result that is the same with either of these for a NaN is taken not to depend on that element.
_IN_PLACE_OF_NAN = (-1e4, 1e4)
# In bytes. Larger results are not copied to be compared.
_MOST_COPIED = 1 << 22
_FLOAT32 = np.dtype(np.float32)


class _NeverRunsError(UnverifiableError):
    """The original fails on every sample."""


class Run(NamedTuple):
    """A sample on which the original has run."""

    draw: Draw
    feeds: Feeds
    limits: Limits
    results: list[Array]


# Samples, each with the replacement's results.
Log: TypeAlias = list[tuple[Run, list[Array]]]


class Trial:
    """Raises `UnverifiableError` if the regions cannot be run. `facts` has the type of each leaf, by number.

    Only the first `decisive` outputs decide; the rest say where a difference starts. For `is_whole`
    sides, which are models, the check is a light one: fewer kinds of samples, and more room for rounding.
    With `finite`, only masks hold infinities. With `signed_zeros`, 0 and -0 are different results.
    With `makes_scores`, a Softmax may read the results.
    """

    def __init__(
        self,
        old: Region | Side,
        new: Region | Side,
        numbers: Mapping[Value, int],
        facts: Sequence[Facts],
        *,
        decisive: int | None = None,
        reference: bool = False,
        is_whole: bool = False,
        finite: bool = False,
        signed_zeros: bool = False,
        makes_scores: bool = False,
    ) -> None:
        self.old = old if isinstance(old, Side) else Side(export(old, numbers, facts))
        self.new = new if isinstance(new, Side) else Side(export(new, numbers, facts))
        before = self.old.exported
        weights = {number for leaf, number in numbers.items() if leaf.is_const and is_float(facts[number].dtype)}
        self.plan = Plan(before, self.new.exported, facts, weights, finite=finite)
        self._weight_names = {f"leaf{number}" for number in weights}
        self._decisive = len(before.model.graph.output) if decisive is None else decisive
        self._is_whole = is_whole
        self._finite = finite
        self._signed_zeros = signed_zeros
        self._makes_scores = makes_scores
        self._has_loop = before.has_loop or self.new.exported.has_loop
        # A float16 input that is only cast says nothing of the precision in which a region computes.
        casts = [] if is_whole else [value for value in before.graph.inputs if _is_only_cast(value)]
        precise = {value.name for value in casts} - self._weight_names
        dtypes = [np.dtype(facts[number].dtype) for number in before.leaves.values() if f"leaf{number}" not in precise]
        dtypes += [port.node.outputs[0].dtype or _FLOAT32 for value in casts for port in value.uses]
        if self.plan.needs.has_float_attributes:
            dtypes.append(_FLOAT32)
        self._eps = epsilon(dtypes)
        self._start: tuple[Sizes, bool] | None = None
        # The first input of the latest comparison.
        self._opening: Run | None = None
        self._crashes = 0
        # Why some output could not be compared, although both sides ran.
        self._doubt: str | None = None
        self._unloadable: str | None = None
        usual = next(self.plan.chooser.candidates(), {})
        variables = [number for leaf, number in numbers.items() if not leaf.is_const]
        # Whether its samples are costly. Weights are not drawn, and so do not count.
        self.is_large = max(self.plan.elements(usual, set(variables)), self.plan.work(usual) // 8) > plans.BIG
        # With 0, a run takes all the cores.
        self.threads = 0 if self.plan.elements(usual) > plans.BIG else 1
        try:
            sides.load_both(self.old, self.new, reference=reference, threads=self.threads)
        except UnloadableError as error:
            self._unloadable = f"{Fault.UNLOADABLE.value}: {error}"

    def run(
        self,
        given: Mapping[int, Feed],
        tolerance: float = 0.0,
        *,
        seed: int = 0,
        suggested: Sequence[Draw] = (),
        coverage: Coverage | None = None,
        seeks_sizes: bool = True,
        log: Log | None = None,
    ) -> Verdict:
        """Compare on samples of the leaves that are not `given`.

        Unless it `seeks_sizes`, it leaves out those that only look for a size or a row at which the sides differ.
        Each sample on which they agree is added to the `log`.
        """
        if coverage is None:
            coverage = Coverage.SCALES if self.is_large else Coverage.ALL
        rng = np.random.default_rng(seed)
        further = functools.partial(self._further_draws, given, tolerance, coverage, seeks_sizes=seeks_sizes)
        batches = self._drawn_runs(given, rng, suggested, further if coverage > Coverage.NONE else None)
        # Without an input or a size to vary, there is nothing that one run has not shown.
        is_exhaustive = not self.plan.chooser.atoms and not self.plan.read(given) and not self.old.exported.has_random
        needs_a_result = coverage > Coverage.NONE
        verdict = self._verdict(
            batches, given, tolerance, log, needs_a_result=needs_a_result, is_exhaustive=is_exhaustive
        )
        return verdict.but(is_proved=is_exhaustive and verdict.is_exact and verdict.runs > 0)

    def has_steps(self, given: Mapping[int, Feed]) -> bool:
        """Whether either side has an operator that jumps or bends."""
        return self._boundaries(given).has_steps

    def run_on(self, given: Mapping[int, Feed], kind: Kind, tolerance: float = 0.0) -> Verdict:
        """Compare on one input of that kind: a user's own, or one that `run` has drawn. What it lacks is drawn."""
        return self._verdict(self._one_run(Draw(kind, {}), given), given, tolerance)

    def again(self, old: Side, new: Side, tolerance: float) -> Verdict:
        """Repeat the latest comparison on its first input, with the sides loaded in another way."""
        run = self._opening
        if run is None:
            return Verdict(unverified="the original has not run")
        trial = copy.copy(self)
        trial.old, trial.new = old, new
        given = _by_number(run.feeds)
        batches = iter([[run]]) if old is self.old else trial._one_run(run.draw, given)  # noqa: SLF001
        return trial._verdict(batches, given, tolerance)  # noqa: SLF001

    def probe(self, given: Mapping[int, Feed]) -> None:
        """Raise `UnverifiableError` unless the original runs on some sample."""
        self._first_run(given, np.random.default_rng(0))

    def standard(self, kind: Kind, tolerance: float) -> tuple[Standard, Nudging]:
        """What the results on a sample of that kind are held to, and how their noise is found."""
        needs = self.plan.needs
        standard = Standard(kind, self._eps, tolerance, self._is_whole, needs.saturates, needs.is_elementwise)
        # What an approximation is allowed holds for the terms of a result, and is amplified as their rounding is.
        step = tolerance / 4 if self._is_whole else tolerance / standard.margin
        if needs.has_float_attributes:
            # Those have been rounded to 32 bits, even in a float64 region.
            step = max(step, epsilon([_FLOAT32]))
        return standard, Nudging(needs.sizes, self._weight_names, step)

    def _verdict(
        self,
        batches: Iterator[list[Run]],
        given: Mapping[int, Feed],
        tolerance: float,
        log: Log | None = None,
        *,
        needs_a_result: bool = True,
        is_exhaustive: bool = False,
    ) -> Verdict:
        if self._unloadable:
            return Verdict(different=self._unloadable, fault=Fault.UNLOADABLE, inputs=_first_inputs(batches))
        count = 0
        shows_something = not needs_a_result
        is_exact, flips_zeros = True, False
        self._crashes, self._doubt, self._opening = 0, None, None
        try:
            for run, results in self._with_new_results(batches):
                self._opening = self._opening or run
                if isinstance(results, RunError):
                    return self._different(Fault.FAILS, f"{Fault.FAILS.value}: {results}", run, given)
                is_identical = not self.old.exported.has_random and all(map(are_identical, run.results, results))
                if not is_identical and (gaps := self._gaps(run, results, tolerance)):
                    verdict = self._different(Fault.VALUES, str(gaps[0]), run, given)
                    return verdict.but(gaps=gaps, results=(run.results, results))
                count += 1
                if log is not None:
                    log.append((run, results))
                if not is_identical:
                    is_exact = is_exact and all(map(_are_same, run.results, results))
                    flips_zeros = flips_zeros or any(map(flipped_zero, itertools.count(), run.results, results))
                is_chosen_to_be_empty = 0 in run.draw.sizes.values()
                if not shows_something and not is_chosen_to_be_empty:
                    shows_something = any(map(_shows_something, run.results))
        except UnverifiableError as error:
            return Verdict(unverified=str(error), never_runs=isinstance(error, _NeverRunsError))
        if self._doubt:
            return Verdict(unverified=self._doubt, runs=count)
        # A constant may well be infinite, as a mask's is.
        if not shows_something and not (is_exhaustive and is_exact):
            return Verdict(unverified="the original gives no finite result on any sample", runs=count)
        return Verdict(runs=count, is_exact=is_exact, may_flip_zeros=flips_zeros)

    def _with_new_results(self, batches: Iterator[list[Run]]) -> Iterator[tuple[Run, Outcome]]:
        for runs in filter(None, batches):
            outcomes = self.new.run_each([run.feeds for run in runs], _with_time_for(runs[0]))
            yield from zip(runs, outcomes, strict=True)

    def _gaps(self, run: Run, results: list[Array], tolerance: float) -> list[Gap]:
        """The outputs that differ, if a decisive one does."""
        if run.draw.kind in sampler.HIDDEN_NANS:
            results = self._where_nans_are_hidden(run, results)
        standard, nudging = self.standard(run.draw.kind, tolerance)
        evidence = sides.evidence(self.old, self.new, run.feeds, nudging, run.limits)
        varying = self._varying(run, _REPEATS)
        gaps: list[Gap] = []
        for index, (old, new) in enumerate(zip(run.results, results, strict=True)):
            if index >= self._decisive and not gaps:
                break
            if index in varying:
                continue
            gap = judge(index, old, new, standard, evidence)
            if gap is None and self._signed_zeros:
                gap = flipped_zero(index, old, new)
            if gap is not None:
                gaps.append(gap)
            elif (self._is_whole or run.draw.kind.is_given) and is_lost_in_noise(old, new, standard):
                self._doubt = "the results are far apart, but so are the original's own once its numbers move by an ulp"
        if gaps:
            varying = self._varying(run, _REPEATS_FOR_A_FAULT)
        gaps = [gap for gap in gaps if gap.output not in varying]
        return gaps if gaps and gaps[0].output < self._decisive else []

    def _where_nans_are_hidden(self, run: Run, results: list[Array]) -> list[Array]:
        """The new results where the old ones do not depend on what stands in place of a NaN, and else the old ones."""
        if all(map(_are_same, run.results, results)):
            return results
        for number in _IN_PLACE_OF_NAN:
            feeds = {name: _without_nans(feed, number) for name, feed in run.feeds.items()}
            (outcome,) = self.old.run_each([feeds], run.limits)
            if isinstance(outcome, RunError):
                return run.results
            results = [
                np.where(old == again, new, old) if old.shape == again.shape == new.shape else old
                for old, again, new in zip(run.results, outcome, results, strict=True)
            ]
        return results

    def _varying(self, run: Run, repeats: int) -> set[int]:
        """The outputs that the original itself does not repeat. A random operator may be idle, as with no noise."""
        varying: set[int] = set()
        for _ in range(repeats if self.old.exported.has_random else 0):
            try:
                again = self.old.run(run.feeds, run.limits)
            except RunError as error:
                raise UnverifiableError(f"the original is random, and may fail: {error}") from None
            varying.update(k for k, pair in enumerate(zip(run.results, again, strict=True)) if not _are_same(*pair))
        if any(index < self._decisive for index in varying):
            self._doubt = "the original is random: two runs of it differ"
        return varying

    def _one_run(self, draw: Draw, given: Mapping[int, Feed]) -> Iterator[list[Run]]:
        if len(given) < len(self.plan.facts):
            first, _ = self._first_run(given, np.random.default_rng(0))
            yield [first._replace(draw=draw)]
            return
        (run,) = self._run_original([(draw, {f"leaf{number}": feed for number, feed in given.items()})])
        if isinstance(run, RunError):
            raise _NeverRunsError(f"the original fails on it: {run}")
        yield [run]

    def _drawn_runs(
        self,
        given: Mapping[int, Feed],
        rng: np.random.Generator,
        suggested: Sequence[Draw],
        further: Callable[[Run], list[Draw]] | None,
    ) -> Iterator[list[Run]]:
        """The samples on which the original runs, in batches. The more common a kind of input, the earlier."""
        draws: list[Draw] = []
        small_integers = self._start is not None and self._start[1]
        if further is not None:
            first, small_integers = self._first_run(given, rng)
            yield [first]
            draws = further(first)
        for draw in suggested:
            if not self.plan.is_possible(draw.sizes):
                continue
            if self.plan.can_aim_at(draw.sizes):
                draws.append(draw)
            elif not draw.is_optional:
                self._doubt = f"the solver finds that they may differ at {_in_words(draw.sizes)}, too large to run"
        draws = [draw for draw in draws if self.plan.is_defined(draw.sizes)]
        # A Loop that does not end must be given up on the first sample on which it does not.
        for batch in self.plan.batches(draws, one_by_one=self._has_loop):
            samples = [(draw, self.plan.feeds(draw, given, rng, small_integers=small_integers)) for draw in batch]
            yield [run for run in self._run_original(samples) if isinstance(run, Run)]

    def _further_draws(
        self, given: Mapping[int, Feed], tolerance: float, coverage: Coverage, first: Run, *, seeks_sizes: bool
    ) -> list[Draw]:
        plan, sizes, approximate = self.plan, first.draw.sizes, tolerance > 0
        if self._is_whole:
            produced = sum(result.size for result in first.results)
            kinds = plan.kinds(given, sizes, produced, approximate=approximate) if coverage is Coverage.ALL else ()
            return plan.for_whole_model(given, sizes, self._boundaries(given), kinds)
        if coverage is Coverage.SIZES and not self.is_large:
            return list(plan.other_sizes(sizes))
        produced = sum(result.size for result in first.results[: self._decisive])
        draws = [] if coverage is Coverage.SIZES else list(plan.kinds(given, sizes, produced, approximate=approximate))
        if coverage is not Coverage.ALL:
            draws = [draw for draw in draws if draw.kind in (sampler.SMALL, sampler.LARGE, sampler.POSITIVE)]
            # Whether a sum overflows depends on its real length and its real weights.
            overflowing = plan.kinds(given, sizes, plans.BIG, approximate=approximate)
            draws += [draw for draw in overflowing if draw.kind is sampler.OF_ONE_SIGN]
        draws += plan.at_outlying_rows(given, sizes)
        if coverage is Coverage.WEIGHTS:
            past_kernels = itertools.islice(plan.even_and_odd(sizes), 1 if plan.extents.reach else 0)
            return [*draws, *past_kernels, *plan.through_tables(sizes)] if seeks_sizes else draws
        draws += plan.other_sizes(sizes)
        draws += plan.through_rows(given, sizes) if seeks_sizes else ()
        draws += plan.along_long_axes(sizes)
        boundaries = self._boundaries(given)
        if coverage is Coverage.ALL:
            draws += plan.masks(given, sizes, boundaries)
            draws += plan.masked_scores(given, sizes) if self._makes_scores and not approximate else ()
            draws += plan.masks_beyond_bounds(given, sizes, boundaries)
            draws += plan.directed(given, sizes, boundaries, approximate=approximate)
        if not seeks_sizes:
            return draws
        at_bounds, unreached = plan.around_bounds(sizes, boundaries.bounds)
        if unreached is not None:
            self._doubt = f"only one side has a bound of {unreached.number:,} on a size, too large to run"
        others = [*at_bounds, *plan.even_and_odd(sizes), *plan.at_extents(sizes), *plan.through_tables(sizes)]
        return [*draws, *{frozenset(draw.sizes.items()): draw for draw in others}.values()]

    def _boundaries(self, given: Mapping[int, Feed]) -> Boundaries:
        return Boundaries(
            self.old.exported.graph, self.new.exported.graph, given, finite=self._finite, is_whole=self._is_whole
        )

    def _first_run(self, given: Mapping[int, Feed], rng: np.random.Generator) -> tuple[Run, bool]:
        """Find sizes at which the original runs and shows something, and whether it needs small integers."""
        plan = self.plan
        free = plan.free(given)
        takes_integers = any(np.dtype(plan.facts[number].dtype).kind in "iu" for number in free)
        candidates = plan.cheapest_first() if self._is_whole else plan.chooser.candidates()
        options = ((sizes, are_small) for sizes in candidates for are_small in (False, True)[: 1 + takes_integers])
        cause, second_best = None, None
        usual = plan.elements(next(plan.chooser.candidates(), {}), free) if plan.chooser.atoms else 0
        for sizes, small_integers in itertools.chain([self._start] if self._start else [], options):
            if max(plan.elements(sizes, free), plan.largest(sizes) if self._is_whole else 0) > plans.TOO_BIG:
                cause = cause or f"its tensors have over {plans.TOO_BIG:,} elements"
                continue
            if usual and plan.elements(sizes, free) > max(_MOST_IN_SEARCH, 16 * usual):
                continue
            draw = Draw(sampler.ORDINARY, sizes)
            (run,) = self._run_original([(draw, plan.feeds(draw, given, rng, small_integers=small_integers))])
            if isinstance(run, RunError):
                cause = cause or str(run)
                continue
            if self._is_telling(run, may_be_tamed=takes_integers and not small_integers):
                self._start = sizes, small_integers
                return run, small_integers
            second_best = run, small_integers
        if second_best is not None:
            self._start = second_best[0].draw.sizes, second_best[1]
            return second_best
        raise _NeverRunsError(f"the original runs on no sample: {cause or 'no sizes meet the assumptions'}")

    def _is_telling(self, run: Run, *, may_be_tamed: bool) -> bool:
        """Whether other sizes or smaller integers would show no more than this run."""
        results = run.results[: self._decisive]
        # A mask that is neither 0 nor 1 can turn every result into NaN.
        if may_be_tamed and not any(map(_shows_something, results)):
            return False
        if not self.plan.chooser.atoms or any(0 in (facts.shape or ()) for facts in self.plan.facts):
            return True
        enough = any if self._is_whole else all
        return enough(result.size for result in results)

    def _run_original(self, samples: Sequence[tuple[Draw, Feeds]]) -> list[Run | RunError]:
        """Its run or its failure on each sample. Raises `UnverifiableError` if it is no use to try more."""
        limits = self._limits(*samples[0])
        outcomes = self.old.run_each([feeds for _, feeds in samples], limits)
        for (draw, _), outcome in zip(samples, outcomes, strict=True):
            # Some kernels divide by the size of an empty axis. Few samples have one, and the others still tell.
            self._crashes += isinstance(outcome, CrashError) and 0 not in draw.sizes.values()
            if isinstance(outcome, StallError) or self._crashes >= _MAX_CRASHES:
                raise UnverifiableError(f"the original cannot be run: {outcome}")
        return [
            outcome if isinstance(outcome, RunError) else Run(draw, feeds, limits, outcome)
            for (draw, feeds), outcome in zip(samples, outcomes, strict=True)
        ]

    def _limits(self, draw: Draw, feeds: Feeds) -> Limits:
        if draw.kind.is_given:
            return Limits()
        elements = sum(feed.size for feed in feeds.values())
        elements += min(self.plan.work(draw.sizes), plans.TOO_BIG)
        seconds = _SECONDS_WITH_LOOP if self._has_loop else _SECONDS
        return Limits(seconds + elements / _ELEMENTS_PER_SECOND, _BYTES + _BYTES_PER_ELEMENT * elements)

    def _different(self, fault: Fault, reason: str, run: Run, given: Mapping[int, Feed]) -> Verdict:
        shapes = [format_shape(run.feeds[f"leaf{number}"].shape) for number in self.plan.free(given)]
        on = f", on {run.draw.kind.name} inputs of shape {', '.join(shapes[:4])}" if shapes else ""
        return Verdict(
            different=reason + on,
            fault=fault,
            inputs=_by_number(run.feeds),
            reason=reason,
            draw=run.draw,
            sizes=run.draw.sizes,
            sides=(self.old.exported, self.new.exported),
        )


def _first_inputs(batches: Iterator[list[Run]]) -> dict[int, Feed]:
    """Inputs on which the original runs, if there are any. A difference is looked for again on those."""
    with contextlib.suppress(UnverifiableError):
        for run in itertools.chain.from_iterable(batches):
            return _by_number(run.feeds)
    return {}


def _by_number(feeds: Feeds) -> dict[int, Feed]:
    return {int(name.removeprefix("leaf")): feed for name, feed in feeds.items()}


def _in_words(sizes: Sizes) -> str:
    return ", ".join(f"{format_dim(name)}={size}" for name, size in sizes.items())


def _with_time_for(run: Run) -> Limits:
    """A replacement may be slower than the original without having failed."""
    seconds = run.limits.seconds
    return run.limits._replace(seconds=seconds and _SLOWDOWN * seconds)


def _without_nans(feed: Feed, number: float) -> Feed:
    if not isinstance(feed, np.ndarray) or not is_float(feed.dtype):
        return feed
    return np.asarray(np.where(np.isnan(feed), number, feed), feed.dtype)


def are_identical(a: Array, b: Array) -> bool:
    """Whether two small results have one type and the same bits. That is so on most samples, and quick to see."""
    return a.dtype == b.dtype and a.shape == b.shape and a.nbytes <= _MOST_COPIED and a.tobytes() == b.tobytes()


def _are_same(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == "f"))


def _shows_something(result: Array) -> bool:
    return not result.size or not is_float(result.dtype) or bool(np.isfinite(result).any())


def _is_only_cast(value: Value) -> bool:
    return value.dtype == np.float16 and all(port.node.type == "Cast" for port in value.uses)
