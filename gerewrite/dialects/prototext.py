"""Protobuf's text format, in which GE writes its dumps."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf import text_format

from gerewrite.dialects import wire
from gerewrite.dialects.files import CHUNK, Span
from gerewrite.errors import ReadError

_NAMED = {9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 39: "\\'", 92: "\\\\"}
_ESCAPES = [_NAMED.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in range(256)]
_BRACES = re.compile(r"""[{}]|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|#.*""")


def parse(text: str, message_type: Any, path: Path) -> Any:
    """Read one message."""
    depth = 0
    for match in _BRACES.finditer(text):
        depth += (match[0] == "{") - (match[0] == "}")
        if depth > wire.MAX_DEPTH:
            raise ReadError(f"{path}: its messages are nested more than {wire.MAX_DEPTH} deep")
    if depth > 0:
        raise ReadError(f"{path}: it is cut off at line {text.rstrip().count(chr(10)) + 1}, inside a message")
    try:
        return text_format.Merge(text, message_type())
    except (text_format.ParseError, ValueError) as error:
        cause = re.sub(r"^(\d+):(\d+) : ('.*?': )?", r"line \1, column \2: ", str(error))
        raise ReadError(f"{path}: {cause[:300]}") from None


def write(message: Any, blobs: wire.Blobs, out: BinaryIO) -> None:
    """Print a message, with the bytes that its tokens stand for."""
    for piece in blobs.split(text_format.MessageToString(message, as_utf8=False).encode()):
        if isinstance(piece, bytes):
            out.write(piece)
            continue
        for start in range(0, wire.size_of(piece), CHUNK):
            if isinstance(piece, Span):
                chunk = piece.source.read(piece.offset + start, min(CHUNK, piece.length - start))
            else:
                chunk = bytes(piece[start : start + CHUNK])
            out.write(chunk.decode("latin-1").translate(_ESCAPES).encode())
