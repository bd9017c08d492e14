"""Comparing and combining two accounts of one tensor."""

from __future__ import annotations

from collections.abc import Container

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, as_call, is_unknown, terms_of, unknown_dim


def conflicts(a: Facts, b: Facts, free: Container[Dim] = ()) -> bool:
    """Whether they cannot both be true, whatever the sizes that the caller is `free` to choose."""
    if a.dtype is not None and b.dtype is not None and a.dtype != b.dtype:
        return True
    if a.shape is None or b.shape is None or a.shape == b.shape:
        return False
    return len(a.shape) != len(b.shape) or any(
        x != y and _is_definite(x, free) and _is_definite(y, free) for x, y in zip(a.shape, b.shape, strict=True)
    )


def _is_definite(dim: Dim, free: Container[Dim]) -> bool:
    """Whether it is a polynomial in free sizes. Two such dims are equal only if their texts are."""
    return all(factor in free for factors in terms_of(dim) for factor in factors)


def fill(first: Facts, second: Facts) -> Facts:
    """`first`, with what it leaves unknown taken from `second`, which must not conflict with it."""
    shape = second.shape if first.shape is None else first.shape
    if shape is not None and second.shape is not None and shape != second.shape:
        shape = tuple(
            [b if is_unknown(a) and not is_unknown(b) else a for a, b in zip(shape, second.shape, strict=True)]
        )
    dtype = second.dtype if first.dtype is None else first.dtype
    return Facts(dtype, shape, second.data if first.data is None else first.data, first.format or second.format)


def sharpen(old: Facts, new: Facts) -> Facts:
    """The facts of a value that is known to equal an old one. An old symbol stays unless the new one is plainer."""
    merged = fill(old, new)
    if merged.shape is not None and new.shape is not None and merged.shape != new.shape:
        merged = merged._replace(
            shape=tuple(b if _is_plainer(b, a) else a for a, b in zip(merged.shape, new.shape, strict=True))
        )
    if old.data is not None and new.data is not None and old.data != new.data:
        pairs = zip(old.data, new.data, strict=True)
        merged = merged._replace(data=tuple(b if a is None or isinstance(b, int) else a for a, b in pairs))
    return old if merged.same(old) else merged


def _is_plainer(new: Dim, old: Dim) -> bool:
    """A number is plainer than a symbol, and a polynomial in named sizes than a choice or a quotient of sizes."""
    return isinstance(new, int) or (_has_call(old) and not _has_call(new) and not new.is_unknown)


def _has_call(dim: Dim) -> bool:
    return any(as_call(factor) is not None for factors in terms_of(dim) for factor in factors)


def refines(new: Facts, old: Facts) -> bool:
    """Whether `new` says all that `old` did, apart from the names of symbols."""
    if old.dtype is not None and (new.dtype is None or new.dtype != old.dtype):
        return False
    for before, after in ((old.shape, new.shape), (old.data, new.data)):
        if before is not None and (after is None or len(after) != len(before)):
            return False
        if any(isinstance(a, int) and a != b for a, b in zip(before or (), after or (), strict=False)):
            return False
    return True


def without_symbols(facts: Facts) -> Facts:
    """`facts`, with an unknown dim for each symbol."""
    if facts.shape is None:
        return facts
    return facts._replace(shape=tuple(dim if isinstance(dim, int) else unknown_dim() for dim in facts.shape))
