"""Reads the JSON from which msopgen generates the project of a custom operator."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from gerewrite.dialects.ge.prototypes.catalog import Default, Prototype
from gerewrite.dialects.ge.prototypes.prototype_attributes import UnreadableError, as_kind, kind_named, parse_default
from gerewrite.errors import GerewriteWarning, ReadError
from gerewrite.ops.portable import Port

Entry = Mapping[str, object]


def is_msopgen(text: str) -> bool:
    """Tells these files from other JSON. The test cases of an operator have the same keys, and a `case_name`."""
    has_ports = '"input_desc"' in text or '"output_desc"' in text
    return '"op"' in text and has_ports and '"case_name"' not in text


def read(text: str, path: Path) -> Iterator[tuple[str, Prototype | None]]:
    """Each object's operator and prototype. For one that cannot be read there is a warning, and None."""
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ReadError(f"{path}: line {error.lineno}: invalid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise ReadError(f"{path}: invalid JSON: it nests too deep, or a number is too long") from None
    entries = content if isinstance(content, list) else [content]
    if not any(isinstance(entry, dict) and "op" in entry for entry in entries):
        return
    for number, entry in enumerate(entries, 1):
        name = f"entry {number}"
        try:
            name = _name(entry, "op")
            prototype = _prototype(entry, f"{path}: {name}")
        except UnreadableError as error:
            warnings.warn(f"{path}: {name} is skipped: {error}", GerewriteWarning, 2)
            prototype = None
        yield name, prototype


def _prototype(entry: Entry, where: str) -> Prototype:
    if "input_desc" not in entry and "output_desc" not in entry:
        raise UnreadableError("it has neither input_desc nor output_desc")
    inputs = tuple(map(_port, _entries(entry, "input_desc")))
    outputs = tuple(map(_port, _entries(entry, "output_desc")))
    kinds: dict[str, str] = {}
    defaults: dict[str, Default] = {}
    required = []
    for attribute in _entries(entry, "attr"):
        name = _name(attribute, "name")
        kind = kinds[name] = kind_named(str(attribute.get("type")))
        if _param_type(attribute) == "required":
            required.append(name)
            continue
        try:
            default = _default(attribute.get("default_value"), kind)
        except UnreadableError as error:
            warnings.warn(f"{where}: the default of {name} is unknown: {error}", GerewriteWarning, 2)
            continue
        if default is not None:
            defaults[name] = default
    return Prototype(inputs, outputs, (), kinds, defaults, tuple(required))


def _default(given: object, kind: str) -> Default | None:
    """A default is a JSON value, or the same in a string: `[1, 2]` or `"[1, 2]"`."""
    if kind == "s" and isinstance(given, str):
        return given
    if given is None or given == "":
        return None
    return parse_default(given, kind, {}) if isinstance(given, str) else as_kind(given, kind)


def _port(entry: Entry) -> Port:
    param_type = _param_type(entry)
    return Port(_name(entry, "name"), optional=param_type == "optional", variadic=param_type == "dynamic")


def _param_type(entry: Entry) -> str:
    param_type = str(entry.get("param_type") or "required").strip().lower()
    if param_type not in ("required", "optional", "dynamic"):
        raise UnreadableError(f"{param_type!r:.40} is no param_type")
    return param_type


def _entries(entry: Entry, key: str) -> list[Entry]:
    listed = entry.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise UnreadableError(f"its {key} is no list of objects")
    return listed


def _name(entry: object, key: str) -> str:
    name = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name.strip()):
        raise UnreadableError(f"{key!r} is missing, or is no identifier")
    return name.strip()
