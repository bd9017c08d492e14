"""Reads files, and leaves the weights in them until they are needed."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import threading
import weakref
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

from gerewrite.errors import ReadError
from gerewrite.files import raw_names, read_log
from gerewrite.ir.tensor import Place

CHUNK = 4 << 20
# An open file outlives its deletion or replacement, but a model may have one file per tensor.
_MAX_OPEN = 64
# One system call reads less than 2 GB.
_MAX_PREAD = 1 << 30
_open_sources: weakref.WeakSet[Source] = weakref.WeakSet()


class Source:
    """A file that weights are read from on demand. Reading fails if it has changed since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Whether it holds only weights, beside the model.
        self.is_external = False
        self.absolute = Path(os.path.realpath(path))
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        file = self._open()
        status = os.fstat(file.fileno())
        self._stamp = (status.st_size, status.st_mtime_ns)
        self._status = status
        if not stat.S_ISREG(status.st_mode):
            with file:
                self._file = io.BytesIO(file.read())
        elif len(_open_sources) < _MAX_OPEN:
            self._file = file
            self._close = weakref.finalize(self, file.close)
            _open_sources.add(self)
        else:
            file.close()
        self.size = len(self._file.getbuffer()) if isinstance(self._file, io.BytesIO) else status.st_size

    def read(self, offset: int, length: int) -> bytes:
        """Exactly those bytes."""
        try:
            with self._lock, contextlib.nullcontext(self._file) if self._file else self._open() as file:
                data = _read_at(file, offset, length)
                status = None if isinstance(file, io.BytesIO) else os.fstat(file.fileno())
        except OSError as error:
            raise ReadError(f"{self.path}: cannot read it: {error.strerror}") from None
        if len(data) != length or (status and (status.st_size, status.st_mtime_ns) != self._stamp):
            raise ReadError(f"{self.path}: it has changed since it was loaded, so its weights are gone")
        return data

    def is_in_place(self) -> bool:
        """Whether its path still leads to the regular file that was opened, unchanged."""
        try:
            status = self.absolute.stat()
        except OSError:
            return False
        is_same = os.path.samestat(status, self._status) and (status.st_size, status.st_mtime_ns) == self._stamp
        return is_same and stat.S_ISREG(status.st_mode)

    def detach(self) -> None:
        """Move the content into memory and close the file."""
        self._file = io.BytesIO(self.read(0, self.size))
        self._close()
        _open_sources.discard(self)

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb") if self.path.is_fifo() else self.absolute.open("rb")
        except FileNotFoundError:
            raise ReadError(f"{self.path}: no such file") from None
        except IsADirectoryError:
            raise ReadError(f"{self.path}: it is a folder, not a file") from None
        except OSError as error:
            raise ReadError(f"{self.path}: cannot read it: {error.strerror}") from None


def _read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    # A forked process shares the file's position, so that is not relied on where it can be helped.
    if sys.platform != "win32" and not isinstance(file, io.BytesIO) and length <= _MAX_PREAD:
        return os.pread(file.fileno(), length, offset)
    file.seek(offset)
    return file.read(length)


class Span(NamedTuple):
    """Some bytes of a file."""

    source: Source
    offset: int
    length: int

    def read(self) -> bytes:
        """All of them at once."""
        return self.source.read(self.offset, self.length)

    def place(self) -> Place | None:
        """Where another process can find them; None if the file has been changed or replaced."""
        return (self.source.absolute, self.offset) if self.source.is_in_place() else None

    def copy_to(self, out: BinaryIO) -> None:
        """Write them, a chunk at a time."""
        for done in range(0, self.length, CHUNK):
            out.write(self.source.read(self.offset + done, min(CHUNK, self.length - done)))


def close_sources(path: Path) -> None:
    """Have what reads from this file go on from memory."""
    for source in [source for source in _open_sources if source.absolute == path]:
        source.detach()


def is_lfs_pointer(head: bytes) -> bool:
    """Whether a file that starts so is Git LFS's stand-in for the real one."""
    return head.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs")


def locate(folder: Path, location: str) -> Path:
    """The weights file that a model in `folder` means by `location`."""
    return folder / os.fsdecode(raw_names.restore(location.encode())).replace("\\", "/")


class WeightFiles:
    """The files beside a model that hold its weights."""

    def __init__(self, model: Path) -> None:
        self.model = model
        self.folder = model.parent.resolve()
        # In a Hugging Face cache, model and weights are both links into one folder of blobs.
        self._real_model = model.resolve()
        self._allowed = (self.folder, self._real_model.parent)
        self.sources: dict[str, Source] = {}

    def belong_to(self, path: Path) -> bool:
        """Whether `path` is the model that names these files."""
        return read_log.is_same_file(path, self._real_model)

    def span(self, tensor: str, location: str, offset: int, length: int | None) -> Span:
        """Find a tensor's bytes, refusing a place outside the model's folder."""
        source = self.sources.get(location) or self._open(tensor, location)
        length = max(source.size - offset, 0) if length is None else length
        if offset < 0 or length < 0 or offset + length > source.size:
            raise ReadError(
                f"{self.model}: weights file {location!r} is cut off: it has {source.size:,} bytes, "
                f"and {tensor!r} lies at {offset:,} to {offset + length:,}"
            )
        return Span(source, offset, length)

    def _open(self, tensor: str, location: str) -> Source:
        if not location or "\0" in location:
            raise ReadError(f"{self.model}: tensor {tensor!r} is external, but names no valid weights file")
        path = locate(self.folder, location)
        real = Path(os.path.realpath(path))
        inside = Path(os.path.normpath(path)).is_relative_to(self.folder) and not PureWindowsPath(location).anchor
        if not inside or not any(real.is_relative_to(folder) for folder in self._allowed):
            raise ReadError(f"{self.model}: external data {location!r} of {tensor!r} is outside the model's folder")
        if not os.path.isfile(real):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            raise ReadError(f"{self.model}: weights file {location!r}, which holds {tensor!r}, is missing")
        source = Source(path)
        self.sources[location] = source
        source.is_external = True
        read_log.note(path, read_log.FileUse.WEIGHTS, owner=self._real_model)
        if is_lfs_pointer(source.read(0, min(source.size, 64))):
            raise ReadError(f"{self.model}: weights file {location!r} is a Git LFS pointer; run `git lfs pull`")
        return source
