"""Finds the rewrites of a run in the graph that the page shows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from gerewrite.ir.node import Node
from gerewrite.viewer.data import Place, RewriteEntry
from gerewrite.viewer.refusal import refusal_of
from gerewrite.viewer.review import Entry, Review
from gerewrite.viewer.titles import main_node, title_of

# A rewrite that builds nothing is shown with this many of the nodes that now read something else.
_MAX_READERS = 3


def rewrites_of(review: Review, places: Mapping[Node, Place]) -> list[RewriteEntry]:
    """In the order in which they were made.

    A node that one rewrite built and a later one removed is in neither graph. The later one stands in for it.
    """
    entries = review.entries
    located = {**places, **{copy: places[node] for copy, node in review.originals.items() if node in places}}
    removers = {node: number for number, entry in enumerate(entries) for node in entry.removed}
    rewrites: dict[int, RewriteEntry] = {}
    for number, entry in reversed(list(enumerate(entries))):
        rewrite = rewrites[number] = _rewrite(entry, located)
        if entry.verdict == "refused" and review.error is not None:
            rewrite["refusal"] = refusal_of(review.error)
        touched = [removers.get(node, number) for node in (*entry.added, *entry.changed)]
        later = [each for each in touched if each > number]
        if entry.added and (remover := removers.get(main_node(entry.added), number)) > number:
            rewrite["then"] = remover
            _include(rewrite, rewrites[remover]["at"])
        elif later and rewrite["at"] is None:
            _include(rewrite, rewrites[later[0]]["at"])
    return [rewrites[number] for number in range(len(entries))]


def _rewrite(entry: Entry, located: Mapping[Node, Place]) -> RewriteEntry:
    sides = [_in_order(side, located) for side in (entry.added, entry.removed, entry.changed)]
    added, removed, changed = ([node for node in side if node in located] for side in sides)
    rewrite = RewriteEntry(
        title=title_of(sides[1], sides[0], sides[2]),
        rule=entry.rule,
        at=None,
        nodes=[],
        verdict=entry.verdict,
        why=entry.why,
        caveats=list(entry.caveats),
    )
    if entry.verdict == "refused" and not (added or removed):
        rewrite["title"] = "stopped before it had replaced anything"
    if not (added or removed or changed):
        return rewrite
    at = rewrite["at"] = located[main_node(added or removed or changed)]
    if removed and not added:
        changed = changed[:_MAX_READERS]
    elif added:
        changed = []
    members = (located[node] for node in (*added, *removed, *changed))
    rewrite["nodes"] = sorted({place.node for place in members if place.graph == at.graph})
    return rewrite


def _in_order(nodes: Iterable[Node], located: Mapping[Node, Place]) -> Sequence[Node]:
    return sorted(dict.fromkeys(nodes), key=lambda node: located.get(node, Place(0, 0)))


def _include(rewrite: RewriteEntry, place: Place | None) -> None:
    """Show one more node with a rewrite, if it is in the same graph."""
    at = rewrite["at"] = rewrite["at"] or place
    if at is not None and place is not None and place.graph == at.graph:
        rewrite["nodes"] = sorted({*rewrite["nodes"], place.node})
