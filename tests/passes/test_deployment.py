"""A result works as it is deployed: in a default session of onnxruntime, and in its quantiser."""

import logging
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import gerewrite
from gerewrite import GerewriteWarning, InvariantError
from gerewrite.transforms import quantization_pairs
from helpers import model_of, ops, parse, run

X = {"x": np.random.default_rng(0).normal(size=(4, 4)).astype("f")}
CONSTANTS = """<float s = {0.05}, int8 z = {0}, int64[2] to = {2, 8}, int64[2] back = {4, 4}, int64[1] first = {0},
    float[4] b = {1, 2, 3, 4}, int8[4,4] w = {1, 9, 3, -4, 5, 16, -7, 8, 9, 1, 2, 30, 4, -5, 6, 7}>"""


def quantized(body, result="float[4,4]", opset=17):
    """A model whose body starts from `d`, the dequantised input."""
    start = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)"
    return parse(f"g (float[4,4] x) => ({result} y) {CONSTANTS} {{ {start} {body} }}", opset, 10)


def deployed(model, folder):
    """The results of a default session, and the operators that it has chosen."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.optimized_model_filepath = str(folder / "deployed.onnx")
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, X)
    return results, Counter(node.op_type for node in onnx.load(folder / "deployed.onnx").graph.node)


def skip_unless_it_fails_to_load(model, folder):
    try:
        deployed(model, folder)
    except Exception as error:
        assert "output_dtype" in str(error)  # noqa: PT017
    else:
        pytest.skip("this onnxruntime carries int8 through a Reshape rightly")


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("r = Reshape(d, to) y = Erf(r)", "float[2,8]"),
        ("y = Reshape(d, to)", "float[2,8]"),
        ("r = Reshape(d, to) t = Transpose(r) u = Unsqueeze(t, first) y = Softmax(u)", "float[1,8,2]"),
        ("t = Transpose(d) v = DequantizeLinear(w, s, z) y = MatMul(t, v)", "float[4,4]"),
    ],
)
def test_an_int8_model_keeps_its_kernels_at_a_higher_opset(body, result, tmp_path):
    before = quantized(body, result)
    model = gerewrite.load(before)
    assert gerewrite.optimize(model, opset=23).model_check.verdict == "equal"
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    (expected, old_kernels), (actual, new_kernels) = (deployed(each, tmp_path) for each in (before, model.to_onnx()))
    np.testing.assert_array_equal(actual[0], expected[0], strict=True)
    assert new_kernels == old_kernels
    assert [port.name for port in model.to_onnx().graph.output] == ["y"]


def test_an_opset_at_which_a_default_session_fails_is_refused(monkeypatch, tmp_path):
    body = "r = Reshape(d, to) y = Erf(r)"
    skip_unless_it_fails_to_load(quantized(body, "float[2,8]", 21), tmp_path)
    monkeypatch.setattr(quantization_pairs, "state_implied_pairs", lambda graph, opset: None)
    with pytest.raises(InvariantError, match=r"in a default onnxruntime session.*does not load.*output_dtype"):
        gerewrite.optimize(gerewrite.load(quantized(body, "float[2,8]")), opset=21)


def test_a_rewrite_after_which_a_default_session_fails_is_undone(tmp_path):
    """It is right, and so is the one after it, which stays."""
    skip_unless_it_fails_to_load(quantized("r = Reshape(d, to) y = Erf(r)", "float[2,8]", 21), tmp_path)
    model = gerewrite.load(
        quantized("m = Neg(d) n = Neg(m) r = Reshape(n, to) e = Abs(r) y = Abs(e)", "float[2,8]", 21)
    )
    with pytest.warns(GerewriteWarning, match="'remove_no_ops'.*Neg.*in a default onnxruntime session"):
        report = gerewrite.optimize(model)
    assert (report.model_check.verdict, report.ops_after["Neg"], report.ops_after["Abs"]) == ("equal", 2, 1)
    deployed(model.to_onnx(), tmp_path)


def test_an_original_that_fails_in_a_default_session_is_still_optimised():
    model = gerewrite.load(quantized("r = Reshape(d, to) e = Abs(r) y = Abs(e)", "float[2,8]", 21))
    report = gerewrite.optimize(model)
    assert (report.model_check.verdict, report.ops_after["Abs"]) == ("equal", 1)


@pytest.mark.parametrize(
    "body",
    [
        "v = DequantizeLinear(w, s, z) p = MatMul(d, v) y = Add(p, b)",
        "k = Transpose(d) p = MatMul(d, k) y = Add(p, b)",
        """m = Sigmoid(d) n = Sigmoid(d) mq = QuantizeLinear(m, s, z) nq = QuantizeLinear(n, s, z)
           md = DequantizeLinear(mq, s, z) nd = DequantizeLinear(nq, s, z) y = Sub(md, nd)""",
        """r = Reshape(d, back) v = DequantizeLinear(w, s, z) p = Gemm(r, v) y = Add(p, b)""",
    ],
)
def test_a_qdq_group_stays_whole(body):
    model = gerewrite.load(quantized(body))
    arithmetic = [type for type in ops(model) if type != "Reshape"]
    gerewrite.optimize(model, verify=False)
    assert ops(model) == arithmetic


@pytest.mark.parametrize("is_static", [False, True])
def test_the_quantiser_takes_a_model_with_onnxruntimes_operators(is_static, tmp_path, caplog):
    from onnxruntime import quantization

    caplog.set_level(logging.ERROR)
    model = model_of("""g (float[N,4] x) => (float[N,4] y)
        <float[4,4] u = {1, 2, 3, 4, 4, 3, 2, 1, 1, 3, 2, 5, 0, 1, 0, 1}, float two = {2}, float tiny = {1e-5}> {
        s = Sigmoid(x) silu = Mul(x, s) a = MatMul(silu, u)
        p = Pow(a, two) m = ReduceMean<axes = [-1]>(p) e = Add(m, tiny) r = Sqrt(e) n = Div(a, r) y = MatMul(n, u) }""")
    expected = run(model, **X)[0]
    assert "QuickGelu" in gerewrite.optimize(model, target="onnxruntime", verify=False).ops_after
    model.save(source := tmp_path / "fused.onnx")
    result = tmp_path / "quantized.onnx"
    if is_static:
        feeds = iter([X])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static(source, result, reader, op_types_to_quantize=["MatMul"])
    else:
        quantization.quantize_dynamic(source, result)
    left = Counter(node.op_type for node in onnx.load(result).graph.node)
    assert left["QuantizeLinear"] == 4 if is_static else left["MatMulInteger"] == 2
    np.testing.assert_allclose(run(result, **X)[0], expected, atol=0.05 * abs(expected).max())


RMS_NORM = """g (float[N,4] x) => (float[N,4] y) <float two = {2}, float tiny = {1e-5}, float[4] gain = {1, 2, 3, 4}> {
    p = Pow(x, two) m = ReduceMean<axes = [-1]>(p) e = Add(m, tiny) r = Sqrt(e) i = Reciprocal(r) n = Mul(x, i)
    y = Mul(gain, n) }"""


@pytest.mark.parametrize(("opset", "fused"), [(None, "SimplifiedLayerNormalization"), (23, "RMSNormalization")])
def test_an_rms_norm_that_follows_no_add_is_fused(opset, fused):
    model = model_of(RMS_NORM)
    expected = run(model, **X)[0]
    assert gerewrite.optimize(model, target="onnxruntime", opset=opset).ops_after == {fused: 1}
    assert gerewrite.check(gerewrite.load(model.to_onnx())) == []
    np.testing.assert_allclose(run(model, **X)[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "opset", "ir", "note"),
    [
        ("y = Relu(x)", 17, 8, "nothing that onnxruntime 1.15 lacks"),
        ("y = Relu(x)", 17, 10, "1.18 or later, for IR version 10"),
        ("y = Relu(x)", 23, 11, "1.23 or later, for opset 23 and IR version 11"),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)", 17, 8, "1.16 or later"),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, , , m)", 21, 10, "1.21 or later, for Multi"),
    ],
)
@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-cpu"])
def test_the_report_names_the_oldest_onnxruntime(body, opset, ir, note, target):
    text = f"g (float[1,3,4] x, float[1,1,3,3] m) => (float[1,3,4] y) {{ {body} }}"
    model = model_of(text, opset=opset, ir=ir, imports=', "com.microsoft" : 1')
    (line,) = gerewrite.optimize(model, target=target, verify=False).notes
    assert note in line


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "onnxruntime-cpu"])
def test_a_slower_operator_is_not_written(target):
    model = model_of(
        """g (float[1,4,6] x) => (float[1,4,6] y)
        <int64[3] to = {1, 2, 12}, int64[3] back = {1, 4, 6}, float[2] g = {1, 2}, float[6] b = {1, 2, 3, 4, 5, 6}> {
        r = Reshape(x, to) n = InstanceNormalization(r, g, g) u = Reshape(n, back)
        s = Sigmoid(u) m = Mul(u, s) a = Add(m, x) y = LayerNormalization(a, b, b) }""",
        opset=24,
        ir=10,
    )
    left = gerewrite.optimize(model, target=target, verify=False).ops_after
    assert not {"GroupNormalization", "Swish", "SkipLayerNormalization"} & left.keys()


@pytest.mark.parametrize(
    "sizes",
    [
        "n = Shape<end = 1>(x) m = Sub(n, one) s = Concat<axis = 0>(one, m) t = Neg(x)",
        "n = Shape<end = 1>(x) s = Squeeze(n) t = Concat<axis = 0>(x, x)",
        "n = Shape<end = 1>(x) w = Concat<axis = 0>(n, n) s = Cast<to = 6>(w) t = Concat<axis = 0>(x, x)",
    ],
)
def test_a_sequence_of_computed_sizes_becomes_a_split(sizes):
    model = model_of(f"""g (float[N,4] x) => (float[A,4] y, float[B,4] z)
        <int64 first = {{0}}, int64 last = {{-1}}, int64[1] one = {{1}}> {{
        {sizes} parts = SplitToSequence(t, s) y = SequenceAt(parts, first) z = SequenceAt(parts, last) }}""")
    expected = run(model, **X)
    report = gerewrite.optimize(model)
    assert (report.ops_after["Split"], report.ops_after.get("SplitToSequence")) == (1, None)
    for actual, wanted in zip(run(model, **X), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)
