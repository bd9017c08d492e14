"""What inference needs to know about symbolic dims: bounds, broadcasting, axes, small tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from gerewrite.ir.desc import MAX_DATA, Array, DType, Facts, tracks_data
from gerewrite.ir.dims import (
    Bounds,
    Dim,
    Shape,
    Symbol,
    apply_function,
    as_call,
    as_polynomial,
    conditions_among,
    fits,
    format_shape,
    least_difference,
    lower_bound,
    opaque,
    product,
    terms_of,
    unknown_dim,
)
from gerewrite.ops.portable import Mismatch

# A slice bound this large means "to the end".
UNBOUNDED = 2**31 - 1


class Demand(NamedTuple):
    """Two dims that an operator needs to be equal, or with `broadcast`, one of them to be 1."""

    left: Dim
    right: Dim
    broadcast: bool = False
    # False where a runtime lets them differ in some further case.
    is_enforced: bool = True


_demands: ContextVar[list[Demand] | None] = ContextVar("gerewrite.demands", default=None)
_matching: ContextVar[bool] = ContextVar("gerewrite.matching", default=False)


@contextmanager
def recording(*, matching: bool = False) -> Iterator[list[Demand]]:
    """Collect what the inference in the block demands of symbolic dims. With `matching`, it takes those as equal."""
    demands: list[Demand] = []
    tokens = _demands.set(demands), _matching.set(matching)
    try:
        yield demands
    finally:
        _demands.reset(tokens[0])
        _matching.reset(tokens[1])


def is_matching() -> bool:
    """Whether two dims that meet in an operator are taken to be equal, although it would let them differ."""
    return _matching.get()


def demand_again(demands: Iterable[Demand]) -> None:
    """Note what an inference has demanded whose result is used again."""
    if (collected := _demands.get()) is not None:
        collected += demands


def demand(a: Dim, b: Dim, *, broadcast: bool = False, is_enforced: bool = True) -> None:
    """Note that two dims must agree."""
    if a != b and (demands := _demands.get()) is not None:
        demands.append(Demand(a, b, broadcast, is_enforced))


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is certain."""
    if not isinstance(a, Symbol) and not isinstance(b, Symbol):
        return a <= b
    room = b - a
    if lower_bound(room) >= 0:
        return True
    if isinstance(room, Symbol) and any(least_difference(room, each) >= 0 for each in conditions_among(room.atoms())):
        return True
    if isinstance(a, Symbol) and (call := as_call(a)) and call[0] in ("min", "max"):
        combine = any if call[0] == "min" else all
        if combine(at_most(part, b) for part in call[1:]):
            return True
    if isinstance(b, Symbol) and (call := as_call(b)) and call[0] in ("min", "max"):
        combine = any if call[0] == "max" else all
        return combine(at_most(a, part) for part in call[1:])
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller dim."""
    if at_most(a, b):
        return a
    return b if at_most(b, a) else opaque("min", *sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger dim."""
    if at_most(a, b):
        return b
    return a if at_most(b, a) else opaque("max", *sorted((a, b), key=str))


def substituted(dim: Dim, meanings: Mapping[Symbol, Dim]) -> Dim:
    """`replace_atoms`, which also makes each choice between two sizes that has become certain."""
    if not isinstance(dim, Symbol):
        return dim
    if (polynomial := as_polynomial(dim)) is not None:
        terms = (product(substituted(each, meanings) for each in factors) * k for factors, k in polynomial.items())
        return sum(terms, 0)
    if (call := as_call(dim)) is None:
        return meanings.get(dim, dim)
    function, left, right = call[0], *(substituted(each, meanings) for each in call[1:])
    if function in ("min", "max"):
        return minimum(left, right) if function == "min" else maximum(left, right)
    if function != "floordiv" and (left == right or (function == "nonzero" and lower_bound(left) >= 1)):
        return left
    return apply_function(function, left, right)


def agree(a: Dim, b: Dim, what: str, *, broadcast: bool = False, is_enforced: bool = True) -> Dim:
    """The more telling of two dims that must be equal."""
    if isinstance(a, int) and isinstance(b, int) and a != b:
        raise Mismatch(f"{what} differ: {a} and {b}")
    demand(a, b, broadcast=broadcast, is_enforced=is_enforced)
    return b if isinstance(b, int) or (isinstance(a, Symbol) and a.is_unknown) else a


