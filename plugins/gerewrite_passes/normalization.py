"""LayerNorm, RMSNorm and GELU, as exporters spell them out. Each declines where the opset lacks the operator."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gerewrite import Node, Value, one_of, op, require
from gerewrite_passes._guards import fixed, has_one_reader, is_float, node_rule, padded, rounded, rule, scalar


def _divided_by_root_mean_square(x: Any, axes: Any, epsilon: Any) -> Any:
    mean = op.ReduceMean(one_of(x**2, x * x), axes=axes) + epsilon
    root = op.Sqrt(mean)
    return one_of(x / root, x * one_of(op.Reciprocal(root), 1 / root, mean**-0.5))


@rule(lambda x, axes, epsilon: _divided_by_root_mean_square(x - op.ReduceMean(x, axes=axes), axes, epsilon))
def fuse_layer_norm(x: Value, axes: list[int], epsilon: Value) -> Value:
    """Fuse the centring and scaling of a LayerNorm."""
    ones, attrs = _unit_scale(x, axes, epsilon)
    return op.LayerNormalization(x, ones, np.zeros_like(ones) if x.graph.dialect == "ge" else None, **attrs)


@rule(_divided_by_root_mean_square)
def fuse_rms_norm(x: Value, axes: list[int], epsilon: Value) -> Value:
    """Fuse the scaling of an RMSNorm."""
    ones, attrs = _unit_scale(x, axes, epsilon)
    return op.RMSNormalization(x, ones, **attrs)


def _unit_scale(x: Value, axes: list[int], epsilon: Value) -> tuple[Any, dict[str, Any]]:
    shape, count = x.shape or (), len(axes)
    require(_is_single_or_half(x), "the fused operator computes in float32")
    require(
        count and shape and sorted(axis % len(shape) for axis in axes) == list(range(len(shape) - count, len(shape))),
        "the axes are not the last ones",
    )
    sizes, number = fixed(shape[-count:]), scalar(epsilon)
    require(
        sizes is not None and 0 < math.prod(sizes) <= 1 << 16, "the normalised sizes are not fixed, or are very large"
    )
    require(
        number is not None and 0 <= number < np.inf and (epsilon.rank or 0) <= len(shape), "epsilon is not one number"
    )
    return np.ones(sizes or (), x.dtype), {"axis": -count, "epsilon": float(number)}


@node_rule(op.Mul, op.Add)
def fold_into_norm(node: Node) -> Value | None:
    """Have a LayerNorm or an RMSNorm apply the gain or the bias that follows it."""
    for y, operand in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        if y is None or operand is None or y.producer is None or "Norm" not in y.producer.type or y is operand:
            continue
        norm = y.producer.portable()
        if (
            norm is None
            or norm.op not in (op.LayerNormalization, op.RMSNormalization)
            or y.index
            or not has_one_reader(y)
        ):
            continue
        x, gain, bias = padded(norm.inputs, 3)
        sizes = fixed(x.shape[norm.attrs["axis"] :]) if x.shape else None
        if (
            sizes is None
            or gain.shape != tuple(sizes)
            or gain.dtype != x.dtype
            or (term := _fitted(operand, sizes, x)) is None
        ):
            continue
        if node.type == "Add" and norm.op is op.LayerNormalization:
            operands = gain, term if bias is None else _combined(np.add, bias, term, 0)
        elif node.type == "Mul":
            is_zero = bias is None or (bias.const is not None and not bias.const.any())
            operands = _combined(np.multiply, gain, term, 1), bias if is_zero else _combined(np.multiply, bias, term, 1)
        else:
            continue
        built: Value = norm.op(x, *operands[: len(norm.inputs) - 1], **norm.attrs)
        return built
    return None


def _fitted(operand: Value, sizes: list[int], x: Value) -> Any:
    """The operand in the shape of the normalised axes, if it varies along no other."""
    if operand.shape == tuple(sizes):
        return operand
    array = operand.const if operand.rank is not None and operand.rank <= (x.rank or 0) else None
    if array is None or math.prod(array.shape[: -len(sizes)]) != 1:
        return None
    own = array.shape[-len(sizes) :]
    fits = all(a in (1, b) for a, b in zip(own[::-1], sizes[::-1], strict=False))
    return np.broadcast_to(array.reshape(own), sizes) if fits else None


def _combined(function: Any, weight: Value, term: Any, neutral: int) -> Any:
    array, other = weight.const, term.const if isinstance(term, Value) else term
    if array is not None and (array == neutral).all():
        return term
    require(array is not None and other is not None, "it has such a weight already, and one of them is not constant")
    with np.errstate(all="ignore"):
        return rounded(function(np.asarray(array, np.float64), np.asarray(other, np.float64)), weight.dtype)


def _gated(x: Any, step: Any) -> Any:
    """Half of x times one more than `step`, in each order of the products."""
    gate = step + 1
    return one_of(x * gate * 0.5, one_of(x * 0.5, x / 2) * gate, x * one_of(gate * 0.5, gate / 2), x * gate / 2)


@rule(lambda x: _gated(x, op.Erf(one_of(x / math.sqrt(2), x * math.sqrt(0.5)))))
def fuse_gelu(x: Value) -> Value:
    """Fuse the exact GELU."""
    require(_is_single_or_half(x), "runtimes have no Gelu for its dtype")
    return op.Gelu(x)


def _tanh_gelu(x: Any) -> Any:
    square, scale, cubic = one_of(x * x, x**2), math.sqrt(2 / math.pi), 0.044715
    factor = one_of(square * cubic, x * cubic * x) + 1
    argument = one_of((x + one_of(x**3, square * x) * cubic) * scale, x * scale * factor, x * factor * scale)
    return _gated(x, op.Tanh(argument))


@rule(_tanh_gelu)
def fuse_tanh_gelu(x: Value) -> Value:
    """Fuse the GELU that is approximated with Tanh."""
    require(_is_single_or_half(x), "runtimes have no Gelu for its dtype")
    return op.Gelu(x, approximate="tanh")


def _is_single_or_half(x: Value) -> bool:
    return is_float(x) and x.dtype is not None and x.dtype.itemsize <= 4
