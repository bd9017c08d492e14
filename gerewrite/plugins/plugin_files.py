"""Imports a plugin that is given as a file, a folder or the name of a module."""

from __future__ import annotations

import codecs
import importlib
import importlib.util
import itertools
import os
import sys
import types
from os import PathLike
from pathlib import Path

from gerewrite.compat import discovery
from gerewrite.errors import UsageError
from gerewrite.files import read_log

_serial = itertools.count()


def expanded(source: str | PathLike[str]) -> list[str]:
    """The plugins that a path stands for: those in it, if it is a folder that is no package, and else itself."""
    path = Path(source)
    is_plain_folder = path.is_dir() and not (path / "__init__.py").exists()
    inside = discovery.sources_in(path) if is_plain_folder else []
    return [os.path.normpath(each) for each in inside or [path]]


def import_plugin(source: str) -> types.ModuleType:
    """Run a file or a package folder, or else import a module by name."""
    path = Path(source)
    file = path / "__init__.py" if path.is_dir() else path
    if file.is_file():
        return _run(path, file)
    if _names_a_module(source):
        return importlib.import_module(source)
    raise UsageError(f"{file}: no such plugin file")


def _names_a_module(source: str) -> bool:
    path = Path(source)
    if path.exists() or path.suffix == ".py" or not source.replace(".", "_").isidentifier():
        return False
    return importlib.util.find_spec(source.partition(".")[0]) is not None


def _run(path: Path, file: Path) -> types.ModuleType:
    # A name of its own keeps a plugin called `onnx.py` or `abs.py` from hiding any other module.
    module = types.ModuleType(f"gerewrite_plugin_{next(_serial)}")
    vars(module).update(__file__=str(file), __plugin_name__=path.resolve().stem)
    if path.is_dir():
        module.__path__ = [str(path.resolve())]
        module.__package__ = module.__name__
    content = file.read_bytes()
    read_log.note(file, read_log.FileUse.PLUGIN)
    # Python reads UTF-8 and a declared encoding by itself, but not the UTF-16 that PowerShell writes.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    code = compile(content.decode("utf-16") if is_utf16 else content, str(file), "exec", dont_inherit=True)
    sys.modules[module.__name__] = module
    # So that it can import the modules beside it.
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    exec(code, vars(module))
    return module
