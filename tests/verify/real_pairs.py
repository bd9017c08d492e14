"""Pairs of computations that are equal over the reals, each with slips that make it wrong.

`old` is the original's result, and `new` the replacement's. A slip is a piece of the text and what stands there
instead, or the name of a constant of which one element is a little off.
"""

from typing import NamedTuple

import numpy as np

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype("f")


def ints(*numbers):
    return np.int64(numbers)


class Pair(NamedTuple):
    inputs: str
    nodes: str
    constants: dict = {}  # noqa: RUF012
    slips: tuple = ()


W, V, B, K = normal(6, 4), normal(4, 5), normal(4), normal(6, 2, 3, 3)
GAIN, VARIANCE, AVERAGE, SHIFT = normal(6), abs(normal(6)), normal(6), normal(6)
FOLDED = GAIN / np.sqrt(VARIANCE + np.float32(1e-5))
POINT, TABLE, SQUARE = normal(6, 2, 1, 1), normal(500, 4), normal(6, 6)
CAUSAL = np.triu(np.full((5, 5), -np.inf, "f"), 1)
LAST, ONE, HALF, HIDDEN = ints(-1), np.float32(1), np.float32(0.5), np.float32(-np.inf)
HEADS = "float[B,4,S,8] q, float[B,4,T,8] k, float[B,4,T,8] v"
SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  s = Mul(p, c)"

