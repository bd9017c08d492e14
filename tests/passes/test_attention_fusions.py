"""The transformer fusions, with onnxruntime as the judge."""

import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from attention_graphs import LEAST, attention

import gerewrite
from gerewrite import op
from gerewrite.ir.dims import substitute
from gerewrite.testing.graph_sources import model_of
from helpers import build, ops, run

WAYS = {"opset 23": {"opset": 23}, "onnxruntime": {"target": "onnxruntime"}}
FUSED = {"opset 23": "Attention", "onnxruntime": "MultiHeadAttention"}
VARIANTS = {
    "plain": {"scale": None},
    "scaled queries": {"scale": "queries", "fill": -1e4, "rows": 1},
    "least float": {"fill": LEAST},
    "least float, guarded": {"fill": LEAST, "guard": True, "scale": "both", "stacked": True},
    "-inf": {"fill": -np.inf},
    "-inf, guarded": {"fill": -np.inf, "guard": True},
    "filled by a Where": {"fill": LEAST, "mask": "where"},
    "filled with -1e9": {"fill": -1e9, "mask": "where"},
    "a window after a padding": {"fill": LEAST, "rows": 1, "window": True},
    "position bias": {"bias": True, "fill": LEAST, "scale": None},
    "cross": {"cross": True, "fill": LEAST, "rows": 1},
    "grouped, with a cache": {"shared": 2, "cache": True, "fill": LEAST, "rotary": "halves"},
    "one shared head": {"shared": 1, "cache": True, "fill": -np.inf, "guard": True, "rotary": "pairs"},
    "packed": {"packed": "by part", "cache": True},
    "packed by head": {"packed": "by head", "rotary": "part"},
}
SIZES = [{"B": 2, "S": 3, "P": 0, "M": 5}, {"B": 1, "S": 1, "P": 6, "M": 1}, {"B": 3, "S": 4, "P": 2, "M": 2}]


def optimized(model, assume="usual", **keywords):
    report = gerewrite.optimize(model, assume=assume, **keywords)
    assert sum(entry.unverified + entry.undone for entry in report.passes) == 0
    return report


def inputs_of(model, sizes):
    """The last query of the batch sees no key at all."""
    rng = np.random.default_rng(0)
    feeds = {each.name: rng.normal(size=[substitute(dim, sizes) for dim in each.shape]) for each in model.graph.inputs}
    feeds = {name: array > -0.5 if name == "keep" else array.astype("f") for name, array in feeds.items()}
    if "keep" in feeds and sizes["B"] > 1:
        feeds["keep"][-1, :, -1] = False
    return feeds


