"""Describes nodes and values. What many of them share is stored once in a frame, and referred to by number."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from onnx.defs import OpSchema

from gerewrite.commands.loading import result_names
from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.dialects.onnx.function_graphs import own_domain
from gerewrite.ir import order
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import Dim, Shape, Symbol, format_dim, format_shape, is_unknown
from gerewrite.ir.internals import (
    Role,
    attrs_of,
    desc_of,
    dialect_of,
    input_descs_of,
    inputs_of,
    role_of,
    shown_name_of,
    stream_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.value import Value
from gerewrite.viewer import texts
from gerewrite.viewer.data import Attributes, Documentation, Kind, NodeData, TensorType

_KINDS: dict[Role, Kind] = {Role.OP: "op", Role.INPUT: "input", Role.CONST: "const", Role.OUTPUT: "output"}
_Row = TypeVar("_Row", bound=Hashable)
# A size that is computed from others gets a short name if its formula is longer than this.
_MAX_FORMULA = 16
# What ONNX's shape inference writes into a file for a size that it does not know.
_MADE_UP = re.compile(r"unk__\d+")


class Port(NamedTuple):
    """What a node reads, the port's name, and the number of the type."""

    value: Value
    name: str
    type: int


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
        self._formulas = PageTable[Symbol]()
        self.attrs = PageTable[Attributes]()
        self.documentation = PageTable[Documentation]()

    def describe(self, node: Node) -> NodeData:
        """All about a node that does not refer to other nodes."""
        dialect = dialect_of(node.graph)
        data = NodeData(
            name=shown_name_of(node),
            type=node.type,
            kind=_KINDS[role_of(node)],
            ins=[],
            outs=list(zip(result_names(node), map(self.type_of, node.outputs), strict=True)),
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

    def ports(self, node: Node) -> list[Port]:
        """A node's inputs, and then what its subgraphs capture."""
        # The names of the readable dump, so that the page and `info --graph` agree.
        names = dict(enumerate(dialect_of(node.graph).printed(node)[0])) if inputs_of(node) else {}
        ports = [
            Port(value, names.get(index, ""), self.type_at(node, index, value))
            for index, value in enumerate(inputs_of(node))
            if value is not None
        ]
        if node.subgraphs:
            captured = dict.fromkeys(order.reads(node)[len(ports) :])
            ports += [Port(value, "captured", self.type_of(value)) for value in captured]
        return ports

    def type_of(self, value: Value) -> int:
        """The number of a value's type. Where inference knows less than the file declares, the file has its say."""
        desc = desc_of(value)
        shape = _filled_in(value.shape, None if desc is None else desc.shape)
        inferred = None if shape == value.shape else format_shape(value.shape)
        return self._type(value, shape, inferred, dialect_of(value.graph))

    def type_at(self, node: Node, port: int, value: Value) -> int:
        """The number of the type in which a port reads `value`. In GE the port may state one of its own."""
        desc = input_descs_of(node).get(port)
        if node.graph.dialect != "ge" or desc is None or desc.dtype is None or desc.shape is None:
            return self.type_of(value)
        return self._type(desc, desc.shape, None, dialect_of(node.graph))

    def formulas(self) -> dict[str, str]:
        """What each short name of a size stands for."""
        return {self._dim_text(dim): format_dim(dim) for dim in self._formulas.rows()}

    def _type(self, typed: Value | TensorDesc, shape: Shape | None, inferred: str | None, dialect: Dialect) -> int:
        dims = None if shape is None else tuple(map(self._dim_text, shape))
        return self.types.number(TensorType(texts.dtype_text(typed.dtype, dialect), dims, typed.format, inferred))

    def _dim_text(self, dim: Dim) -> str:
        text = format_dim(dim)
        if isinstance(dim, Symbol) and not dim.is_plain and len(text) > _MAX_FORMULA:
            return f"ƒ{self._formulas.number(dim) + 1}"
        return text


def _filled_in(inferred: Shape | None, declared: Shape | None) -> Shape | None:
    if inferred is None:
        return declared
    if declared is None or len(declared) != len(inferred):
        return inferred
    return tuple(
        stated if _says_more(stated, known) else known for known, stated in zip(inferred, declared, strict=True)
    )


def _says_more(declared: Dim, inferred: Dim) -> bool:
    if isinstance(declared, int):
        return not isinstance(inferred, int)
    return is_unknown(inferred) and not is_unknown(declared) and not _MADE_UP.fullmatch(declared)


def _attributes(node: Node) -> Attributes:
    dialect = dialect_of(node.graph)
    listed = [("domain", domain)] if (domain := own_domain(node)) else []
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
