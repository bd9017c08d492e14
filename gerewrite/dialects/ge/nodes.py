"""Small steps that GE's spellings and meanings share: reading a node, and adding one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge import descs
from gerewrite.dialects.ge.prototypes import PROTOTYPES
from gerewrite.dialects.table import constant_ints
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, as_dtype
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Inapplicable

# Attributes that hold the number of a dynamic port.
_INPUT_COUNT, _OUTPUT_COUNTS = "N", ("num_split", "num")


def attr(node: Node, name: str) -> Any:
    """An attribute, or its default. Raises `Inapplicable` if it has neither, or the file does not say."""
    attrs = node.frozen_attrs()
    if name in attrs:
        return attrs[name]
    prototype = PROTOTYPES[node.type]
    is_unstated = node.source is not None and prototype.kinds[name] in node.graph.state.dialect.unstated  # type: ignore[attr-defined]
    if is_unstated or name not in prototype.defaults:
        raise Inapplicable(f"its {name} is not known")
    return prototype.defaults[name]


def named_dtype(stored: Any) -> DType:
    """The dtype that an attribute holds, as itself or as GE's number for it."""
    if isinstance(stored, np.dtype):
        return stored
    if stored not in descs.API_DTYPES:
        raise Inapplicable(f"dtype {stored} is not known")
    return descs.API_DTYPES[stored]


def is_quantised(node: Node, port: int = 0) -> bool:
    """Whether a product or a convolution, whose data is at `port`, works on bytes or has offsets."""
    x = operand(node, port)
    has_bytes = x is not None and x.dtype is not None and x.dtype.itemsize == 1
    return has_bytes or bool(node.frozen_attrs().get("offset_x")) or operand(node, port + 3) is not None


def operand(node: Node, index: int) -> Value | None:
    """What a port reads, if the node has that port."""
    return node.operands[index] if index < len(node.operands) else None


def ints(node: Node, index: int, name: str = "") -> list[int]:
    """A constant input, or in an operator whose name ends in D, the attribute `name` in its place.

    Raises `Inapplicable` if the input is not a known constant.
    """
    if name and node.type.endswith("D"):
        held = attr(node, name)
        return list(held) if isinstance(held, list) else [held]
    numbers = constant_ints(operand(node, index))
    if numbers is None:
        raise Inapplicable(f"input {index} is not a known constant")
    return numbers


def port_format(node: Node, index: int) -> str | None:
    """The format in which a node takes an input."""
    desc, value = node.input_descs.get(index), operand(node, index)
    return desc.format if desc is not None and desc.format else value.format if value else None


def layout(node: Node, index: int = 0) -> str:
    """The axis order of an image operator. Its descs win over its `data_format`."""
    format = port_format(node, index)
    if format in ("NCHW", "NHWC"):
        return str(format)
    return str(attr(node, "data_format")) if "data_format" in PROTOTYPES[node.type].kinds else "NCHW"


def add(
    b: GraphBuilder, type: str, inputs: Sequence[Value | None], outputs: int | None = None, /, **given: Any
) -> Node:
    """Add a native node, with a port for each that its prototype has and with its default attributes."""
    attrs = {key: freeze(value) for key, value in given.items()}
    prototype, ports = PROTOTYPES.get(type), list(inputs)
    if prototype is None:
        return b.node(type, ports, attrs, int(type != "NetOutput") if outputs is None else outputs)
    if type in ("Data", "RefData", "AippData"):
        attrs.setdefault("index", len(b.graph.input_nodes()))
    fixed = sum(not port.variadic for port in prototype.inputs)
    if prototype.is_variadic and _INPUT_COUNT in prototype.kinds and ports:
        attrs.setdefault(_INPUT_COUNT, len(ports) - fixed)
    dynamic = attrs.get(_INPUT_COUNT, 0) if prototype.is_variadic else 0
    ports += [None] * (fixed + dynamic - len(ports))
    if not any(port.variadic for port in prototype.outputs):
        outputs = len(prototype.outputs)
    elif outputs is None:
        counts = (attrs[key] for key in _OUTPUT_COUNTS if key in attrs)
        branches = (len(attrs[key].outputs) for key in ("then_branch", "body", "f") if key in attrs)
        outputs = next(counts, None) or next(branches, None) or (len(ports) if type == "IdentityN" else 1)
    for key in ("dst_type", "dtype"):
        if prototype.kinds.get(key) == "i" and key in attrs and not isinstance(attrs[key], int):
            attrs[key] = descs.api_code(as_dtype(attrs[key]))
    return b.node(type, ports, {**prototype.defaults, **attrs}, outputs)
