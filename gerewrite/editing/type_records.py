"""Brings the descs that a file stores up to date with the edits made since types were last recorded.

`ir/type_state.py` explains the three accounts of a type. Recording makes them agree. It updates only what edits have
outdated, so that the rest of the file is written back as it was. ONNX states types of values and of a graph's outputs.
GE states them at both ends of every edge, with formats.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gerewrite.analysis import inference, invariants
from gerewrite.analysis.facts import conflicts, fill
from gerewrite.ir import edits, type_state
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.desc import UNKNOWN, Facts, TensorDesc, desc_as_given, other_dtype, stated_facts
from gerewrite.ir.dims import Shape, is_unknown, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.internals import (
    cached_facts_of,
    desc_of,
    dialect_of,
    facts_of,
    graphs_in,
    input_descs_of,
    inputs_of,
    journal_of,
    message_of,
    nodes_by_type,
    outer_of,
    recorded_facts_of,
    state_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


def take_baseline(graph: Graph) -> None:
    """Record the types and the violations of a graph as it was loaded."""
    state = state_of(graph)
    with bulk_work():
        violations = invariants.check_graph(graph)
        type_state.record_baseline(state, violations, type_state.values_of(graph.get_all_nodes()))


def record_types(graph: Graph, *, keep_signature: bool = False) -> None:
    """Update the descs that edits have outdated. With `keep_signature`, not those of the model's outputs."""
    state = state_of(graph)
    state.journal.start()
    if state.types.violations is not None and not state.types.pending.has_edits():
        type_state.record_violations(state, invariants.check_graph(graph))
        return
    found = invariants.check_graph(graph)
    nodes = graph.root().get_all_nodes()
    facts = type_state.unrecorded(type_state.values_of(nodes))
    # Setting a desc drops facts, so all the new ones are worked out before the first is set.
    if state.dialect.names_values:
        descs = {
            value: _updated(desc, value)
            for value in facts
            if (desc := desc_of(value)) and not inference.is_pinned(value)
        }
        resized = any(inference.is_pinned(value) for value in graph.root().inputs)
        by_type = map(nodes_by_type, graphs_in(graph.root()))
        outputs = [node for each in by_type for node in each.get("NetOutput", ()) if node.is_output]
        if keep_signature:
            outputs = [node for node in outputs if outer_of(node.graph) is not None]
        ports = {output: _output_types(output, resized) for output in outputs}
    else:
        descs = {value: _ge_output_desc(value) for value in facts}
        ports = {
            node: _ge_input_descs(node, descs)
            for node in nodes
            if (inputs_of(node) and inference.is_outdated(node)) or node.is_input
        }
    with state.journal.crediting_caller():
        for value, desc in descs.items():
            if desc != desc_of(value):
                edits.update_desc(value, desc)
        for node, port_descs in ports.items():
            if port_descs != input_descs_of(node):
                edits.update_input_descs(node, port_descs)
    type_state.record_all(state, found, facts)


def reinfer_with(graph: Graph, sizes: NamedSizes) -> None:
    """Read the names of sizes in this way from now on, and infer all types again. No desc changes."""
    state = state_of(graph)
    record_types(graph)
    values = _variables(graph)
    type_state.read_sizes(state, sizes, values)
    found = invariants.check_graph(graph)
    type_state.record_all(state, found, {value: cached_facts_of(value) for value in values})


@contextmanager
def supposing(graph: Graph, sizes: NamedSizes) -> Iterator[None]:
    """Read the names of sizes in this way in the block, which starts without any facts. Record types first."""
    with journal_of(graph).trying():
        type_state.read_sizes(state_of(graph), sizes, _variables(graph))
        yield


def _variables(graph: Graph) -> list[Value]:
    """The values that may have a size with a name."""
    return [value for value in type_state.values_of(graph.get_all_nodes()) if not value.is_const]


def state_types(graph: Graph) -> None:
    """Write what inference adds to a GE graph's descs, where GE's own inference had not reached them."""
    record_types(graph)
    if dialect_of(graph).names_values:
        return
    nodes = [node for node in graph.get_all_nodes() if not node.has_device_format and not node.is_stateful]
    for node in nodes:
        for value in node.outputs:
            if (desc := desc_of(value)) is not None and _adds_to(facts_of(value), desc):
                edits.update_desc(value, _with_facts(desc, facts_of(value)))
        ports = {
            index: _with_facts(desc, taken)
            for index, taken in enumerate(inference.port_facts(node))
            if taken and (desc := input_descs_of(node).get(index)) and _adds_to(taken, desc)
        }
        if ports:
            edits.update_input_descs(node, {**input_descs_of(node), **ports})


def _adds_to(facts: Facts, desc: TensorDesc) -> bool:
    """Whether the facts tell more of the dtype or the shape than the desc does."""
    stated = stated_facts(desc)._replace(format=None)
    return not _alike(fill(facts._replace(format=None), stated), stated)


