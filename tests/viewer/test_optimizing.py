"""`view --optimize`: all that `optimize` does, step by step."""

import json
import lzma
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import gerewrite
from helpers import model_of, write

from .pages import PLUGIN, SMALL, expect, is_framed, rows, section, totals, types_of
from .test_refusal import MODEL, RULES


def frame_in(path):
    """The page's data for the model after the run."""
    return json.loads(re.search(r'id="frame-1">(.*?)</script>', Path(path).read_text(encoding="utf-8"))[1])


def listed(frame, is_wanted):
    return Counter(each["rule"] for each in frame["rewrites"] if each["rule"] and is_wanted(each["verdict"]))


def counted(outcome, field):
    counts = Counter()
    for entry in outcome.json["passes"]:
        counts[entry["name"]] += entry[field]
    return +counts


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--without", "Gemm", "--skip", "remove_no_ops", "--opset", "20"],
        ["--dtype", "float16", "--output-type", "float16", "--out-nodes", "s"],
    ],
)
def test_the_page_lists_what_optimize_does_with_the_same_options(cli, options):
    text = SMALL.replace("[leak] y = LeakyRelu <alpha = 0.25> (s)", "i = Identity(s) t = Transpose(i) y = Transpose(t)")
    model_of(text).save("m.onnx")
    optimized = cli("optimize", "m.onnx", "-o", "o.onnx", "--json", *options)
    viewed = cli("view", "m.onnx", "--optimize", "-o", "p.html", "--json", *options)
    frame = frame_in("p.html")
    assert listed(frame, lambda verdict: verdict != "undone") == counted(optimized, "applied") != {}
    assert viewed.json["ops_after"] == optimized.json["ops_after"]
    # The steps account for every operator that has come or gone, also for those that an option has asked for.
    operators = Counter(optimized.json["ops_before"])
    for node in (node for graph in frame["graphs"] if graph["kind"] == "step" for node in graph["nodes"]):
        operators[node["type"]] += {"added": 1, "removed": -1}.get(node.get("status"), 0) * (node["kind"] == "op")
    assert {type: count for type, count in operators.items() if count} == optimized.json["ops_after"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("rule", "flags", "reason"),
    [
        ("wrong", [], "changed the values"),
        ("raising", [], "absent"),
        ("bypassing", [], "changed the values"),
        ("endless", ["--no-verify"], "did not settle"),
        ("wrong", ["--no-verify", "--sample", "s.npz"], "the whole model"),
    ],
)
def test_each_kind_of_undone_rewrite_is_listed_with_its_reason(cli, rule, flags, reason):
    model_of(MODEL).save("m.onnx")
    np.savez("s.npz", x=np.float32([[1, 2, 3], [4, -5, 6]]))
    options = ["--plugin", write("p.py", RULES), "--pass", "right", rule, "--on-error", "skip", *flags]
    outcome = cli("view", "m.onnx", "-o", "p.html", "--json", *options)
    frame = frame_in("p.html")
    assert outcome.status == 0
    assert listed(frame, lambda verdict: verdict == "undone") == counted(outcome, "undone") != {}
    assert listed(frame, lambda verdict: verdict != "undone") == {"right": 1}
    [message] = [each["refusal"]["message"] for each in frame["rewrites"] if "refusal" in each]
    assert reason in message
    assert {node["name"] for node in frame["graphs"][0]["nodes"] if node.get("status") == "removed"} == {
        "first",
        "second",
    }


def test_an_edit_in_place_is_listed_right_after_an_undone_pass(cli):
    plugin = """
        from gerewrite import graph_pass, hookimpl

        @graph_pass
        def failing(graph):
            raise KeyError("absent")

        @graph_pass(preserves="signature")
        def pruning(graph):
            weight = graph.find_node_by_name("product").inputs[1]
            weight.const = weight.const * (weight.const < 12)

        @hookimpl
        def run_custom_pass_after_infer_shape():
            return [failing, pruning]
    """
    model_of(SMALL).save("m.onnx")
    options = ["--plugin", write("p.py", plugin), "--pass", "failing", "pruning", "--on-error", "skip"]
    assert cli("view", "m.onnx", "-o", "p.html", *options).status == 0
    frame = frame_in("p.html")
    assert [(each["rule"], each["verdict"]) for each in frame["rewrites"]] == [
        ("failing", "undone"),
        ("pruning", "checked"),
    ]
    graph, node = frame["rewrites"][1]["at"]
    assert frame["graphs"][graph]["nodes"][node]["changes"] == [
        "value differs in 1 of 12 elements: [2,3] was 12.0, and is 0.0"
    ]


