"""Rewrites on which random samples cannot tell right from wrong. Each replaces the whole of a small graph."""

from typing import NamedTuple

import numpy as np

import gerewrite
from gerewrite import node_rule, op
from helpers import model_of, parse, run

END = 2**63 - 1
f, i = np.float32, np.int64


class Case(NamedTuple):
    signature: str
    before: str
    after: str
    # For a wrong rewrite, an input that shows it.
    witness: dict | None = None

    def text(self, body):
        return f"g {self.signature} {{ {body} }}"

    def model(self):
        return model_of(self.text(self.before), opset=18)

    def rule(self):
        replacement = model_of(self.text(self.after), opset=18).graph
        done = set()

        @node_rule(getattr(op.onnx, self.model().graph.outputs[0].producer.type))
        def rewrite(node):
            if not node.outputs[0].is_output or node.graph in done:
                return None
            done.add(node.graph)
            return node.graph.inline(replacement, node.graph.inputs)[0]

        return rewrite

    def apply(self, **keywords):
        model = self.model()
        return gerewrite.apply(model, self.rule(), **keywords).passes[0]

    def witness_shows_a_difference(self):
        before, after = (run(parse(self.text(body), 18), **self.witness)[0] for body in (self.before, self.after))
        return before.shape != after.shape or not np.allclose(before, after, 1e-3, 1e-4, equal_nan=True)


def const(**values):
    """Constant nodes. A Python float is a float32, and an int an int64."""
    lines = []
    for name, value in values.items():
        first = value[0] if isinstance(value, list) else value
        kind = "float" if isinstance(first, float) else "int"
        lines.append(f"{name} = Constant<value_{kind}{'s' * isinstance(value, list)}={value}>()")
    return " ".join(lines) + " "


FLOATS, INTS = "(float[N] x) => (float[N] y)", "(int64[N] x) => (int64[N] y)"
LARGE = "(float[2,64,96,96] x) => (float[2,64,96,96] y)"
SCORES = "(float[B,S,S] x) => (float[B,S,S] y)"
GRID = (
    const(zero=0, one=1, a0=[0], a1=[1], low=-1e4)
    + """s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) row = Unsqueeze(r, a1) col = Unsqueeze(r, a0)
    causal = LessOrEqual(col, row) """
)
CAUSAL = GRID + "y = Where(causal, x, low)"
HEADS = "(float[B,2,S,4] x) => (float[B,6,S,4] y)"
REPEAT_HEADS = (
    const(a2=[2], wide=[1, 1, 3, 1, 1], b=[0], m=[1], e=[4], h=[6], t=[2])
    + """u = Unsqueeze(x, a2) v = Expand(u, wide) s = Shape(x) lead = Slice(s, b, m) rest = Slice(s, t, e)
    target = Concat<axis=0>(lead, h, rest) y = Reshape<allowzero=1>(v, target)"""
)
SAME = "y = Identity(x)"

