"""Going into subgraphs, and out of them."""

import re

from helpers import model_of

from .pages import BRANCH, expect, expect_selected, find, node, section


def test_subgraphs_open_and_keys_move(show):
    page = show(model_of(BRANCH))
    node(page, "choice").dblclick()
    expect(page.locator('.node[data-name="inner"], .node[data-name="other"]')).to_have_count(1)
    page.keyboard.press("Backspace")
    expect(page.locator(".selected")).to_have_attribute("data-name", "choice")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".selected")).to_have_attribute("data-name", "y")
    page.keyboard.press("/")
    page.keyboard.type("inner\n")
    expect(page.locator(".selected")).to_have_attribute("data-name", "inner")


def test_then_and_else_are_told_apart_whatever_their_names(show):
    page = show(model_of(BRANCH.replace("= yes", "= sub").replace("= no", "= sub")), link="#node=choice")
    expect(node(page, "choice")).to_contain_text(re.compile("(?=.*then_branch)(?=.*else_branch)"))
    section(page, "Subgraphs").locator(".row", has_text="else_branch").locator("button").click()
    expect(node(page, "other")).to_have_count(1)
    expect(page.locator("#path [aria-pressed=true]")).to_have_text("else_branch")
    page.locator("#path button", has_text="then_branch").click()
    expect(node(page, "inner")).to_have_count(1)


def test_a_branchs_result_is_no_model_output(show):
    page = show(model_of(BRANCH), link="#node=inner")
    expect(section(page, "Outputs").locator(".tag")).to_have_text("subgraph result")
    expect(node(page, "inner")).to_contain_text("result · float32")
    find(page, "choice")
    expect(section(page, "Outputs").locator(".tag")).to_have_text("model output")


def test_a_captured_value_leads_to_its_producer_two_graphs_up(show):
    page = show(
        model_of("""g (bool c, float[4] x) => (float[2] y) <int64[2] sizes = {2, 2}> {
        [maker] p, q = Split(x, sizes)
        y = If(c) <
            then_branch = outer () => (float[2] a) { a = If(c) <
                then_branch = yes () => (float[2] d) { [deep] d = Relu(q) },
                else_branch = no () => (float[2] e) { e = Neg(p) }> },
            else_branch = other () => (float[2] b) { b = Abs(p) }> }"""),
        link="#node=deep",
    )
    section(page, "Inputs").get_by_role("button", name="q").click()
    expect_selected(page, "maker")
    page.go_back()
    node(page, "q").dblclick()
    expect_selected(page, "maker")