def test_an_undone_rewrite_shows_what_it_would_have_made(show):
    model_of(MODEL).save("m.onnx")
    plugin = write("p.py", RULES.replace("right, wrong, retyping, raising, endless, bypassing, half_right", "wrong"))
    page = show("m.onnx", "--optimize", "--plugin", plugin)
    assert totals(page)["undone"] == 1
    page.locator("#totals .undone").click()
    assert (types_of(page, "removed"), types_of(page, "added")) == (["Relu"], ["Abs"])
    expect(page.locator("#rewrite-list [aria-current=true] .why")).to_contain_text("changed the values")
    expect(section(page, "Worst element")).to_be_visible()


def test_an_attention_is_found_by_the_filter_and_shown_as_it_was_made(show, shared):
    packed = shared / "corpus/graphs/two_layers_smollm2_dynamo.onnx.xz"
    Path("m.onnx").write_bytes(lzma.decompress(packed.read_bytes()))
    page = show("m.onnx", "--optimize", "--assume", "usual", "--opset", "23", "--no-verify")
    expect(page.locator('#rewrite-rule option[value="fuse_attention"]')).to_have_text("fuse_attention: 2")
    page.select_option("#rewrite-rule", "fuse_attention")
    expect(rows(page)).to_have_count(2)
    replaced = ["Add", "IsNaN", "MatMul", "MatMul", "Mul", "Mul", "Softmax", "Where"]
    for number in (1, 2):
        expect(page.locator("#rewrite-count")).to_have_text(f"{number} of 2 matching rewrites")
        assert types_of(page, "removed") == replaced
        # A later rule replaces this Attention in turn.
        expect(page.locator(".selected.added .type")).to_have_text("Attention")
        assert is_framed(page, page.locator(".node"))
        keys = section(page, "Replaced").locator(".key").all_text_contents()
        assert sorted(key for key in keys if key != "Const") == replaced
        expect(section(page, "Made")).to_contain_text("Attention")
        page.click("#next-rewrite")
    page.select_option("#rewrite-rule", "")
    page.fill("#rewrite-text", "softmax Attention")
    expect(rows(page).locator("b")).to_have_text(["fuse_attention"] * 2)
    page.click("#leave-close-up")
    expect(page.locator(".selected.added .type")).to_have_text("Attention")


def test_optimize_is_a_keyword_and_leaves_the_model_alone():
    model = model_of(SMALL)
    before = model.to_onnx()
    assert gerewrite.view(model, optimize=True).report.ops_after == {"Gemm": 1, "LeakyRelu": 1}
    assert gerewrite.view(model, optimize=True, without="Gemm").report.ops_after["MatMul"] == 1
    assert model.to_onnx() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--plugin", "absent.py"], "absent.py: no such plugin file"),
        (["--plugin", "p.py"], "nothing of the plugin p.py runs"),
        (["m.onnx", "--plugin", "p.py"], "nothing of the plugin p.py runs"),
        (["--plugin", "p.py", "--pass", "remove_no_ops"], "nothing of the plugin p.py runs"),
        (["--plugin", "p.py", "--optimize", "--skip", "my_fusion"], "nothing of the plugin p.py runs"),
        (["--skip", "remove_no_ops"], "--skip is for --optimize"),
    ],
)
def test_what_would_have_no_effect_is_an_error(cli, arguments, words):
    model_of(SMALL).save("m.onnx")
    write("p.py", PLUGIN)
    outcome = cli("view", "m.onnx", *arguments, "-o", "p.html")
    assert (outcome.status, words in outcome.err, Path("p.html").exists()) == (2, True, False)


def test_a_plugin_that_only_declares_operators_need_not_run(cli):
    plugin = """
        from gerewrite import custom_op, op

        @custom_op(domain="acme")
        def Twice(x):
            return op.Concat(x, x, axis=0)
    """
    model_of(SMALL).save("m.onnx")
    assert cli("view", "m.onnx", "--plugin", write("p.py", plugin), "-o", "p.html").status == 0
