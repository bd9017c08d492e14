"""What `diff` says of changed weights, and of one node or tensor in a folder of dumps."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import Graph, Model, op
from helpers import model_of


def with_weight(array):
    graph = Graph("g", opset=21)
    return Model(graph.set_outputs([op.Identity(graph.add_const(array))]))


def change_of(old, new):
    [changed] = gerewrite.diff(with_weight(old), with_weight(new))["changed"]
    [sentence] = changed["changes"]
    return sentence


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.uint64])
def test_a_changed_weight_has_its_count_and_its_worst_elements(dtype):
    # It is compared in two chunks.
    old = np.full((1100, 1000), 64, dtype)
    new = old.copy()
    new[5, :40] = 65
    new[1099, 7], new[0, 3], new[700, 0] = 0, 96, 60
    worst = "; ".join(
        f"[{row},{column}] was {old[0, 0]!s}, and is {new[row, column]!s}"
        for row, column in [(1099, 7), (0, 3), (700, 0)]
    )
    assert change_of(old, new) == f"value differs in 43 of 1,100,000 elements, most at {worst}"


def test_a_nan_equals_itself_and_is_the_worst_change():
    old = np.float32([np.nan, 1, 2, 3, 4, 5])
    new = np.float32([np.nan, 900, np.nan, 3, 4, 5])
    assert change_of(old, new) == "value differs in 2 of 6 elements: [2] was 2.0, and is nan; [1] was 1.0, and is 900.0"


def test_a_weight_of_another_type_says_so():
    old = np.float32([1, 2, 3, 4, 5, 0.1])
    assert change_of(old, old.reshape(2, 3)) == "value was float32[6], and is float32[2,3]"
    assert change_of(old, old.astype(np.float16)).startswith("value was float32, and is float16; it differs in 1 of 6")


@pytest.mark.parametrize("format", ["ge_proto", "onnx"])
@pytest.mark.parametrize("content", [1, 2])
def test_a_tensor_of_an_onnx_model_is_followed_through_its_dumps(cli, format, content):
    model_of("""g (float[2,2] x) => (float[2,2] y)
        <float[2,2] w = {1,2,3,4}, float[2] b = {5,6}, float[2] kept = {7,8}, float[2] twin = {7,8}> {
        [product] p = MatMul(x, w)  [bias] s = Add(p, b)  [low] m = Max(s, twin)  [high] y = Pow(m, kept) }""").save(
        "m.onnx"
    )
    dumps = ["--dump-graph-path", "dumps", "--dump-graph-format", format, "--dump-ge-graph", content]
    assert cli("optimize", "m.onnx", "-o", "o.onnx", *dumps).status == 0

    def history(name, kind):
        return [
            node["name"]
            for stage in cli("diff", "dumps", "--node", name, "--json").json["stages"]
            for node in stage[kind]
        ]

    assert history("p", "removed") == ["product"]
    assert history("s", "removed") == ["bias"]
    assert "+ Gemm" in cli("diff", "dumps", "--node", "s").out
    [survivor] = {"kept", "twin"} & {each.name for each in gerewrite.load("o.onnx").to_onnx().graph.initializer}
    [merged] = {"kept", "twin"} - {survivor}
    assert history(merged, "removed") == [merged]
    assert "no stage changed" in cli("diff", "dumps", "--node", survivor).out


def test_a_changed_function_is_said_in_words():
    text = """<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
    g (float[2] x) => (float[2] y) { y = own.Block(x) }
    <domain: "own", opset_import: ["" : 18]> Block (p) => (r) { r = ACTIVATION(p) }"""
    a, b = (gerewrite.load(onnx.parser.parse_model(text.replace("ACTIVATION", each))) for each in ("Relu", "Tanh"))
    [changed] = gerewrite.diff(a, b)["changed"]
    assert changed["changes"] == ["the function that it calls differs"]
