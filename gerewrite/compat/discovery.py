"""Finds the files that hold GE passes, and what they register."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gerewrite.errors import PluginError

if TYPE_CHECKING:
    from gerewrite.compat.passes import PassDescriptor

PATH_VARIABLE = "ASCEND_GE_PY_PASS_PATH"
_IMPORT = re.compile(rb"(?m)^[ \t]*(from[ \t]+ge[ \t.]|import[ \t]+ge\b)")


def listed_sources() -> list[Path]:
    """The files and packages that GE's variable names."""
    sources = []
    for entry in os.environ.get(PATH_VARIABLE, "").split(os.pathsep):
        if not entry.strip():
            continue
        path = Path(entry.strip())
        if path.is_dir():
            sources += sources_in(path)
        elif not path.exists():
            raise PluginError(f"{PATH_VARIABLE}: {path} does not exist")
        elif path.suffix != ".py":
            raise PluginError(f"{PATH_VARIABLE}: {path} is not a .py file")
        else:
            sources.append(path)
    return sources


def sources_in(folder: Path) -> list[Path]:
    """The files and packages of a folder. As in GE, it is read one level deep, in name order."""
    # Hidden files are no plugins either: macOS adds a ._NAME.py to each file that it copies.
    entries = (each for each in sorted(folder.iterdir()) if not each.name.startswith(("_", ".")))
    return [each for each in entries if (each.suffix == ".py" and each.is_file()) or (each / "__init__.py").is_file()]


def uses_ge(path: Path) -> bool:
    """Whether a plugin is written against GE's API for passes, and not one of ours that has its own use for `ge`."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    texts = [_ascii_of(file) for file in files if file.is_file()]
    if any(_IMPORT.search(text) and (b"passes" in text or b"gerewrite" not in text) for text in texts):
        return True
    # A plugin without a hook of ours may import `ge` by way of another module.
    return bool(texts) and not any(b"hookimpl" in text for text in texts)


def _ascii_of(file: Path) -> bytes:
    """The content of a file in UTF-8 or UTF-16, in a form in which ASCII words can be searched for."""
    return file.read_bytes().replace(b"\0", b"").removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF16_LE)


@contextlib.contextmanager
def registering(registry: dict[str, PassDescriptor]) -> Iterator[None]:
    """In the block, `ge` is importable and its passes go to `registry`."""
    from gerewrite.compat import importing, passes

    outer = passes.registry
    passes.registry = registry
    try:
        with importing.as_ge():
            yield
    finally:
        passes.registry = outer
