"""Trilu: the upper or the lower triangle of each matrix, with zeros elsewhere."""

from __future__ import annotations

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import format_shape
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.declaration import Flag, Sizes, declare
from gerewrite.ops.portable import Mismatch, op
from gerewrite.ops.sites import OperandSource, Type


def _operands(site: OperandSource, want: Type) -> None:
    site.operand(0, want.dtype, site.with_rank(want.shape, 2))
    site.constant(1, site.pick("k", (0, 1, -1, 5)))


def _body(x: Value, k: Value | None, *, upper: int) -> list[Value]:
    shape = op.Shape(x)
    rows, columns = (op.Range(0, op.Gather(shape, axis), 1) for axis in (-2, -1))
    # The number of the diagonal that each element lies on.
    diagonal = columns - op.Unsqueeze(rows, axes=[1])
    is_beyond = op.Less if upper else op.Greater
    return [op.Where(is_beyond(diagonal, 0 if k is None else k), 0, x)]


@declare("Trilu", Trait.SELECTS | Trait.KEEPS_MAGNITUDE | Trait.COMPUTES_NOTHING, body=_body, operands=_operands)
def _trilu(x: Facts, k: Sizes | None = None, *, upper: Flag = 1) -> Facts:
    if x.shape is not None and len(x.shape) < 2:
        raise Mismatch(f"{format_shape(x.shape)} holds no matrix")
    return Facts(x.dtype, x.shape)
