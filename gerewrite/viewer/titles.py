"""What a rewrite is called, and which of its nodes stands for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gerewrite.ir.desc import is_float
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait

_MAX_TYPES = 3


def title_of(removed: Sequence[Node], added: Sequence[Node], changed: Sequence[Node]) -> str:
    """Such as "MatMul, Add → Gemm"."""
    if removed and added:
        return f"{_types(removed)} → {_types(added)}"
    for nodes, verb in ((removed, "removed"), (added, "added"), (changed, "changed")):
        if nodes:
            return f"{_types(nodes)} {verb}"
    return "the graph's own properties changed"


def main_node(nodes: Sequence[Node]) -> Node:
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
        named = list(dict.fromkeys(node.type for node in sorted(nodes, key=_weight)[::-1]))[:_MAX_TYPES]
    text = ", ".join(f"{counts[type]} {type}" if counts[type] > 1 else type for type in named)
    others = len(nodes) - sum(counts[type] for type in named)
    return f"{text} and {others} more" if others else text
