"""Finds the rewrites that a run has left out only because the user has not assumed enough.

Guards and checks need not say what they lack. The rules that have been undone, or have declined after a look at
dynamic sizes, are simply tried again under more assumptions. All that they do then is undone.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from gerewrite.analysis import assumptions
from gerewrite.analysis.samples import fitted
from gerewrite.editing.preconditions import Preconditions
from gerewrite.errors import UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.driver import run_rules
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import Context
from gerewrite.rewrite.report import PassReport, Waiting
from gerewrite.rewrite.rules import Rule

# A rule asks for one thing at a time.
_MAX_STEPS = 4


def waiting_after(
    graph: Graph,
    scheduled: Sequence[Hooked],
    entries: Sequence[PassReport],
    settings: Settings,
    *,
    has_run: bool = True,
) -> list[Waiting]:
    """What `--assume usual` would add to a run with these entries, and then what the rules' own bounds would.

    Unless it `has_run`, the rewrites that the entries count are not in the graph.
    """
    held_back = {entry.name: entry for entry in entries if entry.wanted}
    # A class for GE's API is left out, since it may keep state.
    hooked = [each for each in scheduled if each.item.name in held_back and each.item.dialect is None]
    rules = list(dict.fromkeys(each.item for each in hooked if isinstance(each.item, Rule)))
    if not rules:
        return []
    # Only the checks can tell whether a rewrite that they have refused would pass.
    was_refused = any(entry.undone for entry in held_back.values())
    trying = dataclasses.replace(settings.checking(verify=settings.checks.verify and was_refused), skip_errors=True)
    context = Context(graph, hooked[-1].stage, settings.options, target=settings.target)

    has_usual = assumptions.words_in(settings.checks.assume).issuperset(assumptions.USUAL)
    asked_for = [text for entry in held_back.values() for text in entry.wanted] if has_usual else ["usual"]
    found: list[Waiting] = []
    more: list[str] = []
    gained = Counter({} if has_run else {entry.name: entry.applied for entry in entries})
    for _ in range(_MAX_STEPS):
        new = [text for text in dict.fromkeys(asked_for) if text not in more and not (has_usual and text == "usual")]
        if not new:
            break
        more = assumptions.without_repeats([*more, *new], assumptions.own_sizes(graph))
        counts, asked_for = _tried(graph, rules, context, trying, more)
        if further := counts - gained:
            found.append(Waiting(more, dict(further.most_common())))
            gained = counts
    return found


def _tried(
    graph: Graph, rules: Sequence[Rule], context: Context, settings: Settings, more: Sequence[str]
) -> tuple[Counter[str], list[str]]:
    """How often each rule rewrites under these further assumptions, and what the rules still ask for."""
    settings = settings.assuming(more)
    reports = [PassReport(rule.name, context.stage) for rule in rules]
    with bulk_work(), journal_of(graph).trying():
        try:
            samples = [fitted(sample, graph) for sample in settings.checks.samples]
            with Preconditions(graph, settings.checks.assume, samples).in_force():
                run_rules(graph, list(zip(rules, reports, strict=True)), context, settings)
        except UsageError:
            # The assumptions contradict the user's own, or a sample.
            return Counter(), []
    gained = Counter({report.name: report.applied for report in reports if report.applied})
    return gained, [text for report in reports for text in report.wanted]
