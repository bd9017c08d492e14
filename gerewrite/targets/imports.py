"""A backend may refuse an ONNX model for a function or a domain that no node uses any more."""

from __future__ import annotations

from gerewrite.dialects.onnx import calls
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.ir.graph import Graph
from gerewrite.transforms.headers import edited_header


def drop_unused(graph: Graph) -> None:
    """Drop the functions that nothing calls, and the imports that nothing needs."""
    dialect = onnx_dialect_of(graph)
    used = {(node.domain, node.type, node.overload) for node in graph.get_all_nodes()}
    if not dialect.functions and dialect.opsets.keys() <= {"", *(domain for domain, _, _ in used)}:
        return
    with edited_header(graph) as header:
        calls.drop_uncalled(header, used)
        calls.drop_unused_imports(header, (domain for domain, _, _ in used))
