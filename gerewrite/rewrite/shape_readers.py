"""Serves the Shape nodes that read a match's inner values from the match's inputs instead.

Exported attention blocks all have such readers, and could otherwise never be fused.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.ir import order
from gerewrite.ir.dims import Dim, Symbol, terms_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value, is_detached
from gerewrite.ops import OPERATORS

_INT64 = np.dtype(np.int64)
Sources = dict[Dim, tuple[Value, int]]


def is_reader(node: Node) -> bool:
    """Whether a node reads only the shape of its input."""
    return node.type in ("Shape", "Size") and not node.domain


def sources(inputs: Sequence[Value], readers: Sequence[Node]) -> Sources | None:
    """An input and an axis for each symbol that the readers need; None if one is not to be had."""
    found: Sources = {}
    for value in inputs:
        symbolic = [
            (dim, axis) for axis, dim in enumerate(value.shape or ()) if isinstance(dim, Symbol) and dim not in found
        ]
        if (
            symbolic
            and value.producer
            and not is_detached(value)
            and not any(order.reaches(r, value.producer) for r in readers)
        ):
            found |= {dim: (value, axis) for dim, axis in reversed(symbolic)}
    for reader in readers:
        elements = reader.outputs[0].elements
        if elements is None or not all(dim is not None and _is_available(dim, found) for dim in elements):
            return None
    return found


def _is_available(dim: Dim, found: Sources) -> bool:
    return dim in found or all(factor in found for factors in terms_of(dim) for factor in factors)


def rebuild(reader: Node, found: Sources, shapes: dict[Value, Value]) -> Any:
    """Build the reader's result anew. `shapes` has the Shape nodes built so far."""
    op, result = OPERATORS, reader.outputs[0]

    def shape_of(value: Value) -> Value:
        if value not in shapes:
            shapes[value] = op["Shape"](value)
        return shapes[value]

    def vector(dim: Any) -> Any:
        if isinstance(dim, int):
            return np.array([dim], _INT64)
        if dim in found:
            return op["Gather"](shape_of(found[dim][0]), [found[dim][1]])
        terms = (
            [*map(vector, factors), *[vector(scale)] * (scale != 1 or not factors)]
            for factors, scale in terms_of(dim).items()
        )
        return functools.reduce(operator.add, (functools.reduce(operator.mul, term) for term in terms))

    elements = result.elements or ()
    twin = next((value for value, _ in found.values() if value.shape == elements and result.rank == 1), None)
    if all(isinstance(dim, int) for dim in elements):
        return op["Const"](value=np.array(elements, result.dtype).reshape(() if result.rank == 0 else -1))
    if twin is not None:
        rebuilt = shape_of(twin)
    elif result.rank == 0:
        rebuilt = op["Squeeze"](vector(elements[0]), axes=[0])
    else:
        rebuilt = op["Concat"](*map(vector, elements), axis=0)
    return rebuilt if result.dtype == _INT64 else op["Cast"](rebuilt, to=result.dtype)
