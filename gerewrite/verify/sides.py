"""The two sides of a comparison, loaded in one runtime, and the further runs that tell rounding from a fault."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, DType, is_float
from gerewrite.verify import tolerance
from gerewrite.verify.exporting import Exported, UnverifiableError, widened
from gerewrite.verify.inputs.sampler import is_narrow_integer
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import half_precision, runtimes
from gerewrite.verify.runtime.mapped import Feed, Feeds, feed_of, in_memory
from gerewrite.verify.runtime.runtimes import Outcome, Runner
from gerewrite.verify.tolerance import Evidence
from gerewrite.verify.worker import Limits

# In elements of all the feeds: above these, no float64 run is made, or none in the slow reference evaluator.
_MAX_IN_FLOAT64, _MAX_IN_REFERENCE = 1 << 25, 1 << 21
# The most elements of weights that are nudged for one run, the smallest tensors first. Each takes time and memory, so
# the first runs leave the large ones as they are.
_MAX_NUDGED, _MAX_NUDGED_AT_FIRST, _CHEAP_NUDGES = 1 << 23, 1 << 15, 6
_STEPS, _PERIOD, _LONGEST_STEP = np.array([-2, -1, 1, 2]), 1009, 0.25
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


class UnloadableError(Exception):
    """The replacement does not load in the runtime that has loaded the original."""


class Nudging(NamedTuple):
    """How feeds are moved to learn the original's noise."""

    # The feeds that decide sizes, and so stay as they are; and those that are constants.
    kept: Collection[str]
    weights: Collection[str]
    # The share by which an element moves, where that is more than an ulp.
    step: float


