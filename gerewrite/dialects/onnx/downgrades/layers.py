"""Steps for norms, pools, recurrent layers, Resize and the other operators that whole layers are made of."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite.dialects.onnx.downgrades.calls import (
    FLOAT32,
    INT64,
    Downgrade,
    Results,
    at_least_float32,
    cast,
    changed,
    known,
)
from gerewrite.dialects.onnx.downgrades.shapes import for_every_axis
from gerewrite.dialects.onnx.tensors import DTYPES
from gerewrite.errors import SpellingError
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import dtype_of, rank_of, shape_of
from gerewrite.ops.algebra import axes_of
from gerewrite.ops.library.attention import OPSETS_WITH_FINITE_MASKS, with_infinities
from gerewrite.ops.library.normalization import standardized
from gerewrite.ops.portable import op


@changed("LayerNormalization", 17)
def _layer_norm(call: Downgrade) -> Results | None:
    """With its statistics. ONNX's function takes the variance from two moments, which cancel at a large mean."""
    if len(call.wanted) == 1:
        return None
    x, scale, bias = call.operands(3)
    y, mean, deviation = standardized(x, call.get("axis"), call.get("epsilon"), call.get("stash_type"))
    statistics = [cast(each, DTYPES[call.get("stash_type")]) for each in (mean, op.Reciprocal(deviation))]
    return [y * scale if bias is None else y * scale + bias, *statistics]


@changed("GroupNormalization", 18, 21)
def _group_norm(call: Downgrade) -> Results:
    """At opsets 18 to 20 it is withdrawn, and its scale and bias are per group."""
    x, scale, bias = call.inputs
    groups = call.get("num_groups")
    wide = at_least_float32(x)
    weights: list[Any]
    if call.old < 21:
        weights = [cast(each, dtype_of(wide)) for each in (scale, bias)]
    else:
        weights = [np.ones(groups, wide.dtype), np.zeros(groups, wide.dtype)]
    grouped = op.Reshape(wide, [0, groups, -1])
    if wide.dtype == FLOAT32:
        normalized = op.InstanceNormalization(grouped, *weights, epsilon=call.get("epsilon"))
    else:
        # onnxruntime has no InstanceNormalization for float64.
        gain, offset = (op.Reshape(op.Cast(each, to=wide.dtype), [-1, 1]) for each in weights)
        normalized = standardized(grouped, 2, call.get("epsilon"), 1)[0] * gain + offset
    y = cast(op.Reshape(normalized, op.Shape(x)), x.dtype)
    if call.old < 21:
        return [y]
    per_channel = [-1] + [1] * (rank_of(x) - 2)
    return [y * op.Reshape(scale, per_channel) + op.Reshape(bias, per_channel)]


@changed("Attention", 25)
def _attention_as_specified(call: Downgrade) -> Results | None:
    """Before, onnxruntime reads a mask of floats differently, and the causal mask of more new keys than queries."""
    q, k, _, mask, past_key = call.operands(5)
    have_one_length = q.shape and k.shape and q.shape[-2:-1] == k.shape[-2:-1]
    is_misaligned = call.get("is_causal") and past_key is not None and not have_one_length
    if not is_misaligned and (mask is None or dtype_of(mask).kind == "b"):
        return None
    # At those opsets the portable operator's body reads the mask as onnxruntime does.
    return call.by_definition(may_use_body=call.new not in OPSETS_WITH_FINITE_MASKS)


@changed("Attention", 23, 24)
def _attention_as_run(call: Downgrade) -> Results | None:
    """Exporters mask with the least float, and a query that sees no key then gets zeros from onnxruntime."""
    mask, *_, lengths = call.operands(7)[3:]
    if call.old not in OPSETS_WITH_FINITE_MASKS or mask is None or (call.new >= 23 and lengths is None):
        return None
    shows_mask = len(call.wanted) == 4 and call.get("qk_matmul_output_mode") == 2
    scores = call.by_definition()[3:] if shows_mask else None
    call.inputs[3] = with_infinities(cast(mask, FLOAT32) if dtype_of(mask).name == "bfloat16" else mask)
    results = call.by_definition()
    return results if scores is None else [*results[:3], *scores]


@changed("HammingWindow MeanVarianceNormalization", 29)
def _new_constants(call: Downgrade) -> Results:
    """Their formulas have changed."""
    return call.by_definition()


@changed("Gemm", 29)
def _gemm(call: Downgrade) -> Results | None:
    """Its first operand was a matrix."""
    return None if call.inputs[0].rank == 2 else call.by_definition()


