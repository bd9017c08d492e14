"""The two sides of a comparison, loaded in one runtime, and the further runs that tell rounding from a fault."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, is_float
from gerewrite.verify import half_precision, runtimes, tolerance
from gerewrite.verify.lowering import Lowered, UnverifiableError, in_float64
from gerewrite.verify.mapped import Feed, Feeds, feed_of, in_memory
from gerewrite.verify.process import RunError
from gerewrite.verify.runtimes import Outcome, Runner
from gerewrite.verify.tolerance import Evidence
from gerewrite.verify.worker import Limits

# In elements of all the feeds: above these, no float64 run is made, or none in the slow reference evaluator.
_MAX_IN_FLOAT64, _MAX_IN_REFERENCE = 1 << 25, 1 << 21
# The most elements that are nudged for one run, the smallest tensors first. Each takes memory, twice.
_MAX_NUDGED = 1 << 23
_NUDGES = 3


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
    """One lowered region. It keeps what it has loaded, so that it can be held against several others."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self._held = {name: feed for name, tensor in lowered.held.items() if (feed := feed_of(tensor)) is not None}
        self._runners: dict[bool, Runner] = {}
        self._in_onnxruntime = True
        self._wide: dict[bool, Runner | None] = {}

    def load(self, *, in_onnxruntime: bool, threads: int = 1, true_float16: bool = False) -> None:
        """Choose the runtime. Raises `RunError`. With `true_float16`, each float16 result is rounded as on a device."""
        lowered = self.lowered
        if in_onnxruntime not in self._runners:
            if in_onnxruntime:
                halves = half_precision.computed_in_float16(lowered.graph) if true_float16 else ()
                model = half_precision.rounding_each(lowered.model, halves)
                self._runners[True] = runtimes.in_onnxruntime(model, threads=threads)
            else:
                self._runners[False] = runtimes.in_reference(lowered.model, lowered.numpy_ops)
        self._in_onnxruntime = in_onnxruntime

    def run(self, feeds: Feeds, limits: Limits) -> list[Array]:
        """Raises `RunError`."""
        (outcome,) = self.run_each([feeds], limits)
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    def run_each(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        """Run on several inputs in one exchange with the worker, which costs more than a small run does."""
        return self._runners[self._in_onnxruntime]([{**feeds, **self._held} for feeds in batch], limits)

    def run_in_float64(self, feeds: Feeds, kept: Collection[str], limits: Limits) -> list[Array] | None:
        """The results with every float but the `kept` feeds in float64; None if no runtime can give them."""
        elements = sum(feed.size for feed in feeds.values())
        if elements > _MAX_IN_FLOAT64:
            return None
        may_use_reference = elements <= _MAX_IN_REFERENCE
        if may_use_reference not in self._wide:
            self._wide[may_use_reference] = self._load_in_float64(kept, may_use_reference)
        if (runner := self._wide[may_use_reference]) is None:
            return None
        wide = {name: in_memory(feeds[name]).astype("d") for name in _floats(feeds, kept)}
        (outcome,) = runner([{**feeds, **wide}], limits)
        return None if isinstance(outcome, RunError) else outcome

    def _load_in_float64(self, kept: Collection[str], may_use_reference: bool) -> Runner | None:
        lowered = self.lowered
        if lowered.opaque or (model := in_float64(lowered.model, kept)) is None:
            return None
        with contextlib.suppress(RunError):
            if runtimes.onnxruntime() and not lowered.numpy_ops:
                return runtimes.in_onnxruntime(model)
        with contextlib.suppress(RunError):
            if may_use_reference:
                return runtimes.in_reference(model, lowered.numpy_ops)
        return None


def load_both(old: Side, new: Side, *, reference: bool, threads: int) -> None:
    """Load two sides in onnxruntime if it can take them, and else in the reference evaluator.

    Raises `UnloadableError` if the fault is the replacement's, and `UnverifiableError` if it is nobody's.
    """
    both, cause = (old.lowered, new.lowered), "onnxruntime is not installed"
    if not reference and runtimes.onnxruntime() and all(each.suits_onnxruntime for each in both):
        for side in (old, new):
            try:
                side.load(in_onnxruntime=True, threads=threads, true_float16=True)
            except RunError as error:
                cause = str(error)
                # A GE graph will never run in onnxruntime, and another build may know an operator that this one lacks.
                if side is new and new.lowered.is_native and _are_known(new.lowered.opaque):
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


def evidence(
    old: Side, new: Side, feeds: Feeds, nudging: Nudging, limits: Limits, rng: np.random.Generator
) -> Evidence:
    """Further runs on these feeds, each made at most once."""

    @functools.cache
    def nudged(names: tuple[str, ...], attempt: int) -> list[Array] | None:
        with contextlib.suppress(RunError), np.errstate(all="ignore"):
            return old.run({**feeds, **{name: _nudge(feeds[name], rng, nudging.step) for name in names}}, limits)
        return None

    def nudged_runs(*, only_weights: bool) -> Iterator[list[Array]]:
        names = _floats(feeds, nudging.kept)
        if only_weights:
            names = [name for name in names if name in nudging.weights and feeds[name].size > 1]
        chosen = tuple(_within_budget(feeds, names))
        return filter(None, (nudged(chosen, attempt) for attempt in range(_NUDGES if chosen else 0)))

    def new_in_float64() -> list[Array] | None:
        # What a replacement loses by turning to float16 is its own doing, and float64 would hide it.
        had_halves, has_halves = (half_precision.computed_in_float16(side.lowered.graph) for side in (old, new))
        return None if has_halves and not had_halves else new.run_in_float64(feeds, nudging.kept, limits)

    return Evidence(
        functools.partial(nudged_runs, only_weights=False),
        functools.partial(nudged_runs, only_weights=True),
        functools.cache(lambda: old.run_in_float64(feeds, nudging.kept, limits)),
        functools.cache(new_in_float64),
    )


def _floats(feeds: Feeds, kept: Collection[str]) -> list[str]:
    return [name for name, feed in feeds.items() if is_float(feed.dtype) and name not in kept]


def _within_budget(feeds: Feeds, names: list[str]) -> list[str]:
    chosen, elements = set[str](), 0
    for name in sorted(names, key=lambda name: feeds[name].size):
        elements += feeds[name].size
        if elements <= _MAX_NUDGED or not chosen:
            chosen.add(name)
    return [name for name in names if name in chosen]


def _nudge(feed: Feed, rng: np.random.Generator, step: float) -> Array:
    """Move each element by one or two ulps, or steps. Whole-number scalars are exact, and may be exponents."""
    array = in_memory(feed)
    if array.size == 1 and array.item() == np.floor(array.item()):
        return array
    # A prime number of steps, repeated, falls in line with no axis.
    steps = rng.choice([-2, -1, 1, 2], min(array.size, 1009)) * max(tolerance.epsilon([array.dtype]), step)
    return np.asarray(array * np.resize((1 + steps).astype(array.dtype), array.shape), array.dtype)
