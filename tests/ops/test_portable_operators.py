"""Each portable operator, in each target: it is found again, its inferred type is true, and its numbers agree."""

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import op
from gerewrite.errors import SpellingError
from gerewrite.ir.dims import substitute
from gerewrite.ops import OPERATORS
from gerewrite.ops.portable import REQUIRED
from helpers import build, run

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(0.1, 2, (2, 4, 6, 7)).astype("f")
W, C = RNG.normal(size=(4, 2, 3, 2)).astype("f"), RNG.uniform(1, 2, 4).astype("f")
M, ROW = RNG.normal(size=(168, 3)).astype("f"), RNG.normal(size=7).astype("f")

# Calls with attributes that are easy to get wrong. An operator needs none: test_one_declaration.py tries every one.
CALLS = {
    **{
        name: lambda x, name=name: OPERATORS[name](x)
        for name, each in OPERATORS.items()
        if [p.name for p in each.ports] == ["x"]
        and each.ports[0].dtype is None
        and REQUIRED not in each.defaults.values()
    },
    **{
        name: lambda x, name=name: OPERATORS[name](x, ROW)
        for name, each in OPERATORS.items()
        if each.elementwise and each.ports[0].dtype is None and (len(each.ports) == 2 or each.variadic)
    },
    "And": lambda x: op.And(op.Less(x, 1), op.Greater(x, 0.5)),
    "Or": lambda x: op.Or(op.Less(x, 0.5), op.Greater(x, 1)),
    "Not": lambda x: op.Not(op.Less(x, 1)),
    "Where": lambda x: op.Where(op.Less(x, 1), x, 0),
    "Cast": lambda x: op.Cast(x, to=np.int32),
    "Clip": lambda x: op.Clip(x, 0.5, 1),
    "PRelu": lambda x: op.PRelu(-x, C[:, None, None]),
    "Gelu": lambda x: op.Gelu(x, approximate="tanh"),
    "MatMul": lambda x: x @ ROW[:, None],
    "Gemm": lambda x: op.Gemm(op.Flatten(x), M.T, C[:3], transB=1, alpha=2.0),
    "Linear": lambda x: op.Linear(op.Flatten(x), M, C[:3]),
    "Conv": lambda x: op.Conv(x, W, C, group=2, pads=[0, 1, 2, 3], strides=[2, 1], dilations=[1, 2]),
    "ConvTranspose": lambda x: op.ConvTranspose(x, W, strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]),
    "MaxPool": lambda x: op.MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1]),
    "AveragePool": lambda x: op.AveragePool(x, kernel_shape=[2, 3], pads=[1, 1, 0, 0], count_include_pad=1),
    "BatchNormalization": lambda x: op.BatchNormalization(x, C, -C, C / 2, C * 3, epsilon=0.5),
    "LayerNormalization": lambda x: op.LayerNormalization(x, ROW, -ROW, epsilon=0.5),
    "RMSNormalization": lambda x: op.RMSNormalization(x, ROW, epsilon=0.5),
    "Reshape": lambda x: op.Reshape(x, [0, -1, 7]),
    "Squeeze": lambda x: op.Squeeze(op.ReduceMax(x, axes=[1]), axes=[1]),
    "Unsqueeze": lambda x: op.Unsqueeze(x, axes=[0, -1]),
    "Transpose": lambda x: op.Transpose(x, perm=[2, 0, 3, 1]),
    "Concat": lambda x: op.Concat(x, -x, axis=0),
    "Split": lambda x: op.Split(x, split=[1, 3], axis=1),
    "Gather": lambda x: op.Gather(x, [[-1, 0]], axis=2),
    "GatherElements": lambda x: op.GatherElements(x, np.ones((1, 1, 2, 3), np.int64), axis=3),
    "GatherND": lambda x: op.GatherND(x, [[0, 3]]),
    "Slice": lambda x: op.Slice(x, [1, -1], [99, 0], [0, 3], [1, -2]),
    "Tile": lambda x: op.Tile(x, [2, 1, 1, 2]),
    "Expand": lambda x: op.Expand(x, [3, 1, 1, 1, 1]),
    "ConstantOfShape": lambda x: op.ConstantOfShape(op.Shape(x), value=np.int32([7])),
    "Range": lambda x: op.Range(1, op.Size(x), 100),
    "Pad": lambda x: op.Pad(x, [1, 0, 0, 2, 0, 0, 1, 0], 9),
    "OneHot": lambda x: op.OneHot(op.Cast(x, to=np.int64), 3, [-1, 1], axis=1),
    "ReduceSum": lambda x: op.ReduceSum(x, axes=[0, -1], keepdims=0),
    "ArgMax": lambda x: op.ArgMax(x, axis=2, keepdims=0),
    "TopK": lambda x: op.TopK(x, [2], axis=1),
    "CumSum": lambda x: op.CumSum(x, 2, reverse=1),
    "Trilu": lambda x: op.Trilu(x, -1, upper=0),
    "Resize": lambda x: op.Resize(x, scales=[1, 1, 2, 0.5], mode="linear"),
    "BitwiseNot": lambda x: op.BitwiseNot(op.Cast(x * 9, to=np.int32)),
    "Mod": lambda x: op.Mod(op.Cast(x * 9, to=np.int64), -4),
    "Det": lambda x: op.Det(op.Reshape(x, [0, -1, 2, 2])),
    "Einsum": lambda x: op.Einsum(x, ROW, equation="abcd,d->cab"),
    "LRN": lambda x: op.LRN(x, size=3, alpha=0.5),
    "InstanceNormalization": lambda x: op.InstanceNormalization(x, C, -C, epsilon=0.5),
    "DepthToSpace": lambda x: op.DepthToSpace(x, blocksize=2),
    "ScatterND": lambda x: op.ScatterND(x, [[1, 2, 3]], ROW[None]),
    "ScatterElements": lambda x: op.ScatterElements(x, [[[[3, 1]]]], ROW[:2].reshape(1, 1, 1, 2), axis=2),
    "Attention": lambda x: op.Attention(
        x, *[op.Slice(x, [0], [2], [1])] * 2, M[:24].reshape(6, 12), *[op.Slice(-x, [2], [4], [1])] * 2, outputs=3
    ),
    "RotaryEmbedding": lambda x: op.RotaryEmbedding(
        op.Slice(x, [0], [6], [3]), M[:9], M[9:18], op.Cast(op.ReduceMax(x, axes=[1, 3], keepdims=0), to=np.int64)
    ),
}
# At opset 9 these have no steps, no floats, or a body that needs a later operator.
NOT_AT_OPSET_9 = {"Attention", "Equal", "Slice", "Trilu"}
# GE has these only as several nodes, so they are not found again.
SEVERAL_NODES_IN_GE = {"GlobalMaxPool", "ReduceL2", "TopK"}


