"""`check_target`: what a target would refuse or misread, and which of that `optimize` would mend."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, Unpack

from gerewrite.commands.apply import optimize
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.errors import GerewriteWarning, LoweringError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, shown_name_of
from gerewrite.ir.model import Model
from gerewrite.options import CheckOptions, Lower, Prepare, only
from gerewrite.plugins.registry import loader
from gerewrite.rewrite.target import ChosenTarget
from gerewrite.run.preparing import with_opset_of
from gerewrite.targets.choice import choose_target
from gerewrite.targets.listing import Unsupported, too_new, unsupported_in
from gerewrite.targets.names import check_names
from gerewrite.transforms.preparation import prepare
from gerewrite.verify.checks import CheckSettings


@takes(CheckOptions)
def check_target(model: Model, **options: Unpack[CheckOptions]) -> list[Unsupported]:
    """The nodes that a target would refuse or misread, and its advice. The model stays as it is.

    To tell what is `mended`, it tries `optimize` without the numeric checks, which may yet undo a rewrite.
    """
    graph = root_of(model)
    registry = loader(options["plugins"])
    target = choose_target(options, registry, may_lower_opset=options["opset"] is not None)
    check_names(target, graph)
    with bulk_work(), journal_of(graph).trying():
        sizes: Any = {**only(Prepare, options), "opset": None}
        prepare(graph, sizes, CheckSettings(verify=False))
        found = unsupported_in(graph, target, {})
        opset = with_opset_of(target, graph, options)["opset"]
        found += _beyond_opset(graph, opset, target, {each.node for each in found if each.kind != "advice"})
        if any(each.kind != "advice" for each in found):
            lowering: Any = {
                **only(Lower, options),
                "assume": options["assume"],
                "opset": options["opset"],
                "plugins": registry,
                "recipe": None,
            }
            _note_what_is_mended(found, _left_by_optimize(model, lowering))
    return found


def _beyond_opset(graph: Graph, opset: int | None, target: ChosenTarget, listed: set[str]) -> list[Unsupported]:
    """The model's opset, if the target needs another, and the operators that it lacks there."""
    if opset is None or opset == graph.opset:
        return []
    whole = Unsupported("", "opset", f"the model has opset {graph.opset}, and {target.name} needs {opset}")
    nodes = [Unsupported(shown_name_of(node), node.type, reason) for node, reason in too_new(graph, opset).items()]
    return [whole, *(each for each in nodes if each.node not in listed)]


def _left_by_optimize(model: Model, options: Any) -> list[Unsupported]:
    try:
        with warnings.catch_warnings(action="ignore", category=GerewriteWarning):
            optimize(model, verify=False, **options)
    except LoweringError as error:
        return list(error.unsupported)
    return []


def _note_what_is_mended(found: list[Unsupported], left: list[Unsupported]) -> None:
    """A node that is left counts against the listed one that it was made of; or else against all of its type."""
    listed = {each.node: each for each in found if each.kind != "advice"}
    for entry in listed.values():
        entry.mended = True
    unlisted: dict[str, Unsupported] = {}
    for remaining in left:
        if (source := _made_of(remaining.node, listed)) is None:
            unlisted.setdefault(remaining.type, remaining)
            continue
        source.mended = False
        is_new = remaining.type != source.type
        source.details = [f"it needs {remaining.type}: {remaining.reason}"] * is_new + remaining.details
    for type, remaining in unlisted.items():
        remaining.mended = False
        alike = [each for each in listed.values() if each.type == type]
        for entry in alike:
            entry.mended = False
            entry.details = remaining.details
        found += [] if alike else [remaining]


def _made_of(name: str, listed: Mapping[str, Unsupported]) -> Unsupported | None:
    """A new node is named after the one that it replaces, as `gelu/Erf` is."""
    while name not in listed and "/" in name.lstrip("/"):
        name = name.rpartition("/")[0]
    return listed.get(name)
