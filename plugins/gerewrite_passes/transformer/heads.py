"""The roundabout ways in which exporters split and transpose attention's operands, each brought to one form."""

from __future__ import annotations

import numpy as np

from gerewrite import Node, Value, decline, named, node_rule, one_of, op, require, rule
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._values import made_by
from gerewrite_passes.transformer import _columns


@node_rule(op.Reshape, only=is_fusable)
def unpack_heads(node: Node) -> Value:
    """Take the queries, the keys or the values from a packed tensor in one step."""
    result = node.outputs[0]
    require(result.rank == 3, "its result is not [batch, tokens, features]", matched=False)
    steps = list(_columns.sources_of(result))
    for packed in reversed(steps[2:]):
        numbers = _columns.columns_of(result, packed) if packed.rank == 3 else None
        if numbers and packed.shape is not None and len(set(numbers)) == len(numbers) != packed.shape[2]:
            break
    else:
        decline("it does not pick columns of a packed tensor", matched=False)
    start = numbers[0] - 1
    if numbers == _columns.span(start, start + len(numbers)):
        return op.Slice(packed, [start], [start + len(numbers)], [2])
    require(_is_product_with_weights(packed), "the columns are scattered, and cannot be picked from a weight instead")
    return op.Gather(packed, np.array(numbers) - 1, axis=2)


def _is_product_with_weights(value: Value) -> bool:
    if add := made_by(value, op.Add):
        variables = [each for each in add.inputs if each.const is None or each.rank != 1]
        if len(variables) == 1:
            value = variables[0]
    call = made_by(value, op.MatMul)
    return call is not None and call.inputs[1].const is not None and call.inputs[1].rank == 2


def _columns_of_product(x: Value, w: Value, bias: Value, columns: Value) -> Value:
    product = x @ w
    return op.Gather(named("packed", one_of(product + bias, product)), columns, axis=-1)


@rule(_columns_of_product, shared=True, only=is_fusable)
def fold_gather_into_matmul(x: Value, w: Value, bias: Value | None, columns: Value, packed: Value) -> Value:
    """Compute only the columns of a product that are picked from it."""
    weights, picked = w.const, columns.const
    if weights is None or picked is None or weights.ndim != 2 or picked.ndim != 1:
        decline("the weight or the columns are not constant")
    require(bias is None or (bias.const is not None and bias.shape == weights.shape[1:]), "not one bias per column")
    require(all(-weights.shape[1] <= column < weights.shape[1] for column in picked), "a column is out of range")
    readers = [use.node.portable() for use in packed.uses]
    only_moved = all(call is not None and call.op in (op.Gather, op.Reshape) for call in readers)
    require(only_moved and len(picked) * 3 <= weights.shape[1] * 2, "most of the product is needed all the same")
    product = x @ weights[:, picked]
    return product if bias is None or bias.const is None else product + bias.const[picked]
