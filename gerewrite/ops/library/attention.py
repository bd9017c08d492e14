"""Attention: each query takes a mean of the values, weighted by how well it fits their keys."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, format_shape, unknown_dim
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import costs
from gerewrite.ops.abstract import dtype_of, rank_of, shape_of
from gerewrite.ops.algebra import common_dtype, unknown_shape
from gerewrite.ops.declaration import Flag, declare
from gerewrite.ops.portable import Inapplicable, Mismatch, op
from gerewrite.ops.sites import BOOL, OperandSource, Type, Unbuildable

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
OPSETS_WITH_FINITE_MASKS = (23, 24)


def _operands(site: OperandSource, want: Type) -> None:
    # With four axes the operands say how many heads there are. With three, the attributes do.
    shared = site.attr("kv_num_heads", (None, 2, 1))
    heads = site.attr("q_num_heads", (shared and 2 * shared, shared))
    is_flat = bool(heads and shared)
    if not is_flat:
        shared = site.pick("shared heads", (2, 1))
        heads = shared * site.pick("group", (1, 2))
    batch, queries = site.dim("batch", least=1, shared=True), site.dim("queries", least=1)
    keys, width = site.dim("keys", least=1), site.pick("width", (4, 2))
    for port, count, tokens in ((0, heads, queries), (1, shared, keys), (2, shared, keys)):
        shape = (batch, tokens, count * width) if is_flat else (batch, count, tokens, width)
        if site.operand(port, want.dtype, shape, const=0).shape != shape:
            raise Unbuildable
    cached: Dim = 0
    if site.has(4) != site.has(5):
        site.omit(4)
        site.omit(5)
    elif site.has(4):
        cached = site.dim("cached")
        for port in (4, 5):
            site.operand(port, want.dtype, (batch, shared, cached, width), const=0)
    site.operand(3, site.pick("mask", (want.dtype, BOOL)), (batch, 1, queries, cached + keys), const=0)
    site.attr("scale", (None, 0.3, 1.0))
    site.attr("softcap", (0.0, 2.0))
    site.attr("is_causal", (0, 1))


def _split_heads(x: Value, heads: int | None) -> Value:
    hidden = shape_of(x)[-1]
    if not heads or not isinstance(hidden, int):
        raise Inapplicable("the width of a head is not known")
    split: Value = op.Transpose(op.Reshape(x, [0, 0, heads, hidden // heads]), perm=_SWAP_HEADS_AND_TOKENS)
    return split


def _heads_and_width(x: Value) -> tuple[int, int]:
    _, heads, _, width = shape_of(x)
    if not isinstance(heads, int) or not isinstance(width, int) or not heads or not width:
        raise Inapplicable("the number of heads or their width is not known")
    return heads, width


def _repeat_heads(x: Value, heads: int) -> Value:
    """Each head of `x` once for every query head of its group."""
    shared, _ = _heads_and_width(x)
    return x if shared == heads else op.Gather(x, np.arange(heads) // (heads // shared), axis=1)


def _tokens(x: Value) -> Value:
    count: Value = op.Gather(op.Shape(x), 2)
    return count


def with_infinities(mask: Value | None) -> Value | None:
    """The mask with -inf for the least float, which onnxruntime takes for that at `OPSETS_WITH_FINITE_MASKS`."""
    if mask is None or dtype_of(mask) == BOOL:
        return mask
    least = np.array(ml_dtypes.finfo(dtype_of(mask)).min)  # type: ignore[no-untyped-call]
    if mask.is_const and not np.any(mask.const == least):
        return mask
    strict: Value = op.Where(op.Equal(mask, least), -np.inf, mask)
    return strict


def _bias(q: Value, keys: Value, mask: Value | None, past_key: Value | None, is_causal: int) -> Value | None:
    """What is added to the scores."""
    zero, hidden = (np.array(number, dtype_of(q)) for number in (0, -np.inf))
    if mask is not None and dtype_of(mask) == BOOL:
        mask = op.Where(mask, zero, hidden)
    if not is_causal:
        return mask
    positions = op.Range(0, _tokens(q), 1)
    if past_key is not None:
        positions = positions + _tokens(past_key)
    is_ahead = op.Greater(op.Range(0, _tokens(keys), 1), op.Unsqueeze(positions, axes=[1]))
    bias: Value = op.Where(is_ahead, hidden, zero if mask is None else mask)
    return bias


def _body(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    *,
    is_causal: int,
    q_num_heads: int | None,
    kv_num_heads: int | None,
    scale: float | None,
    softcap: float,
) -> list[Value]:
    is_flat = rank_of(q) == 3
    if is_flat:
        q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    keys = op.Identity(k) if past_key is None else op.Concat(past_key, k, axis=2)
    values = op.Identity(v) if past_value is None else op.Concat(past_value, v, axis=2)
    heads, width = _heads_and_width(q)

    # Scaling each side by the root keeps the products within float16's range.
    root = math.sqrt(width**-0.5 if scale is None else scale)
    scores = (q * root) @ (op.Transpose(_repeat_heads(keys, heads), perm=[0, 1, 3, 2]) * root)
    if softcap:
        scores = op.Tanh(scores / softcap) * softcap
    if q.graph.opset in OPSETS_WITH_FINITE_MASKS:
        mask = with_infinities(mask)
    bias = _bias(q, keys, mask, past_key, is_causal)
    weights = op.Softmax(scores if bias is None else scores + bias, axis=3)
    if mask is not None and bias is not None:
        sees_nothing = op.Equal(op.ReduceMax(bias, axes=[rank_of(bias) - 1]), -np.inf)
        weights = op.Where(sees_nothing, 0, weights)

    y = weights @ _repeat_heads(values, heads)
    if is_flat:
        _, value_width = _heads_and_width(values)
        y = op.Reshape(op.Transpose(y, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, heads * value_width])
    return [y, keys, values]


def _with_heads(shape: Shape | None, heads: int | None) -> Shape:
    """An operand's shape as [batch, heads, tokens, width]."""
    if shape is None:
        return unknown_shape(4) or ()
    if len(shape) == 4:
        return shape
    batch, tokens, hidden = shape
    if not heads or heads < 0:
        return batch, unknown_dim(), tokens, unknown_dim()
    return batch, heads, tokens, hidden // heads


