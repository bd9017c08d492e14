"""Fusions around a matrix product."""

from __future__ import annotations

import math

import numpy as np

from gerewrite import (
    Value,
    as_ints,
    decline,
    has_one_reader,
    is_float,
    named,
    one_of,
    op,
    require,
    require_one_reader,
    require_positive,
    rule,
)
from gerewrite_passes._quantized import is_fusable, is_in_qdq_group
from gerewrite_passes._values import Attrs, Shape, with_rank

# Batches are compared matrix by matrix only up to this many.
_MAX_BATCH = 1 << 16


@rule(lambda x, w, b: op.MatMul(x, w) + b, only=lambda node: not node.has_device_format and not is_in_qdq_group(node))
def fuse_matmul_add(x: Value, w: Value, b: Value) -> Value:
    """Fuse a product of matrices and its bias into one Gemm or MatMulV2."""
    require(x.rank == 2 and w.rank == 2, "operands are not matrices")
    require(w.shape is not None and b.shape == w.shape[1:], "not one bias per column")
    return op.Linear(x, w, b)


@rule(
    lambda x, w, addend, **attrs: named("product", one_of(op.MatMul(x, w), op.Gemm(x, w, **attrs))) + addend,
    only=is_fusable,
)
def fuse_gemm_addend(x: Value, w: Value, attrs: Attrs | None, product: Value, addend: Value) -> Value:
    """Have an ONNX Gemm add anything that does not widen its product."""
    require(x.graph.dialect == "onnx", "GE's products add only one bias per column")
    require(x.rank == 2 and w.rank == 2, "operands are not matrices")
    require(has_one_reader(product) and len(product.uses) == 1, "the product has other readers")
    require(_broadcasts_into(addend.shape, product.shape), "the addend may widen the product")
    require(is_float(product), "runtimes have no Gemm for its dtype")
    return op.Gemm(x, w, addend, **{**(attrs or {}), "beta": 1.0})


def _broadcasts_into(small: Shape | None, large: Shape | None) -> bool:
    if small is None or large is None or len(small) > len(large):
        return False
    return all(a in (1, b) for a, b in zip(with_rank(small, len(large)), large, strict=True))


def _reshaped_product(a: Value, b: Value, a_shape: Value, b_shape: Value, shape: Value) -> Value:
    left, right = op.Reshape(a, a_shape), op.Reshape(b, b_shape)
    product = one_of(
        op.MatMul(named("left", left), named("right", one_of(right, b))),
        op.MatMul(named("left", a), named("right", right)),
    )
    return named("result", op.Reshape(named("product", product), shape))


@rule(_reshaped_product, shared=True, only=is_fusable)
def remove_reshapes_around_matmul(
    a: Value, b: Value, left: Value, right: Value, product: Value, result: Value
) -> Value:
    """Drop the Reshapes that only flatten a batch for a MatMul, which takes any number of leading axes itself."""
    require_one_reader(product)
    a_batch, a_matrix = _batch_and_matrix(a)
    b_batch, b_matrix = _batch_and_matrix(b)
    left_batch, left_matrix = _batch_and_matrix(left)
    right_batch, right_matrix = _batch_and_matrix(right)
    require(right_matrix == b_matrix and left_matrix[1] == a_matrix[1], "the Reshapes change the matrices")
    if all(dim == 1 for dim in (*b_batch, *right_batch)):
        # Every row meets the same matrix, however the rows are grouped.
        batch = with_rank(a_batch, len(b_batch))
    else:
        require(left_matrix == a_matrix, "the Reshapes change the matrices")
        batch = _common_batch(a_batch, b_batch, left_batch, right_batch)
    require(result.shape == (*batch, a_matrix[0], b_matrix[1]), "the last Reshape does not restore the batch")
    return op.MatMul(a, b)


