"""Rules on real models."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import gerewrite
from effort import effort
from gerewrite import custom_op, op, require, rule
from helpers import ROOT, ops, run, tokens


def test_minilm_matmul_add_matches_everywhere_and_knows_ranks(minilm):
    ranks = []
    (entry,) = gerewrite.apply(
        gerewrite.load(minilm), rule(lambda x, w, b: op.MatMul(x, w) + b)(lambda x: ranks.append(x.rank))
    ).passes
    assert (entry.matched, ranks) == (36, [3] * 36)


def test_minilm_fused_into_custom_operators(cli, minilm):
    names = ["fuse_attention", "fuse_normalize", "fuse_erf_gelu"]
    command = "apply", minilm, "--plugin", ROOT / "examples/fuse_transformer.py", "--pass", *names, "-o", "f.onnx"
    assert "6 rewrites (6 of fuse_attention) wait for --assume usual" in cli(*command, "--no-verify").out
    outcome = cli(*command, "--assume", "usual", "--json")
    assert [(entry["applied"], entry["verified"]) for entry in outcome.json["passes"]] == [(6, 6), (13, 13), (6, 6)]
    onnx.checker.check_model("f.onnx", full_check=True)
    assert [function.name for function in onnx.load("f.onnx").functions] == ["Normalize", "Attention", "ErfGelu"]
    assert gerewrite.load("f.onnx").graph.prune() == 0
    for batch, length in ((1, 1), (3, 40)):
        np.testing.assert_allclose(
            run("f.onnx", **tokens(batch, length)), run(minilm, **tokens(batch, length)), atol=2e-5
        )
    assert cli("diff", minilm, "f.onnx", "--values", "--assume", "usual").out == "equal on the samples\n"


def test_minilm_with_a_wrong_epsilon_is_refused(cli, minilm, tmp_path):
    source = (ROOT / "examples/fuse_transformer.py").read_text()
    (tmp_path / "p.py").write_text(source.replace("epsilon.const.item()", "1e-5"))
    outcome = cli(
        "apply", minilm, "--plugin", "p.py", "--pass", "fuse_normalize", "-o", "f.onnx", "--on-error", "skip", "--json"
    )
    assert [(entry["applied"], entry["undone"]) for entry in outcome.json["passes"]] == [(0, 13)]


@rule(
    lambda x, w, scale, shift, mean, var, eps, b=None, **attrs: op.BatchNormalization(
        op.Conv(x, w, b, **attrs), scale, shift, mean, var, epsilon=eps
    )
)
def fold_batch_norm(x, w, b, scale, shift, mean, var, eps, **attrs):
    require(all(each.is_const for each in (w, scale, shift, mean, var, b or w)))
    factor = scale.const / np.sqrt(var.const + eps)
    return op.Conv(
        x, w.const * factor[:, None, None, None], ((b.const if b else 0) - mean.const) * factor + shift.const, **attrs
    )


@pytest.mark.slow
def test_conv_batch_norm_on_resnet50():
    proto = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx")
    # The time follows the size of the image. The last pool takes in all that is left of it, a 32nd of each side.
    side = effort(64, long=224)
    (image,) = (info for info in proto.graph.input if info.name == "gpu_0/data_0")
    for dim in image.type.tensor_type.shape.dim[2:]:
        dim.dim_value = side
    (pool,) = (node for node in proto.graph.node if node.op_type == "AveragePool")
    next(each for each in pool.attribute if each.name == "kernel_shape").ints[:] = [side // 32] * 2
    model, rng = gerewrite.load(proto), np.random.default_rng(0)
    graph = model.graph
    for node in graph.find(op.ConstantOfShape):
        shape = node.outputs[0].shape
        weights = (
            rng.uniform(0.5, 1, shape) if len(shape) == 1 else rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        )
        graph.replace_uses(node.outputs[0], graph.add_const(weights.astype("f")))
    graph.prune()
    (entry,) = gerewrite.apply(model, fold_batch_norm).passes
    assert (entry.applied, entry.verified) == (53, 53)
    onnx.checker.check_model(model.to_onnx(), full_check=True)


@custom_op(domain="acme")
def ConvLeakyRelu(x, w, b=None, *, alpha, **attrs):
    return op.LeakyRelu(op.Conv(x, w, b, **attrs), alpha=alpha)


@rule(lambda x, w, a, b=None, **attrs: op.LeakyRelu(op.Conv(x, w, b, **attrs), alpha=a))
def fuse_conv_leaky_relu(x, w, b, a, attrs):
    return ConvLeakyRelu(x, w, b, alpha=a, **attrs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ge_proto_00008_after_infershape.txt", "ge_proto_00001_BeforeSummaryHandle.txt"])
def test_conv_leaky_relu_on_a_dump_without_weights(real, tmp_path, name):
    model = gerewrite.load(real / name)
    (entry,) = gerewrite.apply(model, fuse_conv_leaky_relu).passes
    assert (entry.applied, entry.verified) == (24, 24)
    model.save(tmp_path / "m.air")
    again = gerewrite.load(tmp_path / "m.air")
    assert (ops(again).count("ConvLeakyRelu"), gerewrite.check(again)) == (24, [])
    assert again.graph.find(ConvLeakyRelu)[0].get_output_desc(0).format == "NCHW"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "piper"])
def test_every_inferred_shape_is_what_the_model_computes(name, request):
    graph = gerewrite.load(request.getfixturevalue(name)).graph
    inputs = (
        tokens() if name == "minilm" else {"input": [[1, 5, 9, 20, 3, 2, 7]], "input_lengths": [7], "scales": [0, 1, 0]}
    )
    values = [value for node in graph.get_direct_nodes() for value in node.outputs if not value.is_const]
    sizes = {}
    for value, array in zip(values, gerewrite.evaluate(values, inputs), strict=True):
        assert value.dtype == array.dtype, value.name
        for dim, size in zip(
            (*value.shape, *(value.elements or ())),
            (*array.shape, *array.ravel()[: len(value.elements or ())]),
            strict=True,
        ):
            assert dim is None or size == (sizes.setdefault(dim, size) if isinstance(dim, str) else dim), value.name
