"""Runs 1-D convolutions, and the operators between them, on images of height 1.

atc's importer wraps each 1-D Conv in an Unsqueeze and a Squeeze, and each of those costs a change of device format. So
the gain is in a whole region staying 4-D. The rule takes one node at a time, so that each check is small: the node
reads the images behind its operands' Squeezes, and gets a Squeeze of its own, which thus moves on to the region's end.
"""

from __future__ import annotations

import itertools

import numpy as np

from gerewrite import (
    Application,
    Node,
    Trait,
    Value,
    as_ints,
    decline,
    is_float,
    is_replaceable,
    node_rule,
    op,
    require,
    require_finite,
)
from gerewrite_passes._values import Array, is_own_weight, made_by

# The new axis of every tensor in a region, whatever the order of its other three.
_HEIGHT = 2
_CONVOLUTIONS = (op.Conv, op.ConvTranspose)
_BY_CHANNEL = (op.BatchNormalization, op.InstanceNormalization, op.GlobalAveragePool, op.GlobalMaxPool)
_ANY_AXES = (*_CONVOLUTIONS, *_BY_CHANNEL, op.MaxPool, op.AveragePool, op.Concat, op.Split, op.Transpose)
_LAST_AXIS = (op.LayerNormalization, op.RMSNormalization, op.Softmax, op.LogSoftmax)
# What each attribute of a window has for the height.
_WINDOW = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}
# How many operators on a convolution is looked for.
_MAX_AHEAD = 64


@node_rule(opt_in=True, only=is_replaceable)
def conv1d_to_conv2d(node: Node) -> Value | tuple[Value, ...]:
    """Run 1-D convolutions as 2-D ones of height 1, and keep the region around them 4-D."""
    if (shape := node.portable(op.Shape)) and (image := _squeezed(shape.inputs[0])):
        axes = [_axis(axis) for axis in range(3)][shape.attrs["start"] : shape.attrs["end"]]
        return op.Gather(op.Shape(image), np.array(axes, np.int64))
    # A reader may have had its turn before the node that it reads.
    if node.inputs and (image := _squeezed(node.inputs[0])) and _unsqueezed(node.in_ports[0].value) in node.outputs:
        return image
    call = _liftable_call(node)
    if call is None:
        decline("it is not one-dimensional", matched=any(map(node.is_a, _CONVOLUTIONS)))
    require(call.op in _CONVOLUTIONS or _is_worth_it(node), "it is not among 1-D convolutions", matched=False)
    if call.op is op.MaxPool:
        require_finite(call.inputs[0], "onnxruntime's 1-D and 2-D kernels differ on a window of only -inf")
    operands = {value: _lifted(value) for value in dict.fromkeys(call.inputs)}
    results = _in_two_dimensions(call, [operands[value] for value in call.inputs], len(node.outputs))
    return tuple(op.Squeeze(each, axes=[_HEIGHT]) for each in (results if isinstance(results, tuple) else [results]))


def _liftable_call(node: Node) -> Application | None:
    call = node.portable() if node.outputs and node.outputs[0].rank == 3 and node.in_ports else None
    if call is None or call.op.domain or not all(value.rank == 3 and is_float(value) for value in node.outputs):
        return None
    if any(value is not None and value.rank is None for value in call.inputs):
        return None
    if call.op in _LAST_AXIS:
        is_liftable = call.attrs["axis"] in (2, -1) and len(node.outputs) == 1
    elif call.op is op.Slice:
        is_liftable = call.inputs[3] is not None and as_ints(call.inputs[3].elements) is not None
    elif call.op is op.Pad:
        is_liftable = call.inputs[1].shape == (6,)
    elif Trait.REDUCES in call.op.traits and "axes" in call.attrs:
        is_liftable = bool(call.attrs["axes"])
    else:
        is_liftable = call.op.elementwise or call.op in _ANY_AXES
    return call if is_liftable and (len(node.outputs) == 1 or call.op is op.Split) else None


