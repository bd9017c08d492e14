"""Whether a whole model is worth running on drawn inputs, and at which types those are drawn."""

from __future__ import annotations

import math

from gerewrite.analysis.inference import is_opaque
from gerewrite.ir import order
from gerewrite.ir.desc import Facts, facts_of
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.node import Role
from gerewrite.rewrite.report import ModelCheck

# Beyond these, drawn inputs would cost more time or memory than the passes themselves.
_CHEAP_BYTES = 128 << 20
_CHEAP_OPERATORS = 6000
ADVICE = "--sample checks it on your own inputs"


def why_not_draw(graph: Graph) -> ModelCheck | None:
    """What to report in the place of a run on drawn inputs, if none is to be made."""
    nodes = graph.get_all_nodes()
    if sum(node.role is Role.OP for node in nodes) > _CHEAP_OPERATORS:
        return ModelCheck("not run", f"it has over {_CHEAP_OPERATORS:,} operators; {ADVICE}")
    tensors = (node.outputs[0].tensor() for node in nodes if node.role is Role.CONST and node.outputs)
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in tensors if each and each.dtype is not None)
    if size > _CHEAP_BYTES:
        return ModelCheck("not run", f"it has over {_CHEAP_BYTES >> 20} MB of weights; {ADVICE}")
    if _depends_on_chance(graph):
        return ModelCheck("unverified", f"its results are random; {ADVICE}, if some turn the noise off")
    return None


def stated_inputs(graph: Graph, assumed: NamedSizes) -> dict[str, Facts]:
    """The types of the inputs by the model's and the user's word, without what inference has added."""
    return {
        value.name: assumed.of_input(value.name, facts_of(value.desc)) if value.desc else value.facts()
        for value in graph.inputs
    }


def _depends_on_chance(graph: Graph) -> bool:
    """Whether every output comes after an operator that draws random numbers."""
    random = (
        node for node in graph.get_direct_nodes() if not node.subgraphs and node.is_stateful and not is_opaque(node)
    )
    after = order.descendants(random)
    return graph.dialect == "onnx" and bool(after) and all(value.producer in after for value in graph.outputs)
