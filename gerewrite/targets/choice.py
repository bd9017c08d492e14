"""Makes the target of a run from `--target`, `--without` and the plugins."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from gerewrite.errors import ArgumentError, UsageError, suggest
from gerewrite.files.toml_files import fits, read_toml
from gerewrite.options import Lower, Names, as_names, is_target_file
from gerewrite.plugins.registry import BUILT_IN, Loader
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.target import STANDARD, ChosenTarget, Target

# The keys of a target file: the type of each, and that type in words.
_KEYS: dict[str, tuple[Any, str]] = {
    "name": (str, "a string"),
    "summary": (str, "a string"),
    "base": (str, "the name of a target"),
    "opset": (int, "a whole number"),
    "operators": (list[str], "a list of names"),
    "custom_operators": (list[str], "a list of names"),
    "without": (str | list[str], "a list of names"),
    "max_rank": (int, "a whole number"),
}


def choose_target(options: Lower, registry: Loader, *, may_lower_opset: bool = False) -> ChosenTarget:
    """The plugins are loaded only if there may be something to lower."""
    if not asks_for_lowering(options) and not may_lower_opset:
        return ChosenTarget()
    given = options["target"]
    without = _words(options["without"])
    approximate = _words(options["approximate"])
    lineage = _lineage(_target(given or STANDARD.name, registry().targets), registry().targets)
    rules = [rule for each in lineage for rule in each.rules]
    if wrong := [rule for rule in rules if not isinstance(rule, Pass)]:
        raise UsageError(f"target {lineage[0].name!r}: {wrong[0]!r} is not a pass; decorate it with @rule")
    rules += [each.item for each in registry().lowering_rules if each.plugin != BUILT_IN]
    general = [each.item for each in registry().lowering_rules if each.item not in rules]
    _check_chip(options["soc_version"], lineage)
    return ChosenTarget(lineage, without, options["soc_version"], approximate, list(dict.fromkeys(rules)), general)


def asks_for_lowering(options: Mapping[str, Any]) -> bool:
    """Whether any option of `Lower` says where the model will run."""
    has_target = options.get("target") not in (None, STANDARD.name)
    return has_target or any(options.get(name) for name in ("without", "approximate", "soc_version"))


def _words(names: Names | None) -> list[str]:
    """Each name may be several, with commas between."""
    listed = as_names(names or ())
    if not all(isinstance(each, str) for each in listed):
        raise ArgumentError(f"operators are named by strings, such as 'Erf', not {listed!r:.60}")
    return [word.strip() for each in listed for word in each.split(",") if word.strip()]


def _target(given: object, known: Mapping[str, Target]) -> Target:
    if isinstance(given, Target):
        return given
    if not isinstance(given, str | PathLike):
        raise ArgumentError(f"a target is a name, the path of a TOML file or a Target, not {given!r:.60}")
    if isinstance(given, str) and given in known:
        return known[given]
    if is_target_file(given) or Path(given).is_file():
        return _read(Path(given))
    hint = suggest(str(given), known)
    raise UsageError(f"target is one of {', '.join(known)} or a .toml file, not {given!r}{hint}")


def _read(path: Path) -> Target:
    entries = read_toml(path)
    for key, value in entries.items():
        if key not in _KEYS:
            hint = suggest(key, _KEYS) or f"; its keys are {', '.join(_KEYS)}"
            raise UsageError(f"{path}: a target has no key {key!r}{hint}")
        kind, description = _KEYS[key]
        if not fits(value, kind):
            raise UsageError(f"{path}: {key!r} must be {description}, not {value!r:.60}")
        if kind is int and value < 1:
            raise UsageError(f"{path}: {key!r} must be at least 1, not {value}")
    return Target(**{"name": path.stem, **entries, "without": _words(entries.get("without"))})


def _lineage(target: Target, known: Mapping[str, Target]) -> list[Target]:
    lineage = [target]
    while (name := lineage[-1].base) is not None:
        if name not in known:
            raise UsageError(f"the base of target {lineage[-1].name!r} is no target: {name!r}{suggest(name, known)}")
        if known[name] in lineage:
            raise UsageError(f"target {name!r} is its own base")
        lineage.append(known[name])
    return lineage


def _check_chip(chip: str | None, lineage: Sequence[Target]) -> None:
    patterns = [pattern for each in lineage for pattern in each.soc_versions]
    if chip is None or any(fnmatch.fnmatchcase(chip, pattern) for pattern in patterns):
        return
    if not patterns:
        raise UsageError(f"the target {lineage[0].name} has no chips to choose; --soc-version is for --target ascend")
    raise UsageError(f"--soc-version is one of {', '.join(patterns)}, not {chip!r}{suggest(chip, patterns)}")
