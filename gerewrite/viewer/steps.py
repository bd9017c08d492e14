"""The graph of one rewrite: the nodes that it replaced and those that it made, between their neighbours.

Each node is described while the model is as it was then. So a step is drawn in two goes, before the rewrite and after.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from gerewrite.analysis.attribute_changes import attribute_changes
from gerewrite.analysis.attribute_text import attributes_of
from gerewrite.ir.internals import control_inputs_of, inputs_of, is_implicit, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.viewer import texts
from gerewrite.viewer.data import InputData, NodeData, Status
from gerewrite.viewer.tables import Port, Tables

# A value may have hundreds of readers.
_MAX_READERS = 12


class StepGraph:
    """Made while the model is as before the rewrite. `finish` is called when it is as after.

    `members` are the nodes that the rewrite is about, with their indices in `nodes`.
    """

    def __init__(self, removed: Sequence[Node], changed: Sequence[Node], tables: Tables) -> None:
        self.nodes: list[NodeData] = []
        self.indices: dict[Node, int] = {}
        self.members: dict[Node, int] = {}
        self._tables = tables
        self._earlier = {node: (node.name, attributes_of(node), tables.ports(node)) for node in changed}
        self._enter(removed, "removed")
        # The ports that are about to read something else, and what they read now.
        self._former_uses = self._uses_of(removed)

    def finish(self, added: Sequence[Node]) -> None:
        self._enter(self._earlier, "changed")
        for node, (name, attributes, ports) in self._earlier.items():
            renaming = [] if node.name == name else [f"it was named {name!r}"]
            self._note_changes(node, [*renaming, *attribute_changes(node, attributes, attributes_of(node))], ports)
        self._enter(added, "added")
        for reader, port in dict.fromkeys((*self._former_uses, *self._uses_of([*added, *self._earlier]))):
            if reader not in self.members and not reader.is_removed:
                self._connect(reader, port)

    def _enter(self, nodes: Collection[Node], status: Status) -> None:
        for node in nodes:
            self.members[node] = self._index(node)
            # It may have been entered as a neighbour, and have been edited since.
            self.nodes[self.members[node]] = {**self._describe(node), "status": status}
        for node in nodes:
            data = self.nodes[self.members[node]]
            data["ins"] = [self._input(port) for port in self._tables.ports(node) if port.value.producer]
            if control_inputs_of(node):
                data["after"] = [self._index(each) for each in node.get_in_control_nodes()]

    def _note_changes(self, node: Node, changes: list[str], earlier_ports: Iterable[Port]) -> None:
        data = self.nodes[self.members[node]]
        read = {port.value for port in self._tables.ports(node)}
        for value, _, _ in earlier_ports:
            if value.producer and value not in read:
                data.setdefault("gone", []).append(self._index(value.producer))
                changes.append(f"it no longer reads {value.name!r}")
        data["changes"] = [texts.shortened(change) for change in changes]

    def _uses_of(self, nodes: Iterable[Node]) -> dict[tuple[Node, int], Value]:
        uses = ((use, value) for node in nodes for value in node.outputs for use in readers_of(value))
        outside = ((use, value) for use, value in uses if use[0] not in self.members)
        return dict(itertools.islice(outside, _MAX_READERS + len(self.members)))

    def _connect(self, reader: Node, port: int) -> None:
        """Draw what one port of a neighbour reads, and has read."""
        value = next(iter(inputs_of(reader)[port:]), None)
        if reader.is_output and is_implicit(reader):
            names = reader.graph.output_names
            name = names[port] if port < len(names) else "output"
            data = NodeData(name=name, type="output", kind="output", ins=[], outs=[])
            self.nodes.append(data)
        else:
            data = self.nodes[self._index(reader)]
        if value is not None and value.producer:
            data["ins"].append(self._input(Port(value, str(port), self._tables.type_of(value))))
        former = self._former_uses.get((reader, port))
        if former is not None and former is not value and former.producer:
            data.setdefault("gone", []).append(self._index(former.producer))

    def _input(self, port: Port) -> InputData:
        value, name, type = port
        assert value.producer is not None
        return InputData(self._index(value.producer), value.index, name, type)

    def _index(self, node: Node) -> int:
        if node not in self.indices:
            self.indices[node] = len(self.nodes)
            self.nodes.append(self._describe(node))
        return self.indices[node]

    def _describe(self, node: Node) -> NodeData:
        data = self._tables.describe(node)
        if node.is_output and is_implicit(node):
            data["name"] = "outputs"
        return data
