"""Small steps that GE's spellings and meanings share: reading a node, and adding one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge import descs
from gerewrite.dialects.ge.ports import INPUT_NAMES
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES, Prototype, declared
from gerewrite.dialects.table import constant_ints
from gerewrite.ir import edits
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, TensorDesc, as_dtype
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, input_descs_of, input_nodes_of, inputs_of, message_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Inapplicable

# Attributes that hold the number of a dynamic port.
_INPUT_COUNT, _OUTPUT_COUNTS = "N", ("num_split", "num")


def attr(node: Node, name: str) -> Any:
    """An attribute, or its default. Raises `Inapplicable` if it has neither, or the file does not say."""
    attrs = attrs_of(node)
    if name in attrs:
        return attrs[name]
    known, release = PROTOTYPES[node.type], declared(node.type)
    is_unstated = message_of(node) is not None and known.kinds[name] in dialect_of(node.graph).unstated  # type: ignore[attr-defined]
    # Releases differ in some defaults. An attribute that the user's release lacks has ours.
    defaults = release.defaults if release and name in release.kinds else known.defaults
    if is_unstated or name not in defaults:
        raise Inapplicable(f"its {name} is not known")
    return defaults[name]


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
    return has_bytes or bool(attrs_of(node).get("offset_x")) or operand(node, port + 3) is not None


def operand(node: Node, index: int) -> Value | None:
    """What a port reads, if the node has that port."""
    return inputs_of(node)[index] if index < len(inputs_of(node)) else None


def ints(node: Node, index: int, name: str = "") -> list[int]:
    """A constant input, or in an operator whose name ends in D, the attribute `name` in its place.

    Raises `Inapplicable` if the input is not a known constant.
    """
    if name and node.type.endswith("D"):
        held = attr(node, name)
        return list(held) if isinstance(held, list) else [held]
    value = operand(node, index)
    numbers = constant_ints(value)
    if numbers is None and value is not None and (elements := value.elements) is not None:
        # TorchAir casts and packs its constants.
        whole = [element for element in elements if isinstance(element, int)]
        numbers = whole if len(whole) == len(elements) else None
    if numbers is None:
        raise Inapplicable(f"input {index} is not a known constant")
    return numbers


def port_format(node: Node, index: int) -> str | None:
    """The format in which a node takes an input."""
    desc, value = input_descs_of(node).get(index), operand(node, index)
    if desc is not None and desc.format:
        return desc.format
    return None if value is None else value.format


def layout(node: Node, index: int = 0) -> str:
    """The axis order of an image operator. Its descs win over its `data_format`."""
    format = port_format(node, index)
    if format in ("NCHW", "NHWC"):
        return str(format)
    return str(attr(node, "data_format")) if "data_format" in PROTOTYPES[node.type].kinds else "NCHW"


def add(
    b: GraphBuilder, type: str, inputs: Sequence[Value | None], outputs: int | None = None, /, **given: object
) -> Node:
    """Add a node for a spelling. What is not given has our own default, which is what the spelling counts on."""
    defaults = PROTOTYPES[type].defaults if type in PROTOTYPES else {}
    return add_as_declared(b, type, inputs, outputs, given, defaults)


def add_one(b: GraphBuilder, type: str, *inputs: Value | None, **attrs: object) -> Value:
    """Add a node for a spelling, and return its first output."""
    return add(b, type, inputs, **attrs).outputs[0]


def add_in_format(
    b: GraphBuilder, type: str, inputs: Sequence[Value | None], format: str, ports: Sequence[int], /, **attrs: object
) -> Value:
    """Add a node that takes the inputs at `ports` in a format such as NCHW. Returns its first output."""
    node = add(b, type, inputs, **attrs)
    edits.set_input_descs(node, {port: TensorDesc(format=format) for port in ports})
    return node.outputs[0]


def add_as_declared(
    b: GraphBuilder,
    type: str,
    inputs: Sequence[Value | None],
    outputs: int | None,
    given: Mapping[str, object],
    defaults: Mapping[str, object] = {},
) -> Node:
    """Add a node with a port for each that its prototype has, and with every attribute that has a default.

    What is neither given nor among the `defaults` has the default of the user's release.
    """
    attrs = {key: freeze(value) for key, value in given.items()}
    prototype = declared(type)
    if prototype is None:
        if outputs is None:
            outputs = 0 if type == "NetOutput" else 1
        return b.node(type, inputs, attrs, outputs)
    if type in ("Data", "RefData", "AippData"):
        attrs.setdefault("index", len(input_nodes_of(b.graph)))
    fixed = sum(not port.variadic for port in prototype.inputs)
    if len(prototype.inputs) - fixed == 1 and _INPUT_COUNT in prototype.kinds and inputs:
        attrs.setdefault(_INPUT_COUNT, len(inputs) - fixed)
    unconnected = _input_count(prototype, attrs) - len(inputs)
    ports = [*inputs, *[None] * unconnected]
    if not any(port.variadic for port in prototype.outputs):
        outputs = len(prototype.outputs)
    elif outputs is None:
        outputs = len(ports) if type == "IdentityN" else _output_count(prototype, attrs)
    for key, kind in prototype.kinds.items():
        is_dtype_number = kind == "i" and key.endswith(("dst_type", "dtype"))
        if is_dtype_number and key in attrs and not isinstance(attrs[key], int):
            attrs[key] = descs.api_code(as_dtype(attrs[key]))
    return b.node(type, ports, {**prototype.defaults, **defaults, **attrs}, outputs)


def _input_count(prototype: Prototype, attrs: Mapping[str, Any]) -> int:
    """How many ports a new node has at least."""
    fixed = sum(not port.variadic for port in prototype.inputs)
    if not prototype.is_variadic:
        return fixed
    if f"{INPUT_NAMES}_key" in attrs:
        return len(attrs[f"{INPUT_NAMES}_key"])
    if _INPUT_COUNT in prototype.kinds and _INPUT_COUNT in attrs:
        return fixed + int(attrs[_INPUT_COUNT])
    # Where optional inputs may have been left off the end, each dynamic port is taken to have one tensor.
    return len(prototype.inputs) if prototype.inputs[-1].optional else fixed


def _output_count(prototype: Prototype, attrs: Mapping[str, Any]) -> int:
    """How many outputs a new node has, if some are dynamic and the caller does not say."""
    for key in _OUTPUT_COUNTS:
        if attrs.get(key) and len(prototype.outputs) == 1:
            return int(attrs[key])
    for key in ("then_branch", "body", "f"):
        if isinstance(attrs.get(key), Graph) and attrs[key].outputs:
            return len(attrs[key].outputs)
    return len(prototype.outputs)
