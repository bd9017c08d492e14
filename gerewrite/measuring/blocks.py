"""Names the block of a model that each node belongs to, such as `/encoder/layer.3`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gerewrite.ir import order
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.node import Node

# A name up to its first numbered scope, and up to its first scope of any kind.
_NUMBERED = re.compile(r".*?[A-Za-z][./_]?\d+(?=[./])")
_SCOPE = re.compile(r"/?[^/]+(?=/)")


def blocks_of(nodes: Sequence[Node]) -> dict[Node, str]:
    """The nodes are in running order. One whose names tell nothing goes with the latest node that it reads."""
    blocks: dict[Node, str] = {}
    positions = {node: position for position, node in enumerate(nodes)}
    for node in nodes:
        sources = [value.producer for value in order.reads(node) if value.producer in blocks]
        latest = max(filter(None, sources), key=positions.__getitem__, default=node.graph.parent)
        blocks[node] = _own_block(node) or (blocks.get(latest, "") if latest else "")
    return blocks


def _own_block(node: Node) -> str:
    """PyTorch's newer exporter keeps the scopes out of a node's name, and puts them in its metadata."""
    scopes = dialect_of(node.graph).annotation(node, "pkg.torch.onnx.name_scopes") or ""
    modules = [f"{module}." for module in re.findall(r"'([^']+)'", str(scopes))[-2:-1]]
    names = [node.name, *modules, *(node.origin.names if node.origin else ())]
    weights = [value.name for value in order.reads(node) if value.is_const and (value.rank or 0) > 0]
    for pattern, candidates in ((_NUMBERED, names), (_SCOPE, names), (_NUMBERED, weights)):
        for name in candidates:
            if match := pattern.match(name):
                return match[0]
    return modules[0].rstrip(".") if modules else ""
