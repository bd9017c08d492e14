"""What `custom_op`, `reads` and `writes` add to the tables, and for how long.

What a script registers stays. What a plugin registers while it is loaded for a run ends with that run.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")
Undo = Callable[[], object]


@dataclass
class _Registration:
    # The module that made it.
    module: str
    apply: Callable[[], Undo]
    undo: Undo
    is_from_plugin: bool


_in_force: list[_Registration] = []
# Python runs an imported module only once, so its registrations are kept for the next run that uses it.
_withdrawn: dict[str, list[Callable[[], Undo]]] = {}
_plugins_loading = 0
_is_running = False


def add(function: Callable[..., object], apply: Callable[[], Undo]) -> None:
    """Make a change to the tables. `apply` makes it and returns its inverse; `function` is the user's function."""
    module = getattr(function, "__module__", "")
    _in_force.append(_Registration(module, apply, apply(), _plugins_loading > 0))


def assign(mapping: MutableMapping[Key, Entry], key: Key, entry: Entry) -> Undo:
    """Set an entry. Returns what restores the mapping."""
    if key not in mapping:
        mapping[key] = entry
        return lambda: mapping.pop(key)
    previous, mapping[key] = mapping[key], entry
    return lambda: mapping.update({key: previous})


@contextmanager
def loading_plugin() -> Iterator[None]:
    """What is registered in the block is a plugin's."""
    global _plugins_loading
    _plugins_loading += 1
    try:
        yield
    finally:
        _plugins_loading -= 1


def recall(plugin: object) -> None:
    """Register again what a plugin's package, and the modules that it takes names from, did in an earlier run."""
    if not _withdrawn:
        return
    used = {_module_of(each) for each in (plugin, *getattr(plugin, "__dict__", {}).values())}
    packages = {name.partition(".")[0] for name in used}
    for module in [name for name in _withdrawn if name.partition(".")[0] in packages]:
        for apply in _withdrawn.pop(module):
            _in_force.append(_Registration(module, apply, apply(), is_from_plugin=True))


def _module_of(thing: object) -> str:
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    return str(getattr(thing, "__module__", ""))


@contextmanager
def run() -> Iterator[None]:
    """Withdraw, when the block ends, what the plugins that were loaded in it have registered.

    A run inside another, as when a command calls `apply` and then saves the result, is a part of that one.
    """
    global _is_running
    if _is_running:
        yield
        return
    _is_running, first = True, len(_in_force)
    try:
        yield
    finally:
        _is_running = False
        # One may have replaced another, so all are undone in order, and those that stay are made again.
        recent = _in_force[first:]
        del _in_force[first:]
        for each in reversed(recent):
            each.undo()
        for each in recent:
            if not each.is_from_plugin:
                each.undo = each.apply()
                _in_force.append(each)
            elif _was_imported(each.module):
                _withdrawn.setdefault(each.module, []).append(each.apply)


def _was_imported(module: str) -> bool:
    """A plugin that is given as a file is not imported, but run anew each time."""
    return getattr(sys.modules.get(module), "__spec__", None) is not None
