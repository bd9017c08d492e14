"""The Python functions behind the commands."""

import json
import warnings

import numpy as np
import pytest

import gerewrite
from gerewrite import Graph, Model, hookimpl, op, rule
from helpers import ROOT, snapshot


@pytest.fixture
def model():
    """A model that the test must leave as it is."""
    model = gerewrite.load(ROOT / "examples/shift.onnxtxt")
    before = snapshot(model.graph)
    yield model
    assert snapshot(model.graph) == before


def types(model):
    return [node.type for node in model.graph.topological_order() if node.in_ports and not node.is_output]


def test_convert(model):
    converted = gerewrite.convert(model, "ge", rename={"x": "points"}, dims={"N": 3})
    assert converted.graph.dialect == "ge"
    assert [(value.name, value.shape) for value in converted.graph.inputs] == [("points", (3, 2))]
    assert gerewrite.convert(model, opset=21).graph.opset == 21
    with pytest.raises(gerewrite.UsageError, match="'onnx' or 'ge'"):
        gerewrite.convert(model, "out.air")


def test_extract(model):
    assert types(gerewrite.extract(model, "relu")) == ["Relu"]
    inner = model.graph.find(op.Add)[0].outputs[0].name
    assert types(gerewrite.extract(model, targets=inner)) == ["Add"]
    assert gerewrite.extract(model, sources=[inner], batch=4).graph.inputs[0].shape == (4, 2)


def test_diff(model):
    other = model.copy()
    assert gerewrite.diff(model, other).equal
    other.graph.insert(op.Neg, after=other.graph.inputs[0])
    assert [each["type"] for each in gerewrite.diff(model, other)["added"]] == ["Neg"]
    assert gerewrite.diff(model, other, values=True)["verdict"] == "different"
    assert gerewrite.diff(model, other, values=True, inputs={"x": np.zeros((1, 2), np.float32)}).equal


def test_explain_and_summarize_prepare_the_model_and_undo_that(model):
    @rule(lambda x: op.Relu(x))
    def only_at_three(x):
        gerewrite.require(x.shape[0] == 3, "another batch")
        return op.Max(x, 0.0)

    assert not gerewrite.explain(model, only_at_three).fired
    assert gerewrite.explain(model, only_at_three, dims={"N": 3}, opset=21).fired
    assert gerewrite.summarize(model, dims={"N": 3}).get_output_shapes() == [[3, 2]]
    assert model.graph.opset == 17


def test_view_runs_passes_on_a_copy(model):
    page = gerewrite.view(model, passes="insert_abs")
    assert page.report.passes[0].applied == 1
    assert "after insert_abs" in page.html


@pytest.mark.parametrize("run", [gerewrite.apply, gerewrite.optimize])
def test_require_match_and_fusion_result(model, run, tmp_path):
    path = tmp_path / "counts.json"
    with pytest.raises(gerewrite.NoMatchError, match="remove_abs matched nothing") as caught:
        run(model.copy(), "remove_abs", require_match=True, fusion_result=path)
    assert "remove_abs" in [entry.name for entry in caught.value.report.passes]
    assert not path.exists()
    run(model.copy(), "insert_abs", require_match=True, fusion_result=path)
    counts = json.loads(path.read_text())["session_and_graph_id_0_0"]["graph_fusion"]
    assert counts["insert_abs"]["effect_times"] == "1"


@rule(lambda x: op.Abs(op.Neg(x)))
def drop_neg_of_abs(x):
    return op.Abs(x)


@hookimpl
def run_custom_pass_after_infer_shape():
    return [drop_neg_of_abs]


@pytest.mark.parametrize(("between", "is_hinted"), [(op.Identity, True), (op.Exp, False), (lambda x: x, False)])
def test_a_rule_that_would_match_only_after_the_clean_up_is_told_so(between, is_hinted):
    graph = Graph("g")
    graph.set_outputs([op.Abs(between(op.Neg(graph.add_input("x", "float32[2]"))))])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gerewrite.optimize(Model(graph), drop_neg_of_abs)
    hint = (
        "pass 'drop_neg_of_abs' matched nothing at run_custom_pass_after_infer_shape, which comes before the clean-up; "
        "returned from run_custom_pass_after_builtin_fusion, it would rewrite 1 site"
    )
    assert [str(each.message) for each in caught] == ([hint] if is_hinted else [])
    if is_hinted:
        assert graph.find(op.Neg)
