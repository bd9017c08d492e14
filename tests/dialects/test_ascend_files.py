"""The files that Ascend users have: .om, dumps, JSON and Caffe."""

import contextlib
import csv
import json
import random
import shutil
import struct
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

import gerewrite
from containers import BLOBS, NETWORK, WEIGHTS, caffemodel, compiled, compress, field, message, om, small_model
from effort import effort
from gerewrite import op
from gerewrite.dialects.ge.schema import ModelDef
from helpers import build, ge_message, ops, run, write

ROUNDS = 250
COUNTS = ("graphs", "nodes", "data_edges", "control_edges")


def constants(path, **keywords):
    nodes = gerewrite.load(path, **keywords).graph.get_all_nodes()
    return [node.outputs[0].const for node in nodes if node.type == "Const"]


@pytest.mark.slow
def test_every_real_file_under_another_name(cli, real):
    rows = [
        row for row in csv.DictReader((real / "SOURCES.tsv").read_text().splitlines(), delimiter="\t") if row["nodes"]
    ]
    for row in rows:
        shutil.copy(real / row["file"], "模型 1.bin")
        expected = [int(row[key]) for key in COUNTS]
        assert [cli("info", "模型 1.bin", "--json").json[key] for key in COUNTS] == expected, row["file"]
        assert cli("check", "模型 1.bin").status == cli("diff", "模型 1.bin", "模型 1.bin").status == 0
        assert cli("explain", "模型 1.bin", "--pass", "fuse_matmul_add").status == 0
        last = [
            node
            for node in gerewrite.load(real / row["file"]).graph.get_direct_nodes()
            if node.in_ports and node.outputs and not node.is_output
        ][-1]
        # The check of a piece runs the whole model, which takes long with random weights for a large dump.
        checks = ["--no-verify"] if int(row["nodes"]) > 100 else []
        assert cli("extract", "模型 1.bin", "--node", last.name, "-o", "part.txt", *checks).status == 0
        # The text formats of a large dump take most of the time.
        suffixes = ["air", "txt", "json", "pbtxt"][: effort(4 if int(row["nodes"]) < 100 else 1, long=4)]
        for suffix in suffixes if row["kind"] != "caffe" else ():
            assert cli("convert", "模型 1.bin", f"out.{suffix}").status == 0
            assert [cli("info", f"out.{suffix}", "--json").json[key] for key in COUNTS] == expected
    assert len(rows) == 10


def test_a_const_of_an_om_has_its_bytes(cli, real):
    data = (real / "a3c_pong_model.om").read_bytes()
    start = 256 + 4 + 4 * 12 + 32085
    arrays = constants(real / "a3c_pong_model.om")
    assert (arrays[0].shape, arrays[0].tobytes()) == ((9, 2, 16, 16), data[start + 512 :][:9216])
    assert "kernels" in cli("convert", real / "a3c_pong_model.om", "out.air").err
    assert [each.tobytes() for each in constants("out.air")] == [each.tobytes() for each in arrays]


@pytest.mark.parametrize("name", ["ge_proto_00008_after_infershape.txt", "unet_AfterInsertEventNodes.txt"])
def test_text_to_air_and_back_gives_the_same_text(cli, real, name):
    assert cli("convert", real / name, "a.air").err == cli("convert", "a.air", "b.txt").err == ""
    assert Path("b.txt").read_text() == (real / name).read_text()


def test_the_json_of_ge_is_written_back_as_it_was(cli, real):
    def normal(item):
        if isinstance(item, list):
            items = list(map(normal, item))
            return (
                sorted(items, key=lambda each: each["key"])
                if items and isinstance(items[0], dict) and "key" in items[0]
                else items
            )
        return {key: normal(value) for key, value in item.items()} if isinstance(item, dict) else item

    assert cli("convert", real / "resnet50_om_model.json", "out.json").err == ""
    assert normal(json.loads(Path("out.json").read_text())) == normal(
        json.loads((real / "resnet50_om_model.json").read_text())
    )
    assert all(each is None for each in constants("out.json"))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("pack", [lambda model: model, compress])
def test_variants_of_the_om(cli, wide, pack):
    Path("m.om").write_bytes(om(compiled(pack(message())), wide=wide))
    small_model().save("m.air")
    assert cli("diff", "m.om", "m.air").status == cli("diff", "m.om", "m.air", "--values").status == 0
    node = gerewrite.load("m.om").graph.find(op.LeakyRelu)[0]
    assert (node.attrs["_ir_attr_names"], node.get_input_desc(0).origin_format) == (["negative_slope"], "ND")


