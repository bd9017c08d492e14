"""What a large graph opens with: scopes, layers and parallel parts."""

import itertools
import lzma
import re
from pathlib import Path

import pytest

from gerewrite import Graph, op

from .pages import (
    all_in_view,
    camera,
    chain,
    edges_behind_boxes,
    expect,
    expect_selected,
    fan,
    find,
    in_view,
    is_framed,
    named,
    node,
)


def test_scopes_fold(show):
    page = show(chain(12, lambda index: f"/block{index // 4}/n{index}"))
    page.click("#fold-all")
    expect(page.locator(".node.scope")).to_have_count(3)
    node(page, "block1").dblclick()
    expect(page.locator(".node.scope")).to_have_count(2)
    expect(node(page, "/block1/n5")).to_have_count(1)


def test_a_large_graph_is_laid_out_in_part_and_searched_whole(show):
    page = show(chain(50_000))
    page.fill("#find-text", "n43210")
    page.keyboard.press("Enter")
    assert in_view(page, page.locator('.selected[data-name="n43210"]'))
    assert page.locator(".node").count() < 700


def decoder(layers, name):
    """Each layer has two residual blocks and a cache. All read one mask, and the head begins as a layer does."""
    graph = Graph("g")
    value = op.Abs(graph.add_input("x", "float32[2,2]"))
    mask = op.Neg(graph.add_input("mask", "float32[2,2]"))
    results = []
    for layer in range(layers):
        earlier = set(graph.get_direct_nodes())
        cache = op.MatMul(op.Tanh(value), graph.add_input(f"past{layer}", "float32[2,2]"))
        value = op.Add(value, op.Softmax(op.Add(cache, mask)))
        value = op.Add(value, op.Relu(op.Sigmoid(op.Tanh(value))))
        results.append(cache)
        made = [each for each in graph.get_direct_nodes() if each not in earlier and each.in_ports]
        for step, each in enumerate(made):
            each.name = name(layer, step)
    return graph.set_outputs([named(op.Tanh(value), "head"), *results])


def folds(page):
    return page.locator(".node.scope").evaluate_all("boxes => boxes.map(box => box.dataset.name)")


@pytest.mark.parametrize(
    ("name", "fold"),
    [
        pytest.param(lambda layer, step: f"/model/layers.{layer}/n{step}", "model/layers.{}", id="scopes"),
        pytest.param(lambda layer, step: f"node_{layer * 9 + step}", "layer {}", id="no scopes"),
        pytest.param(lambda layer, step: f"/model/shared/n{step}_{layer}", "layer {}", id="one scope for all"),
    ],
)
def test_a_decoder_opens_with_its_layers_folded(show, name, fold):
    page = show(decoder(30, name))
    assert folds(page) == [fold.format(layer) for layer in range(30)]
    expect(page.locator(".node.scope", has_text="11 nodes")).to_have_count(30)
    expect(node(page, fold.format(2))).to_contain_text("input · past2")
    expect(node(page, "head")).to_have_count(1)
    node(page, fold.format(1)).dblclick()
    expect_selected(page, name(1, 0))
    assert [node(page, name(*place)).count() for place in ((0, 8), (1, 8), (2, 0))] == [0, 1, 0]


@pytest.mark.parametrize("exporter", ["dynamo", "ts"])
def test_smollm2_opens_with_its_layers_folded(show, shared, exporter):
    Path("m.onnx").write_bytes(lzma.decompress((shared / f"corpus/graphs/smollm2_{exporter}.onnx.xz").read_bytes()))
    page = show("m.onnx")
    layers = [name for name in folds(page) if re.search(r"layer.*\d", name)]
    assert len(layers) == 30
    for number in (0, 17, 29):
        expect(node(page, layers[number])).to_contain_text(f"present.{number}.key, present.{number}.value")
    assert page.locator(".node").count() < 50
    assert in_view(page, node(page, layers[0]))
    if exporter != "dynamo":
        return
    node(page, layers[0]).dblclick()
    assert is_framed(page, page.locator(".opened rect"))
    assert edges_behind_boxes(page) == 0


def boxes_in(page, outline):
    """The names of the boxes that touch an outline, each with whether it is wholly inside."""
    script = """(outline) => {
        const a = outline.getBoundingClientRect();
        return [...document.querySelectorAll(".node")].flatMap((node) => {
            const b = node.querySelector(".body").getBoundingClientRect();
            if (b.right < a.left || a.right < b.left || b.bottom < a.top || a.bottom < b.top) return [];
            return [[node.dataset.name, a.left < b.left && b.right < a.right && a.top < b.top && b.bottom < a.bottom]];
        });
    }"""
    return dict(outline.locator("rect").evaluate(script))


