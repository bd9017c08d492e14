"""Boxes, edges and the camera."""

import re

import pytest

from gerewrite import op
from helpers import ROOT, model_of

from .pages import SMALL, camera, chain, expect, expect_selected, node, section, strongest, style


def test_areas_selection_and_details(show):
    page = show(model_of(SMALL))
    for area in ("#graph", "#overview", "#details", "#find"):
        expect(page.locator(area)).to_be_visible()
    assert strongest(style(page.locator("#viewport"), "borderTopColor")) == "b"
    assert page.locator("text.shape").all_text_contents() == ["2,3", "2,4", "2,4", "2,4"]
    # An arrow points along the end of its edge, which is downwards.
    for path in page.locator(".edge").evaluate_all("edges => edges.map(edge => edge.getAttribute('d'))"):
        *_, x, y, end_x, end_y = map(float, re.findall(r"[\d.]+", path))
        assert (end_x, end_y > y) == (pytest.approx(x), True)
    expect(node(page, "leak")).to_contain_text("output · float32")
    node(page, "leak").click()
    assert strongest(style(page.locator(".selected .outline"), "stroke")) == "g"
    expect(page.locator("#details")).to_contain_text(re.compile(r"leak.*LeakyRelu.*sfloat32.*\[2,4\].*y.*alpha0.25"))
    page.fill("#details-text", "ALPHA")
    expect(section(page, "Attributes").locator("mark")).to_have_text(["alpha"])
    page.fill("#details-text", "gamma")
    expect(page.locator("#details-found")).to_have_text("Value not found")


def test_the_wheel_scrolls_and_with_ctrl_zooms(show):
    page = show(chain(60))
    (_, top, scale), outline = camera(page), page.locator("#viewport").bounding_box()
    page.mouse.move(300, 300)
    page.mouse.wheel(0, 400)
    page.wait_for_timeout(200)
    assert camera(page)[1:] == pytest.approx([top - 400, scale])
    assert page.locator("#viewport").bounding_box()["y"] > outline["y"]
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    page.wait_for_timeout(200)
    assert camera(page)[2] > scale


def test_constants_fold_into_their_reader(show):
    page = show(model_of(SMALL))
    expect(node(page, "w")).to_have_count(0)
    expect(node(page, "product")).to_contain_text("[3,4]")
    node(page, "bias").click()
    expect(page.locator("#details .preview")).to_contain_text("0.5, 1")
    page.click("#show-constants")
    expect(node(page, "w")).to_have_count(1)


def test_control_edges_and_streams(show, cli):
    graph = chain(3, dialect="ge")
    first, _, last = graph.find(op.Relu)
    graph.add_control_edge(first, last)
    page = show(graph)
    assert style(page.locator(".edge.control"), "strokeDasharray") != "none"
    model_of("g (float[2] x) => (float[2] y) { [a] p = Relu(x) [b] q = Neg(x) y = Add(p, q) }").save("m.onnx")
    assert cli("optimize", "m.onnx", "--pass", "parallelize_branches", "-o", "s.onnx").status == 0
    page = show("s.onnx")
    page.click("#by-stream")
    expect(page.locator("#streams .tag")).to_have_text(["no stream", "stream 0", "stream 1"])
    assert len({style(node(page, name).locator(".head"), "fill") for name in "ab"}) == 2


def test_real_files(show, real, minilm, tmp_path):
    page = show(real / "autoencoder.om", link="#node=generation/output")
    expect(page.locator("#details")).to_contain_text(re.compile(r"DT_FLOAT16.*NC1HWC0\[100,1,28,28,16\]"))
    page = show(real / "det1.prototxt", link="#node=conv2")
    expect(page.locator("#details")).to_contain_text("float32[16,10,3,3]")
    names = ("fuse_attention", "fuse_normalize")
    plugin = ROOT / "examples/fuse_transformer.py"
    page = show(minilm, "--plugin", plugin, "--pass", *names, "--no-verify", "--assume", "usual")
    assert [page.locator("#rewrite-list b", has_text=name).count() for name in names] == [6, 13]
    expect(page.locator("#rewrite-count")).to_have_text("1 of 19 rewrites")
    assert (tmp_path / "页 1.html").stat().st_size < minilm.stat().st_size / 50


def test_each_tensor_between_two_nodes_has_its_edge(show):
    page = show(
        model_of("""g (float[5] x) => (float[?] y) <int64[2] sizes = {2, 3}> {
        a, b = Split(x, sizes)  y = Concat <axis = 0> (b, a) }""")
    )
    assert sorted(page.locator("text.shape").all_text_contents()) == ["2", "3", "5", "5"]
    assert len(set(page.locator(".edge").evaluate_all("edges => edges.map(edge => edge.getAttribute('d'))"))) == 4
    first, second = (page.locator("text.shape", has_text=size).bounding_box() for size in "23")
    assert abs(first["x"] - second["x"]) > first["width"]


def test_many_tensors_between_two_nodes_are_counted(show):
    page = show(
        model_of("""g (float[6] x) => (float[6] y) <int64[6] sizes = {1, 1, 1, 1, 1, 1}> {
        a, b, c, d, e, f = Split(x, sizes)  y = Concat <axis = 0> (f, e, d, c, b, a) }""")
    )
    assert "6 tensors" in page.locator("text.shape").all_text_contents()


def test_a_control_edge_is_drawn_beside_a_data_edge(show):
    graph = chain(2, dialect="ge")
    graph.add_control_edge(*graph.find(op.Relu))
    page = show(graph)
    assert (page.locator(".edge.data").count(), page.locator(".edge.control").count()) == (3, 1)


def test_the_layout_can_be_horizontal(show):
    page = show(model_of(SMALL))
    node(page, "product").click()
    page.click("#horizontal")
    first, second = (node(page, name).bounding_box() for name in ("product", "leak"))
    assert first["x"] + first["width"] < second["x"]
    assert first["y"] == pytest.approx(second["y"], abs=3)
    page.keyboard.press("ArrowRight")
    expect_selected(page, "bias")


def test_a_long_formula_has_a_short_name_and_is_shown_on_request(show):
    page = show(
        model_of("""g (float[rows_of_the_first,192] a, float[rows_of_the_second,192] b) => (float[?,192] y) {
        [join] c = Concat <axis = 0> (a, b)  [last] y = Relu(c) }"""),
        link="#node=last",
    )
    assert page.locator("text.shape").all_text_contents().count("ƒ1,192") == 2
    formula = section(page, "Inputs").get_by_text("ƒ1 = rows_of_the_first+rows_of_the_second")
    expect(formula).to_be_hidden()
    section(page, "Inputs").get_by_text("formula").click()
    expect(formula).to_be_visible()


def test_no_edge_of_piper_hides_its_channels(show, piper):
    page = show(piper, link="#node=/dp/flows.7/convs/convs_1x1.0/Conv")
    labels = page.locator("text.shape").all_text_contents()
    assert any(",192," in label for label in labels)
    assert not [label for label in labels if label.endswith("…") or "broadcast(" in label]


def test_the_file_declares_what_inference_does_not_know(show):
    text = """g (float[N,8] x) => (float[?,?] y) <float[N,5] h, int64[2,found] i> {
        [own] h = acme.Strange(x)  [where] i = NonZero(h)  [cast] y = Cast <to = 1> (i) }"""
    page = show(model_of(text, imports=', "acme" : 1'), link="#node=cast")
    assert {"N,5", "2,found"} <= set(page.locator("text.shape").all_text_contents())
    expect(section(page, "Inputs")).to_contain_text("[2,found]as the file declares; inferred: [2,?]")
