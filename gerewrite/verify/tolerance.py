"""Whether two results differ by more than rounding explains.

No fixed tolerance can tell that: a right LayerNorm fusion can differ by more than a wrong GELU. Nor can one
that a tensor's elements share: logits hold -1e9 beside 0.3. So each element that differs needs an excuse of its
own, and the excuses measure the terms that made that element, by running the two sides again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from gerewrite.ir.desc import Array, DType, is_float
from gerewrite.verify.inputs import sampler
from gerewrite.verify.inputs.sampler import Kind

_finfo: Any = ml_dtypes.finfo
Results: TypeAlias = Sequence[Array]
# A whole model gets this many times the ulps of a region, and this many times the margin on its noise.
_WHOLE_MODEL_ULPS, _WHOLE_MODEL_MARGIN = 16, 4
# Elements that differ by this share of their size are not called equal, however noisy the original is.
_LOST_IN_NOISE = 0.05
# One nudged run moves an element too little, by luck, about one time in ten. A few leave next to none unexcused.
_FEW_RUNS, _MANY_RUNS = 6, 24
# So many elements of a result, or one in a hundred, may have been that unlucky several times in a row.
_MOST_UNLUCKY = 2
_FLOAT64_FLOOR = 8 * float(np.finfo(np.float64).eps)


class Gap(NamedTuple):
    """The worst element of a result that differs; or with no `element`, a result of another type."""

    output: int
    element: tuple[int, ...] | None
    old: Any
    new: Any
    allowed: float = 0.0

    def __str__(self) -> str:
        if self.element is None:
            return f"it was {self.old}, and is now {self.new}"
        where = f"element [{','.join(map(str, self.element))}]" if self.element else "it"
        rounding = f" (rounding explains a difference of {self.allowed:.2g})" if 0 < self.allowed < np.inf else ""
        if self.old == self.new:
            rounding = " (a later operator, such as a division, can tell them apart)"
        return f"{where} was {self.old!s}, and is now {self.new!s}{rounding}"


class Evidence(NamedTuple):
    """Further runs on the same inputs, made only when asked for. Each gives None where it cannot run."""

    # Runs of the original, without end, with its floats moved by once or twice that many ulps.
    nudged: Callable[[int], Iterable[Results | None]]
    # The same with only its weights moved, by an ulp or two.
    nudged_weights: Callable[[], Iterable[Results | None]]
    old_in_float64: Callable[[], Results | None]
    new_in_float64: Callable[[], Results | None]
    old_in_int64: Callable[[], Results | None]


class Standard(NamedTuple):
    """What a result is held to: the kind of its sample, the precision of its computation, and a pass's `tolerance=`."""

    kind: Kind
    eps: float
    tolerance: float = 0.0
    # Whether it is a whole model's result, in which the rounding of many right rewrites has added up.
    is_whole: bool = False
    # Whether a function that approaches a limit, as Tanh does, has had a part in it.
    saturates: bool = False
    # Whether nothing is summed along an axis. An infinity is then a result, as in a mask, and no NaN stands for it.
    is_elementwise: bool = False

    @property
    def is_coarse(self) -> bool:
        """Half precision has too few bits to spare many."""
        return self.eps > 1e-4

    @property
    def ulps(self) -> int:
        """By how many ulps any element may differ."""
        return 2 if self.is_coarse else 4 * (_WHOLE_MODEL_ULPS if self.is_whole else 1)

    @property
    def margin(self) -> int:
        """By how many times the original's own noise an element may differ."""
        return 4 if self.is_coarse else 8 * (_WHOLE_MODEL_MARGIN if self.is_whole else 1)