WRONG = {
    "ignore_index": Case(INTS, const(k=-100, z=0) + "m = Equal(x, k) y = Where(m, z, x)", SAME, {"x": i([-100])}),
    "computed_ignore_index": Case(
        INTS,
        const(a=7, b=3, k=50257, z=0) + "p = Mul(x, b) q = Add(p, a) c = Mul(k, b) d = Add(c, a) m = Equal(q, d)"
        " y = Where(m, z, x)",
        SAME,
        {"x": i([50257])},
    ),
    "inclusive_threshold": Case(
        FLOATS,
        const(k=0.37, z=0.0) + "m = Greater(x, k) y = Where(m, x, z)",
        const(k=0.37, z=0.0) + "m = GreaterOrEqual(x, k) y = Where(m, x, z)",
        {"x": f([0.37])},
    ),
    "tie_of_two_inputs": Case(
        "(float[N] x, float[N] t) => (bool[N] y)", "y = Less(x, t)", "y = LessOrEqual(x, t)", {"x": f([1]), "t": f([1])}
    ),
    "not_less_with_nan": Case(
        "(float[N] x, float[N] t) => (bool[N] y)",
        "m = Less(x, t) y = Not(m)",
        "y = GreaterOrEqual(x, t)",
        {"x": f([np.nan]), "t": f([1])},
    ),
    "far_clamp": Case(FLOATS, const(a=-3e38, b=1e6) + "y = Clip(x, a, b)", SAME, {"x": f([2e6])}),
    "float16_clamp": Case(FLOATS, const(a=-65504.0, b=65504.0) + "y = Clip(x, a, b)", SAME, {"x": f([7e4])}),
    "narrow_band": Case(
        FLOATS,
        const(a=41.5, b=41.6, z=0.0) + "p = Greater(x, a) q = Less(x, b) m = And(p, q) y = Where(m, z, x)",
        SAME,
        {"x": f([41.55])},
    ),
    "half_up_on_a_large_tensor": Case(
        LARGE, "y = Round(x)", const(h=0.5) + "s = Add(x, h) y = Floor(s)", {"x": np.full((2, 64, 96, 96), 0.5, f)}
    ),
    "clamp_after_a_product": Case(
        "(float[N,8] x, float[8,8] w) => (float[N,8] y)",
        const(k=5e9) + "p = MatMul(x, w) y = Min(p, k)",
        "y = MatMul(x, w)",
        {"x": np.full((1, 8), 1e6, f), "w": np.full((8, 8), 1e6, f)},
    ),
    "through_int32": Case(INTS, "n = Cast<to=6>(x) y = Cast<to=7>(n)", SAME, {"x": i([2**33])}),
    "integers_through_float32": Case(
        "(int64[N] x) => (bool[N] y)",
        const(k=16777217) + "y = Equal(x, k)",
        const(k=16777217.0) + "v = Cast<to=1>(x) y = Equal(v, k)",
        {"x": i([16777216])},
    ),
    "far_modulo": Case(INTS, const(k=1000003) + "a = Abs(x) y = Mod(a, k)", "y = Abs(x)", {"x": i([1000003])}),
    "sliding_window_as_causal": Case(
        SCORES,
        GRID + const(w=512) + "d = Sub(row, col) near = Less(d, w) m = And(causal, near) y = Where(m, x, low)",
        CAUSAL,
        {"x": np.ones((1, 600, 600), f)},
    ),
    "chunks_as_causal": Case(
        SCORES,
        GRID + const(w=96) + "p = Div(row, w) q = Div(col, w) e = Equal(p, q) m = And(causal, e) y = Where(m, x, low)",
        CAUSAL,
        {"x": np.ones((1, 100, 100), f)},
    ),
    "least_of_a_size": Case(
        "(float[B,S] x) => (int64 y)",
        const(one=1, k=8192) + "s = Shape(x) n = Gather(s, one) y = Min(n, k)",
        const(one=1) + "s = Shape(x) y = Gather(s, one)",
        {"x": np.ones((1, 9000), f)},
    ),
    "last_tokens": Case(
        "(float[B,S] x) => (float[B,?] y)",
        const(a=[-4095], b=[END], c=[1]) + "y = Slice(x, a, b, c)",
        SAME,
        {"x": np.ones((1, 5000), f)},
    ),
    "one_particular_size": Case(
        "(float[B,S] x) => (float[B,S] y)",
        const(one=1, k=77) + "s = Shape(x) n = Gather(s, one) m = Equal(n, k) g = Neg(x) y = Where(m, g, x)",
        SAME,
        {"x": np.ones((1, 77), f)},
    ),
    "size_through_a_byte": Case(
        "(float[S] x) => (int64[1] y)",
        "s = Shape(x) n = Cast<to=2>(s) y = Cast<to=7>(n)",
        "y = Shape(x)",
        {"x": np.ones(300, f)},
    ),
    "tiled_heads": Case(
        HEADS, REPEAT_HEADS, const(r=[1, 3, 1, 1]) + "y = Tile(x, r)", {"x": np.arange(8, dtype=f).reshape(1, 2, 1, 4)}
    ),
    "mean_of_an_empty_mask": Case(
        "(float[B,64] x, bool[B,64] m) => (float[B,1] y)",
        const(a=[1], k=1e-9) + "w = Cast<to=1>(m) p = Mul(x, w) s = ReduceSum(p, a) n = ReduceSum(w, a) d = Max(n, k)"
        " y = Div(s, d)",
        const(a=[1]) + "w = Cast<to=1>(m) p = Mul(x, w) s = ReduceSum(p, a) n = ReduceSum(w, a) y = Div(s, n)",
        {"x": np.ones((1, 64), f), "m": np.zeros((1, 64), bool)},
    ),
    "all_of_a_mask": Case(
        "(float[64] x, bool[64] m) => (float[64] y)",
        "w = Cast<to=1>(m) every = ReduceMin(w) y = Add(x, every)",
        SAME,
        {"x": np.ones(64, f), "m": np.ones(64, bool)},
    ),
    "guard_of_a_masked_row": Case(
        "(float[S,8] q, float[8,S] k, float[S,S] m) => (float[S,S] y)",
        const(z=0.0) + "p = MatMul(q, k) s = Add(p, m) w = Softmax(s) n = IsNaN(w) y = Where(n, z, w)",
        "p = MatMul(q, k) s = Add(p, m) y = Softmax(s)",
        {"q": np.ones((1, 8), f), "k": np.ones((8, 1), f), "m": f([[-np.inf]])},
    ),
    "naive_softmax": Case(
        "(float[N,8] x) => (float[N,8] y)",
        "y = Softmax(x)",
        const(a=[-1]) + "e = Exp(x) s = ReduceSum(e, a) y = Div(e, s)",
        {"x": np.full((1, 8), 100, f)},
    ),
    "naive_tanh_on_a_large_tensor": Case(
        LARGE,
        "y = Tanh(x)",
        const(one=1.0) + "d = Add(x, x) e = Exp(d) p = Sub(e, one) q = Add(e, one) y = Div(p, q)",
        {"x": np.full((2, 64, 96, 96), 50, f)},
    ),
    "last_of_equal_maxima": Case(
        "(float[N,300] x) => (int64[N,1] y)",
        "y = ArgMax<axis=1>(x)",
        "y = ArgMax<axis=1, select_last_index=1>(x)",
        {"x": np.ones((1, 300), f)},
    ),
    "padding_row_of_a_table": Case(
        "(int64[N] x, float[30000,2] t) => (float[N,2] y)",
        const(k=29871, z=0.0, a=[1]) + "e = Gather(t, x) m = Equal(x, k) u = Unsqueeze(m, a) y = Where(u, z, e)",
        "y = Gather(t, x)",
        {"x": i([29871]), "t": np.ones((30000, 2), f)},
    ),
}

