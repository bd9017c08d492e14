"""GE's switches, which turn passes on and off by name."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from gerewrite.dialects.detection import read_text
from gerewrite.dialects.files import Source
from gerewrite.errors import ReadError, UsageError

ALL = "ALL"
_ENTRY = re.compile(r"\s*([^\s{}\[\"]+)\s*:\s*(on|off)\s*")


def read_switches(file: str | PathLike[str] | None, overrides: str | Mapping[str, bool] | None) -> dict[str, bool]:
    """The entries of a fusion switch file, and over them those of `"A:on;B:off"`."""
    switches = {} if file is None else _read_file(Path(file))
    if isinstance(overrides, str):
        for entry in filter(str.strip, overrides.split(";")):
            if not (match := _ENTRY.fullmatch(entry)):
                raise UsageError(f"the switch {entry!r} is not of the form NAME:on or NAME:off")
            switches[match[1]] = match[2] == "on"
        return switches
    return {**switches, **(overrides or {})}


def _read_file(path: Path) -> dict[str, bool]:
    text = read_text(Source(path))
    lines = [_ENTRY.fullmatch(line) for line in re.sub("#.*", "", text).splitlines() if line.strip()]
    if all(lines):
        return {match[1]: match[2] == "on" for match in lines if match}
    try:
        entries = json.loads(text)["Switch"].get("GraphFusion", {})
        return {name: state == "on" for name, state in entries.items()}
    except json.JSONDecodeError as error:
        raise ReadError(f"{path}: line {error.lineno}, column {error.colno}: it is not JSON: {error.msg}") from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise ReadError(f'{path}: a switch file is {{"Switch": {{"GraphFusion": {{"NAME": "on"}}}}}}') from None
