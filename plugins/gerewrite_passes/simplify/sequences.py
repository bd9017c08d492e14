"""ONNX's sequences. Where one has a fixed length, its readers can read the tensors themselves."""

from __future__ import annotations

import numpy as np

from gerewrite import Node, Value, as_ints, as_scalar, can_stand_for, decline, node_rule, op, require
from gerewrite_passes._values import Array, Dim

# A longer sequence is left as it is, since each of its tensors may cost a node.
_MAX_LENGTH = 256


@node_rule(op.onnx.SequenceAt, op.onnx.SequenceLength, op.onnx.ConcatFromSequence)
def unpack_sequences(node: Node) -> Value | Array:
    """Read the tensors of a sequence of fixed length directly, so that the sequence need not be built."""
    tensors = _tensors_of(node.in_ports[0].value)
    if node.type == "SequenceLength":
        return np.array(len(tensors), np.int64)
    if node.type == "SequenceAt":
        chosen = tensors[_position(node.inputs[1], len(tensors), last=len(tensors) - 1)]
        return chosen if can_stand_for(chosen, node.outputs[0]) else op.Identity(chosen)
    require(tensors, "the sequence is empty")
    axis, is_stacked = node.attrs["axis"], bool(node.attrs.get("new_axis"))
    require(_can_be_joined(tensors, axis, is_stacked), "the shapes of its tensors do not fit together")
    if is_stacked:
        tensors = [op.Unsqueeze(tensor, axes=[axis]) for tensor in tensors]
    return op.Concat(*tensors, axis=axis)


def _can_be_joined(tensors: list[Value], axis: int, is_stacked: bool) -> bool:
    """Whether nothing known of the tensors rules it out. Inference does not look into a sequence, so nothing has."""
    shapes = [tensor.shape for tensor in tensors if tensor.shape is not None]
    if not shapes:
        return True
    rank = len(shapes[0]) + 1 if is_stacked else len(shapes[0])
    if len(set(map(len, shapes))) > 1 or not -rank <= axis < rank:
        return False
    columns = (dims for index, dims in enumerate(zip(*shapes, strict=True)) if is_stacked or index != axis % rank)
    return all(len({dim for dim in dims if isinstance(dim, int)}) <= 1 for dims in columns)


def _tensors_of(sequence: Value) -> list[Value]:
    """Go back to where a sequence was made, and then replay what has been inserted and erased since."""
    edits: list[Node] = []
    source = sequence.producer
    while source is not None and (source.is_a(op.onnx.SequenceInsert) or source.is_a(op.onnx.SequenceErase)):
        edits.append(source)
        require(len(edits) <= _MAX_LENGTH, "the sequence is edited very often")
        source = source.in_ports[0].value.producer
    tensors = _first_tensors(source)
    for edit in reversed(edits):
        operands, length = [*edit.inputs, None], len(tensors)
        if edit.type == "SequenceInsert":
            tensors.insert(_position(operands[2], length, last=length), edit.in_ports[1].value)
        else:
            del tensors[_position(operands[1], length, last=length - 1)]
    require(len(tensors) <= _MAX_LENGTH, "the sequence is very long")
    return tensors


def _first_tensors(source: Node | None) -> list[Value]:
    if source is not None and (source.is_a(op.onnx.SequenceConstruct) or source.is_a(op.onnx.SequenceEmpty)):
        return [port.value for port in source.in_ports]
    if source is not None and source.is_a(op.onnx.SplitToSequence):
        return _split(source)
    decline("the length of the sequence is not known")


def _position(position: Value | None, length: int, last: int) -> int:
    """An index into a sequence, which is `last` if it is left out."""
    index = last if position is None else as_scalar(position)
    if not isinstance(index, int):
        decline("a position in the sequence is not constant")
    require(-length <= index <= last and last >= 0, "a position is outside the sequence")
    return index


def _split(node: Node) -> list[Value]:
    """The parts of a SplitToSequence, as the outputs of a Split."""
    x, axis = node.in_ports[0].value, node.attrs.get("axis", 0)
    split = node.inputs[1] if len(node.inputs) > 1 else None
    keeps_axis = node.attrs.get("keepdims", 1)
    # The specification ignores `keepdims` beside a `split`. onnxruntime does not.
    require(keeps_axis or split is None, "runtimes differ on keepdims=0 beside sizes")
    require(x.rank is None or -x.rank <= axis < x.rank, "the axis is out of range")
    if split is not None and as_ints(split.elements) is None:
        return _split_at_computed_sizes(x, axis, split)
    sizes = _part_sizes(x, axis, split)
    parts = list(op.Split(x, split=sizes, axis=axis)) if len(sizes) > 1 else [x]
    return parts if keeps_axis else [op.Squeeze(part, axes=[axis]) for part in parts]


def _split_at_computed_sizes(x: Value, axis: int, split: Value) -> list[Value]:
    """`split` is a list of a fixed length, or one size of which the axis is known to be a multiple."""
    require((x.graph.opset or 0) >= 13, "before opset 13 a Split has constant sizes")
    count: Dim | None
    if split.rank == 0:
        size = next(iter(split.elements or ()), None)
        total = x.shape[axis] if x.shape else None
        count = next((each for each in range(1, _MAX_LENGTH + 1) if size is not None and each * size == total), None)
    else:
        count = split.shape[0] if split.shape and split.rank == 1 else None
    if not isinstance(count, int) or not 0 < count <= _MAX_LENGTH:
        decline("the number of parts is not fixed, or is very large")
    if count == 1:
        return [x]
    sizes = split if split.rank else op.Expand(split, [count])
    sizes = sizes if sizes.dtype == np.int64 else op.Cast(sizes, to=np.int64)
    return list(op.onnx.Split(x, sizes, axis=axis, outputs=count))


def _part_sizes(x: Value, axis: int, split: Value | None) -> list[int]:
    """`split` lists the sizes, or is the size of all parts but the last. Without it each part has size 1."""
    numbers = [1] if split is None else as_ints(split.elements)
    if not numbers:
        decline("there are no parts")
    total = x.shape[axis] if x.shape else None
    if split is not None and split.rank != 0:
        adds_up = not isinstance(total, int) or sum(numbers) == total
        require(split.rank == 1 and min(numbers) >= 0 and adds_up, "the sizes of the parts do not add up")
        return numbers
    (size,) = numbers
    if not isinstance(total, int) or total <= 0 or size <= 0:
        decline("the number of parts is not fixed")
    require(total <= size * _MAX_LENGTH, "the sequence is very long")
    return [min(size, total - start) for start in range(0, total, size)]
