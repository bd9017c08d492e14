"""The edits that make chosen nodes compute in float16. No Cast that they add reads or feeds another."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from gerewrite import Graph, InPort, Node, Value, is_movable, op
from gerewrite_passes._values import made_by
from gerewrite_passes.precision.float16.constants import LARGEST
from gerewrite_passes.precision.float16.operators import data_ports, is_named


def remove_idle_casts(graph: Graph) -> None:
    """Exporters leave Casts from float32 to float32, which would end up beside ours."""
    for node in graph.get_all_nodes():
        if _is_cast_to(node, np.float32) and node.in_ports[0].value.dtype == np.float32:
            _bypass(node)


def scale_down_products(graph: Graph, ranges: dict[Value, float], headroom: float, keep: Collection[str]) -> list[Node]:
    """Give headroom to each MatMul whose result only just fits, and return those. `ranges` is kept up to date.

    Its weights are divided by a power of two, which is exact, and a Mul that stays in float32 undoes that.
    """
    scaled = []
    limit = LARGEST / headroom
    for node in graph.find(op.MatMul):
        result = node.outputs[0]
        if not limit < ranges.get(result, 0) <= LARGEST or not is_movable(node) or is_named(node, keep):
            continue
        x, weights = (port.value for port in node.in_ports[:2])
        if weights.const is None or len(node.in_ports) > 2 or ranges.get(x, math.inf) > limit:
            continue
        factor = 2.0 ** math.ceil(math.log2(ranges[result] / limit))
        readers = result.uses
        graph.reconnect(node.in_ports[1], graph.add_const(weights.const / np.float32(factor)))
        restored = op.Mul(result, factor)
        for use in readers:
            graph.reconnect(use, restored)
        ranges[restored] = ranges[result]
        ranges[result] /= factor
        _remove_unread([weights])
        scaled.append(node)
    return scaled


def halve(nodes: Sequence[Node]) -> None:
    """Have these nodes compute in float16, and all others get the dtypes that they had."""
    # Read now, since the dtypes change as the operands are replaced.
    ports = dict.fromkeys(port for node in nodes for port in data_ports(node))
    results = dict.fromkeys(value for node in nodes for value in node.outputs if value.dtype == np.float32)
    readers = {value: [use for use in value.uses if use not in ports] for value in results}
    operands = dict.fromkeys(port.value for port in ports if port.value not in results)
    twins = {value: _in_float16(value) for value in operands}
    for port in ports:
        if port.value in twins:
            port.node.graph.reconnect(port, twins[port.value])
    for value, uses in readers.items():
        _restore(value, uses)
    _remove_unread(operands)


def _in_float16(value: Value) -> Value:
    if value.const is not None:
        return value.graph.add_const(value.const.astype(np.float16))
    cast = made_by(value, op.Cast)
    source = cast.inputs[0] if cast else value
    if source.dtype == np.float16:
        return source
    # Not every runtime casts the rarer dtypes to float16.
    is_plain = source.dtype is not None and source.dtype.kind in "biuf" and source.dtype != np.float32
    return op.Cast(source if is_plain else value, to=np.float16)


def _restore(value: Value, uses: Sequence[InPort]) -> None:
    """Give float32 to those readers of a halved value that need it."""
    needy = [use for use in uses if not _takes_any_dtype(use.node)]
    if needy:
        single = op.Cast(value, to=np.float32)
        for use in needy:
            use.node.graph.reconnect(use, single)
    for use in uses:
        if _is_cast_to(use.node, np.float16):
            _bypass(use.node)


def _takes_any_dtype(node: Node) -> bool:
    if node.type == "IsNaN" and not node.domain:
        return node.graph.dialect == "onnx"
    return is_movable(node) and any(node.is_a(each) for each in (op.Cast, op.Shape, op.Size))


def _is_cast_to(node: Node, dtype: type[np.generic]) -> bool:
    call = node.portable()
    return call is not None and call.op is op.Cast and call.attrs["to"] == dtype and is_movable(node)


def _bypass(cast: Node) -> None:
    """A subgraph cannot return a value of the graph around it, so a Cast that it returns stays."""
    if cast.graph.parent is None or not cast.outputs[0].is_output:
        cast.graph.bypass(cast)


def _remove_unread(values: Iterable[Value]) -> None:
    """Remove those constants and Casts that nothing reads any more."""
    for value in values:
        producer = value.producer
        if producer is None or value.uses or producer.get_out_control_nodes():
            continue
        if value.is_const or producer.is_a(op.Cast):
            value.graph.remove_node(producer)
