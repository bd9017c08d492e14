"""`load`: read a model. Also reads a folder of dumps, stage by stage."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gerewrite.dialects import formats
from gerewrite.editing import type_records
from gerewrite.errors import ArgumentError, GerewriteWarning, ReadError, UsageError
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, journal_of, state_of
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node

if TYPE_CHECKING:
    from onnx import ModelProto

_DUMP = re.compile(r"(ge_proto|ge_onnx)_(\d+)_(?:(?:aclop_)?graph_\d+_)?(.*)\.(?:txt|pbtxt)")


def load(source: str | PathLike[str] | ModelProto, *, member: str | int | None = None) -> Model:
    """Read a model. A file's format is told by its content; a `ModelProto` is copied, and never changed.

    Large weights stay in their file, which must not change while the model is in use, except by `save`.
    `member` is the name or the number of a model in an `.om` that holds several.
    """
    with bulk_work():
        if isinstance(source, str | PathLike):
            path = Path(os.fsdecode(source))
            with read_log.recording() as readings:
                model = Model(formats.read(path, None if member is None else str(member)))
            state_of(model.graph).add_readings(readings)
            model.path = path
        elif _is_onnx_model(source):
            model = Model(formats.read_message(source))
        else:
            raise ArgumentError(f"load takes a path or an onnx.ModelProto, not {type(source).__name__}")
    graph = model.graph
    journal_of(graph).defer(lambda: type_records.take_baseline(graph))
    return model


def root_of(model: Model) -> Graph:
    """The graph of a model."""
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a Model, from load(...) or Model(graph), not {type(model).__name__}")
    return model.graph


def _is_onnx_model(source: object) -> bool:
    """Told by the message's name, so that reading a GE file need not import onnx."""
    descriptor = getattr(source, "DESCRIPTOR", None)
    return getattr(descriptor, "full_name", None) == "onnx.ModelProto"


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


def result_names(node: Node) -> list[str]:
    """The names of a node's results. In a dump of an ONNX model, those that the model has for them."""
    names = [value.name for value in node.outputs]
    if node.graph.dialect != "ge":
        return names
    from gerewrite.dialects.ge.dialect import TENSORS_KEY

    stated = attrs_of(node).get(TENSORS_KEY)
    return list(map(str, stated)) if isinstance(stated, list) and len(stated) == len(names) else names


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
