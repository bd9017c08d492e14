"""Small models, and ways to look at their pages."""

import re
from pathlib import Path

import numpy as np
import pytest

from gerewrite import Graph, op

expect = pytest.importorskip("playwright.sync_api").expect

SMALL = """g (float[2,3] x) => (float[2,4] y) <float[3,4] w = {1,2,3,4,5,6,7,8,9,10,11,12}, float[4] b = {0.5,1,2,3}> {
    [product] p = MatMul(x, w)  [bias] s = Add(p, b)  [leak] y = LeakyRelu <alpha = 0.25> (s) }"""
BRANCH = """g (bool c, float[2] x) => (float[2] y) { [choice] y = If(c) <
    then_branch = yes () => (float[2] a) { [inner] a = Relu(x) },
    else_branch = no () => (float[2] b) { [other] b = Neg(x) }> }"""
PLUGIN = """
    from gerewrite import hookimpl, op, rule

    @rule(lambda x, w, b: op.MatMul(x, w) + b)
    def my_fusion(x, w, b):
        return op.Linear(x, w, b)

    @hookimpl
    def run_custom_pass_before_infer_shape():
        return [my_fusion]
"""


def chain(length, name=lambda index: f"n{index}", dialect="onnx"):
    graph = Graph("g", dialect=dialect)
    value = graph.add_input("x", "float32[2]")
    for index in range(length):
        value = op.Relu(value)
        value.producer.name = name(index)
    return graph.set_outputs([value])


def fan(width):
    """One input, read by `width` branches that a Concat joins."""
    graph = Graph("g")
    x = graph.add_input("x", "float32[2]")
    ends = [named(op.Neg(named(op.Relu(x), f"relu{index}")), f"neg{index}") for index in range(width)]
    return graph.set_outputs([named(op.Concat(*ends, axis=0), "join")])


def named(value, name):
    value.producer.name = name
    return value


def node(page, name):
    return page.locator(f'.node[data-name="{name}"]')


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def strongest(colour):
    return "rgb"[np.argmax([float(part) for part in re.findall(r"[\d.]+", colour)[:3]])]


def camera(page):
    return [float(part) for part in re.findall(r"-?[\d.]+(?:e-?\d+)?", page.get_attribute("#scene", "transform"))]


def in_view(page, locator):
    box, area = locator.bounding_box(), page.locator("#graph").bounding_box()
    return all(0 < box[at] - area[at] < area[size] for at, size in (("x", "width"), ("y", "height")))


def all_in_view(page):
    area = page.locator("#graph").bounding_box()
    scene = page.locator("#scene").bounding_box()
    sides = (("x", "width"), ("y", "height"))
    return all(area[at] <= scene[at] and scene[at] + scene[size] <= area[at] + area[size] for at, size in sides)


def is_framed(page, boxes):
    """Whether there are such boxes, and all are wholly in view, with none under the overview."""
    script = """(boxes) => {
        const [view, overview] = ["graph", "overview"].map((id) => document.getElementById(id).getBoundingClientRect());
        const areas = boxes.map((box) => box.getBoundingClientRect());
        return areas.length > 0 && areas.every(({ left, right, top, bottom }) =>
            view.left <= left && right <= view.right && view.top <= top && bottom <= view.bottom
            && (right <= overview.left || bottom <= overview.top));
    }"""
    return boxes.evaluate_all(script)


def edges_behind_boxes(page):
    """How many points of the edges lie well inside a box."""
    return page.evaluate("""() => {
        const scene = document.querySelector("#scene");
        const boxes = [...scene.querySelectorAll(".node")].map((node) => {
            const { e, f } = node.transform.baseVal[0].matrix;
            const { width, height } = node.querySelector(".body").getBBox();
            return { left: e + 1, top: f + 1, right: e + width - 1, bottom: f + height - 1 };
        });
        const points = [...scene.querySelectorAll(".edge")].flatMap((edge) => {
            const length = edge.getTotalLength();
            const count = Math.min(Math.ceil(length / 8), 40);
            return Array.from({ length: count }, (_, step) => edge.getPointAtLength((step * length) / count));
        });
        return points.filter(({ x, y }) =>
            boxes.some((box) => box.left < x && x < box.right && box.top < y && y < box.bottom)).length;
    }""")


def types_of(page, status):
    return sorted(page.locator(f".node.{status} .type").all_text_contents())


def rows(page):
    return page.locator("#rewrite-list button")


def totals(page):
    counts = (text.split(" ", 1) for text in page.locator("#totals button").all_text_contents())
    return {word: int(number.replace(",", "")) for number, word in counts}


def expect_selected(page, name):
    expect(page.locator(".selected")).to_have_attribute("data-name", name)


def section(page, title):
    return page.locator("#details section").filter(has=page.get_by_role("heading", name=title, exact=True))


def find(page, text):
    page.fill("#find-text", text)
    page.keyboard.press("Enter")


def saved(page, button):
    """The file that a button downloads."""
    with page.expect_download() as download:
        page.click(button)
    return Path(download.value.path())
