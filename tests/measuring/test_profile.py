"""`profile`. Counts are held against formulas that are written out here, and no time against a limit."""

import lzma

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import Profile, custom_op, op
from helpers import build, model_of, parse

MICROSOFT = ', "com.microsoft" : 1'


def counts(model, **options):
    return {each.name: each.macs for each in gerewrite.profile(model, **{"runs": 0, **options}).nodes}


def test_minilm_has_the_multiply_adds_of_its_formula(minilm):
    batch, tokens, width, inner, layers = 2, 9, 384, 1536, 6
    per_token = 4 * width * width + 2 * width * inner + 2 * tokens * width
    found = gerewrite.profile(minilm, shapes={"input_ids": (batch, tokens)}, runs=0)
    assert found.macs == layers * batch * tokens * per_token
    blocks = {each["name"]: each["macs"] for each in found["blocks"]}
    assert blocks["/encoder/layer.3"] == batch * tokens * per_token
    assert found["uncounted"] == []


def test_resnet_50_has_the_multiply_adds_of_its_formula(shared, tmp_path):
    expected = 112 * 112 * 64 * 3 * 7 * 7 + 2048 * 1000
    channels, side = 64, 56
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            expected += side * side * channels * width
            if block == 0:
                side //= stride
                expected += side * side * channels * 4 * width
            expected += side * side * (9 * width * width + width * 4 * width)
            channels = 4 * width
    path = tmp_path / "resnet.onnx"
    path.write_bytes(lzma.decompress((shared / "corpus/graphs/resnet50_qdq.onnx.xz").read_bytes()))
    name = onnx.load(path, load_external_data=False).graph.input[0].name
    assert gerewrite.profile(path, shapes={name: (1, 3, 224, 224)}, runs=0).macs == expected == 4_089_184_256


def test_a_compiled_ge_graph_counts_as_it_did_before_compilation(real):
    before, after = (real / f"ge_proto_{name}.txt" for name in ("00008_after_infershape", "00035_GenerateTaskAfter"))
    found = gerewrite.profile(before, after)
    assert found.macs == found.before.macs > 0
    assert found.seconds is None
    assert {each.seconds for each in found.nodes} == {None}


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        ("float[2,1,3,4] a, float[5,4,6] b", "MatMul(a, b)", 2 * 5 * 3 * 4 * 6),
        ("float[4] a, float[4] b", "MatMul(a, b)", 4),
        ("float[4,3] a, float[5,4] b", "Gemm<transA=1, transB=1>(a, b)", 3 * 4 * 5),
        ("float[1,4,9,9] a, float[6,2,3,3] b", "Conv<group=2, strides=[2,2]>(a, b)", 6 * 4 * 4 * 2 * 9),
        ("float[1,4,5] a, float[4,3,2] b", "ConvTranspose<strides=[2]>(a, b)", 4 * 5 * 3 * 2),
        ("float[7,2,3] a, float[7,3,5] b", 'Einsum<equation="...ij,...jk->...ik">(a, b)', 7 * 2 * 3 * 5),
        ("float[2,3] a, float[3,5] b, float[5,7] c", 'Einsum<equation="ij,jk,kl">(a, b, c)', 2 * 3 * 5 + 2 * 5 * 7),
        ("float[2,3] a", 'Einsum<equation="ij->ji">(a)', 0),
        ("float[5,2,3] a, float[1,16,3] b, float[1,16,4] c", "LSTM<hidden_size=4>(a, b, c)", 5 * 2 * 16 * (3 + 4)),
        ("uint8[2,3] a, uint8[3,5] b", "MatMulInteger(a, b)", 2 * 3 * 5),
        ("uint8[1,2,4,4] a, uint8[3,2,1,1] b, float s, uint8 z", "QLinearConv(a, s, z, b, s, z, s, z)", 3 * 16 * 2),
        ("float[1,4,3,8] a, float[1,2,5,8] b", "Attention(a, b, b)", 2 * 4 * 3 * 5 * 8),
        ("float[3,2] a, float[3,5] b", "com.microsoft.FusedMatMul<transA=1>(a, b)", 2 * 3 * 5),
        ("float[1,3,8] a, float[1,5,8] b", "com.microsoft.MultiHeadAttention<num_heads=2>(a, b, b)", 2 * 3 * 5 * 8),
        (
            "float[1,3,8] a, float[8,24] b, float[24] c",
            "com.microsoft.Attention<num_heads=2>(a, b, c)",
            3 * 8 * 24 + 2 * 3 * 3 * 8,
        ),
        (
            "float[1,2,32] a, float[1,2,16] b, float[1,2,5,8] c, int32[1] d, int32 e",
            "com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(a, b, b, c, c, d, e)",
            2 * 2 * 7 * 32,
        ),
        (
            "float[3,32] a, uint8[5,1,16] b, float[5] c",
            "com.microsoft.MatMulNBits<K=32, N=5, bits=4, block_size=32>(a, b, c)",
            3 * 32 * 5,
        ),
        ("float[1,8,1] a", "DFT(a)", None),
        ("float[2] a", "com.microsoft.Unheard(a)", None),
    ],
)
def test_each_operator_counts_its_products(inputs, node, expected):
    model = parse(f"g ({inputs}) => (float y) {{ y = {node} }}", opset=23, ir=10, imports=MICROSOFT)
    model.graph.output[0].ClearField("type")
    assert counts(gerewrite.load(model)) == {"y": expected}


