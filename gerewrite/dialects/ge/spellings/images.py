"""The operators on images in GE. The portable forms are the channels-first ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.nodes import add_in_format, add_one, attr, is_quantised, layout, port_format
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.dialects.table import Table
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.dims import Shape
from gerewrite.ir.internals import attrs_of, facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, building
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS, op
from gerewrite.ops.calls import infer_call
from gerewrite.ops.portable import Inapplicable, Mismatch

Operand = Value | None
# Adds a 2-D node, given its images and the attributes of its window.
Build = Callable[[Sequence[Operand], dict[str, Any]], Value]
_AUTO_PAD = {"SAME": "SAME_UPPER", "SAME_UPPER": "SAME_UPPER", "SAME_LOWER": "SAME_LOWER", "VALID": "VALID"}
# The ways to say that `pads` holds the padding.
_EXPLICIT = (None, "", "NOTSET", "CALCULATED", "SPECIFIC", "EXPLICIT")
# What ResizeNearestNeighborV2 does, in ONNX's words, by its flags `align_corners` and `half_pixel_centers`.
NEAREST_MODES = {
    (False, False): ("asymmetric", "floor"),
    (False, True): ("half_pixel", "round_prefer_ceil"),
    (True, False): ("align_corners", "round_prefer_ceil"),
}
_RESIZE_ATTRIBUTES = tuple(PROTOTYPES["Resize"].defaults)


def register(table: Table) -> None:
    """Add these operators to GE's table."""
    table.reads("Conv", "Conv2D Conv2DV2")(_read_conv)
    table.reads("ConvTranspose", "Conv2DTranspose")(_read_conv_transpose)
    table.reads("MaxPool", "MaxPool MaxPoolV3")(_read_pool)
    table.reads("AveragePool", "AvgPool AvgPoolV2")(_read_pool)
    table.reads("GlobalAveragePool", "GlobalAveragePool")(lambda node: _channels_first(node, inputs_of(node), {}))
    table.reads("BatchNormalization", "BatchNorm")(_read_batch_norm)
    table.reads("BatchNormalization", "BNInfer")(
        lambda node: _channels_first(node, inputs_of(node), {"epsilon": attr(node, "epsilon")})
    )
    table.reads("MaxPool", "MaxPoolWithArgmaxV1")(_read_pool_with_indices)
    table.reads("Conv", "Conv3D")(_read_conv_3d)
    table.reads("InstanceNormalization", "InstanceNorm")(_read_instance_norm)
    table.reads("LRN", "LRN")(lambda node: _channels_first(node, inputs_of(node), lrn_attrs(node)))
    table.reads("DepthToSpace", "DepthToSpace")(lambda node: _channels_first(node, inputs_of(node), block_attrs(node)))
    table.reads("Resize", "Resize")(_read_resize)
    table.writes("Resize")(_write_resize)
    table.writes("InstanceNormalization")(_write_instance_norm)
    table.writes("LRN")(_write_lrn)
    table.writes("DepthToSpace")(_write_depth_to_space)
    table.writes("GlobalMaxPool")(_write_global_max_pool)
    table.writes("Conv")(_write_conv)
    table.writes("ConvTranspose")(_write_conv_transpose)
    table.writes("MaxPool")(lambda b, x, **attrs: _write_pool(b, "MaxPoolV3", x, attrs))
    table.writes("AveragePool")(lambda b, x, **attrs: _write_pool(b, "AvgPoolV2", x, attrs))
    table.writes("GlobalAveragePool")(lambda b, x: add_in_format(b, "GlobalAveragePool", [x], "NCHW", [0]))
    table.writes("BatchNormalization")(_write_batch_norm)


def image_layout(node: Node, port: int = 0) -> str:
    """NCHW or NHWC. Raises `Inapplicable` for any other."""
    order = layout(node, port)
    if order not in ("NCHW", "NHWC"):
        raise Inapplicable(f"its layout is {order}")
    return order


def _spatial(node: Node, name: str, port: int = 0, neutral: int = 1) -> list[int]:
    """The height and width of an attribute that has an entry per axis. The other two must be `neutral`."""
    order, values = image_layout(node, port), attr(node, name)
    if len(values) != len(order):
        raise Inapplicable(f"its {name} has {len(values)} entries")
    by_axis = dict(zip(order, values, strict=True))
    if by_axis["N"] != neutral or by_axis["C"] != neutral:
        raise Inapplicable(f"its {name} applies to the batch or the channels")
    return [by_axis["H"], by_axis["W"]]


