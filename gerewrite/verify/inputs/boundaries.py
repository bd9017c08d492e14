"""Where two regions can part unseen by random numbers: at their constants, and at bounds on sizes."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.dialects.namespace import behavior_of, has_trait
from gerewrite.ir import order
from gerewrite.ir.desc import Array, DType, is_float
from gerewrite.ir.dims import MAX_SIZE, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, facts_of, inputs_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.behavior import Behavior
from gerewrite.verify.inputs.sizes import atoms_of
from gerewrite.verify.runtime.mapped import Feed, Mapped

# A larger constant stands for infinity, or for the end of an axis.
_LARGEST = 1e15
# From here down, what a mask fills in stands for -inf.
_INFINITE_FILL = -1e9
_MAX_PER_CONSTANT, _MAX_PER_LEAF, _MAX_VISITS = 4, 12, 4000


class Bound(NamedTuple):
    """A number that a size is compared with, with the symbols that this size is made of."""

    number: int
    atoms: tuple[Symbol, ...]


class Boundaries:
    """Of two exported regions. `given` has the values of the constant inputs, by number.

    With `finite`, no score is as low as a fill that stands for -inf. Of a model that `is_whole`, only the values
    count, and only those at the operators before its first layers: no input can be aimed through a layer.
    """

    def __init__(self, old: Graph, new: Graph, given: Mapping[int, Feed], *, finite: bool, is_whole: bool) -> None:
        self._old = old
        self._is_whole = is_whole
        self._least_fill = _INFINITE_FILL if finite else -math.inf
        self._given = {f"leaf{number}": feed for number, feed in given.items()}
        self._values: dict[str, list[float]] = {}
        self._visited: set[tuple[Value, float]] = set()
        self._operators = self._operators_of(old), self._operators_of(new)

    @property
    def has_steps(self) -> bool:
        """Whether some operator jumps or bends."""
        nodes = itertools.chain(*self._operators)
        return any(has_trait(node, Trait.THRESHOLD) or self._steps_of(node) for node in nodes)

    @functools.cached_property
    def values(self) -> dict[str, list[float]]:
        """For each input by name, the values at which some later operator jumps or bends."""
        for node in itertools.chain(*self._operators):
            if steps := self._steps_of(node):
                for value, step in itertools.product(self._variables(node), steps):
                    self._pull_back(value, step)
            if takes_a_mask(node, 0):
                self._note_fills(node)
        return self._values

    @functools.cached_property
    def bounds(self) -> list[Bound]:
        """Those that a rewrite has dropped, added or moved. They say much."""
        before, after = self._bounds_by_side
        return [each for each in before | after if before[each] != after[each]]

    @functools.cached_property
    def shared_bounds(self) -> list[Bound]:
        """Those that both sides have. They say little."""
        before, after = self._bounds_by_side
        return [each for each in before if before[each] == after[each]]

    @functools.cached_property
    def additive_masks(self) -> set[str]:
        """Those of the original."""
        return additive_masks(self._old)

    @functools.cached_property
    def _bounds_by_side(self) -> list[Counter[Bound]]:
        sides = ([], []) if self._is_whole else self._operators
        return [Counter(bound for node in nodes for bound in self._bounds_of(node)) for nodes in sides]

    def _operators_of(self, graph: Graph) -> list[Node]:
        nodes = [node for node in graph.get_all_nodes() if node.is_operator]
        after_layers = order.descendants(filter(self._is_layer, nodes)) if self._is_whole else set()
        return [node for node in nodes if node not in after_layers]

    def _variables(self, node: Node) -> list[Value]:
        return [value for value in inputs_of(node) if value is not None and not self._numbers(value)]

    def _is_layer(self, node: Node) -> bool:
        """Whether it mixes its operands, or looks them up in a table of floats."""
        table = inputs_of(node)[0] if has_trait(node, Trait.LOOKS_UP) else None
        is_embedding = table is not None and table.name in self._given and is_float(table.dtype)
        return is_embedding or has_trait(node, Trait.MIXES)

    def _note_fills(self, softmax: Node) -> None:
        """A Softmax is a soft maximum. What a mask fills in hides a score only while the others stay above it."""
        scores = inputs_of(softmax)[0]
        while scores is not None and (node := scores.producer) is not None and has_trait(node, Trait.KEEPS_MASK):
            without_condition = inputs_of(node)[1:] if node.type == "Where" else inputs_of(node)
            operands = [value for value in without_condition if value is not None]
            scores = next((value for value in operands if not self._numbers(value)), None)
            if scores is not None and node.type == "Where":
                for fill in (number for value in operands for number in self._numbers(value)):
                    if fill > self._least_fill:
                        self._pull_back(scores, fill)

    def _steps_of(self, node: Node) -> Sequence[float]:
        """The values of its operands at which a node jumps or bends."""
        result = facts_of(node.outputs[0]).dtype if node.outputs else None
        if has_trait(node, Trait.THRESHOLD) or (has_trait(node, Trait.DIVIDES) and not is_float(result)):
            attributes = [value for value in attrs_of(node).values() if isinstance(value, float)]
            constants = [number for value in inputs_of(node) if value for number in self._numbers(value)]
            return [*behavior_of(node).steps_at, *attributes, *constants]
        if has_trait(node, Trait.CASTS) and is_float(result):
            return ()
        return behavior_of(node).steps_at

    def _numbers(self, value: Value) -> list[float]:
        """A few of the elements of a constant; none for any other value."""
        array = value.const if value.is_const else self._given.get(value.name)
        inferred = facts_of(value).data
        if array is None and inferred and all(type(element) is int for element in inferred):
            array = np.array(inferred)
        if array is None or isinstance(array, Mapped) or array.dtype.kind not in "iuf":
            return []
        return list(dict.fromkeys(array.reshape(-1)[:64].tolist()))[:_MAX_PER_CONSTANT]

    def _pull_back(self, start: Value, target: float) -> None:
        """Find the values of the inputs at which `start` is likely to be `target`."""
        stack = [(start, target)]
        while stack and len(self._visited) < _MAX_VISITS:
            value, target = stack.pop()
            node = value.producer
            if node is None or (value, target) in self._visited or not abs(target) <= _LARGEST:
                continue
            self._visited.add((value, target))
            loop = node.graph.parent
            if node.is_input and loop and loop.type == "Loop" and value is node.graph.inputs[0]:
                # The counter gets there if the number of trips does.
                stack += [(trips, target) for trips in inputs_of(loop)[:1] if trips]
            elif node.is_input:
                found = self._values.setdefault(value.name, [])
                if len(found) < _MAX_PER_LEAF and target not in found:
                    found.append(target)
            elif not has_trait(node, Trait.READS_SHAPE):
                stack += self._operands_for(node, target)

    def _operands_for(self, node: Node, target: float) -> list[tuple[Value, float]]:
        """Each operand that is no constant, with a value at which the node may give `target`."""
        found: list[tuple[Value, float]] = []
        operands = order.reads(node)
        constants: list[float | None] = [number for value in operands for number in self._numbers(value)]
        for port, value in enumerate(operands):
            if self._numbers(value):
                continue
            for constant in constants or [None]:
                try:
                    found.append((value, _inverse(behavior_of(node), port, target, constant)))
                except (ArithmeticError, ValueError):
                    continue
        return found

    def _bounds_of(self, node: Node) -> Iterator[Bound]:
        if node.type == "Slice":
            yield from _slice_bounds(node)
            return
        if not has_trait(node, Trait.THRESHOLD | Trait.ADDS | Trait.DIVIDES) and node.type != "Trilu":
            return
        variables = self._variables(node)
        sized = [facts_of(value) for value in variables if node.type == "Trilu" or _counts_positions(value)]
        atoms = tuple(atoms_of([facts._replace(shape=None) if facts.data else facts for facts in sized]))
        if has_trait(node, Trait.THRESHOLD):
            atoms += tuple(atoms_of([facts_of(summed) for value in variables if (summed := _summed_by(value))]))
        for value in inputs_of(node) if atoms else ():
            for number in self._numbers(value) if value else ():
                if 1 < abs(number) < MAX_SIZE:
                    yield Bound(int(abs(number)), atoms)


def _inverse(behavior: Behavior, port: int, result: float, constant: float | None) -> float:
    """The operand at which an operator gives `result`. For most, such as those that only move elements, it is that."""
    if behavior.inverse is not None:
        return behavior.inverse(result)
    if constant is not None and port < len(behavior.inverses):
        return behavior.inverses[port](result, constant)
    return result


def _slice_bounds(node: Node) -> Iterator[Bound]:
    """The starts and ends of a Slice along an axis of symbolic size."""

    def listed(port: int, attribute: str) -> Sequence[object]:
        operand = inputs_of(node)[port] if port < len(inputs_of(node)) else None
        return attrs_of(node).get(attribute, ()) if operand is None else facts_of(operand).data or ()

    data = inputs_of(node)[0]
    shape = () if data is None else facts_of(data).shape or ()
    axes = listed(3, "axes") or range(len(shape))
    for places in (listed(1, "starts"), listed(2, "ends")):
        for axis, place in zip(axes, places, strict=False):
            if not isinstance(axis, int) or not isinstance(place, int) or not -len(shape) <= axis < len(shape):
                continue
            size = shape[axis]
            if isinstance(size, Symbol) and 1 < abs(place) < MAX_SIZE:
                yield Bound(abs(place), tuple(sorted(size.atoms(), key=str)))


def _counts_positions(value: Value) -> bool:
    """Whether a value is computed from nothing but sizes and constants, as a Range over a sequence is."""
    seen, stack = {value}, [value]
    has_size = False
    while stack:
        current = stack.pop()
        node = current.producer
        if node is None or has_trait(node, Trait.READS_SHAPE) or any(map(_is_symbol, facts_of(current).data or ())):
            has_size = True
        elif node.is_input and facts_of(current).shape not in ((), (1,)):
            return False
        else:
            fresh = [each for each in order.reads(node) if each not in seen]
            seen.update(fresh)
            stack += fresh
    return has_size


def _summed_by(value: Value) -> Value | None:
    """If a value is a sum or a running sum, what is summed. A count of set elements grows with its sizes."""
    node = value.producer
    while node is not None and inputs_of(node) and (operand := inputs_of(node)[0]) is not None:
        if has_trait(node, Trait.SUMS):
            return operand
        node = operand.producer if has_trait(node, Trait.KEEPS_MASK) else None
    return None


def _is_symbol(element: object) -> bool:
    return isinstance(element, Symbol)


def takes_a_mask(node: Node, port: int) -> bool:
    """Whether -inf at this port hides something from a Softmax."""
    return behavior_of(node).mask_port == port


def additive_masks(graph: Graph) -> set[str]:
    """The float inputs that reach a Softmax without being scaled or mixed."""
    operands = ((node, port, value) for node in graph.get_all_nodes() for port, value in enumerate(inputs_of(node)))
    stack = [value for node, port, value in operands if value and takes_a_mask(node, port)]
    seen: set[Value] = set()
    while stack:
        value = stack.pop()
        if value not in seen and value.producer is not None and is_float(facts_of(value).dtype):
            seen.add(value)
            if has_trait(value.producer, Trait.KEEPS_MASK):
                stack += order.reads(value.producer)
    return {value.name for value in seen if live_producer(value).is_input}


def around(target: float, dtype: DType) -> tuple[Array, Array] | None:
    """The target as the type has it, and its neighbours, near and far. None if it is out of range."""
    if dtype.kind in "iu":
        whole, limits = round(target), np.iinfo(dtype)
        near: Iterable[float] = (whole + 1, whole - 1, whole, 2 * whole + 1, -whole, 2 * whole, -2 * whole - 1)
        if not limits.min <= whole <= limits.max:
            return None
        return np.array([whole], dtype), np.array([each for each in near if limits.min <= each <= limits.max], dtype)
    info = np.finfo(dtype)
    if abs(target) > float(info.max) / 4:
        return None
    exact = np.array([target], dtype)
    if abs(target) < float(info.tiny):
        # The neighbours of 0 are subnormal, which a runtime may flush. Small and tiny samples lie around it anyway.
        return exact, exact
    ulps = np.nextafter(exact, np.array([np.inf, -np.inf], dtype))
    return exact, np.concatenate([ulps, exact * np.array([1, 1 + 2**-8, 1 - 2**-8, 2, 0.5, -1, -2], dtype)])
