"""The rewrites that the page lists: where each is, its title, and the evidence if it was refused."""

from __future__ import annotations

from collections.abc import Mapping

import networkx
import numpy as np

from gerewrite.analysis.alignment import Alignment
from gerewrite.errors import PassError
from gerewrite.ir import order
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import format_shape
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.node import Node
from gerewrite.rewrite.records import attempt_of
from gerewrite.verify.runtime.mapped import in_memory
from gerewrite.verify.tolerance import Gap
from gerewrite.verify.verdict import Verdict
from gerewrite.viewer import texts
from gerewrite.viewer.data import Excerpt, GraphData, Place, Refusal, RewriteEntry, Worst
from gerewrite.viewer.replay import Replay, Step
from gerewrite.viewer.review import Review
from gerewrite.viewer.tables import Tables
from gerewrite.viewer.titles import main_node, title_of

_MAX_ELEMENTS = 16


def rewrites_of(
    review: Review, places: Mapping[Node, Place], graphs: list[GraphData], tables: Tables
) -> list[RewriteEntry]:
    """In the order in which they were made. The graph of each is added to `graphs`, and its nodes are linked."""
    steps = Replay(review.after, tables).steps(review.refusal)
    located = {**places, **{copy: places[node] for copy, node in review.originals.items() if node in places}}
    # The passes had a body of their own for each function, so there only the names tell.
    in_functions = {
        (graph["name"], data["name"], data["type"]): Place(number, index)
        for number, graph in enumerate(graphs)
        if graph["kind"] == "function"
        for index, data in enumerate(graph["nodes"])
    }
    touched_by: dict[Node, list[int]] = {}
    for number, step in enumerate(steps):
        for node in step.graph.members:
            touched_by.setdefault(node, []).append(number)
    rewrites = []
    for number, step in enumerate(steps):
        for node, index in step.graph.indices.items():
            data = step.graph.nodes[index]
            place = located.get(node) or in_functions.get((step.function or "", data["name"], data["type"]))
            if place is not None:
                data["whole"] = place
            if node in step.graph.members:
                data["rewrites"] = touched_by[node]
                if place is not None:
                    graphs[place.graph]["nodes"][place.node]["rewrites"] = touched_by[node]
        rewrites.append(_rewrite(step, len(graphs)))
        if step.main is not None:
            later = [each for each in touched_by[step.main] if each > number and steps[each].has_removed(step.main)]
            if later and not step.has_removed(step.main):
                rewrites[-1]["then"] = later[0]
            graphs.append(GraphData(kind="step", name=step.rule, owner=None, role="", nodes=step.graph.nodes))
    return rewrites


def _rewrite(step: Step, graph_number: int) -> RewriteEntry:
    members = step.graph.members
    place = [f"It is inside the function {step.function}."] if step.function else []
    rewrite = RewriteEntry(
        title=step.title,
        rule=step.rule,
        at=None if step.main is None else Place(graph_number, members[step.main]),
        nodes=list(members.values()),
        why=step.why,
        caveats=[*place, *step.caveats],
    )
    if step.verdict is not None:
        rewrite["verdict"] = step.verdict
    if step.error is not None:
        rewrite["refusal"] = refusal_of(step.error)
    return rewrite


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
                "title": title_of(old_nodes, new_nodes, nodes),
                "rule": ", ".join(dict.fromkeys(passes)),
                "at": places[main_node(new_nodes or old_nodes or nodes)],
                "nodes": [places[node].node for node in nodes],
            }
        )
    return sorted(listed, key=lambda rewrite: rewrite["at"] or ())
