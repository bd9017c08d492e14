"""An input on which a rewrite fails, for a person: in words, and as files to replay."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping

import numpy as np
import onnx

from gerewrite.errors import printable
from gerewrite.ir.dims import format_shape
from gerewrite.ir.internals import facts_of
from gerewrite.ir.value import Value
from gerewrite.verify.runtime.mapped import Feed, in_memory
from gerewrite.verify.verdict import Verdict

BEFORE, AFTER, INPUTS = "before.onnx", "after.onnx", "inputs.npz"
_SHOWN = 4


def with_named_input(verdict: Verdict) -> Verdict:
    """The verdict, with its sample told by the names of the sizes and of the region's inputs."""
    if verdict.reason is None or verdict.draw is None:
        return verdict
    parts = [verdict.reason]
    sizes = sorted(f"{name}={size}" for name, size in verdict.sizes.items() if not name.is_unknown)
    if sizes:
        parts.append(f"at {', '.join(sizes)}")
    free = {number: leaf for number, leaf in enumerate(verdict.leaves) if not leaf.is_const and not facts_of(leaf).data}
    shapes = [format_shape(verdict.inputs[number].shape) for number in free]
    if shapes:
        parts.append(f"on {verdict.draw.kind.name} inputs of shape {', '.join(shapes[:_SHOWN])}")
    elements = _telling_elements(verdict, free)
    if elements:
        parts.append(f"where {' and '.join(elements[:_SHOWN])}")
    return verdict.but(different=printable(", ".join(parts)))


def _telling_elements(verdict: Verdict, free: Mapping[int, Value]) -> list[str]:
    """The elements that the solver chose; or else those at the worst result's place, if all inputs have its shape."""
    assert verdict.draw is not None
    places = {(each.leaf, each.place): None for each in verdict.draw.pinned if each.leaf in free}
    gap = verdict.gaps[0] if verdict.gaps else None
    if not places and gap is not None and gap.element is not None:
        shape = verdict.results[0][gap.output].shape
        shapes = {number: verdict.inputs[number].shape for number in free}
        if all(each in (shape, ()) for each in shapes.values()):
            places = {(number, gap.element[: len(each)]): None for number, each in shapes.items()}
    told = []
    for number, index in places:
        array = in_memory(verdict.inputs[number])
        if all(0 <= place < size for place, size in zip(index, array.shape, strict=True)):
            subscript = format_shape(index) if index else ""
            told.append(f"{free[number].name}{subscript} = {array[index]!s}")
    return told


def replay_files(verdict: Verdict, names: Mapping[int, str]) -> dict[str, bytes]:
    """The two sides as ONNX models, and the sample, by file name. `names` has the inputs that are no constants."""
    if verdict.sides is None:
        return {}
    taken = {name for side in verdict.sides for node in side.model.graph.node for name in node.output}
    free = {}
    for number, name in names.items():
        while name in taken or name.startswith("leaf") or not name:
            name = f"_{name}"
        taken.add(name)
        free[f"leaf{number}"] = name
    feeds = {f"leaf{number}": feed for number, feed in verdict.inputs.items()}
    files = {}
    for file, side, results in zip((BEFORE, AFTER), verdict.sides, verdict.results, strict=True):
        held = {name: array for name, tensor in side.held.items() if (array := tensor.array()) is not None}
        model = _standing_alone(side.model, {**feeds, **held}, free)
        for index, (info, value) in enumerate(zip(model.graph.output, side.graph.outputs, strict=True)):
            dtype = results[index].dtype if results else value.dtype
            rank = results[index].ndim if results else value.rank
            code = 0 if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, None if rank is None else [None] * rank))
        files[file] = model.SerializeToString()
    files[INPUTS] = as_npz({name: feeds[leaf] for leaf, name in free.items() if leaf in feeds})
    return files


def _standing_alone(exported: onnx.ModelProto, feeds: Mapping[str, Feed], free: Mapping[str, str]) -> onnx.ModelProto:
    """An exported model with its constants in it, and with the same inputs and outputs as the other side has."""
    model = onnx.ModelProto()
    model.CopyFrom(exported)
    graph = model.graph
    read = [info.name for info in graph.input]
    del graph.input[:]
    graph.initializer.extend(onnx.numpy_helper.from_array(in_memory(feeds[n]), n) for n in read if n not in free)
    nodes = []
    for leaf, name in free.items():
        if leaf in feeds:
            code = onnx.helper.np_dtype_to_tensor_dtype(feeds[leaf].dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, feeds[leaf].shape))
            if leaf in read:
                nodes.append(onnx.helper.make_node("Identity", [name], [leaf]))
    nodes += graph.node
    for index, info in enumerate(graph.output):
        nodes.append(onnx.helper.make_node("Identity", [info.name], [f"result{index}"]))
        info.name = f"result{index}"
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def as_npz(arrays: Mapping[str, Feed]) -> bytes:
    """`np.savez` takes its names as keywords, and so not every name."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, feed in arrays.items():
            array = in_memory(feed)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(str) if array.dtype == object else array)
    return buffer.getvalue()
