"""What `custom_op`, `reads` and `writes` add to the tables, and for how long.

What a script registers stays. What a plugin registers while it is loaded for a run ends with that run.
"""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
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
_is_loading_plugin = ContextVar("gerewrite.is_loading_plugin", default=False)
# The tables are the whole process's, so runs in several threads share them.
_lock = threading.RLock()
_runs = 0
# How many registrations were in force when the first of those runs began.
_earlier = 0
# Grows whenever an operator may have come to mean something else, so that no cache outlives that.
revision = 0


def note_change() -> None:
    """One of the process's tables of operators has changed."""
    global revision
    revision += 1


def add(function: Callable[..., object], apply: Callable[[], Undo]) -> None:
    """Make a change to the tables. `apply` makes it and returns its inverse; `function` is the user's function."""
    module = getattr(function, "__module__", "")
    with _lock:
        _in_force.append(_Registration(module, apply, apply(), _is_loading_plugin.get()))
        note_change()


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
    token = _is_loading_plugin.set(True)
    try:
        yield
    finally:
        _is_loading_plugin.reset(token)


def recall(plugin: object) -> None:
    """Register again what a plugin's package, and the modules that it takes names from, did in an earlier run."""
    if not _withdrawn:
        return
    packages = _packages_of(plugin)
    with _lock:
        for module in [name for name in _withdrawn if name.partition(".")[0] in packages]:
            for apply in _withdrawn.pop(module):
                _in_force.append(_Registration(module, apply, apply(), is_from_plugin=True))
                note_change()


def has_any(plugin: object) -> bool:
    """Whether a plugin has registered anything, itself or through the modules that it takes names from."""
    packages = _packages_of(plugin) - {"gerewrite"}
    return any(each.module.partition(".")[0] in packages for each in _in_force)


def _packages_of(plugin: object) -> set[str]:
    used = {_module_of(each) for each in (plugin, *getattr(plugin, "__dict__", {}).values())}
    return {name.partition(".")[0] for name in used}


def _module_of(thing: object) -> str:
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    return str(getattr(thing, "__module__", ""))


@contextmanager
def run() -> Iterator[None]:
    """When the block ends, remove what the plugins that were loaded in it have registered.

    Runs that overlap end together: one inside another, as when a command calls `apply`, or those of two threads.
    """
    global _runs, _earlier
    with _lock:
        _runs += 1
        if _runs == 1:
            _earlier = len(_in_force)
    try:
        yield
    finally:
        with _lock:
            _runs -= 1
            if not _runs:
                _withdraw_after(_earlier)


def _withdraw_after(count: int) -> None:
    """One may have replaced another, so all are undone in order, and those that stay are made again."""
    recent = _in_force[count:]
    del _in_force[count:]
    for each in reversed(recent):
        each.undo()
    for each in recent:
        if not each.is_from_plugin:
            each.undo = each.apply()
            _in_force.append(each)
        elif _was_imported(each.module):
            _withdrawn.setdefault(each.module, []).append(each.apply)
    if recent:
        note_change()


def _was_imported(module: str) -> bool:
    """A plugin that is given as a file is not imported, but run anew each time."""
    return getattr(sys.modules.get(module), "__spec__", None) is not None
