"""The file formats, and the reader and writer of each. A dialect is imported only when a file needs it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from gerewrite.dialects import detection, files, wire
from gerewrite.dialects.files import Source, Writer
from gerewrite.dialects.readable import render
from gerewrite.errors import ReadError, SpellingError, UsageError, WriteError, suggest
from gerewrite.ir.graph import Graph
from gerewrite.ir.protocols import Dialect


class Format(NamedTuple):
    """A format that can be written, for graphs of the named dialects."""

    name: str
    suffix: str
    dialects: tuple[str, ...]


FORMATS = (
    Format("onnx", ".onnx", ("onnx",)),
    Format("onnxtxt", ".onnxtxt", ("onnx",)),
    Format("air", ".air", ("ge",)),
    Format("ge_proto", ".txt", ("ge",)),
    Format("ge_onnx", ".pbtxt", ("ge",)),
    Format("readable", "", ("onnx", "ge")),
)


def new_dialect(name: str, opset: int | None) -> Dialect:
    """The dialect of a graph that is built from nothing."""
    if name == "onnx":
        from gerewrite.dialects.onnx.dialect import OnnxDialect

        return OnnxDialect.blank(opset)
    if name == "ge":
        from gerewrite.dialects.ge.dialect import GeDialect

        return GeDialect()
    raise UsageError(f"a dialect is 'onnx' or 'ge', not {name!r}")


def read(path: Path) -> Graph:
    """Read a file in any format."""
    source = Source(path)
    format, text = detection.detect(source)
    if format == "ge_readable":
        raise ReadError(
            f"{path}: a readable dump has no types or weights, so it cannot be loaded; use the ge_proto dump"
        )
    try:
        return _read_onnx(format, source, text) if format.startswith("onnx") else _read_ge(format, source, text)
    except wire.WireError as error:
        raise ReadError(f"{path}: the model is {'cut off' if error.cut_off else 'damaged'}: {error}") from None


def _read_onnx(format: str, source: Source, content: str) -> Graph:
    from gerewrite.dialects.onnx import reader, text

    return reader.read_binary(source) if format == "onnx" else text.read(content, source.path)


def _read_ge(format: str, source: Source, text: str) -> Graph:
    from gerewrite.dialects import prototext
    from gerewrite.dialects.ge import dialect, reader, schema

    if format == "air":
        return reader.read_binary(source)
    return reader.read_model(dialect.GeDialect(prototext.parse(text, schema.ModelDef, source.path)), source.path)


def read_message(message: Any) -> Graph:
    """Read a copy of an `onnx.ModelProto`."""
    from gerewrite.dialects.onnx import reader, tensors

    copy = type(message)()
    copy.CopyFrom(message)
    return reader.read_model(copy, tensors.Weights(), "the ModelProto")


def to_message(graph: Graph) -> Any:
    """The graph as an `onnx.ModelProto`."""
    from gerewrite.dialects.onnx import storage

    return storage.to_message(graph)


def choose(graph: Graph, path: Path, name: str | None) -> Format:
    """The format to write `path` in. Refuses at once what `write` would refuse for the path or the dialect."""
    files.check_writable(path)
    fitting = [format for format in FORMATS if graph.dialect in format.dialects]
    suffixes = " or ".join(format.suffix for format in fitting if format.suffix)
    if name is not None:
        chosen = next((format for format in FORMATS if name in (format.name, format.suffix[1:])), None)
        if chosen is None:
            names = [format.name for format in FORMATS]
            raise UsageError(f"{name!r} is not one of the formats {', '.join(names)}{suggest(name, names)}")
    else:
        chosen = next((format for format in FORMATS if format.suffix and format.suffix == path.suffix.lower()), None)
        if chosen is None:
            raise WriteError(
                f"{path}: the suffix {path.suffix!r} names no format to write; use {suffixes}, or name a format"
            )
    if chosen not in fitting:
        raise WriteError(
            f"{path}: a graph of the {graph.dialect} dialect cannot be saved as {chosen.name}; use {suffixes}"
        )
    return chosen


def write(graph: Graph, path: Path, format: Format) -> None:
    """Write a graph, and any weights files that it needs, all or nothing."""
    try:
        staged = _files(graph, path, format.name)
    except (WriteError, SpellingError) as error:
        raise WriteError(f"{path}: {error}") from None
    files.write_files(staged)


def _files(graph: Graph, path: Path, format: str) -> dict[Path, Writer]:
    if format in ("air", "ge_proto", "ge_onnx"):
        from gerewrite.dialects.ge import storage as ge

        writers: dict[str, Any] = {"air": ge.binary_files, "ge_proto": ge.text_files, "ge_onnx": ge.ge_onnx_files}
        return dict(writers[format](graph, path))
    if format == "readable":
        content = render(graph).encode() + b"\n"
    else:
        from gerewrite.dialects.onnx import storage, text

        if format == "onnx":
            return storage.binary_files(graph, path)
        content = text.write(graph, path)
    return {path: lambda out: out.write(content)}
