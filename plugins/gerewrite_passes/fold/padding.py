"""Folds a Pad into the convolution or the pooling after it."""

from __future__ import annotations

import math

from gerewrite import Value, as_ints, as_scalar, decline, op, require, require_positive, rule
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._values import Attrs


@rule(
    lambda x, pads, w, fill=None, b=None, **attrs: op.Conv(op.Pad(x, pads, fill), w, b, **attrs),
    shared=True,
    only=is_fusable,
)
def fold_pad_into_conv(x: Value, pads: Value, fill: Value | None, w: Value, b: Value | None, attrs: Attrs) -> Value:
    """Add a padding with zeros to that of the convolution after it."""
    require(_number(fill) == 0, "it does not pad with zeros")
    return op.Conv(x, w, b, **_with_padding(attrs, pads))


@rule(
    lambda x, pads, w, fill=None, x_zero=None, w_zero=None, **attrs: op.onnx.ConvInteger(
        op.Pad(x, pads, fill), w, x_zero, w_zero, **attrs
    ),
    shared=True,
)
def fold_pad_into_conv_integer(
    x: Value, pads: Value, fill: Value | None, w: Value, x_zero: Value | None, w_zero: Value | None, attrs: Attrs
) -> Value:
    """Add a padding with the input's zero point to that of the ConvInteger after it."""
    is_zero_point = fill is x_zero or (_number(fill) is not None and _number(fill) == _number(x_zero))
    require(is_zero_point, "it does not pad with the zero point")
    result: Value = op.onnx.ConvInteger(x, w, x_zero, w_zero, **_with_padding(attrs, pads))
    return result


@rule(lambda x, pads, fill=None, **attrs: op.AveragePool(op.Pad(x, pads, fill), **attrs), shared=True, only=is_fusable)
def fold_pad_into_average_pool(x: Value, pads: Value, fill: Value | None, attrs: Attrs) -> Value:
    """Have an AveragePool pad with zeros itself, and count them."""
    require(_number(fill) == 0, "it does not pad with zeros")
    counts_all = attrs["count_include_pad"] or not any(attrs.get("pads", ()))
    require(counts_all, "the pooling has a padding of its own that it does not count")
    return op.AveragePool(x, **{**_pool_with_padding(x, attrs, pads), "count_include_pad": 1})


@rule(lambda x, pads, fill, **attrs: op.MaxPool(op.Pad(x, pads, fill), **attrs), shared=True, only=is_fusable)
def fold_pad_into_max_pool(x: Value, pads: Value, fill: Value, attrs: Attrs) -> Value:
    """Add a padding with -inf to that of the MaxPool after it."""
    require(as_scalar(fill) == -math.inf, "it does not pad with -inf, so the padding may be the maximum")
    return op.MaxPool(x, **_pool_with_padding(x, attrs, pads))


def _number(optional: Value | None) -> float | None:
    """A fill or a zero point, which is 0 if left out. None if it is not known."""
    return 0 if optional is None else as_scalar(optional)


def _with_padding(attrs: Attrs, pads: Value) -> Attrs:
    """The attributes of a window that also does the work of a Pad by `pads`."""
    amounts = as_ints(pads.elements)
    if not amounts:
        decline("the amounts of padding are not fixed")
    rank = len(amounts) // 2
    before, after = amounts[:rank], amounts[rank:]
    require(min(amounts) >= 0 and not any(before[:2] + after[:2]), "it cuts, or pads the batch or the channels")
    require(attrs["auto_pad"] in ("NOTSET", "VALID"), "the operator chooses its own padding")
    added = before[2:] + after[2:]
    own = attrs.get("pads") if attrs["auto_pad"] == "NOTSET" else None
    total = [a + b for a, b in zip(added, own or [0] * len(added), strict=True)]
    return {**attrs, "pads": total, "auto_pad": "NOTSET"}


def _pool_with_padding(x: Value, attrs: Attrs, pads: Value) -> Attrs:
    # With `ceil_mode`, a last window is dropped if it starts in the pooling's own padding, but not in a Pad's.
    require(not attrs["ceil_mode"], "the pooling rounds its size up")
    require(all(each == 1 for each in attrs.get("dilations", ())), "the pooling is dilated")
    padded = _with_padding(attrs, pads)
    fits = all(amount < size for amount, size in zip(padded["pads"], attrs["kernel_shape"] * 2, strict=True))
    require(fits, "runtimes need the padding to be smaller than the window")
    reason = "the image may be empty before it is padded, and runtimes cannot pool that"
    require(x.shape, reason)
    require_positive((x.shape or ())[2:], reason)
    return padded
