"""Finds the files that hold GE passes, and what they register."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gerewrite.errors import PluginError

PATH_VARIABLE = "ASCEND_GE_PY_PASS_PATH"
_IMPORT = re.compile(rb"(?m)^[ \t]*(from[ \t]+ge[ \t.]|import[ \t]+ge\b)")


def listed_sources() -> list[Path]:
    """The files and packages that GE's variable names."""
    sources = []
    for path in map(Path, filter(None, map(str.strip, os.environ.get(PATH_VARIABLE, "").split(os.pathsep)))):
        if not path.exists() or not (path.is_dir() or path.suffix == ".py"):
            raise PluginError(f"{PATH_VARIABLE}: {path} {'is not a .py file' if path.exists() else 'does not exist'}")
        sources += sources_in(path) if path.is_dir() else [path]
    return sources


def sources_in(folder: Path) -> list[Path]:
    """A folder is read one level deep, in name order."""
    entries = (each for each in sorted(folder.iterdir()) if not each.name.startswith("_"))
    return [each for each in entries if (each.suffix == ".py" and each.is_file()) or (each / "__init__.py").is_file()]


def uses_ge(path: Path) -> bool:
    """Whether a plugin is written against GE's API for passes, and not one of ours that has its own use for `ge`."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path] if path.is_file() else []
    texts = [
        each.read_bytes().replace(b"\0", b"").removeprefix(b"\xef\xbb\xbf").removeprefix(b"\xff\xfe") for each in files
    ]
    return any(_IMPORT.search(text) and (b"passes" in text or b"gerewrite" not in text) for text in texts) or (
        bool(texts) and not any(b"hookimpl" in text for text in texts)
    )


@contextlib.contextmanager
def registering(registry: dict[str, Any]) -> Iterator[None]:
    """In the block, `ge` is importable and its passes go to `registry`."""
    from gerewrite.compat import ge_modules, passes

    outer, passes.registry = passes.registry, registry
    try:
        with ge_modules.as_ge():
            yield
    finally:
        passes.registry = outer
