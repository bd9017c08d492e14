"""Loads plugins from entry points, files, folders and modules, and collects the passes that their hooks return."""

from __future__ import annotations

import codecs
import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import sys
import types
import warnings
from collections.abc import Callable, Collection
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from gerewrite import registrations
from gerewrite.compat import discovery
from gerewrite.errors import GerewriteError, GerewriteWarning, PluginError, UsageError, suggest
from gerewrite.files import read_log
from gerewrite.options import Plugins
from gerewrite.plugins import hooks
from gerewrite.plugins.hook_calls import HOOKS, HookFailure, Offers, Plugin, call_hooks, has_wrapper
from gerewrite.plugins.hook_calls import Hooked as Hooked
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.target import STANDARD

BUILT_IN = "gerewrite_passes"
_serial = itertools.count()


class Registry:
    """The passes of the installed plugins and of the given ones, in the order in which their hooks gave them."""

    def __init__(self, plugins: Plugins = ()) -> None:
        # Installed plugins that do not load, with the cause.
        self.broken: dict[str, str] = {}
        self._plugins: list[Plugin] = []
        # Every pass that a given plugin defines, by name, with that plugin's label.
        self._defined_in: dict[str, str] = {}
        # What has been registered through GE's API, and the passes that stand for it.
        self._ge_registrations: dict[str, Any] = {}
        self._ge_passes: list[Hooked] = []
        # The given plugins that have nothing to offer unless a hook returns it.
        self._need_hooks: list[Plugin] = []
        # For each plugin as it was given, the labels of those that it stands for.
        self._given: dict[str, list[str]] = {}
        with registrations.loading_plugin():
            self._load_installed()
            self._load_given(plugins)
            for plugin in self._plugins:
                registrations.recall(plugin.module)
            offers = self._call_hooks()
        self.hooked = offers.passes
        self.lowering_rules = offers.lowering_rules
        # A given plugin's target may take the name of an installed one.
        targets = sorted(offers.targets, key=lambda each: not each[1].installed)
        self.targets = {STANDARD.name: STANDARD} | {target.name: target for target, _ in targets}
        self._with_targets = {plugin.name for _, plugin in offers.targets}
        self._warn_of_idle_plugins(offers)
        self.hooked += self._ge_passes
        # As in GE, its class passes come last, in the order of their names.
        self.hooked.sort(key=lambda each: (1, each.item.name.encode()) if each.item.dialect else (0, b""))

    def visible(self) -> list[Hooked]:
        """The passes, without installed ones that a given plugin's shadow."""
        given = {each.item.name for each in self.hooked if not each.installed}
        return [each for each in self.hooked if not (each.installed and each.item.name in given)]

    def find(self, name: str) -> list[Hooked]:
        """The pass called `name` or `plugin:name`, at each stage where it is hooked."""
        found = [each for each in self.hooked if each.full_name == name]
        found = found or [each for each in self.visible() if each.item.name == name]
        if len({id(each.item) for each in found}) > 1:
            choices = " or ".join(dict.fromkeys(each.full_name for each in found))
            raise UsageError(f"several plugins have a pass {name!r}; name one, as {choices}")
        if not found:
            raise UsageError(self._why_missing(name))
        for each in self.hooked:
            if each.installed and each.item.name == name and not found[0].installed and each.item is not found[0].item:
                warnings.warn(f"{found[0].full_name} shadows the installed pass {each.full_name}", GerewriteWarning, 2)
        return list({each.stage: each for each in found}.values())

    def unused(self, running: Collection[str]) -> list[str]:
        """The plugins, as they were given, that have no part in a run of the passes of these names."""
        hooked = [each for each in (*self.hooked, *self.lowering_rules) if not each.installed]
        used = {each.plugin for each in hooked if each.item.name in running}
        for plugin in self._plugins:
            # Operators, targets and wrappers serve the passes of others, and operators also the types.
            serves = registrations.has_any(plugin.module) or has_wrapper(plugin) or plugin.name in self._with_targets
            if serves and (running or all(each.plugin != plugin.name for each in hooked)):
                used.add(plugin.name)
        labels = {plugin.label for plugin in self._plugins if plugin.name in used}
        return [source for source, inside in self._given.items() if labels.isdisjoint(inside)]

    def _why_missing(self, name: str) -> str:
        if any(each.item.name == name for each in self.lowering_rules):
            return f"{name!r} is a lowering rule, which runs where --without or --target rules a node out"
        if name in self._defined_in:
            plugin = self._defined_in[name]
            return f"{plugin} defines the pass {name!r}, but no hook returns it; return it from {HOOKS[0]}"
        names = [each.full_name if ":" in name else each.item.name for each in self.hooked]
        broken = "".join(f" (the plugin {plugin!r} does not load: {cause})" for plugin, cause in self.broken.items())
        hint = suggest(name, names) or "; `gerewrite passes` lists them"
        return f"there is no pass {name!r}{broken}{hint}"

    def _load_installed(self) -> None:
        for entry in importlib.metadata.entry_points(group=hooks.PROJECT):
            try:
                with read_log.keeping_folder():
                    self._plugins.append(Plugin(entry.load(), entry.name, entry.name, installed=True))
            except (Exception, SystemExit) as error:
                self._note_broken(entry.name, error)

    def _note_broken(self, name: str, error: BaseException) -> None:
        self.broken[name] = _cause(error)
        warnings.warn(f"the installed plugin {name!r} does not load: {_cause(error)}", GerewriteWarning, 3)

    def _load_given(self, plugins: Plugins) -> None:
        """Load these, and the ones that GE's environment variable lists."""
        given: list[str | types.ModuleType] = []
        for source in plugins:
            inside: list[Any] = _expanded(source) if isinstance(source, str | PathLike) else [source]
            self._given[_label(source)] = list(map(_label, inside))
            given += inside
        listed = [str(path) for path in discovery.listed_sources()]
        # A file loads once, however it is named.
        sources = {Path(each).resolve() if isinstance(each, str) else each: each for each in (*listed, *given)}
        for source in sources.values():
            label = _label(source)
            try:
                with read_log.keeping_folder():
                    self._load(source, label, is_given=source in given)
            except (Exception, SystemExit) as error:
                _refuse(label, error)

    def _load(self, source: str | types.ModuleType, label: str, *, is_given: bool) -> None:
        earlier = set(self._ge_registrations)
        uses_ge = isinstance(source, str) and discovery.uses_ge(Path(source))
        with discovery.registering(self._ge_registrations) if uses_ge else contextlib.nullcontext():
            module = _import_plugin(source) if isinstance(source, str) else source
        plugin = Plugin(module, getattr(module, "__plugin_name__", label), label)
        self._plugins.append(plugin)
        members = list(vars(module).values())
        self._defined_in.update({member.name: label for member in members if isinstance(member, Pass)})

        classes = [each.cls for key, each in self._ge_registrations.items() if key not in earlier]
        classes += [each for each in members if isinstance(each, type) and "_ge_descriptor" in vars(each)]
        for cls in dict.fromkeys(classes):
            adapted = hooked_class(cls, plugin.name)._replace(installed=not is_given)
            if all(adapted.item is not other.item for other in self._ge_passes):
                self._ge_passes.append(adapted)
        if is_given and not classes:
            self._need_hooks.append(plugin)

    def _call_hooks(self) -> Offers:
        """An installed plugin whose hook fails is left out, and the others are asked again."""
        while True:
            try:
                return call_hooks(self._plugins)
            except HookFailure as failure:
                if not failure.plugin.installed:
                    _refuse(failure.plugin.label, failure.error)
                self._note_broken(failure.plugin.name, failure.error)
                self._plugins.remove(failure.plugin)

    def _warn_of_idle_plugins(self, offers: Offers) -> None:
        active = {each.plugin for each in (*offers.passes, *offers.lowering_rules) if not each.installed}
        active |= self._with_targets
        for plugin in self._need_hooks:
            if plugin.name not in active and not has_wrapper(plugin):
                warnings.warn(f"the plugin {plugin.label} has no hook that returns a pass", GerewriteWarning, 3)