def _padding(node: Node, mode: Any) -> dict[str, Any]:
    if mode in _AUTO_PAD:
        return {"auto_pad": _AUTO_PAD[mode]}
    pads = attr(node, "pads")
    if mode not in _EXPLICIT or len(pads) != 4:
        raise Inapplicable(f"its padding is {mode} with {pads}")
    top, bottom, left, right = pads
    if min(pads) >= 0:
        return {"pads": [top, left, bottom, right]}
    # Until shapes are known, GE writes -1 for the padding that keeps the size.
    if set(pads) != {-1}:
        raise Inapplicable(f"its pads are {pads}")
    return {"auto_pad": "SAME_UPPER"}


def conv_attrs(node: Node, port: int = 0) -> dict[str, Any]:
    """The portable attributes of a convolution in either layout."""
    stored = attrs_of(node)
    if is_quantised(node, port):
        raise Inapplicable("it is quantised")
    modes = [stored[key] for key in ("auto_pad", "pad_mode", "padding") if stored.get(key) not in _EXPLICIT]
    # Once GE has worked the pads out, they stand for the mode.
    mode = modes[0] if modes and max(attr(node, "pads"), default=0) <= 0 else None
    return {
        "strides": _spatial(node, "strides", port),
        "dilations": _spatial(node, "dilations", port),
        "group": attr(node, "groups"),
        **_padding(node, mode),
    }


def pool_attrs(node: Node) -> dict[str, Any]:
    """The portable attributes of a pooling in either layout."""
    attrs: dict[str, Any] = {"kernel_shape": _spatial(node, "ksize"), "strides": _spatial(node, "strides")}
    if node.type in ("MaxPool", "AvgPool"):
        if attr(node, "padding") not in _AUTO_PAD:
            raise Inapplicable(f"its padding is {attr(node, 'padding')}")
        return {**attrs, "auto_pad": _AUTO_PAD[attr(node, "padding")]}
    if attr(node, "global_pooling") or attrs_of(node).get("divisor_override"):
        raise Inapplicable("it has no portable form")
    if node.type == "AvgPoolV2":
        attrs["count_include_pad"] = int(not attr(node, "exclusive"))
    return {**attrs, **_padding(node, attr(node, "padding_mode")), "ceil_mode": int(attr(node, "ceil_mode"))}


def _channels_first(node: Node, inputs: Sequence[Operand], attrs: dict[str, Any], port: int = 0) -> Call | None:
    return Call(inputs, attrs) if layout(node, port) == "NCHW" else None


def _read_conv(node: Node) -> Call | None:
    if port_format(node, 1) not in (None, "ND", "NCHW"):
        return None
    return _channels_first(node, inputs_of(node), conv_attrs(node))


def _read_conv_transpose(node: Node) -> Call | None:
    if port_format(node, 2) not in (None, "ND", "NCHW"):
        return None
    attrs = {**conv_attrs(node, 1), "output_padding": _spatial(node, "output_padding", 1, neutral=0)}
    # A size that is stated, not left at zeros, could cut or extend the result.
    size, x, w = inputs_of(node)[:3]
    stated = size and size.elements
    if not stated or (any(each != 0 for each in stated) and tuple(stated) != _transposed_shape(x, w, attrs)):
        return None
    return _channels_first(node, inputs_of(node)[1:], attrs, 1)


def _transposed_shape(x: Operand, w: Operand, attrs: dict[str, Any]) -> Shape | None:
    """The shape that ConvTranspose gives by itself. TorchAir states just that one."""
    operator = OPERATORS["ConvTranspose"]
    inputs = [None if value is None else facts_of(value) for value in (x, w, None)]
    try:
        return infer_call(operator, inputs, operator.complete(inputs, attrs))[0].shape
    except Mismatch:
        return None


def _read_pool_with_indices(node: Node) -> Call | None:
    """Its attributes have the height and the width in the middle, whatever its layout. Its indices are the chip's."""
    if any(value.is_read for value in node.outputs[1:]):
        return None
    ksize, strides, pads, dilations = (attr(node, name)[1:3] for name in ("ksize", "strides", "pads", "dilation"))
    window = {"kernel_shape": ksize, "strides": strides, "pads": [*pads, *pads], "dilations": dilations}
    return _channels_first(node, inputs_of(node), {**window, "ceil_mode": int(attr(node, "ceil_mode"))})


def _read_pool(node: Node) -> Call | None:
    return _channels_first(node, inputs_of(node), pool_attrs(node))


def _read_batch_norm(node: Node) -> Call | None:
    if attr(node, "is_training") or any(value.is_read for value in node.outputs[1:]):
        return None
    return _channels_first(node, inputs_of(node), {"epsilon": attr(node, "epsilon")})


