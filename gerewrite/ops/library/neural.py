"""Matrix products, convolution, pooling and normalisation. Images are channels-first, as in ONNX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, format_shape, lower_bound, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import agree, at_most, axis_of, broadcast, common_dtype, require_fits, unknown_shape
from gerewrite.ops.declaration import Epsilon, Flag, declare
from gerewrite.ops.portable import Inapplicable, Mismatch, derived


@declare("MatMul")
def _matmul(x: Facts, y: Facts) -> Facts:
    dtype, a, b = common_dtype(x, y), x.shape, y.shape
    if a is None or b is None:
        return Facts(dtype)
    if not a or not b:
        raise Mismatch("an operand is a scalar")
    agree(a[-1], b[-2:][0], "the inner dims")
    batch = broadcast([a[:-2], b[:-2]]) or ()
    return Facts(dtype, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


@declare("Gemm")
def _gemm(
    a: Facts,
    b: Facts,
    c: Facts | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Facts:
    left, right = (unknown_shape(2) or () if facts.shape is None else facts.shape for facts in (a, b))
    if len(left) != 2 or len(right) != 2:
        raise Mismatch(f"operands {format_shape(a.shape)} and {format_shape(b.shape)} are not both matrices")
    rows, inner = reversed(left) if transA else left
    other, columns = reversed(right) if transB else right
    agree(inner, other, "the inner dims")
    require_fits(c and c.shape, (rows, columns), "the bias")
    return Facts(common_dtype(a, b, c), (rows, columns))


@declare("Linear", onnx=None)
def _linear(x: Facts, w: Facts, b: Facts) -> Facts:
    return _gemm(x, w, b)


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


def _one_per_channel(facts: Facts | None, channels: Dim, what: str) -> None:
    if facts is not None and facts.shape is not None:
        if len(facts.shape) != 1:
            raise Mismatch(f"{what} is {format_shape(facts.shape)}, not a vector")
        agree(facts.shape[0], channels, f"the length of {what} and the channels")


@declare("Conv")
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
    _one_per_channel(b, w.shape[0], "the bias")
    return Facts(dtype, (shape[0], w.shape[0], *spatial))


@declare("ConvTranspose")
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
    _one_per_channel(b, w.shape[1] * group, "the bias")
    return Facts(dtype, (shape[0], w.shape[1] * group, *spatial))


def _pooled(x: Facts, kernel_shape: Sequence[int], window: Window) -> Facts:
    if x.shape is None:
        return Facts(x.dtype, unknown_shape(2 + len(kernel_shape)))
    return Facts(x.dtype, (*x.shape[:2], *_slide(x.shape, kernel_shape, window, may_overhang=True)))


@declare("MaxPool", Trait.CONFINES | Trait.NAN_UNSPECIFIED)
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


@declare("AveragePool", Trait.CONFINES)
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


@declare("GlobalAveragePool", Trait.CONFINES)
def _global_pool(x: Facts) -> Facts:
    return Facts(x.dtype, None if x.shape is None else (*x.shape[:2], *[1] * (len(x.shape) - 2)))


# Inference only: a node in training mode is not an instance of it.
@declare("BatchNormalization")
def _batch_norm(
    x: Facts,
    scale: Facts,
    bias: Facts,
    mean: Facts,
    var: Facts,
    *,
    epsilon: Epsilon = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> Facts:
    if x.shape is not None and len(x.shape) > 1:
        for facts, name in zip((scale, bias, mean, var), ("scale", "bias", "mean", "var"), strict=True):
            _one_per_channel(facts, x.shape[1], name)
    return Facts(x.dtype, x.shape)


def _normalized(x: Facts, axis: int, *weights: Facts | None) -> Facts:
    if x.shape is not None:
        axis_of(axis, len(x.shape))
    for facts in weights:
        require_fits(facts and facts.shape, x.shape, "a weight of")
    return Facts(x.dtype, x.shape)


@declare("LayerNormalization")
def _layer_norm(
    x: Facts, scale: Facts, bias: Facts | None = None, *, axis: int = -1, epsilon: Epsilon = 1e-5, stash_type: int = 1
) -> Facts:
    return _normalized(x, axis, scale, bias)


@declare("RMSNormalization")
def _rms_norm(x: Facts, scale: Facts, *, axis: int = -1, epsilon: Epsilon = 1e-5, stash_type: int = 1) -> Facts:
    return _normalized(x, axis, scale)


@declare("Softmax", Trait.CONFINES | Trait.NAN_UNSPECIFIED)
@declare("LogSoftmax", Trait.NAN_UNSPECIFIED)
def _softmax(x: Facts, *, axis: int = -1) -> Facts:
    return _normalized(x, axis)
