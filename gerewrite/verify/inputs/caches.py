"""Sizes and lengths that an attention with a cache accepts. Random ones would hardly ever fit together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gerewrite.dialects.namespace import behavior_of
from gerewrite.ir.desc import UNKNOWN, Array, Facts
from gerewrite.ir.dims import Dim, Symbol, substitute
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.ops.algebra import Demand
from gerewrite.verify.inputs.needs import leaves_behind
from gerewrite.verify.inputs.sizes import Sizes


class _Cache(NamedTuple):
    batch: Dim
    new: Dim
    past: Dim
    # The length of the longest sequence, if it follows from some size.
    total: Dim | None
    last_places_operand: Value
    total_operand: Value
    # The input that the lengths are computed from, as by a sum over a mask.
    mask: Value | None


class Caches:
    """The attentions of an exported region that have `cache_ports`."""

    def __init__(self, graph: Graph) -> None:
        found = filter(None, map(_cache_of, graph.get_direct_nodes()))
        # The layers of a model share their lengths. The sizes of the first are those that inference knows best.
        self._caches = list({cache.last_places_operand: cache for cache in reversed(list(found))}.values())[::-1]

    def steps(self) -> list[list[Demand]]:
        """What the sizes are like when one prompt continues, when a batch decodes a token, and at a first prompt."""
        if not self._caches:
            return []
        batch, new, past, total, *_ = self._caches[0]
        grows = [] if total is None else [Demand(past + new, total)]
        return [[Demand(size, dim), *grows] for dim, size in ((batch, 1), (new, 1), (past, 0))]

    def can_run_at(self, sizes: Sizes) -> bool:
        """An empty batch crashes onnxruntime."""
        return all(_size(cache.batch, sizes) != 0 for cache in self._caches)

    def lengths(self, sizes: Sizes, rng: np.random.Generator) -> Iterator[tuple[str, Array]]:
        """An array for the name of each operand that holds lengths. Some sequences are shorter than the longest."""
        for cache in self._caches:
            batch, new, past, total = (_size(dim, sizes) for dim in cache[:4])
            if not batch or not new or past is None:
                continue
            if total is None:
                # A cache grows, or is a buffer with room to spare. Only a first prompt has a batch of several tokens.
                totals = [new] if batch > 1 and new > 1 else [past + new, past + new, max(past - 1, new), new]
                total = int(rng.choice(totals))
            yield _filled(cache.total_operand, total, sizes)
            # Lengths that follow from the sizes have been drawn as they must be.
            if total >= new and not any(facts_of(cache.last_places_operand).data or ()):
                lengths = rng.integers(1 if total == new else new, total, batch, endpoint=True)
                lengths[rng.random(batch) < 0.5] = total
                yield _filled(cache.last_places_operand, lengths - 1, sizes)
                if cache.mask is not None and [_size(dim, sizes) for dim in cache.mask.shape or ()] == [batch, total]:
                    yield _filled(cache.mask, np.arange(total) < lengths[:, None], sizes)


def _cache_of(node: Node) -> _Cache | None:
    ports = behavior_of(node).cache_ports
    if ports is None:
        return None
    operands = dict(enumerate(inputs_of(node)))
    queries, past, bias = (_facts(operands.get(port)).shape or () for port in (0, ports.past, ports.bias))
    last_places, total = operands.get(ports.last_places), operands.get(ports.total)
    if len(queries) != 3 or last_places is None or total is None:
        return None
    (known_total, *_) = facts_of(total).data or (None,)
    cached = past[2] if len(past) == 4 else 0
    if known_total is None and bias:
        known_total = bias[-1]
    sources = leaves_behind([last_places])
    mask = next((value for value in node.graph.inputs if {value.name} == sources), None)
    return _Cache(queries[0], queries[1], cached, known_total, last_places, total, mask)


def _facts(value: Value | None) -> Facts:
    return UNKNOWN if value is None else facts_of(value)


def _filled(operand: Value, numbers: Array | int, sizes: Sizes) -> tuple[str, Array]:
    shape = [_size(dim, sizes) or 1 for dim in facts_of(operand).shape or ()]
    return operand.name, np.resize(numbers, shape).astype(operand.dtype)


def _size(dim: Dim | None, sizes: Sizes) -> int | None:
    if isinstance(dim, Symbol):
        return substitute(dim, sizes) if dim.atoms() <= sizes.keys() else None
    return dim