def test_a_dynamic_om_has_its_weights_with_its_parts(cli):
    root = message("root", 2)
    root.graph.append(message("part", 0).graph[0])
    root.graph[0].op.add(name="call", type="PartitionedCall", subgraph_name=["part"])
    Path("m.om").write_bytes(om(compiled(root), compiled(message("part", 3)), wide=True))
    assert [cli("info", "m.om", "--json").json[key] for key in COUNTS[:2]] == [2, 11]
    assert [each[0, 1] for each in constants("m.om")] == [2, 3]


@pytest.mark.parametrize(("kind", "wide"), [(3, False), (3, True), (5, True)])
def test_nested_files(cli, kind, wide):
    members = {name: om(compiled(message(name, k)), name=name) for k, name in enumerate(("first", "second"), 1)}
    partitions = [
        (24, data) if kind == 5 else (7, field(1, name.encode()) + field(2, b"Graph") + field(3, data))
        for name, data in members.items()
    ]
    Path("m.om").write_bytes(om(partitions, wide=wide, kind=kind))
    outcome = cli("info", "m.om", "--json")
    assert (outcome.json["name"], "1 ('second')" in outcome.err) == ("first", True)
    assert cli("info", "m.om", "--json", "--member", "second").json["name"] == "second"
    np.testing.assert_array_equal(constants("m.om", member=1)[0], WEIGHTS * 2)
    assert cli("info", "m.om", "--member", "third").status == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:80] + b"\1" + data[81:], "encrypted"),
        (lambda data: data[:-9], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data[:256] + struct.pack("<I", 2**31) + data[260:], "claims 2,147,483,648 partitions"),
        (lambda data: data[:268] + struct.pack("<I", 2**32 - 1) + data[272:], "partition 1 runs to"),
    ],
)
def test_a_bad_om(cli, change, cause):
    Path("m.om").write_bytes(change(om(compiled(message()))))
    outcome = cli("info", "m.om")
    assert (outcome.status, "m.om" in outcome.err, cause in outcome.err) == (2, True, True), outcome.err


@pytest.mark.parametrize(("suffix", "reason"), [("om", "atc"), ("prototxt", "only read"), ("caffemodel", "only read")])
def test_formats_that_are_not_written(cli, suffix, reason):
    small_model().save("m.air")
    outcome = cli("convert", "m.air", f"out.{suffix}")
    assert (outcome.status, reason in outcome.err, Path(f"out.{suffix}").exists()) == (2, True, False)


def test_what_a_newer_ge_writes_survives(cli):
    small_model().save("m.txt")
    text = Path("m.txt").read_text().replace("DT_FLOAT\n", "DT_FLOAT3_NEW\n", 1)
    text = 'release: "10.0"\n' + text.replace(
        '    type: "LeakyRelu"\n', '    type: "LeakyRelu"\n    plan { core: [1, 2] note: "a } b" }\n'
    )
    write("new.txt", text)
    assert (
        cli("convert", "new.txt", "a.air", "--rename", "中文/act=other").status
        == cli("convert", "a.air", "b.txt").status
        == 0
    )
    result = " ".join(Path("b.txt").read_text().split())
    for kept in ('release: "10.0"', "dtype: DT_FLOAT3_NEW", 'plan { core: 1 core: 2 note: "a } b" }'):
        assert result.count(kept) == 1


def test_a_field_known_only_by_number_is_said_to_be_lost(cli):
    Path("m.air").write_bytes(message().SerializeToString() + field(77, b"new"))
    assert "field 77 of ModelDef" in cli("convert", "m.air", "out.txt").err
    assert "weights" in cli("convert", "m.air", "out.json").err


