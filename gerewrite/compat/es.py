"""`ge.es`: the builder of graphs, patterns and replacements. `es_operators.py` has the function of each operator."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from gerewrite.compat import graphs
from gerewrite.compat.handles import Handle, expect, unwrap, wrap
from gerewrite.compat.tensors import DT_FLOAT, FORMAT_ND, DataType, Format, dims_of, dtype_of, format_name, from_ge
from gerewrite.dialects.ge import nodes
from gerewrite.ir import builder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

Numbers: TypeAlias = "int | float | list[Numbers]"
TensorLike: TypeAlias = "TensorHolder | Numbers"

_scope_attrs: ContextVar[Mapping[str, object] | None] = ContextVar("ge.es.attrs", default=None)
_scope_controls: ContextVar[Sequence[TensorHolder]] = ContextVar("ge.es.controls", default=())


class InputType(enum.StrEnum):
    """The operators that can be an input."""

    DATA = "Data"
    REF_DATA = "RefData"
    AIPP_DATA = "AippData"


class UnfinishedGraph:
    """The graph that a `GraphBuilder` is building."""

    def __init__(self, name: str) -> None:
        self._graph = Graph(name, "ge")
        self._counter = itertools.count()
        self.is_built = False
        self.outputs: dict[int, Value] = {}

    @property
    def graph(self) -> Graph:
        """The graph, as long as it may be added to."""
        if self.is_built:
            raise RuntimeError("this builder has built its graph already")
        return self._graph

    def add(self, type: str, inputs: Sequence[Value | None], outputs: int | None, attrs: Mapping[str, object]) -> Node:
        """Add a node, with the attributes and the control edges of the open scopes."""
        scoped = {key: from_ge(value) for key, value in (_scope_attrs.get() or {}).items()}
        node = nodes.add_as_declared(builder.GraphBuilder(self.graph), type, inputs, outputs, {**scoped, **attrs})
        node.name = f"{type}_{next(self._counter)}"
        for holder in _scope_controls.get():
            self.graph.add_control_edge(live_producer(self.value_of(holder)), node)
        return node

    def const(self, dtype: type[np.generic], value: Numbers, shape: Sequence[int] | None = None) -> Value:
        """Add a Const."""
        array = np.array(expect(value, int | float | list, "value"), dtype)
        if shape is not None:
            if math.prod(shape) != array.size:
                raise ValueError(f"{array.size} values do not fill the shape {list(shape)}")
            array = array.reshape(shape)
        return self.add("Const", [], None, {"value": array}).outputs[0]

    def value_of(self, holder: TensorHolder) -> Value:
        """The value of a holder, which must be of this graph."""
        output = unwrap(expect(holder, TensorHolder, "a tensor"))
        if unwrap(output.builder) is not self:
            raise ValueError(f"{holder.name!r} belongs to another builder")
        return output.value

    def operand(self, given: TensorLike | None) -> Value | None:
        """An input of a node. As in GE, a literal never takes the dtype of the other operand."""
        if given is None:
            return None
        if isinstance(given, TensorHolder):
            return self.value_of(given)
        is_float = np.asarray(expect(given, int | float | list, "an input")).dtype.kind == "f"
        return self.const(np.float32 if is_float else np.int64, given)


class BuiltValue(NamedTuple):
    """What a `TensorHolder` holds."""

    builder: GraphBuilder
    value: Value


class TensorHolder(Handle[BuiltValue]):
    """One output of a node that a builder has made."""

    def __init__(self, owner: GraphBuilder, value: Value) -> None:
        self._target = BuiltValue(owner, value)

    @property
    def name(self) -> str:
        return live_producer(self._target.value).name

    def get_owner_builder(self) -> GraphBuilder:
        return self._target.builder

    def set_data_type(self, data_type: DataType) -> Self:
        self._target.value.dtype = dtype_of(data_type)
        return self

    def set_format(self, format: Format) -> Self:
        self._target.value.format = format_name(format)
        return self

    def set_shape(self, shape: Iterable[int]) -> Self:
        self._target.value.shape = dims_of(shape)
        return self

    def _get_node_snapshot(self) -> graphs.Node:
        """It is private in GE too, but passes use it."""
        return producer_of(self)

    def add(self, other: TensorLike) -> TensorHolder:
        return self._binary("Add", self, other)

    def sub(self, other: TensorLike) -> TensorHolder:
        return self._binary("Sub", self, other)

    def mul(self, other: TensorLike) -> TensorHolder:
        return self._binary("Mul", self, other)

    def div(self, other: TensorLike) -> TensorHolder:
        return self._binary("Div", self, other)

    def __rsub__(self, other: TensorLike) -> TensorHolder:
        return self._binary("Sub", other, self)

    def __rtruediv__(self, other: TensorLike) -> TensorHolder:
        return self._binary("Div", other, self)

    # As in GE, `1 + x` builds Add(x, 1).
    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__ = sub
    __truediv__ = div

    def _binary(self, type: str, first: TensorLike, second: TensorLike) -> TensorHolder:
        if first is None or second is None:
            raise TypeError(f"an input of {type} cannot be None")
        owner = self._target.builder
        unfinished = unwrap(owner)
        node = unfinished.add(type, [unfinished.operand(first), unfinished.operand(second)], None, {})
        return TensorHolder(owner, node.outputs[0])

    def __repr__(self) -> str:
        return f"TensorHolder({self.name}:{self._target.value.index})"


def producer_of(holder: TensorHolder) -> graphs.Node:
    """The node that makes a tensor."""
    return wrap(graphs.Node, live_producer(unwrap(expect(holder, TensorHolder, "a tensor")).value))


class GraphBuilder(Handle[UnfinishedGraph]):
    """Builds one graph."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or "graph"
        self._target = UnfinishedGraph(self.name)

    def create_input(
        self,
        index: int,
        *,
        name: str | None = None,
        type_str: str = InputType.DATA,
        data_type: DataType = DT_FLOAT,
        format: Format = FORMAT_ND,
        shape: Iterable[int] | None = None,
    ) -> TensorHolder:
        desc = TensorDesc(dtype_of(data_type), None if shape is None else dims_of(shape), format_name(format))
        node = self._target.graph.add_node(str(type_str), name or f"input_{index}", index=expect(index, int, "index"))
        node.update_output_desc(0, desc)
        return TensorHolder(self, node.outputs[0])

    def create_inputs(self, num: int, start_index: int = 0) -> list[TensorHolder]:
        return [self.create_input(start_index + k) for k in range(expect(num, int, "num"))]

    def create_variable(self, index: int, name: str) -> TensorHolder:
        return TensorHolder(self, self._target.graph.add_node("Variable", name, index=index).outputs[0])

    def create_vector_int64(self, value: list[Numbers]) -> TensorHolder:
        return self._const(np.int64, expect(value, list, "value"))

    def _const(self, dtype: type[np.generic], value: Numbers, shape: Sequence[int] | None = None) -> TensorHolder:
        return TensorHolder(self, self._target.const(dtype, value, shape))

    create_const_float = create_scalar_float = functools.partialmethod(_const, np.float32)
    create_const_int32 = create_scalar_int32 = functools.partialmethod(_const, np.int32)
    create_const_int64 = create_scalar_int64 = functools.partialmethod(_const, np.int64)
    create_const_uint32 = create_scalar_uint32 = functools.partialmethod(_const, np.uint32)
    create_const_uint64 = create_scalar_uint64 = functools.partialmethod(_const, np.uint64)

    def set_graph_output(self, tensor: TensorHolder, output_index: int) -> None:
        self._target.outputs[expect(output_index, int, "output_index")] = self._target.value_of(tensor)

    def build_and_reset(self, outputs: Sequence[TensorHolder] | None = None) -> graphs.Graph:
        unfinished = self._target
        graph = unfinished.graph
        for index, tensor in enumerate(expect(outputs or [], list | tuple, "outputs")):
            self.set_graph_output(tensor, index)
        if unfinished.outputs:
            graph.set_outputs([unfinished.outputs[index] for index in sorted(unfinished.outputs)])
        unfinished.is_built = True
        return wrap(graphs.Graph, graph)

    def add_control_dependency(self, dst_tensor: TensorHolder, src_tensors: Iterable[TensorHolder]) -> None:
        unfinished = self._target
        after = live_producer(unfinished.value_of(dst_tensor))
        for source in src_tensors:
            unfinished.graph.add_control_edge(live_producer(unfinished.value_of(source)), after)

    def _set_graph_attr(self, attr_name: str, value: object) -> None:
        wrap(graphs.Graph, self._target.graph).set_attr(attr_name, value)

    def _set_node_attr(self, tensor: TensorHolder, attr_name: str, value: object) -> None:
        producer_of(tensor).set_attr(attr_name, value)

    def _set_tensor_attr(self, tensor: TensorHolder, attr_name: str, value: object) -> None:
        producer_of(tensor).set_output_attr(attr_name, self._target.value_of(tensor).index, value)

    set_graph_attr_int64 = set_graph_attr_string = set_graph_attr_bool = _set_graph_attr
    set_node_attr_int64 = set_node_attr_string = set_node_attr_bool = _set_node_attr
    set_tensor_attr_int64 = set_tensor_attr_string = set_tensor_attr_bool = _set_tensor_attr


@contextlib.contextmanager
def attr_scope(attr_maps: Mapping[str, object]) -> Iterator[None]:
    """Give these attributes to the nodes that are built in the block."""
    token = _scope_attrs.set({**(_scope_attrs.get() or {}), **attr_maps})
    try:
        yield
    finally:
        _scope_attrs.reset(token)


@contextlib.contextmanager
def control_dependency_scope(tensors: Iterable[TensorHolder]) -> Iterator[None]:
    """Make the nodes that are built in the block run after these."""
    token = _scope_controls.set((*_scope_controls.get(), *tensors))
    try:
        yield
    finally:
        _scope_controls.reset(token)
