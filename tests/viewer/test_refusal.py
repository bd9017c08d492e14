"""The page of a rewrite that was refused."""

from pathlib import Path

import numpy as np
import pytest

import gerewrite
from helpers import model_of, write

from .pages import expect, is_framed, node, rows, section, totals

MODEL = """g (float[2,3] x) => (float[2,3] y) {
    [first] a = Neg(x)  [second] b = Neg(a)  [rectify] c = Relu(b)  [last] y = Tanh(c) }"""
RULES = """
    from gerewrite import graph_pass, hookimpl, op, rule

    @rule(lambda x: -(-x))
    def right(x):
        return x

    @rule(lambda x: op.Relu(x))
    def wrong(x):
        return op.Abs(x)

    @rule(lambda x: op.Relu(x))
    def retyping(x):
        return op.Cast(x, to="int32")

    @rule(lambda x: op.Relu(x))
    def raising(x):
        raise KeyError("<b>absent</b>")

    @rule(lambda x: op.Relu(x))
    def endless(x):
        return op.Relu(op.Identity(x))

    @graph_pass(preserves="values")
    def bypassing(graph):
        [relu] = [node for node in graph.get_all_nodes() if node.type == "Relu"]
        graph.bypass(relu)

    @graph_pass(preserves="values")
    def half_right(graph):
        for name in ("rectify", "first"):
            graph.insert(op.Identity if name == "first" else op.Neg, after=graph.find_node_by_name(name).outputs[0])

    @hookimpl
    def run_custom_pass_after_infer_shape():
        return [right, wrong, retyping, raising, endless, bypassing, half_right]
"""


@pytest.fixture
def refuse(show, cli):
    def run(*arguments):
        model_of(MODEL).save("m.onnx")
        outcome = cli("view", "m.onnx", "--plugin", write("p.py", RULES), "-o", "p.html", "--pass", *arguments)
        assert outcome.status == 1
        assert "undone" in outcome.err
        return show("p.html")

    return run


def field(page, name):
    return section(page, "Worst element").locator(".row", has_text=name).locator("code").first.text_content()


def test_the_page_has_both_regions_the_input_and_the_worst_element(refuse):
    page = refuse("right", "wrong")
    assert totals(page) == {"refused": 1, "verified": 1, "of them proved": 1}
    expect(page.locator("#rewrite-count")).to_have_text("2 of 2 rewrites")
    expect(page.locator(".selected.added")).to_contain_text("Abs")
    expect(node(page, "rectify")).to_contain_class("removed")
    assert is_framed(page, page.locator(".node.related"))

    # NumPy is the judge of what the page says.
    x = np.array(section(page, "Failing input").locator(".elements > *").all_text_contents(), "float32").reshape(2, 3)
    worst = np.unravel_index(np.argmax(np.abs(x) - np.maximum(x, 0)), x.shape)
    assert field(page, "at").replace(" ", "") == f"c[{worst[0]},{worst[1]}]"
    assert (float(field(page, "before")), np.float32(field(page, "after"))) == (0, abs(x[worst]))
    expect(section(page, "Worst element")).to_be_in_viewport(ratio=1)


def test_a_graph_pass_is_refused_with_its_evidence(refuse):
    page = refuse("bypassing")
    expect(rows(page)).to_contain_text(["bypassingrefusedRelu removed"])
    assert float(field(page, "before")) != float(field(page, "after"))


def test_blame_among_the_edits_of_a_graph_pass_says_when_it_is_a_guess(refuse):
    page = refuse("half_right")
    assert totals(page) == {"refused": 1, "undone": 1}
    expect(page.locator(".selected.added")).to_contain_text("Neg")
    expect(page.locator("#details .card")).not_to_contain_text("guess")
    # The whole model shows only that one of the edits is wrong.
    np.savez("s.npz", x=np.float32([[1, 2, 3], [4, -5, 6]]))
    page = refuse("half_right", "--no-verify", "--sample", "s.npz")
    expect(page.locator("#details .card.refused")).to_contain_text("This is a guess")


def test_a_difference_in_the_whole_model_names_its_rewrite(refuse):
    np.savez("s.npz", x=np.float32([[1, 2, 3], [4, -5, 6]]))
    page = refuse("right", "wrong", "--no-verify", "--sample", "s.npz")
    assert totals(page) == {"refused": 1, "unverified": 1}
    expect(page.locator(".selected.added")).to_contain_text("Abs")
    assert field(page, "at").replace(" ", "") == "y[1,1]"
    assert float(field(page, "after")) == pytest.approx(np.tanh(5))
    expect(section(page, "Failing input").locator("b")).to_have_text("-5.0")


@pytest.mark.parametrize(
    ("rule", "cause"), [("retyping", "changed a type"), ("raising", "<b>absent</b>"), ("endless", "did not settle")]
)
def test_a_refusal_that_is_not_about_values_has_its_message(refuse, rule, cause):
    page = refuse(rule)
    assert totals(page)["refused"] == 1
    expect(page.locator("#details .card.refused")).to_contain_text(cause)
    expect(page.locator(".selected")).to_be_in_viewport()


def test_json_names_the_error_and_the_page(cli):
    model_of(MODEL).save("m.onnx")
    outcome = cli("view", "m.onnx", "--plugin", write("p.py", RULES), "--pass", "wrong", "-o", "p.html", "--json")
    assert outcome.status == 1
    assert "changed the values" in outcome.json["error"]
    assert Path(outcome.json["output"]).is_file()


def test_in_python_the_error_has_the_page(show):
    model = model_of(MODEL)
    before = model.to_onnx()
    with pytest.raises(gerewrite.PassError) as refusal:
        gerewrite.view(model, passes="wrong", plugins=[write("p.py", RULES)])
    assert model.to_onnx() == before
    refusal.value.page.save("p.html")
    assert totals(show("p.html")) == {"refused": 1}
