"""Brings an ONNX graph to the opset of the graph that it is to be copied into."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from gerewrite.dialects.onnx import calls, schemas, upgrades
from gerewrite.dialects.onnx.dialect import domain_of
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.editing import type_records
from gerewrite.editing.checked_edit import checked_edit
from gerewrite.errors import SpellingError
from gerewrite.ir.clone import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.transforms import function_calls, opset_upgrade
from gerewrite.transforms.headers import edited_header
from gerewrite.transforms.respelling import Respell, as_portable, respell_nodes, settle
from gerewrite.verify import CheckSettings

# These take sequences and optionals, whose types inference does not follow, from that opset on.
_PASS_SEQUENCES = ("Identity", "If", "Loop")
_SEQUENCES_SINCE = 16


def set_opset(graph: Graph, opset: int, checks: CheckSettings) -> None:
    """Raise or lower the opset of a root graph, and inline the functions that stand in the way.

    Raises `InvariantError` or `SpellingError`, and changes nothing, if some node cannot be said at that opset.
    """
    old = onnx_dialect_of(graph).opset
    if opset >= old:
        opset_upgrade.upgrade(graph, opset, checks)
        return
    with graph.transaction():
        inline_where(graph, lambda node: not domain_of(node.domain) and _is_redefined(node.op_type, old, opset))
        _lower(graph, opset, checks)


def inline_where(graph: Graph, is_wanted: Callable[[onnx.NodeProto], bool]) -> bool:
    """Inline each function that has such a node in it, or in a function that it calls. Returns whether any has."""
    dialect = onnx_dialect_of(graph)
    keys = function_calls.with_callers(dialect, lambda function: any(map(is_wanted, calls.nodes_within(function))))
    if not keys:
        return False
    type_records.record_types(graph)
    for key in keys:
        function_calls.inline_calls(graph, dialect, key)
        for entry in dialect.functions[key].opset_import:
            dialect.added_opsets.setdefault(domain_of(entry.domain), entry.version)
    used = {(node.domain, node.type, node.overload) for node in graph.get_all_nodes()}
    with edited_header(graph) as header:
        calls.drop_uncalled(header, used.union(dialect.spare_functions).difference(keys))
    type_records.record_types(graph, keep_signature=True)
    return True


def _is_redefined(type: str, old: int, new: int) -> bool:
    before = schemas.schema_of(type, "", old)
    after = schemas.schema_of(type, "", new)
    return before is None or after is None or before.native.since_version != after.native.since_version


def _lower(graph: Graph, opset: int, checks: CheckSettings) -> None:
    """A portable operator is spelled anew. Another must mean at the old opset what it does at the new one."""
    old = onnx_dialect_of(graph).opset
    with checked_edit(graph, keep_signature=True) as edit:
        original = clone(graph)
        plans = _lowering_plans(graph, old, opset)
        header = onnx.ModelProto()
        header.CopyFrom(onnx_dialect_of(graph).header)
        opset_upgrade.import_opset(header, opset)
        doubts = respell_nodes(graph, header, plans, verify=checks.verify)
        edit.require_every_node_valid(f"it is not valid at opset {opset}", SpellingError)
    if any(_is_redefined(node.type, old, opset) for node in _operators(original)):
        settle(original, graph, doubts, checks)


def _lowering_plans(graph: Graph, old: int, opset: int) -> dict[Node, Respell]:
    plans = {}
    for node in _operators(graph):
        if not _is_redefined(node.type, old, opset):
            continue
        may_pass_sequence = node.type in _PASS_SEQUENCES and any(each.dtype is None for each in node.outputs)
        if may_pass_sequence and opset < _SEQUENCES_SINCE:
            raise SpellingError(f"{node.label} may pass a sequence on, which it cannot at opset {opset}")
        if (respell := as_portable(node)) is not None:
            plans[node] = respell
        elif schemas.schema_of(node.type, "", opset) is None or upgrades.differs(node.type, opset, old):
            raise SpellingError(f"{node.label} of opset {old} has no spelling at opset {opset}")
    return plans


def _operators(graph: Graph) -> list[Node]:
    return [node for node in graph.get_all_nodes() if node.is_operator and not node.domain]