class Suspects:
    """The elements of output number `index` that differ and have no excuse yet, and by how much each may differ."""

    def __init__(self, index: int, old: Array, new: Array, standard: Standard, evidence: Evidence) -> None:
        self.index = index
        self.dtype = old.dtype
        self.standard = standard._replace(eps=max(standard.eps, epsilon([old.dtype])))
        self.evidence = evidence
        self.places = np.asarray(old != new)
        if _is_inexact(old.dtype):
            is_drawn_whole = standard.is_whole and not standard.kind.is_given
            counts = sampler.where_finite if is_drawn_whole else standard.kind.counts
            self.places &= counts(_computable(old), _computable(new))
        self.old: Any = _computable(old[self.places])
        self.new: Any = _computable(new[self.places])
        self.allowed: Any = np.zeros(self.old.shape, abs(self.old[:0]).dtype if _is_inexact(old.dtype) else "f")

    def among(self, run: Results | None) -> Any:
        """The same elements of another run. None if it has failed, or has come to another shape."""
        if run is None or run[self.index].shape != self.places.shape:
            return None
        return _computable(run[self.index][self.places])

    def are_within(self, allowed: Any) -> Any:
        """Which differ by no more than that. The order of a sum decides whether a NaN or an infinity comes out."""
        is_within = _distance(self.old, self.new) <= allowed
        if self.standard.kind.is_given:
            return is_within & (np.isnan(self.old) == np.isnan(self.new))
        is_spoilt = np.isinf(self.old) & np.isnan(self.new) & self.standard.is_elementwise
        return is_within | (_are_both_lost(self.old, self.new) & ~is_spoilt)

    def release(self, is_excused: Any) -> None:
        """Leave these out from now on."""
        is_left = ~is_excused
        self.places[self.places.copy()] = is_left
        self.old, self.new, self.allowed = self.old[is_left], self.new[is_left], self.allowed[is_left]


def within_ulps(suspects: Suspects) -> Any:
    """It differs in its last bits, or by a pass's `tolerance=`."""
    standard, limits = suspects.standard, _finfo(suspects.dtype)
    # Runtimes flush subnormal numbers to zero, except in float16, where they are ordinary magnitudes.
    least = float(limits.smallest_subnormal if suspects.dtype == np.float16 else limits.tiny)
    share = standard.ulps * standard.eps + standard.tolerance
    suspects.allowed = share * _size(suspects.old) + (standard.ulps * least + standard.tolerance)
    return suspects.are_within(suspects.allowed)


def original_is_noisy(suspects: Suspects, patience: int = _FEW_RUNS) -> Any:
    """The original moves about as far when its numbers move by an ulp, as a sum of large terms does.

    The search ends after `patience` runs in a row that excuse nothing more.
    """
    base = suspects.allowed
    is_excused = suspects.are_within(base)
    in_vain = 0
    for moved in _movements(suspects):
        suspects.allowed = np.maximum(suspects.allowed, base + suspects.standard.margin * moved)
        before, is_excused = is_excused, suspects.are_within(suspects.allowed)
        in_vain = in_vain + 1 if (is_excused == before).all() else 0
        if is_excused.all() or in_vain == patience:
            break
    return is_excused


def original_is_inexact(suspects: Suspects) -> Any:
    """The original is about as far from its own result in float64, or has overflowed where that has not."""
    truth = suspects.among(suspects.evidence.old_in_float64())
    if truth is None:
        return np.zeros(suspects.old.shape, bool)
    # A formula that overflows even in float64, as the reference evaluator's Softplus does, says nothing of rounding.
    error = np.where(np.isfinite(truth), _distance(suspects.old, truth), 0)
    suspects.allowed = suspects.allowed + suspects.standard.margin * error
    return suspects.are_within(suspects.allowed)


