"""Names that are not UTF-8. A binary file may have any bytes in a name, and protobuf's Python has no `str` for those.

In memory each such byte is U+FDD0, which Unicode reserves for a program's own use, and two hex digits.
"""

from __future__ import annotations

import re

_MARK = "\ufdd0"
_ESCAPED = re.compile(_MARK.encode() + rb"([89a-f][0-9a-f])")
_SURROGATE = re.compile("[\udc80-\udcff]")


def decode(name: bytes) -> str:
    """A name as the IR has it."""
    text = name.decode(errors="surrogateescape")
    return _SURROGATE.sub(lambda match: f"{_MARK}{ord(match[0]) & 0xFF:02x}", text)


def restore(text: bytes) -> bytes:
    """UTF-8 text, with the bytes that its escapes stand for."""
    return _ESCAPED.sub(lambda match: bytes.fromhex(match[1].decode()), text)


def occur_in(text: bytes) -> bool:
    """Whether UTF-8 text has any such name."""
    return bool(_ESCAPED.search(text))
