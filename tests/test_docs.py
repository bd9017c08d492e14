"""Runs each page's examples in order, in one folder.

A block whose first line is `# name.py` or `# name.toml` is saved under that name. In a console block, `...`
stands for any text.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

from effort import shorten_default_searches
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|toml|console)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples(page, cli, tmp_path, monkeypatch, request):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shorten_default_searches(monkeypatch)
    monkeypatch.syspath_prepend(tmp_path)
    if any("minilm.onnx" in text for _, text in blocks(page)):
        (tmp_path / "minilm.onnx").symlink_to(request.getfixturevalue("minilm"))
    scope = {"__name__": "docs"}
    for language, text in blocks(page):
        if language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                output = run(shlex.split(command), cli)
                pattern = ".*".join(re.escape(part.strip("\n")) for part in expected.split("..."))
                assert re.fullmatch(pattern, output.strip("\n"), re.S), f"$ {command}\n{output}"
        elif named := re.match(r"# ([\w/]+\.(?:py|toml))\n", text):
            (tmp_path / named[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec"), scope)


def run(words, cli):
    if words[0] == "gerewrite":
        outcome = cli(*words[1:])
        return outcome.err + outcome.out
    assert words[0] == "pytest"
    return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == page, "run `make docs`"
