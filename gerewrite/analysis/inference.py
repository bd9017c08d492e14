"""The facts of values, computed on demand and kept until an edit upstream drops them.

A file also states types, and those can be stale. In ONNX a stated dtype fills in what inference
cannot tell, since runtimes enforce it; a stated shape counts only behind an operator of unknown
meaning, where nothing else can be had. In GE descs are what the compiler decided, so they win until
an edit changes the node's inputs. A desc that a pass sets wins, and is a fault if inference contradicts it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from gerewrite.analysis import loops
from gerewrite.analysis.facts import conflicts, fill, refines, sharpen, without_symbols
from gerewrite.ir import forms, type_state
from gerewrite.ir.desc import UNKNOWN, Facts, other_dtype, says_no_more, stated_facts
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    cached_facts_of,
    desc_of,
    dialect_of,
    facts_of,
    input_descs_of,
    inputs_of,
    output_node_of,
    recorded_facts_of,
    state_of,
    type_fault_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.type_state import Pending
from gerewrite.ir.value import Value
from gerewrite.ops import algebra
from gerewrite.ops.portable import Mismatch

# How many nodes back to look for the operator of unknown meaning that left a rank unknown.
_MAX_BEHIND = 32


def infer(value: Value) -> Facts:
    """Compute the facts of `value`, and first of whatever it needs."""
    producer = value.producer
    if producer is None:
        return type_state.record(value, stated_facts(desc_of(value)))
    if producer.is_const and not inputs_of(producer) and len(producer.outputs) == 1:
        # Most of a model's values are such plain constants, which depend on nothing.
        facts, desc = _constant_facts(producer, value), desc_of(value)
        if desc is None or (says_no_more(desc, facts) and not is_pinned(value)):
            type_state.record_fault(producer, None)
            return type_state.record(value, facts)
    if producer.is_operator and not producer.subgraphs and type_state.is_typed(inputs_of(producer)):
        # So it is when a graph is gone through in order, and for a node that a rule has just built.
        compute(producer)
        return cached_facts_of(value) or UNKNOWN
    # Depth first: a node is opened, which pushes the producers that it waits for, and is computed when it is met again.
    stack = [producer]
    opened = set()
    while stack:
        node = stack[-1]
        if cached_facts_of(node.outputs[0]) is None:
            missing = [needed for needed in _needs(node) if needed is not None and cached_facts_of(needed) is None]
            if missing and node not in opened:
                opened.add(node)
                stack += [needed.producer for needed in missing if needed.producer and needed.producer not in opened]
                continue
            # What is still missing now lies on a cycle, or has no producer.
            for needed in missing:
                if needed.producer is None:
                    type_state.record(needed, stated_facts(desc_of(needed)))
            compute(node)
        stack.pop()
    return cached_facts_of(value) or UNKNOWN


def infer_ports(node: Node) -> None:
    """Compute whatever facts a node's operands and results lack."""
    if type_state.is_typed(inputs_of(node)):
        if type_state.is_typed(node.outputs):
            return
        if node.is_operator and not node.subgraphs:
            compute(node)
            return
    for value in (*node.outputs, *inputs_of(node)):
        if value is not None and cached_facts_of(value) is None:
            infer(value)


def free_sizes(graph: Graph) -> set[Dim]:
    """The symbols in the shapes of the model's inputs: the sizes that a caller chooses."""
    dims = (dim for value in graph.root().inputs for dim in facts_of(value).shape or ())
    return {atom for dim in dims if isinstance(dim, Symbol) for atom in dim.atoms()}


def port_facts(node: Node) -> list[Facts | None]:
    """What a node takes at each port. In GE the port's own desc counts, while it is up to date."""
    # An operand has no facts yet only if it lies on a cycle.
    inputs = [
        None if value is None else cached_facts_of(value) or stated_facts(desc_of(value)) for value in inputs_of(node)
    ]
    if not input_descs_of(node) or dialect_of(node.graph).names_values:
        return inputs
    for index, facts in enumerate(inputs):
        if facts is None or (desc := input_descs_of(node).get(index)) is None:
            continue
        if says_no_more(desc, facts):
            continue
        stated = stated_facts(desc)
        if is_port_stale(node, index, facts):
            if _keeps_format(node, index, facts):
                inputs[index] = facts._replace(format=stated.format or facts.format)
        elif conflicts(facts, stated):
            inputs[index] = stated
        else:
            inputs[index] = fill(facts, stated)._replace(format=stated.format or facts.format)
    return inputs


