"""Keeps large tensors out of protobuf.

Reading finds them in the wire format and leaves a short token in the place of each, so that
protobuf parses only the graph. Writing serialises the graph and copies the bytes in for the tokens.
"""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, TypeAlias

from google.protobuf.descriptor import FieldDescriptor as Field

from gerewrite.files import raw_names
from gerewrite.files.reading import Source, Span

# Fields up to this size are left to protobuf.
LARGE = 16 << 10
# Protobuf's own limit on nested messages, which allows about 30 levels of ONNX subgraphs.
MAX_DEPTH = 100
MAX_MESSAGE = 2**31 - 1
# The wire types.
VARINT = 0
FIXED_64 = 1
LENGTH_DELIMITED = 2
_GROUP_START = 3
_GROUP_END = 4
FIXED_32 = 5
# A tag and a length take no more bytes than this.
_MAX_HEADER = 20

_WINDOW = 64 << 10
# A token is ASCII, so that it is also a run of finite floats, and random, so that no file holds one.
_MAGIC = os.urandom(12).hex().encode()
_TOKEN_SIZE = len(_MAGIC) + 8

Piece: TypeAlias = bytes | memoryview | Span


class WireError(Exception):
    """The bytes are not a protobuf message."""

    def __init__(self, message: str, cut_off: bool = False, field: Sequence[tuple[int, int]] = ()) -> None:
        super().__init__(message)
        # The number and wire type of the field that is cut off, if those could be read.
        self.field = field
        self.cut_off = cut_off


class Blobs:
    """The bytes that tokens stand for."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        # The table of the model whose tokens this one knows.
        self.origin = self

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def token(self, piece: Piece) -> bytes:
        """A token for `piece`."""
        self._pieces.append(piece)
        return b"%s%08d" % (_MAGIC, len(self._pieces) - 1)

    def resolve(self, data: bytes) -> Piece:
        """What `data` stands for if it is a token; otherwise `data`."""
        is_token = len(data) == _TOKEN_SIZE and data.startswith(_MAGIC)
        return self._pieces[int(data[len(_MAGIC) :])] if is_token else data

    def split(self, text: bytes) -> list[Piece]:
        """Cut `text` at its tokens, and put in what each stands for."""
        first, *rest = text.split(_MAGIC)
        digits = _TOKEN_SIZE - len(_MAGIC)
        return [first, *(piece for part in rest for piece in (self._pieces[int(part[:digits])], part[digits:]))]

    def copy(self) -> Blobs:
        """A table that a writer may add to."""
        blobs = Blobs()
        blobs._pieces = list(self._pieces)
        blobs.origin = self.origin
        return blobs


def size_of(piece: Piece) -> int:
    """Its length in bytes."""
    return piece.length if isinstance(piece, Span) else len(piece)


def bytes_of(piece: Piece) -> bytes:
    """Its content."""
    return piece.read() if isinstance(piece, Span) else bytes(piece)


def write_pieces(pieces: list[Piece], out: BinaryIO) -> None:
    """Write them in order, holding no more than a chunk of any span."""
    for piece in pieces:
        if isinstance(piece, Span):
            piece.copy_to(out)
        else:
            out.write(piece)


def fields(source: Source | bytes, start: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield (number, wire type, start of field, start of payload, end) for each field of a message."""
    # A file is read through a window, which starts at byte `base`. `at` and `payload` count from there.
    window, base = (source, 0) if isinstance(source, bytes) else (b"", start)
    position = start
    # The groups that are open, each with its number and where it and its payload start. Only unknown fields are such.
    groups: list[tuple[int, int, int]] = []
    while position < end:
        if position + _MAX_HEADER > base + len(window) < end and not isinstance(source, bytes):
            window = source.read(position, min(_WINDOW, end - position))
            base = position
        try:
            # Most tags and lengths are one byte.
            tag, at = window[position - base], position - base + 1
            if tag >= 0x80:
                tag, at = _varint(window, at - 1)
            kind = tag & 7
            payload = at
            if kind == LENGTH_DELIMITED:
                length, payload = (window[at], at + 1) if window[at] < 0x80 else _varint(window, at)
                at = payload + length
            elif kind == VARINT:
                at = _varint(window, at)[1]
            elif kind == FIXED_64:
                at += 8
            elif kind == FIXED_32:
                at += 4
        except IndexError:
            raise WireError(f"it ends in the middle of a field at byte {position:,}", cut_off=True) from None
        ends_no_group = kind == _GROUP_END and (not groups or groups[-1][0] != tag >> 3)
        if tag < 8 or kind > FIXED_32 or ends_no_group:
            raise WireError(f"byte {position:,} does not start a field")
        if base + at > end:
            raise WireError(
                f"a field at byte {position:,} runs to {base + at:,}, past the end at {end:,}", True, [(tag >> 3, kind)]
            )
        if kind == _GROUP_START:
            groups.append((tag >> 3, position, base + at))
            if len(groups) > MAX_DEPTH:
                raise WireError(f"its messages are nested more than {MAX_DEPTH} deep")
        elif kind == _GROUP_END:
            number, head, body = groups.pop()
            if not groups:
                yield number, _GROUP_START, head, body, base + at
        elif not groups:
            yield tag >> 3, kind, position, base + payload, base + at
        position = base + at
    if groups:
        raise WireError(f"it ends in the middle of a field at byte {groups[0][1]:,}", cut_off=True)