PAIRS = {
    "two products in a row": Pair(
        "float[N,6] x",
        "a = MatMul(x, w)  c = Add(a, b)  old = MatMul(c, v)  new = Gemm(x, wv, bv)",
        {"w": W, "v": V, "b": B, "wv": W @ V, "bv": B @ V},
        ("wv", "bv"),
    ),
    "products of any matrices, regrouped": Pair(
        "float[N,N] a, float[N,N] b, float[N,N] c",
        'p = MatMul(a, b)  old = MatMul(p, c)  new = Einsum<equation="ij,jk,kl->il">(a, b, c)',
        slips=(("jk,kl", "kj,kl"),),
    ),
    "a sum of products as one product": Pair(
        "float[N,6] x, float[N,4] y",
        "a = MatMul(x, w)  b = MatMul(y, v)  old = Add(a, b)  c = Concat<axis=1>(x, y)  new = MatMul(c, wv)",
        {"w": W, "v": V[:, :4], "wv": np.concatenate([W, V[:, :4]])},
        ("wv", ("(x, y)", "(y, x)")),
    ),
    "a residual in the weights": Pair(
        "float[N,6] x",
        "a = MatMul(x, w)  old = Add(a, x)  new = MatMul(x, u)",
        {"w": SQUARE, "u": SQUARE + np.eye(6, dtype="f")},
        ("u", ("(x, u)", "(x, w)")),
    ),
    "a scale in a table": Pair(
        "int64[B,S] ids",
        "a = Gather(t, ids)  old = Mul(a, b)  new = Gather(u, ids)",
        {"t": TABLE, "b": B, "u": TABLE * B},
        ("u",),
    ),
    "a gain in the norm of a table": Pair(
        "int64[B,S] ids",
        """a = Gather(t, ids)  n = RMSNormalization<epsilon=1e-8>(a, ones)  old = Mul(n, b)
        new = RMSNormalization<epsilon=1e-8, axis=-1>(a, b)""",
        {"t": TABLE + 5, "b": B, "ones": np.ones(4, "f")},
    ),
    "a BatchNorm in a grouped Conv": Pair(
        "float[N,4,H,W] x",
        """c = Conv<group=2, pads=[1,0,1,2], strides=[2,1]>(x, k)  old = BatchNormalization(c, g, b, m, v)
        new = Conv<group=2, strides=[2,1], pads=[1,0,1,2]>(x, f, s)""",
        {"k": K, "g": GAIN, "b": SHIFT, "m": AVERAGE, "v": VARIANCE}
        | {"f": K * FOLDED[:, None, None, None], "s": SHIFT - AVERAGE * FOLDED},
        ("f", "s", ("pads=[1,0,1,2]>(x, f", "pads=[1,1,1,1]>(x, f")),
    ),
    "a shift before a Conv": Pair(
        "float[N,2,H,W] x",
        "a = Add(x, s)  old = Conv<pads=[0,0,0,0]>(a, k)  new = Conv<pads=[0,0,0,0]>(x, k, b)",
        {"k": K, "s": SHIFT[:2, None, None], "b": (K * SHIFT[:2, None, None]).sum((1, 2, 3))},
        ("b", ("pads=[0,0,0,0]", "pads=[0,1,0,0]")),
    ),
    "a Pad in a Conv": Pair(
        "float[N,2,H,W] x",
        "a = Pad(x, p, z)  old = Conv<dilations=[2,1]>(a, k)  new = Conv<dilations=[2,1], pads=[1,2,3,0]>(x, k)",
        {"k": K, "p": ints(0, 0, 1, 2, 0, 0, 3, 0), "z": np.float32(0)},
        ("z", ("[1,2,3,0]", "[2,2,2,0]")),
    ),
    "parallel Convs as one": Pair(
        "float[N,2,H,W] x",
        "a = Conv<pads=[1,1,1,1]>(x, k)  b = Conv(x, p)  old = Add(a, b)  new = Conv<pads=[1,1,1,1]>(x, f)",
        {"k": K, "p": POINT, "f": K + np.pad(POINT, [(0, 0), (0, 0), (1, 1), (1, 1)])},
        ("f",),
    ),
    "the same padding, written out": Pair(
        "float[N,2,H,W] x",
        'old = Conv<auto_pad="SAME_UPPER", strides=[1,1]>(x, k)  new = Conv<pads=[1,1,1,1], strides=[1,1]>(x, k)',
        {"k": K},
        (("strides=[1,1]", "strides=[1,2]"),),
    ),
    "channels in another order": Pair(
        "float[N,6] x",
        "a = Gather<axis=1>(x, order)  old = MatMul(a, w)  new = MatMul(x, u)",
        {"order": ints(3, 0, 1, 5, 5, 2), "w": W, "u": np.eye(6, dtype="f")[[3, 0, 1, 5, 5, 2]].T @ W},
        ("u", ("(x, u)", "(x, w)")),
    ),
    "groups as zeros": Pair(
        "float[N,4,H,W] x",
        "old = Conv<group=2>(x, k)  new = Conv(x, f)",
        {
            "k": K,
            "f": np.concatenate([np.pad(K[3 * g :][:3], [(0, 0), (2 * g, 2 - 2 * g), (0, 0), (0, 0)]) for g in (0, 1)]),
        },
        ("f",),
    ),
    "a ConvTranspose as a Conv": Pair(
        "float[N,6,H,W] x",
        "old = ConvTranspose(x, k)  new = Conv<pads=[2,2,2,2]>(x, f)",
        {"k": K, "f": K.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1], "g": K.transpose(1, 0, 2, 3)},
        ("f", ("(x, f)", "(x, g)")),
    ),
    "an AveragePool as a Conv": Pair(
        "float[N,2,L] x",
        """old = AveragePool<kernel_shape=[3], pads=[1,1], count_include_pad=1>(x)
        new = Conv<group=2, pads=[1,1]>(x, k)""",
        {"k": np.full((2, 1, 3), 1 / 3, "f")},
        ("k", ("count_include_pad=1", "count_include_pad=0")),
    ),
    "a mean over merged axes": Pair(
        "float[N,C,H,W] x",
        "old = GlobalAveragePool(x)  a = Reshape(x, s)  new = ReduceMean(a, axes)",
        {"s": ints(0, 0, 1, -1), "axes": LAST},
        (("ReduceMean", "ReduceSum"),),
    ),
    "a GroupNorm as an InstanceNorm": Pair(
        "float[N,6,H,W] x",
        """a = Reshape(x, s)  n = InstanceNormalization(a, ones, zeros)  shape = Shape(x)  r = Reshape(n, shape)
        m = Mul(r, g3)  old = Add(m, b3)  new = GroupNormalization<num_groups=2>(x, g, b)""",
        {"s": ints(0, 2, -1), "ones": np.ones(2, "f"), "zeros": np.zeros(2, "f"), "g": GAIN, "b": SHIFT}
        | {"g3": GAIN[:, None, None], "b3": SHIFT[:, None, None]},
        ("ones", ("num_groups=2", "num_groups=3")),
    ),
    "a LayerNorm after a bias": Pair(
        "float[B,S,6] x",
        """a = Add(x, b)  m = ReduceMean(a, axes)  d = Sub(a, m)  q = Mul(d, d)  v = ReduceMean(q, axes)  p = Add(v, e)
        r = Sqrt(p)  n = Div(d, r)  old = Mul(n, g)  new = LayerNormalization<epsilon=1e-12>(a, g)""",
        {"b": SHIFT * 100, "g": GAIN, "axes": LAST, "e": np.float32(1e-12)},
        ("e", ("(a, g)", "(x, g)")),
    ),
    "an RMSNorm by a sum": Pair(
        "float[N,6] x",
        """q = ReduceSumSquare(x, axes)  p = Add(q, e)  r = Pow(p, h)  n = Mul(x, r)  old = Mul(n, wide)
        new = RMSNormalization<epsilon=0.25>(x, g)""",
        {"axes": LAST, "e": np.float32(1.5), "h": -HALF, "g": GAIN, "wide": GAIN * np.float32(6**0.5)},
        ("e", "wide"),
    ),
    "a Gelu": Pair(
        "float[N] x",
        "a = Mul(x, c)  e = Erf(a)  p = Add(e, one)  h = Mul(x, half)  old = Mul(h, p)  new = Gelu(x)",
        {"c": np.float32(0.5**0.5), "one": ONE, "half": HALF},
        ("c", ("Gelu", 'Gelu<approximate="tanh">')),
    ),
    "a HardSwish": Pair(
        "float[N] x",
        "a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  old = Div(m, six)  new = HardSwish(x)",
        {"three": np.float32(3), "zero": np.float32(0), "six": np.float32(6)},
        ("three", "zero"),
    ),
    "a square, multiplied out": Pair(
        "float[N] x, float[N] y",
        "a = Add(x, y)  b = Sub(x, y)  old = Mul(a, b)  c = Mul(x, x)  d = Mul(y, y)  new = Sub(c, d)",
        slips=(("Sub(c, d)", "Sub(d, c)"),),
    ),
    "a Softmax, written out": Pair(
        "float[N,N] x",
        """m = ReduceMax(x, axes)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum(e, axes)  w = Div(e, s)  old = Log(w)
        new = LogSoftmax<axis=1>(x)""",
        {"axes": LAST, "first": ints(0)},
        (("axis=1", "axis=0"), ("ReduceMax(x, axes)", "ReduceMax(x, first)")),
    ),
    "attention with a mask of bools": Pair(
        f"{HEADS}, bool[B,1,S,T] m",
        f"{SCORES}  h = Where(m, s, hidden)  w = Softmax(h)  old = MatMul(w, v)  new = Attention(q, k, v, m)",
        {"c": np.float32(8**-0.5), "hidden": HIDDEN},
        ("c", ("(m, s, hidden)", "(m, hidden, s)"), ("Softmax", "Softmax<axis=2>")),
    ),
    "attention with a mask that is added": Pair(
        f"{HEADS}, float[B,1,S,T] m",
        f"{SCORES}  h = Add(s, m)  w = Softmax(h)  old = MatMul(w, v)  new = Attention(q, k, v, m)",
        {"c": np.float32(8**-0.5)},
        (("Add(s, m)", "Sub(s, m)"),),
    ),
    "attention with a causal table": Pair(
        HEADS.replace("S", "5").replace("T", "5"),
        f"{SCORES}  h = Add(s, m)  w = Softmax(h)  old = MatMul(w, v)  new = Attention<is_causal=1>(q, k, v)",
        {"c": np.float32(8**-0.5), "m": CAUSAL, "local": CAUSAL + np.tril(np.full((5, 5), -np.inf, "f"), -4)},
        ("m", ("Add(s, m)", "Add(s, local)")),
    ),
    "attention with grouped heads": Pair(
        "float[B,4,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v",
        "a = Gather<axis=1>(k, g)  b = Gather<axis=1>(v, g)  old = Attention(q, a, b)  new = Attention(q, k, v)",
        {"g": ints(0, 0, 1, 1), "tiled": ints(0, 1, 0, 1)},
        (("(v, g)", "(v, tiled)"),),
    ),
    "a rotary embedding": Pair(
        "float[B,2,S,8] x, float[B,S,4] cos, float[B,S,4] sin",
        """a, b = Split<axis=3, num_outputs=2>(x)  n = Neg(b)  r = Concat<axis=3>(n, a)
        c2 = Concat<axis=2>(cos, cos)  s2 = Concat<axis=2>(sin, sin)  c = Unsqueeze(c2, one)  s = Unsqueeze(s2, one)
        xc = Mul(x, c)  rs = Mul(r, s)  old = Add(xc, rs)  new = RotaryEmbedding(x, cos, sin)""",
        {"one": ints(1)},
        (("(n, a)", "(a, n)"), ("RotaryEmbedding", "RotaryEmbedding<interleaved=1>")),
    ),
}

