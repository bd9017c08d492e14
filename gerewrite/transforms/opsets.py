"""Brings an ONNX graph to the opset of the graph that it is to be copied into."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import onnx

from gerewrite.analysis import invariants, type_commits
from gerewrite.dialects.onnx import calls, schemas, upgrades
from gerewrite.dialects.onnx.dialect import domain_of
from gerewrite.dialects.onnx.function_graphs import dialect_of
from gerewrite.errors import GerewriteWarning, InvariantError, SpellingError
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.clone import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value
from gerewrite.rewrite import function_calls, splice
from gerewrite.transforms import opset_upgrade
from gerewrite.transforms.headers import edited_header
from gerewrite.verify.models import compare_models

# These take sequences and optionals, whose types inference does not follow, from that opset on.
_PASS_SEQUENCES, _SEQUENCES_SINCE = ("Identity", "If", "Loop"), 16


def set_opset(graph: Graph, opset: int, *, verify: bool = True) -> None:
    """Raise or lower the opset of a root graph, and inline the functions that stand in the way.

    Raises `InvariantError` or `SpellingError`, and changes nothing, if some node cannot be said at that opset.
    """
    old = dialect_of(graph).opset
    if opset >= old:
        opset_upgrade.upgrade(graph, opset, verify=verify)
        return
    with graph.transaction():
        inline_where(graph, lambda node: not domain_of(node.domain) and _is_redefined(node.op_type, old, opset))
        _lower(graph, opset, verify=verify)


def inline_where(graph: Graph, is_wanted: Callable[[onnx.NodeProto], bool]) -> bool:
    """Inline each function that has such a node in it, or in a function that it calls. Returns whether any has."""
    dialect = dialect_of(graph)
    keys = function_calls.with_callers(dialect, lambda function: any(map(is_wanted, calls.nodes_within(function))))
    if not keys:
        return False
    type_commits.commit_types(graph)
    for key in keys:
        function_calls.inline_calls(graph, dialect, key)
        for entry in dialect.functions[key].opset_import:
            dialect.added_opsets.setdefault(domain_of(entry.domain), entry.version)
    used = {(node.domain, node.type, node.overload) for node in graph.get_all_nodes()}
    with edited_header(graph) as header:
        calls.drop_uncalled(header, used.union(dialect.spare_functions).difference(keys))
    type_commits.commit_types(graph, keep_signature=True)
    return True


def _is_redefined(type: str, old: int, new: int) -> bool:
    before, after = schemas.schema_of(type, "", old), schemas.schema_of(type, "", new)
    return before is None or after is None or before.native.since_version != after.native.since_version


def _lower(graph: Graph, opset: int, *, verify: bool) -> None:
    """A portable operator is spelled anew. Another must mean at the old opset what it does at the new one."""
    old = dialect_of(graph).opset
    type_commits.commit_types(graph)
    original, known = clone(graph), invariants.check_graph(graph)
    plans = []
    for node in graph.get_all_nodes():
        if node.role is not Role.OP or node.domain or not _is_redefined(node.type, old, opset):
            continue
        if (
            node.type in _PASS_SEQUENCES
            and opset < _SEQUENCES_SINCE
            and any(each.dtype is None for each in node.outputs)
        ):
            raise SpellingError(f"{node.label} may pass a sequence on, which it cannot at opset {opset}")
        if node.portable() is not None:
            plans.append((node, _respelling(node)))
        elif schemas.schema_of(node.type, "", opset) is None or upgrades.differs(node.type, opset, old):
            raise SpellingError(f"{node.label} of opset {old} has no spelling at opset {opset}")
    with edited_header(graph) as header:
        for body in (header, *header.functions):
            for entry in body.opset_import:  # type: ignore[attr-defined]
                if not domain_of(entry.domain):
                    entry.version = opset
    for node, respell in plans:
        _replace(node, respell)
    for node in graph.get_all_nodes():
        if found := invariants.beyond(invariants.check_node(node), known):
            raise SpellingError(f"it is not valid at opset {opset}: {invariants.describe(found)}")
    type_commits.commit_types(graph, keep_signature=True)
    if not verify or not any(_is_redefined(node.type, old, opset) for node in _operators(original)):
        return
    comparison = compare_models(original, graph)
    if comparison.verdict == "different":
        raise InvariantError(f"at opset {opset} it would give other values: {comparison.detail}")
    if comparison.verdict != "equal":
        message = f"the change of {graph.name!r} from opset {old} to {opset} is unverified: {comparison.detail}"
        warnings.warn(message, GerewriteWarning, 2)


def _operators(graph: Graph) -> list[Node]:
    return [node for node in graph.get_all_nodes() if node.role is Role.OP and not node.domain]


def _replace(node: Node, build: Callable[[GraphBuilder], Sequence[Value]]) -> None:
    builder = GraphBuilder(node.graph, node, node.name or node.outputs[0].name)
    results = build(builder)
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.uses or not old.index]
    created = dict.fromkeys(builder.created)
    splice.inherit_types(pairs, created)
    splice.splice(pairs, [node], created)
    if node.name and (last := pairs[0][1].producer) in created and not last.is_implicit:
        edits.set_node_name(last, node.name)


def _respelling(node: Node) -> Callable[[GraphBuilder], Sequence[Value]]:
    """How to build a portable node again. It reads its operands when it runs, since they may be replaced first."""
    call = node.portable()
    assert call is not None
    ports = {value: port for port, value in enumerate(node.inputs) if value is not None}
    attrs = {**call.attrs, "outputs": len(node.outputs)} if node.type == "Split" else call.attrs

    def respell(builder: GraphBuilder) -> Sequence[Value]:
        operands = [node.inputs[ports[value]] if value in ports else value for value in call.inputs]
        return builder.build(call.op, operands, attrs)[1]

    return respell
