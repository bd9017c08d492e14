"""Runs rules to a common fixpoint.

Each rule has a worklist of nodes of its root types, and the first rule with work always goes next.
After a rewrite, the nodes around it go to the front of the lists. A guard may look anywhere, so the
run ends only when a sweep of the whole graph changes nothing. A rule sleeps while the model has
no node of some operator in its pattern.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from gerewrite.analysis.invariants import Violation
from gerewrite.errors import PassError
from gerewrite.ir import order
from gerewrite.ir.builder import ROLES
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    dialect_of,
    graphs_in,
    inputs_of,
    journal_of,
    members_of,
    message_of,
    new_origin_of,
    nodes_by_type,
    outer_of,
    position_of,
    readers_of,
)
from gerewrite.ir.node import Node
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.pass_frame import Settings, framed
from gerewrite.rewrite.passes import CLAIMS, STREAM_STAGE, Context, take_remarks
from gerewrite.rewrite.records import Step, Undone, attempt_of, list_for_review
from gerewrite.rewrite.replacement import Replacer, Rewrite
from gerewrite.rewrite.report import PassReport
from gerewrite.rewrite.rules import Declined, Rule, Search, guards_passed
from gerewrite.rewrite.sharing import sharing_of
from gerewrite.verify.checks import DeferredFailure

# A rewrite that only consumes what other rewrites built, and does not shrink the graph, is one
# generation after them. Sound rules end long before this, give or take one generation per operand.
MAX_GENERATIONS = 200
# And no sound run makes this many rewrites per node.
MAX_REWRITES_PER_NODE, MIN_BUDGET = 50, 2000
_MAX_NEIGHBOURS = 16
_IS_OPERATOR = attrgetter("is_operator")
_OF_THE_MODEL = (0, "")


class Miss(NamedTuple):
    """Why a rule did not fire at a node."""

    # How many of the pattern's operators matched.
    reached: int
    reason: str
    # Whether the whole pattern matched, so that it was the rule that declined or failed.
    matched: bool = False
    # Whether the node has no more in common with the pattern than the type of its root.
    is_unrelated: bool = False
    # How many of the rule's guards held before it declined.
    guards: int = 0

    @property
    def nearness(self) -> tuple[bool, bool, int, int]:
        """A key that is larger for a miss that got further."""
        return not self.is_unrelated, self.matched, self.guards, self.reached


class NoFixpoint(PassError):
    """Rules that keep rewriting what they have built."""

    rules: Sequence[Rule] = ()


@dataclass
class RuleRun:
    """One rule's part in a run. `fired` and `misses` are kept only when explaining."""

    rule: Rule
    report: PassReport
    matcher: Search
    types: list[str] | None
    # Why it declines everywhere in this run, if it does. It is then tried only to explain that.
    idleness: str | None = None
    queue: deque[Node] = field(default_factory=deque)
    # The number of rewrites when its last sweep began.
    swept_at: int = -1
    matched: set[Node] = field(default_factory=set)
    # Sites where it has failed, or has fired and left the root in place.
    spent: set[Node] = field(default_factory=set)
    fired: list[tuple[Match, Rewrite]] = field(default_factory=list)
    misses: dict[Node, Miss] = field(default_factory=dict)


class _EarlierAttempt(NamedTuple):
    """One that was undone because a rewrite failed a check that had been put off."""

    # How many rewrites came before that one. The next attempt makes them again, unless a rule keeps state.
    rewrites: int
    applied: dict[Rule, int]


def run_rules(
    graph: Graph,
    rules: Sequence[tuple[Rule, PassReport]],
    context: Context,
    settings: Settings,
    *,
    explaining: bool = False,
    sweeps_once: bool = False,
) -> list[RuleRun]:
    """Run the rules together. Where errors are skipped, one that fails as a whole is dropped and the rest run again.

    A caller that will run them again in any case says `sweeps_once`, and may then be left short of the fixpoint.
    """
    active = dict(rules)
    earlier = None
    while True:
        try:
            kind = next((rule.driver for rule in active if rule.driver), Driver)
            driver = kind(graph, active, context, settings, explaining)
            driver.run(sweeps_once=sweeps_once, earlier=earlier)
        except DeferredFailure as failure:
            earlier = _EarlierAttempt(failure.rewrites, {rule: report.applied for rule, report in active.items()})
            take_remarks(context)
            for report in active.values():
                report.clear()
        except PassError as error:
            if not settings.skip_errors:
                raise
            earlier = None
            take_remarks(context)
            list_for_review(graph, Undone.of_pass(error))
            guilty = _blamed(error, list(active))
            for rule, report in list(active.items()):
                undone = max(report.applied, 1)
                report.clear()
                if rule in guilty:
                    report.matched, report.undone, report.errors = undone, undone, [str(error)]
                    del active[rule]
        else:
            return driver.runs


