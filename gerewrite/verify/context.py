"""What lies before a region, and may rule out the input on which its two sides differ."""

from __future__ import annotations

from gerewrite.ir import order
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value
from gerewrite.verify.lowering import can_run

# Operators that mix their operands with weights. What comes out of one may be any numbers.
_MIXING = frozenset("Conv ConvTranspose Einsum Gemm Linear MatMul".split())
MAX_NODES = 400


def sources_without_weights(leaves: list[Value]) -> set[Node]:
    """The nodes that build some of these leaves from sizes, constants and the model's inputs alone.

    That is how masks and positions are made, often hundreds of nodes before their use.
    """
    found: set[Node] = set()
    for leaf in leaves:
        found |= _all_behind(leaf)
    return found


def _all_behind(leaf: Value) -> set[Node]:
    """All that computes a value, back to inputs and known sizes. Empty if a layer of the network is among it."""
    nodes: set[Node] = set()
    stack = [leaf]
    while stack:
        value = stack.pop()
        node, data = value.producer, value.facts().data
        if node is None or node.role is not Role.OP or node in nodes or (data is not None and None not in data):
            continue
        if node.domain or not can_run(node) or _name_of(node) in _MIXING or len(nodes) >= MAX_NODES:
            return set()
        nodes.add(node)
        if node.type not in ("Shape", "Size"):
            stack += order.reads(node)
    return nodes


def _name_of(node: Node) -> str:
    lifted = node.graph.state.dialect.lift(node)
    return str(lifted[0].name) if lifted else node.type