def is_port_stale(node: Node, index: int, facts: Facts) -> bool:
    """Whether a port's desc dates from before a change to what it reads."""
    pending = state_of(node.graph).types.pending
    if node in pending.input_descs and input_descs_of(node).get(index) is not pending.input_descs[node].get(index):
        return False
    old = _recorded_input(node, index, pending)
    return state_of(node.graph).types.violations is not None and (old is None or not old.same(facts))


def is_new(node: Node) -> bool:
    """Whether the node was added since types were last recorded."""
    if node not in state_of(node.graph).types.pending.added:
        return False
    # One that has recorded facts was only removed and then put back, by an undo.
    return not node.outputs or recorded_facts_of(node.outputs[0]) is None


def is_pinned(value: Value) -> bool:
    """Whether its desc was set since types were last recorded."""
    desc = desc_of(value)
    return desc is not None and state_of(value.graph).types.pending.descs.get(value, desc) is not desc


def is_outdated(node: Node) -> bool:
    """Whether anything that the node's types follow from has changed since types were last recorded."""
    state = state_of(node.graph)
    pending = state.types.pending
    if state.types.violations is None:
        return node in pending.added
    if node in pending.added and is_new(node):
        return True
    if node in pending.attrs and _attrs_changed(node):
        return True
    if node in pending.input_descs and pending.input_descs[node] is not input_descs_of(node):
        return True
    before = pending.inputs.get(node, inputs_of(node))
    if len(before) != len(inputs_of(node)):
        return True
    for old, new in zip(before, inputs_of(node), strict=True):
        if old is None or new is None:
            if old is not new:
                return True
            continue
        recorded, current = recorded_facts_of(old), cached_facts_of(new)
        # Equal facts are nearly always one object, which saves the comparison.
        if recorded is not current and not _are_same(recorded, current):
            return True
        # Facts hold no floats, so another constant of the same type matters to a node that reads its elements.
        is_other_constant = new.is_const and (old is not new or new.producer in pending.attrs)
        if is_other_constant and state.dialect.reads_constants(node):
            return True
    for subgraph in node.subgraphs:
        output = output_node_of(subgraph)
        if output is None or is_outdated(output):
            return True
    return False


def _are_same(old: Facts | None, new: Facts | None) -> bool:
    return old is not None and new is not None and old.same(new)


def compute(node: Node) -> None:
    """Set the facts of a node's outputs from those of its inputs."""
    outputs = node.outputs
    if type_state.has_no_other_account(node):
        type_state.record_fault(node, None)
        inferred = _infer_node(node)
        type_state.record(outputs[0], inferred[0] if inferred else UNKNOWN)
        return
    state = state_of(node.graph)
    if node.is_input and node.graph.parent is not None and loops.is_body(node.graph):
        loops.infer_inputs(node.graph.parent, node.graph)
        return
    for body in node.subgraphs:
        if loops.is_body(body):
            loops.widen(node, body)
    pending = state.types.pending
    is_stale = is_outdated(node)
    marked_unknown = state.types.inference_context.marked_unknown
    # Recorded facts do not hold where a pass has set a desc, or a run has refuted them.
    is_overruled = (pending.descs and any(map(is_pinned, outputs))) or (
        marked_unknown and not marked_unknown.isdisjoint(outputs)
    )
    if not is_stale and recorded_facts_of(outputs[0]) is not None and not is_overruled:
        type_state.restore(node)
        return
    type_state.record_fault(node, None)
    inferred = _infer_node(node)
    for index, value in enumerate(outputs):
        facts = inferred[index] if index < len(inferred) else UNKNOWN
        if desc_of(value) is not None:
            facts = _reconcile(node, value, facts, is_stale)
        if pending.inherited and (inherited := pending.inherited.get(value)) and not conflicts(inherited, facts):
            facts = sharpen(inherited, facts)
        if value in marked_unknown:
            facts = Facts(facts.dtype, format=facts.format)
        type_state.record(value, facts)


