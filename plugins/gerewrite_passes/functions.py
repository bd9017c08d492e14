"""The functions that an ONNX model defines for itself."""

from __future__ import annotations

from gerewrite import Node, Value, node_rule


@node_rule(opt_in=True)
def inline_functions(node: Node) -> tuple[Value, ...] | None:
    """Replace each call of one of an ONNX model's own functions with the function's body."""
    results = node.graph.inline_call(node)
    return None if results is None else tuple(results)
