"""What a user may ask of a model before anything else is done with it."""

from __future__ import annotations

from gerewrite.ir.graph import Graph
from gerewrite.options import Prepare
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms import input_shapes
from gerewrite.verify.checks import CheckSettings


def is_asked(options: Prepare) -> bool:
    """Whether `prepare` has anything to do."""
    has_sizes = bool(options.get("dims") or options.get("shapes"))
    return has_sizes or options.get("opset") is not None or options.get("batch") is not None


def prepare(graph: Graph, options: Prepare, checks: CheckSettings) -> list[ModelCheck]:
    """Prepare the graph, or raise and change nothing. Returns the check of each step that has changed nodes."""
    shapes = input_shapes.parse_shapes(options.get("shapes") or {})
    opset = options.get("opset")
    # Known sizes give more nodes a spelling at a lower opset, and a simpler one. So that step goes last.
    lowers = opset is not None and opset < (graph.opset or 0)
    outcomes = []
    with graph.transaction():
        if opset is not None and not lowers:
            outcomes += _set_opset(graph, opset, checks)
        input_shapes.set_dims(graph, options.get("dims") or {})
        if (batch := options.get("batch")) is not None:
            from gerewrite.transforms.batch import set_batch

            outcomes += set_batch(graph, batch, checks)
        input_shapes.set_input_shapes(graph, shapes)
        if opset is not None and lowers:
            outcomes += _set_opset(graph, opset, checks)
    return outcomes


def _set_opset(graph: Graph, opset: int, checks: CheckSettings) -> list[ModelCheck]:
    from gerewrite.transforms.opsets import set_opset

    return set_opset(graph, opset, checks)
