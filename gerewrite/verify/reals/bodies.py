"""What a composite node stands for, as a graph of simpler ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gerewrite.dialects.onnx import function_graphs, schema_functions
from gerewrite.dialects.onnx.reader import blank_dialect
from gerewrite.errors import GerewriteError
from gerewrite.ir import type_state
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import Shape, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of, inputs_of, tensor_of
from gerewrite.ir.node import Application, Node
from gerewrite.ir.operator import building
from gerewrite.ir.state import ModelState
from gerewrite.ir.value import Value, is_detached
from gerewrite.ops.calls import MALFORMED
from gerewrite.ops.library.attention import OPSETS_WITH_FINITE_MASKS
from gerewrite.ops.portable import OPERATORS, Portable


class Body(NamedTuple):
    """A graph, and the port of the node that feeds each of its inputs. Its outputs are the node's first ones."""

    graph: Graph
    ports: list[int]


def body_of(node: Node, shapes: Sequence[Shape | None]) -> Body | None:
    """The function that it calls, the body of its operator, or the function that ONNX's schema defines it by.

    The `shapes` of its operands may have fixed sizes where inference has found none.
    """
    operands, opset = inputs_of(node), node.graph.opset or 0
    ports = [port for port, value in enumerate(operands) if value is not None]
    try:
        if (function := function_graphs.function_of(node)) is not None:
            return Body(function_graphs.body_at(node, function), ports)
        if (call := node.portable()) is not None and isinstance(call.op, Portable) and call.op.has_body:
            return _of_call(node, call.op, call, shapes)
        if not node.domain and schema_functions.has_function(node.type, opset):
            wanted = [True] * len(node.outputs)
            return Body(schema_functions.body_of(node.graph, node.type, opset, operands, attrs_of(node), wanted), ports)
    except (GerewriteError, *MALFORMED):
        pass
    return None


def _of_call(node: Node, op: Portable, call: Application, shapes: Sequence[Shape | None]) -> Body:
    dialect = dialect_of(node.graph)
    if op is OPERATORS["Attention"]:
        # At some opsets its body follows onnxruntime, and takes the least float for -inf. Beside any score that is
        # not masked, the two differ only by an underflow.
        dialect = blank_dialect(max(OPSETS_WITH_FINITE_MASKS) + 1)
    graph = Graph("body", _state=ModelState(dialect.scratch()))
    builder, ports = GraphBuilder(graph), list[int]()

    def counterpart(value: Value) -> Value:
        if is_detached(value) or value.is_const:
            return builder.const(tensor_of(value))
        ports.append(port := inputs_of(node).index(value))
        facts, shape = facts_of(value), shapes[port] or ()
        pairs = zip(shape, facts.shape or [unknown_dim() for _ in shape], strict=True)
        facts = facts._replace(shape=tuple(size if isinstance(size, int) else dim for size, dim in pairs))
        copy = graph.add_input(f"x{len(ports)}", TensorDesc(facts.dtype, facts.shape))
        type_state.assume(copy, facts)
        return copy

    operands = [value and counterpart(value) for value in call.inputs]
    with building(builder):
        results = op.body(operands, call.attrs)
    graph.set_outputs([builder.node("Identity", [value], {}).outputs[0] for value in results])
    return Body(graph, ports)
