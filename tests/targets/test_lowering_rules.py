"""Each general lowering rule passes its check, and onnxruntime agrees with it on special numbers too."""

import itertools
import math

import numpy as np
import pytest

import gerewrite
from gerewrite import op
from helpers import build, ops, run
from lowered import BY_NAME, assert_lowered, weights

pytestmark = pytest.mark.slow
SPECIAL = np.float32([0, -0.0, 1, -1, 2, -3, 0.5, -2.5, 1e-3, 7.25, 3e20, np.inf, -np.inf, np.nan])
WHOLE = np.int32([1, -1, 2, -2, 3, -7, 12, 2**31 - 1, -(2**31) + 1])
V, W, INTEGERS = "float32[N]", "float32[N] float32[N]", "int32[N] int32[N]"
X, IMAGE = "float32[B,S,4]", "float32[B,4,S,2]"
CHOICE = "bool[B,1] float32[S] float32[B,S]"


def all_pairs(model, *, with_nan=True):
    """Feeds in which each special number meets each other."""
    numbers = SPECIAL[: None if with_nan else -1] if model.graph.inputs[0].dtype.kind == "f" else WHOLE
    columns = np.array(list(itertools.product(numbers, repeat=2))).T
    with np.errstate(over="ignore"):
        return {x.name: column.astype(x.dtype) for x, column in zip(model.graph.inputs, columns, strict=False)}


@pytest.mark.parametrize(
    ("name", "function", "types"),
    [
        ("sub", op.Sub, W),
        ("neg_by_mul", lambda x: 1 / -x, V),
        ("neg_by_sub", lambda x: 1 / -x, V),
        ("reciprocal", op.Reciprocal, V),
        ("div", op.Div, W),
        ("sum", lambda a, b: op.Sum(a, b, a), W),
        ("ceil", op.Ceil, V),
        ("sign", op.Sign, V),
        ("abs", op.Abs, V),
        *(("pow_by_mul", lambda x, power=power: x**power, V) for power in (0, 2, 5, -2, 0.5, -1.5)),
        ("pow_by_exp", lambda x: x**0.3, V),
        ("pow_by_exp", lambda x: 10**x, V),
        ("pow_by_exp", op.Pow, W),
        ("float64_pow_by_exp", op.Pow, "float64[N] float64[N]"),
        ("integer_mod", op.Mod, INTEGERS),
        ("integer_mod", lambda a, b: op.Mod(a, b, fmod=1), INTEGERS),
        ("integer_mod", lambda a: op.Mod(a, 3), "int32[N]"),
        ("float_mod", lambda a, b: op.Mod(a, b, fmod=1), W),
        ("float_mod", lambda a: op.Mod(a, 6.28, fmod=1), "float16[N]"),
        ("relu", op.Relu, V),
        ("clip", lambda x: op.Clip(x, -1, 2), V),
        ("clip", lambda x: op.Clip(x, None, 2), V),
        ("extreme_by_clip", lambda x: op.Max(0.5, x), V),
        ("min_by_max", op.Min, W),
        ("extreme_by_where", op.Max, W),
        ("leaky_relu_by_relu", lambda x: op.PRelu(x, weights(1)), V),
        ("leaky_relu_by_where", lambda x: op.LeakyRelu(x, alpha=0.2), V),
        ("leaky_relu_by_where", op.PRelu, W),
        ("hard_sigmoid", op.HardSigmoid, V),
        ("hard_swish", op.HardSwish, V),
        ("mish", op.Mish, V),
        ("gelu", op.Gelu, V),
        ("gelu", lambda x: op.Gelu(x, approximate="tanh"), V),
        ("sigmoid", op.Sigmoid, V),
        ("softplus", op.Softplus, V),
        ("less", op.Less, W),
        ("greater", op.Greater, W),
        ("or_equal", op.LessOrEqual, W),
        ("or_equal", op.GreaterOrEqual, INTEGERS),
        ("equal", op.Equal, W),
        ("is_nan", op.IsNaN, V),
        ("where_by_gather", lambda a, b: op.Where(op.Less(a, 1), a, b), W),
        ("where_by_mul", lambda a, b: op.Where(op.Less(a, 1), a, b), INTEGERS),
        ("cum_sum_by_where", lambda x: op.CumSum(x, 0), V),
    ],
)
def test_on_special_numbers(name, function, types):
    model = build("onnx", function, *types.split(), opset=20)
    assert_lowered(model, f"lower_{name}", all_pairs(model))


