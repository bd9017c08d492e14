"""Other ways to write the nodes that atc's importer refuses or misreads. The target tries each only at such a node."""

from __future__ import annotations

import functools
import math

import numpy as np

from gerewrite import Application, Context, Graph, Node, Value, decline, is_float, node_rule, op, require, rule
from gerewrite_passes._targets import for_ascend
from gerewrite_passes._values import Attrs, least_of
from gerewrite_passes.lower._rules import cast, widened
from gerewrite_passes.lower._sizes import (
    END,
    Size,
    as_value,
    dtype_of,
    positions,
    product,
    reshaped,
    shape_of,
    size_of,
    sizes_of,
    vector,
)


@node_rule(op.Conv, op.ConvTranspose, op.Transpose, op.Pad, op.MaxPool)
def state_attributes(node: Node) -> tuple[Value, ...] | None:
    """Write a node again, with the attributes that exporters state and without what has no effect."""
    call = node.portable()
    if call is None:
        return None
    if call.op is op.Transpose and call.inputs[0].rank == 0:
        return (call.inputs[0],)
    return call.op(*call.inputs, **call.attrs), *node.outputs[1:]


@rule(lambda x, start, end: op.Shape(x, start=start, end=end))
def slice_whole_shape(x: Value, start: int, end: int | None) -> Value:
    """Write a part of a shape as a Slice of the whole."""
    return op.Slice(op.Shape(x), [start], [END if end is None else end])


@rule(lambda x, w, alpha, **attrs: op.Gemm(x, w, alpha=alpha, **attrs))
def scale_after_gemm(x: Value, w: Value, alpha: float, attrs: Attrs) -> Value:
    """Write the alpha of a Gemm without C as a Mul. Until then, the product may be beyond float16."""
    return cast(op.Gemm(widened(x), widened(w), **attrs) * alpha, dtype_of(x))


@rule(lambda x: op.Clip(x))
def bound_clip(x: Value) -> Value:
    """Give a Clip without bounds those that are its defaults."""
    return op.Clip(x, least_of(x), -least_of(x)) if is_float(x) else x


@rule(lambda x, mode: op.DepthToSpace(x, blocksize=1, mode=mode))
def remove_single_blocks(x: Value) -> Value:
    """Drop a DepthToSpace that moves nothing."""
    return x


@node_rule(op.ArgMax, op.onnx.ArgMin)
def find_first_of_reversed(node: Node) -> Value:
    """Find the last index of an extreme as the first one from the back."""
    require(node.attrs.get("select_last_index") == 1, "it selects the first index", matched=False)
    x, axis = node.in_ports[0].value, node.attrs.get("axis", 0)
    first = getattr(op.onnx, node.type)(_reversed(x, [axis]), axis=axis, keepdims=node.attrs.get("keepdims", 1))
    last: Value = op.Gather(op.Shape(x), axis) - 1 - first
    return last


def _reversed(x: Value, axes: list[int]) -> Value:
    return op.Slice(x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))


@rule(lambda x, indices, batch_dims: op.GatherND(x, indices, batch_dims=batch_dims))
def index_batches(x: Value, indices: Value, batch_dims: int) -> Value:
    """Merge the batch axes of a GatherND, and write the place in them as the first number of each index."""
    sizes, leading = sizes_of(x), sizes_of(indices)[:-1]
    batches, count = product(sizes[:batch_dims]), product(leading)
    # onnxruntime shares the indices out evenly, even where their batch is not that of the data.
    in_each = op.Max(as_value(x, count) / op.Max(as_value(x, batches), 1), 1)
    places = reshaped(positions(count) / in_each, [*leading, 1])
    merged = x if batch_dims == 1 else reshaped(x, [batches, *sizes[batch_dims:]])
    return op.GatherND(merged, op.Concat(places, indices, axis=-1))


@node_rule(op.Pad)
def pad_every_axis(node: Node) -> Value:
    """Give a Pad with axes, whose amounts are computed, an amount for every axis."""
    x, pads, fill, axes = [*node.inputs, None, None][:4]
    if x is None or axes is None or axes.const is None:
        decline("it has no constant axes", matched=False)
    count = len(axes.const)
    # Each other axis picks the 0 that is appended.
    picks = np.full((2, len(shape_of(x))), 2 * count)
    picks[:, axes.const] = np.arange(2 * count).reshape(2, count)
    amounts = op.Gather(op.Concat(pads, np.zeros(1, np.int64), axis=0), picks.ravel())
    return op.Pad(x, amounts, fill, **node.attrs)


@node_rule(op.LogSoftmax)
def flatten_for_log_softmax(node: Node) -> Value:
    """Write out that a LogSoftmax before opset 13 takes all axes from one on as one."""
    require((node.graph.opset or 0) < 13, "it is of a later opset", matched=False)
    x = node.in_ports[0].value
    return reshaped(op.LogSoftmax(op.Flatten(x, axis=node.attrs.get("axis", 1)), axis=1), sizes_of(x))


