"""Finding a node."""

import gerewrite
from helpers import model_of

from .pages import chain, expect, expect_selected, find, in_view, node


def test_find_and_links_bring_a_node_into_view(show):
    page = show(chain(60))
    assert not in_view(page, node(page, "n57"))
    page.fill("#find-text", "N5")
    expect(page.locator("#find-list button")).to_have_count(11)
    page.locator("#find-list button", has_text="n57").click()
    assert in_view(page, page.locator('.selected[data-name="n57"]'))
    assert page.url.endswith("#node=n57")
    page = show(chain(60), link="#node=n41")
    assert in_view(page, page.locator('.selected[data-name="n41"]'))


def listed(page):
    return page.locator("#find-list .name").all_text_contents()


def test_an_exact_name_or_type_comes_first(show):
    page = show(
        model_of("""g (float[2] x) => (float[2] y) {
        [before_add] a = Neg(x)  [padding] b = Abs(a)  [total] c = Add(a, b)  [add] y = Relu(c) }""")
    )
    page.fill("#find-text", "Add")
    assert listed(page) == ["add", "total", "before_add", "padding"]


def test_every_match_can_be_reached(show):
    page = show(chain(250, lambda index: f"step{index}"))
    page.fill("#find-text", "step")
    expect(page.locator("#find-found")).to_have_text("250 found")
    rows = page.locator("#find-list button")
    rows.last.focus()
    page.keyboard.press("ArrowDown")
    expect(rows.nth(100)).to_be_focused()
    rows.nth(199).scroll_into_view_if_needed()
    rows.nth(249).click()
    expect_selected(page, "step249")


def test_a_removed_node_says_at_which_stage_it_went(show):
    for name, length in [("a", 3), ("b", 3), ("c", 2), ("d", 2)]:
        gerewrite.Model(chain(length)).save(f"{name}.onnx")
    page = show(*(gerewrite.load(f"{name}.onnx") for name in "abcd"))
    page.click("#show-changes")
    page.fill("#find-text", "n2")
    expect(page.locator("#find-list button")).to_have_text(["n2Reluremoved at c.onnx"])
    page.keyboard.press("Enter")
    expect(page.locator("#stage option:checked")).to_contain_text("c.onnx")
    expect(page.locator(".selected.removed")).to_have_attribute("data-name", "n2")


def test_tab_goes_from_find_to_the_details(show):
    page = show(chain(20))
    find(page, "n1")
    page.keyboard.press("Tab")
    expect(page.locator("#details")).to_be_focused()
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    expect_selected(page, "n2")


def test_a_long_name_keeps_its_end(show):
    page = show(chain(2, lambda index: f"/{'encoder/layer/' * 8}(block)/MatMul_{index}"))
    page.fill("#find-text", "MatMul_1")
    name, end = (page.locator(f"#find-list {part}").bounding_box() for part in (".name", "mark"))
    assert page.locator("#find-list bdi").bounding_box()["width"] > name["width"]
    assert name["x"] + name["width"] / 2 < end["x"] < end["x"] + end["width"] <= name["x"] + name["width"] + 1
