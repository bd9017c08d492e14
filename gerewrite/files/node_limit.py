"""Refuses a model with more nodes than a laptop can hold, before it is parsed."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Any

from gerewrite.errors import ReadError
from gerewrite.files import wire
from gerewrite.files.reading import Source

MAX_NODES = 500_000
# This much of a file can be parsed whatever it holds. The readers then count exactly.
_HARMLESS_BYTES = 4 << 20
# The fields of which each entry becomes a node of the IR, and the messages that may have such fields in them.
_NOUNS = {
    "onnx.GraphProto.node": "nodes",
    "onnx.FunctionProto.node": "nodes",
    "onnx.GraphProto.initializer": "initializers",
    "onnx.GraphProto.input": "inputs",
    "ge.proto.GraphDef.op": "nodes",
}
_HOLDERS = {"GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "GraphDef"}
# What each node has once, in each text format.
_IN_TEXT = {
    "onnxtxt": r"= *+[A-Za-z][\w.]*+ *+[<(]",
    "onnx_json": r'"op_?[tT]ype" *:',
    "ge_onnx": r"node \{",
    "ge_proto": r"op \{",
    "json": r'"type" *:',
    "torchair_txt": r"op \{",
    "torchair_pbtxt": r"node \{",
    "caffe": r"layers? \{",
}


def require(count: int, where: object, noun: str = "nodes") -> None:
    """Refuse a count above the limit."""
    if count > MAX_NODES:
        raise ReadError(f"{where}: it has at least {count:,} {noun}, and the limit is {MAX_NODES:,}")


def require_in_text(text: str, format: str, where: object) -> None:
    """Count the nodes of a long text."""
    if len(text) > _HARMLESS_BYTES and format in _IN_TEXT:
        require(sum(1 for _ in re.finditer(_IN_TEXT[format], text)), where)


class Census:
    """Counts the nodes of a binary file, as `wire.strip` passes its fields."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._counts = Counter[str]()
        self._bytes = 0

    def __call__(self, field: Any, start: int, end: int) -> None:
        is_holder = self._count(field)
        # `strip` goes into large fields itself. To go into the small ones takes time, so that is put off.
        if is_holder and end - start <= wire.LARGE:
            self._bytes += end - start
            if self._bytes > _HARMLESS_BYTES:
                self._count_within(self._source.read(start, end - start), field.message_type)

    def _count(self, field: Any) -> bool:
        """Returns whether there may be more to count within the field."""
        noun, is_holder = _kind_of(field)
        if noun:
            count = self._counts[noun] = self._counts[noun] + 1
            if count > MAX_NODES:
                require(count, self._source.path, noun)
        return is_holder

    def _count_within(self, data: bytes, descriptor: Any) -> None:
        stack = [(descriptor, 0, len(data))]
        while stack:
            message, start, end = stack.pop()
            for number, kind, _, payload, stop in wire.fields(data, start, end):
                field = message.fields_by_number.get(number)
                if kind == wire.LENGTH_DELIMITED and field is not None and self._count(field):
                    stack.append((field.message_type, payload, stop))


@functools.cache
def _kind_of(field: Any) -> tuple[str | None, bool]:
    """What a field's entries count as, and whether they are holders. A descriptor is slow to ask."""
    return _NOUNS.get(field.full_name), field.message_type is not None and field.message_type.name in _HOLDERS
