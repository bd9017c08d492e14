"""Clears up a node's new spelling, since a change of opset is followed by no pass."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

from gerewrite import verify
from gerewrite.dialects.onnx.function_graphs import small_constant
from gerewrite.errors import EvaluationError
from gerewrite.ir import order, surgery
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import Array
from gerewrite.ir.internals import inputs_of, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

# A constant may be this large although it is computed from smaller ones.
_SMALL_BYTES = 4096


def tidy(builder: GraphBuilder, results: Sequence[Value]) -> list[Value]:
    """Fold what is constant among the nodes that have been built, and remove those that no result needs.

    Returns what now stands for the results. Each is the output of a new node.
    """
    own = set(builder.created)
    results = [each if each.producer in own else builder.node("Identity", [each], {}).outputs[0] for each in results]
    operators = [node for node in builder.created if node.is_operator and not node.subgraphs and not node.is_removed]

    for node in operators:
        if _changes_nothing(node) and node.outputs[0] not in results:
            surgery.rewire(list(readers_of(node.outputs[0])), node.in_ports[0].value)
    inferred = {value: small_constant(value) for node in operators for value in node.outputs}
    results = _replaced(builder, {value: array for value, array in inferred.items() if array is not None}, results)
    _remove_unneeded(builder, results)

    constant: dict[Node, None] = {}
    for node in operators:
        if not node.is_removed and _is_foldable(node, constant):
            constant[node] = None
    last = [
        value
        for node in constant
        for value in node.outputs
        if value in results or any(reader not in constant for reader, _ in readers_of(value))
    ]
    with contextlib.suppress(EvaluationError):
        results = _replaced(builder, dict(zip(last, verify.evaluate(last, strict=True), strict=True)), results)
    _remove_unneeded(builder, results)
    return results


def _changes_nothing(node: Node) -> bool:
    if node.type not in ("Cast", "Identity"):
        return False
    source = inputs_of(node)[0]
    return node.type == "Identity" or (source is not None and source.dtype is node.outputs[0].dtype is not None)


def _is_foldable(node: Node, constant: Mapping[Node, None]) -> bool:
    """Quantised weights, for one, must not be stored as floats."""
    operands = order.reads(node)
    if node.is_stateful or not all(value.is_const or value.producer in constant for value in operands):
        return False
    sizes = [_bytes_of(value) for value in operands if _bytes_of(value) < math.inf]
    return sum(map(_bytes_of, node.outputs)) <= max(_SMALL_BYTES, *sizes, 0)


def _bytes_of(value: Value) -> float:
    dims = [dim for dim in value.shape or () if isinstance(dim, int)]
    return math.prod(dims) * value.dtype.itemsize if value.dtype and len(dims) == value.rank else math.inf


def _replaced(builder: GraphBuilder, arrays: Mapping[Value, Array], results: Sequence[Value]) -> list[Value]:
    constants = {value: builder.const(array) for value, array in arrays.items()}
    for value, constant in constants.items():
        surgery.rewire(list(readers_of(value)), constant)
    return [constants.get(value, value) for value in results]


def _remove_unneeded(builder: GraphBuilder, results: Sequence[Value]) -> None:
    # Readers come after what they read, but for the constants that have taken another value's place.
    backwards = builder.created[::-1]
    for node in (*(each for each in backwards if not each.is_const), *(each for each in backwards if each.is_const)):
        if not node.is_removed and not any(value.is_read or value in results for value in node.outputs):
            surgery.drop(node)
    builder.created[:] = [node for node in builder.created if not node.is_removed]
