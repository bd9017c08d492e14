"""What a pass, a second file or a stage has changed."""

import re

import pytest

from helpers import model_of, write

from .pages import BRANCH, PLUGIN, SMALL, expect, node, section, strongest, style


def test_a_pass_shows_its_rewrites(show):
    model_of(SMALL).save("m.onnx")
    page = show("m.onnx", "--plugin", write("p.py", PLUGIN), "--pass", "my_fusion")
    expect(page.locator("#rewrite-list button")).to_have_text(
        [re.compile("my_fusionproved in exact arithmeticMatMul, Add → Gemm")]
    )
    expect(page.locator(".node.removed")).to_have_count(2)
    expect(page.locator(".node.added.selected")).to_contain_text("Gemm")
    expect(page.locator("#details")).to_contain_text(re.compile("made bymy_fusionreplaces(productbias|biasproduct)"))
    fills = [style(page.locator(f".node.{kind} .head").first, "fill") for kind in ("added", "removed")]
    assert list(map(strongest, fills)) == ["g", "r"]
    page.select_option("#stage", index=0)
    expect(page.locator(".node.added, .node.removed")).to_have_count(0)


def test_two_files_and_stepping(show):
    model_of(SMALL).save("a.onnx")
    model_of(
        SMALL.replace("0.25", "0.75")
        .replace("MatMul(x, w)", "MatMul(r, w)")
        .replace("[product]", "[new] r = Abs(x) [product]")
    ).save("b.onnx")
    page = show("a.onnx", "b.onnx")
    expect(page.locator("#rewrite-count")).to_have_text("1 of 2 rewrites")
    expect(page.locator(".selected.added")).to_have_attribute("data-name", "new")
    page.keyboard.press("n")
    expect(page.locator(".selected.changed")).to_have_attribute("data-name", "leak")
    expect(page.locator("#details")).to_contain_text("alpha was 0.25, and is 0.75")


@pytest.mark.parametrize("format", ["ge_proto", "onnx"])
def test_a_folder_of_dumps_says_which_stage_changed_a_node(show, cli, monkeypatch, format):
    model_of(SMALL).save("m.onnx")
    for name, value in {"GE_GRAPH": "1", "GRAPH_LEVEL": "1", "GRAPH_PATH": "dumps", "GRAPH_FORMAT": format}.items():
        monkeypatch.setenv(f"DUMP_{name}", value)
    assert cli("optimize", "m.onnx", "-o", "o.onnx").status == 0
    page = show("dumps")
    [stage] = [each for each in page.locator("#stage option").all_text_contents() if "change" in each]
    assert "PrepareAfterPrepareOptimize" in stage
    node(page, "bias").click()
    page.locator("#details .row", has_text="removed").locator("button").click()
    assert page.locator("#stage option:checked").text_content() == stage
    expect(page.locator(".node.added")).to_contain_text(["Gemm"])


def test_a_changed_weight_is_a_change_as_in_diff(show, cli):
    model_of(SMALL).save("a.onnx")
    model_of(SMALL.replace("11,12}", "11,13}")).save("b.onnx")
    page = show("a.onnx", "b.onnx")
    expect(page.locator("#rewrite-count")).to_have_text("1 of 1 rewrite")
    expect(page.locator(".selected.changed")).to_have_attribute("data-name", "w")
    change = section(page, "Changes").locator("p").text_content()
    assert change == "value differs in 1 of 12 elements: [2,3] was 12.0, and is 13.0"
    assert change in cli("diff", "a.onnx", "b.onnx").out
    expect(node(page, "b")).to_have_count(0)


@pytest.mark.parametrize(
    ("text", "opset", "words"),
    [
        (SMALL, 18, "No difference"),
        (SMALL, 19, "The opset was 18, and is 19"),
        (SMALL.replace("(float[2,4] y)", "(float[2,4] y, float[2,4] p)"), 18, "outputs was ['y'], and is ['y', 'p']"),
    ],
)
def test_models_that_differ_in_no_node_say_so(show, text, opset, words):
    page = show(model_of(SMALL, opset=18), model_of(text, opset=opset))
    expect(page.locator("#differences")).to_contain_text(words)
    expect(page.locator("#differences")).to_be_in_viewport()


def test_a_node_in_a_removed_branch_has_its_history(show, cli):
    model_of(BRANCH.replace("bool c, ", "").replace(" { [choice]", " <bool c = {1}> { [choice]")).save("m.onnx")
    assert cli("optimize", "m.onnx", "-o", "o.onnx", "--dump-graph-path", "dumps").status == 0
    page = show("dumps", link="#node=other")
    section(page, "History").locator(".row", has_text="removed").locator("button").click()
    expect(page.locator(".selected.removed")).to_have_attribute("data-name", "other")
    expect(page.locator("#path")).to_contain_text("choice")
