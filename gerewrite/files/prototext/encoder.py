"""From text to a message, by way of the wire format."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

from gerewrite.errors import ReadError
from gerewrite.files import raw_names, wire
from gerewrite.files.prototext import syntax
from gerewrite.files.prototext.syntax import TextError, Tree

# The field that holds, as text, a field or an enum value that the schema lacks.
KEPT_TEXT = 2**29 - 2
_RANGES = {
    Field.TYPE_INT32: range(-(2**31), 2**31), Field.TYPE_ENUM: range(-(2**31), 2**31),
    Field.TYPE_INT64: range(-(2**63), 2**63), Field.TYPE_UINT32: range(2**32), Field.TYPE_UINT64: range(2**64),
}  # fmt: skip
_BOOLS = {"true": 1, "True": 1, "t": 1, "1": 1, "false": 0, "False": 0, "f": 0, "0": 0}
# Longer pieces of text seldom come twice.
_MAX_CACHED = 8192
_OPENING = re.compile(r" *(\w+) \{\n")
_STRING_OPENING = re.compile(r' *(\w+): "')


class _Irregular(Exception):
    """The text is not laid out as protobuf prints it."""


def parse(text: str, message_type: Any, path: Path) -> Any:
    """Read one message."""
    try:
        try:
            data = _Regular().message(text if text.endswith("\n") else text + "\n", message_type.DESCRIPTOR, 0)
        except (_Irregular, TextError):
            data = _encode(syntax.read_tree(text), message_type.DESCRIPTOR)
    except TextError as error:
        raise ReadError(f"{path}: {error.describe(text)}") from None
    return _decoded(data, message_type, path)


def from_tree(tree: Tree, message_type: Any, path: Path) -> Any:
    """The message that a tree stands for."""
    try:
        return _decoded(_encode(tree, message_type.DESCRIPTOR), message_type, path)
    except TextError as error:
        raise ReadError(f"{path}: {error}") from None


def _decoded(data: bytes, message_type: Any, path: Path) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise ReadError(f"{path}: it is over protobuf's limit of 2 GB, or nests too deep") from None


class _Regular:
    """Reads text that is indented as protobuf prints it, so that a message's end is found without reading it.

    A dump repeats the same attributes and descs thousands of times, and each is encoded once.
    """

    def __init__(self) -> None:
        self._known: dict[Any, dict[str, bytes]] = {}

    def message(self, text: str, descriptor: Any, depth: int, start: int = 0, end: int = -1) -> bytes:
        if depth > wire.MAX_DEPTH:
            raise _Irregular
        known = self._known.setdefault(descriptor, {})
        parts = []
        find = text.find
        closer = f"\n{'  ' * depth}}}\n"
        end = len(text) if end < 0 else end
        while start < end:
            line_end = find("\n", start, end) + 1
            stop = line_end
            is_message = text[line_end - 2] == "{" and _OPENING.fullmatch(text, start, line_end)
            if is_message:
                if (close := find(closer, line_end - 1, end)) < 0:
                    raise _Irregular
                stop = close + len(closer)
            key = text[start:stop] if stop - start <= _MAX_CACHED else ""
            if (data := known.get(key)) is None:
                field = descriptor.fields_by_name.get(is_message[1]) if is_message else None
                if field is not None and field.message_type is not None:
                    body = self.message(text, field.message_type, depth + 1, line_end, close + 1)
                    data = wire.header(field.number, wire.LENGTH_DELIMITED, len(body)) + body
                elif key:
                    data = _encode(syntax.read_tree(key), descriptor)
                else:
                    data = _long_field(text, start, stop, descriptor)
                if key:
                    known[key] = data
            parts.append(data)
            start = stop
        return b"".join(parts)


def _long_field(text: str, start: int, stop: int, descriptor: Any) -> bytes:
    """Nearly always a weight, as one line of bytes."""
    opening = _STRING_OPENING.match(text, start)
    field = opening and descriptor.fields_by_name.get(opening[1])
    if opening and field and field.type == Field.TYPE_BYTES and text.startswith('"\n', stop - 2):
        data = syntax.printed_string(text[opening.end() : stop - 2])
        if data:
            return wire.header(field.number, wire.LENGTH_DELIMITED, len(data)) + data
    return _encode(syntax.read_tree(text[start:stop]), descriptor)


def _encode(tree: Tree, descriptor: Any) -> bytes:
    parts = []
    fields = descriptor.fields_by_name
    for entry in tree:
        name, value, position = entry
        field = fields.get(name)
        if field is not None and (field.message_type is None) != isinstance(value, str):
            raise TextError(f"{name} takes {'one value' if field.message_type is None else 'a message'}", position)
        try:
            if field is None:
                data = None
            elif isinstance(value, str):
                data = _scalar(field, value)
            else:
                body = _encode(value, field.message_type)
                data = wire.header(field.number, wire.LENGTH_DELIMITED, len(body)) + body
        except (ValueError, KeyError):
            raise TextError(f"{name} cannot be {str(value).strip()[:40]}: it is not of its type", position) from None
        if data is None:
            kept = "\n".join(syntax.lines_of([entry])).encode(errors="backslashreplace")
            data = wire.header(KEPT_TEXT, wire.LENGTH_DELIMITED, len(kept)) + kept
        parts.append(data)
    return b"".join(parts)


def _scalar(field: Any, text: str) -> bytes | None:
    """None for a name that the field's enum lacks."""
    kind = field.type
    if kind in (Field.TYPE_STRING, Field.TYPE_BYTES):
        data = syntax.unquote(text)
        if kind == Field.TYPE_STRING:
            data = raw_names.decode(data).encode()
        return wire.header(field.number, wire.LENGTH_DELIMITED, len(data)) + data
    if kind in (Field.TYPE_FLOAT, Field.TYPE_DOUBLE):
        number = float(re.sub(r"(?<=[\d.])[fF]$|\s", "", text))
        if kind == Field.TYPE_DOUBLE:
            return wire.varint(field.number << 3 | wire.FIXED_64) + struct.pack("<d", number)
        with np.errstate(over="ignore"):
            return wire.varint(field.number << 3 | wire.FIXED_32) + struct.pack("<f", np.float32(number))
    if kind == Field.TYPE_BOOL:
        return wire.header(field.number, wire.VARINT, _BOOLS[text])
    if kind == Field.TYPE_ENUM and text.isidentifier():
        named = field.enum_type.values_by_name.get(text)
        return None if named is None else wire.header(field.number, wire.VARINT, named.number % 2**64)
    # A leading 0 means octal, as in C.
    whole = int(re.sub(r"^(-?)0(?=\d)", r"\g<1>0o", "".join(text.split())), 0)
    if whole not in _RANGES[kind]:
        raise ValueError
    return wire.header(field.number, wire.VARINT, whole % 2**64)
