"""The options that say how a run is checked, and the lines that say how the checks went."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from gerewrite.errors import UsageError, plural
from gerewrite.rewrite.report import Report


def check_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords of `apply` and `optimize` that say how a run is checked."""
    if arguments.require_verified and not arguments.verify:
        raise UsageError("--require-verified needs the numeric checks, which --no-verify turns off")
    keywords = {name: getattr(arguments, name) for name in ("samples", "assume", "save_failure")}
    return {**keywords, "require_verified": arguments.require_verified is not False}


def closing_lines(report: Report, *, is_brief: bool = False) -> list[str]:
    """What the whole-model check found, what the rewrites relied on, and what waits for an assumption.

    A brief account leaves the check out where it says nothing that the lines of the passes do not.
    """
    lines = [f"relies on: {sentence}" for sentence in report.assumptions]
    lines += map(str, report.waiting)
    if not is_brief or _is_notable(report):
        lines.insert(0, f"whole model: {report.model_check}")
    if not is_brief:
        lines[:0] = [*_proof_lines(report), f"runtime: {report.runtime}"]
    return lines


def _proof_lines(report: Report) -> list[str]:
    verified = sum(entry.verified for entry in report.passes)
    proved = sum(entry.proved for entry in report.passes)
    return [f"proved for all inputs: {proved:,} of {plural(verified, 'verified rewrite')}"] if verified else []


def _is_notable(report: Report) -> bool:
    """Whether the user has asked for the check, or it is missing where values are claimed to be kept."""
    check = report.model_check
    if check.verdict == "equal":
        return check.samples > 0
    return any(entry.verified for entry in report.passes)
