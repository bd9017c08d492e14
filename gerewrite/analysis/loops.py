"""The types of the inputs of an ONNX Loop's or Scan's body.

What a file states of them is often true of the first iteration only, and runtimes do not enforce it.
So they are worked out: assume that the state keeps the shape it starts with, see what the body then
returns, give up each dim that differs, and repeat until nothing more has to be given up.
"""

from __future__ import annotations

from gerewrite.ir import type_state
from gerewrite.ir.desc import UNKNOWN, Facts, stated_facts
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import desc_of, dialect_of, facts_of, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


def is_body(graph: Graph) -> bool:
    """Whether a graph's inputs are fed by an ONNX operator whose meaning is known."""
    owner = graph.parent
    dialect = dialect_of(graph)
    return owner is not None and dialect.names_values and dialect.definition(owner) is not None


def infer_inputs(owner: Node, body: Graph) -> None:
    """Set the facts of the body's inputs to what holds in every iteration."""
    for value, facts in zip(body.inputs, _first_iteration(owner, body), strict=True):
        type_state.assume(value, facts)
    widen(owner, body)


def widen(owner: Node, body: Graph) -> None:
    """Give up what the body does not keep. Each round gives up a dim or a rank, so this ends."""
    is_stable = False
    while not is_stable:
        is_stable = True
        for state, result in _carried(owner, body):
            before = facts_of(state)
            after = _common(state, before, facts_of(result))
            if after.shape != before.shape:
                type_state.assume(state, after)
                is_stable = False
    for result in body.outputs:
        facts_of(result)


def _carried(owner: Node, body: Graph) -> list[tuple[Value, Value]]:
    """Each input of the body that the last iteration's result feeds, with that result."""
    if owner.type == "Loop":
        return list(zip(body.inputs[1:], body.outputs, strict=False))
    if owner.type == "Scan":
        return list(zip(body.inputs[: _state_count(owner)], body.outputs, strict=False))
    return []


def _state_count(scan: Node) -> int:
    scanned = scan.attrs.get("num_scan_inputs")
    return max(len(scan.inputs) - scanned, 0) if isinstance(scanned, int) else 0


def _first_iteration(owner: Node, body: Graph) -> list[Facts]:
    """A dtype is as stated, since a runtime refuses to load a body whose dtypes are wrong."""
    stated = [stated_facts(desc_of(value)) for value in body.inputs]
    given = [UNKNOWN if value is None else facts_of(value) for value in owner.inputs]
    if owner.type == "Loop":
        # The counter and the condition are fed as scalars or with one element, whichever the body declares.
        given[:2] = [facts if facts.shape in ((), (1,)) else UNKNOWN for facts in stated[:2]]
    elif owner.type == "Scan" and (owner.graph.opset or 0) >= 9:
        states = _state_count(owner)
        axes = owner.attrs.get("scan_input_axes") or [0] * len(given)
        given[states:] = [_one_step(facts, axis) for facts, axis in zip(given[states:], axes, strict=False)]
    else:
        given = []
    if len(given) != len(stated):
        return [Facts(facts.dtype) for facts in stated]
    return [Facts(a.dtype if b.dtype is None else b.dtype, a.shape) for a, b in zip(given, stated, strict=True)]


def _one_step(sequence: Facts, axis: object) -> Facts:
    shape = sequence.shape
    if shape is None or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        return Facts(sequence.dtype)
    axis %= len(shape)
    return Facts(sequence.dtype, shape[:axis] + shape[axis + 1 :])


def _common(state: Value, before: Facts, after: Facts) -> Facts:
    """What holds of the state both before an iteration and after it."""
    if before.shape is None or after.shape is None or len(before.shape) != len(after.shape):
        return Facts(before.dtype)
    varying = state_of(state.graph).types.inference_context.varying
    dims = list(before.shape)
    for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
        if old != new:
            dims[axis] = varying.setdefault((state, axis), unknown_dim())
    return Facts(before.dtype, tuple(dims))
