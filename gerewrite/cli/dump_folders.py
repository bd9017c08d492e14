"""Reads a folder of dumps, stage by stage."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from gerewrite._wiring import load
from gerewrite.errors import GerewriteWarning, ReadError, UsageError
from gerewrite.ir.graph import Graph

_DUMP = re.compile(r"(ge_proto|ge_onnx)_(\d+)_(?:(?:aclop_)?graph_\d+_)?(.*)\.(?:txt|pbtxt)")


def stages_of(folder: Path) -> Iterator[tuple[str, Graph]]:
    """The dumps of the latest run under a folder, in their order. Those in `ge_proto` form say the most."""
    found = [(match, path) for path in folder.rglob("ge_*") if (match := _DUMP.fullmatch(path.name))]
    if not found:
        raise UsageError(f"{folder}: it holds no ge_proto or ge_onnx dumps")
    run = max((path for _, path in found), key=lambda path: path.stat().st_mtime_ns).parent
    if any(path.parent != run for _, path in found):
        warnings.warn(f"{folder} holds several runs; the latest is shown, {run}", GerewriteWarning, 2)
    found = [(match, path) for match, path in found if path.parent == run]
    format, failures, shown = max(match[1] for match, _ in found), list[ReadError](), 0
    for match, path in sorted(found, key=lambda each: (int(each[0][2]), each[1])):
        if match[1] == format:
            try:
                graph = load(path).graph
            except ReadError as error:
                failures.append(error)
                continue
            shown += 1
            yield f"{int(match[2])} {match[3]}", graph
    if not shown:
        raise failures[0]
    for failure in failures:
        warnings.warn(f"{failure}; that stage is left out", GerewriteWarning, 2)
