"""Which stages are dumped, and how: GE's four environment variables, and the options that override them."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from gerewrite.dialects import dumps
from gerewrite.errors import GerewriteWarning, suggest
from gerewrite.ir.graph import DumpFormat, Graph
from gerewrite.options import DumpOptions
from gerewrite.plugins.stages import TABLE, Stage

_FORMATS = {"ge_proto": DumpFormat.kTxt, "onnx": DumpFormat.kOnnx, "readable": DumpFormat.kReadable}
_ONLY = {"3": "Build", "4": "PreRunBegin"}


class Dumper:
    """Writes the dumps of one run. `written` has their paths."""

    def __init__(self, options: DumpOptions | None) -> None:
        given = options or DumpOptions()
        self.written: list[str] = []
        self._path = given.path
        content = _setting(given.content, "DUMP_GE_GRAPH", "")
        self._content = _content(content or ("2" if options else ""))
        self._level = _setting(given.level, "DUMP_GRAPH_LEVEL", "2")
        self._formats = _formats(_setting(given.format, "DUMP_GRAPH_FORMAT", "")) if self._content else []
        self._start = Path.cwd() if self._content else Path()
        if self._content:
            _check_level(self._level)

    def after(self, stage: Stage, graph: Graph, pass_name: str = "") -> None:
        """Dump the graph, if this stage is among those asked for."""
        name = stage.name.replace("{pass_name}", pass_name)
        if not self._formats or not self._wants(stage, name):
            return
        # A pass may have changed the working folder.
        start = Path() if Path.cwd() == self._start else self._start
        for format in self._formats:
            self.written.append(str(dumps.dump(graph, format, name, self._content, self._path, start=start)))

    def _wants(self, stage: Stage, name: str) -> bool:
        if self._level in ("1", "2"):
            return self._level == "1" or stage.trustlisted
        if _is_number(self._level):
            return name == _ONLY.get(self._level)
        return any(part and part in name for part in self._level.split("|"))


def _setting(given: object, variable: str, default: str) -> str:
    return (os.environ.get(variable, default) if given is None else str(given)).strip()


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*", text))


def _warn(message: str) -> None:
    warnings.warn(message, GerewriteWarning, 2)


def _content(text: str) -> int:
    """GE reads a leading integer, and takes a negative one for 2."""
    if text in ("", "0", "1", "2", "3"):
        return int(text or 0)
    leading = re.match(r"[-+]?\d{1,18}", text)
    content = int(leading[0]) if leading else 0
    if content < 0:
        content = 2
    elif content > 3:
        content = 0
    outcome = f"it counts as {content}" if content else "nothing is dumped"
    _warn(f"DUMP_GE_GRAPH is {text!r}, not 1, 2 or 3; {outcome}")
    return content


def _formats(text: str) -> list[DumpFormat]:
    wanted = (text or "ge_proto|onnx").lower()
    chosen = [format for word, format in _FORMATS.items() if word in wanted]
    for part in wanted.split("|"):
        if not any(word in part for word in _FORMATS):
            outcome = "" if chosen else ", so nothing is dumped"
            _warn(f"DUMP_GRAPH_FORMAT: {part!r} is none of {', '.join(_FORMATS)}{outcome}{suggest(part, _FORMATS)}")
    return chosen


def _check_level(level: str) -> None:
    if _is_number(level):
        if level not in ("1", "2", "3", "4"):
            _warn(f"DUMP_GRAPH_LEVEL is {level!r}, not 1, 2, 3, 4 or a list of stages; nothing is dumped")
        return
    names = [stage.name.removesuffix("{pass_name}") for stage in TABLE if stage.runs]
    for part in filter(None, level.split("|")):
        if not any(part in name or (name.endswith("Stream") and part.startswith(name)) for name in names):
            _warn(f"DUMP_GRAPH_LEVEL: no stage that runs here has {part!r} in its name{suggest(part, names)}")
