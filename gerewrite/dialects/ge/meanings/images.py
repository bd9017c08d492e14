"""What GE's operators on images compute, in either order of the axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gerewrite.dialects.ge.meanings.registry import means
from gerewrite.dialects.ge.nodes import attr, is_quantised, layout, port_format
from gerewrite.dialects.ge.spellings import images
from gerewrite.dialects.ge.tiling import reorder
from gerewrite.ir.internals import desc_of
from gerewrite.ir.memo import note_surroundings_read
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, dtype_of, rank_of, shape_of
from gerewrite.ops.portable import Inapplicable


@means("Conv2D Conv2DV2")
def _conv(node: Node, x: Input, w: Input, bias: Input | None = None, offset: Input | None = None) -> object:
    order = layout(node)
    y = op.Conv(reorder(x, order, "NCHW"), _filters(node, 1, w, order), bias, **images.conv_attrs(node))
    return reorder(y, "NCHW", order)


def _filters(node: Node, port: int, w: Input, image_order: str) -> Any:
    """The filters as NCHW. Unless the port has a format, they are laid out as the images' framework has them."""
    order = port_format(node, port)
    if order is None or order == "ND":
        order = "NCHW" if image_order == "NCHW" else "HWCN"
    return reorder(w, order, "NCHW")


@means("Conv2DBackpropInputD")
def _conv_gradient(node: Node, w: Input, gradient: Input) -> object:
    """The transpose of a convolution whose input has the size `input_size`."""
    order, window = images.image_layout(node, 1), images.conv_attrs(node, 1)
    x, filters = reorder(gradient, order, "NCHW"), _filters(node, 0, w, order)
    sizes = dict(zip(order, attr(node, "input_size"), strict=False))
    if "pads" not in window or len(sizes) != 4 or not rank_of(x) == rank_of(filters) == 4:
        raise Inapplicable("its padding or its size is not known")
    # The convolution leaves out the rows and columns that do not fill a last step.
    left_out = []
    for k, axis in enumerate("HW"):
        reach = (x.shape[2 + k] - 1) * window["strides"][k] + (filters.shape[2 + k] - 1) * window["dilations"][k] + 1
        left_out.append(sizes[axis] + window["pads"][k] + window["pads"][2 + k] - reach)
    if not all(isinstance(n, int) and 0 <= n < stride for n, stride in zip(left_out, window["strides"], strict=True)):
        raise Inapplicable("its input_size does not fit")
    return reorder(op.ConvTranspose(x, filters, output_padding=left_out, **window), "NCHW", order)


@means("MaxPool MaxPoolV3 AvgPool AvgPoolV2")
def _pool(node: Node, x: Input) -> object:
    pool = op.MaxPool if node.type.startswith("Max") else op.AveragePool
    return reorder(pool(reorder(x, layout(node), "NCHW"), **images.pool_attrs(node)), "NCHW", layout(node))


@means("BatchNorm")
def _batch_norm(
    node: Node, x: Input, scale: Input, bias: Input, mean: Input | None = None, variance: Input | None = None
) -> object:
    if attr(node, "is_training") or mean is None or variance is None:
        raise Inapplicable("it uses the statistics of the batch")
    if rank_of(x) not in (2, 4) and not layout(node).startswith("NC"):
        raise Inapplicable("its channels are last, but it is no image")
    order = layout(node) if rank_of(x) == 4 else "NCHW"
    y = op.BatchNormalization(reorder(x, order, "NCHW"), scale, bias, mean, variance, epsilon=attr(node, "epsilon"))
    return reorder(y, "NCHW", order), *map(op.Identity, (mean, variance, mean, variance))


def _as_nchw(node: Node, x: Input, function: Callable[[Any], Any]) -> object:
    """Apply a function of channels-first images."""
    order = images.image_layout(node)
    return reorder(function(reorder(x, order, "NCHW")), "NCHW", order)


