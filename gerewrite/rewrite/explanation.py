"""Where a pass fires, and why not elsewhere."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gerewrite.errors import plural
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, shown_name_of, state_of
from gerewrite.ir.node import Node
from gerewrite.rewrite.driver import RuleRun, run_rules
from gerewrite.rewrite.graph_pass_runner import run_graph_pass
from gerewrite.rewrite.pass_frame import Settings, listed
from gerewrite.rewrite.passes import Context, GraphPass, Pass, require_dialect
from gerewrite.rewrite.replacement import Rewrite
from gerewrite.rewrite.report import PassReport, Waiting
from gerewrite.rewrite.rules import Rule

# Of the nodes that only have the type of a rule's root, so many are worth showing.
_FEW = 3


@dataclass
class Site:
    """A node where the pass fired, or nearly did. `reached` of the pattern's operators matched there."""

    node: str
    label: str
    detail: str
    reached: int = 0
    # Whether the whole pattern matched, so that it was the rule that declined or failed.
    matched: bool = True


@dataclass
class Explanation:
    """What `explain` returns. `misses` has the nearest first.

    `unrelated` has the nodes that only have the type of the rule's root. Where there are few of those, or no nearer
    misses, the first few are among `misses` instead.
    """

    name: str
    pattern_size: int = 0
    fired: list[Site] = field(default_factory=list)
    misses: list[Site] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unrelated: list[Site] = field(default_factory=list)
    # The further rewrites that it would make with more assumptions.
    waiting: list[Waiting] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The explanation as `--json` prints it, with only the number of the unrelated nodes."""
        return {**dataclasses.asdict(self), "unrelated": len(self.unrelated)}

    def text(self, limit: int | None = None) -> str:
        """For reading, with at most `limit` sites under each heading. Without one, the unrelated nodes are listed."""
        return self._text(limit, lists_unrelated=limit is None)

    def __str__(self) -> str:
        return self._text(None, lists_unrelated=False)

    def _text(self, limit: int | None, *, lists_unrelated: bool) -> str:
        groups: dict[str, list[Site]] = {}
        for site in self.misses:
            groups.setdefault(self._how_far(site), []).append(site)
        lines = _section(f"{self.name} fires at {plural(len(self.fired), 'site')}", self.fired, limit)
        for heading, sites in groups.items():
            lines += _section(f"{self.name} {heading}, at {plural(len(sites), 'site')}", sites, limit)
        if self.unrelated:
            heading = f"{self.name} finds only the type of its root at {plural(len(self.unrelated), 'other node')}"
            lines += _section(heading, self.unrelated, None) if lists_unrelated else [f"{heading} (--all lists them)"]
        return "\n".join([*lines, *self.notes, *map(str, self.waiting)])

    def _how_far(self, site: Site) -> str:
        if site.matched:
            return "matches but does not fire"
        if self.pattern_size == 1:
            return "does not match"
        return f"gets as far as {site.reached} of its {plural(self.pattern_size, 'operator')}"


def _section(heading: str, sites: list[Site], limit: int | None) -> list[str]:
    shown = sites[:limit]
    lines = [f"{heading}:" if sites else heading, *(f"  {site.label}: {site.detail}" for site in shown)]
    if len(shown) < len(sites):
        lines.append(f"  and {len(sites) - len(shown):,} more (--all lists them)")
    return lines


def explain_pass(
    graph: Graph, item: Pass, context: Context, settings: Settings, report: PassReport | None = None
) -> Explanation:
    """Run the pass, note what happens, and undo it. `report` gets its counts."""
    require_dialect(item, graph)
    settings = dataclasses.replace(settings, skip_errors=True)
    report = report or PassReport(item.name, context.stage, preserves=item.preserves)
    observer = _Observer(graph, item)
    state_of(graph).notes.clear()
    with journal_of(graph).trying():
        if isinstance(item, Rule):
            for run in run_rules(graph, [(item, report)], context, settings, explaining=True):
                observer.note_rule(run)
        elif isinstance(item, GraphPass):
            for piece in run_graph_pass(graph, item, context, settings, report):
                observer.note_edit([each for each in piece if isinstance(each, Node)])
            observer.result.notes.append("a graph pass has no pattern, so there are no near misses to show")
        observer.note_report(report)
    return observer.result


class _Observer:
    """Fills an explanation while the edits are still in place."""

    def __init__(self, graph: Graph, item: Pass) -> None:
        self.result = Explanation(item.name)
        self._graph = graph
        self._item = item
        # The names are taken first, since rewrites hand them on.
        self._names = {node: (shown_name_of(node), node.label) for node in graph.get_all_nodes()}

    def note_rule(self, run: RuleRun) -> None:
        result = self.result
        result.pattern_size = run.rule.size
        for match, rewrite in run.fired:
            replaced = ", ".join(node.type for node in reversed(match.nodes))
            built = ", ".join(node.type for node in rewrite.added if node.is_operator) or "no operator"
            detail = f"{replaced} -> {built} ({self._check_of(rewrite)})"
            result.fired.append(self._site(match.nodes[0], detail, len(match.nodes)))
        misses = [(node, miss) for node, miss in run.misses.items() if not node.is_removed and node in self._names]
        misses.sort(key=lambda each: each[1].nearness, reverse=True)
        for node, miss in misses:
            sites = result.unrelated if miss.is_unrelated else result.misses
            sites.append(self._site(node, miss.reason, miss.reached, matched=miss.matched))
        if len(result.unrelated) <= _FEW or not (result.misses or result.fired):
            result.misses += result.unrelated[:_FEW]
            del result.unrelated[:_FEW]
        if not run.fired and not misses and run.types is not None and not state_of(self._graph).notes:
            foreign = f"operator of the pattern, which is for another dialect than {self._graph.dialect}"
            result.notes.append(f"the graph has no {' or '.join(run.types) or foreign}")

    def note_edit(self, nodes: list[Node]) -> None:
        """Note one connected piece of what a graph pass has changed."""
        if not nodes:
            return
        parts = {
            "adds": [node for node in nodes if node not in self._names],
            "removes": [node for node in nodes if node.is_removed],
            "edits": [node for node in nodes if node in self._names and not node.is_removed],
        }
        detail = "; ".join(f"{verb} {listed(some)}" for verb, some in parts.items() if some)
        self.result.fired.append(self._site(nodes[-1], detail))

    def note_report(self, report: PassReport) -> None:
        """Add what the run has warned of, unless a miss says it already."""
        notes, reasons = self.result.notes, {miss.detail for miss in self.result.misses}
        notes += report.notes
        notes += [f"relies on: {each}" for each in report.assumptions]
        notes += [error for error in report.errors if error not in reasons]
        notes += [note for note in state_of(self._graph).notes if not any(reason in note for reason in reasons)]

    def _check_of(self, rewrite: Rewrite) -> str:
        if rewrite.unverified:
            return f"unverified: {rewrite.unverified}"
        if self._item.preserves == "values":
            return "verified"
        return f"{self._item.preserves} checked"

    def _site(self, node: Node, detail: str, reached: int = 0, *, matched: bool = True) -> Site:
        name, label = self._names.get(node, (node.name, node.label))
        return Site(name, label, detail, reached, matched)
