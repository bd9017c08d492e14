"""A value: one output of one node, with the ports that read it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gerewrite.errors import ArgumentError, EditError
from gerewrite.ir import edits, protocols
from gerewrite.ir.desc import Array, DType, Facts, TensorDesc
from gerewrite.ir.dims import Dim, Shape
from gerewrite.ir.node import InPort, Node, Role
from gerewrite.ir.operator import Operand
from gerewrite.ir.tensor import Tensor

if TYPE_CHECKING:
    from gerewrite.ir.graph import Graph

PHANTOM_ORDER = -1


class Value(Operand):
    """A tensor in a graph. `dtype` and `shape` are inferred on demand, and follow edits.

    `producer` is None only for a name that a broken file reads and never defines.
    """

    __slots__ = ("graph", "producer", "index", "_name", "_uses", "_desc", "_facts", "_settled", "_source")

    def __init__(self, graph: Graph, producer: Node | None, index: int, name: str = "") -> None:
        self.graph = graph
        self.producer = producer
        self.index = index
        self._name = name
        self._uses: dict[tuple[Node, int], None] = {}
        # What the file or a pass states.
        self._desc: TensorDesc | None = None
        # What holds now (None until computed), and what held when descs were last up to date.
        self._facts: Facts | None = None
        self._settled: Facts | None = None
        # The file's own record of this value, if it has one.
        self._source: Any = None

    @property
    def name(self) -> str:
        """In GE, the producer's name, with `:k` after it for an output other than the first."""
        if self.producer is None or self.graph._book.dialect.names_values:
            return self._name
        return f"{self.producer._name}:{self.index}" if self.index else self.producer._name

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a value's name is a non-empty str, not {name!r}")
        producer, graph = self._live_producer(), self.graph
        if not graph._book.dialect.names_values:
            if self.index:
                raise EditError(f"GE names nodes, not values; rename {producer.label} instead")
            producer.name = name
            return
        for user, port in list(self._uses):
            names = user.graph._output_names
            if user.is_output and names[port] == self._name:
                edits.set_field(graph, user.graph, "_output_names", (*names[:port], name, *names[port + 1 :]))
        edits.set_value_name(self, name)

    @property
    def uses(self) -> list[InPort]:
        """The ports that read this value, in stored order. Those in subgraphs are among them."""
        return [InPort(*use) for use in sorted(self._uses, key=lambda use: (use[0]._order, use[1]))]

    @property
    def is_const(self) -> bool:
        """Whether a Const produces it. Reads no weights."""
        return self.producer is not None and self.producer._role is Role.CONST

    @property
    def is_output(self) -> bool:
        """Whether a graph returns it."""
        return any(user._role is Role.OUTPUT for user, _ in self._uses)

    @property
    def const(self) -> Array | None:
        """A Const's elements, read-only. None for other values, and in a dump without weights."""
        tensor = self._tensor()
        return None if tensor is None else tensor.array()

    @const.setter
    def const(self, array: Any) -> None:
        producer = self._live_producer()
        if not self.is_const:
            raise EditError(
                f"{self.name!r} is not a constant; to make it one, "
                "call graph.replace_uses(value, graph.add_const(array))"
            )
        tensor = Tensor.of(array, None if isinstance(array, np.ndarray) else self.dtype)
        # ONNX's Constant has several attributes for its value, of which only one may be set.
        attrs = {k: v for k, v in producer._attr_dict().items() if not k.startswith(("value_", "sparse_value"))}
        edits.set_attrs(producer, {**attrs, "value": tensor})

    @property
    def dtype(self) -> DType | None:
        """NumPy's dtype, or None if unknown."""
        return (self._facts or self._infer()).dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self._describe(dtype=dtype)

    @property
    def shape(self) -> Shape | None:
        """A tuple of ints and symbols, or None if even the rank is unknown."""
        if (asked := self.graph._book.beliefs.asked) is not None:
            asked[self] = True
        return (self._facts or self._infer()).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._describe(shape=shape)

    @property
    def rank(self) -> int | None:
        """The number of dims, or None if unknown."""
        if (asked := self.graph._book.beliefs.asked) is not None:
            asked.setdefault(self, False)
        shape = (self._facts or self._infer()).shape
        return None if shape is None else len(shape)

    @property
    def elements(self) -> tuple[Dim | None, ...] | None:
        """The flat elements of a small integer or bool tensor, such as a shape, as far as they can be inferred."""
        elements = (self._facts or self._infer()).data
        if elements is not None and (asked := self.graph._book.beliefs.asked) is not None:
            asked[self] = True
        return elements

    @property
    def format(self) -> str | None:
        """GE's layout, such as `NCHW`. None in ONNX."""
        return (self._facts or self._infer()).format

    @format.setter
    def format(self, format: str | None) -> None:
        self._describe(format=format)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self._infer()}>"

    def _infer(self) -> Facts:
        return self._facts or protocols.services().infer(self)

    def _tensor(self) -> Tensor | None:
        if self.producer is None or self.producer._role is not Role.CONST:
            return None
        return self.graph._book.dialect.tensor(self.producer)

    def _live_producer(self) -> Node:
        if self.producer is None:
            raise EditError(f"nothing produces {self.name!r}")
        edits.require_present(self.producer)
        return self.producer

    def _describe(self, **changes: Any) -> None:
        self._live_producer()
        edits.set_desc(self, (self._desc or TensorDesc()).replace(**changes))

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder | None:
        return self.graph._builder(proposed)


def phantom(graph: Graph, array: Any, dtype: DType | None = None) -> Value:
    """A constant that is in no graph: an attribute, seen as the input that other opsets make of it.

    Building on it adds a real Const.
    """
    node = Node(graph, "Const", "", PHANTOM_ORDER)
    node._role = Role.CONST
    node._attrs = {"value": (tensor := Tensor.of(array, dtype))}
    value = Value(graph, node, 0)
    value._facts = tensor.facts()
    node._outputs = (value,)
    return value


def is_phantom(value: Value) -> bool:
    """Whether `phantom` made it."""
    return value.producer is not None and value.producer._order == PHANTOM_ORDER
