"""Dead code, and what a graph holds or computes twice."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable

import numpy as np

from gerewrite import Graph, Node, Trait, Value, can_stand_for, graph_pass, has_trait, is_movable
from gerewrite_passes._quantized import is_in_qdq_group
from gerewrite_passes._values import Array

# GE's private attributes that only repeat a node's ports or record its history.
_BOOKKEEPING = ("_ir_", "_input_name", "_output_name", "_opt_input", "_datadump_", "_src_out_peer", "pass_name")
_FIRST_ELEMENTS = 128
_MAX_UNHASHED_BYTES = 1024


@graph_pass(subgraphs=False)
def remove_dead_code(graph: Graph) -> None:
    """Remove the nodes and constants that no output needs."""
    graph.prune()


@graph_pass
def merge_equal_constants(graph: Graph) -> None:
    """Keep one of the constants that have the same dtype, shape and bytes."""
    constants = [value for node in graph.get_direct_nodes() for value in node.outputs if _is_mergeable_constant(value)]
    groups = _alike(constants, lambda value: (value.dtype, value.shape, value.format))
    # Large weights nearly always differ within their first elements, and are then not hashed.
    for part in (slice(_FIRST_ELEMENTS), slice(None)):
        key = functools.partial(_content_of, part=part)
        groups = [subgroup for group in groups for subgroup in _alike(group, key)]
    for kept, *others in groups:
        for value in others:
            if value.producer is not None and can_stand_for(kept, value):
                graph.replace_uses(value, kept)
                graph.remove_node(value.producer)


def _is_mergeable_constant(value: Value) -> bool:
    if not value.is_const or value.producer is None or value.is_output:
        return False
    return value.is_read and is_movable(value.producer)


def _alike(values: list[Value], key: Callable[[Value], Hashable]) -> list[list[Value]]:
    """The groups of two or more values with the same key."""
    groups: dict[Hashable, list[Value]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return [group for group in groups.values() if len(group) > 1]


def _content_of(constant: Value, part: slice) -> Hashable:
    """A constant whose elements the file does not hold equals no other."""
    array = constant.const
    return object() if array is None else _content(array.reshape(-1)[part])


@graph_pass
def merge_common_subexpressions(graph: Graph) -> None:
    """Keep one of the nodes that apply the same operator, with the same attributes, to the same inputs."""
    # Most nodes are alone with their type and operands, so attributes are read only once a second one comes.
    alone: dict[Hashable, Node] = {}
    by_details: dict[Hashable, dict[Hashable, Node]] = {}
    for node in graph.topological_order():
        computes_results = node.in_ports and node.outputs and not node.is_output
        if not computes_results or node.subgraphs or has_trait(node, Trait.QUANTIZES):
            continue
        key = node.type, node.domain, _operands(node), len(node.outputs)
        earliest = alone.setdefault(key, node)
        if earliest is node or not _is_mergeable(node):
            continue
        if key not in by_details:
            by_details[key] = {_details(earliest): earliest} if _is_mergeable(earliest) else {}
        kept = by_details[key].setdefault(_details(node), node)
        if kept is node:
            continue
        pairs = [(new, old) for new, old in zip(kept.outputs, node.outputs, strict=True) if old.is_read]
        # An optional output that is left out has no name.
        if all(new.name and can_stand_for(new, old) for new, old in pairs):
            for new, old in pairs:
                graph.replace_uses(old, new)
            graph.remove_node(node)


def _is_mergeable(node: Node) -> bool:
    if node.is_stateful or is_in_qdq_group(node):
        return False
    return is_movable(node) and any(value.is_read for value in node.outputs)


def _operands(node: Node) -> Hashable:
    inputs = node.inputs
    # Where NaN is unspecified, a runtime may go by the order. A sum of three rounds by it.
    is_commutative = len(inputs) == 2 and Trait.COMMUTATIVE in node.traits and Trait.NAN_UNSPECIFIED not in node.traits
    return frozenset(inputs) if is_commutative else inputs


def _details(node: Node) -> Hashable:
    """All that can tell two nodes of one type apart, other than their operands."""
    attrs = dict(node.attrs)
    if node.graph.dialect == "onnx":
        # The portable call has the defaults filled in.
        call = None if node.domain else node.portable()
        attrs |= call.attrs if call else {}
        ports: list[Hashable] = [port.index for port in node.in_ports]
    else:
        ports = [(port.index, node.get_input_desc(port.index).format) for port in node.in_ports]
    meaningful = [(key, _hashable(attrs[key])) for key in sorted(attrs) if not key.startswith(_BOOKKEEPING)]
    results = [(value.format, value.dtype) for value in node.outputs]
    return node.overload, tuple(meaningful), tuple(ports), tuple(results)


def _hashable(attribute: object) -> Hashable:
    if isinstance(attribute, list):
        return tuple(map(_hashable, attribute))
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, _content(attribute)
    if attribute is None or isinstance(attribute, int | float | str | bytes | np.dtype):
        # 0.0 and -0.0 are equal, and not the same.
        return repr(attribute)
    return object()


def _content(array: Array) -> Hashable:
    if array.dtype == object:
        return tuple(array.ravel().tolist())
    if array.nbytes <= _MAX_UNHASHED_BYTES:
        return array.tobytes()
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()


@graph_pass
def remove_idle_control_edges(graph: Graph) -> None:
    """Remove a control edge that runs beside a data edge."""
    for node in graph.get_direct_nodes():
        for before in node.get_in_control_nodes():
            is_read = any(port.value.producer is before for port in node.in_ports)
            if is_read and not _may_need_control_edges(before) and not _may_need_control_edges(node):
                graph.remove_edge(before, -1, node, -1)


def _may_need_control_edges(node: Node) -> bool:
    return node.is_stateful or node.has_device_format or node.type in ("Switch", "Merge")
