"""Whether two results differ by more than rounding explains.

No fixed tolerance can tell that: a right LayerNorm fusion can differ by more than a wrong GELU.
So an element that is not plainly close is held against the original's own noise there: how far it
is from the float64 result, and how far it moves when inputs and constants move by a few ulps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gerewrite.ir.desc import Array, DType, is_float
from gerewrite.verify import sampler
from gerewrite.verify.sampler import Kind

_finfo: Any = ml_dtypes.finfo
# A whole model gets this many times the ulps of a region. For float32 that is about one part in 100,000.
_WHOLE_MODEL_ULPS = 16
# Results that differ by this share of their size are not called equal, however noisy the original is.
_SWAMPED = 0.05
_AIMED = (sampler.DIRECTED, sampler.SOLVED)
_MASKS = (sampler.ALL_FALSE, sampler.ALL_TRUE, sampler.BINARY, sampler.MASKED, sampler.MASKED_FINITELY)
_OF_ORDINARY_SIZE = (sampler.ORDINARY, *_MASKS)
_ON_TIES = (sampler.ROUND, sampler.ZERO, sampler.GIVEN, sampler.MASKED_FINITELY, *_AIMED)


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
        return f"{where} was {self.old!s}, and is now {self.new!s}{rounding}"


class Evidence(NamedTuple):
    """Further runs on the same inputs, made only when asked for. Each gives None where it cannot run."""

    # The original with all its floats moved by an ulp or two, and with only its weights moved.
    nudged: Callable[[], Iterable[Sequence[Array]]]
    nudged_weights: Callable[[], Iterable[Sequence[Array]]]
    old_in_float64: Callable[[], Sequence[Array] | None]
    new_in_float64: Callable[[], Sequence[Array] | None]


class Standard(NamedTuple):
    """What a result is held to: the kind of its sample, the precision of its computation, and a pass's `tolerance=`."""

    kind: Kind
    eps: float
    tolerance: float
    # Whether it is a whole model's result, in which the rounding of many right rewrites has added up.
    is_whole: bool = False
    # The largest element that has been put among ordinary ones on purpose.
    aimed_at: float = 0.0


def epsilon(dtypes: Sequence[DType]) -> float:
    """The precision of the narrowest floating-point type among these."""
    return max((float(_finfo(dtype).eps) for dtype in dtypes if is_float(dtype)), default=0.0)


def judge(index: int, old: Array, new: Array, standard: Standard, evidence: Evidence) -> Gap | None:
    """Compare output number `index` on one sample."""
    if old.dtype != new.dtype or old.shape != new.shape:
        was, now = (f"{each.dtype.name}{list(each.shape)}".replace(" ", "") for each in (old, new))
        return Gap(index, None, was, now)
    if (old == new).all():
        return None
    with np.errstate(all="ignore"):
        if old.dtype == np.float32 and _are_plainly_close(old, new):
            return None
        if is_float(old.dtype) or old.dtype.kind == "c":
            wrong, allowed = _compare_floats(index, old, new, standard, evidence)
        else:
            wrong, allowed = _compare_exactly(index, old, new, standard.kind, evidence), np.zeros(old.shape)
        if not wrong.any():
            return None
        distance = np.nan_to_num(abs(_wide(old) - _wide(new)), nan=np.inf) if old.dtype.kind != "O" else wrong
    worst = np.unravel_index(np.argmax(np.where(wrong, distance, -1)), old.shape)
    return Gap(index, tuple(map(int, worst)), old[worst], new[worst], float(allowed[worst]))


def _are_plainly_close(old: Array, new: Array) -> bool:
    """A part of the test below, which most results pass. It takes no float64 copies, each twice a result's size."""
    allowed = np.abs(old, dtype=np.float32, out=np.empty(old.shape, np.float32))
    allowed += allowed.mean(dtype=np.float64)
    allowed *= 4 * np.finfo(np.float32).eps
    return bool(np.isfinite(allowed).all() and (abs(old - new) <= allowed).all())


def is_swamped(old: Array, new: Array, standard: Standard) -> bool:
    """For results that `judge` has let pass: whether they are so far apart that the noise would hide any fault."""
    if not old.size or old.dtype.kind == "O":
        return False
    with np.errstate(all="ignore"):
        before, after = _wide(old), _wide(new)
        finite = np.isfinite(before) & np.isfinite(after)
        distance, size = abs(before - after)[finite].sum(), abs(before)[finite].sum()
    share = max(_SWAMPED, 100 * standard.eps)
    return bool(distance > share * size + 10 * standard.tolerance * (size + old.size))


def _wide(array: Array) -> Any:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _runs_that_may_jump(kind: Kind, evidence: Evidence) -> Iterable[Sequence[Array]]:
    """The nudged runs in which even a jump of the result is put down to rounding.

    Round and zero inputs sit on ties and poles on purpose, and a user's may hold a special number such
    as a padding value. Moving those says nothing of rounding. Moving a model's weights still does.
    """
    if kind is sampler.GIVEN:
        return evidence.nudged_weights()
    return () if kind in _ON_TIES else evidence.nudged()


def _compare_exactly(index: int, old: Array, new: Array, kind: Kind, evidence: Evidence) -> Any:
    """Integers and bools are exact, except where rounding tips a comparison."""
    wrong = np.asarray(old != new)
    for run in _runs_that_may_jump(kind, evidence):
        if run[index].shape == old.shape:
            wrong &= run[index] == old
    return wrong


