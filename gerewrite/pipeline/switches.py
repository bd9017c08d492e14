"""GE's switches, which turn passes on and off by name."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from gerewrite.dialects.detection import read_text
from gerewrite.errors import GerewriteError, ReadError, UsageError

ALL = "ALL"
_ENTRY = re.compile(r"\s*([^\s{}\[\"]+)\s*:\s*([^\s{}\[\"]+)\s*")
_STATES = {"on": True, "true": True, "off": False, "false": False}


def read_switches(file: str | PathLike[str] | None, overrides: str | Mapping[str, bool] | None) -> dict[str, bool]:
    """The entries of a fusion switch file, and over them those of `"A:on;B:off"`."""
    switches = {}
    if file is not None:
        switches = _states(_file_entries(Path(file)), ReadError, f"{file}: ")
    if isinstance(overrides, str):
        return switches | _states(_listed_entries(overrides), UsageError)
    given = {name: state if isinstance(state, str) else bool(state) for name, state in (overrides or {}).items()}
    return switches | _states(given, UsageError)


def _states(entries: Mapping[str, object], error: type[GerewriteError], where: str = "") -> dict[str, bool]:
    """GE takes every word but `on` for off, which would turn a slip into a pass that silently does not run."""
    states = {}
    for name, state in entries.items():
        word = str(state).strip().lower()
        if word not in _STATES:
            raise error(f"{where}the switch {name!r} is {state!r:.60}, which is neither 'on' nor 'off'")
        states[name] = _STATES[word]
    return states


def _listed_entries(text: str) -> dict[str, str]:
    entries = {}
    for entry in filter(str.strip, text.split(";")):
        if not (match := _ENTRY.fullmatch(entry)):
            raise UsageError(f"the switch {entry!r} is not of the form NAME:on or NAME:off")
        entries[match[1]] = match[2]
    return entries


def _file_entries(path: Path) -> dict[str, object]:
    text = read_text(path)
    lines = [_ENTRY.fullmatch(line) for line in re.sub("#.*", "", text).splitlines() if line.strip()]
    if all(lines):
        return {match[1]: match[2] for match in lines if match}
    try:
        return dict(json.loads(text)["Switch"].get("GraphFusion", {}).items())
    except json.JSONDecodeError as error:
        raise ReadError(f"{path}: line {error.lineno}, column {error.colno}: it is not JSON: {error.msg}") from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise ReadError(f'{path}: a switch file is {{"Switch": {{"GraphFusion": {{"NAME": "on"}}}}}}') from None
