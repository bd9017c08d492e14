"""Attributes, between ONNX's messages and Python values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TypeProto

from gerewrite.dialects.onnx.tensors import Weights, code_of, write_sparse_tensor, write_tensor
from gerewrite.files.wire import Blobs
from gerewrite.ir.attrs import FrozenList
from gerewrite.ir.graph import Graph
from gerewrite.ir.tensor import Tensor

A = AttributeProto
# Kind: the field that holds it.
FIELDS: dict[int, str] = {
    A.FLOAT: "f", A.INT: "i", A.STRING: "s", A.TENSOR: "t", A.GRAPH: "g",
    A.SPARSE_TENSOR: "sparse_tensor", A.TYPE_PROTO: "tp",
    A.FLOATS: "floats", A.INTS: "ints", A.STRINGS: "strings", A.TENSORS: "tensors", A.GRAPHS: "graphs",
    A.SPARSE_TENSORS: "sparse_tensors", A.TYPE_PROTOS: "type_protos",
}  # fmt: skip
# The kind of one item, and that of a list of them.
LISTS: dict[int, int] = {
    A.FLOAT: A.FLOATS, A.INT: A.INTS, A.STRING: A.STRINGS, A.TENSOR: A.TENSORS, A.GRAPH: A.GRAPHS,
    A.SPARSE_TENSOR: A.SPARSE_TENSORS, A.TYPE_PROTO: A.TYPE_PROTOS,
}  # fmt: skip


def stored_kind(proto: AttributeProto) -> int:
    """An attribute's kind. The oldest files leave `type` out."""
    if proto.type:
        return proto.type
    names = {field.name for field, _ in proto.ListFields()}
    return next((kind for kind, name in FIELDS.items() if name in names), A.UNDEFINED)


def decode(proto: AttributeProto, weights: Weights, subgraph: Callable[[Any], object] | None = None) -> Any:
    """An attribute's value; the message itself if it has none that we know."""
    kind = stored_kind(proto)
    if kind not in FIELDS or proto.ref_attr_name:
        return proto
    held = getattr(proto, FIELDS[kind])
    convert: Callable[[Any], Any] | None = None
    if kind in (A.STRING, A.STRINGS):
        convert = _text
    elif kind in (A.TENSOR, A.TENSORS, A.SPARSE_TENSOR, A.SPARSE_TENSORS):
        convert = weights.tensor
    elif kind in (A.GRAPH, A.GRAPHS):
        convert = subgraph
    if kind in LISTS:
        return convert(held) if convert else held
    return FrozenList(map(convert, held) if convert else held)


def kind_of(value: Any, expected: int | None = None) -> int | None:
    """The kind that `value` is written as: `expected` if it can be, and None if ONNX has none for it."""
    if isinstance(value, list):
        if not value:
            return expected if expected in LISTS.values() else A.INTS
        kinds = {kind_of(item, A.FLOAT if expected == A.FLOATS else None) for item in value}
        if kinds == {A.INT, A.FLOAT}:
            return A.FLOATS
        kind = kinds.pop() if len(kinds) == 1 else None
        return None if kind is None else LISTS.get(kind)
    if isinstance(value, int):
        if expected == A.FLOAT:
            return A.FLOAT
        return A.INT if -(2**63) <= value < 2**63 else None
    if isinstance(value, Tensor):
        return A.SPARSE_TENSOR if isinstance(value.source, SparseTensorProto) else A.TENSOR
    if isinstance(value, AttributeProto):
        return value.type
    simple = ((float, A.FLOAT), (str | bytes, A.STRING), (np.dtype, A.INT), (Graph, A.GRAPH), (TypeProto, A.TYPE_PROTO))
    return next((kind for types, kind in simple if isinstance(value, types)), None)


def encode(
    proto: AttributeProto,
    name: str,
    value: Any,
    expected: int | None,
    blobs: Blobs,
    subgraph: Callable[[Graph, Any], None],
) -> None:
    """Put a value that `kind_of` accepts into `proto`, keeping the message's other fields."""
    if isinstance(value, AttributeProto):
        proto.CopyFrom(value)
        proto.name = name
        return
    kind: Any = kind_of(value, expected)
    for field in FIELDS.values():
        proto.ClearField(field)
    proto.name = name
    proto.type = kind
    field = FIELDS[kind]
    single = kind in LISTS
    items = [value] if single else value
    for item in items:
        if isinstance(item, Graph | Tensor | TypeProto):
            message = getattr(proto, field) if single else getattr(proto, field).add()
            if isinstance(item, Graph):
                subgraph(item, message)
            elif kind in (A.TENSOR, A.TENSORS) and isinstance(item, Tensor):
                write_tensor(message, item, blobs)
            elif isinstance(item, Tensor):
                write_sparse_tensor(message, item, blobs)
            else:
                message.CopyFrom(item)
        elif single:
            setattr(proto, field, _stored_scalar(item))
        else:
            getattr(proto, field).append(_stored_scalar(item))


def _stored_scalar(item: object) -> object:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, np.dtype):
        return code_of(item)
    return int(item) if isinstance(item, bool) else item


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
