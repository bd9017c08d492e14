"""Gives a model the opset and the sizes of its run. Nodes that stand in the way of a lower opset are lowered first."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

from gerewrite.errors import EditError, InvariantError, LoweringError, UsageError
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, shown_name_of, state_of
from gerewrite.ir.node import Node
from gerewrite.options import Prepare
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.report import ModelCheck, Report
from gerewrite.rewrite.target import ChosenTarget
from gerewrite.run.stage_runner import Pipeline
from gerewrite.targets import listing
from gerewrite.transforms.preparation import prepare
from gerewrite.transforms.step import applicable_checks

# The stages whose passes fold constants and branches, and remove dead code.
_FOLDING = ("PrepareAfterProcessBeforeInfershape", "AfterInfershape", "PreRunAfterOptimize2")
# A lowering rule may build a node that stands in the way in turn.
_MAX_ROUNDS = 4


def with_opset_of(target: ChosenTarget, graph: Graph, options: Prepare) -> Prepare:
    """The options, with the opset that the target needs unless the user has named one."""
    asked = options.get("opset")
    if asked is None:
        return {**options, "opset": target.opset_for(graph)}
    for each in target.lineage:
        if each.opset and asked > each.opset:
            raise UsageError(f"--opset is {asked}, and the target {each.name} takes at most {each.opset}")
    return options


class Preparation:
    """`reports` has those of the passes that it has had to run."""

    def __init__(self, options: Prepare, scheduled: Sequence[Hooked], settings: Settings) -> None:
        self.reports: list[Report] = []
        self._options = options
        self._scheduled = scheduled
        self._settings = settings

    def run(self, graph: Graph) -> list[ModelCheck]:
        """Returns the check of each step that has changed nodes. Raises `LoweringError` with all that is left."""
        checks = self._settings.checks
        opset = self._options.get("opset")
        # A change of opset inlines some functions itself, and would leave this pass nothing to report.
        if opset and (inlining := [each for each in self._scheduled if each.item.name == "inline_functions"]):
            self.reports.append(Pipeline(graph, inlining, self._settings_for(graph)).run())
        if opset is not None:
            self._prefer_own_rules(graph, opset)
        try:
            return prepare(graph, self._options, checks)
        except LoweringError:
            outcomes = prepare(graph, {**self._options, "opset": None}, checks)
        if folding := [each for each in self._scheduled if each.installed and each.stage in _FOLDING]:
            self.reports.append(Pipeline(graph, folding, self._settings_for(graph)).run())
        for rounds_left in reversed(range(_MAX_ROUNDS + 1)):
            try:
                return [*outcomes, *prepare(graph, {"opset": opset}, checks)]
            except LoweringError as error:
                self._lower_obstacles(graph, error, is_last=not rounds_left)
        raise AssertionError

    def _prefer_own_rules(self, graph: Graph, opset: int) -> None:
        """A lower opset writes a Gelu as its body, in which the target's rule for a Gelu would find none."""
        target = self._settings.target
        if target.own_rules and (too_new := listing.too_new(graph, opset)):
            target = dataclasses.replace(target, obstacles=too_new, prefers_own_rules=True)
            self.reports.append(self._lowering(graph, target).run())

    def _lowering(self, graph: Graph, target: ChosenTarget) -> Pipeline:
        return Pipeline(graph, [], dataclasses.replace(self._settings_for(graph), target=target), lowers=True)

    def _lower_obstacles(self, graph: Graph, error: LoweringError, *, is_last: bool) -> None:
        """Raises unless one of them has gone."""
        target = dataclasses.replace(self._settings.target, obstacles=error.obstacles)
        pipeline = self._lowering(graph, target)
        if not is_last:
            self.reports.append(pipeline.run())
        if any(node.is_removed for node in error.obstacles):
            return
        left = listing.unsupported_in(graph, target, pipeline.failures)
        if (others := self._left_besides(graph, error.obstacles)) is not None:
            names = set(map(shown_name_of, error.obstacles))
            left = [*(each for each in left if each.node in names), *others]
        whole = listing.Unsupported("", "opset", f"it cannot go from {graph.opset} to {self._options['opset']}")
        raise listing.refusal([*left, whole]) from None

    def _left_besides(self, graph: Graph, obstacles: Iterable[Node]) -> list[listing.Unsupported] | None:
        """What the target would refuse at the lower opset, so that the user learns of all at once. None if unknown."""
        settings = self._settings_for(graph).checking(verify=False, samples=())
        with journal_of(graph).trying(), contextlib.suppress(EditError, InvariantError):
            for node in obstacles:
                _replace_with_inputs(node)
            prepare(graph, {"opset": self._options["opset"]}, settings.checks)
            pipeline = Pipeline(graph, [], settings, lowers=True)
            pipeline.run()
            return listing.unsupported_in(graph, settings.target, pipeline.failures)
        return None

    def _settings_for(self, graph: Graph) -> Settings:
        """The samples and the assumptions are of the prepared model, and may not all fit this one."""
        return dataclasses.replace(self._settings, checks=applicable_checks(self._settings.checks, graph))


def _replace_with_inputs(node: Node) -> None:
    if node.is_removed:
        return
    root = node.graph.root()
    for value in node.outputs:
        if value.is_read:
            name = state_of(root).value_names.fresh("result")
            node.graph.replace_uses(value, root.add_input(name, TensorDesc(value.dtype, value.shape)))
    node.graph.remove_node(node)
