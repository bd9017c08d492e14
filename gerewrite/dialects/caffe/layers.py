"""What Caffe's common layers compute, written in portable operators.

A meaning takes the layer, then its inputs. It runs on stand-ins to infer shapes, and on a graph to give values.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gerewrite.dialects.caffe.declarations import BLOCKS
from gerewrite.errors import EvaluationError
from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, product
from gerewrite.ir.internals import attrs_of
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Abstract, Input, rank_of, shape_of
from gerewrite.ops.algebra import axis_of
from gerewrite.ops.portable import Inapplicable, Mismatch

MEANINGS: dict[str, Callable[..., Any]] = {}


class Layer:
    """A layer's parameters and blobs."""

    def __init__(self, node: Node, *, is_abstract: bool = True) -> None:
        self.node = node
        self._is_abstract = is_abstract

    def get(self, name: str, default: Any = None) -> Any:
        """A parameter of the layer's own block."""
        return attrs_of(self.node).get(f"{BLOCKS[self.node.type]}.{name}", default)

    def per_axis(self, name: str, stem: str, count: int, default: int | None) -> list[int]:
        """A parameter that is given once, once per spatial axis, or as `<stem>_h` and `<stem>_w`."""
        held = self.get(name, default)
        sizes = list(held) if isinstance(held, list) else [held] * count
        if len(sizes) != count:
            raise Mismatch(f"{name} has {len(sizes)} entries for {count} spatial axes")
        if count == 2:
            sizes = [self.get(f"{stem}_{axis}", size) for axis, size in zip("hw", sizes, strict=True)]
        if None in sizes:
            raise Mismatch(f"it needs a {name}")
        return [operator.index(size) for size in sizes]

    def count(self, name: str, default: int | None = None) -> int:
        """A parameter that must be a positive number."""
        held = self.get(name, default)
        if held is None or held < 1:
            raise Mismatch(f"it needs a positive {name}")
        return operator.index(held)

    def blob(self, index: int, *shape: Dim) -> Any:
        """A blob in that shape."""
        blobs = attrs_of(self.node).get("blobs", ())
        tensor = blobs[index] if index < len(blobs) else None
        if tensor is not None and isinstance(size := product(shape), int) and size != product(tensor.shape):
            raise Mismatch(
                f"blob {index} is {list(tensor.shape)} in the .caffemodel, and {list(shape)} by the .prototxt"
            )
        if self._is_abstract:
            return Abstract(Facts(np.dtype(np.float32), shape))
        if tensor is None or (array := tensor.array()) is None or array.dtype.kind != "f":
            raise EvaluationError(f"the weights of {self.node.label} are not known, or are quantised")
        return op.Const(value=array.astype(np.float32).reshape([dim if isinstance(dim, int) else -1 for dim in shape]))


