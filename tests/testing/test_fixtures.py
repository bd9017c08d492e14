"""The fixtures, `new` and `extract`, as a plugin's author meets them."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import gerewrite
from effort import shorten_default_searches
from gerewrite import op, rule
from gerewrite_passes import fuse_matmul_add, insert_abs
from helpers import ROOT, ge_message, parse, run, tokens, write

pytest_plugins = ["pytester"]

HEADER = """
from gerewrite import op
from gerewrite_passes import insert_abs

def before(b):
    return b.input("x", "float32[N,2]") + b.const([-1.0, 2.0])
"""
TEXT = "g (float[2] x) => (float[2] y) <float[2] c = {-1, 2}> { %s }"


def test_a_failure_is_a_diff_in_each_dialect(pytester):
    pytester.makepyfile(
        HEADER + "def test(rewrites, declines): rewrites(insert_abs, before, lambda b: op.Abs(before(b)))"
    )
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*-%abs = Abs(%add)", "*+%abs = Abs(float32[[]2] [[]-1.0, 2.0])"])


def test_text_and_restricted_checks_skip_the_other_dialect(pytester):
    pytester.makepyfile(
        HEADER
        + f"""
def test_text(rewrites): rewrites(insert_abs, {TEXT % "y = Add(x, c)"!r}, {TEXT % "[n] a = Abs(c) y = Add(x, a)"!r})
def test_native(declines): declines(insert_abs, lambda b: op.ge.Square(b.const([1.0])))
def test_nowhere(declines): declines(insert_abs, lambda b: op.ge.Square(b.const([1.0])), dialects=["onnx"])
"""
    )
    pytester.runpytest_inprocess().assert_outcomes(passed=2, skipped=2, failed=2)


def test_snapshots(pytester):
    pytester.makepyfile(test_s=HEADER + "def test_it(rewrites): rewrites(insert_abs, before, snapshot=True)")
    pytester.runpytest_inprocess().assert_outcomes(failed=2)
    pytester.runpytest_inprocess("--update-graphs").assert_outcomes(passed=2)
    path = pytester.path / "snapshots/test_s/test_it.ge.txt"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    pytester.runpytest_inprocess().assert_outcomes(passed=2)
    path.write_bytes(path.read_bytes().replace(b"Abs", b"Neg"))
    pytester.runpytest_inprocess().assert_outcomes(passed=1, failed=1)


@pytest.mark.slow
def test_the_plugin_costs_other_test_runs_nothing(pytester):
    pytester.makepyfile(
        "import sys\ndef test(): assert not {'numpy', 'onnx', 'gerewrite.ir.graph'} & sys.modules.keys()"
    )
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)


def test_what_the_fixtures_refuse(rewrites, declines):
    def linear(b, x="float32[N,3]"):
        return b.input("x", x) @ b.input("w", "float32[3,2]") + b.const([1.0, 2.0])

    def fused(b, bias):
        return op.Linear(b.input("x", "float32[N,3]"), b.input("w", "float32[3,2]"), b.const(bias))

    rewrites(fuse_matmul_add, linear, lambda b: fused(b, [1.0000001, 2.0]))
    for check, message in [
        (lambda: rewrites(fuse_matmul_add, linear, lambda b: fused(b, [1.001, 2.0])), "another graph"),
        (lambda: rewrites(insert_abs, lambda b: -b.const(1.0), lambda b: -b.const(1.0)), "did not fire"),
        (lambda: rewrites(rule(lambda x, y: x + y)(lambda x, y: x - y), linear, linear), "changed the values"),
        (lambda: declines(fuse_matmul_add, linear), "should decline"),
        (lambda: declines(fuse_matmul_add, lambda b: linear(b, "float32[2,2,3]"), because="bias"), "not matrices"),
        (lambda: declines(fuse_matmul_add, lambda b: linear(b, "float32[2,5]")), "own graph is not valid"),
    ]:
        with pytest.raises(AssertionError, match=message):
            check()


def test_files_as_graphs(rewrites, tmp_path):
    model = gerewrite.load(ROOT / "examples/shift.onnxtxt")
    gerewrite.apply(model, insert_abs)
    model.save(tmp_path / "after.onnx")
    rewrites(insert_abs, "../../examples/shift.onnxtxt", tmp_path / "after.onnx")


@pytest.mark.slow
def test_a_new_plugin_installs_passes_its_tests_and_is_listed(cli, tmp_path, monkeypatch):
    shorten_default_searches(monkeypatch)
    assert cli("new", "my-demo").status == 0
    python, site = [sys.executable, "-m"], tmp_path / "site"
    subprocess.run(
        [*python, "pip", "install", "-q", "--no-deps", "--no-build-isolation", "-t", site, "./my-demo"], check=True
    )
    assert "5 passed" in subprocess.run([*python, "pytest", "-q"], cwd="my-demo", capture_output=True, text=True).stdout
    listed = subprocess.check_output(
        [*python, "gerewrite", "passes"], env={**os.environ, "PYTHONPATH": str(site)}, text=True
    )
    assert any(line.split()[:3] == ["add_negated", "after_infer_shape", "my_demo"] for line in listed.splitlines())


@pytest.mark.parametrize("name", ["class", "2d", "插件", "json", "onnx", "taken"])
def test_new_refuses_a_name_that_cannot_work(cli, tmp_path, name):
    (tmp_path / "taken").mkdir()
    write(tmp_path / "taken/README.md", "mine")
    assert cli("new", name).status == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "README.md"]


def test_extract_between_tensors_of_minilm(cli, minilm):
    graph = gerewrite.load(minilm).graph
    source = graph.find(op.Erf)[0].inputs[0].producer.inputs[0].producer.inputs[1].producer.inputs[0]
    target = graph.find(op.Erf)[0].outputs[0]
    assert cli("extract", minilm, "--from", source.name, "--to", target.name, "-o", "part.onnx").status == 0
    onnx.checker.check_model("part.onnx", full_check=True)
    info = cli("info", "part.onnx", "--json").json
    assert info["inputs"] == [
        {"name": source.name, "dtype": "float32", "shape": ["batch_size", "sequence_length", 384]}
    ]
    assert info["ops"] == dict.fromkeys(["Add", "Constant", "Div", "Erf", "MatMul"], 1)
    x, y = gerewrite.evaluate([source, target], tokens())
    np.testing.assert_allclose(run("part.onnx", **{source.name: x})[0], y, atol=1e-5)


def test_extract_nodes_of_a_ge_dump(cli, real):
    assert (
        cli(
            "extract", real / "ge_proto_00008_after_infershape.txt", "--node", "conv1_2", "relu1_2", "-o", "p.air"
        ).status
        == 0
    )
    nodes = ge_message("p.air").graph[0].op
    assert sorted(node.type for node in nodes) == ["Const", "Const", "Conv2D", "Data", "LeakyRelu", "NetOutput"]
    assert cli("info", "p.air", "--json").json["inputs"] == [
        {"name": "relu1_1", "dtype": "float32", "shape": [1, 16, 512, 512]}
    ]
    assert cli("check", "p.air").status == 0


def test_extract_keeps_a_computed_shape_and_refuses_nonsense(cli):
    text = """g (float[6] x, float[2,3] like) => (float[2,3] y)
        { s = Shape(like) a = Relu(x) [r] b = Reshape(a, s) y = Neg(b) }"""
    onnx.save(parse(text), "m.onnx")
    assert cli("extract", "m.onnx", "--node", "r", "-o", "p.onnxtxt").status == 0
    assert run(gerewrite.load("p.onnxtxt"), a=np.zeros(6, "f"))[0].shape == (2, 3)
    for options, cause in [
        (("--from", "y", "--to", "a"), "cannot be computed"),
        (("--to", "bb"), "did you mean 'b'"),
        ((), "either"),
    ]:
        outcome = cli("extract", "m.onnx", *options, "-o", "p.onnx")
        assert (outcome.status, cause in outcome.err) == (2, True)
