"""Loads plugins, and collects the passes that their hooks return."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import sys
import types
import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pluggy

from gerewrite.compat import discovery
from gerewrite.dialects import ledger
from gerewrite.errors import GerewriteError, GerewriteWarning, PluginError, UsageError, suggest
from gerewrite.pipeline import hooks
from gerewrite.pipeline.stages import PORTABLE
from gerewrite.rewrite.passes import STAGES, Pass

HOOKS = (*(hooks.PREFIX + stage for stage in STAGES), "run_stage_passes")
_serial = itertools.count()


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


class Registry:
    """The passes of the installed plugins and of the given ones, by plugin name and then as returned."""

    def __init__(self, plugins: Iterable[str | PathLike[str] | types.ModuleType] = ()) -> None:
        self.hooked: list[Hooked] = []
        # Installed plugins that do not load, with the cause.
        self.broken: dict[str, str] = {}
        self._unhooked: dict[str, str] = {}
        self._ge_passes: dict[str, Any] = {}
        for entry in importlib.metadata.entry_points(group=hooks.PROJECT):
            try:
                with ledger.keeping_folder():
                    self.hooked += collect(entry.load(), entry.name, installed=True)
            except (Exception, SystemExit) as error:
                self.broken[entry.name] = _cause(error)
                warnings.warn(
                    f"the installed plugin {entry.name!r} does not load: {_cause(error)}", GerewriteWarning, 2
                )
        given = [each for source in plugins for each in _expanded(source)]
        # A file loads once, however it is named.
        sources = {
            Path(each).resolve() if isinstance(each, str) else each: each
            for each in (*map(str, discovery.listed_sources()), *given)
        }
        for source in sources.values():
            with ledger.keeping_folder():
                self._add(source, is_given=source in given)
        # As in GE, its class passes come last, in the order of their names.
        self.hooked.sort(
            key=lambda each: (1, each.item.name.encode()) if each.item.dialect else (0, each.plugin.encode())
        )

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
        if not found and name in self._unhooked:
            raise UsageError(
                f"{self._unhooked[name]} defines the pass {name!r}, but no hook returns it; return it from {HOOKS[0]}"
            )
        if not found:
            names = [each.full_name if ":" in name else each.item.name for each in self.hooked]
            broken = "".join(
                f" (the plugin {plugin!r} does not load: {cause})" for plugin, cause in self.broken.items()
            )
            raise UsageError(
                f"there is no pass {name!r}{broken}{suggest(name, names) or '; `gerewrite passes` lists them'}"
            )
        for each in self.hooked:
            if each.installed and each.item.name == name and not found[0].installed and each.item is not found[0].item:
                warnings.warn(f"{found[0].full_name} shadows the installed pass {each.full_name}", GerewriteWarning, 2)
        return list({each.stage: each for each in found}.values())

    def _add(self, source: Any, *, is_given: bool) -> None:
        label = getattr(source, "__name__", None) or str(source)
        try:
            is_ge, known = isinstance(source, str) and discovery.uses_ge(Path(source)), set(self._ge_passes)
            with discovery.registering(self._ge_passes) if is_ge else contextlib.nullcontext():
                module = _import(source) if isinstance(source, str) else source
            name = getattr(module, "__plugin_name__", label)
            classes = [each.cls for key, each in self._ge_passes.items() if key not in known]
            classes += [
                each for each in vars(module).values() if isinstance(each, type) and "_ge_descriptor" in vars(each)
            ]
            adapted = [hooked_class(each, name)._replace(installed=not is_given) for each in dict.fromkeys(classes)]
            found = collect(module, name) + [
                each for each in adapted if all(each.item is not other.item for other in self.hooked)
            ]
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise PluginError(f"the plugin {label} does not load: {_cause(error)}") from error
        self.hooked += found
        self._unhooked.update({value.name: label for value in vars(module).values() if isinstance(value, Pass)})
        if not found and is_given and not adapted:
            warnings.warn(f"the plugin {label} has no hook that returns a pass", GerewriteWarning, 2)


def hooked_class(cls: type, plugin: str = "") -> Hooked:
    """A pass that is written against GE's API, at the stage that it is registered for."""
    from gerewrite.compat.adapters import adapt

    return Hooked(*adapt(cls), plugin)


def _expanded(source: Any) -> list[Any]:
    """A folder that is no package stands for the plugins in it."""
    if not isinstance(source, str | PathLike):
        return [source]
    path = Path(source)
    inside = discovery.sources_in(path) if path.is_dir() and not (path / "__init__.py").exists() else []
    return [os.path.normpath(each) for each in inside or [path]]


def collect(plugin: object, name: str, *, installed: bool = False) -> list[Hooked]:
    """Call a plugin's hooks."""
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(plugin, name)
    for hook, caller in vars(manager.hook).items():
        if hook not in HOOKS and not all(impl.optionalhook for impl in caller.get_hookimpls()):
            raise PluginError(f"{hook!r} is not a hook{suggest(hook, HOOKS, cutoff=0.3)}")
    found: list[Hooked] = []
    for hook in HOOKS:
        caller = getattr(manager.hook, hook)
        if callable(getattr(plugin, hook, None)) and not caller.get_hookimpls():
            raise PluginError(f"{hook} needs the decorator @hookimpl")
        for stage, result in (pair for each in reversed(caller()) for pair in _by_stage(hook, each)):
            for item in result if isinstance(result, Iterable) and not isinstance(result, str) else [result]:
                if not isinstance(item, Pass):
                    what = getattr(item, "__name__", item)
                    raise PluginError(
                        f"{hook} returns {what!r}, which is not a pass; decorate it with @graph_pass or @rule"
                    )
                if any(each.item.name == item.name and each.item is not item for each in found):
                    raise PluginError(f"two of its passes are called {item.name!r}")
                if not any(each.item is item and each.stage == stage for each in found):
                    found.append(Hooked(item, stage, name, installed))
    return found


def _by_stage(hook: str, result: Any) -> Iterable[tuple[str, Any]]:
    if hook.startswith(hooks.PREFIX):
        return [(hook.removeprefix(hooks.PREFIX), result)]
    if not isinstance(result, Mapping):
        raise PluginError(f"{hook} returns a dict from the names of stages to passes")
    for name in result.keys() - PORTABLE:
        raise PluginError(f"{hook}: {name!r} is not a portable stage{suggest(str(name), PORTABLE)}")
    return result.items()


def _import(source: str) -> types.ModuleType:
    """Run a file or a package folder, or else import a module by name."""
    path = Path(source)
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file():
        if (
            not path.exists()
            and source.replace(".", "_").isidentifier()
            and path.suffix != ".py"
            and importlib.util.find_spec(source.partition(".")[0])
        ):
            return importlib.import_module(source)
        raise UsageError(f"{file}: no such plugin file")
    # A name of its own keeps a plugin called `onnx.py` or `abs.py` from hiding any other module.
    module = types.ModuleType(f"gerewrite_plugin_{next(_serial)}")
    vars(module).update(__file__=str(file), __plugin_name__=path.resolve().stem)
    if path.is_dir():
        module.__path__, module.__package__ = [str(path.resolve())], module.__name__
    content = file.read_bytes()
    ledger.note(file, ledger.Use.PLUGIN)
    code = compile(
        content.decode("utf-16") if content[:2] in (b"\xff\xfe", b"\xfe\xff") else content,
        str(file),
        "exec",
        dont_inherit=True,
    )
    sys.modules[module.__name__] = module
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    exec(code, vars(module))
    return module


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, GerewriteError) else f"{type(error).__name__}: {error}"
