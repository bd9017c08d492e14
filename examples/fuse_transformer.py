"""Fuse the attention, LayerNorm and GELU blocks of an exported BERT into operators of one's own.

    gerewrite apply model.onnx --plugin fuse_transformer.py -o fused.onnx --assume usual \
        --pass fuse_attention fuse_normalize fuse_erf_gelu

Each operator's body is saved as an ONNX function, so the result still runs in onnxruntime.
"""

import math

from gerewrite import Pass, Value, custom_op, decline, hookimpl, op, require, require_positive, rule


@custom_op(domain="acme")
def Attention(q: Value, k: Value, v: Value, mask: Value, *, heads: int, scale: float) -> Value:
    """Multi-head attention on [batch, length, hidden] tensors."""

    def split(x: Value, perm: list[int]) -> Value:
        return op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=perm)

    scores = split(q, [0, 2, 1, 3]) @ split(k, [0, 2, 3, 1]) * scale + mask
    context = op.Softmax(scores, axis=-1) @ split(v, [0, 2, 1, 3])
    return op.Reshape(op.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, -1])


def attention(
    q: Value,
    k: Value,
    v: Value,
    q_shape: Value,
    k_shape: Value,
    v_shape: Value,
    divisor: Value,
    mask: Value,
    shape: Value,
) -> Value:
    """The block as PyTorch exports it. Shape nodes read some of its inner values."""
    queries = op.Transpose(op.Reshape(q, q_shape), perm=[0, 2, 1, 3])
    keys = op.Transpose(op.Reshape(k, k_shape), perm=[0, 2, 3, 1])
    values = op.Transpose(op.Reshape(v, v_shape), perm=[0, 2, 1, 3])
    context = op.Softmax(queries @ keys / divisor + mask, axis=-1) @ values
    return op.Reshape(op.Transpose(context, perm=[0, 2, 1, 3]), shape)


@rule(attention)
def fuse_attention(
    q: Value,
    k: Value,
    v: Value,
    q_shape: Value,
    k_shape: Value,
    v_shape: Value,
    divisor: Value,
    mask: Value,
    shape: Value,
) -> Value:
    """Fuse multi-head attention."""
    split, scale = q_shape.elements, divisor.const
    if split is None or scale is None or q.shape is None:
        decline("the heads, the scale or the shape of the queries is not known")
    require(q.rank == 3 and q.shape == k.shape == v.shape == shape.elements, "the result is not shaped like q, k and v")
    require(split == k_shape.elements == v_shape.elements and split[:2] == q.shape[:2], "the heads are split unevenly")
    require(isinstance(split[2], int) and split[2] > 0 and scale.size == 1, "the heads or the scale are not fixed")
    require(1e-30 < abs(scale.item()) < 1e30, "the divisor has no usable reciprocal")
    require_positive(q.shape, "the -1 in the body's Reshapes means nothing beside a 0")
    return Attention(q, k, v, mask, heads=split[2], scale=1 / scale.item())


@custom_op(domain="acme")
def Normalize(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    """LayerNorm over the last axis, for opsets that lack it."""
    centred = x - op.ReduceMean(x, axes=[-1])
    return centred / op.Sqrt(op.ReduceMean(centred * centred, axes=[-1]) + epsilon) * scale + bias


def layer_norm(x: Value, epsilon: Value, scale: Value, bias: Value) -> Value:
    centred = x - op.ReduceMean(x, axes=[-1])
    return centred / op.Sqrt(op.ReduceMean(centred**2, axes=[-1]) + epsilon) * scale + bias


@rule(layer_norm)
def fuse_normalize(x: Value, epsilon: Value, scale: Value, bias: Value) -> Value:
    """Fuse a LayerNorm that is spelled out."""
    if epsilon.const is None or epsilon.rank != 0:
        decline("epsilon is not one constant number")
    return Normalize(x, scale, bias, epsilon=epsilon.const.item())


@custom_op(domain="acme")
def ErfGelu(x: Value) -> Value:
    """The exact GELU."""
    return 0.5 * x * (1 + op.Erf(x / math.sqrt(2)))


@rule(lambda x: x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5)
def fuse_erf_gelu(x: Value) -> Value:
    """Fuse a GELU that is spelled out."""
    return ErfGelu(x)


@hookimpl
def run_custom_pass_after_infer_shape() -> list[Pass]:
    return [fuse_attention, fuse_normalize, fuse_erf_gelu]
