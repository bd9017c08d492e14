"""Makes onnxruntime compute float16 as a device does.

Its CPU provider has few float16 kernels. It casts the operands of the others to float32, and drops
each cast back that the next operator would undo. So nothing is rounded in between, and a square that
would overflow on a device does not. Two Identity nodes in a row keep a value in float16.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx

from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of


def computed_in_float16(graph: Graph) -> set[str]:
    """The names of the float16 values that operators compute."""
    operators = (node for node in graph.get_all_nodes() if node.is_operator and node.type != "Identity")
    values = (value for node in operators for value in node.outputs)
    return {value.name for value in values if value.name and facts_of(value).dtype == np.float16}


def rounding_each(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """The model with each of these values rounded to float16 before anything reads it."""
    if not names:
        return model
    rounded = onnx.ModelProto()
    rounded.CopyFrom(model)
    _round_in(rounded.graph, names)
    return rounded


def _round_in(graph: onnx.GraphProto, names: Collection[str]) -> None:
    nodes = list(graph.node)
    del graph.node[:]
    for original in nodes:
        node = graph.node.add()
        node.CopyFrom(original)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _round_in(attribute.g, names)
        for port, name in enumerate(original.output):
            if name in names:
                node.output[port] = f"{name}/unrounded"
                graph.node.add(op_type="Identity", input=[f"{name}/unrounded"], output=[f"{name}/rounded"])
                graph.node.add(op_type="Identity", input=[f"{name}/rounded"], output=[name])
