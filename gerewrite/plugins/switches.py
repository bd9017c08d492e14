"""GE's switches, which turn passes on and off by name."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from gerewrite.errors import GerewriteError, GerewriteWarning, ReadError, UsageError, suggest
from gerewrite.files.detection import read_text

Entries: TypeAlias = Iterable[tuple[str, object]]

ALL = "ALL"
# UBFusion is for the kernel compiler, and has no say here.
_SECTIONS = ("GraphFusion", "UBFusion")
_FORM = 'a switch file is {"Switch": {"GraphFusion": {"NAME": "on"}}}'
# A file that `atc` reads too names GE's own passes, such as ConvBatchnormFusionPass.
_CAMEL_CASE = re.compile(r"[A-Z](?=\w*[a-z])(?!\w*_[a-z])\w+")
_ENTRY = re.compile(r"\s*([^\s{}\[\"]+)\s*:\s*([^\s{}\[\"]+)\s*")
_STATES = {"on": True, "true": True, "off": False, "false": False}


def read_switches(file: str | PathLike[str] | None, overrides: str | Mapping[str, bool] | None) -> dict[str, bool]:
    """The entries of a fusion switch file, and over them those of `"A:on;B:off"`."""
    switches = {}
    if file is not None:
        switches = _states(_file_entries(Path(file)), ReadError, f"{file}: ")
    if isinstance(overrides, str):
        given: Entries = dict(_entry(text, UsageError) for text in overrides.split(";") if text.strip()).items()
    else:
        given = [(name, state if isinstance(state, str) else bool(state)) for name, state in (overrides or {}).items()]
    later = _states(given, UsageError)
    overridden = {name.casefold() for name in later}
    return {name: state for name, state in switches.items() if name.casefold() not in overridden} | later


def for_passes(switches: Mapping[str, bool], names: Collection[str]) -> dict[str, bool]:
    """The switches under the passes' own spelling of their names. Raises `UsageError` for one that names no pass."""
    found: dict[str, bool] = {}
    vendors = []
    for key, state in switches.items():
        meant = [key] if key == ALL or key in names else [name for name in names if name.casefold() == key.casefold()]
        found |= dict.fromkeys(meant, state)
        if not meant and _CAMEL_CASE.fullmatch(key):
            vendors.append(key)
        elif not meant:
            raise UsageError(f"the switch {key!r} names no pass{suggest(key, names)}")
    if vendors:
        listed = ", ".join(vendors[:4]) + (f" and {len(vendors) - 4} more" if vendors[4:] else "")
        message = f"no pass here has the switch {listed}, which is left to GE{suggest(vendors[0], names, 0.8)}"
        warnings.warn(message, GerewriteWarning, 4)
    return found


def _states(entries: Entries, error: type[GerewriteError], where: str = "") -> dict[str, bool]:
    """GE takes every word but `on` for off, which would turn a slip into a pass that silently does not run."""
    states = {}
    folded: dict[str, bool] = {}
    for key, state in entries:
        name = ALL if key.strip().upper() == ALL else key.strip()
        word = str(state).strip().lower()
        if word not in _STATES:
            raise error(f"{where}the switch {name!r} is {state!r:.60}, which is neither 'on' nor 'off'")
        states[name] = _STATES[word]
        if folded.setdefault(name.casefold(), states[name]) != states[name]:
            raise error(f"{where}the switch {name!r} is both on and off")
    return states


def _entry(text: str, error: type[GerewriteError], where: str = "") -> tuple[str, str]:
    if not (match := _ENTRY.fullmatch(text)):
        raise error(f"{where}the switch {text!r:.80} is not of the form NAME:on or NAME:off")
    return match[1], match[2]


def _file_entries(path: Path) -> Entries:
    text = read_text(path)
    uncommented = re.sub("#.*", "", text)
    if not re.search(r"[{\[]", uncommented):
        return [_entry(line, ReadError, f"{path}: ") for line in uncommented.splitlines() if line.strip()]
    try:
        document = json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise ReadError(f"{path}: line {error.lineno}, column {error.colno}: it is not JSON: {error.msg}") from None
    except RecursionError:
        document = None
    sections = [
        each for _, switch in _members(document, ["Switch"], path) for each in _members(switch, _SECTIONS, path)
    ]
    return [entry for name, section in sections if name == "GraphFusion" for entry in section]


class _Object(list[tuple[str, object]]):
    """The members of a JSON object, of which a `dict` would drop those that are repeated."""


def _members(content: object, known: Sequence[str], path: Path) -> list[tuple[str, _Object]]:
    """The objects within one, each under the usual spelling of its key."""
    if not isinstance(content, _Object):
        raise ReadError(f"{path}: {_FORM}")
    spellings = {name.casefold(): name for name in known}
    members = []
    for key, value in content:
        if (name := spellings.get(key.strip().casefold())) is None:
            raise ReadError(f"{path}: the key {key!r} is not understood; {_FORM}{suggest(key, known)}")
        if not isinstance(value, _Object):
            raise ReadError(f"{path}: {key!r} is not an object; {_FORM}")
        members.append((name, value))
    return members
