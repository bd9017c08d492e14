"""Rewrites each node that a target refuses, until the target takes all that stands for it.

What a rule builds may be refused in turn, so this is a search: depth first, and undoing each way that ends at a node
which nothing lowers. A rule is used once for each type of node on a path, so two rules cannot go round in a circle.
"""

from __future__ import annotations

import itertools
import textwrap
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gerewrite.errors import PassError
from gerewrite.ir import order
from gerewrite.ir.clone import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, outer_of
from gerewrite.ir.node import Node
from gerewrite.rewrite.graph_pass_runner import run_graph_pass
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.pass_frame import Settings, framed
from gerewrite.rewrite.passes import Context, GraphPass, Pass, take_remarks
from gerewrite.rewrite.records import Step, Undone, attempt_of, list_for_review
from gerewrite.rewrite.replacement import Replacer, Rewrite
from gerewrite.rewrite.report import PassReport, Remark
from gerewrite.rewrite.rules import Declined, Rule
from gerewrite.rewrite.sharing import sharing_of
from gerewrite.targets import approximation, definitions

# The search for one node ends after it has undone this many ways.
_MAX_DEAD_ENDS = 200
# A pattern's root may lie after the refused node. It is looked for among this many readers of each value.
_MAX_READERS = 16
_MAX_CAUSE = 160


@dataclass
class Failure:
    """Why a node could not be lowered."""

    # What each rule that was tried has said, or run into.
    reasons: dict[str, None] = field(default_factory=dict)
    # The assumptions that a rule has asked for.
    assume: dict[str, None] = field(default_factory=dict)
    # The types for which an approximation would have been a way on.
    approximable: dict[str, None] = field(default_factory=dict)


class _Made(NamedTuple):
    rule: Rule
    rewrite: Rewrite
    remarks: list[Remark]


