"""Corrects the shapes that an ONNX file states, where they are certainly wrong.

Inference ignores them, but a runtime plans its memory by them. A model may run in spite of a stale
`value_info`, and stop running once a rewrite lets the runtime carry that shape further.
"""

from __future__ import annotations

from collections.abc import Container

from gerewrite.analysis import inference, settling
from gerewrite.analysis.facts import conflicts
from gerewrite.ir import edits
from gerewrite.ir.desc import Facts, TensorDesc, facts_of
from gerewrite.ir.dims import Dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Role


def correct_stated_shapes(root: Graph) -> None:
    """The model's own outputs are its signature, so they change only where a number or the rank is wrong."""
    if not root._book.dialect.names_values:
        return
    settling.settle(root)
    free = inference.free_sizes(root)
    for node in root.get_all_nodes():
        if node._role is Role.INPUT and node.graph is root:
            continue
        for value in node._outputs:
            if value._desc is not None and (desc := _corrected(value._desc, value._infer(), free)) is not value._desc:
                edits.restate(value, desc)
        if node.is_output:
            descs = {
                port: _corrected(node._input_descs[port], result._infer(), () if node.graph is root else free)
                for port, result in enumerate(node._inputs)
                if result is not None and port in node._input_descs
            }
            if any(desc is not node._input_descs[port] for port, desc in descs.items()):
                edits.restate_inputs(node, node._input_descs | descs)


def _corrected(desc: TensorDesc, facts: Facts, free: Container[Dim]) -> TensorDesc:
    is_stale = conflicts(Facts(None, facts_of(desc).shape), Facts(None, facts.shape), free)
    return desc.replace(shape=facts.shape) if is_stale else desc
