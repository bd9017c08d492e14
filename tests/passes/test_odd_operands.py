"""The built-in passes by themselves, on unknown ranks, absent attributes and empty operands."""

import numpy as np
import pytest

import gerewrite
from helpers import ops, parse, run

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
