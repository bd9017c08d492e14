"""The viewer, in Chromium."""

import io
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import gerewrite
from conftest import missing
from gerewrite import Graph, Model, op
from helpers import ROOT, model_of, write

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

SMALL = """g (float[2,3] x) => (float[2,4] y) <float[3,4] w = {1,2,3,4,5,6,7,8,9,10,11,12}, float[4] b = {0.5,1,2,3}> {
    [product] p = MatMul(x, w)  [bias] s = Add(p, b)  [leak] y = LeakyRelu <alpha = 0.25> (s) }"""
BRANCH = """g (bool c, float[2] x) => (float[2] y) { [choice] y = If(c) <
    then_branch = yes () => (float[2] a) { [inner] a = Relu(x) },
    else_branch = no () => (float[2] b) { [other] b = Neg(x) }> }"""
PLUGIN = """
    from gerewrite import hookimpl, op, rule

    @rule(lambda x, w, b: op.MatMul(x, w) + b)
    def my_fusion(x, w, b):
        return op.Linear(x, w, b)

    @hookimpl
    def run_custom_pass_before_infer_shape():
        return [my_fusion]
"""


@pytest.fixture(scope="module")
def browser():
    import chromium

    with playwright.sync_playwright() as running:
        if not (path := chromium.find(running)):
            missing("Chromium is not installed; `make test` installs it")
        yield running.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, cli, tmp_path):
    """Open the page of a model, of a file, or of arguments for `view`. It must not err or ask the network."""
    context, faults = browser.new_context(viewport={"width": 1400, "height": 860}), []
    context.set_default_timeout(20_000)
    context.on("request", lambda it: it.url.startswith(("file:", "data:", "blob:")) or faults.append(it.url))

    def open_page(*subjects, link=""):
        path = tmp_path / "页 1.html"
        if isinstance(subjects[0], Model | Graph):
            gerewrite.view(*subjects).save(path)
        elif str(subjects[0]).endswith(".html"):
            path = tmp_path / subjects[0]
        else:
            outcome = cli("view", *subjects, "-o", path)
            assert outcome.status == 0, outcome.err
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(path.as_uri() + link)
        page.wait_for_selector("body[data-ready], iframe")
        return page

    yield open_page
    context.close()
    assert not faults


def node(page, name):
    return page.locator(f'.node[data-name="{name}"]')


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def strongest(colour):
    return "rgb"[np.argmax([float(part) for part in re.findall(r"[\d.]+", colour)[:3]])]


def camera(page):
    return [float(part) for part in re.findall(r"-?[\d.]+(?:e-?\d+)?", page.get_attribute("#scene", "transform"))]


def in_view(page, locator):
    box, area = locator.bounding_box(), page.locator("#graph").bounding_box()
    return all(0 < box[at] - area[at] < area[size] for at, size in (("x", "width"), ("y", "height")))


def chain(length, name=lambda index: f"n{index}", dialect="onnx"):
    graph = Graph("g", dialect=dialect)
    value = graph.add_input("x", "float32[2]")
    for index in range(length):
        value = op.Relu(value)
        value.producer.name = name(index)
    return graph.set_outputs([value])


def test_areas_selection_and_details(show):
    page = show(model_of(SMALL))
    for area in ("#graph", "#overview", "#details", "#find"):
        expect(page.locator(area)).to_be_visible()
    assert strongest(style(page.locator("#viewport"), "borderTopColor")) == "b"
    assert page.locator("text.shape").all_text_contents() == ["2,3", "2,4", "2,4", "2,4"]
    expect(node(page, "leak")).to_contain_text("output · float32")
    node(page, "leak").click()
    assert strongest(style(page.locator(".selected .outline"), "stroke")) == "g"
    expect(page.locator("#details")).to_contain_text(re.compile(r"leak.*LeakyRelu.*alpha0.25.*sfloat32.*\[2,4\].*y"))
    page.fill("#details-text", "ALPHA")
    expect(page.locator("#details mark")).to_have_text(["alpha"])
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


