"""The primitive edits, from which all others are made. Each is one entry in the journal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gerewrite.ir import events
from gerewrite.ir.internals import Role, attrs_of, require_present, subgraphs_in
from gerewrite.ir.shared_attrs import shareable

if TYPE_CHECKING:
    from gerewrite.ir.desc import TensorDesc
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.node import Node, Origin
    from gerewrite.ir.value import Value


def set_input(node: Node, port: int, value: Value | None) -> None:
    """Feed a port from `value`, or from nothing."""
    missing = port + 1 - len(node._inputs)
    if missing > 0:
        set_inputs(node, [*node._inputs, *[None] * missing])
    node._graph._state.journal.write(events.SetInput(node, port, node._inputs[port], value))


def set_inputs(node: Node, values: list[Value | None]) -> None:
    """Replace all of a node's ports."""
    node._graph._state.journal.write(events.SetInputs(node, node._inputs, values))


def set_present(node: Node, present: bool) -> None:
    """Put a node, with its input edges and subgraphs, into its graph, or take it out."""
    node._graph._state.journal.write(events.SetPresent(node, not present, present))


def set_control(src: Node, dst: Node, present: bool, *, by_removal: bool = False) -> None:
    """Add or remove a control edge. `by_removal` says that it went only because one end did."""
    state = dst._graph._state
    stamp = state.tick() if present else None
    state.journal.write(events.SetControl(src, dst, stamp, by_removal=by_removal))


def set_attrs(node: Node, attrs: dict[str, Any]) -> None:
    """Replace a node's attributes with `attrs`, which must not change afterwards."""
    require_present(node)
    for subgraph in subgraphs_in(node, attrs):
        node._graph._check_adoptable(subgraph, node)
    node._graph._state.journal.write(events.SetAttrs(node, attrs_of(node), attrs))


def rename_operator(node: Node, type: str) -> None:
    """Follow the renaming of the function or custom operator that a node calls."""
    node._graph._state.journal.write(events.SetType(node, node._type, type))


def set_desc(value: Value, desc: TensorDesc | None) -> None:
    """Replace the desc of an output."""
    value._graph._state.journal.write(events.SetDesc(value, value._desc, desc))


def set_input_descs(node: Node, descs: Mapping[int, TensorDesc]) -> None:
    """Replace the descs of a node's inputs."""
    node._graph._state.journal.write(events.SetInputDescs(node, node._input_descs, dict(descs)))


def update_desc(value: Value, desc: TensorDesc) -> None:
    """Make an output's desc say what is known already, so that no facts are dropped."""
    value._graph._state.journal.write(events.UpdateDesc(value, value._desc, desc))


def update_input_descs(node: Node, descs: dict[int, TensorDesc]) -> None:
    """The same for the descs of a node's inputs."""
    node._graph._state.journal.write(events.UpdateInputDescs(node, node._input_descs, descs))


def set_node_name(node: Node, name: str) -> None:
    """Rename a node."""
    node._graph._state.journal.write(events.RenameNode(node, node._name, name))


def set_value_name(value: Value, name: str) -> None:
    """Rename a value, in a dialect that names values."""
    value._graph._state.journal.write(events.RenameValue(value, value._name, name))


def set_output_names(graph: Graph, names: tuple[str, ...]) -> None:
    """Rename the outputs of an ONNX graph."""
    graph._state.journal.write(events.RenameOutputs(graph, graph._output_names, names))


def set_graph_attrs(graph: Graph, attrs: dict[str, Any]) -> None:
    """Replace the attributes that passes have set on a GE graph."""
    graph._state.journal.write(events.SetField(graph, "_attrs", attrs))


def set_stream(node: Node, stream: int) -> None:
    """Put a node on a stream."""
    node._graph._state.journal.write(events.SetField(node, "_stream", stream))


def set_origin(node: Node, origin: Origin) -> None:
    """Record what a node replaces."""
    node._graph._state.journal.write(events.SetField(node, "_origin", origin))


# The functions below finish a node that the running edit has just added. An undo takes the whole
# node away, so they need no entries of their own.


def label_new_node(node: Node, origin: Origin, scope: Mapping[str, Any] | None = None) -> None:
    """Give a new node its origin, and an operator the attributes of the scope that it is in."""
    node._origin = origin
    if scope and node._role is Role.OP:
        add_attrs_to_new_node(node, scope)


def add_attrs_to_new_node(node: Node, attrs: Mapping[str, Any]) -> None:
    """Give a new node attributes that it lacks, and that change nothing of what it computes."""
    if attrs:
        node._attrs = shareable({**attrs, **attrs_of(node)})
        node._form = None


def define_new_node(node: Node, definition: Any) -> None:
    """Make a new node an instance of a custom operator."""
    node._definition = definition


def describe_new_value(new: Value, old: Value) -> None:
    """Have a new value stated in the file as the one that it replaces was."""
    new._desc = old._desc
    if old._desc is not None and new._producer is not None:
        new._producer._is_tiled = new._producer._form = None
    new._source = old._source
