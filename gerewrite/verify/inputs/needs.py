"""What the operators of a region accept as inputs, and what they are likely to get wrong."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gerewrite.dialects.namespace import behavior_of, has_trait, having
from gerewrite.ir import forms, order
from gerewrite.ir.desc import UNKNOWN, is_float
from gerewrite.ir.dims import Dim, is_unknown
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of, inputs_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS


class Needs:
    """What the operators of two exported regions need of the regions' inputs, by name."""

    def __init__(self, old: Graph, new: Graph) -> None:
        # The inputs whose elements matter at all, and those whose elements say how large a result is.
        self.read: set[str] = set()
        self.sizes: set[str] = set()
        self.reshapes: set[str] = set()
        # For indices: the sizes of the axes that they index, and whether they are used as they are.
        self.bounds: dict[str, list[Dim | None]] = {}
        self.computed: set[str] = set()
        self.slice_bounds: set[int] = set()
        self.divides = self.casts = self.is_empty = False
        # The operators of which runtimes differ in what they make of a NaN.
        self.unspecified_on_nan: list[Node] = []
        # Attributes have 32 bits, so an operator with a floating-point one is no more precise than that.
        self.has_float_attributes = False
        # The range of the integers that a float is cast to, if one is. Beyond it the result is undefined.
        self.limits: tuple[int, int] | None = None
        # Whether every region computes the root of a mean or a sum.
        self.has_deviation = True
        # Whether the replacement has a sum or a difference of floats, in which digits can cancel.
        self.may_cancel = any(is_float(node.outputs[0].dtype) for node in having(Trait.ADDS, new.get_all_nodes()))
        # Whether the original takes some elements and leaves others, as a mask does.
        self.selects = bool(having(Trait.SELECTS, old.get_all_nodes()))
        # Whether the replacement divides in a way that the original does not, which has its own overflows.
        gained = _divisions(new) - _divisions(old)
        self.gains_division = any(not of_integers for _, of_integers in gained)
        self.gains_integer_div = ("Div", True) in gained
        self.saturates = False
        self.is_elementwise = True
        for graph in (old, new):
            nodes = graph.get_all_nodes()
            types = {node.type for node in nodes}
            self.has_deviation &= bool(types & {"ReduceMean", "ReduceSum"}) and bool(types & {"Sqrt", "Pow"})
            for node in nodes:
                self._note(node)
            readers = [node for node in nodes if inputs_of(node) or node.subgraphs]
            self._note_indices(readers)
            if graph is old:
                original_bounds = {name: list(limits) for name, limits in self.bounds.items()}
            self.read |= leaves_behind(graph.outputs)
            sizing = (value for node in readers for value in _size_operands(node))
            self.sizes |= leaves_behind(sizing)
            self.read |= self.sizes | leaves_behind(_deciding_sizes(readers))
        # A shorter table in the replacement must not keep the samples from the original's last rows.
        self.bounds |= original_bounds

    def _note(self, node: Node) -> None:
        inputs, output = inputs_of(node), next(iter(node.outputs), None)
        result = UNKNOWN if output is None else facts_of(output)
        self.is_empty |= 0 in (result.shape or ()) and is_float(result.dtype)
        if node.is_input:
            return
        traits = node.traits
        is_integer = result.dtype is not None and result.dtype.kind in "iu"
        self.divides |= is_integer and has_trait(node, Trait.DIVIDES)
        self.has_float_attributes = self.has_float_attributes or forms.shared(node, "has floats", _has_float_attributes)
        self.casts |= has_trait(node, Trait.CASTS)
        self.saturates |= has_trait(node, Trait.SATURATES)
        self.is_elementwise &= not node.is_operator or Trait.ELEMENTWISE in traits or Trait.REARRANGES in traits
        if is_integer and output and node.type == "Cast" and inputs[0] is not None and is_float(inputs[0].dtype):
            info, (low, high) = np.iinfo(str(output.dtype)), self.limits or (-(2**62), 2**62)
            self.limits = max(low, info.min // 2), min(high, info.max // 2)
        if Trait.NAN_UNSPECIFIED in traits:
            self.unspecified_on_nan.append(node)
        if node.type == "Slice":
            stored = [attrs_of(node).get(key, ()) for key in ("starts", "ends")]
            bounds = [*stored, *(value.elements or () for value in inputs[1:3] if value is not None)]
            self.slice_bounds |= {abs(bound) for each in bounds for bound in each if isinstance(bound, int)}
        if node.type == "Reshape" and len(inputs) > 1 and inputs[1] is not None:
            self.reshapes.add(inputs[1].name)

    def _note_indices(self, nodes: Sequence[Node]) -> None:
        # One walk for each table's size, since a whole model may have thousands of look-ups.
        by_limits: dict[tuple[Dim | None, ...], list[Value]] = {}
        for node in nodes:
            for indices, limits in _index_operands(node):
                by_limits.setdefault(tuple(limits) or (None,), []).append(indices)
        for sizes, values in by_limits.items():
            for name in leaves_behind(values):
                self.bounds.setdefault(name, []).extend(sizes)
        every = (value for values in by_limits.values() for value in values)
        self.computed |= leaves_behind(value for value in every if not live_producer(value).is_input)


def _has_float_attributes(node: Node) -> bool:
    attrs = {**(dialect_of(node.graph).definition(node) or {}), **attrs_of(node)}
    return Trait.FLOAT32_CONSTANTS in node.traits or float in map(type, attrs.values())


def _size_operands(node: Node) -> Iterator[Value]:
    """The operands whose elements are sizes, bounds or axes."""
    op = None if node.domain else OPERATORS.get(node.type)
    size_ports = behavior_of(node).size_ports
    for port, value in enumerate(inputs_of(node)):
        # What the standard has beyond the declared ports is `axes` or `split`, as an input.
        is_beyond = op is not None and not op.variadic and port >= len(op.ports)
        if value is not None and (is_beyond or port in size_ports):
            yield value


def _index_operands(node: Node) -> Iterator[tuple[Value, Sequence[Dim]]]:
    """The operands whose elements are indices, each with the sizes that those must stay below, as far as known."""
    op = None if node.domain else OPERATORS.get(node.type)
    for port, value in zip(op.ports if op else (), inputs_of(node), strict=False):
        if port.indexing and value is not None and (indexed := inputs_of(node)[port.indexing.port]) is not None:
            yield value, port.indexing.limits(indexed.shape or (), attrs_of(node))


def _divisions(graph: Graph) -> set[tuple[str, bool]]:
    """The types of the nodes that divide, each with whether it divides integers."""
    nodes = (node for node in graph.get_all_nodes() if node.type in ("Div", "Reciprocal"))
    return {(node.type, not is_float(node.outputs[0].dtype)) for node in nodes}


def _deciding_sizes(nodes: Iterable[Node]) -> Iterator[Value]:
    """The operands of the nodes whose result has a size that only a run will tell."""
    for node in nodes:
        shapes = [facts_of(value).shape for value in node.outputs if value.is_read]
        unknown = {dim for shape in shapes for dim in shape or () if is_unknown(dim)}
        given = (dim for value in order.reads(node) for dim in facts_of(value).shape or ())
        if None in shapes or (unknown and unknown.difference(given)):
            yield from order.reads(node)


def leaves_behind(values: Iterable[Value]) -> set[str]:
    """The inputs on whose elements these values depend."""
    seen, stack = set(), list(values)
    while stack:
        if (value := stack.pop()) not in seen and value.producer is not None:
            seen.add(value)
            if value.producer.is_operator and not has_trait(value.producer, Trait.READS_SHAPE):
                stack += order.reads(value.producer)
    return {value.name for value in seen if value.producer is not None and value.producer.type == "Data"}
