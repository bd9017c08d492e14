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
    outcomes = []
    with graph.transaction():
        if (opset := options.get("opset")) is not None:
            from gerewrite.transforms.opset_upgrade import upgrade

            outcomes += upgrade(graph, opset, checks)
        input_shapes.set_dims(graph, options.get("dims") or {})
        if (batch := options.get("batch")) is not None:
            from gerewrite.transforms.batch import set_batch

            outcomes += set_batch(graph, batch, checks)
        input_shapes.set_input_shapes(graph, shapes)
    return outcomes
