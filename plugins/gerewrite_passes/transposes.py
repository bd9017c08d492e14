"""Transposes: merging them, and moving them until they meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite import Node, Value, op, require
from gerewrite_passes._guards import has_one_reader, is_float, is_own_weight, node_rule, rule

# No more operators than this are laid out anew in one rewrite.
_MAX_REGION = 32
_ALONG_AXIS = (op.Concat, op.Softmax, op.LogSoftmax)


@rule(lambda x, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q), shared=True)
def merge_transposes(x: Value, p: list[int], q: list[int]) -> Value:
    """Turn two Transposes into one."""
    return op.Transpose(x, perm=[p[axis] for axis in q])


@node_rule(op.Transpose)
def move_transposes(node: Node) -> Value | None:
    """Move a Transpose up through elementwise operators, where it then cancels or merges with others."""
    call = node.portable(op.Transpose)
    if call is None or call.attrs["perm"] is None:
        return None
    perm, region, leaves, stack = call.attrs["perm"], dict[Value, Any](), dict[Value, None](), [call.inputs[0]]
    while stack:
        value = stack.pop()
        inner = _movable(value, len(perm)) if len(region) < _MAX_REGION and value not in region else None
        if inner is not None and all(
            use.node is node or (use.node.outputs[:1] and use.node.outputs[0] in region) for use in value.uses
        ):
            region[value] = inner
            leaves.pop(value, None)
            stack += [each for each in _operands(inner) if each is not None]
        elif value not in region:
            leaves[value] = None
    if not region or sum(_cost(leaf, perm, region) for leaf in leaves) > 0:
        return None
    moved = {leaf: _transposed(leaf, perm) for leaf in leaves}
    for value, inner in reversed(region.items()):
        attrs = (
            {**inner.attrs, "axis": perm.index(inner.attrs["axis"] % len(perm))}
            if inner.op in _ALONG_AXIS
            else inner.attrs
        )
        moved[value] = inner.op(*(moved.get(each, each) for each in inner.inputs), **attrs)
    built: Value = moved[call.inputs[0]]
    return built


def _movable(value: Value, rank: int) -> Any:
    node = value.producer
    call = node.portable() if node is not None and value.rank == rank and node.in_ports else None
    if call is None or value.format not in (None, "ND"):
        return None
    # Before opset 13, Softmax has no axis but the last.
    return (
        call
        if call.op.elementwise or call.op is op.Concat or (call.op in _ALONG_AXIS and (value.graph.opset or 13) >= 13)
        else None
    )


def _operands(call: Any) -> Sequence[Value | None]:
    return call.inputs[:1] if call.op is op.Clip else call.inputs  # type: ignore[no-any-return]


def _source(value: Value, perm: list[int]) -> tuple[Value, list[int]] | None:
    """If a Transpose makes `value`: its input, and the order that does both in one step."""
    call = value.producer.portable(op.Transpose) if value.producer is not None else None
    if call is None or call.attrs["perm"] is None or len(call.attrs["perm"]) != len(perm):
        return None
    return call.inputs[0], [call.attrs["perm"][axis] for axis in perm]


def _is_single(value: Value) -> bool:
    return value.shape is not None and all(dim == 1 for dim in value.shape)


def _cost(leaf: Value, perm: list[int], region: dict[Value, Any]) -> int:
    """How many more Transposes there are once `leaf` is laid out anew."""
    if _is_single(leaf) or (is_own_weight(leaf) and leaf.const is not None):
        return 0
    if leaf.rank != len(perm) or (source := _source(leaf, perm)) is None:
        return 1 if leaf.rank == len(perm) else _MAX_REGION * _MAX_REGION
    goes = all(use.node.outputs[:1] and use.node.outputs[0] in region for use in leaf.uses)
    return (source[1] != sorted(perm)) - goes


def _transposed(leaf: Value, perm: list[int]) -> Any:
    if _is_single(leaf):
        return leaf
    if is_own_weight(leaf) and (array := leaf.const) is not None:
        return op.Const(value=np.transpose(array.reshape((1,) * (len(perm) - array.ndim) + array.shape), perm))
    x, both = _source(leaf, perm) or (leaf, perm)
    return x if both == sorted(both) else op.Transpose(x, perm=both)


@node_rule(op.Add, op.Sub, op.Mul, op.Div, op.Max, op.Min, op.Sum, op.Concat)
def sink_transposes(node: Node) -> Value | None:
    """Transpose a result once, where all the operands were transposed alike."""
    producers = [None if value is None else value.producer for value in node.inputs]
    if sum(each is not None and each.type.startswith("Transpose") for each in set(producers)) < 2:
        return None
    call = node.portable()
    inner = [value.producer and value.producer.portable(op.Transpose) for value in call.inputs] if call else [None]
    if call is None or not all(inner) or not all(map(has_one_reader, call.inputs)):
        return None
    perms = [each.attrs["perm"] for each in inner if each]
    require(perms[0] is not None and all(perm == perms[0] for perm in perms), "the operands are transposed differently")
    attrs = {"axis": perms[0][call.attrs["axis"]]} if call.op is op.Concat else call.attrs
    return op.Transpose(call.op(*(each.inputs[0] for each in inner if each), **attrs), perm=perms[0])


@node_rule(op.MatMul, op.Gemm)
def fold_transposes_into_gemm(node: Node) -> Value | None:
    """Have a product of matrices transpose its operands itself."""
    if not any(value and value.producer and value.producer.type.startswith("Transpose") for value in node.inputs[:2]):
        return None
    call = node.portable(op.Gemm) or node.portable(op.MatMul)
    if call is None or any(value.rank != 2 or not is_float(value) for value in call.inputs[:2]):
        return None
    inputs, attrs = list(call.inputs), dict(call.attrs)
    for port, key in enumerate(("transA", "transB")):
        source = _source(inputs[port], [1, 0])
        if source is not None and source[1] == [0, 1] and not source[0].is_const:
            inputs[port], attrs[key] = source[0], 1 - attrs.get(key, 0)
    return None if inputs == call.inputs else op.Gemm(*inputs, **attrs)
