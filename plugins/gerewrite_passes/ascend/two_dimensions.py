"""Runs 1-D convolutions, and the operators between them, on images of height 1.

atc's importer wraps each 1-D Conv in an Unsqueeze and a Squeeze, and each of those costs a change of device format. So
the gain is in a whole region staying 4-D.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gerewrite import Application, Graph, Node, Trait, Value, as_ints, graph_pass, is_float, is_movable, op
from gerewrite_passes._values import Array, is_own_weight

# The new axis of every tensor in a region, whatever the order of its other three.
_HEIGHT = 2
_CONVOLUTIONS = (op.Conv, op.ConvTranspose)
_BY_CHANNEL = (op.BatchNormalization, op.InstanceNormalization, op.GlobalAveragePool, op.GlobalMaxPool)
_ANY_AXES = (*_CONVOLUTIONS, *_BY_CHANNEL, op.MaxPool, op.AveragePool, op.Concat, op.Split, op.Transpose)
_LAST_AXIS = (op.LayerNormalization, op.RMSNormalization, op.Softmax, op.LogSoftmax)
# What each attribute of a window has for the height.
_WINDOW = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}
Region = dict[Node, Application]


@graph_pass(opt_in=True)
def conv1d_to_conv2d(graph: Graph) -> None:
    """Run 1-D convolutions as 2-D ones of height 1, and keep the region around them 4-D."""
    region = _trimmed(_around_convolutions(graph))
    lifted: dict[Value, Value] = {}

    def lift(value: Value | None) -> Value | Array | None:
        if value is None or not _needs_height(value):
            return value
        if value.const is not None and is_own_weight(value):
            return np.expand_dims(value.const, -2)
        if value not in lifted:
            lifted[value] = op.Unsqueeze(value, axes=[(value.rank or 0) - 1])
        return lifted[value]

    for node, call in region.items():
        results = _in_two_dimensions(call, [lift(value) for value in call.inputs], len(node.outputs))
        lifted.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True))
    for node in reversed(region):
        for value in node.outputs:
            _hand_over(graph, value, lifted[value])
        graph.remove_node(node)
    if region:
        graph.prune()


def _around_convolutions(graph: Graph) -> Region:
    """The 1-D convolutions, and all that is connected to them and could work on images. In running order."""
    stack = [node for kind in _CONVOLUTIONS for node in graph.find(kind)]
    found: dict[Node, Application | None] = {}
    while stack:
        node = stack.pop()
        if node not in found:
            found[node] = _liftable_call(node) if node.graph is graph else None
            stack += _neighbours(node) if found[node] else ()
    return {node: call for node in graph.topological_order() if (call := found.get(node))}


def _liftable_call(node: Node) -> Application | None:
    call = node.portable() if is_movable(node) and not node.is_const and not node.is_input else None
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


def _needs_height(value: Value) -> bool:
    """A vector broadcasts along the last axis, or is a parameter, at either rank."""
    return (value.rank or 0) > 1


def _tensors(node: Node) -> list[Value]:
    """Its operands and results that would need a reshape at the border of a region."""
    values = dict.fromkeys((*node.inputs, *node.outputs))
    return [value for value in values if value is not None and not value.is_const and _needs_height(value)]


def _readers(value: Value) -> Iterator[Node]:
    """A shape can be read at either rank."""
    return (use.node for use in value.uses if not use.node.is_a(op.Shape))


def _neighbours(node: Node) -> list[Node]:
    return [other for value in _tensors(node) for other in (value.producer, *_readers(value)) if other is not None]


def _trimmed(region: Region) -> Region:
    """Leave out each operator without which the border has fewer reshapes."""

    def reshapes_around(node: Node, without: Node | None) -> int:
        ends = ((value.producer, *_readers(value)) for value in _tensors(node))
        return sum(len({end in region and end is not without for end in each}) > 1 for each in ends)

    pending = list(region)
    while pending:
        node = pending.pop()
        is_optional = node in region and region[node].op not in _CONVOLUTIONS
        if is_optional and reshapes_around(node, without=node) < reshapes_around(node, without=None):
            del region[node]
            pending += _neighbours(node)
    # That may have cut off parts which have no convolution.
    kept = {node for node, call in region.items() if call.op in _CONVOLUTIONS}
    pending = list(kept)
    while pending:
        reached = {other for other in _neighbours(pending.pop()) if other in region} - kept
        kept |= reached
        pending += reached
    return {node: call for node, call in region.items() if node in kept}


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


def _hand_over(graph: Graph, value: Value, image: Value) -> None:
    """Have the readers outside the region read the 4-D tensor."""
    for use in value.uses:
        if shape := use.node.portable(op.Shape) if use.node.graph is graph else None:
            axes = [_axis(axis) for axis in range(3)][shape.attrs["start"] : shape.attrs["end"]]
            graph.replace_uses(use.node.outputs[0], op.Gather(op.Shape(image), np.array(axes, np.int64)))
            graph.remove_node(use.node)
    if value.is_read:
        graph.replace_uses(value, op.Squeeze(image, axes=[_HEIGHT]))
