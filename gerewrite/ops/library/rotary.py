"""RotaryEmbedding: turns pairs of each head's features by an angle that follows the token's position."""

from __future__ import annotations

from typing import Annotated

import numpy as np

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import format_shape
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import rank_of
from gerewrite.ops.algebra import common_dtype
from gerewrite.ops.declaration import Flag, declare, indices
from gerewrite.ops.portable import Inapplicable, Mismatch, op
from gerewrite.ops.sites import I64, OperandSource, Type, Unbuildable, static

# They pick rows of the two caches.
Positions = Annotated[Facts, indices(into=1, axis=0)]


def _operands(site: OperandSource, want: Type) -> None:
    rotated = site.attr("rotary_embedding_dim", (0, 2), 0)
    # Without `num_heads`, the heads have an axis of their own.
    stated_heads = site.attr("num_heads", (2, 1), 0)
    heads, width = stated_heads or site.dim("heads", least=1), max(site.pick("width", (4, 2, 6)), rotated)
    batch, length = site.dim("batch", shared=True), site.dim("length")
    is_flat = bool(stated_heads) and site.maybe("flat", 0.5)
    dtype, shape = site.operand(
        0, want.dtype, (batch, length, heads * width) if is_flat else (batch, heads, length, width)
    )
    if len(shape) == 4:
        batch, _, length, width = shape
    elif len(shape) == 3 and stated_heads:
        batch, length, width = shape[0], shape[1], shape[2] // stated_heads
    else:
        raise Unbuildable
    half = static(rotated or width) // 2
    if not half or (rotated or width) % 2:
        raise Unbuildable
    # onnxruntime wants at least as many rows as there are tokens.
    rows = 16
    for port in (1, 2):
        site.operand(port, dtype, (rows, half) if site.has(3) else (batch, length, half))
    if isinstance(batch, int) and isinstance(length, int) and site.maybe("fixed positions", 0.3):
        site.constant(3, np.arange(batch * length).reshape(batch, length) % rows)
    else:
        site.operand(3, I64, (batch, length), const=0)


def _body(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> list[Value]:
    last = x.shape[-1] if x.shape else None
    is_flat = rank_of(x) == 3
    if not isinstance(last, int) or (is_flat and num_heads < 1):
        raise Inapplicable("the width of a head is not known")
    width = last // num_heads if is_flat else last
    rotated = rotary_embedding_dim or width
    if is_flat:
        x = op.Reshape(x, [0, 0, num_heads, width])
    if position_ids is not None:
        cos_cache, sin_cache = op.Gather(cos_cache, position_ids), op.Gather(sin_cache, position_ids)
    # Every head turns alike.
    cos, sin = (op.Unsqueeze(cache, axes=[2 if is_flat else 1]) for cache in (cos_cache, sin_cache))

    if interleaved:
        first, second = (op.Slice(x, [start], [rotated], [3], [2]) for start in (0, 1))
    else:
        first, second = op.Slice(x, [0], [rotated // 2], [3]), op.Slice(x, [rotated // 2], [rotated], [3])
    turned = [cos * first - sin * second, sin * first + cos * second]
    if interleaved:
        pairs = op.Concat(*(op.Unsqueeze(each, axes=[4]) for each in turned), axis=4)
        y = op.Reshape(pairs, [0, 0, 0, rotated])
    else:
        y = op.Concat(*turned, axis=3)

    if rotated < width:
        y = op.Concat(y, op.Slice(x, [rotated], [width], [3]), axis=3)
    return [op.Reshape(y, [0, 0, last]) if is_flat else y]


@declare("RotaryEmbedding", body=_body, operands=_operands)
def _rotary_embedding(
    x: Facts,
    cos_cache: Facts,
    sin_cache: Facts,
    position_ids: Positions | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Facts:
    """`x` is [batch, heads, tokens, width], or [batch, tokens, heads * width]."""
    if x.shape is not None and len(x.shape) not in (3, 4):
        raise Mismatch(f"{format_shape(x.shape)} has neither three nor four axes")
    return Facts(common_dtype(x, cos_cache, sin_cache), x.shape)
