"""DepthToSpace: moves channels into square blocks of pixels."""

from __future__ import annotations

from typing import Literal

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import format_shape
from gerewrite.ops.algebra import unknown_shape
from gerewrite.ops.declaration import declare
from gerewrite.ops.portable import Mismatch
from gerewrite.ops.sites import OperandSource, Type


def _operands(site: OperandSource, want: Type) -> None:
    block = site.attr("blocksize", (2, 1))
    batch, _, height, width = site.with_rank(want.shape, 4, 4)
    site.operand(0, want.dtype, (batch, site.pick("channels", (2, 1)) * block * block, height, width))


@declare("DepthToSpace", operands=_operands)
def _depth_to_space(x: Facts, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Facts:
    if x.shape is None:
        return Facts(x.dtype, unknown_shape(4))
    if len(x.shape) != 4 or blocksize < 1:
        raise Mismatch(f"{format_shape(x.shape)} is no image with blocks of {blocksize}")
    batch, channels, height, width = x.shape
    return Facts(x.dtype, (batch, channels // (blocksize * blocksize), height * blocksize, width * blocksize))
