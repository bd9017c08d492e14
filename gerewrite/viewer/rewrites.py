"""The rewrites that the page lists: where each is, its title, and the evidence if it was refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import networkx
import numpy as np

from gerewrite.analysis.alignment import Alignment
from gerewrite.errors import PassError
from gerewrite.ir import order
from gerewrite.ir.desc import Array, is_float
from gerewrite.ir.dims import format_shape
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.rewrite.records import attempt_of
from gerewrite.verify.runtime.mapped import in_memory
from gerewrite.verify.tolerance import Gap
from gerewrite.verify.verdict import Verdict
from gerewrite.viewer import texts
from gerewrite.viewer.data import Excerpt, Place, Refusal, RewriteEntry, Worst
from gerewrite.viewer.review import Review, ReviewedRewrite

# A rewrite that builds nothing is shown with this many of the nodes that now read something else.
_MAX_READERS = 3
_MAX_ELEMENTS = 16
_MAX_TYPES = 3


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
        if entry.added and (remover := removers.get(_main_node(entry.added), number)) > number:
            rewrite["then"] = remover
            _include(rewrite, rewrites[remover]["at"])
        elif later and rewrite["at"] is None:
            _include(rewrite, rewrites[later[0]]["at"])
    return [rewrites[number] for number in range(len(entries))]


def _rewrite(entry: ReviewedRewrite, located: Mapping[Node, Place]) -> RewriteEntry:
    sides = [_in_order(side, located) for side in (entry.added, entry.removed, entry.changed)]
    added, removed, changed = ([node for node in side if node in located] for side in sides)
    rewrite = RewriteEntry(
        title=_title_of(sides[1], sides[0], sides[2]),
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
    at = rewrite["at"] = located[_main_node(added or removed or changed)]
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


def refusal_of(error: PassError) -> Refusal:
    """An error that is not about values has only its message."""
    refusal = Refusal(message=str(error), sizes="", inputs=[], results=[], worst=None)
    verdict = error.evidence
    if not isinstance(verdict, Verdict):
        return refusal
    attempt = attempt_of(error)
    refusal["sizes"] = ", ".join(f"{name}={size}" for name, size in verdict.sizes.items() if not name.is_unknown)
    element, shape = None, None
    if verdict.gaps:
        gap = verdict.gaps[0]
        old, new = (side[gap.output] for side in verdict.results)
        element, shape = gap.element, old.shape
        refusal["worst"] = _worst(attempt.result, gap)
        refusal["results"] = [_excerpt("before", old, element), _excerpt("after", new, element)]
    for name, feed in attempt.inputs.items():
        # Only in an input of the result's shape is there an element that corresponds to the worst.
        refusal["inputs"].append(_excerpt(name, in_memory(feed), element if feed.shape == shape else None))
    return refusal


def _worst(result: str, gap: Gap) -> Worst:
    subscript = format_shape(gap.element) if gap.element else ""
    allowed = f"{gap.allowed:.2g}" if 0 < gap.allowed < np.inf else ""
    return Worst(element=result + subscript, before=str(gap.old), after=str(gap.new), allowed=allowed)


def _excerpt(name: str, array: Array, marked: tuple[int, ...] | None) -> Excerpt:
    """Some elements in a row: the first ones, or those around a marked one."""
    position = None if marked is None else int(np.arange(array.size).reshape(array.shape)[marked])
    start = max(min((position or 0) - _MAX_ELEMENTS // 2, array.size - _MAX_ELEMENTS), 0)
    elements = array.reshape(-1)[start : start + _MAX_ELEMENTS]
    return Excerpt(
        name=name,
        type=array.dtype.name + format_shape(array.shape),
        size=array.size,
        start=start,
        elements=[texts.shortened(str(each), 40) for each in elements],
        marked=position,
    )


def _title_of(removed: Sequence[Node], added: Sequence[Node], changed: Sequence[Node]) -> str:
    """Such as "MatMul, Add → Gemm"."""
    if removed and added:
        return f"{_types(removed)} → {_types(added)}"
    for nodes, verb in ((removed, "removed"), (added, "added"), (changed, "changed")):
        if nodes:
            return f"{_types(nodes)} {verb}"
    return "the graph's own properties changed"


def _main_node(nodes: Sequence[Node]) -> Node:
    """Of those that do the most, the last."""
    return max(reversed(nodes), key=_weight)


def _weight(node: Node) -> tuple[bool, ...]:
    """Shape arithmetic, moving elements and working on them one by one are what goes on around the main thing."""
    computes_floats = any(value.dtype is None or is_float(value.dtype) for value in node.outputs)
    traits = node.traits
    return node.is_operator, computes_floats, Trait.REARRANGES not in traits, Trait.ELEMENTWISE not in traits


def _types(nodes: Sequence[Node]) -> str:
    """Constants are named only where there is nothing else."""
    nodes = [node for node in nodes if not node.is_const] or nodes
    counts = Counter(node.type for node in nodes)
    named = list(counts)
    if len(named) > _MAX_TYPES + 1:
        named = list(dict.fromkeys(node.type for node in sorted(nodes, key=_weight, reverse=True)))[:_MAX_TYPES]
    text = ", ".join(f"{counts[type]} {type}" if counts[type] > 1 else type for type in named)
    others = len(nodes) - sum(counts[type] for type in named)
    return f"{text} and {others} more" if others else text


def differences_of(alignment: Alignment, places: Mapping[Node, Place]) -> list[RewriteEntry]:
    """The differences of two graphs in groups, to step through. It is for files, which do not list their rewrites.

    New nodes go with those that they say they replaced; and where they do not say, with their neighbours.
    """
    added, removed = (
        {node: None for node in nodes if node in places and not node.is_const}
        for nodes in (alignment.added, alignment.removed)
    )
    changed = [alignment.pairs[old] for old in alignment.changed if alignment.pairs[old] in places]
    by_name = {node.name or node.outputs[0].name: node for node in removed if node.name or node.outputs}
    groups = networkx.utils.UnionFind([*added, *removed, *changed])
    claimed = set()
    for node in added:
        replaced = [by_name[name] for name in (node.origin.names if node.origin else ()) if name in by_name]
        claimed.update(replaced)
        groups.union(
            node,
            *replaced,
            *(each for each in order.predecessors(node) if each in added and each.origin == node.origin),
        )
    # What died with a replaced node goes with it, but never ties two rewrites together.
    for node in sorted(removed, key=places.__getitem__, reverse=True):
        unclaimed = [each for each in order.predecessors(node) if each in removed and each not in claimed]
        groups.union(node, *unclaimed)
        if node in claimed:
            claimed.update(unclaimed)
    for old in alignment.changed:
        new = alignment.pairs[old]
        for port, value in enumerate(inputs_of(new)):
            before = inputs_of(old)[port] if port < len(inputs_of(old)) else None
            sides = [
                each.producer
                for each in (value, before)
                if each and (each.producer in added or each.producer in removed)
            ]
            if sides and new in places:
                groups.union(*sides, *[new] * (groups.weights[groups[new]] == 1))
    listed: list[RewriteEntry] = []
    for group in groups.to_sets():
        nodes = sorted((node for node in group if node in places), key=places.__getitem__)
        new_nodes, old_nodes = ([node for node in nodes if node in side] for side in (added, removed))
        passes = [str(node.origin.passes[-1]) for node in new_nodes if node.origin and node.origin.passes]
        listed.append(
            {
                "title": _title_of(old_nodes, new_nodes, nodes),
                "rule": ", ".join(dict.fromkeys(passes)),
                "at": places[_main_node(new_nodes or old_nodes or nodes)],
                "nodes": [places[node].node for node in nodes],
            }
        )
    return sorted(listed, key=lambda rewrite: rewrite["at"] or ())
