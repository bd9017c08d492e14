"""Turns a region of either dialect into a throwaway ONNX model."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from gerewrite.dialects.onnx import storage
from gerewrite.dialects.onnx.calls import nodes_within
from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.dialects.onnx.functions import without_overloads
from gerewrite.dialects.onnx.reader import blank_dialect
from gerewrite.dialects.onnx.tensors import all_tensors
from gerewrite.errors import GerewriteError
from gerewrite.ir import edits, loading, type_state
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import copy_node
from gerewrite.ir.desc import DType, Facts, TensorDesc
from gerewrite.ir.dims import Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    Role,
    attrs_of,
    definition_of,
    dialect_of,
    facts_of,
    graphs_in,
    inputs_of,
    is_implicit,
    live_producer,
    nodes_by_type,
    tensor_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.operator import building
from gerewrite.ir.replay import emit_portable, replay, replay_nodes
from gerewrite.ir.shared_attrs import EMPTY
from gerewrite.ir.state import ModelState
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS, algebra
from gerewrite.ops.calls import MALFORMED
from gerewrite.verify import regions
from gerewrite.verify.regions import Region
from gerewrite.verify.runtime.mapped import is_large

# GE regions are written at the first of these that can spell them.
_GE_OPSETS = (21, 23)
_NARROW = {
    kind: [onnx.TensorProto.DataType.Value(name) for name in names.split()]
    for kind, names in (("f", "FLOAT FLOAT16 BFLOAT16"), ("i", "INT8 INT16 INT32 UINT8 UINT16 UINT32"))
}


class UnverifiableError(Exception):
    """The numbers cannot be compared. The message says why."""


@dataclass
class Exported:
    """A region as ONNX. Leaf k is the input `leaf<k>`, unless it is a constant that is built in."""

    graph: Graph
    model: onnx.ModelProto
    # The number of each of the region's leaves, and the name in `model` of each value that it computes.
    leaves: dict[Value, int]
    names: dict[Value, str]
    # Large constants of subgraphs, which have been made inputs too, by name.
    held: dict[str, Tensor]
    # What the operators need of the symbolic dims.
    demands: list[algebra.Demand]
    # Nodes that compute a custom operator with NumPy, by their operator type in `model`.
    numpy_ops: dict[str, Any]
    # The domain and the type of each operator that only some runtimes may know.
    opaque: list[tuple[str, str]]
    # Whether the region was ONNX before.
    is_native: bool
    has_loop: bool
    has_random: bool

    @property
    def suits_onnxruntime(self) -> bool:
        """Whether it has only operators of the kinds that onnxruntime takes."""
        return not self.numpy_ops


class ExportedGraph(NamedTuple):
    """A region as a graph of ONNX operators, not yet written as a message. The solver needs no more."""

    graph: Graph
    leaves: dict[Value, int]
    # The copy of each value that the region computes, in its subgraphs too.
    copies: dict[Value, Value]
    demands: list[algebra.Demand]
    is_native: bool


def export(region: Region, numbers: Mapping[Value, int], facts: Sequence[Facts]) -> Exported:
    """`numbers` has each leaf's number, and `facts` the type to give the leaf of each number."""
    return finish(draft(region, numbers, facts))


def draft(region: Region, numbers: Mapping[Value, int], facts: Sequence[Facts]) -> ExportedGraph:
    """The first half of `export`."""
    dialect = dialect_of(region.outputs[0].graph)
    failure = None
    for scratch in [dialect.scratch()] if dialect.name == "onnx" else map(_blank, _GE_OPSETS):
        try:
            with algebra.recording() as demands:
                graph = Graph("region", _state=ModelState(scratch))
                copies = _build(graph, region, numbers, facts)
        except (GerewriteError, *MALFORMED) as error:
            failure = failure or error
            continue
        leaves = {leaf: numbers[leaf] for leaf in region.leaves}
        computed = {value: copy for value, copy in copies.items() if value not in leaves}
        return ExportedGraph(graph, leaves, computed, demands, dialect.name == "onnx")
    raise UnverifiableError(f"it cannot be written as ONNX: {failure}")


def finish(drafted: ExportedGraph) -> Exported:
    """The second half, which edits the draft's graph."""
    try:
        return _finish(drafted)
    except (GerewriteError, *MALFORMED) as error:
        raise UnverifiableError(f"it cannot be written as ONNX: {error}") from None


