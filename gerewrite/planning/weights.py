"""The weight area: every Const, with those of equal bytes stored once."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Set

import numpy as np

from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.ops import op
from gerewrite.planning.tensors import BLOCK, PADDING, bytes_of, round_up


def const_memory(graph: Graph, folded: Set[Node], compiled: bool) -> int:
    """Its size. `folded` are the operators whose results are constants too."""
    by_size: dict[int, list[Value | Tensor]] = {}
    for size, held in _constants(graph, folded, compiled):
        by_size.setdefault(size, []).append(held)
    slots = {size: len(set(map(_content, alike))) if len(alike) > 1 else 1 for size, alike in by_size.items()}
    return round_up(BLOCK + sum(round_up(size, BLOCK) * count for size, count in slots.items()) + PADDING, BLOCK)


def _constants(graph: Graph, folded: Set[Node], compiled: bool) -> Iterator[tuple[int, Value | Tensor]]:
    for node in graph.get_all_nodes():
        if node in folded or (node.role is Role.CONST and (node.type == "Const" or graph.dialect != "ge")):
            for value in node.outputs:
                if any(user not in folded for user, _ in value.readers) or (not value.readers and node not in folded):
                    yield bytes_of(value, compiled) or 0, value
        elif graph.dialect == "caffe":
            for blob in node.frozen_attrs().get("blobs", ()):
                yield int(np.prod(blob.shape)) * blob.dtype.itemsize, blob


def _content(held: Value | Tensor) -> Hashable:
    """Equal for tensors of one size whose bytes are known to be equal."""
    array = held.array() if isinstance(held, Tensor) else held.const
    if array is None and isinstance(held, Value) and held.producer is not None:
        if (fill := held.producer.portable(op.ConstantOfShape)) is not None:
            return "fill", fill.attrs["value"].tobytes()
        if not held.is_const and held.elements is not None and None not in held.elements:
            array = np.array(held.elements, held.dtype)
    if array is None or array.dtype == object:
        return held
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