def tiled(x):
    return op.Tile(x, [2, 1, 3])


def expanded(x, like):
    return op.Expand(x, op.Shape(like))


@pytest.mark.parametrize(
    ("name", "function", "types"),
    [
        ("not", op.Not, "bool[N]"),
        ("and", op.And, "bool[N] bool[B,1]"),
        ("or", op.Or, "bool[N] bool[B,1]"),
        ("where_by_gather", op.Where, CHOICE),
        ("where_by_extremes", lambda mask: op.Where(mask, np.array(0, "f"), np.array(-np.inf, "f")), "bool[N]"),
        ("expand_by_tile", expanded, "float32[S,1] float32[B,S,4]"),
        ("expand_by_mul", expanded, "bool[S,1] float32[B,S,4]"),
        ("expand_by_mul", lambda x: op.Expand(x, [2, 1, 3]), "float32[S,1]"),
        ("identity", op.Identity, X),
        ("gather_elements", lambda x, places: op.GatherElements(x, -places, axis=-2), f"{X} int32[B,L,3]"),
        ("tile_by_concat", tiled, X),
        ("tile_by_gather", lambda x, like: op.Tile(x, op.Shape(like)), f"{X} float32[M,N,2]"),
        ("tile_by_expand", tiled, X),
        ("to_reshape", lambda x: op.Squeeze(op.Unsqueeze(op.Flatten(x, axis=2), axes=[0, -1]), axes=[0]), X),
        ("split", lambda x: op.Split(x, axis=-1, split=[1, 3]), X),
        ("split", lambda x: op.Split(x, axis=0, num_outputs=2), X),
        ("gather_by_slice", lambda x: op.Gather(x, -1, axis=1), X),
        ("depth_to_space", lambda x: op.DepthToSpace(x, blocksize=2), "float32[B,8,S,2]"),
        ("depth_to_space", lambda x: op.DepthToSpace(x, blocksize=2, mode="CRD"), "float32[B,8,S,2]"),
        ("constant_of_shape", lambda x: op.ConstantOfShape(op.Shape(x), value=np.int32([3])), X),
        ("range", lambda x: op.Range(2, op.Gather(op.Shape(x), 1), 1), X),
        ("gemm", lambda x: op.Gemm(x, weights(3, 4), weights(3), transB=1, alpha=0.5, beta=2.0), "float32[B,4]"),
        ("matmul_by_gemm", lambda x: x @ weights(4, 3), X),
        ("mean_by_sum", lambda x: op.ReduceMean(x, axes=[1, 2], keepdims=0), X),
        ("sum_by_matmul", lambda x: op.ReduceSum(x, axes=[0, 2], keepdims=0), X),
        ("sum_by_mean", lambda x: op.ReduceSum(x, axes=[2]), X),
        ("reduce_l2", lambda x: op.ReduceL2(x, axes=[2]), X),
        ("reduce_min", lambda x: op.ReduceMin(x, axes=[1]), X),
        ("global_pool_by_reduction", op.GlobalAveragePool, IMAGE),
        ("global_pool_by_reduction", op.GlobalMaxPool, IMAGE),
        ("global_pool_by_window", op.GlobalAveragePool, "float32[B,4,3,2]"),
        ("softmax", lambda x: op.Softmax(x, axis=1), X),
        ("softmax", op.LogSoftmax, X),
        ("batch_norm", lambda x: op.BatchNormalization(x, *[weights(4)] * 3, weights(4) ** 2), IMAGE),
        ("instance_norm", lambda x: op.InstanceNormalization(x, weights(4), weights(4)), IMAGE),
    ],
)
def test_on_tensors(name, function, types):
    assert_lowered(build("onnx", function, *types.split(), opset=13), f"lower_{name}")