def strip(
    span: Span, descriptor: Any, payloads: frozenset[str], blobs: Blobs, visit: Callable[[Any, int, int], None]
) -> bytes:
    """The message in `span`, with a token for each large field whose full name is in `payloads`.

    `visit` gets each field of a large message that has a length, with the start and the end of its payload.
    """
    source = span.source

    def walk(message: Any, start: int, end: int, depth: int) -> bytes:
        if depth > MAX_DEPTH:
            raise WireError(f"its messages are nested more than {MAX_DEPTH} deep")
        parts = []
        copied = start
        # A tensor's payload may come in several parts, which protobuf must join. So there the fields are counted.
        found = list(fields(source, start, end)) if message.name.startswith("Tensor") else None
        declared = dict(message.fields_by_number)
        for number, kind, head, payload, stop in found or fields(source, start, end):
            if kind != LENGTH_DELIMITED or (field := declared.get(number)) is None:
                continue
            visit(field, payload, stop)
            if stop - payload <= LARGE:
                continue
            if field.message_type is not None:
                body = walk(field.message_type, payload, stop, depth + 1)
            elif field.full_name in payloads and sum(other[0] == number for other in found or ()) == 1:
                body = blobs.token(Span(source, payload, stop - payload))
            else:
                continue
            parts += [source.read(copied, head - copied), header(number, kind, len(body)), body]
            copied = stop
        return b"".join([*parts, source.read(copied, end - copied)])

    return walk(descriptor, span.offset, span.offset + span.length, 0)


def splice(data: bytes, blobs: Blobs) -> list[Piece]:
    """The message `data`, with what each token stands for in its place."""
    tokens = []
    position = data.find(_MAGIC)
    while position >= 0:
        tokens.append(position)
        position = data.find(_MAGIC, position + _TOKEN_SIZE)
    view = memoryview(data)

    def walk(start: int, end: int) -> list[Piece]:
        pieces: list[Piece] = []
        copied = start
        index = bisect_left(tokens, start)
        for number, kind, head, payload, stop in fields(data, start, end):
            if index == len(tokens) or tokens[index] >= end:
                break
            if tokens[index] >= stop:
                continue
            body = [blobs.resolve(data[payload:stop])] if tokens[index] == payload else walk(payload, stop)
            pieces += [view[copied:head], header(number, kind, sum(map(size_of, body))), *body]
            copied = stop
            index = bisect_left(tokens, stop)
        return [*pieces, view[copied:end]]

    return walk(0, len(data))


def parse_escaping(data: bytes, message_type: Any) -> Any:
    """Parse a message that has names that are not UTF-8. This walks all its fields in Python, and so is slow."""
    return message_type.FromString(
        _recoded(data, message_type.DESCRIPTOR, lambda name: raw_names.decode(name).encode())
    )


def serialize(message: Any) -> bytes:
    """A message with each name as it was in its file."""
    return with_raw_names(message.SerializeToString(), message.DESCRIPTOR)


def with_raw_names(data: bytes, descriptor: Any) -> bytes:
    """The same for one that is serialised already."""
    return _recoded(data, descriptor, raw_names.restore) if raw_names.occur_in(data) else data


def _recoded(data: bytes, descriptor: Any, recode: Callable[[bytes], bytes], depth: int = 0) -> bytes:
    if depth > MAX_DEPTH:
        raise WireError(f"its messages are nested more than {MAX_DEPTH} deep")
    parts = []
    for number, kind, head, start, end in fields(data, 0, len(data)):
        field = descriptor.fields_by_number.get(number) if kind == LENGTH_DELIMITED else None
        if field is None or field.type not in (Field.TYPE_STRING, Field.TYPE_MESSAGE):
            parts.append(data[head:end])
            continue
        if field.type == Field.TYPE_STRING:
            body = recode(data[start:end])
        else:
            body = _recoded(data[start:end], field.message_type, recode, depth + 1)
        parts += [header(number, kind, len(body)), body]
    return b"".join(parts)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for count in range(1, 10):
        byte = data[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise WireError("a number in it is longer than ten bytes")


def varints(data: bytes) -> Iterator[int]:
    """The numbers of a packed list."""
    position = 0
    while position < len(data):
        try:
            value, position = _varint(data, position)
        except IndexError:
            raise WireError("a list of numbers ends in the middle of one") from None
        yield value


def varint(value: int) -> bytes:
    """A number that is not negative, as the wire format has it."""
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def header(number: int, kind: int, length: int) -> bytes:
    """The start of a field, up to its payload; or for a number, the whole field."""
    return varint(number << 3 | kind) + varint(length)
