import numpy as np
import onnx
import onnxruntime
import pytest

import gerewrite
import tiny_npu
from gerewrite.testing import check_pass

FOR_THE_NPU = {"plugins": [tiny_npu], "target": "tiny-npu"}


def parse(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        block (float[N,3,4] x) => (float[N,3,4] y)
        <float[4] gain = {{1, 2, 3, 4}}, float two = {{2}},
         float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
        {{ {body} }}""")


def run(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, gain)",
        "y = Gelu(x)",
        "y = Softmax<axis = 1>(x)",
        "h = HardSwish(x) y = Pow(h, two)",
        "a = Div(x, root) e = Erf(a) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)",
    ],
)
def test_the_npu_takes_the_result_and_it_computes_the_same(body):
    before = parse(body)
    model = gerewrite.load(before)
    assert all(entry.mended for entry in gerewrite.check_target(model, **FOR_THE_NPU))

    gerewrite.optimize(model, **FOR_THE_NPU)

    after = model.to_onnx()
    names = {f"{node.domain}::{node.op_type}".removeprefix("::") for node in after.graph.node}
    assert names <= set(tiny_npu.OPERATORS)
    assert gerewrite.check_target(model, **FOR_THE_NPU) == []
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    np.testing.assert_allclose(run(after, x), run(before, x), rtol=1e-4, atol=1e-5)


def test_what_the_npu_cannot_run_is_listed():
    with pytest.raises(gerewrite.LoweringError, match="tiny-npu has no Sin"):
        gerewrite.optimize(gerewrite.load(parse("y = Sin(x)")), **FOR_THE_NPU)


def test_the_softmax_rule_keeps_values():
    check_pass(tiny_npu.softmax_on_the_last_axis, dialects="onnx", opset=13, seed=0)
