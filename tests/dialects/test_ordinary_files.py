"""Files that are valid, though few tools write them."""

import ast
import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf import json_format

import gerewrite
from gerewrite import ReadError, UsageError, op
from gerewrite.files import node_limit, wire
from gerewrite.plugins.switches import for_passes, read_switches
from gerewrite.testing.graph_sources import model_of
from gerewrite.testing.source import regression_test
from helpers import build, parse, run, write

PLAIN = parse("g (float[2] x) => (float[2] y) { t = Identity(x) y = Neg(t) }").SerializeToString()
ONES = np.ones(2, np.float32)


def field(number, body):
    return wire.header(number, wire.LENGTH_DELIMITED, len(body)) + body


def group(number, body):
    return wire.varint(number << 3 | 3) + body + wire.varint(number << 3 | 4)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, np.int8])
@pytest.mark.parametrize("entries", [{}, {"length": "0"}])
def test_external_data_without_a_length(cli, dtype, entries):
    proto = parse("g () => (float[7] y) <float s = {0.5}> { y = DequantizeLinear(w, s) }", opset=21, ir=10)
    weight = onnx.numpy_helper.from_array(np.arange(7).astype(dtype), "w")
    Path("w.bin").write_bytes(weight.raw_data + b"the next tensor")
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "w.bin", **entries}.items():
        weight.external_data.add(key=key, value=value)
    proto.graph.initializer.append(weight)
    Path("m.onnx").write_bytes(proto.SerializeToString())
    assert gerewrite.load("m.onnx").graph.value("w").const.tolist() == list(range(7))
    assert cli("convert", "m.onnx", "o.onnx").status == 0
    assert run("o.onnx")[0].tolist() == [k / 2 for k in range(7)]


def test_strings_that_differ_by_a_trailing_nul():
    proto = parse("g (string[1] x) => (bool[1] y, bool[1] z) { y = Equal(x, a) z = Equal(x, b) }", opset=21, ir=10)
    for name, text in (("a", b"a"), ("b", b"a\0")):
        proto.graph.initializer.add(name=name, data_type=onnx.TensorProto.STRING, dims=[1], string_data=[text])
    model = gerewrite.load(proto)
    gerewrite.optimize(model)
    assert [each.item() for each in run(model, x=np.array(["a"], object))] == [True, False]
    assert model.graph.add_const(["b\0"]).const.tolist() == ["b\0"]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN + field(100, b"\1\2"),
        field(99, b"\1\2") + PLAIN,
        b"".join(field(14, field(1, b"k%d" % k) + field(2, b"v")) for k in range(500)) + PLAIN,
        field(6, b"words " * 20_000) + PLAIN,
        group(99, b"\x08\x01" + group(7, field(7, bytes(20_000)))) + PLAIN,
    ],
    ids=["as a Caffe layer", "unknown first", "metadata first", "text first", "group"],
)
def test_fields_in_any_order_and_unknown_ones(cli, data):
    Path("m.onnx").write_bytes(data)
    assert cli("optimize", "m.onnx", "-o", "o.onnx").status == 0
    assert run("o.onnx", x=ONES)[0].tolist() == [-1, -1]
    before, after = onnx.load("m.onnx"), onnx.load("o.onnx")
    for each in (before, after):
        each.ClearField("graph")
    assert before.SerializeToString() == after.SerializeToString()


