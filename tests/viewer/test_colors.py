"""Nodes and folded blocks, coloured by time, cost or error."""

import itertools
import re

import numpy as np
import pytest

import gerewrite
from gerewrite import Graph, Model, op
from helpers import model_of

from .pages import SMALL, expect, expect_selected, named, node, section, style

WIDTHS = [8, 8, 16, 16, 300, 300, 8]


def perceptron(scales=None):
    """Three blocks of two layers. With `scales`, the weights are in int8, and each scale is so many times too large."""
    random = np.random.default_rng(0)
    graph = Graph("g")
    value = graph.add_input("x", "float32[rows,8]")
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        weight = random.uniform(-1, 1, shape).astype(np.float32)
        if scales is not None:
            scale = np.float32(scales.get(layer, 1) / 127)
            weight = op.onnx.DequantizeLinear(
                graph.add_const(np.round(weight / scale).astype(np.int8)), graph.add_const(scale)
            )
        value = named(op.MatMul(value, weight), f"/block{layer // 2}/product{layer}")
        value = named(op.Relu(value), f"/block{layer // 2}/relu{layer}")
    return Model(graph.set_outputs([value]))


def legend(page):
    """The colour beside each label."""
    return {
        each.text_content(): style(each.locator("i"), "backgroundColor")
        for each in page.locator("#legend div:has(i)").all()
    }


def colour(page, name):
    return style(node(page, name).locator(".head"), "fill")


def test_cost_colours_nodes_and_sums_over_folded_blocks(show):
    perceptron().save("m.onnx")
    page = show("m.onnx", "--color", "cost", "--dim", "rows=10")
    expect(node(page, "/block2/product4")).to_contain_text("900 k")
    assert colour(page, "/block2/product4") == legend(page)["≥ 300 k"]
    assert colour(page, "/block0/product0") == legend(page)["less"]
    assert colour(page, "x") == legend(page)["no figure"]
    page.click("#fold-all")
    # 10 rows times 16 * 16 + 16 * 300, of 10 * 97,648 in all.
    expect(node(page, "block1")).to_contain_text("50.6 k · 5.2%")
    colours = legend(page)
    assert colour(page, "block1") == colours["≥ 30 k"]
    assert len(set(colours.values())) == 7

    assert page.locator("#measure option").count() == 3
    page.select_option("#measure", "bytes")
    expect(page.locator("#legend")).to_contain_text("Bytes")
    page.select_option("#measure", "")
    expect(page.locator("#legend")).to_be_hidden()
    assert colour(page, "block1") not in colours.values()


def test_time_is_measured_before_and_after_a_run(show):
    model_of(SMALL).save("m.onnx")
    page = show("m.onnx", "--optimize", "--no-verify", "--color", "time", "--runs", "1")
    expect(page.locator("#legend")).to_contain_text("Time")
    timed = page.locator(".node", has_text=re.compile(r"\d [µm]?s")).locator(".type")
    assert sorted(timed.all_text_contents()) == ["Gemm", "LeakyRelu"]
    page.select_option("#stage", index=0)
    assert sorted(timed.all_text_contents()) == ["Add", "LeakyRelu", "MatMul"]


def test_error_leads_to_the_layer_whose_scale_is_too_large(show):
    perceptron().save("a.onnx")
    perceptron({3: 20}).save("b.onnx")
    page = show("a.onnx", "b.onnx", "--color", "error", "--shape", "x=16,8")
    [worst, *_] = gerewrite.diff("a.onnx", "b.onnx", values=True, layers=True, shapes={"x": "16,8"})["layers"]
    section(page, "Own error: the highest").locator("button").first.click()
    expect_selected(page, "/block1/product3")
    expect(section(page, "Measured")).to_contain_text(f"own error{worst['own_error']:.3g}")
    page.click("#fold-all")
    darkest = next(iter(legend(page).values()))
    assert [colour(page, f"block{number}") == darkest for number in range(3)] == [False, True, False]
    # The last block only passes the error on.
    page.select_option("#measure", "error")
    assert colour(page, "block2") == colour(page, "block1")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["m.onnx", "--color", "eror"], "did you mean 'error'"),
        (["m.onnx", "--color", "error"], "needs two models"),
        (["m.air", "--color", "time"], "try --color cost"),
    ],
)
def test_a_colour_that_cannot_be_had_is_an_error(cli, arguments, words):
    model_of(SMALL).save("m.onnx")
    graph = Graph("g", dialect="ge")
    Model(graph.set_outputs([op.Relu(graph.add_input("x", "float32[2]"))])).save("m.air")
    outcome = cli("view", *arguments, "-o", "p.html")
    assert outcome.status == 2
    assert words in outcome.err
