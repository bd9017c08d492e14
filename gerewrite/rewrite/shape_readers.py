"""Serves the Shape nodes that read a match's inner values from the match's inputs instead.

Exported attention blocks all have such readers, and could otherwise never be fused.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from gerewrite.dialects.namespace import has_trait, op
from gerewrite.ir import order
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Symbol, terms_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value, is_detached

# For each symbolic size, a value that has it and the axis at which it does.
Sources = dict[Dim, tuple[Value, int]]


def is_reader(node: Node) -> bool:
    """Whether a node reads only the shape of its input."""
    return not node.domain and has_trait(node, Trait.READS_SHAPE)


def sources(inputs: Sequence[Value], readers: Sequence[Node]) -> Sources | None:
    """An input and an axis for each symbol that the readers need; None if one is not to be had."""
    found: Sources = {}
    for value in inputs:
        shape = value.shape or ()
        new_symbols = [dim for dim in shape if isinstance(dim, Symbol) and dim not in found]
        if not new_symbols or value.producer is None or is_detached(value):
            continue
        # An input that is computed from a reader cannot serve it.
        if not any(order.reaches(reader, value.producer) for reader in readers):
            found |= {dim: (value, shape.index(dim)) for dim in new_symbols}
    for reader in readers:
        elements = reader.outputs[0].elements
        if elements is None or not all(dim is not None and _is_available(dim, found) for dim in elements):
            return None
    return found


def _is_available(dim: Dim, found: Sources) -> bool:
    return dim in found or all(factor in found for factors in terms_of(dim) for factor in factors)


class SizeBuilder:
    """Builds sizes from the shapes of a match's inputs. `shapes` has the Shape nodes built so far, by input."""

    def __init__(self, found: Sources) -> None:
        self.shapes: dict[Value, Value] = {}
        self._found = found

    def rebuild(self, reader: Node) -> Value:
        """Build the reader's result anew."""
        result = reader.outputs[0]
        sizes = [dim for dim in result.elements or () if dim is not None]
        if all(isinstance(dim, int) for dim in sizes):
            return op.Const(value=np.array(sizes, result.dtype).reshape(() if result.rank == 0 else -1))
        if result.rank == 0:
            rebuilt = op.Squeeze(self._vector(sizes[0]), axes=[0])
        elif alike := [value for value, _ in self._found.values() if value.shape == tuple(sizes)]:
            rebuilt = self._shape_of(alike[0])
        else:
            rebuilt = op.Concat(*map(self._vector, sizes), axis=0)
        return rebuilt if result.dtype == np.int64 else op.Cast(rebuilt, to=result.dtype)

    def _shape_of(self, value: Value) -> Value:
        if value not in self.shapes:
            self.shapes[value] = op.Shape(value)
        return self.shapes[value]

    def _vector(self, dim: Dim) -> Value | Array:
        """A size as a tensor of one element. One that no input has is a sum of products of those that they have."""
        if isinstance(dim, int):
            return np.array([dim], np.int64)
        if dim in self._found:
            value, axis = self._found[dim]
            return op.Gather(self._shape_of(value), [axis])
        products = []
        for symbols, coefficient in terms_of(dim).items():
            factors = [self._vector(symbol) for symbol in symbols]
            if coefficient != 1 or not factors:
                factors.append(self._vector(coefficient))
            products.append(functools.reduce(operator.mul, factors))
        return functools.reduce(operator.add, products)
