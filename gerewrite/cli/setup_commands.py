"""The commands that set a user up: a plugin package to start from, and tab completion."""

from __future__ import annotations

import importlib.util
import keyword
import operator
import re
import sys
from argparse import Namespace
from importlib import resources
from pathlib import Path
from string import Template

from argcomplete.shell_integration import shellcode

from gerewrite.cli.output import Result
from gerewrite.errors import UsageError, WriteError
from gerewrite.files import output_files

# Each template, and the file that it becomes.
_FILES = {
    "pyproject.txt": "pyproject.toml",
    "readme.txt": "README.md",
    "package.txt": "src/$package/__init__.py",
    "tests.txt": "tests/test_$package.py",
}


def new(arguments: Namespace) -> Result:
    """`gerewrite new`."""
    folder = Path(arguments.name)
    package = re.sub(r"[-.]", "_", folder.name).lower()
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", package) or keyword.iskeyword(package):
        raise UsageError(
            f"{folder.name!r} cannot name a package: use ASCII letters, digits, - and _, starting with a letter"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already, and is not an empty folder")
    taken = importlib.util.find_spec(package)
    if (
        package in sys.stdlib_module_names
        or package in ("test", "tests", "src")
        or (taken and taken.origin and "site-packages" in taken.origin)
    ):
        raise UsageError(f"Python has a module {package!r} already; choose another name")
    names = {"name": folder.name, "package": package}
    written = []
    try:
        for template, target in _FILES.items():
            text = resources.files(__package__).joinpath("template", template).read_text(encoding="utf-8")
            written.append(path := folder / Template(target).substitute(names))
            path.parent.mkdir(parents=True, exist_ok=True)
            content = Template(text).substitute(names).encode()
            output_files.write_file(path, operator.methodcaller("write", content))
    except OSError as error:
        raise WriteError(f"{error.filename}: cannot write it: {error.strerror}") from None
    steps = f"cd {folder}\n  pip install -e '.[test]'\n  pytest"
    return Result({"files": list(map(str, written))}, f"created {folder}; next:\n  {steps}")


def completion(arguments: Namespace) -> Result:
    """`gerewrite completion`."""
    script = shellcode(["gerewrite"], shell=arguments.shell)
    return Result({"script": script}, script)