def can_run(node: Node) -> bool:
    """Whether a node has a meaning that is known, and gives the same result each time."""
    dialect = dialect_of(node.graph)
    if not node.is_operator or any(
        map(dialect.is_stateful, (node, *(n for g in node.subgraphs for n in g.get_all_nodes())))
    ):
        return False
    if (custom := dialect.custom_operator(node)) is not None:
        return bool(custom.has_body or custom.numpy)
    return dialect.name == "onnx" or dialect.recognize(node) is not None or dialect.meaning(node) is not None


def _blank(opset: int) -> OnnxDialect:
    return blank_dialect(opset).scratch()


def _build(graph: Graph, region: Region, numbers: Mapping[Value, int], facts: Sequence[Facts]) -> dict[Value, Value]:
    """Fill the graph. Returns the copy of each value."""
    builder, values = GraphBuilder(graph), dict[Value, Value]()
    inputs: dict[int, Value] = {}
    for leaf in region.leaves:
        # Two constants may hold one tensor, and then have one number.
        number = numbers[leaf]
        if not is_built_in(leaf, facts[number]):
            values[leaf] = inputs[number] = inputs.get(number) or _add_leaf(graph, number, facts[number])
    loading.finish(graph)
    for leaf in [leaf for leaf in region.leaves if leaf not in values]:
        known = facts[numbers[leaf]]
        # Its facts have the last word, since a reduced region has other sizes.
        array = leaf.const
        if array is not None and known.data is not None:
            array = np.array(known.data, array.dtype).reshape(array.shape)
        values[leaf] = builder.const(array)
    fed = dict(values)

    def emit(node: Node) -> list[Value]:
        """One result of a node may be a leaf, while another is computed."""
        return [fed.get(old, new) for old, new in zip(node.outputs, _emit(builder, node, values), strict=False)]

    with building(builder):
        replay_nodes(region.nodes, values, emit)
    for node in graph.get_direct_nodes():
        for value in node.outputs[:1]:
            facts_of(value)
    graph.set_outputs([_as_result(builder, values[value]) for value in region.outputs])
    return values


def _add_leaf(graph: Graph, number: int, facts: Facts) -> Value:
    """Each weight of a model becomes such an input, so they are added as a reader would, and not as edits."""
    (value,) = loading.add_implicit(graph, "Data", Role.INPUT, EMPTY, [f"leaf{number}"]).outputs
    loading.set_desc(value, TensorDesc(facts.dtype, facts.shape))
    type_state.record(value, facts._replace(format=None) if facts.format else facts)
    return value


def _as_result(builder: GraphBuilder, value: Value) -> Value:
    """A value of its own for each output. But Identity takes a sequence only from opset 14 on."""
    may_be_sequence = value.dtype is None and live_producer(value).is_operator
    if may_be_sequence and (builder.graph.opset or 0) < 14:
        return value
    return builder.node("Identity", [value], {}).outputs[0]


def is_built_in(leaf: Value, facts: Facts) -> bool:
    """Whether a leaf stays a constant: one that may decide a shape, or of a type that onnxruntime cannot be fed."""
    if not leaf.is_const:
        return False
    if facts.data is not None or regions.is_scales(leaf):
        return True
    return not regions.is_plain(facts.dtype) and leaf.const is not None


def _hoist_weights(graph: Graph) -> dict[str, Tensor]:
    """Make inputs of the large constants in subgraphs, so that the model's message stays small."""
    held: dict[str, Tensor] = {}
    for subgraph in graph.get_all_subgraphs():
        for node in subgraph.find(OPERATORS["Const"]):
            (value,) = node.outputs
            tensor = tensor_of(value)
            if tensor and not value.is_output and regions.is_plain(tensor.dtype) and is_large(tensor):
                name = f"held{len(held)}"
                graph.replace_uses(value, graph.add_input(name, TensorDesc(tensor.dtype, tensor.shape)))
                subgraph.remove_node(node)
                held[name] = tensor
    return held


def _emit(builder: GraphBuilder, node: Node, values: dict[Value, Value]) -> Sequence[Value]:
    dialect = dialect_of(node.graph)
    is_opaque = node.domain and definition_of(node) is None and (node.domain, node.type) in dialect.table.foreign  # type: ignore[attr-defined]
    if dialect.name == "onnx" and definition_of(node) is None and not is_opaque and dialect.meaning(node) is None:
        return copy_node(builder, node, values).outputs
    try:
        results = emit_portable(builder, node, values)
    except MALFORMED:
        if dialect.meaning(node) is None:
            raise
        results = None
    if results is not None:
        return results
    if node.type in ("If", "PartitionedCall") and not node.domain:
        return _call(builder, node, values)
    raise UnverifiableError(f"the meaning of this {node.type} is not known")


