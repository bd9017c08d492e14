"""Dump files, under GE's names and in GE's folder."""

from __future__ import annotations

import collections
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gerewrite.dialects import files
from gerewrite.dialects.readable import render
from gerewrite.ir.graph import DumpFormat, Graph

# GE numbers the dumps of each format apart, from 0 in each process.
_counters: dict[DumpFormat, Iterator[int]] = collections.defaultdict(itertools.count)
_MAX_STAGE_BYTES = 180


def dump(graph: Graph, format: DumpFormat, suffix: str) -> Path:
    """Implements `Graph.dump_to_file`."""
    stage = re.sub(r'[/\\:*?"<>|\x00-\x1f\x7f]', "_", suffix).encode()[:_MAX_STAGE_BYTES].decode(errors="ignore")
    path = _folder() / f"{format.value}_{next(_counters[format]):08d}_graph_0_{stage}.txt"
    if format is DumpFormat.kTxt:
        from gerewrite.dialects.ge import storage

        files.write_files(storage.text_files(graph._root(), path, weights=False))
    else:
        files.write_files({path: lambda out: out.write(render(graph).encode() + b"\n")})
    return path


def _folder() -> Path:
    """The first dump folder that is set, or else the current one."""
    pid = os.getpid()
    below = {
        "NPU_COLLECT_PATH": f"extra-info/graph/{pid}_0",
        "DUMP_GRAPH_PATH": f"pid_{pid}_deviceid_0",
        "ASCEND_WORK_PATH": "",
    }
    folder = next((Path(os.environ[name], rest) for name, rest in below.items() if os.environ.get(name)), Path())
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path()
    return folder
