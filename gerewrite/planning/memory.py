"""The memory that a graph needs: blocks at offsets for its intermediate results and workspaces, and the weight area."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from gerewrite.ir import order
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, live_producer, outer_of, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.ops import op
from gerewrite.planning import packing, tensors
from gerewrite.planning.streams import Streams
from gerewrite.planning.tensors import BLOCK, HOLDERS, PADDING, bytes_of, round_up

_FIXED = "_is_fixed_addr_prior"


@dataclass(eq=False)
class Block:
    """Memory for a tensor and its aliases, which are `values`; or for a node's workspace or subgraphs."""

    name: str
    use: packing.BlockUse
    values: list[Value] = field(default_factory=list)
    offset: int = 0
    is_fixed: bool = False
    # The plans of subgraphs, of which one runs at a time. Their offsets count from this block's.
    inner: Sequence[MemoryPlan] = ()


@dataclass
class MemoryPlan:
    """One graph's blocks. The fixed ones come first, up to `fixed_size`."""

    blocks: list[Block]
    size: int = 0
    fixed_size: int = 0
    # The most bytes that are alive at once, the blocks that have them, and the node that runs then.
    lower_bound: int = 0
    alive: list[Block] = field(default_factory=list)
    peak: Node | None = None
    # Each input and output, by position, that are one buffer.
    same_address: list[tuple[int, int]] = field(default_factory=list)

    def all_blocks(self, base: int = 0) -> Iterator[tuple[int, Block]]:
        """Each block with its offset from the start, those of subgraphs too."""
        for block in self.blocks:
            yield base + block.offset, block
            for plan in block.inner:
                yield from plan.all_blocks(base + block.offset)


def plan_memory(graph: Graph, streams: Streams, folded: Set[Node], *, compiled: bool, reuse: bool) -> MemoryPlan:
    """Give each tensor, workspace and subgraph a block. A tensor whose size is not fixed gets none."""
    nodes = graph.topological_order()
    owners = _owners(nodes, folded)
    sharers: dict[Value, list[Value]] = {}
    for value, owner in owners.items():
        sharers.setdefault(owner, []).append(value)
    blocks = []
    for owner, values in sharers.items():
        if block := _tensor_block(graph, owner, values, folded, compiled):
            blocks.append(block)
    for node in nodes:
        inner = [plan_memory(each, streams, folded, compiled=compiled, reuse=reuse) for each in node.subgraphs]
        blocks += _node_blocks(node, inner)

    plan = MemoryPlan(blocks, same_address=_same_address(graph, owners))
    _append(plan, [block for block in blocks if block.is_fixed], nodes, streams, reuse)
    plan.fixed_size = plan.size
    _append(plan, [block for block in blocks if not block.is_fixed], nodes, streams, reuse)
    return plan


def _owners(nodes: Sequence[Node], folded: Set[Node]) -> dict[Value, Value]:
    """For each tensor, the one whose memory it lies in: itself, unless it is a view or a reference."""
    owners: dict[Value, Value] = {}
    for node in nodes:
        if node.is_output:
            continue
        for value in filter(tensors.is_needed, node.outputs):
            source = None if node in folded else tensors.alias_of(value)
            owners[value] = value if source is None else owners.get(source, source)
    return owners


def _tensor_block(graph: Graph, owner: Value, values: list[Value], folded: Set[Node], compiled: bool) -> Block | None:
    """The block that `values` share, unless they lie outside feature memory."""
    node = live_producer(owner)
    is_weight = node in folded or node.is_const or node.type in HOLDERS
    if owner.graph is not graph or is_weight:
        return None
    size = tensors.bytes_of(owner, compiled)
    if size is None:
        return None
    users = [user for value in values for user, _ in readers_of(value) if user not in folded]
    readers = [order.enclosing(user, graph) or node for user in users]
    times_returned = sum(reader.is_output for reader in readers)
    is_input = node.is_input
    is_fixed = _has_flag(node, _FIXED)
    must_be_adjacent = _has_flag(node, "continuous_output") or any(
        _has_flag(each, "continuous_input") for each in readers
    )
    # The caller's own buffer serves for an input or an output of the model, unless the tensor is both or is
    # returned twice, or its address is not free to choose.
    has_callers_buffer = outer_of(graph) is None and (times_returned == 1 or (is_input and times_returned == 0))
    if has_callers_buffer and not is_fixed and not must_be_adjacent:
        return None
    writer = None if is_input else node
    use = packing.BlockUse(tensors.block_size(size), writer, [node, *readers], outlives=times_returned > 0)
    return Block(owner.name, use, values, is_fixed=is_fixed)


def _node_blocks(node: Node, inner: list[MemoryPlan]) -> list[Block]:
    """What a node needs only while it runs: its workspaces, and room for the `inner` plans of its subgraphs."""

    def block(name: str, size: int, inner: Sequence[MemoryPlan] = ()) -> Block:
        return Block(name, packing.BlockUse(size, node, [node]), is_fixed=_has_flag(node, _FIXED), inner=inner)

    stored = tensors.op_def_of(node)
    workspaces = stored.workspace_bytes if stored else ()
    blocks = [block(f"workspace of {node.name}", round_up(size, BLOCK)) for size in workspaces if size > 0]
    if inner:
        blocks.append(block(f"subgraphs of {node.label}", max(plan.size for plan in inner), inner))
    return blocks


def _append(plan: MemoryPlan, blocks: Sequence[Block], nodes: Sequence[Node], streams: Streams, reuse: bool) -> None:
    """Pack these blocks after those that the plan has placed."""
    packed = packing.pack([block.use for block in blocks], nodes, streams, reuse=reuse)
    for block, offset in zip(blocks, packed.offsets, strict=True):
        block.offset = plan.size + offset
    plan.size += packed.size
    plan.lower_bound += packed.lower_bound
    plan.alive += [blocks[index] for index in packed.alive]
    plan.peak = packed.peak or plan.peak


def _has_flag(node: Node, flag: str) -> bool:
    return tensors.is_set(dialect_of(node.graph).annotation(node, flag))


def _same_address(graph: Graph, owners: dict[Value, Value]) -> list[tuple[int, int]]:
    indexes = {value: index for index, value in enumerate(graph.inputs)}
    return sorted(
        (indexes[owners[value]], position)
        for position, value in enumerate(graph.outputs)
        if owners.get(value) in indexes
    )


def const_memory(graph: Graph, folded: Set[Node], compiled: bool) -> int:
    """The size of the weight area, where equal Consts are stored once. The results of `folded` are constants too."""
    by_size: dict[int, list[Value | Tensor]] = {}
    for size, held in _constants(graph, folded, compiled):
        by_size.setdefault(size, []).append(held)
    slots = {size: len(set(map(_content, alike))) if len(alike) > 1 else 1 for size, alike in by_size.items()}
    return round_up(BLOCK + sum(round_up(size, BLOCK) * count for size, count in slots.items()) + PADDING, BLOCK)


def _constants(graph: Graph, folded: Set[Node], compiled: bool) -> Iterator[tuple[int, Value | Tensor]]:
    for node in graph.get_all_nodes():
        if node in folded or (node.is_const and (node.type == "Const" or graph.dialect != "ge")):
            for value in node.outputs:
                is_needed = any(user not in folded for user, _ in readers_of(value))
                if is_needed or (not value.is_read and node not in folded):
                    yield bytes_of(value, compiled) or 0, value
        elif graph.dialect == "caffe":
            for blob in attrs_of(node).get("blobs", ()):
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
