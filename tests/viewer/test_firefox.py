"""The page in Firefox, from a file. These are the things that browsers do in their own ways."""

import shutil

import pytest

import gerewrite
from helpers import model_of

from .firefox import BACKSPACE, ENTER, launched, wait_for
from .pages import BRANCH, SMALL

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return tmp_path_factory.mktemp("firefox")


@pytest.fixture(scope="module")
def firefox(profile):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed; it is in Debian's firefox-esr")
    with launched(program, profile) as running:
        yield running


def test_a_review_is_drawn_searched_and_saved(firefox, profile, tmp_path):
    gerewrite.view(model_of(SMALL), optimize=True).save(tmp_path / "页 1.html")
    firefox.open(tmp_path / "页 1.html")
    assert sorted(firefox.texts(".node.removed .type")) == ["Add", "MatMul"]
    assert firefox.texts(".selected.added .type") == ["Gemm"]
    is_in_view = """((view) => [...document.querySelectorAll(".node")]
        .map((node) => node.getBoundingClientRect()).every((box) =>
        box.width > 40 && view.left <= box.left && box.right <= view.right && box.bottom <= view.bottom,
    ))(document.querySelector("#graph").getBoundingClientRect())"""
    assert firefox.evaluate(is_in_view)
    firefox.type("#details-text", f"product{ENTER}")
    assert firefox.texts("#details-found")[0].startswith("2 of")

    firefox.click("#export-view")
    assert (
        wait_for(lambda: [each.read_bytes() for each in profile.glob("*.png") if each.stat().st_size])[0][:4]
        == b"\x89PNG"
    )
    firefox.click("#export-svg")
    [svg] = wait_for(lambda: [each.read_text() for each in profile.glob("*.svg") if each.stat().st_size])
    assert 'marker-end="url(#arrow)"' in svg


def test_keys_and_back_lead_in_and_out_of_a_subgraph(firefox, tmp_path):
    gerewrite.view(model_of(BRANCH)).save(tmp_path / "branch.html")
    firefox.open(tmp_path / "branch.html")
    firefox.type("#find-text", f"choice{ENTER}")
    firefox.click("#fit")
    firefox.press(ENTER)
    assert firefox.texts("#details h2") == ["Subgraph"]
    firefox.press(BACKSPACE)
    assert firefox.texts(".selected .type") == ["If"]
    firefox.call("Back")
    wait_for(lambda: firefox.texts("#details h2") == ["Subgraph"])
