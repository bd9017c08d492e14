"""One browser for all of the viewer's tests. Each test has a context of its own, and opens its pages from files."""

import pytest

import gerewrite
from conftest import missing
from gerewrite import Graph, Model

LAPTOP = {"width": 1366, "height": 700}


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    import chromium

    with playwright.sync_playwright() as running:
        if not (path := chromium.find(running)):
            missing("Chromium is not installed; `make test` installs it")
        yield running.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, cli, tmp_path):
    """Open the page of a model, of a file, or of arguments for `view`. It must not err or ask the network."""
    context = browser.new_context(viewport=LAPTOP)
    faults = []
    context.set_default_timeout(20_000)
    context.on("request", lambda it: it.url.startswith(("file:", "data:", "blob:")) or faults.append(it.url))

    def open_page(*subjects, link="", viewport=None):
        path = tmp_path / "页 1.html"
        if isinstance(subjects[0], Model | Graph):
            gerewrite.view(*subjects).save(path)
        elif str(subjects[0]).endswith(".html"):
            path = tmp_path / subjects[0]
        else:
            outcome = cli("view", *subjects, "-o", path)
            assert outcome.status == 0, outcome.err
        page = context.new_page()
        if viewport:
            page.set_viewport_size(viewport)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(path.as_uri() + link)
        page.wait_for_selector("body[data-ready], iframe", state="attached")
        return page

    yield open_page
    context.close()
    assert not faults