@pytest.mark.parametrize(("dialect", "name"), [("onnx", "m.onnx"), ("ge", "m.air")])
def test_a_name_in_a_binary_file_may_be_any_bytes(cli, dialect, name):
    # Two names in GBK, which a lossy decoding would make one.
    first, second = "输入".encode("gbk"), "权重".encode("gbk")
    model = build(dialect, lambda x: op.Identity(x) + x.graph.add_const(ONES, "BBBB"), "float32[2]")
    model.graph.inputs[0].name = "AAAA"
    model.save(name)
    data = Path(name).read_bytes().replace(b"AAAA", first).replace(b"BBBB", second)
    Path(name).write_bytes(data)
    for command in (("info", name), ("view", name, "-o", "m.html"), ("convert", name, f"same_{name}")):
        assert cli(*command).status == 0
    assert Path(f"same_{name}").read_bytes() == data
    assert cli("optimize", name, "-o", name).status == 0
    assert first in Path(name).read_bytes()
    assert second in Path(name).read_bytes()
    loaded = gerewrite.load(name)
    assert gerewrite.evaluate(loaded, {loaded.graph.inputs[0].name: ONES})[0].tolist() == [2, 2]
    if dialect == "onnx":
        assert loaded.to_onnx().graph.input[0].name == first
    else:
        assert cli("convert", name, "m.txt").status == 0
        assert str(gerewrite.load("m.txt").graph) == str(loaded.graph)


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-32-le", "utf-32-be", "utf-16-le"])
def test_text_in_another_encoding_is_called_that(tmp_path, encoding):
    text = '# 中文\nname: "m"\ngraph { name: "g" op { name: "中文" type: "Data" } }\n'
    (tmp_path / "m.txt").write_bytes(text.encode(encoding))
    with pytest.raises(ReadError, match=r"m\.txt: .*encoding.*save it as UTF-8"):
        gerewrite.load(tmp_path / "m.txt")


def test_the_words_of_a_switch(tmp_path):
    words = {"a": "ON", "b": True, "c": "True", "d": "Off", "e": False}
    expected = {"a": True, "b": True, "c": True, "d": False, "e": False}
    assert read_switches(write(tmp_path / "s", json.dumps({"Switch": {"GraphFusion": words}})), None) == expected
    assert read_switches(write(tmp_path / "s", "\n".join(f"{k}:{v}" for k, v in words.items())), None) == expected
    assert read_switches(None, ";".join(f"{k}:{v}" for k, v in words.items())) == expected


def test_the_keys_of_a_switch_file_have_any_letter_case(tmp_path):
    text = '{"SWITCH": {"graphfusion": {"all": "off", "A_b": "on"}, "ubFusion": {"c": 1}, "GraphFusion": {"d": "on"}}}'
    switches = read_switches(write(tmp_path / "s", text), "D:off;ConvFusionPass:on")
    with pytest.warns(gerewrite.GerewriteWarning, match="ConvFusionPass"):
        assert for_passes(switches, ["a_b", "d"]) == {"ALL": False, "a_b": True, "d": False}
    with pytest.raises(UsageError, match="'fold_constant' names no pass; did you mean 'fold_constants'"):
        for_passes({"fold_constant": False}, ["fold_constants"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"Switch": {"GraphFusions": {}}}', "'GraphFusions' is not understood.*did you mean 'GraphFusion'"),
        ('{"Switch": {}, "GraphFusion": {"a": "off"}}', "'GraphFusion' is not understood"),
        ('{"Switch": {"a": "off"}}', "'a' is not understood"),
        ('{"Switch": {"GraphFusion": ["a"]}}', "is not an object"),
        ('{"Switch": {"GraphFusion": {"a": "on", "a": "off"}}}', "both on and off"),
        ("a:on\nA:off", "both on and off"),
    ],
)
def test_nothing_in_a_switch_file_is_passed_over(tmp_path, text, cause):
    with pytest.raises(ReadError, match=cause):
        read_switches(write(tmp_path / "s", text), None)


@pytest.mark.parametrize("options", [{"preserving_proto_field_name": True}, {"sort_keys": True, "indent": None}])
def test_onnx_as_json(tmp_path, options):
    proto = parse("g (float[N,2] x) => (float[N,2] y) <float[2] w = {0.1, 2}> { y = Mul(x, w) }")
    proto.doc_string = 'a "graph": [ of one node'
    text = json_format.MessageToJson(proto, **options)
    assert gerewrite.load(write(tmp_path / "m.json", text)).to_onnx() == proto
    with pytest.raises(ReadError, match=r"m\.json: cut-off or invalid ONNX JSON"):
        gerewrite.load(write(tmp_path / "m.json", text[:-30]))


def chain(dialect, count):
    return build(dialect, lambda x: functools.reduce(lambda y, _: op.Relu(y), range(count), x), "float32[2]")


