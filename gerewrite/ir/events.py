"""The kinds of edit that the journal records. Each keeps use lists, indexes and the type state in step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from gerewrite.ir import order
from gerewrite.ir.internals import Role, attrs_of, graphs_in, subgraphs_in
from gerewrite.ir.journal import Edit
from gerewrite.ir.type_state import invalidate

if TYPE_CHECKING:
    from gerewrite.ir.desc import TensorDesc
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.node import Node
    from gerewrite.ir.value import Value

# A reader and its port, with the value that it reads before and after.
Move: TypeAlias = "tuple[Node, int, Value, Value]"


class SetInput(Edit["Node", "Value | None"]):
    """One port reads another value, or none."""

    __slots__ = ("port",)

    def __init__(self, node: Node, port: int, old: Value | None, new: Value | None) -> None:
        super().__init__(node, old, new)
        self.port = port

    def store(self, value: Value | None) -> None:
        _set_input(self.subject, self.port, value)


class SetInputs(Edit["Node", "list[Value | None]"]):
    """All of a node's ports are replaced."""

    __slots__ = ()

    def store(self, value: list[Value | None]) -> None:
        node = self.subject
        _note_rewiring(node)
        _unlink(node)
        # A node without inputs may be stored anywhere, so one that gains some may be out of order.
        if node._outputs and not node._inputs:
            node._graph._state.is_sorted = False
        node._inputs = value
        link(node)
        invalidate(node)


class SetPresent(Edit["Node", bool]):
    """A node, with its input edges and subgraphs, comes into its graph or leaves it."""

    __slots__ = ()

    def store(self, value: bool) -> None:
        _set_present(self.subject, value)


class Replace(Edit["Node", bool]):
    """One rewrite at the subject: readers move to other values, nodes leave, and new values take over their names.

    What is useless shows only once the readers have moved. So `remove` and `rename` add to the edit, which must still
    be the journal's last.
    """

    __slots__ = ("_moves", "_removed", "_renames")

    def __init__(self, root: Node, moves: Sequence[Move]) -> None:
        super().__init__(root, False, True)
        self._moves = moves
        self._removed: tuple[Node, ...] = ()
        self._renames: list[tuple[Value, str, str]] = []

    def remove(self, nodes: Collection[Node]) -> None:
        """Take out nodes that nothing else reads, each after those of them that read it."""
        self._removed += tuple(nodes)
        for node in nodes:
            _set_present(node, False)

    def rename(self, value: Value, name: str) -> None:
        """Give a new value the name of one that has been removed."""
        self._renames.append((value, value._name, name))
        _rename_value(value, name)

    def store(self, value: bool) -> None:
        if not value:
            for part in reversed(self.parts()):
                part.store(part.old)
            return
        for reader, port, _, new in self._moves:
            _set_input(reader, port, new)
        for node in self._removed:
            _set_present(node, False)
        for renamed, _, name in self._renames:
            _rename_value(renamed, name)

    def parts(self) -> Sequence[Edit[Any, Any]]:
        parts: list[Edit[Any, Any]] = [SetInput(*move) for move in self._moves]
        parts += [SetPresent(node, True, False) for node in self._removed]
        parts += [RenameValue(*rename) for rename in self._renames]
        for part in parts:
            part.site = self.site
        return parts


class SetControl(Edit["Node", "int | None"]):
    """The control edge from `src` to the subject comes or goes. The stored number orders a node's edges."""

    __slots__ = ("src", "by_removal")

    def __init__(self, src: Node, dst: Node, stamp: int | None, *, by_removal: bool = False) -> None:
        super().__init__(dst, dst._before.get(src), stamp)
        self.src = src
        # Whether the edge goes only because one of its ends does.
        self.by_removal = by_removal

    def store(self, value: int | None) -> None:
        src = self.src
        dst = self.subject
        state = dst._graph._state
        dst._dirty = True
        if src in dst._before:
            state.control_edges -= 1
            del dst._before[src]
            del src._after[dst]
        if value is None:
            return
        # Nodes without control edges share one read-only dict.
        dst._before = dst._before or {}
        src._after = src._after or {}
        dst._before[src] = value
        src._after[dst] = value
        state.control_edges += 1
        state.is_sorted = False


