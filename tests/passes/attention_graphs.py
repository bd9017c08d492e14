"""Attention and rotary embeddings, in the ways in which models and exporters spell them out."""

import numpy as np
from pass_graphs import size, t, x

from gerewrite import TensorDesc, op

LEAST = float(np.finfo(np.float32).min)
HEADS, WIDTH = 4, 4
END = 2**62


def weights(*shape, seed):
    return np.random.default_rng(seed).normal(0, 0.4, shape).astype("f")


def split(value, heads=HEADS):
    return t(op.Reshape(value, [0, 0, heads, WIDTH]), 0, 2, 1, 3)


def joined(value):
    return op.Reshape(t(value, 0, 2, 1, 3), [0, 0, HEADS * WIDTH])


def repeated(value, shared):
    if shared == HEADS:
        return value
    batch, tokens = size(value, 0), size(value, 2)
    wide = op.Expand(
        op.Unsqueeze(value, axes=[2]), op.Concat(batch, [shared, HEADS // shared], tokens, [WIDTH], axis=0)
    )
    return op.Reshape(wide, op.Concat(batch, [HEADS], tokens, [WIDTH], axis=0))


def stacked_transpose(keys):
    """As the dynamo exporter has it."""
    stack = op.Reshape(keys, op.Concat([-1], size(keys, 2), [WIDTH], axis=0))
    return op.Reshape(t(stack, 0, 2, 1), op.Concat(size(keys, 0), [HEADS, WIDTH], size(keys, 2), axis=0))


def rotated(value, angles, style):
    cos, sin = (op.Unsqueeze(function(angles), axes=[1]) for function in (op.Cos, op.Sin))
    if style == "pairs":
        even, odd = (op.Slice(value, [start], [END], [3], [2]) for start in (0, 1))
        parts = (op.Unsqueeze(each, axes=[-1]) for each in (even * cos - odd * sin, odd * cos + even * sin))
        return op.Reshape(op.Concat(*parts, axis=-1), [0, 0, 0, WIDTH])
    half = angles.shape[-1]
    part = value if style == "halves" else op.Slice(value, [0], [2 * half], [3])
    cos, sin = (op.Concat(table, table, axis=-1) for table in (cos, sin))
    turned = op.Concat(-op.Slice(part, [half], [END], [3]), op.Slice(part, [0], [half], [3]), axis=-1)
    result = part * cos + turned * sin
    return result if style == "halves" else op.Concat(result, op.Slice(value, [2 * half], [END], [3]), axis=-1)


def projections(b, shared, packed, is_cross):
    hidden, columns = x(b, "B,S,8"), HEADS * WIDTH
    if packed == "by part":
        return map(split, op.Split(hidden @ weights(8, 3 * columns, seed=0), split=[columns] * 3, axis=-1))
    if packed == "by head":
        heads = t(op.Reshape(hidden @ weights(8, 3 * columns, seed=0), [0, 0, HEADS, 3 * WIDTH]), 0, 2, 1, 3)
        return op.Split(heads, split=[WIDTH] * 3, axis=-1)
    memory = x(b, "B,M,8", "memory") if is_cross else hidden
    k, v = (split(memory @ weights(8, shared * WIDTH, seed=seed), shared) for seed in (1, 2))
    return split(hidden @ weights(8, columns, seed=0)), k, v


def attention(
    *, shared=HEADS, cache=False, fill=None, mask="add", rows="S", guard=False, bias=False, scale="scores",
    cap=None, packed=None, cross=False, rotary=None, stacked=False, axis=-1, window=False,
):  # fmt: skip
    """A builder of one block. Its input `keep` says which keys each query sees."""

    def graph(b):
        q, k, v = projections(b, shared, packed, cross)
        if rotary:
            angles = x(b, f"B,S,{1 if rotary == 'part' else WIDTH // 2}", "angles")
            q, k = rotated(q, angles, rotary), rotated(k, angles, rotary)
        if cache:
            k = op.Concat(x(b, f"B,{shared},P,{WIDTH}", "past_k"), k, axis=2)
            v = op.Concat(x(b, f"B,{shared},P,{WIDTH}", "past_v"), v, axis=2)
        keys = stacked_transpose(repeated(k, shared)) if stacked else t(repeated(k, shared), 0, 1, 3, 2)
        scores = {
            "scores": lambda: q @ keys / 2,
            "queries": lambda: (q * 0.3) @ keys,
            "both": lambda: (q * 0.7) @ (keys * 0.7),
            "negative": lambda: q @ keys * -0.5,
            None: lambda: q @ keys,
        }[scale]()
        if cap:
            scores = op.Tanh(scores / cap) * cap
        tokens = k.shape[2]
        if bias:
            scores = scores + b.input("bias", TensorDesc("float32", [1, HEADS, "S", tokens]))
        if fill is not None:
            keep = b.input("keep", TensorDesc("bool", ["B", 1, rows, tokens]))
            hiding = np.float32(fill)
            scores = (
                op.Where(keep, scores, hiding) if mask == "where" else scores + op.Where(keep, np.float32(0), hiding)
            )
        if window:
            places = op.Range(0, op.Gather(op.Shape(x(b, "B,S,8")), 1), 1)
            is_near = op.Less(op.Abs(op.Unsqueeze(places, axes=[1]) - places), 2)
            scores = op.Where(is_near, scores, np.float32(LEAST))
        shares = op.Softmax(scores, axis=axis)
        if guard:
            shares = op.Where(op.IsNaN(shares), 0.0, shares)
        y = joined(shares @ repeated(v, shared))
        return (y, k, v) if cache else y

    return graph


def with_heads(b, name, heads=HEADS, tokens=3):
    return x(b, f"1,{heads},{tokens},{WIDTH}", name)


def flat(b, name, tokens=3):
    return x(b, f"1,{tokens},{HEADS * WIDTH}", name)


def cached(b, name, tokens=3):
    return op.Concat(with_heads(b, f"past_{name}", tokens=2), with_heads(b, name, tokens=tokens), axis=2)


def multi_head(q, k, v, bias=None):
    operands = (q, k, v) if bias is None else (q, k, v, None, None, bias)
    return op.onnx.domain("com.microsoft").MultiHeadAttention(*operands, num_heads=HEADS, scale=0.5, outputs=1)


def grouped(b, bias=None):
    k, v = (fixed_repeat(with_heads(b, name, heads=2)) for name in "kv")
    return multi_head(flat(b, "q"), k, v, bias)


def fixed_repeat(value):
    return op.Reshape(op.Expand(op.Unsqueeze(value, axes=[2]), [1, 2, 2, 3, WIDTH]), [1, HEADS, 3, WIDTH])


def ascend_attention(b, keys, values):
    """For a single query, the kernel takes heads of any width."""
    q = with_heads(b, "q", tokens=1)
    return op.ge.FusedInferAttentionScore(q, keys, values, num_heads=HEADS, input_layout="BNSD")[0]


def core(b, scale=0.5):
    return op.Softmax(with_heads(b, "q") @ x(b, f"1,{HEADS},{WIDTH},3", "k") * scale, axis=-1) @ with_heads(b, "v")


def first_part(packed, index=0):
    """The queries, if the columns of `packed` are those of the queries, the keys and the values, head by head."""
    return op.Reshape(op.Gather(op.Reshape(packed, [0, 0, 2, 3, 2]), index, axis=3), [0, 0, 4])
