"""Convolution and pooling. Images are channels-first, as in ONNX."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, format_shape, lower_bound, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ops import costs
from gerewrite.ops.algebra import agree, at_most, common_dtype, require_one_per_channel, unknown_shape
from gerewrite.ops.declaration import Flag, declare
from gerewrite.ops.library.reductions import REDUCTION
from gerewrite.ops.portable import Inapplicable, Mismatch, derived
from gerewrite.ops.sites import OperandSource, Type, Unbuildable


def _per_axis(fill: int, count: int = 1) -> Callable[..., list[int] | None]:
    """A default of `count` times `fill` for each spatial axis."""

    def default(*shapes: Shape | None) -> list[int] | None:
        shape = next((shape for shape in shapes[:2] if shape is not None), None)
        return None if shape is None else [fill] * (count * (len(shape) - 2))

    return default


def _kernel(x: Shape | None, w: Shape | None, b: Shape | None) -> list[Dim] | None:
    return list(w[2:]) if w is not None and all(isinstance(dim, int) for dim in w[2:]) else None


# None where the rank is not known.
PerAxis = Sequence[int] | None
_ONES, _ZEROS, _NO_PADS = derived(_per_axis(1)), derived(_per_axis(0)), derived(_per_axis(0, 2))


class Window(NamedTuple):
    """How a kernel slides over an image."""

    auto_pad: str
    dilations: PerAxis
    pads: PerAxis
    strides: PerAxis
    ceil_mode: int = 0


def _windows(x: Shape, kernel: Sequence[Dim], window: Window) -> list[tuple[Dim, Dim, int, int, int]]:
    """Per spatial axis: the size, the kernel's reach, the stride, and the padding before and after."""
    count = len(x) - 2
    strides, dilations, pads = window.strides or (), window.dilations or (), window.pads or ()
    if count < 1 or not len(kernel) == len(strides) == len(dilations) == count or len(pads) != 2 * count:
        raise Mismatch(f"kernel, strides, dilations or pads do not fit an input of {format_shape(x)}")
    if min(strides) < 1 or min(dilations) < 1:
        raise Mismatch("strides and dilations must be positive")
    if window.auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Inapplicable(f"auto_pad is {window.auto_pad!r}")
    if window.auto_pad != "NOTSET":
        pads = [0] * (2 * count)
    return [(x[2 + i], (kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i], pads[count + i]) for i in range(count)]


