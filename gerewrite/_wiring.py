"""Joins the layers: this module is the `Services` that the IR calls."""

from __future__ import annotations

import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gerewrite.analysis import invariants
from gerewrite.analysis.inference import infer
from gerewrite.dialects import formats
from gerewrite.dialects.dumps import dump
from gerewrite.dialects.formats import new_dialect
from gerewrite.dialects.readable import render
from gerewrite.editing import type_records
from gerewrite.errors import InvariantError
from gerewrite.files import read_log
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import state_of
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = [
    "dump",
    "html",
    "infer",
    "inline_call",
    "inline_foreign",
    "new_dialect",
    "operator",
    "render",
    "save",
    "to_onnx",
]


def operator(name: str) -> Operator:
    """The portable operator of that name."""
    return OPERATORS[name]


def html(graph: Graph) -> str:
    """A graph as a notebook shows it."""
    from gerewrite.viewer.viewing import view

    return view(graph)._repr_html_()


def inline_foreign(builder: GraphBuilder, source: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Implements `Graph.inline` for the graph of another model."""
    from gerewrite.transforms import foreign_graphs

    return foreign_graphs.inline_foreign(builder, source, inputs)


def inline_call(builder: GraphBuilder, call: Node) -> list[Value] | None:
    """Implements `Graph.inline_call`."""
    from gerewrite.transforms import foreign_graphs

    return foreign_graphs.inline_call(builder, call)


def to_onnx(model: Model) -> ModelProto:
    """Implements `Model.to_onnx`."""
    with bulk_work():
        _require_valid(model.graph, "the model is")
        message: ModelProto = formats.to_message(model.graph)
        return message


def save(model: Model, path: str | PathLike[str], format: str | None) -> None:
    """Implements `Model.save`."""
    target = Path(os.fsdecode(path))
    with bulk_work(), read_log.recording(state_of(model.graph).readings):
        chosen = formats.choose(model.graph, target, format)
        _require_valid(model.graph, f"{target} was not written, because the model is")
        formats.write(model.graph, target, chosen)


def _require_valid(graph: Graph, subject: str) -> None:
    state = state_of(graph)
    if state.journal.is_untouched:
        return
    if new := invariants.beyond(invariants.check_graph(graph), state.types.baseline):
        raise InvariantError(f"{subject} not valid: {invariants.describe(new)}")
    type_records.record_types(graph)
