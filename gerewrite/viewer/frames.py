"""A graph as the page's data, with what has changed since an earlier one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gerewrite.analysis.alignment import Alignment, align, align_copy
from gerewrite.ir import order
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, control_inputs_of, graphs_in, inputs_of, is_implicit, output_node_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.viewer import texts
from gerewrite.viewer.data import FrameData, GraphData, InputData, NodeData, Place
from gerewrite.viewer.functions import functions_of
from gerewrite.viewer.measures import Measured
from gerewrite.viewer.review import Review
from gerewrite.viewer.rewrites import differences_of, rewrites_of
from gerewrite.viewer.tables import Tables

_EVENT = "event_id"


def frame_of(graph: Graph, earlier: Graph | None, review: Review | None, measured: Measured) -> FrameData:
    """The nodes that only `earlier` has are among the frame's, marked as removed.

    `review` is the run that has made `graph` from `earlier`, if that is known. Its graph is of no use afterwards.
    """
    if earlier is None:
        alignment = Alignment()
    elif review is None:
        alignment = align(earlier, graph, by_origin=True)
    else:
        alignment = align_copy(earlier, graph, review.originals)
    overlay = _Overlay(graph, earlier, alignment)
    tables = Tables()
    graphs = [_GraphWriter(each, overlay, tables).write() for each in overlay.numbers]
    for node, figures in measured.figures.items():
        if (place := overlay.places.get(node)) is not None:
            data = graphs[place.graph]["nodes"][place.node]
            data["figures"], data["leads"] = figures, node in measured.leads
    rewrites = (
        rewrites_of(review, overlay.places, graphs, tables) if review else differences_of(alignment, overlay.places)
    )
    frame = FrameData(
        dialect=graph.dialect,
        opset=graph.opset,
        graphs=graphs,
        types=tables.types.rows(),
        formulas=tables.formulas(),
        attrs=tables.attrs.rows(),
        documentation=tables.documentation.rows(),
        rewrites=rewrites,
        general=_general(alignment, has_rewrites=bool(rewrites)),
        measures=measured.notes,
    )
    if review is not None:
        frame["report"] = review.lines()
        if review.report is not None:
            frame["check"] = str(review.report.model_check)
    return frame


def _general(alignment: Alignment, *, has_rewrites: bool) -> list[str]:
    """The differences that no rewrite shows: those of the model as a whole, and of nodes that have no box."""
    lines = list(alignment.general)
    for node, changes in alignment.changed.items():
        if node.is_output and is_implicit(node) and not has_rewrites:
            lines += [f"the outputs of {node.graph.name!r} differ: {change}" for change in changes]
    if not lines and not has_rewrites and not alignment.is_same:
        lines.append(f"only constants differ: {len(alignment.removed):,} removed, {len(alignment.added):,} added")
    return lines


class _Overlay:
    """A model laid over an earlier one: the nodes to show in each graph, and what has become of them.

    Its graphs are the model's, its functions' bodies, and those that only the earlier model has.
    The differences within functions are added to `alignment`.
    """

    def __init__(self, root: Graph, earlier: Graph | None, alignment: Alignment) -> None:
        self.alignment = alignment
        functions = functions_of(root)
        earlier_functions = {} if earlier is None else functions_of(earlier)
        successors = {} if earlier is None else {earlier: root}
        earlier_roots = list(successors)
        for key, old in earlier_functions.items():
            if key not in functions:
                earlier_roots.append(old.body)
            elif (new := functions[key]).message != old.message:
                earlier_roots.append(old.body)
                successors[old.body] = new.body
                alignment.extend(align(old.body, new.body, by_origin=True))
        for old_node, new_node in alignment.pairs.items():
            successors.update(zip(old_node.subgraphs, new_node.subgraphs, strict=False))

        roots = [root, *(each.body for each in functions.values())]
        self.present = {graph: None for each in roots for graph in graphs_in(each)}
        self._removed = {graph: None for each in earlier_roots for graph in graphs_in(each) if graph not in successors}
        self.numbers = {graph: number for number, graph in enumerate((*self.present, *self._removed))}
        self.calls = {each.body: each.calls for each in (*functions.values(), *earlier_functions.values())}
        self._callees = {
            call: (functions.get(key) or each).body
            for key, each in (*functions.items(), *earlier_functions.items())
            for call in each.calls
        }
        self._added = set(alignment.added)
        self._earlier_nodes = {new: old for old, new in alignment.pairs.items()}
        earlier_graphs = {new: old for old, new in successors.items()}
        self.nodes = {graph: self._shown(graph, earlier_graphs.get(graph)) for graph in self.present}
        self.nodes |= {graph: self._shown(None, graph) for graph in self._removed}
        self.places = {
            node: Place(number, index)
            for graph, number in self.numbers.items()
            for index, node in enumerate(self.nodes[graph])
        }

    def inner_graphs(self, node: Node) -> list[int]:
        """The numbers of a node's subgraphs, of those that it has lost, and of the function that it calls."""
        former = self._earlier_nodes.get(node, node).subgraphs
        inner = dict.fromkeys((*node.subgraphs, *former, self._callees.get(node)))
        return [self.numbers[graph] for graph in inner if graph in self.numbers]

    def place_of(self, node: Node | None) -> Place | None:
        """Where a node of either model is shown."""
        return None if node is None else self.places.get(self.alignment.pairs.get(node, node))

    def mark(self, node: Node, data: NodeData) -> None:
        """Say in its data whether a node is removed, added or changed."""
        if node.graph not in self.present:
            data["status"] = "removed"
        elif node in self._added:
            data["status"] = "added"
        elif changes := self.alignment.changed.get(self._earlier_nodes.get(node, node)):
            data["status"] = "changed"
            data["changes"] = [texts.shortened(change) for change in changes]

    def lost_inputs(self, node: Node) -> list[Value]:
        """The results of removed nodes that a node used to read."""
        earlier = self._earlier_nodes.get(node)
        if earlier is None:
            return []
        return [value for value in inputs_of(earlier) if value and value.producer not in self.alignment.pairs]

    def _shown(self, graph: Graph | None, earlier: Graph | None) -> list[Node]:
        """In running order, with each removed node after what it read."""
        pairs = self.alignment.pairs
        ranks = {node: rank for rank, node in enumerate([] if graph is None else graph.topological_order())}
        earlier_nodes = [] if earlier is None else earlier.topological_order()
        for node in earlier_nodes:
            if node not in pairs:
                sources = [pairs.get(source, source) for source in order.predecessors(node)]
                # The sort is stable, so of nodes with one rank the later comes later.
                ranks[node] = max((ranks.get(source, -1) for source in sources), default=-1)
        return [node for node in sorted(ranks, key=ranks.__getitem__) if not (node.is_output and is_implicit(node))]


