"""Gives offsets to blocks, so that two that can be alive together never overlap.

The smallest packing is NP-hard to find. Blocks are placed first fit in a few likely orders, and then in orders that
put first what stuck out last time, until the result is near the lower bound or the effort is spent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Array
from gerewrite.ir.node import Node
from gerewrite.planning.occupancy import Occupancy, lowest_gap
from gerewrite.planning.streams import NO_STREAM, Streams, events_of

# An order of placing that ends this close to the lower bound is good enough.
_CLOSE = 1.01
# The search for a better order stops after placing this many blocks in all.
_EFFORT = 30_000
_MAX_TRIES = 60
# From this many blocks on, finding the fullest step of each one's life takes too long.
_MANY_BLOCKS = 5000
# Up to here it is quickest to compare each block with all others, in NumPy.
_FEW_BLOCKS_PER_LANE = 1000


class BlockUse(NamedTuple):
    """A block's size, the node that first writes it unless it is there from the start, and all that touch it."""

    size: int
    writer: Node | None
    nodes: Sequence[Node]
    outlives: bool = False


class Packing(NamedTuple):
    """`alive` are the blocks at the step where most bytes are, which no packing can beat."""

    offsets: list[int]
    size: int
    lower_bound: int
    alive: list[int]
    peak: Node | None


def pack(uses: Sequence[BlockUse], nodes: Sequence[Node], streams: Streams, *, reuse: bool) -> Packing:
    """`nodes` are one graph's, in running order."""
    if not uses:
        return Packing([], 0, 0, [], None)
    step = {node: index for index, node in enumerate(nodes)}
    may_overflow = sum(use.size for use in uses) >= 2**62
    sizes = np.array([use.size for use in uses], object if may_overflow else np.int64)
    first = np.array([0 if use.writer is None else step[use.writer] for use in uses])
    last = np.array([len(nodes) - 1 if use.outlives else max(step[node] for node in use.nodes) for use in uses])
    # The bytes that are alive at each step.
    load = np.zeros(len(nodes) + 1, sizes.dtype)
    np.add.at(load, first, sizes)
    np.subtract.at(load, last + 1, sizes)
    load = np.cumsum(load)
    peak = int(np.argmax(load))
    bound = int(load[peak])
    alive = np.flatnonzero((first <= peak) & (last >= peak)).tolist()
    if not reuse:
        return Packing((np.cumsum(sizes) - sizes).tolist(), int(sizes.sum()), bound, alive, nodes[peak])
    orders = _likely_orders(sizes, first, last, load)
    offsets = _search(orders, sizes, _Clashes(uses, nodes, streams, step), bound)
    return Packing(offsets.tolist(), _height(offsets, sizes), bound, alive, nodes[peak])


def _likely_orders(sizes: Array, first: Array, last: Array, load: Array) -> list[list[int]]:
    """The largest blocks first; those first that live through the fullest steps; and the longest-lived first."""
    blocks = range(len(sizes))
    lifetimes = last - first
    pressure = sizes.tolist()
    if len(sizes) < _MANY_BLOCKS:
        pressure = [int(load[first[k] : last[k] + 1].max()) for k in blocks]
    return [
        sorted(blocks, key=lambda k: (-sizes[k], first[k])),
        sorted(blocks, key=lambda k: (-pressure[k], -lifetimes[k], -sizes[k])),
        sorted(blocks, key=lambda k: (-lifetimes[k], -sizes[k])),
    ]


