"""The temporary files of a save, and the removal of what saves have left in a folder.

A run locks each temporary file while it needs it, so one that is not locked is left over. A *list* is a temporary
file that names weights files which may be of no use once its run has ended, however it ends.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf import text_encoding

from gerewrite.dialects.files import CHUNK
from gerewrite.dialects.wire import MAX_MESSAGE

CONTENT = ".tmp"
LIST = ".list"
_TEMPORARY = re.compile(r"\.gerewrite-[0-9a-f]{12}\.(tmp|list)")
_WEIGHTS_SUFFIXES = (".data", ".weight")
# A model that names a weights file does so under one of these keys. A log or a script that names it does not.
_KEYS = ("location", "file_path")
# More than the longest spelling of a name, with the key before it.
_OVERLAP = 8 << 10

if sys.platform == "win32":

    def _lock(file: BinaryIO) -> None:
        """An open file is its own lock, since it can be neither renamed nor deleted."""

    def _take_over(path: Path) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext(path.rename(path))

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX)

    @contextlib.contextmanager
    def _take_over(path: Path) -> Iterator[None]:
        """Hold the lock of a temporary file. Raises `OSError` if its run still does."""
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            yield


@contextlib.contextmanager
def temporary(folder: Path, suffix: str) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file, locked for the block. It is removed afterwards, unless it is a list, which `sweep` removes."""
    while True:
        path = folder / f".gerewrite-{os.urandom(6).hex()}{suffix}"
        try:
            with path.open("xb") as file:
                # On a file system without locks, no other run can take it for abandoned either.
                with contextlib.suppress(OSError):
                    _lock(file)
                # Another run may have swept it away before it was locked.
                if path.exists():
                    yield path, file
                    return
        finally:
            if suffix != LIST:
                with contextlib.suppress(OSError):
                    path.unlink()


def sweep(folder: Path, own: Path | None = None) -> None:
    """Remove the temporary files of runs that have ended, and the weights files on their lists that no model names.

    `own` is a list that the caller has finished with. What cannot be removed stays for a later run.
    """
    found = [path for path in folder.glob(".gerewrite-*") if _TEMPORARY.fullmatch(path.name) and _is_plain_file(path)]
    # The lists come last, since a model that was never put in its place names their files.
    for path in sorted(found, key=lambda path: path.suffix == LIST):
        with contextlib.suppress(OSError), contextlib.nullcontext() if path == own else _take_over(path):
            if path.suffix == LIST:
                listed = set(os.fsdecode(path.read_bytes()).split("\0")[:-1])
                for name in sorted(_unused(folder, listed)):
                    (folder / name).unlink()
            path.unlink()


def names_in(model: Path, names: Collection[str]) -> set[str]:
    """Those of some weights files that a file names, if it is a model.

    This searches the bytes, so that it also protects the weights of a model that we cannot load.
    """
    spellings = {spelling: word for word in (*names, *_KEYS) for spelling in _spellings(word)}
    suffixes = {spelling for name in names for spelling in _spellings(Path(name).suffix)}
    found: set[str] = set()
    with model.open("rb") as file:
        window = b""
        while chunk := file.read(CHUNK):
            window = window[-_OVERLAP:] + chunk
            # A model may have thousands of weights files, and most of a large file names none.
            if any(suffix in window for suffix in suffixes):
                found.update(word for spelling, word in spellings.items() if word not in found and spelling in window)
    return found.intersection(names) if found.intersection(_KEYS) else set()


def _spellings(word: str) -> set[bytes]:
    """A word as a binary file has it, as protobuf text escapes it, and within UTF-16 text of either byte order."""
    plain = os.fsencode(word)
    escaped = text_encoding.CEscape(plain, as_utf8=False)
    wide = (text.encode("utf-16-le", "replace").removesuffix(b"\0") for text in (word, escaped))
    return {plain, escaped.encode(), *wide}


def _unused(folder: Path, names: set[str]) -> set[str]:
    """Those of the names that are weights files in the folder, and that no model there names."""
    files = list(folder.iterdir())
    weights = {path for path in files if path.name in names and path.suffix in _WEIGHTS_SUFFIXES}
    unused = {path.name for path in weights if _is_plain_file(path)}
    for path in files:
        if not unused:
            break
        if path.is_symlink() and path.resolve().parent == folder:
            unused.discard(path.resolve().name)
        if path in weights or path.suffix == LIST or not path.is_file():
            continue
        try:
            if path.stat().st_size <= MAX_MESSAGE:
                unused -= names_in(path, unused)
        except FileNotFoundError:
            continue
        except OSError:
            # A file that we cannot read may name any of them.
            return set()
    return unused


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