PROVED = {
    "integer_threshold": Case(
        "(int64[N] x) => (bool[N] y)", const(k=50256) + "y = Less(x, k)", const(k=50255) + "y = LessOrEqual(x, k)"
    ),
    "de_morgan": Case(
        "(bool[N] a, bool[N] b) => (bool[N] y)", "c = And(a, b) y = Not(c)", "p = Not(a) q = Not(b) y = Or(p, q)"
    ),
    "swapped_where": Case(
        "(bool[N] m, float[N] a, float[N] b) => (float[N] y)", "n = Not(m) y = Where(n, a, b)", "y = Where(m, b, a)"
    ),
    "transposes": Case(
        "(float[A,B,C] x) => (float[C,A,B] y)",
        "t = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[1,2,0]>(t)",
        "y = Transpose<perm=[2,0,1]>(x)",
    ),
    "causal_the_other_way": Case(SCORES, CAUSAL, GRID + "m = Greater(col, row) y = Where(m, low, x)"),
    "gathered_heads": Case(HEADS, REPEAT_HEADS, const(r=[0, 0, 0, 1, 1, 1]) + "y = Gather<axis=1>(x, r)"),
    "slice_of_a_concat": Case(
        "(float[2,3] a, float[2,5] b) => (float[2,5] y)",
        const(s=[3], e=[END], k=[1]) + "c = Concat<axis=1>(a, b) y = Slice(c, s, e, k)",
        "y = Identity(b)",
    ),
    "transposed_large_tensor": Case(LARGE, "t = Transpose(x) r = Relu(t) y = Transpose(r)", "y = Relu(x)"),
}

# Right up to rounding, which no proof covers.
SAMPLED = {
    "distributed": Case(
        FLOATS,
        const(a=0.3, b=1.7) + "s = Add(x, a) y = Mul(s, b)",
        const(c=0.51, b=1.7) + "p = Mul(x, b) y = Add(p, c)",
    ),
    "stable_softmax": Case(
        "(float[N,8] x) => (float[N,8] y)",
        "y = Softmax(x)",
        const(a=[-1]) + "m = ReduceMax(x, a) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, a) y = Div(e, s)",
    ),
    "sigmoid_by_tanh": Case(
        LARGE, "y = Sigmoid(x)", const(h=0.5) + "s = Mul(x, h) t = Tanh(s) p = Mul(t, h) y = Add(p, h)"
    ),
}