def _is_worth_it(node: Node) -> bool:
    """Whether it lies before a convolution of the region, or else leaves no more reshapes than there are."""
    tensors = [value for value in dict.fromkeys(node.inputs) if value and not value.is_const and _needs_height(value)]
    images = [value for value in tensors if _squeezed(value) or _unsqueezed(value)]
    saved = sum(_readers(value) == [node] for value in images if _squeezed(value))
    if saved >= len(tensors) - len(images) + len(node.outputs):
        return True
    # A region may start at a node that takes one Unsqueeze, unless its result would need a Squeeze as well.
    may_start = len(tensors) == 1 and all(_liftable_call(each) for value in node.outputs for each in _readers(value))
    return bool(images or may_start) and _leads_to_convolution(node)


def _leads_to_convolution(node: Node) -> bool:
    ahead = [node]
    for each in itertools.islice(ahead, _MAX_AHEAD):
        for reader in (reader for value in each.outputs for reader in _readers(value) if reader not in ahead):
            call = _liftable_call(reader)
            if (call is not None and call.op in _CONVOLUTIONS) or (_is_ours(reader) and reader.is_a(op.Unsqueeze)):
                return True
            ahead += [reader] if call else []
    return False


def _readers(value: Value) -> list[Node]:
    """A shape can be read at either rank."""
    return list({use.node: None for use in value.uses if not use.node.is_a(op.Shape)})


def _needs_height(value: Value) -> bool:
    """A vector broadcasts along the last axis, or is a parameter, at either rank."""
    return (value.rank or 0) > 1


def _is_ours(node: Node | None) -> bool:
    return node is not None and node.origin is not None and "conv1d_to_conv2d" in node.origin.passes


def _squeezed(value: Value | None) -> Value | None:
    """The image of which this rule has made the value."""
    call = made_by(value, op.Squeeze) if value is not None and _is_ours(value.producer) else None
    return call.inputs[0] if call and call.attrs["axes"] == [_HEIGHT] and call.inputs[0].rank == 4 else None


def _unsqueezed(value: Value) -> Value | None:
    """The image that this rule has made of the value."""
    for node in (use.node for use in value.uses if _is_ours(use.node) and use.node.graph is value.graph):
        if (call := node.portable(op.Unsqueeze)) and call.attrs["axes"] == [(value.rank or 0) - 1]:
            return node.outputs[0]
    return None


def _lifted(value: Value | None) -> Value | Array | None:
    if value is None or not _needs_height(value):
        return value
    if value.const is not None and is_own_weight(value):
        return np.expand_dims(value.const, -2)
    return _squeezed(value) or _unsqueezed(value) or op.Unsqueeze(value, axes=[(value.rank or 0) - 1])


def _axis(axis: int) -> int:
    """Where an axis of three is among the four."""
    return (0, 1, 3)[axis]


def _in_two_dimensions(call: Application, operands: list[Value | Array | None], outputs: int) -> Value | tuple[Value]:
    attrs = dict(call.attrs)
    attrs |= {key: [height, attrs[key][-1]] for key, height in _WINDOW.items() if attrs.get(key)}
    if pads := attrs.get("pads"):
        attrs["pads"] = [0, pads[0], 0, pads[1]]
    if "axis" in attrs:
        attrs["axis"] = _axis(attrs["axis"])
    if "axes" in attrs:
        attrs["axes"] = [_axis(axis) for axis in attrs["axes"]]
    if "perm" in attrs:
        attrs["perm"] = np.insert([_axis(axis) for axis in attrs["perm"]], _HEIGHT, _HEIGHT).tolist()
    if call.op is op.Slice:
        axes = call.inputs[3]
        operands[3] = np.array([_axis(axis) for axis in as_ints(axes.elements) or ()], axes.dtype)
    elif call.op is op.Pad and (amounts := call.inputs[1].const) is not None:
        operands[1] = np.insert(amounts, [_HEIGHT, 3 + _HEIGHT], 0)
    elif call.op is op.Pad:
        # The index 6 picks the 0 that is appended.
        operands[1] = op.Gather(op.Concat(call.inputs[1], np.zeros(1, np.int64), axis=0), [0, 1, 6, 2, 3, 4, 6, 5])
    elif call.op is op.Split:
        attrs["outputs"] = outputs
    results: Value | tuple[Value] = call.op(*operands, **attrs)
    return results
