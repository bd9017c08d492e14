"""Seeded inputs for a region. They probe what rewrites get wrong, within what its operators accept."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from gerewrite.ir.desc import Array, DType, Facts, is_float
from gerewrite.ir.dims import Bounds, Dim, substitute
from gerewrite.verify.inputs.needs import Needs
from gerewrite.verify.inputs.sizes import Sizes

_finfo: Any = ml_dtypes.finfo
# Makes floats for a dtype out of standard normal ones, which it may overwrite.
Floats: TypeAlias = Callable[[Array, DType, np.random.Generator], Any]
# In float16 a product of three larger numbers overflows, whatever their order.
_LARGEST_FLOAT16_SCALE = 12


def _scaled(scale: float) -> Floats:
    return lambda normal, dtype, _: normal * (min(scale, _LARGEST_FLOAT16_SCALE) if dtype == np.float16 else scale)


def _sprinkled(special: float, most: int = 16) -> Floats:
    def floats(normal: Array, dtype: DType, rng: np.random.Generator) -> Array:
        flat = normal.reshape(-1)
        places = rng.choice(flat.size, min(flat.size // 4 + 1, most, flat.size), replace=False)
        flat[places] = np.copysign(special, flat[places])
        return normal

    return floats


def _nan_at_the_end(axis: int) -> Floats:
    def floats(normal: Array, dtype: DType, rng: np.random.Generator) -> Array:
        if normal.ndim >= -axis:
            np.moveaxis(normal, axis, 0)[-1:] = np.nan
        return normal

    return floats


def _fairly_large(normal: Array, dtype: DType, rng: np.random.Generator) -> Any:
    if normal.size:
        # A small tensor might otherwise have no element whose square is beyond float16.
        normal.reshape(-1)[rng.integers(normal.size)] = 3
    return normal * 100


def _vast(power: float) -> Floats:
    return lambda normal, dtype, _: normal * min(float(_finfo(dtype).max), float(np.finfo(np.float32).max)) ** power


def _masked(normal: Array, dtype: DType, rng: np.random.Generator) -> Array:
    _first_row(normal)[:] = -np.inf
    return normal


def _masked_finitely(normal: Array, dtype: DType, rng: np.random.Generator) -> Any:
    _first_row(normal)[:] = -1
    return np.where(normal > 0, 0, _finfo(dtype).min)


def _first_row(array: Array) -> Array:
    return array.reshape(-1)[: array.shape[-1] if array.shape else 1]


def everywhere(old: Array, new: Array) -> Any:
    """Even a NaN is a result."""
    return True


def where_finite(old: Array, new: Array) -> Any:
    """Where the original overflows, or has been given nonsense, the replacement may do better."""
    return np.isfinite(old)


def _where_overflowed(old: Array, new: Array) -> Any:
    return np.isfinite(old) & ~np.isfinite(new)


def _where_a_number(old: Array, new: Array) -> Any:
    return ~np.isnan(old)


def _unless_divided_by_infinity(old: Array, new: Array) -> Any:
    """A Softmax that is written out gives a row of only 0 and NaN where the fused one gives NaN.

    Apart from such lines, a NaN that the original has made of an infinity excuses only itself.
    """
    is_nan = np.isnan(old)
    in_line = np.zeros(old.shape, bool)
    for axis in range(old.ndim):
        in_line |= is_nan.any(axis, keepdims=True) & (is_nan | (old == 0)).all(axis, keepdims=True)
    return ~is_nan & ~(np.isnan(new) & in_line)


def _where_infinity_is_hidden(old: Array, new: Array) -> Any:
    return where_finite(old, new) & _unless_divided_by_infinity(old, new)


@dataclasses.dataclass(frozen=True, eq=False)
class Kind:
    """One distribution, and what the results on it are held to."""

    name: str
    floats: Floats = dataclasses.field(default=_scaled(1), repr=False)
    # Which elements of two results may count against the replacement.
    counts: Callable[[Array, Array], Any] = dataclasses.field(default=everywhere, repr=False)
    # Whether it sits on ties and poles on purpose. A jump of the result there says nothing of rounding.
    on_ties: bool = False
    # The share of its digits that a replacement may lose if it is right in float64, and the size of the terms
    # whose digits those are. A hard case may cost half.
    digits_at_stake: float = 0.5
    unit: float = 1.0
    # Whether it is a user's own. There even an infinity is a result, such as a masked logit, and no NaN stands for it.
    is_given: bool = False
    # If its integers are to overflow: the share of their type's bits that they take up.
    overflows_integers: float = 0.0


ORDINARY = Kind("ordinary", _scaled(2), digits_at_stake=0.25)
POSITIVE = Kind("positive", lambda normal, *_: abs(normal) + 0.1)
# No maximum of ordinary numbers is below 0.
NEGATIVE = Kind("negative", lambda normal, *_: -abs(normal) - 0.1, where_finite)
ROUND = Kind("round", lambda normal, _, rng: rng.integers(-6, 7, normal.shape) / 2, on_ties=True)
ZERO = Kind("zero", _scaled(0), on_ties=True)
SMALL = Kind("small", _scaled(1e-3), where_finite)
TINY = Kind("tiny", _scaled(1e-6), where_finite)
LARGE = Kind("large", _scaled(30), where_finite, unit=30)
HUGE = Kind("huge", _scaled(1e4), where_finite, unit=1e4)
NAN = Kind("NaN", _sprinkled(np.nan))
INFINITE = Kind("infinite", _sprinkled(np.inf), _unless_divided_by_infinity)
# One such element, which a mask or a guard in the original may keep from the result.
ONE_NAN = Kind("NaN", _sprinkled(np.nan, 1), where_finite)
ONE_INFINITY = Kind("infinite", _sprinkled(np.inf, 1), _where_infinity_is_hidden)
# NaN where padding and later tokens lie. Only the results count from which the original hides it, so that it does
# not matter what an operator such as Relu makes of one.
HIDDEN_NANS = [Kind("NaN", _nan_at_the_end(axis), where_finite) for axis in (-1, -2)]
# One row of -inf, as in an attention mask for a token of padding.
MASKED = Kind("masked", _masked, _where_a_number)
# The same with the least finite number, as most exporters write it.
MASKED_FINITELY = Kind("finitely masked", _masked_finitely, _where_a_number, on_ties=True)
# Masks of bools or integers: nothing set, everything set, and some of each.
ALL_FALSE, ALL_TRUE, BINARY = Kind("all-false", _scaled(0)), Kind("all-true"), Kind("binary")
# Large, but no larger than the activations of real models.
OVERFLOWING = Kind("fairly large", _fairly_large, _where_overflowed)
# The same of one sign, whose sum does not cancel; and the top of the range. Real activations get there in float16.
OF_ONE_SIGN = Kind("large positive", lambda normal, *_: abs(normal) * 100, _where_overflowed)
NEAR_THE_LIMIT = Kind("nearly overflowing", lambda normal, *_: 4e4 + np.tanh(normal) * 5e3, _where_overflowed)
# What a finite mask leaves in the scores of a Softmax. A row that overflows from there gives NaN.
AT_THE_LEAST = Kind("finitely masked", _masked_finitely, _where_overflowed, on_ties=True)
# So large that a square overflows, and a product with an ordinary number does not.
VAST = Kind("vast", _vast(2 / 3), _where_overflowed)
# So large that a product of four overflows, as one of two squares does, and a product of three does not.
VERY_LARGE = Kind("very large", _vast(0.28), _where_overflowed)
# So small that a reciprocal overflows, and a quotient of two does not.
SUBNORMAL = Kind("subnormal", lambda normal, dtype, _: normal * (float(_finfo(dtype).tiny) / 64), _where_overflowed)
# A large mean with little spread, at which a variance from E[x²] - E[x]² turns negative.
NEARLY_EQUAL = Kind("nearly equal", lambda normal, *_: 100 + normal / 1000, _where_overflowed)
# An ordinary spread around a mean that takes up half of the digits, and whose square takes them all.
OFFSET = Kind("offset", lambda normal, dtype, _: normal + float(_finfo(dtype).eps) ** -0.5, where_finite)
# Integers that are large and close, as ids and times are. A float cannot tell them apart.
NEIGHBOURS = Kind("neighbouring", _scaled(2), where_finite, on_ties=True)
# Ordinary, but with elements at a constant of the region, or with those that the solver has chosen.
DIRECTED = Kind("directed", _scaled(2), where_finite, on_ties=True)
SOLVED = Kind("solved", _scaled(2), where_finite, on_ties=True)
# Integers whose sums overflow, and those whose products do. No float that is made of them counts.
WRAPPING = [Kind("large integer", counts=lambda *_: False, overflows_integers=share) for share in (1.0, 0.55)]
# The least integer and -1, whose quotient overflows. The processor traps on it.
TRAPPING = Kind("extreme integer", counts=lambda *_: False)
# Not random at all. It may hold a special number, such as a padding value.
GIVEN = Kind("given", on_ties=True, digits_at_stake=0.25, is_given=True)
NOT_FINITE = (NAN, INFINITE, ONE_NAN, ONE_INFINITY, MASKED, *HIDDEN_NANS)
TESTING_OVERFLOW = (OVERFLOWING, OF_ONE_SIGN, NEAR_THE_LIMIT, VERY_LARGE, SUBNORMAL)


def kinds_for(needs: Needs, dtypes: Sequence[DType], *, approximate: bool) -> list[Kind]:
    """The distributions, other than the ordinary one, that can tell something of inputs of these types."""
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    kinds = [ROUND, LARGE, POSITIVE, ZERO] + [HUGE] * (not approximate and (bool(floats) or needs.casts))
    kinds += [NEIGHBOURS] * (needs.casts and not approximate and any(dtype.kind in "iu" for dtype in dtypes))
    if floats:
        kinds = [SMALL, *kinds] + [TINY] * all(dtype.itemsize >= 4 for dtype in floats)
        if not approximate and not needs.limits and not needs.is_empty:
            kinds += [INFINITE] + [NAN] * (not needs.unspecified_on_nan)
        kinds += [OVERFLOWING] + [NEGATIVE] * (not needs.is_elementwise)
        kinds += [VERY_LARGE] * (not approximate and np.dtype(np.float16) not in floats)
        if np.dtype(np.float16) in floats and not approximate:
            kinds += [NEAR_THE_LIMIT if needs.is_elementwise else OF_ONE_SIGN]
        kinds += [SUBNORMAL] * (needs.gains_division and needs.is_elementwise and not approximate)
        # The sign of a rounding error is chance, so this takes several draws.
        kinds += [NEARLY_EQUAL] * 4 * needs.has_deviation
        kinds += [OFFSET] * (needs.may_cancel and not approximate)
    # Element by element, the solver finds an overflow.
    if not needs.is_elementwise and any(map(is_narrow_integer, dtypes)):
        kinds += WRAPPING
    if needs.gains_integer_div and any(dtype.kind == "i" for dtype in dtypes):
        # The two must meet in one element.
        kinds += [TRAPPING] * 4
    return kinds


def is_narrow_integer(dtype: DType) -> bool:
    """Whether int64 holds more than this integer type."""
    return dtype.kind in "iu" and dtype.itemsize < 8


def draw(
    name: str,
    facts: Facts,
    sizes: Sizes,
    kind: Kind,
    needs: Needs,
    rng: np.random.Generator,
    *,
    small_integers: bool = False,
    numbers: Array | None = None,
) -> Array:
    """One input, with `numbers` among its elements. `small_integers` are 0 or 1, for a region that fails on others."""
    dtype: DType = np.dtype(facts.dtype)
    shape = tuple(substitute(dim, sizes) for dim in facts.shape or ())
    array: Any
    if dtype.kind == "b":
        array = _bools(shape, kind, rng)
    elif dtype.kind == "O":
        array = rng.choice(np.array(["a", "B", "", "1"], object), shape)
    elif name in needs.bounds and dtype.kind in "iu":
        limit = 1 if small_integers else min(max(_size(bound, sizes), 1) for bound in needs.bounds[name])
        negative = kind is ROUND and dtype.kind == "i" and name not in needs.computed
        array = _indices(-limit * negative, min(limit, np.iinfo(dtype).max), shape, rng)
    elif name in needs.sizes:
        array = rng.uniform(0.5, 1.5, shape) if is_float(dtype) else rng.integers(1, 2 if small_integers else 4, shape)
        if name in needs.reshapes and array.size:
            array = np.ones(shape, dtype)
            array.reshape(-1)[_last_unknown(facts)] = -1
    elif dtype.kind in "iu":
        is_a_mask = small_integers or kind in (ALL_FALSE, ALL_TRUE, BINARY)
        array = _bools(shape, kind, rng) if is_a_mask else _integers(dtype, shape, kind, needs, rng)
    else:
        normal = rng.standard_normal(shape, np.float64 if dtype.itemsize > 4 else np.float32)
        array = kind.floats(np.asarray(normal), dtype, rng)
    if numbers is not None:
        array = _with_numbers(np.array(array, dtype, order="C"), numbers, rng)
    if needs.divides and dtype.kind in "iu" and name not in needs.bounds:
        array = np.where(array == 0, 1, array)
    if needs.limits and dtype.kind not in "bO":
        array = np.clip(array, *needs.limits)
    array = np.array(array, dtype, order="C")
    for index, element in enumerate(facts.data or ()):
        if element is not None:
            array.reshape(-1)[index] = substitute(element, sizes)
    return np.asarray(array)


def within(array: Array, bounds: Bounds, kind: Kind) -> Array:
    """Integers brought within the bounds that the user has assumed. Only large ones pile up at the ends."""
    (least, most), dtype = bounds, array.dtype
    if kind not in (LARGE, HUGE):
        # They come back in as far as they were out, so that a range far from 0 gets different numbers too.
        exact, count = array.astype(object), most - least + 1
        array = np.where(exact < least, least + (least - exact) % count, exact)
        return np.asarray(np.where(exact > most, most - (exact - most) % count, array), dtype)
    return np.asarray(np.clip(array, least, most))


def draw_weight(facts: Facts, kind: Kind, rng: np.random.Generator) -> Array:
    """A floating-point weight whose value is unknown, scaled so that sums over it stay near 1."""
    shape = tuple(dim if isinstance(dim, int) else 1 for dim in facts.shape or ())
    array = rng.standard_normal(shape, np.float32) / math.sqrt(max(math.prod(shape[1:]), 1))
    return np.asarray(abs(array) + 0.1 if kind is POSITIVE else array, facts.dtype)


def _size(dim: Dim | None, sizes: Mapping[Any, int]) -> int:
    try:
        return 2 if dim is None else substitute(dim, sizes)
    except KeyError:
        return 2


def _last_unknown(facts: Facts) -> int:
    data = facts.data or (None,)
    return max((index - len(data) for index, element in enumerate(data) if element is None), default=-1)


def _with_numbers(array: Array, numbers: Array, rng: np.random.Generator) -> Array:
    """Put the numbers first, and then at half of the other places."""
    flat = array.reshape(-1)
    is_replaced = rng.random(flat.size) < 0.5
    flat[is_replaced] = rng.choice(numbers, int(is_replaced.sum()))
    flat[: numbers.size] = numbers[: flat.size]
    return array


def _indices(start: int, stop: int, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Any indices. If there is room for all, each is among them; and otherwise the first and the last."""
    array = np.asarray(rng.integers(start, stop, shape))
    wanted = np.arange(start, stop) if stop - start <= array.size else np.array([stop - 1, start])
    if array.size > len(wanted) or len(wanted) > 2:
        array.reshape(-1)[rng.choice(array.size, len(wanted), replace=False)] = wanted
    return array


