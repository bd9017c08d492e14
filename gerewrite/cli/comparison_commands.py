"""The commands that say how two models, or a pattern and a model, differ."""

from __future__ import annotations

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from gerewrite._wiring import load
from gerewrite.analysis.alignment import Alignment, align
from gerewrite.analysis.samples import read_samples
from gerewrite.cli.dump_folders import stages_of
from gerewrite.cli.models import open_model, pass_keywords, shapes_of
from gerewrite.cli.output import Result
from gerewrite.errors import GerewriteWarning, ReadError, UsageError, suggest
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.pipeline.explain import explain as explain_pass

_SITES, _LINES = 40, 200


def explain(arguments: Namespace) -> Result:
    """`gerewrite explain`."""
    model = open_model(arguments)
    found = [
        explain_pass(model, name, **pass_keywords(arguments), assume=arguments.assume) for name in arguments.passes
    ]
    text = "\n\n".join(each.text(None if arguments.all else _SITES) for each in found)
    return Result({"passes": [each.to_dict() for each in found]}, text)


def diff(arguments: Namespace) -> Result:
    """`gerewrite diff`."""
    if arguments.second is None:
        return _diff_stages(arguments)
    if arguments.node:
        raise UsageError("--node is for a folder of dumps")
    a, b = load(arguments.first).graph, load(arguments.second).graph
    if arguments.values:
        return _diff_values(a, b, arguments)
    if arguments.inputs or arguments.shape or arguments.tolerance or arguments.samples or arguments.assume:
        raise UsageError("--input, --sample, --assume, --shape and --tolerance are for --values")
    with bulk_work():
        aligned = align(a, b)
    text = "the same structure" if aligned.is_same else "\n".join([*_shown(aligned, arguments.all), _counts(aligned)])
    return Result(_data(aligned), text, int(not aligned.is_same))


def _diff_values(a: Graph, b: Graph, arguments: Namespace) -> Result:
    from gerewrite.verify import runtimes
    from gerewrite.verify.models import compare_models

    inputs = {name: _read_array(path) for name, path in arguments.inputs}
    with bulk_work():
        found = compare_models(
            a,
            b,
            inputs,
            shapes_of(arguments),
            samples=read_samples(arguments.samples),
            assume=arguments.assume,
            tolerance=arguments.tolerance,
            accepts_failure_at_zero=True,
        )
    is_equal = found.verdict == "equal"
    if is_equal and found.detail:
        warnings.warn(found.detail, GerewriteWarning, 1)
    data = {
        "verdict": found.verdict,
        "equal": is_equal,
        "tensor": found.tensor,
        "detail": found.detail,
        "runtime": runtimes.description(),
    }
    return Result(data, "equal on the samples" if is_equal else f"{found.verdict}: {found.detail}", int(not is_equal))


def _diff_stages(arguments: Namespace) -> Result:
    """The stages of a folder of dumps that changed something, or that changed `--node`."""
    folder, name = Path(arguments.first), arguments.node
    if not folder.is_dir() or arguments.values:
        raise UsageError("diff takes two models; or, without --values, one folder of dumps")
    stages, lines, names, earlier = [], [], set[str](), None
    with bulk_work():
        for title, graph in stages_of(folder):
            names.update(each for node in graph.get_all_nodes() for each in _names(node))
            aligned = Alignment() if earlier is None else align(earlier, graph, by_origin=True)
            aligned, earlier = _about(name, aligned) if name else aligned, graph
            if not aligned.is_same:
                stages.append({"stage": title, **_data(aligned)})
                lines.append(f"{title}: {_counts(aligned)}")
                lines += [f"  {line}" for line in _shown(aligned, arguments.all) if name or arguments.all]
    if name and name not in names:
        raise UsageError(f"{folder}: no dump has a node or tensor {name!r}{suggest(name, sorted(names))}")
    text = "\n".join(lines) or f"no stage changed {repr(name) if name else 'the structure'}"
    return Result({"equal": not stages, "stages": stages}, text, int(bool(stages)))


def _names(node: Node) -> list[str]:
    return [node.name, *(value.name for value in node.outputs)]


def _about(name: str, aligned: Alignment) -> Alignment:
    """What concerns one node, with the nodes that say they replaced it."""
    return Alignment(
        removed=[node for node in aligned.removed if name in _names(node)],
        added=[node for node in aligned.added if name in (*_names(node), *(node.origin.names if node.origin else ()))],
        changed={node: what for node, what in aligned.changed.items() if name in _names(node)},
    )


def _shown(aligned: Alignment, everything: bool) -> list[str]:
    lines = aligned.lines()
    more = 0 if everything else len(lines) - _LINES
    return [*lines[:_LINES], f"and {more:,} more (--all lists them)"] if more > 0 else lines


def _counts(aligned: Alignment) -> str:
    return ", ".join(f"{len(getattr(aligned, word)):,} {word}" for word in ("removed", "added", "changed"))


def _data(aligned: Alignment) -> dict[str, Any]:
    return {
        "equal": aligned.is_same,
        "general": aligned.general,
        "removed": [{"name": node.name, "type": node.type} for node in aligned.removed],
        "added": [{"name": node.name, "type": node.type} for node in aligned.added],
        "changed": [{"name": node.name, "type": node.type, "changes": what} for node, what in aligned.changed.items()],
    }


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
