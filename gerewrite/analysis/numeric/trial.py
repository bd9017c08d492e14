"""Two regions, loaded and run side by side on the same samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gerewrite.analysis.numeric import judging, runtimes, sampling
from gerewrite.analysis.numeric.judging import Evidence, Gap
from gerewrite.analysis.numeric.lowering import Lowered, UnverifiableError, in_float64, lower
from gerewrite.analysis.numeric.regions import Region
from gerewrite.analysis.numeric.runtimes import Feeds, RunError, Runner
from gerewrite.analysis.numeric.sampling import Kind
from gerewrite.analysis.numeric.sizes import SizeChooser, Sizes
from gerewrite.ir.desc import Array, Facts, is_float
from gerewrite.ir.dims import substitute
from gerewrite.ir.value import Value

# In elements of all the leaves. Above the first, fewer samples are drawn; above the second, none.
BIG, TOO_BIG = 1 << 19, 1 << 28
# The reference evaluator is too slow for more.
_REFERENCE_LIMIT = 1 << 21
# Small results are drawn again until this many elements have been compared.
_ENOUGH, _MAX_DRAWS = 32, 8
_NUDGES = 3
FAILS, NEVER_RUNS = "it fails where the original runs", "the original runs on no sample"
UNLOADABLE = "it does not load where the original does"


@dataclass(frozen=True)
class Verdict:
    """Equal on the samples, unless `different` or `unverified` says why not."""

    different: str | None = None
    unverified: str | None = None
    # For a difference in the results: each output that differs, the inputs by leaf number, and both results.
    gaps: Sequence[Gap] = ()
    inputs: Mapping[int, Array] = field(default_factory=dict)
    results: tuple[Sequence[Array], Sequence[Array]] = ((), ())
    # The leaves that those numbers stand for.
    leaves: Sequence[Value] = ()

    @property
    def is_equal(self) -> bool:
        """Whether the two were run, and agreed."""
        return self.different is None and self.unverified is None


EQUAL = Verdict()


class Trial:
    """Raises `UnverifiableError` if the regions cannot be run. `facts` has the type of each leaf, by number."""

    def __init__(
        self,
        old: Region,
        new: Region,
        numbers: Mapping[Value, int],
        facts: Sequence[Facts],
        *,
        decisive: int | None = None,
        reference: bool = False,
    ) -> None:
        self.facts = facts
        # Only this many of the outputs decide. The rest say where a difference starts.
        self.decisive = len(old.outputs) if decisive is None else decisive
        self.old, self.new = lower(old, numbers, facts), lower(new, numbers, facts)
        self.needs = sampling.Needs([self.old.graph, self.new.graph])
        self.chooser = SizeChooser(facts, self.old.demands)
        self.chooser.bounds |= self.needs.slice_bounds
        self.weights = {number for leaf, number in numbers.items() if leaf.is_const and is_float(leaf.dtype)}
        dtypes = [np.dtype(facts[numbers[leaf]].dtype) for leaf in old.leaves]
        self.eps = judging.epsilon(dtypes + [np.dtype(np.float32)] * self.needs.has_float_attributes)
        self._is_native = new.outputs[0].graph.dialect == "onnx"
        self._start: tuple[Sizes, bool] | None = None
        self._unloadable: str | None = None
        self._runners = self._load(reference)
        self._wide: dict[int, Runner | None] = {}

    def run(self, given: Mapping[int, Array], tolerance: float = 0.0, *, seed: int = 0, vary: bool = True) -> Verdict:
        """Compare on samples of the leaves that are not `given`."""
        if self._unloadable:
            return Verdict(different=f"{UNLOADABLE}: {self._unloadable}")
        rng, compared = np.random.default_rng(seed), 0
        try:
            for kind, feeds, old in self._samples(given, rng, tolerance, vary):
                try:
                    new = self._runners[1](feeds)
                except RunError as error:
                    if "NOT_IMPLEMENTED" in str(error) or self.new.opaque:
                        raise UnverifiableError(f"the replacement cannot be run: {error}") from None
                    return self._different(f"{FAILS}{self._on(kind, feeds, given)}: {error}", feeds)
                evidence = self._evidence(feeds, rng)
                judge = functools.partial(
                    judging.judge, kind=kind, eps=self.eps, tolerance=tolerance, evidence=evidence
                )
                gaps = (gap for k, pair in enumerate(zip(old, new, strict=True)) if (gap := judge(k, *pair)))
                if (first := next(gaps, None)) is not None and first.output < self.decisive:
                    found = [first, *gaps]
                    return self._different(f"{found[0]}{self._on(kind, feeds, given)}", feeds, found, (old, new))
                compared += sum(map(_shows_something, old))
        except UnverifiableError as error:
            return Verdict(unverified=str(error))
        return EQUAL if compared else Verdict(unverified="the original gives no finite result on any sample")

    def results(self, given: Mapping[int, Array]) -> list[list[Array]]:
        """What the original gives on one sample, in two runs."""
        _, feeds, first = next(self._samples(given, np.random.default_rng(0), 0, False))
        return [first, self._runners[0](feeds)]

    def _load(self, reference: bool) -> tuple[Runner, Runner]:
        old, new, cause = self.old, self.new, "onnxruntime is not installed"
        if (
            runtimes.onnxruntime()
            and not (reference or old.numpy_ops or new.numpy_ops)
            and all(_is_plain(f) for f in self.facts)
        ):
            first, threads = None, 0 if self._elements(next(self.chooser.candidates(), {})) > BIG else 1
            try:
                first = runtimes.in_onnxruntime(old.model, threads=threads)
                return first, runtimes.in_onnxruntime(new.model, threads=threads)
            except RunError as error:
                cause = str(error)
                if first is not None and self._is_native and not new.opaque:
                    self._unloadable = cause
                    return first, first
        if opaque := old.opaque or new.opaque:
            raise UnverifiableError(f"the meaning of {opaque} is not known")
        try:
            return runtimes.in_reference(old.model, old.numpy_ops), runtimes.in_reference(new.model, new.numpy_ops)
        except RunError as error:
            raise UnverifiableError(f"no runtime loads it: {cause}; {error}") from None

    def _samples(
        self, given: Mapping[int, Array], rng: np.random.Generator, tolerance: float, vary: bool
    ) -> Iterator[tuple[Kind, Feeds, list[Array]]]:
        """Each sample on which the original runs, with its results."""
        sizes, timid, feeds, results = self._first_sample(given, rng)
        yield sampling.ORDINARY, feeds, results
        free = {k: facts for k, facts in enumerate(self.facts) if k not in given and not _is_fixed(facts)}
        plan: list[tuple[Kind, Sizes]] = []
        if free:
            kinds = self.needs.kinds([f.dtype for f in free.values() if f.dtype is not None], approximate=tolerance > 0)
            produced = max(sum(each.size for each in results[: self.decisive]), 1)
            if max(self._elements(sizes, free), produced) > BIG or self._elements(sizes) > 16 * BIG:
                kinds = [kind for kind in kinds if kind in (sampling.SMALL, sampling.LARGE, sampling.POSITIVE)]
            draws = min(-(-_ENOUGH // produced), _MAX_DRAWS)
            plan = [
                (kind, sizes)
                for kind in [sampling.ORDINARY] * (draws - 1)
                + kinds
                + [k for k in kinds if k is not sampling.ZERO] * (draws - 1)
            ]
        plan += [
            (sampling.ORDINARY, other)
            for other in (self.chooser.variations(sizes) if vary else ())
            if self._elements(other, free) < 16 * BIG
        ]
        for kind, each in plan:
            feeds = self._draw(given, each, kind, timid, rng)
            with contextlib.suppress(RunError):
                results = self._runners[0](feeds)
                yield kind, feeds, results

    def _first_sample(
        self, given: Mapping[int, Array], rng: np.random.Generator
    ) -> tuple[Sizes, bool, Feeds, list[Array]]:
        options = ((sizes, timid) for sizes in self.chooser.candidates() for timid in (False, True))
        cause, lost = None, None
        for sizes, timid in itertools.chain([self._start] if self._start else [], options):
            if self._elements(sizes) > TOO_BIG:
                cause = cause or f"its tensors have over {TOO_BIG:,} elements"
                continue
            feeds = self._draw(given, sizes, sampling.ORDINARY, timid, rng)
            try:
                results = self._runners[0](feeds)
            except RunError as error:
                cause = cause or str(error)
                continue
            self._start = sizes, timid
            if not timid and self._takes_integers(given) and not any(map(_shows_something, results[: self.decisive])):
                # A mask that is neither 0 nor 1 can turn every result into NaN.
                lost = sizes, timid, feeds, results
                continue
            if (
                all(each.size for each in results[: self.decisive])
                or not self.chooser.atoms
                or any(0 in (f.shape or ()) for f in self.facts)
            ):
                return sizes, timid, feeds, results
            cause = cause or "its results are empty"
            empty = sizes, timid, feeds, results
        if cause == "its results are empty":
            return empty
        if lost is not None:
            return lost
        raise UnverifiableError(f"{NEVER_RUNS}: {cause}")

    def _takes_integers(self, given: Mapping[int, Array]) -> bool:
        return any(
            k not in given and not _is_fixed(f) and np.dtype(f.dtype).kind in "iu" for k, f in enumerate(self.facts)
        )

    def _draw(
        self, given: Mapping[int, Array], sizes: Sizes, kind: Kind, timid: bool, rng: np.random.Generator
    ) -> Feeds:
        feeds = {}
        for number, facts in enumerate(self.facts):
            name = f"leaf{number}"
            if number in given:
                feeds[name] = given[number]
            elif number in self.weights and name not in self.needs.sizes:
                feeds[name] = sampling.draw_weight(facts, kind, rng)
            else:
                feeds[name] = sampling.draw(name, facts, sizes, kind, self.needs, rng, timid=timid)
        return feeds

    def _elements(self, sizes: Sizes, leaves: Mapping[int, Facts] | None = None) -> int:
        chosen = self.facts if leaves is None else leaves.values()
        try:
            return sum(math.prod(substitute(dim, sizes) for dim in facts.shape or ()) for facts in chosen)
        except KeyError:
            return 0

    def _evidence(self, feeds: Feeds, rng: np.random.Generator) -> Evidence:
        def floats() -> list[str]:
            return [name for name, array in feeds.items() if is_float(array.dtype) and name not in self.needs.sizes]

        @functools.cache
        def nudged(attempt: int) -> list[Array] | None:
            with contextlib.suppress(RunError), np.errstate(all="ignore"):
                return self._runners[0]({**feeds, **{name: _nudge(feeds[name], rng) for name in floats()}})
            return None

        @functools.cache
        def wide(side: int) -> list[Array] | None:
            runner = self._wide_runner(side, sum(array.size for array in feeds.values()))
            with contextlib.suppress(RunError):
                return runner({**feeds, **{name: feeds[name].astype("d") for name in floats()}}) if runner else None
            return None

        return Evidence(
            lambda: filter(None, map(nudged, range(_NUDGES if floats() else 0))), lambda: wide(0), lambda: wide(1)
        )

    def _wide_runner(self, side: int, elements: int) -> Runner | None:
        if side not in self._wide:
            self._wide[side] = _in_float64((self.old, self.new)[side], self.needs.sizes, elements)
        return self._wide[side]

    def _on(self, kind: Kind, feeds: Feeds, given: Mapping[int, Array]) -> str:
        shapes = [
            str(list(feeds[f"leaf{k}"].shape)).replace(" ", "")
            for k, f in enumerate(self.facts)
            if k not in given and not _is_fixed(f)
        ]
        return f", on {kind.name} inputs of shape {', '.join(shapes[:4])}" if shapes else ""

    def _different(
        self,
        why: str,
        feeds: Feeds,
        gaps: Sequence[Gap] = (),
        results: tuple[Sequence[Array], Sequence[Array]] = ((), ()),
    ) -> Verdict:
        return Verdict(why, None, gaps, {k: feeds[f"leaf{k}"] for k in range(len(self.facts))}, results)


def _in_float64(lowered: Lowered, kept: set[str], elements: int) -> Runner | None:
    model = in_float64(lowered.model, kept)
    if model is None or lowered.opaque:
        return None
    with contextlib.suppress(RunError):
        if runtimes.onnxruntime() and not lowered.numpy_ops:
            return runtimes.in_onnxruntime(model)
    with contextlib.suppress(RunError):
        if elements <= _REFERENCE_LIMIT:
            return runtimes.in_reference(model, lowered.numpy_ops)
    return None


def _nudge(array: Array, rng: np.random.Generator) -> Array:
    """Move each element by one or two ulps. Whole-number scalars are exact, and may be exponents."""
    if array.size == 1 and array.item() == np.floor(array.item()):
        return array
    # A prime number of steps, repeated, falls in line with no axis.
    steps = rng.choice([-2, -1, 1, 2], min(array.size, 1009)) * judging.epsilon([array.dtype])
    return np.asarray(array * np.resize((1 + steps).astype(array.dtype), array.shape), array.dtype)


def _shows_something(result: Array) -> bool:
    return not result.size or not is_float(result.dtype) or bool(np.isfinite(result).any())


def _is_fixed(facts: Facts) -> bool:
    return facts.data is not None and None not in facts.data


def _is_plain(facts: Facts) -> bool:
    """Whether onnxruntime takes arrays of this type."""
    return facts.dtype is not None and facts.dtype.isbuiltin != 2