def assert_same_results(before, after, tolerance=1e-5):
    for sizes in SIZES:
        feeds = inputs_of(before, sizes)
        for actual, expected in zip(run(after, **feeds), run(before, **feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=tolerance, strict=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_is_fused_and_keeps_its_results(variant, way):
    before = model_of(attention(**VARIANTS[variant]), "onnx", 18)
    after = before.copy()
    optimized(after, **WAYS[way])
    left = Counter(ops(after))
    assert (left[FUSED[way]], left["Softmax"], left["Neg"]) == (1, 0, 0)
    assert left["RotaryEmbedding"] == (2 if "rotary" in VARIANTS[variant] else 0)
    if way == "opset 23" and variant != "cross":
        assert not left["Transpose"]
    onnx.checker.check_model(after.to_onnx(), full_check=True)
    # A hidden row's scores are rounded to the precision of -1e4.
    assert_same_results(before, after, 2e-3 if VARIANTS[variant].get("fill") == -1e4 else 1e-5)


def test_a_cap_on_the_scores_is_fused_only_for_other_backends():
    before = model_of(attention(cap=3.0, fill=LEAST), "onnx", 23)
    for target in ("onnx", "onnxruntime", "onnxruntime-cpu"):
        assert "times as long" in str(gerewrite.explain(before, "fuse_attention", target=target, assume="usual"))
    after = before.copy()
    optimized(after, target=gerewrite.Target("backend"))
    assert after.graph.find("Attention")[0].attrs["softcap"] == 3
    assert_same_results(before, after)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("variant", [{"axis": 2}, {"scale": "negative"}, {"fill": -30, "mask": "where"}], ids=str)
def test_what_only_looks_like_attention_stays(variant, way):
    before = model_of(attention(**variant), "onnx", 18)
    after = before.copy()
    gerewrite.optimize(after, verify=False, assume="usual", **WAYS[way])
    assert "Softmax" in ops(after)
    assert_same_results(before, after)


def test_values_of_another_width_are_fused_for_onnxruntime():
    def block(q, k, v):
        return op.Softmax(q @ op.Transpose(k, perm=[0, 1, 3, 2]), axis=-1) @ v

    before = build("onnx", block, "float32[B,2,S,4]", "float32[B,2,M,4]", "float32[B,2,M,6]")
    after = before.copy()
    assert optimized(after, target="onnxruntime").ops_after["MultiHeadAttention"] == 1
    assert_same_results(before, after)


@pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
@pytest.mark.parametrize(
    ("variant", "assume", "lacking"),
    [
        ({}, ["matching", "finite"], "'B>=1' --assume 'S>=1'"),
        ({"fill": LEAST}, ["nonempty", "finite"], "may differ"),
        ({"fill": LEAST, "mask": "where"}, ["nonempty", "matching"], "finite"),
        ({"fill": -np.inf, "guard": True}, ["nonempty", "matching"], "finite"),
    ],
)
def test_a_block_waits_for_what_it_needs(variant, assume, lacking):
    model = model_of(attention(**variant), "onnx", 23)
    report = gerewrite.optimize(model, assume=assume, verify=False)
    assert ("Softmax" in ops(model), report.waiting[0].assume, report.waiting[0].passes["fuse_attention"]) == (
        True,
        ["usual"],
        1,
    )
    explanation = gerewrite.explain(model, "fuse_attention", assume=assume)
    assert "1 of fuse_attention) waits for --assume usual" in str(explanation)
    assert lacking in str(explanation)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fill", [None, LEAST])
def test_an_empty_context_still_gives_zeros(way, fill):
    before = model_of(attention(cross=True, fill=fill), "onnx", 18)
    after = before.copy()
    assert optimized(after, **WAYS[way]).ops_after[FUSED[way]] == 1
    feeds = inputs_of(before, {"B": 1, "S": 3, "M": 0})
    np.testing.assert_array_equal(run(after, **feeds)[0], np.zeros((1, 3, 16), "f"), strict=True)


def test_a_classifier_is_fused_although_it_may_have_no_tokens():
    before = model_of(lambda b: op.ReduceSum(attention(fill=LEAST, rows=1)(b), axes=[1]), "onnx", 23)
    after = before.copy()
    assert optimized(after).ops_after["Attention"] == 1
    assert_same_results(before, after, 1e-4)
    feeds = inputs_of(before, {"B": 1, "S": 0})
    np.testing.assert_array_equal(run(after, **feeds)[0], np.zeros((1, 1, 16), "f"), strict=True)


@pytest.mark.parametrize("fill", [-65504, -1e4])
@pytest.mark.parametrize("guard", [False, True])
def test_a_hidden_row_of_float16_keeps_its_result(fill, guard):
    def block(q, k, keep):
        scores = q @ op.Transpose(k, perm=[0, 1, 3, 2]) + op.Where(keep, np.float16(0), np.float16(fill))
        shares = op.Softmax(scores, axis=-1)
        return (op.Where(op.IsNaN(shares), 0.0, shares) if guard else shares) @ k

    before = build("onnx", block, "float16[1,2,4,8]", "float16[1,2,4,8]", "bool[1,1,4,4]")
    q, k = np.random.default_rng(0).normal(size=(2, 1, 2, 4, 8)).astype("float16")
    feeds = {"x0": q, "x1": k, "x2": np.tri(4, k=-1, dtype=bool)[None, None]}
    after = before.copy()
    assert optimized(after, opset=23, samples=[feeds]).ops_after["Attention"] == 1
    np.testing.assert_allclose(run(after, **feeds)[0], run(before, **feeds)[0], atol=0.03)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_hidden_row_of_float16_keeps_its_result_in_a_default_session(target):
    def block(q, k, keep):
        scores = q @ op.Transpose(k, perm=[0, 1, 3, 2]) + op.Where(keep, np.float16(0), np.float16(-65504))
        return op.Softmax(scores, axis=-1) @ k

    before = build("onnx", block, "float16[1,2,4,8]", "float16[1,2,4,8]", "bool[1,1,4,4]", opset=23)
    q, k = np.random.default_rng(0).normal(size=(2, 1, 2, 4, 8)).astype("float16")
    feeds = {"x0": q, "x1": k, "x2": np.tri(4, k=-1, dtype=bool)[None, None]}
    after = before.copy()
    assert "Softmax" not in optimized(after, target=target).ops_after
    expected, actual = (
        onnxruntime.InferenceSession(model.to_onnx().SerializeToString()).run(None, feeds) for model in (before, after)
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=0.03)


@pytest.mark.parametrize("bias_shape", ["8,5,5", "1,5,5", "5"])
def test_scores_with_the_heads_in_the_batch_are_fused(bias_shape):
    """As DeBERTa has them."""

    def block(q, k, v, bias, keep):
        scores = op.Reshape(q @ (op.Transpose(k, perm=[0, 2, 1]) / 3) + bias, [-1, 4, 5, 5])
        return op.Softmax(op.Where(keep, scores, LEAST), axis=-1) @ v

    types = "float32[8,5,6]", "float32[8,5,6]", "float32[2,4,5,6]", f"float32[{bias_shape}]", "bool[2,1,5,5]"
    before = build("onnx", block, *types, opset=23)
    rng = np.random.default_rng(0)
    feeds = {each.name: rng.normal(size=each.shape).astype("f") for each in before.graph.inputs}
    feeds["x4"] = np.tri(5, k=-1, dtype=bool) & (feeds["x4"] > -1)
    # A NaN in a key that no query sees would come through a fused operator.
    assert gerewrite.optimize(before.copy(), verify=False).waiting[0].passes["fuse_attention"] == 1
    after = before.copy()
    assert optimized(after, assume="finite").ops_after["Attention"] == 1
    np.testing.assert_allclose(run(after, **feeds)[0], run(before, **feeds)[0], atol=1e-5)


@pytest.mark.parametrize("shared", [None, 2])
def test_onnxruntime_gets_only_what_its_cuda_kernel_takes(shared):
    """These are the conditions of its source, applied to the operands that a run on the CPU gives the node."""
    variant = {"cache": True, "fill": LEAST, **({"shared": shared} if shared else {})}
    before = model_of(attention(**variant), "onnx", 18)
    after = before.copy()
    gerewrite.optimize(after, target="onnxruntime", assume="usual", verify=False)
    probe = after.to_onnx()
    (node,) = (node for node in probe.graph.node if node.op_type == "MultiHeadAttention")
    assert len(node.input) == 6, "a cache would get a key for each query"
    probe.graph.output.add(name=node.input[5])
    for tokens, cached in ((1, 4), (4, 3), (8, 0), (8, 5), (16, 8)):
        feeds = inputs_of(before, {"B": 2, "S": tokens, "P": cached})
        *results, bias = run(probe, **feeds)
        queries, keys = bias.shape[2:]
        assert queries % 8 != 0 or keys % 8 == 0
        assert np.isfinite(bias * np.float32(np.log2(np.e))).all()
        for actual, expected in zip(results, run(before, **feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_the_cpu_also_gets_its_cache_appended_by_the_kernel():
    before = model_of(attention(**VARIANTS["grouped, with a cache"]), "onnx", 18)
    after = before.copy()
    optimized(after, target="onnxruntime-cpu")
    assert len(after.graph.find("MultiHeadAttention")[0].outputs) == 3
    assert_same_results(before, after)


def test_a_factor_on_packed_operands_is_no_scale():
    def block(packed):
        return op.onnx.domain("com.microsoft").MultiHeadAttention(packed * 0.5, num_heads=2, scale=0.25, outputs=1)

    model = build("onnx", block, "float32[1,4,2,3,8]")
    assert gerewrite.optimize(model, verify=False).ops_after == {"Mul": 1, "MultiHeadAttention": 1}


def test_nothing_is_fused_unasked():
    model = model_of(attention(rotary="halves"), "onnx", 18)
    gerewrite.optimize(model, verify=False)
    assert {node.domain for node in model.graph.get_all_nodes()} == {""}
    assert "Softmax" in ops(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way", "most"),
    [
        ("smollm2_ts", "onnxruntime", 115),
        ("smollm2_dynamo", "opset 23", 75),
        ("smollm2_q4", "opset 23", 70),
        ("dinov2_ts", "onnxruntime", 65),
    ],
)
def test_real_exports(name, way, most, shared, tmp_path):
    corpus, source, result = shared / "corpus", tmp_path / "in.onnx", tmp_path / "out.onnx"
    subprocess.run(
        [sys.executable, "-B", corpus / "fill.py", corpus / f"graphs/two_layers_{name}.onnx.xz", source], check=True
    )
    model = gerewrite.load(source)
    left = optimized(model, **WAYS[way]).ops_after
    model.save(result)
    assert (left[FUSED[way]], left.get("Softmax")) == (2, None)
    assert sum(left.values()) <= most

    feeds = runpy.run_path(str(corpus / "feeds.py"))["feeds"]
    before, after = (onnxruntime.InferenceSession(path) for path in (source, result))
    for inputs in feeds(before).values():
        for actual, expected in zip(after.run(None, inputs), before.run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
