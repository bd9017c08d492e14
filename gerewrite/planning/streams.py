"""Which stream each node runs on, and the events between streams."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from gerewrite.errors import UsageError
from gerewrite.ir import edits, order
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, graphs_in, stream_of
from gerewrite.ir.node import Node
from gerewrite.planning.tensors import HOLDERS, is_set, is_view

NO_STREAM = -1
Streams = dict[Node, int]
Event = tuple[Node, Node]


def is_single_stream(options: Mapping[str, str]) -> bool:
    """Whether the option that puts everything on one stream is set."""
    return is_set(str(options.get("ge.enableSingleStream", "")))


def allows_dynamic_streams() -> bool:
    """Whether a dynamic graph may have more than one stream."""
    return os.environ.get("ENABLE_DYNAMIC_SHAPE_MULTI_STREAM") == "1"


def streams_of(root: Graph, options: Mapping[str, str]) -> Streams:
    """The streams that the graph has been given; or if it has none, those of GE's rules."""
    nodes = root.get_all_nodes()
    dialect = dialect_of(root)
    if is_single_stream(options):
        if labelled := next((node for node in nodes if _label(node)), None):
            raise UsageError(
                f"{labelled.label} has a stream label, which ge.enableSingleStream does not allow (GE's E10055)"
            )
        return _assign(root, lambda node: None)
    given = {node: dialect.stream_id(node) if (own := stream_of(node)) is None else own for node in nodes}
    # A GE file that has no streams yet has 0 everywhere, so there -1 is also a sign that they have been assigned.
    if not any(stream > 0 or (stream < 0 and not dialect.names_values) for stream in given.values()):
        return _assign(root, _own_stream)
    # What follows a node that has a stream needs one too. ONNX has no place for that of its NetOutput.
    used = set(given.values())
    for graph in graphs_in(root):
        for node in graph.topological_order():
            if given[node] >= 0:
                continue
            earlier = [given[before] for before in order.predecessors(node) if given[before] >= 0]
            if earlier and node.is_output and 0 in used:
                given[node] = 0
            else:
                given[node] = min(earlier, default=NO_STREAM)
    return given


def _label(node: Node) -> object:
    annotation = dialect_of(node.graph).annotation
    return annotation(node, "_user_stream_label") or annotation(node, "_stream_label")


def _own_stream(node: Node) -> Hashable:
    """What earns a node a stream apart: its label, or the engine for collective communication."""
    if label := _label(node):
        return "label", str(label)
    return "HCCL" if node.type.startswith(("Hcom", "Hvd")) else None


def _is_local(node: Node) -> bool:
    """Whether it runs no kernel."""
    return not node.is_operator or node.type in (*HOLDERS, "NoOp") or is_view(node)


class _Cluster(NamedTuple):
    """The stream of some ordinary nodes of a graph."""

    graph: Graph
    phase: int


def _assign(root: Graph, own_stream: Callable[[Node], Hashable]) -> Streams:
    """Ordinary nodes form one cluster until a path between two of them leads through a stream apart."""
    # What tells each node's stream from the others: a `_Cluster`, the key of a stream apart, or None for no stream.
    keys: dict[Node, Hashable] = {}
    for graph in graphs_in(root):
        nodes = graph.topological_order()
        members = _split_into_phases(graph, nodes, keys, own_stream)
        merged = _merge_clusters(graph, members, keys)
        for node in nodes:
            keys[node] = merged.get(keys[node], keys[node])
    distinct = dict.fromkeys(key for key in keys.values() if key is not None)
    clusters_first = sorted(distinct, key=lambda key: not isinstance(key, _Cluster))
    numbers: dict[Hashable, int] = {key: number for number, key in enumerate(clusters_first)}
    return {node: numbers.get(key, NO_STREAM) for node, key in keys.items()}


def _split_into_phases(
    graph: Graph, nodes: Sequence[Node], keys: dict[Node, Hashable], own_stream: Callable[[Node], Hashable]
) -> dict[_Cluster, list[Node]]:
    """Fill in `keys`, and return the nodes of each cluster that run a kernel.

    A node's phase is the most times that a path to it comes back from a stream apart.
    """
    phases: dict[Node, int] = {}
    members: dict[_Cluster, list[Node]] = {}
    for node in nodes:
        earlier = [before for before in order.predecessors(node) if keys.get(before) is not None]
        ordinary = [before for before in earlier if isinstance(keys[before], _Cluster)]
        keys[node] = own_stream(node)
        phases[node] = max((phases[before] for before in earlier), default=0)
        if keys[node] is not None:
            continue
        if not _is_local(node):
            returning = [phases[before] + 1 for before in earlier if not isinstance(keys[before], _Cluster)]
            phases[node] = max([phases[node], *returning])
            cluster = _Cluster(graph, phases[node])
            keys[node] = cluster
            members.setdefault(cluster, []).append(node)
        elif ordinary:
            # A node without a kernel goes with one before it, an ordinary one if there is any.
            keys[node] = keys[ordinary[0]]
        elif earlier:
            keys[node] = keys[earlier[0]]
            phases[node] = phases[earlier[0]]
    return members


def _merge_clusters(
    graph: Graph, members: Mapping[_Cluster, Sequence[Node]], keys: Mapping[Node, Hashable]
) -> dict[Hashable, Hashable]:
    """A cluster takes the stream of an ordinary one that it follows directly; a subgraph's first, that of its node."""
    merged: dict[Hashable, Hashable] = {}
    for cluster in sorted(members, key=lambda each: each.phase):
        before = (keys.get(each) for node in members[cluster] for each in order.predecessors(node))
        inherited = next((merged[key] for key in before if key in merged), None)
        if not merged and graph.parent is not None:
            inherited = keys[graph.parent]
        merged[cluster] = inherited or cluster
    return merged


def without_gaps(streams: Streams) -> Streams:
    """The streams, numbered from 0."""
    numbers = {old: new for new, old in enumerate(sorted(set(streams.values()) - {NO_STREAM}))}
    return {node: numbers.get(stream, NO_STREAM) for node, stream in streams.items()}


def store(root: Graph, streams: Streams) -> None:
    """Make the graph say its streams."""
    dialect = dialect_of(root)
    for node, stream in streams.items():
        is_stated = stream_of(node) is None and not dialect.names_values and dialect.stream_id(node) == stream
        if stream_of(node) != stream and not is_stated and not (dialect.names_values and not node.is_operator):
            edits.set_stream(node, stream)


def events_of(nodes: Sequence[Node], streams: Streams) -> list[Event]:
    """One for each edge between streams, pruned as GE does. `nodes` are one graph's, in running order."""
    # A stream runs in order. So a sender need signal only its first receiver on each stream, and a receiver need wait
    # only for its last sender on each.
    first_receiver: dict[tuple[Node, int], Node] = {}
    for node in nodes:
        for sender in order.predecessors(node):
            if streams[sender] != streams[node] and NO_STREAM not in (streams[sender], streams[node]):
                first_receiver.setdefault((sender, streams[node]), node)
    position = {node: index for index, node in enumerate(nodes)}
    last_sender: dict[tuple[Node, int], Node] = {}
    for (sender, _), receiver in sorted(first_receiver.items(), key=lambda item: position[item[0][0]]):
        last_sender[receiver, streams[sender]] = sender
    return [(sender, receiver) for (receiver, _), sender in last_sender.items()]
