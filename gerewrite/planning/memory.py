"""Feature memory: the blocks that a graph needs for its intermediate results and workspaces, and their offsets."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from gerewrite.ir import order
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value
from gerewrite.planning import packing, tensors
from gerewrite.planning.streams import Streams
from gerewrite.planning.tensors import BLOCK, HOLDERS, round_up


@dataclass(eq=False)
class Block:
    """Memory for a tensor and its aliases, which are `values`; or for a node's workspace or subgraphs."""

    name: str
    size: int
    node: Node
    values: list[Value] = field(default_factory=list)
    offset: int = 0
    is_fixed: bool = False
    # The plans of subgraphs, of which one runs at a time. Their offsets count from this block's.
    inner: list[Plan] = field(default_factory=list)


@dataclass
class Plan:
    """One graph's blocks. The fixed ones come first, up to `fixed_size`."""

    blocks: list[Block]
    size: int
    fixed_size: int
    lower_bound: int
    alive: list[Block]
    peak: Node | None
    same_address: list[tuple[int, int]]

    def all_blocks(self, base: int = 0) -> Iterator[tuple[int, Block]]:
        """Each block with its offset from the start, those of subgraphs too."""
        for block in self.blocks:
            yield base + block.offset, block
            for plan in block.inner:
                yield from plan.all_blocks(base + block.offset)


def plan_memory(graph: Graph, streams: Streams, folded: Set[Node], *, compiled: bool, reuse: bool = True) -> Plan:
    """A tensor whose size is not fixed gets no block."""
    nodes = order.sort(graph)[0]
    annotation = graph.state.dialect.annotation
    groups: dict[Value, list[Value]] = {}
    owners: dict[Value | None, Value] = {}
    for value in (value for node in nodes if not node.is_output for value in node.outputs if tensors.is_needed(value)):
        source = None if value.producer in folded else tensors.alias_of(value)
        owners[value] = owners.get(source, source or value)
        groups.setdefault(owners[value], []).append(value)
    entries: list[tuple[Block, packing.Use]] = []
    for owner, values in groups.items():
        node = owner.live_producer()
        if (
            owner.graph is not graph
            or node in folded
            or node.role is Role.CONST
            or node.type in HOLDERS
            or (size := tensors.bytes_of(owner, compiled)) is None
        ):
            continue
        readers = [
            (order.enclosing(user, graph) or node)
            for value in values
            for user, _ in value.readers
            if user not in folded
        ]
        returned = sum(reader.is_output for reader in readers)
        is_input = node.role is Role.INPUT
        is_fixed = tensors.is_set(annotation(node, "_is_fixed_addr_prior"))
        is_bound = (
            is_fixed
            or any(tensors.is_set(annotation(each, "continuous_input")) for each in readers)
            or tensors.is_set(annotation(node, "continuous_output"))
        )
        if graph.outer is None and not is_bound and (returned == 1 or (is_input and not returned)):
            continue
        block = Block(owner.name, tensors.block_size(size), node, values, is_fixed=is_fixed)
        entries.append((block, packing.Use(block.size, None if is_input else node, [node, *readers], bool(returned))))
    for node in nodes:
        stored = tensors.message_of(node)
        own = [
            Block(f"workspace of {node.name}", round_up(size, BLOCK), node)
            for size in (stored.workspace_bytes if stored else ())
            if size > 0
        ]
        if inner := [plan_memory(each, streams, folded, compiled=compiled, reuse=reuse) for each in node.subgraphs]:
            own.append(Block(f"subgraphs of {node.label}", max(plan.size for plan in inner), node, inner=inner))
        for block in own:
            block.is_fixed = tensors.is_set(annotation(node, "_is_fixed_addr_prior"))
            entries.append((block, packing.Use(block.size, node, [node])))
    plan = Plan([block for block, _ in entries], 0, 0, 0, [], None, _same_address(graph, owners))
    for is_fixed in (True, False):
        blocks = [block for block, _ in entries if block.is_fixed == is_fixed]
        uses = [use for block, use in entries if block.is_fixed == is_fixed]
        packed = packing.pack(uses, nodes, streams, reuse=reuse)
        for block, offset in zip(blocks, packed.offsets, strict=True):
            block.offset = plan.size + offset
        plan.fixed_size = plan.size
        plan.size = plan.size + packed.size
        plan.lower_bound += packed.lower_bound
        plan.alive += [blocks[index] for index in packed.alive]
        plan.peak = packed.peak or plan.peak
    return plan


def _same_address(graph: Graph, owners: dict[Value | None, Value]) -> list[tuple[int, int]]:
    indexes = {value: index for index, value in enumerate(graph.inputs)}
    return sorted(
        (indexes[owners[value]], position)
        for position, value in enumerate(graph.outputs)
        if owners.get(value) in indexes
    )
