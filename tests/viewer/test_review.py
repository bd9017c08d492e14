"""The rewrites of a run: their rules, their verdicts, and stepping through them."""

import re

import gerewrite
from helpers import ROOT, model_of, write

from .pages import BRANCH, PLUGIN, SMALL, camera, expect, expect_selected, find, is_framed, node, rows, section, totals

MIXED = """g (float[4] x) => (float[4] y) {
    [first] a = Neg(x)  [second] b = Neg(a)  [exp] c = Exp(b)  [log] d = Log(c)
    [strange] e = acme.Strange(d)  [idle] f = Identity(e)  [last] y = Relu(f) }"""
RULES = """
    from gerewrite import hookimpl, op, rule

    @rule(lambda x: -(-x))
    def double_negation(x):
        return x

    @rule(lambda x: op.Relu(x))
    def relu_to_max(x):
        return op.Max(x, 0)

    @rule(lambda x: op.Max(x, 0))
    def max_to_where(x):
        return op.Where(op.Less(x, 0), 0, x)

    @rule(lambda x: op.Log(op.Exp(x)), preserves="signature")
    def approximate(x):
        return op.Abs(x)

    @hookimpl
    def run_custom_pass_after_infer_shape():
        return [double_negation, relu_to_max, max_to_where, approximate]
"""


def run_on(show, text, *passes, flags=()):
    model_of(text, imports=', "acme" : 1').save("m.onnx")
    return show("m.onnx", "--plugin", write("p.py", RULES), "--pass", *passes, *flags)


def test_a_verdict_depends_on_the_checks(show):
    model_of(SMALL).save("m.onnx")
    arguments = "m.onnx", "--plugin", write("p.py", PLUGIN), "--pass", "my_fusion"
    page = show(*arguments)
    assert totals(page) == {"verified": 1, "of them proved in exact arithmetic": 1}
    expect(page.locator("#details .card")).to_contain_text("my_fusionproved in exact arithmetic")
    expect(page.locator("#whole-model")).to_contain_text("equal")
    page = show(*arguments, "--no-verify")
    assert totals(page) == {"unverified": 1}
    for place in (rows(page), page.locator("#details .card"), page.locator("#whole-model")):
        expect(place).to_contain_text("numeric checks are off")


def test_a_rule_that_only_removes_has_its_name(show):
    page = run_on(show, MIXED, "double_negation")
    expect(rows(page)).to_have_text([re.compile("double_negationproved2 Neg removed")])
    assert totals(page) == {"verified": 1, "of them proved": 1}
    assert all(is_framed(page, node(page, name)) for name in ("first", "second", "exp"))


def test_a_rule_that_claims_no_values_is_not_called_verified(show):
    page = run_on(show, MIXED, "approximate")
    assert totals(page) == {"values not claimed": 1}
    expect(page.locator("#details .card")).to_contain_text("no values were compared")


def test_a_result_that_was_replaced_in_turn_links_to_the_later_rewrite(show):
    page = run_on(show, SMALL.replace("LeakyRelu <alpha = 0.25>", "Relu"), "relu_to_max", "max_to_where")
    expect(rows(page).locator(".title")).to_have_text(["Relu → Max", "Max → Less, Where"])
    page.locator("#details .card").get_by_role("button", name="max_to_where").click()
    expect(page.locator("#rewrite-count")).to_have_text("2 of 2 rewrites")
    expect(page.locator(".selected.added")).to_contain_text("Where")


def test_a_step_in_a_subgraph_leads_there(show):
    page = run_on(show, BRANCH, "relu_to_max")
    expect(page.locator(".selected.added")).to_contain_text("Max")
    expect(page.locator(".node.removed")).to_have_attribute("data-name", "inner")
    page.click("#leave-close-up")
    expect(page.locator("#path")).to_contain_text("then_branch")


def test_find_names_the_rule_that_removed_a_node(show):
    page = run_on(show, MIXED, "double_negation", "relu_to_max")
    page.fill("#find-text", "second")
    expect(page.locator("#find-list .fate")).to_have_text("removed by double_negation")


def test_a_difference_whose_nodes_lie_far_apart_gets_a_close_up(show):
    steps = "  ".join(f"[step{index}] v{index + 1} = Tanh(v{index})" for index in range(40))
    text = f"""g (float[4] x) => (float[4] y) {{
        [first] a = Neg(x)  [second] v0 = Neg(a)  {steps}  [last] y = Add(v0, v40) }}"""
    model_of(text).save("a.onnx")
    model_of(text.replace("[first] a = Neg(x)  [second] v0 = Neg(a)", "").replace("v0", "x")).save("b.onnx")
    page = show("a.onnx", "b.onnx")
    expect(page.locator("#close-up")).to_contain_text(re.compile(r"without 3\d other nodes"))
    assert is_framed(page, page.locator(".node"))
    assert camera(page)[2] > 0.6
    assert [node(page, name).count() for name in ("first", "second", "step0", "last", "step20")] == [1, 1, 1, 1, 0]
    page.reload()
    expect(page.locator("#close-up")).to_be_visible()
    find(page, "step20")
    expect(page.locator("#close-up")).to_be_hidden()
    expect_selected(page, "step20")
    page.click("#next-rewrite")
    page.click("#leave-close-up")
    expect(node(page, "step20")).to_have_count(1)
    expect(page.locator(".selected.removed")).to_be_in_viewport()


def test_a_run_without_rewrites_says_why(show):
    page = run_on(show, SMALL, "double_negation")
    expect(page.locator("#rewrite-count")).to_have_text("0 rewrites")
    expect(section(page, "Report")).to_contain_text("double_negation: matched nothing")


def test_view_leaves_a_model_as_it_is(tmp_path):
    model = model_of(MIXED, imports=', "acme" : 1')
    before = model.to_onnx()
    page = gerewrite.view(model, passes="double_negation", plugins=[write(tmp_path / "p.py", RULES)])
    assert page.report.passes[0].applied == 1
    assert model.to_onnx() == before


def test_the_totals_are_the_terminals(show, cli, minilm):
    outcome = cli("view", minilm, "--pass", "merge_equal_constants", "-o", "p.html", "--json")
    [entry] = outcome.json["passes"]
    assert entry["applied"] > 100
    assert f"{entry['applied']} rewrites applied, {entry['verified']} verified" in outcome.err
    page = show("p.html")
    expect(page.locator("#rewrite-count")).to_have_text(f"1 of {entry['applied']} rewrites")
    assert totals(page)["verified"] == entry["verified"]
    expect(page.locator(".selected")).to_be_in_viewport()


def test_stepping_frames_an_attention_with_all_that_it_replaced(show, minilm):
    plugin = ROOT / "examples/fuse_transformer.py"
    page = show(minilm, "--plugin", plugin, "--pass", "fuse_attention", "--no-verify", "--assume", "usual")
    for layer in range(2):
        expect(page.locator(".selected.added .type")).to_have_text("Attention")
        assert f"layer.{layer}/" in page.get_attribute(".selected", "data-name")
        related = page.locator(".node.related")
        assert {"Softmax", "MatMul", "Transpose", "Attention"} <= set(related.locator(".type").all_text_contents())
        assert is_framed(page, related)
        title = rows(page).nth(layer).locator(".title")
        expect(title).to_contain_text("→ Attention")
        assert title.evaluate("it => it.scrollWidth <= it.clientWidth")
        page.keyboard.press("n")
