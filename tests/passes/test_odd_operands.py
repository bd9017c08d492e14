"""The built-in passes by themselves, on unknown ranks, absent attributes and empty operands."""

import numpy as np
import pytest

import gerewrite
from helpers import model_of, ops, parse, run

CUBE = np.arange(24, dtype="f").reshape(2, 3, 4)


def optimized(proto):
    model = gerewrite.load(proto)
    gerewrite.optimize(model, verify=False, on_error="stop")
    return model


@pytest.mark.parametrize("first", ["", "<perm=[1, 2, 0]>"])
@pytest.mark.parametrize("second", ["", "<perm=[0, 2, 1]>"])
def test_transposes_of_unknown_rank_are_merged(first, second):
    proto = parse(f"g (float[] x) => (float[] y) {{ t = Transpose{first}(x)  u = Transpose{second}(t)  y = Neg(u) }}")
    model = optimized(proto)
    assert ops(model).count("Transpose") == bool(first or second)
    np.testing.assert_array_equal(run(model, x=CUBE)[0], run(proto, x=CUBE)[0], strict=True)


@pytest.mark.parametrize(
    ("empty", "other", "operands", "stays"),
    [("0,K", "N,M", "e, x", True), ("0,K", "N,M", "x, e", False), ("0,3", "N,3", "e, x", False)],
)
def test_an_empty_operand_of_a_concat_goes_unless_it_may_give_the_shape(empty, other, operands, stays):
    proto = parse(f"g (float[{empty}] e, float[{other}] x) => (float[?,?] y) {{ y = Concat<axis=0>({operands}) }}")
    model = optimized(proto)
    assert ("Concat" in ops(model)) == stays
    feeds = {"e": np.zeros((0, 3), "f"), "x": np.zeros((0, 5 if "M" in other else 3), "f")}
    assert run(model, **feeds)[0].shape == run(proto, **feeds)[0].shape


def test_a_norm_over_all_the_axes_of_an_unknown_rank_stays():
    proto = parse(
        "g (float[] x) => (float[] y) <float eps = {0.01}>"
        "{ s = Mul(x, x)  m = ReduceMean(s)  a = Add(m, eps)  r = Sqrt(a)  y = Div(x, r) }",
        opset=23,
    )
    assert "ReduceMean" in ops(optimized(proto))


def test_a_disputed_slice_in_a_branch_still_runs_once_its_sizes_are_known():
    proto = parse(
        "g (bool c, float[3] x) => (float[?] y) <int64[1] last = {-1}, int64[1] far = {9223372036854775807},"
        "int64[1] first = {0}> { n = Shape(x)  m = Abs(n)  v = Reshape(x, m)  y = If(c) <"
        "then_branch = t () => (float[?] p) { p = Slice(v, last, far, first, last) },"
        "else_branch = e () => (float[?] q) { q = Concat<axis=0>(x, x) }> }"
    )
    feeds = {"c": np.array(True), "x": CUBE[0, 0, :3]}
    np.testing.assert_equal(run(optimized(proto), **feeds), run(proto, **feeds))


def test_sizes_are_not_taken_from_what_a_loop_carries():
    proto = parse(
        "g (float[3,N] x) => (float[?,?] y, bool[1] few) <int64 trips = {2}, int64[1] three = {3}> {"
        "grown = Loop(trips, , x) <body = b (int64 i, bool c, float[?,?] v) => (bool d, float[?,?] w)"
        "{ d = Identity(c)  w = Concat<axis=0>(v, x) }>  n = Shape<start=1>(grown)  few = Less(n, three)  y = If(few) <"
        "then_branch = t () => (float[?,?] p) { p = Neg(x) }, else_branch = e () => (float[?,?] q)"
        "{ m = Shape<start=1>(x)  k = Add(m, three)  s = Concat<axis=0>(three, k)  q = Resize(x, , , s) }> }"
    )
    np.testing.assert_equal(run(optimized(proto), x=CUBE[0]), run(proto, x=CUBE[0]))


def test_transposes_of_unknown_rank_stay_before_a_concat():
    text = "g (float[] a, float[] b) => (float[] y) { p = Transpose(a)  q = Transpose(b)  y = Concat<axis = 0>(p, q) }"
    (entry,) = gerewrite.apply(model_of(text), "sink_transposes").totals()
    assert (entry.applied, entry.undone) == (0, 0)
