"""The operators that only GE's importer accepts in an ONNX model."""

import numpy as np
import pytest

import gerewrite
from gerewrite import GerewriteWarning, Graph, Model, op, rule
from gerewrite.dialects.onnx.ascend_opsets import OPSETS
from gerewrite.dialects.onnx.ascend_types import ROWS
from gerewrite.errors import EvaluationError, SpellingError
from helpers import build, model_of, ops

RNG = np.random.default_rng(0)
X, GAMMA = RNG.normal(size=(2, 8)).astype("f"), RNG.normal(size=8).astype("f")
NORMED = X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6) * GAMMA


def network(body, opset=17):
    text = f"g (float[N,8] x, float[8] gamma) => (float[N,?] y) {{ {body} }}"
    return model_of(text, opset=opset, imports=', "npu" : 1')


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("body", "in_ge", "expected"),
    [
        ("y, r = NPURmsNorm(x, gamma)", "RmsNorm", NORMED),
        ("y = npu.NPURmsNorm<epsilon=1e-6>(x, gamma)", "RmsNorm", NORMED),
        ("n, r, y = NPUAddRmsNorm(x, x, gamma)", "AddRmsNorm", 2 * X),
        ("y = NPUFastGelu(x)", "FastGelu", X / (1 + np.exp(-1.702 * X))),
        ("q = AscendQuant<scale=9.0, offset=1.0>(x) y = Cast<to=1>(q)", "AscendQuant", np.rint(X * 9 + 1)),
        ("t = Transpose(x) y = BatchMatMul(x, t)", "BatchMatMul", X @ X.T),
    ],
)
def test_they_are_read_run_and_converted(opset, body, in_ge, expected):
    model = network(body, min(opset, 16) if in_ge == "BatchMatMul" else opset)
    assert gerewrite.check(model) == []
    assert model.graph.outputs[0].rank == 2
    converted = gerewrite.convert(model, "ge")
    assert in_ge in ops(converted)
    for each in (model, converted):
        np.testing.assert_allclose(gerewrite.evaluate(each, {"x": X, "gamma": GAMMA})[0], expected, atol=1e-5)


def test_each_can_be_built_and_saved(tmp_path):
    for (domain, type), opsets in OPSETS.items():
        row, operator = ROWS[type], getattr(op.onnx.domain(domain) if domain else op.onnx, type)
        graph = Graph("g", opset=13 if domain else opsets[-1])
        operands = [graph.add_input("x", "float32")] * (row.inputs[0] if row.inputs else 1)
        graph.set_outputs([operator(*operands, outputs=1, **{name: row.attrs[name] for name in row.required})])
        Model(graph).save(tmp_path / "m.onnx")
        loaded = gerewrite.load(tmp_path / "m.onnx")
        assert ops(loaded) == [type]
        assert gerewrite.check(loaded) == []


def test_the_importer_registers_a_type_in_some_domains_and_at_some_opsets():
    assert gerewrite.importer_opsets("BatchMultiClassNMS") == tuple(range(8, 17))
    assert gerewrite.importer_opsets("NPUPromptFlashAttention", "ai.onnx") == (11, 12, 13, 14, 15, 16, 19)
    assert gerewrite.importer_opsets("NPUGeluV2", "npu") == (1,)
    assert gerewrite.importer_opsets("NPUGeluV2") is None
    assert gerewrite.importer_opsets("Relu") is None


@pytest.mark.parametrize(
    ("body", "opset", "fault"),
    [
        ("y = NPUFastGelu(x)", 19, "opsets 11 to 18"),
        ("y = GridSampleV2(x, x)", 13, "opsets 11, 16, 17, 18"),
        ('y = npu.NPUPromptFlashAttention<input_layout="BSH", num_heads=1>(x, x, x, x)', 17, "3 or 5"),
        ("y = NPURmsNorm(x)", 17, "required"),
        ("y = NPUFastGelu(x, x)", 17, "at most 1"),
        ('y = NPURmsNorm<epsilon="small">(x, gamma)', 17, "must be float"),
        ("y = NPUFastGeluu(x)", 17, "no operator"),
    ],
)
def test_faults(body, opset, fault):
    assert fault in " ".join(each.message for each in gerewrite.check(network(body, opset)))


def test_one_is_not_built_at_an_opset_that_the_importer_refuses():
    with pytest.raises(SpellingError, match="opsets 11 to 18"):
        build("onnx", op.onnx.NPUFastGelu, "float32[2]", opset=21)


@pytest.mark.parametrize("body", ["y = NPUFastGelu<alpha=2.0>(x)", "y = NPUGroupNormSilu(x, gamma, gamma)"])
def test_what_is_not_understood_is_valid_but_opaque(body):
    model = network(body)
    assert gerewrite.check(model) == []
    with pytest.raises(EvaluationError):
        gerewrite.evaluate(model, {"x": X, "gamma": GAMMA})
    with pytest.raises(gerewrite.GerewriteError, match="no known mapping"):
        gerewrite.convert(model, "ge")


def test_an_attribute_that_the_importer_ignores_is_warned_of():
    with pytest.warns(GerewriteWarning, match="ignores epsilon=1e-05"):
        gerewrite.convert(network("y = NPURmsNorm<epsilon=1e-5>(x, gamma)"), "ge")


@pytest.mark.parametrize("factor", [1.702, 1.6])
def test_a_rewrite_into_one_is_checked(factor):
    @rule(lambda x: x * op.Sigmoid(x * factor))
    def fuse(x):
        return op.onnx.NPUFastGelu(x)

    model = build("onnx", lambda x: x * op.Sigmoid(x * factor), "float32[N,8]", opset=17)
    if factor == 1.702:
        report = gerewrite.apply(model, fuse, require_verified=True)
        assert (report.passes[0].verified, report.model_check.verdict) == (1, "equal")
    else:
        with pytest.raises(gerewrite.GerewriteError, match="values"):
            gerewrite.apply(model, fuse)
