"""Where the reference evaluator may stand in for a runtime when a constant is folded.

The two part ways at the edges: in rounding to narrow types, on NaN, on integer overflow and division,
and wherever the specification leaves room. So it stands in only for operators whose traits say that it may.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gerewrite.ir.desc import Array
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.verify import regions


def why_uncertain(node: Node, operands: Sequence[Array], results: Sequence[Array]) -> str | None:
    """Why a runtime might give other results than these for an ONNX node; None if it cannot."""
    arrays = [*operands, *results]
    if not all(regions.is_plain(array.dtype) for array in arrays):
        return "its dtype"
    if node.type == "Slice":
        steps = operands[4] if len(operands) == 5 else np.ones(1)
        return None if (steps > 0).all() and None not in node.inputs else "a slice that may go backwards"
    traits = node.traits
    if traits & (Trait.COMPUTES_NOTHING | Trait.REARRANGES):
        return None
    if any(array.dtype.kind not in "biuf" for array in arrays):
        return "its dtype"
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
        return "numbers that are not finite"
    if Trait.CASTS in traits:
        return None if _is_plain_cast(operands[0], results[0]) else "a number that its new type cannot hold"
    if Trait.EXACT in traits or (node.type == "Range" and results[0].dtype.kind == "i"):
        return None
    if Trait.ROUNDS_ALIKE in traits and results[0].dtype.kind == "f" and all(array.size for array in arrays):
        return None
    return node.type


def _is_plain_cast(source: Array, result: Array) -> bool:
    """A float beyond an integer type has no defined result, and float16 may be reached by rounding twice."""
    if source.dtype.kind == "f" and result.dtype.kind in "iu":
        return bool((np.trunc(source.astype(np.float64)) == result).all())
    return result.dtype != np.float16 or source.dtype == np.float32 or bool((source == result).all())
