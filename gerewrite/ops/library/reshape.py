"""Reshape. In its target a -1 takes what is left, and a 0 copies the input's dim, even a 0 that was computed."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, Symbol, format_shape, lower_bound, opaque, product, terms_of, unknown_dim
from gerewrite.ops.algebra import at_most, demand, listed, with_data
from gerewrite.ops.declaration import Flag, Sizes, declare
from gerewrite.ops.library.movement import RESHAPING
from gerewrite.ops.portable import Mismatch
from gerewrite.ops.sites import OperandSource, Type, static

Target = Sequence[Dim | None]
# With more sizes than this that may be 0, their combinations are not gone through.
_MAX_VANISHING = 7


def grow_reshape(site: OperandSource, want: Type, allowzero: int) -> None:
    """The target is one of the usual ones, with each dim written out, copied by a 0, or left to a -1."""
    fixed = site.literal(1)
    wanted = want.shape
    if fixed is not None:
        wanted = tuple(dim if dim > 0 else 2 for dim in np.ravel(fixed).tolist())
    shape = site.operand(0, want.dtype, wanted).shape
    first = site.earlier.setdefault("first shape", shape)
    targets = (
        (product(shape),),
        shape,
        shape[::-1],
        (product(shape[:2]), *shape[2:]),
        (*shape[:-2], product(shape[-2:])),
        (1, *shape),
        first if product(first) == product(shape) else shape,
    )
    target = list(site.pick("way", targets))
    for axis, dim in enumerate(target):
        spelling = site.pick(f"spell{axis}", ("as is", "copied", "inferred"), (6, 2.5, 1.5))
        is_symbolic = not isinstance(dim, int)
        if shape[axis : axis + 1] == (dim,) and not allowzero and (spelling == "copied" or is_symbolic):
            target[axis] = 0
        elif -1 not in target and (spelling == "inferred" or is_symbolic) and 0 not in shape:
            target[axis] = -1
    site.constant(1, list(map(static, target)))


def _reshape_operands(site: OperandSource, want: Type) -> None:
    grow_reshape(site, want, site.attr("allowzero", (0, 1), 0))


@declare("Reshape", RESHAPING, operands=_reshape_operands, shape_port=1)
def _reshape(x: Facts, shape: Sizes, *, allowzero: Flag = 0) -> Facts:
    target = listed(shape)
    if target is None:
        return Facts(x.dtype)
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise Mismatch(f"{format_shape(target)} is not a shape to reshape to")
    # An element that may be negative may be the -1, unless another one is.
    has_rest = -1 in target
    dims = [None if size is None or size == -1 or (not has_rest and lower_bound(size) < 0) else size for size in target]
    if not allowzero:
        dims = _with_copies(x.shape, dims, target)
    if x.shape is not None and dims.count(None) <= 1:
        _require_same_count(x.shape, dims, target)
        if None in dims:
            axis = dims.index(None)
            others = [dim for dim in dims if dim is not None]
            dims[axis] = _rest(x.shape, others, is_asked=target[axis] == -1, allowzero=bool(allowzero))
    return with_data(x.dtype, tuple(unknown_dim() if dim is None else dim for dim in dims), x.data)


def _require_same_count(shape: Shape, dims: Target, target: Target) -> None:
    total, given = product(shape), product(dim for dim in dims if dim is not None)
    if None in dims:
        fits = not isinstance(total, int) or not isinstance(given, int) or total % (given or 1) == 0
    else:
        fits = not at_most(total + 1, given) and not at_most(given + 1, total)
    if not fits:
        raise Mismatch(f"cannot reshape {format_shape(shape)} to {format_shape(target)}")
    if None not in dims:
        demand(total, given)


def _rest(shape: Shape, others: Sequence[Dim], *, is_asked: bool, allowzero: bool) -> Dim | None:
    """The one dim that the number of elements decides. Beside a 0 it decides nothing."""
    if product(others) == 0:
        return None
    # Dims that are on both sides cancel at once. A quotient of two polynomials would not.
    before, given = Counter(shape), Counter(others)
    quotient = product((before - given).elements()) // product((given - before).elements())
    if all(lower_bound(dim) >= 1 for dim in others):
        return quotient
    if not is_asked:
        return None
    # A -1 beside a 0 is an error. But with `allowzero`, onnxruntime leaves out the zeros on both sides.
    if not allowzero or _possible_zeros(shape) == _possible_zeros(others):
        return quotient
    return None


def _possible_zeros(dims: Sequence[Dim]) -> Counter[Dim]:
    return Counter(dim for dim in dims if lower_bound(dim) < 1)


def _with_copies(shape: Shape | None, dims: Target, target: Target) -> list[Dim | None]:
    """`dims`, with the input's dim for each element that is 0, and a choice of the two for each that may be."""
    result = list(dims)
    doubtful: dict[int, tuple[Dim, Dim]] = {}
    for axis, size in enumerate(dims):
        if size is None or lower_bound(size) >= 1:
            continue
        if shape is None:
            result[axis] = None
        elif axis >= len(shape):
            # With no dim to copy, a 0 is an error.
            if size == 0:
                raise Mismatch(f"{format_shape(target)} copies dim {axis} of {format_shape(shape)}")
        elif size == 0:
            result[axis] = shape[axis]
        elif size != shape[axis]:
            doubtful[axis] = size, shape[axis]
    if shape is not None and doubtful:
        for axis in _axes_that_may_copy(shape, target, list(doubtful)):
            result[axis] = opaque("nonzero", *doubtful[axis])
    return result


