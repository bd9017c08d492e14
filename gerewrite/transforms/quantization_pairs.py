"""Keeps an int8 model loading in onnxruntime once its opset is 21 or higher.

Where a dequantised tensor is only rearranged, onnxruntime quantises and dequantises it again, so that the next operator
may get an integer kernel. From opset 21 on it gives that QuantizeLinear an `output_dtype`, then turns the pair from
int8 into uint8, and fails on the attribute. It adds no pair where there is one, so the model states them itself.
They change no value, and lead to the kernels that the model had before.
"""

from __future__ import annotations

import numpy as np

from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

_OUTPUT_DTYPE_OPSET = 21
# What onnxruntime carries a quantisation through.
_REARRANGING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def state_implied_pairs(graph: Graph, old_opset: int) -> None:
    """Add those pairs, if the graph has just been raised from an opset at which it did without them."""
    if not old_opset < _OUTPUT_DTYPE_OPSET <= (graph.opset or 0):
        return
    waiting = [node for node in graph.get_all_nodes() if _dequantizes_int8_activations(node)]
    while waiting:
        dequantizer = waiting.pop()
        for use in list(dequantizer.outputs[0].uses):
            reader = use.node
            if use.index == 0 and _is_standard(reader, *_REARRANGING) and _lacks_pair(reader.outputs[0]):
                waiting.append(_add_pair_after(reader, like=dequantizer))


def _is_standard(node: Node, *types: str) -> bool:
    return node.type in types and not node.domain


def _dequantizes_int8_activations(node: Node) -> bool:
    if not _is_standard(node, "DequantizeLinear") or len(inputs_of(node)) != 3:
        return False
    x, scale, zero_point = inputs_of(node)
    is_per_tensor = all(each is not None and each.is_const and each.shape in ((), (1,)) for each in (scale, zero_point))
    return is_per_tensor and x is not None and not x.is_const and x.dtype == np.int8


def _lacks_pair(value: Value) -> bool:
    return value.is_read and not any(_is_standard(use.node, "QuantizeLinear") for use in value.uses)


def _add_pair_after(node: Node, like: Node) -> Node:
    """Returns its DequantizeLinear."""
    result = node.outputs[0]
    _, *parameters = inputs_of(like)
    builder = GraphBuilder(node.graph, node, node.name or result.name)
    quantizer = builder.node("QuantizeLinear", [result, *parameters], {})
    dequantizer = builder.node("DequantizeLinear", [quantizer.outputs[0], *parameters], {})
    node.graph.replace_uses(result, dequantizer.outputs[0])
    return dequantizer
