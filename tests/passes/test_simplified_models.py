"""Small ONNX models as exporters write them: what `optimize` leaves, and that onnxruntime agrees at every size."""

import numpy as np
import onnx
import pytest

import gerewrite
from helpers import ops, parse, run

# For each model: its opset, its text, and the operators that are left. N, M and S are tried at 0 too.
MODELS = {
    "native reduction with an attribute": (
        13,
        """(float[N,3,4] x) => (float[N,1,4] y) <int64[1] a = {1}>
        { r = ReduceL1<axes = [-2], keepdims = 0>(x) y = Unsqueeze(r, a) }""",
        "ReduceL1",
    ),
    "native reduction with an input": (
        18,
        """(float[2,M,4] x) => (float[2,1,1] y) <int64[2] a = {1, 2}>
        { r = ReduceSumSquare<keepdims = 0>(x, a) y = Unsqueeze(r, a) }""",
        "ReduceSumSquare",
    ),
    "reduction of all axes": (
        11,
        "(float[N,3] x) => (float[1,1] y) { r = ReduceSum<keepdims = 0>(x) y = Unsqueeze<axes = [0, 1]>(r) }",
        "ReduceSum",
    ),
    "maximum of an empty batch": (
        18,
        """(float[N,3] x) => (float[N,1] y) <int64[1] a = {1}>
        { r = ReduceMax<keepdims = 0>(x, a) y = Unsqueeze(r, a) }""",
        "ReduceMax",
    ),
    "hard swish before opset 14": (
        11,
        """(float[N,4] x) => (float[N,4] y) <float[1] three = {3}, float zero = {0}, float six = {6}>
        { a = Add(three, x) c = Clip(a, zero, six) m = Mul(c, x) y = Div(m, six) }""",
        "HardSigmoid Mul",
    ),
    "hard swish with Clip's attributes": (
        9,
        """(float[N,4] x) => (float[N,4] y) <float three = {3}, float six = {6}>
        { a = Add(x, three) c = Clip<min = 0.0, max = 6.0>(a) d = Div(c, six) y = Mul(x, d) }""",
        "HardSigmoid Mul",
    ),
    "hard swish with Relu and Min": (
        14,
        """(float[N,4] x) => (float[N,4] y) <float three = {3}, float six = {6}>
        { a = Add(x, three) r = Relu(a) c = Min(r, six) m = Mul(x, c) y = Div(m, six) }""",
        "HardSwish",
    ),
    "integer bounds": (
        13,
        """(int64[N,4] x) => (int64[N,4] y) <int64 a = {-1}, int64[1] b = {2}, int64 c = {1}>
        { p = Min(b, x) q = Max(p, a) y = Min(q, c) }""",
        "Clip",
    ),
    "fill cast twice": (
        17,
        """(float[N,M] x) => (bool[N,M] y)
        { s = Shape(x) z = ConstantOfShape(s) h = Cast<to = 10>(z) y = Cast<to = 9>(h) }""",
        "Shape ConstantOfShape",
    ),
    "both operands expanded": (
        17,
        """(float[3,1] a, float[1,4] b) => (float[3,4] y) <int64[2] s = {3, 4}>
        { p = Expand(a, s) q = Expand(b, s) y = Pow(p, q) }""",
        "Pow",
    ),
    "expanded to the other's shape": (
        18,
        """(int32[N,M] a, int32[M] b) => (int32[N,M] y) { s = Shape(a) q = Expand(b, s) y = BitwiseOr(a, q) }""",
        "BitwiseOr",
    ),
    "matrix expanded to a batch": (
        17,
        """(float[N,3,4] a, float[4,2] b) => (float[N,3,2] y) <int64[2] ones = {1, 1}>
        { n = Shape<end = 1>(a) s = Concat<axis = 0>(n, ones) e = Expand(b, s) y = MatMul(a, e) }""",
        "MatMul",
    ),
    "rows flattened": (
        17,
        """(float[N,3,4] a, float[4,2] b) => (float[N,3,2] y) <int64[2] flat = {-1, 4}, int64[3] back = {-1, 3, 2}>
        { f = Reshape(a, flat) p = MatMul(f, b) y = Reshape(p, back) }""",
        "MatMul",
    ),
    "heads flattened": (
        17,
        """(float[N,2,3,4] a, float[N,2,4,5] b) => (float[N,2,3,5] y)
        <int64[3] sa = {-1, 3, 4}, int64[3] sb = {-1, 4, 5}, int64[4] sy = {-1, 2, 3, 5}>
        { fa = Reshape(a, sa) fb = Reshape(b, sb) p = MatMul(fa, fb) y = Reshape(p, sy) }""",
        "MatMul",
    ),
    "sequence appended to": (
        17,
        """(float[N,2] a, float[M,2] b) => (float[?,2] y, int64 n) { e = SequenceEmpty() s = SequenceInsert(e, a)
        t = SequenceInsert(s, b) y = ConcatFromSequence<axis = 0>(t) n = SequenceLength(t) }""",
        "Concat",
    ),
    "sequence split by sizes": (
        13,
        """(float[N,5] x) => (float[N,2] y, float[N,3] z) <int64[2] sizes = {2, 3}, int64 i = {0}, int64 j = {-1}>
        { s = SplitToSequence<axis = 1>(x, sizes) y = SequenceAt(s, i) z = SequenceAt(s, j) }""",
        "Split",
    ),
    "sequence split and joined": (
        11,
        """(float[N,5] x) => (float[N,5] y) <int64 size = {2}>
        { s = SplitToSequence<axis = 1>(x, size) j = ConcatFromSequence<axis = 1>(s) y = Neg(j) }""",
        "Neg",
    ),
    "sequence of unknown length": (
        17,
        """(float[N,5] x) => (int64 y) { s = SplitToSequence(x) y = SequenceLength(s) }""",
        "SplitToSequence SequenceLength",
    ),
    "scatter through a Transpose": (
        17,
        """(float[2,M] x, float[M,2] new) => (float[M,2] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}>
        { s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) i = Unsqueeze(r, last) t = Transpose(x)
        z = ScatterND<reduction = "none">(t, i, new) y = Neg(z) }""",
        "Neg",
    ),
    "scatter that adds": (
        17,
        """(float[2] x, float[2] new) => (float[2] y) <int64[2,1] i = {0, 1}>
        { y = ScatterND<reduction = "add">(x, i, new) }""",
        "ScatterND",
    ),
    "integer convolution": (
        18,
        """(uint8[N,1,4,4] x) => (int32[N,1,?,?] y) <int64[4] p = {1, 0, 2, 1}, int64[2] axes = {2, 3},
        uint8[1,1,2,2] w = {1, 2, 3, 4}, uint8 zero = {5}>
        { a = Pad(x, p, zero, axes) y = ConvInteger<pads = [0, 1, 0, 0], strides = [2, 1]>(a, w, zero) }""",
        "ConvInteger",
    ),
    "pooling with Pad's attributes": (
        10,
        """(float[N,1,4] x) => (float[N,1,?] y) { a = Pad<pads = [0, 0, 1, 0, 0, 1]>(x)
        y = AveragePool<kernel_shape = [3], pads = [1, 0], strides = [2], count_include_pad = 1>(a) }""",
        "AveragePool",
    ),
    "rotation of a Split": (
        23,
        """(float[N,2,S,4] x, float[N,S,2] cos, float[N,S,2] sin) => (float[N,2,S,4] y) <int64[1] one = {1}>
        { c = Unsqueeze(cos, one) s = Unsqueeze(sin, one) cc = Concat<axis = 3>(c, c) ss = Concat<axis = 3>(s, s)
        low, high = Split<axis = -1, num_outputs = 2>(x) minus = Neg(high) turned = Concat<axis = -1>(minus, low)
        a = Mul(cc, x) b = Mul(turned, ss) y = Add(b, a) }""",
        "RotaryEmbedding",
    ),
    "heads repeated under a mask": (
        23,
        """(float[N,4,3,2] q, float[N,2,3,2] k, float[N,2,3,2] v, float[3,3] mask) => (float[N,4,3,2] y)
        <int64[1] axis = {2}, int64[5] wide = {1, 1, 2, 1, 1}, int64[4] flat = {0, 4, 3, 2}>
        { k1 = Unsqueeze(k, axis) k2 = Expand(k1, wide) k3 = Reshape(k2, flat)
        v1 = Unsqueeze(v, axis) v2 = Expand(v1, wide) v3 = Reshape(v2, flat)
        y = Attention<scale = 0.3, is_causal = 1>(q, k3, v3, mask) }""",
        "Attention",
    ),
}


