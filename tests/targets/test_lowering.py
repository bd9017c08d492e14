"""The search that lowers a model, with rules of the tests' own. onnxruntime judges the results."""

import types
import warnings

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import (
    GerewriteWarning,
    LoweringError,
    Objection,
    PassError,
    Target,
    hookimpl,
    node_rule,
    op,
    require,
    rule,
)
from helpers import model_of, ops, parse, run, snapshot

X = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)


def single(body, opset=17, constants=""):
    return f"g (float[N,4] x) => (float[N,4] y) {constants} {{ {body} }}", opset


def lowered(case, command=gerewrite.optimize, **options):
    text, opset = case
    model = model_of(text, opset=opset)
    report = command(model, **options)
    saved = model.to_onnx()
    onnx.checker.check_model(saved, full_check=True)
    np.testing.assert_allclose(run(saved, x=X)[0], run(parse(text, opset), x=X)[0], 1e-5, 1e-6)
    return saved, report


def types_in(message):
    bodies = [message.graph, *message.functions]
    found = []
    while bodies:
        for node in bodies.pop().node:
            found.append(node.op_type)
            bodies += [each.g for each in node.attribute if each.HasField("g")]
    return found


def plugin(*rules, targets=()):
    module = types.ModuleType("own")
    module.add_lowering_rules = hookimpl(lambda: list(rules))
    module.add_targets = hookimpl(lambda: list(targets))
    return module


@rule(lambda x: op.onnx.Sinh(x))
def sinh_by_cosh(x):
    return op.Tanh(x) * op.onnx.Cosh(x)


@rule(lambda x: op.onnx.Cosh(x))
def cosh_by_sinh(x):
    half = op.onnx.Sinh(x * 0.5)
    return half * half * 2.0 + 1.0


@rule(lambda x: op.Abs(x))
def abs_by_max(x):
    return op.Max(x, op.Neg(x))


@rule(lambda x: op.Abs(x))
def abs_wrongly(x):
    return op.Relu(x)


@rule(lambda x: op.Abs(x))
def abs_by_sign(x):
    return op.onnx.Sign(x) * x


def npu(*rules, **limits):
    return Target("npu", rules=rules, **limits)


def applied(report):
    return [entry.name for entry in report.totals() if entry.applied]


@pytest.mark.parametrize("command", [gerewrite.optimize, gerewrite.apply])
def test_a_way_that_ends_at_a_refused_node_is_undone_and_the_next_is_taken(command):
    target = npu(abs_by_sign, abs_by_max, operators=["Max", "Neg"])
    saved, report = lowered(single("y = Abs(x)"), command, target=target)
    assert types_in(saved) == ["Neg", "Max"]
    assert applied(report) == ["abs_by_max"]
    assert report.model_check.verdict == "equal"


def test_rules_that_lead_to_each_other_end_with_the_list_and_an_unchanged_model():
    text, _ = single("a = Identity(x) b = Sinh(a) c = Sinh(b) y = Erf(c)")
    model = model_of(text)
    before = snapshot(model.graph)
    with pytest.raises(LoweringError) as caught:
        gerewrite.optimize(model, without=["Sinh", "Cosh", "Erf"], plugins=[plugin(sinh_by_cosh, cosh_by_sinh)])
    assert [(each.node, each.type) for each in caught.value.unsupported] == [("b", "Sinh"), ("c", "Sinh"), ("y", "Erf")]
    assert "Sinh (2 nodes)" in str(caught.value)
    assert "add_lowering_rules" in str(caught.value)
    assert snapshot(model.graph) == before


def test_a_lowering_rule_leaves_alone_what_the_target_takes():
    saved, report = lowered(single("y = Abs(x)"), without="Erf", plugins=[plugin(abs_by_max)])
    assert (types_in(saved), applied(report)) == (["Abs"], [])