@changed("RNN GRU LSTM", 14)
def _batch_first(call: Downgrade) -> Results | None:
    if not call.take("layout"):
        return None
    # The sequence, and the two initial states.
    for port in (0, 5, 6):
        if call.operands(7)[port] is not None:
            call.inputs[port] = op.Transpose(call.inputs[port], perm=[1, 0, 2])
    results = zip(call.finished(), call.wanted, ([2, 0, 1, 3], [1, 0, 2], [1, 0, 2]), strict=False)
    return [op.Transpose(value, perm=order) if is_wanted else None for value, is_wanted, order in results]


@changed("RoiAlign", 16)
def _roi_align(call: Downgrade) -> None:
    if call.take("coordinate_transformation_mode") != "output_half_pixel":
        raise SpellingError("the older operator does not shift by half a pixel, and makes each box one pixel at least")


@changed("GridSample", 20)
def _grid_sample(call: Downgrade) -> None:
    if call.inputs[0].rank != 4:
        raise SpellingError("the older operator samples only images, of rank 4")
    call.attrs["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(call.get("mode"), call.get("mode"))


class _Windows:
    """A pool's attributes, each with one number for each axis of the image."""

    def __init__(self, call: Downgrade) -> None:
        self.x = call.inputs[0]
        self.kernel = np.array(call.get("kernel_shape"))
        ones = [1] * len(self.kernel)
        self.strides = np.array(call.get("strides") or ones)
        self.dilations = np.array(call.get("dilations") or ones)
        self.before, self.after = np.reshape(call.get("pads") or [0] * 2 * len(ones), (2, -1))
        self.reach = (self.kernel - 1) * self.dilations + 1
        self.rounds_up = bool(call.get("ceil_mode"))
        self.is_automatic = call.get("auto_pad") not in ("NOTSET", "VALID")

    def sizes(self) -> Any:
        sizes = shape_of(self.x)[2:]
        if self.is_automatic or not all(isinstance(size, int) for size in sizes):
            raise SpellingError("it needs explicit pads and an image of known size, to tell where its windows end")
        return np.array(sizes)

    def counts(self) -> Any:
        """How many windows there are when rounding up, with any that starts in the padding after the image."""
        return -((self.reach - self.sizes() - self.before - self.after) // self.strides) + 1

    def starts_in_padding(self) -> Any:
        return (self.counts() - 1) * self.strides >= self.sizes() + self.before

    def overhang(self) -> Any:
        """How far the last window reaches beyond the padding."""
        if not self.rounds_up:
            return np.zeros_like(self.after)
        last = (self.counts() - 1 - self.starts_in_padding()) * self.strides
        return np.maximum(last + self.reach - self.sizes() - self.before - self.after, 0)

    def sums(self, x: Value, *, is_padded: bool = False) -> Value:
        """The sum over each window, as a Conv with ones."""
        channels = shape_of(x)[1]
        if self.is_automatic or not isinstance(channels, int):
            raise SpellingError("it needs explicit pads and a known number of channels, to be written as a Conv")
        pads = np.array([self.before, self.after]) * (not is_padded) + [0 * self.before, self.overhang()]
        geometry = {"strides": self.strides, "dilations": self.dilations, "pads": pads.ravel()}
        ones = np.ones((channels, 1, *self.kernel), dtype_of(x))
        sums: Value = op.Conv(x, ones, group=channels, **{name: each.tolist() for name, each in geometry.items()})
        return sums

    def means(self, *, counts_padding: bool) -> Value:
        x = at_least_float32(self.x)
        sums = self.sums(x)
        if not self.overhang().any() and (counts_padding or not (self.before + self.after).any()):
            return cast(sums / int(self.kernel.prod()), self.x.dtype)
        sizes = op.Slice(op.Shape(self.x), [2], [rank_of(self.x)]) + (self.before + self.after) * counts_padding
        ones = op.Expand(np.ones(1, x.dtype), op.Concat([1, 1], sizes, axis=0))
        return cast(sums / self.sums(ones, is_padded=counts_padding), self.x.dtype)


@changed("MaxPool AveragePool LpPool", 22)
def _last_window(call: Downgrade) -> Results | None:
    """Before, `ceil_mode` also gave a window that starts in the padding after the image."""
    windows = _Windows(call)
    if not windows.rounds_up or windows.is_automatic or (windows.strides + windows.after <= windows.reach).all():
        return None
    if not windows.starts_in_padding().any():
        return None
    if call.get("count_include_pad") and windows.overhang().any():
        return [windows.means(counts_padding=True)]
    call.attrs |= {"ceil_mode": 0, "pads": [*windows.before.tolist(), *(windows.after + windows.overhang()).tolist()]}
    return None


@changed("AveragePool", 19)
def _dilated_average(call: Downgrade) -> Results | None:
    windows = _Windows(call)
    call.take("dilations")
    if windows.dilations.max() == 1:
        return None
    counts_padding = bool(call.get("count_include_pad"))
    if counts_padding and windows.overhang().any():
        raise SpellingError("ONNX's tests and onnxruntime differ on the count of a dilated window that overhangs")
    return [windows.means(counts_padding=counts_padding)]


@changed("LpPool", 18)
def _dilated_norm(call: Downgrade) -> Results | None:
    windows = _Windows(call)
    call.take("dilations")
    if windows.dilations.max() == 1 and not windows.rounds_up:
        return None
    power = call.get("p")
    return [cast(windows.sums(op.Abs(at_least_float32(windows.x)) ** power) ** (1 / power), windows.x.dtype)]


def _given(value: Value | None) -> Value | None:
    """An empty operand of a Resize is one that is left out."""
    return None if value is None or value.shape == (0,) else value


@changed("Resize", 19)
def _symmetric_resize(call: Downgrade) -> None:
    """The mode differs from `half_pixel` only where a scale times a size is not whole."""
    if call.get("coordinate_transformation_mode") != "half_pixel_symmetric":
        return
    _, _, scales, sizes = map(_given, call.operands(4))
    is_stretched = sizes is not None and call.get("keep_aspect_ratio_policy") == "stretch"
    if not is_stretched and not all(scale.is_integer() for scale in known(scales) or [0.5]):
        raise SpellingError("half_pixel_symmetric came with opset 19, and its scales may not be whole")
    call.attrs["coordinate_transformation_mode"] = "half_pixel"


@changed("Resize", 18)
def _resize_some_axes(call: Downgrade) -> Results | None:
    x = call.inputs[0]
    roi, scales, sizes = map(_given, call.operands(4)[1:])
    axes, policy = call.take("axes"), call.take("keep_aspect_ratio_policy")
    if call.get("mode") == "nearest" or not call.get("antialias"):
        call.take("antialias")
    if sizes is not None and policy != "stretch":
        if min(axes or [0]) < 0:
            raise SpellingError("runtimes differ on a negative axis beside keep_aspect_ratio_policy")
        return [_resized_in_proportion(call, x, sizes, axes_of(axes or range(rank_of(x)), rank_of(x)), policy)]
    if not axes:
        return None
    rank = rank_of(x)
    axes = axes_of(axes, rank)
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize" and roi is not None:
        roi = for_every_axis(roi, [*axes, *(axis + rank for axis in axes)], [0] * rank + [1] * rank, 2 * rank)
    else:
        roi = None
    if sizes is None and scales is not None:
        call.inputs = [x, roi, for_every_axis(scales, axes, [1] * rank, rank)]
    elif sizes is not None:
        call.inputs = [x, roi, None, for_every_axis(sizes, axes, op.Shape(x), rank)]
    return None


def _resized_in_proportion(call: Downgrade, x: Value, sizes: Value, axes: list[int], policy: str) -> Value:
    """All the axes have one scale, and each size is rounded to the nearest. Given scales, sizes are rounded down.

    So the edge is repeated until there is one more element at least, and the result is cut to size.
    """
    modes = ("half_pixel", "asymmetric")
    if call.get("coordinate_transformation_mode") not in modes or call.get("exclude_outside") or call.get("antialias"):
        raise SpellingError(f"keep_aspect_ratio_policy={policy!r} came with opset 18, and here the edges count")
    rank = rank_of(x)
    before = cast(op.Gather(op.Shape(x), axes), FLOAT32)
    scale = (op.ReduceMin if policy == "not_larger" else op.ReduceMax)(cast(sizes, FLOAT32) / before)
    after = cast(op.Floor(before * scale + 0.5), INT64)
    margins = op.Expand(cast(op.Ceil(2 / scale), INT64), [len(axes)])
    pads = for_every_axis(margins, [axis + rank for axis in axes], [0] * 2 * rank, 2 * rank)
    scales = for_every_axis(op.Expand(scale, [len(axes)]), axes, [1] * rank, rank)
    resized = call.add("Resize", call.add("Pad", x, pads, mode="edge"), None, scales, **call.attrs)
    cut: Value = op.Slice(resized, [0] * len(axes), after, axes)
    return cut


@changed("Resize", 13)
def _resize_with_every_operand(call: Downgrade) -> None:
    """An operand was left out by making it empty."""
    x, roi, scales, sizes = call.operands(4)
    if roi is None or scales is None:
        empty = call.builder.const([], FLOAT32)
        call.inputs = [x, roi or empty, scales or empty, *([] if sizes is None else [sizes])]
