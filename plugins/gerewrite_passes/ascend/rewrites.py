"""Opt-in rewrites that Ascend users often make by hand. Whether one is faster depends on the model and the chip."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gerewrite import (
    Graph,
    Node,
    Value,
    as_ints,
    call_of,
    decline,
    graph_pass,
    has_one_reader,
    is_float,
    is_movable,
    is_positive,
    is_replaceable,
    node_rule,
    one_of,
    op,
    require,
    require_one_reader,
    require_positive,
    rule,
)
from gerewrite_passes._values import Array, Attrs, is_own_weight, made_by, rounded
from gerewrite_passes.fold.affine import read_batch_norm


@rule(lambda x, w, group, b=None, **attrs: op.Conv(x, w, b, group=group, **attrs), opt_in=True, only=is_replaceable)
def split_grouped_conv(x: Value, w: Value, b: Value | None, group: int, attrs: Attrs) -> Value:
    """Run each group of a grouped convolution as a convolution of its own."""
    require(group > 1, "it has one group")
    parts = zip(op.Split(x, num_outputs=group, axis=1), _equal_parts(w, group), _equal_parts(b, group), strict=True)
    return op.Concat(*(op.Conv(*operands, **attrs) for operands in parts), axis=1)


def _equal_parts(value: Value | None, count: int) -> Sequence[Value | Array | None]:
    """An optional operand in equal parts along its first axis. A weight is split at once."""
    if value is None:
        return [None] * count
    if value.const is not None and is_own_weight(value):
        return np.split(value.const, count)
    return list(op.Split(value, num_outputs=count, axis=0))


def _parts(value: Value | None, sizes: list[int], axis: int) -> Sequence[Value | Array | None]:
    """An optional operand in parts of these sizes. A weight is split at once."""
    if value is None:
        return [None] * len(sizes)
    if value.const is not None and is_own_weight(value):
        return np.split(value.const, list(accumulate(sizes))[:-1], axis)
    return list(op.Split(value, split=sizes, axis=axis))


class Projection(NamedTuple):
    """`x @ w + b` with a matrix of fixed shape, which is stored transposed if `column_axis` is 0."""

    x: Value
    w: Value
    b: Value | None
    column_axis: int


def _projection(node: Node | None) -> Projection | None:
    if node is None or not is_movable(node):
        return None
    if call := node.portable(op.MatMul):
        found = Projection(call.inputs[0], call.inputs[1], None, 1)
    elif (call := node.portable(op.Gemm)) and [call.attrs[key] for key in ("alpha", "beta", "transA")] == [1, 1, 0]:
        found = Projection(call.inputs[0], call.inputs[1], call.inputs[2], 1 - call.attrs["transB"])
    else:
        return None
    sizes = as_ints(found.w.shape)
    if not found.x.rank or sizes is None or len(sizes) != 2 or 0 in sizes:
        return None
    return found if found.b is None or found.b.shape == (sizes[found.column_axis],) else None


def _project(x: Value, w: Value | Array | None, b: Value | Array | None, column_axis: int) -> Value:
    if b is None and column_axis == 1:
        return op.MatMul(x, w)
    return op.Gemm(x, w, b, transB=1 - column_axis)


@graph_pass(opt_in=True)
def merge_parallel_matmuls(graph: Graph) -> None:
    """Multiply a tensor once by several constant matrices side by side, and split the result."""
    # By input, presence of a bias and layout: each product's weights and bias.
    groups: dict[tuple[Value, bool, int], dict[Node, list[Array]]] = {}
    for node in dict.fromkeys((*graph.find(op.MatMul), *graph.find(op.Gemm), *graph.find(op.Linear))):
        found = _projection(node)
        if found is None or not node.outputs[0].is_read or found.x.graph is not graph:
            continue
        weights = [each for each in (found.w, found.b) if each is not None]
        arrays = [each.const for each in weights if is_own_weight(each) and each.const is not None]
        if len(arrays) == len(weights):
            groups.setdefault((found.x, found.b is not None, found.column_axis), {})[node] = arrays
    for (_, has_bias, column_axis), members in groups.items():
        if len(members) < 2:
            continue
        # An earlier merge may have replaced the input.
        x = next(iter(members)).in_ports[0].value
        matrices = [arrays[0] for arrays in members.values()]
        bias = np.concatenate([arrays[1] for arrays in members.values()]) if has_bias else None
        merged = _project(x, np.concatenate(matrices, column_axis), bias, column_axis)
        columns = [matrix.shape[column_axis] for matrix in matrices]
        replace_all(graph, list(members), op.Split(merged, split=columns, axis=(x.rank or 0) - 1))


def replace_all(graph: Graph, nodes: Sequence[Node], values: Sequence[Value]) -> None:
    """Replace each node with a value, and remove the constants that only it read."""
    for node, value in zip(nodes, values, strict=True):
        constants = dict.fromkeys(port.value for port in node.in_ports if port.value.is_const)
        graph.replace_uses(node.outputs[0], value)
        graph.remove_node(node)
        for each in constants:
            if not each.is_read and each.producer is not None:
                each.graph.remove_node(each.producer)


@node_rule(op.Split, opt_in=True, only=is_replaceable)
def split_parallel_matmuls(node: Node) -> tuple[Value, ...]:
    """Give each part of a product that is split by columns a product of its own."""
    call = node.portable(op.Split)
    if call is None or len(node.outputs) < 2:
        decline("it is not a plain Split into several parts", matched=False)
    whole = call.inputs[0]
    (x, w, b, column_axis), addend = _projection_and_addend(whole)
    require(whole.rank and call.attrs["axis"] % whole.rank == whole.rank - 1, "it does not split the columns")
    require_one_reader(whole)
    sizes = as_ints([value.shape[-1] if value.shape else None for value in node.outputs])
    if sizes is None or 0 in sizes:
        decline("a part is empty, or its size is not fixed")
    parts = zip(_parts(w, sizes, column_axis), _parts(b, sizes, 0), _parts(addend, sizes, 0), strict=True)
    results = []
    for weights, bias, extra in parts:
        product = _project(x, weights, bias, column_axis)
        results.append(product if extra is None else product + extra)
    return tuple(results)


def _projection_and_addend(value: Value) -> tuple[Projection, Value | None]:
    """The product that makes a value, and what a separate Add gives each of its columns."""
    if found := _projection(value.producer):
        return found, None
    if add := value.producer and value.producer.portable(op.Add):
        product, addend = sorted(add.inputs, key=lambda each: each.is_const)
        found = _projection(product.producer)
        if found and has_one_reader(product) and product.shape and addend.shape == product.shape[-1:]:
            return found, addend
    decline("what it splits is not a product with a fixed matrix", matched=False)


@rule(lambda x, w, b=None: one_of(op.MatMul(x, w) + b, op.MatMul(x, w)), opt_in=True, only=is_replaceable)
def flatten_batched_matmul(x: Value, w: Value, b: Value | None) -> Value:
    """Run [batch, rows, k] @ [k, n] as one product of two matrices."""
    shape, sizes = x.shape or (), as_ints(w.shape) or []
    require(len(shape) > 2 and len(sizes) == 2 and all(sizes), "it is not a batch times a fixed matrix")
    inner, columns = sizes
    require(b is None or (is_float(x) and b.shape == (columns,)), "not one bias per column")
    last = shape[-1]
    require(isinstance(last, int) or last.is_unknown, "the inner size of the batch is a named one")
    leading = [dim if isinstance(dim, int) else -1 for dim in shape[:-1]]
    require(0 not in leading, "the batch is empty")
    product = _project(op.Reshape(x, [-1, inner]), w, b, column_axis=1)
    if leading.count(-1) <= 1:
        return op.Reshape(product, [*leading, columns])
    # A 0 in a target copies a dim of the product, which is right only for the first.
    needs_allowzero = not all(map(is_positive, shape[1:-1]))
    if (x.graph.opset or 14) < 14:
        require_positive(shape[1:-1], "the rows may be none, and before opset 14 a Reshape cannot say so")
    target = op.Concat(op.Gather(op.Shape(x), list(range(len(leading)))), np.array([columns], np.int64), axis=0)
    return op.Reshape(product, target, allowzero=int(needs_allowzero))


@node_rule(op.Transpose, opt_in=True, only=is_replaceable)
def batch_norm_between_transposes(node: Node) -> Value:
    """Run a BatchNorm between two Transposes as a Mul and an Add, which need neither."""
    last = node.portable(op.Transpose)
    value = last and last.inputs[0]
    # An activation after the BatchNorm works in any layout.
    activation = call_of(value)
    if activation is not None and activation.op.elementwise and len(activation.inputs) == 1:
        require_one_reader(activation.inputs[0])
        norm = made_by(activation.inputs[0], op.BatchNormalization)
    else:
        norm, activation = made_by(value, op.BatchNormalization), None
    first = norm and made_by(norm.inputs[0], op.Transpose)
    if last is None or value is None or norm is None or first is None or first.attrs["perm"] is None:
        decline("it follows no Transpose and BatchNorm", matched=False)
    require_one_reader(value)
    x, perm = first.inputs[0], first.attrs["perm"]
    # The channels are at this axis of `x`, and broadcast over those after it.
    shape = (-1, *[1] * (len(perm) - 1 - perm[1]))
    scale, shift = read_batch_norm(norm.inputs[1:], norm.attrs["epsilon"])
    assert scale is not None
    assert shift is not None
    result: Value = x * rounded(scale.reshape(shape), x.dtype) + rounded(shift.reshape(shape), x.dtype)
    if activation is not None:
        result = activation.op(result, **activation.attrs)
    order = [perm[axis] for axis in last.attrs["perm"]]
    return result if order == sorted(order) else op.Transpose(result, perm=order)


@rule(lambda *xs, axis: op.Relu(op.Concat(*xs, axis=axis)), opt_in=True, only=is_replaceable)
def relu_before_concat(xs: list[Value], axis: int) -> Value:
    """Apply a Relu to each operand of a Concat, where the compiler can fuse it with a convolution."""
    return op.Concat(*map(op.Relu, xs), axis=axis)
