"""Raises an ONNX model's opset, node by node, so that all else stays as it was.

A portable operator is spelled anew, which leaves no wrappers. Other nodes go through ONNX's converter, one at a time.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import onnx

from gerewrite.analysis import invariants, settling
from gerewrite.analysis.numeric import regions
from gerewrite.analysis.numeric.lowering import UnverifiableError
from gerewrite.analysis.numeric.trial import Trial, Verdict
from gerewrite.dialects import formats
from gerewrite.dialects.onnx import schemas
from gerewrite.dialects.onnx.dialect import OnnxDialect, domain_of
from gerewrite.errors import GerewriteWarning, InvariantError, SpellingError, UsageError
from gerewrite.ir import edits
from gerewrite.ir.book import Book
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copying import copy_node, inline
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import InPort, Node, Role
from gerewrite.ir.value import Value
from gerewrite.rewrite import splicing

# Operators whose meaning changed at an opset although their ports and defaults did not show it.
_CHANGED_QUIETLY = {"RoiAlign": 16, "Split": 18, "GroupNormalization": 21, "Scan": 9, "BatchNormalization": 14}
# What a Resize or an Upsample meant before opset 11. The converter leaves these out.
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
Respell = Callable[[GraphBuilder], Sequence[Value]]


def upgrade(graph: Graph, opset: int, *, verify: bool = True) -> None:
    """Raise the opset of the default domain, or raise an error and change nothing."""
    dialect = graph._book.dialect
    if not isinstance(dialect, OnnxDialect):
        raise UsageError("a GE graph has no opset")
    if not dialect.opset <= opset <= onnx.defs.onnx_opset_version():
        raise UsageError(
            f"the model has opset {dialect.opset}, which can only be raised, up to {onnx.defs.onnx_opset_version()}"
        )
    if opset == dialect.opset:
        return
    settling.settle(graph)
    known, header = invariants.check_graph(graph), _header(dialect, opset)
    nodes = [node for node in graph.get_all_nodes() if _must_change(node, dialect.opset, opset)]
    plans = [(node, _alone(node), _plan(node, opset)) for node in nodes]
    verdicts: dict[Hashable, Verdict] = {}
    with graph.transaction():
        graph._book.journal.write(_store_header, dialect, None, dialect.header, header)
        for node, (twin, key), respell in plans:
            builder = GraphBuilder(node.graph, node, node.name or node._outputs[0].name)
            try:
                results = respell(builder)
            except SpellingError as error:
                raise InvariantError(f"cannot raise {node.label} to opset {opset}: {error}") from None
            pairs = [(old, new) for old, new in zip(node._outputs, results, strict=False) if old._uses or not old.index]
            if verify and key not in verdicts:
                verdicts[key] = verdict = _compare(node, twin, pairs, builder.created)
                if verdict.different:
                    raise InvariantError(f"at opset {opset}, {node.label} would give other values: {verdict.different}")
                if verdict.unverified:
                    warnings.warn(
                        f"the upgrade of {node.label} is unverified: {verdict.unverified}", GerewriteWarning, 2
                    )
            created = dict.fromkeys(builder.created)
            splicing.inherit_types(pairs, created)
            splicing.splice(pairs, [node], created)
            if node._name and (last := pairs[0][1].producer) in created and not last._implicit:
                edits.set_node_name(last, node._name)
        for node in graph.get_all_nodes():
            if found := invariants.beyond(invariants.check_node(node), known):
                raise InvariantError(f"the model is not valid at opset {opset}: {invariants.describe(found)}")
        settling.settle(graph, keep_signature=True)


def _store_header(dialect: OnnxDialect, _: None, header: onnx.ModelProto) -> None:
    dialect.adopt(header)


def _header(dialect: OnnxDialect, opset: int) -> onnx.ModelProto:
    header = onnx.ModelProto()
    header.CopyFrom(dialect.header)
    for function in header.functions:
        for node in _nodes_within(function):
            if not domain_of(node.domain) and _differs(node.op_type, dialect.opset, opset):
                raise InvariantError(
                    f"cannot raise the opset: {node.op_type} in the function {function.name!r} changes "
                    f"by opset {opset}; inline the function first"
                )
    if not any(not domain_of(entry.domain) for entry in header.opset_import):
        header.opset_import.add(domain="")
    for entry in (*header.opset_import, *(each for function in header.functions for each in function.opset_import)):
        entry.version = entry.version if domain_of(entry.domain) else opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True)
    header.ir_version = max(header.ir_version, needed)
    return header


def _nodes_within(body: Any) -> list[onnx.NodeProto]:
    nodes = list(body.node)
    for node in nodes:
        nodes.extend(inner for attribute in node.attribute for inner in attribute.g.node)
    return nodes


@functools.cache
def _differs(type: str, old: int, new: int) -> bool:
    """Whether a node that is valid at the old opset may be invalid, or mean something else, at the new one."""
    before, after = schemas.schema_of(type, "", old), schemas.schema_of(type, "", new)
    if before is None or after is None:
        return before is not None
    return (
        old < _CHANGED_QUIETLY.get(type, 0) <= new
        or (type == "Resize" and old < 11)
        or after.min_inputs > before.min_inputs
        or not set(after.required) <= set(before.required)
        or any(name not in after.kinds for name in before.kinds)
        or any(after.defaults.get(name, default) != default for name, default in before.defaults.items())
    )


def _must_change(node: Node, old: int, new: int) -> bool:
    return node._role is Role.OP and not node.domain and bool(node._outputs) and _differs(node.type, old, new)


def _alone(node: Node) -> tuple[dict[Value, Value], Hashable]:
    """A copy of the node in a graph of its own at the present opset, as the twin of each value; and its structure."""
    graph = Graph("node", _book=Book(node.graph._book.dialect.scratch()))
    builder, twins = GraphBuilder(graph), dict[Value, Value]()
    region = regions.collect(node._outputs, lambda each: each is node)
    for leaf in region.leaves:
        if leaf.is_const and (not regions.is_weight(leaf) or node.type in ("Resize", "Upsample")):
            twins[leaf] = builder.const(leaf._tensor())
        else:
            twins[leaf] = graph.add_input(f"x{len(twins)}", TensorDesc(leaf.dtype, leaf.shape))
    copy_node(builder, node, twins)
    graph.set_outputs([twins[value] for value in node._outputs if value._name])
    return twins, regions.structure([region], region.leaves)


def _plan(node: Node, opset: int) -> Respell:
    """How to build the node at the new opset. It reads its operands when it runs, since they may be replaced first."""
    if (call := node.portable()) is not None:
        ports = [node._inputs.index(value) if value in node._inputs and value else value for value in call.inputs]
        count = {"outputs": len(node._outputs)} if node.type == "Split" else {}
        return lambda builder: builder.build(
            call.op, [node._inputs[each] if isinstance(each, int) else each for each in ports], {**call.attrs, **count}
        )[1]
    twins, _ = _alone(node)
    fed = {twin.name: port for port, value in enumerate(node._inputs) if value and not (twin := twins[value]).is_const}
    try:
        message = onnx.version_converter.convert_version(formats.to_message(twins[node._outputs[0]].graph), opset)
    except Exception as error:
        cause = " ".join(str(error).rpartition("failed: ")[2].split())[:200]
        raise InvariantError(f"cannot raise {node.label} to opset {opset}: {cause}") from None
    converted = formats.read_message(message)
    for resize in converted.find("Resize") if (node.graph.opset or 0) < 11 <= opset else ():
        resize.attrs.update(_OLD_RESIZE)

    def respell(builder: GraphBuilder) -> Sequence[Value]:
        if converted.inputs and any(value.name not in fed for value in converted.inputs):
            raise SpellingError("its subgraph reads outer values")
        results = iter(inline(builder, converted, [InPort(node, fed[value.name]).value for value in converted.inputs]))
        return [next(results) if value._name else value for value in node._outputs]

    return respell


def _compare(node: Node, twins: dict[Value, Value], pairs: splicing.Pairs, created: Sequence[Node]) -> Verdict:
    copy = twins[node._outputs[0]]._live_producer()
    if copy.is_stateful:
        return Verdict(unverified=f"{node.type} is random")
    old = regions.collect([twins[value] for value, _ in pairs], lambda each: each is copy)
    new = regions.collect([value for _, value in pairs], created.__contains__)
    originals = {twin: value for twin, value in zip(copy._inputs, node._inputs, strict=True) if twin and value}
    leaves = list(dict.fromkeys((*originals.values(), *new.leaves)))
    numbers = {leaf: number for number, leaf in enumerate(leaves)}
    numbers |= {twin: numbers[value] for twin, value in originals.items()}
    if any(leaf.dtype is None or leaf.shape is None for leaf in leaves):
        return Verdict(unverified="the type of an input is not known")
    try:
        trial = Trial(old, new, numbers, [leaf._infer() for leaf in leaves])
    except (UnverifiableError, KeyError) as error:
        return Verdict(unverified=str(error))
    return trial.run({number: leaf.const for number, leaf in enumerate(leaves) if leaf.const is not None})