def _needs(node: Node) -> Sequence[Value | None]:
    if node.is_input and node.graph.parent is not None and loops.is_body(node.graph):
        return inputs_of(node.graph.parent)
    if not node.subgraphs:
        return inputs_of(node)
    return [*inputs_of(node), *(value for subgraph in node.subgraphs for value in subgraph.outputs)]


def _infer_node(node: Node) -> Sequence[Facts]:
    form = forms.form_of(node)
    if form is None:
        return _infer_alone(node)
    is_matching = algebra.is_matching()
    question = question_about(node, "types if sizes match" if is_matching else "types")
    results: Sequence[Facts]
    if (answer := form.get(question)) is not None:
        results, demands = forms.recall(answer, node.graph, inputs_of(node))
    else:
        with algebra.recording(matching=is_matching) as demands:
            results, looks = forms.observe(node.graph, inputs_of(node), lambda: _infer_alone(node))
        if looks is not None and type_fault_of(node) is None and not _has_new_unknown(node, results, demands):
            form[question] = forms.Answer((results, demands), looks)
    if demands:
        algebra.demand_again(demands)
    return results


def question_about(node: Node, subject: str) -> Hashable:
    """The key in a node's form of something that follows from its `port_facts`."""
    is_plain = not input_descs_of(node) or forms.shared(node, "ports add nothing", type_state.ports_add_nothing)
    return subject if is_plain else (subject, *port_facts(node))


def _has_new_unknown(node: Node, results: Sequence[Facts], demands: Sequence[algebra.Demand]) -> bool:
    """Such a size belongs to one node alone."""
    found = [*_dims_in(results), *(dim for demand in demands for dim in (demand.left, demand.right))]
    unknown = {dim for dim in found if isinstance(dim, Symbol) and dim.is_unknown}
    if not unknown:
        return False
    given = {atom for dim in _dims_in(port_facts(node)) if isinstance(dim, Symbol) for atom in dim.atoms()}
    return any(atom.is_unknown and atom not in given for dim in unknown for atom in dim.atoms())


def _dims_in(types: Sequence[Facts | None]) -> list[Dim | None]:
    return [dim for facts in types if facts for dim in (*(facts.shape or ()), *(facts.data or ()))]


def _infer_alone(node: Node) -> Sequence[Facts]:
    dialect = dialect_of(node.graph)
    if node.is_input:
        sizes, value = state_of(node.graph).types.inference_context.sizes, node.outputs[0]
        stated = stated_facts(desc_of(value) or input_descs_of(node).get(0))
        return [sizes.of_input(value.name, stated) if node.graph.parent is None else sizes.read(stated)]
    if node.is_const:
        return [_constant_facts(node, node.outputs[0])]
    if not type_state.is_typed(_needs(node)):
        return ()
    try:
        return dialect.infer(node, port_facts(node))
    except Mismatch as mismatch:
        type_state.record_fault(node, str(mismatch))
        return ()


def _constant_facts(node: Node, value: Value) -> Facts:
    dialect = dialect_of(node.graph)
    tensor = dialect.tensor(node)
    facts = UNKNOWN if tensor is None else tensor.facts()
    if dialect.names_values:
        return facts
    desc = desc_of(value)
    return Facts(facts.dtype, facts.shape, facts.data, (desc and desc.format) or "ND")


