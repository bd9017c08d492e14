"""A value: one output of one node, with the ports that read it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gerewrite.errors import ArgumentError, EditError
from gerewrite.ir import edits, protocols
from gerewrite.ir.desc import Array, DType, Facts, TensorDesc
from gerewrite.ir.dims import Dim, Shape
from gerewrite.ir.fields import public_field
from gerewrite.ir.internals import Role, attrs_of, facts_of, live_producer, tensor_of
from gerewrite.ir.node import InPort, Node
from gerewrite.ir.operator import Operand
from gerewrite.ir.tensor import Tensor

if TYPE_CHECKING:
    from gerewrite.ir.fields import Field
    from gerewrite.ir.graph import Graph

DETACHED_ORDER = -1


class Value(Operand):
    """A tensor in a graph. `dtype` and `shape` are inferred on demand, and follow edits.

    `producer` is None only for a name that a broken file reads and never defines.
    """

    __slots__ = (
        "_graph", "_producer", "_index", "_name", "_uses", "_returns", "_desc", "_facts", "_recorded", "_source",
    )  # fmt: skip

    graph: Field[Graph] = public_field("_graph", "The graph that it is in.")
    producer: Field[Node | None] = public_field(
        "_producer", "The node that makes it.", "to have its readers read another value, call graph.replace_uses"
    )
    index: Field[int] = public_field("_index", "Which of its producer's outputs it is.")

    def __init__(self, graph: Graph, producer: Node | None, index: int, name: str = "") -> None:
        self._graph = graph
        self._producer = producer
        self._index = index
        self._name = name
        self._uses: dict[tuple[Node, int], None] = {}
        # How many of those are outputs of a graph.
        self._returns = 0
        self._desc: TensorDesc | None = None
        self._facts: Facts | None = None
        self._recorded: Facts | None = None
        self._source: Any = None

    @property
    def name(self) -> str:
        """In GE, the producer's name, with `:k` after it for an output other than the first."""
        if self._producer is None or self._graph._state.dialect.names_values:
            return self._name
        return f"{self._producer._name}:{self._index}" if self._index else self._producer._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a value's name is a non-empty str, not {name!r}")
        producer = live_producer(self)
        graph = self._graph
        if not graph._state.dialect.names_values:
            if self._index:
                raise EditError(f"GE names nodes, not values; rename {producer.label} instead")
            producer.name = name
            return
        for user, port in list(self._uses):
            names = user.graph._output_names
            if user.is_output and names[port] == self._name:
                edits.set_output_names(user.graph, (*names[:port], name, *names[port + 1 :]))
        edits.set_value_name(self, name)

    @property
    def uses(self) -> list[InPort]:
        """The ports that read this value, in stored order. Those in subgraphs are among them."""
        return [InPort(*use) for use in sorted(self._uses, key=lambda use: (use[0]._order, use[1]))]

    @property
    def is_read(self) -> bool:
        """Whether it has any use. Unlike `uses`, this takes no longer for a value with thousands."""
        return bool(self._uses)

    @property
    def is_const(self) -> bool:
        """Whether a Const produces it. Reads no weights."""
        return self._producer is not None and self._producer._role is Role.CONST

    @property
    def is_output(self) -> bool:
        """Whether a graph returns it."""
        return self._returns > 0

    @property
    def const(self) -> Array | None:
        """A Const's elements, read-only. None for other values, and in a dump without weights."""
        tensor = tensor_of(self)
        return None if tensor is None else tensor.array()

    @const.setter
    def const(self, array: Any) -> None:
        producer = live_producer(self)
        if not self.is_const:
            raise EditError(
                f"{self.name!r} is not a constant; to make it one, "
                "call graph.replace_uses(value, graph.add_const(array))"
            )
        tensor = Tensor.of(array, None if isinstance(array, np.ndarray) else self.dtype)
        # ONNX's Constant has several attributes for its value, of which only one may be set.
        attrs = {k: v for k, v in attrs_of(producer).items() if not k.startswith(("value_", "sparse_value"))}
        edits.set_attrs(producer, {**attrs, "value": tensor})

    @property
    def dtype(self) -> DType | None:
        """NumPy's dtype, or None if unknown."""
        return (self._facts or facts_of(self)).dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self._describe(dtype=dtype)

    @property
    def shape(self) -> Shape | None:
        """A tuple of ints and symbols, or None if even the rank is unknown."""
        if (asked := self._graph._state.types.inference_context.asked) is not None:
            asked[self] = True
        return (self._facts or facts_of(self)).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._describe(shape=shape)

    @property
    def rank(self) -> int | None:
        """The number of dims, or None if unknown."""
        if (asked := self._graph._state.types.inference_context.asked) is not None:
            asked.setdefault(self, False)
        shape = (self._facts or facts_of(self)).shape
        return None if shape is None else len(shape)

    @property
    def elements(self) -> tuple[Dim | None, ...] | None:
        """The flat elements of a small integer or bool tensor, such as a shape, as far as they can be inferred."""
        elements = (self._facts or facts_of(self)).data
        if elements is not None and (asked := self._graph._state.types.inference_context.asked) is not None:
            asked[self] = True
        return elements

    @property
    def format(self) -> str | None:
        """GE's layout, such as `NCHW`. None in ONNX."""
        return (self._facts or facts_of(self)).format

    @format.setter
    def format(self, format: str | None) -> None:
        self._describe(format=format)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {facts_of(self)}>"

    def _describe(self, **changes: Any) -> None:
        live_producer(self)
        edits.set_desc(self, (self._desc or TensorDesc()).replace(**changes))

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder | None:
        is_building_here = getattr(proposed, "graph", None) is self._graph
        return proposed if is_building_here else self._graph._builder(proposed)


def detached_const(graph: Graph, array: Any, dtype: DType | None = None) -> Value:
    """A constant that is in no graph: an attribute, seen as the input that other opsets make of it.

    Building on it adds a real Const.
    """
    node = Node(graph, "Const", "", DETACHED_ORDER)
    node._role = Role.CONST
    tensor = Tensor.of(array, dtype)
    node._attrs = {"value": tensor}
    value = Value(graph, node, 0)
    value._facts = tensor.facts()
    node._outputs = (value,)
    return value


def is_detached(value: Value) -> bool:
    """Whether `detached_const` made it."""
    return value._producer is not None and value._producer._order == DETACHED_ORDER
