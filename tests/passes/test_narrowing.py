"""The passes to narrower dtypes give a model that loads, and indices that mean the same."""

import numpy as np
import pytest

import gerewrite
from gerewrite.ops import OPERATORS
from helpers import ops, parse, run
from operator_cases import CASES, draw_case, in_a_branch
from runtime_process import FUZZ, Runtime


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


def narrowed(proto, name, *samples, **options):
    model = gerewrite.load(proto)
    gerewrite.apply(model, name, verify=False, samples=samples, options=options)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float32_to_float16", "int64_to_int32"])
@pytest.mark.parametrize("type", sorted(CASES.keys() & OPERATORS.keys()))
def test_each_operator_still_runs(type, name, runtime):
    compared = 0
    for seed in range(int(FUZZ * 5)):
        case = draw_case(type, seed, range(7, 25), plain=True)
        if seed % 3 == 2:
            in_a_branch(case.model)
        if (expected := runtime.run(case.model, case.feeds)) is None:
            continue
        if name == "float32_to_float16" and not all(np.isfinite(each.astype(float)).any() for each in expected):
            continue
        # With no bound on the error, all that can be halved is.
        samples = [case.feeds] if name == "float32_to_float16" else []
        actual = runtime.run(narrowed(case.model, name, *samples, max_error="1e9").to_onnx(), case.feeds)
        assert actual is not None, f"{runtime.failure}\n{case}"
        assert [(each.dtype, each.shape) for each in actual] == [(each.dtype, each.shape) for each in expected]
        if name == "int64_to_int32":
            np.testing.assert_equal(actual, expected, str(case))
        compared += 1
        # Measuring takes a dozen runs.
        if samples and compared >= FUZZ:
            break
    assert compared, runtime.failure


@pytest.mark.parametrize(("keep", "left"), [("", "Cast Neg Tanh Cast"), ("Tanh,", "Cast Neg Cast Tanh")])
def test_nodes_without_names_are_halved(keep, left):
    proto = parse("g (float[2] x) => (float[2] y) { n = Neg(x) y = Tanh(n) }")
    assert sorted(ops(narrowed(proto, "float32_to_float16", {"x": [1, -2]}, keep=keep))) == sorted(left.split())


def test_a_node_with_an_operand_of_unknown_type_stays():
    text = "g (float[2] x) => (float[2] y) <float[2] gain = {2, 3}> { a = com.microsoft.SampleOp(x) y = Mul(a, gain) }"
    proto, x = parse(text, imports=', "com.microsoft" : 1'), np.float32([1, -2])
    model = narrowed(proto, "float32_to_float16", {"x": x})
    assert ops(model) == ["SampleOp", "Mul"]
    np.testing.assert_equal(run(model, x=x), run(proto, x=x))


def test_the_body_of_a_loop_is_not_measured_and_so_stays():
    proto = parse(
        "g (float[2] x) => (float[2] y, float[3,2] all) <int64 n = {3}, float[2] w = {0.5, 2}> { h = Tanh(x)"
        "y, all = Loop(n, , h) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] u, float[2] s) {"
        "d = Identity(c) s = Mul(v, w) u = Add(s, h) }> }"
    )
    x = np.float32([1, -2])
    model = narrowed(proto, "float32_to_float16", {"x": x})
    assert model.graph.find("Tanh")[0].outputs[0].dtype == np.float16
    assert model.graph.find("Loop")[0].subgraphs[0].find("Mul")[0].outputs[0].dtype == np.float32
    for result, right in zip(run(model, x=x), run(proto, x=x), strict=True):
        np.testing.assert_allclose(result, right, rtol=0.01, strict=True)


def test_a_far_end_of_a_backward_slice_stays_far():
    proto = parse(
        "g (float[4] x) => (float[?] y) <int64[1] back = {-1}, int64[1] far = {1099511627776}, int64[1] axis = {0}>"
        "{ y = Slice(x, back, far, axis, back) }"
    )
    model = narrowed(proto, "int64_to_int32")
    assert model.graph.outputs[0].producer.inputs[2].dtype == np.int32
    assert run(model, x=np.ones(4, "f"))[0].shape == (0,)
