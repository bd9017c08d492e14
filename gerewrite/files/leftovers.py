"""The lock and the temporary files of a save, and the removal of what saves leave behind.

They share a *prefix*, which follows from the output's name. Whoever holds its lock may remove the others. One is a
*list* of the weights files that may be of no use once the save has ended, however it ends.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf import text_encoding

from gerewrite.files.reading import CHUNK
from gerewrite.files.wire import MAX_MESSAGE

if TYPE_CHECKING:
    from filelock import BaseFileLock

_TEMPORARY = re.compile(r"(\.gerewrite-[0-9a-f]{12})\.(lock|list|[0-9a-f]*\.?tmp)")
# A model that names a weights file does so under one of these keys. A log or a script that names it does not.
_KEYS = ("location", "file_path")
# More than the longest spelling of a name, with the key before it.
_OVERLAP = 8 << 10


@contextlib.contextmanager
def claiming(output: Path) -> Iterator[Path]:
    """Be the only run that writes `output`, and clear its folder of what killed runs have left. Gives the prefix."""
    matches = (_TEMPORARY.fullmatch(path.name) for path in output.parent.glob(".gerewrite-*"))
    for other in {match[1] for match in matches if match}:
        with contextlib.suppress(OSError), _lock(output.parent / other).acquire(timeout=0):
            _clear(output.parent / other)
    prefix = output.parent / f".gerewrite-{hashlib.sha256(os.fsencode(output.name.lower())).hexdigest()[:12]}"
    with contextlib.ExitStack() as stack:
        # Some network file systems have no locks.
        with contextlib.suppress(OSError):
            stack.enter_context(_lock(prefix))
        stack.callback(_clear, prefix)
        yield prefix


def _lock(prefix: Path) -> BaseFileLock:
    # It takes long to import, and most commands write nothing.
    from filelock import FileLock

    # Any user who may write the output must be able to take its lock.
    return FileLock(f"{prefix}.lock", mode=0o666)


def _clear(prefix: Path) -> None:
    """Remove the temporary files, and the listed weights that are ours and unused. What cannot be removed stays."""
    folder, listing = prefix.parent, Path(f"{prefix}.list")
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{prefix.name}*.tmp"):
            path.unlink()
        listed = set(os.fsdecode(listing.read_bytes()).split("\0"))
        for name in _unused(folder, {path.name for path in folder.iterdir() if path.name in listed and _is_ours(path)}):
            (folder / name).unlink()
    for path in (listing, Path(f"{prefix}.lock")):
        with contextlib.suppress(OSError):
            path.unlink()


def note(prefix: Path, name: str) -> None:
    """Put a weights file on the list."""
    with Path(f"{prefix}.list").open("ab") as file:
        file.write(os.fsencode(name) + b"\0")


def mark(path: Path, name: str) -> None:
    """Mark a weights file as one that we wrote under that name.

    The formats have no room for a mark, so it is the fraction of a second in the modification time. It is lost, as it
    should be, once the file is written to, renamed or write-protected.
    """
    status = path.stat()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, _marked_time(name, status, int(status.st_mtime) - 1)))


def _marked_time(name: str, status: os.stat_result, second: int) -> int:
    digest = hashlib.sha256(f"{name} {status.st_size} {status.st_mode & stat.S_IWUSR} {second}".encode()).digest()
    # NTFS counts in steps of 100 ns.
    return second * 10**9 + int.from_bytes(digest) % 10**7 * 100


def _is_ours(path: Path) -> bool:
    status = path.lstat()
    return status.st_mtime_ns == _marked_time(path.name, status, status.st_mtime_ns // 10**9)


def _unused(folder: Path, names: set[str]) -> set[str]:
    """Those of the weights files that no link in the folder leads to, and no model there names, such as a copy."""
    unused = set(names)
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if unused and path.name not in names and path.is_file():
                unused.discard(path.resolve().name)
                unused -= names_in(path, unused)
    return unused


def names_in(model: Path, names: Collection[str]) -> set[str]:
    """Those of some weights files that a file names. This searches the bytes, so it need not be a model that loads."""
    if not names or model.stat().st_size > MAX_MESSAGE:
        return set()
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
