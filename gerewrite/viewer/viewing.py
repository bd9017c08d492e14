"""`view`: choose the graphs that a page shows."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path
from typing import Unpack

from gerewrite.commands.apply import apply_or_optimize
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import load, stages_of
from gerewrite.errors import ArgumentError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.options import ApplyOptions, OptimizeOptions, Passes, ViewOptions, declared, only
from gerewrite.plugins import selection
from gerewrite.plugins.registry import Loader, loader
from gerewrite.rewrite.passes import Pass
from gerewrite.run.settings import check_settings
from gerewrite.targets.choice import asks_for_lowering
from gerewrite.transforms.preparation import is_asked, prepare
from gerewrite.viewer.measures import COLORS, colors_in, measure
from gerewrite.viewer.page import Page, Stage
from gerewrite.viewer.review import Review, reviewing

Subject = Model | Graph | str | PathLike[str]
# The title of a stage names no more passes than this.
_MAX_NAMED = 3


@takes(ViewOptions, on_error=None)
def view(
    *subjects: Subject, passes: Passes = (), member: str | int | None = None, **options: Unpack[ViewOptions]
) -> Page:
    """A page that shows a model; or several, each with what has changed since the one before.

    A subject is a model, a graph, a file or a folder of dumps. With `passes` or a target, one model is shown before
    and after `apply`; and with `optimize`, before and after that. The subjects stay as they are. `member` is as for
    `load`. A pass that stops the run raises `PassError`, whose `page` shows the refused rewrite.

    `color` is "time", "cost" or "error", or several. The input is then as for `profile` and `diff`.
    """
    if not subjects or not all(isinstance(each, Model | Graph | str | PathLike) for each in subjects):
        raise ArgumentError("view takes one or more models or graphs, or their files")
    chosen = selection.as_list(passes)
    runs_passes = bool(chosen) or options["optimize"] or asks_for_lowering(options)
    folders = [Path(each) for each in subjects if isinstance(each, str | PathLike) and Path(each).is_dir()]
    if (folders and runs_passes) or ((folders or runs_passes) and len(subjects) > 1):
        raise UsageError("view takes one of: two files, a file with --pass or --optimize, a folder of dumps")
    _refuse_idle_options(options)
    colors = options["color"] = colors_in(options, 0 if folders else len(subjects) + runs_passes)
    options["plugins"] = list(options["plugins"])
    plugins = loader(options["plugins"])
    if runs_passes:
        return _reviewed(*_named(subjects[0], member), chosen, options, plugins)
    if options["plugins"]:
        _require_use(plugins, (), options)
    if folders:
        return Page(folders[0].resolve().name, itertools.starmap(Stage, stages_of(folders[0])), start=0)
    named = [_named(subject, member) for subject in subjects]
    # What is measured takes the sizes for those of its input, and leaves the models their own.
    preparation: ViewOptions = {**options, "shapes": None, "dims": None} if colors else options
    titles = [name for name, _ in named]
    return _page(" → ".join(titles), titles, [_prepared(graph, preparation) for _, graph in named], options)


def _page(
    title: str, titles: Sequence[str], graphs: Sequence[Graph], options: ViewOptions, review: Review | None = None
) -> Page:
    # A model with a refused rewrite in it may not even run.
    if not options["color"] or (review and review.error):
        return Page(title, map(Stage, titles, graphs), review=review)
    stages = map(Stage, titles, graphs, measure(graphs, options))
    return Page(title, stages, review=review, measure=COLORS[next(iter(options["color"]))])


def _refuse_idle_options(options: ViewOptions) -> None:
    given = only(OptimizeOptions, options)
    idle = [name for name, value in given.items() if value and name not in ApplyOptions.__annotations__]
    if idle and not options["optimize"] and options["recipe"] is None:
        raise UsageError(f"{declared(ViewOptions)[idle[0]].flags[0]} is for --optimize")


def _require_use(plugins: Loader, running: Collection[str], options: ViewOptions) -> None:
    """A recipe may well have plugins for other commands. Those need only load."""
    unused = plugins().unused(running)
    if unused and options["recipe"] is None:
        advice = "name its passes with --pass" if running else "name its passes with --pass, or say --optimize"
        raise UsageError(f"nothing of the plugin {unused[0]} runs; {advice}")


def _reviewed(title: str, before: Graph, passes: Sequence[Pass | str], options: ViewOptions, plugins: Loader) -> Page:
    """The page of a run."""
    keywords = {**options, "plugins": plugins}
    with reviewing(before, lambda model: apply_or_optimize(model, passes, keywords)) as review:
        if review.report is not None and options["plugins"]:
            _require_use(plugins, {entry.name for entry in review.report.passes}, options)
        if review.error is not None:
            after = f"when {review.error.pass_name} was refused"
        elif options["optimize"]:
            after = "after optimize"
        elif len(passes) > _MAX_NAMED:
            after = f"after {len(passes)} passes"
        else:
            after = f"after {', '.join(map(selection.name_of, passes)) or 'lowering'}"
        page = _page(title, ["before", after], [before, review.after], options, review)
    if review.error is not None:
        review.error.page = page
        raise review.error
    return page


def _named(subject: Subject, member: str | int | None) -> tuple[str, Graph]:
    """A subject's name, and its graph."""
    if not isinstance(subject, Model | Graph):
        subject = load(subject, member=member)
    graph = subject if isinstance(subject, Graph) else subject.graph
    return subject.path.name if isinstance(subject, Model) and subject.path else graph.name, graph


def _prepared(graph: Graph, options: ViewOptions) -> Graph:
    """A graph with the opset and the sizes that are asked for."""
    if is_asked(options):
        graph = Model(graph).copy().graph
        with bulk_work():
            prepare(graph, options, check_settings(options))
    return graph