@pytest.mark.filterwarnings("ignore::gerewrite.GerewriteWarning")
@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt", "onnx.json", "m.air", "m.txt", "m.pbtxt", "ge.json"])
def test_too_many_nodes_are_refused_before_they_are_parsed(tmp_path, monkeypatch, name):
    if name == "onnx.json":
        onnx.save(chain("onnx", 20).to_onnx(), tmp_path / name)
    else:
        chain("onnx" if "onnx" in name else "ge", 20).save(tmp_path / name)
    monkeypatch.setattr(node_limit, "_HARMLESS_BYTES", 0)
    monkeypatch.setattr(node_limit, "MAX_NODES", 22)
    gerewrite.load(tmp_path / name)
    monkeypatch.setattr(node_limit, "MAX_NODES", 19)
    with pytest.raises(ReadError, match="nodes, and the limit is 19") as refusal:
        gerewrite.load(tmp_path / name)
    assert not {"read_model", "graph"} & {entry.name for entry in refusal.traceback}


def test_so_are_those_in_subgraphs_and_functions(tmp_path, monkeypatch):
    proto = parse("""g (bool c) => (bool y) {
        y = If(c) <then_branch = a () => (bool p) { p = Not(c) }, else_branch = b () => (bool q) { q = Not(c) }> }
        <domain: "mine", opset_import: ["" : 17]> f (u) => (v) { v = Not(u) }""")
    onnx.save(proto, tmp_path / "m.onnx")
    monkeypatch.setattr(node_limit, "_HARMLESS_BYTES", 0)
    monkeypatch.setattr(node_limit, "MAX_NODES", 3)
    with pytest.raises(ReadError, match="at least 4 nodes") as refusal:
        gerewrite.load(tmp_path / "m.onnx")
    assert "read_model" not in {entry.name for entry in refusal.traceback}


def test_a_line_break_in_a_name_starts_no_line(cli):
    proto = parse("g (float[N] x) => (float[N] y) { t = Odd(x)  y = Relu(t) }")
    odd, relu = proto.graph.node
    odd.op_type = "Odd\nFORGED"
    odd.output[0] = relu.input[0] = "t\nFORGED"
    relu.name = "r"
    onnx.save(proto, "m.onnx")
    Path("plain.onnx").write_bytes(PLAIN)
    commands = ["check m.onnx", "diff plain.onnx m.onnx", "extract m.onnx --node r -o o.onnx"]
    for command in [*commands, "convert m.onnx o.air --dialect ge"]:
        outcome = cli(*command.split())
        assert "\\nFORGED" in outcome.out + outcome.err
        assert "\nFORGED" not in outcome.out + outcome.err
    assert gerewrite.load("m.onnx").to_onnx() == proto


@pytest.mark.parametrize("word", ["yes", "", 1, None])
def test_any_other_word_is_an_error(tmp_path, word):
    with pytest.raises(ReadError, match=r"s\.cfg: the switch 'a' is .* neither 'on' nor 'off'"):
        read_switches(write(tmp_path / "s.cfg", json.dumps({"Switch": {"GraphFusion": {"a": word}}})), None)
    with pytest.raises(UsageError, match="the switch 'a"):
        read_switches(None, f"a:{word}")


@pytest.mark.parametrize("text", ["f(1)\nimport os #", "lambda", "a-b", "ﬁ", "x²", "'\"\\"])
def test_names_stay_text_in_a_regression_test(text):
    proto = parse("g (float[2] x) => (float[2] y) { y = mine.Op(x) }", imports=', "mine" : 1')
    node = proto.graph.node[0]
    node.op_type = node.input[0] = proto.graph.input[0].name = text
    strings = onnx.numpy_helper.from_array(np.array([f"{text}  nan"], object))
    for name, value in {text: [float("inf")], "strings": strings}.items():
        node.attribute.append(onnx.helper.make_attribute(name, value))
    function = ast.parse(regression_test(gerewrite.load(proto).graph, "a_pass", {})).body[0]
    function.body[-1] = ast.Return(ast.Name("graph", ast.Load()))
    scope = {}
    exec(ast.unparse(function), scope)
    (rebuilt,) = model_of(scope[function.name]()).graph.find(text)
    assert (rebuilt.inputs[0].name, rebuilt.attrs[text]) == (text, [float("inf")])
    assert rebuilt.attrs["strings"].tolist() == [f"{text}  nan"]
