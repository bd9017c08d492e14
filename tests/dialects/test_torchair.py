"""TorchAir's files, and what GE's compiler leaves in its own. These are built from the published source."""

from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import gerewrite
from gerewrite import GerewriteWarning, op
from gerewrite.dialects.ge.schema import ModelDef
from helpers import build, run

FLOAT, HALF = 1, 2
WEIGHT = np.arange(4, dtype="f")


def add(graph, name, type, inputs=(), dims=(), dtype=FLOAT):
    node = graph.op.add(name=name, type=type, input=inputs)
    for _ in inputs:
        node.input_desc.add(dtype=FLOAT, layout="ND")
    if type != "NetOutput":
        node.output_desc.add(name="y", dtype=dtype, layout="ND").shape.dim.extend(dims)
    return node


def exported(path):
    """`x * w`, where `w` is in the file `path`. As TorchAir leaves them, inner descs have no dims."""
    model = ModelDef()
    graph = model.graph.add(name="graph_1")
    add(graph, "x", "Data", dims=[4]).attr["index"].i = 0
    weight = add(graph, "w", "FileConstant")
    weight.attr["shape"].list.i.append(4)
    weight.attr["dtype"].dt = 0
    weight.attr["file_path"].s = str(path).encode()
    product = add(graph, "product", "Mul", ["x:0", "w:0"])
    product.input_desc[0].name, product.input_desc[1].name = "x1", "x2"
    add(graph, "NetOutput", "NetOutput", ["product:0"])
    return model


def as_pbtxt(graph):
    def attribute(key, held):
        return f'attr {{ key: "{key}" value {{ s: {repr(text_format.MessageToBytes(held))[1:]} }} }}\n'

    text = ""
    for node in graph.op:
        text += f'node {{ name: "{node.name}" op: "{node.type}"\n'
        text += "".join(f'input: "{entry}"\n' for entry in node.input)
        text += "".join(attribute(key, held) for key, held in node.attr.items())
        text += "".join(attribute(f"[i]{desc.name}", desc) for desc in node.input_desc)
        text += "".join(attribute(f"[o]{desc.name}", desc) for desc in node.output_desc) + "}\n"
    return text


@pytest.mark.parametrize(("name", "as_text"), [("d.txt", text_format.MessageToString), ("d.pbtxt", as_pbtxt)])
def test_the_dumps(cli, name, as_text):
    WEIGHT.tofile("w")
    Path(name).write_text(as_text(exported("w").graph[0]))
    build("ge", lambda x: x * WEIGHT, "float32[4]").save("plain.air")
    assert cli("convert", "plain.air", "plain.air", "--rename", "x0=x").status == 0
    assert cli("check", name).status == 0
    assert gerewrite.load(name).graph.outputs[0].shape == (4,)
    assert cli("diff", name, "plain.air", "--values", "--json").json["verdict"] == "equal"


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_export_finds_its_weights(cli, is_absolute):
    Path("export").mkdir()
    WEIGHT.tofile("export/w")
    path = Path("export/w").resolve() if is_absolute else "export/w"
    Path("export/m.air").write_bytes(exported(path).SerializeToString())
    model = gerewrite.convert(gerewrite.load("export/m.air"), "onnx")
    assert run(model, x=np.full(4, 2, "f"))[0].tolist() == [0, 2, 4, 6]


def test_a_weights_file_that_is_missing_leaves_a_value_unknown(cli):
    Path("m.air").write_bytes(exported("export/w").SerializeToString())
    outcome = cli("info", "m.air")
    assert outcome.status == 0
    assert "its value is unknown" in outcome.err
    with pytest.warns(GerewriteWarning):
        assert gerewrite.load("m.air").graph.find("FileConstant")[0].outputs[0].const is None
    assert cli("diff", "m.air", "m.air", "--values", "--json").json["verdict"] != "different"


def test_a_graph_of_tensorflow_is_not_taken_for_a_dump(cli):
    Path("tf.pbtxt").write_text('node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }')
    outcome = cli("info", "tf.pbtxt")
    assert outcome.status == 2
    assert "TensorFlow" in outcome.err


@pytest.mark.parametrize(("type", "inputs", "dtype"), [("Reshape", ["x:0", ""], FLOAT), ("Cast", ["x:0"], HALF)])
def test_what_the_compiler_leaves_out_is_no_fault(cli, type, inputs, dtype):
    model = ModelDef()
    graph = model.graph.add(name="g")
    add(graph, "x", "Data", dims=[6]).attr["index"].i = 0
    add(graph, "inserted", type, inputs, [6], dtype)
    add(graph, "out", "NetOutput", ["inserted:0"]).input_desc[0].dtype = dtype
    Path("g.air").write_bytes(model.SerializeToString())
    assert cli("check", "g.air").status == cli("optimize", "g.air", "-o", "out.air").status == 0
    assert gerewrite.load("out.air").graph.find(type)


def test_a_new_reshape_without_its_shape_is_a_fault():
    model = build("ge", lambda x: op.ge.Reshape(x, None), "float32[6]")
    assert [violation.code for violation in gerewrite.check(model)] == ["unconnected"]
