"""The questions that a pass must ask to be safe on GE's graphs.

An ONNX node is a function of its inputs. A GE node may be more: it may write into a variable, be laid out for the
device, or lie in a branch that only a control edge marks. No comparison of values shows any of that.
"""

from __future__ import annotations

from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.ir.internals import (
    control_inputs_of,
    control_outputs_of,
    input_descs_of,
    inputs_of,
    nodes_by_type,
    readers_of,
    state_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value

# In TensorFlow's first kind of control flow, what follows one of these may never run.
_ROUTERS = frozenset({"Switch", "Merge"})
_MANY_READERS = 32


def is_replaceable(node: Node) -> bool:
    """Whether a node is only a function of its inputs, so that a rule may replace it. Pass it as `only=`.

    It may have control edges, since a rule hands those on.
    """
    if node.graph.dialect == "onnx":
        return True
    if node.has_device_format or node.type in _ROUTERS or _may_mark_branch(node):
        return False
    if node.is_stateful and not node.subgraphs:
        return False
    descs = input_descs_of(node)
    return all(value is None or _is_plain_tensor(value, descs.get(port)) for port, value in enumerate(inputs_of(node)))


def is_movable(node: Node) -> bool:
    """Whether a node is replaceable and has no control edges, so that a graph pass may merge, move or remove it."""
    return node.graph.dialect == "onnx" or (is_replaceable(node) and not _has_control_edges(node))


def may_be_overwritten(value: Value) -> bool:
    """Whether a GE reader may write into the value, which must then keep memory of its own."""
    if value.graph.dialect != "ge":
        return False
    # To ask each reader of a value, for each of its readers, is quadratic.
    if (readers := len(readers_of(value))) > _MANY_READERS:
        writers = state_of(value.graph).possible_writers(value.graph, _may_write)
        if len(writers) < readers:
            return any(value in node.inputs and _may_write(node) for node in writers)
    return any(_may_write(node) for node, _ in readers_of(value))


def _may_write(node: Node) -> bool:
    return node.has_device_format or (node.is_stateful and not node.is_output)


def can_stand_for(new: Value, old: Value) -> bool:
    """Whether the readers of `old` can read the existing value `new`, with no node put back between them."""
    if old.graph.dialect == "ge":
        same_layout = old.format in (None, "ND", new.format) or new.format in (None, "ND")
        return same_layout and not old.is_output and not may_be_overwritten(old) and not may_be_overwritten(new)
    if not old.is_output:
        return True
    # An ONNX output needs a name of its own, and a node of its own graph that makes it.
    is_computed_here = new.graph is old.graph and new.producer is not None and new.producer.type != "Data"
    is_returned_once = sum(node.is_output for node, _ in readers_of(old)) == 1
    return is_computed_here and is_returned_once and not new.is_output


def has_one_reader(value: Value) -> bool:
    """Whether at most one node reads a value, through however many ports."""
    if len(readers_of(value)) <= 1:
        return True
    first, _ = next(iter(readers_of(value)))
    return all(node is first for node, _ in readers_of(value))


def _is_plain_tensor(value: Value, desc: TensorDesc | None) -> bool:
    """Whether a port with this desc gets the value as it is: no variable's memory, and nothing to be converted."""
    producer = value.producer
    if producer is None or producer.has_device_format or (value.is_const and _may_mark_branch(producer)):
        return False
    if producer.type in ("Variable", "RefData") or producer.type.startswith(("Assign", "Scatter")):
        return False
    if desc is None:
        return True
    # Where the two ends of an edge disagree, GE inserts a conversion when it compiles.
    if desc.dtype is not None and value.dtype is not None and desc.dtype != value.dtype:
        return False
    return desc.shape is None or value.shape is None or _may_be_equal(desc.shape, value.shape)


def _has_control_edges(node: Node) -> bool:
    return bool(control_inputs_of(node) or control_outputs_of(node))


def _may_mark_branch(node: Node) -> bool:
    """Whether a control edge here may say in which branch of a Switch a node is."""
    by_type = nodes_by_type(node.graph)
    return _has_control_edges(node) and bool(by_type.get("Switch") or by_type.get("RefSwitch"))


def _may_be_equal(a: tuple[Dim, ...], b: tuple[Dim, ...]) -> bool:
    if len(a) != len(b):
        return False
    return all(x == y or isinstance(x, Symbol) or isinstance(y, Symbol) for x, y in zip(a, b, strict=True))
