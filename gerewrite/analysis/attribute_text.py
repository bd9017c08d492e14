"""A node's attributes in a form that can be compared across files."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor
from gerewrite.ops.portable import Derived

_SHOWN_ELEMENTS = 12


def attributes_of(node: Node) -> dict[str, Any]:
    """The attributes that differ from their defaults, without private ones. Of a Const, its `value`."""
    dialect = dialect_of(node.graph)
    if node.is_const:
        return {"value": dialect.tensor(node)}
    defaults = {key: text_of(value) for key, value in (dialect.definition(node) or {}).items() if value is not None}
    defaults |= {key: text_of(value) for key, value in derived_defaults(node).items()}
    public = ((key, value) for key, value in attrs_of(node).items() if key[:1] != "_" and key != "pass_name")
    return {
        key: value
        for key, value in sorted(public, key=lambda item: item[0])
        if key not in defaults or text_of(value) != defaults[key]
    }


def derived_defaults(node: Node) -> dict[str, Any]:
    """The defaults of an ONNX node that follow from its operands' shapes, as the strides of a Conv do."""
    dialect = dialect_of(node.graph)
    recognized = dialect.recognize(node) if dialect.names_values and not node.domain else None
    if recognized is None:
        return {}
    op, call = recognized
    derived = {key: op.default(key, call.inputs) for key, each in op.defaults.items() if isinstance(each, Derived)}
    return {key: value for key, value in derived.items() if value}


def text_of(value: Any) -> str:
    """An attribute as a file stores it: floats in 32 bits, and a long tensor by its digest."""
    if isinstance(value, list):
        return f"[{', '.join(map(text_of, value))}]"
    if isinstance(value, Tensor):
        return _tensor_text(value)
    if isinstance(value, Graph):
        return "a subgraph"
    if isinstance(value, float):
        return str(np.float32(value)).removesuffix(".0")
    if isinstance(value, str):
        return repr(value)
    return str(int(value) if isinstance(value, bool) else value)


def _tensor_text(tensor: Tensor) -> str:
    head = f"{tensor.dtype}{list(tensor.shape)}".replace(" ", "")
    array = tensor.array()
    if array is None:
        return f"{head} unknown"
    if array.size <= _SHOWN_ELEMENTS:
        return f"{head} [{', '.join(map(str, array.ravel()))}]"
    content = repr(array.tolist()).encode() if array.dtype == object else array.reshape(-1).view(np.uint8).data
    return f"{head} with digest {hashlib.sha256(content).hexdigest()[:16]}"