def _present(new: Facts, past: Facts | None, heads: int | None) -> Facts:
    batch, count, tokens, width = _with_heads(new.shape, heads)
    if past is not None:
        tokens += past.shape[2] if past.shape is not None and len(past.shape) == 4 else unknown_dim()
    return Facts(new.dtype, (batch, count, tokens, width))


def _macs(call: costs.SizedCall) -> int:
    keys = call.cached(4) + call.input(1)[-2]
    return costs.attention(math.prod(call.input(0)), keys, math.prod(call.output()))


@declare(
    "Attention",
    Trait.MIXES,
    body=_body,
    operands=_operands,
    outputs="y present_key? present_value?",
    mask_port=3,
    macs=_macs,
)
def _attention(
    q: Facts,
    k: Facts,
    v: Facts,
    mask: Facts | None = None,
    past_key: Facts | None = None,
    past_value: Facts | None = None,
    *,
    is_causal: Flag = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
) -> list[Facts]:
    """The operands are [batch, heads, tokens, width], or with the numbers of heads, [batch, tokens, heads * width].

    A mask is boolean, or is added to the scores. A query whose mask is all false or all -inf gets zeros. For one
    whose mask is nowhere above the least float, onnxruntime gives zeros too before opset 25, and the specification
    does not.
    """
    for operand in (q, k, v):
        if operand.shape is not None and len(operand.shape) not in (3, 4):
            raise Mismatch(f"{format_shape(operand.shape)} has neither three nor four axes")
    shape = None
    if q.shape is not None and v.shape is not None and len(q.shape) == len(v.shape):
        width = v.shape[-1]
        if len(q.shape) == 3:
            heads, shared = q_num_heads or 0, kv_num_heads or 0
            is_grouped = heads > 0 and shared > 0 and heads % shared == 0
            width = width * (heads // shared) if is_grouped else unknown_dim()
        shape = (*q.shape[:-1], width)
    y = Facts(common_dtype(q, k, past_key), shape)
    return [y, _present(k, past_key, kv_num_heads), _present(v, past_value, kv_num_heads)]
