"""Replaces the calls of some of an ONNX model's functions by their bodies."""

from __future__ import annotations

from collections.abc import Callable

import onnx

from gerewrite.dialects.onnx import function_bodies
from gerewrite.dialects.onnx.calls import nodes_within
from gerewrite.dialects.onnx.dialect import OnnxDialect, domain_of
from gerewrite.errors import InvariantError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import inline
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.rewrite import splice

# A function's domain, name and overload.
Key = tuple[str, str, str]


def with_callers(dialect: OnnxDialect, is_chosen: Callable[[onnx.FunctionProto], bool]) -> list[Key]:
    """The chosen functions and all that call them, each caller before what it calls."""
    calls = {key: _calls(function) for key, function in dialect.functions.items()}
    chosen = {key for key, function in dialect.functions.items() if is_chosen(function)}
    while callers := {key for key in calls if key not in chosen and calls[key] & chosen}:
        chosen |= callers
    ordered: list[Key] = []
    while chosen:
        uncalled = chosen.difference(*(calls[key] for key in chosen))
        if not uncalled:
            raise InvariantError(f"the function {min(chosen)[1]!r} is part of, or called by, a recursion")
        ordered += sorted(uncalled)
        chosen -= uncalled
    return ordered


def _calls(function: onnx.FunctionProto) -> set[Key]:
    return {(domain_of(node.domain), node.op_type, node.overload) for node in nodes_within(function)}


def inline_calls(graph: Graph, dialect: OnnxDialect, key: Key) -> dict[Node, Node]:
    """Inline every call of one function, in subgraphs too. Returns each new node, with the call that it comes from."""
    function = dialect.functions[key]
    callers: dict[Node, Node] = {}
    for node in graph.get_all_nodes():
        if not node.is_removed and dialect.function(node) is function:
            callers |= dict.fromkeys(_inline_call(node, dialect, function), node)
    return callers


def _inline_call(node: Node, dialect: OnnxDialect, function: onnx.FunctionProto) -> list[Node]:
    if node.subgraphs or len(inputs_of(node)) > len(function.input) or len(node.outputs) > len(function.output):
        raise InvariantError(f"{node.label} cannot be inlined: it passes a graph, or more values than are declared")
    given = [None if value is None else facts_of(value) for value in inputs_of(node)]
    body = function_bodies.of_call(dialect, node, function, given)
    builder = GraphBuilder(node.graph, node, node.name or node.type)
    results = inline(builder, body, [value for value in inputs_of(node) if value is not None])
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.is_read or not old.index]
    splice.splice(pairs, [node], dict.fromkeys(builder.created))
    subgraphs = (subgraph for each in builder.created for subgraph in each.subgraphs)
    return [*builder.created, *(inner for subgraph in subgraphs for inner in subgraph.get_all_nodes())]