Loader: TypeAlias = Callable[[], Registry]


def loader(plugins: Plugins | Loader = ()) -> Loader:
    """Gives the registry of one run. The plugins are loaded once, and only if something asks for it.

    A command that calls another passes its own loader on, in the place of the plugins.
    """
    return plugins if callable(plugins) else functools.cache(lambda: Registry(plugins))


def hooked_class(cls: type, plugin: str = "") -> Hooked:
    """A pass that is written against GE's API, at the stage that it is registered for."""
    from gerewrite.compat.adapters import adapt

    return Hooked(*adapt(cls), plugin)


def _label(source: object) -> str:
    return getattr(source, "__name__", None) or str(source)


def _refuse(label: str, error: BaseException) -> NoReturn:
    if isinstance(error, UsageError):
        raise error from None
    raise PluginError(f"the plugin {label} does not load: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, GerewriteError) else f"{type(error).__name__}: {error}"


def _expanded(source: str | PathLike[str]) -> list[str]:
    """The plugins that a path stands for: those in it, if it is a folder that is no package, and else itself."""
    path = Path(source)
    is_plain_folder = path.is_dir() and not (path / "__init__.py").exists()
    inside = discovery.sources_in(path) if is_plain_folder else []
    return [os.path.normpath(each) for each in inside or [path]]


def _import_plugin(source: str) -> types.ModuleType:
    """Run a file or a package folder, or else import a module by name."""
    path = Path(source)
    file = path / "__init__.py" if path.is_dir() else path
    if file.is_file():
        return _run_file(path, file)
    if _names_a_module(source):
        return importlib.import_module(source)
    raise UsageError(f"{file}: no such plugin file")


def _names_a_module(source: str) -> bool:
    path = Path(source)
    if path.exists() or path.suffix == ".py" or not source.replace(".", "_").isidentifier():
        return False
    return importlib.util.find_spec(source.partition(".")[0]) is not None


def _run_file(path: Path, file: Path) -> types.ModuleType:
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
