"""Reads a folder of dumps, stage by stage."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gerewrite.commands.loading import load
from gerewrite.errors import GerewriteWarning, ReadError, UsageError
from gerewrite.ir.graph import Graph

_DUMP = re.compile(r"(ge_proto|ge_onnx)_(\d+)_(?:(?:aclop_)?graph_\d+_)?(.*)\.(?:txt|pbtxt)")


class _Dump(NamedTuple):
    number: int
    path: Path
    format: str
    stage: str


def stages_of(folder: Path) -> Iterator[tuple[str, Graph]]:
    """The title and the graph of each dump of the latest run under a folder, in their order."""
    failures: list[ReadError] = []
    dumps = _latest_run(folder)
    for dump in dumps:
        try:
            graph = load(dump.path).graph
        except ReadError as error:
            failures.append(error)
        else:
            yield f"{dump.number} {dump.stage}", graph
    if len(failures) == len(dumps):
        raise failures[0]
    for failure in failures:
        warnings.warn(f"{failure}; that stage is left out", GerewriteWarning, 2)


def _latest_run(folder: Path) -> list[_Dump]:
    dumps = [
        _Dump(int(match[2]), path, match[1], match[3])
        for path in folder.rglob("ge_*")
        if (match := _DUMP.fullmatch(path.name))
    ]
    if not dumps:
        raise UsageError(f"{folder}: it holds no ge_proto or ge_onnx dumps")
    run = max(dumps, key=lambda dump: dump.path.stat().st_mtime_ns).path.parent
    latest = [dump for dump in dumps if dump.path.parent == run]
    if len(latest) < len(dumps):
        warnings.warn(f"{folder} holds several runs; the latest is shown, {run}", GerewriteWarning, 3)
    # Where a run has both forms, `ge_proto` says more.
    return sorted([dump for dump in latest if dump.format == "ge_proto"] or latest)
