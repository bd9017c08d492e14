"""Other ways to write a Resize, most of whose attributes atc's importer ignores."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gerewrite import Application, Graph, Node, Value, decline, evaluate, node_rule, op, require, require_finite
from gerewrite_passes._values import Array
from gerewrite_passes.lower._rules import cast
from gerewrite_passes.lower._sizes import dtype_of, fixed_size, positions, shape_of, size_value, transposed

# A table has a row for each new element of an axis, and a column for each old one.
_MAX_TABLE = 4096
_CENTRED = ("half_pixel", "pytorch_half_pixel")


def _call_of(node: Node) -> Application:
    call = node.portable(op.Resize)
    if call is None:
        decline("it is no plain Resize", matched=False)
    return call


@node_rule(op.Resize)
def resize_every_axis(node: Node) -> Value:
    """Write a Resize with a scale or a size for every axis, and without the attributes that have no say."""
    call = _call_of(node)
    (x, _, scales, sizes), attrs = call.inputs, call.attrs
    require(attrs["coordinate_transformation_mode"] != "tf_crop_and_resize", "it crops")
    attrs["extrapolation_value"] = None
    if attrs["mode"] != "cubic" and not attrs["antialias"]:
        attrs["exclude_outside"] = None
    if sizes is None:
        attrs["keep_aspect_ratio_policy"] = None
    if axes := attrs.pop("axes"):
        require(attrs["keep_aspect_ratio_policy"] in (None, "stretch"), "it keeps the aspect ratio")
        rank = len(shape_of(x))
        picks = np.arange(rank)
        picks[axes] = rank + np.arange(len(axes))
        if sizes is not None:
            sizes = op.Gather(op.Concat(op.Shape(x), sizes, axis=0), picks)
        elif scales.const is not None:
            scales = np.concatenate([np.ones(rank, np.float32), scales.const])[picks]
        else:
            scales = op.Gather(op.Concat(np.ones(rank, np.float32), scales, axis=0), picks)
    return op.Resize(x, None, scales, sizes, **attrs)


@node_rule(op.Resize)
def nearest_by_gather(node: Node) -> Value:
    """Write a nearest Resize that rounds down, as PyTorch's does, as a Gather along each axis. Sizes may be dynamic."""
    call = _call_of(node)
    x: Value = call.inputs[0]
    (_, _, scales, sizes), attrs = call.inputs, call.attrs
    modes = attrs["coordinate_transformation_mode"], attrs["nearest_mode"]
    are_whole = scales is not None and scales.const is not None and not (scales.const % 1).any()
    # With whole factors, the nearest centre is the element that rounding down picks.
    is_centred = modes[0] in _CENTRED and modes[1].startswith("round")
    rounds_down = attrs["mode"] == "nearest" and (modes == ("asymmetric", "floor") or (are_whole and is_centred))
    require(rounds_down and attrs["keep_aspect_ratio_policy"] == "stretch", "it does not round down", matched=False)
    for place, axis in _changed_axes(call, node.outputs[0]):
        length = cast(size_value(x, axis), np.float32)
        if scales is not None:
            scale = op.Gather(scales, [place])
            count = cast(length * scale, np.int64)
        else:
            count = op.Gather(sizes, [place])
            scale = cast(count, np.float32) / length
        sources = op.Min(op.Floor(cast(positions(count), np.float32) / scale), length - 1)
        x = op.Gather(x, cast(sources, np.int64), axis=axis)
    return x


def _changed_axes(call: Application, result: Value) -> Iterator[tuple[int, int]]:
    """Each axis that may be resized, after its place among the scales or the sizes."""
    x, _, scales, _ = call.inputs
    rank = len(shape_of(x))
    for place, axis in enumerate(call.attrs["axes"] or range(rank)):
        if scales is None:
            stays = shape_of(x)[axis] == shape_of(result)[axis]
        else:
            stays = scales.const is not None and scales.const[place] == 1
        if not stays:
            yield place, axis % rank


@node_rule(op.Resize)
def resize_by_tables(node: Node) -> Value:
    """Write a Resize of fixed sizes as a Gather or a MatMul along each axis that it changes."""
    call = _call_of(node)
    x: Value = call.inputs[0]
    require(call.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize", "it crops")
    require(call.attrs["keep_aspect_ratio_policy"] == "stretch", "it keeps the aspect ratio")
    rank = len(shape_of(x))
    for place, axis in _changed_axes(call, node.outputs[0]):
        weights = _weights_along(call, place, axis, node.outputs[0])
        if call.attrs["mode"] == "nearest":
            x = op.Gather(x, weights.argmax(1), axis=axis)
        else:
            require_finite(x, "a product would spread an infinity along the whole axis")
            last = [*np.delete(range(rank), axis).tolist(), axis]
            x = transposed(transposed(x, last) @ weights.T.astype(dtype_of(x)), np.argsort(last).tolist())
    return x


def _weights_along(call: Application, place: int, axis: int, result: Value) -> Array:
    """What each new element of one axis takes of each old one. A Resize is linear."""
    x, _, scales, _ = call.inputs
    require(scales is None or scales.const is not None, "its scales are not constant")
    size = fixed_size(x, axis)
    require(size <= _MAX_TABLE, f"axis {axis} is longer than {_MAX_TABLE}")
    if scales is None:
        operands = [None, np.array([fixed_size(result, axis), size])]
    else:
        operands = [np.array([scales.const[place], 1], np.float32), None]
    probe = Graph("probe", opset=x.graph.opset)
    identity = probe.add_const(np.eye(size, dtype=np.float32))
    return evaluate([op.Resize(identity, None, *operands, **{**call.attrs, "axes": None})])[0]


RULES = [resize_every_axis, nearest_by_gather, resize_by_tables]
