"""Reads a recipe or a target file."""

from __future__ import annotations

import tomllib
import types
import typing
from pathlib import Path
from typing import Any

from gerewrite.errors import ReadError


def read_toml(path: Path) -> dict[str, Any]:
    """The file's keys and values."""
    # This brings in more than `--help` should wait for.
    from gerewrite.files.detection import read_text

    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ReadError(f"{path}: it is not valid TOML: {error}") from None


def fits(value: Any, kind: Any) -> bool:
    """Whether a value from TOML has a type such as `str | list[str]`. A bool is no int here."""
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container is types.UnionType:
        return any(fits(value, part) for part in parts)
    if container is None or type(value) is not container:
        return type(value) is kind
    return all(fits(item, parts[-1]) for item in (value.values() if container is dict else value))
