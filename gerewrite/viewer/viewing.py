"""`view`: choose the graphs that a page shows."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import Unpack

from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import load, stages_of
from gerewrite.errors import ArgumentError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.options import Passes, Prepare, ViewOptions
from gerewrite.plugins import selection
from gerewrite.plugins.registry import loader
from gerewrite.run.settings import run_settings
from gerewrite.transforms.preparation import is_asked, prepare
from gerewrite.verify.checks import CheckSettings
from gerewrite.viewer.page import Page
from gerewrite.viewer.review import review

Subject = Model | Graph | str | PathLike[str]
# The title of a stage names no more passes than this.
_MAX_NAMED = 3


@takes(ViewOptions)
def view(
    *subjects: Subject, passes: Passes = (), member: str | int | None = None, **options: Unpack[ViewOptions]
) -> Page:
    """A page that shows a model; or several, each with what has changed since the one before.

    A subject is a model, a graph, a file or a folder of dumps. With `passes`, one model is shown before and after
    them. The subjects stay as they are. `member` is as for `load`.
    A pass that is refused raises `PassError`, whose `page` shows the refused rewrite.
    """
    if not subjects or not all(isinstance(each, Model | Graph | str | PathLike) for each in subjects):
        raise ArgumentError("view takes one or more models or graphs, or their files")
    chosen = selection.as_list(passes)
    folders = [Path(each) for each in subjects if isinstance(each, str | PathLike) and Path(each).is_dir()]
    if (folders and chosen) or ((folders or chosen) and len(subjects) > 1):
        raise UsageError("view takes one of: two files, a file and --pass, a folder of dumps")
    if folders:
        return Page(folders[0].resolve().name, stages_of(folders[0]), start=0)
    plugins = loader(options["plugins"])
    settings = run_settings(options, plugins)
    stages = [_stage(subject, member, options, settings.checks) for subject in subjects]
    title = " → ".join(name for name, _ in stages)
    if not chosen:
        return Page(title, stages)
    _, before = stages[0]
    scheduled = selection.with_claims(selection.choose(chosen, plugins), options["preserves"])
    run = review(before, scheduled, settings)
    names = ", ".join(map(selection.name_of, chosen)) if len(chosen) <= _MAX_NAMED else f"{len(chosen)} passes"
    after = f"after {names}" if run.error is None else f"when {run.error.pass_name} was refused"
    page = Page(title, [("before", before), (after, run.after)], review=run)
    if run.error is not None:
        run.error.page = page
        raise run.error
    return page


def _stage(subject: Subject, member: str | int | None, options: Prepare, checks: CheckSettings) -> tuple[str, Graph]:
    """A subject's name, and its graph as it is to be shown."""
    if not isinstance(subject, Model | Graph):
        subject = load(subject, member=member)
    graph = subject if isinstance(subject, Graph) else subject.graph
    name = subject.path.name if isinstance(subject, Model) and subject.path else graph.name
    if is_asked(options):
        graph = Model(graph).copy().graph
        with bulk_work():
            prepare(graph, options, checks)
    return name, graph
