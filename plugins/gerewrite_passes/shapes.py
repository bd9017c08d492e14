"""Arithmetic on shapes: what inference has worked out need not be computed when the model runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite import Graph, Node, Value, graph_pass, op
from gerewrite_passes._guards import can_stand_for, fixed, is_ordinary, may_be_overwritten, node_rule


@node_rule()
def fold_shapes(node: Node) -> Any:
    """Replace a shape, or anything computed from one, with a constant where all its elements are fixed."""
    if node.outputs[0].elements is None or node.subgraphs:
        return None
    arrays = []
    for value in node.outputs:
        elements, shape = fixed(value.elements), fixed(value.shape)
        if elements is None or shape is None or may_be_overwritten(value):
            return None
        arrays.append(np.array(elements, value.dtype).reshape(shape))
    quantized = any(
        each.value.dtype is not None and each.value.dtype.name in ("int8", "uint8") and each.value.is_const
        for each in node.in_ports
    )
    return None if quantized and node.type == "Cast" else tuple(arrays)


@graph_pass(subgraphs=False)
def merge_equal_shapes(graph: Graph) -> None:
    """Compute each symbolic size, or list of sizes, only once, from the first tensor that has it."""
    waiting: list[tuple[Graph, dict[object, Value]]] = [(graph, {})]
    changed = False
    while waiting:
        current, known = waiting.pop()
        for node in current.topological_order():
            waiting += [(subgraph, dict(known) if graph.dialect == "onnx" else {}) for subgraph in node.subgraphs]
            for value in node.outputs:
                elements = value.elements
                if value.is_const or not elements or None in elements or not value.uses or not is_ordinary(node):
                    continue
                first = known.setdefault((value.dtype, value.shape, elements), value)
                if first is not value and can_stand_for(first, value):
                    current.replace_uses(value, first)
                    changed = True
    if changed:
        graph.prune()


@node_rule(op.Unsqueeze, op.Concat)
def merge_shape_reads(node: Node) -> Value | None:
    """Read several sizes of one shape with one Gather, where they were picked one by one and put together again."""
    result = node.outputs[0]
    elements = result.elements
    if not elements or None in elements or result.rank != 1 or fixed(elements) is not None:
        return None
    stack, steps = [node], 0
    while stack and steps < 32:
        steps += 1
        for port in stack.pop().in_ports:
            value, producer = port.value, port.value.producer
            held = value.elements
            if value.is_const or held is None or producer is None:
                continue
            is_spare = all(use.node is port.node for use in value.uses)
            if value.rank == 1 and value.dtype == result.dtype and all(each in held for each in elements):
                if held == elements:
                    return value if can_stand_for(value, result) else None
                if port.node is not node:
                    return op.Gather(value, [held.index(each) for each in elements])
            if is_spare:
                stack.append(producer)
    return None
