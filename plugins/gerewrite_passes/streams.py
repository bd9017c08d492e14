"""A stream pass."""

from __future__ import annotations

from gerewrite import Context, Graph, Node, graph_pass


@graph_pass(opt_in=True, subgraphs=False)
def parallelize_branches(graph: Graph, context: Context) -> None:
    """Put branches that can run at the same time on streams of their own, up to `--option max_streams=8`."""
    limit = int(context.options.get("max_streams", 8))
    nodes = graph.topological_order()
    home = next(
        (context.get_stream_id(node) for node in nodes if _is_free(node) and context.get_stream_id(node) >= 0), None
    )
    # The last node put on each stream, and for each node, the last of each stream that it waits for.
    tails: dict[int, int] = {}
    waits: dict[Node, dict[int, int]] = {}
    for position, node in enumerate(nodes):
        earlier = [
            each
            for each in (*(port.value.producer for port in node.in_ports), *node.get_in_control_nodes())
            if each in waits
        ]
        seen = waits[node] = {}
        for stream, last in (item for before in earlier if before for item in waits[before].items()):
            seen[stream] = max(last, seen.get(stream, -1))
        if home is None or context.get_stream_id(node) != home or not _is_free(node):
            continue
        idle = [stream for stream, tail in tails.items() if seen.get(stream) == tail]
        direct = [stream for stream in idle if nodes[tails[stream]] in earlier]
        if not tails or node.is_output or node.subgraphs:
            stream = home
        elif idle or len(tails) >= limit:
            stream = min(direct or idle or seen or tails)
        else:
            stream = context.allocate_next_stream_id()
        context.set_stream_id(node, stream)
        tails[stream] = seen[stream] = position


def _is_free(node: Node) -> bool:
    """Whether nothing else has a say in the node's stream."""
    return not (
        "_user_stream_label" in node.attrs or "_stream_label" in node.attrs or node.type.startswith(("Hcom", "Hvd"))
    )
