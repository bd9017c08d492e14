"""The one way to write a file. It appears whole, by one rename, and takes the place of nothing that the run needs.

A model's weights files are put beside it before that rename, under names that no other content has. So the old
model is whole until the rename, and the new one from then on.
"""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import itertools
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from gerewrite.errors import GerewriteWarning, WriteError, plural, printable
from gerewrite.files import leftovers, read_log, reading
from gerewrite.files.read_log import FileUse

Writer = Callable[[BinaryIO], object]
# The formats that hold all of a model, so that one may take the place of another.
_COMPLETE_FORMATS = ("onnx", "onnxtxt", "air", "ge_proto")
# For the check of an output that is a model, before its format is known.
ANY_FORMAT = "any"
_DIGEST_LENGTH = 12


def write_file(path: Path, write: Writer) -> None:
    """Write a file that is no model."""
    with output_to(path) as output:
        output.finish(write)


def check_writable(path: Path, format: str | None = None) -> None:
    """Refuse an output that cannot be written, before any work is spent on it. `format` is that of a model."""
    try:
        cause = _obstacle(path) or _need(path, format)
    except OSError as error:
        cause = error.strerror
    if cause:
        raise WriteError(f"{path}: cannot write it: {cause}")


def check_apart(path: Path, model: Path) -> None:
    """Refuse a second output that is the model which the run writes, or may be its weights."""
    if read_log.is_same_file(path, model):
        raise WriteError(f"{path}: cannot write it: this run writes the model there")
    if read_log.is_same_file(path.parent, model.parent) and _is_weights_name(path.name, model):
        raise WriteError(f"{path}: cannot write it: that is a name for the weights of {model}")


def _obstacle(path: Path) -> str | None:
    """Why the file system does not let a file be put there."""
    if path.is_dir():
        return "it is a folder"
    # /dev/stdout is a link, and may lead to a regular file.
    is_device = path.is_symlink() and any(map(path.parent.resolve().match, ("/dev", "/proc/*/fd")))
    if is_device or (path.exists() and not path.is_file()):
        return "it is not a regular file"
    if not path.parent.is_dir():
        return f"folder {str(path.parent)!r} does not exist"
    is_read_only = path.exists() and not path.is_symlink() and not os.access(path, os.W_OK)
    if is_read_only or not os.access(path.parent, os.W_OK):
        return "permission denied"
    return None


def _need(path: Path, format: str | None) -> str | None:
    """Why the run needs the file that is there. Only a model may replace the input, and only if nothing is lost."""
    for each in read_log.readings_of(path):
        if each.use is not FileUse.MODEL or format is None:
            return f"it is {each.use.value}"
        holds_all = format in _COMPLETE_FORMATS and each.format not in ("om", "caffe")
        if not holds_all and format not in (each.format, ANY_FORMAT):
            return f"it is the input, and {format} does not hold all that is in it"
    return None


@contextlib.contextmanager
def output_to(path: Path, format: str | None = None) -> Iterator[OutputFile]:
    """Write `path` in the block, which ends with `OutputFile.finish`. `format` is that of a model."""
    check_writable(path, format)
    try:
        with leftovers.claiming(path.parent.resolve() / path.name) as prefix:
            output = OutputFile(path, prefix)
            yield output
        unused = sorted(name for name in output.given_up if (output.folder / name).exists())
    except OSError as error:
        raise WriteError(f"{path}: cannot write it: {error.strerror or error}") from None
    if unused:
        more = f" (and {plural(len(unused) - 1, 'other file')})" if unused[1:] else ""
        advice = "delete that unless another model needs it"
        output.remarks.append(f"{printable(unused[0])}{more} is now unused by it; {advice}")
    for remark in output.remarks:
        warnings.warn(f"{path}: {remark}", GerewriteWarning, 3)


