"""`--target ascend`, from an ONNX model through a GE file. The judge is onnxruntime, on the original."""

import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from attention_graphs import LEAST, attention
from pass_graphs import w, x
from test_attention_fusions import SIZES, VARIANTS, inputs_of
from torchair_graphs import Layer

import gerewrite
from gerewrite import op
from gerewrite.testing.graph_sources import model_of
from helpers import ops, run

pytestmark = pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
ATTENTION = "FusedInferAttentionScore"


@pytest.fixture(autouse=True)
def heads_that_the_kernels_take(monkeypatch):
    monkeypatch.setattr("attention_graphs.WIDTH", 16)


def fused(model, folder, chip=None):
    gerewrite.convert(model, "ge").save(folder / "m.air")
    in_ge = gerewrite.load(folder / "m.air")
    report = gerewrite.optimize(in_ge, target="ascend", assume="usual", soc_version=chip)
    assert sum(entry.undone for entry in report.passes) == 0
    in_ge.save(folder / "fused.air")
    return gerewrite.load(folder / "fused.air")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_is_fused_and_keeps_its_results(variant, tmp_path):
    settings = VARIANTS[variant]
    before = model_of(attention(**settings), "onnx", 18)
    # Only this chip turns pairs by a table for each item of the batch.
    after = fused(before, tmp_path, "Ascend950PR_9599" if settings.get("rotary") == "pairs" else None)
    left = Counter(ops(after))
    assert (left[ATTENTION], left["SoftmaxV2"], left["Neg"]) == (1, 0, 0)
    assert left["RotaryMul"] + left["RotaryPositionEmbedding"] == (2 if "rotary" in settings else 0)
    (node,) = after.graph.find(ATTENTION)
    assert node.attrs["num_key_value_heads"] == settings.get("shared", 4)
    is_added = "bias" in settings or settings.get("fill") == -1e4
    assert [each is not None for each in node.inputs[3:5]] == [is_added, "fill" in settings and not is_added]
    for sizes in SIZES:
        feeds = inputs_of(before, sizes)
        for actual, expected in zip(gerewrite.evaluate(after, feeds), run(before, **feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-3 if settings.get("fill") == -1e4 else 1e-5)


@pytest.mark.parametrize("variant", [{"cap": 3.0, "fill": LEAST}, {"axis": 2}], ids=str)
def test_what_the_operator_cannot_do_stays(variant, tmp_path):
    assert "SoftmaxV2" in ops(fused(model_of(attention(**variant), "onnx", 18), tmp_path))


def gated(gate, linear):
    return linear * (op.Sigmoid(gate) * gate)


@pytest.mark.parametrize(
    ("graph", "left"),
    [
        (lambda b: gated(x(b) @ w(4, 2), x(b) @ -w(4, 2)), "BatchMatMulV2 SwiGlu"),
        (lambda b: gated(*op.Split(x(b), split=[2, 2], axis=-1)), "SwiGlu"),
        (lambda b: gated(*op.Split(x(b), split=[2, 2], axis=-1)[::-1]), "SplitV ConcatD SwiGlu"),
    ],
)
def test_swiglu_needs_no_concat_where_its_halves_come_together(graph, left, tmp_path):
    assert ops(fused(model_of(graph, "onnx", 18), tmp_path)) == left.split()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mlp", {"MatMulV2": 2, "Mul": 0}),
        ("cnn", {"Conv2D": 1, "BNInfer": 0}),
        pytest.param(
            "llama",
            {"RmsNorm": 1, "AddRmsNorm": 4, "RotaryMul": 4, "SwiGlu": 2, ATTENTION: 2, "BroadcastTo": 0},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_graph_from_torchair_gives_what_pytorch_does(name, expected, shared):
    model, arrays = (
        gerewrite.load(shared / f"corpus/torchair/{name}.air"),
        np.load(shared / f"corpus/torchair/{name}.npz"),
    )
    feeds = {each.name: arrays[f"arr_{index}"] for index, each in enumerate(model.graph.inputs)}
    # TorchAir writes PyTorch's exact GELU as GE's, which is by Tanh.
    tolerance = 1e-4 if name == "mlp" else 1e-6
    np.testing.assert_allclose(gerewrite.evaluate(model, feeds)[0], arrays["y"], atol=tolerance)
    gerewrite.optimize(model, target="ascend")
    assert {type: ops(model).count(type) for type in expected} == expected
    np.testing.assert_allclose(gerewrite.evaluate(model, feeds)[0], arrays["y"], atol=tolerance)


@pytest.mark.parametrize(
    "settings",
    [{"batch": 1}, {"tokens": 1, "past": 5}, {"batch": "B", "tokens": "S"}, {"dtype": "bfloat16", "qwen": True}],
    ids=str,
)
def test_torchairs_spelling_is_fused_at_other_sizes_and_dtypes(settings):
    model = Layer(**settings).model
    gerewrite.optimize(model, target="ascend", assume="usual", verify=False)
    left = Counter(ops(model))
    assert [left[type] for type in (ATTENTION, "RotaryMul", "SwiGlu", "AddRmsNorm")] == [1, 2, 1, 1]
    assert not left.keys() & {"Rsqrt", "Cast", "BroadcastTo"}


def test_nothing_is_fused_unasked():
    model = model_of(attention(rotary="halves"), "ge")
    gerewrite.optimize(model, verify=False)
    assert {"SoftmaxV2", "Neg"} <= set(ops(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2_ts", {"RmsNorm": 1, "AddRmsNorm": 4, "SwiGlu": 2, "RotaryMul": 4, ATTENTION: 2, "Expand": 0}),
        ("dinov2_ts", {"Resize": 1, ATTENTION: 2}),
    ],
)
def test_real_exports(name, expected, shared, tmp_path):
    corpus, source = shared / "corpus", tmp_path / "in.onnx"
    subprocess.run(
        [sys.executable, "-B", corpus / "fill.py", corpus / f"graphs/two_layers_{name}.onnx.xz", source], check=True
    )
    after = fused(gerewrite.load(source), tmp_path)
    left = Counter(ops(after))
    assert {type: left[type] for type in expected} == expected
    before = onnxruntime.InferenceSession(source)
    for inputs in runpy.run_path(str(corpus / "feeds.py"))["feeds"](before).values():
        for actual, right in zip(gerewrite.evaluate(after, inputs), before.run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, right, atol=1e-4 * abs(right).max())
