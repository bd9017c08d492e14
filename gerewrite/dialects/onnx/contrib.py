"""The regular spelling of an operator of another domain, such as com.microsoft. Its declaration is its only schema."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from gerewrite.dialects.table import reads_undeclared_output
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call
from gerewrite.ir.value import Value
from gerewrite.ops.portable import OnnxName, Portable

if TYPE_CHECKING:
    from gerewrite.dialects.onnx.dialect import OnnxDialect


def read(op: Portable, node: Node) -> Call | None:
    """A node with an attribute, a value of one or an output that is not declared is no instance."""
    attrs = {key: value for key, value in node.frozen_attrs().items() if not key.startswith("__")}
    if not all(map(op.knows, attrs)) or not op.allows(attrs) or reads_undeclared_output(op, node):
        return None
    return Call(node.operands, attrs)


def write(
    op: Portable, name: OnnxName, builder: GraphBuilder, inputs: Sequence[Value | None], attrs: Mapping[str, object]
) -> Sequence[Value]:
    """Every attribute is written, since the runtime's defaults cannot be looked up."""
    ports = list(inputs)
    while ports and ports[-1] is None and op.port(len(ports) - 1).optional:
        ports.pop()
    stored = {key: freeze(value) for key, value in attrs.items() if value is not None}
    cast("OnnxDialect", builder.graph.state.dialect).added_opsets.setdefault(name.domain, op.version)
    return builder.node(name.type, ports, stored, op.output_count(attrs, builder.outputs) or 1, name.domain).outputs