def means(types: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the decorated function as the meaning of each of `types`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def meaning(node: Node, *inputs: Any) -> Any:
            return function(Layer(node, is_abstract=isinstance(inputs[0], Abstract)), *inputs)

        MEANINGS.update(dict.fromkeys(types.split(), meaning))
        return function

    return register


def _channels(x: Input) -> Dim:
    if rank_of(x) < 2:
        raise Inapplicable("its input has no axis of channels")
    return shape_of(x)[1]


means("Dropout")(lambda layer, x: op.Identity(x))
means("Split")(lambda layer, x: tuple(op.Identity(x) for _ in layer.node.outputs))
means("Sigmoid")(lambda layer, x: op.Sigmoid(x))
means("TanH")(lambda layer, x: op.Tanh(x))
means("AbsVal")(lambda layer, x: op.Abs(x))
means("BNLL")(lambda layer, x: op.Softplus(x))
means("ELU")(lambda layer, x: op.Elu(x, alpha=float(layer.get("alpha", 1))))
means("ReLU6")(lambda layer, x: op.Clip(x, 0.0, 6.0))
means("Softmax")(lambda layer, x: op.Softmax(x, axis=layer.get("axis", 1)))
means("Concat")(lambda layer, *xs: op.Concat(*xs, axis=layer.get("axis", layer.get("concat_dim", 1))))
means("Power")(lambda layer, x: (x * layer.get("scale", 1) + layer.get("shift", 0)) ** layer.get("power", 1))


@means("ReLU")
def _relu(layer: Layer, x: Input) -> object:
    return op.LeakyRelu(x, alpha=float(slope)) if (slope := layer.get("negative_slope")) else op.Relu(x)


@means("PReLU")
def _prelu(layer: Layer, x: Input) -> object:
    return op.PRelu(x, layer.blob(0, 1, 1 if layer.get("channel_shared") else _channels(x), *[1] * (rank_of(x) - 2)))


@means("Convolution Deconvolution ConvolutionDepthwise")
def _convolution(layer: Layer, x: Input) -> object:
    count, channels = rank_of(x) - 2, _channels(x)
    filters, group = layer.count("num_output"), layer.count("group", 1)
    if layer.get("axis", 1) != 1:
        raise Inapplicable("its channels are not on axis 1")
    kernel = layer.per_axis("kernel_size", "kernel", count, None)
    groups = channels if layer.node.type.endswith("Depthwise") else group
    attrs = {
        "strides": layer.per_axis("stride", "stride", count, 1),
        "pads": layer.per_axis("pad", "pad", count, 0) * 2,
        "dilations": layer.per_axis("dilation", "dilation", count, 1),
        "group": groups,
    }
    bias = layer.blob(1, filters) if layer.get("bias_term", True) else None
    if layer.node.type == "Deconvolution":
        return op.ConvTranspose(x, layer.blob(0, channels, filters // group, *kernel), bias, **attrs)
    return op.Conv(x, layer.blob(0, filters, channels // groups, *kernel), bias, **attrs)


@means("Pooling")
def _pooling(layer: Layer, x: Input) -> object:
    method = {0: "MAX", 1: "AVE"}.get(pool := layer.get("pool", "MAX"), pool)
    if method not in ("MAX", "AVE"):
        raise Inapplicable("it is stochastic")
    if layer.get("round_mode", "CEIL") not in ("CEIL", "FLOOR", 0, 1):
        raise Inapplicable(f"its round_mode is {layer.get('round_mode')}")
    if layer.get("global_pooling"):
        return op.GlobalAveragePool(x) if method == "AVE" else op.ReduceMax(x, axes=[2, 3])
    attrs = {
        "kernel_shape": layer.per_axis("kernel_size", "kernel", 2, None),
        "strides": layer.per_axis("stride", "stride", 2, 1),
        "pads": layer.per_axis("pad", "pad", 2, 0) * 2,
        "ceil_mode": int(layer.get("ceil_mode", True) and layer.get("round_mode") not in ("FLOOR", 1)),
    }
    return op.MaxPool(x, **attrs) if method == "MAX" else op.AveragePool(x, count_include_pad=1, **attrs)


@means("InnerProduct")
def _inner_product(layer: Layer, x: Input) -> object:
    axis = axis_of(layer.get("axis", 1), rank_of(x))
    columns, inner = layer.count("num_output"), product(shape_of(x)[axis:])
    swapped = bool(layer.get("transpose"))
    weights = layer.blob(0, inner, columns) if swapped else layer.blob(0, columns, inner)
    bias = layer.blob(1, columns) if layer.get("bias_term", True) else None
    y = op.Gemm(op.Flatten(x, axis=axis), weights, bias, transB=int(not swapped))
    return y if axis == 1 else op.Reshape(y, [*shape_of(x)[:axis], columns])


@means("BatchNorm")
def _batch_norm(layer: Layer, x: Input) -> object:
    """The third blob is what the other two have been multiplied by."""
    if not layer.get("use_global_stats", True):
        raise Inapplicable("it uses the statistics of the batch")
    shape, count = (_channels(x), *[1] * (rank_of(x) - 2)), layer.blob(2, 1)
    factor = op.Where(op.Equal(count, 0.0), 0.0 * count, op.Reciprocal(count))
    return (x - layer.blob(0, *shape) * factor) / op.Sqrt(layer.blob(1, *shape) * factor + layer.get("eps", 1e-5))


@means("Scale Bias")
def _scale(layer: Layer, x: Input, given: Input | None = None) -> object:
    axis = axis_of(layer.get("axis", 1), rank_of(x))
    count = layer.get("num_axes", 1) if given is None else rank_of(given)
    sizes = shape_of(x)[axis:] if count < 0 else shape_of(x)[axis : axis + count]
    ones = [1] * (rank_of(x) - axis - len(sizes))
    if given is None:
        term = layer.blob(0, *sizes, *ones)
    else:
        term = op.Unsqueeze(given, axes=list(range(count, count + len(ones)))) if ones else given
    if layer.node.type == "Bias":
        return x + term
    return x * term + layer.blob(int(given is None), *sizes, *ones) if layer.get("bias_term") else x * term


@means("Eltwise")
def _eltwise(layer: Layer, *xs: Input) -> object:
    kind = {0: "PROD", 1: "SUM", 2: "MAX"}.get(given := layer.get("operation", "SUM"), given)
    if kind not in ("PROD", "SUM", "MAX"):
        raise Inapplicable(f"its operation is {kind}")
    if kind == "SUM" and layer.get("coeff") is not None:
        factors = np.ravel(layer.get("coeff")).tolist()
        if len(factors) != len(xs):
            raise Mismatch(f"it has {len(factors)} coefficients for {len(xs)} inputs")
        xs = tuple(x * factor for x, factor in zip(xs, factors, strict=True))
    return functools.reduce({"PROD": op.Mul, "SUM": op.Add, "MAX": op.Max}[kind], xs)


@means("Flatten")
def _flatten(layer: Layer, x: Input) -> object:
    first, last = axis_of(layer.get("axis", 1), rank_of(x)), axis_of(layer.get("end_axis", -1), rank_of(x))
    return op.Reshape(x, [*[0] * first, -1, *shape_of(x)[last + 1 :]])


@means("Reshape")
def _reshape(layer: Layer, x: Input) -> object:
    first, count = layer.get("axis", 0), layer.get("num_axes", -1)
    if layer.get("shape") is None:
        raise Mismatch("it needs a shape")
    if first != 0 or count >= 0:
        first = axis_of(first, rank_of(x) + 1)
    return op.Reshape(x, [*[0] * first, *layer.get("shape")[0], *(shape_of(x)[first + count :] if count >= 0 else ())])


@means("Permute")
def _permute(layer: Layer, x: Input) -> object:
    order = np.ravel(layer.get("order", [])).tolist()
    return op.Transpose(x, perm=order + [axis for axis in range(rank_of(x)) if axis not in order])


@means("Slice")
def _slice(layer: Layer, x: Input) -> object:
    axis = layer.get("axis", layer.get("slice_dim", 1))
    if layer.get("slice_point") is None:
        return op.Split(x, num_outputs=len(layer.node.outputs), axis=axis)
    axis = axis_of(axis, rank_of(x))
    return op.Split(
        x, split=np.diff([0, *np.ravel(layer.get("slice_point")), int(shape_of(x)[axis])]).tolist(), axis=axis
    )


@means("Crop")
def _crop(layer: Layer, x: Input, like: Input) -> object:
    axes = list(range(axis_of(layer.get("axis", 2), rank_of(x)), rank_of(x)))
    if rank_of(like) != rank_of(x) or np.size(layer.get("offset", 0)) not in (1, len(axes)):
        raise Mismatch("its inputs and its offsets differ in rank")
    starts = np.broadcast_to(layer.get("offset", 0), len(axes)).tolist()
    return op.Slice(x, starts, [start + shape_of(like)[axis] for start, axis in zip(starts, axes, strict=True)], axes)


@means("LRN")
def _local_response(layer: Layer, x: Input) -> object:
    size, shape = layer.count("local_size", 5), [0, 1, int(_channels(x)), -1]
    # With a Pad of its own, since some releases of onnxruntime miscount a pool's padding.
    half = size // 2
    if layer.get("norm_region") in ("WITHIN_CHANNEL", 1):
        mean, shift = op.AveragePool(op.Pad(x * x, [0, 0, half, half] * 2), kernel_shape=[size] * 2), 1
    else:
        pooled = op.AveragePool(op.Pad(op.Reshape(x * x, shape), [0, 0, half, 0] * 2), kernel_shape=[size, 1])
        mean, shift = op.Reshape(pooled, op.Shape(x)), layer.get("k", 1)
    return x / (mean * layer.get("alpha", 1) + shift) ** layer.get("beta", 0.75)
