"""`ge.es`: builds patterns and replacements."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from gerewrite.compat import graphs
from gerewrite.compat.tensors import DataType, Format, dims_of, dtype_of, expect, format_name, from_ge
from gerewrite.dialects.ge import nodes
from gerewrite.dialects.ge.prototypes import PROTOTYPES
from gerewrite.ir import builder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

_scope_attrs: ContextVar[Mapping[str, Any] | None] = ContextVar("ge.es.attrs", default=None)
_scope_controls: ContextVar[Sequence[TensorHolder]] = ContextVar("ge.es.controls", default=())
_NUMBERS = {"float": np.float32, "int32": np.int32, "int64": np.int64, "uint32": np.uint32, "uint64": np.uint64}


class InputType(enum.StrEnum):
    """The operators that can be an input."""

    DATA = "Data"
    REF_DATA = "RefData"
    AIPP_DATA = "AippData"


class TensorHolder:
    """One output of a node that a builder has made."""

    def __init__(self, owner: GraphBuilder, value: Value) -> None:
        self._owner, self._value = owner, value

    @property
    def name(self) -> str:
        return self._value.live_producer().name

    def get_owner_builder(self) -> GraphBuilder:
        return self._owner

    def set_data_type(self, data_type: Any) -> Self:
        self._value.dtype = dtype_of(data_type)
        return self

    def set_format(self, format: Any) -> Self:
        self._value.format = format_name(format)
        return self

    def set_shape(self, shape: Iterable[int]) -> Self:
        self._value.shape = dims_of(shape)
        return self

    def _get_node_snapshot(self) -> graphs.Node:
        return graphs.Node._of(self._value.live_producer())

    def add(self, other: Any) -> Any:
        return operator("Add")(self, other)

    def sub(self, other: Any) -> Any:
        return operator("Sub")(self, other)

    def mul(self, other: Any) -> Any:
        return operator("Mul")(self, other)

    def div(self, other: Any) -> Any:
        return operator("Div")(self, other)

    def __rsub__(self, other: Any) -> Any:
        return operator("Sub")(other, self)

    def __rtruediv__(self, other: Any) -> Any:
        return operator("Div")(other, self)

    # As in GE, `1 + x` builds Add(x, 1).
    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__ = sub, div


class GraphBuilder:
    """Builds one graph."""

    def __init__(self, name: str | None = None) -> None:
        self._open: Graph | None = Graph(name or "graph", "ge")
        self._outputs: dict[int, Value] = {}
        self._counter = itertools.count()
        self.name = name or "graph"

    @property
    def _graph(self) -> Graph:
        if self._open is None:
            raise RuntimeError("this builder has built its graph already")
        return self._open

    def create_input(
        self,
        index: int,
        *,
        name: str | None = None,
        type_str: str = InputType.DATA,
        data_type: Any = DataType.DT_FLOAT,
        format: Any = Format.FORMAT_ND,
        shape: Iterable[int] | None = None,
    ) -> TensorHolder:
        node = self._graph.add_node(str(type_str), name or f"input_{index}", index=expect(index, int, "index"))
        node.update_output_desc(
            0, TensorDesc(dtype_of(data_type), None if shape is None else dims_of(shape), format_name(format))
        )
        return TensorHolder(self, node.outputs[0])

    def create_inputs(self, num: int, start_index: int = 0) -> list[TensorHolder]:
        return [self.create_input(start_index + k) for k in range(expect(num, int, "num"))]

    def create_variable(self, index: int, name: str) -> TensorHolder:
        return TensorHolder(self, self._graph.add_node("Variable", name, index=index).outputs[0])

    def create_vector_int64(self, value: list[int]) -> TensorHolder:
        return self._const(np.int64, expect(value, list, "value"))

    def _const(self, dtype: Any, value: Any, shape: Sequence[int] | None = None) -> TensorHolder:
        array = np.array(expect(value, int | float | list, "value"), dtype)
        if shape is not None and math.prod(shape) != array.size:
            raise ValueError(f"{array.size} values do not fill the shape {list(shape)}")
        return TensorHolder(
            self, self._add("Const", [], None, {"value": array if shape is None else array.reshape(shape)}).outputs[0]
        )

    def _add(self, type: str, inputs: Sequence[Value | None], outputs: int | None, attrs: Mapping[str, Any]) -> Node:
        graph, scoped = self._graph, {key: from_ge(value) for key, value in (_scope_attrs.get() or {}).items()}
        node = nodes.add(builder.GraphBuilder(graph), type, inputs, outputs, **{**scoped, **attrs})
        node.name = f"{type}_{next(self._counter)}"
        for holder in _scope_controls.get():
            graph.add_control_edge(self._own(holder).live_producer(), node)
        return node

    def _own(self, holder: Any) -> Value:
        if expect(holder, TensorHolder, "a tensor")._owner is not self:
            raise ValueError(f"{holder.name!r} belongs to another builder")
        value: Value = holder._value
        return value

    def _operand(self, given: Any) -> Value | None:
        """A literal never takes the dtype of the other operand."""
        if given is None or isinstance(given, TensorHolder):
            return None if given is None else self._own(given)
        kind = np.asarray(expect(given, int | float | list, "an input")).dtype.kind
        return self._const(np.float32 if kind == "f" else np.int64, given)._value

    def set_graph_output(self, tensor: TensorHolder, output_index: int) -> None:
        self._outputs[expect(output_index, int, "output_index")] = self._own(tensor)

    def build_and_reset(self, outputs: Sequence[TensorHolder] | None = None) -> graphs.Graph:
        graph = self._graph
        self._outputs.update(enumerate(map(self._own, expect(outputs or [], list | tuple, "outputs"))))
        if self._outputs:
            graph.set_outputs([self._outputs[index] for index in sorted(self._outputs)])
        self._open = None
        return graphs.Graph._of(graph)

    def add_control_dependency(self, dst_tensor: TensorHolder, src_tensors: Iterable[TensorHolder]) -> None:
        for source in src_tensors:
            self._graph.add_control_edge(self._own(source).live_producer(), self._own(dst_tensor).live_producer())

    def _set_graph_attr(self, attr_name: str, value: Any) -> None:
        graphs.Graph._of(self._graph).set_attr(attr_name, value)

    def _set_node_attr(self, tensor: TensorHolder, attr_name: str, value: Any) -> None:
        tensor._get_node_snapshot().set_attr(attr_name, value)

    def _set_tensor_attr(self, tensor: TensorHolder, attr_name: str, value: Any) -> None:
        tensor._get_node_snapshot().set_output_attr(attr_name, self._own(tensor).index, value)


for _name, _dtype in _NUMBERS.items():
    for _prefix in ("create_const", "create_scalar"):
        setattr(GraphBuilder, f"{_prefix}_{_name}", functools.partialmethod(GraphBuilder._const, _dtype))
for _subject, _kind in itertools.product(("graph", "node", "tensor"), ("int64", "string", "bool")):
    setattr(GraphBuilder, f"set_{_subject}_attr_{_kind}", getattr(GraphBuilder, f"_set_{_subject}_attr"))


@contextlib.contextmanager
def _scoped(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def attr_scope(attr_maps: Mapping[str, Any]) -> Any:
    """Give these attributes to the nodes that are built in the block."""
    return _scoped(_scope_attrs, {**(_scope_attrs.get() or {}), **attr_maps})


def control_dependency_scope(tensors: Iterable[TensorHolder]) -> Any:
    """Make the nodes that are built in the block run after these."""
    return _scoped(_scope_controls, (*_scope_controls.get(), *tensors))


class _Outputs(SimpleNamespace):
    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]


@functools.cache
def operator(type: str) -> Callable[..., Any]:
    """The function that builds an operator. One without a known prototype takes any inputs, and has one output."""
    prototype = PROTOTYPES.get(type)

    def build(*args: Any, owner_builder: GraphBuilder | None = None, **attrs: Any) -> Any:
        ports = prototype.inputs if prototype else ()
        given = [*args, *(attrs.pop(port.name, None) for port in ports[len(args) :])]
        given, counts = (given[: len(ports)], given[len(ports) :]) if prototype else (given, [])
        if prototype is not None:
            counts += [attrs.pop(f"{port.name}_num") for port in prototype.outputs if f"{port.name}_num" in attrs]
            _check_call(type, given, counts, attrs)
        flat = [
            item
            for k, each in enumerate(given)
            for item in (each if (ports[k].variadic if prototype else _is_dynamic(each)) else [each])
        ]
        owner = owner_builder or next((item._owner for item in flat if isinstance(item, TensorHolder)), None)
        if owner is None:
            raise ValueError(f"{type} needs a TensorHolder among its inputs")
        kinds = prototype.kinds if prototype else {}
        stored = {key: from_ge(value, kinds.get(key)) for key, value in attrs.items() if value is not None}
        holders = [
            TensorHolder(owner, each)
            for each in owner._add(type, list(map(owner._operand, flat)), next(iter(counts), None), stored).outputs
        ]
        if prototype is None or len(prototype.outputs) <= 1:
            return holders if counts else next(iter(holders), None)
        return _Outputs(**{port.name: holder for port, holder in zip(prototype.outputs, holders, strict=True)})

    build.__name__ = build.__qualname__ = type
    return build


def _is_dynamic(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(item, TensorHolder) for item in given)


def _check_call(type: str, given: list[Any], counts: list[Any], attrs: Mapping[str, Any]) -> None:
    prototype = PROTOTYPES[type]
    if missing := [
        port.name for port, each in zip(prototype.inputs, given, strict=True) if each is None and not port.optional
    ]:
        raise TypeError(f"{type} needs the input {missing[0]}")
    if len(counts) != sum(port.variadic for port in prototype.outputs):
        raise TypeError(
            f"{type} takes its {len(prototype.inputs)} inputs, then a count for each dynamic output; "
            "attributes are keywords"
        )
    if missing := [name for name in prototype.required if name not in attrs]:
        raise TypeError(f"{type} needs the attribute {missing[0]}")
