"""Calls the hooks of all plugins through one pluggy manager, and notes which plugin gave each pass."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pluggy

from gerewrite.errors import PluginError, RuntimeUnavailableError, suggest
from gerewrite.files import read_log
from gerewrite.plugins import hooks
from gerewrite.plugins.stages import PORTABLE
from gerewrite.rewrite.passes import STAGES, Pass
from gerewrite.rewrite.target import Target

HOOKS = (*(hooks.PREFIX + stage for stage in STAGES), "run_stage_passes", "add_lowering_rules")
_TARGETS_HOOK = "add_targets"
_ALL_HOOKS = (*HOOKS, _TARGETS_HOOK)
# What stands for the stage of a lowering rule, which runs wherever a node is refused.
LOWERING = "lowering"
# The attribute in which `@hookimpl` keeps its options.
MARK = f"{hooks.PROJECT}_impl"


class Plugin(NamedTuple):
    """A loaded plugin. `label` is what the user called it: a path, a module or an entry point."""

    module: object
    name: str
    label: str = ""
    installed: bool = False


class Hooked(NamedTuple):
    """A pass at a stage, and the plugin that put it there."""

    item: Pass
    stage: str
    plugin: str
    installed: bool = False

    @property
    def full_name(self) -> str:
        """The name that tells it from another plugin's pass of the same name."""
        return f"{self.plugin}:{self.item.name}"


class Offers(NamedTuple):
    """What the hooks have returned."""

    passes: list[Hooked]
    lowering_rules: list[Hooked]
    targets: list[tuple[Target, Plugin]]


class HookFailure(Exception):
    """A plugin has defined a hook wrongly, or its hook has raised `error`."""

    def __init__(self, plugin: Plugin, error: BaseException) -> None:
        super().__init__(plugin.name, error)
        self.plugin = plugin
        self.error = error


def call_hooks(plugins: Iterable[Plugin]) -> Offers:
    """What the plugins' hooks return, hook by hook. Raises `HookFailure`.

    At each hook, `tryfirst` implementations come first and `trylast` ones last; otherwise the order is that of the
    plugins' names. A wrapper gets the results of all plugins.
    """
    calls = _HookCalls(sorted(plugins, key=lambda plugin: plugin.name.encode()))
    hooked = calls.passes()
    rules = [each for each in hooked if each.stage == LOWERING]
    return Offers([each for each in hooked if each.stage != LOWERING], rules, calls.targets())


def collect(module: object) -> list[Hooked]:
    """The passes that the hooks of one nameless plugin return."""
    try:
        return call_hooks([Plugin(module, "")]).passes
    except HookFailure as failure:
        raise failure.error from None


def has_wrapper(plugin: Plugin) -> bool:
    """Whether it wraps a hook, and so has work to do even if it has no pass."""
    marks = (vars(member).get(MARK) for member in vars(plugin.module).values() if inspect.isfunction(member))
    return any(mark["wrapper"] or mark["hookwrapper"] for mark in marks if isinstance(mark, dict))