def _write_window(b: GraphBuilder, type: str, images: Sequence[Operand], attrs: dict[str, Any], build: Build) -> Value:
    """Build a 2-D operator. A 1-D one gets a height of 1, as GE's importer gives it."""
    strides = attrs["strides"] or [1, 1]
    if len(strides) > 2:
        raise SpellingError(f"GE's {type} has two spatial axes, not {len(strides)}")
    missing = 2 - len(strides)
    begin, end = ([0] * missing + list(side) for side in np.reshape(attrs["pads"] or [0] * 4, (2, -1)).tolist())
    window = {
        "strides": [1] * (2 + missing) + list(strides),
        "dilations": [1] * (2 + missing) + list(attrs["dilations"] or [1, 1]),
        "pads": [begin[0], end[0], begin[1], end[1]] if attrs["auto_pad"] == "NOTSET" else [0] * 4,
        "data_format": "NCHW",
    }
    if not missing:
        return build(images, window)
    result = build([add_one(b, "Unsqueeze", image, axes=[2]) for image in images], window)
    return add_one(b, "Squeeze", result, axis=[2])


def _write_conv(b: GraphBuilder, x: Operand, w: Operand, bias: Operand, **attrs: Any) -> Value:
    if len(attrs["strides"] or ()) == 3:
        return _write_conv_3d(b, [x, w, bias], attrs)

    def build(images: Sequence[Operand], window: dict[str, Any]) -> Value:
        if attrs["auto_pad"].startswith("SAME"):
            window["auto_pad"] = attrs["auto_pad"]
        return add_in_format(b, "Conv2D", [*images, bias], "NCHW", [0, 1], groups=attrs["group"], **window)

    return _write_window(b, "Conv2D", [x, w], attrs, build)


def _write_conv_transpose(b: GraphBuilder, x: Operand, w: Operand, bias: Operand, **attrs: Any) -> Value:
    if attrs["auto_pad"].startswith("SAME") or attrs["output_shape"]:
        raise SpellingError("GE's Conv2DTranspose is written with explicit pads only")

    def build(images: Sequence[Operand], window: dict[str, Any]) -> Value:
        inputs = [b.const([0] * 4, np.dtype(np.int32)), *images, bias]
        extra = [0, 0, 0, 0, *(attrs["output_padding"] or ())][-4:]
        return add_in_format(
            b, "Conv2DTranspose", inputs, "NCHW", [1, 2], groups=attrs["group"], output_padding=extra, **window
        )

    return _write_window(b, "Conv2DTranspose", [x, w], attrs, build)


def _write_pool(b: GraphBuilder, type: str, x: Operand, attrs: dict[str, Any]) -> Value:
    if attrs["auto_pad"] == "SAME_LOWER" or set(attrs["dilations"] or [1]) != {1}:
        raise SpellingError(f"GE's {type} has neither dilations nor SAME_LOWER")

    def build(images: Sequence[Operand], window: dict[str, Any]) -> Value:
        del window["dilations"]
        if type == "AvgPoolV2":
            window["exclusive"] = not attrs["count_include_pad"]
        mode = {"NOTSET": "CALCULATED", "SAME_UPPER": "SAME"}.get(attrs["auto_pad"], attrs["auto_pad"])
        ksize = [1, 1, 1, *attrs["kernel_shape"]][-4:]
        return add_in_format(
            b, type, images, "NCHW", [0], ksize=ksize, padding_mode=mode, ceil_mode=bool(attrs["ceil_mode"]), **window
        )

    return _write_window(b, type, [x], attrs, build)


def _write_batch_norm(b: GraphBuilder, *inputs: Operand, epsilon: float, momentum: float, training_mode: int) -> Value:
    if training_mode:
        raise SpellingError("op.BatchNormalization is for inference; op.ge.BatchNorm also trains")
    return add_in_format(b, "BatchNorm", inputs, "NCHW", [0], epsilon=epsilon, data_format="NCHW", is_training=False)


def _read_conv_3d(node: Node) -> Call | None:
    strides, dilations, pads = (attr(node, name) for name in ("strides", "dilations", "pads"))
    order = port_format(node, 0) if port_format(node, 0) not in (None, "ND") else attr(node, "data_format")
    is_channels_first = order == "NCDHW" and port_format(node, 1) in (None, "ND", "NCDHW")
    has_window = len(strides) == len(dilations) == 5 and len(pads) == 6 and min(pads) >= 0
    if not is_channels_first or not has_window or {*strides[:2], *dilations[:2]} != {1} or is_quantised(node):
        return None
    window = {"strides": strides[2:], "dilations": dilations[2:], "pads": [*pads[::2], *pads[1::2]]}
    return Call(inputs_of(node), {**window, "group": attr(node, "groups")})