# Each would be proved by an algebra that is a little too eager.
NOT_EQUAL = {
    "a quotient that cancels": Pair("float[N] x, float[N] y", "a = Mul(x, y)  old = Div(a, y)  new = Identity(x)"),
    "a new quotient": Pair("float[N] x, float[N] y", "old = Identity(x)  a = Div(x, y)  new = Mul(a, y)"),
    "a reciprocal twice": Pair("float[N] x", "a = Reciprocal(x)  old = Reciprocal(a)  new = Identity(x)"),
    "the square of a root": Pair("float[N] x", "a = Sqrt(x)  old = Mul(a, a)  new = Identity(x)"),
    "the root of a square": Pair("float[N] x", "a = Mul(x, x)  old = Sqrt(a)  new = Identity(x)"),
    "the root of a product": Pair(
        "float[N] x, float[N] y", "a = Mul(x, y)  old = Sqrt(a)  b = Sqrt(x)  c = Sqrt(y)  new = Mul(b, c)"
    ),
    "a logarithm that cancels": Pair("float[N] x", "a = Log(x)  b = Sub(a, a)  old = Add(x, b)  new = Identity(x)"),
    "a guard as a factor": Pair(
        "float[N] x, bool[N] m",
        "a = Log(x)  old = Where(m, a, z)  f = Cast<to=1>(m)  new = Mul(a, f)",
        {"z": np.float32(0)},
    ),
    "a Cast that rounds": Pair("float[N] x", "a = Cast<to=10>(x)  old = Cast<to=1>(a)  new = Identity(x)"),
    "a Cast that truncates": Pair("float[N] x", "a = Cast<to=7>(x)  old = Cast<to=1>(a)  new = Identity(x)"),
    "a weight in float16 that is an ulp or two off": Pair(
        "float16[N,6] x",
        "a = Mul(x, g)  old = Mul(a, h)  new = Mul(x, f)",
        {"g": np.ones(6, "e"), "h": np.float16(GAIN), "f": np.float16(GAIN) * np.float16(1.001)},
    ),
    "weights in float16 for results in float32": Pair(
        "float[N,6] x", "old = Mul(x, g)  f = Cast<to=1>(h)  new = Mul(x, f)", {"g": GAIN, "h": np.float16(GAIN)}
    ),
    "a number in float16 for results in float32": Pair(
        "float[N] x", "old = Mul(x, k)  f = Cast<to=1>(h)  new = Mul(x, f)", {"k": ONE * 0.3, "h": np.float16(0.3)}
    ),
    "a Cast that rounds, beside an input in float16": Pair(
        "float[N] x, float16[1] h",
        "f = Cast<to=1>(h)  old = Add(x, f)  a = Cast<to=10>(x)  b = Cast<to=1>(a)  new = Add(b, f)",
    ),
    "other weights in float16 under a tiny factor": Pair(
        "float16[N,6] x",
        "a = Mul(x, g)  b = Mul(a, k)  old = Mul(b, k)  c = Mul(x, h)  d = Mul(c, k)  new = Mul(d, k)",
        {"g": np.float16(GAIN), "h": np.float16(SHIFT), "k": np.float16(1e-4)},
    ),
    "an epsilon that the weights outweigh": PAIRS["a gain in the norm of a table"]._replace(
        nodes=PAIRS["a gain in the norm of a table"].nodes.replace("1e-8, axis", "2e-8, axis")
    ),
    "a quotient of integers": Pair(
        "int64[N] x", "a = Div(x, two)  old = Mul(a, two)  new = Identity(x)", {"two": np.int64(2)}
    ),
    "a threshold an ulp away": Pair(
        "float[N] x",
        "a = Greater(x, k)  old = Where(a, x, k)  b = Greater(x, j)  new = Where(b, x, k)",
        {"k": np.float32(0.3), "j": np.nextafter(np.float32(0.3), ONE)},
    ),
    "a small number beside a square": Pair(
        "float[N] x",
        "a = Add(x, k)  old = Mul(a, a)  new = Add(old, e)",
        {"k": np.float32(1000.1), "e": np.float32(0.01)},
    ),
    "a small number beside two that cancel": Pair(
        "float[N] x", "old = Identity(x)  a = Sub(k, k)  b = Add(a, e)  new = Add(x, b)", {"k": ONE * 1e9, "e": ONE}
    ),
    "a negative factor through a Relu": Pair(
        "float[N] x", "a = Mul(x, k)  old = Relu(a)  b = Relu(x)  new = Mul(b, k)", {"k": np.float32(-2)}
    ),
    "a sum of what may be broadcast": Pair(
        "float[N] x, float[M] y",
        "a = Add(x, y)  old = ReduceSum(a)  b = ReduceSum(x)  c = ReduceSum(y)  new = Add(b, c)",
    ),
    "a product of sums": Pair(
        "float[N] x, float[N] y",
        "a = Mul(x, y)  old = ReduceSum(a)  b = ReduceSum(x)  c = ReduceSum(y)  new = Mul(b, c)",
    ),
    "a sum that stops far away": Pair(
        "float[N] x", "old = ReduceSum(x)  a = Slice(x, z, k)  new = ReduceSum(a)", {"z": ints(0), "k": ints(10**9)}
    ),
    "an infinity times 0": Pair(
        "float[N] x, bool[N] m",
        "old = Where(m, hidden, x)  f = Cast<to=1>(m)  a = Mul(f, hidden)  new = Add(x, a)",
        {"hidden": HIDDEN},
    ),
}