class _HookCalls:
    """pluggy's results do not say whose they are, so each implementation is registered behind a proxy that does."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        # For each pass and stage, the plugins that have returned it, in the order of the calls.
        self._owners: defaultdict[tuple[Pass, str], deque[Plugin]] = defaultdict(deque)
        found = [(plugin, hook, marked) for plugin in plugins for hook, marked in self._implementations(plugin)]
        self._target_hooks = [(plugin, marked) for plugin, hook, marked in found if hook == _TARGETS_HOOK]
        found = [each for each in found if each[1] != _TARGETS_HOOK]
        # pluggy calls the last one registered first, but for those marked `trylast`.
        for plugin, hook, marked in reversed(found):
            if not marked.trylast:
                self._register(plugin, hook, marked)
        for plugin, hook, marked in found:
            if marked.trylast:
                self._register(plugin, hook, marked)

    def passes(self) -> list[Hooked]:
        found: dict[Hooked, None] = {}
        by_name: dict[tuple[int, str], Pass] = {}
        for hook in HOOKS:
            results = getattr(self._manager.hook, hook)()
            for item, stage in _staged(hook, results):
                owners = self._owners[item, stage]
                # A wrapper may have repeated the pass, so the last owner stays.
                plugin = owners.popleft() if len(owners) > 1 else owners[0]
                if by_name.setdefault((id(plugin), item.name), item) is not item:
                    raise HookFailure(plugin, PluginError(f"two of its passes are called {item.name!r}"))
                found[Hooked(item, stage, plugin.name, plugin.installed)] = None
        return list(found)

    def targets(self) -> list[tuple[Target, Plugin]]:
        """Targets are found by name, so neither their order nor a wrapper would mean anything."""
        found = []
        for plugin, marked in self._target_hooks:
            with _blaming(plugin), read_log.keeping_folder():
                result = marked.function() or ()
                for target in result if isinstance(result, Iterable) else [result]:
                    if not isinstance(target, Target):
                        raise PluginError(f"{_TARGETS_HOOK} returns {target!r:.60}, which is not a Target")
                    found.append((target, plugin))
        return found

    def _implementations(self, plugin: Plugin) -> list[tuple[str, pluggy.HookImpl]]:
        """Have pluggy find and validate them. Each comes with the name of its hook."""
        found = []
        with _blaming(plugin):
            self._manager.register(plugin.module, plugin.name or None)
            for caller in self._manager.get_hookcallers(plugin.module) or ():
                for marked in caller.get_hookimpls():
                    if caller.name in _ALL_HOOKS:
                        found.append((caller.name, marked))
                    elif not marked.optionalhook:
                        raise PluginError(
                            f"{caller.name!r} is not a hook{suggest(caller.name, _ALL_HOOKS, cutoff=0.3)}"
                        )
            self._manager.unregister(plugin.module)
            implemented = {hook for hook, _ in found}
            for hook in _ALL_HOOKS:
                if hook not in implemented and callable(getattr(plugin.module, hook, None)):
                    raise PluginError(f"{hook} needs the decorator @hookimpl")
        return found

    def _register(self, plugin: Plugin, hook: str, marked: pluggy.HookImpl) -> None:
        function: Callable[[], Any] = marked.function

        def plain() -> object:
            with _blaming(plugin), read_log.keeping_folder():
                result = function()
                if result is None:
                    return None
                listed = _as_lists(hook, result)
                for key in _staged(hook, [listed]):
                    self._owners[key].append(plugin)
                return listed

        def wrapper() -> Generator[None, object, object]:
            with _blaming(plugin), read_log.keeping_folder():
                results = yield from function()
                return self._adopt(hook, plugin, results)

        def old_style_wrapper() -> Generator[None, pluggy.Result[object], None]:
            with _blaming(plugin), read_log.keeping_folder():
                generator = function()
                next(generator)
            outcome = yield
            try:
                with _blaming(plugin), read_log.keeping_folder():
                    with contextlib.suppress(StopIteration):
                        generator.send(outcome)
                    outcome.force_result(self._adopt(hook, plugin, outcome.get_result()))
            except HookFailure as failure:
                outcome.force_exception(failure)

        proxy: Callable[[], object] = plain
        if marked.wrapper:
            proxy = wrapper
        elif marked.hookwrapper:
            proxy = old_style_wrapper
        mark = hooks.hookimpl(
            wrapper=marked.wrapper, hookwrapper=marked.hookwrapper, tryfirst=marked.tryfirst, trylast=marked.trylast
        )
        holder = types.ModuleType(hook)
        setattr(holder, hook, mark(proxy))
        self._manager.register(holder, f"proxy {id(holder)}")

    def _adopt(self, hook: str, plugin: Plugin, results: object) -> list[object]:
        """Check what a wrapper has returned. The passes that it has added are its plugin's."""
        if not isinstance(results, Iterable):
            raise PluginError(f"the wrapper of {hook} must return a list of results, like the one that `yield` gives")
        listed: list[object] = [_as_lists(hook, result) for result in results if result is not None]
        for key in _staged(hook, listed):
            if not self._owners[key]:
                self._owners[key].append(plugin)
        return listed


@contextlib.contextmanager
def _blaming(plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except (HookFailure, RuntimeUnavailableError):
        # A `HookFailure` is another plugin's, on its way out through this one's wrapper.
        raise
    except (Exception, SystemExit) as error:
        raise HookFailure(plugin, error) from error


def _as_lists(hook: str, result: object) -> list[Pass] | dict[str, list[Pass]]:
    """One implementation's result, checked, and in a form that a wrapper can read twice and change."""
    if hook != "run_stage_passes":
        return _passes_in(hook, result)
    if not isinstance(result, Mapping):
        raise PluginError(f"{hook} returns a dict from the names of stages to passes")
    for name in result:
        if name not in PORTABLE:
            raise PluginError(f"{hook}: {name!r} is not a portable stage{suggest(str(name), PORTABLE)}")
    return {stage: _passes_in(hook, passes) for stage, passes in result.items()}


def _passes_in(hook: str, result: object) -> list[Pass]:
    items: list[Any] = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else [result]
    for item in items:
        if not isinstance(item, Pass):
            what = getattr(item, "__name__", item)
            raise PluginError(f"{hook} returns {what!r}, which is not a pass; decorate it with @graph_pass or @rule")
    return items


def _staged(hook: str, results: Iterable[object]) -> Iterator[tuple[Pass, str]]:
    """Each pass in the results of a hook, with its stage."""
    for result in results:
        listed = _as_lists(hook, result)
        own_stage = hook.removeprefix(hooks.PREFIX) if hook.startswith(hooks.PREFIX) else LOWERING
        by_stage = listed if isinstance(listed, dict) else {own_stage: listed}
        for stage, passes in by_stage.items():
            for item in passes:
                yield item, stage