def _search(orders: Sequence[list[int]], sizes: Array, clashes: _Clashes, bound: int) -> Array:
    """The offsets of the lowest packing that is found."""
    sequence = orders[0]
    offsets = _place(sequence, sizes, clashes)
    best = offsets
    for attempt in range(1, min(_EFFORT // len(sizes), _MAX_TRIES)):
        if _height(best, sizes) <= bound * _CLOSE:
            break
        if attempt < len(orders):
            sequence = orders[attempt]
        else:
            sticks_out = offsets + sizes > bound
            sequence = [k for k in sequence if sticks_out[k]] + [k for k in sequence if not sticks_out[k]]
        offsets = _place(sequence, sizes, clashes)
        if _height(offsets, sizes) < _height(best, sizes):
            best = offsets
    return best


def _height(offsets: Array, sizes: Array) -> int:
    return int((offsets + sizes).max())


def _place(sequence: Sequence[int], sizes: Array, clashes: _Clashes) -> Array:
    """Put each block in turn at the lowest offset that is free throughout its life."""
    if len(sizes) > _FEW_BLOCKS_PER_LANE * clashes.lanes:
        return _place_many(sequence, sizes, clashes)
    offsets = np.zeros_like(sizes)
    placed = np.zeros(len(sizes), bool)
    for index in sequence:
        others = np.flatnonzero(clashes.of(index) & placed)
        others = others[np.argsort(offsets[others])]
        # The gap below each of those starts where all the lower ones have ended. The last floor is above them all.
        floors = np.concatenate([np.zeros(1, sizes.dtype), np.maximum.accumulate(offsets[others] + sizes[others])])
        fitting = np.flatnonzero(offsets[others] - floors[:-1] >= sizes[index])
        offsets[index] = floors[fitting[0] if len(fitting) else -1]
        placed[index] = True
    return offsets


def _place_many(sequence: Sequence[int], sizes: Array, clashes: _Clashes) -> Array:
    """The same, without looking at every other block for each."""
    lanes = range(clashes.lanes)
    # The blocks that are written on one lane, as each lane sees them.
    seen = [[Occupancy(clashes.steps) for _ in lanes] for _ in lanes]
    offsets = np.zeros_like(sizes)
    for index in sequence:
        size, (own, lives) = int(sizes[index]), clashes.lives(index)
        offset = lowest_gap([ranges for lane in lanes for ranges in seen[lane][own].taken(lives[lane])], size)
        if size:
            for lane in lanes:
                seen[own][lane].take(lives[lane], offset, offset + size)
        offsets[index] = offset
    return offsets


class _Clashes:
    """Which blocks can be alive together. Across streams, only events order two nodes.

    A *lane* is a stream, numbered from 0. A *step* is a node's place in the running order. Each node gets a vector
    clock, from which follows where on each lane a block may be written over.
    """

    def __init__(
        self, uses: Sequence[BlockUse], nodes: Sequence[Node], streams: Streams, step: dict[Node, int]
    ) -> None:
        lanes = {stream: lane for lane, stream in enumerate(sorted({streams[node] for node in nodes} - {NO_STREAM}))}
        senders: dict[Node, list[Node]] = {}
        for sender, receiver in events_of(nodes, streams):
            senders.setdefault(receiver, []).append(sender)
        # For each node and lane, the last step of that lane that is certainly over when the node is.
        done = np.full((len(nodes), max(len(lanes), 1)), -1, np.int32)
        members: list[list[int]] = [[] for _ in lanes]
        for index, node in enumerate(nodes):
            if (lane := lanes.get(streams[node])) is not None:
                for before in (*members[lane][-1:], *(step[sender] for sender in senders.get(node, ()))):
                    np.maximum(done[index], done[before], out=done[index])
                done[index, lane] = index
                members[lane].append(index)
        touches = [
            (k, lanes[streams[node]], step[node])
            for k, use in enumerate(uses)
            for node in use.nodes
            if streams[node] in lanes
        ]
        blocks, touched_lanes, steps = np.array(touches, np.int64).reshape(-1, 3).T
        # For each lane and block, the first step of that lane that may write over the block.
        self._free = np.zeros((max(len(lanes), 1), len(uses)), np.int64)
        for lane, own in enumerate(members):
            ends = np.array([*own, len(nodes)])
            for other in np.unique(touched_lanes):
                chosen = touched_lanes == other
                found = np.searchsorted(done[own, other], steps[chosen], "right" if other == lane else "left")
                np.maximum.at(self._free[lane], blocks[chosen], ends[found])
        self._free[:, [use.outlives for use in uses]] = len(nodes)
        writers = [use.writer if use.writer is not None and streams[use.writer] in lanes else None for use in uses]
        self._lane = np.array([0 if writer is None else lanes[streams[writer]] for writer in writers])
        self._start = np.array([-1 if writer is None else step[writer] for writer in writers])
        self.lanes = len(self._free)
        # One more comes before the first, for what is there from the start.
        self.steps = len(nodes) + 1

    def lives(self, index: int) -> tuple[int, list[range]]:
        """The lane that writes a block, and for each lane the steps at which it cannot write over the block."""
        start = int(self._start[index]) + 1
        return int(self._lane[index]), [range(start, free + 1) for free in self._free[:, index].tolist()]

    def of(self, index: int) -> Array:
        """A mask of the blocks that clash with this one: neither is certainly free when the other is first written."""
        others_are_in_use = self._free[self._lane[index]] > self._start[index]
        this_is_in_use = self._free[:, index][self._lane] > self._start
        clashing: Array = others_are_in_use & this_is_in_use
        return clashing