@pytest.mark.parametrize("suffix", ["txt", "pbtxt", "json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_text_as_people_save_it(cli, suffix, encoding):
    small_model().save("m.air")
    cli("convert", "m.air", f"clean.{suffix}")
    text = Path(f"clean.{suffix}").read_text().replace("\\344\\270\\255", "中")
    if suffix != "json":
        text = "# graph { 注释\n" + text.replace("{\n", "{  # }\n").replace("  ", "\t")
    Path("saved").write_text(text, encoding=encoding, newline="\r\n")
    assert cli("diff", f"clean.{suffix}", "saved").status == 0
    assert gerewrite.load("saved").graph.find("LeakyRelu")[0].name == "中文/act"
    write("cut", "\n".join(text.splitlines()[:40]))
    assert "line 40" in (error := cli("info", "cut").err), error
    assert "cut off" in error


def test_our_parser_agrees_with_that_of_protobuf(tmp_path):
    text = r"""graph < name: 'a' "b\x41\7\u4e2d\?"; op { id: -0x10, stream_id: 017 has_out_attr: t
        attr [{ key: "f" value { list { f: [1e39, -inf, 1.5f, 3] val_type: 3 } } }] } >"""
    gerewrite.load(write(tmp_path / "m", text)).save(tmp_path / "m.air")
    assert ge_message(tmp_path / "m.air") == text_format.Parse(
        text.replace("\\?", "?").replace("1e39", "inf"), ModelDef()
    )


@pytest.mark.parametrize("content", [1, 2, 3])
def test_a_ge_onnx_dump_at_each_level(cli, content):
    def graph(x):
        branches = {role: x.graph.new_subgraph(role) for role in ("then_branch", "else_branch")}
        for branch in branches.values():
            branch.set_outputs([op.Neg(branch.add_input(f"{branch.name}_x", "float32[1,2]"))])
        y = op.ge.If(np.array(True), op.Gelu(op.Gemm(x, WEIGHTS.T.copy(), transB=1), approximate="tanh"), **branches)
        return op.Concat(*[y] * 25, axis=0)

    options = gerewrite.DumpOptions(content, 4, format="onnx")
    original = build("ge", graph, "float32[1,3]")
    path = gerewrite.apply(original, [], dump=options).dumps[0]
    original.save("m.air")
    assert [cli("info", path, "--json").json[key] for key in COUNTS] == [
        cli("info", "m.air", "--json").json[key] for key in COUNTS
    ]
    assert cli("check", path).status == 0
    loaded = gerewrite.load(path).graph
    assert loaded.outputs[0].shape == ((25, 2) if content < 3 else None)
    assert (constants(path)[0] is not None) == bool(loaded.find(op.Gelu)) == (content == 1)
    assert not loaded.find(op.MatMul)


@pytest.mark.parametrize("old", [False, True])
def test_caffe_computes_what_its_layers_mean(cli, old):
    write("net.prototxt", NETWORK)
    Path("net.caffemodel").write_bytes(caffemodel(BLOBS, old))
    assert cli("convert", "net.prototxt", "net.onnx").status == 0
    onnx.checker.check_model("net.onnx", full_check=True)
    x = np.random.default_rng(1).normal(size=(2, 4, 9, 9)).astype("f")
    padded, (w,) = np.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0))), BLOBS["conv"]
    y = np.stack(
        [
            sum(w[o, c, k, 0] * padded[:, o // 3 * 2 + c, k : k + 9] for c in (0, 1) for k in (0, 1, 2))
            for o in range(6)
        ],
        1,
    )
    mean, variance, gain, shift = (each.reshape(6, 1, 1) for each in (*BLOBS["bn"][:2], *BLOBS["scale"]))
    y = np.maximum((y - mean / 2) / np.sqrt(variance / 2 + 1e-5) * gain + shift, 0)
    y /= np.stack([1 + 0.5 / 3 * (y[:, max(c - 1, 0) : c + 2] ** 2).sum(1) for c in range(6)], 1) ** 0.75
    y = np.pad(y, ((0, 0), (0, 0), (0, 1), (0, 1))).reshape(2, 6, 5, 2, 5, 2).max((3, 5))
    expected = (y[:, :3] - 2 * y[:, 3:]).reshape(2, 75) @ BLOBS["fc"][0].T + BLOBS["fc"][1]
    np.testing.assert_allclose(run("net.onnx", data=x)[0], expected, atol=1e-4)
    np.testing.assert_allclose(
        gerewrite.evaluate(gerewrite.load("net.caffemodel"), {"data": x})[0], expected, atol=1e-4
    )
    assert cli("convert", "net.prototxt", "net.air", "--dialect", "ge").status == 0
    assert cli("diff", "net.prototxt", "net.air", "--values").status == 0


def test_old_layers_in_place_and_without_weights(cli):
    write(
        "deploy",
        """input: "x" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }
        layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" convolution_param { num_output: 2 kernel_size: 3 } }
        layers { name: "r" type: RELU bottom: "c" top: "c" }
        layers { name: "f" type: INNER_PRODUCT bottom: "c" top: "f" inner_product_param { num_output: 7 } }""",
    )
    outcome = cli("info", "deploy", "--json")
    assert (outcome.json["outputs"], "no .caffemodel" in outcome.err) == (
        [{"name": "f", "dtype": "float32", "shape": [1, 7]}],
        True,
    )
    with pytest.warns(gerewrite.GerewriteWarning):
        model = gerewrite.load("deploy")
    assert (ops(model), model.graph.value("c").producer.name) == (["Convolution", "ReLU", "InnerProduct"], "r")
    assert "weights" in cli("convert", "deploy", "out.onnx").err


def test_weights_that_do_not_fit_their_network(cli):
    write("net.prototxt", NETWORK.replace("num_output: 5", "num_output: 4"))
    Path("net.caffemodel").write_bytes(caffemodel(BLOBS))
    assert "in the .caffemodel" in cli("check", "net.prototxt").out


@pytest.mark.parametrize("key", ["location", "file_path"])
def test_a_file_constant_travels_with_its_model(cli, key):
    def graph(x):
        return x @ x.graph.add_node("FileConstant", dtype=np.float32, shape=[3, 2], **{key: "weight/w"}).outputs[0]

    for folder in ("weight", "far"):
        Path(folder).mkdir()
    Path("weight/w").write_bytes(WEIGHTS.tobytes())
    build("ge", graph, "float32[1,3]").save("m.air")
    assert cli("convert", "m.air", "m.air").status == cli("convert", "m.air", "far/m.air").status == 0
    shutil.rmtree("weight")
    assert gerewrite.evaluate(gerewrite.load("far/m.air"), {"x0": np.ones((1, 3))})[0].tolist() == [[6, 9]]
    outcome = cli("info", "m.air")
    assert (outcome.status, "its value is unknown" in outcome.err) == (0, True)


def test_a_declared_size_is_never_allocated(cli):
    write(
        "m.onnxtxt",
        """<ir_version: 8, opset_import: ["" : 17]> g (float[1000000,1000000] x) => (float y, float[?] r)
        <int64[2] s = {1000000, 1000000}, float z = {0}, float big = {1e12}, float one = {1}>
        { c = ConstantOfShape(s) i = Identity(x) a = Add(i, c) y = ReduceSum<keepdims=0>(a) r = Range(z, big, one) }""",
    )
    outcome = cli("optimize", "m.onnxtxt", "-o", "out.onnx", "--json")
    assert (outcome.status, outcome.json["ops_after"]["Range"]) == (0, 1)
    assert cli("diff", "m.onnxtxt", "out.onnx", "--values").out.startswith("unverified")


def peak_megabytes(*arguments):
    code = "import sys; from gerewrite.cli.main import main; assert not main(sys.argv[1:]);"
    code += "print(open('/proc/self/status').read())"
    output = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout
    return int(output.partition("VmHWM:")[2].split()[0]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_follows_the_nodes(kokoro, tmp_path):
    assert peak_megabytes("apply", kokoro, "--pass", "insert_abs", "-o", tmp_path / "k.onnx") < 150
    size, helper = 800 << 20, onnx.helper
    tensors = [onnx.TensorProto(name=f"w{k}", data_type=1, dims=[size // 4], data_location=1) for k in range(3)]
    for tensor in tensors:
        tensor.external_data.add(key="location", value=tensor.name)
        with (tmp_path / tensor.name).open("wb") as file:
            file.truncate(size)
    nodes = [helper.make_node("Add", [f"x{k}", f"w{k}"], [f"x{k + 1}"]) for k in range(3)]
    ends = [[helper.make_tensor_value_info(name, 1, [size // 4])] for name in ("x0", "x3")]
    (tmp_path / "big.onnx").write_bytes(
        helper.make_model(helper.make_graph(nodes, "g", *ends, tensors)).SerializeToString()
    )
    assert peak_megabytes("apply", tmp_path / "big.onnx", "--pass", "insert_abs", "-o", tmp_path / "big.onnx") < 150


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["m.om", "wide.om", "m.air", "m.txt", "m.pbtxt", "m.json", "m.onnx", "net.prototxt", "net.caffemodel"]
)
def test_damaged_files_give_only_our_own_errors(cli, name):
    small_model().save("m.air")
    for suffix in ("txt", "pbtxt", "json"):
        cli("convert", "m.air", f"m.{suffix}")
    cli("convert", "m.air", "m.onnx", "--dialect", "onnx")
    Path("m.om").write_bytes(om(compiled(message())))
    Path("wide.om").write_bytes(om([(24, om(compiled(compress(message())), wide=True))], wide=True, kind=5))
    write("net.prototxt", NETWORK)
    Path("net.caffemodel").write_bytes(caffemodel(BLOBS))
    original, rng, loaded = Path(name).read_bytes(), random.Random(name), 0
    for _ in range(ROUNDS):
        data, at, other = bytearray(original), rng.randrange(len(original)), rng.randrange(len(original))
        way = rng.randrange(4)
        if way == 0:
            del data[at : rng.choice([None, at + rng.randrange(1, 40)])]
        elif way == 1:
            data[at:at] = original[other : other + rng.randrange(1, 80)]
        else:
            data[at] = data[at] ^ 1 << rng.randrange(8) if way == 2 else original[other]
        Path(name).write_bytes(data)
        with warnings.catch_warnings(), contextlib.suppress(gerewrite.GerewriteError):
            warnings.simplefilter("ignore", gerewrite.GerewriteWarning)
            model = gerewrite.load(name)
            loaded += 1
            gerewrite.check(model)
            str(model.graph)
            model.save("out.onnx" if model.graph.dialect == "onnx" else "out.txt")
    assert 0 < loaded < ROUNDS