def _write_conv_3d(b: GraphBuilder, inputs: Sequence[Operand], attrs: dict[str, Any]) -> Value:
    if attrs["auto_pad"].startswith("SAME"):
        raise SpellingError("GE's Conv3D is written with explicit pads only")
    pads = attrs["pads"] if attrs["auto_pad"] == "NOTSET" else [0] * 6
    window = {
        "strides": [1, 1, *attrs["strides"]],
        "dilations": [1, 1, *attrs["dilations"]],
        "pads": np.reshape(pads, (2, 3)).T.ravel().tolist(),
    }
    return add_in_format(b, "Conv3D", inputs, "NCDHW", [0, 1], groups=attrs["group"], data_format="NCDHW", **window)


def _read_instance_norm(node: Node) -> Call | None:
    are_vectors = all(value is not None and value.rank in (None, 1) for value in inputs_of(node)[1:3])
    if not layout(node).startswith("NC") or not are_vectors or any(value.is_read for value in node.outputs[1:]):
        return None
    return Call(inputs_of(node), {"epsilon": attr(node, "epsilon")})


def _write_instance_norm(b: GraphBuilder, *inputs: Operand, epsilon: float) -> Value:
    return add_one(b, "InstanceNorm", *inputs, data_format="NCHW", epsilon=epsilon)


def lrn_attrs(node: Node) -> dict[str, Any]:
    """The portable attributes of an LRN. ONNX divides `alpha` by the size of the window, and GE does not."""
    if attr(node, "norm_region") != "ACROSS_CHANNELS":
        raise Inapplicable("it does not work across channels")
    size = 2 * attr(node, "depth_radius") + 1
    return {"size": size, "alpha": attr(node, "alpha") * size, "beta": attr(node, "beta"), "bias": attr(node, "bias")}


def _write_lrn(b: GraphBuilder, x: Operand, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    if size % 2 == 0:
        raise SpellingError("GE's LRN has a window of odd size, and its importer would make this one smaller")
    return add_in_format(b, "LRN", [x], "NCHW", [0], depth_radius=size // 2, alpha=alpha / size, beta=beta, bias=bias)


def block_attrs(node: Node) -> dict[str, Any]:
    """The portable attributes of a DepthToSpace."""
    if attr(node, "mode") not in ("DCR", "CRD"):
        raise Inapplicable(f"its mode is {attr(node, 'mode')}")
    return {"blocksize": attr(node, "block_size"), "mode": attr(node, "mode")}


def _write_depth_to_space(b: GraphBuilder, x: Operand, *, blocksize: int, mode: str) -> Value:
    return add_in_format(b, "DepthToSpace", [x], "NCHW", [0], block_size=blocksize, mode=mode, data_format="NCHW")


def _write_global_max_pool(b: GraphBuilder, x: Operand) -> Value:
    if x is None or x.rank is None:
        raise SpellingError("GlobalMaxPool is a ReduceMax in GE, which needs the rank of its input")
    return add_one(b, "ReduceMax", x, b.const(np.arange(2, x.rank)), keep_dims=True)


# Resize: ONNX's own operator, and TensorFlow's for the nearest pixel


def resize_attrs(node: Node) -> dict[str, Any]:
    """The attributes of GE's Resize, which are those of ONNX's at opset 11."""
    return {name: attr(node, name) for name in _RESIZE_ATTRIBUTES}


def _read_resize(node: Node) -> Call | None:
    """GE's importer leaves an input out by making it empty."""
    x, *others = inputs_of(node)
    roi, scales, sizes = (None if value is None or value.shape == (0,) else value for value in others)
    if (scales is None) == (sizes is None) or (sizes is not None and sizes.dtype != np.int64):
        return None
    call = Call([x, roi, scales, sizes], resize_attrs(node))
    return call if op.Resize.allows(call.attrs) else None


def _write_resize(b: GraphBuilder, x: Operand, roi: Operand, scales: Operand, sizes: Operand, **attrs: Any) -> Value:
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
    return add_one(b, "Resize", x, roi, scales, sizes, **{name: attrs[name] for name in _RESIZE_ATTRIBUTES})


def _for_every_axis(unchanged: Value, given: Value, axes: Sequence[int], rank: int) -> Value:
    picks = np.arange(rank)
    picks[list(axes)] = rank + np.arange(len(axes))
    spread: Value = op.Gather(op.Concat(unchanged, given, axis=0), picks)
    return spread


def nearest_flags(inputs: Sequence[Operand], attrs: Mapping[str, Any]) -> tuple[bool, bool] | None:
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


def _whole_factors(x: Value, scales: Operand, sizes: Operand) -> list[int] | None:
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