def _reconcile(node: Node, value: Value, inferred: Facts, is_stale: bool) -> Facts:
    """Combine what is inferred of a value with what its desc states."""
    state = state_of(node.graph)
    if node.is_input:
        if node.graph.parent is not None and state.dialect.names_values:
            state.types.inference_context.on_trust.add(value)
        return inferred
    stated = state.types.inference_context.sizes.read(stated_facts(desc_of(value)))
    if is_pinned(value):
        clash = conflicts(inferred, stated)
        if clash and stated.format in (None, inferred.format):
            type_state.record_fault(node, f"output {value.index} is set to {stated}, but it is {inferred}")
        return stated if clash else fill(stated, inferred)
    if state.dialect.names_values:
        return _reconcile_onnx(node, value, inferred, stated, is_stale)
    if says_no_more(stated, inferred):
        return inferred
    if is_stale:
        stated = _still_true(node, stated)
        return inferred if conflicts(inferred, stated) else fill(inferred, stated)
    if conflicts(inferred, stated):
        return stated
    return fill(inferred, stated)._replace(format=stated.format or inferred.format)


def _reconcile_onnx(node: Node, value: Value, inferred: Facts, stated: Facts, is_stale: bool) -> Facts:
    on_trust = state_of(node.graph).types.inference_context.on_trust
    on_trust.discard(value)
    if inferred.dtype is not None and inferred.shape is not None:
        return inferred
    if is_stale:
        stated = _still_true(node, stated)
    if conflicts(inferred, stated):
        return inferred
    if inferred.shape is None and stated.shape is not None and _is_behind_opaque(node):
        on_trust.add(value)
        return fill(inferred, stated)
    return fill(inferred, Facts(stated.dtype))


def is_opaque(node: Node) -> bool:
    """Whether nothing is known of what a node's operator computes."""
    dialect = dialect_of(node.graph)
    return node.is_operator and dialect.definition(node) is None and dialect.recognize(node) is None


def _is_behind_opaque(node: Node) -> bool:
    """Whether the node is opaque, or has an input whose rank an opaque node has left unknown."""
    stack = [node]
    for _ in range(_MAX_BEHIND):
        if not stack:
            break
        current = stack.pop()
        if is_opaque(current):
            return True
        unranked = (
            value for value in inputs_of(current) if value and (cached_facts_of(value) or UNKNOWN).shape is None
        )
        stack += [value.producer for value in unranked if value.producer]
    return False


def _still_true(node: Node, stated: Facts) -> Facts:
    """What is left of a stated type after the node's inputs or attributes have changed."""
    pending = state_of(node.graph).types.pending
    if node in pending.attrs and _attrs_changed(node):
        return UNKNOWN
    # What the node reads and what its subgraphs return, each as last recorded and as it is now.
    readers = [node, *filter(None, map(output_node_of, node.subgraphs))]
    pairs = [
        (_recorded_input(reader, port, pending) or UNKNOWN, (value and cached_facts_of(value)) or UNKNOWN)
        for reader in readers
        for port, value in enumerate(inputs_of(reader))
    ]
    if all(old.same(new) and refines(new, old) for old, new in pairs):
        return stated
    if all(refines(new, old) for old, new in pairs):
        # The stated numbers still hold, but a name may by now stand for a number.
        return without_symbols(stated)
    if any(other_dtype(old.dtype, new.dtype) for old, new in pairs):
        return UNKNOWN
    return Facts(stated.dtype)


def _attrs_changed(node: Node) -> bool:
    """Private attributes, which are notes for the compiler, do not count."""
    old = state_of(node.graph).types.pending.attrs[node]
    new = attrs_of(node)
    return any(old.get(key) is not new.get(key) for key in {*old, *new} if not str(key).startswith("_"))


def _recorded_input(node: Node, index: int, pending: Pending) -> Facts | None:
    before = pending.inputs.get(node, inputs_of(node))
    old = before[index] if index < len(before) else None
    return None if old is None else recorded_facts_of(old)


def _keeps_format(node: Node, index: int, facts: Facts) -> bool:
    """Whether a port whose input has changed still takes it in the format that its desc gives."""
    old = _recorded_input(node, index, state_of(node.graph).types.pending)
    same_rank = old is None or old.shape is None or facts.shape is None or len(old.shape) == len(facts.shape)
    return same_rank and (old is None or facts.format in (old.format, None, "ND"))
