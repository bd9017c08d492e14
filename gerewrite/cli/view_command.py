"""`gerewrite view`."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import webbrowser
from argparse import Namespace
from pathlib import Path

from gerewrite.cli.main import show_error
from gerewrite.cli.output import Result, progress_display, say
from gerewrite.cli.pass_commands import brief_text, full_text
from gerewrite.errors import PassError, UsageError
from gerewrite.files import output_files
from gerewrite.viewer import viewing
from gerewrite.viewer.page import Page

_SUFFIXES = (".onnx", ".onnxtxt", ".om", ".air", ".prototxt", ".txt", ".pbtxt", ".json")
_OFFERED = 50


def view(arguments: Namespace) -> Result:
    """Write the page, and unless it is to be saved, open it. A refused rewrite gets a page too."""
    if arguments.output:
        output_files.check_writable(Path(arguments.output))
    subjects = [arguments.input or _choose()]
    if arguments.other:
        subjects.append(arguments.other)
    # A recipe may have options and plugins that are meant for other commands, so `view` must know of it.
    keywords = {**arguments.keywords, "recipe": getattr(arguments, "recipe", None)}
    try:
        with progress_display() as progress:
            page = viewing.view(*subjects, member=arguments.member, progress=progress, **keywords)
    except PassError as error:
        if error.page is None:
            raise
        show_error(error, arguments)
        return _show(error.page, arguments, error.to_dict(), error.exit_status)
    if page.report is None:
        return _show(page, arguments, {})
    named = keywords.get("passes", ())
    say(full_text(page.report, named) if keywords.get("optimize") else brief_text(page.report))
    return _show(page, arguments, page.report.to_dict())


def _show(page: Page, arguments: Namespace, data: dict[str, object], status: int = 0) -> Result:
    path = Path(arguments.output or Path(tempfile.mkdtemp(prefix="gerewrite-"), "view.html"))
    page.save(path)
    is_opened = not arguments.output and (_has_screen() or "BROWSER" in os.environ) and webbrowser.open(path.as_uri())
    return Result({**data, "output": str(path)}, f"{'opened' if is_opened else 'wrote'} {path}", status)


def _has_screen() -> bool:
    return sys.platform in ("darwin", "win32") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _choose() -> str:
    """Ask for a file: in a dialog if there can be one, and else on the terminal."""
    answer = _ask_in_dialog() if _has_screen() else None
    if answer is None:
        answer = _ask_on_terminal()
    if not answer:
        raise UsageError("no model was chosen; name one, as in `gerewrite view model.onnx`")
    return answer


def _ask_in_dialog() -> str | None:
    """The path, or "" if the user has cancelled. None if Tk is not installed, or cannot open the display."""
    with contextlib.suppress(Exception):
        from tkinter import Tk, filedialog

        Tk().withdraw()
        filetypes = [("Models", " ".join(_SUFFIXES)), ("All files", "*")]
        return filedialog.askopenfilename(title="Choose a model", filetypes=filetypes) or ""
    return None


def _ask_on_terminal() -> str:
    offered = sorted(path.name for path in Path().iterdir() if path.suffix.lower() in _SUFFIXES)[:_OFFERED]
    for number, name in enumerate(offered, 1):
        say(f"{number:3}  {name}")
    say("Which model? Give a number or a path:")
    # A terminal puts quotes around a file that is dropped on it.
    answer = sys.stdin.readline().strip().strip("'\"")
    if answer.isdecimal() and 0 < int(answer) <= len(offered):
        return offered[int(answer) - 1]
    return answer