class Side:
    """One exported region. It keeps what it has loaded, so that it can be compared with several others."""

    def __init__(self, exported: Exported) -> None:
        self.exported = exported
        self._held = {name: feed for name, tensor in exported.held.items() if (feed := feed_of(tensor)) is not None}
        self._runners: dict[bool, Runner] = {}
        self.in_onnxruntime = True
        self._wide: dict[tuple[DType, bool], Runner | None] = {}

    def load(self, *, in_onnxruntime: bool, threads: int = 1, true_float16: bool = False) -> None:
        """Choose the runtime. Raises `RunError`. With `true_float16`, each float16 result is rounded as on a device."""
        exported = self.exported
        if in_onnxruntime not in self._runners:
            if in_onnxruntime:
                halves = half_precision.computed_in_float16(exported.graph) if true_float16 else ()
                model = half_precision.rounding_each(exported.model, halves)
                self._runners[True] = runtimes.in_onnxruntime(model, threads=threads)
            else:
                self._runners[False] = runtimes.in_reference(exported.model, exported.numpy_ops)
        self.in_onnxruntime = in_onnxruntime

    def run(self, feeds: Feeds, limits: Limits) -> list[Array]:
        """Raises `RunError`."""
        if lacking := {info.name for info in self.exported.model.graph.input} - feeds.keys() - self._held.keys():
            raise RunError(f"{min(lacking)} has no value")
        (outcome,) = self.run_each([feeds], limits)
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def run_each(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        """Run on several inputs in one exchange with the worker, which costs more than a small run does."""
        if self.in_onnxruntime not in self._runners:
            return [RunError("it is not loaded")] * len(batch)
        return self._runners[self.in_onnxruntime]([{**feeds, **self._held} for feeds in batch], limits)

    def run_in(self, dtype: DType, feeds: Feeds, kept: Collection[str], limits: Limits) -> list[Array] | None:
        """The results with all but the `kept` feeds widened to float64, or to int64; None if no runtime gives them."""
        elements = sum(feed.size for feed in feeds.values())
        if elements > _MAX_IN_FLOAT64:
            return None
        may_use_reference = elements <= _MAX_IN_REFERENCE
        if (key := (dtype, may_use_reference)) not in self._wide:
            self._wide[key] = self._load_in(dtype, kept, may_use_reference)
        if (runner := self._wide[key]) is None:
            return None
        integers = [name for name, feed in feeds.items() if is_narrow_integer(feed.dtype) and name not in kept]
        names = _floats(feeds, kept) if dtype == _FLOAT64 else integers
        wide = {name: in_memory(feeds[name]).astype(dtype) for name in names}
        (outcome,) = runner([{**feeds, **wide}], limits)
        return None if isinstance(outcome, RunError) else outcome

    def run_unrounded(self, feeds: Feeds, limits: Limits) -> list[Array] | None:
        """The results where float16 is computed in float32, as onnxruntime does; None if there is nothing to gain."""
        if not self.in_onnxruntime or not half_precision.computed_in_float16(self.exported.graph):
            return None
        (outcome,) = self._unrounded([{**feeds, **self._held}], limits)
        return None if isinstance(outcome, RunError) else outcome

    @functools.cached_property
    def _unrounded(self) -> Runner:
        return runtimes.in_onnxruntime(self.exported.model, threads=0)

    def _load_in(self, dtype: DType, kept: Collection[str], may_use_reference: bool) -> Runner | None:
        exported = self.exported
        if exported.opaque or (model := widened(exported.model, kept, dtype)) is None:
            return None
        with contextlib.suppress(RunError):
            if runtimes.onnxruntime() and not exported.numpy_ops:
                return runtimes.in_onnxruntime(model)
        with contextlib.suppress(RunError):
            if may_use_reference:
                return runtimes.in_reference(model, exported.numpy_ops)
        return None


def load_both(old: Side, new: Side, *, reference: bool, threads: int) -> None:
    """Load two sides in onnxruntime if it can take them, and else in the reference evaluator.

    Raises `UnloadableError` if the fault is the replacement's, and `UnverifiableError` if it is nobody's.
    """
    both, cause = (old.exported, new.exported), "onnxruntime is not installed"
    if not reference and runtimes.onnxruntime() and all(each.suits_onnxruntime for each in both):
        for side in (old, new):
            try:
                side.load(in_onnxruntime=True, threads=threads, true_float16=True)
            except RunError as error:
                cause = str(error)
                # A GE graph will never run in onnxruntime, and another build may know an operator that this one lacks.
                if side is new and new.exported.is_native and _are_known(new.exported.opaque):
                    raise UnloadableError(cause) from None
                break
        else:
            return
    for each in both:
        if each.opaque:
            raise UnverifiableError(f"the meaning of {each.opaque[-1][1]} is not known")
        if each.numpy_ops and each.has_loop:
            raise UnverifiableError("a Loop beside an operator written in NumPy could not be stopped")
    try:
        old.load(in_onnxruntime=False)
        new.load(in_onnxruntime=False)
    except RunError as error:
        raise UnverifiableError(f"no runtime loads it: {cause}; {error}") from None


def _are_known(operators: Collection[tuple[str, str]]) -> bool:
    return not operators or runtimes.known_operators().issuperset(operators)


def evidence(old: Side, new: Side, feeds: Feeds, nudging: Nudging, limits: Limits) -> Evidence:
    """Further runs on these feeds, each made at most once."""

    @functools.cache
    def nudged(names: tuple[str, ...], ulps: int, attempt: int) -> list[Array] | None:
        rng = np.random.default_rng(attempt)
        with contextlib.suppress(RunError), np.errstate(all="ignore"):
            return old.run({**feeds, **{name: _nudge(feeds[name], rng, ulps, nudging.step) for name in names}}, limits)
        return None

    def nudged_runs(ulps: int, *, only_weights: bool = False) -> Iterator[list[Array] | None]:
        names = _floats(feeds, nudging.kept)
        weights = [name for name in names if name in nudging.weights]
        inputs = [] if only_weights else [name for name in names if name not in nudging.weights]
        if only_weights:
            weights = [name for name in weights if feeds[name].size > 1]
        for attempt in itertools.count() if inputs or weights else ():
            budget = _MAX_NUDGED_AT_FIRST if attempt < _CHEAP_NUDGES else _MAX_NUDGED
            chosen = [*inputs, *_within_budget(feeds, weights, budget)] or [min(weights, key=lambda n: feeds[n].size)]
            yield nudged(tuple(chosen), ulps, attempt)

    def new_in_float64() -> list[Array] | None:
        # What a replacement loses by turning to float16 is its own doing, and float64 would hide it.
        had_halves, has_halves = (half_precision.computed_in_float16(side.exported.graph) for side in (old, new))
        return None if has_halves and not had_halves else new.run_in(_FLOAT64, feeds, nudging.kept, limits)

    return Evidence(
        nudged_runs,
        functools.partial(nudged_runs, 1, only_weights=True),
        functools.cache(lambda: old.run_in(_FLOAT64, feeds, nudging.kept, limits) or old.run_unrounded(feeds, limits)),
        functools.cache(new_in_float64),
        functools.cache(lambda: old.run_in(_INT64, feeds, nudging.kept, limits)),
    )


def _floats(feeds: Feeds, kept: Collection[str]) -> list[str]:
    return [name for name, feed in feeds.items() if is_float(feed.dtype) and name not in kept]


def _within_budget(feeds: Feeds, names: list[str], budget: int) -> list[str]:
    """The smallest of these feeds, with no more elements in all than that."""
    by_size = sorted(names, key=lambda name: feeds[name].size)
    totals = itertools.accumulate(feeds[name].size for name in by_size)
    return [name for name, total in zip(by_size, totals, strict=True) if total <= budget]


def _nudge(feed: Feed, rng: np.random.Generator, ulps: int, step: float) -> Array:
    """Move each element by once or twice that many ulps, or by as many steps if those are longer.

    Whole-number scalars are exact, and may be exponents. So is the 1 of a mask, which 1e9 may then multiply.
    """
    array = in_memory(feed)
    if array.size == 1 and array.item() == np.floor(array.item()):
        return array
    length = min(ulps * max(tolerance.epsilon([array.dtype]), step), _LONGEST_STEP)
    # A prime number of steps, repeated, falls in line with no axis.
    steps = _STEPS[rng.integers(len(_STEPS), size=min(array.size, _PERIOD))] * length
    moved = array * np.resize((1 + steps).astype(array.dtype), array.shape)
    return np.asarray(np.where(np.isfinite(moved) & (abs(array) != 1), moved, array), array.dtype)
