"""A node: one operator, with its ports, attributes, control edges and subgraphs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from gerewrite.errors import ArgumentError, EditError, printable
from gerewrite.ir import edits
from gerewrite.ir.attrs import Attrs, plain
from gerewrite.ir.desc import PLAIN_FORMATS, TensorDesc
from gerewrite.ir.fields import public_field
from gerewrite.ir.internals import Role, check_port, desc_of, require_present
from gerewrite.ir.shared_attrs import EMPTY
from gerewrite.ir.traits import Trait

if TYPE_CHECKING:
    from gerewrite.ir.fields import Field
    from gerewrite.ir.forms import Form
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.operator import Operator
    from gerewrite.ir.value import Value

_REPLACE_IT = "build a node of the other operator, and call graph.replace_uses(old, new)"


class Application(NamedTuple):
    """What `Node.portable` returns. `op(*inputs, **attrs)` computes what the node does."""

    op: Operator
    inputs: list[Any]
    attrs: dict[str, Any]


class Origin(NamedTuple):
    """Where a node that a rule built came from: the rules, and the file's nodes that they replaced."""

    passes: tuple[str, ...]
    names: tuple[str, ...]
    types: tuple[str, ...]


@dataclass(frozen=True)
class InPort:
    """One data input of a node."""

    node: Node
    index: int

    @property
    def value(self) -> Value:
        """What the port reads. Raises `EditError` if it is unconnected."""
        if not self.is_connected:
            raise EditError(f"{self} is not connected")
        return self.node._inputs[self.index]  # type: ignore[return-value]

    @property
    def is_connected(self) -> bool:
        """Whether an edge ends here."""
        node = self.node
        return node._present and self.index < len(node._inputs) and node._inputs[self.index] is not None

    @property
    def name(self) -> str:
        """The operator's name for the port, or "" if that is unknown."""
        return self.node.graph._state.dialect.input_name(self.node, self.index) or ""

    def __str__(self) -> str:
        name = f" ({self.name})" if self.name else ""
        return f"input {self.index}{name} of {self.node.label}"


