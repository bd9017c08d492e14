"""insert_abs and remove_abs, on real models and at the awkward places."""

import runpy

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import op
from gerewrite_passes import insert_abs, remove_abs
from helpers import DIALECTS, ROOT, build, ge_message, model_of, ops, run, tokens


def test_minilm(cli, minilm):
    assert cli("apply", minilm, "--pass", "insert_abs", "-o", "abs.onnx", "--json").json["passes"][0]["applied"] == 68
    assert cli("info", "abs.onnx", "--json").json["ops"]["Abs"] == 68
    onnx.checker.check_model("abs.onnx", full_check=True)
    expected = run(minilm, **tokens())[0]
    assert not np.allclose(run("abs.onnx", **tokens())[0], expected)

    assert cli("apply", "abs.onnx", "--pass", "remove_abs", "-o", "abs.onnx").status == 0

    assert run("abs.onnx", **tokens())[0].tobytes() == expected.tobytes()
    assert onnx.load("abs.onnx") == onnx.load(minilm)


@pytest.mark.slow
@pytest.mark.parametrize("names", [("insert_abs", "remove_abs"), ("wire_in_abs", "wire_out_abs")])
def test_unet(cli, real, names):
    source, plugin = real / "unet_AfterInsertEventNodes.txt", ROOT / "examples/abs_edge_by_edge.py"
    assert cli("apply", source, "--plugin", plugin, "--pass", names[0], "-o", "abs.air").status == 0

    before, after = ge_message(source), ge_message("abs.air")
    nodes = {node.name: node for node in after.graph[0].op}
    added = [node for node in nodes.values() if node.type == "Abs"]
    assert len(added) == 23
    assert len({node.id for node in nodes.values()}) == len(nodes)
    for node in added:
        (produced,) = nodes[node.input[0].removesuffix(":0")].output_desc
        for desc in (*node.input_desc, *node.output_desc):
            assert (desc.dtype, desc.shape, desc.layout) == (produced.dtype, produced.shape, produced.layout)
        assert [node.attr[f"_{side}_name_key"].list.s for side in ("input", "output")] == [[b"x"], [b"y"]]
        assert all(attr.list.val_type for attr in node.attr.values() if attr.HasField("list"))
    assert all(nodes[node.name] == node for node in before.graph[0].op if node.type != "Add")

    assert cli("apply", "abs.air", "--plugin", plugin, "--pass", names[1], "-o", "back.air").status == 0
    assert ge_message("back.air") == before


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_edge_gets_its_own_abs(dialect):
    def function(x):
        c = x.graph.add_const([-1.0, 2.0])
        return (c + c) * c + x

    model = build(dialect, function, "float32[N,2]")
    assert gerewrite.apply(model, [insert_abs]).passes[0].applied == 2
    assert ops(model) == ["Abs", "Abs", "Add", "Mul", "Add"]
    gerewrite.apply(model, [remove_abs])
    assert ops(model) == ["Add", "Mul", "Add"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_remove_abs_leaves_other_readers_their_abs(dialect):
    def function(x):
        positive = op.Abs(x.graph.add_const([-1.0, 2.0]))
        return op.Abs(x) + positive, x * positive

    model = build(dialect, function, "float32[2]")
    gerewrite.apply(model, [remove_abs])
    add, mul = (value.producer for value in model.graph.outputs)
    assert [value.producer.type for value in (*add.inputs, mul.inputs[1])] == ["Abs", "Const", "Abs"]


def test_subgraphs_and_their_captured_constants():
    model = model_of("""
        g (bool p, float[1] x) => (float[1] y) <float[1] outer = {-1}> {
          y = If(p) <
            then_branch = t () => (float[1] a) { a = Add(x, outer) },
            else_branch = e () => (float[1] a) { c = Constant<value = float[1] {-5}>() a = Add(c, x) }>
        }""")
    gerewrite.apply(model, [insert_abs])
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    x = np.zeros(1, np.float32)
    assert [run(model, p=np.array(p), x=x)[0].item() for p in (True, False)] == [1, 5]


def test_the_graph_of_ges_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/build_ge_graph.py", run_name="__main__")
    assert "return (output_0=%data, output_1=%square1)" in capsys.readouterr().out

    (dump,) = tmp_path.glob("ge_proto_*_graph_0_built.txt")
    for path in (dump, tmp_path / "inverse_square.air"):
        nodes = ge_message(path).graph[0].op
        assert [(node.type, node.input) for node in nodes] == [
            ("Data", [""]),
            ("MatrixInverse", ["data:0"]),
            ("Square", ["MatrixInverse:0"]),
            ("NetOutput", ["data:0", "square1:0"]),
        ]
        descs = [desc for node in nodes for desc in (*node.input_desc, *node.output_desc)]
        assert [(desc.shape.dim, desc.layout) for desc in descs] == [([3, 3, 3, 3], "NHWC")] * 8
