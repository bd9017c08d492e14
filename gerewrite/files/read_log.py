"""What a run has read, so that it writes over none of it."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple


class FileUse(enum.Enum):
    """What a file is to a run, in the words of a message."""

    MODEL = "the input"
    WEIGHTS = "a weights file of the input"
    PLUGIN = "a plugin"
    CODE = "Python code that this run uses"
    OTHER = "a file that this run reads"


class Reading(NamedTuple):
    """A file that has been read, by its real path."""

    path: Path
    use: FileUse
    # For a model, its format. For weights, the model that they belong to.
    format: str = ""
    owner: Path | None = None


_logs: ContextVar[tuple[list[Reading], ...]] = ContextVar("gerewrite.read_logs", default=())


@contextlib.contextmanager
def recording(earlier: Iterable[Reading] = ()) -> Iterator[list[Reading]]:
    """Collect what the block reads. Nothing that is written within it replaces any of that, or of `earlier`."""
    log = list(earlier)
    token = _logs.set((*_logs.get(), log))
    try:
        yield log
    finally:
        _logs.reset(token)


def note(path: Path, use: FileUse = FileUse.OTHER, format: str = "", owner: Path | None = None) -> None:
    """Record that a file has been read."""
    reading = Reading(Path(os.path.realpath(path)), use, format, owner and Path(os.path.realpath(owner)))
    for log in _logs.get():
        log.append(reading)


def readings() -> list[Reading]:
    """All that the run has read."""
    return [each for log in _logs.get() for each in log]


def readings_of(path: Path) -> list[Reading]:
    """Each time that the run has read this file, under whatever name."""
    if not _logs.get() or not path.exists():
        return []
    found = [each for each in readings() if is_same_file(each.path, path)]
    return found or [Reading(file, FileUse.CODE) for file in _imported(path)]


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two paths lead to one file, or would once it is written."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))


def _imported(path: Path) -> Iterator[Path]:
    """The file, if it is that of a loaded module, as one that a plugin imports is."""
    if path.resolve().suffix.lower() != ".py":
        return
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute() and is_same_file(Path(file), path):
            yield Path(file)


@contextlib.contextmanager
def keeping_folder() -> Iterator[None]:
    """Come back to the working folder after a plugin's code, so that relative paths keep their meaning."""
    with contextlib.ExitStack() as stack:
        # A folder that has been deleted has no paths to keep.
        with contextlib.suppress(OSError):
            stack.enter_context(contextlib.chdir(Path.cwd()))
        yield