@pytest.mark.parametrize("flag", [{}, {"exclusive": 1}, {"exclusive": 1, "reverse": 1}])
@pytest.mark.parametrize(
    ("way", "type"), [("shifts", "float32[B,5,2]"), ("matmul", "int64[B,S,2]"), ("where", "float32[B,S,2]")]
)
def test_cum_sum(way, type, flag):
    assert_lowered(build("onnx", lambda x: op.CumSum(x, 1, **flag), type), f"lower_cum_sum_by_{way}")


@pytest.mark.parametrize(
    ("name", "function", "types"),
    [
        ("where_by_mul", op.Where, CHOICE),
        ("where_by_extremes", op.Where, CHOICE),
        ("cum_sum_by_matmul", lambda x: op.CumSum(x, 1), X),
    ],
)
def test_what_a_nan_would_spoil_waits_for_an_assumption(name, function, types):
    model = build("onnx", function, *types.split())
    assert not gerewrite.apply(model, BY_NAME[f"lower_{name}"]).passes[0].applied
    assert_lowered(model, f"lower_{name}", assume="finite")


@pytest.mark.parametrize(
    ("type", "function", "types"),
    [("SelectV2", op.Where, "bool[3] float32[3] float32[2,3]"), ("Tile", tiled, X), ("Pow", lambda x: x**3, X)],
)
def test_the_rules_serve_ge_too(type, function, types):
    model = build("ge", function, *types.split())
    assert type in ops(model)
    assert gerewrite.optimize(model, without=[type], on_error="stop").model_check.verdict == "equal"
    assert type not in ops(model)


def test_a_mask_is_never_multiplied_by_zero():
    model = build("onnx", lambda *inputs: op.Softmax(op.Where(*inputs)), *CHOICE.split())
    assert "a mask's -inf" in str(gerewrite.explain(model, BY_NAME["lower_where_by_mul"], assume="finite"))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", "B,2,S,4 B,2,L,4"),
        ("bqk,bkd->bdq", "B,S,L B,L,4"),
        ("ij,jk,kl", "B,3 3,S S,2"),
        ("...ij,...jk", "B,1,S,4 1,3,4,2"),
        ("abcd,cde->eab", "B,S,N,2 N,2,3"),
        ("iji->ij", "S,B,S"),
        ("iii", "3,3,3"),
        ("i, j -> ji", "S B"),
        ("ij", "S,B"),
        ("i,i", "S S"),
        ("ij,jk->k", "B,1 3,2"),
        ("Ba...,a->...", "B,3,2 3"),
    ],
)
def test_einsum(equation, shapes):
    model = build("onnx", lambda *xs: op.Einsum(*xs, equation=equation), *(f"float32[{x}]" for x in shapes.split()))
    assert_lowered(model, "lower_einsum")
    assert "Einsum" not in ops(model)


@pytest.mark.parametrize(
    ("name", "function", "expected", "error"),
    [
        ("erf_by_tanh", op.Erf, np.vectorize(math.erf), 3.6e-4),
        ("erf_by_quotient", op.Erf, np.vectorize(math.erf), 6e-6),
        ("pow", lambda x: (x * x + 1) ** -0.3, lambda x: (x * x + 1) ** -0.3, 1e-6),
        ("float_mod", lambda x: op.Mod(x, -0.7, fmod=1), lambda x: np.fmod(x, np.float32(0.7)), 1e-6),
    ],
)
def test_an_approximation_keeps_to_its_error(name, function, expected, error):
    model, x = build("onnx", function, V), np.linspace(-9, 9, 1000, dtype="float32")
    assert gerewrite.apply(model, BY_NAME[f"approximate_{name}"]).passes[0].applied
    np.testing.assert_allclose(run(model, x0=x)[0], expected(x), rtol=0, atol=error)
