"""Small faults to plant in the replacement that a rule has just built."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gerewrite import Node, Value, op

# For each operator, those that a careless author might write instead.
LOOK_ALIKES = {
    "Add": ("Sub", "Mul"),
    "Sub": ("Add",),
    "Mul": ("Div", "Add"),
    "Div": ("Mul",),
    "Max": ("Min",),
    "Min": ("Max",),
    "And": ("Or",),
    "Or": ("And",),
    "Less": ("LessOrEqual",),
    "LessOrEqual": ("Less",),
    "Greater": ("GreaterOrEqual",),
    "GreaterOrEqual": ("Greater",),
    "Sin": ("Cos",),
    "Cos": ("Sin",),
    "Relu": ("Abs",),
    "Sigmoid": ("HardSigmoid",),
    "Softmax": ("LogSoftmax",),
    "Gelu": ("Relu",),
    "Swish": ("HardSwish",),
    "LayerNormalization": ("RMSNormalization",),
    "RMSNormalization": ("LayerNormalization",),
    "ReduceMean": ("ReduceSum",),
    "Reshape": ("Expand",),
    "Expand": ("Reshape",),
}
COMMUTATIVE = frozenset("Add And Equal Max Min Mul Or Sum Xor".split())
OTHER_WORDS = {"none": "tanh", "tanh": "none", "constant": "edge"}
# A float is off by one part in a hundred. An epsilon, which is only meant to be small, is off by a factor.
FLOAT_ERROR, EPSILON_ERROR, LARGEST_EPSILON = 1.01, 2.0, 1e-4


class Mutation(NamedTuple):
    """`plant` edits the replacement, and returns what stands for each value that it has replaced."""

    kind: str
    description: str
    plant: Callable[[], dict[Value, Value]]


class Slip(NamedTuple):
    """By which factor a float is off, and how far along a constant the wrong elements lie."""

    factor: float = FLOAT_ERROR
    places: tuple[float, ...] = (0.0, 1.0)

    @classmethod
    def drawn(cls, rng: random.Random) -> Slip:
        """From one part in a thousand to one in ten, either way, at any element."""
        return cls(1 + rng.choice((-1, 1)) * 10 ** rng.uniform(-3, -1), (rng.random(),))


def mutations(built: Sequence[Node], results: Sequence[Value], slip: Slip) -> Iterator[Mutation]:
    """All the mutations of the nodes that a rule has built, and of the constants that it returns."""
    for result in results:
        if result.is_const:
            for change, array in _other_arrays(result.const, slip):
                yield Mutation("constant", f"the result: {change}", functools.partial(_other_result, result, array))
    for node in built:
        if node.in_ports and not node.subgraphs:
            yield from _of_operands(node, slip)
            yield from _of_attributes(node, slip)
            yield from _of_operator(node)


def _of_operands(node: Node, slip: Slip) -> Iterator[Mutation]:
    ports = node.in_ports
    for port in ports:
        for change, array in _other_arrays(port.value.const, slip):
            plant = functools.partial(_other_constant, node, port.index, array)
            yield Mutation("constant", f"{node.type} input {port.index}: {change}", plant)
    for first, second in itertools.pairwise(ports):
        if node.type not in COMMUTATIVE and first.value is not second.value and first.value.dtype == second.value.dtype:
            plant = functools.partial(_swap, node, first.index, second.index)
            yield Mutation("operand order", f"{node.type}: inputs {first.index} and {second.index} swapped", plant)


def _of_attributes(node: Node, slip: Slip) -> Iterator[Mutation]:
    for name, value in node.attrs.items():
        for other in _other_attributes(value, slip):
            plant = functools.partial(_set_attribute, node, name, other)
            yield Mutation("axis or attribute", f"{node.type} {name}: {value} becomes {other}", plant)


def _of_operator(node: Node) -> Iterator[Mutation]:
    if len(node.outputs) != 1:
        return
    (result,) = node.outputs
    for other in () if node.domain else LOOK_ALIKES.get(node.type, ()):
        yield Mutation("operator", f"{node.type} becomes {other}", functools.partial(_other_operator, node, other))
    if node.type != "Identity":
        yield Mutation("dropped node", f"{node.type} dropped", lambda: {result: node.in_ports[0].value})


def _other_arrays(array: Any, slip: Slip) -> Iterator[tuple[str, Any]]:
    if array is None or not array.size or array.dtype.kind not in "biuf":
        return
    for place in dict.fromkeys(round(share * (array.size - 1)) for share in slip.places):
        other = array.copy()
        other.flat[place] = _other_element(array.flat[place], slip)
        yield f"element {place} of {array.size}, {array.flat[place]}, becomes {other.flat[place]}", other
    if array.dtype.kind == "f" and array.size > 1 and array.any():
        yield f"all times {slip.factor:.5g}", (array * slip.factor).astype(array.dtype)


def _other_element(element: Any, slip: Slip) -> Any:
    if element.dtype.kind == "b":
        return not element
    if element.dtype.kind != "f":
        return element - 1 if element > 0 else element + 1
    return element / 2 if abs(element) > np.finfo(element.dtype).max / 2 else _other_float(float(element), slip)


def _other_float(number: float, slip: Slip) -> float:
    if not number:
        return slip.factor - 1
    return number * (EPSILON_ERROR if abs(number) <= LARGEST_EPSILON else slip.factor)


def _other_attributes(value: object, slip: Slip) -> list[object]:
    if isinstance(value, float):
        return [_other_float(value, slip)]
    if isinstance(value, int):
        return [value - 1 if value else 1]
    if isinstance(value, str):
        return [OTHER_WORDS[value]] if value in OTHER_WORDS else []
    if isinstance(value, list) and value and all(isinstance(each, int) for each in value):
        others = [[*value[:-1], value[-1] + 1], [*value[:-2], *reversed(value[-2:])]]
        return [other for other in others if other != value]
    return []


def _other_result(result: Value, array: Any) -> dict[Value, Value]:
    return {result: op.Const(array)}


def _other_constant(node: Node, index: int, array: Any) -> dict[Value, Value]:
    _reconnect(node, index, node.graph.add_const(array))
    return {}


def _swap(node: Node, first: int, second: int) -> dict[Value, Value]:
    inputs = node.inputs
    _reconnect(node, first, inputs[second])
    _reconnect(node, second, inputs[first])
    return {}


def _reconnect(node: Node, index: int, value: Any) -> None:
    (port,) = (port for port in node.in_ports if port.index == index)
    node.graph.reconnect(port, value)


def _set_attribute(node: Node, name: str, value: object) -> dict[Value, Value]:
    node.attrs[name] = value
    return {}


def _other_operator(node: Node, other: str) -> dict[Value, Value]:
    kept = {name: value for name, value in node.attrs.items() if name in ("axis", "axes", "keepdims", "epsilon")}
    inputs = node.inputs[:2] if other == "RMSNormalization" else node.inputs
    result = getattr(op.onnx, other)(*inputs, **kept)
    return {node.outputs[0]: result[0] if isinstance(result, tuple) else result}
