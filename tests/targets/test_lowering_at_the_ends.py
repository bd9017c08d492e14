"""Lowered models at the ends of their dtypes, where an absolute tolerance would show nothing."""

import itertools

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import op
from gerewrite.dialects.onnx import schema_functions
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from helpers import build, needs_recent_kernels, ops, run

pytestmark = pytest.mark.slow
LEAST = np.finfo("float32").min


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')


def assert_same(before, after, rows, rtol=0.0):
    for row in rows:
        feeds = {
            x.name: np.asarray(numbers, onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type))
            for x, numbers in zip(before.graph.input, row, strict=True)
        }
        for old, new in zip(run(before, **feeds), run(after, **feeds), strict=True):
            assert (old.dtype, old.shape) == (new.dtype, new.shape), row
            if rtol:
                np.testing.assert_allclose(new, old, rtol=rtol)
            else:
                np.testing.assert_array_equal(new, old)


def assert_lowered(text, without, rows, rtol=0.0, opset=21):
    """Through `optimize`, whose clean-up must leave the guards in."""
    before = parse(text, opset)
    model = gerewrite.load(before)
    gerewrite.optimize(model, without=without.split())
    assert not set(ops(model)) & set(without.split())
    assert_same(before, model.to_onnx(), rows, rtol)


@pytest.mark.parametrize(
    ("type", "rows"),
    [
        ("int64", [(0, 2**24 + 1, 4096), (0, 2**60 + 1, 2**59), (-(2**63), 2**63 - 1, 2**62), (5, -(2**63), 1)]),
        ("int64", itertools.product((-7, 0, 6), (-6, 0, 7), (-3, -1, 2))),
        ("int32", [(-2 * 10**9, 2 * 10**9, 10**9), (2**31 - 1, -(2**31), -(2**31)), (2 * 10**9, -2 * 10**9, 1)]),
        ("int16", [(-30000, 30000, 7000)]),
        ("float", [(0, 0.3, 0.1), (0, 0.6, 0.1), (-1.7, 2.4, 0.1), (1, -900, -0.3), (1, 0, 1), (1, 1, 1)]),
    ],
)
@needs_recent_kernels
def test_a_range_keeps_its_length(type, rows):
    assert_lowered(f"({type} a, {type} b, {type} c) => ({type}[?] y) {{ y = Range(a, b, c) }}", "Range", rows)


@pytest.mark.parametrize("step", [1, -1])
def test_an_empty_range_stays_empty_when_its_span_wraps(step):
    text = f"(int32 a, int32 b) => (int32[?] y) <int32 c = {{{step}}}> {{ y = Range(a, b, c) }}"
    assert_lowered(text, "Range", [(2 * 10**9 * step, -2 * 10**9 * step), (-2 * step, 3 * step)])


@pytest.mark.parametrize(("type", "fmod"), [("int32", 0), ("int64", 1)])
@needs_recent_kernels
def test_the_least_integer_has_a_remainder(type, fmod):
    text = f"({type}[N,M] a, {type}[N,M] b) => ({type}[N,M] y) {{ y = Mod<fmod={fmod}>(a, b) }}"
    least = np.iinfo(type).min
    assert_lowered(text, "Mod", [([[least, least, 7, -7]], [[-1, 3, -1, least]])])


@pytest.mark.parametrize(("type", "tiny"), [("float", 1e-39), ("float", 1.5e-45), ("double", 5e-324)])
def test_a_subnormal_divisor(type, tiny):
    text = f"({type}[N] a, {type}[N] b) => ({type}[N] y) {{ y = Div(a, b) }}"
    assert_lowered(text, "Div", [([tiny, 0, 1e-20, 3e38, 3e38], [tiny, tiny, -tiny, 0, 2])], 1e-6)


@pytest.mark.parametrize(("type", "without"), [("Softplus", "Softplus"), ("Mish", "Mish Softplus")])
def test_softplus_keeps_its_tail(type, without):
    assert_lowered(f"(float[N] x) => (float[N] y) {{ y = {type}(x) }}", without, [[np.linspace(-80, 99, 999)]], 2e-6)


def test_a_large_odd_exponent_keeps_the_sign():
    text, rows = "(float[N] x, int64[N] e) => (float[N] y) { y = Pow(x, e) }", [([-1, -1, 0], [2**24 + 1, 2**24, 0])]
    assert_lowered(text, "Pow", rows)
    assert_same(parse(text), gerewrite.convert(gerewrite.load(parse(text)), opset=11).to_onnx(), rows)


@pytest.mark.parametrize("opset", [13, 18])
@needs_recent_kernels
def test_log_sum_exp_does_not_overflow(opset):
    node = "ReduceLogSumExp<keepdims=0, axes=[-1]>(x)" if opset == 13 else "ReduceLogSumExp<keepdims=0>(x, axes)"
    text = f"(float[N,M] x) => (float[N] y) <int64[1] axes = {{-1}}> {{ y = {node} }}"
    rows = [[[[1000, 999], [-1000, -999], [-np.inf, 3], [-np.inf, -np.inf], [np.inf, 1]]]]
    assert_lowered(text, "ReduceLogSumExp", rows, 1e-6, opset)


