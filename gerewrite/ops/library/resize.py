"""Resize, as ONNX has it from opset 11 on. A size is stated only where the specification and onnxruntime agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import axes_of, listed
from gerewrite.ops.declaration import Flag, Scales, Sizes, Tried, declare
from gerewrite.ops.portable import Content, Port
from gerewrite.ops.sites import F32, OperandSource, Type, Unbuildable, static

Region = Annotated[Facts, Port("", dtype=F32, content=Content.SIZES)]
Transformation = Literal[
    "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric", "tf_crop_and_resize"
]
_ROI, _SCALES, _SIZES = 1, 2, 3


def _operands(site: OperandSource, want: Type) -> None:
    """An image, of which only the height and the width change: runtimes interpolate no other axes."""
    asked = (site.dim("batch", shared=True), site.dim("channels", least=1), *(site.pick(k, (4, 3, 5)) for k in "hw"))
    shape = site.operand(0, want.dtype, asked).shape
    if len(shape) != 4:
        raise Unbuildable
    mode = site.attr("mode", ("nearest", "linear", "cubic"), "nearest")
    site.attr("coordinate_transformation_mode", ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"))
    site.attr("exclude_outside", (0, 1) if mode == "cubic" else (0,))
    site.attr("antialias", (0,))
    site.attr("keep_aspect_ratio_policy", ("stretch",))
    kept = () if site.attr("axes", (None, None, [2, 3])) else shape[:2]
    site.omit(_ROI)
    site.constant(_ROI, [0] * (len(kept) + 2) + [1] * (len(kept) + 2), F32)
    if site.has(_SCALES) and site.has(_SIZES):
        site.omit(site.pick("unused", (_SIZES, _SCALES)))
    if site.has(_SCALES) == site.has(_SIZES):
        raise Unbuildable("a Resize takes either scales or sizes")
    if site.has(_SCALES):
        site.constant(_SCALES, [1] * len(kept) + [site.pick(f"scale {k}", (2, 1, 0.5, 1.5)) for k in "hw"], F32)
    else:
        site.constant(_SIZES, [*map(static, kept), *(site.pick(f"size {k}", (8, 4, 3, 1)) for k in "hw")])


@declare("Resize", Trait.RESIZES, operands=_operands, float32_ports=(1, 2, 3))
def _resize(
    x: Facts,
    roi: Region | None = None,
    scales: Scales | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: Annotated[float, Tried((-0.75, -0.5))] = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Facts:
    if x.shape is None:
        return Facts(x.dtype)
    chosen = axes_of(axes or range(len(x.shape)), len(x.shape))
    targets: Sequence[Dim | None] = ()
    if sizes is not None and sizes.shape != (0,):
        if keep_aspect_ratio_policy == "stretch":
            targets = listed(sizes) or ()
    # The specification scales only the region of interest, and the runtime the whole.
    elif scales is not None and coordinate_transformation_mode != "tf_crop_and_resize":
        factors = [float(factor) for factor in scales.data or () if isinstance(factor, int | float)]
        if len(factors) == len(chosen):
            targets = [_scaled(x.shape[axis], factor) for axis, factor in zip(chosen, factors, strict=True)]
    if len(targets) != len(chosen):
        targets = [None] * len(chosen)
    dims = list(x.shape)
    for axis, target in zip(chosen, targets, strict=True):
        is_negative = isinstance(target, int) and target < 0
        dims[axis] = unknown_dim() if target is None or is_negative else target
    return Facts(x.dtype, tuple(dims))


def _scaled(size: Dim, scale: float) -> Dim | None:
    if not 0 < scale < 2**24:
        return None
    if scale == 1:
        return size
    if isinstance(size, int):
        # 0.7 is stored as a little less. Of 10, onnxruntime's kernel makes 7, but its check of the model expects 6, and
        # refuses a model in which the 7 has been folded into a shape.
        exact = int(size * scale)
        return exact if exact == int(np.float32(size) * np.float32(scale)) else None
    # A whole number and a power of two multiply exactly, at any size that float32 can count to.
    numerator, denominator = scale.as_integer_ratio()
    return size * numerator // denominator if 1 in (numerator, denominator) else None