@rule(
    lambda x, rows, w, b, shape: named("result", op.Reshape(op.Gemm(named("flat", op.Reshape(x, rows)), w, b), shape)),
    only=is_fusable,
)
def remove_reshapes_around_gemm(x: Value, flat: Value, w: Value, b: Value, result: Value) -> Value:
    """Turn Reshape, Gemm and Reshape into a MatMul and an Add on the whole batch."""
    batch, (rows, inner) = _batch_and_matrix(x)
    _, (_, columns) = _batch_and_matrix(w)
    require(batch and flat.shape and flat.shape[-1] == inner, "the first Reshape does not only flatten a batch")
    require(result.shape == (*batch, rows, columns), "the last Reshape does not restore the batch")
    require(b.shape == (columns,), "not one bias per column")
    return op.MatMul(x, w) + b


@rule(
    lambda x, shape, other: named(
        "result",
        one_of(
            op.MatMul(named("left", op.Expand(x, shape)), other), op.MatMul(other, named("right", op.Expand(x, shape)))
        ),
    ),
    shared=True,
    only=is_fusable,
)
def remove_expand_before_matmul(
    x: Value, other: Value, left: Value | None, right: Value | None, result: Value
) -> Value:
    """Drop an Expand of the batch where the MatMul would broadcast to the same batch anyway."""
    expanded = left or right
    assert expanded is not None
    own_batch, matrix = _batch_and_matrix(x)
    other_batch, _ = _batch_and_matrix(other)
    require(_batch_and_matrix(expanded)[1] == matrix, "the Expand changes the matrices")
    is_needless = _batch_and_matrix(result)[0] == other_batch and _broadcasts_into(own_batch, other_batch)
    require(is_needless, "the other operand does not have the whole batch")
    if right is None or own_batch:
        require_positive(other_batch, "the batch may be empty, and runtimes cannot broadcast a product to that")
    return op.MatMul(x, other) if left else op.MatMul(other, x)


def _batch_and_matrix(value: Value) -> tuple[Shape, Shape]:
    """The leading dims, and the last two."""
    if value.shape is None or len(value.shape) < 2:
        decline(f"{value.name!r} is not known to hold matrices")
    return value.shape[:-2], value.shape[-2:]


def _common_batch(a: Shape, b: Shape, left: Shape, right: Shape) -> Shape:
    """The batch of `a @ b`. Declines unless `left @ right` pairs the same matrices in the same order."""
    if a == b and left == right:
        return a
    sizes = [as_ints(batch) or [] for batch in (a, b, left, right)]
    is_small = all(0 < math.prod(each) <= _MAX_BATCH for each in sizes)
    is_fixed = as_ints((*a, *b, *left, *right)) is not None
    require(is_fixed and is_small, "the batches differ, and are not fixed and small")
    # Number the matrices of each operand, and see which numbers broadcasting brings together.
    numbers = [np.arange(math.prod(each)).reshape(each) for each in sizes]
    try:
        direct, reshaped = np.broadcast_arrays(*numbers[:2]), np.broadcast_arrays(*numbers[2:])
    except ValueError:
        decline("the batches do not broadcast without the Reshapes")
    is_same = all(np.array_equal(one.ravel(), other.ravel()) for one, other in zip(direct, reshaped, strict=True))
    require(is_same, "the Reshapes pair the matrices differently")
    return tuple(direct[0].shape)


def _product_of_transposed(a: Value, b: Value, c: Value | None = None, **attrs: object) -> Value:
    left, right = named("left", op.Transpose(a, perm=[1, 0])), named("right", op.Transpose(b, perm=[1, 0]))
    operands = ((left, right), (left, b), (a, right))
    return one_of(*(op.Gemm(*pair, c, **attrs) for pair in operands), *(op.MatMul(*pair) for pair in operands))


@rule(_product_of_transposed, shared=True, only=is_fusable)
def fold_transposes_into_gemm(
    a: Value, b: Value, c: Value | None, attrs: Attrs | None, left: Value | None, right: Value | None
) -> Value:
    """Have a product of matrices transpose its operands itself."""
    require(a.rank == 2 and b.rank == 2, "operands are not matrices")
    require(is_float(a) and is_float(b), "runtimes have no Gemm for its dtype")
    require(not (left and a.is_const) and not (right and b.is_const), "a transposed constant is left to fold_constants")
    attrs = dict(attrs or {})
    if left:
        attrs["transA"] = 1 - attrs.get("transA", 0)
    if right:
        attrs["transB"] = 1 - attrs.get("transB", 0)
    return op.Gemm(a, b, c, **attrs)
