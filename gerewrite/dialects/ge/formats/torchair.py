"""TorchAir's two dumps. Its export is an ordinary `.air` file.

The `.txt` is one `GraphDef`. The `.pbtxt` imitates a TensorFlow graph for viewers: each attribute and each desc of a
node is a string, which holds protobuf text again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gerewrite.dialects.ge.dialect import GeDialect
from gerewrite.dialects.ge.formats import reader
from gerewrite.dialects.ge.schema import GraphDef, ModelDef
from gerewrite.errors import ReadError
from gerewrite.files import prototext, raw_names
from gerewrite.files.prototext import syntax
from gerewrite.files.prototext.syntax import TextError, Tree
from gerewrite.ir.graph import Graph

# The keys that hold the desc of an input and of an output start so.
_INPUT, _OUTPUT = "[i]", "[o]"


def read_txt(text: str, path: Path) -> Graph:
    """Read the `.txt` dump."""
    graph = prototext.parse(text, GraphDef, path)
    return reader.read_model(GeDialect(ModelDef(name=graph.name, graph=[graph])), path)


def read_pbtxt(text: str, path: Path) -> Graph:
    """Read the `.pbtxt` dump. It has no name for its graph, which gets that of the file."""
    name = raw_names.decode(path.stem.encode(errors="surrogateescape"))
    model = ModelDef(name=name)
    graph = model.graph.add(name=name)
    # A dump repeats the same strings thousands of times, and each is parsed once.
    parse = functools.cache(functools.partial(_parse_nested, path))
    try:
        for node, position in _messages(syntax.read_tree(text), "node"):
            _read_node(node, position, graph.op.add(), parse)
    except TextError as error:
        raise ReadError(f"{path}: {error.describe(text)}") from None
    return reader.read_model(GeDialect(model), path)


def _parse_nested(path: Path, data: bytes, message_type: type) -> Any:
    """The message whose text is within a string."""
    return prototext.from_tree(syntax.read_tree(data.decode(errors="surrogateescape")), message_type, path)


def _read_node(node: Tree, position: int, op: Any, parse: Callable[[bytes, type], Any]) -> None:
    op.name = raw_names.decode(_string(node, "name", position))
    op.type = raw_names.decode(_string(node, "op", position))
    op.input.extend(_edge(raw_names.decode(entry)) for entry in _strings(node, "input"))
    for attr, place in _messages(node, "attr"):
        key = raw_names.decode(_string(attr, "key", place))
        texts = [text for value, _ in _messages(attr, "value") for text in _strings(value, "s")]
        if not texts:
            raise TextError(f"{key!r} is no string, so this is a graph of TensorFlow's and not of TorchAir's", place)
        if key.startswith(_INPUT):
            message = op.input_desc.add()
        elif key.startswith(_OUTPUT):
            message = op.output_desc.add()
        else:
            message = op.attr[key]
        try:
            message.CopyFrom(parse(texts[0], type(message)))
        except (TextError, ReadError):
            raise TextError(f"this string does not hold the text of a {type(message).__name__}", place) from None


def _edge(entry: str) -> str:
    """TensorFlow's notation as GE's: `^a` is a control edge, and a bare `a` its first output."""
    if entry.startswith("^"):
        return f"{entry[1:]}:-1"
    return f"{entry}:0" if entry and ":" not in entry else entry


def _messages(tree: Tree, field: str) -> Iterator[tuple[Tree, int]]:
    """Each message in a field, with its place in the text."""
    for name, value, position in tree:
        if name == field:
            if isinstance(value, str):
                raise TextError(f"{field} takes a message", position)
            yield value, position


def _strings(tree: Tree, field: str) -> Iterator[bytes]:
    for name, value, position in tree:
        if name == field:
            if not isinstance(value, str):
                raise TextError(f"{field} takes a string", position)
            try:
                yield syntax.unquote(value)
            except ValueError as error:
                raise TextError(f"{field} takes a string, but {error}", position) from None


def _string(tree: Tree, field: str, position: int) -> bytes:
    found = next(_strings(tree, field), None)
    if found is None:
        raise TextError(f"this message has no {field}", position)
    return found