@pytest.mark.parametrize("dialect", ["onnx", "ge"])
def test_a_custom_operator_counts_its_body_in_either_dialect(dialect):
    @custom_op(domain="acme")
    def Twice(x, w):
        return op.Relu(x @ w) @ w

    model = build(dialect, lambda x, w: Twice(x, w) @ w, "float32[2,3]", "float32[3,3]")
    found = gerewrite.profile(model, runs=1)
    assert sorted(each.macs for each in found.nodes) == [18, 36]
    assert all((each.seconds is not None) == (dialect == "onnx") for each in found.nodes)


def test_a_function_is_counted_and_timed_at_each_call():
    model = model_of(
        """g (float[2,3] x, float[5,3] z, float[3,3] w) => (float[2,3] a, float[5,3] b) {
            a = my.F(x, w)
            b = my.F(z, w)
        }
        <domain: "my", opset_import: ["" : 17]> F (p, q) => (r) { s = MatMul(p, q) r = Relu(s) }""",
        imports=', "my" : 1',
    )
    found = gerewrite.profile(model, runs=1)
    assert {each.name: each.macs for each in found.nodes} == {"a": 18, "b": 45}
    assert None not in [each.seconds for each in found.nodes]
    assert [node.type for node in model.graph.get_all_nodes() if node.is_operator] == ["F", "F"]


def test_a_run_tells_the_trips_of_a_loop_and_the_branch_of_an_if():
    model = model_of("""g (float[2,3] x, float[3,3] w, int64 n, bool c) => (float[2,3] y, float[2,3] z) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[2,3] s) => (bool on, float[2,3] t) {
            on = Identity(go)
            t = MatMul(s, w)
        }>
        z = If(c) <
            then_branch = p () => (float[2,3] u) { u = MatMul(x, w) },
            else_branch = q () => (float[2,3] v) { v = MatMul(y, w) }
        >
    }""")
    sample = {"x": np.ones((2, 3)), "w": np.ones((3, 3)), "n": 5, "c": False}
    assert counts(model, samples=sample, runs=1) == {"y": 0, "z": 0, "on": 0, "t": 90, "u": 0, "v": 18}
    assert counts(model, samples=sample) == {"y": 0, "z": 0, "on": 0, "t": None, "u": None, "v": None}


