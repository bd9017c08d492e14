"""A model: a root graph, and what its file holds besides."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gerewrite.errors import ArgumentError
from gerewrite.ir import protocols
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto


class Model:
    """What `load` returns and passes run on. `path` is the file it came from, if any."""

    path: Path | None

    def __init__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph) or graph._outer is not None:
            raise ArgumentError(f"Model takes a root Graph, not {graph!r:.80}")
        self._graph = graph
        self.path = None

    @property
    def graph(self) -> Graph:
        """The root graph."""
        return self._graph

    def copy(self) -> Model:
        """An independent model. Large weights stay in their files, and are not read."""
        from gerewrite.ir.clone import clone

        with bulk_work():
            model = Model(clone(self._graph))
        model.path = self.path
        return model

    def to_onnx(self) -> ModelProto:
        """A new `onnx.ModelProto` that holds all its weights. Refuses what `save` refuses."""
        return protocols.services().to_onnx(self)

    def save(self, path: str | PathLike[str], format: str | None = None) -> None:
        """Write the model atomically, in the format that the suffix names unless `format` does.

        Raises `InvariantError` for a violation that the model did not have when it was loaded.
        """
        protocols.services().save(self, path, format)

    def _repr_html_(self) -> str:
        return self._graph._repr_html_()

    def __repr__(self) -> str:
        return f"<Model of {self._graph!r}>"
