"""The undo journal: every change to a graph is one reversible entry here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from gerewrite.errors import EditError

# Stores a value under (subject, key), keeping every index in step.
Setter: TypeAlias = Callable[[Any, Any, Any], None]

_OWN_MODULES = ("gerewrite.", "collections.", "_collections_abc", "contextlib", "importlib.", "pluggy.", "runpy")


class Site(NamedTuple):
    """A line of a user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


# setter, subject, key, old value, new value, and who asked for it.
Entry: TypeAlias = tuple[Setter, Any, Any, Any, Any, Site | None]


def is_own_module(frame: Any) -> bool:
    """Whether a stack frame is gerewrite's, or that of a library which only passes its calls on."""
    return bool(frame.f_globals.get("__name__", "").startswith(_OWN_MODULES))


def calling_site() -> Site | None:
    """The innermost line on the stack that is not gerewrite's own."""
    frame: Any = sys._getframe(1)
    while frame is not None and is_own_module(frame):
        frame = frame.f_back
    return None if frame is None else Site(frame.f_code.co_filename, frame.f_lineno)


def _store_nothing(subject: object, key: object, value: object) -> None:
    """The setter of a label."""


class Journal:
    """Applies edits, and keeps them for as long as a savepoint is open."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # Grows with every edit and every undo, so equal revisions mean an unchanged graph.
        self.revision = 0
        # While set, edits are refused with this reason.
        self.locked: str | None = None
        # While set, edits are credited to this line, which saves walking the stack.
        self.site: Site | None = None
        # Called once, on the graph as it is before any edit.
        self.before_first_edit: Callable[[], None] | None = None
        self._marks: list[int] = []

    def write(self, setter: Setter, subject: Any, key: Any, old: Any, new: Any) -> None:
        """Make one change."""
        if self.locked:
            raise EditError(self.locked)
        if self.before_first_edit:
            self.start()
        self.revision += 1
        if self._marks:
            self.entries.append((setter, subject, key, old, new, self.site or calling_site()))
        setter(subject, key, new)

    def start(self) -> None:
        """Run `before_first_edit` now, if it has not run."""
        if self.before_first_edit:
            self.before_first_edit()
            self.before_first_edit = None

    def __enter__(self) -> int:
        """Open a savepoint, which undoes the block's edits if it raises. They nest. Gives the mark for `rollback`."""
        self._marks.append(mark := len(self.entries))
        return mark

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        mark = self._marks.pop()
        if error is not None:
            self.rollback(mark)
        if not self._marks:
            self.entries.clear()

    @contextmanager
    def keeping(self) -> Iterator[int]:
        """A savepoint that leaves the block's edits as they are if it raises."""
        mark = self.__enter__()
        try:
            yield mark
        finally:
            self.__exit__(None)

    def label(self, label: object) -> None:
        """Mark the present place. An undo takes the label with it."""
        self.entries.append((_store_nothing, label, None, None, None, None))

    def labels(self, mark: int) -> list[tuple[int, object]]:
        """The labels since `mark`, each with the mark just after it."""
        entries = enumerate(self.entries[mark:], mark + 1)
        return [(position, entry[1]) for position, entry in entries if entry[0] is _store_nothing]

    def edits(self, mark: int) -> list[Entry]:
        """The entries since `mark`, without the labels."""
        return [entry for entry in self.entries[mark:] if entry[0] is not _store_nothing]

    @contextmanager
    def travelling(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that undoes and redoes edits until the graph is as it was at a mark.

        The graph must not be edited in the block. What is undone when the block ends stays undone.
        """
        history = list(self.entries)

        def go_to(mark: int) -> None:
            self.rollback(mark)
            for entry in history[len(self.entries) : mark]:
                setter, subject, key, _, new, _ = entry
                self.revision += 1
                self.entries.append(entry)
                setter(subject, key, new)

        yield go_to

    def rollback(self, mark: int) -> None:
        """Undo every edit since `mark`."""
        while len(self.entries) > mark:
            setter, subject, key, old, _, _ = self.entries.pop()
            self.revision += 1
            setter(subject, key, old)