@pytest.mark.parametrize(
    ("type", "call"), [("ReduceLogSum", "(x)"), ("Gemm", "<alpha=0.001, transB=1>(x, x)")], ids=["log_sum", "gemm"]
)
def test_only_the_result_need_fit_in_float16(type, call):
    text = f"(float16[N,M] x) => (float16[?,?] y) {{ y = {type}{call} }}"
    assert_lowered(text, type, [[np.full((1, 700), 100)]], 2e-3)


@pytest.mark.parametrize(
    "call", ["AveragePool<dilations=[2], kernel_shape=[2]>", "LpPool<dilations=[2], kernel_shape=[2]>"]
)
def test_the_sum_of_a_window_may_be_beyond_float16(call):
    before = parse(f"(float16[1,1,3] x) => (float16[1,1,1] y) {{ y = {call}(x) }}")
    after = gerewrite.convert(gerewrite.load(before), opset=13).to_onnx()
    assert_same(before, after, [[np.full((1, 1, 3), 4e4)]], 2e-3)


def test_a_group_norm_keeps_its_digits_at_a_large_mean():
    text = """(float[N,4,M] x) => (float[N,4,M] y) <float[4] gain = {1, 2, 3, 4}, float[4] bias = {0, 1, 0, 1}>
        { y = GroupNormalization<num_groups=2>(x, gain, bias) }"""
    model = gerewrite.convert(gerewrite.load(parse(text)), without=["GroupNormalization"])
    x = np.random.default_rng(0).normal(3000, 1, (2, 2, 10)).astype("float32")
    normal = (x - x.mean(-1, "float64", keepdims=True)) / x.std(-1, "float64", keepdims=True)
    expected = normal.reshape(2, 4, 5) * [[1], [2], [3], [4]] + [[0], [1], [0], [1]]
    np.testing.assert_allclose(run(model, x=x.reshape(2, 4, 5))[0], expected, atol=1e-2)


def expanded(proto):
    model = gerewrite.load(proto)
    (node,) = model.graph.find(proto.graph.node[0].op_type)
    model.graph.replace_uses(node.outputs[0], schema_functions.expand(GraphBuilder(model.graph, node), node)[0])
    model.graph.remove_node(node)
    return model


def test_an_inexact_schema_function_is_not_used():
    with pytest.raises(SpellingError, match="counts the elements in float32"):
        expanded(parse("(float x) => (float[?] y) { y = Range(x, x, x) }"))


@needs_recent_kernels
def test_the_schema_function_of_attention_hides_what_the_least_float_masks():
    before = parse("(float[1,1,2,2] x, float[2,2] mask) => (float[1,1,2,2] y) { y = Attention(x, x, x, mask) }", 23)
    assert_same(before, expanded(before), [([[[[1, 2], [3, 4]]]], [[LEAST, LEAST], [0, LEAST]])], 1e-6)


def test_an_index_is_clipped_before_it_is_narrowed():
    text = """(int64[N] i) => (float[N] y) <int64 least = {0}, int64 most = {2}, float[3] table = {1, 2, 3}>
        { j = Clip(i, least, most)  y = Gather(table, j) }"""
    assert_lowered(text, "int64", [[[2**32 + 1, -(2**32) + 1, 1, 2**63 - 1]]])


def test_sizes_that_a_reshape_keeps_need_not_fit_in_int32():
    text = """(float[A,B,C,D] x) => (float[?,?,?] y) <int64[1] zero = {0}, int64[1] two = {2}, int64[1] rest = {-1}>
        { z = Concat<axis=1>(x, x)  all = Shape(z)  kept = Slice(all, zero, two)  shape = Concat<axis=0>(kept, rest)
          y = Reshape(z, shape) }"""
    assert_lowered(text, "int64", [[np.arange(24).reshape(1, 2, 3, 4)]])


def test_an_integer_product_is_lowered_for_any_target():
    text = "(uint8[N,K] a, uint8[K,M] b, uint8 zero) => (int32[N,M] y) { y = MatMulInteger(a, b, zero) }"
    assert_lowered(text, "MatMulInteger", [([[255, 0, 7]], [[255], [254], [3]], 9)])


def test_batches_of_a_gather_are_shared_out_as_onnxruntime_does():
    before = parse("(float[A,B,3] x, int64[C,D,1] i) => (float[?,?] y) { y = GatherND<batch_dims=2>(x, i) }")
    x, rows = np.arange(12).reshape(2, 2, 3), np.arange(8) % 3
    after = gerewrite.convert(gerewrite.load(before), opset=11).to_onnx()
    assert_same(before, after, [(x, rows[:4].reshape(2, 2, 1))])


@pytest.mark.parametrize(
    ("type", "pattern", "replacement", "sample"),
    [
        ("float32[N]", lambda a, b: a / b, lambda a, b: a * op.Reciprocal(b), "subnormal"),
        ("int32[N]", lambda a, b: op.Mod(a, b, fmod=1), lambda a, b: a - a / b * b, "-2147483648|extreme integer"),
    ],
)
def test_the_check_refuses_a_division_without_a_guard(type, pattern, replacement, sample):
    with pytest.raises(gerewrite.GerewriteError, match=sample):
        gerewrite.apply(build("onnx", pattern, type, type), gerewrite.rule(pattern)(replacement))
