"""What `set_opset` does on the way down."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from gerewrite.dialects.onnx import calls, schemas, upgrades
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.transforms.respelling import Respell, as_portable

# These take sequences and optionals, whose types inference does not follow, from that opset on.
_PASS_SEQUENCES = ("Identity", "If", "Loop")
_SEQUENCES_SINCE = 16


def must_inline(function: onnx.FunctionProto, old: int, new: int) -> bool:
    """Whether a function cannot stay as it is."""
    return any(_is_redefined(type, old, new) for type in calls.standard_types(function))


def plans(graph: Graph, old: int, new: int) -> dict[Node, Respell]:
    """How to build each node that may have to change."""
    operators = (node for node in graph.get_all_nodes() if node.is_operator and not node.domain)
    return {node: _plan(node, old, new) for node in operators if _is_redefined(node.type, old, new)}


def set_ir_version(header: onnx.ModelProto, graph: Graph) -> None:
    """Lower it as far as the model allows."""
    if not header.functions:
        needed = onnx.helper.find_min_ir_version_for(list(header.opset_import), ignore_unknown=True)
        header.ir_version = min(header.ir_version, max(needed, 4))


def _is_redefined(type: str, old: int, new: int) -> bool:
    before = schemas.schema_of(type, "", old)
    after = schemas.schema_of(type, "", new)
    return before is None or after is None or before.native.since_version != after.native.since_version


def _plan(node: Node, old: int, new: int) -> Respell:
    portable = as_portable(node)

    def respell(builder: GraphBuilder) -> Sequence[Value]:
        may_pass_sequence = node.type in _PASS_SEQUENCES and any(each.dtype is None for each in node.outputs)
        if may_pass_sequence and new < _SEQUENCES_SINCE:
            raise SpellingError("it may pass a sequence on")
        if portable is not None:
            return portable(builder)
        if schemas.schema_of(node.type, "", new) is None or upgrades.differs(node.type, new, old):
            raise SpellingError("it has no spelling there")
        return node.outputs

    return respell
