"""The commands that say how two models, or a pattern and a model, differ."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

from gerewrite._wiring import load
from gerewrite.analysis.alignment import align
from gerewrite.cli.models import open_model, shapes_of
from gerewrite.cli.output import Result
from gerewrite.errors import ReadError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.pipeline.explain import explain as explain_pass

_SITES, _LINES = 40, 200


def explain(arguments: Namespace) -> Result:
    """`gerewrite explain`."""
    model = open_model(arguments)
    options = {
        "plugins": arguments.plugin,
        "options": dict(arguments.option),
        "verify": arguments.verify,
        "preserves": dict(arguments.preserves),
    }
    found = [explain_pass(model, name, **options) for name in arguments.passes]
    text = "\n\n".join(each.text(None if arguments.all else _SITES) for each in found)
    return Result({"passes": [each.to_dict() for each in found]}, text)


def diff(arguments: Namespace) -> Result:
    """`gerewrite diff`."""
    a, b = load(arguments.first).graph, load(arguments.second).graph
    if arguments.values:
        from gerewrite.analysis.numeric.models import compare_models

        inputs = {name: _read_array(path) for name, path in arguments.inputs}
        found = compare_models(a, b, inputs, shapes_of(arguments), tolerance=arguments.tolerance)
        text = "equal on the samples" if found.verdict == "equal" else f"{found.verdict}: {found.detail}"
        data = {
            "verdict": found.verdict,
            "equal": found.verdict == "equal",
            "tensor": found.tensor,
            "detail": found.detail,
        }
        return Result(data, text, int(found.verdict != "equal"))
    if arguments.inputs or arguments.shape or arguments.tolerance:
        raise UsageError("--input, --shape and --tolerance are for --values")
    with bulk_work():
        aligned = align(a, b)
    lines = aligned.lines()
    shown = (
        lines
        if arguments.all
        else lines[:_LINES] + [f"and {len(lines) - _LINES:,} more (--all lists them)"] * (len(lines) > _LINES)
    )
    counts = ", ".join(f"{len(getattr(aligned, word)):,} {word}" for word in ("removed", "added", "changed"))
    data = {
        "equal": aligned.is_same,
        "general": aligned.general,
        "removed": [{"name": node.name, "type": node.type} for node in aligned.removed],
        "added": [{"name": node.name, "type": node.type} for node in aligned.added],
        "changed": [{"name": node.name, "type": node.type, "changes": what} for node, what in aligned.changed.items()],
    }
    return Result(
        data, "the same structure" if aligned.is_same else "\n".join([*shown, counts]), int(not aligned.is_same)
    )


def _read_array(path: str) -> Any:
    try:
        array = np.load(path, allow_pickle=False)
    except OSError as error:
        raise ReadError(f"{path}: cannot read it: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError):
        array = None
    if not isinstance(array, np.ndarray):
        raise ReadError(f"{path}: it is not an .npy file of numbers, or it is cut off")
    return array
