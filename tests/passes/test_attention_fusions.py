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


def test_a_cap_on_the_scores_needs_the_standard_operator():
    before = model_of(attention(cap=3.0, fill=LEAST), "onnx", 18)
    assert "say --opset 23" in str(gerewrite.explain(before, "fuse_attention", target="onnxruntime", assume="usual"))
    after = before.copy()
    optimized(after, opset=23, target="onnxruntime")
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
        ("smollm2_ts", "onnxruntime", 100),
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