def test_a_wrong_lowering_rule_is_undone_with_a_warning_or_stops_apply():
    target = npu(abs_wrongly, abs_by_max, without=["Abs"])
    with pytest.warns(GerewriteWarning, match="abs_wrongly.*changed the values"):
        saved, _ = lowered(single("y = Abs(x)"), target=target)
    assert types_in(saved) == ["Neg", "Max"]
    with pytest.raises(PassError, match="abs_wrongly"):
        lowered(single("y = Abs(x)"), gerewrite.apply, target=target)


def test_a_pattern_may_hold_the_refused_node_before_its_root():
    @rule(lambda x: op.onnx.Sign(x) * x)
    def sign_times(x):
        return op.Abs(x)

    saved, _ = lowered(single("s = Sign(x) y = Mul(s, x)"), target=npu(sign_times, operators=["Abs", "Mul"]))
    assert types_in(saved) == ["Abs"]


def test_no_pass_brings_a_refused_operator_back():
    case = single(
        "p = MatMul(x, w) y = Add(p, b)", constants=f"<float[4,4] w = {{{'1,' * 15}2}}, float[4] b = {{1,2,3,4}}>"
    )
    assert types_in(lowered(case)[0]) == ["Gemm"]
    saved, report = lowered(case, without="Gemm")
    assert (types_in(saved), applied(report)) == (["MatMul", "Add"], [])
    why = gerewrite.explain(model_of(case[0]), "fuse_matmul_add", without="Gemm")
    assert "the target would refuse its result" in str(why)


def test_what_a_graph_pass_adds_at_the_last_hook_is_lowered():
    @gerewrite.graph_pass(preserves="signature")
    def add_abs(graph):
        (result,) = graph.outputs
        graph.replace_uses(result, op.Abs(result))

    model = model_of(single("y = Neg(x)")[0])
    gerewrite.apply(model, [add_abs], stage="after_origin_graph_optimize", target=npu(abs_by_max, without=["Abs"]))
    assert "Abs" not in ops(model)
    np.testing.assert_array_equal(run(model, x=X)[0], np.abs(X))


def test_subgraphs_and_functions_are_lowered_and_the_others_stay():
    text = """g (float[N,4] x) => (float[N,4] y) {
        m = ReduceMax<keepdims = 0>(x)
        c = Cast<to = 9>(m)
        y = If(c) <then_branch = t () => (float[N,4] a) { a = local.Outer(x) },
                   else_branch = e () => (float[N,4] b) { b = local.Plain(x) }>
    }
    <domain: "local", opset_import: ["": 17, "local": 1]> Outer (x) => (y) { a = local.Inner(x) y = Sin(a) }
    <domain: "local", opset_import: ["": 17]> Inner (x) => (y) { y = Abs(x) }
    <domain: "local", opset_import: ["": 17]> Spare (x) => (y) { y = Abs(x) }
    <domain: "local", opset_import: ["": 17]> Plain (x) => (y) { y = Cos(x) }"""
    before = parse(text, imports=', "local": 1')
    model = gerewrite.load(before)
    gerewrite.optimize(model, target=npu(abs_by_max, without=["Abs"]))
    saved = model.to_onnx()
    assert "Abs" not in types_in(saved)
    assert [function.name for function in saved.functions] == ["Plain"]
    np.testing.assert_allclose(run(saved, x=X)[0], run(before, x=X)[0], 1e-6)


def test_a_custom_operator_is_lowered_to_its_body_and_its_domain_is_not_imported():
    @gerewrite.custom_op(domain="own")
    def Twice(x):
        return op.Abs(x) + op.Abs(x)

    model = model_of(single("y = Relu(x)")[0])
    model.graph.set_outputs([Twice(model.graph.outputs[0])])
    gerewrite.apply(model, target=npu(abs_by_max, without=["Abs"]))
    saved = model.to_onnx()
    assert set(types_in(saved)) == {"Relu", "Max", "Neg", "Add"}
    assert [entry.domain for entry in saved.opset_import] == [""]


