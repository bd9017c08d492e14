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


FUNCTIONS = """
    g (float[2,3] x, float[5,3] z) => (float[2,3] y, float[5,3] w) {
        [first] y = own.Block <slope = 0.1> (x)  [second] w = own.Block <slope = 0.2> (z) }
    <domain: "own", opset_import: ["" : 18, "own" : 1]>
    Block <slope> (a) => (b) { [call] c = own.Inner(a)  [leak] b = LeakyRelu <alpha: float = @slope> (c) }
    <domain: "own", opset_import: ["" : 18]>
    Inner (p) => (q) { [idle] r = Identity(p)  [deepest] q = Tanh(r) }"""


def test_functions_can_be_entered_and_found(show):
    page = show(model_of(FUNCTIONS, imports=', "own" : 1'))
    node(page, "second").dblclick()
    expect(page.locator("#details h2")).to_have_text("Function")
    expect(section(page, "Calls").locator("button")).to_have_text(["first", "second"])
    # Only what both calls share is stated.
    expect(section(page, "Inputs")).to_contain_text("[?,3]")
    node(page, "leak").click()
    expect(section(page, "Attributes").locator(".row")).to_have_text(["alphathe call's slope"])
    page.keyboard.press("Backspace")
    expect_selected(page, "second")
    find(page, "deepest")
    expect_selected(page, "deepest")
    expect(page.locator("#find-list button")).to_contain_text(["Tanh in Inner"])
    expect(page.locator("#path button")).to_have_text(
        [re.compile(text) for text in ("g . second", "Block . call", "Inner")]
    )


def test_a_rewrite_inside_a_function_is_listed_and_leads_there(show):
    model_of(FUNCTIONS, imports=', "own" : 1').save("m.onnx")
    page = show("m.onnx", "--optimize")
    expect(page.locator("#details .card")).to_contain_text("inside the function Inner")
    expect(page.locator(".node.removed")).to_have_attribute("data-name", "idle")
    page.click("#leave-close-up")
    expect(page.locator("#path [aria-pressed=true]")).to_have_text("Inner")
    expect(page.locator(".selected.removed")).to_have_attribute("data-name", "idle")
