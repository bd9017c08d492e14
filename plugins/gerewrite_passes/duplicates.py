"""Dead code, and what a graph holds or computes twice."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from gerewrite import Graph, Node, Trait, Value, graph_pass
from gerewrite_passes._guards import QUANTIZERS, Array, can_stand_for, is_ordinary, size_in_bytes

# GE's private attributes that only restate a node's ports or record its history.
_BOOKKEEPING = ("_ir_", "_input_name", "_output_name", "_opt_input", "_datadump_", "_src_out_peer", "pass_name")


@graph_pass(subgraphs=False)
def remove_dead_code(graph: Graph) -> None:
    """Remove the nodes and constants that no output needs."""
    graph.prune()


@graph_pass
def merge_equal_constants(graph: Graph) -> None:
    """Keep one of the constants that have the same dtype, shape and bytes."""
    groups: dict[Hashable, list[Value]] = {}
    for node in graph.get_direct_nodes():
        for value in node.outputs:
            if value.is_const and not value.is_output and value.uses and _is_plain(node):
                groups.setdefault((value.dtype, value.shape, value.format), []).append(value)
    for group in (group for group in groups.values() if len(group) > 1):
        # Large weights nearly always differ within their first bytes, and are then not hashed.
        alike: dict[Hashable, list[Value]] = {}
        for value in group:
            if (array := value.const) is not None:
                alike.setdefault(_content(array.reshape(-1)[:128]), []).append(value)
        for values in (values for values in alike.values() if len(values) > 1):
            first: dict[Hashable, Value] = {}
            for value in values:
                kept = first.setdefault(_content(value.const) if (size_in_bytes(value) or 0) > 128 else None, value)
                if kept is not value and value.producer is not None and can_stand_for(kept, value):
                    graph.replace_uses(value, kept)
                    graph.remove_node(value.producer)


def _is_plain(const: Node) -> bool:
    return const.graph.dialect == "onnx" or (is_ordinary(const) and not const.get_out_control_nodes())


@graph_pass
def merge_common_subexpressions(graph: Graph) -> None:
    """Keep one of the nodes that apply the same operator, with the same attributes, to the same inputs."""
    groups: dict[Hashable, list[Node]] = {}
    seen: dict[Hashable, Node] = {}
    for node in graph.topological_order():
        if not node.in_ports or not node.outputs or node.is_output or node.subgraphs or node.type in QUANTIZERS:
            continue
        # Most nodes have no rival with the same inputs, and their attributes need not be read.
        rivals = groups.setdefault(key := (node.type, node.domain, _operands(node), len(node.outputs)), [])
        rivals.append(node)
        if (
            len(rivals) == 1
            or node.is_stateful
            or not is_ordinary(node)
            or not any(value.uses for value in node.outputs)
        ):
            continue
        if len(rivals) == 2 and is_ordinary(rivals[0]) and any(value.uses for value in rivals[0].outputs):
            seen.setdefault((key, _recipe(rivals[0])), rivals[0])
        first = seen.setdefault((key, _recipe(node)), node)
        pairs = [(new, old) for new, old in zip(first.outputs, node.outputs, strict=True) if old.uses]
        if first is not node and all(new.name and can_stand_for(new, old) for new, old in pairs):
            for new, old in pairs:
                graph.replace_uses(old, new)
            graph.remove_node(node)


def _operands(node: Node) -> Hashable:
    inputs = node.inputs
    # Where NaN is unspecified, a runtime may go by the order. A sum of three rounds by it.
    is_commutative = len(inputs) == 2 and Trait.COMMUTATIVE in node.traits and Trait.NAN_UNSPECIFIED not in node.traits
    return frozenset(inputs) if is_commutative else inputs


def _recipe(node: Node) -> Hashable:
    call = node.portable() if node.graph.dialect == "onnx" and not node.domain else None
    attrs = {**node.attrs, **(call.attrs if call else {})}
    is_ge = node.graph.dialect != "onnx"
    ports = [(each.index, is_ge and node.get_input_desc(each.index).format) for each in node.in_ports]
    listed = ((key, _frozen(attrs[key])) for key in sorted(attrs) if not key.startswith(_BOOKKEEPING))
    return (
        node.overload,
        *listed,
        *ports,
        *(value.format for value in node.outputs),
        *(value.dtype for value in node.outputs),
    )


def _frozen(attribute: Any) -> Hashable:
    if isinstance(attribute, list):
        return tuple(map(_frozen, attribute))
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, _content(attribute)
    # 0.0 and -0.0 are equal, and not the same.
    return repr(attribute) if isinstance(attribute, int | float | str | bytes | np.dtype) else object()


def _content(array: Array | None) -> Hashable:
    if array is None or array.dtype == object:
        return object() if array is None else tuple(array.ravel().tolist())
    return (
        array.tobytes()
        if array.nbytes <= 1024
        else hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()
    )


@graph_pass
def remove_idle_control_edges(graph: Graph) -> None:
    """Remove a control edge that runs beside a data edge."""
    for node in graph.get_direct_nodes():
        for before in node.get_in_control_nodes():
            is_read = any(port.value.producer is before for port in node.in_ports)
            if is_read and not any(
                each.is_stateful or each.has_device_format or each.type in ("Switch", "Merge")
                for each in (before, node)
            ):
                graph.remove_edge(before, -1, node, -1)
