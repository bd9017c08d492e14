"""Operators that make or take int8. Those for int4 and float8 have no meaning here."""

from __future__ import annotations

from typing import Any

import numpy as np

from gerewrite.dialects.ge.meanings.registry import like, means, swap_last_axes, wide
from gerewrite.dialects.ge.meanings.transformer import residual_sum, rms_normalised
from gerewrite.dialects.ge.nodes import attr, named_dtype, operand, port_format
from gerewrite.ir.desc import is_float
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, dtype_of, rank_of, shape_of
from gerewrite.ops.algebra import axis_of
from gerewrite.ops.portable import Inapplicable

_INT8 = np.dtype(np.int8)
# A cast to an integer truncates, so that mode needs no operator of its own.
_ROUNDINGS = {"round": "Round", "floor": "Floor", "ceil": "Ceil", "trunc": "Identity"}
# The fields of a packed scale: the upper 19 bits of a float32, and a signed offset. Bit 46 is a flag.
_FRACTION, _EXPONENT, _SIGN, _OFFSET = range(13, 23), range(23, 31), range(31, 32), range(37, 46)
_FLAG_BIT = 46


def _to_int8(x: Input, round_mode: str = "round") -> Any:
    rounding = _ROUNDINGS.get(str(round_mode).lower())
    if rounding is None:
        raise Inapplicable(f"its round_mode is {round_mode}")
    return op.Cast(op.Clip(getattr(op, rounding)(x), -128, 127), to=_INT8)


def _require_int8(*dtypes: object) -> None:
    if any(dtype != _INT8 for dtype in dtypes):
        raise Inapplicable("it is not for int8")


def _f32(x: Input) -> Any:
    return op.Cast(x, to=np.float32)


def _plus(x: Input, addend: Input | None) -> Any:
    return x if addend is None else x + like(addend, x)


def _along(vector: Input, axis: int, x: Input) -> Any:
    """A vector, shaped to lie along an axis of `x`. What has another rank is broadcast as it is."""
    later = rank_of(x) - 1 - axis_of(axis, rank_of(x))
    return op.Unsqueeze(vector, axes=list(range(1, later + 1))) if later and rank_of(vector) == 1 else vector


def _scale_and_offset(node: Node, port: int, scale: Input, *, may_have_offset: bool) -> tuple[Any, Any]:
    """A scale as float32, and if it is a packed one that may have an offset, that offset."""
    if is_float(dtype_of(scale)):
        return _f32(scale), None
    # Drawn integers would all be scales of zero, which hide every fault. So it must be a constant.
    source = operand(node, port)
    stored = None if source is None else source.const
    if stored is None or stored.dtype.itemsize != 8:
        raise Inapplicable("its packed scale is no constant")
    known_bits = [*range(32), _FLAG_BIT, *(_OFFSET if may_have_offset else ())]
    if np.any(stored.astype(np.uint64) & ~np.uint64(sum(1 << bit for bit in known_bits))):
        raise Inapplicable("its packed scale has further fields")
    packed = op.Cast(scale, to=np.int64)
    fraction, exponent, sign, offset = (
        op.Cast(op.Mod(packed / (1 << bits.start), 1 << len(bits)), to=np.float64)
        for bits in (_FRACTION, _EXPONENT, _SIGN, _OFFSET)
    )
    # An exponent of 0 has no leading one, and counts as 1.
    magnitude = (op.Sign(exponent) + fraction / 1024) * 2 ** (op.Max(exponent, 1) - 127)
    signed_offset = offset - op.Floor(offset / 256) * 512
    return _f32(magnitude * (1 - 2 * sign)), _f32(signed_offset) if may_have_offset else None


@means("AscendQuant")
def _quantise(node: Node, x: Input) -> object:
    _require_int8(named_dtype(attr(node, "dst_type")))
    scaled = wide(x) * attr(node, "scale")
    if attr(node, "sqrt_mode"):
        scaled = scaled * attr(node, "scale")
    return _to_int8(scaled + attr(node, "offset"), attr(node, "round_mode"))


@means("AscendQuantV2")
def _quantise_by_tensors(node: Node, x: Input, scale: Input, offset: Input | None = None) -> object:
    _require_int8(named_dtype(attr(node, "dst_type")))
    x, axis = wide(x), attr(node, "axis")
    factor = like(_along(scale, axis, x), x)
    scaled = x * factor * factor if attr(node, "sqrt_mode") else x * factor
    return _to_int8(_plus(scaled, offset and _along(offset, axis, x)), attr(node, "round_mode"))


@means("AscendDequant")
def _dequantise(node: Node, x: Input, packed: Input) -> object:
    dtype = named_dtype(attr(node, "dtype"))
    if dtype_of(x) != np.int32 or not is_float(dtype):
        raise Inapplicable("it does not turn int32 into floats")
    scale, _ = _scale_and_offset(node, 1, packed, may_have_offset=False)
    format = port_format(node, 0)
    if rank_of(x) == 4 and format == "NCHW":
        scale = _along(scale, 1, x)
    elif rank_of(x) >= 4 and format != "NHWC" and shape_of(scale) not in ((), (1,)):
        raise Inapplicable("it is not known which axis has the channels")
    y = _f32(x) * scale * scale if attr(node, "sqrt_mode") else _f32(x) * scale
    return op.Cast(op.Relu(y) if attr(node, "relu_flag") else y, to=dtype)