def _compare_floats(index: int, before: Array, after: Array, standard: Standard, evidence: Evidence) -> tuple[Any, Any]:
    kind, tolerance = standard.kind, standard.tolerance
    eps = max(standard.eps, epsilon([before.dtype]))
    old, new = _wide(before), _wide(after)
    finite = np.isfinite(old)
    size = np.where(finite, abs(old), 0)
    scale = size.sum() / max(finite.sum(), 1)
    # Half precision has too few bits to spare many.
    ulps, margin = (2, 4) if eps > 1e-4 else (4, 8)
    if standard.is_whole and eps <= 1e-4:
        ulps *= _WHOLE_MODEL_ULPS
    limits = _finfo(before.dtype)
    # Runtimes flush subnormal numbers to zero, except in float16, where they are ordinary magnitudes.
    least = float(limits.smallest_subnormal if before.dtype == np.float16 else limits.tiny)
    # Beside inputs that are far above 1, a result far below one ulp of 1 is as good as 0.
    least = max(least, eps) if kind in (sampler.LARGE, sampler.HUGE) and not scale else least
    floor = ulps * (eps * (size + scale) + least)
    allowed = np.asarray(floor + tolerance * (size + max(scale, 1)))
    wrong = _apart(old, new, allowed)
    # On a user's own input even an infinity is a result, such as a masked logit, and no NaN stands for it.
    lost = (np.isnan(old) != np.isnan(new)) & (kind is sampler.GIVEN)
    if lost.any():
        return lost, allowed
    is_far_out = kind in (sampler.LARGE, sampler.HUGE, sampler.SMALL, sampler.TINY, *_AIMED)
    if kind in (sampler.OVERFLOWING, sampler.OFFSET):
        wrong &= finite & ~np.isfinite(new)
    elif is_far_out or (standard.is_whole and kind is not sampler.GIVEN):
        # Where the original overflows, or has been given nonsense, the replacement may do better.
        wrong &= finite
    elif kind in (sampler.MASKED, sampler.MASKED_FINITELY):
        wrong &= ~np.isnan(old)
    elif kind is sampler.INFINITE:
        wrong &= ~np.isnan(old) & ~(np.isnan(new) & _divided_by_infinity(old))
    if not wrong.any():
        return wrong, allowed
    noise, plain = np.zeros(old.shape), allowed
    steady_runs = evidence.nudged() if kind in _ON_TIES else ()
    runs = itertools.chain(
        ((run, False) for run in steady_runs), ((run, True) for run in _runs_that_may_jump(kind, evidence))
    )
    for run, may_jump in runs:
        if run[index].shape != old.shape:
            continue
        moved = _distance(old, _wide(run[index]))
        is_jump = ~finite if may_jump else moved > 256 * floor + 64 * eps * standard.aimed_at
        noise = np.maximum(noise, np.where(is_jump, 0, moved))
        allowed = plain + margin * _spread(noise)
        wrong &= _apart(old, new, allowed)
        if not wrong.any():
            break
    exact = evidence.old_in_float64() if wrong.any() else None
    if exact is None or exact[index].shape != old.shape:
        return wrong, allowed
    truth = _wide(exact[index])
    # A formula that overflows even in float64, as the reference evaluator's Softplus does, says nothing of rounding.
    error = np.where(finite & ~np.isfinite(truth), 0, _distance(old, truth))
    total = np.asarray(allowed + margin * _spread(error))
    wrong &= _apart(old, new, total) & (finite | ~np.isfinite(truth))
    # A replacement that is right in float64 may round worse in a hard case, but not on most ordinary inputs.
    # A user's own input is never such a case.
    is_hard_case = kind is not sampler.ORDINARY or wrong.sum() <= max(wrong.size // 2, 2)
    if wrong.any() and is_hard_case and kind is not sampler.GIVEN:
        theirs = evidence.new_in_float64()
        if theirs is not None and theirs[index].shape == old.shape:
            # Among ordinary numbers, rounding does not cost half of the digits. A kernel's own way with a mask may.
            # An infinity has no digits: for a window of -inf, onnxruntime's MaxPool gives that or the least float.
            is_gross = _apart(old, new, total + eps**0.5 * (size + scale)) & finite & (kind in _OF_ORDINARY_SIZE)
            wrong &= _apart(truth, _wide(theirs[index]), allowed) | ~np.isfinite(new) | is_gross
    return wrong, total


def _divided_by_infinity(old: Any) -> Any:
    """The lines of only 0 and NaN. A Softmax that is spelled out gives such a row where the fused one gives NaN.

    Apart from them, a NaN that the original has made of an infinity excuses only itself.
    """
    in_line = np.zeros(old.shape, bool)
    for axis in range(old.ndim):
        others_vanish = (np.isnan(old) | (old == 0)).all(axis, keepdims=True)
        in_line |= np.isnan(old).any(axis, keepdims=True) & others_vanish
    return in_line


def _distance(a: Any, b: Any) -> Any:
    """0 where both are the same non-finite value, and infinite where only one is."""
    distance = abs(a - b)
    if np.isfinite(distance).all():
        return distance
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))


def _apart(old: Any, new: Any, allowed: Any) -> Any:
    """A NaN may stand for an infinity, since the order of a sum decides which of them comes out."""
    both_lost = ~np.isfinite(old) & ~np.isfinite(new) & (np.isnan(old) | np.isnan(new))
    return np.asarray((_distance(old, new) > allowed) & ~both_lost)


def _spread(noise: Any) -> Any:
    """One element's noise may be 0 by luck, so none is taken to have less than the typical one."""
    some = noise.reshape(-1)[:: noise.size // 4001 | 1]
    typical = some[np.isfinite(some)]
    return np.maximum(noise, np.quantile(typical, 0.75) if typical.size else 0)
