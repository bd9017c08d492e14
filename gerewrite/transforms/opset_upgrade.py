"""What `set_opset` does on the way up."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from gerewrite.dialects import formats
from gerewrite.dialects.onnx import calls, upgrades
from gerewrite.errors import InvariantError, SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import inline
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, inputs_of, stored_name_of
from gerewrite.ir.node import InPort, Node
from gerewrite.ir.value import Value
from gerewrite.transforms.respelling import Respell, as_portable
from gerewrite.transforms.respelling_check import LoneNode


def must_inline(function: onnx.FunctionProto, old: int, new: int) -> bool:
    """Whether a function cannot stay as it is."""
    return any(upgrades.differs(type, old, new) for type in calls.standard_types(function))


def plans(graph: Graph, old: int, new: int) -> dict[Node, Respell]:
    """How to build each node that has to change."""
    return {node: _plan(node, old, new) for node in graph.get_all_nodes() if _must_change(node, old, new)}


def set_ir_version(header: onnx.ModelProto, graph: Graph) -> None:
    """Raise it to what the graph's opset needs."""
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", graph.opset or 0)], ignore_unknown=True)
    header.ir_version = max(header.ir_version, needed)


def _must_change(node: Node, old: int, new: int) -> bool:
    is_standard = node.is_operator and not node.domain and bool(node.outputs)
    return is_standard and upgrades.differs(node.type, old, new)


def _plan(node: Node, old: int, opset: int) -> Respell:
    """How to build the node at the new opset. It reads its operands when it runs, since they may be replaced first."""
    declarations = dialect_of(node.graph).table.declarations  # type: ignore[attr-defined]
    if declarations.is_malformed(node):
        raise InvariantError(f"cannot raise {node.label} to opset {opset}: it is not valid at opset {old}")
    if upgrades.covers(node.type, old):
        return lambda builder: upgrades.respell(builder, node, old)
    # What is left has a definition from before opset 7.
    return as_portable(node) or _by_onnx_converter(node, opset)


def _by_onnx_converter(node: Node, opset: int) -> Respell:
    """Have ONNX's version converter raise a model that has this node alone."""
    lone = LoneNode(node, dialect_of(node.graph))
    twins = lone.twins
    fed = {
        twin.name: port for port, value in enumerate(inputs_of(node)) if value and not (twin := twins[value]).is_const
    }
    try:
        message = onnx.version_converter.convert_version(formats.to_message(lone.graph), opset)
    except Exception as error:
        cause = " ".join(str(error).rpartition("failed: ")[2].split())[:200]
        raise InvariantError(f"cannot raise {node.label} to opset {opset}: {cause}") from None
    converted = formats.read_message(message)
    if opset >= 11:
        for resize in converted.find("Resize"):
            # What an Upsample meant, which the converter leaves out.
            resize.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def respell(builder: GraphBuilder) -> Sequence[Value]:
        if converted.inputs and any(value.name not in fed for value in converted.inputs):
            raise SpellingError("its subgraph reads outer values")
        results = iter(inline(builder, converted, [InPort(node, fed[value.name]).value for value in converted.inputs]))
        return [next(results) if stored_name_of(value) else value for value in node.outputs]

    return respell