class SetAttrs(Edit["Node", dict[str, Any]]):
    """A node's attributes are replaced, and with them its subgraphs."""

    __slots__ = ()

    def store(self, value: dict[str, Any]) -> None:
        node = self.subject
        state = node._graph._state
        state.types.pending.attrs.setdefault(node, attrs_of(node))
        node._attrs = value
        _note_change(node)
        subgraphs = subgraphs_in(node, value)
        for subgraph in node._subgraphs:
            if subgraph not in subgraphs:
                _set_subgraph_present(subgraph, node, False)
        for subgraph in subgraphs:
            if subgraph not in node._subgraphs:
                _set_subgraph_present(subgraph, node, True)
        if subgraphs:
            state.is_sorted = False
        node._subgraphs = subgraphs
        invalidate(node)


class SetType(Edit["Node", str]):
    """A node's operator gets another name, and means what it did. Types are therefore left as they are."""

    __slots__ = ()

    def store(self, value: str) -> None:
        node = self.subject
        by_type = node._graph._by_type
        del by_type[node._type][node]
        by_type.setdefault(value, {})[node] = None
        node._type = value
        _note_change(node)


class SetDesc(Edit["Value", "TensorDesc | None"]):
    """An output is given a desc, which inference then has to follow."""

    __slots__ = ()

    def store(self, value: TensorDesc | None) -> None:
        output = self.subject
        output._graph._state.types.pending.descs.setdefault(output, output._desc)
        output._desc = value
        if output._producer is not None:
            _note_change(output._producer)
            invalidate(output._producer)


class SetInputDescs(Edit["Node", "dict[int, TensorDesc]"]):
    """The same for a node's inputs."""

    __slots__ = ()

    def store(self, value: dict[int, TensorDesc]) -> None:
        node = self.subject
        node._graph._state.types.pending.input_descs.setdefault(node, node._input_descs)
        node._input_descs = value
        _note_change(node)
        invalidate(node)


class UpdateDesc(Edit["Value", "TensorDesc | None"]):
    """An output's desc comes to say what is known already, so no facts are dropped."""

    __slots__ = ()

    def store(self, value: TensorDesc | None) -> None:
        output = self.subject
        output._desc = value
        if output._producer is not None:
            _note_change(output._producer)


class UpdateInputDescs(Edit["Node", "dict[int, TensorDesc]"]):
    """The same for a node's inputs."""

    __slots__ = ()

    def store(self, value: dict[int, TensorDesc]) -> None:
        self.subject._input_descs = value
        _note_change(self.subject)


class RenameNode(Edit["Node", str]):
    """A node gets another name."""

    __slots__ = ()

    def store(self, value: str) -> None:
        node = self.subject
        names = node._graph._state.node_names
        names.discard(node._name, node)
        node._name = value
        names.add(value, node)
        node._dirty = True
        node._form = None


class RenameValue(Edit["Value", str]):
    """A value gets another name, in a dialect that names values."""

    __slots__ = ()

    def store(self, value: str) -> None:
        _rename_value(self.subject, value)


class RenameOutputs(Edit["Graph", tuple[str, ...]]):
    """The outputs of an ONNX graph get other names."""

    __slots__ = ()

    def store(self, value: tuple[str, ...]) -> None:
        self.subject._output_names = value


class SetField(Edit["Node | Graph", Any]):
    """A field that no index and no type depends on, such as a node's stream, gets another value."""

    __slots__ = ("field",)

    def __init__(self, subject: Node | Graph, field: str, new: Any) -> None:
        super().__init__(subject, getattr(subject, field), new)
        self.field = field

    def store(self, value: Any) -> None:
        setattr(self.subject, self.field, value)


def _set_input(node: Node, port: int, value: Value | None) -> None:
    inputs, form = node._inputs, node._form
    previous = inputs[port]
    _note_rewiring(node)
    inputs[port] = value
    if previous is not None:
        _remove_use(previous, node, port)
    if value is not None:
        _add_use(value, node, port)
    if not _interchangeable(previous, value):
        invalidate(node)
    elif form is not None and previous not in inputs and inputs.count(value) == 1:
        # A form also tells which ports read one value.
        node._form = form