@means("DynamicQuant")
def _quantise_rows(node: Node, x: Input, smooth: Input | None = None, groups: Input | None = None) -> object:
    _require_int8(named_dtype(attr(node, "dst_type")))
    if groups is not None:
        raise Inapplicable("it has groups")
    x = wide(x)
    if smooth is not None:
        x = x * like(smooth, x)
    scale = op.ReduceMax(op.Abs(x), axes=[-1]) / 127
    return _to_int8(x / op.Where(op.Equal(scale, 0), 1, scale)), _f32(op.Squeeze(scale, axes=[-1]))


@means("AddRmsNormQuant")
def _add_rms_norm_quantised(
    node: Node,
    x1: Input,
    x2: Input,
    gamma: Input,
    scales1: Input,
    scales2: Input | None = None,
    zero_points1: Input | None = None,
    zero_points2: Input | None = None,
    beta: Input | None = None,
) -> object:
    _require_int8(named_dtype(attr(node, "dst_type")))
    if attr(node, "axis") != -1:
        raise Inapplicable("its scales do not lie along the last axis")
    total = residual_sum(x1, x2)
    y = _plus(rms_normalised(node, total, gamma)[0], beta)

    def quantised(scales: Input, zero_points: Input | None) -> object:
        scaled = y / like(scales, y) if attr(node, "div_mode") else y * like(scales, y)
        return _to_int8(_plus(scaled, zero_points))

    return quantised(scales1, zero_points1), scales2 and quantised(scales2, zero_points2), total


@means("QuantBatchMatmulV3")
def _integer_product(
    node: Node,
    x1: Input,
    x2: Input,
    packed: Input,
    offset: Input | None = None,
    bias: Input | None = None,
    per_token: Input | None = None,
) -> object:
    _require_int8(dtype_of(x1), dtype_of(x2))
    dtype = named_dtype(attr(node, "dtype"))
    if attr(node, "group_size") or not (is_float(dtype) or dtype == _INT8) or rank_of(packed) != 1:
        raise Inapplicable("it has groups, or gives neither floats nor int8")
    left, right = (
        op.Cast(swap_last_axes(side) if attr(node, flag) else side, to=np.int32)
        for side, flag in ((x1, "transpose_x1"), (x2, "transpose_x2"))
    )
    has_float_bias = bias is not None and is_float(dtype_of(bias))
    scale, packed_offset = _scale_and_offset(node, 2, packed, may_have_offset=dtype == _INT8 and offset is None)
    y = _f32(_plus(left @ right, None if has_float_bias else bias)) * scale
    if per_token is not None:
        y = y * _f32(op.Unsqueeze(per_token, axes=[-1]))
    y, offset = _plus(y, bias if has_float_bias else None), offset or packed_offset
    if dtype == _INT8:
        return _to_int8(_plus(op.Round(y), offset and op.Round(_f32(offset))))
    return op.Cast(_plus(y, offset), to=dtype)


@means("WeightQuantBatchMatmulV2")
def _product_with_quantised_weights(
    node: Node,
    x: Input,
    weight: Input,
    scale: Input,
    offset: Input | None = None,
    quant_scale: Input | None = None,
    quant_offset: Input | None = None,
    bias: Input | None = None,
) -> object:
    _require_int8(dtype_of(weight))
    dtype, group = dtype_of(x) if quant_scale is None else _INT8, attr(node, "antiquant_group_size")
    is_other_dtype = attr(node, "dtype") != -1 and named_dtype(attr(node, "dtype")) != dtype
    if is_other_dtype or not rank_of(x) == rank_of(weight) == 2 or group < 0:
        raise Inapplicable("it is not a product of matrices in their own dtype")
    left = wide(swap_last_axes(x) if attr(node, "transpose_x") else x)

    def as_right(stored: Input) -> Any:
        is_transposed = attr(node, "transpose_weight") and rank_of(stored) == 2
        return like(swap_last_axes(stored) if is_transposed else stored, left)

    def for_each_row(stored: Input) -> Any:
        if not is_float(dtype_of(stored)) or (group and rank_of(stored) != 2):
            raise Inapplicable("its scales are packed, or have no rows for its groups")
        if not group:
            return as_right(stored)
        return op.Gather(as_right(stored), op.Range(0, op.Gather(op.Shape(left), 1), 1) / group)

    y = _plus(left @ (_plus(as_right(weight), offset and for_each_row(offset)) * for_each_row(scale)), bias)
    if quant_scale is None:
        return like(y, x)
    factor, packed_offset = _scale_and_offset(node, 4, quant_scale, may_have_offset=quant_offset is None)
    return _to_int8(_plus(y * like(factor, y), quant_offset or packed_offset))
