"""`convert`: a model with other names or sizes, at another opset, or in another dialect."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

from gerewrite.analysis.samples import Sample
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.errors import EditError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import state_of
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.options import ConvertOptions
from gerewrite.plugins.registry import loader
from gerewrite.rewrite.report import NO_PASS, ModelCheck, Report
from gerewrite.run.run import run
from gerewrite.run.settings import run_settings
from gerewrite.targets.choice import asks_for_lowering
from gerewrite.transforms.preparation import is_asked
from gerewrite.transforms.step import check_step, fitted_checks, refuse_unverified
from gerewrite.verify import CheckSettings


@takes(ConvertOptions)
def convert(model: Model, dialect: str | None = None, **options: Unpack[ConvertOptions]) -> Model:
    """A model in `dialect`, `"onnx"` or `"ge"`, with the tensors and nodes in `rename` renamed.

    No pass runs, but for the rules that lower what `target`, `without` or `opset` rule out. `model` stays as it is,
    and is itself the result if there is nothing to change. The file format is for `Model.save` to choose.
    """
    return checked_convert(model, dialect, options)[0]


def checked_convert(model: Model, dialect: str | None, options: ConvertOptions) -> tuple[Model, Report]:
    """`convert`, and its report. The samples and the assumptions go by the inputs' old names."""
    root_of(model)
    if dialect not in (None, "onnx", "ge"):
        raise UsageError(f"the dialect is 'onnx' or 'ge', not {dialect!r}")
    settings = run_settings({**options, "options": None, "on_error": "skip"}, loader(options["plugins"]))
    checks = settings.checks
    is_changed = is_asked(options) or asks_for_lowering(options)
    if asks_for_lowering(options) and dialect not in (None, model.graph.dialect):
        raise UsageError("a target is for one dialect; translate the model first, and lower it in a second step")
    with bulk_work():
        if options["rename"] or is_changed:
            model = model.copy()
        report = run(model.graph, [], settings, options) if is_changed else Report()
        outcomes = [] if report.model_check.detail in ("", NO_PASS) else [report.model_check]
        checks = fitted_checks(checks, model.graph)
        names = options["rename"] or {}
        _rename(model.graph, names)
        if dialect is not None and dialect != model.graph.dialect:
            samples = [Sample(label, {names.get(k, k): v for k, v in each.items()}) for label, each in checks.samples]
            model, check = _translated(model, dialect, replace(checks, samples=samples))
            outcomes.append(check)
    report.model_check = ModelCheck.least_sure(outcomes, "no node has been changed")
    return model, report


def _translated(model: Model, dialect: str, checks: CheckSettings) -> tuple[Model, ModelCheck]:
    from gerewrite.transforms.translation import translate

    translated = Model(translate(model.graph, dialect))
    state_of(translated.graph).add_readings(state_of(model.graph).readings)
    check = check_step(model.graph, translated.graph, checks, f"in the {dialect} dialect it would give other results")
    if check.verdict == "unverified":
        refuse_unverified(f"the model in the {dialect} dialect", check.detail, checks)
    return translated, check


def _rename(graph: Graph, names: Mapping[str, str]) -> None:
    if not all(names.values()):
        raise UsageError("--rename: a new name cannot be empty")
    # All are looked up, and give up their names, before any takes a new one. So two names can be swapped.
    targets = [(_named(graph, old), new) for old, new in names.items()]
    try:
        for position, (target, _) in enumerate(targets):
            target.name = f"\0renaming {position}"
        for target, new in targets:
            target.name = new
    except EditError as error:
        raise UsageError(f"--rename: {error}") from None


def _named(graph: Graph, name: str) -> Value | Node:
    try:
        return graph.value(name)
    except EditError as error:
        try:
            return graph.find_node_by_name(name)
        except EditError:
            raise UsageError(f"--rename: {error}") from None