@pytest.mark.parametrize("name", CALLS)
def test_operator(name):
    expected = run(build("onnx", CALLS[name], "float32[N,4,6,7]", opset=23), x0=IMAGE)
    for dialect, opset in [("onnx", 9), ("onnx", 11), ("onnx", 13), ("onnx", 18), ("onnx", 23), ("ge", None)]:
        has_it = gerewrite.Graph("g", dialect, opset=opset).has(OPERATORS[name])
        if not (has_it or OPERATORS[name].has_body) or (opset == 9 and name in NOT_AT_OPSET_9):
            with pytest.raises(SpellingError):
                build(dialect, CALLS[name], "float32[N,4,6,7]", opset=opset)
            continue
        model = build(dialect, CALLS[name], "float32[N,4,6,7]", opset=opset)
        if opset:
            onnx.checker.check_model(model.to_onnx(), full_check=True)
        assert gerewrite.check(model) == []
        is_one_node = has_it and not (dialect == "ge" and name in SEVERAL_NODES_IN_GE)
        assert bool(model.graph.find(OPERATORS[name])) == is_one_node
        for value, result, right in zip(
            model.graph.outputs, gerewrite.evaluate(model, {"x0": IMAGE}), expected, strict=True
        ):
            # How many elements are not zero depends on their values.
            told = 1 if name == "NonZero" else None
            shape = tuple(substitute(dim, {"N": 2}) for dim in value.shape[:told])
            assert (value.dtype, shape) == (right.dtype, right.shape[:told])
            np.testing.assert_allclose(result, right, rtol=1e-5, atol=1e-6)


