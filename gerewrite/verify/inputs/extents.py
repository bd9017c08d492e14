"""The numbers in two regions at which their sizes start to matter: strides, kernels, tables and limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from gerewrite.dialects.namespace import behavior_of, has_trait, having
from gerewrite.ir.desc import is_float
from gerewrite.ir.dims import Dim, Symbol, as_call, terms_of
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value

# Attributes that hold a divisor of some size.
_DIVISORS = ("strides", "blocksize", "block_size", "num_outputs")
# A larger number stands for the end of an axis, or is beyond any size that could be run.
_LARGEST = 1 << 17
# The usual sizes reach this far by themselves.
_USUAL = 2


class Extents:
    """Of two exported regions. Each list is in rising order."""

    def __init__(self, old: Graph, new: Graph) -> None:
        before, after = ([node for node in graph.get_all_nodes() if node.is_operator] for graph in (old, new))
        nodes = [*before, *after]
        # What a size is divided by: its remainder decides how it is padded or split, or whether that can be done.
        self.periods = _in_range([*_periods(before), *_periods(after)], above=1)
        # How many elements the widest window spans. On fewer, its outer taps see only padding.
        self.reach = max(_in_range((span for node in nodes for span in _spans(node)), above=0), default=0)
        # The sizes of the tables that are looked up or cut, and the whole numbers that only one side has.
        tables = [extent for node in having(Trait.LOOKS_UP, nodes) for extent in _fixed_dims(inputs_of(node)[0])]
        self.tables = _in_range(tables, above=_USUAL)
        self.limits = _in_range(_integers(before) ^ _integers(after), above=_USUAL)
        # Whether a length or a count is cast. It then grows with a size, beyond what any usual sample holds.
        self.casts_counts = bool(having(Trait.CASTS, nodes) and having(Trait.COUNTS, nodes))
        # Whether the sides accumulate by different operators. Only a long axis brings a total to the end of its range.
        old_totals, new_totals = ({node.type for node in having(Trait.ACCUMULATES, side)} for side in (before, after))
        self.accumulates = old_totals != new_totals
        # The pairs of sizes that are compared. The usual sizes have them apart, and always in one order.
        self.compared = list(dict.fromkeys(pair for node in nodes for pair in _compared_sizes(node)))


def _in_range(numbers: Iterable[int], *, above: int) -> list[int]:
    return sorted({number for number in numbers if above < number <= _LARGEST})


def _compared_sizes(node: Node) -> Iterator[tuple[Symbol, Symbol]]:
    if has_trait(node, Trait.COMPARES):
        left, right = (facts_of(value).data or () if value else () for value in inputs_of(node))
        for a, b in zip(left, right, strict=False):
            if isinstance(a, Symbol) and isinstance(b, Symbol) and a != b:
                yield a, b


def _periods(nodes: Sequence[Node]) -> Iterator[int]:
    """Those of single nodes, and those of the strides in a row."""
    total = 1
    for node in nodes:
        if any(isinstance(dim, Symbol) for value in inputs_of(node) if value for dim in _dims(value)):
            yield from _divisors(node)
            total *= max(attrs_of(node).get("strides") or [1])
            yield total


def _divisors(node: Node) -> Iterator[int]:
    attrs = attrs_of(node)
    for name in _DIVISORS:
        yield from _listed(attrs.get(name, ()))
    if node.type == "Reshape":
        # Of [-1,4,40], the length must be a multiple of 160; of [0,4,40,-1] from [N,40,L], only of 4.
        fixed = [size for size in _elements(node, 1) if size > 0]
        elements = math.prod(fixed)
        yield elements // math.gcd(elements, math.prod(_fixed_dims(inputs_of(node)[0])))
    elif (port := behavior_of(node).period_port) is not None:
        yield from map(abs, _elements(node, port))
    elif node.type == "Split":
        yield len(node.outputs)
    elif has_trait(node, Trait.RESIZES):
        scales = (value.const for value in inputs_of(node)[1:] if value and is_float(value.dtype))
        yield from (round(1 / scale) for each in scales if each is not None for scale in each.flat if 0 < scale < 1)
    for value in node.outputs:
        yield from _divisors_in(_dims(value))


def _divisors_in(dims: Iterable[Dim | None]) -> Iterator[int]:
    for dim in dims:
        for factors in terms_of(dim) if isinstance(dim, Symbol) else ():
            calls = filter(None, map(as_call, factors))
            yield from (divisor for name, _, divisor in calls if name == "floordiv" and isinstance(divisor, int))


def _spans(node: Node) -> Iterator[int]:
    attrs = attrs_of(node)
    kernel = attrs.get("kernel_shape", ())
    port = behavior_of(node).kernel_port
    if not kernel and port is not None and (weight := inputs_of(node)[port]) is not None:
        kernel = (facts_of(weight).shape or ())[2:]
    for size, dilation in zip(kernel, attrs.get("dilations") or [1] * len(kernel), strict=False):
        if isinstance(size, int):
            yield dilation * (size - 1) + 1


def _integers(nodes: Sequence[Node]) -> set[int]:
    """The magnitudes in attributes and small constants. The type of a Cast is no number."""
    attributes = (value for node in nodes if node.type != "Cast" for value in attrs_of(node).values())
    found = {number for value in attributes for number in _listed(value)}
    found.update(number for node in nodes for port in range(len(inputs_of(node))) for number in _elements(node, port))
    return set(map(abs, found))


def _listed(attribute: object) -> list[int]:
    items = attribute if isinstance(attribute, tuple | list) else [attribute]
    return [item for item in items if isinstance(item, int)]


def _elements(node: Node, port: int) -> list[int]:
    value = inputs_of(node)[port] if port < len(inputs_of(node)) else None
    return [] if value is None else _listed(facts_of(value).data)


def _fixed_dims(value: Value | None) -> list[int]:
    return [] if value is None else _listed(facts_of(value).shape)


def _dims(value: Value) -> list[Dim | None]:
    facts = facts_of(value)
    return [*(facts.shape or ()), *(facts.data or ())]
