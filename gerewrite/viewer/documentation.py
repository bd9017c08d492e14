"""What ONNX's own definitions say about an operator."""

from __future__ import annotations

import functools
import inspect

from onnx.defs import OpSchema

from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.node import Node
from gerewrite.viewer.data import Documentation


def documentation_of(node: Node) -> Documentation | None:
    """That of the version which the model's opset selects. Only ONNX's standard operators have any."""
    dialect = dialect_of(node.graph)
    if not isinstance(dialect, OnnxDialect):
        return None
    schema = dialect.schema(node)
    return None if schema is None else _documentation(schema.native)


@functools.cache
def _documentation(schema: OpSchema) -> Documentation:
    ports = [(port.name, port.description) for port in (*schema.inputs, *schema.outputs)]
    attributes = [(name, attribute.description) for name, attribute in sorted(schema.attributes.items())]
    title = f"{schema.name}, version {schema.since_version}"
    return Documentation(title, inspect.cleandoc(schema.doc or ""), (*ports, *attributes))
