"""What makes a graph valid, and the check of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gerewrite.analysis import inference
from gerewrite.errors import plural
from gerewrite.ir import forms, order, type_state
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    dialect_of,
    facts_of,
    file_attrs_of,
    graphs_in,
    input_nodes_of,
    inputs_of,
    is_implicit,
    message_of,
    outer_of,
    output_node_of,
    position_of,
    readers_of,
    scopes_of,
    state_of,
    stored_name_of,
    type_fault_of,
)
from gerewrite.ir.model import Model
from gerewrite.ir.node import InPort, Node
from gerewrite.ir.value import Value

# TensorFlow's first kind of loop is a cycle through one of these.
_BACK_EDGES = ("NextIteration", "RefNextIteration")
# Codes of the violations that involve more than one node, and so are looked for anew each time.
_SHARED = ("cycle", "name", "name of value", "scope", "uses", "unconnected output", "input index")
LISTED = 5


@dataclass(frozen=True)
class Violation:
    """One fault. `code` says of what kind; `port` is the input it concerns, if any."""

    code: str
    node: Node
    port: int | None
    message: str
    # For a cycle, all the nodes that lie on it.
    members: frozenset[Node] = frozenset()

    def __str__(self) -> str:
        place = self.node.label if self.port is None else str(InPort(self.node, self.port))
        if outer_of(self.node.graph) is not None:
            place += f" in subgraph {self.node.graph.name!r}"
        return f"{place}: {self.message}"


def check(subject: Model | Graph) -> list[Violation]:
    """Every violation of the invariants in a model, subgraphs included."""
    root = (subject.graph if isinstance(subject, Model) else subject).root()
    found = check_graph(root)
    for node in root.get_all_nodes():
        if not node.is_operator and (fault := dialect_of(root).weight_fault(node)):
            found.append(Violation("constant", node, None, fault))
    return found


def check_graph(graph: Graph) -> list[Violation]:
    """The violations that an edit can make: all but damaged weights."""
    root = graph.root()
    state = state_of(root)
    if state.types.checked is not None and state.types.checked[0] == state.journal.revision:
        return list(state.types.checked[1])
    # A node's own faults cannot have changed unless it or its inputs' types have.
    earlier: dict[Node, list[Violation]] = {}
    for violation in state.types.violations or ():
        if violation.code not in _SHARED:
            earlier.setdefault(violation.node, []).append(violation)
    touched = state.types.pending.nodes()
    found: list[Violation] = []
    is_first = state.types.violations is None
    for each, nodes, has_cycles in order.sort_model(root):
        if has_cycles:
            found += _cycles(nodes)
        oddly_wired = order.oddly_wired(nodes)
        others = set(nodes) if is_first else {*touched, *earlier, *oddly_wired, *_readers_of_edited_constants(touched)}
        for node in type_state.maybe_outdated(nodes, others):
            if node.is_const and is_implicit(node) and node not in touched:
                # An initializer has nothing to check.
                facts_of(node.outputs[0])
            elif is_first or node in touched or _is_outdated(node):
                found += check_node(node, is_touched=node in touched)
            elif earlier:
                found += earlier.get(node, ())
            if node in oddly_wired:
                found += _edges(node)
        found += _boundary(each)
    found += _names(root)
    type_state.remember_check(state, found)
    return list(found)


def _readers_of_edited_constants(touched: Iterable[Node]) -> Iterator[Node]:
    """The elements of a constant may matter, although its facts are the same."""
    return (reader for node in touched if node.is_const for value in node.outputs for reader, _ in readers_of(value))


def _is_outdated(node: Node) -> bool:
    for value in node.outputs[:1]:
        facts_of(value)
    return inference.is_outdated(node)


def check_node(node: Node, *, is_touched: bool = True) -> list[Violation]:
    """A node's faults against its operator's definition."""
    inference.infer_ports(node)
    faults = _faults(node)
    type_fault = type_fault_of(node)
    if not faults and not type_fault:
        return []
    found = [Violation(code, node, port, message) for code, port, message in faults]
    # A branch that is never taken for the present shapes need not fit them.
    if type_fault and not found and (is_touched or outer_of(node.graph) is None):
        found.append(Violation("shape", node, None, type_fault))
    return found


def _faults(node: Node) -> Sequence[tuple[str, int | None, str]]:
    """Only their absence is kept in the node's form. A check looks at nothing but that."""
    form = forms.form_of(node)
    question = None if form is None else inference.question_about(node, "is valid")
    if form is not None and question in form:
        return ()
    faults = list(dialect_of(node.graph).check(node, inference.port_facts(node)))
    if form is not None and not faults:
        form[question] = forms.Answer(True, ())
    return faults


def beyond(found: Iterable[Violation], known: Sequence[Violation]) -> list[Violation]:
    """The violations that are not among the `known` ones."""
    keys = {(violation.code, violation.node, violation.port) for violation in known}
    cyclic = {node for violation in known for node in violation.members}

    def is_known(violation: Violation) -> bool:
        # A cycle is known if the file's own nodes on it lay on one before, whatever a pass has put between them.
        old = {node for node in violation.members if message_of(node) is not None}
        return old <= cyclic if old else (violation.code, violation.node, violation.port) in keys

    return [violation for violation in found if not is_known(violation)]


