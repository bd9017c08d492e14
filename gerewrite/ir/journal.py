"""The undo journal: every change to a graph is one reversible entry here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

from gerewrite.errors import EditError

Subject = TypeVar("Subject")
Stored = TypeVar("Stored")

_OWN_MODULES = ("gerewrite.", "collections.", "_collections_abc", "contextlib", "importlib.", "pluggy.", "runpy")


class SourceLine(NamedTuple):
    """A line of a user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Edit(Generic[Subject, Stored]):
    """One reversible change: something about `subject` goes from `old` to `new`. Each kind is a subclass."""

    __slots__ = ("subject", "old", "new", "site")

    def __init__(self, subject: Subject, old: Stored, new: Stored) -> None:
        self.subject = subject
        self.old = old
        self.new = new
        # The line that asked for it.
        self.site: SourceLine | None = None

    def store(self, value: Stored) -> None:
        """Put `value` in place, and keep every index in step: `new` makes the edit, and `old` undoes it."""
        raise NotImplementedError

    def parts(self) -> Sequence[Edit[Any, Any]]:
        """The primitive edits that it amounts to."""
        return (self,)


class Label(Edit[object, None]):
    """A mark in the journal, which changes nothing."""

    __slots__ = ()

    def store(self, value: None) -> None:
        pass

    def parts(self) -> Sequence[Edit[Any, Any]]:
        return ()


def is_own_module(frame: FrameType) -> bool:
    """Whether a stack frame is gerewrite's, or that of a library which only passes its calls on."""
    return bool(frame.f_globals.get("__name__", "").startswith(_OWN_MODULES))


def calling_site() -> SourceLine | None:
    """The innermost line on the stack that is not gerewrite's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own_module(frame):
        frame = frame.f_back
    return None if frame is None else SourceLine(frame.f_code.co_filename, frame.f_lineno)


class Journal:
    """Applies edits, and keeps them for as long as a savepoint is open."""

    def __init__(self) -> None:
        self.entries: list[Edit[Any, Any]] = []
        # Grows with every edit and every undo, so equal revisions mean an unchanged graph.
        self.revision = 0
        # Whether each rewrite leaves a label, for a caller that keeps a savepoint open to review them.
        self.lists_rewrites = False
        self._locked: str | None = None
        self._site: SourceLine | None = None
        self._before_first_edit: Callable[[], None] | None = None
        self._marks: list[int] = []

    def write(self, edit: Edit[Any, Any]) -> None:
        """Make one change."""
        if self._locked:
            raise EditError(self._locked)
        if self._before_first_edit:
            self.start()
        self.revision += 1
        if self._marks:
            edit.site = self._site or calling_site()
            self.entries.append(edit)
        edit.store(edit.new)

    @contextmanager
    def read_only(self, reason: str | None) -> Iterator[None]:
        """Refuse the block's edits with this reason. None allows them, even inside such a block."""
        outer = self._locked
        self._locked = reason
        try:
            yield
        finally:
            self._locked = outer

    def credit_to(self, site: SourceLine | None) -> None:
        """Credit further edits to this line, which saves walking the stack. None ends that."""
        self._site = site

    @contextmanager
    def crediting_caller(self) -> Iterator[None]:
        """For a block of many edits by gerewrite itself, so that the stack is walked once."""
        outer = self._site
        self._site = outer or calling_site()
        try:
            yield
        finally:
            self._site = outer

    def defer(self, call: Callable[[], None]) -> None:
        """Have `call` run once, on the graph as it is before its first edit."""
        self._before_first_edit = call

    @property
    def is_untouched(self) -> bool:
        """Whether a deferred call is still waiting for the first edit."""
        return self._before_first_edit is not None

    def start(self) -> None:
        """Run the deferred call now, if it has not run."""
        if self._before_first_edit:
            self._before_first_edit()
            self._before_first_edit = None

    def __enter__(self) -> int:
        """Open a savepoint, which undoes the block's edits if it raises. They nest. Gives the mark for `rollback`."""
        mark = len(self.entries)
        self._marks.append(mark)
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

    @contextmanager
    def trying(self) -> Iterator[None]:
        """A savepoint that undoes the block's edits in any case."""
        with self as mark:
            yield
            self.rollback(mark)

    def label(self, label: object) -> None:
        """Mark the present place. An undo takes the label with it."""
        self.entries.append(Label(label, None, None))

    def labels(self, mark: int) -> list[tuple[int, object]]:
        """The labels since `mark`, each with the mark just after it."""
        entries = enumerate(self.entries[mark:], mark + 1)
        return [(position, entry.subject) for position, entry in entries if isinstance(entry, Label)]

    def edits(self, mark: int) -> list[Edit[Any, Any]]:
        """The primitive edits since `mark`."""
        return [part for entry in self.entries[mark:] for part in entry.parts()]

    @contextmanager
    def travelling(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that undoes and redoes edits until the graph is as it was at a mark.

        The graph must not be edited in the block. What is undone when the block ends stays undone.
        """
        history = list(self.entries)

        def go_to(mark: int) -> None:
            self.rollback(mark)
            self.redo(history[len(self.entries) : mark])

        yield go_to

    def redo(self, entries: Iterable[Edit[Any, Any]]) -> None:
        """Make undone edits again. The graph must be as it was before the first of them."""
        for entry in entries:
            self.revision += 1
            self.entries.append(entry)
            entry.store(entry.new)

    def rollback(self, mark: int) -> None:
        """Undo every edit since `mark`."""
        while len(self.entries) > mark:
            entry = self.entries.pop()
            self.revision += 1
            entry.store(entry.old)
