"""Gives the random operators of two models the same numbers.

A runtime's generator goes on from run to run, whatever its seed. So each such operator is replaced by a look-up in a
table, which takes the shape that the operator's result would have had.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.internals import attrs_of, definition_of, dialect_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import building
from gerewrite.ir.traits import Trait
from gerewrite.ops import op

# A prime, so that the table does not repeat along an axis.
_TABLE_SIZE = 4093


def is_random(node: Node) -> bool:
    """Whether the node itself draws random numbers."""
    return Trait.RANDOM in node.traits and node.is_stateful


def is_noise(node: Node) -> bool:
    """Whether it draws from a normal or a uniform distribution that only its attributes describe."""
    return Trait.NOISE in node.traits and definition_of(node) is None


def replace_by_table(node: Node, seed: int | None) -> None:
    """Have the readers of some noise read fixed numbers. Without a `seed`, all the elements are one number."""
    (noise,) = node.outputs
    attributes = _attributes(node)
    rng = np.random.default_rng(seed or 0)
    size = 1 if seed is None else _TABLE_SIZE
    if "low" in attributes:
        numbers = rng.uniform(attributes["low"], attributes["high"], size)
    else:
        numbers = rng.normal(attributes["mean"], attributes["scale"], size)
    graph = node.graph
    # An opset before 11 has no Range. The node then stays, and the results are found to be random.
    with contextlib.suppress(SpellingError), graph.transaction(), building(GraphBuilder(graph, node)):
        like = next(iter(inputs_of(node)), None)
        shape = op.Shape(like) if like else graph.add_const(np.array(attributes["shape"], np.int64))
        # To Reshape a 0 is no size. So an empty axis gets one element, which Expand then takes away.
        nonempty = shape + op.Cast(op.Equal(shape, 0), to=np.int64)
        count = op.ReduceProd(nonempty, keepdims=False)
        places = op.Mod(op.Range(np.int64(0), count, np.int64(1)), size)
        table = graph.add_const(numbers.astype(noise.dtype or np.float32))
        graph.replace_uses(noise, op.Expand(op.Reshape(op.Gather(table, places), nonempty), shape))
        graph.remove_node(node)


def _attributes(node: Node) -> Mapping[str, Any]:
    return {**(dialect_of(node.graph).definition(node) or {}), **attrs_of(node)}
