"""The functions that an ONNX model defines for itself."""

from __future__ import annotations

from gerewrite import Node, Value, decline, node_rule


@node_rule(opt_in=True)
def inline_functions(node: Node) -> tuple[Value, ...]:
    """Replace each call of one of an ONNX model's own functions with the function's body."""
    results = node.graph.inline_call(node)
    if results is None:
        decline("it calls no function of the model", matched=False)
    return tuple(results)
