"""info, check and convert; and the command as a wheel installs it."""

import csv
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest

import gerewrite
from helpers import ROOT, model_of, parse

MODEL = ROOT / "examples/shift.onnxtxt"


def test_info_agrees_with_the_counts_of_real_files(cli, real):
    with (real / "SOURCES.tsv").open() as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["kind"] == "ge_proto"]
    assert len(rows) == 4
    for row in rows:
        info, keys = cli("info", real / row["file"], "--json").json, ("nodes", "data_edges", "control_edges")
        assert [info[key] for key in keys] == [int(row[key]) for key in keys], row["file"]


def test_info_counts_what_an_onnx_file_stores(cli):
    info = cli("info", MODEL, "--json").json
    assert (info["dialect"], info["nodes"], info["data_edges"], info["ops"]) == ("onnx", 2, 3, {"Add": 1, "Relu": 1})
    assert info["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["N", 2]}]


def test_check(cli):
    assert cli("check", MODEL).status == 0
    onnx.save(parse("g (float x) => (float y) { a = Add(x, y) y = Neg(a) }"), "cycle.onnx")
    outcome = cli("check", "cycle.onnx", "--json")
    assert (outcome.status, [each["code"] for each in outcome.json["violations"]]) == (1, ["cycle"])


def test_names_cannot_drive_the_terminal(cli):
    proto = parse("g (float x) => (float y) { y = Neg(x) }")
    proto.graph.node[0].op_type = proto.graph.name = "\x1b[2J"
    onnx.save(proto, "m.onnx")
    for command in (("info",), ("info", "--graph"), ("check",)):
        out = cli(*command, "m.onnx").out
        assert "\x1b" not in out
        assert r"\x1b[2J" in out


def test_convert_renames_and_can_swap(cli):
    assert cli("convert", MODEL, "m.bin", "--format", "onnx", "--rename", "x=y", "--rename", "y=x").status == 0
    graph = onnx.load("m.bin").graph
    assert (graph.input[0].name, graph.node[0].input[1], graph.output[0].name) == ("y", "y", "x")


def test_convert_refuses_a_wrong_rename(cli, tmp_path):
    for rename, cause in (("movd=z", "did you mean 'moved'"), ("x=moved", "another value"), ("x", "NAME=VALUE")):
        outcome = cli("convert", MODEL, "m.onnx", "--rename", rename)
        assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not list(tmp_path.iterdir())


def test_help_imports_nothing_heavy():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gerewrite", "--help"], capture_output=True, text=True
    )
    assert "apply" in trace.stdout
    assert not {"numpy", "onnx", "pluggy"} & {line.split("|")[-1].strip() for line in trace.stderr.splitlines()}


def test_every_public_name_resolves():
    assert all(getattr(gerewrite, name) for name in gerewrite.__all__)


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    script = (
        "import sys; sys.path.insert(0, 'site'); import gerewrite.cli.main as cli, gerewrite_passes as passes;"
        "assert all('site' in module.__file__.split('/') for module in (cli, passes)); sys.exit(cli.main())"
    )
    command = ["apply", MODEL, "--pass", "insert_abs", "-o", "o.onnx"]
    subprocess.run([sys.executable, "-c", script, *command], cwd=tmp_path, check=True)
    assert [node.op_type for node in onnx.load(tmp_path / "o.onnx").graph.node] == ["Abs", "Add", "Relu"]


def test_diff_says_which_stage_changed_a_node(cli):
    model_of(
        """g (float[2,3] x, float[3,4] w, float[4] b) => (float[2,4] y) {
        [product] p = MatMul(x, w)  [bias] s = Add(p, b)  [last] y = Relu(s) }"""
    ).save("m.onnx")
    cli("optimize", "m.onnx", "-o", "o.onnx", "--dump-graph-level", "1", "--dump-graph-path", "dumps")
    [stage] = cli("diff", "dumps", "--node", "product", "--json").json["stages"]
    assert stage["stage"].endswith(" PrepareAfterPrepareOptimize")
    assert [[each["type"] for each in stage[word]] for word in ("removed", "added")] == [["MatMul"], ["Gemm"]]
    assert cli("diff", "dumps").out.endswith("PrepareAfterPrepareOptimize: 2 removed, 1 added, 1 changed\n")
    assert cli("diff", "dumps", "--node", "x")[:2] == (0, "no stage changed 'x'\n")
    assert "'product'" in cli("diff", "dumps", "--node", "prodcut").err
    assert cli("diff", "m.onnx").status == 2


@pytest.mark.parametrize(
    ("line", "word"),
    [("opti", "optimize"), ("apply m --no-v", "--no-verify"), ("apply m --pass fuse_matm", "fuse_matmul_add")],
)
def test_completion(cli, line, word):
    assert "_ARGCOMPLETE" in cli("completion", "bash").out
    line = f"gerewrite {line}"
    asked = {
        "_ARGCOMPLETE": "1",
        "_ARGCOMPLETE_STDOUT_FILENAME": "answer",
        "COMP_LINE": line,
        "COMP_POINT": str(len(line)),
    }
    subprocess.run([sys.executable, "-m", "gerewrite"], env={**os.environ, **asked}, check=True)
    assert Path("answer").read_text().strip() == word
