"""Finds, for the tensors of a model B, those of a model A that they stand for.

Names are only evidence: tools rename tensors, and a quantiser gives a Conv's result the name of the Relu that it has
removed. So the values decide. B is gone through in running order, and is fed A's values wherever a pair has been found.
That way no error builds up, and the layers behind a broken one are still recognised.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gerewrite.dialects.namespace import has_trait
from gerewrite.ir.desc import Array
from gerewrite.ir.internals import inputs_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.measuring.tensors import Tensors, is_conversion, unmasked
from gerewrite.verify.runtime.mapped import Feed

# So many of B's tensors are computed at once. Only the first half is paired, so that each has rivals after it.
_WINDOW = 64
# So many of A's values are searched, from where B has got to.
_REACH = 400
# An attention does three products in a row: it projects, scores and weighs.
_PRODUCTS_PER_NODE = 3
# Tensors are compared on this many of their elements.
_SKETCH_SIZE = 4096
# Behind a pair with this much error, B's tensors are computed again from A's value.
_BROKEN = 0.3
# How much a difference in scale or offset weighs, beside one in pattern. A wrong scale must not hide a pair.
_SCALE_WEIGHT = 0.02
# The factor on the distance between tensors that have one name, or come from like operators on the same operands.
_EXPECTED = 0.25
# Distances that are this close are a tie, which goes to the earlier tensor.
_TIE_FACTOR, _TIE_MARGIN = 1.02, 1e-5
# A later tensor of B takes a partner away if its distance is less than this share.
_RIVAL = 0.8


class Sketch(NamedTuple):
    """Some elements of a tensor, at places that depend only on its size."""

    shape: tuple[int, ...]
    elements: Array
    # The same with a mean of 0 and a norm of 1; all 0 if the tensor is constant.
    pattern: Array

    @classmethod
    def of(cls, real: Array) -> Sketch:
        """That of a tensor."""
        elements = unmasked(real.ravel()[_places(real.size)].astype(np.float64))
        centred = elements - elements.sum() / max(elements.size, 1)
        norm = np.linalg.norm(centred)
        return cls(real.shape, elements, centred / norm if norm > 1e-9 * np.linalg.norm(elements) else centred * 0)

    def error(self, other: Sketch) -> float:
        """The norm of the difference, over the smaller norm."""
        difference = np.linalg.norm(self.elements - other.elements)
        smaller = min(np.linalg.norm(self.elements), np.linalg.norm(other.elements))
        return float(difference / smaller) if smaller else float(difference > 0)

    def distance(self, other: Sketch) -> float:
        """About 0 for tensors that are nearly equal, and about 1 for unrelated ones."""
        correlation = max(float(self.pattern @ other.pattern), 0)
        are_constant = not self.pattern.any() and not other.pattern.any()
        sine = 0 if are_constant else math.sqrt(max(1 - correlation**2, 0))
        return sine + _SCALE_WEIGHT * math.log1p(self.error(other))

    def chance(self) -> float:
        """The distance that an unrelated tensor does not get below. The fewer the elements, the nearer it may come."""
        correlation = max(5 / math.sqrt(max(self.elements.size, 1)), 0.25)
        return math.sqrt(1 - correlation**2) if correlation < 0.99 and self.pattern.any() else 0.01


@functools.lru_cache(maxsize=64)
def _places(size: int) -> Array:
    return np.arange(size) if size <= _SKETCH_SIZE else np.random.default_rng(0).integers(size, size=_SKETCH_SIZE)


class Pairing:
    """`recorded` has A's tensors. `given` pairs what is not computed, such as the inputs; `outputs` the outputs."""

    def __init__(
        self,
        first: Tensors,
        second: Tensors,
        recorded: Mapping[Value, Feed],
        given: Mapping[Value, Value],
        outputs: Mapping[Value, Value],
    ) -> None:
        self._first = first
        self._second = second
        self._recorded = recorded
        # For values of B, the partner in A. A value shares its partner only with its own conversions.
        self._partners = dict(given)
        self._taken = set(given.values())
        by_name = {name: value for value in first.positions for name in _names(value)}
        self._namesakes = {
            value: by_name[name] for value in second.positions for name in _names(value)[::-1] if name in by_name
        } | dict(outputs)
        self._order = {node: position for position, node in enumerate(first.nodes)}
        self._operands = {node: first.data_operands(node) for node in first.nodes}
        self._sketch = functools.lru_cache(maxsize=2 * _REACH)(self._sketch_of)

    def run(self) -> dict[Value, Value]:
        """The partner of each of B's values that has one."""
        waiting = deque(value for value in self._second.positions if value not in self._partners)
        while waiting:
            window = [waiting[index] for index in range(min(_WINDOW, len(waiting)))]
            computed = self._second.stream(window, self._partners.__contains__, self._fed)
            sketches = {value: Sketch.of(self._second.real(value, array)) for value, array in computed}
            for _ in range(len(window) if len(window) == len(waiting) else _WINDOW // 2):
                value = waiting.popleft()
                sketch = sketches.pop(value, None)
                partner = self._partner(value, sketch, sketches)
                if partner is None:
                    continue
                self._partners[value] = partner
                self._taken.add(partner)
                if sketch is None or sketch.error(self._sketch(partner)) > _BROKEN:
                    break
        return self._partners

    def _fed(self, value: Value) -> Array | None:
        partner = self._partners.get(value)
        if partner is None or partner not in self._recorded:
            return None
        return self._second.stored(value, self._first.real(partner, self._recorded[partner]))

    def _sketch_of(self, value: Value) -> Sketch:
        return Sketch.of(self._first.real(value, self._recorded[value]))

    def _partner(self, value: Value, sketch: Sketch | None, later: Mapping[Value, Sketch]) -> Value | None:
        namesake = self._namesakes.get(value)
        if namesake not in self._recorded or namesake in self._taken:
            namesake = None
        if sketch is None:
            # It cannot be run. If its name gives it a value, what follows it can.
            return namesake if live_producer(value) in self._second.failures else None
        if (converted := self._converted(value)) in self._partners:
            return self._partner_of_conversion(live_producer(value), self._partners[converted], sketch)
        sources, nodes = self._since_last_pairs(value)
        candidates = self._free(sketch, [*self._following(sources, nodes), *filter(None, [namesake])])
        plain_distances = {each: sketch.distance(self._sketch(each)) for each in candidates}
        expected = {each for each in candidates if each is namesake or self._is_like(each, sources, nodes)}
        if value in self._second.quantisations:
            # The range of a quantised result may do the work of a Relu.
            expected |= {port.node.outputs[0] for each in expected for port in each.uses if _clips(port.node)}
        distances = {
            each: distance * _EXPECTED if each in expected else distance
            for each, distance in plain_distances.items()
            if each in expected or distance < sketch.chance()
        }
        if not distances:
            return None
        limit = min(distances.values()) * _TIE_FACTOR + _TIE_MARGIN
        tied = [each for each in distances if distances[each] <= limit]
        best = min(tied, key=lambda each: (each is not namesake, each not in expected, self._first.positions[each]))
        for rival, other in later.items():
            if other.shape == sketch.shape and self._converted(rival) is None:
                distance = other.distance(self._sketch(best))
                # A bias that B adds by itself is as much expected to give A's result as the product before it.
                to_beat = plain_distances[best] if self._adds_bias(rival, value) else distances[best] * _RIVAL
                is_nearer = distance < to_beat - _TIE_MARGIN
                if is_nearer and all(distance <= other.distance(self._sketch(each)) for each in candidates):
                    return None
        return best

    def _adds_bias(self, total: Value, value: Value) -> bool:
        """Whether one of B's tensors is another plus a constant."""
        node = live_producer(total)
        operands = [self._converted(each) or each for each in self._second.data_operands(node)]
        return "Add" in node.type and operands == [value]

    def _converted(self, value: Value) -> Value | None:
        """The tensor of B of which a value is only a conversion."""
        operand: Value | None = value
        while operand and operand.producer and is_conversion(operand.producer):
            operand = inputs_of(operand.producer)[0]
            if operand in self._second.positions or operand in self._partners:
                return operand
        return None

    def _partner_of_conversion(self, conversion: Node, partner: Value, sketch: Sketch) -> Value | None:
        """That of its operand. But A may convert it too, and the range of a quantisation may do the work of a Relu."""
        if self._recorded[partner].shape != sketch.shape:
            return None
        readers = [port.node for port in partner.uses]
        results = [node.outputs[0] for node in readers if is_conversion(node) or _clips(node)]
        candidates = [partner, *self._free(sketch, results)]
        alike = [each for each in candidates[1:] if live_producer(each).type == conversion.type]
        if alike and has_trait(conversion, Trait.QUANTIZES):
            # If both models quantise here, that is one step, however differently they do it.
            candidates = alike
        # The first wins a tie.
        return min([*alike, *candidates], key=lambda each: sketch.distance(self._sketch(each)))

    def _free(self, sketch: Sketch, values: Iterable[Value]) -> list[Value]:
        """Those of A's values that have its shape, and no partner yet."""
        recorded = (each for each in dict.fromkeys(values) if each in self._recorded and each not in self._taken)
        return [each for each in recorded if self._recorded[each].shape == sketch.shape]

    def _since_last_pairs(self, value: Value) -> tuple[set[Value], list[Node]]:
        """The partners of the paired values from which one of B's is computed, and the nodes on the way."""
        sources = set()
        nodes = [live_producer(value)]
        for node in nodes:
            for operand in self._second.data_operands(node):
                if operand in self._partners:
                    sources.add(self._partners[operand])
                elif operand.producer and operand.producer not in nodes and len(nodes) < _REACH:
                    nodes.append(operand.producer)
        return sources, nodes

    def _following(self, sources: set[Value], nodes: list[Node]) -> Iterable[Value]:
        """A's values that B may have computed from the sources with these nodes. Without any source, all.

        In a residual network, distant layers give much the same tensors. So only as many products may lie on the way
        as B's nodes can account for.
        """
        first = self._first
        if not sources:
            return first.positions
        allowed = _PRODUCTS_PER_NODE * len(self._second.products.intersection(nodes))
        latest = max(first.positions.get(each, -1) for each in sources)
        # The most products on any path to each value.
        producers = [live_producer(each) for each in sources if first.positions.get(each, -1) == latest]
        depths = {value: 0 for node in producers for value in node.outputs}
        start = min(self._order.get(node, 0) for node in producers)
        for node in first.nodes[start:]:
            reached = [depths[each] for each in self._operands[node] if each in depths]
            if reached:
                depths |= dict.fromkeys(node.outputs, max(reached) + (node in first.products))
            if len(depths) > _REACH:
                break
        return [value for value, depth in depths.items() if depth <= allowed]

    def _is_like(self, candidate: Value, sources: set[Value], nodes: list[Node]) -> bool:
        """Whether A computes it from those very sources, by an operator such as B has among these nodes."""
        node = live_producer(candidate)
        operands = {each for each in self._first.data_operands(node) if each in self._recorded}
        if operands != sources:
            return False
        if not self._second.products.isdisjoint(nodes):
            return node in self._first.products
        # A QLinearAdd is an Add, and GE's SoftmaxV2 a Softmax.
        return any(node.type in each.type for each in nodes)


def _clips(node: Node) -> bool:
    return node.type in ("Relu", "Clip", "Relu6")


def _names(value: Value) -> list[tuple[str, int | None]]:
    """What may identify a value in another model: its own name, and else its node's."""
    names = [(value.name, None), (live_producer(value).name, value.index)]
    return [each for each in names if each[0]]
