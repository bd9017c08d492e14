"""The constants that hold a model's batch size, and how to make them follow another.

They are found by experiment: give the inputs a batch that no model has, and walk the nodes in running order. Where
the data has followed and a target has not, the old shapes tell which element of the target the batch is in.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gerewrite.dialects.namespace import behavior_of
from gerewrite.editing import type_records
from gerewrite.ir import surgery
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import Dim, Shape, floor_divide, is_unknown, product
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, journal_of
from gerewrite.ir.node import InPort, Node
from gerewrite.ir.operator import building
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS

# The batch of the experiment: a prime, so that no other size is taken for a multiple of it. The next prime is 1013.
_PROBE = 1009
_RESIZE_SIZES = 3
# The kind of a site whose operand is no list of sizes, but data.
_DATA = "data"


class BatchConstant(NamedTuple):
    """Element `axis` of the sizes at a node's `port` is `factor` times the batch.

    `kind` is the operator. If it is `_DATA`, the operand at `port` itself was made for the old batch, at that axis.
    """

    node: Node
    kind: str
    port: int
    axis: int
    factor: Dim
    # Where the node's data has the batch, if it has.
    data_axis: int | None = None


def find_sites(graph: Graph, inputs: Sequence[Value], old: int, *, with_guesses: bool) -> list[BatchConstant]:
    """The sites, in running order, of a graph that was made for `old` as the first dim of `inputs`.

    `with_guesses` adds the sizes that start with `old`, where nothing that has the batch is there to confirm it.
    """
    type_records.record_types(graph)
    with journal_of(graph).trying():
        _set_batch(inputs, old)
        type_records.record_types(graph)
        nodes = list(_running_order(graph))
        before = {value: facts_of(value) for node in nodes for value in node.outputs}
        finder = _Finder(before, old, _PROBE if old % _PROBE else _PROBE + 4, with_guesses)
        _set_batch(inputs, finder.probe)
        sites = []
        for node in nodes:
            for site in finder.sites_at(node):
                sites.append(site)
                retarget(site, old, inputs[0])
    return sites


def _set_batch(inputs: Sequence[Value], size: int) -> None:
    for value in inputs:
        value.shape = (size, *(value.shape or ())[1:])


def _running_order(graph: Graph) -> Iterator[Node]:
    stack = graph.topological_order()[::-1]
    while stack:
        node = stack.pop()
        yield node
        for subgraph in reversed(node.subgraphs):
            stack += reversed(subgraph.topological_order())


class _Finder:
    def __init__(self, before: Mapping[Value, Facts], old: int, probe: int, with_guesses: bool) -> None:
        self.before = before
        self.old = old
        self.probe = probe
        self.with_guesses = with_guesses
        # For a dim into which the batch has been merged after other axes, the product of those.
        self._ahead: dict[Dim, Dim] = {}

    def sites_at(self, node: Node) -> list[BatchConstant]:
        if node.is_a(OPERATORS["Concat"]):
            return list(self._in_concat(node))
        if behavior_of(node).batch_axes:
            return list(self._in_states(node))
        kind, port = _sizes_of(node)
        if not kind or node.outputs[0] not in self.before:
            return []
        target = _operands(node, kind)[port]
        data = _operands(node, kind)[0] if port else None
        data_axis = self._batch_axis(data)
        if kind == "Reshape":
            axis = None if data is None or data_axis is None else self._axis_after_reshape(node, data, data_axis)
        else:
            axis = self._expanded_axis(node, kind, data, data_axis, target)
        elements = target.elements
        if axis is None or elements is None or not self._is_stale(target) or axis >= len(elements):
            return []
        size = elements[axis]
        # A -1 takes what is left, and a 0 copies the data's dim.
        if size is None or size in (-1, 0) or is_unknown(size):
            return []
        return [BatchConstant(node, kind, port, axis, floor_divide(size, self.old), data_axis)]

    def _is_stale(self, target: Value) -> bool:
        """Whether it is as it was for the old batch, and so is not computed from the batch."""
        if target not in self.before:
            return True
        pairs = zip(self.before[target].data or (), target.elements or (), strict=False)
        return all(old == new for old, new in pairs if not is_unknown(old))

    def _batch_axis(self, value: Value | None) -> int | None:
        """The one axis that has grown with the batch."""
        if value is None or value not in self.before:
            return None
        pairs = enumerate(zip(self.before[value].shape or (), value.shape or (), strict=False))
        axes = [axis for axis, (old, new) in pairs if old != 0 and old * self.probe == new * self.old]
        return axes[0] if len(axes) == 1 else None

    def _axis_after_reshape(self, node: Node, data: Value, data_axis: int) -> int | None:
        """Elements keep their order, so the batch has as many before it in the result as in the data."""
        shape = self.before[data].shape or ()
        result = self.before[node.outputs[0]].shape or ()
        ahead = product(shape[:data_axis]) * self._ahead.get((data.shape or ())[data_axis], 1)
        axes = [
            axis
            for axis in range(len(result))
            if _divides(product(result[:axis]), ahead) and _divides(ahead * self.old, product(result[: axis + 1]))
        ]
        # A batch of one fits on either side of a border. It takes an axis of its own if there is one,
        # and else leads the next axis, unless that holds the features.
        own = [axis for axis in axes if result[axis] == self.old]
        leading = [axis for axis in axes if axis < len(result) - 1]
        if data_axis in own:
            return data_axis
        if own:
            return own[0]
        if not axes:
            return None
        axis = (leading or axes)[-1]
        grown = floor_divide(result[axis], self.old) * self.probe
        self._ahead[grown] = floor_divide(ahead, product(result[:axis]))
        return axis

    def _expanded_axis(
        self, node: Node, kind: str, data: Value | None, data_axis: int | None, target: Value
    ) -> int | None:
        elements = target.elements or ()
        shape = () if data is None or data not in self.before else self.before[data].shape or ()
        if data_axis is not None:
            axis = data_axis + len(elements) - len(shape)
            follows = kind == "Tile" or axis < 0 or (kind == "Expand" and elements[axis] == 1)
            return axis if not follows and elements[axis] == shape[data_axis] else None
        if not self.with_guesses or kind == "Resize" or len(shape) > len(elements):
            return None
        # The state of a recurrent layer has its directions first.
        axis = max((behavior_of(use.node).batch_axes.get(use.index, 0) for use in node.outputs[0].uses), default=0)
        padded: Shape = (1,) * (len(elements) - len(shape)) + shape
        return axis if axis < len(elements) and elements[axis] == self.old and padded[axis] == 1 else None

    def _in_concat(self, node: Node) -> Iterator[BatchConstant]:
        """A constant such as a class token, which an exporter has folded for a batch of one."""
        call = node.portable(OPERATORS["Concat"])
        axes = {self._batch_axis(value) for value in node.inputs} - {None}
        if call is None or self.old != 1 or len(axes) != 1:
            return
        axis = axes.pop()
        for port in node.in_ports:
            shape = port.value.shape or ()
            is_across = axis is not None and axis < len(shape) and axis != call.attrs["axis"] % len(shape)
            if axis is not None and is_across and shape[axis] == 1 and port.value in call.inputs:
                yield BatchConstant(node, _DATA, port.index, axis, 1)

    def _in_states(self, node: Node) -> Iterator[BatchConstant]:
        """An operand such as the initial state of an LSTM, which has stayed as it was while the data has grown."""
        axes = behavior_of(node).batch_axes
        if self._batch_axis(node.inputs[0]) != axes[0]:
            return
        for port in node.in_ports:
            axis, shape = axes.get(port.index), port.value.shape or ()
            if axis is None or axis >= len(shape) or self._batch_axis(port.value) is not None:
                continue
            if shape[axis] == 1 or _first_row(port.value, axis) is not None:
                yield BatchConstant(node, _DATA, port.index, axis, floor_divide(shape[axis], self.old))


def _first_row(value: Value, axis: int) -> Array | None:
    """The first row of a constant along an axis, if all the others are like it."""
    array = value.const
    if array is None or not array.size:
        return None
    row = array.take([0], axis)
    return row if (array == row).all() else None


def _divides(part: Dim, whole: Dim) -> bool:
    return part != 0 and floor_divide(whole, part) * part == whole


def _sizes_of(node: Node) -> tuple[str, int]:
    """The operator that a node is, and which of its operands has sizes; or an empty name."""
    if node.type == "Resize" and not node.domain and node.graph.dialect == "onnx" and "axes" not in node.attrs:
        has_sizes = len(node.inputs) > _RESIZE_SIZES and node.inputs[_RESIZE_SIZES] is not None
        return ("Resize", _RESIZE_SIZES) if has_sizes else ("", 0)
    for kind, op in OPERATORS.items():
        port = op.behavior.shape_port
        if port is not None and node.is_a(op) and None not in _operands(node, kind):
            return kind, port
    return "", 0


def _operands(node: Node, kind: str) -> Sequence[Any]:
    call = None if kind == "Resize" else node.portable(OPERATORS[kind])
    return node.inputs if call is None else call.inputs


def retarget(site: BatchConstant, old: int, batched: Value) -> None:
    """Make a site follow the first dim of the input `batched`, which has its new shape."""
    node = site.node
    graph = site.node.graph
    with building(builder := GraphBuilder(graph, node, node.name or node.outputs[0].name)):
        if site.kind == _DATA:
            port = InPort(node, site.port)
            stale = port.value
            row = stale if (stale.shape or ())[site.axis] == 1 else _first_row(stale, site.axis)
            ones = builder.const([1] * (stale.rank or 0))
            graph.reconnect(port, OPERATORS["Expand"](row, _target(builder, site, ones, old, batched)))
            _drop_if_unused(ones)
            _drop_if_unused(stale)
            return
        operands = list(_operands(node, site.kind))
        stale = operands[site.port]
        target = _target(builder, site, stale, old, batched)
        operands[site.port] = target
        if stale in node.inputs:
            graph.reconnect(InPort(node, node.inputs.index(stale)), target)
            _drop_if_unused(stale)
        elif call := node.portable(OPERATORS[site.kind]):
            # The sizes are an attribute here, and the operator is written anew.
            graph.replace_uses(node.outputs[0], call.op(*operands, **call.attrs))
            graph.remove_node(node)


def _target(builder: GraphBuilder, site: BatchConstant, stale: Value, old: int, batched: Value) -> Value:
    """The sizes for the new batch: a constant if one will do, and else computed from the input."""
    elements = list(stale.elements or ())
    axis = site.axis
    size = site.factor * (batched.shape or ())[0]
    entry = size if isinstance(size, int) else _stand_in(site, size, elements)

    def const(numbers: Sequence[Any]) -> Value:
        return builder.const(np.array(numbers, stale.dtype))

    def part(value: Value, start: int, end: int) -> Any:
        return OPERATORS["Slice"](value, [start], [end])

    def kept(start: int, end: int) -> list[Value]:
        if start == end:
            return []
        is_known = all(isinstance(each, int) for each in elements[start:end])
        return [const(elements[start:end]) if is_known else part(stale, start, end)]

    elements[axis] = entry
    if all(isinstance(each, int) for each in elements):
        return const(elements)
    if entry is not None:
        middle = const([entry])
    else:
        middle = part(OPERATORS["Shape"](batched), 0, 1)
        if middle.dtype != stale.dtype:
            middle = OPERATORS["Cast"](middle, to=stale.dtype)
        if not isinstance(site.factor, int):
            middle = middle * OPERATORS["Div"](part(stale, axis, axis + 1), const([old]))
        elif site.factor != 1:
            middle = middle * const([site.factor])
    pieces = [*kept(0, axis), middle, *kept(axis + 1, len(elements))]
    joined: Value = OPERATORS["Concat"](*pieces, axis=0) if len(pieces) > 1 else middle
    return joined


def _stand_in(site: BatchConstant, size: Dim, elements: Sequence[Dim | None]) -> int | None:
    """A number that the operator takes for a size that is not fixed, if it has one."""
    if site.kind == "Expand" and site.data_axis is not None:
        return 1
    call = site.node.portable(OPERATORS["Reshape"])
    if call is None:
        return None
    if not call.attrs["allowzero"] and (call.inputs[0].shape or ())[site.axis : site.axis + 1] == (size,):
        return 0
    return None if -1 in elements or None in elements else -1


def _drop_if_unused(value: Value) -> None:
    node = value.producer
    if node is not None and value.is_const and not value.uses and not node.get_out_control_nodes():
        surgery.drop(node)
