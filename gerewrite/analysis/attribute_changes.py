"""How the attributes of two nodes differ, in words. Of a weight or a long list, those name the worst elements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gerewrite.analysis.attribute_text import text_of
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import format_shape
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor

_WORST = 3
# A tensor or a list of no more elements than this is shown whole.
_SMALL_TENSOR, _SHORT_LIST = 4, 12
# Weights are compared this many elements at a time, so that no large one is copied.
_CHUNK = 1 << 20


def attribute_changes(node: Node, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A sentence for each attribute that differs. One that is left out has the default of the node's operator."""
    defaults = dialect_of(node.graph).definition(node) or {}
    changes = []
    for key in sorted({*old, *new}):
        was, now = (side.get(key, defaults.get(key)) for side in (old, new))
        if was is now:
            continue
        if (elements := _element_changes(was, now)) is not None:
            changes += [f"{key} {elements}"] if elements else []
            continue
        before, after = ("unset" if value is None else text_of(value) for value in (was, now))
        if before != after:
            changes.append(f"{key} was {before}, and is {after}")
    return changes


def _element_changes(was: object, now: object) -> str | None:
    """Empty if the two are the same. None for what is better shown whole."""
    old, new = _array(was), _array(now)
    if old is None or new is None:
        return None
    is_tensor = isinstance(was, Tensor)
    if max(old.size, new.size) <= (_SMALL_TENSOR if is_tensor else _SHORT_LIST):
        return None
    if old.shape != new.shape:
        before, after = (f"{each.dtype}{format_shape(each.shape)}" for each in (old, new))
        return f"was {before}, and is {after}" if is_tensor else None
    count, worst = _differences(old.reshape(-1), new.reshape(-1))
    phrases = [] if old.dtype == new.dtype else [f"was {old.dtype}, and is {new.dtype}"]
    if count:
        examples = [
            f"{format_shape(map(int, np.unravel_index(index, old.shape)))} was {old.flat[index]!s}, "
            f"and is {new.flat[index]!s}"
            for index in worst
        ]
        lead = ", most at " if count > len(worst) else ": "
        phrases.append(f"differs in {count:,} of {old.size:,} elements{lead}{'; '.join(examples)}")
    return "; it ".join(phrases)


def _array(value: object) -> Array | None:
    if isinstance(value, Tensor):
        return value.array()
    if isinstance(value, list) and value:
        for kind, dtype in ((int, np.int64), (float, np.float32), (str, object)):
            if all(isinstance(each, kind) for each in value):
                return np.array(value, dtype)
    return None


def _differences(old: Array, new: Array) -> tuple[int, list[int]]:
    """How many elements of two flat arrays differ, and the indices of the worst, the very worst first."""
    count = 0
    worst: list[tuple[float, int]] = []
    for start in range(0, old.size, _CHUNK):
        before, after = old[start : start + _CHUNK], new[start : start + _CHUNK]
        indices = np.flatnonzero(_differ(before, after))
        count += indices.size
        gaps = _gaps(before[indices], after[indices])
        # Only the largest need sorting.
        least = np.partition(gaps, -_WORST)[-_WORST] if gaps.size > _WORST else 0
        largest = np.flatnonzero(gaps >= least)
        largest = largest[np.argsort(-gaps[largest], kind="stable")[:_WORST]]
        worst = sorted([*worst, *((-gaps[each], start + int(indices[each])) for each in largest)])[:_WORST]
    return count, [index for _, index in worst]


def _differ(old: Array, new: Array) -> Array:
    """Elements of one dtype are compared by their bits, so that a NaN equals itself, and -0 is not 0."""
    if old.dtype == object or new.dtype == object:
        differs = old.astype(object) != new.astype(object)
    elif old.dtype != new.dtype:
        old, new = old.astype(np.complex128), new.astype(np.complex128)
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
    else:
        bits = f"V{old.itemsize}" if old.itemsize > 8 else f"u{old.itemsize}"
        differs = np.ascontiguousarray(old).view(bits) != np.ascontiguousarray(new).view(bits)
    return np.asarray(differs)


def _gaps(old: Array, new: Array) -> Array:
    """Nothing is worse than a NaN that comes or goes. All differences of texts are equally bad."""
    if old.dtype == object or new.dtype == object:
        return np.ones(old.size)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(old.astype(np.complex128) - new.astype(np.complex128))
    return np.where(np.isnan(gaps), np.inf, gaps)
