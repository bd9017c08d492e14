"""Without onnxruntime's operators, a model runs in another runtime: OpenCV's dnn."""

import runpy
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import gerewrite
from gerewrite import op
from helpers import build, run, tokens
from lowered import microsoft, random_feeds, weights

pytestmark = pytest.mark.slow


def assert_runs_in_opencv(fused, cases, folder, *expected_types, **options):
    before = fused.to_onnx()
    assert {node.op_type for node in before.graph.node if node.domain} >= set(expected_types)
    report = gerewrite.optimize(fused, without=["com.microsoft"], on_error="stop", **options)
    assert report.model_check.verdict == ("equal" if options.get("verify", True) else "not run")
    fused.save(folder / "plain.onnx")
    plain = onnx.load(folder / "plain.onnx")
    onnx.checker.check_model(plain)
    assert not any(node.domain for node in plain.graph.node)
    cv2.setNumThreads(1)
    for feeds in cases:
        net = cv2.dnn.readNetFromONNX(str(folder / "plain.onnx"))
        for name, array in feeds.items():
            net.setInput(array, name)
        results = net.forward([output.name for output in plain.graph.output])
        for actual, expected in zip(results, run(before, **feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def padded():
    feeds = tokens()
    feeds["attention_mask"][1, 5:] = 0
    return feeds


def test_minilm_as_we_fuse_it_at_fixed_sizes(minilm, tmp_path):
    model = gerewrite.load(minilm)
    shapes = {name: array.shape for name, array in padded().items()}
    gerewrite.optimize(model, target="onnxruntime", assume="usual", shapes=shapes, verify=False)
    types = "MultiHeadAttention", "SkipLayerNormalization", "BiasGelu"
    assert_runs_in_opencv(model, [padded()], tmp_path, *types, verify=False)


def test_minilm_as_onnxruntime_fuses_it(minilm, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(minilm), model_type="bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(tmp_path / "fused.onnx"))
    types = "EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"
    model = gerewrite.load(tmp_path / "fused.onnx")
    assert_runs_in_opencv(model, [padded(), tokens(1, 4)], tmp_path, *types, verify=False)


@pytest.mark.parametrize(("name", "type"), [("ts", "MultiHeadAttention"), ("q4", "MatMulNBits")])
def test_a_decoder(shared, tmp_path, name, type):
    corpus, source = shared / "corpus", tmp_path / "decoder.onnx"
    graph = corpus / f"graphs/two_layers_smollm2_{name}.onnx.xz"
    subprocess.run([sys.executable, "-B", corpus / "fill.py", graph, source], check=True)
    cases = runpy.run_path(str(corpus / "feeds.py"))["feeds"](onnxruntime.InferenceSession(source))
    model = gerewrite.load(source)
    gerewrite.optimize(model, target="onnxruntime", assume="usual", verify=False)
    assert_runs_in_opencv(model, [cases["first_step_padded"], cases["chunk"]], tmp_path, type, verify=False)


@pytest.mark.parametrize("sizes", [("B", "S", "P", "T"), (2, 1, 3, 4)])
def test_grouped_queries_as_the_builder_of_onnxruntime_writes_them(tmp_path, sizes):
    def layer(qkv, past_key, past_value, mask):
        last_places = op.Cast(op.ReduceSum(mask, axes=[1]) - 1, to=np.int32)
        total = op.Cast(op.Gather(op.Shape(mask), 1), to=np.int32)
        operands = qkv, None, None, past_key, past_value, last_places, total, weights(16, 8), weights(16, 8)
        return microsoft.GroupQueryAttention(*operands, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3)

    types = "float32[{0},{1},128] float32[{0},2,{2},16] float32[{0},2,{2},16] int64[{0},{3}]".format(*sizes)
    model = build("onnx", layer, *types.split(), opset=17)
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    cases = [random_feeds(model, S=1, P=3, T=4) | {"x3": mask}]
    if "S" in sizes:
        cases.append(random_feeds(model, S=4, P=0, T=4) | {"x3": mask})
    assert_runs_in_opencv(model, cases, tmp_path, "GroupQueryAttention")
