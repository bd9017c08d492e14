"""Which passes run: those named, the default ones, and what the switches leave of them."""

from __future__ import annotations

import copy
import sys
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from gerewrite.errors import ArgumentError, GerewriteWarning, UsageError, suggest
from gerewrite.options import Passes
from gerewrite.plugins import hooks, pass_order
from gerewrite.plugins.hook_calls import HOOKS, MARK, collect
from gerewrite.plugins.registry import Hooked, Loader, Registry, hooked_class
from gerewrite.plugins.stages import ORDER
from gerewrite.plugins.switches import ALL, for_passes
from gerewrite.rewrite.passes import CLAIMS, STAGES, Pass


def choose(
    passes: Passes, plugins: Loader = Registry, stage: str | None = None, switches: Mapping[str, bool] | None = None
) -> list[Hooked]:
    """Resolve passes and their names, and put them in running order."""
    if stage is not None and (stage := stage.removeprefix(hooks.PREFIX)) not in ORDER:
        raise UsageError(f"{stage!r} is not a stage{suggest(stage, ORDER, cutoff=0.3)}")
    wanted = as_list(passes)
    chosen: list[Hooked] = []
    if names := [item for item in wanted if isinstance(item, str)]:
        registry = plugins()
        named = {each for name in dict.fromkeys(names) for each in registry.find(name)}
        chosen = [each for each in registry.hooked if each in named]
    for item in wanted:
        if isinstance(item, Pass):
            chosen += [Hooked(item, stage, "")] if stage else _hooked_by_its_module(item)
    return pass_order.schedule([each for each in chosen if _switch(each, switches or {}) is not False])


def with_defaults(
    passes: Passes, skip: Passes, plugins: Loader, switches: Mapping[str, bool], dialect: str
) -> list[Hooked]:
    """What `optimize` runs. The first to mention a pass decides: `skip`, its switch, `passes`, the switch for all."""
    registry = plugins()

    def resolve(items: Passes) -> list[Pass]:
        return [item if isinstance(item, Pass) else registry.find(item)[0].item for item in as_list(items)]

    named = resolve(passes)
    skipped = resolve(skip)
    visible = registry.visible()
    names = {name for each in registry.hooked for name in (each.item.name, each.full_name)}
    switches = for_passes(switches, names | {item.name for item in named})

    def runs(each: Hooked) -> bool:
        if each.item in skipped or (switch := _switch(each, switches)) is False:
            return False
        if each.installed and each.item not in named and each.item.dialect not in (None, dialect):
            warnings.warn(
                f"pass {each.item.name!r} is left out, since it is for GE's graphs; see `convert --dialect ge`",
                GerewriteWarning,
                4,
            )
            return False
        # GE runs every pass that is registered with it.
        is_eligible = each.item.preserves == "values" or each.item.dialect is not None
        is_default = is_eligible and not each.item.opt_in and switches.get(ALL, True)
        return each.item in named or (each in visible and bool(switch or is_default))

    known = {each.item for each in registry.hooked}
    loose = [each for item in dict.fromkeys(named) if item not in known for each in _hooked_by_its_module(item)]
    return pass_order.schedule(list(filter(runs, (*registry.hooked, *loose))))


def with_claims(scheduled: list[Hooked], claims: str | Mapping[str, str] | None) -> list[Hooked]:
    """Change what passes claim to preserve. A claim without a name is for every pass that uses GE's API."""
    by_name = {"": claims} if isinstance(claims, str) else dict(claims or {})
    names = [each.item.name for each in scheduled]
    for name, claim in by_name.items():
        if claim not in CLAIMS or (name and name not in names):
            raise UsageError(
                "--preserves takes [PASS=]CLAIM, where the pass is one that runs and the claim one of "
                f"{CLAIMS}{suggest(name or claim, [*names, *CLAIMS])}"
            )
    changed = []
    for each in scheduled:
        if wanted := by_name.get(each.item.name, by_name.get("") if each.item.dialect else None):
            each = each._replace(item=copy.copy(each.item))
            each.item.preserves = wanted
        changed.append(each)
    return changed


def _switch(each: Hooked, switches: Mapping[str, bool]) -> bool | None:
    return switches.get(each.full_name, switches.get(each.item.name))


def name_of(item: Pass | str) -> str:
    """What reports call a pass, which may have been given as `plugin:name`."""
    return item.name if isinstance(item, Pass) else item.rpartition(":")[2]


def as_list(passes: Passes) -> list[Pass | str]:
    """One pass or several, as a list. A class that is written against GE's API becomes a pass."""
    listed: list[Any] = list(passes) if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
    listed = [hooked_class(item).item if isinstance(item, type) else item for item in listed]
    for item in listed:
        if not isinstance(item, Pass | str):
            raise ArgumentError(
                f"{getattr(item, '__name__', item)!r} is not a pass; decorate it with @graph_pass or @rule"
            )
    return listed


def _hooked_by_its_module(item: Pass) -> list[Hooked]:
    """A pass object at the stages where the hooks beside it put it, or else at the first stage."""
    if isinstance(item.function, type):
        return [hooked_class(item.function)]
    scope = getattr(item.function, "__globals__", {})
    marked = {hook: scope[hook] for hook in HOOKS if hasattr(scope.get(hook), MARK)}
    beside = collect(types.SimpleNamespace(**marked)) if marked else []
    found = beside or _hooked_in_package(str(scope.get("__name__")))
    return [each for each in found if each.item is item] or [Hooked(item, STAGES[0], "")]


def _hooked_in_package(module_name: str) -> list[Hooked]:
    """A package may keep its hooks in another module than its passes, which may lie in folders of their own."""
    while module_name := module_name.rpartition(".")[0]:
        package = sys.modules.get(module_name)
        if any(hasattr(package, hook) for hook in HOOKS):
            return collect(package)
    return []
