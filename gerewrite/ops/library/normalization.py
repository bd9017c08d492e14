"""Normalisations and Softmax."""

from __future__ import annotations

import numpy as np

from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import dtype_of, rank_of
from gerewrite.ops.algebra import axis_of, require_fits, require_one_per_channel
from gerewrite.ops.declaration import Epsilon, Flag, declare
from gerewrite.ops.portable import op
from gerewrite.ops.sites import OperandSource, Type, along_an_axis

# ONNX's number for that dtype, as `stash_type` gives it.
_FLOAT64_CODE = 11


def _batch_norm_operands(site: OperandSource, want: Type) -> None:
    dtype, shape = site.operand(0, want.dtype, site.with_rank(want.shape, 2))
    for port in range(1, 5):
        site.operand(port, dtype, shape[1:2], positive=port == 4, const=0.85)
    site.attr("epsilon", (1e-5, 1e-3, 0.25))
    site.attr("momentum", (0.9,))
    site.attr("training_mode", (0,))


# Inference only: a node in training mode is not an instance of it.
@declare("BatchNormalization", operands=_batch_norm_operands)
def _batch_norm(
    x: Facts,
    scale: Facts,
    bias: Facts,
    mean: Facts,
    var: Facts,
    *,
    epsilon: Epsilon = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> Facts:
    if x.shape is not None and len(x.shape) > 1:
        for facts, name in zip((scale, bias, mean, var), ("scale", "bias", "mean", "var"), strict=True):
            require_one_per_channel(facts, x.shape[1], name)
    return Facts(x.dtype, x.shape)


def _instance_norm_operands(site: OperandSource, want: Type) -> None:
    dtype, shape = site.operand(0, want.dtype, site.with_rank(want.shape, 3))
    for port in (1, 2):
        site.operand(port, dtype, shape[1:2], const=0.85)


@declare("InstanceNormalization", operands=_instance_norm_operands)
def _instance_norm(x: Facts, scale: Facts, bias: Facts, *, epsilon: Epsilon = 1e-5) -> Facts:
    return Facts(x.dtype, x.shape)


def _lrn_operands(site: OperandSource, want: Type) -> None:
    site.operand(0, want.dtype, site.with_rank(want.shape, 4, 4))
    site.attr("size", (3, 1, 5))


@declare("LRN", operands=_lrn_operands)
def _lrn(x: Facts, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Facts:
    return Facts(x.dtype, x.shape)


def _normalized(x: Facts, axis: int, *weights: Facts | None) -> Facts:
    if x.shape is not None:
        axis_of(axis, len(x.shape))
    for facts in weights:
        require_fits(facts and facts.shape, x.shape, "a weight of")
    return Facts(x.dtype, x.shape)


def _norm_operands(site: OperandSource, want: Type) -> None:
    dtype, normalized = along_an_axis(-1)(site, want)
    for port in (1, 2):
        site.operand(port, dtype, normalized, const=0.7)


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in the dtype in which its statistics are computed. As in onnxruntime, that is never a narrower one."""
    dtype = np.promote_types(dtype_of(x), np.float64 if stash_type == _FLOAT64_CODE else np.float32)
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _mean(x: Value, axis: int) -> Value:
    """Over the axes from `axis` on. onnxruntime ignores a negative axis where the input is empty."""
    axes = range(axis, 0) if x.rank is None and axis < 0 else range(axis_of(axis, rank_of(x)), rank_of(x))
    mean: Value = op.ReduceMean(x, axes=list(axes))
    return mean


def _divided_by_root_mean_square(x: Value, axis: int, epsilon: float, dtype: DType) -> tuple[Value, Value]:
    """The quotient in `dtype`, and the divisor. Runtimes know the norms in this form, and fuse them again."""
    root = op.Sqrt(_mean(x**2, axis) + epsilon)
    return (x / root if x.dtype == dtype else op.Cast(x / root, to=dtype)), root


def standardized(x: Value, axis: int, epsilon: float, stash_type: int) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1 over the axes from `axis` on; and the mean and the deviation that it had."""
    wide = _stashed(x, stash_type)
    mean = _mean(wide, axis)
    y, deviation = _divided_by_root_mean_square(wide - mean, axis, epsilon, dtype_of(x))
    return y, mean, deviation


def _layer_norm_body(
    x: Value, scale: Value, bias: Value | None, *, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    y = standardized(x, axis, epsilon, stash_type)[0] * scale
    return [y if bias is None else y + bias]


def _rms_norm_body(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> list[Value]:
    return [_divided_by_root_mean_square(_stashed(x, stash_type), axis, epsilon, dtype_of(scale))[0] * scale]


@declare("LayerNormalization", body=_layer_norm_body, operands=_norm_operands)
def _layer_norm(
    x: Facts, scale: Facts, bias: Facts | None = None, *, axis: int = -1, epsilon: Epsilon = 1e-5, stash_type: int = 1
) -> Facts:
    return _normalized(x, axis, scale, bias)


@declare("RMSNormalization", body=_rms_norm_body, operands=_norm_operands)
def _rms_norm(x: Facts, scale: Facts, *, axis: int = -1, epsilon: Epsilon = 1e-5, stash_type: int = 1) -> Facts:
    return _normalized(x, axis, scale)


@declare(
    "Softmax",
    Trait.CONFINES | Trait.NAN_UNSPECIFIED | Trait.REACHES_ENDS | Trait.IGNORES_ZERO_SIGN,
    operands=along_an_axis(-1),
    result_range=(0, 1),
    mask_port=0,
)
@declare("LogSoftmax", Trait.NAN_UNSPECIFIED | Trait.IGNORES_ZERO_SIGN, operands=along_an_axis(-1), mask_port=0)
def _softmax(x: Facts, *, axis: int = -1) -> Facts:
    return _normalized(x, axis)