def _slide(x: Shape, kernel: Sequence[Dim], window: Window, *, may_overhang: bool) -> list[Dim]:
    """The number of windows on each spatial axis. `may_overhang` if a kernel larger than its input is no error."""
    dims: list[Dim] = []
    for size, reach, stride, before, after in _windows(x, kernel, window):
        room = size + before + after - reach
        if window.auto_pad.startswith("SAME"):
            dims.append((size + stride - 1) // stride)
        elif lower_bound(room) < 0 and (isinstance(room, int) or (may_overhang and stride > 1)):
            # Runtimes differ on a kernel larger than its input: empty, one window, or an error.
            dims.append(unknown_dim())
        elif not window.ceil_mode or (stride == 1 and at_most(after + 1, reach)):
            dims.append(room // stride + 1)
        elif isinstance(room, int) and isinstance(size, int):
            # The last window is dropped if it would start in the padding.
            last = (room + stride - 1) // stride
            dims.append(last if last * stride >= size + before else last + 1)
        else:
            dims.append(unknown_dim())
    return dims


def _require_groups(filters: Dim, group: int) -> None:
    if group < 1 or (isinstance(filters, int) and filters % group):
        raise Mismatch(f"{filters} filters do not make {group} groups")


def _grow_image(site: OperandSource, want: Type, channels: Dim | None = None) -> Type:
    """An image with as many spatial axes as the pattern's attributes have entries."""
    entries_per_axis = {"kernel_shape": 1, "strides": 1, "pads": 2, "dilations": 1}
    counts = (len(value) // each for key, each in entries_per_axis.items() if (value := site.fixed(key)) is not None)
    count = next(counts, None) or site.weighted("spatial", {2: 6, 1: 1}, shared=True)
    spatial = [site.pick(f"size{axis}", (5, 6, 4)) for axis in range(count)]
    batch = site.dim("batch", shared=True)
    image = site.operand(0, want.dtype, (batch, channels or site.dim("channels", least=1), *spatial))
    if len(image.shape) < 3:
        raise Unbuildable
    return image


def _settle_window(site: OperandSource, count: int, *, is_pool: bool) -> list[int]:
    """Settle the attributes of a window over `count` spatial axes, and return its kernel."""

    def per_axis(name: str, options: Sequence[int], times: int = 1) -> list[int]:
        return [site.pick(f"{name}.{axis}", options) for axis in range(count * times)]

    def some_pads() -> list[int]:
        if not is_explicit:
            return [0] * (2 * count)
        # A pool's padding must be smaller than its kernel.
        limits = [size - 1 if is_pool else size for size in kernel]
        return list(map(min, per_axis("pads", (0, 1), 2), limits * 2))

    modes = {"NOTSET": 8, "SAME_UPPER": 1, "VALID": 1}
    is_explicit = site.attr("auto_pad", lambda: site.weighted("auto_pad", modes), "NOTSET") == "NOTSET"
    site.attr("strides", lambda: per_axis("strides", (1, 2)))
    kernel = site.attr("kernel_shape", lambda: per_axis("kernel", (2, 1, 3))) or per_axis("kernel", (2, 1, 3))
    site.attr("dilations", lambda: per_axis("dilations", (1, 1, 2) if is_explicit and not is_pool else (1,)))
    site.attr("pads", some_pads)
    return list(kernel)


def _conv_operands(site: OperandSource, want: Type, *, is_transposed: bool = False) -> None:
    group = site.attr("group", (1, 2), 1)
    dtype, shape = _grow_image(site, want, group * site.dim("in", least=1))
    kernel = _settle_window(site, len(shape) - 2, is_pool=False)
    filters = group * site.dim("out", least=1)
    channels = (shape[1], filters // group) if is_transposed else (filters, shape[1] // group)
    weights = site.operand(1, dtype, (*channels, *kernel), const=0.7).shape
    site.operand(2, dtype, (weights[1] * group,) if is_transposed else weights[:1], const=0.7)


@declare("Conv", Trait.MIXES, operands=_conv_operands, kernel_port=1, bias_port=2, macs=costs.conv)
def _conv(
    x: Facts,
    w: Facts,
    b: Facts | None = None,
    *,
    group: int = 1,
    kernel_shape: PerAxis = derived(_kernel),
    auto_pad: str = "NOTSET",
    dilations: PerAxis = _ONES,
    pads: PerAxis = _NO_PADS,
    strides: PerAxis = _ONES,
) -> Facts:
    dtype = common_dtype(x, w, b)
    if w.shape is None:
        return Facts(dtype, None if x.shape is None else (*x.shape[:1], *(unknown_shape(len(x.shape) - 1) or ())))
    shape = x.shape if x.shape is not None else unknown_shape(len(w.shape)) or ()
    spatial = _slide(shape, w.shape[2:], Window(auto_pad, dilations, pads, strides), may_overhang=False)
    for size, stated in zip(w.shape[2:], kernel_shape or (), strict=False):
        agree(size, stated, "the filter and kernel_shape")
    agree(shape[1], w.shape[1] * group, "the channels of input and filter")
    _require_groups(w.shape[0], group)
    require_one_per_channel(b, w.shape[0], "the bias")
    return Facts(dtype, (shape[0], w.shape[0], *spatial))


@declare(
    "ConvTranspose",
    Trait.MIXES,
    operands=partial(_conv_operands, is_transposed=True),
    kernel_port=1,
    macs=costs.conv_transpose,
)
def _conv_transpose(
    x: Facts,
    w: Facts,
    b: Facts | None = None,
    *,
    group: int = 1,
    kernel_shape: PerAxis = derived(_kernel),
    output_padding: PerAxis = _ZEROS,
    output_shape: PerAxis = None,
    auto_pad: str = "NOTSET",
    dilations: PerAxis = _ONES,
    pads: PerAxis = _NO_PADS,
    strides: PerAxis = _ONES,
) -> Facts:
    dtype = common_dtype(x, w, b)
    if w.shape is None:
        return Facts(dtype, unknown_shape(None if x.shape is None else len(x.shape)))
    shape = x.shape if x.shape is not None else unknown_shape(len(w.shape)) or ()
    window = Window(auto_pad, dilations, pads, strides)
    windows = _windows(shape, w.shape[2:], window)
    spatial: list[Dim] = []
    for (size, reach, stride, before, after), extra in zip(windows, output_padding or (), strict=False):
        if not window.auto_pad.startswith("SAME"):
            spatial.append((size - 1) * stride + extra + reach - before - after)
        elif at_most(stride, reach + extra):
            spatial.append(size * stride)
        else:
            # That size would take negative padding, which onnxruntime leaves out.
            spatial.append(unknown_dim())
    if len(spatial) != len(windows) or len(output_shape or spatial) < len(windows):
        raise Mismatch(f"output_padding or output_shape do not fit an input of {format_shape(shape)}")
    spatial = list(output_shape or spatial)[-len(windows) :]
    if any(isinstance(size, int) and size < 0 for size in spatial):
        raise Mismatch(f"the result would be {format_shape(spatial)}")
    agree(shape[1], w.shape[0], "the channels of input and filter")
    _require_groups(w.shape[0], group)
    require_one_per_channel(b, w.shape[1] * group, "the bias")
    return Facts(dtype, (shape[0], w.shape[1] * group, *spatial))


def _pool_operands(site: OperandSource, want: Type) -> None:
    _settle_window(site, len(_grow_image(site, want).shape) - 2, is_pool=True)
    site.attr("ceil_mode", (0, 0, 1))


def _pooled(x: Facts, kernel_shape: Sequence[int], window: Window) -> Facts:
    if x.shape is None:
        return Facts(x.dtype, unknown_shape(2 + len(kernel_shape)))
    return Facts(x.dtype, (*x.shape[:2], *_slide(x.shape, kernel_shape, window, may_overhang=True)))


@declare("MaxPool", Trait.CONFINES | Trait.NAN_UNSPECIFIED | Trait.KEEPS_SIGN, operands=_pool_operands)
def _max_pool(
    x: Facts,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: Flag = 0,
    auto_pad: str = "NOTSET",
    dilations: PerAxis = _ONES,
    pads: PerAxis = _NO_PADS,
    strides: PerAxis = _ONES,
) -> Facts:
    return _pooled(x, kernel_shape, Window(auto_pad, dilations, pads, strides, ceil_mode))


@declare("AveragePool", Trait.CONFINES | Trait.KEEPS_SIGN, operands=_pool_operands)
def _average_pool(
    x: Facts,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    auto_pad: str = "NOTSET",
    dilations: PerAxis = _ONES,
    pads: PerAxis = _NO_PADS,
    strides: PerAxis = _ONES,
) -> Facts:
    return _pooled(x, kernel_shape, Window(auto_pad, dilations, pads, strides, ceil_mode))


@declare(
    "GlobalMaxPool",
    Trait.CONFINES | Trait.NAN_UNSPECIFIED | Trait.KEEPS_SIGN,
    operands=_grow_image,
    empty_result=-math.inf,
)
@declare("GlobalAveragePool", REDUCTION, operands=_grow_image)
def _global_pool(x: Facts) -> Facts:
    return Facts(x.dtype, None if x.shape is None else (*x.shape[:2], *[1] * (len(x.shape) - 2)))
