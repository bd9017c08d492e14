"""Raises an ONNX model's opset, node by node, so that all else stays as it was.

A node whose definition changed is spelled anew. A function that holds such a node is inlined first, since the new
spelling may depend on the types and the attributes of each call.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from gerewrite.dialects import formats
from gerewrite.dialects.onnx import upgrades
from gerewrite.dialects.onnx.calls import nodes_within
from gerewrite.dialects.onnx.dialect import OnnxDialect, domain_of
from gerewrite.editing import type_records
from gerewrite.editing.checked_edit import checked_edit
from gerewrite.errors import InvariantError, SpellingError, UsageError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.clone import clone
from gerewrite.ir.copies import inline
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, inputs_of, stored_name_of
from gerewrite.ir.node import InPort, Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms import function_calls
from gerewrite.transforms.headers import set_header
from gerewrite.transforms.respelling import Respell, as_portable, respell_nodes, settle
from gerewrite.transforms.respelling_check import LoneNode
from gerewrite.verify.checks import CheckSettings
from gerewrite.verify.runtime import kernels


def upgrade(graph: Graph, opset: int, checks: CheckSettings) -> list[ModelCheck]:
    """Raise the opset of the default domain, or raise an error and change nothing. Returns its check, if it had one."""
    dialect = dialect_of(graph)
    if not isinstance(dialect, OnnxDialect):
        raise UsageError("a GE graph has no opset")
    if not dialect.opset <= opset <= onnx.defs.onnx_opset_version():
        raise UsageError(
            f"the model has opset {dialect.opset}, which can only be raised, up to {onnx.defs.onnx_opset_version()}"
        )
    if opset == dialect.opset:
        return []
    type_records.record_types(graph)
    old = dialect.opset
    before = clone(graph)
    with graph.transaction():
        inlined = function_calls.with_callers(dialect, lambda function: _must_inline(function, old, opset))
        if inlined:
            _inline(graph, dialect, inlined)
        with checked_edit(graph, keep_signature=True) as edit:
            probes = kernels.probes_of(graph)
            plans = {node: _plan(node, old, opset) for node in graph.get_all_nodes() if _must_change(node, old, opset)}
            header = _at_opset(dialect.header, opset)
            doubts = respell_nodes(graph, header, plans, verify=checks.verify)
            edit.require_every_node_valid(f"the model is not valid at opset {opset}")
            kernels.require_support(graph, probes, must_run=checks.verify and checks.required)
        return [settle(before, graph, doubts, checks)]


def import_opset(header: onnx.ModelProto, opset: int) -> None:
    """Have a model and its functions import this version of the default domain."""
    imports = [*header.opset_import, *(entry for function in header.functions for entry in function.opset_import)]
    for entry in imports:
        if not domain_of(entry.domain):
            entry.version = opset


def _at_opset(original: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    header = onnx.ModelProto()
    header.CopyFrom(original)
    if not any(not domain_of(entry.domain) for entry in header.opset_import):
        header.opset_import.add(domain="")
    import_opset(header, opset)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True)
    header.ir_version = max(header.ir_version, needed)
    return header


def _must_inline(function: onnx.FunctionProto, old: int, new: int) -> bool:
    own = next((entry.version for entry in function.opset_import if not domain_of(entry.domain)), old)
    types = {node.op_type for node in nodes_within(function) if not domain_of(node.domain)}
    for type in sorted(types):
        if upgrades.differs(type, min(own, old), max(own, old)):
            raise InvariantError(
                f"cannot raise the opset: the function {function.name!r} imports opset {own} and the model {old}, "
                f"between which {type} changes"
            )
    return any(upgrades.differs(type, old, new) for type in types)


def _inline(graph: Graph, dialect: OnnxDialect, keys: Sequence[function_calls.Key]) -> None:
    """Inline these functions and drop them. The model takes over the domains that they import."""
    header = onnx.ModelProto()
    header.CopyFrom(dialect.header)
    imported = set(dialect.opsets)
    for key in keys:
        function_calls.inline_calls(graph, dialect, key)
        for entry in dialect.functions[key].opset_import:
            if domain_of(entry.domain) not in imported:
                imported.add(domain_of(entry.domain))
                header.opset_import.append(entry)
    del header.functions[:]
    header.functions.extend(function for key, function in dialect.functions.items() if key not in keys)
    set_header(graph, header)
    type_records.record_types(graph, keep_signature=True)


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
    lone = LoneNode(node)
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
