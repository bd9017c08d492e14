"""Recipes, and the one declaration that flags, keywords and recipes come from."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import gerewrite
from helpers import ROOT, model_of

LINEAR = """g (float[N,3] x, float[3,4] w, float[4] b) => (float[N,4] y) {
    [product] p = MatMul(x, w)  [bias] s = Add(p, b)  [last] y = Relu(s) }"""
PLUGIN = """
from gerewrite import graph_pass, hookimpl

@graph_pass
def greet(graph, context):
    print("hello", context.options.get("whom"))

@hookimpl
def run_custom_pass_before_infer_shape():
    return [greet]
"""
FUSE = 'passes = ["fuse_matmul_add"]\n'


@pytest.fixture(autouse=True)
def _model(cli):
    model_of(LINEAR).save("m.onnx")


def recipe(text, name="r.toml"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def sample(path):
    shapes = {"x": (2, 3), "w": (3, 4), "b": (4,)}
    np.savez(path, **{name: np.ones(shape, np.float32) for name, shape in shapes.items()})


def operators(path="o.onnx"):
    return [node.op_type for node in onnx.load(path).graph.node]


def first_dim(model):
    return model.graph.inputs[0].shape[0]


def test_apply_takes_its_passes_from_a_recipe(cli):
    assert cli("apply", "m.onnx", "-o", "o.onnx", "--recipe", recipe(FUSE)).status == 0
    assert operators() == ["Gemm", "Relu"]
    assert gerewrite.apply(gerewrite.load("m.onnx"), recipe="r.toml").ops_after == {"Gemm": 1, "Relu": 1}


def test_apply_needs_passes_from_somewhere(cli):
    outcome = cli("apply", "m.onnx", "-o", "o.onnx", "--recipe", recipe(""))
    assert (outcome.status, "needs --pass" in outcome.err) == (2, True)
    with pytest.raises(TypeError, match="needs passes"):
        gerewrite.apply(gerewrite.load("m.onnx"))


def test_paths_are_relative_to_the_recipe(cli):
    text = """
        passes = "greet"
        plugins = ["插件.py"]
        samples = ["in put.npz"]
        fusion_result = "counts.json"
        options = { whom = "世界" }
        [dump]
        level = 4
        path = "dumps"
    """
    path = recipe("\ufeff" + text.replace("\n", "\r\n"), "团队 配方/r.toml")
    (path.parent / "插件.py").write_text(PLUGIN)
    sample(path.parent / "in put.npz")
    outcome = cli("apply", "m.onnx", "-o", "o.onnx", "--recipe", path)
    assert (outcome.status, "hello 世界" in outcome.out) == (0, True), outcome.err
    assert (path.parent / "counts.json").is_file()
    assert list((path.parent / "dumps").rglob("*PreRunBegin*"))


def test_a_plugin_may_be_a_module(cli, monkeypatch):
    recipe(PLUGIN, "site/recipe_greetings.py")
    monkeypatch.syspath_prepend("site")
    listed = cli("passes", "--recipe", recipe('plugins = ["recipe_greetings"]', "team/r.toml"), "--json").json
    assert "greet" in [each["name"] for each in listed["passes"]]


def test_flags_win_even_where_they_say_the_default(cli):
    recipe(FUSE + "verify = false\ndims = { N = 5 }\n[dump]\nlevel = 4\npath = 'dumps'")
    command = ("apply", "m.onnx", "-o", "o.onnx", "--recipe", "r.toml", "--json")
    assert cli(*command).json["passes"][0]["verified"] == 0
    assert first_dim(gerewrite.load("o.onnx")) == 5
    report = cli(*command, "--verify", "--dim", "N=7", "--dump-graph-level", "3").json
    assert report["passes"][0]["verified"] == 1
    assert first_dim(gerewrite.load("o.onnx")) == 7
    assert list(Path("dumps").rglob("*_Build*"))
    assert [each["name"] for each in cli(*command, "--pass", "insert_abs").json["passes"]] == ["insert_abs"]


def test_keywords_win_even_where_they_say_the_default():
    recipe(FUSE + "verify = false\ndims = { N = 5 }\ndump.level = 4")
    model = gerewrite.load("m.onnx")
    report = gerewrite.apply(model, recipe="r.toml", verify=True, dims=None, dump=None)
    assert (report.passes[0].verified, str(first_dim(model)), report.dumps) == (1, "N", [])
    assert gerewrite.apply(gerewrite.load("m.onnx"), [], recipe="r.toml").passes == []


def test_no_verify_overrides_a_recipe_that_requires_checks(cli):
    command = ("apply", "m.onnx", "-o", "o.onnx", "--recipe", recipe(FUSE + "require_verified = true"), "--no-verify")
    assert cli(*command).status == 0
    assert cli(*command, "--require-verified").status == 2


@pytest.mark.parametrize(
    "command",
    [
        "apply m.onnx -o o.onnx",
        "optimize m.onnx -o o.onnx",
        "summary m.onnx",
        "explain m.onnx",
        "view m.onnx -o page.html",
        "convert m.onnx o.onnx",
        "extract m.onnx --node product -o o.onnx",
        "diff m.onnx m.onnx",
        "diff m.onnx m.onnx --values",
        "info m.onnx",
        "check m.onnx",
        "passes",
        "stages",
    ],
)
def test_one_recipe_serves_every_command(cli, command):
    sample("s.npz")
    recipe(FUSE + 'skip = ["insert_abs"]\nsamples = ["s.npz"]\nassume = ["usual"]\nrequire_match = true\ndims.N = 2')
    outcome = cli(*command.split(), "--recipe", "r.toml")
    assert (outcome.status, "warning" in outcome.err) == (0, False), outcome.err
    if "o.onnx" in command:
        assert first_dim(gerewrite.load("o.onnx")) == 2


def test_explain_tries_each_pass_with_its_own_claim(cli):
    recipe('passes = ["fuse_matmul_add", "insert_abs"]\npreserves = { insert_abs = "structure" }')
    assert len(cli("explain", "m.onnx", "--recipe", "r.toml", "--json").json["passes"]) == 2


def test_join_takes_its_connections_from_a_recipe(cli):
    model_of("g (float[N,4] a, float[N,4] c) => (float[N,4] z) { z = Sub(a, c) }").save("n.onnx")
    outcome = cli("join", "m.onnx", "n.onnx", "-o", "o.onnx", "--recipe", recipe("connect.y = 'c'"), "--json")
    assert outcome.json["connections"] == [{"output": "y", "input": "c"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pases = []", "no key 'pases'; did you mean 'passes'?"),
        ("sample = 's.npz'", "did you mean 'samples'?"),
        ("require-verified = false", "did you mean 'require_verified'?"),
        ("no-verify = true", "did you mean 'verify'?"),
        ("out_nodes = ['p']", "did you mean 'outputs'?"),
        ("dump-graph-level = 1", "did you mean 'dump.level'?"),
        ("[dump]\nlevl = 1", "did you mean 'dump.level'?"),
        ("recipe = 'other.toml'", "no key 'recipe'"),
        ("progress = true", "no key 'progress'"),
        ("verify = 'no'", "'verify' must be true or false, not 'no'"),
        ("opset = true", "'opset' must be a whole number"),
        ("passes = [1]", "'passes' must be a list of names"),
        ("dump = true", "'dump' must be a table"),
        ("shapes.input.1 = [1]", "put a name that has a dot in quotes"),
        ("[optimize]\nskip = []", "'optimize' must be true or false"),
        ("on_error = 'skipp'", "did you mean 'skip'?"),
        ("verify = false\npasses = [fuse]", "not valid TOML: Invalid value (at line 2"),
    ],
)
def test_a_wrong_recipe_is_refused_by_name(cli, text, message):
    outcome = cli("optimize", "m.onnx", "-o", "o.onnx", "--recipe", recipe(text))
    assert outcome.status == 2
    assert outcome.err.startswith("gerewrite: error: r.toml: ")
    assert message in outcome.err
    assert not Path("o.onnx").exists()


@pytest.mark.parametrize("path", ["missing.toml", ".", "m.onnx"])
def test_a_recipe_that_cannot_be_read(cli, path):
    outcome = cli("info", "m.onnx", "--recipe", path)
    assert (outcome.status, outcome.err.startswith(f"gerewrite: error: {path}: ")) == (2, True), outcome.err


def test_a_recipe_is_never_overwritten(cli):
    path = recipe(FUSE)
    for output in (("-o", path, "--format", "onnx"), ("-o", "o.onnx", "--fusion-result", path)):
        assert cli("apply", "m.onnx", "--recipe", path, *output).status == 2
    with pytest.raises(gerewrite.WriteError, match="this run reads"):
        gerewrite.apply(gerewrite.load("m.onnx"), recipe=path, fusion_result=path)
    assert path.read_text() == FUSE


@pytest.mark.parametrize(
    ("keyword", "meant"), [("sample", "samples"), ("out_nodes", "outputs"), ("dump_graph_level", "dump")]
)
def test_an_unknown_keyword_names_the_right_one(keyword, meant):
    with pytest.raises(TypeError, match=rf"optimize\(\) has no keyword '{keyword}'; did you mean '{meant}'"):
        gerewrite.optimize(gerewrite.load("m.onnx"), **{keyword: None})


@pytest.mark.parametrize("command", ["convert", "extract", "join"])
def test_commands_that_change_a_model_take_the_checks(cli, command):
    assert {"--sample", "--assume", "--no-require-verified", "--no-verify"} <= set(cli(command, "--help").out.split())
    parameters = inspect.signature(getattr(gerewrite, command)).parameters
    defaults = [parameters[name].default for name in ("samples", "assume", "require_verified", "verify")]
    assert defaults == [(), (), True, True]


def test_a_new_option_is_one_line_in_one_file(tmp_path):
    shutil.copytree(ROOT / "gerewrite", "gerewrite", ignore=shutil.ignore_patterns("node_modules"))
    declarations = Path("gerewrite/options.py")
    line = '    patience: Annotated[int, Option("--patience N", "how long to wait", INTEGER, default=3)]\n'
    declarations.write_text(declarations.read_text().replace("    verify: ", line + "    verify: "))
    recipe("patience = 5")
    script = f"""
