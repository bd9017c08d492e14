"""A graph as the page's data, with what has changed since an earlier one. `web/src/data.ts` has the format."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from gerewrite.analysis.alignment import Alignment, align
from gerewrite.ir import order
from gerewrite.ir.dims import format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.value import Value
from gerewrite.viewer import texts
from gerewrite.viewer.rewrites import rewrites_of

_KINDS = {Role.OP: "op", Role.INPUT: "input", Role.CONST: "const", Role.OUTPUT: "output"}
Entry = dict[str, Any]


def frame_of(graph: Graph, earlier: Graph | None = None) -> dict[str, Any]:
    """The nodes that only `earlier` has are among the frame's, marked as removed."""
    return _Framer(graph, Alignment() if earlier is None else align(earlier, graph, by_origin=True), earlier).frame()


class _Framer:
    def __init__(self, root: Graph, alignment: Alignment, earlier: Graph | None) -> None:
        self.root, self.alignment = root, alignment
        self.graphs = {graph: index for index, graph in enumerate(root.graphs())}
        self.added = set(alignment.added)
        self.twins = {new: old for old, new in alignment.pairs.items()}
        # For each graph, its counterpart in the earlier model.
        self.counterparts = {root: earlier} if earlier else {}
        for old, new in alignment.pairs.items():
            self.counterparts.update(zip(new.subgraphs, old.subgraphs, strict=False))
        self.places: dict[Node, tuple[int, int]] = {}
        self.types: dict[Hashable, int] = {}
        self.attrs: dict[Hashable, int] = {}

    def frame(self) -> dict[str, Any]:
        graphs: list[Entry] = [{"name": graph.name, "nodes": self._nodes(graph)} for graph in self.graphs]
        for graph, entry in zip(self.graphs, graphs, strict=True):
            entry["owner"] = self.places.get(graph.parent) if graph.parent else None
        return {
            "dialect": self.root.dialect,
            "opset": self.root.opset,
            "graphs": graphs,
            "types": list(self.types),
            "attrs": list(self.attrs),
            "rewrites": rewrites_of(self.alignment, self.places),
            "general": self.alignment.general,
        }

    def _nodes(self, graph: Graph) -> list[Entry]:
        nodes = self._ordered(graph)
        shown = [node for node in nodes if not (node.is_output and node.is_implicit)]
        self.places.update({node: (self.graphs[graph], index) for index, node in enumerate(shown)})
        entries: list[Entry] = [{} for _ in shown]
        outer: dict[Value, int] = {}

        def source(value: Value | None) -> list[int]:
            if value is None:
                return [-1, 0]
            producer = value.producer and self.alignment.pairs.get(value.producer, value.producer)
            if (place := self.places.get(producer) if producer else None) and place[0] == self.graphs[graph]:
                return [place[1], value.index]
            if value not in outer:
                outer[value] = len(entries)
                entries.append(
                    {
                        "name": value.name,
                        "type": "outer value",
                        "kind": "input",
                        "ins": [],
                        "outs": [[value.name, self._type(value)]],
                    }
                )
            return [outer[value], 0]

        for node, entry in zip(shown, entries, strict=False):
            entry.update(self._entry(node))
            entry["ins"] = [
                [*source(port.value), port.name, self._port_type(node, port.index)] for port in node.in_ports
            ]
            if node.subgraphs:
                entry["ins"] += [
                    [*source(value), "captured", self._type(value)]
                    for value in dict.fromkeys(order.reads(node)[len(node.in_ports) :])
                ]
            if node.control_inputs:
                places = (self.places.get(self.alignment.pairs.get(each, each)) for each in node.get_in_control_nodes())
                entry["after"] = [place[1] for place in places if place]
            if gone := self._lost_inputs(node):
                entry["gone"] = [source(value)[0] for value in gone]
        if (output := graph.output_node()) is not None and output.is_implicit:
            names = graph.output_names or [value.name for value in graph.outputs]
            for name, value in zip(names, graph.outputs, strict=False):
                ins = [[*source(value), "", self._type(value)]]
                entries.append({"name": name, "type": "output", "kind": "output", "ins": ins, "outs": []})
        return entries

    def _ordered(self, graph: Graph) -> list[Node]:
        """In running order, with each removed node after what it read."""
        ranks: dict[Node, float] = {node: rank for rank, node in enumerate(order.sort(graph)[0])}
        old, pairs = self.counterparts.get(graph), self.alignment.pairs
        for node in order.sort(old)[0] if old else ():
            if node not in pairs:
                ranks[node] = (
                    max((ranks.get(pairs.get(each, each), -1) for each in order.predecessors(node)), default=-1) + 1e-6
                )
        return sorted(ranks, key=ranks.__getitem__)

    def _lost_inputs(self, node: Node) -> list[Value]:
        twin, pairs = self.twins.get(node), self.alignment.pairs
        return (
            [value for value in twin.operands if value and value.producer not in pairs and not value.is_const]
            if twin
            else []
        )

    def _entry(self, node: Node) -> Entry:
        dialect, attrs = node.graph.state.dialect, node.frozen_attrs()
        name = node.name or next((value.name for value in node.outputs), "")
        entry: Entry = {"name": name, "type": node.type, "kind": _KINDS[node.role]}
        entry["outs"] = [[value.name, self._type(value)] for value in node.outputs if value.name]
        listed = [("domain", node.domain)] * bool(node.domain) + [
            (str(key), texts.attribute_text(value, dialect))
            for key, value in attrs.items()
            if node.role is not Role.CONST or key != "value"
        ]
        if listed:
            entry["attrs"] = self.attrs.setdefault(tuple(listed), len(self.attrs))
        if node.role is Role.CONST:
            entry["preview"] = texts.preview(dialect.tensor(node))
        if stream := dialect.stream_id(node) if node.stream is None else node.stream:
            entry["stream"] = stream
        if subgraphs := [self.graphs[each] for each in node.subgraphs if each in self.graphs]:
            entry["subgraphs"] = subgraphs
        if (origin := node.origin) and (origin.passes or origin.names):
            entry["origin"] = [list(map(str, origin.passes)), list(map(str, origin.names))]
        if node.graph not in self.graphs:
            entry["status"] = "removed"
        elif node in self.added:
            entry["status"] = "added"
        elif changes := self.alignment.changed.get(self.twins.get(node, node)):
            entry.update(status="changed", changes=[each[:400] for each in changes])
        return entry

    def _type(self, value: Value) -> int:
        return self._interned(value.graph, value.dtype, value.shape, value.format)

    def _port_type(self, node: Node, port: int) -> int:
        value, desc = node.operands[port], node.input_descs.get(port)
        assert value is not None
        if desc is None or desc.dtype is None or desc.shape is None or node.graph.dialect != "ge":
            return self._type(value)
        return self._interned(node.graph, desc.dtype, desc.shape, desc.format)

    def _interned(self, graph: Graph, dtype: Any, shape: Any, format: str | None) -> int:
        key = texts.dtype_text(dtype, graph.state.dialect), None if shape is None else format_shape(shape)[1:-1], format
        return self.types.setdefault(key, len(self.types))
