"""Writes an ONNX model to disk or to a message, and decides where its weights go."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from gerewrite.dialects import wire
from gerewrite.dialects.files import Span, Writer
from gerewrite.dialects.onnx.tensors import Weights, all_tensors
from gerewrite.dialects.onnx.writer import build_model
from gerewrite.errors import WriteError
from gerewrite.ir.graph import Graph

# Runtimes map large external tensors into memory, which needs them at a page boundary.
_ALIGN, _ALIGN_FROM = 64 << 10, 1 << 20


def to_message(graph: Graph) -> onnx.ModelProto:
    """The model with all its weights in it."""
    model, weights = build_model(graph)
    if weights.blobs or weights.has_external:
        for tensor in all_tensors(model):
            weights.fill(tensor)
    return model


def binary_files(graph: Graph, path: Path) -> dict[Path, Writer]:
    """The files that make up the model at `path`: that one, and before it a weights file if needed."""
    model, weights = build_model(graph)
    files: dict[Path, Writer] = {}
    pieces = [] if weights.has_external else _serialise(model, weights)
    if weights.has_external or sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE:
        files = _move_weights_out(model, weights, path)
        pieces = _serialise(model, weights)
    if sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE:
        raise WriteError("even without its weights, the model is over protobuf's limit of 2 GB")
    return {**files, path: lambda out: wire.write_pieces(pieces, out)}


def _serialise(model: onnx.ModelProto, weights: Weights) -> list[wire.Piece]:
    return wire.splice(model.SerializeToString(), weights.blobs)


def _move_weights_out(model: onnx.ModelProto, weights: Weights, path: Path) -> dict[Path, Writer]:
    """Point the external tensors, and large new ones, into a weights file that belongs to `path`.

    Saving over the input leaves its external tensors where they are: then one rename replaces the
    model, and no failure can part it from its weights.
    """
    origin = weights.files
    in_place = origin is not None and path.parent.resolve() / path.name == origin.folder / origin.model.name
    taken = {source._absolute for source in origin.sources.values()} if origin else set()
    names = (f"{path.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    target = next(p for p in map(path.with_name, names) if Path(os.path.realpath(p)) not in taken)
    placed: dict[object, tuple[int, wire.Piece]] = {}
    end = 0
    for tensor in all_tensors(model):
        external, payload = tensor.data_location == TensorProto.EXTERNAL, weights.payload(tensor)
        if external and payload is None:
            _require_beside(tensor, path)
        if payload is None or (external and in_place):
            continue
        field, piece = payload
        if not external and weights.has_external and isinstance(piece, Span):
            continue
        key, size = piece if isinstance(piece, Span) else id(piece), wire.size_of(piece)
        if key not in placed:
            placed[key] = (-(-end // _ALIGN) * _ALIGN if size >= _ALIGN_FROM else end, piece)
            end = placed[key][0] + size
        tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
        kept = {e.key: e.value for e in tensor.external_data if e.key not in ("checksum", "basepath")}
        del tensor.external_data[:]
        for name, value in {**kept, "location": target.name, "offset": placed[key][0], "length": size}.items():
            tensor.external_data.add(key=name, value=str(value))

    def write(out: BinaryIO) -> None:
        for offset, piece in placed.values():
            wire.write_pieces([bytes(offset - out.tell()), piece], out)

    return {target: write} if placed else {}


def _require_beside(tensor: TensorProto, path: Path) -> None:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    if not (path.parent / location).is_file():
        raise WriteError(
            f"the weights of {tensor.name!r} are in {location!r}, which is not there; "
            "load the model from its path, so that they can be found"
        )