def test_a_run_tells_the_sizes_that_depend_on_values():
    model = model_of("""g (float[4,3] x, bool[4] keep, float[3,5] w) => (float[?,5] y) {
        kept = Compress<axis=0>(x, keep)
        y = MatMul(kept, w)
    }""")
    sample = {"x": np.ones((4, 3)), "keep": np.array([True, False, True, True]), "w": np.ones((3, 5))}
    assert gerewrite.profile(model, samples=sample, runs=1).macs == 45
    unrun = gerewrite.profile(model, samples=sample, runs=0)
    assert unrun.macs is None
    assert "not counted: 1 node (MatMul): its sizes are not known" in str(unrun)


def test_an_operator_that_onnxruntime_expands_is_timed():
    model = model_of("g (float[64] x) => (float[64] y) { a = HardSwish(x) b = Relu(a) y = HardSwish(b) }")
    assert None not in [each.seconds for each in gerewrite.profile(model, runs=1).nodes]


def test_bytes_are_what_is_read_and_written():
    model = model_of("""g (float16[100,8] table, int64[3] ids) => (float16[3,8] rows, int64[2] shape) {
        rows = Gather(table, ids)
        shape = Shape(table)
    }""")
    found = {each.name: each.bytes for each in gerewrite.profile(model, runs=0).nodes}
    assert found == {"rows": 48 + 24 + 48, "shape": 16}


def test_the_command(cli):
    head = "g (float[N,8] x, float[8,8] w) => (float[N,8] y)"
    onnx.save(parse(f"{head} {{ t = MatMul(x, w) u = Relu(t) y = MatMul(u, w) }}"), "a.onnx")
    onnx.save(parse(f"{head} {{ y = MatMul(x, w) }}"), "b.onnx")
    data = cli("profile", "a.onnx", "--dim", "N=3", "--json").json
    assert (data["macs"], data["shapes"]["x"]) == (384, [3, 8])
    times = [each["seconds"] for each in data["nodes"]]
    assert times == sorted(times, reverse=True)
    assert {(each["name"], each["type"], each["macs"]) for each in data["nodes"]} == {
        ("t", "MatMul", 192),
        ("u", "Relu", 0),
        ("y", "MatMul", 192),
    }
    assert cli("profile", "a.onnx", "b.onnx", "--shape", "x=3,8", "--json").json["gain"]["macs"] == 192
    assert "the spread of the measurement" in cli("profile", "a.onnx", "b.onnx").out
    assert cli("profile", "a.onnx").out.startswith("on a random input (x=[1,8], w=[8,8])")
    assert "no input 'z'" in cli("profile", "a.onnx", "--shape", "z=3,8").err


@pytest.mark.parametrize(("after", "is_within"), [([0.8, 0.9, 1.1], True), ([0.5, 0.6, 0.7], False)])
def test_a_gain_counts_only_beyond_the_spread(after, is_within):
    found = Profile([], "a sample", {}, after, before=Profile([], "a sample", {}, [0.9, 1.0, 1.2]))
    assert found["gain"]["within_spread"] is is_within
    assert ("no difference is shown" in str(found)) is is_within


def test_a_size_that_only_the_second_model_fixes_holds_for_both():
    a, b = (model_of(f"g (float[{size},3] x) => (float[{size},3] y) {{ y = Relu(x) }}") for size in ("N", 5))
    assert gerewrite.profile(a, b, runs=0).shapes == {"x": (5, 3)}


def test_work_on_constants_is_pointed_out():
    body = "t = Transpose(w) n = Neg(t) y = MatMul(x, n)"
    fixed = parse(f"g (float[2,2] x) => (float[2,2] y) <float[2,2] w = {{1, 2, 3, 4}}> {{ {body} }}")
    fed = parse(f"g (float[2,2] x) => (float[2,2] y) {{ w = Relu(x) {body} }}")
    found = gerewrite.profile(gerewrite.load(fixed), gerewrite.load(fed), runs=1)
    (note,) = (line for line in str(found).splitlines() if "work on constants" in line)
    assert " in A " in note
    assert note.endswith("2 nodes (Neg, Transpose)")