class Lowering:
    """One attempt at all refused nodes. Only `approximating`, does it use the approximations that were asked for."""

    def __init__(self, graph: Graph, context: Context, settings: Settings, *, approximating: bool = False) -> None:
        self.reports: dict[Pass, PassReport] = {}
        self.failures: dict[Node, Failure] = {}
        self._graph = graph
        self._context = context
        self._settings = settings
        self._target = settings.target
        self._approximating = approximating
        self._replacer = Replacer(graph, context, settings, is_lowering=True)
        passes = (*self._target.own_rules, *self._target.general_rules, *definitions.RULES)
        ways = [each for each in passes if each.dialect in (None, graph.dialect)]
        rules = [each for each in ways if isinstance(each, Rule) and each.why_idle(graph, context) is None]
        # An exact way is better than any approximation.
        self._rules = sorted(rules, key=lambda rule: rule.preserves != "values")
        self._graph_passes = [each for each in ways if isinstance(each, GraphPass) and self._may_use(each, "")]
        # Of the search for one node.
        self._failure = Failure()
        self._dead_ends = 0
        self._start = 0
        self._undone: list[Undone] = []

    def run(self) -> None:
        """Lower what can be lowered. The rest stays, and has an entry in `failures`."""
        exact = clone(self._graph) if self._approximating and self._refused() else None
        self._run_rules()
        has_edited = False
        for graph_pass in self._graph_passes:
            if not self._target.prefers_own_rules and self._refused():
                has_edited |= self._run_graph_pass(graph_pass)
        if has_edited:
            self._run_rules()
        inexact = [entry for entry in self.reports.values() if entry.applied and entry.preserves != "values"]
        if exact is not None and inexact:
            error = approximation.error_of(exact, self._graph, self._settings.checks)
            inexact[-1].remarks.append(Remark(error))

    def _refused(self) -> list[Node]:
        if self._target.prefers_own_rules:
            return list(self._target.obstacles)
        return [node for node in self._graph.get_all_nodes() if self._target.refusals(node)]

    def _report_of(self, item: Pass) -> PassReport:
        return self.reports.setdefault(item, PassReport(item.name, self._context.stage, preserves=item.preserves))

    def _run_graph_pass(self, graph_pass: GraphPass) -> bool:
        report = PassReport(graph_pass.name, self._context.stage, preserves=graph_pass.preserves)
        run_graph_pass(self._graph, graph_pass, self._context, self._settings, report)
        report.remarks += take_remarks(self._context)
        if report.matched or report.undone:
            self.reports[graph_pass] = report
        return bool(report.applied)

    def _run_rules(self) -> None:
        refused = self._refused()
        if not refused:
            return
        last: Rule | None = None
        hopeless: dict[Hashable, Failure] = {}
        with framed(self._graph, "signature" if self._approximating else "values") as frame:
            for node in refused:
                if node.is_removed or not self._target.refusals(node):
                    continue
                kind = (node.type, *self._target.refusals(node))
                made = None if kind in hopeless else self._search(node)
                if made is None:
                    self.failures[node] = hopeless.get(kind, self._failure)
                    if self._dead_ends >= _MAX_DEAD_ENDS:
                        hopeless.setdefault(kind, self._failure)
                elif made:
                    last = made[-1].rule
            if (culprit := last) is not None:
                frame.require_valid("signature" if self._approximating else "values", lambda violation: culprit)

    def _search(self, node: Node) -> list[_Made] | None:
        """Lower one node of the model, and count the rewrites that stay."""
        self._failure = Failure()
        self._dead_ends = 0
        started = time.perf_counter()
        self._start = len(journal_of(self._graph).entries)
        made = self._lower(node, frozenset(), node.name or node.outputs[0].name)
        # Listed any earlier, they would go with the ways that the search undoes.
        while self._undone:
            list_for_review(self._graph, self._undone.pop(0))
        for rule, rewrite, remarks in made or ():
            report = self._report_of(rule)
            report.matched += 1
            report.count(rewrite.unverified, **rewrite.caveats.proofs)
            report.note(rewrite.caveats)
            report.remarks += [each for each in remarks if each not in report.remarks]
        if made:
            self._report_of(made[0].rule).seconds += time.perf_counter() - started
        return made

    def _lower(self, node: Node, path: frozenset[tuple[Rule, str]], stem: str) -> list[_Made] | None:
        """The rewrites that have lowered a node; or None, and nothing is changed."""
        journal = journal_of(self._graph)
        # Dtypes and ranks are mended by region. So to lose an operator is a step forward, even if those stay wrong.
        may_leave_tensors = not self._has_only_unfit_tensors(node)
        for rule, match in self._matches(node, path):
            if self._dead_ends >= _MAX_DEAD_ENDS:
                break
            mark = len(journal.entries)
            rewrite = self._rewrite(rule, match, stem, is_first=not path)
            remarks = take_remarks(self._context)
            if rewrite is not None:
                further = self._lower_parts(rewrite, path | {(rule, node.type)}, stem, may_leave_tensors)
                if isinstance(further, list):
                    return [_Made(rule, rewrite, remarks), *further]
                self._dead_ends += 1
                if not path:
                    self._failure.reasons[f"after {rule.name}, {further}"] = None
            journal.rollback(mark)
        return None

    def _lower_parts(
        self, rewrite: Rewrite, path: frozenset[tuple[Rule, str]], stem: str, may_leave_tensors: bool
    ) -> list[_Made] | str:
        """Lower what a rewrite has built, or say which objection remains."""
        made: list[_Made] = []
        inner = [each for node in rewrite.added for graph in node.subgraphs for each in graph.get_all_nodes()]
        for node in (*rewrite.added, *inner):
            if node.is_removed or not node.is_operator or not (refusals := self._target.refusals(node)):
                continue
            further = self._lower(node, path, stem)
            if further is None and not (may_leave_tensors and self._has_only_unfit_tensors(node)):
                return refusals[0].reason
            made += further or ()
        return made

    def _has_only_unfit_tensors(self, node: Node) -> bool:
        return {each.reason for each in self._target.refusals(node)} <= set(self._target.unfit_tensors(node))

    def _rules_for(self, node: Node, path: frozenset[tuple[Rule, str]]) -> list[Rule]:
        own = [rule for rule in self._rules if rule in self._target.own_rules]
        if self._target.prefers_own_rules and not path:
            return own
        if not self._has_only_unfit_tensors(node):
            return self._rules
        # To write its operator in others would leave the same tensors.
        general = (rule for rule in self._rules if rule not in own and rule is not definitions.lower_to_schema_function)
        return [*own, *(rule for rule in general if rule.search(explaining=False).root_types(node.graph) is None)]

    def _matches(self, node: Node, path: frozenset[tuple[Rule, str]]) -> Iterator[tuple[Rule, Match]]:
        """Each match that has the node in it."""
        for rule in self._rules_for(node, path):
            if (rule, node.type) in path or (outer_of(node.graph) is not None and not rule.subgraphs):
                continue
            search = rule.search(explaining=False)
            types = search.root_types(node.graph)
            for root in _following(node, rule.depth - 1 if rule.size > 1 else 0):
                if (types is not None and root.type not in types) or not search.may_match(root):
                    continue
                # Trying one match edits the graph, so all are found first.
                for match in [each for each in search.matches(root) if node in each.nodes]:
                    if self._may_use(rule, node.type):
                        yield rule, match
                    else:
                        self._failure.approximable[node.type] = None

    def _may_use(self, item: Pass, type: str) -> bool:
        is_asked_for = type in self._target.approximate or item.name in self._target.approximate
        return item.preserves == "values" or (self._approximating and is_asked_for)

    def _rewrite(self, rule: Rule, match: Match, stem: str, *, is_first: bool) -> Rewrite | None:
        """One checked rewrite. If there is none, the caller undoes what has been built."""
        trace = self._settings.trace
        site = match.roots[0].name
        mark = len(journal_of(self._graph).entries)
        if trace.bars(rule, site):
            self._failure.reasons[f"{rule.name} changed the results of the whole model"] = None
            return None
        try:
            rewrite = self._replacer.replace(rule, match, sharing_of(rule, match), stem)
        except Declined as declined:
            self._failure.assume |= dict.fromkeys(declined.assume)
            if is_first and declined.matched:
                self._failure.reasons[f"{rule.name} declines: {declined}"] = None
            return None
        except PassError as error:
            self._note_error(rule, match, error)
            return None
        if rewrite is not None:
            trace.record(self._graph, Step(rule, self._context.stage, site, match.nodes))
            list_for_review(self._graph, rewrite.as_applied(rule, mark))
        return rewrite

    def _note_error(self, rule: Rule, match: Match, error: PassError) -> None:
        attempt = attempt_of(error)
        attempt.nodes = match.nodes
        attempt.is_of_one_match = True
        attempt.start = self._start
        if not self._settings.skip_errors:
            raise error
        report = self._report_of(rule)
        if str(error) not in report.errors:
            report.matched += 1
            report.undone += 1
            report.errors.append(str(error))
            self._undone.append(Undone(error, self._start, journal_of(self._graph).entries[self._start :]))
        self._failure.assume |= dict.fromkeys(attempt.assume)
        # The rest of the message is in a warning, and differs from node to node.
        cause = str(error).partition("was undone: ")[2].partition("\n")[0]
        self._failure.reasons[f"{rule.name} did not pass its check: {textwrap.shorten(cause, _MAX_CAUSE)}"] = None


def _following(node: Node, steps: int) -> list[Node]:
    """The node, and those that are at most this many steps after it."""
    found = {node: None}
    layer = [node]
    for _ in range(steps):
        readers = (reader for each in layer for reader in itertools.islice(order.successors(each), _MAX_READERS))
        layer = [reader for reader in readers if reader not in found]
        found |= dict.fromkeys(layer)
    return list(found)
