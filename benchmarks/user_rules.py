"""Rules of the kind that users write, each with a small model on which it fires once.

All were meant to be right. Two are wrong where an axis is empty, and stay so that the count is that of the first try.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gerewrite import Graph, Model, op, rule

_rng = np.random.default_rng(0)
X = op.onnx


class Case(NamedTuple):
    name: str
    old: Callable[..., Any]
    new: Callable[..., Any]
    # A type stands for an input, and an array for a constant.
    operands: tuple[Any, ...]

    def model(self) -> Model:
        graph = Graph(self.name, "onnx", opset=23)
        values = [
            graph.add_input(f"x{number}", f"float32[{each}]" if "[" not in each else each)
            if isinstance(each, str)
            else graph.add_const(each)
            for number, each in enumerate(self.operands)
        ]
        graph.set_outputs([self.old(*values)])
        return Model(graph)

    def rule(self) -> Any:
        return rule(self.old, shared=True)(self.new)


CASES: list[Case] = []


def case(old: Callable[..., Any], *operands: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda new: CASES.append(Case(new.__name__, old, new, operands))


def w(*shape: int) -> Any:
    return _rng.normal(0, 0.5, shape).astype(np.float32)


def ints(*numbers: int) -> Any:
    return np.array(numbers, np.int64)


def f32(number: float) -> Any:
    return np.array(number, np.float32)


# Products


@case(lambda x, m, a, b: x @ m + (x @ a) @ b * 0.5, "B,S,32", w(32, 24), w(32, 4), w(4, 24))
def merge_lora(x, m, a, b):
    return x @ (m.const + 0.5 * a.const @ b.const)


@case(lambda x, a, b: op.Concat(x @ a, x @ b, axis=-1), "B,S,16", w(16, 8), w(16, 24))
def merge_projections(x, a, b):
    return x @ np.concatenate([a.const, b.const], 1)


@case(lambda x, a, b: op.Sigmoid(x @ a) * (x @ b), "B,S,16", w(16, 12), w(16, 12))
def merge_gate_and_up(x, a, b):
    gate, up = op.Split(x @ np.concatenate([a.const, b.const], 1), axis=2, split=[12, 12])
    return op.Sigmoid(gate) * up


@case(lambda a, b: op.Transpose(a @ b, perm=[1, 0]), "M,K", "K,N")
def transpose_of_product(a, b):
    return op.Gemm(b, a, transA=1, transB=1)


@case(lambda a, b: X.Einsum(a, b, equation="bqhd,bkhd->bhqk"), "B,S,4,8", "B,T,4,8")
def einsum_as_matmul(a, b):
    return op.Transpose(a, perm=[0, 2, 1, 3]) @ op.Transpose(b, perm=[0, 2, 3, 1])


@case(lambda x, m, s, e, a: op.Slice(x @ m, s, e, a), "B,S,16", w(16, 40), ints(-1), ints(2**62), ints(1))
def only_the_last_token(x, m, s, e, a):
    return op.Slice(x, s, e, a) @ m


@case(lambda x, m, i: op.Gather(x @ m, i, axis=1), "N,16", w(16, 40), ints(3, 17, 5, 39))
def prune_columns(x, m, i):
    return x @ m.const[:, i.const]


@case(lambda x, m, b: op.ReduceMean(x @ m + b, axes=[1]), "B,S,16", w(16, 8), w(8))
def pool_before_projection(x, m, b):
    return op.ReduceMean(x, axes=[1]) @ m + b


@case(lambda t, i, m: op.Gather(t, i) @ m, w(300, 8), "int64[B,S]", w(8, 16))
def project_the_table(t, i, m):
    return op.Gather(t.const @ m.const, i)


@case(lambda x, v: op.ReduceSum(x * v, axes=[2]), "B,S,16", w(16))
def weighted_sum_as_matmul(x, v):
    return x @ v.const[:, None]


# Convolutions and pools


@case(lambda x, m: x @ m, "B,S,16", w(16, 8))
def linear_as_conv(x, m):
    return op.Transpose(op.Conv(op.Transpose(x, perm=[0, 2, 1]), m.const.T[:, :, None]), perm=[0, 2, 1])


@case(lambda x, k, b: op.Conv(x, k, b, pads=[2, 2], dilations=[2], strides=[3]), "N,4,L", w(6, 4, 3), w(6))
def conv1d_as_conv2d(x, k, b):
    wide = op.Conv(
        op.Unsqueeze(x, axes=[2]), k.const[:, :, None], b, pads=[0, 2, 0, 2], dilations=[1, 2], strides=[1, 3]
    )
    return op.Squeeze(wide, axes=[2])


@case(lambda x, k, b, p: op.Conv(op.Conv(x, k, b, pads=[1, 1, 1, 1]), p), "N,3,H,W", w(8, 3, 3, 3), w(8), w(5, 8, 1, 1))
def merge_pointwise(x, k, b, p):
    mix = p.const[:, :, 0, 0]
    return op.Conv(x, np.einsum("om,mckl->ockl", mix, k.const), mix @ b.const, pads=[1, 1, 1, 1])


@case(lambda x, d, p: op.Conv(op.Conv(x, d, group=4, pads=[1, 1, 1, 1]), p), "N,4,H,W", w(4, 1, 3, 3), w(6, 4, 1, 1))
def separable_as_dense(x, d, p):
    return op.Conv(x, p.const * d.const[:, 0], pads=[1, 1, 1, 1])


@case(lambda x, k: op.Conv(x, k, dilations=[2, 2]), "N,3,H,W", w(4, 3, 3, 3))
def dilation_as_zeros(x, k):
    spread = np.zeros((4, 3, 5, 5), np.float32)
    spread[:, :, ::2, ::2] = k.const
    return op.Conv(x, spread)


@case(lambda x, k: op.Conv(x, k, group=2), "N,6,H,W", w(4, 3, 3, 3))
def groups_by_split(x, k):
    parts = zip(op.Split(x, axis=1, split=[3, 3]), np.split(k.const, 2), strict=True)
    return op.Concat(*(op.Conv(part, filters) for part, filters in parts), axis=1)


@case(lambda x, i, k: op.Conv(op.Gather(x, i, axis=1), k, strides=[2, 2]), "N,3,H,W", ints(2, 1, 0), w(8, 3, 3, 3))
def fold_bgr(x, k):
    return op.Conv(x, k.const[:, ::-1], strides=[2, 2])


@case(lambda x, k: op.Conv(x, k, strides=[4, 4]), "N,3,16,16", w(8, 3, 4, 4))
def patches_as_matmul(x, k):
    patches = op.Reshape(op.Transpose(op.Reshape(x, [0, 3, 4, 4, 4, 4]), perm=[0, 2, 4, 1, 3, 5]), [0, 4, 4, 48])
    return op.Transpose(patches @ k.const.reshape(8, 48).T, perm=[0, 3, 1, 2])


@case(lambda x, k: op.AveragePool(op.Conv(x, k), kernel_shape=[2, 2], strides=[2, 2]), "N,4,8,8", w(6, 4, 1, 1))
def pool_before_pointwise(x, k):
    return op.Conv(op.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), k)


@case(lambda x: op.AveragePool(x, kernel_shape=[7, 7]), "N,16,7,7")
def whole_window_as_mean(x):
    return op.ReduceMean(x, axes=[2, 3])


@case(lambda x, k, s: op.ConvTranspose(x, k, strides=[2], pads=[1, 1]) * s, "N,4,L", w(4, 6, 4), w(6, 1))
def scale_into_conv_transpose(x, k, s):
    return op.ConvTranspose(x, k.const * s.const, strides=[2], pads=[1, 1])


# Norms


@case(lambda x, g, b, m: op.LayerNormalization(x, g, b) @ m, "B,S,16", w(16), w(16), w(16, 8))
def gain_into_next_layer(x, g, b, m):
    return op.LayerNormalization(x, np.ones(16, np.float32)) @ (g.const[:, None] * m.const) + b.const @ m.const


@case(lambda x, g: op.LayerNormalization(x, g), "B,S,16", w(16))
def layer_norm_by_rms_norm(x, g):
    return op.RMSNormalization(x - op.ReduceMean(x, axes=[2]), g)


@case(lambda x, g, b: op.InstanceNormalization(x, g, b), "N,6,L", w(6), w(6))
def instance_norm_written_out(x, g, b):
    centred = x - op.ReduceMean(x, axes=[2])
    return centred / op.Sqrt(op.ReduceMean(centred * centred, axes=[2]) + 1e-5) * g.const[:, None] + b.const[:, None]


@case(lambda x: x / op.Max(op.Sqrt(op.ReduceSum(x * x, axes=[1])), 1e-12), "N,32")
def fuse_l2_norm(x):
    return x / op.Clip(X.ReduceL2(x, ints(1)), 1e-12)


# Attention


@case(lambda x: op.Softmax(x, axis=1), "N,5,H,W")
def softmax_on_the_last_axis(x):
    return op.Transpose(op.Softmax(op.Transpose(x, perm=[0, 2, 3, 1]), axis=3), perm=[0, 3, 1, 2])


@case(lambda q, k, v, c: op.Softmax(q @ k / c, axis=-1) @ v, "B,4,S,8", "B,4,8,T", "B,4,T,8", f32(8**0.5))
def scale_the_queries(q, k, v, c):
    return op.Softmax((q * (1 / c.const)) @ k, axis=-1) @ v


@case(lambda s, v, b: op.Softmax(s, axis=-1) @ (v + b), "B,S,T", "B,T,8", w(8))
def bias_of_values_after_attention(s, v, b):
    return op.Softmax(s, axis=-1) @ v + b


@case(lambda q, k, v: op.Attention(q, k, v, is_causal=1, outputs=1), "B,2,S,8", "B,2,S,8", "B,2,S,8")
def causal_mask_by_trilu(q, k, v):
    scores = q @ op.Transpose(k, perm=[0, 1, 3, 2]) * 8**-0.5
    ahead = op.Trilu(op.Expand(f32(-np.inf), op.Slice(op.Shape(scores), [2], [4])), np.array(1))
    return op.Softmax(scores + ahead, axis=-1) @ v


@case(lambda x, cos, sin: op.RotaryEmbedding(x, cos, sin, interleaved=1), *("B,2,S,8", "B,S,4", "B,S,4"))
def rotate_pairs(x, cos, sin):
    even, odd = op.Split(op.Reshape(x, [0, 0, 0, 4, 2]), axis=4, split=[1, 1])
    cos, sin = (op.Unsqueeze(each, axes=[1, 4]) for each in (cos, sin))
    return op.Reshape(op.Concat(even * cos - odd * sin, odd * cos + even * sin, axis=4), [0, 0, 0, 8])
