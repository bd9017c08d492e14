"""Writes a GE model as `.air` or as text, and decides where its weights go."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gerewrite.dialects import prototext, wire
from gerewrite.dialects.files import Writer
from gerewrite.dialects.ge import foreign
from gerewrite.dialects.ge.reader import location_key
from gerewrite.dialects.ge.writer import build_model
from gerewrite.errors import GerewriteWarning, WriteError
from gerewrite.ir.graph import Graph


def binary_files(graph: Graph, path: Path) -> dict[Path, Writer]:
    """The files that make up the `.air` model at `path`, which comes last."""
    model, blobs = _message(graph, 1)
    files = _side_files(graph, model, path)
    pieces = wire.splice(model.SerializeToString(deterministic=True), blobs)
    if sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE:
        files |= _move_weights_out(model, blobs, path)
        pieces = wire.splice(model.SerializeToString(deterministic=True), blobs)
    if sum(map(wire.size_of, pieces)) > wire.MAX_MESSAGE:
        raise WriteError("even without its weights, the model is over protobuf's limit of 2 GB")
    return {**files, path: lambda out: wire.write_pieces(pieces, out)}


def text_files(graph: Graph, path: Path, content: int = 1) -> dict[Path, Writer]:
    """The files that make up the `ge_proto` text at `path`, which comes last. `content` is as `DUMP_GE_GRAPH`."""
    model, blobs = _message(graph, content)
    for op in _ops(model) if content > 1 else ():
        for key in (
            "node_def",
            "op_def",
            "func_def",
            *(("value", "location", "length") if op.type in ("Const", "Constant") else ()),
        ):
            op.attr.pop(key, None)
    files = _side_files(graph, model, path) if content == 1 else {}
    return {**files, path: lambda out: prototext.write(model, blobs, out)}


def ge_onnx_files(graph: Graph, path: Path, content: int = 1) -> dict[Path, Writer]:
    """The `ge_onnx` text at `path`."""
    from gerewrite.dialects.ge import ge_onnx

    model, blobs = _message(graph, content)
    return {path: lambda out: prototext.write(ge_onnx.encode(model, content, graph.dialect), blobs, out)}


def json_files(graph: Graph, path: Path) -> dict[Path, Writer]:
    """GE's JSON at `path`."""
    from gerewrite.dialects.ge import ge_json

    content, lost = ge_json.encode(_message(graph, 1)[0])
    if lost:
        warnings.warn(f"{path}: GE's JSON leaves out {', '.join(lost)}", GerewriteWarning, 2)
    return {path: lambda out: out.write(content)}


def _message(graph: Graph, content: int) -> tuple[Any, wire.Blobs]:
    return build_model(graph) if graph.dialect == "ge" else foreign.build_model(graph, weights=content == 1)


def _ops(model: Any) -> Iterator[Any]:
    return (op for graph in model.graph for op in graph.op)


def _side_files(graph: Graph, model: Any, path: Path) -> dict[Path, Writer]:
    """Copy the weights files that the model names, unless they are beside `path` already.

    The copies get names of their own, since another model's files may have the present ones.
    """
    held = getattr(graph._book.dialect, "side_files", {})
    targets: dict[str, Path] = {}
    for op in _ops(model) if held else ():
        key = location_key(op)
        location = op.attr[key].s.decode(errors="replace") if key else ""
        if location in held and Path(os.path.realpath(path.parent / location)) != held[location].source._absolute:
            if location not in targets:
                targets[location] = _weights_path(graph, path, len(targets))
            op.attr[key].s = targets[location].name.encode()
    return {target: held[location].copy_to for location, target in targets.items()}


def _weights_path(graph: Graph | None, path: Path, number: object) -> Path:
    held = {} if graph is None else graph._book.dialect.side_files  # type: ignore[attr-defined]
    taken = {span.source._absolute for span in held.values()}
    names = (f"{path.name}.{number}{'_' * count}.weight" for count in itertools.count())
    return next(each for each in map(path.with_name, names) if Path(os.path.realpath(each)) not in taken)


def _move_weights_out(model: Any, blobs: wire.Blobs, path: Path) -> dict[Path, Writer]:
    """Give each large Const a file of its own, which is the only form that GE reads."""
    files: dict[Path, Writer] = {}
    stamp = os.urandom(3).hex() if path.exists() else "w"
    for op in _ops(model):
        if op.type in ("Const", "Constant") and "value" in op.attr:
            data = op.attr["value"].t.data
            if (piece := blobs.resolve(data)) is not data:
                target = _weights_path(None, path, f"{stamp}{len(files)}")
                files[target] = lambda out, piece=piece: wire.write_pieces([piece], out)  # type: ignore[misc]
                op.attr["value"].t.data = b""
                op.attr["location"].s, op.attr["length"].i = target.name.encode(), wire.size_of(piece)
    return files
