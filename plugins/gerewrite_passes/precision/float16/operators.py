"""The kinds of operators, as far as they differ in what rounding does to them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from gerewrite import Graph, InPort, Node, Trait, behavior_of, has_trait


def name_of(node: Node) -> str:
    """The name of its portable operator, or else its own type."""
    call = node.portable()
    return node.type if call is None else call.op.name


def is_named(node: Node, words: Collection[str]) -> bool:
    """Whether one of the words is its operator, its name or that of a result."""
    names = {name_of(node), node.type, node.name, *(value.name for value in node.outputs)}
    return not names.isdisjoint(words)


def is_arithmetic(node: Node) -> bool:
    """Whether its results are about as large, and as exact, as its operands let them be."""
    return bool(node.traits & (Trait.ELEMENTWISE | Trait.REARRANGES)) or has_trait(node, Trait.KEEPS_MAGNITUDE)


def is_neutral(node: Node) -> bool:
    """Whether it computes nothing in float32 that could be halved."""
    return node.type == "NetOutput" or has_trait(node, Trait.OWN_DTYPE)


def is_product(node: Node) -> bool:
    """Whether it is a matrix product, a convolution or the like."""
    return has_trait(node, Trait.MIXES)


def is_copy(node: Node) -> bool:
    """Whether it gives the numbers of its operand in another shape or dtype."""
    return has_trait(node, Trait.COPIES | Trait.CASTS)


def is_bounded(node: Node) -> bool:
    """Whether it brings any number back to between -1 and 1."""
    ends = behavior_of(node).result_range
    return ends is not None and max(map(abs, ends)) <= 1


def is_opaque(node: Node) -> bool:
    """Whether nothing is known here of what it does with its operands."""
    return node.portable() is None and not is_neutral(node) and not node.subgraphs


def is_outer_product(node: Node) -> bool:
    """Whether it multiplies each number of one operand by each of the other, and sums nothing."""
    return name_of(node) == "MatMul" and (node.in_ports[0].value.shape or ())[-1:] == (1,)


def float_ports(node: Node) -> list[InPort]:
    """The ports at which it reads a float32."""
    return [port for port in node.in_ports if port.value.dtype == np.float32]


def data_ports(node: Node) -> list[InPort]:
    """Those of them that could take a float16, since they take no size."""
    sizes = behavior_of(node).float32_ports
    return [port for port in float_ports(node) if port.index not in sizes]


def running_order(graph: Graph) -> Iterator[Node]:
    """The nodes of a subgraph come just before the node that runs it."""
    for node in graph.topological_order():
        for subgraph in node.subgraphs:
            yield from running_order(subgraph)
        yield node
