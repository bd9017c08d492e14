"""Writes an ONNX model to disk or to a message, and decides where its weights go."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import onnx
from onnx import TensorProto

from gerewrite.dialects.onnx.tensors import Weights, all_tensors, location_of
from gerewrite.dialects.onnx.writer import build_model
from gerewrite.errors import WriteError
from gerewrite.files import raw_names, wire
from gerewrite.files.output_files import OutputFile
from gerewrite.files.reading import Span
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import state_of

# Runtimes map large external tensors into memory, which needs them at a page boundary.
_ALIGN = 64 << 10
_ALIGN_FROM = 1 << 20
# A tensor, the field that its bytes are of, and the bytes.
_Stored: TypeAlias = tuple[TensorProto, Any, wire.Piece]


def to_message(graph: Graph, *, with_raw_names: bool = False) -> onnx.ModelProto:
    """The model with all its weights in it. `with_raw_names` writes names that are not UTF-8 as their file did."""
    model, weights = build_model(graph)
    names = itertools.chain(state_of(graph).value_names, state_of(graph).node_names)
    if with_raw_names and raw_names.occur_in("".join(names).encode(errors="replace")):
        model = onnx.ModelProto.FromString(wire.serialize(model))
    if weights.blobs or weights.has_external:
        for tensor in all_tensors(model):
            weights.fill(tensor)
    return model


def write_binary(graph: Graph, output: OutputFile) -> None:
    """Write an `.onnx` model, with a weights file if it had external data or would be too large."""
    model, weights = build_model(graph)
    pieces = [] if weights.has_external else _serialise(model, weights)
    if weights.has_external or any(map(_is_external, pieces)) or _is_too_large(pieces):
        _move_weights_out(model, weights, output)
        pieces = _serialise(model, weights)
    if _is_too_large(pieces):
        raise WriteError("even without its weights, the model is over protobuf's limit of 2 GB")
    output.finish(functools.partial(wire.write_pieces, pieces))


def _serialise(model: onnx.ModelProto, weights: Weights) -> list[wire.Piece]:
    return wire.splice(wire.serialize(model), weights.blobs)


def _is_external(piece: wire.Piece) -> bool:
    return isinstance(piece, Span) and piece.source.is_external


def _is_too_large(pieces: list[wire.Piece]) -> bool:
    return sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE


def _move_weights_out(model: onnx.ModelProto, weights: Weights, output: OutputFile) -> None:
    """Write the weights file, and point tensors into it."""
    moved = _tensors_to_move(model, weights, output)
    if not moved:
        return
    placed: dict[object, tuple[int, wire.Piece]] = {}
    offsets = []
    end = 0
    for _, _, piece in moved:
        key = piece if isinstance(piece, Span) else id(piece)
        if key not in placed:
            size = wire.size_of(piece)
            start = -(-end // _ALIGN) * _ALIGN if size >= _ALIGN_FROM else end
            placed[key] = (start, piece)
            end = start + size
        offsets.append(placed[key][0])

    def write(out: BinaryIO) -> None:
        for offset, piece in placed.values():
            wire.write_pieces([bytes(offset - out.tell()), piece], out)

    location = output.add_weights(".data", write)
    for (tensor, field, piece), offset in zip(moved, offsets, strict=True):
        tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
        kept = {e.key: e.value for e in tensor.external_data if e.key not in ("checksum", "basepath")}
        del tensor.external_data[:]
        for name, value in {**kept, "location": location, "offset": offset, "length": wire.size_of(piece)}.items():
            tensor.external_data.add(key=name, value=str(value))


def _tensors_to_move(model: onnx.ModelProto, weights: Weights, output: OutputFile) -> list[_Stored]:
    """The external tensors and the large new ones.

    A save over the input leaves external tensors where they are. Large tensors that a model's own file held
    stay in the model, as long as it can hold them.
    """
    in_place = weights.files is not None and weights.files.belong_to(output.path)
    finds = functools.cache(output.finds)
    moved: list[_Stored] = []
    inline: list[_Stored] = []
    supplements: list[_Stored] = []
    for tensor in all_tensors(model):
        is_external = tensor.data_location == TensorProto.EXTERNAL
        payload = weights.payload(tensor)
        if payload is None:
            if is_external:
                _require_beside(tensor, output.path)
            continue
        field, piece = payload
        if not isinstance(piece, Span):
            moved.append((tensor, field, piece))
        elif not piece.source.is_external:
            inline.append((tensor, field, piece))
        elif not (is_external and in_place and finds(location_of(tensor), piece.source)):
            moved.append((tensor, field, piece))
        elif output.is_supplement(location_of(tensor)):
            supplements.append((tensor, field, piece))
    has_external = weights.has_external or any(_is_external(piece) for _, _, piece in moved)
    if not has_external or model.ByteSize() + sum(wire.size_of(piece) for _, _, piece in inline) > wire.MAX_MESSAGE:
        moved += inline
    # The new file takes in what is left of the last one, so that saves do not pile them up.
    return [*moved, *supplements] if moved else []


def _require_beside(tensor: TensorProto, path: Path) -> None:
    location = location_of(tensor)
    if not (path.parent / location).is_file():
        raise WriteError(
            f"the weights of {tensor.name!r} are in {location!r}, which is not there; "
            "load the model from its path, so that they can be found"
        )