def feeds_for(proto, sizes):
    rng, feeds = np.random.default_rng(0), {}
    for each in proto.graph.input:
        tensor = each.type.tensor_type
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[each.name] = rng.uniform(0 if dtype.kind == "u" else -5, 5, shape).astype(dtype)
    return feeds


def reduces_an_empty_tensor():
    model = parse("g (float[N,3,4] x) => (float[N,4] y) { y = ReduceL1<axes = [-2], keepdims = 0>(x) }", opset=13)
    return run(model, x=np.zeros((0, 3, 4), "f"))[0].shape == (0, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
@pytest.mark.parametrize("name", MODELS)
def test_optimize_leaves(name):
    if name == "native reduction with an attribute" and not reduces_an_empty_tensor():
        pytest.skip("before 1.32, onnxruntime ignores a negative axis of an empty tensor, so the rewrite is undone")
    opset, text, left = MODELS[name]
    proto = parse(f"g {text}", opset=opset, ir=10)
    model = gerewrite.load(proto)
    report = gerewrite.optimize(model, assume="names")
    assert sorted(ops(model)) == sorted(left.split())
    assert not any(entry.unverified or entry.undone for entry in report.passes)
    for n, m in ((2, 3), (0, 3), (2, 0)):
        feeds = feeds_for(proto, {"N": n, "M": m, "S": m})
        try:
            expected = run(proto, **feeds)
        except Exception:
            # A rewrite need only be right where the original runs.
            assert 0 in (n, m)
            continue
        for result, right in zip(run(model, **feeds), expected, strict=True):
            np.testing.assert_allclose(result, right, rtol=1e-4, atol=1e-5, strict=True)
