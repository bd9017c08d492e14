"""What the details say about a node."""

import re

import pytest

from gerewrite import Graph, op
from helpers import model_of

from .pages import SMALL, chain, expect, expect_selected, fan, in_view, named, node, section


def test_every_reader_is_listed(show):
    page = show(fan(30), link="#node=x")
    links = section(page, "Outputs").locator("button")
    expect(links).to_have_count(30)
    section(page, "Outputs").get_by_text("6 more").click()
    links.last.click()
    expect_selected(page, "relu29")


def test_the_search_opens_what_is_folded_away(show):
    page = show(fan(30), link="#node=x")
    page.fill("#details-text", "relu29")
    expect(page.locator("#details mark")).to_be_visible()


def test_a_result_after_one_that_is_left_out_keeps_its_readers(show):
    page = show(
        model_of("""g (float[2,3] x, float[3] s) => (float[2,1] y) {
        [norm] n, "", spread = LayerNormalization(x, s)  [reader] y = Neg(spread) }"""),
        link="#node=norm",
    )
    expect(section(page, "Outputs").locator(".row").last).to_contain_text(re.compile("2spread.*→ reader"))


def test_control_edges_lead_both_ways(show):
    graph = chain(3, dialect="ge")
    first, _, last = graph.find(op.Relu)
    graph.add_control_edge(first, last)
    page = show(graph, link="#node=n0")
    section(page, "Runs before").locator("button").click()
    expect_selected(page, "n2")
    section(page, "Runs after").locator("button").click()
    expect_selected(page, "n0")


def test_a_send_leads_to_its_recv_and_back(show):
    graph = chain(2, dialect="ge")
    for type, name, event in [("Send", "s0", 0), ("Send", "s1", 1), ("Recv", "r1", 1), ("Recv", "r0", 0)]:
        graph.add_node(type, name).attrs["event_id"] = event
    page = show(graph, link="#node=s0")
    expect(page.locator(".edge.event")).to_have_count(2)
    section(page, "Runs before").locator("button").click()
    expect_selected(page, "r0")
    section(page, "Runs after").locator("button").click()
    expect_selected(page, "s0")


def test_following_a_constant_outlines_that_constant(show):
    page = show(model_of(SMALL), link="#node=product")
    section(page, "Inputs").get_by_role("button", name="w").click()
    expect_selected(page, "w")
    assert in_view(page, node(page, "w"))
    expect(node(page, "b")).to_have_count(0)
    page.click("#graph", position={"x": 5, "y": 5})
    node(page, "w").click()
    page.keyboard.press("ArrowDown")
    expect_selected(page, "product")


def test_inputs_and_outputs_come_before_a_compilers_attributes(show, real):
    page = show(real / "unet_AfterInsertEventNodes.txt", link="#node=conv2d_1/kernel/Assign")
    expect(section(page, "Inputs")).to_be_in_viewport(ratio=1)
    expect(section(page, "Outputs")).to_be_in_viewport(ratio=1)
    expect(section(page, "Attributes")).to_contain_text("tvm_magic")


@pytest.mark.parametrize(("opset", "version", "words"), [(12, 11, "coerced into"), (17, 13, "ReduceSum(Exp(input)")])
def test_an_onnx_operator_has_the_documentation_of_its_opset(show, opset, version, words):
    graph = Graph("g", opset=opset)
    graph.set_outputs([named(op.Softmax(graph.add_input("x", "float32[2,3]"), axis=1), "soft")])
    documentation = section(show(graph, link="#node=soft"), "Documentation")
    expect(documentation.locator("p").first).to_contain_text("The operator computes the")
    expect(documentation.locator("summary")).to_have_text(f"More on Softmax, version {version}")
    expect(documentation).to_contain_text(words)


def test_a_ge_operator_does_not_borrow_onnxs_documentation(show):
    page = show(chain(1, dialect="ge"), link="#node=n0")
    expect(page.locator("#details h3")).to_have_text(["Inputs", "Outputs"])


def test_the_search_steps_through_a_long_list_to_its_end(show):
    graph = chain(1, dialect="ge")
    graph.find_node_by_name("n0").attrs["labels"] = [f"label{index}" for index in range(3000)]
    page = show(graph, link="#node=n0")
    page.fill("#details-text", "label299")
    found, current = page.locator("#details-found"), page.locator("mark.current")
    expect(found).to_have_text("1 of 11")
    for key, place in [("Enter", 2), ("Shift+Enter", 1), ("Shift+Enter", 11)]:
        page.keyboard.press(key)
        expect(found).to_have_text(f"{place} of 11")
        expect(current).to_be_in_viewport()
    assert current.evaluate("mark => mark.nextSibling.data") == "9]"
