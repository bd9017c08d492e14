"""Describes nodes and values. What many of them share is stored once in a frame, and referred to by number."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable
from typing import Generic, TypeVar

from onnx.defs import OpSchema

from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import format_shape
from gerewrite.ir.internals import Role, attrs_of, dialect_of, input_descs_of, role_of, stream_of
from gerewrite.ir.node import Node
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.value import Value
from gerewrite.viewer import texts
from gerewrite.viewer.data import Attributes, Documentation, Kind, NodeData, TensorType

_KINDS: dict[Role, Kind] = {Role.OP: "op", Role.INPUT: "input", Role.CONST: "const", Role.OUTPUT: "output"}
_Row = TypeVar("_Row", bound=Hashable)


class PageTable(Generic[_Row]):
    """Numbers its rows in the order in which they first come."""

    def __init__(self) -> None:
        self._numbers: dict[_Row, int] = {}

    def number(self, row: _Row) -> int:
        return self._numbers.setdefault(row, len(self._numbers))

    def rows(self) -> list[_Row]:
        return list(self._numbers)


class Tables:
    """The tables of one frame."""

    def __init__(self) -> None:
        self.types = PageTable[TensorType]()
        self.attrs = PageTable[Attributes]()
        self.documentation = PageTable[Documentation]()

    def describe(self, node: Node) -> NodeData:
        """All about a node that does not refer to other nodes."""
        dialect = dialect_of(node.graph)
        data = NodeData(
            # A node without a name goes by that of its first result.
            name=node.name or next((value.name for value in node.outputs), ""),
            type=node.type,
            kind=_KINDS[role_of(node)],
            ins=[],
            outs=[(value.name, self.type_of(value)) for value in node.outputs],
        )
        if attributes := _attributes(node):
            data["attrs"] = self.attrs.number(attributes)
        if documentation := _documentation_of(node):
            data["documentation"] = self.documentation.number(documentation)
        if node.is_const:
            data["preview"] = texts.preview(dialect.tensor(node))
        stream = dialect.stream_id(node) if stream_of(node) is None else stream_of(node)
        if stream:
            data["stream"] = stream
        origin = node.origin
        if origin and (origin.passes or origin.names):
            data["origin"] = (list(map(str, origin.passes)), list(map(str, origin.names)))
        return data

    def type_of(self, value: Value) -> int:
        """The number of a value's type."""
        return self.types.number(_tensor_type(value, dialect_of(value.graph)))

    def type_at(self, node: Node, port: int, value: Value) -> int:
        """The number of the type in which a port reads `value`. In GE the port may state one of its own."""
        desc = input_descs_of(node).get(port)
        if node.graph.dialect != "ge" or desc is None or desc.dtype is None or desc.shape is None:
            return self.type_of(value)
        return self.types.number(_tensor_type(desc, dialect_of(node.graph)))


def _tensor_type(typed: Value | TensorDesc, dialect: Dialect) -> TensorType:
    shape = typed.shape
    dims = None if shape is None else format_shape(shape).removeprefix("[").removesuffix("]")
    return TensorType(texts.dtype_text(typed.dtype, dialect), dims, typed.format)


def _attributes(node: Node) -> Attributes:
    dialect = dialect_of(node.graph)
    listed = [("domain", node.domain)] if node.domain else []
    for name, value in attrs_of(node).items():
        is_previewed = node.is_const and name == "value"
        if not is_previewed:
            listed.append((str(name), texts.attribute_text(value, dialect)))
    return tuple(listed)


def _documentation_of(node: Node) -> Documentation | None:
    """What ONNX says of the operator, at the version that the opset selects. Only standard ones are documented."""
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
