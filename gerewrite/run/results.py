"""What `apply` and `optimize` do with their report: `require_match` and `fusion_result`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

from gerewrite.errors import NoMatchError
from gerewrite.files import output_files
from gerewrite.options import Record
from gerewrite.rewrite.report import Report


def conclude(report: Report, names: Sequence[str], options: Record) -> None:
    """Do as `require_match` and `fusion_result` ask. `names` are the passes that must have matched."""
    if options["require_match"]:
        _require_matches(report, names)
    if options["fusion_result"] is not None:
        write_fusion_result(report, options["fusion_result"])


def idle_passes(report: Report, names: Iterable[str]) -> list[str]:
    """Those of the passes that found nothing to rewrite. One whose rewrites were undone did find something."""
    active = {entry.name for entry in report.totals() if entry.applied or entry.undone}
    return [name for name in names if name not in active]


def _require_matches(report: Report, names: Sequence[str]) -> None:
    """Raise `NoMatchError` unless each of the passes has made a rewrite that stayed."""
    idle = idle_passes(report, names)
    undone = [entry.name for entry in report.totals() if entry.name in names and entry.undone and not entry.applied]
    complaints = []
    if idle:
        complaints.append(f"{', '.join(sorted(idle))} matched nothing to rewrite")
    if undone:
        complaints.append(f"every rewrite of {', '.join(undone)} was undone")
    if complaints:
        raise NoMatchError(complaints, report)


def write_fusion_result(report: Report, path: str | PathLike[str]) -> None:
    """Write each pass's counts, as GE does."""
    content = json.dumps(report.fusion_result(), indent=4).encode() + b"\n"
    output_files.write_file(Path(path), lambda out: out.write(content))
