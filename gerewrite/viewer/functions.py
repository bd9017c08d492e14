"""The functions of an ONNX model as graphs to show. Each has one, which says only what holds of all its calls."""

from __future__ import annotations

import contextlib
import graphlib
from collections.abc import Sequence
from typing import NamedTuple

from onnx import FunctionProto

from gerewrite.analysis.attribute_text import text_of
from gerewrite.dialects.onnx import calls
from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.dialects.onnx.function_graphs import body_at, open_body, own_domain
from gerewrite.errors import ReadError, SpellingError
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, inputs_of, message_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value


class Function(NamedTuple):
    message: FunctionProto
    body: Graph
    calls: list[Node]


def functions_of(root: Graph) -> dict[calls.Key, Function]:
    """Each comes after those that call it, unless they call each other. One that cannot be read is left out."""
    dialect = dialect_of(root)
    if not isinstance(dialect, OnnxDialect) or not dialect.functions:
        return {}
    known = dialect.functions
    keys = list(known)
    with contextlib.suppress(graphlib.CycleError):
        callees = {key: calls.called_from([function], known) for key, function in known.items()}
        keys = list(graphlib.TopologicalSorter(callees).static_order())[::-1]
    sites: dict[calls.Key, list[Node]] = {key: [] for key in keys}
    _collect(root, sites)
    found = {}
    for key in keys:
        with contextlib.suppress(ReadError):
            found[key] = Function(known[key], _body(known[key], sites[key], dialect), sites[key])
            _collect(found[key].body, sites)
    return found


def _collect(graph: Graph, sites: dict[calls.Key, list[Node]]) -> None:
    for node in graph.get_all_nodes():
        # An opaque node has another domain, so the dialect does not take it for a call.
        key = (calls.domain_of(own_domain(node)), node.type, getattr(message_of(node), "overload", ""))
        if key in sites:
            sites[key].append(node)


def _body(function: FunctionProto, sites: Sequence[Node], dialect: OnnxDialect) -> Graph:
    """If all calls are alike, with their attributes put in."""
    if len({_likeness(call) for call in sites}) == 1 and own_domain(sites[0]) == sites[0].domain:
        with contextlib.suppress(SpellingError):
            return body_at(sites[0], function)
    operands = [
        _shared_type([value for call in sites for value in inputs_of(call)[port : port + 1] if value])
        for port in range(len(function.input))
    ]
    return open_body(function, operands, dialect)


def _likeness(call: Node) -> tuple[object, ...]:
    operands = [value and (value.dtype, value.shape) for value in inputs_of(call)]
    return (*operands, *((name, text_of(value)) for name, value in attrs_of(call).items()))


def _shared_type(values: Sequence[Value]) -> TensorDesc:
    dtypes = {value.dtype for value in values}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if len({value.rank for value in values}) != 1 or values[0].rank is None:
        return TensorDesc(dtype)
    axes = zip(*(value.shape or () for value in values), strict=True)
    return TensorDesc(dtype, tuple(dims[0] if len(set(dims)) == 1 else unknown_dim() for dims in axes))
