"""The JSON that `atc --mode=1` writes. It is not protobuf's own mapping, and has no weights."""

from __future__ import annotations

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import unknown_fields
from google.protobuf.descriptor import FieldDescriptor as Field

from gerewrite.dialects.ge.schema import ModelDef
from gerewrite.errors import ReadError
from gerewrite.files import prototext, wire
from gerewrite.files.prototext import syntax
from gerewrite.files.prototext.syntax import Tree

# GE leaves these fields out, at every depth.
DROPPED = ("output", "data", "data_offset", "size", "weight_size", "workspace", "workspace_bytes", "bt")


def parse(text: str, path: Path) -> Any:
    """Read a `ModelDef`."""
    try:
        content = json.loads(text, parse_float=_Number, parse_int=_Number, parse_constant=_Number)
        if not isinstance(content, dict) or not isinstance(content.get("graph"), list):
            raise ReadError(f"{path}: it is JSON, but not a GE model or an ONNX model")
        return prototext.from_tree(_tree(content, ModelDef.DESCRIPTOR, 0), ModelDef, path)
    except json.JSONDecodeError as error:
        fault = "it is cut off" if error.pos >= len(text.rstrip()) or "Unterminated" in error.msg else error.msg
        raise ReadError(f"{path}: line {error.lineno}: invalid JSON: {fault}") from None
    except RecursionError:
        raise ReadError(f"{path}: its objects are nested more than {wire.MAX_DEPTH} deep") from None


class _Number(str):
    """A number as the file writes it."""


def _tree(content: dict[str, Any], descriptor: Any, depth: int) -> Tree:
    if depth > wire.MAX_DEPTH:
        raise RecursionError
    tree: Tree = []
    for name, held in content.items():
        if not name.isidentifier():
            continue
        # A field that the schema lacks has no descriptor, and is kept as text.
        field = None if descriptor is None else descriptor.fields_by_name.get(name)
        inner = None if field is None else field.message_type
        is_single = not isinstance(held, list)
        for item in [held] if is_single else held:
            if isinstance(item, dict) or (item is None and inner):
                tree.append((name, _tree(item or {}, inner, depth + 1), 0))
            elif isinstance(item, bool):
                tree.append((name, str(item).lower(), 0))
            elif isinstance(item, str):
                tree.append((name, _spelled(item, field, is_single=is_single), 0))
    return tree


def _spelled(item: str, field: Any, *, is_single: bool) -> str:
    """A JSON string or number as protobuf's text has it. GE puts single floats and enums in quotes."""
    if isinstance(item, _Number) or (item and field and field.type not in (Field.TYPE_STRING, Field.TYPE_BYTES)):
        return item
    data = item.encode(errors="replace")
    if is_single and field and field.type == Field.TYPE_BYTES:
        # Releases differ in whether they escape it.
        with contextlib.suppress(ValueError):
            data = syntax.unescape(item)
    return f'"{syntax.escape(data)}"'


def encode(model: Any) -> tuple[bytes, list[str]]:
    """The text of a `ModelDef`, and what it leaves out."""
    lost: set[str] = set()
    content = _object(model, lost) or {}
    return json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False).encode() + b"\n", sorted(lost)


def _object(message: Any, lost: set[str]) -> dict[str, Any] | None:
    content: dict[str, Any] = {}
    if len(unknown_fields.UnknownFieldSet(message)):
        lost.add("unknown fields")
    for field, held in message.ListFields():
        inner = field.message_type
        if field.name in DROPPED:
            lost.add("weights" if field.name == "data" else f"the field {field.name}")
        elif inner is not None and inner.GetOptions().map_entry:
            value = inner.fields_by_name["value"]
            content[field.name] = [{"key": key, "value": _value(value, held[key], lost)} for key in sorted(held)]
        elif isinstance(held, str | bytes | int | float) or hasattr(held, "DESCRIPTOR"):
            content[field.name] = _value(field, held, lost, is_single=True)
        else:
            content[field.name] = [_value(field, item, lost) for item in held]
    return content or None


def _value(field: Any, item: Any, lost: set[str], *, is_single: bool = False) -> Any:
    if field.message_type is not None:
        return _object(item, lost)
    if field.enum_type is not None:
        named = field.enum_type.values_by_number.get(item)
        return item if named is None else named.name
    if isinstance(item, float):
        text = _float_text(item)
        return text if is_single or not math.isfinite(item) else float(text)
    if isinstance(item, bytes):
        if is_single:
            return syntax.escape(item)
        if (text := item.decode(errors="replace")).encode() != item:
            lost.add("bytes that are not UTF-8")
        return text
    return item


def _float_text(number: float) -> str:
    """GE prints six digits. More are written where those would change the number, and nine always suffice."""
    for digits in (6, 7, 8):
        text = f"{number:.{digits}g}"
        with np.errstate(over="ignore"):
            if float(np.float32(text)) == number:
                return text
    return f"{number:.9g}"
