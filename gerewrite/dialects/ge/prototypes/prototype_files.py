"""Finds the files that declare GE operators: those that the user names, and those of a CANN install."""

from __future__ import annotations

import codecs
import functools
import os
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from gerewrite import registrations
from gerewrite.dialects.ge.prototypes import catalog, prototype_headers, prototype_json
from gerewrite.dialects.ge.prototypes.catalog import Prototype
from gerewrite.errors import ReadError, UsageError
from gerewrite.files import read_log
from gerewrite.files.reading import Source

INSTALL_VARIABLE = "ASCEND_OPP_PATH"
# Where `opp` has its headers: those of custom operators, which override the rest, then from new releases to old.
_INSTALL_FOLDERS = (
    "vendors/*/op_graph/inc",
    "vendors/*/op_proto/inc",
    "built-in/op_graph/inc",
    "built-in/op_proto/inc",
    "op_proto/built-in/inc",
)
_HEADER_SUFFIXES = (".h", ".hpp")

# A declaration that cannot be read has None.
Declarations = list[tuple[str, Prototype | None]]


def load_prototypes(path: str | PathLike[str] | None = None) -> dict[str, Prototype]:
    """Learn the ports and attributes of GE operators, and return those that were read, by type.

    `path` is a `REG_OP` header, msopgen's JSON, a folder of them or a CANN install; by default, the install that
    `ASCEND_OPP_PATH` names. A declaration that cannot be read is skipped, with a warning.
    """
    if path is None:
        path = os.environ.get(INSTALL_VARIABLE)
        if not path:
            raise UsageError(f"load_prototypes needs a path, or {INSTALL_VARIABLE} to be set")
    path = Path(path)
    declarations = _read_folder(path) if path.is_dir() else _read_file(path)
    if not declarations:
        raise ReadError(f"{path}: it declares no operator, by REG_OP or in msopgen's JSON")
    found = _first_of_each(declarations)
    catalog.LOADED.update(found)
    registrations.note_change()
    return found


def follow_install() -> None:
    """Use the prototypes of the install that the environment names now, or none if it names none."""
    catalog.use_installed(_installed(os.environ.get(INSTALL_VARIABLE, "")))


@functools.lru_cache(maxsize=1)
def _installed(root: str) -> dict[str, Prototype]:
    # An install that only runs models has no headers, and that is no error.
    headers = _install_headers(Path(root)) if root else []
    return _first_of_each(each for header in headers for each in prototype_headers.read(_text(header), header))


def _first_of_each(declarations: Iterable[tuple[str, Prototype | None]]) -> dict[str, Prototype]:
    """Of several declarations of one operator the first counts, as it does behind their include guards."""
    found: dict[str, Prototype] = {}
    for name, prototype in declarations:
        if prototype is not None:
            found.setdefault(name, prototype)
    return found


def _install_headers(root: Path) -> list[Path]:
    """The headers of an install, given its `opp` folder or the one above."""
    opp = root / "opp" if (root / "opp").is_dir() else root
    folders = [folder for pattern in _INSTALL_FOLDERS for folder in sorted(opp.glob(pattern))]
    return [file for folder in folders for file in _files_in(folder, _HEADER_SUFFIXES)]


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(file for file in folder.rglob("[!.]*") if file.suffix.lower() in suffixes and file.is_file())


def _read_folder(folder: Path) -> Declarations:
    declarations: Declarations = []
    for file in _install_headers(folder) or _files_in(folder, (*_HEADER_SUFFIXES, ".json")):
        text = _text(file)
        if file.suffix.lower() != ".json":
            declarations += prototype_headers.read(text, file)
        elif prototype_json.is_msopgen(text):
            declarations += prototype_json.read(text, file)
    return declarations


def _read_file(file: Path) -> Declarations:
    text = _text(file)
    if text.lstrip().startswith(("[", "{")):
        return list(prototype_json.read(text, file))
    return list(prototype_headers.read(text, file)) or _read_includes(file, text)


def _read_includes(file: Path, text: str) -> Declarations:
    """A header that declares nothing itself, as `all_ops.h`, stands for those beside it that it includes."""
    declarations: Declarations = []
    pending, seen = prototype_headers.included_names(text), {file.name}
    while pending:
        name = pending.pop(0)
        header = file.parent / name
        if name not in seen and header.name == name and header.is_file():
            seen.add(name)
            included = _text(header)
            declarations += prototype_headers.read(included, header)
            pending += prototype_headers.included_names(included)
    return declarations


def _text(file: Path) -> str:
    """Declarations are ASCII, so comments in another encoding than UTF-8, such as GBK, do no harm."""
    source = Source(file)
    read_log.note(file)
    data = source.read(0, source.size)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
