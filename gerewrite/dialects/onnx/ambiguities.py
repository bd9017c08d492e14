"""The configurations of portable operators on which ONNX's specification and onnxruntime disagree.

A node in one of them is not that operator: no rule matches it, and the dims in doubt are unknown.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gerewrite.dialects.table import constant_ints
from gerewrite.ir.operator import Call
from gerewrite.ops.algebra import at_most
from gerewrite.ops.library.indexing import OPEN_ENDS
from gerewrite.ops.portable import Portable

_SAME = ("SAME_UPPER", "SAME_LOWER")
_FLAGS = frozenset(
    "allowzero ceil_mode count_include_pad exclusive keepdims largest noop_with_empty_axes onesided reverse "
    "select_last_index sorted training_mode".split()
)
_PER_AXIS = ("dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides")


def is_ambiguous(op: Portable, call: Call) -> bool:
    """Whether a node that reads as this call has no certain meaning."""
    if has_odd_flag(call.attrs) or not op.allows(call.attrs):
        return True
    return op.name in _AMBIGUITIES and _AMBIGUITIES[op.name](call)


def has_odd_flag(attrs: Mapping[str, Any]) -> bool:
    """Whether a flag is neither 0 nor 1. One kernel takes that for true, and the next for false."""
    return any(attrs[name] not in (None, 0, 1) for name in _FLAGS.intersection(attrs))


def is_window_ambiguous(attrs: Mapping[str, Any]) -> bool:
    """For a convolution or a pool. The runtime works out automatic padding without dilations or `ceil_mode`."""
    # It also takes an empty list for the default.
    if any(attrs.get(name) == [] for name in _PER_AXIS):
        return True
    auto_pad = attrs.get("auto_pad")
    if auto_pad in (None, "NOTSET"):
        return False
    if auto_pad not in ("VALID", *_SAME) or any(attrs.get("pads") or ()) or attrs.get("ceil_mode"):
        return True
    return auto_pad in _SAME and any(dilation != 1 for dilation in attrs.get("dilations") or ())


def _may_need_negative_padding(call: Call) -> bool:
    """The runtime adds none, so that a ConvTranspose whose stride exceeds its kernel is shorter than specified."""
    if call.attrs["auto_pad"] not in _SAME:
        return False
    filters = call.inputs[1]
    if filters is None or filters.shape is None:
        return True
    return not all(map(at_most, call.attrs["strides"] or (), filters.shape[2:]))


def are_odd_axes(axes: Sequence[int] | None, rank: int | None) -> bool:
    """The specification has no axis of a scalar, and none twice. The runtime lets both pass."""
    if not axes:
        return False
    return rank == 0 or len({axis % rank if rank else axis for axis in axes}) < len(axes)


def _rank(call: Call) -> int | None:
    return call.inputs[0].rank if call.inputs and call.inputs[0] is not None else None


def _has_odd_axes(call: Call) -> bool:
    return are_odd_axes(call.attrs["axes"], _rank(call))


def _slices_backwards_to_the_end(call: Call) -> bool:
    """By the specification that is empty. The runtime goes on to the first element."""
    if len(call.inputs) < 5 or call.inputs[4] is None:
        return False
    ends, steps = constant_ints(call.inputs[2]), constant_ints(call.inputs[4])
    if ends is None or steps is None:
        return False
    return any(step < 0 and end in OPEN_ENDS for end, step in zip(ends, steps, strict=False))


def _is_odd_attention(call: Call) -> bool:
    """The specification takes the root of the scale, and pads a short mask. Caches come in pairs."""
    _, k, _, mask, past_key, past_value = [*call.inputs, None, None, None][:6]
    scale = call.attrs["scale"]
    if (scale is not None and scale <= 0) or (call.attrs["softcap"] or 0) < 0:
        return True
    if (past_key is None) != (past_value is None):
        return True
    if mask is None or not mask.shape or k is None or k.shape is None or len(k.shape) < 3:
        return False
    cached = past_key.shape[2] if past_key is not None and past_key.shape and past_key.rank == 4 else 0
    return at_most(mask.shape[-1] + 1, cached + k.shape[-2])


_AMBIGUITIES: dict[str, Callable[[Call], bool]] = {
    "Attention": _is_odd_attention,
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), lambda call: is_window_ambiguous(call.attrs)),
    "ConvTranspose": lambda call: is_window_ambiguous(call.attrs) or _may_need_negative_padding(call),
    "Transpose": lambda call: call.attrs["perm"] == [] and _rank(call) != 0,
    "Slice": _slices_backwards_to_the_end,
    # By the specification no axis goes. The runtime drops every axis of size 1.
    "Squeeze": lambda call: call.attrs["axes"] == [] or _has_odd_axes(call),
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), _has_odd_axes),
    # The runtime takes a vector for one row, and a scalar for one element.
    "Gemm": lambda call: _rank(call) == 1,
    "ArgMax": lambda call: _rank(call) == 0,
}
