"""The opt-in pass that computes indices in int32, as Ascend's AI Core does."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from gerewrite import Application, Graph, InPort, Node, Trait, Value, behavior_of, call_of, graph_pass, is_movable, op
from gerewrite_passes._values import Array

_INT32 = np.iinfo(np.int32)
Interval = tuple[int, int]
_SMALL_INTEGERS: dict[str, Interval] = {
    "bool": (0, 1),
    **{name: (np.iinfo(name).min, np.iinfo(name).max) for name in ("int8", "uint8", "int16", "uint16", "int32")},
}
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


@graph_pass(opt_in=True)
def int64_to_int32(graph: Graph) -> None:
    """Compute indices and comparisons in int32, where their values certainly fit. Inputs and outputs stay."""
    narrower, changed = _Narrower(), False
    for node in graph.topological_order():
        call = node.portable() if is_movable(node) else None
        if call is None or call.op.domain:
            continue
        narrower.note(node.outputs[0], call)
        for port, narrowed in _narrowed_operands(node, call, narrower).items():
            graph.reconnect(port, narrowed)
            changed = True
    if changed:
        graph.prune()


def _narrowed_operands(node: Node, call: Application, narrower: _Narrower) -> dict[InPort, Value]:
    """An int32 value for each port at which the node takes either integer type; or for none, as they must agree."""
    name = call.op.name
    indices = behavior_of(node).int32_ports
    ports = [port for port in node.in_ports if port.index in indices and port.value is call.inputs[port.index]]
    # An operand that this dialect or opset keeps as an attribute, or at another port, cannot be replaced.
    are_all_ports = len(ports) == sum(call.inputs[index] is not None for index in indices)
    if not are_all_ports or any(port.value.dtype != np.int64 for port in ports):
        return {}
    constants = {port.index: port.value.const for port in ports if port.value.const is not None}
    if name == "Slice" and len(constants) == len(ports):
        return dict(zip(ports, map(node.graph.add_const, _narrow_bounds(constants)), strict=True))
    # A Cast of a mere Cast to int32 would gain nothing.
    if all(narrower.fits(port.value) for port in ports) and (name != "Cast" or narrower.is_rebuilt(ports[0].value)):
        return {port: narrower.narrow(port.value) for port in ports}
    return {}


def _narrow_bounds(by_port: dict[int, Array]) -> list[Array]:
    """The constant operands of a Slice. A bound beyond 32 bits means "to the end"."""
    ends, steps = 2, 4
    clipped = {port: np.clip(array, -_INT32.max, _INT32.max) for port, array in by_port.items()}
    if steps in by_port and by_port[ends].shape == by_port[steps].shape:
        # Going backwards, onnxruntime takes the largest int32 for the front, and any other large end for the back.
        is_far_back = (by_port[steps] < 0) & (by_port[ends] > _INT32.max)
        clipped[ends] = np.where(is_far_back, _INT32.max - 1, clipped[ends])
    return [array.astype(np.int32) for array in clipped.values()]


def _data_ports(call: Application) -> list[int]:
    """The ports whose elements the result is made of; none, if its range does not follow from theirs."""
    if call.op is op.Where:
        return [1, 2]
    if call.op.traits & (Trait.COPIES | Trait.LOOKS_UP):
        return [0]
    is_choice = call.op in (op.Concat, op.Max, op.Min)
    return list(range(len(call.inputs))) if is_choice or call.op.name in _ARITHMETIC else []


class _Narrower:
    """Knows the range of the int64 values met so far, and builds their int32 copies."""

    def __init__(self) -> None:
        self._ranges: dict[Value, Interval] = {}
        # For each value that can be computed in int32 itself, the ports that then need copies.
        self._ports: dict[Value, list[int]] = {}
        self._copies: dict[Value, Value] = {}

    def note(self, value: Value, call: Application) -> None:
        """Work out the range of a call's result from those of its operands."""
        if value.dtype != np.int64:
            return
        name = call.op.name
        found: Interval | None = None
        declared = value.producer and behavior_of(value.producer).result_range
        if declared and max(map(abs, declared)) <= _INT32.max:
            found = int(declared[0]), int(declared[1])
        elif name == "Cast" and (source := call.inputs[0].dtype) is not None and source.name in _SMALL_INTEGERS:
            found = _SMALL_INTEGERS[source.name]
            self._ports[value] = []
        elif name in ("Max", "Min") and (value.graph.opset or 12) < 12:
            # They take integers only from opset 12 on.
            return
        elif (ports := _data_ports(call)) and (found := self._result_range(call, ports)):
            self._ports[value] = ports
        if found is not None and _INT32.min <= found[0] and found[1] <= _INT32.max:
            self._ranges[value] = found

    def fits(self, value: Value) -> bool:
        """Whether all its elements are certainly in the range of int32."""
        return self._range(value) is not None

    def is_rebuilt(self, value: Value) -> bool:
        """Whether its int32 copy is more than a Cast of it."""
        return value in self._ports

    def narrow(self, value: Value) -> Value:
        """The value's int32 copy. Those of its operands are built first."""
        stack = [value]
        while stack:
            current = stack[-1]
            call = call_of(current) if current in self._ports else None
            operands = [call.inputs[port] for port in self._ports[current]] if call else []
            if missing := [each for each in operands if each not in self._copies]:
                stack += missing
                continue
            stack.pop()
            if current not in self._copies:
                self._copies[current] = self._build(current, call)
        return self._copies[value]

    def _build(self, value: Value, call: Application | None) -> Value:
        if value.const is not None:
            return value.graph.add_const(value.const.astype(np.int32))
        if call is None or call.op is op.Cast:
            source = value if call is None else call.inputs[0]
            return source if source.dtype == np.int32 else op.Cast(source, to=np.int32)
        operands = [self._copies[each] if port in self._ports[value] else each for port, each in enumerate(call.inputs)]
        copy: Value = call.op(*operands, **call.attrs)
        return copy

    def _result_range(self, call: Application, ports: list[int]) -> Interval | None:
        ranges = [found for port in ports if (found := self._range(call.inputs[port])) is not None]
        if len(ranges) < len(ports):
            return None
        if function := _ARITHMETIC.get(call.op.name):
            # A sum, a difference and a product have their extremes at the ends of their operands' ranges.
            ends = [function(a, b) for a in ranges[0] for b in ranges[1]]
        else:
            ends = [end for each in ranges for end in each]
        return min(ends), max(ends)

    def _range(self, value: Value) -> Interval | None:
        array = value.const if value not in self._ranges and value.dtype == np.int64 else None
        if array is not None and _INT32.min <= array.min(initial=0) and array.max(initial=0) <= _INT32.max:
            self._ranges[value] = (int(array.min()), int(array.max())) if array.size else (0, 0)
        return self._ranges.get(value)
