"""The text format's grammar, without a schema."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from gerewrite.files.wire import MAX_DEPTH

# Each field's name, its value (a scalar as it is written, or a message), and its place in the text.
Tree: TypeAlias = "list[tuple[str, str | Tree, int]]"
_GAP = r"(?:\s++|\#[^\n]*+)*+"
_STRING = r""""(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'"""
_SCALAR = rf"(?:(?:{_STRING}){_GAP})++|(?:-\s*)?[\w.+-]++"
_NAME = r"\w++|\[[\w./]++\]"
_FIELD = re.compile(rf"{_GAP}(?:([}}>])|({_NAME}){_GAP}(?::{_GAP}({_SCALAR})|:?{_GAP}([{{<\[])))(?:{_GAP}[,;])?")
_ITEM = re.compile(rf"{_GAP},?{_GAP}(?:([\]{{<])|({_SCALAR}))(?:(?<=\]){_GAP}[,;])?")
_END = re.compile(_GAP)
_PARTS = re.compile(rf"({_STRING})|\#[^\n]*")
_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_UNUSUAL = re.compile(
    rb"""\\(?:[abfnrtv\\'"]|[0-3][0-7]{2}|[0-7]{1,2}(?![0-7])|x[0-9a-fA-F]{2}|(x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.))""",
    re.S,
)
_NAMED = {9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 39: "\\'", 92: "\\\\"}
# Each byte as a backslash, a quote, "0" for what else may follow a backslash in a printed string, or ".".
_KINDS = bytes(byte if byte in b'\\"' else ord("0" if byte in b"0123nrt'" else ".") for byte in range(256))
_ESCAPES = [_NAMED.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in range(256)]


class TextError(Exception):
    """The text is wrong at `position`."""

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position

    def describe(self, text: str) -> str:
        """The error, with its line."""
        return f"line {text.count(chr(10), 0, self.position) + 1}: {self}"


def read_tree(text: str) -> Tree:
    """Parse a whole text."""
    root: Tree = []
    # For each open message or list: what closes it, the message that it is in, and for a list, its name.
    stack: list[tuple[str, Tree, str]] = []
    fields = root
    position = 0
    while True:
        listed = stack[-1][2] if stack else ""
        match = (_ITEM if listed else _FIELD).match(text, position)
        if match is None:
            break
        position = match.end()
        if listed:
            mark = match[1]
            name = listed
            scalar = match[2]
        else:
            mark = match[1] or match[4]
            name = match[2]
            scalar = match[3]
        if scalar is not None:
            fields.append((name, scalar, match.start(2)))
        elif mark in "}>]":
            if not stack or stack[-1][0] != mark:
                raise TextError(f"this {mark} closes nothing", match.start(1))
            fields = stack.pop()[1]
        elif len(stack) >= MAX_DEPTH:
            raise TextError(f"its messages are nested more than {MAX_DEPTH} deep", position)
        else:
            stack.append((_CLOSERS[mark], fields, name if mark == "[" else ""))
            if mark != "[":
                inner: Tree = []
                fields.append((name, inner, position))
                fields = inner
    gap = _END.match(text, position)
    position = gap.end() if gap else position
    rest = text[position:].rstrip()
    if rest and ("\n" in rest or not stack):
        raise TextError(f"a field cannot start with {rest.partition(chr(10))[0][:40]!r}", position)
    if stack:
        raise TextError("it is cut off here, inside a message", len(text.rstrip()))
    return root


def is_string(scalar: str) -> bool:
    """Whether a scalar is in quotes."""
    return scalar[0] in "\"'"


def unquote(scalar: str) -> bytes:
    """The bytes of one string, or of several in a row. Raises `ValueError` for a bad escape."""
    if not is_string(scalar):
        raise ValueError("it is not in quotes")
    return b"".join(unescape(part[1:-1]) for part in _PARTS.findall(scalar) if part)


def printed_string(text: str) -> bytes | None:
    """The bytes between a string's quotes, if it has only the escapes that protobuf prints; else None.

    A weight has millions of escapes. This takes a few passes in C, where a pattern would stop at each of them.
    """
    data = text.encode(errors="surrogateescape")
    # Without the escaped backslashes, each one that is left starts an escape.
    kinds = np.frombuffer(data.translate(_KINDS).replace(b"\\\\", b"."), np.uint8)
    is_escaped = np.roll(kinds == ord("\\"), 1)
    is_odd = np.where(is_escaped, kinds == ord("."), kinds == ord('"'))
    return None if is_odd.any() or is_escaped[:1].any() else codecs.escape_decode(data)[0]


def unescape(text: str) -> bytes:
    """Undo C's escapes."""
    data = text.encode(errors="surrogateescape")
    if b"\\" not in data:
        return data
    if _has_unusual_escape(data):
        data = _UNUSUAL.sub(_usual, data)
    return codecs.escape_decode(data)[0]


def _has_unusual_escape(data: bytes) -> bool:
    if len(data) < 1 << 16:
        return any(_UNUSUAL.findall(data))
    # Slower, but it makes no list of the millions of escapes in a weight.
    return any(match[1] for match in _UNUSUAL.finditer(data))


def _usual(match: re.Match[bytes]) -> bytes:
    """Python's decoder knows fewer escapes than protobuf."""
    if not (odd := match[1]):
        return match[0]
    if len(odd) == 1 and odd != b"?":
        raise ValueError(f"it has the escape \\{odd.decode(errors='replace')}")
    if odd == b"?":
        meant = odd
    elif odd.startswith(b"x"):
        meant = bytes([int(odd[1:], 16)])
    else:
        meant = chr(int(odd[1:], 16)).encode()
    return escape(meant).encode()


def escape(data: bytes) -> str:
    """Bytes as they stand between quotes."""
    return data.decode("latin-1").translate(_ESCAPES)


def lines_of(tree: Tree, indent: str = "") -> Iterator[str]:
    """A tree as text again."""
    for name, value, _ in tree:
        if isinstance(value, str):
            spelled = " ".join(filter(None, _PARTS.findall(value))) if is_string(value) else "".join(value.split())
            yield f"{indent}{name}: {spelled}"
        else:
            yield f"{indent}{name} {{"
            yield from lines_of(value, f"{indent}  ")
            yield f"{indent}}}"
