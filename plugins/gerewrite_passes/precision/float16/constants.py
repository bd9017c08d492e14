"""Whether float16 can hold a constant or an attribute, judged by each of its elements that matters."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from gerewrite import InPort, Node, Trait, Value, has_trait
from gerewrite_passes._values import Array
from gerewrite_passes.precision.float16.operators import is_copy, is_product, name_of

LARGEST = float(np.finfo(np.float16).max)
LEAST_NORMAL = float(np.finfo(np.float16).smallest_normal)
# A number below this keeps fewer than five of its bits.
_TINY = 16 * float(np.finfo(np.float16).smallest_subnormal)
# float16 has only multiples of 8 above this. A mask of -10,000 would wipe out the scores of a row that it covers.
_LARGE = 8192
# Rounding changes the distance to 1 of a number that is nearer than this by a percent or more.
_NEAR_ONE = 0.025


def magnitude(array: Array) -> float:
    """That of the largest finite element. float16 has infinities too."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    if math.isfinite(largest):
        return largest
    return float(abs(array[np.isfinite(array)]).max(initial=0))


def is_large(array: Array | None) -> bool:
    """Whether an element overflows, or swallows what is added to it."""
    return array is not None and magnitude(array) > _LARGE


def is_harmless_bias(value: Value, array: Array) -> bool:
    """Whether it only hides some columns of products, as -10,000 does among logits, by numbers that fit."""
    are_biases = all(name_of(use.node) in ("Gemm", "Linear") and use.index == 2 for use in _readers(value))
    return are_biases and array.ndim == 1 and magnitude(array) <= LARGEST / 2 and bool((abs(array) <= _LARGE).any())


def has_subnormal(array: Array) -> bool:
    """Whether an element is so small that its reciprocal may overflow."""
    return _has_one_below(array, LEAST_NORMAL)


def has_tiny(array: Array) -> bool:
    """Whether an element would lose most of its digits."""
    return _has_one_below(array, _TINY)


def loses_digits(value: Value, array: Array, before_poles: Collection[Node]) -> bool:
    """Whether rounding would spoil an element that matters to one of the readers of `value`, which holds `array`."""
    return any(_matters_to(use, array, before_poles) for use in _readers(value))


def float_attributes(node: Node) -> Array:
    """The numbers in a node's attributes. A device may round them to the dtype of the operands."""
    arrays = [
        np.asarray(held).ravel()
        for name, held in node.attrs.items()
        if isinstance(held, float | list | np.ndarray) and not name.startswith("_") and np.size(held)
    ]
    return np.concatenate([np.zeros(0), *(array for array in arrays if array.dtype.kind == "f")])


def _matters_to(use: InPort, array: Array, before_poles: Collection[Node]) -> bool:
    node = use.node
    if not is_product(node) and node in before_poles:
        # It may be what keeps the operand away from the pole, as the bounds of a Clip before a logit do.
        return has_subnormal(array) or _has_one_below(abs(array) - 1, _NEAR_ONE)
    # Weights always hold a few tiny numbers, which are lost in the sums that they go into. A tiny row is not.
    if (is_product(node) or name_of(node) == "Gather") and array.ndim > 1 and array.size:
        rows = array.reshape(len(array), -1)
        return has_tiny(_largest_along(rows, 1)) or (array.ndim == 2 and has_tiny(_largest_along(rows, 0)))
    if has_trait(node, Trait.MIXES | Trait.ADDS):
        return 0 < magnitude(array) < _TINY
    return has_tiny(array)


def _readers(value: Value) -> list[InPort]:
    """The uses of a constant, and of its copies in other shapes."""
    readers = []
    stack = list(value.uses)
    while stack:
        use = stack.pop()
        if is_copy(use.node):
            stack += use.node.outputs[0].uses
        else:
            readers.append(use)
    return readers


def _largest_along(matrix: Array, axis: int) -> Array:
    largest: Array = np.maximum(matrix.max(axis), -matrix.min(axis))
    return largest


def _has_one_below(array: Array, limit: float) -> bool:
    return bool(((array != 0) & (array > -limit) & (array < limit)).any())
