"""What the built-in passes share: which nodes they touch, and questions about constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import gerewrite
from gerewrite import Node, Pass, Symbol, Value

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Dim: TypeAlias = int | Symbol
# A rewrite may add this many bytes of constants for each node that it removes.
SLACK_BYTES = 1024
# Runtimes choose their integer kernels by these nodes, so they are neither folded nor merged.
QUANTIZERS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})
# In TensorFlow's first kind of control flow, what follows one of these may be dead.
_ROUTERS = frozenset({"Switch", "Merge"})


def is_ordinary(node: Node) -> bool:
    """Whether a node is no more than a function of its inputs, and waits for nothing else."""
    return node.graph.dialect == "onnx" or (is_replaceable(node) and not _is_ordered(node))


def is_replaceable(node: Node) -> bool:
    """Whether a node is a function of its inputs as their producers make them. A rule hands its control edges on."""
    if node.graph.dialect == "onnx":
        return True
    if node.has_device_format or node.type in _ROUTERS or _is_pivot(node) or (node.is_stateful and not node.subgraphs):
        return False
    for port in node.in_ports:
        value, producer, desc = port.value, port.value.producer, node.get_input_desc(port.index)
        if producer is None or producer.has_device_format or (value.is_const and _is_pivot(producer)):
            return False
        if producer.type in ("Variable", "RefData") or producer.type.startswith(("Assign", "Scatter")):
            return False
        if desc.dtype is not None and value.dtype is not None and desc.dtype != value.dtype:
            return False
        if desc.shape is not None and value.shape is not None and not _may_be_equal(desc.shape, value.shape):
            return False
    return True


def _is_ordered(node: Node) -> bool:
    return bool(node.get_in_control_nodes() or node.get_out_control_nodes())


def _is_pivot(node: Node) -> bool:
    """Whether a control edge here may say in which branch of a Switch a node is."""
    return _is_ordered(node) and bool(node.graph.find("Switch") or node.graph.find("RefSwitch"))


def _may_be_equal(a: tuple[Dim, ...], b: tuple[Dim, ...]) -> bool:
    return len(a) == len(b) and all(
        x == y or isinstance(x, Symbol) or isinstance(y, Symbol) for x, y in zip(a, b, strict=True)
    )


def rule(pattern: Callable[..., Any], **options: Any) -> Callable[[Callable[..., Any]], Pass]:
    """`gerewrite.rule`, for replaceable nodes only."""
    return gerewrite.rule(pattern, only=is_replaceable, **options)


def node_rule(*ops: Any, **options: Any) -> Callable[[Callable[..., Any]], Pass]:
    """`gerewrite.node_rule`, for replaceable nodes only."""
    return gerewrite.node_rule(*ops, only=is_replaceable, **options)


def may_be_overwritten(value: Value) -> bool:
    """Whether a GE reader may write into the value, which must then keep memory of its own."""
    return value.graph.dialect == "ge" and any(
        use.node.has_device_format or (use.node.is_stateful and not use.node.is_output) for use in value.uses
    )


def can_stand_for(new: Value, old: Value) -> bool:
    """Whether the readers of `old` can read the existing value `new`, with no node put back between them."""
    if old.graph.dialect == "ge":
        same_layout = old.format in (None, "ND", new.format) or new.format in (None, "ND")
        return same_layout and not old.is_output and not may_be_overwritten(old) and not may_be_overwritten(new)
    # An ONNX output needs a name of its own, and a node of its own graph that makes it.
    return not old.is_output or (
        new.graph is old.graph
        and not new.is_output
        and new.producer is not None
        and new.producer.type != "Data"
        and sum(use.node.is_output for use in old.uses) == 1
    )


def has_one_reader(value: Value) -> bool:
    """Whether all the uses of a value are ports of one node."""
    uses = value.uses
    return all(use.node is uses[0].node for use in uses)


def padded(operands: list[Any], count: int) -> list[Any]:
    """The operands, with None for each optional one that is left out."""
    return [*operands, *[None] * (count - len(operands))]


def is_float(value: Value) -> bool:
    """Whether its dtype is a floating-point one of at least 16 bits."""
    return value.dtype is not None and (value.dtype.kind == "f" or value.dtype.name == "bfloat16")


def is_positive(dim: Dim) -> bool:
    """Whether a size is certainly not 0."""
    return dim.is_positive if isinstance(dim, Symbol) else dim > 0


def fixed(dims: tuple[Dim | None, ...] | None) -> list[int] | None:
    """A shape or some elements, if all are numbers."""
    numbers = [dim for dim in dims or () if isinstance(dim, int)]
    return numbers if dims is not None and len(numbers) == len(dims) else None


def size_in_bytes(value: Value) -> int | None:
    """The size of a tensor whose type is fixed."""
    shape = fixed(value.shape)
    return None if shape is None or value.dtype is None else int(np.prod(shape, dtype=object)) * value.dtype.itemsize


def scalar(value: Value | None) -> Any:
    """The number that a constant of one element holds, or None."""
    if value is None or not value.is_const or any(dim != 1 for dim in value.shape or ()) or value.const is None:
        return None
    return value.const.item()


def is_own_weight(value: Value | None) -> bool:
    """Whether a changed copy of a constant takes its place, or is too small to matter."""
    if value is None or not value.is_const:
        return False
    return has_one_reader(value) or (size_in_bytes(value) or 0) <= 4 * SLACK_BYTES


def rounded(array: Array, dtype: Any) -> Array:
    """Computed weights in their own dtype. Declines if that dtype cannot hold them."""
    with np.errstate(all="ignore"):
        result = np.asarray(array).astype(dtype)
        error = abs(result.astype(np.float64) - array)
    gerewrite.require(np.isfinite(error).all(), "a folded weight would not be finite")
    if result.dtype == np.float16 and result.size:
        largest = abs(array).reshape(len(array) if array.ndim > 1 else 1, -1).max(1)
        gerewrite.require(((largest == 0) | (largest > 1e-4)).all(), "folded weights would underflow")
    return result
