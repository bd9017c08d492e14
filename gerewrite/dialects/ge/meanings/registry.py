"""The table of meanings, and what several of them share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gerewrite.ir.desc import is_float
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.memo import note_surroundings_read
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, dtype_of, rank_of
from gerewrite.ops.portable import Inapplicable

# Takes the node, then one operand per port. Raises `Inapplicable` where it does not apply.
# An output whose content is not defined is None.
Meaning = Callable[..., Any]
MEANINGS: dict[str, Meaning] = {}
_STATE = ("Variable", "RefData")
# Operators whose result may be their first input's own memory.
_ALIASING = ("Assign", "Scatter", "Identity", "Reshape", "Squeeze", "Unsqueeze", "ExpandDims", "Flatten", "Switch")


def means(types: str) -> Callable[[Meaning], Meaning]:
    """Register the decorated function as the meaning of each of `types`."""

    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(types.split(), meaning))
        return meaning

    return register


def wide(x: Input) -> Any:
    """Floats as a fused kernel computes with them: in at least 32 bits."""
    if not is_float(dtype_of(x)):
        raise Inapplicable("an operand is no float")
    return op.Cast(x, to=np.float32) if dtype_of(x).itemsize < 4 else x


def like(x: Input, other: Input) -> Any:
    """`x` in the dtype of `other`."""
    return x if dtype_of(x) == dtype_of(other) else op.Cast(x, to=other.dtype)


def swap_last_axes(x: Input) -> Any:
    """Each matrix transposed."""
    rank = rank_of(x)
    if rank < 2:
        raise Inapplicable("an operand holds no matrix")
    return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def require_no_write_to_state(node: Node, *ports: int) -> None:
    """A meaning gives a node's results. If the node also overwrites a variable, they are not all that it does."""
    note_surroundings_read()
    for port in ports:
        value, seen = inputs_of(node)[port], set()
        while value is not None and (source := value.producer) is not None and source not in seen:
            if source.type in _STATE:
                raise Inapplicable(f"it writes into {source.label}")
            seen.add(source)
            value = inputs_of(source)[0] if inputs_of(source) and source.type.startswith(_ALIASING) else None
