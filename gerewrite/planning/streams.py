"""Which stream each node runs on, and the events between streams."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence

from gerewrite.errors import UsageError
from gerewrite.ir import edits, order
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.planning.tensors import HOLDERS, is_view

NO_STREAM = -1
Streams = dict[Node, int]
Event = tuple[Node, Node]


def is_single_stream(options: Mapping[str, str]) -> bool:
    """Whether the option that puts everything on one stream is set."""
    return str(options.get("ge.enableSingleStream", "")).lower() in ("true", "1")


def allows_dynamic_streams() -> bool:
    """Whether a dynamic graph may have more than one stream."""
    return os.environ.get("ENABLE_DYNAMIC_SHAPE_MULTI_STREAM") == "1"


def streams_of(root: Graph, options: Mapping[str, str]) -> Streams:
    """The streams that the graph has been given; or if it has none, those of GE's rules."""
    nodes = root.get_all_nodes()
    dialect = root.state.dialect
    if is_single_stream(options):
        if labelled := next((node for node in nodes if _label(node)), None):
            raise UsageError(
                f"{labelled.label} has a stream label, which ge.enableSingleStream does not allow (GE's E10055)"
            )
        return _assign(root, lambda node: None)
    given = {node: dialect.stream_id(node) if node.stream is None else node.stream for node in nodes}
    if not any(stream > 0 or (stream < 0 and not dialect.names_values) for stream in given.values()):
        return _assign(root, _own_stream)
    # What follows a node that has a stream needs one too. ONNX has no place for that of its NetOutput.
    used = set(given.values())
    for node in (node for graph in root.graphs() for node in order.sort(graph)[0] if given[node] < 0):
        earlier = [given[before] for before in order.predecessors(node) if given[before] >= 0]
        given[node] = NO_STREAM if not earlier else 0 if node.is_output and 0 in used else min(earlier)
    return given


def _label(node: Node) -> object:
    annotation = node.graph.state.dialect.annotation
    return annotation(node, "_user_stream_label") or annotation(node, "_stream_label")


def _own_stream(node: Node) -> Hashable:
    """What earns a node a stream apart: its label, or the engine for collective communication."""
    if label := _label(node):
        return "label", str(label)
    return "HCCL" if node.type.startswith(("Hcom", "Hvd")) else None


def _is_local(node: Node) -> bool:
    return node.role is not Role.OP or node.type in (*HOLDERS, "NoOp") or is_view(node)


def _assign(root: Graph, own_stream: Callable[[Node], Hashable]) -> Streams:
    """Ordinary nodes form one cluster until a path between two of them leads through a stream apart."""
    keys: dict[Node, Hashable] = {}
    for graph in root.graphs():
        phases: dict[Node, int] = {}
        members: dict[int, list[Node]] = {}
        nodes = order.sort(graph)[0]
        for node in nodes:
            earlier = [before for before in order.predecessors(node) if keys.get(before) is not None]
            phases[node] = max((phases[before] + (not isinstance(keys[before], int)) for before in earlier), default=0)
            keys[node] = own_stream(node)
            if keys[node] is not None:
                phases[node] = max((phases[before] for before in earlier), default=0)
            elif not _is_local(node):
                keys[node] = phases[node]
                members.setdefault(phases[node], []).append(node)
            elif earlier:
                keys[node] = keys[
                    joined := next((before for before in earlier if isinstance(keys[before], int)), earlier[0])
                ]
                phases[node] = (
                    phases[joined]
                    if len(earlier) == 1 or not isinstance(keys[joined], int)
                    else max(phases[before] for before in earlier)
                )
        # A cluster takes the stream of an ordinary one that it follows directly.
        shared: dict[Hashable, Hashable] = {}
        for phase, cluster in sorted(members.items()):
            before = (keys.get(each) for node in cluster for each in order.predecessors(node))
            inherited = next((shared[key] for key in before if isinstance(key, int) and key in shared), None)
            shared[phase] = (
                inherited or (graph.parent and not shared and keys[graph.parent]) or ("cluster", id(graph), phase)
            )
        keys.update({node: shared[keys[node]] for node in nodes if isinstance(keys[node], int)})
    ranked = sorted(
        dict.fromkeys(key for key in keys.values() if key is not None),
        key=lambda key: not (isinstance(key, tuple) and key[0] == "cluster"),
    )
    numbers: dict[Hashable, int] = {key: number for number, key in enumerate(ranked)}
    return {node: numbers.get(key, NO_STREAM) for node, key in keys.items()}


def without_gaps(streams: Streams) -> Streams:
    """The streams, numbered from 0."""
    numbers = {old: new for new, old in enumerate(sorted(set(streams.values()) - {NO_STREAM}))}
    return {node: numbers.get(stream, NO_STREAM) for node, stream in streams.items()}


def store(root: Graph, streams: Streams) -> None:
    """Make the graph say its streams."""
    dialect = root.state.dialect
    for node, stream in streams.items():
        is_stated = node.stream is None and not dialect.names_values and dialect.stream_id(node) == stream
        if node.stream != stream and not is_stated and not (dialect.names_values and node.role is not Role.OP):
            edits.set_stream(node, stream)


def events_of(nodes: Sequence[Node], streams: Streams) -> list[Event]:
    """One for each edge between streams, pruned as GE does. `nodes` are one graph's, in running order."""
    first_receiver: dict[tuple[Node, int], Node] = {}
    for node in nodes:
        for sender in order.predecessors(node):
            if NO_STREAM != streams[sender] != streams[node] != NO_STREAM:
                first_receiver.setdefault((sender, streams[node]), node)
    position = {node: index for index, node in enumerate(nodes)}
    last_sender: dict[tuple[Node, int], Node] = {}
    for (sender, _), receiver in sorted(first_receiver.items(), key=lambda item: position[item[0][0]]):
        last_sender[receiver, streams[sender]] = sender
    return [(sender, receiver) for (receiver, _), sender in last_sender.items()]
