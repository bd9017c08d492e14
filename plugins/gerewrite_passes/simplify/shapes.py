"""Arithmetic on shapes: what inference has worked out need not be computed when the model runs."""

from __future__ import annotations

import numpy as np

from gerewrite import (
    Graph,
    Node,
    Value,
    as_ints,
    can_stand_for,
    decline,
    graph_pass,
    has_one_reader,
    is_movable,
    is_replaceable,
    may_be_overwritten,
    node_rule,
    op,
    require,
)
from gerewrite_passes._values import Array

# No more nodes than this are searched for the shape that some sizes were picked from.
_MAX_SEARCHED = 32


@node_rule(only=is_replaceable)
def fold_shapes(node: Node) -> tuple[Array, ...] | None:
    """Replace a shape, or anything computed from one, with a constant where all its elements are fixed."""
    # This rule sees every node of the model, and None is the quickest way to pass one by.
    if node.outputs[0].elements is None or node.subgraphs:
        return None
    arrays = []
    for value in node.outputs:
        elements, shape = as_ints(value.elements), as_ints(value.shape)
        if elements is None or shape is None:
            decline("some of its elements are known only when the model runs", matched=False)
        require(not may_be_overwritten(value), "a reader may write into its result")
        arrays.append(np.array(elements, value.dtype).reshape(shape))
    if node.type == "Cast":
        source = node.in_ports[0].value
        require(not (source.is_const and source.dtype in (np.int8, np.uint8)), "it widens quantised weights")
    return tuple(arrays)


@graph_pass(subgraphs=False)
def merge_equal_shapes(graph: Graph) -> None:
    """Compute each symbolic size, or list of sizes, only once, from the first tensor that has it."""
    # Each graph, with the sizes that have been computed where it starts. Only ONNX's subgraphs can read those.
    waiting: list[tuple[Graph, dict[object, Value]]] = [(graph, {})]
    # ONNX's own inference loses the rank of what a Loop carries, and with it the length of such a list.
    after_loops: set[Node] = set()
    changed = False
    while waiting:
        current, known = waiting.pop()
        for node in current.topological_order():
            waiting += [(subgraph, dict(known) if graph.dialect == "onnx" else {}) for subgraph in node.subgraphs]
            if node.type == "Loop" or any(port.value.producer in after_loops for port in node.in_ports):
                after_loops.add(node)
            for value in node.outputs:
                elements = value.elements
                if value.is_const or not elements or None in elements or not value.is_read or not is_movable(node):
                    continue
                first = known.setdefault((value.dtype, value.shape, elements), value)
                if first.producer in after_loops and node not in after_loops:
                    first = known[value.dtype, value.shape, elements] = value
                if first is not value and can_stand_for(first, value):
                    current.replace_uses(value, first)
                    changed = True
    if changed:
        graph.prune()


@node_rule(op.Unsqueeze, op.Concat, only=is_replaceable)
def merge_shape_reads(node: Node) -> Value:
    """Read several sizes of one shape with one Gather, where they were picked one by one and put together again."""
    result = node.outputs[0]
    sizes = result.elements
    if not sizes or None in sizes or result.rank != 1 or as_ints(sizes) is not None:
        decline("it does not make a list of symbolic sizes", matched=False)
    stack = [node]
    for _ in range(_MAX_SEARCHED):
        if not stack:
            break
        for port in stack.pop().in_ports:
            value, held = port.value, port.value.elements
            if value.is_const or held is None or value.producer is None:
                continue
            if value.rank == 1 and value.dtype == result.dtype and all(size in held for size in sizes):
                if held == sizes:
                    require(can_stand_for(value, result), "its result needs a name or memory of its own")
                    return value
                # In the place of this node alone, a Gather would save nothing.
                if port.node is not node:
                    return op.Gather(value, [held.index(size) for size in sizes])
            if has_one_reader(value):
                stack.append(value.producer)
    decline("no one shape that it is computed from has all the sizes")
