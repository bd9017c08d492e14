"""From a message to text, laid out as protobuf prints it."""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from gerewrite.errors import GerewriteWarning, WriteError
from gerewrite.files import wire
from gerewrite.files.prototext.encoder import KEPT_TEXT
from gerewrite.files.prototext.syntax import escape
from gerewrite.files.reading import CHUNK, Span

_MAX_CACHED = 2048


def write(message: Any, blobs: wire.Blobs, out: BinaryIO) -> None:
    """Print a message, with the bytes that its tokens stand for."""
    printer = _Printer()
    try:
        text = printer.message(wire.serialize(message), message.DESCRIPTOR, "")
    except wire.WireError as error:
        raise WriteError(f"the model has a damaged field that text cannot hold: {error}") from None
    if printer.nameless:
        listed = ", ".join(sorted(printer.nameless))
        warnings.warn(
            f"text cannot hold fields whose names are not known, so it leaves out {listed}", GerewriteWarning, 2
        )
    for piece in blobs.split(text.encode()):
        if isinstance(piece, bytes):
            out.write(piece)
            continue
        for start in range(0, wire.size_of(piece), CHUNK):
            if isinstance(piece, Span):
                chunk = piece.source.read(piece.offset + start, min(CHUNK, piece.length - start))
            else:
                chunk = bytes(piece[start : start + CHUNK])
            out.write(escape(chunk).encode())


class _Entry(NamedTuple):
    """A printed field. Protobuf prints fields by their number, and those of a map by their key."""

    number: int
    key: bytes
    text: str


class _Printer:
    def __init__(self) -> None:
        self.nameless: set[str] = set()
        self._known: dict[tuple[Any, str, bytes], _Entry] = {}

    def message(self, data: bytes, descriptor: Any, indent: str) -> str:
        entries = []
        kept = []
        for number, kind, _, start, stop in wire.fields(data, 0, len(data)):
            field = descriptor.fields_by_number.get(number)
            payload = data[start:stop]
            if field is not None and _fits(field, kind):
                key = field, indent, payload
                if (entry := self._known.get(key)) is None:
                    entry = self._field(field, payload, indent)
                    if len(payload) <= _MAX_CACHED:
                        self._known[key] = entry
                entries.append(entry)
            elif number == KEPT_TEXT:
                kept.append(payload.decode(errors="replace"))
            else:
                self.nameless.add(f"field {number} of {descriptor.name}")
        entries.sort(key=lambda entry: (entry.number, entry.key))
        text = "".join([entry.text for entry in entries])
        for lines in kept:
            # An enum value of a newer release gives way to one that an edit has set.
            field = descriptor.fields_by_name.get(lines.partition(":")[0])
            if field is None or not any(entry.number == field.number for entry in entries):
                text += "".join(f"{indent}{line}\n" for line in lines.split("\n"))
        return text

    def _field(self, field: Any, payload: bytes, indent: str) -> _Entry:
        inner = field.message_type
        if inner is None:
            lines = [f"{indent}{field.name}: {each}\n" for each in _scalars(field, payload)]
            return _Entry(field.number, b"", "".join(lines))
        key = _map_key(payload) if inner.GetOptions().map_entry else b""
        body = self.message(payload, inner, f"{indent}  ")
        return _Entry(field.number, key, f"{indent}{field.name} {{\n{body}{indent}}}\n")


def _map_key(entry: bytes) -> bytes:
    for number, _, _, start, stop in wire.fields(entry, 0, len(entry)):
        if number == 1:
            return entry[start:stop]
    return b""


@functools.cache
def _fits(field: Any, kind: int) -> bool:
    """Protobuf keeps a field of the wrong wire type as an unknown one."""
    if field.type in (Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_MESSAGE):
        return kind == wire.LENGTH_DELIMITED
    is_packed_list = kind == wire.LENGTH_DELIMITED and isinstance(field.default_value, list)
    own_kind = {Field.TYPE_FLOAT: wire.FIXED_32, Field.TYPE_DOUBLE: wire.FIXED_64}.get(field.type, wire.VARINT)
    return is_packed_list or kind == own_kind


def _scalars(field: Any, payload: bytes) -> Iterator[str]:
    """One value, or those of a packed list."""
    if field.type in (Field.TYPE_STRING, Field.TYPE_BYTES):
        yield f'"{escape(payload)}"'
    elif field.type == Field.TYPE_FLOAT:
        yield from (str(number).removesuffix(".0") for number in np.frombuffer(payload, "<f4"))
    elif field.type == Field.TYPE_DOUBLE:
        yield from (repr(number) for (number,) in struct.iter_unpack("<d", payload))
    else:
        for number in wire.varints(payload):
            if field.type == Field.TYPE_BOOL:
                yield "true" if number else "false"
                continue
            if number >= 2**63 and field.type != Field.TYPE_UINT64:
                number -= 2**64
            named = field.enum_type and field.enum_type.values_by_number.get(number)
            yield named.name if named else str(number)