def exact_in_float64(suspects: Suspects) -> Any:
    """The two are one function, and the replacement has only rounded worse: it has kept enough of its digits.

    Those are the digits of its terms, which may be of the inputs' size where a result is not: 1 + tanh(x).
    """
    standard, evidence, kind = suspects.standard, suspects.evidence, suspects.standard.kind
    lost = standard.eps ** (1 - kind.digits_at_stake) * (_size(suspects.old) + kind.unit)
    # An infinity has no digits: for a window of -inf, onnxruntime's MaxPool gives that or the least float.
    keeps_digits = suspects.are_within(suspects.allowed + lost) | (~np.isfinite(suspects.old) & (not kind.is_given))
    keeps_digits &= np.isfinite(suspects.new)
    truth = suspects.among(evidence.old_in_float64()) if keeps_digits.any() else None
    theirs = None if truth is None else suspects.among(evidence.new_in_float64())
    if theirs is None:
        return np.zeros(suspects.old.shape, bool)
    are_one = _distance(truth, theirs) <= suspects.allowed + _FLOAT64_FLOOR * kind.unit * standard.saturates
    return keeps_digits & (are_one | _are_both_lost(truth, theirs))


def original_is_noisy_at_times(suspects: Suspects) -> Any:
    """The last resort, since it takes many runs: the first few have moved this element too little."""
    if suspects.old.size > max(_MOST_UNLUCKY, suspects.places.size // 100):
        return np.zeros(suspects.old.shape, bool)
    return original_is_noisy(suspects, 2 * _MANY_RUNS)


def rounding_tips_it(suspects: Suspects) -> Any:
    """Integers and bools are exact, except where an ulp decides a comparison."""
    is_excused = np.zeros(suspects.old.shape, bool)
    for run in itertools.islice(_runs_that_may_jump(suspects), _MANY_RUNS):
        if (again := suspects.among(run)) is not None:
            is_excused |= again != suspects.old
        if is_excused.all():
            break
    return is_excused


def original_wraps(suspects: Suspects) -> Any:
    """On integers that are drawn to overflow, the original may have done so too, unless it agrees with int64."""
    if not suspects.standard.kind.overflows_integers:
        return np.zeros(suspects.old.shape, bool)
    truth = suspects.among(suspects.evidence.old_in_int64())
    return np.ones(suspects.old.shape, bool) if truth is None else truth != suspects.old


# The cheaper an excuse is to try, the earlier.
_FOR_FLOATS = (within_ulps, original_is_noisy, original_is_inexact, exact_in_float64, original_is_noisy_at_times)
_FOR_OTHERS = (original_wraps, rounding_tips_it)


def judge(index: int, old: Array, new: Array, standard: Standard, evidence: Evidence) -> Gap | None:
    """Compare output number `index` on one sample."""
    if old.dtype != new.dtype or old.shape != new.shape:
        was, now = (f"{each.dtype.name}{list(each.shape)}".replace(" ", "") for each in (old, new))
        return Gap(index, None, was, now)
    if (old == new).all():
        return None
    with np.errstate(all="ignore"):
        suspects = Suspects(index, old, new, standard, evidence)
        for excuse in _FOR_FLOATS if _is_inexact(old.dtype) else _FOR_OTHERS:
            suspects.release(excuse(suspects))
            if not suspects.old.size:
                return None
        worst = 0 if _is_text(old.dtype) else int(np.argmax(_distance(suspects.old * 1.0, suspects.new * 1.0)))
    element = tuple(map(int, np.unravel_index(np.flatnonzero(suspects.places)[worst], old.shape)))
    return Gap(index, element, old[element], new[element], float(suspects.allowed[worst]))


def in_doubt(index: int, old: Array, new: Array, standard: Standard, evidence: Evidence) -> Array:
    """The elements that the first few nudged runs leave without an excuse. `judge` would let all others pass."""
    if not _is_inexact(old.dtype) or (old == new).all():
        return np.asarray(old != new)
    few_runs = evidence._replace(nudged=lambda ulps: itertools.islice(evidence.nudged(ulps), _FEW_RUNS))
    with np.errstate(all="ignore"):
        suspects = Suspects(index, old, new, standard, few_runs)
        for excuse in (within_ulps, original_is_noisy):
            if suspects.old.size:
                suspects.release(excuse(suspects))
    return suspects.places


def flipped_zeros(old: Array, new: Array) -> Array:
    """Where one of two arrays of floats has 0, and the other -0."""
    return np.asarray((old == 0) & (new == 0) & (np.signbit(_computable(old)) != np.signbit(_computable(new))))


def flipped_zero(index: int, old: Array, new: Array) -> Gap | None:
    """For results that `judge` has let pass: an element that is 0 in one, and -0 in the other."""
    if not is_float(old.dtype) or old.shape != new.shape or old.all():
        return None
    places = np.argwhere(flipped_zeros(old, new))
    if not len(places):
        return None
    element = tuple(map(int, places[0]))
    return Gap(index, element, old[element], new[element])


def is_lost_in_noise(old: Array, new: Array, standard: Standard) -> bool:
    """For results that `judge` has let pass: whether they are so far apart that the noise would hide any fault."""
    differs = old != new
    if not _is_inexact(old.dtype):
        return bool(np.count_nonzero(differs) > _LOST_IN_NOISE * old.size)
    with np.errstate(all="ignore"):
        before, after = _computable(old[differs]), _computable(new[differs])
        is_finite = np.isfinite(before) & np.isfinite(after)
        eps = max(standard.eps, epsilon([old.dtype]))
        share = max(_LOST_IN_NOISE, 100 * eps) + 10 * standard.tolerance
        is_far = abs(before - after) > share * abs(before) + eps**0.5 + 10 * standard.tolerance
    return bool(np.count_nonzero(is_far & is_finite) > np.count_nonzero(is_finite) / 2)


def epsilon(dtypes: Sequence[DType]) -> float:
    """The precision of the narrowest floating-point type among these."""
    return max((float(_finfo(dtype).eps) for dtype in dtypes if _is_inexact(dtype)), default=0.0)


def _runs_that_may_jump(suspects: Suspects) -> Iterable[Results | None]:
    """The nudged runs in which even a jump of the result is put down to rounding.

    Moving inputs that sit on ties says nothing of rounding. In a whole model, moving the weights still does.
    """
    kind, evidence = suspects.standard.kind, suspects.evidence
    if kind.is_given or (kind.on_ties and suspects.standard.is_whole):
        return evidence.nudged_weights()
    return () if kind.on_ties else evidence.nudged(1)


def _movements(suspects: Suspects) -> Iterator[Any]:
    """How far an ulp or two move each element, run by run."""
    standard, old = suspects.standard, suspects.old
    # On a tie the step is long, and what it does is scaled back. A slope stays, and a jump all but vanishes.
    ulps = 16 if standard.is_coarse else 1024
    long_steps = suspects.evidence.nudged(ulps) if standard.kind.on_ties else ()
    pairs = itertools.zip_longest(_runs_that_may_jump(suspects), long_steps)
    for short, long in itertools.islice(pairs, _MANY_RUNS):
        if (again := suspects.among(short)) is not None:
            yield np.where(np.isfinite(old), _distance(old, again), 0)
        if (again := suspects.among(long)) is not None:
            yield np.nan_to_num(abs(old - again), nan=0, posinf=0) / ulps


def _is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def _is_text(dtype: DType) -> bool:
    return dtype.kind in "OSUT"


def _computable(array: Array) -> Any:
    """Narrow floats as float32. No wider copy is made, which would be twice a result's size."""
    return array.astype(np.float32) if is_float(array.dtype) and array.dtype.itemsize < 4 else array


def _size(array: Any) -> Any:
    return np.where(np.isfinite(array), abs(array), 0)


def _distance(a: Any, b: Any) -> Any:
    """0 where both are the same non-finite value, and infinite where only one is."""
    distance = abs(a - b)
    if np.isfinite(distance).all():
        return distance
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))


def _are_both_lost(a: Any, b: Any) -> Any:
    return ~np.isfinite(a) & ~np.isfinite(b) & (np.isnan(a) | np.isnan(b))
