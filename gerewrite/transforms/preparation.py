"""What a user may ask of a model before anything else is done with it."""

from __future__ import annotations

from gerewrite.ir.graph import Graph
from gerewrite.options import Prepare
from gerewrite.transforms import input_shapes
from gerewrite.verify.checks import CheckSettings


def is_asked(options: Prepare) -> bool:
    """Whether `prepare` has anything to do."""
    has_sizes = bool(options.get("dims") or options.get("shapes"))
    return has_sizes or options.get("opset") is not None or options.get("batch") is not None


def prepare(graph: Graph, options: Prepare, checks: CheckSettings) -> None:
    """Prepare the graph, or raise and change nothing."""
    shapes = input_shapes.parse_shapes(options.get("shapes") or {})
    with graph.transaction():
        if (opset := options.get("opset")) is not None:
            from gerewrite.transforms.opset_upgrade import upgrade

            upgrade(graph, opset, verify=checks.verify, require_verified=checks.required, samples=checks.samples)
        input_shapes.set_dims(graph, options.get("dims") or {})
        if (batch := options.get("batch")) is not None:
            from gerewrite.transforms.batch import set_batch

            set_batch(graph, batch, verify=checks.verify, require_verified=checks.required)
        input_shapes.set_input_shapes(graph, shapes)
