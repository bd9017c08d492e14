"""Operands for GE's own operators, where their ports or attributes differ from a portable operator's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gerewrite.dialects.namespace import table_of
from gerewrite.ops import OPERATORS
from gerewrite.ops.library import elementwise, movement, products, reductions, reshape
from gerewrite.ops.sites import Operands, OperandSource, Type

_FLAG = (False, True)


def operands_of(type: str) -> Operands | None:
    """How to grow the operands of a native type, if they need more than to broadcast."""
    if type in _IRREGULAR:
        return _IRREGULAR[type]
    alias = table_of("ge").aliases.get(type)
    return None if alias is None else alias.operands


def _product(site: OperandSource, want: Type, *, flags: Sequence[str], ranks: dict[int, float] | None = None) -> Type:
    swaps = [bool(site.attr(flag, _FLAG)) for flag in flags]
    return products.grow_factors(site, want, swaps, ranks)


def _matmul(site: OperandSource, want: Type) -> None:
    dtype, shape = _product(site, want, flags=("transpose_x1", "transpose_x2"))
    site.operand(2, dtype, shape[1:])


def _batch_matmul(site: OperandSource, want: Type) -> None:
    dtype, shape = _product(site, want, flags=("adj_x1", "adj_x2"), ranks={3: 4, 4: 1})
    site.operand(2, dtype, shape[1:])


def _gemm(site: OperandSource, want: Type) -> None:
    result = _product(site, want, flags=("transpose_a", "transpose_b"))
    products.grow_addend(site, result)
    for port in (3, 4):
        site.constant(port, site.pick(str(port), (1, 2)), result.dtype)


def _conv_2d(site: OperandSource, want: Type) -> None:
    group = site.attr("groups", (1, 2), 1)
    dtype, shape = site.operand(0, want.dtype, (1, 2 * group, 5, 5))
    site.operand(1, dtype, (2 * group, shape[1] // group, 2, 2), const=0.7)
    site.operand(2, dtype, (2 * group,), const=0.7)
    site.set_attr("strides", site.attr("strides", ([1] * 4, [1, 1, 2, 1]), [1] * 4))
    site.set_attr("pads", site.attr("pads", ([0] * 4, [0, 1, 1, 0]), [0] * 4))
    site.attr("dilations", ([1] * 4, [1, 1, 1, 2]))
    site.set_attr("data_format", site.attr("data_format", ("NCHW",), "NCHW"))


def _reduce(site: OperandSource, want: Type, *, may_be_empty: bool) -> None:
    keeps = site.attr("keep_dims", (True, False), False)
    rank = reductions.grow_reduced(site, want, keeps=keeps, may_be_empty=may_be_empty)
    site.constant(1, site.some_axes("axes", range(rank), rank))


_AS_PORTABLE = {"ClipByValue": "Clip", "TransposeD": "Transpose", "Unsqueeze": "Unsqueeze"}
_IRREGULAR: dict[str, Operands | None] = {
    **{type: OPERATORS[name].operands for type, name in _AS_PORTABLE.items()},
    **dict.fromkeys(("MatMul", "MatMulV2", "MatMulV3"), _matmul),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2"), _batch_matmul),
    **dict.fromkeys(("ConcatD", "ConcatV2D"), partial(movement.concat_operands, key="concat_dim")),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), partial(_reduce, may_be_empty=False)),
    "Cast": partial(elementwise.grow_cast, key="dst_type"),
    "Concat": partial(movement.concat_operands, axis_port=0),
    "ConcatV2": partial(movement.concat_operands, axis_port=-1),
    "Conv2D": _conv_2d,
    "GEMM": _gemm,
    "ReduceSum": partial(_reduce, may_be_empty=True),
    "Reshape": partial(reshape.grow_reshape, allowzero=0),
    "Squeeze": partial(movement.squeeze_operands, key="axis"),
    "Transpose": partial(movement.transpose_operands, perm_is_input=True),
}
