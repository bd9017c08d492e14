"""Wherever an edit has put a constant, the saved model passes ONNX's full check and loads."""

import numpy as np
import onnx
import pytest

import gerewrite
from helpers import parse, run

X = np.arange(6, dtype="f").reshape(1, 6)
BRANCHES = """If(yes) <then_branch = t () => (int64[2] p) { p = Identity(sizes) },
    else_branch = e () => (int64[2] q) { q = Abs(sizes) }>"""


@pytest.mark.parametrize(
    ("constant", "body"),
    [
        (np.int64([2, 3]), "a = Add(i, sizes)  s = Constant<value=int64[2] {2, 3}>()  y = Reshape(x, s)"),
        (np.int64([4, 6]), "s = Identity(sizes)  y = Expand(x, s)"),
        (np.int64([2, 3]), f"yes = Constant<value=bool {{1}}>()  s = {BRANCHES}  y = Reshape(x, s)"),
        (np.float32([1, 2]), "s = Identity(sizes)  y = Resize(x, , s)"),
    ],
)
def test_what_shape_inference_reads_is_not_external(constant, body, tmp_path):
    body = body if "a =" in body else f"a = Neg(i)  {body}"
    proto = parse(
        f"g (float[1,6] x, int64[2] i) => (float[?,?] y, int64[2] a, float[1,6] z) {{ {body}  z = Mul(x, gains) }}"
    )
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, (constant, X[0]), ("sizes", "gains")))
    feeds = {"x": X, "i": np.arange(2)}
    expected = run(proto, **feeds)
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    model = gerewrite.load(tmp_path / "in.onnx")
    gerewrite.optimize(model, verify=False)
    model.save(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    stored = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    assert [tensor.name for tensor in stored if tensor.external_data] == ["gains"]
    np.testing.assert_equal(run(onnx.load(tmp_path / "out.onnx"), **feeds), expected)


@pytest.mark.parametrize("opset", [7, 8, 9])
def test_integers_in_the_branches_of_an_old_model(opset):
    proto = parse(
        "g (bool c, float[1,6] x, float[6] z) => (float[1,6] y, int64[?] n) { y, n = If(c) <"
        "then_branch = b () => (float[1,6] p, int64[2] s) { s = Shape(x)  p = Reshape(z, s) },"
        "else_branch = b () => (float[1,6] p, int64[2] s) { t = Transpose(x)  s = Shape(t)  p = Neg(x) }> }",
        opset=opset,
    )
    proto.ir_version = 3
    onnx.checker.check_model(proto, full_check=True)
    model = gerewrite.load(proto)
    gerewrite.optimize(model, verify=False)
    assert "Shape" not in onnx.printer.to_text(model.to_onnx())
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    for condition in (True, False):
        feeds = {"c": np.array(condition), "x": X, "z": X[0] + 1}
        np.testing.assert_equal(run(model, **feeds), run(proto, **feeds))