def test_an_operator_with_constant_operands_is_computed_and_constants_become_initializers():
    body = """s = Constant<value = int64[2] {1, 4}>() c = Constant<value = float[1,4] {1,2,3,4}>()
        e = Erf(c) r = Reshape(e, s) y = Add(x, r)"""
    saved, _ = lowered(single(body), gerewrite.apply, target=npu(operators=["Add", "Reshape"]))
    assert types_in(saved) == ["Reshape", "Add"]


def test_a_body_serves_where_no_rule_does():
    saved, report = lowered(single("y = Swish(x)", opset=24), without="Swish")
    assert set(types_in(saved)) == {"Sigmoid", "Mul"}
    assert "lower_to_body" in applied(report)


def test_a_ge_graph_is_lowered_too():
    graph = gerewrite.Graph("g", "ge")
    model = gerewrite.Model(graph.set_outputs([op.Abs(graph.add_input("x", "float32[N,4]"))]))
    gerewrite.optimize(model, target=npu(abs_by_max, without=["Abs"]))
    assert ops(model) == ["Neg", "Maximum"]


def test_a_limit_may_be_about_attributes_and_advice_is_not_lowered():
    def steep(node):
        if node.type == "LeakyRelu":
            return Objection("it is slow", "advice") if node.attrs["alpha"] < 0.3 else Objection("too steep", "misread")

    @node_rule(op.LeakyRelu)
    def leaky_by_max(node):
        require(node.attrs["alpha"] < 1)
        return op.Max(node.inputs[0], node.inputs[0] * node.attrs["alpha"])

    case = single("a = LeakyRelu<alpha = 0.25>(x) s = Sin(a) y = LeakyRelu<alpha = 0.5>(s)")
    target = npu(leaky_by_max, limits=[steep])
    found = gerewrite.check_target(model_of(case[0]), target=target)
    assert [(each.node, each.kind, each.mended) for each in found] == [("a", "advice", None), ("y", "misread", True)]
    assert types_in(lowered(case, target=target)[0]) == ["LeakyRelu", "Sin", "Mul", "Max"]


@rule(lambda x: op.onnx.Atan(x), preserves="signature")
def atan_roughly(x):
    return x / (op.Abs(x) * 0.5 + 1.0)


def test_an_approximation_is_made_only_on_request_and_its_error_is_measured():
    text, _ = single("y = Atan(x)")
    options = {"without": ["Atan", "Abs"], "plugins": [plugin(atan_roughly, abs_by_max)]}
    with pytest.raises(LoweringError, match="--approximate Atan"):
        gerewrite.optimize(model_of(text), **options)
    model = model_of(text)
    with warnings.catch_warnings(action="error"):
        report = gerewrite.optimize(model, approximate="Atan", samples=[{"x": X * 0.1}, {"x": X}], **options)
    error = np.abs(run(model, x=X)[0] - np.arctan(X)).max()
    assert f"on the samples, the largest error is {error:.2g}, in the output y" in str(report)
    assert report.model_check.verdict == "not run"
    assert "Abs" not in ops(model)


def test_a_plugins_rule_clears_the_way_to_a_lower_opset():
    text = """g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,2,2,2] grid = {-1,-1, 1,-1, -1,1, 1,1}>
        { y = GridSample<align_corners = 1>(x, grid) }"""

    @node_rule(op.onnx.GridSample)
    def corners(node):
        return node.inputs[0] * 1.0

    with pytest.raises(LoweringError, match=r"GridSample \(1 node\)"):
        gerewrite.convert(model_of(text), opset=13)
    result = gerewrite.convert(model_of(text), opset=13, plugins=[plugin(corners)], assume="finite")
    assert (result.graph.opset, ops(result)) == (13, ["Mul"])


def test_optimize_first_drops_what_stands_in_the_way_and_is_not_needed():
    text = """g (float[1,1,2,2] x, float[1,2,2,2] grid) => (float[1,1,2,2] y)
        { unused = GridSample(x, grid) y = Relu(x) }"""
    model = model_of(text)
    gerewrite.optimize(model, target=npu(opset=13))
    assert (model.graph.opset, ops(model)) == (13, ["Relu"])