def _axes_that_may_copy(shape: Shape, target: Target, doubtful: list[int]) -> set[int]:
    """The axes at which a computed 0 can copy a dim that is not 0, in a Reshape that still runs.

    Mostly it cannot: `[batch*seq, 64]` is 0 where `[batch, seq, 64]` has no elements, so a copy
    is either 0 as well, or asks for elements that are not there. This goes through each
    combination of sizes that are 0, and drops those on which the Reshape fails.
    """
    sizes = {axis: size for axis, size in enumerate(target) if size is not None and size != -1}
    has_rest, is_known = -1 in target, None not in target
    found: set[int] = set()
    terms = (term for dim in (*shape, *sizes.values()) for term in _terms(dim))
    factors = {factor for term in terms for factor in term if lower_bound(factor) < 1}
    if len(factors) > _MAX_VANISHING:
        return set(doubtful)
    for zeros in (set(each) for count in range(len(factors) + 1) for each in itertools.combinations(factors, count)):
        copying = [axis for axis, size in sizes.items() if _vanishes(size, zeros)]
        if any(axis >= len(shape) for axis in copying):
            continue
        copies_a_zero = any(_vanishes(shape[axis], zeros) for axis in copying)
        is_empty = any(_vanishes(dim, zeros) for dim in shape)
        if copies_a_zero and has_rest:
            continue
        may_have_rest = has_rest or any(lower_bound(size) < 0 for size in sizes.values())
        if is_empty and not copies_a_zero and is_known and not may_have_rest:
            continue
        found.update(axis for axis in copying if axis in doubtful and not _vanishes(shape[axis], zeros))
    return found


def _terms(dim: Dim) -> Sequence[tuple[Symbol, ...]]:
    """A dim as terms that must all be 0 for it to be. One whose terms can cancel counts as a single factor."""
    terms = terms_of(dim)
    can_cancel = any(scale < 0 or any(lower_bound(factor) < 0 for factor in term) for term, scale in terms.items())
    if can_cancel and isinstance(dim, Symbol):
        return [(dim,)]
    return [term for term, scale in terms.items() if scale]


def _vanishes(dim: Dim, zeros: set[Symbol]) -> bool:
    return not any(zeros.isdisjoint(term) for term in _terms(dim))