means("LRN")(lambda node, x: _as_nchw(node, x, functools.partial(op.LRN, **images.lrn_attrs(node))))
means("DepthToSpace")(lambda node, x: _as_nchw(node, x, functools.partial(op.DepthToSpace, **images.block_attrs(node))))


@means("ResizeNearestNeighborV2")
def _nearest(node: Node, x: Input, size: Input) -> object:
    modes = images.NEAREST_MODES.get((bool(attr(node, "align_corners")), bool(attr(node, "half_pixel_centers"))))
    if modes is None or np.any(attr(node, "scales")):
        raise Inapplicable("it has both flags, or scales")

    def resized(image: Input) -> object:
        sizes = op.Concat(op.Shape(image, end=2), op.Cast(size, to=np.int64), axis=0)
        return op.Resize(image, sizes=sizes, coordinate_transformation_mode=modes[0], nearest_mode=modes[1])

    return _as_nchw(node, x, resized)


@means("Resize")
def _resize(
    node: Node, x: Input, roi: Input | None = None, scales: Input | None = None, sizes: Input | None = None
) -> object:
    """GE's importer gives sizes as int32. Every other form is the portable operator."""
    attrs = images.resize_attrs(node)
    has_scales = scales is not None and scales.shape != (0,)
    if sizes is None or sizes.shape == (0,) or has_scales or not op.Resize.allows(attrs):
        raise Inapplicable("it is not by sizes alone")
    return op.Resize(x, None if roi is None or roi.shape == (0,) else roi, None, op.Cast(sizes, to=np.int64), **attrs)


@means("Pooling")
def _caffe_pool(node: Node, x: Input) -> object:
    mode, pads = attr(node, "mode"), attr(node, "pad")
    if mode not in (0, 1) or set(attr(node, "dilation")) != {1} or len(pads) != 4 or dtype_of(x).itemsize == 1:
        raise Inapplicable("it is dilated, quantised, or neither a maximum nor a mean")
    if attr(node, "global_pooling"):
        return _as_nchw(node, x, op.GlobalAveragePool if mode else op.GlobalMaxPool)
    # Caffe counts the padding in a mean and TensorFlow does not. GE claims to be like both.
    if mode and any(pads):
        raise Inapplicable("it is not published whether a mean counts the padding")
    top, bottom, left, right = pads
    window = {"kernel_shape": attr(node, "window"), "strides": attr(node, "stride"), "pads": [top, left, bottom, right]}
    # Here 0 rounds the size up.
    rounds_up = attr(node, "ceil_mode") == 0
    if len(window["kernel_shape"]) != 2 or len(window["strides"]) != 2:
        raise Inapplicable("its window does not have two axes")
    pool = op.AveragePool if mode else op.MaxPool
    return _as_nchw(node, x, functools.partial(pool, ceil_mode=int(rounds_up), **window))


@means("FullyConnection")
def _inner_product(node: Node, x: Input, w: Input, bias: Input | None = None, offset: Input | None = None) -> object:
    """Caffe's InnerProduct. Its weights are [outputs, inputs], unless `transpose` is set."""
    axis = attr(node, "axis")
    if is_quantised(node) or axis not in (1, 2) or port_format(node, 0) == "NHWC" or axis >= rank_of(x):
        raise Inapplicable("it is quantised, or does not take channels first")
    rows = op.Flatten(x, axis=axis)
    y = op.Gemm(rows, op.Flatten(w, axis=1), bias, transB=int(not attr(node, "transpose")))
    y = y if axis == 1 else op.Reshape(y, op.Concat(op.Shape(x, end=2), op.Shape(y, start=1), axis=0), allowzero=1)
    # Some releases give the result the rank of an image. Only the desc tells.
    note_surroundings_read()
    stated = desc_of(node.outputs[0])
    is_image = stated is not None and len(stated.shape or ()) == 4 and len(shape_of(y)) == 2
    return op.Unsqueeze(y, axes=[2, 3]) if is_image else y
