"""`apply`: run the chosen passes, each at its stage, and change nothing else."""

from __future__ import annotations

import time
import types
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Literal

from gerewrite.errors import ArgumentError, GerewriteWarning, UsageError, suggest
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.pipeline import hooks, ordering
from gerewrite.pipeline.plugins import HOOKS, Hooked, Registry, collect
from gerewrite.rewrite.checks import Settings
from gerewrite.rewrite.driver import run_rules
from gerewrite.rewrite.passes import STAGES, Context, GraphPass, Pass
from gerewrite.rewrite.report import PassReport, Report
from gerewrite.rewrite.rules import Rule
from gerewrite.rewrite.runner import run_graph_pass

# Errors of one pass that are shown as warnings. The report has them all.
_SHOWN = 3


def apply(
    model: Model,
    passes: Pass | str | Iterable[Pass | str],
    *,
    plugins: Iterable[str | PathLike[str] | types.ModuleType] = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    on_error: Literal["stop", "skip"] = "stop",
    stage: str | None = None,
) -> Report:
    """Run passes on a model, in place.

    A name is looked up in the installed plugins and in `plugins`. A pass object runs at `stage`, or
    else where a hook of its own module puts it, or else at the first stage. A pass that fails is
    undone, and raises `PassError` unless `on_error` is `"skip"`; the passes before it stay applied.
    """
    settings = make_settings(options, verify, on_error)
    return run(root_of(model), choose(passes, plugins, stage), settings)


def root_of(model: Model) -> Graph:
    """The graph of a model."""
    if not isinstance(model, Model):
        raise ArgumentError(f"expected a Model, from load(...) or Model(graph), not {type(model).__name__}")
    return model.graph


def make_settings(options: Mapping[str, str] | None, verify: bool, on_error: str) -> Settings:
    """Check the keywords of `apply`."""
    if on_error not in ("stop", "skip"):
        raise UsageError(f"on_error is 'stop' or 'skip', not {on_error!r}")
    return Settings(verify, on_error == "skip", types.MappingProxyType(dict(options or {})))


def choose(
    passes: Pass | str | Iterable[Pass | str],
    plugins: Iterable[str | PathLike[str] | types.ModuleType] = (),
    stage: str | None = None,
) -> list[Hooked]:
    """Resolve passes and their names, and put them in running order."""
    if stage is not None and (stage := stage.removeprefix(hooks.PREFIX)) not in STAGES:
        raise UsageError(f"{stage!r} is not a stage{suggest(stage, STAGES, cutoff=0.3)}")
    wanted = list(passes) if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
    for item in wanted:
        if not isinstance(item, Pass | str):
            raise ArgumentError(
                f"{getattr(item, '__name__', item)!r} is not a pass; decorate it with @graph_pass or @rule"
            )
    chosen: list[Hooked] = []
    if names := [item for item in wanted if isinstance(item, str)]:
        registry = Registry(plugins)
        named = {each for name in dict.fromkeys(names) for each in registry.find(name)}
        chosen = [each for each in registry.hooked if each in named]
    for item in wanted:
        if isinstance(item, Pass):
            chosen += [Hooked(item, stage, "")] if stage else _hooked_at_home(item)
    return ordering.schedule(chosen)


def _hooked_at_home(item: Pass) -> list[Hooked]:
    scope = getattr(item.function, "__globals__", {})
    marked = {hook: scope[hook] for hook in HOOKS if hasattr(scope.get(hook), f"{hooks.PROJECT}_impl")}
    found = collect(type("Plugin", (), {hook: staticmethod(f) for hook, f in marked.items()}), "") if marked else []
    return [each for each in found if each.item is item] or [Hooked(item, STAGES[0], "")]


def run(graph: Graph, scheduled: Sequence[Hooked], settings: Settings) -> Report:
    """Run passes that are in running order."""
    report, contexts = Report(), {stage: Context(graph, stage, settings.options) for stage in STAGES}
    for group in groups(scheduled):
        report.passes += run_group(graph, group, contexts[group[0].stage], settings)
    return report


def groups(scheduled: Sequence[Hooked]) -> list[list[Hooked]]:
    """Neighbouring rules of a stage run together, unless a constraint says that one comes after another."""
    found: list[list[Hooked]] = []
    for each in scheduled:
        group = found[-1] if found else []
        fits = (
            isinstance(other.item, Rule)
            and other.stage == each.stage
            and other.item is not each.item
            and not ordering.must_precede(other, each)
            for other in group
        )
        if group and isinstance(each.item, Rule) and all(fits):
            group.append(each)
        else:
            found.append([each])
    return found


def run_group(graph: Graph, group: Sequence[Hooked], context: Context, settings: Settings) -> list[PassReport]:
    """Run one graph pass, or some rules to their common fixpoint."""
    entries = [PassReport(each.item.name, each.stage, preserves=each.item.preserves) for each in group]
    notes, started = graph._book.notes, time.perf_counter()
    notes.clear()
    with bulk_work():
        if isinstance(item := group[0].item, GraphPass):
            run_graph_pass(graph, item, context, settings, entries[0])
            entries[0].seconds = time.perf_counter() - started
        else:
            rules = [
                (each.item, entry) for each, entry in zip(group, entries, strict=True) if isinstance(each.item, Rule)
            ]
            run_rules(graph, rules, context, settings)
    next((entry for entry in entries if entry.applied), entries[0]).notes = list(notes)
    for entry in entries:
        more = [f"pass {entry.name!r}: {len(entry.errors) - _SHOWN} more rewrites were undone"] * (
            len(entry.errors) > _SHOWN
        )
        for message in (*entry.errors[:_SHOWN], *more, *entry.notes):
            warnings.warn(message, GerewriteWarning, 4)
    return entries
