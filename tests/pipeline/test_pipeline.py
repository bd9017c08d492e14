"""The stages around the passes: hooks, options, switches, dumps and `--opset`."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import gerewrite
from gerewrite import DumpFormat, op
from helpers import ROOT, build, ge_message, model_of, ops, parse, run, write

LINEAR = """g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] b = {5, 6}>
{ [turn] t = Transpose(w) [product] p = MatMul(x, t) [sum] s = Add(p, b) [act] y = Relu(s) }"""
SPY = """
import gerewrite
from gerewrite import graph_pass, hookimpl

@graph_pass
def spy(graph, context):
    print(context.stage, *(node.type for node in graph.topological_order() if node.in_ports and not node.is_output))

for stage in ("before_infer_shape", "after_infer_shape", "after_builtin_fusion",
              "after_origin_graph_optimize", "after_assign_logic_stream"):
    globals()["run_custom_pass_" + stage] = hookimpl(lambda: [spy])
"""
TRUSTLIST = [
    "PreRunBegin", "RunCustomPassBeforeInfershape", "PreRunAfterNormalizeGraph", "AfterInfershape",
    "RunCustomPass_AfterInferShape", "PreRunAfterPrepare", "RunCustomPassAfterBuiltinFusionPass",
    "RunCustomPassAfterOriginGraphOptimize", "PreRunAfterOptimizeGraphBeforeBuild", "Build",
]  # fmt: skip


@pytest.fixture(autouse=True)
def linear(cli, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("DUMP_", "ASCEND_", "NPU_"))]:
        monkeypatch.delenv(name)
    onnx.save(parse(LINEAR), "in.onnx")


def optimized(cli, *options):
    outcome = cli("optimize", "in.onnx", "-o", "out.onnx", *options)
    assert outcome.status == 0, outcome.err
    return ops(gerewrite.load("out.onnx"))


def dumped(prefix="ge_proto"):
    return [path.stem.split("_graph_0_")[1] for path in sorted(Path().rglob(f"{prefix}_*"))]


def test_each_hook_sees_the_work_before_it(cli):
    lines = cli("optimize", "in.onnx", "-o", "out.onnx", "--plugin", write("spy.py", SPY)).out.splitlines()
    assert lines[:5] == [
        "before_infer_shape Transpose MatMul Add Relu",
        "after_infer_shape MatMul Add Relu",
        "after_builtin_fusion Gemm Relu",
        "after_origin_graph_optimize Gemm Relu",
        "after_assign_logic_stream Gemm Relu",
    ]
    assert ["all", "4", "2"] in map(str.split, lines)


def test_a_wrong_rewrite_is_undone_and_the_rest_goes_on(cli):
    plugin = write(
        "wrong.py",
        """
        from gerewrite import hookimpl, op, rule
        @rule(lambda x: op.Relu(x))
        def wrong(x):
            return op.Abs(x)
        @hookimpl
        def run_stage_passes():
            return {"PrepareAfterPrepareOptimize": [wrong]}
    """,
    )
    outcome = cli("optimize", "in.onnx", "-o", "out.onnx", "--plugin", plugin, "--json")
    assert [(each["applied"], each["undone"]) for each in outcome.json["passes"] if each["name"] == "wrong"] == [(0, 1)]
    assert outcome.err.count("changed the values") == 1
    assert outcome.json["ops_after"] == {"Gemm": 1, "Relu": 1}
    assert cli("optimize", "in.onnx", "-o", "no.onnx", "--plugin", plugin, "--on-error", "stop").status == 1
    assert not Path("no.onnx").exists()


def test_passes_are_chosen(cli):
    assert optimized(cli, "--skip", "fuse_matmul_add", "fuse_gemm_addend") == ["MatMul", "Add", "Relu"]
    np.savez("x.npz", x=[[1, 2]])
    halving = ["--pass", "float32_to_float16", "--option", "keep=Relu"]
    assert optimized(cli, *halving, "--sample", "x.npz") == ["Cast", "Gemm", "Cast", "Relu"]
    assert "needs a sample" in cli("optimize", "in.onnx", "-o", "half.onnx", *halving).err
    assert not Path("half.onnx").exists()
    assert "did you mean 'fold_constants'" in cli("optimize", "in.onnx", "-o", "o.onnx", "--skip", "fold_constant").err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_switches(cli, encoding):
    switches = {"Switch": {"GraphFusion": {"ALL": "off", "fuse_matmul_add": "on", "Vendors": "on"}, "UBFusion": {}}}
    Path("s.cfg").write_text(json.dumps(switches, indent=1), encoding=encoding, newline="\r\n")
    assert optimized(cli, "--fusion-switch-file", "s.cfg", "--fusion-result") == ["Transpose", "Gemm", "Relu"]
    counts = {"fuse_matmul_add": {"effect_times": "1", "match_times": "1"}}
    assert json.loads(Path("fusion_result.json").read_text()) == {"session_and_graph_id_0_0": {"graph_fusion": counts}}
    overrides = "fuse_matmul_add:off;fold_constants:on"
    assert optimized(cli, "--fusion-switch-file", "s.cfg", "--optimization-switch", overrides) == [
        "MatMul",
        "Add",
        "Relu",
    ]


@pytest.mark.parametrize(
    ("text", "cause"), [('{"Switch": ', "not JSON"), ("[1]", "a switch file is"), (None, "no such file")]
)
def test_a_bad_switch_file(cli, text, cause):
    outcome = cli(
        "optimize", "in.onnx", "-o", "o.onnx", "--fusion-switch-file", write("s.cfg", text) if text else "s.cfg"
    )
    assert (outcome.status, "s.cfg" in outcome.err, cause in outcome.err) == (2, True, True)


def test_inputs_and_outputs(cli):
    options = "--shape", "x=3,2", "--dtype", "x=float64", "--out-nodes", "product:0;s", "--output-type", "s=FP16"
    assert "Relu" not in optimized(cli, *options)
    onnx.checker.check_model("out.onnx", full_check=True)
    info = cli("info", "out.onnx", "--json").json
    assert [tuple(each.values()) for each in info["inputs"] + info["outputs"]] == [
        ("x", "float64", [3, 2]),
        ("p", "float32", [3, 2]),
        ("s", "float16", [3, 2]),
    ]
    assert run("out.onnx", x=np.ones((3, 2)))[1][0].tolist() == [8, 13]
    for wrong in (("--out-nodes", "nothing"), ("--dtype", "z=int32"), ("--output-type", "float33"), ("--opset", "99")):
        assert cli("optimize", "in.onnx", "-o", "no.onnx", *wrong).status == 2


def test_inputs_and_outputs_in_ge():
    model = build("ge", lambda x: op.Tanh(op.Relu(x, name="first")), "float32[2]")
    gerewrite.optimize(model, dtypes={"x0": np.float16}, outputs=["first:0"], output_types="float16")
    assert [value.dtype.name for value in model.graph.inputs + model.graph.outputs] == ["float16"] * 2
    assert sorted(ops(model)) == ["Cast", "Cast", "Relu"]


def test_stages(cli, shared):
    stages = cli("stages", "--json", "--plugin", write("spy.py", SPY)).json["stages"]
    rows = [
        line.split("\t") for line in (shared / "ge-docs/dump-stages.txt").read_text().splitlines() if line[:1].isdigit()
    ]
    assert [(s["number"], f"ge_proto_xxxx_{s['name']}.txt", s["trustlisted"]) for s in stages] == [
        (int(row[0]), row[1], row[4] == "Trustlisted") for row in rows
    ]
    assert [stage["number"] for stage in stages if "spy" in stage["passes"]] == [5, 23, 36, 57, 108]
    optimized(cli, "--dump-graph-level", "1", "--dump-graph-format", "readable")
    assert dumped("ge_readable") == [stage["name"] for stage in stages if stage["runs"] and "{" not in stage["name"]]


@pytest.mark.parametrize(
    ("content", "level", "stages", "warns"),
    [
        ("1", None, TRUSTLIST, False), ("2", "2", TRUSTLIST, False), ("3", "3", ["Build"], False),
        ("2", "4", ["PreRunBegin"], False),
        ("2", "AfterInfershape|Stage1_2", ["AfterInfershape", "OptimizeStage1_2"], False),
        ("0", "1", [], False), (None, "1", [], False), ("4", "1", [], True), ("yes", "1", [], True),
        ("2x", "3", ["Build"], True), ("-1", "3", ["Build"], True), ("2", "5", [], True), ("2", "", [], True),
        ("2", "afterinfershape", [], True),
    ],
)  # fmt: skip
def test_the_variables_of_dumps(cli, monkeypatch, content, level, stages, warns):
    for name, value in {"DUMP_GE_GRAPH": content, "DUMP_GRAPH_LEVEL": level, "DUMP_GRAPH_PATH": "转储 1"}.items():
        if value is not None:
            monkeypatch.setenv(name, value)
    outcome = cli("optimize", "in.onnx", "-o", "out.onnx")
    assert (dumped(), dumped("ge_onnx"), dumped("ge_readable"), "warning" in outcome.err) == (stages, stages, [], warns)
    for path in Path().rglob("ge_proto_*"):
        assert path.parent == Path("转储 1", f"pid_{os.getpid()}_deviceid_0")
        assert {
            value.const is None for node in gerewrite.load(path).graph.find(op.Const) for value in node.outputs
        } == {content != "1"}


def test_apply_dumps_the_hooks(cli):
    cli(
        "apply",
        "in.onnx",
        "-o",
        "o.onnx",
        "--plugin",
        write("spy.py", SPY),
        "--pass",
        "spy",
        "--dump-graph-format",
        "GE_PROTO",
    )
    streams = [f"RunCustomPass_{when}AssignLogicStreamspy" for when in ("Before", "After")]
    assert dumped() == ["PreRunBegin", *(name for name in TRUSTLIST if "Custom" in name), *streams, "Build"]


def test_an_onnx_graph_is_dumped_under_its_own_names(cli):
    model = model_of("""g (float[N] x, bool c) => (float[N] y) { t = Concat<axis=0>(x)
        y = If(c) <then_branch = a () => (float[N] p) { p = Tanh(t) },
                   else_branch = a () => (float[N] q) { q = Neg(x) }> }""")
    path = model.graph.dump_to_file(format=DumpFormat.kTxt, suffix="a/b")
    assert path.name.endswith("_graph_0_a_b.txt")
    assert ops(gerewrite.load(path)) == ["Concat", "If", "Tanh", "Neg"]
    assert cli("check", path).status == 0
    assert [list(each.output_desc[0].shape.dim) for each in ge_message(path).graph[0].op if each.type == "If"] == [[-1]]
    nodes = ge_onnx(model.graph.dump_to_file(format=DumpFormat.kOnnx)).node
    assert [node.op_type for node in nodes] == ["Data", "Data", "Concat", "If", "NetOutput", "subgraph", "subgraph"]


def ge_onnx(path):
    return text_format.Parse(Path(path).read_text(), onnx.ModelProto()).graph


@pytest.mark.parametrize(("number", "stage"), [("00001", "BeforeSummaryHandle"), ("00035", "GenerateTaskAfter")])
def test_our_ge_onnx_dump_agrees_with_that_of_ge(real, number, stage):
    model = gerewrite.load(real / f"ge_proto_{number}_{stage}.txt")
    path = gerewrite.apply(model, [], dump=gerewrite.DumpOptions(level=4, format="onnx")).dumps[0]
    ours, theirs = ge_onnx(path), ge_onnx(real / f"ge_onnx_{number}_graph_0_{stage}.pbtxt")
    assert (ours.name, ours.output, len(ours.node)) == (theirs.name, theirs.output, len(theirs.node))
    for mine, other in zip(ours.node, theirs.node, strict=True):
        assert (mine.name, mine.op_type, mine.input, mine.output) == (
            other.name,
            other.op_type,
            other.input,
            other.output,
        )
        attrs = {each.name: each for each in mine.attribute}
        assert [each.name for each in other.attribute if "_desc_" in each.name and attrs.get(each.name) != each] == []


@pytest.mark.slow
def test_progress_shows_on_a_terminal_only():
    command = [sys.executable, "-m", "gerewrite", "optimize", ROOT / "examples/shift.onnxtxt", "-o", "out.onnx"]
    assert subprocess.run(command, capture_output=True).stderr == b""
    reader, terminal = pty.openpty()
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, check=True)
    assert b"PreRunAfterBuild" in os.read(reader, 1 << 16)


@pytest.mark.parametrize(
    ("opset", "body", "left"),
    [
        (11, "y = Softmax<axis=3>(x)", "Softmax"),
        (11, "y = Softmax(x)", None),
        (
            9,
            "s = Slice<starts=[1], ends=[3], axes=[2]>(x) c = Clip<min=-1.0>(s) y = Pad<pads=[0,0,1,0,0,0,0,1]>(c)",
            "Slice Clip Pad",
        ),
        (
            11,
            "a, b = Split<axis=2>(x) r = ReduceSum<axes=[1], keepdims=0>(b) y = Unsqueeze<axes=[0]>(r)",
            "Split ReduceSum Unsqueeze",
        ),
        (9, 's = Constant<value=float[4] {1, 1, 2, 3}>() y = Upsample<mode="linear">(x, s)', "Resize"),
        (10, "s = Constant<value=float[4] {1, 1, 1.5, 2.5}>() y = Resize(x, s)", "Resize"),
        (10, "d = Dropout<ratio=0.3>(x) y = ReduceLogSumExp<axes=[1]>(d)", "Dropout ReduceLogSumExp"),
        (
            11,
            "c = Constant<value=bool {1}>() y = If(c) <"
            "then_branch = a () => (float[?,?,?,?] p) { p = ReduceSum<axes=[1]>(x) },"
            "else_branch = b () => (float[?,?,?,?] q) { q = Neg(x) }>",
            "If ReduceSum Neg",
        ),
    ],
)
def test_raising_the_opset(cli, opset, body, left):
    onnx.save(parse(f"g (float[N,3,4,5] x) => (float[?,?,?,?] y) {{ {body} }}", opset=opset, ir=6), "in.onnx")
    outcome = cli("convert", "in.onnx", "out.onnx", "--opset", 21)
    assert (outcome.status, outcome.err) == (0, "")
    onnx.checker.check_model("out.onnx", full_check=True)
    result, x = gerewrite.load("out.onnx"), np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype("f")
    assert result.graph.opset == 21
    assert left is None or ops(result) == left.split()
    np.testing.assert_allclose(run("out.onnx", x=x)[0], run("in.onnx", x=x)[0], atol=1e-6)