class Node:
    """An operator in a graph, under its dialect's own type name. Graphs make nodes; users do not."""

    __slots__ = (
        "_graph", "_type", "_domain", "_name", "_role", "_implicit", "_present", "_order",
        "_inputs", "_outputs", "_input_descs", "_before", "_after", "_subgraphs",
        "_attrs", "_stored_attrs", "_source", "_dirty", "_stream", "_fault", "_origin", "_definition", "_overload",
        "_is_tiled", "_input_tuple", "_form",
    )  # fmt: skip

    graph: Field[Graph] = public_field("_graph", "The graph that it is in.")
    type: Field[str] = public_field("_type", "Its operator's name in the dialect.", _REPLACE_IT)
    domain: Field[str] = public_field("_domain", 'The domain of its operator; "" for the default one.', _REPLACE_IT)
    overload: Field[str] = public_field(
        "_overload", "Which of the ONNX functions of its type it calls, where a model has several.", _REPLACE_IT
    )
    outputs: Field[tuple[Value, ...]] = public_field("_outputs", "One value per output port.")
    subgraphs: Field[tuple[Graph, ...]] = public_field("_subgraphs", "The graphs that this node runs.")
    is_operator: Field[bool] = public_field(
        "_role.is_operator", "Whether it computes something: it is no input, no constant, and not the NetOutput."
    )
    is_input: Field[bool] = public_field(
        "_role.is_input", "Whether it is a Data node, which makes one of the graph's inputs."
    )
    is_const: Field[bool] = public_field("_role.is_const", "Whether it is a Const, as an ONNX initializer is too.")
    is_output: Field[bool] = public_field(
        "_role.is_output", "Whether this is the NetOutput, whose inputs are the graph's outputs."
    )

    def __init__(self, graph: Graph, type: str, name: str, order: int, source: Any = None, domain: str = "") -> None:
        self._graph = graph
        self._type = type
        self._domain = domain
        self._overload = ""
        self._name = name
        self._role = Role.OP
        self._implicit = False
        self._present = False
        self._order = order
        self._inputs: list[Value | None] = []
        # What `inputs` has returned, until a port changes.
        self._input_tuple: tuple[Value | None, ...] | None = None
        self._outputs: tuple[Value, ...] = ()
        self._input_descs: dict[int, TensorDesc] = EMPTY
        self._before: dict[Node, int] = EMPTY
        self._after: dict[Node, int] = EMPTY
        self._subgraphs: tuple[Graph, ...] = ()
        self._attrs: dict[str, Any] | None = None
        self._stored_attrs: dict[str, Any] = EMPTY
        self._source = source
        self._dirty = source is None
        self._stream: int | None = None
        self._fault: str | None = None
        self._origin: Origin | None = None
        self._definition: Any = None
        # What `has_device_format` has found, until a desc changes.
        self._is_tiled: bool | None = None
        # What `form_of` has found, until the node or the type of an operand changes.
        self._form: Form | None = None

    @property
    def name(self) -> str:
        """May be empty in ONNX, where an input or an initializer goes by its value's name."""
        return self._outputs[0]._name if self._implicit and self._outputs else self._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise ArgumentError(f"a node's name is a str, not {name!r}")
        require_present(self)
        if self._implicit and self._outputs:
            self._outputs[0].name = name
        else:
            edits.set_node_name(self, name)

    @property
    def label(self) -> str:
        """The node as messages name it."""
        if self.name:
            return f"{self._type} {self.name!r}"
        if not self._outputs:
            return printable(self._type)
        return f"the {self._type} that makes {self._outputs[0].name!r}"

    @property
    def is_removed(self) -> bool:
        """Whether it has left the graph, as a node in a snapshot may have."""
        return not self._present

    @property
    def origin(self) -> Origin | None:
        """The rules that built it and the nodes that it replaced; None for a node of the original model."""
        return self._origin or self._graph._state.dialect.stored_origin(self)

    @property
    def attrs(self) -> Attrs:
        """A live mapping; assigning or deleting an item is an edit."""
        return Attrs(self)

    @property
    def inputs(self) -> tuple[Value | None, ...]:
        """One entry per port, None where it is unconnected, as all ports of a removed node are."""
        if not self._present:
            return (None,) * len(self._inputs)
        if self._input_tuple is None:
            self._input_tuple = tuple(self._inputs)
        return self._input_tuple

    @property
    def in_ports(self) -> list[InPort]:
        """The connected data inputs."""
        return [InPort(self, index) for index, value in enumerate(self.inputs) if value is not None]

    def is_a(self, op: Operator) -> bool:
        """Whether the node is an instance of `op`, as `Graph.find` sees it."""
        dialect = self._graph._state.dialect
        return self._type in dialect.native_types(op) and dialect.view(self, op) is not None

    def portable(self, op: Operator | None = None) -> Application | None:
        """The node as a call of `op`, or of whichever portable operator it is, with every attribute filled in."""
        dialect = self._graph._state.dialect
        if op is None:
            recognized = dialect.recognize(self)
        else:
            call = dialect.view(self, op)
            recognized = None if call is None else (op, call)
        if recognized is None:
            return None
        op, call = recognized
        return Application(op, list(call.inputs), plain(call.attrs))

    @property
    def traits(self) -> Trait:
        """The traits of the operator that it is. An unknown operator has none."""
        return self._graph._state.dialect.traits(self)

    @property
    def is_stateful(self) -> bool:
        """Whether running it may matter beyond its outputs, or give others each time. An unknown operator may."""
        is_stateful = self._graph._state.dialect.is_stateful
        if not self._subgraphs:
            return is_stateful(self)
        inner = (member for subgraph in self._subgraphs for member in subgraph.get_all_nodes())
        return any(map(is_stateful, (self, *inner)))

    @property
    def has_device_format(self) -> bool:
        """Whether a port is laid out for the device, as in NC1HWC0, so that its shape is not the tensor's own."""
        # The guards of most rules ask, also of a node's neighbours, which may have thousands of ports.
        if self._is_tiled is None:
            self._is_tiled = False
            for desc in (*self._input_descs.values(), *map(desc_of, self._outputs)):
                if desc is not None and desc.format not in PLAIN_FORMATS:
                    self._is_tiled = True
        return self._is_tiled

    def get_in_control_nodes(self) -> list[Node]:
        """The nodes that a control edge makes run before this one."""
        return sorted(self._before, key=self._before.__getitem__)

    def get_out_control_nodes(self) -> list[Node]:
        """The nodes that a control edge makes run after this one."""
        return sorted(self._after, key=self._after.__getitem__)

    def get_input_desc(self, index: int) -> TensorDesc:
        """A copy of the port's own desc; if it has none, of its producer's."""
        check_port(self, index, len(self._inputs), "input")
        if index in self._input_descs:
            return self._input_descs[index].replace()
        value = self._inputs[index]
        if value is None or value.producer is None:
            return TensorDesc()
        return value.producer.get_output_desc(value.index)

    def update_input_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        """Store a copy of `tensor_desc` on the port. The producer's desc does not change."""
        check_port(self, index, len(self._inputs), "input")
        edits.set_input_descs(self, {**self._input_descs, index: self._accept(tensor_desc)})

    def get_output_desc(self, index: int) -> TensorDesc:
        """A copy of the output's desc, with what inference adds to it."""
        check_port(self, index, len(self._outputs), "output")
        value = self._outputs[index]
        return (value._desc or TensorDesc()).replace(dtype=value.dtype, shape=value.shape, format=value.format)

    def update_output_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        """Store a copy of `tensor_desc` on the output."""
        check_port(self, index, len(self._outputs), "output")
        edits.set_desc(self._outputs[index], self._accept(tensor_desc))

    def __repr__(self) -> str:
        return f"<Node {self.label}>"

    def _accept(self, desc: TensorDesc) -> TensorDesc:
        require_present(self)
        if not isinstance(desc, TensorDesc):
            raise ArgumentError(f"expected a TensorDesc, not {desc!r}")
        return desc.replace()