def _bools(shape: tuple[int, ...], kind: Kind, rng: np.random.Generator) -> Array:
    if kind in (ZERO, ALL_FALSE, ALL_TRUE):
        return np.full(shape, kind is ALL_TRUE)
    array = np.asarray(rng.random(shape, np.float32) < 0.5)
    if kind is MASKED:
        _first_row(array)[:] = False
    return array


def _integers(dtype: DType, shape: tuple[int, ...], kind: Kind, needs: Needs, rng: np.random.Generator) -> Any:
    limits = np.iinfo(dtype)
    if kind.overflows_integers and is_narrow_integer(dtype):
        return rng.integers(1, int(limits.max**kind.overflows_integers), shape)
    if kind is TRAPPING and dtype.kind == "i":
        return rng.choice(np.array([limits.min, -1], dtype), shape)
    if kind is NEIGHBOURS:
        return min(2**40, limits.max // 2) + rng.integers(0, 3, shape)
    # Sums and products of huge integers overflow, so those are only for regions that may narrow them.
    reach = {ZERO: 0, ROUND: 2, LARGE: 300, HUGE: 2**40 if needs.casts else 300}.get(kind, 9)
    return rng.integers(
        1 if kind is POSITIVE else max(-reach, limits.min), min(reach, limits.max), shape, endpoint=True
    )
