"""Other ways to write a Resize, most of whose attributes atc's importer ignores."""

from __future__ import annotations

import numpy as np

from gerewrite import Application, Graph, Node, Value, decline, evaluate, node_rule, op, require, require_finite
from gerewrite_passes._values import Array
from gerewrite_passes.lower._sizes import dtype_of, fixed_size, positions, shape_of, size_of, transposed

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
def repeat_by_gather(node: Node) -> Value:
    """Write a nearest Resize by whole factors, of any sizes, as a Gather along each axis."""
    call = _call_of(node)
    (x, _, scales, _), attrs = call.inputs, call.attrs
    modes = attrs["coordinate_transformation_mode"], attrs["nearest_mode"]
    repeats = modes == ("asymmetric", "floor") or (modes[0] in _CENTRED and modes[1].startswith("round"))
    factors = None if scales is None else scales.const
    if attrs["mode"] != "nearest" or not repeats or factors is None or (factors % 1).any():
        decline("it does not repeat each element a fixed number of times", matched=False)
    for axis, factor in zip(attrs["axes"] or range(len(factors)), map(int, factors), strict=True):
        if factor != 1:
            x = op.Gather(x, positions(size_of(x, axis) * factor) / factor, axis=axis)
    result: Value = x
    return result


@node_rule(op.Resize)
def resize_by_tables(node: Node) -> Value:
    """Write a Resize of fixed sizes as a Gather or a MatMul along each axis that it changes."""
    call = _call_of(node)
    x: Value = call.inputs[0]
    require(call.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize", "it crops")
    require(call.attrs["keep_aspect_ratio_policy"] == "stretch", "it keeps the aspect ratio")
    rank = len(shape_of(x))
    for place, axis in enumerate(call.attrs["axes"] or range(rank)):
        if (weights := _weights_along(call, place, axis % rank, node.outputs[0])) is None:
            continue
        if call.attrs["mode"] == "nearest":
            x = op.Gather(x, weights.argmax(1), axis=axis)
        else:
            require_finite(x, "a product would spread an infinity along the whole axis")
            last = [*np.delete(range(rank), axis).tolist(), axis % rank]
            x = transposed(transposed(x, last) @ weights.T.astype(dtype_of(x)), np.argsort(last).tolist())
    return x


def _weights_along(call: Application, place: int, axis: int, result: Value) -> Array | None:
    """What each new element of one axis takes of each old one; None if the axis stays. A Resize is linear."""
    x, _, scales, _ = call.inputs
    require(scales is None or scales.const is not None, "its scales are not constant")
    if (shape_of(x)[axis] == shape_of(result)[axis]) if scales is None else scales.const[place] == 1:
        return None
    size = fixed_size(x, axis)
    if scales is None:
        operands = [None, np.array([fixed_size(result, axis), size])]
    else:
        operands = [np.array([scales.const[place], 1], np.float32), None]
    probe = Graph("probe", opset=x.graph.opset)
    identity = probe.add_const(np.eye(size, dtype=np.float32))
    return evaluate([op.Resize(identity, None, *operands, **{**call.attrs, "axes": None})])[0]


RULES = [resize_every_axis, repeat_by_gather, resize_by_tables]
