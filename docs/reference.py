"""Prints api.md, from the public names and their docstrings."""

from __future__ import annotations

import enum
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import gerewrite
import gerewrite.testing
from gerewrite.cli.arguments import build_parser

HEAD = """# API reference

These are the public names. Modules, and names that start with an underscore, may change. `help()` has the types and
the whole docstrings. `make docs` writes this page from them.
"""
OPTIONS = """## Options

An option has one name, as a Python keyword and as a key of a recipe. A flag that takes no value has an opposite, such
as `--no-verify`. The rows `dump.*` are the fields of `DumpOptions`, and the table `[dump]` of a recipe.

| Keyword | Flag | Meaning | Commands |
|---|---|---|---|"""
# Objects that have no docstring of their own.
OBJECTS = {
    "hookimpl": "Marks a function as a plugin's [hook](passes.md).",
    "op": "The [operators](rules.md): portable ones as `op.Add`, native ones as `op.onnx.X` and `op.ge.X`.",
}


def signature(function: Any, *, bound: bool = False) -> str:
    listed = list(inspect.signature(function).parameters.values())[bound:]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in listed]))
    return re.sub(r"<([\w.]+): .*?>", r"\1", text)  # the repr of an enum


def summary(subject: Any) -> str:
    return " ".join((inspect.getdoc(subject) or "").split("\n\n")[0].split())


def members(kind: type) -> Iterator[str]:
    if issubclass(kind, enum.Enum):
        yield from (f"- `{name}`" for name in kind.__members__)
        return
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("gerewrite")]
    fields = [name for base in own for name in inspect.get_annotations(base) if not name.startswith("_")]
    fields = [name for name in fields if not isinstance(getattr(kind, name, None), property)]
    if fields:
        yield "- " + ", ".join(f"`{name}`" for name in dict.fromkeys(fields))
    named = {name: member for base in own for name, member in vars(base).items()}
    for name, member in named.items():
        if name.startswith("_") or name in fields:
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"- `{name}`: {summary(member)}".rstrip(": ")
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield f"- `{name}{signature(function, bound=True)}`: {summary(function)}".rstrip(": ")


def option_rows() -> Iterator[str]:
    """A row for each option. One that means something else to some commands gets a row for each meaning."""
    subparsers = next(each.choices for each in build_parser()._actions if each.dest == "command")  # noqa: SLF001
    users: dict[tuple[str, str, str], list[str]] = {}
    for command, parser in dict(subparsers or {}).items():
        for name, option in parser.get_default("accepted").items():
            value = option.metavar or "|".join(option.choices or ())
            flag = f"`{' '.join([option.flags[0], value]).strip()}`" if option.flags else "no flag"
            users.setdefault((f"`{name}`", flag, option.help), []).append(command)
    for cells, commands in sorted(users.items()):
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in (*cells, ", ".join(commands))) + " |"


def page() -> str:
    parts = [HEAD]
    for module in (gerewrite, gerewrite.testing):
        subjects = {name: getattr(module, name) for name in vars(module)["__all__"]}
        errors = {
            name: each for name, each in subjects.items() if inspect.isclass(each) and issubclass(each, Exception)
        }
        parts.append(f"## `{module.__name__}`\n")
        for name, subject in subjects.items():
            if name in OBJECTS:
                parts.append(f"- `{name}`: {OBJECTS[name]}")
            elif not inspect.isclass(subject):
                parts.append(f"- `{name}{signature(subject)}`: {summary(subject)}")
        for name, subject in subjects.items():
            if inspect.isclass(subject) and name not in errors:
                parts += [f"\n### `{name}`\n\n{summary(subject)}\n", *members(subject)]
        if errors:
            parts += ["\n### Errors\n", *(f"- `{name}`: {summary(each)}" for name, each in errors.items())]
        parts.append("")
    return "\n".join([*parts, OPTIONS, *option_rows(), ""])


if __name__ == "__main__":
    print(page(), end="")
