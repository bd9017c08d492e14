"""`gerewrite view`."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import webbrowser
from argparse import Namespace
from pathlib import Path

from gerewrite.cli.dump_folders import stages_of
from gerewrite.cli.models import open_model, pass_keywords
from gerewrite.cli.output import Result, say
from gerewrite.dialects import output_files
from gerewrite.errors import UsageError
from gerewrite.pipeline.apply import apply
from gerewrite.viewer.page import Page

_SUFFIXES = (".onnx", ".onnxtxt", ".om", ".air", ".prototxt", ".txt", ".pbtxt", ".json")
_OFFERED = 50


def view(arguments: Namespace) -> Result:
    """Write the page, and unless it is to be saved, open it."""
    if arguments.output:
        output_files.check_writable(Path(arguments.output))
    arguments.input = arguments.input or _choose()
    page = _page(arguments)
    path = Path(arguments.output or Path(tempfile.mkdtemp(prefix="gerewrite-"), "view.html"))
    page.save(path)
    is_opened = not arguments.output and (_has_screen() or "BROWSER" in os.environ) and webbrowser.open(path.as_uri())
    return Result({"output": str(path)}, f"{'opened' if is_opened else 'wrote'} {path}")


def _page(arguments: Namespace) -> Page:
    first = Path(arguments.input)
    if sum(map(bool, (arguments.other, arguments.passes, first.is_dir()))) > 1:
        raise UsageError("view takes one of: two files, a file and --pass, a folder of dumps")
    if first.is_dir():
        return Page(first.resolve().name, stages_of(first), start=0)
    stages = [(first.name, open_model(arguments).graph)]
    if arguments.other:
        stages.append((Path(arguments.other).name, open_model(arguments, arguments.other).graph))
        return Page(" → ".join(name for name, _ in stages), stages)
    if arguments.passes:
        model = open_model(arguments)
        say(str(apply(model, arguments.passes, **pass_keywords(arguments))))
        stages = [("before", stages[0][1]), (f"after {', '.join(arguments.passes)}", model.graph)]
    return Page(first.name, stages)


def _has_screen() -> bool:
    return sys.platform in ("darwin", "win32") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _choose() -> str:
    """Ask for a file: in a dialog if there can be one, and else on the terminal."""
    answer = None
    with contextlib.suppress(Exception):
        if _has_screen():
            from tkinter import Tk, filedialog

            Tk().withdraw()
            answer = (
                filedialog.askopenfilename(
                    title="Choose a model", filetypes=[("Models", " ".join(_SUFFIXES)), ("All files", "*")]
                )
                or ""
            )
    if answer is None:
        offered = sorted(path.name for path in Path().iterdir() if path.suffix.lower() in _SUFFIXES)[:_OFFERED]
        say(
            "\n".join(
                [
                    *(f"{number:3}  {name}" for number, name in enumerate(offered, 1)),
                    "Which model? Give a number or a path:",
                ]
            )
        )
        answer = sys.stdin.readline().strip().strip("'\"")
        answer = offered[int(answer) - 1] if answer.isdecimal() and 0 < int(answer) <= len(offered) else answer
    if not answer:
        raise UsageError("no model was chosen; name one, as in `gerewrite view model.onnx`")
    return answer