def describe(violations: Sequence[object]) -> str:
    """The first few violations, as the end of a message."""
    if len(violations) == 1:
        return str(violations[0])
    lines = [str(violation) for violation in violations[:LISTED]]
    if len(violations) > LISTED:
        lines.append(f"and {len(violations) - LISTED:,} more")
    return "\n  ".join([plural(len(violations), "violation"), *lines])


def _edges(node: Node) -> Sequence[Violation]:
    found = []
    graph = node.graph
    for index, value in enumerate(inputs_of(node)):
        if value is None:
            if node.is_output:
                found.append(Violation("unconnected output", node, index, "this output of the graph has no producer"))
        elif value.producer is None or value.producer.is_removed:
            found.append(Violation("scope", node, index, f"it reads {value.name!r}, which nothing produces"))
        elif value.graph is not graph and not graph.sees(value):
            found.append(Violation("scope", node, index, f"it reads {value.name!r}, which is in another graph"))
        elif (node, index) not in readers_of(value):
            found.append(Violation("uses", node, index, f"it is missing from the uses of {value.name!r}"))
    for value in node.outputs:
        for user, index in readers_of(value):
            if user.is_removed or index >= len(inputs_of(user)) or inputs_of(user)[index] is not value:
                found.append(
                    Violation("uses", user, index, f"it is among the uses of {value.name!r}, but does not read it")
                )
            elif user.graph is not graph and order.enclosing(user, graph) is None and user.graph.parent is None:
                found.append(Violation("scope", user, index, "its subgraph was never given to a node"))
    return found


def _cycles(nodes: list[Node]) -> Iterator[Violation]:
    import networkx

    edges: networkx.DiGraph[Node] = networkx.DiGraph()
    edges.add_edges_from((p, node) for node in nodes for p in order.predecessors(node) if p.type not in _BACK_EDGES)
    for members in networkx.strongly_connected_components(edges):
        first = min(members, key=position_of)
        if len(members) > 1 or edges.has_edge(first, first):
            inner = edges.subgraph(members)
            path = min(
                (networkx.shortest_path(inner, after, first) for after in list(inner.successors(first))[:8]), key=len
            )
            labels = [node.label for node in (first, *path)]
            labels = labels if len(labels) <= 8 else [*labels[:4], "...", *labels[-3:]]
            yield Violation("cycle", first, None, f"it lies on a cycle: {' -> '.join(labels)}", frozenset(members))


def _boundary(graph: Graph) -> Iterator[Violation]:
    taken = set()
    for node in input_nodes_of(graph):
        index = attrs_of(node).get("index")
        # Old GE dumps leave `index` out, or at its default.
        if isinstance(index, int) and index in taken and index is not file_attrs_of(node).get("index"):
            yield Violation("input index", node, None, f"another input has index {index} too")
        taken.add(index if isinstance(index, int) else None)
    output = output_node_of(graph)
    state = state_of(graph)
    named: dict[str, object] = {}
    for port, (name, value) in enumerate(zip(graph.output_names, inputs_of(output) if output else (), strict=False)):
        if output is None or value is None:
            continue
        others = (
            holder
            for holder in state.value_names.holders(name)
            if graph.sees(holder) or (holder.graph.sees(value) and graph in scopes_of(holder.graph))
        )
        if named.setdefault(name, value) is not value or (stored_name_of(value) != name and any(others)):
            yield Violation("name", output, port, f"another value has the name {name!r} of this output")


def _names(root: Graph) -> Iterator[Violation]:
    state = state_of(root)
    for name, nodes in state.node_names.shared.items():
        graphs = Counter(node.graph for node in nodes)
        for node in sorted(nodes, key=position_of):
            if graphs[node.graph] > 1:
                yield Violation("name", node, None, f"another node has the name {name!r} too")
    for name, values in state.value_names.shared.items():
        yield from _clashing_values(name, values)
    if not state.dialect.names_values:
        yield from _clashing_graphs(root)


def _clashing_values(name: str, values: Iterable[Value]) -> Iterator[Violation]:
    """Values of one name clash unless they are in subgraphs that do not see each other."""
    producers = [value.producer for value in values if value.producer]
    producers.sort(key=lambda node: (len(list(scopes_of(node.graph))), position_of(node)))
    defining: set[Graph] = set()
    for node in producers:
        # In a file, a subgraph's input or initializer may shadow an outer value that the subgraph does not read.
        is_stored_source = is_implicit(node) and file_attrs_of(node)
        may_shadow = is_stored_source and node.graph not in defining and not _is_captured(name, node.graph)
        if not may_shadow and not defining.isdisjoint(scopes_of(node.graph)):
            yield Violation("name of value", node, None, f"another value has the name {name!r} too")
        defining.add(node.graph)


def _clashing_graphs(root: Graph) -> Iterator[Violation]:
    """GE finds a subgraph by its name."""
    seen = set()
    for graph in graphs_in(root):
        if graph.name in seen and graph.parent is not None:
            yield Violation("name", graph.parent, None, f"another graph has the name {graph.name!r} of its subgraph")
        seen.add(graph.name)


def _is_captured(name: str, graph: Graph) -> bool:
    """Whether `graph` reads an outer value of that name."""
    outer = (value for value in state_of(graph).value_names.holders(name) if value.graph is not graph)
    return any(
        graph in scopes_of(user.graph) and graph not in scopes_of(value.graph)
        for value in outer
        for user, _ in readers_of(value)
    )
