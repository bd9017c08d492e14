"""Saving the graph as an image."""

import base64
import re
import shutil
import struct
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conftest import missing
from helpers import model_of

from .pages import SMALL, chain, expect, node, saved, style


def size_of(png):
    content = png.read_bytes()
    assert content.startswith(b"\x89PNG")
    return struct.unpack(">II", content[16:24])


def difference(page, first, second):
    """The share of pixels at which two PNGs of one size are clearly apart."""
    script = """async (files) => {
        const [a, b] = await Promise.all(files.map(async (text) => {
            const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
            const image = await createImageBitmap(new Blob([bytes]));
            const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
            context.drawImage(image, 0, 0);
            return context.getImageData(0, 0, image.width, image.height).data;
        }));
        return a.filter((value, index) => Math.abs(value - b[index]) > 60).length / (a.length * 0.75);
    }"""
    return page.evaluate(script, [base64.b64encode(path.read_bytes()).decode() for path in (first, second)])


@pytest.mark.parametrize("is_dark", [False, True])
def test_the_svg_states_the_colours_that_the_page_shows(show, is_dark):
    page = show(model_of(SMALL))
    if is_dark:
        page.click("#dark")
    text = saved(page, "#export-svg").read_text(encoding="utf-8")
    assert not re.search(r"var\(|<style|style=", text)
    svg = ElementTree.fromstring(text)
    assert "LeakyRelu" in svg.itertext()
    assert svg[0].get("fill") == style(page.locator("#graph"), "backgroundColor")
    edge = svg.find(".//*[@class='edge data']")
    assert (edge.get("fill"), edge.get("stroke")) == ("none", style(page.locator(".edge").first, "stroke"))
    head = svg.find(".//*[@data-name='leak']/*[@class='head']")
    assert head.get("fill") == style(node(page, "leak").locator(".head"), "fill")


@pytest.mark.parametrize("has_changes", [False, True])
def test_rsvg_draws_the_svg_as_the_browser_does(show, has_changes):
    if not shutil.which("rsvg-convert"):
        missing("rsvg-convert is not installed; it is in Debian's librsvg2-bin")
    earlier = [model_of(SMALL.replace("Add", "Sub"))] if has_changes else []
    page = show(*earlier, model_of(SMALL))
    converted = Path("converted.png")
    subprocess.run(["rsvg-convert", "--zoom", "2", "-o", converted, saved(page, "#export-svg")], check=True)
    png = saved(page, "#export-png")
    assert size_of(converted) == size_of(png)
    # The two smooth text differently.
    assert difference(page, converted, png) < 0.02


def test_rsvg_draws_the_svg_of_a_very_long_graph(show):
    if not shutil.which("rsvg-convert"):
        missing("rsvg-convert is not installed; it is in Debian's librsvg2-bin")
    page = show(chain(420))
    page.click("#unfold-all")
    svg = saved(page, "#export-svg")
    # Its canvases end at 32,767 pixels.
    assert float(ElementTree.parse(svg).getroot().get("viewBox").split()[3]) > 32_767
    subprocess.run(["rsvg-convert", "-o", "long.png", svg], check=True)
    assert size_of(Path("long.png"))[1] >= 16_000


def test_a_png_of_the_view_keeps_the_edges_from_afar(show):
    page = show(chain(100))
    page.click("#fit")
    with_edges = saved(page, "#export-view")
    page.locator(".edge").evaluate_all("edges => edges.forEach((edge) => edge.remove())")
    width, height = size_of(with_edges)
    # The edges run down nearly half of the picture, and are at least a pixel wide.
    assert difference(page, with_edges, saved(page, "#export-view")) * width * height > 0.3 * height


def test_a_png_warns_when_it_shrinks(show):
    page = show(chain(20))
    saved(page, "#export-png")
    expect(page.locator("#notice")).to_be_hidden()
    page = show(chain(300))
    assert size_of(saved(page, "#export-png"))[1] in (16_000, 16_001)
    expect(page.locator("#notice")).to_contain_text(re.compile(r"shrunk to \d\d%"))


def test_a_png_of_the_view_has_what_is_in_view(show):
    page = show(chain(300), link="#node=n150")
    png = saved(page, "#export-view")
    area = page.locator("#graph").bounding_box()
    assert size_of(png) == pytest.approx((2 * area["width"], 2 * area["height"]), abs=3)
    # The selected node is in view, so its outline is in the picture.
    page.keyboard.press("Escape")
    assert 0 < difference(page, png, saved(page, "#export-view")) < 0.01


def test_from_afar_boxes_show_large_titles_and_the_svg_keeps_the_detail(show):
    page = show(chain(20))
    expect(page.locator(".far")).to_have_count(0)
    near = saved(page, "#export-svg").read_text(encoding="utf-8")
    page.click("#fit")
    titles = page.locator(".far").get_by_text("Relu", exact=True)
    expect(titles).to_have_count(20)
    assert titles.first.bounding_box()["height"] > 1.5 * node(page, "n0").locator(".type").bounding_box()["height"]
    node(page, "n3").click()
    expect(page.locator("#details")).to_contain_text("n3")
    page.keyboard.press("Escape")
    page.mouse.move(0, 0)
    far = saved(page, "#export-svg").read_text(encoding="utf-8")
    assert list(ElementTree.fromstring(far).itertext()) == list(ElementTree.fromstring(near).itertext())
