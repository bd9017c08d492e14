"""Where the reference evaluator may stand in for a runtime when a constant is folded.

The two part ways at the edges: in rounding to narrow types, on NaN, on integer overflow and division,
and wherever the specification leaves room. So only operators that leave none are listed here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gerewrite.ir.desc import Array
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.verify import regions

# Like the operators that rearrange, these only pick or count elements, whatever their type.
_COMPUTING_NOTHING = frozenset({"ConstantOfShape", "NonZero", "Shape", "Size", "Trilu", "Where"})
# Exact, for integers too, which wrap round alike everywhere.
_EXACT = frozenset(
    "Abs Add And Ceil Clip Div Equal Floor Greater GreaterOrEqual Less LessOrEqual Max Min Mul Neg Not Or Relu Round "
    "Sub Xor".split()
)
# The same up to rounding, on floats.
_ROUNDING = frozenset("Cos Erf Exp Log MatMul Pow Reciprocal ReduceMean ReduceSum Sigmoid Sin Sqrt Sum Tanh".split())


def why_uncertain(node: Node, operands: Sequence[Array], results: Sequence[Array]) -> str | None:
    """Why a runtime might give other results than these for an ONNX node; None if it cannot."""
    arrays = [*operands, *results]
    if not all(regions.is_plain(array.dtype) for array in arrays):
        return "its dtype"
    if node.type in _COMPUTING_NOTHING or (Trait.REARRANGES in node.traits and node.type != "Slice"):
        return None
    if node.type == "Slice":
        steps = operands[4] if len(operands) == 5 else np.ones(1)
        return None if (steps > 0).all() and None not in node.inputs else "a slice that may go backwards"
    if any(array.dtype.kind not in "biuf" for array in arrays):
        return "its dtype"
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
        return "numbers that are not finite"
    if node.type in ("Cast", "CastLike"):
        return None if _is_plain_cast(operands[0], results[0]) else "a number that its new type cannot hold"
    if node.type in _EXACT or (node.type == "Range" and results[0].dtype.kind == "i"):
        return None
    if node.type in _ROUNDING and results[0].dtype.kind == "f" and all(array.size for array in arrays):
        return None
    return node.type


def _is_plain_cast(source: Array, result: Array) -> bool:
    """A float beyond an integer type has no defined result, and float16 may be reached by rounding twice."""
    if source.dtype.kind == "f" and result.dtype.kind in "iu":
        return bool((np.trunc(source.astype(np.float64)) == result).all())
    return result.dtype != np.float16 or source.dtype == np.float32 or bool((source == result).all())
