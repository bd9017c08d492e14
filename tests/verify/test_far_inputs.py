"""Faults that show only on inputs far from the usual samples: long, late in a table, or all of one sign."""

import contextlib

import numpy as np
import pytest
from hard_rewrites import Case, const, f, i

import gerewrite
from gerewrite import PassError, op, rule
from helpers import build


def table(name, rows, changed=None):
    numbers = [float(row % 7 + (row == changed)) for row in range(rows)]
    return const(**{name: numbers})


COUNTS = "(bool[1,S] m) => (int64[1,S] y)"
RUNNING = const(axis=1) + "c = Cast<to=7>(m) s = CumSum(c, axis) "
LOOP = """y = Loop(n, go, x) <body = b (int64 k, bool c, float[2] v) => (bool more, float[2] w) {{
    last = Constant<value_int={}>() more = Less(k, last) w = Add(v, x) }}>"""
GO = "go = Constant<value = bool {1}>() "
SHARES = const(last=[1], low=0.1, high=0.9) + "p = Clip(x, low, high) "
WRONG = {
    "an infinity that becomes NaN": Case(
        "(float[N] x, float[N] m) => (float[N] y)",
        "y = Add(x, m)",
        "d = Add(m, m) e = Sub(d, m) y = Add(x, e)",
        {"x": f([1]), "m": f([-np.inf])},
    ),
    "a count in a byte": Case(
        COUNTS,
        RUNNING + "y = Identity(s)",
        RUNNING + "b = Cast<to=2>(s) y = Cast<to=7>(b)",
        {"m": np.ones((1, 300), bool)},
    ),
    "a shorter table": Case(
        "(int64[S] k) => (float[S] y)",
        table("t", 700, changed=650) + "y = Gather(t, k)",
        table("t", 7) + const(seven=7) + "r = Mod(k, seven) y = Gather(t, r)",
        {"k": i([650])},
    ),
    "one row, and few indices": Case(
        "(int64[4] k) => (float[4] y)",
        table("t", 1400, changed=1111) + "y = Gather(t, k)",
        table("t", 1400) + "y = Gather(t, k)",
        {"k": i([1111] * 4)},
    ),
    "operands of unknown rank that are broadcast": Case(
        "(float[] a, float[] b) => (float[] y)",
        const(last=[-1]) + "s = Add(a, b) y = ReduceSum(s, last)",
        const(last=[-1]) + "p = ReduceSum(a, last) q = ReduceSum(b, last) y = Add(p, q)",
        {"a": f([[1, 2, 3]]), "b": f([[1]])},
    ),
    "large integers that are close": Case(
        "(int64[N] a, int64[N] b) => (bool[N] y)",
        "y = Less(a, b)",
        "p = Cast<to=1>(a) q = Cast<to=1>(b) y = Less(p, q)",
        {"a": i([2**30]), "b": i([2**30 + 1])},
    ),
    "a limit on a loop's counter": Case(
        "(int64 n, float[2] x) => (float[2] y)",
        GO + LOOP.format(40),
        GO + LOOP.format(60),
        {"n": np.array(50), "x": f([1, 2])},
    ),
    "a maximum below zero": Case(
        "(float[3,64] x) => (float[1,1] y)",
        "y = ReduceMax(x)",
        "m = ReduceMax(x) y = Abs(m)",
        {"x": -np.ones((3, 64), f)},
    ),
    "a product that underflows along a long axis": Case(
        "(float[B,S] x) => (float[B,1] y)",
        SHARES + "g = Log(p) y = ReduceSum(g, last)",
        SHARES + "g = ReduceProd(p, last) y = Log(g)",
        {"x": np.full((1, 200), 0.2, f)},
    ),
    "a milder fill of a mask": Case(
        "(bool[B,S] m, float[B,S] x) => (float[B,S] y)",
        const(fill=-1e9) + "w = Where(m, x, fill) y = Softmax(w)",
        const(fill=-1e6) + "w = Where(m, x, fill) y = Softmax(w)",
        {"m": np.array([[True, False]]), "x": f([[-1e9, 0]])},
    ),
    "a product of two squares": Case(
        "(float[B,8] a, float[B,8] b) => (float[B,1] y)",
        const(last=[1]) + "p = ReduceL2(a, last) q = ReduceL2(b, last) y = Mul(p, q)",
        const(last=[1]) + "p = ReduceSumSquare(a, last) q = ReduceSumSquare(b, last) r = Mul(p, q) y = Sqrt(r)",
        {"a": np.full((1, 8), 1e10, f), "b": np.full((1, 8), 1e10, f)},
    ),
    "a branch for two sizes that are equal": Case(
        "(float[S,T] x) => (float[S,T] y)",
        """n = Shape<end=1>(x) m = Shape<start=1>(x) c = Equal(n, m) y = If(c) <
        then_branch = t () => (float[S,T] a) { u = Trilu<upper=0>(x) a = Softmax(u) },
        else_branch = e () => (float[S,T] b) { b = Softmax(x) }>""",
        "y = Softmax(x)",
        {"x": f([[1, 2], [3, 4]])},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRONG)
def test_it_is_refused(name):
    assert WRONG[name].witness_shows_a_difference()
    with pytest.raises(PassError, match="changed the values"):
        WRONG[name].apply()


@pytest.mark.parametrize("is_right", [True, False])
def test_a_replacement_may_start_before_its_match_also_behind_a_norm(is_right):
    first, second = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(f)

    def block(x):
        normed = op.LayerNormalization(x, np.ones(4, f), axis=-1)
        return normed @ first + normed @ second

    @rule(lambda a, b: a + b)
    def one_product(a):
        return a.producer.inputs[0] @ (first + second if is_right else first - second)

    model = build("onnx", block, "float32[N,4]")
    with contextlib.nullcontext() if is_right else pytest.raises(PassError, match="changed the values"):
        assert gerewrite.apply(model, one_product).passes[0].verified == 1


def test_a_mask_may_not_overflow_before_a_softmax_outside_the_match():
    @rule(lambda x, mask: x * 0.125 + mask)
    def scale_last(x, mask):
        return (x + mask * 8.0) / 8.0

    model = build("onnx", lambda x, mask: op.Softmax(x * 0.125 + mask), "float32[B,S]", "float32[B,S]")
    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(model, scale_last)


def test_unusual_weights_at_a_later_site_get_every_kind_of_sample():
    @rule(lambda x, bias: op.Exp(x + bias))
    def split(x, bias):
        return op.Exp(x) * op.Exp(bias)

    def three_sites(last):
        def graph(x):
            biases = f([[1, 2, 3, 4], [2, 1, 2, 1], [1, 2, 1, last]])
            return op.Concat(*(op.Exp(x + bias) for bias in biases), axis=0)

        return build("onnx", graph, "float32[B,4]")

    assert gerewrite.apply(three_sites(2), split).passes[0].verified == 3
    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(three_sites(-300), split)
