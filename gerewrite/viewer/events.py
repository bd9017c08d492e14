"""GE orders two streams with a Send in one and a Recv in the other. No edge joins those; they share a number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gerewrite.ir.node import Node

_EVENT = "event_id"


def senders(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each Recv among the nodes, the Sends of its event."""
    sends: defaultdict[int | None, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.type == "Send" and (event := _event_of(node)) is not None:
            sends[event].append(node)
    return {node: sends[_event_of(node)] for node in nodes if node.type == "Recv"}


def _event_of(node: Node) -> int | None:
    event = node.frozen_attrs().get(_EVENT)
    return event if isinstance(event, int) else None
