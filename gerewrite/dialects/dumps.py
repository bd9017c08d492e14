"""Dump files, under GE's names and in GE's folder."""

from __future__ import annotations

import collections
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from gerewrite.dialects.readable import render
from gerewrite.errors import GerewriteWarning
from gerewrite.files import output_files
from gerewrite.ir.graph import DumpFormat, Graph

# GE numbers the dumps of each format apart, from 0 in each process.
_counters: dict[DumpFormat, Iterator[int]] = collections.defaultdict(itertools.count)
_MAX_STAGE_BYTES = 180


def dump(
    graph: Graph,
    format: DumpFormat,
    suffix: str,
    content: int = 3,
    base: str | PathLike[str] | None = None,
    *,
    start: Path = Path(),
) -> Path:
    """Write one dump. `content` and `base` are as GE's `DUMP_GE_GRAPH` and `DUMP_GRAPH_PATH`.

    A relative folder is taken from `start`.
    """
    stage = re.sub(r'[/\\:*?"<>|\x00-\x1f\x7f]', "_", suffix).encode()[:_MAX_STAGE_BYTES].decode(errors="ignore")
    name = f"{format.value}_{next(_counters[format]):08d}_graph_0_{stage}"
    path = _folder(base, start) / (f"{name}.pbtxt" if format is DumpFormat.kOnnx else f"{name}.txt")
    if format is DumpFormat.kReadable:
        output_files.write_file(path, lambda out: out.write(render(graph).encode() + b"\n"))
    else:
        from gerewrite.dialects.ge.formats import storage

        write = storage.write_text if format is DumpFormat.kTxt else storage.write_ge_onnx
        with output_files.output_to(path) as output:
            write(graph.root(), output, content)
    return path


def _folder(base: str | PathLike[str] | None, start: Path) -> Path:
    """The first dump folder that is set, or else the current one."""
    pid = os.getpid()
    places = [
        (base, f"pid_{pid}_deviceid_0"),
        (os.environ.get("NPU_COLLECT_PATH"), f"extra-info/graph/{pid}_0"),
        (os.environ.get("DUMP_GRAPH_PATH"), f"pid_{pid}_deviceid_0"),
        (os.environ.get("ASCEND_WORK_PATH"), ""),
    ]
    folder = next((Path(start, root, rest) for root, rest in places if root), start)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        warnings.warn(
            f"cannot make the dump folder {folder}: {error.strerror}; dumps go to the current one", GerewriteWarning, 2
        )
        return start
    return folder
