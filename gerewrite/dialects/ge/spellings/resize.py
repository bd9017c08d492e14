"""Resize in GE: ONNX's own operator, and TensorFlow's for the nearest pixel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.nodes import add, add_in_format, attr
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.dialects.table import Table
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, building
from gerewrite.ir.value import Value
from gerewrite.ops import op

# What ResizeNearestNeighborV2 does, in ONNX's words, by its flags `align_corners` and `half_pixel_centers`.
NEAREST_MODES = {
    (False, False): ("asymmetric", "floor"),
    (False, True): ("half_pixel", "round_prefer_ceil"),
    (True, False): ("align_corners", "round_prefer_ceil"),
}
_ATTRIBUTES = tuple(PROTOTYPES["Resize"].defaults)


def register(table: Table) -> None:
    """Add Resize to GE's table."""
    table.reads("Resize", "Resize")(_read)
    table.writes("Resize")(_write)


def attrs_of(node: Node) -> dict[str, Any]:
    """The attributes of GE's Resize, which are those of ONNX's at opset 11."""
    return {name: attr(node, name) for name in _ATTRIBUTES}


def _read(node: Node) -> Call | None:
    """GE's importer leaves an input out by making it empty."""
    x, *others = inputs_of(node)
    roi, scales, sizes = (None if value is None or value.shape == (0,) else value for value in others)
    if (scales is None) == (sizes is None) or (sizes is not None and sizes.dtype != np.int64):
        return None
    call = Call([x, roi, scales, sizes], attrs_of(node))
    return call if op.Resize.allows(call.attrs) else None


def _write(
    b: GraphBuilder, x: Value | None, roi: Value | None, scales: Value | None, sizes: Value | None, **attrs: Any
) -> Value:
    if attrs["antialias"] or attrs["keep_aspect_ratio_policy"] != "stretch":
        raise SpellingError("GE's Resize has neither antialias nor keep_aspect_ratio_policy")
    if attrs["coordinate_transformation_mode"] == "half_pixel_symmetric":
        raise SpellingError("GE's Resize has no half_pixel_symmetric")
    if attrs["axes"] is not None:
        if x is None or x.rank is None or attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
            raise SpellingError("GE's Resize has no axes")
        with building(b):
            roi = None
            scales = scales and _for_every_axis(b.const(np.ones(x.rank, np.float32)), scales, attrs["axes"], x.rank)
            sizes = sizes and _for_every_axis(op.Shape(x), sizes, attrs["axes"], x.rank)
    return add(b, "Resize", [x, roi, scales, sizes], **{name: attrs[name] for name in _ATTRIBUTES}).outputs[0]


def _for_every_axis(unchanged: Value, given: Value, axes: Sequence[int], rank: int) -> Value:
    picks = np.arange(rank)
    picks[list(axes)] = rank + np.arange(len(axes))
    spread: Value = op.Gather(op.Concat(unchanged, given, axis=0), picks)
    return spread


def nearest_flags(inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> tuple[bool, bool] | None:
    """The flags with which ResizeNearestNeighborV2 picks the same pixels as a portable Resize, if there are any."""
    x, _, scales, sizes = inputs
    is_plain = attrs["axes"] is None and attrs["keep_aspect_ratio_policy"] == "stretch"
    if x is None or x.shape is None or len(x.shape) != 4 or not is_plain:
        return None
    factors = _whole_factors(x, scales, sizes)
    keeps_batch_and_channels = sizes is not None and tuple(sizes.elements or ())[:2] == x.shape[:2]
    if factors is None and not keeps_batch_and_channels:
        return None
    modes = attrs["coordinate_transformation_mode"], attrs["nearest_mode"]
    # With whole factors, the centre of a new pixel never lies midway between two old ones.
    if factors and modes[0] in ("half_pixel", "pytorch_half_pixel") and modes[1].startswith("round"):
        return False, True
    return next((flags for flags, known in NEAREST_MODES.items() if known == modes), None)


def _whole_factors(x: Value, scales: Value | None, sizes: Value | None) -> list[int] | None:
    """By how much an image's height and width grow, if those are whole numbers and nothing else changes."""
    factors: list[float] = []
    if scales is not None and scales.const is not None:
        factors = scales.const.ravel().tolist()
    elif sizes is not None:
        for new, old in zip(sizes.elements or (), x.shape or (), strict=False):
            is_measurable = isinstance(new, int) and isinstance(old, int) and old > 0
            factors.append(new / old if is_measurable else float(new == old))  # type: ignore[operator]
    are_whole = all(factor >= 1 and float(factor).is_integer() for factor in factors)
    return (
        [int(factor) for factor in factors[2:]] if len(factors) == 4 and factors[:2] == [1, 1] and are_whole else None
    )


def write_nearest(b: GraphBuilder, inputs: Sequence[Any], flags: tuple[bool, bool]) -> Value:
    """A ResizeNearestNeighborV2, for a Resize that has these `nearest_flags`."""
    x, _, scales, sizes = inputs
    if sizes is None:
        sizes = op.Shape(x) * scales.const.astype(np.int64)
    known = tuple(sizes.elements or ())[2:]
    if known and all(isinstance(size, int) for size in known):
        size = b.const(known, np.dtype(np.int32))
    else:
        size = op.Cast(op.Slice(sizes, [2], [4]), to=np.int32)
    attrs = {"align_corners": flags[0], "half_pixel_centers": flags[1]}
    return add_in_format(b, "ResizeNearestNeighborV2", [x, size], "NCHW", [0], **attrs)