def test_inferred_types_agree_with_the_results_of_onnxs_test_suite(onnx_suite):
    known = 0
    for case in onnx_suite:
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        for output in proto.graph.output:
            output.ClearField("type")
        for value, result in zip(gerewrite.load(proto).graph.outputs, case.data_sets[0][1], strict=True):
            if isinstance(result, np.ndarray) and value.shape is not None:
                assert len(value.shape) == result.ndim, case.name
                assert all(
                    dim == size for dim, size in zip(value.shape, result.shape, strict=True) if isinstance(dim, int)
                ), case.name
                assert value.dtype is None or value.dtype == result.dtype or result.dtype.kind in "US", case.name
                known += 1
    assert known > 1400


X = np.transpose(IMAGE, (0, 2, 3, 1))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: op.ge.Rsqrt(op.ge.Square(x)), 1 / X),
        (lambda x: op.ge.Muls(op.ge.Adds(op.ge.Relu6(x * 9), value=1.0), value=2.0), (np.minimum(X * 9, 6) + 1) * 2),
        (lambda x: op.ge.BiasAdd(x, C), X + C),
        (lambda x: op.ge.BatchMatMulV2(x, x, adj_x2=True), X @ X.swapaxes(2, 3)),
        (lambda x: op.ge.Conv2D(x, M[:4].reshape(1, 1, 4, 3), strides=[1, 2, 1, 1], pads=[0] * 4), X[:, ::2] @ M[:4]),
        (
            lambda x: op.ge.MaxPool(x, ksize=[1, 2, 1, 1], strides=[1, 2, 1, 1], padding="VALID"),
            np.maximum(X[:, ::2], X[:, 1::2]),
        ),
        (lambda x: op.ge.Pack(x, -x, axis=1), np.stack([X, -X], 1)),
        (lambda x: op.ge.Unpack(x, num=4, axis=3)[2], X[..., 2]),
        (lambda x: op.ge.FlattenV2(x, axis=1, end_axis=2), X.reshape(2, 42, 4)),
        (lambda x: op.ge.SliceD(x, offsets=[0, 1, 2, 0], size=[1, -1, 3, 4]), X[:1, 1:, 2:5]),
        (lambda x: op.ge.StridedSlice(x, [1, 9], [0, 4], [1, 2], shrink_axis_mask=1, begin_mask=2), X[1, :4:2]),
        (lambda x: op.ge.Pad(x, [[0, 0], [1, 2], [0, 0], [3, 0]]), np.pad(X, [(0, 0), (1, 2), (0, 0), (3, 0)])),
        (lambda x: op.ge.ReduceSum(x, np.int64([])), X),
        (lambda x: op.ge.Shape(x), np.int32(X.shape)),
    ],
)
def test_the_meaning_of_ges_own_operators(function, expected):
    model = build("ge", function, "float32[2,6,7,4]")
    (value,), (result,) = model.graph.outputs, gerewrite.evaluate(model, {"x0": X})
    assert (value.dtype, value.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_an_average_over_a_nan_is_nan_where_onnxruntime_has_no_kernel():
    model = build("onnx", lambda x: op.AveragePool(x, kernel_shape=[2]), "float64[1,1,3]")
    (result,) = gerewrite.evaluate(model, {"x0": np.array([[[np.nan, 1, 3]]])})
    np.testing.assert_array_equal(result, [[[np.nan, 2]]])
