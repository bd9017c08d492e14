"""Where a pass fires, and why not elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gerewrite.errors import plural
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.rewrite.checked_edit import Settings, listed
from gerewrite.rewrite.driver import run_rules
from gerewrite.rewrite.graph_pass_runner import run_graph_pass
from gerewrite.rewrite.node_rules import NodeRule
from gerewrite.rewrite.passes import Context, GraphPass, Pass
from gerewrite.rewrite.report import PassReport
from gerewrite.rewrite.rules import Rule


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
    """`misses` has the nearest first."""

    name: str
    pattern_size: int = 0
    fired: list[Site] = field(default_factory=list)
    misses: list[Site] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The explanation as `--json` prints it."""
        return dataclasses.asdict(self)

    def text(self, limit: int | None = None) -> str:
        """For reading, with at most `limit` sites under each heading."""
        groups = {f"fires at {plural(len(self.fired), 'site')}": self.fired}
        for site in self.misses:
            groups.setdefault(
                "matches but does not fire"
                if site.matched
                else f"gets as far as {site.reached} of its {plural(self.pattern_size, 'operator')}",
                [],
            ).append(site)
        lines = []
        for heading, sites in groups.items():
            count = "" if sites is self.fired else f", at {plural(len(sites), 'site')}"
            lines.append(f"{self.name} {heading}{count}{':' * bool(sites)}")
            lines += [f"  {site.label}: {site.detail}" for site in sites[:limit]]
            lines += [f"  and {len(sites) - len(sites[:limit]):,} more (--all lists them)"] * (
                len(sites) > len(sites[:limit])
            )
        return "\n".join([*lines, *self.notes])

    def __str__(self) -> str:
        return self.text()


class _Done(Exception):
    pass


def explain_pass(graph: Graph, item: Pass, context: Context, settings: Settings) -> Explanation:
    """Run the pass, note what happens, and undo it."""
    item.require_dialect(graph)
    settings = dataclasses.replace(settings, skip_errors=True)
    report, result = PassReport(item.name, context.stage, preserves=item.preserves), Explanation(item.name)
    # The names are taken first, since rewrites hand them on.
    names = {
        node: (node.name or (node.outputs[0].name if node.outputs else ""), node.label)
        for node in graph.get_all_nodes()
    }

    def site(node: Node, detail: str, *rest: Any) -> Site:
        return Site(*names.get(node, (node.name, node.label)), detail, *rest)

    graph.state.notes.clear()
    with contextlib.suppress(_Done), graph.transaction():
        if isinstance(item, Rule):
            for run in run_rules(graph, [(item, report)], context, settings, explaining=True):
                result.pattern_size = item.size
                for match, rewrite in run.fired:
                    built = ", ".join(node.type for node in rewrite.added if node.role is Role.OP) or "no operator"
                    check = (
                        f"unverified: {rewrite.unverified}"
                        if rewrite.unverified
                        else "verified"
                        if item.preserves == "values"
                        else f"{item.preserves} checked"
                    )
                    detail = f"{', '.join(node.type for node in reversed(match.nodes))} -> {built} ({check})"
                    result.fired.append(site(match.nodes[0], detail, len(match.nodes)))
                misses = [
                    site(node, miss.reason, miss.reached, miss.matched)
                    for node, miss in run.misses.items()
                    if node.is_present and node in names
                ]
                result.misses = sorted(misses, key=lambda each: (not each.matched, -each.reached))
                if not run.fired and not misses and not isinstance(item, NodeRule) and not graph.state.notes:
                    types = (
                        " or ".join(run.types or ())
                        or f"operator of the pattern, which is for another dialect than {graph.dialect}"
                    )
                    result.notes.append(f"the graph has no {types}")
        elif isinstance(item, GraphPass):
            for piece in run_graph_pass(graph, item, context, settings, report):
                nodes = [each for each in piece if isinstance(each, Node)]
                parts = {
                    "adds": [n for n in nodes if n not in names],
                    "removes": [n for n in nodes if not n.is_present],
                    "edits": [n for n in nodes if n in names and n.is_present],
                }
                if nodes:
                    result.fired.append(
                        site(nodes[-1], "; ".join(f"{verb} {listed(some)}" for verb, some in parts.items() if some))
                    )
            result.notes.append("a graph pass has no pattern, so there are no near misses to show")
        result.notes += [*report.notes, *(f"relies on: {each}" for each in report.assumptions)]
        result.notes += [error for error in report.errors if all(error != miss.detail for miss in result.misses)]
        result.notes += [note for note in graph.state.notes if not any(miss.detail in note for miss in result.misses)]
        raise _Done
    return result
