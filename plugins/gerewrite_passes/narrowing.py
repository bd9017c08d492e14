"""Opt-in passes to the narrower dtypes that Ascend's AI Core computes in."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite import Context, Graph, Node, Value, graph_pass, op
from gerewrite_passes._guards import is_ordinary

_INT32 = np.iinfo(np.int32)
Interval = tuple[int, int]
# The ports at which these take either integer type, with the same result. All of one node's must agree.
_INDEX_PORTS = {"Gather": (1,), "GatherElements": (1,), "CumSum": (1,), "Slice": (1, 2, 3, 4), "Cast": (0,)}
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
# Those whose result holds only elements of the first operand, or with None, of any.
_MOVING: dict[str, int | None] = {
    **dict.fromkeys(
        (
            "Expand",
            "Flatten",
            "Gather",
            "GatherElements",
            "Identity",
            "Reshape",
            "Slice",
            "Squeeze",
            "Tile",
            "Transpose",
            "Unsqueeze",
        ),
        1,
    ),
    **dict.fromkeys(("Concat", "Max", "Min", "Where")),
}
_ARITHMETIC: dict[str, Any] = {"Add": lambda a, b: a + b, "Sub": lambda a, b: a - b, "Mul": lambda a, b: a * b}


@graph_pass(opt_in=True)
def int64_to_int32(graph: Graph) -> None:
    """Compute indices and comparisons in int32, where their values certainly fit. Inputs and outputs stay."""
    narrower, changed = _Narrower(), False
    for node in graph.topological_order():
        call = node.portable() if is_ordinary(node) else None
        if call is None or call.op.domain:
            continue
        narrower.note(node.outputs[0], call)
        name = call.op.name
        indexes = (0, 1) if name in _COMPARISONS else _INDEX_PORTS.get(name, ())
        ports = [port for port in node.in_ports if port.index in indexes and port.value is call.inputs[port.index]]
        if len(ports) != sum(call.inputs[k] is not None for k in indexes) or any(
            port.value.dtype != np.int64 for port in ports
        ):
            continue
        if name == "Slice" and all(port.value.const is not None for port in ports):
            # A bound beyond 32 bits means "to the end".
            bounds = (np.clip(call.inputs[port.index].const, -_INT32.max, _INT32.max) for port in ports)
            news = [graph.add_const(each.astype(np.int32)) for each in bounds]
        elif all(narrower.fits(port.value) for port in ports) and (
            name != "Cast" or narrower.is_rebuilt(ports[0].value)
        ):
            news = [narrower.narrow(port.value) for port in ports]
        else:
            continue
        for port, new in zip(ports, news, strict=True):
            graph.reconnect(port, new)
            changed = True
    if changed:
        graph.prune()


class _Narrower:
    """Knows the range of the int64 values met so far, and builds their int32 twins."""

    def __init__(self) -> None:
        self._ranges: dict[Value, Interval] = {}
        self._recipes: dict[Value, tuple[Node, list[int]]] = {}
        self._twins: dict[Value, Value] = {}

    def note(self, value: Value, call: Any) -> None:
        name, inputs = call.op.name, call.inputs
        if value.dtype != np.int64 or value.producer is None:
            return
        found: Interval | None = None
        if name in ("Shape", "ArgMax"):
            found = 0, _INT32.max
        elif name == "Cast" and inputs[0].dtype is not None and np.can_cast(inputs[0].dtype, np.int32):
            found = (
                (0, 1)
                if inputs[0].dtype == bool
                else (int(np.iinfo(inputs[0].dtype).min), int(np.iinfo(inputs[0].dtype).max))
            )
            self._recipes[value] = value.producer, []
        elif name in _MOVING or name in _ARITHMETIC:
            ports = [k for k in range(_MOVING.get(name) or len(inputs)) if name != "Where" or k]
            ranges = [each for k in ports if (each := self._range(inputs[k])) is not None]
            if len(ranges) == len(ports) and (name not in ("Max", "Min") or (value.graph.opset or 12) >= 12):
                ends = (
                    [_ARITHMETIC[name](a, b) for a in ranges[0] for b in ranges[1]]
                    if name in _ARITHMETIC
                    else [end for each in ranges for end in each]
                )
                found = min(ends), max(ends)
                self._recipes[value] = value.producer, ports
        if found is not None and _INT32.min <= found[0] and found[1] <= _INT32.max:
            self._ranges[value] = found

    def fits(self, value: Value) -> bool:
        return self._range(value) is not None

    def is_rebuilt(self, value: Value) -> bool:
        """Whether its twin is more than a Cast of it."""
        return value in self._recipes

    def narrow(self, value: Value) -> Value:
        stack = [value]
        while stack:
            current = stack[-1]
            node, ports = self._recipes.get(current, (None, []))
            call = node and node.portable()
            if missing := [call.inputs[k] for k in ports if call and call.inputs[k] not in self._twins]:
                stack += missing
                continue
            if stack.pop() not in self._twins:
                self._twins[current] = self._build(current, call, ports)
        return self._twins[value]

    def _build(self, value: Value, call: Any, ports: list[int]) -> Any:
        if value.const is not None:
            return value.graph.add_const(value.const.astype(np.int32))
        if call is None or call.op is op.Cast:
            source = value if call is None else call.inputs[0]
            return source if source.dtype == np.int32 else op.Cast(source, to=np.int32)
        return call.op(*(self._twins[each] if k in ports else each for k, each in enumerate(call.inputs)), **call.attrs)

    def _range(self, value: Value) -> Interval | None:
        array = value.const if value not in self._ranges and value.dtype == np.int64 else None
        if array is not None and _INT32.min <= array.min(initial=0) and array.max(initial=0) <= _INT32.max:
            self._ranges[value] = (int(array.min()), int(array.max())) if array.size else (0, 0)
        return self._ranges.get(value)


# Their types do not follow their operands', or they count in steps that float16 soon loses.
_NEVER_HALF = frozenset({"Cast", "Const", "ConstantOfShape", "CumSum", "Data", "OneHot", "Range", "Shape", "Size"})
# These bring any number back into range.
_BOUNDED = frozenset({"Clip", "Erf", "Sigmoid", "Sign", "Tanh"})
_HALF = np.finfo(np.float16)


@graph_pass(preserves="signature", opt_in=True)
def float32_to_float16(graph: Graph, context: Context) -> None:
    """Compute in float16, but for the types or names in `--option keep=A,B` and where a constant would not fit."""
    keep = {word.strip() for word in context.options.get("keep", "").split(",")}
    nodes = graph.topological_order()
    ports = {node: [port for port in node.in_ports if port.value.dtype == np.float32] for node in nodes}
    singles = {value for node in nodes for value in node.outputs if value.dtype == np.float32}
    halved, extreme = dict[Node, None](), dict[Value, str]()
    for node in (node for node in nodes if ports[node]):
        call = node.portable() if is_ordinary(node) else None
        reasons = {extreme.get(port.value) or _why_extreme(port.value) for port in ports[node]} - {None}
        if call is None or call.op.domain or call.op.name in _NEVER_HALF:
            continue
        name = call.op.name
        if "large" in reasons and name not in _BOUNDED and (call.op.elementwise or name in _MOVING):
            extreme[node.outputs[0]] = "large"
        elif "small" in reasons and name in ("Add", "Max", "Clip", "Sqrt", "Reciprocal"):
            extreme[node.outputs[0]] = "small"
        if not reasons and not {name, node.type, node.name} & keep:
            halved[node] = None
    twins: dict[Value, Value] = {}
    for node in halved:
        for port in (port for port in ports[node] if port.value.producer not in halved):
            value = port.value
            if value not in twins:
                array = value.const
                twins[value] = (
                    op.Cast(value, to=np.float16) if array is None else value.graph.add_const(array.astype(np.float16))
                )
            graph.reconnect(port, twins[value])
    for value in (value for node in halved for value in node.outputs if value in singles):
        readers = [use for use in value.uses if use.node not in halved and use.node.type not in ("Shape", "Size")]
        single = op.Cast(value, to=np.float32) if readers else value
        for use in readers:
            graph.reconnect(use, single)
    for value in twins:
        if (
            value.is_const
            and not value.uses
            and value.producer is not None
            and not value.producer.get_out_control_nodes()
        ):
            value.graph.remove_node(value.producer)


def _why_extreme(value: Value) -> str | None:
    """Whether a constant overflows float16, or is a number such as an epsilon that would all but vanish."""
    array = value.const
    largest = 0.0 if array is None else float(abs(array[np.isfinite(array)]).max(initial=0))
    return (
        "large"
        if largest > float(_HALF.max)
        else "small"
        if 0 < largest < float(_HALF.smallest_subnormal) * 16
        else None
    )
