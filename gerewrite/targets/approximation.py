"""Measures the error that approximations have brought into a model's outputs."""

from __future__ import annotations

import dataclasses

import numpy as np

from gerewrite import verify
from gerewrite.errors import printable
from gerewrite.ir.graph import Graph
from gerewrite.transforms.step import applicable_checks
from gerewrite.verify.checks import CheckSettings


def error_of(exact: Graph, approximate: Graph, checks: CheckSettings) -> str:
    """In words. It is the largest on the user's samples, or without those, that on random inputs."""
    checks = applicable_checks(checks, exact)
    if not checks.verify and not checks.samples:
        return "its error was not measured, since the numeric checks are off"
    each_alone = [dataclasses.replace(checks, samples=[sample], verify=False) for sample in checks.samples]
    method = verify.Method(thorough=True)
    verdicts = [verify.check_model(exact, approximate, each, method) for each in each_alone or [checks]]
    inputs = "the samples" if checks.samples else "random inputs"
    if doubt := next((each.unverified or each.different for each in verdicts if _has_no_numbers(each)), None):
        return f"its error could not be measured: {doubt}"
    errors = [error for verdict in verdicts for error in _errors(verdict, exact)]
    if not errors:
        return f"on {inputs}, the error in the model's outputs is no larger than rounding"
    error, size, name = max(errors)
    return f"on {inputs}, the largest error is {error:.2g}, in the output {printable(name)}, which reaches {size:.2g}"


def _has_no_numbers(verdict: verify.Verdict) -> bool:
    has_gaps = bool(verdict.gaps) and all(gap.element is not None for gap in verdict.gaps)
    return not verdict.is_equal and not has_gaps


def _errors(verdict: verify.Verdict, graph: Graph) -> list[tuple[float, float, str]]:
    """For each output: the largest difference, the largest finite magnitude, and its name."""
    found = []
    for name, before, after in zip(graph.output_names, *verdict.results, strict=False):
        old, new = (np.asarray(each, np.float64) for each in (before, after))
        is_same = (old == new) | (np.isnan(old) & np.isnan(new))
        differences = np.nan_to_num(np.abs(old[~is_same] - new[~is_same]), nan=np.inf, posinf=np.inf)
        found.append((float(differences.max(initial=0)), float(np.abs(old[np.isfinite(old)]).max(initial=0)), name))
    return found