def _blamed(error: PassError, rules: Sequence[Rule]) -> Sequence[Rule]:
    """The rules that an error names, or else the first, so that each attempt has fewer."""
    if isinstance(error, NoFixpoint):
        return error.rules
    return [rule for rule in rules if rule.name == error.pass_name][:1] or rules[:1]


class Driver:
    """One attempt to run some rules to their fixpoint. If `run` raises, the graph is as it was."""

    def __init__(
        self, graph: Graph, rules: dict[Rule, PassReport], context: Context, settings: Settings, explaining: bool
    ) -> None:
        self._graph = graph
        self._context = context
        self._settings = settings
        self._explaining = explaining
        self._replacer = Replacer(graph, context, settings)
        self.runs: list[RuleRun] = []
        for rule, report in rules.items():
            matcher, idleness = rule.search(explaining=explaining), rule.why_idle(graph, context)
            types = matcher.root_types(graph) if idleness is None or explaining else []
            self.runs.append(RuleRun(rule, report, matcher, types, idleness))
        self._for_all = [index for index, run in enumerate(self.runs) if run.types is None]
        self._by_type: dict[str, list[int]] = {}
        self._asleep = {index: run for index, run in enumerate(self.runs) if run.types is not None}
        self._types = set(ROLES)
        self._depth = max((self.runs[index].rule.depth for index in self._for_all), default=1)
        self._next = 0
        self._rewrites = 0
        self._budget = 0
        # For each node that this run has built: its generation, and the stem of its name.
        self._built: dict[Node, tuple[int, str]] = {}
        self._recent: deque[Rule] = deque(maxlen=MAX_GENERATIONS // 2)

    def run(self, *, sweeps_once: bool = False, earlier: _EarlierAttempt | None = None) -> None:
        """Rewrite until no rule applies, then check the whole graph."""
        if not self.runs:
            return
        if self._context.stage == STREAM_STAGE:
            name = self.runs[0].rule.name
            raise PassError(
                f"rule {name!r} cannot run at run_custom_pass_{STREAM_STAGE}, where the graph is read-only", name
            )
        journal = journal_of(self._graph)
        weakest = max((run.rule.preserves for run in self.runs), key=CLAIMS.index)
        with framed(self._graph, weakest) as frame:
            size = sum(len(members_of(each)) for each in graphs_in(self._graph))
            self._budget = MIN_BUDGET + MAX_REWRITES_PER_NODE * size
            try:
                with self._deferring_checks():
                    while self._sweep():
                        self._drain()
                        if sweeps_once:
                            break
            finally:
                journal.credit_to(None)
            if earlier is not None and self._rewrites < earlier.rewrites:
                raise self._not_repeated(earlier)
            if self._rewrites:
                claims = (run.rule.preserves for run in self.runs if run.report.applied)
                is_verified = all(run.report.verified == run.report.applied for run in self.runs)
                frame.require_valid(max(claims, key=CLAIMS.index), self._culprit, is_verified=is_verified)

    def _deferring_checks(self) -> AbstractContextManager[None]:
        """That may mean running the rules again, and a class for GE's API may keep state."""
        may_repeat = all(run.rule.dialect is None and run.rule.driver is None for run in self.runs)
        if not (may_repeat and self._settings.checks.verify):
            return nullcontext()
        return self._settings.checker.deferring(lambda: self._rewrites)

    def _not_repeated(self, earlier: _EarlierAttempt) -> PassError:
        name = max(self.runs, key=lambda run: earlier.applied[run.rule] - run.report.applied).rule.name
        cause = "a rewrite was in doubt, so the rules were run again, and it then declined where it had fired"
        return PassError(f"pass {name!r} was undone: {cause}; a rule must not remember its earlier calls", name)

    def _wake(self, types: Iterable[str]) -> None:
        """Note that the model has nodes of these types, and wake the rules that were waiting for them."""
        self._types.update(types)
        native = dialect_of(self._graph).native_types
        for index, run in list(self._asleep.items()):
            is_missing = (self._types.isdisjoint(native(op, indirect=True)) for op in run.rule.needs)
            if self._explaining or not any(is_missing):
                del self._asleep[index]
                self._depth = max(self._depth, run.rule.depth)
                for type in run.types or ():
                    self._by_type.setdefault(type, list(self._for_all)).append(index)

    def _sweep(self) -> bool:
        """Refill the worklist of each rule that has not seen the graph as it is now."""
        graphs = graphs_in(self._graph)
        self._wake(type for graph in graphs for type, nodes in nodes_by_type(graph).items() if nodes)
        stale = [
            run for index, run in enumerate(self.runs) if run.swept_at != self._rewrites and index not in self._asleep
        ]
        for run in stale:
            run.swept_at = self._rewrites
            for graph in graphs if run.rule.subgraphs else graphs[:1]:
                types = nodes_by_type(graph).keys() - ROLES.keys() if run.types is None else run.types
                nodes = [node for type in types for node in nodes_by_type(graph).get(type, ())]
                run.queue.extend(sorted(nodes, key=position_of, reverse=run.rule.backwards))
        self._next = 0
        return bool(stale)

    def _drain(self) -> None:
        journal = journal_of(self._graph)
        while self._next < len(self.runs):
            index = self._next
            run = self.runs[index]
            journal.credit_to(run.rule.site)
            started = time.perf_counter()
            while run.queue and self._next == index:
                node = run.queue.popleft()
                if not node.is_removed and node not in run.spent and (self._explaining or run.matcher.may_match(node)):
                    self._try(run, node)
            run.report.seconds += time.perf_counter() - started
            # A rewrite that gives an earlier rule work has set `_next` back to that rule.
            if self._next == index:
                self._next += 1

    def _try(self, run: RuleRun, node: Node) -> None:
        """Rewrite with the first match at `node` that the rule accepts."""
        journal, trace = journal_of(self._graph), self._settings.trace
        misses: list[Miss] = []
        for match in run.matcher.matches(node):
            mark, site = len(journal.entries), match.roots[0].name
            if trace.bars(run.rule, site):
                return
            stem = self._built[node][1] if node in self._built else node.name or node.outputs[0].name
            try:
                outcome = self._replace(run, match, stem)
            except PassError as error:
                self._count_match(run, node, match)
                attempt = attempt_of(error)
                attempt.nodes, attempt.is_of_one_match, attempt.start = match.nodes, True, mark
                if not self._settings.skip_errors:
                    # The frame of the run undoes it.
                    raise
                undone = Undone(error, mark, journal.entries[mark:])
                journal.rollback(mark)
                list_for_review(self._graph, undone)
                run.spent.add(node)
                run.report.undone += 1
                run.report.errors.append(str(error))
                run.report.want([*attempt.assume, "usual"])
                # Nothing is nearer than a replacement that was built and found wrong.
                misses = [Miss(len(match.nodes), str(error), matched=True, guards=sys.maxsize)]
                break
            if isinstance(outcome, Rewrite):
                self._count_match(run, node, match)
                if trace.marks_steps:
                    trace.record(self._graph, Step(run.rule, self._context.stage, site, match.nodes))
                if journal.lists_rewrites:
                    journal.label(outcome.as_applied(run.rule, mark))
                self._note(run, match, outcome, stem)
                return
            journal.rollback(mark)
            if outcome is not None:
                misses.append(outcome)
        if self._explaining:
            self._keep_nearest_miss(run, node, misses)

    def _replace(self, run: RuleRun, match: Match, stem: str) -> Rewrite | Miss | None:
        """Have the rule replace a match. Why it declines is told only when explaining."""
        passed: list[str] = []
        token = guards_passed.set(passed) if self._explaining else None
        is_counted = False
        try:
            if run.idleness is not None:
                raise Declined(run.idleness)
            shared = sharing_of(run.rule, match)
            is_counted = True
            rewrite = self._replacer.replace(run.rule, match, shared, stem)
        except Declined as declined:
            if is_counted and declined.matched:
                self._count_match(run, match.nodes[0], match)
                run.report.want(declined.assume)
            if not self._explaining:
                return None
            return Miss(len(match.nodes), str(declined), declined.matched, not declined.matched, len(passed))
        finally:
            if token is not None:
                guards_passed.reset(token)
        if rewrite is None and self._explaining:
            return Miss(1, "the rule returned None", is_unrelated=True)
        return rewrite

    def _count_match(self, run: RuleRun, node: Node, match: Match) -> None:
        """A site counts once, however often and in however many ways it matches."""
        if node not in run.matched:
            run.matched.add(node)
            if len(match.roots) > 1:
                run.matched.update(value.producer for value in match.roots if value.producer)
            run.report.matched += 1

    def _keep_nearest_miss(self, run: RuleRun, node: Node, misses: list[Miss]) -> None:
        if not misses and run.matcher.miss is not None:
            reached, reason = run.matcher.miss
            misses = [Miss(reached, reason, is_unrelated=not run.matcher.may_match(node))]
        # A driver of its own tries several patterns on the same graph. Otherwise an earlier miss is outdated.
        if run.rule.driver and node in run.misses:
            misses = [run.misses[node], *misses]
        if misses:
            run.misses[node] = max(misses, key=lambda miss: miss.nearness)

    def _note(self, run: RuleRun, match: Match, rewrite: Rewrite, stem: str) -> None:
        self._rewrites += 1
        self._recent.append(run.rule)
        run.report.count(rewrite.unverified, **rewrite.caveats.proofs)
        run.report.note(rewrite.caveats)
        for value in match.roots:
            if (root := value.producer) is not None and not root.is_removed:
                run.spent.add(root)
        # The rule did not ask for these: an inner-axis Softmax at opset 11 comes with two Transposes.
        if rewrite.parts:
            run.spent.update(node for node in rewrite.parts if node.is_operator)
        if self._explaining:
            run.fired.append((match, rewrite))
            run.misses.pop(match.nodes[0], None)
        generation = self._generation_of(match, rewrite)
        for node in rewrite.added:
            self._built[node] = generation, stem
        if generation > MAX_GENERATIONS or self._rewrites > self._budget:
            self._stop_if_endless(generation, stem)
        self._requeue(rewrite)

    def _generation_of(self, match: Match, rewrite: Rewrite) -> int:
        consumed = [*filter(_IS_OPERATOR, rewrite.removed)] or match.nodes
        oldest = min(map(self._built.get, consumed, itertools.repeat(_OF_THE_MODEL)))[0]
        has_shrunk = sum(map(_IS_OPERATOR, rewrite.added)) < len(consumed) and match.nodes[0].is_removed
        return oldest if has_shrunk else oldest + 1

    def _stop_if_endless(self, generation: int, stem: str) -> None:
        # A sound rule may take the operands of a wide node apart one by one.
        allowance = max(
            len(inputs_of(node))
            for node in members_of(self._graph)
            if message_of(node) is not None or node not in self._built
        )
        if generation <= MAX_GENERATIONS + allowance and self._rewrites <= self._budget:
            return
        rules = [run.rule for run in self.runs if run.rule in self._recent]
        names = " and ".join(repr(rule.name) for rule in rules)
        if len(rules) > 1:
            subject = f"rules {names} keep undoing or feeding each other"
        else:
            subject = f"rule {names} keeps matching its own result"
        error = NoFixpoint(
            f"{subject} near {stem!r}, and did not settle in {self._rewrites:,} rewrites; all were undone",
            rules[0].name,
        )
        error.rules = rules
        raise error

    def _requeue(self, rewrite: Rewrite) -> None:
        """A new match has its root at a new node or shortly after, or beside an input that lost a reader."""
        if self._asleep and (types := {node.type for node in rewrite.added} - self._types):
            self._wake(types)
        # Each node, with the depth that a rule needs to see the rewrite from there.
        near = dict.fromkeys((*rewrite.added, *rewrite.readers), 0)
        if self._depth > 2:
            _add_successors(near, rewrite.readers, self._depth)
        for node in rewrite.removed:
            for value in inputs_of(node):
                if value is not None and len(readers := readers_of(value)) == 1:
                    ((reader, _),) = readers
                    near[reader] = 0
        for node, depth in reversed(near.items()):
            indices = self._by_type.get(node.type, self._for_all)
            # A wide node waits for the next sweep. To try it after a rewrite at each of its ports would be quadratic.
            if not indices or len(inputs_of(node)) + len(node.outputs) > _MAX_NEIGHBOURS:
                continue
            is_in_root = outer_of(node.graph) is None
            for index in indices:
                run = self.runs[index]
                if run.rule.depth >= depth and (is_in_root or run.rule.subgraphs):
                    run.queue.appendleft(node)
                    self._next = min(self._next, index)

    def _culprit(self, violation: Violation) -> Rule:
        """The rule that built the nearest node at or before a violation."""
        fired = {run.rule.name: run.rule for run in self.runs if run.report.applied}
        # Only these may change a type, so if there is one, it is to blame.
        loose = [rule for rule in fired.values() if rule.preserves != "values"]
        layer = seen = {violation.node}
        while layer and len(loose) != 1:
            for node in sorted(layer, key=position_of):
                if node in self._built and (origin := new_origin_of(node)) is not None:
                    return fired[origin.passes[-1]]
            layer = {before for node in layer for before in order.predecessors(node)} - seen
            seen = seen | layer
        return next(iter(loose or fired.values()))


def _add_successors(near: dict[Node, int], readers: Sequence[Node], deepest: int) -> None:
    """Add some of the nodes after a rewrite's readers. A pattern from one of those to a new node has a depth of 2."""
    layer = readers
    for depth in range(3, deepest + 1):
        following = (after for node in layer for after in order.successors(node))
        layer = [after for after in itertools.islice(following, _MAX_NEIGHBOURS) if after not in near]
        if not layer:
            break
        near.update(dict.fromkeys(layer, depth))
