"""Joins the layers: this module is the `Services` that the IR calls, and it defines `load`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gerewrite.analysis import invariants, type_commits
from gerewrite.analysis.inference import infer
from gerewrite.dialects import formats, ledger
from gerewrite.dialects.dumps import dump
from gerewrite.dialects.formats import new_dialect
from gerewrite.dialects.readable import render
from gerewrite.errors import ArgumentError, InvariantError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.ir.operator import Operator
from gerewrite.ops import OPERATORS

if TYPE_CHECKING:
    from onnx import ModelProto

    from gerewrite.ir.builder import GraphBuilder
    from gerewrite.ir.node import Node
    from gerewrite.ir.value import Value

__all__ = [
    "dump",
    "html",
    "infer",
    "inline_call",
    "inline_foreign",
    "load",
    "new_dialect",
    "operator",
    "render",
    "save",
    "to_onnx",
]


def load(source: str | PathLike[str] | ModelProto, *, member: str | int | None = None) -> Model:
    """Read a model. A file's format is told by its content; a `ModelProto` is copied, and never changed.

    Large weights stay in their file, which must not change while the model is in use, except by `save`.
    `member` is the name or the number of a model in an `.om` that holds several.
    """
    with bulk_work():
        if isinstance(source, str | PathLike):
            path = Path(os.fsdecode(source))
            with ledger.recording() as readings:
                model = Model(formats.read(path, None if member is None else str(member)))
            model.readings = tuple(readings)
            model.path = path
        elif getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
            model = Model(formats.read_message(source))
        else:
            raise ArgumentError(f"load takes a path or an onnx.ModelProto, not {type(source).__name__}")
    graph = model.graph
    graph.state.journal.before_first_edit = lambda: type_commits.take_baseline(graph)
    return model


def operator(name: str) -> Operator:
    """The portable operator of that name."""
    return OPERATORS[name]


def html(graph: Graph) -> str:
    """A graph as a notebook shows it."""
    from gerewrite.viewer.page import view

    return view(graph)._repr_html_()


def inline_foreign(builder: GraphBuilder, source: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Implements `Graph.inline` for the graph of another model."""
    from gerewrite.transforms import foreign_graphs

    return foreign_graphs.inline_foreign(builder, source, inputs)


def inline_call(builder: GraphBuilder, call: Node) -> list[Value] | None:
    """Implements `Graph.inline_call`."""
    from gerewrite.transforms import foreign_graphs

    return foreign_graphs.inline_call(builder, call)


def to_onnx(model: Model) -> Any:
    """Implements `Model.to_onnx`."""
    with bulk_work():
        _require_valid(model.graph, "the model is")
        return formats.to_message(model.graph)


def save(model: Model, path: str | PathLike[str], format: str | None) -> None:
    """Implements `Model.save`."""
    target = Path(os.fsdecode(path))
    with bulk_work(), ledger.recording(model.readings):
        chosen = formats.choose(model.graph, target, format)
        _require_valid(model.graph, f"{target} was not written, because the model is")
        formats.write(model.graph, target, chosen)


def _require_valid(graph: Graph, subject: str) -> None:
    state = graph.state
    if state.journal.before_first_edit is not None:
        return
    if new := invariants.beyond(invariants.check_graph(graph), state.types.baseline):
        raise InvariantError(f"{subject} not valid: {invariants.describe(new)}")
    type_commits.commit_types(graph)
