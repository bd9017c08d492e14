"""`load`: read a model."""

from __future__ import annotations

import os
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gerewrite.dialects import formats
from gerewrite.editing import type_records
from gerewrite.errors import ArgumentError
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model

if TYPE_CHECKING:
    from onnx import ModelProto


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
            model.readings = tuple(readings)
            model.path = path
        elif _is_onnx_model(source):
            model = Model(formats.read_message(source))
        else:
            raise ArgumentError(f"load takes a path or an onnx.ModelProto, not {type(source).__name__}")
    graph = model.graph
    graph.state.journal.before_first_edit = lambda: type_records.take_baseline(graph)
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