class _GraphWriter:
    """Lists a graph's nodes, then a stand-in for each value that it captures, then ONNX's outputs."""

    def __init__(self, graph: Graph, overlay: _Overlay, tables: Tables) -> None:
        self.graph = graph
        self.overlay = overlay
        self.tables = tables
        self.nodes = overlay.nodes[graph]
        present = [node for node in self.nodes if node.graph is graph]
        removed = [node for node in self.nodes if node.graph is not graph]
        self.senders = _senders(present) | _senders(removed)
        self.stand_ins: list[NodeData] = []
        self.captured: dict[tuple[Place, int] | Value, int] = {}

    def write(self) -> GraphData:
        nodes = [self._node(node) for node in self.nodes]
        outputs = self._outputs()
        calls = self.overlay.calls.get(self.graph)
        owner = calls[0] if calls else self.graph.parent
        return GraphData(
            kind="function" if calls is not None else "model" if owner is None else "subgraph",
            name=self.graph.name,
            owner=self.overlay.place_of(owner),
            role=_role_of(self.graph),
            nodes=[*nodes, *self.stand_ins, *outputs],
        )

    def _node(self, node: Node) -> NodeData:
        data = self.tables.describe(node)
        data["ins"] = [self._input(*port) for port in self.tables.ports(node)]
        if control_inputs_of(node):
            data["after"] = self._indices(node.get_in_control_nodes())
        if sends := self.senders.get(node):
            data["waits"] = self._indices(sends)
        if lost := self.overlay.lost_inputs(node):
            data["gone"] = [self._source(value) for value in lost]
        if subgraphs := self.overlay.inner_graphs(node):
            data["subgraphs"] = subgraphs
        self.overlay.mark(node, data)
        return data

    def _outputs(self) -> list[NodeData]:
        """One box for each output, where the file has no node for them."""
        collector = output_node_of(self.graph)
        if collector is None or not is_implicit(collector):
            return []
        values = self.graph.outputs
        names = self.graph.output_names or [value.name for value in values]
        inputs = [self._input(value, "", self.tables.type_of(value)) for value in values]
        outputs = [
            NodeData(name=name, type="output", kind="output", ins=[source], outs=[])
            for name, source in zip(names, inputs, strict=False)
        ]
        # A removed graph returns nothing any more.
        return outputs if self.graph in self.overlay.present else []

    def _input(self, value: Value, name: str, type: int) -> InputData:
        source = self._source(value)
        is_captured = source >= len(self.nodes)
        return InputData(source, 0 if is_captured else value.index, name, type)

    def _source(self, value: Value) -> int:
        """The index of a value's producer; or if that is in another graph, of a stand-in."""
        place = self.overlay.place_of(value.producer)
        if place is not None and place.graph == self.overlay.numbers[self.graph]:
            return place.node
        # Both models have the value, and share one stand-in for it.
        key = value if place is None else (place, value.index)
        if key not in self.captured:
            self.captured[key] = len(self.nodes) + len(self.stand_ins)
            results = [(value.name, self.tables.type_of(value))]
            stand_in = NodeData(name=value.name, type="captured value", kind="input", ins=[], outs=results)
            if place is not None:
                stand_in["outer"] = place
            self.stand_ins.append(stand_in)
        return self.captured[key]

    def _indices(self, nodes: Iterable[Node]) -> list[int]:
        return [place.node for place in map(self.overlay.place_of, nodes) if place is not None]


def _role_of(graph: Graph) -> str:
    """The attribute of its owner that holds a subgraph."""
    attributes = {} if graph.parent is None else attrs_of(graph.parent)
    for name, value in attributes.items():
        if value is graph:
            return name
        if isinstance(value, list | tuple):
            for position, item in enumerate(value):
                if item is graph:
                    return f"{name}[{position}]"
    return ""


def _senders(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each Recv among the nodes, the Sends of its event.

    GE orders two streams with a Send in one and a Recv in the other. No edge joins those; they share a number.
    """
    sends: defaultdict[int | None, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.type == "Send" and (event := _event_of(node)) is not None:
            sends[event].append(node)
    return {node: sends[_event_of(node)] for node in nodes if node.type == "Recv"}


def _event_of(node: Node) -> int | None:
    event = attrs_of(node).get(_EVENT)
    return event if isinstance(event, int) else None
