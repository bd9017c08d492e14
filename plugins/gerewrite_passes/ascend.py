"""Opt-in rewrites that Ascend users often make by hand. Whether one is faster depends on the model and the chip."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from gerewrite import Graph, Node, Value, graph_pass, one_of, op, require
from gerewrite_passes._guards import (
    fixed,
    has_one_reader,
    is_float,
    is_ordinary,
    is_own_weight,
    is_positive,
    node_rule,
    padded,
    rule,
)


@rule(lambda x, w, b=None, **attrs: op.Conv(x, w, b, **attrs), opt_in=True)
def conv1d_to_conv2d(x: Value, w: Value, b: Value | None, attrs: dict[str, Any]) -> Value:
    """Run a 1-D convolution as a 2-D one of height 1."""
    require(w.rank == 3, "it is not one-dimensional")
    lifted: dict[str, Any] = {key: [1, *attrs[key]] for key in ("strides", "dilations", "kernel_shape") if key in attrs}
    lifted["pads"] = [0, attrs["pads"][0], 0, attrs["pads"][1]]
    filters = op.Unsqueeze(w, axes=[2]) if w.const is None or not is_own_weight(w) else w.const[:, :, None]
    return op.Squeeze(op.Conv(op.Unsqueeze(x, axes=[2]), filters, b, **{**attrs, **lifted}), axes=[2])


@rule(lambda x, w, group, b=None, **attrs: op.Conv(x, w, b, group=group, **attrs), opt_in=True)
def split_grouped_conv(x: Value, w: Value, b: Value | None, group: int, attrs: dict[str, Any]) -> Value:
    """Run each group of a grouped convolution as a convolution of its own."""
    require(group > 1, "it has one group")
    parts = zip(op.Split(x, num_outputs=group, axis=1), _parts(w, group, 0), _parts(b, group, 0), strict=True)
    return op.Concat(*(op.Conv(*operands, **attrs) for operands in parts), axis=1)


def _parts(value: Value | None, sizes: int | list[int], axis: int) -> Any:
    """A tensor in parts: so many, or of these sizes."""
    if value is None:
        return [None] * (sizes if isinstance(sizes, int) else len(sizes))
    if value.const is not None and is_own_weight(value):
        return np.split(value.const, sizes if isinstance(sizes, int) else list(accumulate(sizes))[:-1], axis)
    return op.Split(value, axis=axis, **{"num_outputs" if isinstance(sizes, int) else "split": sizes})


def _projection(node: Node | None) -> tuple[Value, Value, Value | None, int] | None:
    """The input, the weights and the bias of a plain product with a matrix, and whether that is transposed."""
    call = node and is_ordinary(node) and (node.portable(op.MatMul) or node.portable(op.Gemm))
    if not call:
        return None
    x, w, b = padded(call.inputs, 3)
    swapped = call.attrs.get("transB", 0)
    is_plain = not call.attrs or (call.attrs["alpha"], call.attrs["beta"], call.attrs["transA"]) == (1, 1, 0)
    if not is_plain or not x.rank or w.rank != 2 or fixed(w.shape) is None or 0 in w.shape:
        return None
    return (x, w, b, swapped) if b is None or b.shape == (w.shape[1 - swapped],) else None


def _project(x: Value, w: Any, b: Any, swapped: int) -> Value:
    return op.Gemm(x, w, b, transB=swapped) if swapped or b is not None else op.MatMul(x, w)


@graph_pass(opt_in=True)
def merge_parallel_matmuls(graph: Graph) -> None:
    """Multiply a tensor once by several constant matrices side by side, and split the result."""
    groups: dict[tuple[Value, bool, int], list[tuple[Node, Value, Any, Any]]] = {}
    for node in dict.fromkeys((*graph.find(op.MatMul), *graph.find(op.Gemm), *graph.find(op.Linear))):
        if (found := _projection(node)) is not None and node.outputs[0].uses:
            x, w, b, swapped = found
            if x.graph is graph and all(
                each.const is not None and is_own_weight(each) for each in filter(None, (w, b))
            ):
                groups.setdefault((x, b is None, swapped), []).append((node, x, w.const, b and b.const))
    for (_, is_unbiased, swapped), members in groups.items():
        if len(members) > 1:
            nodes, _, weights, biases = zip(*members, strict=True)
            # An earlier merge may have replaced the input.
            x = nodes[0].inputs[0]
            merged = _project(
                x, np.concatenate(weights, 1 - swapped), None if is_unbiased else np.concatenate(biases), swapped
            )
            _replace_all(
                graph,
                nodes,
                op.Split(merged, split=[each.shape[1 - swapped] for each in weights], axis=(x.rank or 0) - 1),
            )


def _replace_all(graph: Graph, nodes: Any, values: Any) -> None:
    for node, value in zip(nodes, values, strict=True):
        constants = {each for each in node.inputs if each is not None and each.is_const}
        graph.replace_uses(node.outputs[0], value)
        graph.remove_node(node)
        for each in constants:
            if not each.uses:
                each.graph.remove_node(each.producer)


@node_rule(op.Split, opt_in=True)
def split_parallel_matmuls(node: Node) -> tuple[Value, ...] | None:
    """Give each part of a product that is split by columns a product of its own."""
    call = node.portable(op.Split)
    if (
        call is None
        or len(node.outputs) < 2
        or not (whole := call.inputs[0]).rank
        or call.attrs["axis"] % whole.rank != whole.rank - 1
    ):
        return None
    found, addend = _projection(whole.producer), None
    if found is None and (add := whole.producer and whole.producer.portable(op.Add)):
        product, addend = sorted(add.inputs, key=lambda value: value.is_const)
        found = (
            _projection(product.producer) if has_one_reader(product) and addend.shape == product.shape[-1:] else None
        )
    sizes = fixed(tuple(value.shape[-1] if value.shape else None for value in node.outputs))
    if found is None or sizes is None or 0 in sizes or not has_one_reader(whole):
        return None
    x, w, b, swapped = found
    parts = zip(_parts(w, sizes, 1 - swapped), _parts(b, sizes, 0), _parts(addend, sizes, 0), strict=True)
    return tuple(
        _project(x, weights, bias, swapped) if extra is None else _project(x, weights, bias, swapped) + extra
        for weights, bias, extra in parts
    )


@rule(lambda x, w, b=None: one_of(op.MatMul(x, w) + b, op.MatMul(x, w)), opt_in=True)
def flatten_batched_matmul(x: Value, w: Value, b: Value | None) -> Value:
    """Run [batch, rows, k] @ [k, n] as one product of two matrices."""
    shape, sizes = x.shape or (), fixed(w.shape)
    require(
        len(shape) > 2 and sizes is not None and len(sizes) == 2 and all(sizes),
        "it is not a batch times a fixed matrix",
    )
    require(b is None or (is_float(x) and w.shape and b.shape == w.shape[1:]), "not one bias per column")
    inner, columns = sizes or (0, 0)
    require(isinstance(last := shape[-1], int) or last.is_unknown, "the inner size of the batch is a named one")
    leading = [dim if isinstance(dim, int) else -1 for dim in shape[:-1]]
    require(0 not in leading, "the batch is empty")
    product = _project(op.Reshape(x, [-1, inner]), w, b, 0)
    if leading.count(-1) <= 1:
        return op.Reshape(product, [*leading, columns])
    # A 0 in a target copies a dim of the product, which is right only for the first.
    needs_allowzero = not all(map(is_positive, shape[1:-1]))
    require(
        not needs_allowzero or (x.graph.opset or 14) >= 14,
        "the rows may be none, and before opset 14 a Reshape cannot say so; --assume can rule it out",
    )
    target = op.Concat(op.Gather(op.Shape(x), list(range(len(leading)))), np.array([columns], np.int64), axis=0)
    return op.Reshape(product, target, allowzero=int(needs_allowzero))


@graph_pass(opt_in=True)
def gathers_to_split(graph: Graph) -> None:
    """Replace Gathers that take an axis apart, each a constant index or a run of them, with one Split."""
    groups: dict[tuple[Value, int], list[tuple[list[int], Node, bool]]] = {}
    for node in graph.find(op.Gather):
        call = node.portable(op.Gather)
        if call is None or not is_ordinary(node) or not node.outputs[0].uses:
            continue
        x, indices = call.inputs
        picks, size = fixed(indices.elements), x.shape[call.attrs["axis"]] if x.shape else None
        # Sizes are picked from a shape in the same way, and cost nothing.
        if (
            picks
            and indices.is_const
            and indices.rank <= 1
            and isinstance(size, int)
            and x.graph is graph
            and x.elements is None
        ):
            groups.setdefault((x, call.attrs["axis"] % x.rank), []).append(
                ([pick % size for pick in picks], node, indices.rank == 0)
            )
    for (x, axis), members in groups.items():
        runs, nodes, are_scalars = zip(*sorted(members, key=lambda member: member[0]), strict=True)
        if len(members) > 1 and [pick for run in runs for pick in run] == list(range(int((x.shape or ())[axis]))):
            parts = op.Split(nodes[0].inputs[0], split=list(map(len, runs)), axis=axis)
            _replace_all(
                graph,
                nodes,
                [
                    op.Squeeze(part, axes=[axis]) if drops else part
                    for part, drops in zip(parts, are_scalars, strict=True)
                ],
            )


@rule(lambda *xs, axis: op.Relu(op.Concat(*xs, axis=axis)), opt_in=True)
def relu_before_concat(xs: list[Value], axis: int) -> Value:
    """Apply a Relu to each operand of a Concat, where the compiler can fuse it with a convolution."""
    return op.Concat(*map(op.Relu, xs), axis=axis)