def _updated(desc: TensorDesc, value: Value) -> TensorDesc:
    facts = cached_facts_of(value) or UNKNOWN
    old = recorded_facts_of(value) or UNKNOWN
    if facts.shape == old.shape and not other_dtype(facts.dtype, old.dtype):
        return desc
    shape = _keep_names(written_shape(value), desc.shape)
    return desc.replace(dtype=desc.dtype if facts.dtype is None else facts.dtype, shape=shape)


def written_shape(value: Value) -> Shape | None:
    """A value's inferred shape, in the names that the file has for its inputs' sizes."""
    return state_of(value.graph).types.inference_context.sizes.written(facts_of(value).shape)


def _keep_names(shape: Shape | None, stated: Shape | None) -> Shape | None:
    """`shape`, but where it is unknown, with the name that the file has for the dim."""
    if shape is None or stated is None or len(shape) != len(stated):
        return shape
    return tuple(
        old if is_unknown(new) and not isinstance(old, int) else new for new, old in zip(shape, stated, strict=True)
    )


def _output_types(output: Node, resized: bool) -> dict[int, TensorDesc]:
    """The declared types of an ONNX graph's outputs. Each needs a rank, so an unknown one stays as declared."""
    descs = dict(input_descs_of(output))
    for port, value in enumerate(inputs_of(output)):
        desc = descs.get(port)
        if value is None or desc is None:
            continue
        facts = cached_facts_of(value) or UNKNOWN
        if not inference.is_port_stale(output, port, facts):
            continue
        shape = _keep_names(written_shape(value), desc.shape)
        if shape is None and desc.shape is not None:
            shape = tuple(unknown_dim() if resized and isinstance(dim, int) else dim for dim in desc.shape)
        descs[port] = desc.replace(dtype=desc.dtype if facts.dtype is None else facts.dtype, shape=shape)
    return descs


def _ge_output_desc(value: Value) -> TensorDesc:
    """What inference cannot tell is left as it was: GE infers every graph again."""
    facts = cached_facts_of(value) or UNKNOWN
    recorded = recorded_facts_of(value)
    desc = desc_of(value)
    if desc is None:
        desc = _desc_of_like_operand(value, facts)
    elif not inference.is_pinned(value) and recorded is not None and _alike(facts, recorded):
        return desc
    return _with_facts(desc, facts)


def _desc_of_like_operand(value: Value, facts: Facts) -> TensorDesc:
    """An operand of the same shape and format also has the right origin shape and format."""
    operands = inputs_of(value.producer) if value.producer else ()
    for operand in operands:
        if operand and (desc := desc_of(operand)) and operand.shape == facts.shape and operand.format == facts.format:
            return desc
    return TensorDesc()


def _ge_input_descs(node: Node, outputs: dict[Value, TensorDesc]) -> dict[int, TensorDesc]:
    descs = dict(input_descs_of(node))
    if node.is_input:
        data = node.outputs[0]
        if inference.is_pinned(data) and 0 in descs and node not in state_of(node.graph).types.pending.input_descs:
            descs[0] = _with_facts(descs[0], cached_facts_of(data) or UNKNOWN)
        return descs
    for index, (value, facts) in enumerate(zip(inputs_of(node), inference.port_facts(node), strict=True)):
        stored = descs.get(index)
        if value is None or facts is None:
            if stored is not None and stored.format is not None and inference.is_port_stale(node, index, UNKNOWN):
                del descs[index]
        elif stored is None or stored.format is None:
            descs[index] = _with_facts(outputs.get(value) or desc_of(value) or TensorDesc(), facts)
        elif message_of(stored) is None or (
            inference.is_port_stale(node, index, cached_facts_of(value) or UNKNOWN)
            and not _alike(facts, stated_facts(stored))
        ):
            descs[index] = _with_facts(stored, facts)
    return descs


def _alike(a: Facts, b: Facts) -> bool:
    """Whether a GE desc would be the same for both."""

    def dims(facts: Facts) -> object:
        return facts.shape and [dim if isinstance(dim, int) else -1 for dim in facts.shape]

    return dims(a) == dims(b) and not other_dtype(a.dtype, b.dtype) and a.format == b.format


def _with_facts(desc: TensorDesc, facts: Facts) -> TensorDesc:
    if facts.dtype is None or facts.shape is None or not facts.format:
        stated = stated_facts(desc)
        keeps_shape = facts.shape is None and not conflicts(facts, stated)
        facts = fill(facts, Facts(stated.dtype, stated.shape if keeps_shape else None, format=stated.format))
    # An origin format that equals the format only repeats it, and so follows it.
    origin = desc.origin_format if desc.origin_format != desc.format else facts.format
    return desc_as_given(facts.dtype, facts.shape, facts.format, desc.origin_shape, origin, message_of(desc))
