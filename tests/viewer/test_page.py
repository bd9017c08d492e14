"""The page as a file and in a notebook, and the command that writes it."""

import html
import io
from pathlib import Path

import gerewrite
from helpers import model_of, write

from .pages import BRANCH, SMALL, chain, expect, expect_selected, node


def test_text_from_a_model_stays_text(show):
    name = "</script><img src=x onerror=document.title='taken'><!--$title"
    graph = chain(1, lambda _: name)
    graph.name = name
    page = show(graph)
    page.fill("#find-text", "onerror")
    page.click("#find-list button")
    expect(page.locator("#details")).to_contain_text(name)
    assert (page.locator("img").count(), page.title()) == (0, f"{name} · gerewrite")


def test_the_page_works_alone_from_a_file_without_a_network(show, tmp_path):
    folder = tmp_path / "my 模型 #1"
    folder.mkdir()
    gerewrite.view(model_of(SMALL)).save(folder / "page.html")
    assert [path.name for path in folder.iterdir()] == ["page.html"]
    page = show(folder / "page.html")
    page.context.set_offline(True)
    node(page, "bias").click()
    page.reload()
    expect_selected(page, "bias")
    assert page.url == f"{(folder / 'page.html').as_uri()}#node=bias"


def test_a_notebook_shows_each_graph_in_a_frame_of_its_own(show):
    cells = [model_of(SMALL)._repr_html_(), model_of(BRANCH).graph._repr_html_()]
    write("book.html", "<meta charset=utf-8>" + "".join(cells))
    book = show("book.html")
    first, second = (book.locator("iframe").nth(index).content_frame for index in range(2))
    node(first, "bias").click()
    first.locator("#dark").click()
    node(second, "choice").dblclick()
    expect(first.locator("#details h2")).to_have_text("Add")
    expect(second.locator("#details h2")).to_have_text("Subgraph")
    expect(second.locator("#dark")).to_have_attribute("aria-pressed", "false")
    assert book.url.endswith("book.html")
    with book.expect_download() as download:
        first.locator("#export-svg").click()
    assert download.value.suggested_filename.endswith(".svg")


def test_a_notebook_cell_that_was_hidden_shows_its_graph(show):
    write("book.html", f"<meta charset=utf-8><div hidden>{model_of(SMALL)._repr_html_()}</div>")
    book = show("book.html")
    book.locator("div").evaluate("cell => { cell.hidden = false }")
    frame = book.locator("div iframe").content_frame
    for name in ("x", "y"):
        expect(node(frame, name)).to_be_in_viewport(ratio=1)


def test_a_frame_that_gets_its_size_without_a_resize_event_shows_its_graph(show):
    """Chromium sends none if the size comes before the frame's first layout."""
    deaf = "<script>addEventListener('resize', (event) => event.stopImmediatePropagation())</script>"
    cell = model_of(SMALL)._repr_html_().replace(html.escape("<head>"), html.escape(f"<head>{deaf}"), 1)
    assert html.escape(deaf) in cell
    write("book.html", f"<meta charset=utf-8><div hidden>{cell}</div>")
    book = show("book.html")
    frame = book.locator("div iframe").content_frame
    expect(frame.locator("#graph")).to_be_attached()
    book.locator("div").evaluate("cell => { cell.hidden = false }")
    node(frame, "bias").click()
    expect(frame.locator("#details h2")).to_have_text("Add")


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
