"""Gives a function the keywords that `options.py` declares, and reads their values from a recipe."""

from __future__ import annotations

import functools
import inspect
import textwrap
import typing
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from gerewrite import options, registrations
from gerewrite.errors import ArgumentError, UsageError, suggest
from gerewrite.files import read_log
from gerewrite.files.toml_files import fits, read_toml
from gerewrite.options import DumpOptions, Option, declared

P = ParamSpec("P")
T = TypeVar("T")


def takes(group: type, **defaults: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a command whose `**options` are those of `group`. `defaults` replace the declared ones.

    It gets every option: as given, or else from the recipe, or else the default. What plugins register ends with it.
    """

    def decorate(command: Callable[P, T]) -> Callable[P, T]:
        signature = _signature(command, group, defaults)
        accepted = declared(group, *options.only(options.Positional, signature.parameters))

        @functools.wraps(command)
        def call(*arguments: Any, **given: Any) -> T:
            if unknown := [name for name in given if name not in signature.parameters]:
                hint = _hint(unknown[0], accepted, signature.parameters)
                raise ArgumentError(f"{command.__name__}() has no keyword {unknown[0]!r}{hint}")
            by_position = signature.bind_partial(*arguments).arguments
            wanted = {name: option for name, option in accepted.items() if name not in by_position}
            with registrations.run(), read_log.recording():
                return command(*arguments, **completed(group, defaults | with_recipe(given, wanted)))

        lines = [f"{name}: {option.help}" for name, option in accepted.items() if name in signature.parameters]
        call.__doc__ = f"{inspect.getdoc(command)}\n\nKeywords:\n" + textwrap.indent("\n".join(lines), "    ")
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


def _signature(command: Callable[..., Any], group: type, defaults: Mapping[str, Any]) -> inspect.Signature:
    """The command's signature, with the keywords of the group in place of `**options`."""
    signature = inspect.signature(command)
    *parameters, _ = signature.parameters.values()
    for name, default in completed(group, defaults).items():
        kind = group.__annotations__[name].__origin__
        annotation = kind.__forward_arg__ if isinstance(kind, typing.ForwardRef) else kind
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return signature.replace(parameters=parameters)


def completed(group: type, given: Mapping[str, Any]) -> Any:
    """The given options, and the defaults of the group's others."""
    keywords = options.only(group, declared(group))
    for name, value in options.only(group, given).items():
        if value is not None and (problem := _wrong_choice(name, keywords[name], value)):
            raise UsageError(problem)
    return {name: option.default for name, option in keywords.items()} | dict(given)


def with_recipe(given: Mapping[str, Any], wanted: Mapping[str, Option]) -> dict[str, Any]:
    """The given options, and those of the wanted ones that only their recipe has."""
    recipe = given.get("recipe")
    if not isinstance(recipe, str | PathLike | None):
        raise ArgumentError(f"a recipe is the path of a TOML file, not {recipe!r:.60}")
    merged = ({} if recipe is None else _read_recipe(Path(recipe), wanted)) | dict(given)
    if fields := {name.removeprefix("dump."): merged.pop(name) for name in list(merged) if name.startswith("dump.")}:
        merged.setdefault("dump", DumpOptions(**fields))
    return merged


def _read_recipe(path: Path, wanted: Mapping[str, Option]) -> dict[str, Any]:
    """One recipe serves several commands, so a key that only other commands take is passed over."""
    entries = read_toml(path)
    dump = entries.pop("dump", {})
    if not isinstance(dump, dict):
        raise UsageError(f"{path}: 'dump' must be a table, such as {{ level = 1 }}, not {dump!r:.60}")
    entries |= {f"dump.{name}": value for name, value in dump.items()}
    known = recipe_keys()
    if unknown := [key for key in entries if key not in known]:
        raise UsageError(f"{path}: a recipe has no key {unknown[0]!r}{_hint(unknown[0], known, known)}")
    # All are checked, or a section `[optimize]` would pass for the option of that name, and be lost.
    values = {key: _recipe_value(path, key, wanted.get(key, known[key]), value) for key, value in entries.items()}
    return {key: value for key, value in values.items() if key in wanted}


def recipe_keys() -> dict[str, Option]:
    """Every option that a recipe can have: those of any command that have a flag."""
    groups = [each for each in vars(options).values() if typing.is_typeddict(each)]
    found = {name: option for group in groups for name, option in declared(group).items()}
    return {name: option for name, option in found.items() if option.flags and name != "recipe"}


def _recipe_value(path: Path, key: str, option: Option, value: Any) -> Any:
    form = option.form
    if not fits(value, form.toml):
        has_dotted_name = isinstance(value, dict) and dict in map(type, value.values())
        advice = "; put a name that has a dot in quotes" if has_dotted_name else ""
        raise UsageError(f"{path}: {key!r} must be {form.description}, not {value!r:.60}{advice}")
    if problem := _wrong_choice(key, option, value):
        raise UsageError(f"{path}: {problem}")
    if isinstance(value, str) and fits([value], form.toml):
        value = [value]
    if form.locate is None:
        return value
    if "\\x00" in repr(value):
        raise UsageError(f"{path}: {key!r} has a NUL, which no path can hold")
    locate = functools.partial(form.locate, path.parent)
    if isinstance(value, dict):
        return {name: locate(text) for name, text in value.items()}
    return list(map(locate, value)) if isinstance(value, list) else locate(value)


def _wrong_choice(name: str, option: Option, value: object) -> str:
    if option.choices is None or value in option.choices:
        return ""
    return f"{name} is one of {', '.join(option.choices)}, not {value!r}{suggest(str(value), option.choices)}"


def _hint(word: str, accepted: Mapping[str, Option], names: Mapping[str, Any]) -> str:
    """Suggest the name that was meant. A flag may be nothing like its keyword, so flags are looked at first."""
    flag = "--" + word.lstrip("-").replace("_", "-").removeprefix("no-")
    meant = [name for name, option in accepted.items() if flag in option.flags]
    return suggest(meant[0] if meant else word, names, cutoff=0.4 if meant else 0.6)
