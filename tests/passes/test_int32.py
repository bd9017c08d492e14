"""`int64_to_int32` under bounds on sizes and on the elements of inputs, and what the checks make of such bounds."""

import numpy as np
import pytest

import gerewrite
from gerewrite import PassError, UsageError, op, rule
from helpers import build, ops, run

BOUNDED = "-100<=x0<=100"


def int64_operators(model):
    nodes = (node for node in model.graph.get_all_nodes() if node.is_operator and node.type != "Cast")
    return [node.type for node in nodes if node.outputs[0].dtype == np.int64]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: op.Abs(-x * x - 7),
        lambda x: op.Mod(op.Div(x, 3), 5),
        lambda x: op.Where(op.Less(x, 0), op.Max(x, -5), op.Clip(x, 1, 9)),
        lambda x: op.CumSum(op.Concat(x, op.Transpose(x, perm=[0]), axis=0), 0) - 1,
        lambda x: op.ReduceSum(x, axes=[0]) + op.ReduceMax(x, axes=[0]),
    ],
)
def test_a_region_has_casts_only_at_its_ends(function):
    model = build("onnx", function, "int64[N]")
    original, x = model.to_onnx(), np.array([-100, -1, 0, 7, 100])
    report = gerewrite.apply(model, "int64_to_int32", assume=[BOUNDED, "1<=N<=1000"])
    assert (int64_operators(model), ops(model).count("Cast")) == ([], 2)
    assert f"{BOUNDED}, as assumed" in report.assumptions
    (actual,), (expected,) = run(model, x0=x), run(original, x0=x)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("assume", [[], ["x0<50000"], ["0<=x0"], ["0<=x0", "x0<=46341"]])
def test_what_may_not_fit_stays(assume):
    model = build("onnx", lambda x: x * x, "int64[N]")
    (entry,) = gerewrite.apply(model, "int64_to_int32", assume=assume).passes
    assert ops(model) == ["Mul"]
    assert "1 left in int64" in entry.remarks[0].text


@pytest.mark.parametrize(
    ("assume", "left"), [([], ["Shape", "Gather", "Range", "Mul"]), (["N<=4096"], ["Shape", "Gather"])]
)
def test_positions_go_by_the_bounds_on_sizes(assume, left):
    def squares(x):
        positions = op.Range(0, op.Gather(op.Shape(x), 0), 1)
        return op.Cast(positions * positions, to=np.float32) + x

    model = build("onnx", squares, "float32[N]")
    gerewrite.apply(model, "int64_to_int32", assume=assume)
    assert int64_operators(model) == left
    assert run(model, x0=np.zeros(4096, np.float32))[0][-1] == 4095**2


def test_a_clip_bounds_what_follows_it():
    model = build("onnx", lambda x: op.Clip(x, 0, 9) * 2 + 1, "int64[N]")
    gerewrite.apply(model, "int64_to_int32")
    assert int64_operators(model) == ["Clip"]
    assert run(model, x0=np.array([2**40, -(2**40)]))[0].tolist() == [19, 1]


@rule(lambda x: op.Min(x, 1500))
def drop_min(x):
    return x


@pytest.mark.parametrize("assume", ["1000<=x0<=1500", "1501>x0", "x0==7"])
def test_the_checks_draw_within_the_bounds(assume):
    model = build("onnx", lambda x: -op.Min(x, 1500), "int64[N]")
    original = gerewrite.load(model.to_onnx())
    gerewrite.apply(model, [drop_min], assume=assume)
    assert ops(model) == ["Neg"]
    assert gerewrite.diff(original, model, values=True, assume=assume).equal


@pytest.mark.parametrize("assume", ["1000<=x0<=1501", "x1<9"])
def test_the_checks_reach_the_ends_of_the_bounds(assume):
    model = build("onnx", lambda x, y: op.Min(x, 1500) + y, "int64[N]", "int64[N]")
    with pytest.raises(PassError):
        gerewrite.apply(model, [drop_min], assume=assume)


@pytest.mark.parametrize(
    ("assume", "message"),
    [
        (["x0<5"], "has 5 in 'x0', which --assume 'x0<5' rules out"),
        (["x0<3", "x0>2"], "leaves no number"),
        (["x0<N"], "compared with whole numbers"),
        (["x0+1<9"], "compared with whole numbers"),
        (["x0!=3"], "compared with whole numbers"),
        (["x1<3"], "only integers can be bounded"),
    ],
)
def test_bounds_that_cannot_hold_are_refused(assume, message):
    model = build("onnx", lambda x, y: (x, y), "int64[N]", "float32[1]")
    with pytest.raises(UsageError, match=message):
        gerewrite.optimize(model, assume=assume, samples=[{"x0": [0, 5], "x1": [1.0]}])
