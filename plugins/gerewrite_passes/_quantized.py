"""QDQ groups: operators between DequantizeLinear and QuantizeLinear nodes, which a runtime computes on integers.

A runtime finds a group by its exact form. Fused with a neighbour, or given a further reader, it runs in floats.
"""

from __future__ import annotations

from gerewrite import Node, Trait, Value, has_trait, is_replaceable

# A runtime looks through the operators that only move elements. No export has more in a row than this.
_MAX_MOVES = 8
# An integer kernel does these by its saturation.
_CLIPPING = ("Relu", "Clip")


def is_fusable(node: Node) -> bool:
    """The `only=` of each rule that merges arithmetic: whether the node is replaceable, and in no QDQ group."""
    return is_replaceable(node) and not is_in_qdq_group(node)


def is_in_qdq_group(node: Node) -> bool:
    """Whether it computes on dequantised operands, and is a product or has its result quantised again."""
    if node.graph.dialect != "onnx" or not node.outputs:
        return False
    if has_trait(node, Trait.MIXES):
        return any(map(_is_dequantized, node.inputs[1:2]))
    is_fed = False
    for value in node.inputs:
        if value is not None and not value.is_const and not (is_fed := _is_dequantized(value)):
            return False
    return is_fed and not _moves_elements(node) and _is_quantized(node.outputs[0])


def _moves_elements(node: Node) -> bool:
    return has_trait(node, Trait.COPIES)


def _is_dequantized(value: Value | None) -> bool:
    for _ in range(_MAX_MOVES):
        producer = None if value is None else value.producer
        if producer is None or not producer.is_operator or not _moves_elements(producer):
            return producer is not None and producer.type == "DequantizeLinear"
        value = producer.inputs[0]
    return False


def _is_quantized(value: Value) -> bool:
    readers = [use.node for use in value.uses]
    if len(readers) == 1 and readers[0].type in _CLIPPING:
        readers = [use.node for use in readers[0].outputs[0].uses]
    return any(reader.type == "QuantizeLinear" for reader in readers)