@node_rule(op.Split)
def list_split_sizes(node: Node) -> tuple[Value, ...]:
    """Give a Split the size of each part in the place of their number."""
    require("num_outputs" in node.attrs, "it has sizes", matched=False)
    x, axis, count = node.in_ports[0].value, node.attrs.get("axis", 0), len(node.outputs)
    size = size_of(x, axis)
    part = _divided(size + (count - 1), count)
    sizes = vector(*[part] * (count - 1), size - part * (count - 1))
    return tuple(op.onnx.Split(x, np.array(sizes) if isinstance(sizes, list) else sizes, axis=axis, outputs=count))


def _divided(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else size / divisor


@node_rule(op.Conv, op.MaxPool, op.AveragePool)
def pad_explicitly(node: Node) -> Value:
    """Write automatic padding as `pads`. Where that depends on a dynamic size, write a Pad or mirror the image."""
    call = node.portable()
    if call is None or not call.attrs["auto_pad"].startswith("SAME") or not call.attrs["kernel_shape"]:
        decline("it has no automatic padding of known size", matched=False)
    x, *weights = call.inputs
    is_lower = call.attrs["auto_pad"] == "SAME_LOWER"
    totals = [_padding(x, axis, call) for axis in range(len(call.attrs["kernel_shape"]))]
    smaller = [_divided(total, 2) for total in totals]
    larger = [total - half for total, half in zip(totals, smaller, strict=True)]
    before, after = (larger, smaller) if is_lower else (smaller, larger)
    attrs = {**call.attrs, "auto_pad": "NOTSET"}
    if all(isinstance(total, int) for total in totals):
        padded: Value = call.op(x, *weights, **{**attrs, "pads": [*before, *after]})
        return padded
    if call.op is op.Conv:
        return op.Conv(op.Pad(x, vector(0, 0, *before, 0, 0, *after)), *weights, **attrs)
    require(is_lower, "its padding depends on a dynamic size")
    spatial = list(range(2, 2 + len(totals)))
    # Where the last window ends before the image does, the mirrored windows would lie elsewhere.
    windows = zip(call.attrs["kernel_shape"], call.attrs["strides"], strict=True)
    require(all(size >= stride for size, stride in windows), "its windows leave gaps")
    return _reversed(call.op(_reversed(x, spatial), **{**attrs, "auto_pad": "SAME_UPPER"}), spatial)


def _padding(x: Value, spatial_axis: int, call: Application) -> Size:
    """How much an axis is padded in all, so that there is a window for each stride that starts within it."""
    kernel, stride = (call.attrs[key][spatial_axis] for key in ("kernel_shape", "strides"))
    size = 1 if stride == 1 else size_of(x, 2 + spatial_axis)
    total: Size = (_divided(size + (stride - 1), stride) - 1) * stride + kernel - size
    return max(total, 0) if isinstance(total, int) else op.Max(total, 0)


@node_rule(op.MaxPool)
def undilate_max_pool(node: Node) -> Value:
    """Write a dilated MaxPool as the maximum of shifted Slices, one axis at a time."""
    call = node.portable(op.MaxPool)
    if call is None or set(call.attrs["dilations"] or [1]) == {1}:
        decline("it is not dilated", matched=False)
    require(not call.attrs["ceil_mode"] and is_float(call.inputs[0]), "it rounds its size up, or pools integers")
    x: Value = call.inputs[0]
    pads, rank = call.attrs["pads"], len(call.attrs["dilations"])
    if any(pads):
        x = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], -math.inf)
    windows = zip(*(call.attrs[key] for key in ("kernel_shape", "dilations", "strides")), strict=True)
    for axis, (size, dilation, stride) in enumerate(windows, 2):
        bounds = ((tap * dilation, (tap + 1 - size) * dilation or END) for tap in range(size))
        x = functools.reduce(op.Max, (op.Slice(x, [start], [end], [axis], [stride]) for start, end in bounds))
    return x


def _for_the_importer(graph: Graph, context: Context) -> None:
    for_ascend(graph, context)
    require(graph.dialect == "onnx", "it needs an ONNX model")


@node_rule(op.ReduceSum, when=_for_the_importer)
def list_summed_axes(node: Node) -> Value:
    """Name the axes of a ReduceSum over all of them, as the prototype of GE's operator advises."""
    is_listed = node.attrs.get("axes") or any(value and value.shape != (0,) for value in node.inputs[1:])
    require(not is_listed, "it names its axes", matched=False)
    call = node.portable(op.ReduceSum)
    if call is None or not call.attrs["axes"]:
        decline("it sums over no axis, or its rank is not known")
    return op.ReduceSum(*call.inputs, **call.attrs)


RULES = [
    state_attributes,
    slice_whole_shape,
    scale_after_gemm,
    bound_clip,
    remove_single_blocks,
    find_first_of_reversed,
    index_batches,
    pad_every_axis,
    flatten_for_log_softmax,
    list_split_sizes,
    pad_explicitly,
    undilate_max_pool,
]
