"""Changes to what an ONNX model has besides its graph: its opsets and its functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.dialects.onnx.function_graphs import dialect_of
from gerewrite.ir.graph import Graph


@contextmanager
def edited_header(graph: Graph) -> Iterator[onnx.ModelProto]:
    """A copy of the model's header to edit in the block. It then takes the header's place, as one edit."""
    dialect = dialect_of(graph)
    header = onnx.ModelProto()
    header.CopyFrom(dialect.header)
    yield header
    graph._book.journal.write(_store, dialect, None, dialect.header, header)


def _store(dialect: OnnxDialect, _: None, header: onnx.ModelProto) -> None:
    dialect.adopt(header)