def broadcast(shapes: Sequence[Shape | None]) -> Shape | None:
    """The shape that NumPy's broadcasting gives."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape != result:
            rank = max(len(result), len(shape))
            pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True)
            try:
                result = tuple([_broadcast_dim(a, b) for a, b in pairs])
            except Mismatch:
                raise Mismatch(f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast") from None
    return result


def require_fits(shape: Shape | None, target: Shape | None, what: str) -> None:
    """Refuse a `shape` that certainly cannot be broadcast to `target`."""
    if shape is not None and target is not None:
        pairs = zip(reversed(shape), reversed(target), strict=False)
        if len(shape) > len(target) or any(type(a) is type(b) is int and a not in (1, b) for a, b in pairs):
            raise Mismatch(f"{what} {format_shape(shape)} does not broadcast to {format_shape(target)}")
        for a, b in zip(reversed(shape), reversed(target), strict=False):
            if a != 1:
                demand(a, b, is_enforced=lower_bound(a) > 1)


def require_one_per_channel(facts: Facts | None, channels: Dim, what: str) -> None:
    """Refuse an operand that is certainly not a vector with one element for each channel."""
    if facts is not None and facts.shape is not None:
        if len(facts.shape) != 1:
            raise Mismatch(f"{what} is {format_shape(facts.shape)}, not a vector")
        agree(facts.shape[0], channels, f"the length of {what} and the channels")


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return agree(a, b, "dims", broadcast=True)
    demand(a, b, broadcast=True)
    if is_matching():
        return b if may_be_a_fixed_one(a) else a
    for wide, narrow in ((a, b), (b, a)):
        # A table cut to `wide` rows either has that many, or the broadcast fails.
        limits = _arguments(narrow, "min")
        if wide in limits and any(isinstance(limit, int) and limit > 1 for limit in limits):
            return wide
    sizes = _broadcast_operands(a) | _broadcast_operands(b)
    # Beside the size itself, what a Reshape would put in the place of its 0 changes nothing.
    needed = (size for size in sizes if sizes.isdisjoint(_arguments(size, "nonzero")[:1]))
    return functools.reduce(functools.partial(opaque, "broadcast"), sorted(needed, key=str))


def may_be_a_fixed_one(dim: Symbol) -> bool:
    """Whether a dim may only look dynamic, as that of `x[:1]` does, which is `min(n,1)`."""
    factors = (factor for term in terms_of(dim) for factor in term)
    return dim.is_unknown or any(_arguments(factor, "min", "max") for factor in factors)


def _arguments(dim: Symbol, *functions: str) -> tuple[Dim, ...]:
    """The arguments of a dim that is a call of one of these functions. Any other dim has none."""
    call = as_call(dim)
    return call[1:] if call is not None and call[0] in functions else ()


def _broadcast_operands(dim: Symbol) -> set[Symbol]:
    """The sizes that have been broadcast to give a dim. Their order and their repetition do not matter."""
    match _arguments(dim, "broadcast"):
        case Symbol() as a, Symbol() as b:
            return _broadcast_operands(a) | _broadcast_operands(b)
    return {dim}


def common_dtype(*inputs: Facts | None) -> DType | None:
    """The one dtype that the operands share."""
    dtype = None
    for facts in inputs:
        if facts is not None and facts.dtype is not None:
            if dtype is not None and dtype != facts.dtype:
                raise Mismatch(f"operands are {dtype.name} and {facts.dtype.name}, but must have one dtype")
            dtype = facts.dtype
    return dtype


def axis_of(axis: object, rank: int) -> int:
    """Count `axis` from the front."""
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Mismatch(f"axis {axis} is out of range at rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[object], rank: int) -> list[int]:
    """Count each axis from the front."""
    result = [axis_of(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise Mismatch(f"axes {list(axes)} name one axis twice")
    return result


def unknown_shape(rank: int | None) -> Shape | None:
    """A shape of which only the rank is known."""
    return None if rank is None else tuple(unknown_dim() for _ in range(rank))


def listed(facts: Facts) -> tuple[Dim | None, ...] | None:
    """The elements of a shape tensor, with None for each unknown; None if even their count is."""
    if facts.data is not None:
        return facts.data
    if facts.shape is not None and len(facts.shape) == 1 and type(size := facts.shape[0]) is int:
        return (None,) * size if size <= MAX_DATA else None
    return None


def dims_of(facts: Facts) -> Shape | None:
    """A shape tensor's elements, as the dims of a result."""
    elements = listed(facts)
    if elements is None:
        return None
    if any(isinstance(size, int) and size < 0 for size in elements):
        raise Mismatch(f"shape {format_shape(elements)} has a negative size")
    return tuple(unknown_dim() if size is None else size for size in elements)


def integers(facts: Facts | None) -> list[int] | None:
    """The elements, if all are plain numbers."""
    if facts is None or facts.data is None:
        return None
    numbers = [item for item in facts.data if isinstance(item, int)]
    return numbers if len(numbers) == len(facts.data) else None


def as_array(facts: Facts) -> Array | None:
    """A small tensor as an array of objects, so that NumPy can move its elements about."""
    if facts.data is None and not tracks_data(facts.dtype, facts.shape):
        return None
    shape: Any = facts.shape
    array: Any = np.empty(shape, dtype=object)
    if facts.data is not None:
        array.ravel()[:] = facts.data
    return np.asarray(array)


def with_data(dtype: DType | None, shape: Shape | None, elements: Any) -> Facts:
    """Facts that carry `elements`, if the tensor is small and any of them is known."""
    if elements is None or dtype is None or not tracks_data(dtype, shape):
        return Facts(dtype, shape)
    data = tuple(elements.ravel().tolist() if isinstance(elements, np.ndarray) else elements)
    if dtype.kind != "b":
        # An element that may be beyond its integer type may have wrapped round, and so is not known.
        limits = _integer_limits(dtype)
        data = tuple([item if item is not None and fits(item, limits) else None for item in data])
    return Facts(dtype, shape, None if data and all(item is None for item in data) else data)


@functools.cache
def _integer_limits(dtype: DType) -> Bounds:
    limits = np.iinfo(dtype)
    return Bounds(limits.min, limits.max)
