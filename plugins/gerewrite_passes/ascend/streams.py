"""A stream pass."""

from __future__ import annotations

from gerewrite import Context, Graph, Node, graph_pass


@graph_pass(opt_in=True, subgraphs=False)
def parallelize_branches(graph: Graph, context: Context) -> None:
    """Put branches that can run at the same time on streams of their own, up to `--option max_streams=8`."""
    limit = int(context.options.get("max_streams", 8))
    nodes = graph.topological_order()
    # Only the nodes of the main stream are moved: the first that anything runs on.
    streams = (context.get_stream_id(node) for node in nodes if _is_free(node))
    main = next((stream for stream in streams if stream >= 0), None)
    # By stream, the position of the last node put on it; and for each node, of the last one there that it waits for.
    tails: dict[int, int] = {}
    waits: dict[Node, dict[int, int]] = {}
    for position, node in enumerate(nodes):
        producers = (port.value.producer for port in node.in_ports)
        earlier = [each for each in (*producers, *node.get_in_control_nodes()) if each is not None and each in waits]
        waited = waits[node] = {}
        for each in earlier:
            for stream, last in waits[each].items():
                waited[stream] = max(last, waited.get(stream, -1))
        if context.get_stream_id(node) != main or not _is_free(node):
            continue
        # A stream has nothing left to do if this node waits for its last one anyway. Following an operand's own
        # stream saves an event.
        idle = [stream for stream, tail in tails.items() if waited.get(stream) == tail]
        following = [stream for stream in idle if nodes[tails[stream]] in earlier]
        if not tails or node.is_output or node.subgraphs:
            stream = context.get_stream_id(node)
        elif idle or len(tails) >= limit:
            stream = min(following or idle or waited or tails)
        else:
            stream = context.allocate_next_stream_id()
        context.set_stream_id(node, stream)
        tails[stream] = position
        waited[stream] = position


def _is_free(node: Node) -> bool:
    """Whether nothing else has a say in the node's stream."""
    return not (
        "_user_stream_label" in node.attrs or "_stream_label" in node.attrs or node.type.startswith(("Hcom", "Hvd"))
    )
