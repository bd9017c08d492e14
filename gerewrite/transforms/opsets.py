"""Raises or lowers an ONNX model's opset, node by node, so that all else stays as it was.

A node whose definition changed is spelled anew. A function that holds such a node is inlined first, since the new
spelling may depend on the types and the attributes of each call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import onnx

from gerewrite.analysis import assumptions
from gerewrite.dialects.onnx import calls, upgrades
from gerewrite.dialects.onnx.dialect import OnnxDialect, domain_of
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.editing import type_records
from gerewrite.editing.checked_edit import checked_edit
from gerewrite.editing.preconditions import Preconditions
from gerewrite.errors import InvariantError, LoweringError, UsageError
from gerewrite.ir.clone import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, state_of
from gerewrite.ir.node import Node
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms import function_calls, opset_lowering, opset_upgrade, quantization_pairs
from gerewrite.transforms.headers import edited_header
from gerewrite.transforms.respelling import Respelling, settle
from gerewrite.verify import CheckSettings
from gerewrite.verify.runtime import kernels


def set_opset(graph: Graph, opset: int, checks: CheckSettings) -> list[ModelCheck]:
    """Raise or lower the opset of a root graph's default domain. Returns its check, if it had one.

    If that cannot be done, nothing is changed and `InvariantError` is raised. On the way down, that is a
    `LoweringError` if certain nodes stand in the way.
    """
    dialect = dialect_of(graph)
    if not isinstance(dialect, OnnxDialect):
        raise UsageError("a GE graph has no opset")
    old = dialect.opset
    if opset == old:
        return []
    newest = onnx.defs.onnx_opset_version()
    if not min(old, upgrades.FIRST_OPSET) <= opset <= newest:
        raise UsageError(f"the opset must be from {min(old, upgrades.FIRST_OPSET)} to {newest}, not {opset}")
    direction = opset_upgrade if opset > old else opset_lowering
    type_records.record_types(graph)
    before = clone(graph)
    with graph.transaction():
        _require_one_meaning(dialect)
        keys = function_calls.with_callers(dialect, lambda function: direction.must_inline(function, old, opset))
        callers = _inline(graph, keys)
        with _sizes_for(graph, checks, lowers=opset < old), checked_edit(graph, keep_signature=True) as edit:
            probes = kernels.probes_of(graph)
            plans = direction.plans(graph, old, opset)
            respelling = Respelling(graph)
            with edited_header(graph) as header:
                _import_opset(header, opset)
            respelling.build(plans)
            # The checks take far longer than the spelling, so what cannot be spelled is told first.
            _require_none(respelling.obstacles, callers, old, opset)
            doubts = respelling.install(checks)
            _require_none(respelling.obstacles, callers, old, opset)
            quantization_pairs.state_implied_pairs(graph, old)
            with edited_header(graph) as header:
                direction.set_ir_version(header, graph)
            edit.require_every_node_valid(f"the model is not valid at opset {opset}")
            kernels.require_support(graph, probes, must_run=checks.verify and checks.required)
        return [settle(before, graph, doubts, checks)]


def _sizes_for(graph: Graph, checks: CheckSettings, *, lowers: bool) -> AbstractContextManager[object]:
    """Some older spellings are simpler where sizes are equal or are not 0. That must not rest on their names."""
    inference_context = state_of(graph).types.inference_context
    if not lowers or inference_context.sizes or inference_context.words:
        return nullcontext()
    return Preconditions(graph, assumptions.still_about(graph, checks.assume)).in_force()


def inline_where(graph: Graph, is_wanted: Callable[[onnx.NodeProto], bool]) -> bool:
    """Inline each function that has such a node in it, or in a function that it calls. Returns whether any has."""
    dialect = onnx_dialect_of(graph)
    keys = function_calls.with_callers(dialect, lambda function: any(map(is_wanted, calls.nodes_within(function))))
    _inline(graph, keys)
    return bool(keys)


def _inline(graph: Graph, keys: Sequence[calls.Key]) -> dict[Node, Node]:
    """Inline these functions and drop them. Returns, for each new node, the call that the model had in its place."""
    callers: dict[Node, Node] = {}
    if not keys:
        return callers
    dialect = onnx_dialect_of(graph)
    type_records.record_types(graph)
    for key in keys:
        for node, call in function_calls.inline_calls(graph, dialect, key).items():
            callers[node] = callers.get(call, call)
        for entry in dialect.functions[key].opset_import:
            dialect.added_opsets.setdefault(domain_of(entry.domain), entry.version)
    used = {(node.domain, node.type, node.overload) for node in graph.get_all_nodes()}
    with edited_header(graph) as header:
        calls.drop_uncalled(header, used.union(dialect.spare_functions).difference(keys))
    type_records.record_types(graph, keep_signature=True)
    return callers


def _require_one_meaning(dialect: OnnxDialect) -> None:
    """A function may import another opset than its model does, but not if that changes one of its operators."""
    for function in dialect.functions.values():
        imports = {domain_of(entry.domain): entry.version for entry in function.opset_import}
        own = imports.get("", dialect.opset)
        for type in calls.standard_types(function):
            if upgrades.differs(type, min(own, dialect.opset), max(own, dialect.opset)):
                raise InvariantError(
                    f"cannot change the opset: the function {function.name!r} imports opset {own} and the model "
                    f"{dialect.opset}, between which {type} changes"
                )


def _import_opset(header: onnx.ModelProto, opset: int) -> None:
    """Have a model and its functions import this version of the default domain."""
    if all(domain_of(entry.domain) for entry in header.opset_import):
        header.opset_import.add(domain="")
    imports = [*header.opset_import, *(entry for function in header.functions for entry in function.opset_import)]
    for entry in imports:
        if not domain_of(entry.domain):
            entry.version = opset


def _require_none(obstacles: Mapping[Node, str], callers: Mapping[Node, Node], old: int, opset: int) -> None:
    """Raise if some nodes cannot be written at the new opset."""
    if not obstacles:
        return
    if opset > old:
        node, reason = next(iter(obstacles.items()))
        raise InvariantError(f"cannot raise {node.label} to opset {opset}: {reason}")
    reasons: dict[Node, dict[str, None]] = {}
    for node, reason in obstacles.items():
        told = f"{node.type} in its body: {reason}" if node in callers else reason
        reasons.setdefault(callers.get(node, node), {})[told] = None
    raise LoweringError.at_opset(opset, {node: "; ".join(own) for node, own in reasons.items()})