def _set_present(node: Node, present: bool) -> None:
    if present:
        _enter(node)
        invalidate(node)
    else:
        _leave(node)
    for subgraph in node._subgraphs:
        _set_subgraph_present(subgraph, node, present)
    if not node._outputs and node._graph._parent is not None:
        invalidate(node)


def _rename_value(value: Value, name: str) -> None:
    names = value._graph._state.value_names
    names.discard(value._name, value)
    value._name = name
    names.add(name, value)
    if value._producer is not None:
        value._producer._dirty = True
    for reader, _ in value._uses:
        reader._dirty = True


def _enter(node: Node) -> None:
    """List a node in every index."""
    graph = node._graph
    state = graph._state
    node._present = True
    graph._nodes[node] = None
    graph._sorted = None
    graph._by_type.setdefault(node._type, {})[node] = None
    if node._name:
        state.node_names.add(node._name, node)
    for value in node._outputs:
        if value._name:
            state.value_names.add(value._name, value)
    link(node)
    state.types.pending.added[node] = None
    if state._unexamined is not None:
        state._unexamined[node] = None


def _leave(node: Node) -> None:
    graph = node._graph
    node._present = False
    node._form = None
    del graph._nodes[node]
    graph._sorted = None
    del graph._by_type[node._type][node]
    _unlist_names(node)
    _unlink(node)


def _unlist_names(node: Node) -> None:
    state = node._graph._state
    state.node_names.discard(node._name, node)
    for value in node._outputs:
        state.value_names.discard(value._name, value)


def link(node: Node) -> None:
    """Enter a node among the uses of its inputs."""
    for port, value in enumerate(node._inputs):
        if value is not None:
            _add_use(value, node, port)


def _unlink(node: Node) -> None:
    for port, value in enumerate(node._inputs):
        if value is not None:
            _remove_use(value, node, port)


def _add_use(value: Value, node: Node, port: int) -> None:
    if node._role.is_output and (node, port) not in value._uses:
        value._returns += 1
    value._uses[node, port] = None
    # The new edge may run against the stored order. One from a node that needs nothing never counts.
    src = value._producer
    if src is None or (src._order < node._order and src._graph is node._graph):
        return
    state = node._graph._state
    if state.is_sorted and (src._inputs or src._before or src._subgraphs):
        owner = order.enclosing(node, src._graph)
        state.is_sorted = owner is not None and src._order < owner._order


def _remove_use(value: Value, node: Node, port: int) -> None:
    if node._role.is_output and (node, port) in value._uses:
        value._returns -= 1
    value._uses.pop((node, port), None)


def _note_change(node: Node) -> None:
    """A node's attributes or descs have changed, so what was worked out from them no longer holds."""
    node._dirty = True
    node._is_tiled = node._form = None
    if (unexamined := node._graph._state._unexamined) is not None:
        unexamined[node] = None


def _note_rewiring(node: Node) -> None:
    node._input_tuple = node._form = None
    node._dirty = True
    pending = node._graph._state.types.pending
    if node not in pending.inputs:
        pending.inputs[node] = tuple(node._inputs)


def _interchangeable(old: Value | None, new: Value | None) -> bool:
    """Whether inference cannot tell the two values apart."""
    if old is None or new is None or old._facts is None or new._facts is None:
        return False
    if old._producer is None or new._producer is None or old._producer._role is not new._producer._role:
        return False
    return old._producer._role is not Role.CONST and (old._facts is new._facts or old._facts.same(new._facts))


def _set_subgraph_present(subgraph: Graph, parent: Node, present: bool) -> None:
    """Hook a subgraph's nodes into the model's names and use lists, or unhook them."""
    state = parent._graph._state
    state.has_subgraphs = True
    subgraph._parent = parent if present else None
    subgraph._outer = parent._graph
    for graph in graphs_in(subgraph):
        graph._state = state
        for node in graph._nodes:
            node._present = present
            node._form = None
            _unlist_names(node)
            if present:
                _enter(node)
            else:
                _unlink(node)
