"""The opt-in pass that computes indices in int32, as Ascend's AI Core does."""

from __future__ import annotations

import numpy as np

from gerewrite import (
    Application,
    Context,
    Graph,
    InPort,
    Node,
    Trait,
    Value,
    behavior_of,
    call_of,
    graph_pass,
    is_movable,
    op,
)
from gerewrite_passes._values import Array
from gerewrite_passes.precision.intervals import ARITHMETIC, INT32, Intervals, holds_sizes

_NAMED_INPUTS = 3


@graph_pass(opt_in=True)
def int64_to_int32(graph: Graph, context: Context) -> None:
    """Compute indices and comparisons in int32, where their values certainly fit. Inputs and outputs stay."""
    intervals = Intervals()
    narrower = _Narrower(intervals)
    left, changed = [], False
    for node in graph.topological_order():
        call = node.portable() if is_movable(node) else None
        if call is None or call.op.domain:
            continue
        result = node.outputs[0]
        intervals.note(result, call)
        for port, narrowed in _narrowed_operands(node, call, intervals, narrower).items():
            graph.reconnect(port, narrowed)
            changed = True
        # Arithmetic on sizes costs next to nothing, and ends in ports that take only int64.
        if call.op in ARITHMETIC and result.dtype == np.int64 and not holds_sizes(result):
            if result in intervals.data_ports:
                narrower.narrow(result)
                changed = True
            else:
                left.append(node)
    if changed:
        narrower.retire_originals(graph)
        graph.prune()
    if left := [node for node in left if not node.is_removed]:
        context.remark(f"{len(left)} left in int64, as their values may not fit; {_what_to_assume(graph)}", left)


def _what_to_assume(graph: Graph) -> str:
    inputs = (value for value in graph.root().inputs if value.dtype == np.int64)
    unbounded = [f"0<={value.name}<N" for value in inputs if not Intervals().fits(value)]
    return f"--assume takes bounds such as {', '.join(map(repr, ['SIZE<=N', *unbounded[:_NAMED_INPUTS]]))}"


def _narrowed_operands(node: Node, call: Application, intervals: Intervals, narrower: _Narrower) -> dict[InPort, Value]:
    """An int32 value for each port at which the node takes either integer type; or for none, as they must agree."""
    indices = behavior_of(node).int32_ports
    ports = [port for port in node.in_ports if port.index in indices and port.value is call.inputs[port.index]]
    # An operand that this dialect or opset keeps as an attribute, or at another port, cannot be replaced.
    are_all_ports = len(ports) == sum(call.inputs[index] is not None for index in indices)
    if not are_all_ports or any(port.value.dtype != np.int64 for port in ports):
        return {}
    constants = {port.index: port.value.const for port in ports if port.value.const is not None}
    if call.op is op.Slice and len(constants) == len(ports):
        return dict(zip(ports, map(node.graph.add_const, _narrow_bounds(constants)), strict=True))
    if not all(intervals.fits(port.value) for port in ports):
        return {}
    # Nothing is gained by a Cast of a mere Cast to int32, nor by one of sizes.
    are_sizes = all(holds_sizes(port.value) for port in ports) and len(constants) < len(ports)
    if are_sizes or (call.op is op.Cast and ports[0].value not in intervals.data_ports):
        return {}
    return {port: narrower.narrow(port.value) for port in ports}


def _narrow_bounds(by_port: dict[int, Array]) -> list[Array]:
    """The constant operands of a Slice. A bound beyond 32 bits means "to the end"."""
    ends, steps = 2, 4
    clipped = {port: np.clip(array, -INT32.max, INT32.max) for port, array in by_port.items()}
    if steps in by_port and by_port[ends].shape == by_port[steps].shape:
        # Going backwards, onnxruntime takes the largest int32 for the front, and any other large end for the back.
        is_far_back = (by_port[steps] < 0) & (by_port[ends] > INT32.max)
        clipped[ends] = np.where(is_far_back, INT32.max - 1, clipped[ends])
    return [array.astype(np.int32) for array in clipped.values()]


class _Narrower:
    """Builds int32 copies of values that fit: the whole region behind each, with Casts only where that starts."""

    def __init__(self, intervals: Intervals) -> None:
        self._data_ports = intervals.data_ports
        self._copies: dict[Value, Value] = {}

    def narrow(self, value: Value) -> Value:
        """The value's int32 copy. Those of its operands are built first."""
        stack = [value]
        while stack:
            current = stack[-1]
            call = call_of(current) if current in self._data_ports else None
            operands = [call.inputs[port] for port in self._data_ports[current]] if call else []
            if missing := [each for each in operands if each not in self._copies]:
                stack += missing
                continue
            stack.pop()
            if current not in self._copies:
                self._copies[current] = self._build(current, call)
        return self._copies[value]

    def retire_originals(self, graph: Graph) -> None:
        """Have what still needs int64 read a Cast of the copy, so that nothing is computed twice."""
        for value, copy in reversed(self._copies.items()):
            node = value.producer
            if node is None or not self._data_ports.get(value):
                continue
            for port in value.uses:
                if Trait.READS_SHAPE in port.node.traits:
                    graph.reconnect(port, copy)
            if value.is_read:
                graph.replace_uses(value, op.Cast(copy, to=np.int64))
            graph.remove_node(node)

    def _build(self, value: Value, call: Application | None) -> Value:
        if value.const is not None:
            return value.graph.add_const(value.const.astype(np.int32))
        if call is None or call.op is op.Cast:
            source = value if call is None else call.inputs[0]
            return source if source.dtype == np.int32 else op.Cast(source, to=np.int32)
        if call.op is op.ConstantOfShape:
            return op.ConstantOfShape(call.inputs[0], value=call.attrs["value"].astype(np.int32))
        ports = self._data_ports[value]
        operands = [self._copies[each] if port in ports else each for port, each in enumerate(call.inputs)]
        copy: Value = call.op(*operands, **call.attrs)
        return copy
