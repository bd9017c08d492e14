"""The ways to lower a node that need no rule of their own: they follow from how its operator is defined."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.dialects import bodies
from gerewrite.errors import EvaluationError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import Array
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, inputs_of, is_implicit, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import active_builder
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Inapplicable, Portable
from gerewrite.rewrite import splice
from gerewrite.rewrite.node_rules import node_rule
from gerewrite.rewrite.passes import Context, graph_pass
from gerewrite.rewrite.rules import decline


@node_rule()
def lower_to_other_spelling(node: Node) -> tuple[Value, ...] | None:
    """Write a node as its dialect usually writes the portable operator that it is."""
    call = node.portable()
    if call is None or (call.op.name, call.op.domain) == (node.type, node.domain):
        return None
    _, results = _builder().build(call.op, call.inputs, call.attrs)
    return _for_each_output(node, results)


@node_rule()
def lower_to_body(node: Node) -> tuple[Value, ...] | None:
    """Write a node as the body of its operator, or of the function that it calls."""
    results: Sequence[Value] | None = node.graph.inline_call(node)
    try:
        if results is None and (call := node.portable()) and isinstance(call.op, Portable) and call.op.has_body:
            results = bodies.expand(_builder(), call.op, call.inputs, call.attrs, len(node.outputs))
        if results is None and (meaning := dialect_of(node.graph).meaning(node)):
            computed = meaning(node, *inputs_of(node))
            results = [computed] if isinstance(computed, Value) else computed
    except Inapplicable as error:
        decline(str(error))
    return None if results is None else _for_each_output(node, results)


@node_rule()
def lower_to_schema_function(node: Node) -> tuple[Value, ...] | None:
    """Write a node as the function that ONNX's schema has for it."""
    if node.graph.opset is None or node.domain:
        return None
    from gerewrite.dialects.onnx import schema_functions

    if not schema_functions.has_function(node.type, node.graph.opset):
        return None
    return _for_each_output(node, schema_functions.expand(_builder(), node))


@node_rule()
def lower_to_constant(node: Node) -> tuple[Array | Value, ...] | None:
    """Compute a node whose operands are constant, even if the file grows."""
    operands = [value for value in inputs_of(node) if value is not None]
    if node.is_stateful or node.subgraphs or not all(value.is_const for value in operands):
        return None
    from gerewrite.verify.runtime.evaluation import evaluate

    results = [value for value in node.outputs if value.is_read or value.index == 0]
    try:
        computed = dict(zip(results, evaluate(results, strict=True), strict=True))
    except EvaluationError as error:
        decline(str(error))
    return tuple(computed.get(value, value) for value in node.outputs)


@graph_pass
def lower_to_initializers(graph: Graph, context: Context) -> None:
    """Keep the value of a Constant node as an initializer."""
    for node in graph.get_direct_nodes():
        if node.is_const and not is_implicit(node) and context.objection(node):
            builder = GraphBuilder(graph, node, node.outputs[0].name)
            initializer = builder.const(tensor_of(node.outputs[0]))
            splice.splice([(node.outputs[0], initializer)], [node], dict.fromkeys(builder.created))


def _builder() -> GraphBuilder:
    builder: GraphBuilder = active_builder.get()  # type: ignore[assignment]
    return builder


def _for_each_output(node: Node, results: Sequence[Value | None]) -> tuple[Value, ...]:
    """An output that nothing reads needs no result, and stands for itself."""
    found = dict(zip(node.outputs, results, strict=False))
    if missing := [value for value in node.outputs if value.is_read and found.get(value) is None]:
        decline(f"its definition does not give output {missing[0].index}")
    return tuple(found.get(value) or value for value in node.outputs)


RULES = (lower_to_other_spelling, lower_to_body, lower_to_schema_function, lower_to_constant, lower_to_initializers)
