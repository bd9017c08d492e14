"""Plans one graph as it is, and fills in its summary."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from gerewrite.errors import UsageError, suggest
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, facts_of, graphs_in, outer_of
from gerewrite.planning import streams, tensors
from gerewrite.planning.memory import Block, const_memory, plan_memory
from gerewrite.planning.summary import CompiledGraphSummary, Figures, Placement, Shards

_RECORDED = ("memory_size", "zero_copy_memory_size", "weight_size", "stream_num", "event_num")
SHARD_OPTION = "shard."


def summary_of(graph: Graph, options: Mapping[str, str]) -> CompiledGraphSummary:
    """`graph` may be a subgraph. `options` are GE's."""
    root = graph.root()
    compiled = tensors.is_compiled(root)
    dynamic = tensors.why_dynamic(graph, compiled)
    if dynamic is None and graph is root and getattr(dialect_of(root), "parts", None):
        dynamic = "GE has split it into separately compiled parts"
    assigned = streams.streams_of(root, options)
    if dynamic and not streams.allows_dynamic_streams():
        assigned = {node: min(stream, 0) for node, stream in assigned.items()}
    folded = set() if compiled else tensors.foldable(graph)
    reuse = not tensors.is_set(str(options.get("ge.exec.disableReuseMemory", "")))
    plan = plan_memory(graph, assigned, folded, compiled=compiled, reuse=reuse)
    figures = Figures(
        const=0 if dynamic else const_memory(graph, folded, compiled),
        feature=plan.size,
        fixed=plan.fixed_size,
        streams=max(len({assigned[node] for node in graph.get_all_nodes()} - {streams.NO_STREAM}), 1),
        events=sum(len(streams.events_of(each.topological_order(), assigned)) for each in graphs_in(graph)),
    )
    largest_first = sorted(plan.alive, key=lambda block: -block.use.size)
    return CompiledGraphSummary(
        dynamic_because=dynamic,
        estimate=figures,
        blocks=[_placement(offset, block) for offset, block in plan.all_blocks()],
        peak_blocks=[_placement(block.offset, block) for block in largest_first],
        lower_bound=plan.lower_bound,
        peak_node=plan.peak.label if plan.peak else None,
        _outputs=[(value.dtype, tensors.shape_of(value, compiled)) for value in graph.outputs],
        _same_address=plan.same_address,
        _shards=_shards(graph, options),
        _refreshable=str(options.get("ge.featureBaseRefreshable")) == "1",
    )


def recorded_figures(graph: Graph) -> dict[str, int]:
    """What GE wrote into the model when it compiled it. In a dump from before that, they are all 0."""
    if graph.dialect != "ge":
        return {}
    dialect: Any = dialect_of(graph)
    if outer_of(graph) is None:
        models = [dialect.header]
    else:
        models = [part for part in dialect.parts if part.graph and part.graph[0].name == graph.name]
    found = {key: model.attr[key].i for model in models for key in _RECORDED if key in model.attr}
    return found if any(found.values()) else {}


def _placement(offset: int, block: Block) -> Placement:
    return Placement(block.name, offset, block.use.size, tuple(value.name for value in block.values))


def _shards(graph: Graph, options: Mapping[str, str]) -> Shards:
    """Read options such as `shard.x=0:0-4,0-8;1:4-8,0-8`."""
    inputs = {value.name: value for value in graph.inputs}
    shards = Shards()
    for key, text in options.items():
        if not key.startswith(SHARD_OPTION):
            continue
        name = key.removeprefix(SHARD_OPTION)
        if name not in inputs:
            raise UsageError(f"{key}: the graph has no input {name!r}{suggest(name, inputs)}")
        for part in text.replace(" ", "").split(";"):
            if not re.fullmatch(r"\d+:\d+-\d+(,\d+-\d+)*", part):
                raise UsageError(f"{key}: {part!r} is not of the form DEVICE:START-END,START-END")
            ranges = [(int(start), int(end)) for start, end in re.findall(r"(\d+)-(\d+)", part)]
            shape = inputs[name].shape or ()
            if len(ranges) != len(shape) or any(
                start > end or (isinstance(dim, int) and end > dim)
                for (start, end), dim in zip(ranges, shape, strict=True)
            ):
                raise UsageError(f"{key}: {part!r} does not fit {facts_of(inputs[name])}")
            shards.setdefault(name, {})[int(part.partition(":")[0])] = ranges
    return shards
