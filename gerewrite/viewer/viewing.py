"""`view`: choose the graphs that a page shows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

from gerewrite import registrations
from gerewrite.commands.dump_folders import stages_of
from gerewrite.commands.loading import load
from gerewrite.errors import ArgumentError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.plugins import selection
from gerewrite.plugins.registry import Plugins
from gerewrite.plugins.switches import read_switches
from gerewrite.run.settings import Samples, make_settings
from gerewrite.transforms.preparation import Dims, Preparation, Shapes
from gerewrite.viewer.page import Page
from gerewrite.viewer.review import review

Subject = Model | Graph | str | PathLike[str]
# The title of a stage names no more passes than this.
_MAX_NAMED = 3


@registrations.run()
def view(
    *subjects: Subject,
    passes: selection.Passes = (),
    plugins: Plugins = (),
    options: Mapping[str, str] | None = None,
    preserves: str | Mapping[str, str] | None = None,
    member: str | int | None = None,
    opset: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    batch: int | str | None = None,
    verify: bool = True,
    target: str = "onnx",
    samples: Samples = (),
    assume: str | Iterable[str] = (),
    require_verified: bool = True,
    save_failure: str | PathLike[str] | None = None,
) -> Page:
    """A page that shows a model; or several, each with what has changed since the one before.

    A subject is a model, a graph, a file or a folder of dumps. With `passes`, one model is shown before and after
    them. The subjects stay as they are. `member` is as for `load`, and the other keywords are as for `apply`.
    So a pass that is refused raises `PassError`, whose `page` shows the refused rewrite.
    """
    if not subjects or not all(isinstance(each, Model | Graph | str | PathLike) for each in subjects):
        raise ArgumentError("view takes one or more models or graphs, or their files")
    chosen = selection.as_list(passes)
    folders = [Path(each) for each in subjects if isinstance(each, str | PathLike) and Path(each).is_dir()]
    if (folders and chosen) or ((folders or chosen) and len(subjects) > 1):
        raise UsageError("view takes one of: two files, a file and --pass, a folder of dumps")
    if folders:
        return Page(folders[0].resolve().name, stages_of(folders[0]), start=0)
    settings = make_settings(options, verify, "stop", samples, assume, require_verified, target, save_failure)
    preparation = Preparation(opset, dims, batch, shapes, verify, require_verified, settings.samples)
    stages = [_stage(subject, member, preparation) for subject in subjects]
    title = " → ".join(name for name, _ in stages)
    if not chosen:
        return Page(title, stages)
    _, before = stages[0]
    scheduled = selection.with_claims(selection.choose(chosen, plugins, None, read_switches(None, None)), preserves)
    run = review(before, scheduled, settings)
    names = ", ".join(map(selection.name_of, chosen)) if len(chosen) <= _MAX_NAMED else f"{len(chosen)} passes"
    after = f"after {names}" if run.error is None else f"when {run.error.pass_name} was refused"
    page = Page(title, [("before", before), (after, run.after)], review=run)
    if run.error is not None:
        run.error.page = page
        raise run.error
    return page


def _stage(subject: Subject, member: str | int | None, preparation: Preparation) -> tuple[str, Graph]:
    """A subject's name, and its graph as it is to be shown."""
    if not isinstance(subject, Model | Graph):
        subject = load(subject, member=member)
    graph = subject if isinstance(subject, Graph) else subject.graph
    name = subject.path.name if isinstance(subject, Model) and subject.path else graph.name
    if not preparation.is_idle:
        graph = Model(graph).copy().graph
        with bulk_work():
            preparation(graph)
    return name, graph
