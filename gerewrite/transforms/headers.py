"""Changes to what an ONNX model has besides its graph: its opsets and its functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of
from gerewrite.ir.journal import Edit


@contextmanager
def edited_header(graph: Graph) -> Iterator[onnx.ModelProto]:
    """A copy of the model's header to edit in the block. It then takes the header's place, as one edit."""
    dialect = onnx_dialect_of(graph)
    header = onnx.ModelProto()
    header.CopyFrom(dialect.header)
    yield header
    set_header(graph, header)


def set_header(graph: Graph, header: onnx.ModelProto) -> None:
    """Have `header`, which nobody may change afterwards, take the place of the model's."""
    dialect = onnx_dialect_of(graph)
    journal_of(graph).write(_SetHeader(dialect, dialect.header, header))


class _SetHeader(Edit[OnnxDialect, onnx.ModelProto]):
    __slots__ = ()

    def store(self, value: onnx.ModelProto) -> None:
        self.subject.adopt(value)
