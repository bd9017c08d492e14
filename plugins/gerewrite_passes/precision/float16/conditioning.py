"""Finds the arithmetic whose rounding a later operator would magnify. A sample need not show that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from gerewrite import Node, Trait, Value, as_scalar, behavior_of, has_trait, is_float, op
from gerewrite_passes.precision.float16 import constants
from gerewrite_passes.precision.float16.operators import (
    is_arithmetic,
    is_bounded,
    is_opaque,
    is_outer_product,
    is_product,
    name_of,
)


def before_sizes(nodes: Sequence[Node]) -> set[Node]:
    """The arithmetic whose results become integers or sizes, where one rounding may change a shape."""
    readers = {node: _floats(node) for node in nodes if _casts_to_integer(node) or 0 in behavior_of(node).float32_ports}
    sizes = [port.value for node in nodes for port in node.in_ports if port.index in behavior_of(node).float32_ports]
    return _with_arithmetic_before(readers, _keeps_magnitude) | _arithmetic_before(sizes, _keeps_magnitude)


def before_waves_and_steps(nodes: Sequence[Node]) -> set[Node]:
    """The sines, comparisons and the like, and what computes their operands. `nodes` are in running order.

    Their error grows with the operand, and their result does not: at a timestep of 981, an angle is off by 0.25.
    The walk ends at the network's own layers: at a product, or a bounded function, that follows an activation.
    """
    after_product: set[Node] = set()
    after_activation: set[Node] = set()
    for node in nodes:
        producers = [value.producer for value in _floats(node) if value.producer]
        if any(each in after_product or is_product(each) for each in producers):
            after_product.add(node)
        if not after_activation.isdisjoint(producers) or (node in after_product and not _is_linear(node)):
            after_activation.add(node)

    def is_part(node: Node) -> bool:
        return node not in after_activation or _keeps_magnitude(node) or is_outer_product(node)

    readers = {node: _floats(node) for node in nodes if _is_wave_or_step(node) or is_opaque(node)}
    return _with_arithmetic_before(readers, is_part)


def before_poles(nodes: Sequence[Node]) -> set[Node]:
    """The logarithms and divisions, and what computes their operands, element by element.

    Where float16 rounds a probability to 1, or a small number to 0, they would give an infinity.
    """

    def is_part(node: Node) -> bool:
        return name_of(node) == "Softmax" or (is_arithmetic(node) and not has_trait(node, Trait.REDUCES))

    readers = {node: operands for node in nodes if (operands := _magnified_near_zero(node))}
    return _with_arithmetic_before(readers, is_part)


def _is_wave_or_step(node: Node) -> bool:
    producers = (value.producer for value in _floats(node) if value.producer)
    is_fraction = name_of(node) == "Sub" and any(has_trait(each, Trait.JUMPS) for each in producers)
    return is_fraction or has_trait(node, Trait.PERIODIC | Trait.JUMPS | Trait.COMPARES)


def _magnified_near_zero(node: Node) -> list[Value]:
    name = name_of(node)
    operands = _floats(node)
    if has_trait(node, Trait.POLE) or is_opaque(node):
        return operands
    if name == "Pow":
        exponent = as_scalar(node.in_ports[1].value)
        return operands if exponent is None or exponent < 1 else []
    if name == "Mul" and any(constants.is_large(value.const) for value in operands if value.is_const):
        return operands
    if name == "Div" and len(operands) == 2:
        divisor = operands[1].const
        if divisor is None:
            return operands[1:]
        return operands if constants.has_subnormal(divisor) else []
    return []


def _casts_to_integer(node: Node) -> bool:
    dtype = node.outputs[0].dtype if node.is_a(op.Cast) else None
    return dtype is not None and (dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 1))


def _is_linear(node: Node) -> bool:
    return Trait.REARRANGES in node.traits or has_trait(node, Trait.LINEAR | Trait.MIXES)


def _keeps_magnitude(node: Node) -> bool:
    return is_arithmetic(node) and not is_bounded(node)


def _with_arithmetic_before(readers: Mapping[Node, list[Value]], is_part: Callable[[Node], bool]) -> set[Node]:
    operands = [value for values in readers.values() for value in values]
    return {*readers, *_arithmetic_before(operands, is_part)}


def _arithmetic_before(values: Sequence[Value], is_part: Callable[[Node], bool]) -> set[Node]:
    """Walk back from the values for as long as their producers are part of it, into subgraphs and out of them."""
    found: set[Node] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        node = value.producer
        if value.graph.parent is not None and value in value.graph.inputs:
            node = value.graph.parent
        if node is not None and node not in found and (node.subgraphs or is_part(node)):
            found.add(node)
            stack += _floats(node)
            stack += [result for subgraph in node.subgraphs for result in subgraph.outputs]
    return found


def _floats(node: Node) -> list[Value]:
    """A value of unknown dtype may be one too."""
    operands = (port.value for port in node.in_ports)
    return [value for value in operands if value.dtype is None or is_float(value)]
