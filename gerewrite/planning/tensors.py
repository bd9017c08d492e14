"""What each tensor takes: its bytes, whose memory it shares, and whether it is known before the graph runs."""

from __future__ import annotations

import math
from typing import Any

from gerewrite.dialects.ge.prototypes.catalog import prototype_of
from gerewrite.ir.dims import format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, desc_of, dialect_of, file_attrs_of, graphs_in, is_implicit, message_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

ALIGNMENT = 32
PADDING = 32
BLOCK = 512
# Their memory is neither constant nor feature memory.
HOLDERS = ("Variable", "FileConstant", "Constant")
_VIEWS = frozenset(
    "Bitcast ExpandDims Flatten FlattenV2 ReFormat Reshape "
    "Squeeze SqueezeV2 SqueezeV3 Unsqueeze UnsqueezeV2 UnsqueezeV3".split()
)
_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def round_up(size: int, unit: int) -> int:
    """The next multiple of `unit`."""
    return -(-size // unit) * unit


def block_size(size: int) -> int:
    """What a tensor of so many bytes takes in feature memory."""
    return round_up(round_up(size, ALIGNMENT) + PADDING, BLOCK)


def op_def_of(node: Node) -> Any:
    """The message of a GE node that was read from a file."""
    return message_of(node) if node.graph.dialect == "ge" and not is_implicit(node) else None


def _stored_desc(value: Value) -> Any:
    desc = desc_of(value)
    return None if desc is None else message_of(desc)


def is_compiled(root: Graph) -> bool:
    """Whether GE has already chosen kernels for the graph."""
    return root.dialect == "ge" and any(
        (op := op_def_of(node)) is not None and (op.output_i or "_fe_imply_type" in file_attrs_of(node))
        for node in root.get_all_nodes()
    )


def shape_of(value: Value, compiled: bool) -> tuple[Any, ...] | None:
    """In a compiled graph every desc is final, so one without dims is a scalar."""
    stored = _stored_desc(value)
    if value.shape is None and compiled and stored is not None and not stored.shape.dim:
        return ()
    return value.shape


def bytes_of(value: Value, compiled: bool) -> int | None:
    """The size of a tensor's elements; None if it is not fixed, or not known."""
    shape = shape_of(value, compiled)
    dtype = value.dtype
    if shape is None or not all(isinstance(dim, int) for dim in shape):
        return None
    elements = math.prod(shape)
    if dtype is not None:
        bits = elements * _BITS.get(dtype.name, 8 * dtype.itemsize)
        return round_up(bits, 8) // 8
    # NumPy lacks the dtype. A compiled graph has the padded size, or else four bytes to an element are a guess.
    stored = _stored_desc(value) if compiled else None
    if stored is None:
        return None
    return int(stored.size - PADDING if stored.size > PADDING else 4 * elements)


def is_needed(value: Value) -> bool:
    """Whether a node makes this output. An optional one that nothing reads may have no type."""
    if value.is_read or value.index == 0:
        return True
    return value.shape is not None and value.dtype is not None and bool(value.name)


def why_dynamic(graph: Graph, compiled: bool) -> str | None:
    """The first node that makes a graph dynamic, and how."""
    annotation = dialect_of(graph).annotation
    for each in graphs_in(graph):
        for node in each.topological_order():
            for flag in ("_force_unknown_shape", "_is_unknown_shape"):
                if is_set(annotation(node, flag)):
                    return f"{node.label} has {flag}"
            if node.is_output:
                continue
            for value in filter(is_needed, node.outputs):
                if bytes_of(value, compiled) is not None:
                    continue
                shape = shape_of(value, compiled)
                if shape is not None and not all(isinstance(dim, int) for dim in shape):
                    return f"{node.label} gives the shape {format_shape(shape)}"
                return f"the type of what {node.label} gives is not known"
    return None


def is_set(flag: object) -> bool:
    """Whether an attribute, or ONNX metadata, says yes."""
    return flag.lower() in ("1", "true") if isinstance(flag, str) else bool(flag)


def is_view(node: Node) -> bool:
    """Whether it only gives its input another shape."""
    return node.type in _VIEWS and not node.domain and bool(node.inputs)


def alias_of(value: Value) -> Value | None:
    """The input whose memory an output shares: that of a view, or the one of the same name in a reference operator."""
    node = value.producer
    if node is None or not node.is_operator:
        return None
    if is_view(node):
        return None if value.index else node.inputs[0]
    if node.graph.dialect != "ge":
        return None
    if name := _reference_name(node, value.index):
        return next((port.value for port in node.in_ports if port.name == name), None)
    if attrs_of(node).get("reference") and value.index == 0 and node.inputs:
        return node.inputs[0]
    return None


def _reference_name(node: Node, index: int) -> str | None:
    """The name of an output, if the node is one that may write to its inputs."""
    prototype = prototype_of(node)
    if prototype is not None:
        return prototype.outputs[index].name if index < len(prototype.outputs) and node.is_stateful else None
    attrs = attrs_of(node)
    if not attrs.get("reference"):
        return None
    names: dict[int, str] = dict(
        zip(attrs.get("_output_name_value", ()), attrs.get("_output_name_key", ()), strict=False)
    )
    return names.get(index)


def foldable(graph: Graph) -> set[Node]:
    """The operators that GE computes while it compiles, however large their results."""
    folded: set[Node] = set()
    for each in graphs_in(graph):
        for node in filter(_may_be_folded, each.topological_order()):
            elements = node.outputs[0].elements if len(node.outputs) == 1 else None
            is_inferred = elements is not None and all(isinstance(element, int) for element in elements)
            reads_constants = all(value.is_const or value.producer in folded for value in node.inputs if value)
            if (is_inferred or reads_constants) and not node.is_stateful:
                folded.add(node)
    return folded


def _may_be_folded(node: Node) -> bool:
    if not node.is_operator or node.subgraphs or not node.outputs or not any(node.inputs):
        return False
    # Quantised weights stay quantised.
    return "QuantizeLinear" not in node.type and "DequantizeLinear" not in node.type
