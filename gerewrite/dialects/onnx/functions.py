"""A custom operator's body as an ONNX function.

A body is Python, and may depend on its attributes and on the types of its operands. So it is traced
at each site; sites that give different bodies call different overloads.
"""

from __future__ import annotations

from typing import Any

import onnx

from gerewrite.dialects.onnx.calls import nodes_within
from gerewrite.dialects.onnx.tensors import Weights, all_tensors


def from_model(
    model: onnx.ModelProto, weights: Weights, op: Any, ports: int, attributes: list[str]
) -> onnx.FunctionProto:
    """Turn a traced body into a function. A function has no initializers, so those become Constant nodes."""
    for tensor in all_tensors(model):
        weights.fill(tensor)
    graph = model.graph
    function = onnx.FunctionProto(name=op.name, domain=op.domain, attribute=sorted(attributes))
    function.input.extend(f"x{index}" for index in range(ports))
    function.opset_import.extend(model.opset_import)
    for tensor in graph.initializer:
        function.node.append(onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    function.node.extend(graph.node)
    for index, output in enumerate(graph.output):
        name = output.name
        if name in function.input or name in function.output:
            function.node.append(onnx.helper.make_node("Identity", [name], [name := f"y{index}"]))
        function.output.append(name)
    return function


def overload_for(model: onnx.ModelProto, function: onnx.FunctionProto) -> str:
    """The overload under which `model` has this body, which is added if it is new."""
    namesakes = [each for each in model.functions if (each.domain, each.name) == (function.domain, function.name)]
    candidate = onnx.FunctionProto()
    for each in namesakes:
        candidate.CopyFrom(function)
        if each.overload:
            candidate.overload = each.overload
        if candidate == each:
            return each.overload
    model.functions.append(function)
    if namesakes:
        taken = {each.overload for each in namesakes}
        model.functions[-1].overload = next(str(n) for n in range(1, len(taken) + 2) if str(n) not in taken)
    return model.functions[-1].overload


def without_overloads(model: onnx.ModelProto) -> None:
    """Give each overload a name of its own. onnxruntime before 1.28 does not tell them apart."""
    for function in model.functions:
        if function.overload:
            function.name, function.overload = f"{function.name}__{function.overload}", ""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        for node in nodes_within(body):
            if node.overload:
                node.op_type, node.overload = f"{node.op_type}__{node.overload}", ""