def test_an_opened_layer_is_outlined_and_framed(show):
    page = show(decoder(12, lambda layer, step: f"node_{layer}_{step}"))
    node(page, "layer 2").dblclick()
    outline = page.locator('.opened[data-name="layer 2"]')
    assert is_framed(page, outline.locator("rect"))
    for _ in ("vertical", "horizontal"):
        inside = boxes_in(page, outline)
        assert all(inside.values())
        assert len(inside) == 11
        assert {f"node_2_{step}" for step in range(9)} | {"past2"} < inside.keys()
        page.click("#horizontal")
    page.click("#fit")
    outline.locator("text").click()
    expect_selected(page, "layer 2")


def test_unfold_leaves_open_what_is_open_and_says_what_stays_folded(show):
    # Two small layers, and four of 398 nodes.
    page = show(chain(1600, lambda index: f"/layers.{min(index // 5, 2) + max((index - 10) // 398, 0)}/n{index}"))
    node(page, "layers.1").dblclick()
    page.click("#unfold-all")
    expect(node(page, "/layers.1/n7")).to_have_count(1)
    expect(node(page, "/layers.0/n2")).to_have_count(1)
    expect(page.locator("#notice")).to_contain_text("3 parts stayed folded")


def test_a_mask_reaches_each_layer_without_passing_behind_a_box(show):
    page = show(decoder(12, lambda layer, step: f"node_{layer}_{step}"))
    node(page, "layer 1").dblclick()
    assert page.locator(".edge.aside").count() >= 10
    assert edges_behind_boxes(page) == 0


def test_a_chain_of_one_type_has_no_layers(show):
    assert folds(show(chain(100))) == []


def test_parallel_parts_that_are_alike_fold_beside_the_first(show):
    page = show(fan(60))
    assert folds(page) == ["59 more alike"]
    expect(node(page, "relu0")).to_have_count(1)
    assert all_in_view(page)
    find(page, "neg41")
    assert in_view(page, page.locator('.selected[data-name="neg41"]'))


def test_a_part_that_differs_stays_on_show(show):
    other = fan(60)
    other.insert(op.Abs, after=other.find_node_by_name("relu41").outputs[0])
    page = show(other)
    assert folds(page) == ["58 more alike"]
    expect(node(page, "relu41")).to_have_count(1)


@pytest.mark.parametrize("is_horizontal", [False, True])
def test_parallel_parts_are_packed(show, is_horizontal):
    page = show(fan(60))
    if is_horizontal:
        page.click("#horizontal")
    page.click("#unfold-all")
    page.click("#fit")
    assert all_in_view(page)
    assert camera(page)[2] > 0.4
    expect(page.locator(".edge")).to_have_count(3 * 60 + 1)
    boxes = page.locator(".node").evaluate_all("boxes => boxes.map(box => box.getBoundingClientRect().toJSON())")
    assert len(boxes) == 2 * 60 + 3
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def tree(depth, gathers):
    """A sum that is added up in pairs, or a value that is forked in two again and again."""
    graph = Graph("g")
    values = [graph.add_input("x", "float32[2]")]
    if gathers:
        values = [op.Relu(values[0]) for _ in range(2**depth)]
    for _ in range(depth):
        if gathers:
            values = [op.Add(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]
        else:
            values = [op.Neg(value) for value in values for _ in range(2)]
    return graph.set_outputs(values)


@pytest.mark.parametrize("gathers", [True, False])
def test_a_wide_tree_opens_with_one_of_each_two_branches(show, gathers):
    page = show(tree(8, gathers))
    assert folds(page) == ["1 more alike"] * 5
    page.click("#fit")
    assert camera(page)[2] > 0.45
    counts = [int(text.split()[0]) for text in page.locator(".node.scope .name").all_text_contents()]
    assert sum(counts) + page.locator(".node:not(.scope)").count() == (513 if gathers else 767)


def test_the_unet_dump_opens_whole_and_legible(show, real):
    page = show(real / "unet_AfterInsertEventNodes.txt")
    assert sorted(folds(page)) == ["117 more alike", "22 more alike"]
    assert all_in_view(page)
    assert camera(page)[2] > 0.8
    page.click("#show-constants")
    assert sorted(folds(page)) == ["117 more alike", "22 more alike"]
