"""When an attribute or a constant in a graph counts as the one that a pattern asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.ir.attrs import thaw
from gerewrite.ir.desc import Array, as_dtype, is_float
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.ops.algebra import broadcast
from gerewrite.ops.portable import Mismatch

_AXIS_KEYS = frozenset({"axis", "axes", "dim", "concat_dim", "split_dim", "begin_norm_axis", "begin_params_axis"})
_SHOWN_ELEMENTS = 8


def same_attribute(key: str, wanted: Any, found: Any, node: Node, inputs: Sequence[Value | None]) -> bool:
    """Floats compare as stored, in 32 bits. Axes compare from the front, and as a set."""
    wanted = thaw(wanted)
    found = thaw(found)
    if wanted is None or found is None:
        return wanted is found
    if isinstance(found, np.dtype) or isinstance(wanted, np.dtype | type):
        code_of = dialect_of(node.graph).dtype_code
        codes = [each if isinstance(each, int) else code_of(as_dtype(each)) for each in (wanted, found)]
        return codes[0] == codes[1]
    if isinstance(found, np.ndarray):
        expected = np.asarray(wanted)
        return (expected.shape == found.shape or expected.size == found.size == 1) and has_elements(found, expected)
    wanted = wanted.tolist() if isinstance(wanted, np.ndarray | np.generic) else wanted
    if key in _AXIS_KEYS:
        return bool(_axes(wanted, node, inputs) == _axes(found, node, inputs))
    if isinstance(wanted, list | tuple | range) and isinstance(found, list | tuple):
        return len(wanted) == len(found) and all(map(_same_scalar, wanted, found))
    return _same_scalar(wanted, found)


def _same_scalar(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, int | float) and isinstance(found, int | float) and float in (type(wanted), type(found)):
        with np.errstate(over="ignore"):
            return bool(np.float32(wanted) == np.float32(found))
    return bool(wanted == found)


def _axes(axes: Any, node: Node, inputs: Sequence[Value | None]) -> Any:
    listed = list(axes) if isinstance(axes, list | tuple | range) else [axes]
    if not all(isinstance(axis, int) for axis in listed):
        return listed
    # These count their axes in the result.
    adds_axes = node.type.startswith(("Unsqueeze", "ExpandDims", "OneHot", "Pack"))
    subject = node.outputs[0] if adds_axes else next(iter(inputs), None)
    rank = subject.rank if subject is not None and min(listed, default=0) < 0 else None
    return sorted(axis + rank if rank is not None and axis < 0 else axis for axis in listed)


def has_elements(array: Array, wanted: Array) -> bool:
    """Whether `array` holds `wanted`, once that is rounded to its dtype. Integers are not rounded to."""
    with np.errstate(all="ignore"):
        if not is_float(array.dtype):
            return bool((array == wanted).all())
        rounded = wanted.astype(array.dtype)
        both_nan = (array != array) & (rounded != rounded)
        return bool(((array == rounded) | both_nan).all())


def why_not_literal(wanted: Any, value: Value, node: Node, siblings: Sequence[Value | None]) -> str | None:
    """Why an input of `node` is not the constant that the pattern names; None if it is."""
    if not value.is_const:
        return "is not a constant"
    expected = np.asarray(wanted)
    shape = value.shape
    recognized = dialect_of(node.graph).recognize(node)
    if expected.ndim:
        if shape != expected.shape:
            return f"has the shape {list(shape or ())}"
    elif shape and recognized and recognized[0].elementwise:
        if _broadcasts(value, [each for each in siblings if each is not None]):
            return f"has the shape {list(shape)}, which may broadcast the other operand"
    # The shape of indices, or of a list of sizes, is part of what they mean.
    elif shape and ("Gather" in node.type or (not is_float(value.dtype) and any(dim != 1 for dim in shape))):
        return f"has the shape {list(shape)}"
    array = value.const
    if array is None:
        return "is a constant whose value the file does not hold"
    if (array.size or expected.ndim) and has_elements(array, expected):
        return None
    if array.size == 1:
        return f"is {array.ravel()[0]!s}"
    return f"is {array.tolist()}" if array.size <= _SHOWN_ELEMENTS else "is another constant"


def _broadcasts(constant: Value, siblings: Sequence[Value]) -> bool:
    try:
        rest = broadcast([each.shape for each in siblings if each.shape is not None])
        return bool(siblings) and broadcast([rest, constant.shape]) != rest
    except Mismatch:
        return True
