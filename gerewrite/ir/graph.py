"""A graph: the calls that read it and the calls that edit it."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gerewrite.errors import ArgumentError, EditError, suggest
from gerewrite.ir import edits, events, order, protocols, surgery
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.fields import public_field
from gerewrite.ir.internals import (
    MAX_PORTS,
    Role,
    check_port,
    check_visible,
    graphs_in,
    input_nodes_of,
    live_producer,
    output_node_of,
    position_of,
    require_present,
    scopes_of,
)
from gerewrite.ir.node import InPort, Node
from gerewrite.ir.operator import Operator, active_builder
from gerewrite.ir.state import ModelState
from gerewrite.ir.value import Value

if TYPE_CHECKING:
    from gerewrite.ir.fields import Field


class DumpFormat(enum.Enum):
    """What `Graph.dump_to_file` writes."""

    kTxt = "ge_proto"
    kOnnx = "ge_onnx"
    kReadable = "ge_readable"


class Graph:
    """Nodes in a stored order, which need not be topological, with data and control edges.

    Inputs are `Data` nodes and outputs are the inputs of one `NetOutput` node, in both dialects.
    A call that raises has changed nothing. Lists that calls return are snapshots.
    """

    parent: Field[Node | None] = public_field("_parent", "The node that runs this graph; None for a root graph.")
    output_names: Field[tuple[str, ...]] = public_field(
        "_output_names", "In ONNX, the name of each output, which outlives the value that feeds it. Empty in GE."
    )

    def __init__(
        self, name: str = "graph", dialect: str = "onnx", *, opset: int | None = None, _state: ModelState | None = None
    ) -> None:
        self._name = name
        self._state = _state or ModelState(protocols.services().new_dialect(dialect, opset))
        self._parent: Node | None = None
        self._outer: Graph | None = None
        self._nodes: dict[Node, None] = {}
        # Those nodes in stored order, until one comes or goes.
        self._sorted: list[Node] | None = None
        self._by_type: dict[str, dict[Node, None]] = {}
        self._output_names: tuple[str, ...] = ()
        # Those names as a set, with the tuple that it was made from.
        self._reserved: tuple[tuple[str, ...], frozenset[str]] = ((), frozenset())
        self._source: Any = None
        self._attrs: dict[str, Any] = {}

    # Reading

    @property
    def name(self) -> str:
        """The graph's name."""
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._state.journal.write(events.SetField(self, "_name", name))

    @property
    def dialect(self) -> str:
        """`"onnx"`, `"ge"` or `"caffe"`."""
        return self._state.dialect.name

    @property
    def opset(self) -> int | None:
        """The ONNX opset of the default domain; None in GE."""
        return self._state.dialect.opset

    @property
    def ir_version(self) -> int | None:
        """The version of ONNX's file format that the model has; None in GE."""
        return self._state.dialect.ir_version

    @property
    def inputs(self) -> list[Value]:
        """The outputs of the Data nodes, by their `index`."""
        return [node._outputs[0] for node in input_nodes_of(self) if node._outputs]

    @property
    def outputs(self) -> list[Value]:
        """The values that the graph returns."""
        node = output_node_of(self)
        return [value for value in node._inputs if value is not None] if node else []

    def value(self, name: str) -> Value:
        """The value of that name, here or in an enclosing graph. In GE, `node` or `node:k`."""
        found = self._onnx_values(name) if self._state.dialect.names_values else self._ge_values(name)
        for graph in scopes_of(self):
            if here := [value for value in found if value.graph is graph]:
                return here[0]
        names = (value.name for node in self._nodes for value in node._outputs)
        raise EditError(f"graph {self.name!r} has no value {name!r}{suggest(name, names)}")

    def find(self, op: Operator | str) -> list[Node]:
        """This graph's own nodes that are instances of `op`, or have that native type, in stored order."""
        if isinstance(op, str):
            return sorted(self._by_type.get(op, ()), key=position_of)
        op = self._operator(op)
        dialect = self._state.dialect
        candidates = (node for type in dialect.native_types(op) for node in self._by_type.get(type, ()))
        return sorted((node for node in candidates if dialect.view(node, op)), key=position_of)

    def has(self, op: Operator) -> bool:
        """Whether the model's dialect and opset have the operator itself, and not only the simpler ones of its body."""
        return self._state.dialect.has(_expect(op, Operator, "an operator such as op.Abs"))

    def get_direct_nodes(self) -> list[Node]:
        """This graph's own nodes, in stored order."""
        if self._sorted is None:
            self._sorted = sorted(self._nodes, key=position_of)
        return self._sorted.copy()

    def topological_order(self) -> list[Node]:
        """This graph's own nodes, each after all that it needs."""
        return order.sort(self)[0]

    def get_all_nodes(self) -> list[Node]:
        """The nodes in stored order, each followed by those of its subgraphs."""
        if not self._state.has_subgraphs:
            return self.get_direct_nodes()
        nodes: list[Node] = []
        stack = self.get_direct_nodes()[::-1]
        while stack:
            node = stack.pop()
            nodes.append(node)
            for subgraph in reversed(node._subgraphs):
                stack += reversed(subgraph.get_direct_nodes())
        return nodes

    def get_all_subgraphs(self) -> list[Graph]:
        """The subgraphs at any depth, each before its own."""
        return graphs_in(self)[1:]

    def get_subgraph(self, name: str) -> Graph | None:
        """The subgraph of that name, at any depth, or None."""
        return next((graph for graph in self.get_all_subgraphs() if graph.name == name), None)

    def find_node_by_name(self, name: str) -> Node:
        """The node of that name, here or else in a subgraph. Raises `EditError` if there is none."""
        _expect(name, str, "a name")
        implicit = (value.producer for value in self._state.value_names.holders(name))
        found = self._state.node_names.holders(name) + [node for node in implicit if node and node._implicit]
        found = [node for node in found if self in scopes_of(node.graph)]
        if not found:
            names = (node.name for node in self.get_all_nodes())
            raise EditError(f"graph {self.name!r} has no node {name!r}{suggest(name, names)}")
        return min(found, key=lambda node: (node.graph is not self, node._implicit, node._order))

    def root(self) -> Graph:
        """The graph around all others: the model's own."""
        return list(scopes_of(self))[-1]

    def sees(self, value: Value) -> bool:
        """Whether its nodes can read `value`. In ONNX, a subgraph sees the values of the graphs around it."""
        return value.graph is self or (self._state.dialect.names_values and value.graph in scopes_of(self))

    def dump_to_file(self, format: DumpFormat = DumpFormat.kReadable, suffix: str = "") -> Path:
        """Write a dump without weights, under GE's file name and in GE's dump folder. Returns its path."""
        _expect(format, DumpFormat, "a DumpFormat")
        return protocols.services().dump(self, format, suffix)

    def __str__(self) -> str:
        return protocols.services().render(self)

    def _repr_html_(self) -> str:
        return protocols.services().html(self)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {self.dialect}, {len(self._nodes)} nodes>"

    # GE's calls, which may leave the graph half-wired

    def add_node(self, op: Operator | str, /, name: str | None = None, **attrs: Any) -> Node:
        """Append an unconnected node. `outputs=` gives the count, for an operator where it varies."""
        return GraphBuilder(self).build(self._operator(op), None, {**attrs, "name": name})[0]

    def remove_node(self, node: Node) -> None:
        """Remove a node with its subgraphs. Cuts its edges and relinks nothing."""
        check_own(self, node)
        surgery.drop(node, by_removal=True)

    def add_data_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        """Connect an output to a free input. Checks neither types nor cycles, and copies no desc."""
        check_own(self, dst_node)
        _expect(src_node, Node, "a Node")
        _expect(dst_port_index, int, "a port index")
        check_port(src_node, src_port_index, len(src_node._outputs), "output")
        value = src_node._outputs[src_port_index]
        check_visible(dst_node.graph, value)
        port = InPort(dst_node, dst_port_index)
        exists = 0 <= port.index < len(dst_node._inputs)
        can_be_added = 0 <= port.index < MAX_PORTS and self._state.dialect.input_name(dst_node, port.index) is not None
        if not exists and not can_be_added:
            raise EditError(f"{dst_node.label} has no input {port.index}")
        if port.is_connected:
            raise EditError(f"{port} already reads {port.value.name!r}; remove that edge first")
        surgery.rewire([(dst_node, port.index)], value)

    def add_control_edge(self, src_node: Node, dst_node: Node) -> None:
        """Make `dst_node` run after `src_node`. ONNX cannot store such an edge."""
        check_own(self, src_node)
        check_own(self, dst_node)
        if src_node.graph is not dst_node.graph:
            raise EditError(f"a control edge cannot join two graphs: {src_node.label}, {dst_node.label}")
        if src_node not in dst_node._before:
            edits.set_control(src_node, dst_node, True)

    def remove_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        """Remove a data edge, or with -1 as the destination's port, a control edge."""
        check_own(self, dst_node)
        _expect(src_node, Node, "a Node")
        _expect(dst_port_index, int, "a port index")
        if src_port_index != -1 or dst_port_index != -1:
            check_port(src_node, src_port_index, len(src_node._outputs), "output")
        if dst_port_index == -1:
            if src_node not in dst_node._before:
                raise EditError(f"there is no control edge from {src_node.label} to {dst_node.label}")
            edits.set_control(src_node, dst_node, False)
        elif (dst_node, dst_port_index) in src_node._outputs[src_port_index]._uses:
            edits.set_input(dst_node, dst_port_index, None)
        else:
            port = InPort(dst_node, dst_port_index)
            raise EditError(f"there is no edge from output {src_port_index} of {src_node.label} to {port}")

    def set_inputs(self, inputs: Iterable[Node | Value]) -> Self:
        """Make these Data nodes the inputs, in this order. Other Data nodes are removed."""
        nodes = [item.producer if isinstance(item, Value) else item for item in inputs]
        with self.transaction():
            for index, node in enumerate(nodes):
                node = check_own(self, node)
                if node._role is not Role.INPUT or node.graph is not self or node in nodes[:index]:
                    raise EditError(f"{node.label} is not a Data node of {self.name!r}, or is listed twice")
                if node.attrs.get("index") != index:
                    node.attrs["index"] = index
            for node in input_nodes_of(self):
                if node not in nodes:
                    self.remove_node(node)
        return self

    def set_outputs(self, outputs: Iterable[Node | Value | tuple[Node, int]]) -> Self:
        """Make these the outputs, in this order. A node stands for all its outputs."""
        values: list[Value] = []
        for item in outputs:
            if isinstance(item, tuple):
                node = check_own(self, item[0])
                check_port(node, item[1], len(node._outputs), "output")
                item = node._outputs[item[1]]
            values += [item] if isinstance(item, Value) else check_own(self, item)._outputs
        for value in values:
            check_visible(self, value)
        with self.transaction():
            output = output_node_of(self) or self.add_node("NetOutput", "Node_Output")
            # An output that stays keeps its name and desc, wherever it moves.
            kept: dict[Value | None, list[int]] = {}
            for port, old in enumerate(output._inputs):
                kept.setdefault(old, []).append(port)
            ports = [kept[value].pop(0) if kept.get(value) else None for value in values]
            descs = {new: output._input_descs[old] for new, old in enumerate(ports) if old in output._input_descs}
            if self._state.dialect.names_values:
                names = (
                    v.name if old is None else self._output_names[old] for v, old in zip(values, ports, strict=True)
                )
                edits.set_output_names(self, tuple(names))
            edits.set_inputs(output, list(values))
            edits.set_input_descs(output, descs)
        return self

    # Edits that keep the graph whole

    def add_input(self, name: str, type: str | TensorDesc) -> Value:
        """Append an input, with a type such as `"float32[N,2]"`."""
        desc = TensorDesc.parse(type) if isinstance(type, str) else type
        with self.transaction():
            node = self.add_node("Data", name)
            node.update_output_desc(0, desc)
        return node._outputs[0]

    def add_const(self, value: Any, name: str | None = None) -> Value:
        """Append a Const. Python numbers and lists become float32 or int64."""
        return self.add_node(protocols.services().operator("Const"), name, value=value)._outputs[0]

    def new_subgraph(self, name: str) -> Graph:
        """An empty graph, to fill and then give to a node as an attribute. In ONNX it sees this one's values."""
        subgraph = Graph(name, _state=self._state)
        subgraph._outer = self
        return subgraph

    def insert(
        self, op: Operator | str, /, *, before: InPort | None = None, after: Value | None = None, **attrs: Any
    ) -> Node:
        """Put a one-input operator on the edge into a port, or between a value and all its readers."""
        if (before is None) == (after is None):
            raise ArgumentError("insert takes exactly one of before=port and after=value")
        if before is not None:
            _expect(before, InPort, "one of node.in_ports")
            near = check_own(self, before.node)
            value = before.value
            uses = [(before.node, before.index)]
        else:
            value = _expect(after, Value, "a Value")
            near = check_own(self, value.producer)
            uses = list(value._uses)
        with self.transaction():
            stem = near.name or (near._outputs[0] if near._outputs else value).name
            return surgery.insert(near.graph, self._operator(op), value, uses, stem, attrs)

    def bypass(self, node: Node) -> None:
        """Remove a node; its readers read its first input, and inherit its control edges."""
        check_own(self, node)
        with self.transaction():
            surgery.bypass(node)

    def replace_uses(self, old: Value, new: Value) -> None:
        """Have every reader of `old` read `new`, except the nodes that `new` is computed from."""
        _expect(old, Value, "a Value")
        live_producer(_expect(new, Value, "a Value"))
        if old.graph._state is not self._state or new.graph._state is not self._state:
            raise EditError(f"{old.name!r} and {new.name!r} must both belong to this model")
        if old is not new:
            with self.transaction():
                surgery.replace_uses(old, new)

    def reconnect(self, port: InPort, new: Value) -> None:
        """Have one port read `new`."""
        check_own(self, _expect(port, InPort, "one of node.in_ports").node)
        check_visible(port.node.graph, _expect(new, Value, "a Value"))
        with self.transaction():
            surgery.reconnect(port.node, port.index, port.value, new)

    def inline(self, subgraph: Graph, inputs: Sequence[Value] = ()) -> list[Value]:
        """Copy a graph's nodes into this one, reading `inputs` for its own. Returns the copies of its outputs.

        The graph of another model brings its weights and functions, and is rewritten for this opset, or refused.
        """
        from gerewrite.ir.copies import inline

        if len(inputs) != len(_expect(subgraph, Graph, "a Graph").inputs):
            raise EditError(f"subgraph {subgraph.name!r} has {len(subgraph.inputs)} inputs, not {len(inputs)}")
        for value in inputs:
            check_visible(self, _expect(value, Value, "a Value"))
        copy = inline if subgraph._state is self._state else protocols.services().inline_foreign
        with self.transaction():
            return copy(self._active_builder(), subgraph, inputs)

    def inline_call(self, node: Node) -> list[Value] | None:
        """Copy the body of the ONNX function that a node calls, with the node's operands and attributes.

        Returns the values that can replace the node's outputs, or None if it calls none of the model's functions.
        """
        if not getattr(self._state.dialect, "functions", None):
            return None
        with self.transaction():
            return protocols.services().inline_call(check_own(self, node).graph._active_builder(), node)

    def prune(self) -> int:
        """Remove the nodes that no output needs, and return their count. Inputs and stateful nodes stay."""
        with self.transaction():
            return surgery.prune(self)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo the block's edits if it raises. Transactions nest."""
        with self._state.journal:
            yield

    # Private

    def _onnx_values(self, name: str) -> list[Value]:
        """The values of that name anywhere in the model, and then the one that this graph returns under it."""
        found = self._state.value_names.holders(name)
        output = output_node_of(self)
        if output is not None:
            returned = zip(self._output_names, output._inputs, strict=False)
            found += [value for output_name, value in returned if output_name == name and value is not None]
        return found

    def _ge_values(self, name: str) -> list[Value]:
        """The first outputs of the nodes of that name, and then what it means as `node:k`."""
        holders = self._state.node_names.holders
        found = [node._outputs[0] for node in holders(name) if node._outputs]
        stem, _, port = name.rpartition(":")
        if port.isdecimal():
            found += [node._outputs[int(port)] for node in holders(stem) if int(port) < len(node._outputs)]
        return found

    def _active_builder(self) -> GraphBuilder:
        """That of the rule which is building in this graph, or else a new one."""
        builder = active_builder.get()
        return builder if isinstance(builder, GraphBuilder) and builder.graph is self else GraphBuilder(self)

    def _check_adoptable(self, subgraph: Graph, node: Node) -> None:
        if subgraph._outer is not self or subgraph.parent not in (None, node):
            raise EditError(f"subgraph {subgraph.name!r} must come from new_subgraph() of {self.name!r}, unused")

    def _operator(self, op: Operator | str) -> Operator:
        if isinstance(op, str):
            return Operator(op, self.dialect)
        checked: Operator = _expect(op, Operator, "an operator such as op.Abs")
        return checked

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder:
        """Keep a builder whose graph can read this graph's values; otherwise build here."""
        if proposed is None or (isinstance(proposed, GraphBuilder) and self not in scopes_of(proposed.graph)):
            return GraphBuilder(self)
        return proposed


def check_own(graph: Graph, node: Any) -> Node:
    """Refuse anything but a node of the graph or of its subgraphs."""
    checked: Node = _expect(node, Node, "a Node")
    require_present(checked)
    if checked.graph is not graph and graph not in scopes_of(checked.graph):
        raise EditError(f"{checked.label} belongs to graph {checked.graph.name!r}, not to {graph.name!r}")
    return checked


def _expect(argument: Any, kind: type, wanted: str) -> Any:
    if not isinstance(argument, kind):
        raise ArgumentError(f"expected {wanted}, not {argument!r:.80}")
    return argument
