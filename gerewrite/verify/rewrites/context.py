"""What lies around a region, and decides which inputs can reach it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gerewrite.dialects.namespace import has_trait
from gerewrite.ir import order
from gerewrite.ir.desc import is_float
from gerewrite.ir.internals import facts_of, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify.exporting import can_run
from gerewrite.verify.inputs.boundaries import takes_a_mask

MAX_NODES = 400


def sources_without_weights(leaves: list[Value]) -> set[Node]:
    """The nodes that build some of a region's inputs from sizes, constants and the model's inputs alone.

    That is how masks and positions are made, often hundreds of nodes before their use.
    """
    found: set[Node] = set()
    for leaf in leaves:
        found |= _all_behind(leaf)
    return found


def hands_on_samples(node: Node) -> bool:
    """Whether samples of its operand bring about the whole range of its result.

    That is not so of a sum or a norm, whose extremes take inputs that no sample is like.
    """
    variables = {value for value in order.reads(node) if not value.is_const and facts_of(value).data is None}
    if Trait.REARRANGES in node.traits:
        return True
    return has_trait(node, Trait.REACHES_ENDS) and len(variables) == 1


def computed_without_floats(nodes: Iterable[Node], leaves: Collection[Value]) -> set[Node]:
    """Of some nodes in running order, those that depend on the elements of no floating-point input."""
    continuous = {leaf for leaf in leaves if is_float(leaf.dtype) and not leaf.is_const}
    found = set()
    for node in nodes:
        if has_trait(node, Trait.READS_SHAPE) or continuous.isdisjoint(order.reads(node)):
            found.add(node)
        else:
            continuous.update(node.outputs)
    return found


def may_be_a_mask(values: Iterable[Value]) -> bool:
    """Whether one of these may be added to the scores of a Softmax."""
    stack = [value for value in values if is_float(value.dtype)]
    seen = set(stack)
    while stack and len(seen) < MAX_NODES:
        for reader, port in readers_of(stack.pop()):
            if takes_a_mask(reader, port):
                return True
            if has_trait(reader, Trait.KEEPS_MASK) and reader.outputs[0] not in seen:
                seen.add(reader.outputs[0])
                stack.append(reader.outputs[0])
    return False


def _all_behind(leaf: Value) -> set[Node]:
    """All that computes a value, back to inputs and known sizes. Empty if a layer of the network is among it."""
    nodes: set[Node] = set()
    stack = [leaf]
    while stack:
        value = stack.pop()
        node, data = value.producer, facts_of(value).data
        if node is None or not node.is_operator or node in nodes or (data is not None and None not in data):
            continue
        if node.domain or not can_run(node) or has_trait(node, Trait.MIXES) or len(nodes) >= MAX_NODES:
            return set()
        nodes.add(node)
        if not has_trait(node, Trait.READS_SHAPE):
            stack += order.reads(node)
    return nodes
