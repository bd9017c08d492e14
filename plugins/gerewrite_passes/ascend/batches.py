"""TorchAir merges the batch and the heads into one axis for each product. The fusion of attention needs them apart."""

from __future__ import annotations

import numpy as np

from gerewrite import Value, as_ints, decline, has_one_reader, named, op, require, rule
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._targets import for_ascend
from gerewrite_passes._values import made_by

_RESHAPES = (op.Reshape, op.Squeeze, op.Unsqueeze, op.Flatten)


@rule(lambda left, right: named("product", left @ right), only=is_fusable, when=for_ascend)
def unflatten_batched_matmul(left: Value, right: Value, product: Value) -> Value:
    """Multiply with an axis each for the batch and the heads, where Reshapes have merged the two."""
    operands = (left, right)
    stacks = [each for each in operands if each.rank != 4]
    are_reshaped = stacks and all(each.rank == 3 and made_by(each, *_RESHAPES) for each in stacks)
    require(are_reshaped, "its operands are not reshaped to three axes", matched=False)
    unflattened = (each for each in map(_source, operands) if each.rank == 4)
    model = next((each for each in unflattened if all(_has_batch_of(stack, each) for stack in stacks)), None)
    if model is None:
        decline("its first axis is not the batch and the heads of an operand")
    y = op.MatMul(*(each if each.rank == 4 else _with_batch_of(each, model) for each in operands))
    if len(stacks) == 1:
        require(y.shape == product.shape, "the batch is broadcast")
        return y
    is_reshaped = has_one_reader(product) and product.uses and product.uses[0].node.portable(op.Reshape)
    require(is_reshaped, "no Reshape follows, with which the new one could merge")
    return _reshaped(y, op.Concat(op.Shape(left, end=2), op.Shape(right, start=2), axis=0))


def _source(operand: Value) -> Value:
    """What an operand of three axes is reshaped from."""
    call = made_by(operand, *_RESHAPES)
    return operand if call is None or operand.rank == 4 else call.inputs[0]


def _has_batch_of(stack: Value, model: Value) -> bool:
    assert stack.shape is not None
    assert model.shape is not None
    return stack.shape[0] == model.shape[0] * model.shape[1]


def _with_batch_of(stack: Value, model: Value) -> Value:
    """The same matrices, under the first two axes of `model`."""
    source = _source(stack)
    assert stack.shape is not None
    assert model.shape is not None
    if source.shape == (*model.shape[:2], *stack.shape[1:]):
        return source
    # Sizes that are read from the source leave the stack without a reader.
    measured = source if source.shape and source.shape[-2:] == stack.shape[1:] else stack
    return _reshaped(source, op.Concat(op.Shape(model, end=2), op.Shape(measured, start=-2), axis=0))


def _reshaped(x: Value, sizes: Value) -> Value:
    fixed = as_ints(sizes.elements)
    return op.Reshape(x, np.array(fixed, np.int64)) if fixed and all(fixed) else op.Reshape(x, sizes, allowzero=1)