import runpy, gerewrite
from gerewrite.cli.main import main
from gerewrite.commands import convert

run_settings = convert.run_settings
convert.run_settings = lambda options, plugins: print(options["patience"]) or run_settings(options, plugins)
model = gerewrite.load("m.onnx")
gerewrite.convert(model)
gerewrite.convert(model, patience=4)
gerewrite.convert(model, recipe="r.toml")
main(["convert", "m.onnx", "o.onnx", "--recipe", "r.toml", "--patience", "6"])
print(gerewrite.optimize.__doc__)
runpy.run_path({str(ROOT / "docs/reference.py")!r}, run_name="__main__")
"""
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTHONUTF8": "1"}
    out = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
    assert out.split()[:4] == ["3", "4", "5", "6"]
    assert "patience: how long to wait" in out
    assert "patience=3" in out
    assert "| `patience` | `--patience N` | how long to wait | apply, optimize," in out


def test_each_file_of_a_sample_is_relative_to_the_recipe(cli):
    model_of("g (float[N] a, float[N] b) => (float[N] y) { s = Add(a, b)  y = Identity(s) }").save("two.onnx")
    Path("team").mkdir()
    for name in "ab":
        np.save(f"team/{name}.npy", np.ones(3, "f"))
    Path("team/r.toml").write_text('samples = ["a.npy, b.npy"]')
    command = ("optimize", "two.onnx", "-o", "o.onnx", "--recipe", "team/r.toml", "--json")
    assert cli(*command).json["model_check"]["samples"] == 1
    Path("team/r.toml").write_text(r'samples = ["a\u0000"]')
    assert cli(*command).status == 2
