"""Fusions around a matrix product."""

from gerewrite import Value, op, require, rule


@rule(lambda x, w, b: op.MatMul(x, w) + b)
def fuse_matmul_add(x: Value, w: Value, b: Value) -> Value:
    """Fuse a product of matrices and its bias into one Gemm or MatMulV2."""
    require(x.rank == 2 and w.rank == 2, "operands are not matrices")
    require(w.shape is not None and b.shape == w.shape[1:], "not one bias per column")
    return op.Linear(x, w, b)
