"""Bodies in a graph: an operator written as its body, and a custom operator as a node that keeps one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gerewrite.dialects import blame
from gerewrite.errors import EditError, InferenceError
from gerewrite.ir import edits
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import Facts, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, facts_of, members_of, type_fault_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import building
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.state import ModelState
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import NativeOperatorError
from gerewrite.ops.calls import infer_call
from gerewrite.ops.custom import CustomOp
from gerewrite.ops.portable import Mismatch, Portable


class NotingBuilder(GraphBuilder):
    """A builder that is told of each portable operator which had to be written as its body."""

    def __init__(self, graph: Graph, anchor: Node, stem: str) -> None:
        super().__init__(graph, anchor, stem)
        # Each such operator, with the reason.
        self.expanded: dict[Portable, str] = {}
        # The nodes of those bodies.
        self.in_bodies: set[Node] = set()


def expand(
    builder: GraphBuilder, op: Portable, inputs: Sequence[Value | None], attrs: Mapping[str, object], count: int | None
) -> list[Value]:
    """Add the nodes of the operator's body. Returns its first `count` outputs, or with None all."""
    first = len(builder.created)
    with building(builder):
        results: list[Value] = op.body(inputs, attrs)
    if isinstance(builder, NotingBuilder):
        builder.in_bodies.update(builder.created[first:])
    if not op.has_optional_output:
        return results
    # A body computes every output. What only the optional ones need is taken out again.
    results = results[:count]
    for node in reversed(builder.created[first:]):
        if not any(value.is_read or value in results for value in node.outputs):
            builder.graph.remove_node(node)
            builder.created.remove(node)
    return results


def trace(
    dialect: Dialect, op: CustomOp, inputs: Sequence[Facts | None], attrs: Mapping[str, Any], count: int | None = None
) -> Graph:
    """The body as a graph of its own, with an input `x<k>` for each connected port k, and the first `count` outputs."""
    graph = Graph(op.name, _state=ModelState(dialect.scratch()))
    operands = [
        None if f is None else graph.add_input(f"x{k}", TensorDesc(f.dtype, f.shape)) for k, f in enumerate(inputs)
    ]
    with building(GraphBuilder(graph)):
        return graph.set_outputs(op.body(operands, attrs)[:count])


def infer(
    dialect: Dialect, op: CustomOp, inputs: Sequence[Facts | None], attrs: Mapping[str, Any], site: str
) -> list[Facts]:
    """The facts of the operator's outputs at the node that messages call `site`."""
    try:
        return _infer(dialect, op, inputs, attrs)
    except (Mismatch, InferenceError):
        raise
    except Exception as error:
        if op.shapes is None:
            # A body, or NumPy code, is also how its author says which operands the operator takes.
            raise Mismatch(f"its body fails on these operands: {error}") from None
        is_vague = any(facts.dtype is None or facts.shape is None for facts in inputs if facts is not None)
        if is_vague or isinstance(error, blame.DECLINED):
            return []
        raise blame.failure(error, op.name, site, "the plugin that declares it") from error


def _infer(dialect: Dialect, op: CustomOp, inputs: Sequence[Facts | None], attrs: Mapping[str, Any]) -> list[Facts]:
    try:
        return list(infer_call(op, inputs, attrs))
    except NativeOperatorError:
        graph = trace(dialect, op, inputs, attrs)
        results = [facts_of(value) for value in graph.outputs]
        if fault := next((type_fault_of(node) for node in members_of(graph) if type_fault_of(node)), None):
            raise Mismatch(fault) from None
        return results


def add(builder: GraphBuilder, op: CustomOp, inputs: list[Value | None], attrs: Mapping[str, Any]) -> Node:
    """Add a node of the operator."""
    dialect, count = dialect_of(builder.graph), op.output_count(attrs, builder.outputs)
    results: list[Facts] = []
    if any(inputs) or not op.ports:
        given = [None if value is None else facts_of(value) for value in inputs]
        try:
            if op.shapes is None:
                # What a body raises here is best shown as it is, to the pass that is building the node.
                results = _infer(dialect, op, given, attrs)
            else:
                results = infer(dialect, op, given, attrs, "a new node")
        except Mismatch as mismatch:
            raise EditError(f"{op!r} cannot take these operands: {mismatch}") from None
    stored = {key: freeze(value) for key, value in attrs.items() if value is not None}
    node = builder.node(op.name, inputs, stored, count or len(results) or 1, op.domain)
    edits.define_new_node(node, op)
    # Without a body, a file can tell its readers the types only by stating them.
    for value, facts in zip(() if op.has_body else node.outputs, results, strict=False):
        edits.set_desc(value, TensorDesc(facts.dtype, facts.shape))
    return node