def _call(builder: GraphBuilder, node: Node, values: dict[Value, Value]) -> Sequence[Value]:
    """GE's If, whose branches take its inputs where ONNX's capture them; or a call, inlined."""

    def inline(target: GraphBuilder, subgraph: Graph, skipped: int) -> list[Value]:
        def emit(inner: Node) -> Sequence[Value]:
            if inner.is_const:
                return [target.const(tensor_of(inner.outputs[0]))]
            return _emit(target, inner, values)

        inputs = []
        for position, value in enumerate(subgraph.inputs):
            port = attrs_of(live_producer(value)).get("_parent_node_index", position + skipped)
            inputs.append(values[inputs_of(node)[port]])
        with building(target):
            results = replay(subgraph, values, emit, inputs)
        return [target.node("Identity", [value], {}).outputs[0] for value in results]

    if node.type == "PartitionedCall":
        return inline(builder, node.subgraphs[0], 0)
    branches = {role: builder.graph.new_subgraph(role) for role in ("then_branch", "else_branch")}
    for role, branch in branches.items():
        branch.set_outputs(inline(GraphBuilder(branch), attrs_of(node)[role], 1))
    condition = builder.node("Cast", [values[inputs_of(node)[0]]], {"to": onnx.TensorProto.BOOL}).outputs[0]  # type: ignore[index]
    return builder.node("If", [condition], branches, len(node.outputs)).outputs


def _finish(drafted: ExportedGraph) -> Exported:
    graph = drafted.graph
    dialect: Any = dialect_of(graph)
    held = _hoist_weights(graph)
    numpy_ops, opaque, calls, has_random = dict[str, Any](), list[tuple[str, str]](), False, False
    for node in itertools.filterfalse(is_implicit, graph.get_all_nodes()):
        if (definition := definition_of(node)) is not None:
            if definition.numpy is None:
                raise UnverifiableError(f"{definition.name} has only a shape function")
            edits.rename_operator(node, f"NumPy{len(numpy_ops)}")
            numpy_ops[node.type] = (definition, definition.complete(inputs_of(node), attrs_of(node)))
            edits.set_attrs(node, {})
        elif dialect.function(node) is not None:
            calls = True
            has_random |= dialect.is_stateful(node)
        elif dialect.schema(node) is None:
            opaque.append((node.domain, node.type))
        else:
            has_random |= dialect.is_stateful(node)
    model = storage.to_message(graph)
    # Symbols may take any size, and what the outputs are is for the runtime to say.
    for info, value in zip(model.graph.input[:], graph.inputs, strict=False):
        if Symbol in map(type, value.shape or ()):
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
    for info in model.graph.output:
        info.ClearField("type")
    del model.graph.value_info[:]
    if calls:
        model.functions.extend(dialect.functions.values())
        without_overloads(model)
        imported = {entry.domain for entry in model.opset_import}
        model.opset_import.extend(
            onnx.helper.make_opsetid(*each) for each in dialect.added_opsets.items() if each[0] not in imported
        )
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(needed, min(model.ir_version, 10))
    return Exported(
        graph=graph,
        model=model,
        leaves=drafted.leaves,
        names={value: copy.name for value, copy in drafted.copies.items() if copy.name and copy.graph is graph},
        held=held,
        demands=drafted.demands,
        numpy_ops=numpy_ops,
        opaque=opaque,
        is_native=drafted.is_native,
        has_loop=any(nodes_by_type(each).get("Loop") for each in graphs_in(graph)) or _calls_a_loop(model),
        has_random=has_random,
    )


def _calls_a_loop(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "Loop" for function in model.functions for node in nodes_within(function))


def widened(model: onnx.ModelProto, kept: Collection[str], dtype: DType) -> onnx.ModelProto | None:
    """The model computing in float64 or in int64, except on the `kept` inputs. A Cast still rounds or wraps."""
    narrow, code = _NARROW[dtype.kind], onnx.helper.np_dtype_to_tensor_dtype(dtype)
    if model.functions or any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
        return None
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    graph = wide.graph
    for info in graph.input:
        if info.type.tensor_type.elem_type in narrow and info.name not in kept:
            info.type.tensor_type.elem_type = code
    del graph.node[:]
    for node in model.graph.node:
        graph.node.append(node)
        if node.op_type == "Cast" and any(each.name == "to" and each.i in narrow for each in node.attribute):
            graph.node[-1].output[0] = rounded = f"{node.output[0]}/rounded"
            graph.node.append(onnx.helper.make_node("Cast", [rounded], node.output, to=code))
    for held in all_tensors(wide):
        if held.data_type in narrow:
            held.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(held).astype(dtype), held.name))
    return wide
