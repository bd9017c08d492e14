"""Groups the differences of two graphs, to step through. It is for files, which do not list their rewrites."""

from __future__ import annotations

from collections.abc import Mapping

import networkx

from gerewrite.analysis.alignment import Alignment
from gerewrite.ir import order
from gerewrite.ir.internals import inputs_of
from gerewrite.ir.node import Node
from gerewrite.viewer.data import Place, RewriteEntry
from gerewrite.viewer.rewrites import main_node, title_of


def differences_of(alignment: Alignment, places: Mapping[Node, Place]) -> list[RewriteEntry]:
    """New nodes go with those that they say they replaced; and where they do not say, with their neighbours."""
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