class OutputFile:
    """A file that is being written, with any weights files. A link at `path` is replaced, and not followed."""

    def __init__(self, path: Path, prefix: Path) -> None:
        self.path = path
        self.folder = prefix.parent
        self.remarks: list[str] = []
        # The weights files that the old model named, and the new one does not.
        self.given_up: set[str] = set()
        self._prefix = prefix
        self._target = self.folder / path.name
        self._old_weights = self._weights_of_old_model()
        for name in self._old_weights:
            is_input = any(reading.owner != self._target for reading in read_log.readings_of(self.folder / name))
            if _is_weights_name(name, path) and not is_input:
                leftovers.note(prefix, name)

    def finds(self, location: str, source: reading.Source) -> bool:
        """Whether the new model would find this weights file at `location`, within its own folder."""
        real = Path(os.path.realpath(reading.locate(self.folder, location)))
        return real.is_relative_to(self.folder) and real == source.absolute and source.is_in_place()

    def is_supplement(self, location: str) -> bool:
        """Whether a weights file is one that an earlier save added because the usual name was taken."""
        return bool(re.fullmatch(rf"{re.escape(_stem(self.path))}\.[0-9a-f]{{{_DIGEST_LENGTH},}}\.data", location))

    def add_weights(self, suffix: str, write: Writer) -> str:
        """Put a weights file beside the model, or find one there that has the same bytes. Returns its name."""
        usual = _stem(self.path) + suffix
        staged = self._staged(write, [self.folder / name for name in sorted(self._old_weights)] or [self._target])
        name = next(name for name in self._names(usual, staged) if self._place(staged, name))
        if name != usual and name not in self._old_weights and not self.remarks:
            self.remarks.append(f"it has weights in {name}, because another model may rely on the name {usual}")
        return name

    def finish(self, write: Writer) -> None:
        """Write the file itself, and put it in its place."""
        if self._target.is_symlink():
            self.remarks.append(f"it was a link, and is now a file; {self._target.readlink()} is as it was")
        staged = self._staged(write, [self._target])
        self.given_up = self._old_weights - leftovers.names_in(staged, self._old_weights)
        try:
            staged.replace(self._target)
        except PermissionError:
            # Windows does not rename onto a file that is open.
            reading.close_sources(self._target)
            staged.replace(self._target)

    def _weights_of_old_model(self) -> set[str]:
        if self._target.is_symlink() or not self._target.exists():
            return set()
        read = {each.path for each in read_log.readings() if each.owner == self._target}
        names = {each.relative_to(self.folder).as_posix() for each in read if each.is_relative_to(self.folder)}
        names.update(each.name for each in self.folder.iterdir() if _is_weights_name(each.name, self.path))
        return leftovers.names_in(self._target, names)

    def _staged(self, write: Writer, replaced: Iterable[Path]) -> Path:
        """A temporary file with that content, and the mode and owner of the most private file that it replaces."""
        path = Path(f"{self._prefix}.{os.urandom(6).hex()}.tmp")
        statuses = [each.stat() for each in replaced if each.exists()]
        with path.open("xb") as file:
            if statuses:
                _copy_access(min(statuses, key=lambda status: status.st_mode & 0o077), path)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        return path

    def _names(self, usual: str, content: Path) -> Iterator[str]:
        """The names to try for a weights file: the usual one, then those that its content gives."""
        # Once a save has given up the usual name, a copy of an earlier model must not find other weights under it.
        if not self._old_weights or (self.folder / usual).exists():
            yield usual
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
        stem, _, suffix = usual.rpartition(".")
        for number in itertools.count():
            yield f"{stem}.{digest}{number or ''}.{suffix}"

    def _place(self, staged: Path, name: str) -> bool:
        """Have the file of that name hold the staged bytes, if that replaces nothing."""
        target = self.folder / name
        if os.path.lexists(target):
            return target.is_file() and not target.is_symlink() and filecmp.cmp(staged, target, shallow=False)
        leftovers.note(self._prefix, name)
        leftovers.mark(staged, name)
        staged.rename(target)
        return True


def _copy_access(status: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        # Any member of a group may hand a file to it, but only root may change the owner.
        with contextlib.suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    path.chmod(stat.S_IMODE(status.st_mode))


def _stem(model: Path) -> str:
    """The model's file name, as far as the name of a weights file within a model can hold it."""
    return re.sub(r"[\\\ud800-\udfff]", "_", model.name)


def _is_weights_name(name: str, model: Path) -> bool:
    """Whether a save of `model`, here or by an exporter, may give a weights file that name."""
    return bool(re.fullmatch(rf"{re.escape(_stem(model))}(\.[0-9a-fw_]+)*[._](data|weight)", name))
