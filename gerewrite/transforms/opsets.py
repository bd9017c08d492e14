"""Brings an ONNX graph to the opset of the graph that it is to be copied into."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Sequence

import onnx

from gerewrite.analysis import invariants, settling
from gerewrite.analysis.numeric.models import compare_models
from gerewrite.dialects.onnx import calls, schemas, upgrades
from gerewrite.dialects.onnx.dialect import domain_of
from gerewrite.dialects.onnx.function_graphs import dialect_of, function_of
from gerewrite.errors import GerewriteWarning, InvariantError, SpellingError
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.cloning import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.operator import building
from gerewrite.ir.value import Value
from gerewrite.rewrite import splicing, upgrading
from gerewrite.transforms.headers import edited_header


def raise_opset(graph: Graph, opset: int, *, verify: bool) -> None:
    """`--opset`. It inlines no function unasked, but those that have been inlined are not in its way."""
    if graph.dialect == "onnx" and dialect_of(graph).functions:
        _drop_uncalled(graph)
    upgrading.upgrade(graph, opset, verify=verify)


def set_opset(graph: Graph, opset: int, *, verify: bool = True) -> None:
    """Raise or lower the opset of a root graph, and inline the functions that stand in the way.

    Raises `InvariantError` or `SpellingError`, and changes nothing, if some node cannot be said at that opset.
    """
    old = dialect_of(graph).opset
    if opset == old:
        return
    differs = upgrades.differs if opset > old else _is_redefined
    with graph.transaction():
        inline_where(graph, lambda node: not domain_of(node.domain) and differs(node.op_type, old, opset))
        if opset > old:
            upgrading.upgrade(graph, opset, verify=verify)
        else:
            _lower(graph, opset, verify=verify)


def inline_where(graph: Graph, is_wanted: Callable[[onnx.NodeProto], bool]) -> bool:
    """Inline each function that has such a node in it, or in a function that it calls. Returns whether any has."""
    known = dialect_of(graph).functions
    direct = {key for key, function in known.items() if any(map(is_wanted, calls.nodes_within(function)))}
    wanted = {key for key, function in known.items() if direct & {key, *calls.called_from([function], known)}}
    if not wanted:
        return False

    def is_wanted_call(node: Node) -> bool:
        return (function := function_of(node)) is not None and calls.key_of(function) in wanted

    settling.settle(graph)
    while found := list(filter(is_wanted_call, graph.get_all_nodes())):
        for call in found:
            _replace(call, functools.partial(_inlined, call))
    _drop_uncalled(graph, wanted)
    settling.settle(graph, keep_signature=True)
    return True


def _drop_uncalled(graph: Graph, unwanted: Collection[calls.Key] = ()) -> None:
    """The functions that never had a call stay, unless they are `unwanted`."""
    used = {(node.domain, node.type, node.overload) for node in graph.get_all_nodes()}
    with edited_header(graph) as header:
        calls.drop_uncalled(header, used.union(dialect_of(graph).spare_functions).difference(unwanted))


def _inlined(call: Node, builder: GraphBuilder) -> list[Value]:
    with building(builder):
        return call.graph.inline_call(call) or []


def _is_redefined(type: str, old: int, new: int) -> bool:
    before, after = schemas.schema_of(type, "", old), schemas.schema_of(type, "", new)
    return before is None or after is None or before.native.since_version != after.native.since_version


def _lower(graph: Graph, opset: int, *, verify: bool) -> None:
    """A portable operator is spelled anew. Another must mean at the old opset what it does at the new one."""
    old = dialect_of(graph).opset
    settling.settle(graph)
    original, known = clone(graph), invariants.check_graph(graph)
    plans = []
    for node in graph.get_all_nodes():
        if node._role is not Role.OP or node.domain or not _is_redefined(node.type, old, opset):
            continue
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
    settling.settle(graph, keep_signature=True)
    if not verify or not any(_is_redefined(node.type, old, opset) for node in _operators(original)):
        return
    comparison = compare_models(original, graph)
    if comparison.verdict == "different":
        raise InvariantError(f"at opset {opset} it would give other values: {comparison.detail}")
    if comparison.verdict != "equal":
        message = f"the change of {graph.name!r} from opset {old} to {opset} is unverified: {comparison.detail}"
        warnings.warn(message, GerewriteWarning, 2)


def _operators(graph: Graph) -> list[Node]:
    return [node for node in graph.get_all_nodes() if node._role is Role.OP and not node.domain]


def _replace(node: Node, build: Callable[[GraphBuilder], Sequence[Value]]) -> None:
    builder = GraphBuilder(node.graph, node, node.name or node.outputs[0].name)
    results = build(builder)
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.uses or not old.index]
    created = dict.fromkeys(builder.created)
    splicing.inherit_types(pairs, created)
    splicing.splice(pairs, [node], created)
    if node.name and (last := pairs[0][1].producer) in created and not last._implicit:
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
