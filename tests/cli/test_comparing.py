"""explain, diff and --shape on the command line."""

import numpy as np
import onnx
import pytest

from gerewrite import op
from helpers import build, parse, write

CHAIN = "g (float[N,2] x) => (float[N,2] y) <float[2] c = {{1, {}}}> {{ a = Relu(x) b = {}(a, c) y = LeakyRelu{}(b) }}"


def save(name, constant=2, operator="Add", attribute=""):
    onnx.save(parse(CHAIN.format(constant, operator, attribute)), name)
    return name


def test_explain(cli):
    text = """g (float[2,2] m, float[3,2,2] t, float[2] b)
        => (float[2,2] y, float[3,2,2] z, float[2,2] u, float[2,2] v) {
        p = MatMul(m, m) [hit] y = Add(p, b)  q = MatMul(t, m) [batched] z = Add(q, b)
        u = MatMul(m, y) [shared] s = Add(u, b)  [plain] v = Add(s, m) }"""
    onnx.save(parse(text), "m.onnx")
    out = cli("explain", "m.onnx", "--pass", "fuse_matmul_add").out
    for line in (
        "fires at 1 site:\n  Add 'hit': MatMul, Add -> Gemm (verified)",
        "Add 'batched': operands are not matrices",
        "Add 'shared': its inner value 'u' is also an output of the graph",
        "gets as far as 1 of its 2 operators, at 1 site:",
        "Add 'plain': input 0 of Add 'plain' comes from Add 'shared', not",
    ):
        assert line in out
    (found,) = cli("explain", "m.onnx", "--pass", "fuse_matmul_add", "--json").json["passes"]
    assert [site["node"] for site in found["misses"]] == ["batched", "shared", "plain"]


def test_explain_a_graph_pass(cli):
    assert "adds Abs" in cli("explain", save("m.onnx"), "--pass", "insert_abs").out


def test_diff_ignores_inner_names_and_spelled_defaults(cli):
    cli("convert", save("a.onnx", attribute="<alpha = 0.01>"), "a.onnx", "--rename", "b=other")
    assert cli("diff", "a.onnx", save("b.onnx"))[:2] == (0, "the same structure\n")


@pytest.mark.parametrize(
    ("change", "line", "tensor"),
    [
        ({"constant": 3}, "~ Const 'c': value was float32[2] [1.0, 2.0], and is float32[2] [1.0, 3.0]", "b"),
        ({"operator": "Sub"}, "+ the Sub that makes 'b'", "b"),
        ({"constant": -9, "attribute": "<alpha = 0.5>"}, "alpha was 0.01, and is 0.5", "b"),
    ],
)
def test_diff(cli, change, line, tensor):
    files = save("a.onnx"), save("b.onnx", **change)
    outcome = cli("diff", *files)
    assert (outcome.status, line in outcome.out) == (1, True), outcome.out
    outcome = cli("diff", *files, "--values")
    assert (outcome.status, f"the first tensor that differs is {tensor!r}" in outcome.out) == (1, True), outcome.out


def test_diff_after_an_insertion_shows_only_that(cli):
    cli("apply", save("a.onnx"), "--pass", "insert_abs", "-o", "b.onnx")
    found = cli("diff", "a.onnx", "b.onnx", "--json").json
    assert ([each["type"] for each in found["added"]], found["removed"], len(found["changed"])) == (["Abs"], [], 1)
    assert cli("diff", "a.onnx", "b.onnx", "--values").status == 0


def test_diff_values_across_dialects_with_inputs_and_shapes(cli, tmp_path):
    build("onnx", lambda x: op.Slice(op.Relu(x), [0], [9]), "float32[N]").save("a.onnx")
    build("ge", op.Abs, "float32[N]").save("b.air")
    np.save("positive.npy", np.float32([1, 2]))
    command = ("diff", "a.onnx", "b.air", "--values")
    assert cli(*command, "--input", "x0=positive.npy").status == 0
    assert "x0=float32[4]" in cli(*command, "--shape", "x0=4").out
    write(tmp_path / "bad.npy", "text")
    for option, cause in (
        ("x0=bad.npy", "not an .npy"),
        ("x1=positive.npy", "no input 'x1'"),
        ("x0=gone.npy", "gone.npy"),
    ):
        outcome = cli(*command, "--input", option)
        assert (outcome.status, cause in outcome.err) == (2, True)


def test_diff_values_never_calls_the_unknown_equal(cli):
    build("ge", op.ge.Mystery, "float32[2]").save("a.air")
    build("onnx", lambda x: op.onnx.domain("acme").Mystery(-x), "float32[2]").save("a.onnx")
    for name in ("a.air", "a.onnx"):
        outcome = cli("diff", name, name, "--values", "--json")
        assert (outcome.status, outcome.json["verdict"]) == (1, "unverified")


def test_shape_makes_a_rule_fire_and_is_saved(cli):
    text = "g (float[N,K] x, float[K,M] w, float[4] b) => (float[N,M] y) { p = MatMul(x, w) y = Add(p, b) }"
    onnx.save(parse(text), "m.onnx")
    outcome = cli(
        "apply", "m.onnx", "--pass", "fuse_matmul_add", "--shape", "x=B,3", "--shape", "w=3,4", "-o", "o.onnx", "--json"
    )
    assert outcome.json["passes"][0]["verified"] == 1
    assert [
        dim.dim_param or dim.dim_value for dim in onnx.load("o.onnx").graph.output[0].type.tensor_type.shape.dim
    ] == ["B", 4]


@pytest.mark.parametrize(
    ("shape", "cause"), [("x=2,6", "cannot reshape [2,6] to [1,2,3]"), ("x=N,6", "only if 6*N is 6")]
)
def test_shape_names_the_node_that_cannot_follow(cli, tmp_path, shape, cause):
    text = "g (float[1,6] x) => (float[1,2,3] y) <int64[3] s = {1, 2, 3}> { a = Relu(x) [fixed] y = Reshape(a, s) }"
    onnx.save(parse(text), "m.onnx")
    outcome = cli("convert", "m.onnx", "o.onnx", "--shape", shape)
    assert (outcome.status, "Reshape 'fixed'" in outcome.err, cause in outcome.err) == (1, True, True), outcome.err
    assert not (tmp_path / "o.onnx").exists()