def test_scopes_fold(show):
    page = show(chain(12, lambda index: f"/block{index // 4}/n{index}"))
    page.click("#fold-all")
    expect(page.locator(".node.scope")).to_have_count(3)
    node(page, "block1").dblclick()
    expect(page.locator(".node.scope")).to_have_count(2)
    expect(node(page, "/block1/n5")).to_have_count(1)


def test_dark_mode_and_export(show):
    page = show(model_of(SMALL))
    light = style(page.locator("body"), "color")
    page.click("#dark")
    assert style(page.locator("body"), "color") != light
    saved = {}
    for kind in ("svg", "png"):
        with page.expect_download() as download:
            page.click(f"#export-{kind}")
        saved[kind] = Path(download.value.path()).read_bytes()
    assert "LeakyRelu" in ElementTree.fromstring(saved["svg"]).itertext()
    assert saved["png"].startswith(b"\x89PNG")


def test_a_pass_shows_its_rewrites(show):
    model_of(SMALL).save("m.onnx")
    page = show("m.onnx", "--plugin", write("p.py", PLUGIN), "--pass", "my_fusion")
    expect(page.locator("#rewrite-list button")).to_have_text([re.compile("my_fusionMatMul, Add → Gemm")])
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


def test_text_from_a_model_stays_text(show):
    name = "</script><img src=x onerror=document.title='taken'><!--$title"
    graph = chain(1, lambda _: name)
    graph.name = name
    page = show(graph)
    page.fill("#find-text", "onerror")
    page.click("#find-list button")
    expect(page.locator("#details")).to_contain_text(name)
    assert (page.locator("img").count(), page.title()) == (0, f"{name} · gerewrite")


def test_a_notebook_shows_a_graph(show):
    write("book.html", model_of(SMALL).graph._repr_html_())
    frame = show("book.html").frame_locator("iframe")
    node(frame, "bias").click()
    expect(frame.locator("#details h2")).to_contain_text("Add")


def test_a_large_graph_is_laid_out_in_part_and_searched_whole(show):
    page = show(chain(50_000))
    page.fill("#find-text", "n43210")
    page.keyboard.press("Enter")
    assert in_view(page, page.locator('.selected[data-name="n43210"]'))
    assert page.locator(".node").count() < 700


def test_real_files(show, real, minilm, tmp_path):
    page = show(real / "autoencoder.om", link="#node=generation/output")
    expect(page.locator("#details")).to_contain_text(re.compile(r"DT_FLOAT16.*NC1HWC0\[100,1,28,28,16\]"))
    page = show(real / "det1.prototxt", link="#node=conv2")
    expect(page.locator("#details")).to_contain_text("float32[16,10,3,3]")
    names = ("fuse_attention", "fuse_normalize")
    page = show(minilm, "--plugin", ROOT / "examples/fuse_transformer.py", "--pass", *names, "--no-verify")
    assert [page.locator("#rewrite-list b", has_text=name).count() for name in names] == [6, 13]
    expect(page.locator("#rewrite-count")).to_have_text("1 of 19 rewrites")
    assert (tmp_path / "页 1.html").stat().st_size < minilm.stat().st_size / 50


def test_without_a_file_the_user_chooses_one(cli, monkeypatch):
    model_of(SMALL).save("模型.onnx")
    monkeypatch.setattr("gerewrite.cli.view_command._has_screen", lambda: False)
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n"))
    assert "1  模型.onnx" in cli("view", "-o", "p.html").err
    assert "LeakyRelu" in Path("p.html").read_text(encoding="utf-8")
    assert cli("view").status == 2


def test_the_page_is_opened_and_never_overwrites_the_model(cli, monkeypatch):
    model_of(SMALL).save("m.onnx")
    opened = []
    monkeypatch.setenv("BROWSER", "any")
    monkeypatch.setattr("webbrowser.open", lambda address: not opened.append(address))
    assert opened == [Path(cli("view", "m.onnx", "--json").json["output"]).as_uri()]
    assert "it is the input" in cli("view", "m.onnx", "-o", "m.onnx").err
