"""What commands print. Text from a model is escaped here, so that it cannot drive a terminal."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from gerewrite.errors import printable


class Result(NamedTuple):
    """A command's answer, as JSON and as text, and its exit status."""

    data: dict[str, Any]
    text: str
    status: int = 0


class Stream:
    """A standard stream that may be full or closed. Writing never raises; `failure` has the first error."""

    def __init__(self, stream: TextIO | None) -> None:
        # It is None if the process was started without it.
        self._stream = io.StringIO() if stream is None or stream.closed else stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        """Write, or drop the text."""
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        """Flush, or drop what is buffered."""
        with self._guard():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Or Python would fail on the buffer again as it exits.
            with contextlib.suppress(OSError), Path(os.devnull).open("wb") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())


def say(text: str, stream: TextIO | None = None) -> None:
    """Print lines, by default to standard error, in whatever encoding the stream has."""
    stream = stream or sys.stderr
    encoding = getattr(stream, "encoding", None) or "utf-8"
    safe = "\n".join(map(printable, text.split("\n")))
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def joined(lines: Iterable[str]) -> str:
    """One text of exactly these lines, whatever names are in them."""
    return "\n".join(map(printable, lines))


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Rows in aligned columns, numbers to the right. Lines are never cut or wrapped."""
    listed = [list(row) for row in rows]
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row] for row in listed]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(cell, int) for cell in column) for column in zip(*listed, strict=True)]
    lines = (
        "  ".join(c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, numeric, strict=True))
        for row in cells
    )
    return "\n".join(indent + line.rstrip() for line in lines)


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[float, str], None] | None]:
    """A bar on standard error, if that is a terminal. It leaves no trace."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}"),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda done, stage: bar.update(task, completed=done, description=stage)
