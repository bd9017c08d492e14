"""The file formats, and the reader and writer of each. A dialect is imported only when a file needs it."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from gerewrite.dialects.readable import render
from gerewrite.errors import GerewriteWarning, ReadError, SpellingError, UsageError, WriteError, suggest
from gerewrite.files import detection, node_limit, output_files, read_log, wire
from gerewrite.files.reading import Source
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.protocols import Dialect


class Format(NamedTuple):
    """A format that can be written, for graphs of the named dialects."""

    name: str
    suffix: str
    dialects: tuple[str, ...]


FORMATS = (
    Format("onnx", ".onnx", ("onnx",)),
    Format("onnxtxt", ".onnxtxt", ("onnx",)),
    Format("air", ".air", ("ge", "caffe")),
    Format("ge_proto", ".txt", ("ge", "caffe")),
    Format("ge_onnx", ".pbtxt", ("ge", "caffe")),
    Format("json", ".json", ("ge", "caffe")),
    Format("readable", "", ("onnx", "ge", "caffe")),
)
_NOT_WRITTEN = {
    "om": "an .om holds compiled kernels, which only the vendor's atc can build; write .air or .onnx, and give it that",
    **dict.fromkeys(
        ("caffe", "prototxt", "caffemodel"), "Caffe is only read, since GE's and ONNX's operators are no Caffe layers"
    ),
}
# What a format cannot hold of any graph.
_LOSSES = {
    "ge_onnx": "a ge_onnx dump is for viewers: it leaves out model and graph attributes, "
    "dtype attributes and the owners of subgraphs",
    "readable": "a readable dump leaves out types, weights and control edges, and cannot be loaded",
}


def new_dialect(name: str, opset: int | None) -> Dialect:
    """The dialect of a graph that is built from nothing."""
    if name == "onnx":
        from gerewrite.dialects.onnx.reader import blank_dialect

        return blank_dialect(opset)
    if name == "ge":
        from gerewrite.dialects.ge.dialect import GeDialect

        return GeDialect()
    raise UsageError(f"a dialect is 'onnx' or 'ge', not {name!r}")


def read(path: Path, member: str | None = None) -> Graph:
    """Read a file in any format."""
    source = Source(path)
    format, text = detection.detect(source)
    read_log.note(path, read_log.FileUse.MODEL, format)
    node_limit.require_in_text(text, format, path)
    if member is not None and format != "om":
        raise UsageError(f"{path}: only an .om has members")
    if format == "ge_readable":
        raise ReadError(
            f"{path}: a readable dump has no types or weights, so it cannot be loaded; use the ge_proto dump"
        )
    try:
        if format in ("onnx", "onnxtxt", "onnx_json"):
            return _read_onnx(source, format, text)
        if format == "ge_onnx":
            return _read_onnx_prototext(text, path)
        if format == "caffe":
            return _read_caffe(text, path)
        return _read_ge(source, format, text, member)
    except wire.WireError as error:
        raise ReadError(f"{path}: the model is {'cut off' if error.cut_off else 'damaged'}: {error}") from None


def _read_onnx(source: Source, format: str, content: str) -> Graph:
    from gerewrite.dialects.onnx import reader, text

    if format == "onnx":
        return reader.read_binary(source)
    parse = text.read if format == "onnxtxt" else text.read_json
    return parse(content, source.path)


def _read_onnx_prototext(text: str, path: Path) -> Graph:
    """GE's `ge_onnx` dump, or a real ONNX model in the same syntax."""
    import onnx

    from gerewrite.dialects.ge.formats import ge_onnx
    from gerewrite.dialects.onnx import reader
    from gerewrite.files import prototext

    model = prototext.parse(text, onnx.ModelProto, path)
    if ge_onnx.is_dump(model) and model.HasField("graph"):
        return ge_onnx.read(model, path)
    return reader.read_parsed(model, path)


def _read_ge(source: Source, format: str, text: str, member: str | None) -> Graph:
    from gerewrite.dialects.ge import dialect, schema
    from gerewrite.dialects.ge.formats import ge_json, om, reader, torchair
    from gerewrite.files import prototext

    if format == "air":
        return reader.read_binary(source)
    if format == "om":
        return om.read(source, member)
    if format == "torchair_txt":
        return torchair.read_txt(text, source.path)
    if format == "torchair_pbtxt":
        return torchair.read_pbtxt(text, source.path)
    is_json = text[:4096].lstrip().startswith("{")
    model = ge_json.parse(text, source.path) if is_json else prototext.parse(text, schema.ModelDef, source.path)
    return reader.read_model(dialect.GeDialect(model), source.path)


def _read_caffe(text: str, path: Path) -> Graph:
    """Given the weights, it reads the network beside them."""
    from gerewrite.dialects.caffe import reader

    if text:
        return reader.read(text, path)
    if (network := reader.beside(path, ".prototxt")) is None:
        raise ReadError(f"{path}: these are Caffe weights, and their .prototxt is not beside them")
    return reader.read(detection.read_text(network), network, path)


def read_message(message: Any) -> Graph:
    """Read a copy of an `onnx.ModelProto`."""
    from gerewrite.dialects.onnx import reader, tensors

    copy = type(message)()
    copy.CopyFrom(message)
    return reader.read_model(copy, tensors.Weights(), "the ModelProto")


def to_message(graph: Graph) -> Any:
    """The graph as an `onnx.ModelProto`."""
    from gerewrite.dialects.onnx import storage

    return storage.to_message(graph, with_raw_names=True)


def choose(graph: Graph, path: Path, name: str | None) -> Format:
    """The format to write `path` in. Refuses at once what `write` would refuse for the path or the dialect."""
    output_files.check_writable(path, output_files.ANY_FORMAT)
    fitting = [format for format in FORMATS if graph.dialect in format.dialects]
    suffixes = " or ".join(format.suffix for format in fitting if format.suffix)
    if reason := _NOT_WRITTEN.get(name or path.suffix.lower()[1:]):
        raise WriteError(f"{path}: {reason}")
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
            f"{path}: a graph of the {graph.dialect} dialect cannot be saved as {chosen.name}; use {suffixes}, "
            "or `gerewrite convert --dialect`"
        )
    output_files.check_writable(path, chosen.name)
    return chosen


def write(graph: Graph, path: Path, format: Format) -> None:
    """Write a graph, and any weights files that it needs, all or nothing."""
    with output_files.output_to(path, format.name) as output:
        try:
            _write(graph, output, format.name)
        except (WriteError, SpellingError) as error:
            raise WriteError(f"{path}: {error}") from None
    losses = [*getattr(dialect_of(graph), "losses", ()), *filter(None, [_LOSSES.get(format.name)])]
    if graph.dialect == "caffe" and format.name != "readable":
        losses.append("the layers keep Caffe's names, which GE cannot compile; `convert --dialect ge` translates them")
    for loss in losses:
        warnings.warn(f"{path}: {loss}", GerewriteWarning, 2)


def _write(graph: Graph, output: output_files.OutputFile, format: str) -> None:
    if format == "readable":
        output.finish(lambda out: out.write(render(graph).encode() + b"\n"))
    elif format == "onnx":
        from gerewrite.dialects.onnx import storage

        storage.write_binary(graph, output)
    elif format == "onnxtxt":
        from gerewrite.dialects.onnx import text

        output.finish(lambda out: out.write(text.write(graph, output.path)))
    else:
        from gerewrite.dialects.ge.formats import storage as ge

        ge.WRITERS[format](graph, output)
