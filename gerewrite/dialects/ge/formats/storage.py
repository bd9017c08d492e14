"""Writes a GE model as `.air` or as text, and decides where its weights go."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gerewrite.dialects.ge.formats import foreign, weights
from gerewrite.dialects.ge.formats.writer import build_model, build_packed_model
from gerewrite.dialects.ge.schema import ModelDef, recast
from gerewrite.errors import GerewriteWarning, WriteError
from gerewrite.files import prototext, raw_names, wire
from gerewrite.files.output_files import OutputFile
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of

# What a dump below level 1 leaves out: of every node, and of a constant.
_FRAMEWORK_ATTRS = ("node_def", "op_def", "func_def")
_WEIGHT_ATTRS = ("value", "location", "length")


def write_binary(graph: Graph, output: OutputFile) -> None:
    """Write an `.air` model."""
    # Unless the names of weights files have to change, the nodes can stay packed.
    is_packed = graph.dialect == "ge" and not getattr(dialect_of(graph), "side_files", None)
    model, blobs = build_packed_model(graph) if is_packed else _message(graph, 1)
    numbers = itertools.count()
    _copy_side_files(graph, model, output, numbers)
    pieces = _serialise(model, blobs)
    if sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE:
        model = recast(model, ModelDef)
        _move_weights_out(model, blobs, output, numbers)
        pieces = _serialise(model, blobs)
    if sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE:
        raise WriteError("even without its weights, the model is over protobuf's limit of 2 GB")
    output.finish(functools.partial(wire.write_pieces, pieces))


def write_text(graph: Graph, output: OutputFile, content: int = 1) -> None:
    """Write `ge_proto` text. `content` is as `DUMP_GE_GRAPH`."""
    model, blobs = _message(graph, content)
    if content == 1:
        _copy_side_files(graph, model, output, itertools.count())
    else:
        for op in _ops(model):
            is_constant = op.type in ("Const", "Constant")
            for key in (*_FRAMEWORK_ATTRS, *_WEIGHT_ATTRS) if is_constant else _FRAMEWORK_ATTRS:
                op.attr.pop(key, None)
    output.finish(lambda out: prototext.write(model, blobs, out))


def write_ge_onnx(graph: Graph, output: OutputFile, content: int = 1) -> None:
    """Write `ge_onnx` text."""
    from gerewrite.dialects.ge.formats import ge_onnx

    model, blobs = _message(graph, content)
    output.finish(lambda out: prototext.write(ge_onnx.encode(model, content, graph.dialect), blobs, out))


def write_json(graph: Graph, output: OutputFile) -> None:
    """Write GE's JSON."""
    from gerewrite.dialects.ge.formats import ge_json

    content, lost = ge_json.encode(_message(graph, 1)[0])
    if lost:
        warnings.warn(f"{output.path}: GE's JSON leaves out {', '.join(lost)}", GerewriteWarning, 2)
    output.finish(lambda out: out.write(content))


WRITERS: dict[str, Callable[[Graph, OutputFile], None]] = {
    "air": write_binary,
    "ge_proto": write_text,
    "ge_onnx": write_ge_onnx,
    "json": write_json,
}


def _message(graph: Graph, content: int) -> tuple[Any, wire.Blobs]:
    return build_model(graph) if graph.dialect == "ge" else foreign.build_model(graph, weights=content == 1)


def _serialise(model: Any, blobs: wire.Blobs) -> list[wire.Piece]:
    return wire.splice(wire.with_raw_names(model.SerializeToString(deterministic=True), ModelDef.DESCRIPTOR), blobs)


def _ops(model: Any) -> Iterator[Any]:
    return (op for graph in model.graph for op in graph.op)


def _copy_side_files(graph: Graph, model: Any, output: OutputFile, numbers: Iterator[int]) -> None:
    """Copy the weights files that the model names, unless they are beside the output already."""
    held = getattr(dialect_of(graph), "side_files", {})
    if not held:
        return
    copies: dict[str, str] = {}
    for op in _ops(model):
        key = weights.location_key(op)
        if key is None:
            continue
        stored = raw_names.decode(op.attr[key].s)
        if stored not in held or output.finds(weights.place_in(output.folder, key, stored), held[stored].source):
            continue
        if stored not in copies:
            copies[stored] = output.add_weights(f".{next(numbers)}.weight", held[stored].copy_to)
        op.attr[key].s = copies[stored].encode()


def _move_weights_out(model: Any, blobs: wire.Blobs, output: OutputFile, numbers: Iterator[int]) -> None:
    """Give each large Const a file of its own, which is the only form that GE reads."""
    for op in _ops(model):
        if op.type in ("Const", "Constant") and "value" in op.attr:
            data = op.attr["value"].t.data
            if (piece := blobs.resolve(data)) is not data:
                name = output.add_weights(f".{next(numbers)}.weight", functools.partial(wire.write_pieces, [piece]))
                op.attr["value"].t.data = b""
                op.attr["location"].s = name.encode()
                op.attr["length"].i = wire.size_of(piece)
