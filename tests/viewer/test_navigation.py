"""The address, the browser's history, and the keys."""

from helpers import model_of

from .pages import BRANCH, SMALL, expect, expect_selected, find, node, rows, style


def test_back_returns_to_the_previous_node(show):
    page = show(model_of(BRANCH))
    node(page, "choice").click()
    page.click("#graph", position={"x": 5, "y": 5})
    find(page, "inner")
    find(page, "y")
    for name in ("inner", "choice"):
        page.go_back()
        expect_selected(page, name)
    page.go_forward()
    expect_selected(page, "inner")


def test_a_reload_keeps_the_theme_the_layout_and_the_rewrite(show):
    page = show(model_of(SMALL), model_of(SMALL.replace("0.25", "0.75").replace("11,12}", "11,13}")))
    light = style(page.locator("body"), "color")
    for button in ("#dark", "#horizontal", "#next-rewrite"):
        page.click(button)
    rewrite = page.text_content("#rewrite-count")
    assert rewrite.startswith("2 of")
    page.reload()
    expect(page.locator("#rewrite-count")).to_have_text(rewrite)
    expect_selected(page, "leak")
    expect(page.locator("#horizontal")).to_have_attribute("aria-pressed", "true")
    assert style(page.locator("body"), "color") != light


def test_a_link_tells_nodes_of_one_name_apart(show):
    page = show(model_of("g (float[2] x) => (float[2] y) { [twin] a = Relu(x)  [twin] y = Neg(a) }"))
    node(page, "twin").last.click()
    page.reload()
    expect(page.locator(".selected")).to_contain_text("Neg")


def test_a_link_to_a_node_that_is_not_there_says_so(show):
    page = show(model_of(SMALL), link="#node=absent&graph=7&stage=x&rewrite=9")
    expect(page.locator("#notice")).to_have_text("There is no node named absent here.")


def test_the_question_mark_opens_the_keys(show):
    page = show(model_of(SMALL))
    page.keyboard.press("?")
    expect(page.locator("#about")).to_be_visible()


def test_copy_link_confirms(show):
    page = show(model_of(SMALL))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    node(page, "bias").click()
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#notice")).to_have_text("Link copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.url


def test_keys_act_on_what_has_the_focus(show):
    page = show(model_of(BRANCH))
    find(page, "choice")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#find-list button").first).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator("#graph")).to_be_focused()
    expect_selected(page, "choice")
    page.click("#fit")
    page.keyboard.press("Enter")
    expect(page.locator("#details h2")).to_have_text("Subgraph")
    # Reached by the keyboard, a button keeps the focus.
    page.focus("#dark")
    page.keyboard.press("Enter")
    page.keyboard.press("Backspace")
    expect(page.locator("#dark")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#details h2")).to_have_text("Subgraph")


def test_back_returns_into_a_subgraph(show):
    page = show(model_of(BRANCH))
    node(page, "choice").dblclick()
    page.locator("#path button", has_text="else_branch").click()
    page.keyboard.press("Backspace")
    expect_selected(page, "choice")
    page.go_back()
    expect(node(page, "other")).to_have_count(1)


def test_a_narrow_screen_has_the_graph_and_one_panel(show):
    page = show(model_of(SMALL), model_of(SMALL.replace("0.25", "0.75")), viewport={"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    area = page.locator("#graph").bounding_box()
    assert area["width"] == 375
    assert area["height"] > 250
    for each in page.locator("header button:visible").all():
        expect(each).to_be_in_viewport(ratio=1)
    expect(rows(page)).to_be_in_viewport()
    page.locator("#tabs").get_by_text("Find").click()
    find(page, "product")
    node(page, "product").click()
    expect(page.locator("#details h2")).to_be_in_viewport()
    expect(page.locator("#details h2")).to_contain_text("MatMul")
