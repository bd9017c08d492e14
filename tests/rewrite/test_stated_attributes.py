"""Importers need attributes that ONNX would let a node leave out."""

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import graph_pass, op, rule
from gerewrite.testing.canonical_text import Listing
from helpers import build, model_of, run

WINDOW = {"kernel_shape": [1], "pads": [0, 0], "strides": [1], "dilations": [1], "group": 1}
WEIGHTS = np.ones((2, 2, 1), np.float32)


def stated(model, type):
    (node,) = (node for node in model.to_onnx().graph.node if node.op_type == type)
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize("type", ["Conv", "ConvTranspose"])
def test_a_new_convolution_states_its_window(type):
    model = build("onnx", lambda x: getattr(op, type)(x, WEIGHTS), "float32[1,2,5]")
    assert stated(model, type) == WINDOW


def test_pads_are_not_stated_beside_automatic_padding():
    model = build("onnx", lambda x: op.Conv(x, WEIGHTS, auto_pad="SAME_UPPER"), "float32[1,2,5]")
    assert "pads" not in stated(model, "Conv")
    assert run(model, x0=np.ones((1, 2, 5), np.float32))[0].shape == (1, 2, 5)


@pytest.mark.parametrize(("axes", "operands"), [(None, 1), ([0, 1], 2)])
def test_axes_are_stated_if_they_are_given(axes, operands):
    model = build("onnx", lambda x: op.ReduceSum(x, axes=axes), "float32[2,3]")
    assert len(model.to_onnx().graph.node[0].input) == operands


def test_a_convolution_keeps_its_attributes_through_a_fold():
    model = model_of("""g (float[1,1,5] x) => (float[1,1,5] y) <float[1,1,1] w = {2}, float[1] b = {3}> {
        c = Conv<auto_pad="NOTSET", kernel_shape=[1], pads=[0,0], strides=[1], dilations=[1], group=1>(x, w)
        y = Mul(c, b) }""")
    assert gerewrite.optimize(model).ops_after == {"Conv": 1}
    assert stated(model, "Conv") == {**WINDOW, "auto_pad": b"NOTSET"}


@rule(lambda x: op.CumSum(op.Identity(x), 0))
def by_a_rule(x):
    return op.CumSum(x, 0)


@graph_pass
def by_a_graph_pass(graph):
    (node,) = graph.find(op.CumSum)
    graph.replace_uses(node.outputs[0], op.onnx.CumSum(graph.inputs[0], node.inputs[1]))
    graph.prune()


@pytest.mark.parametrize("rebuild", [by_a_rule, by_a_graph_pass])
def test_a_rebuilt_node_keeps_defaults_that_only_some_exporters_state(rebuild):
    model = model_of("""g (float[3] x) => (float[3] y) <int64 axis = {0}> {
        same = Identity(x)
        y = CumSum<reverse=0>(same, axis) }""")
    assert gerewrite.apply(model, [rebuild]).ops_after == {"CumSum": 1}
    assert stated(model, "CumSum") == {"reverse": 0}


def test_a_native_node_of_a_rule_states_what_exporters_do():
    @rule(lambda x: op.Transpose(op.Identity(x)))
    def native(x):
        return op.onnx.Transpose(x)

    model = build("onnx", lambda x: op.Transpose(op.Identity(x)), "float32[2,3]")
    gerewrite.apply(model, [native])
    assert stated(model, "Transpose") == {"perm": [1, 0]}


def test_another_opset_keeps_them():
    text = """g (float[1,2] x, float[2] p) => (float[1,2] y) {
        y = BatchNormalization<epsilon=1e-5, momentum=0.5, spatial=1>(x, p, p, p, p) }"""
    model = model_of(text, opset=7)
    gerewrite.apply(model, [], opset=15)
    assert stated(model, "BatchNormalization") == {"epsilon": pytest.approx(1e-5), "momentum": 0.5}


@pytest.mark.parametrize(
    ("transpose", "reduction", "matches"),
    [
        ("", "", True),
        (", perm=[1, 0]", ", int64[2] [0, 1]", True),
        (", perm=[0, 1]", "", False),
        ("", ", int64[1] [0]", False),
    ],
)
def test_a_snapshot_may_spell_defaults_out_or_not(transpose, reduction, matches):
    model = build("onnx", lambda x: op.ReduceSum(op.Transpose(x), axes=[0, 1]), "float32[2,3]")
    lines = [
        "x0: float32[2,3]",
        f"%transpose = Transpose(x0{transpose})",
        f"%reducesum = ReduceSum(%transpose{reduction})",
        "return %reducesum",
    ]
    assert Listing(model.graph).matches("\n".join(lines)) == matches


@pytest.mark.parametrize("filters", ["float32", "float32[2,2,K,K]"])
def test_a_kernel_of_unknown_size_is_left_unstated(filters):
    (conv,) = build("onnx", op.Conv, "float32[1,2,5,5]", filters).to_onnx().graph.node
    assert {each.name for each in conv.attribute} == {"pads", "strides", "dilations", "group"}
