"""What a user may ask of a model before anything else is done with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gerewrite.analysis.samples import Sample
from gerewrite.ir.graph import Graph
from gerewrite.transforms import input_shapes


@dataclass(frozen=True)
class Preparation:
    """The options that prepare a model, in the order in which they take effect."""

    opset: int | None = None
    dims: Mapping[str, int | str] | None = None
    batch: int | str | None = None
    shapes: Mapping[str, Any] | None = None
    verify: bool = True
    require_verified: bool = False
    samples: Sequence[Sample] = ()

    def __call__(self, graph: Graph) -> None:
        """Prepare the graph, or raise and change nothing."""
        shapes = input_shapes.parse_shapes(self.shapes or {})
        with graph.transaction():
            if self.opset is not None:
                from gerewrite.transforms.opset_upgrade import upgrade

                upgrade(
                    graph, self.opset, verify=self.verify, require_verified=self.require_verified, samples=self.samples
                )
            input_shapes.set_dims(graph, self.dims or {})
            if self.batch is not None:
                from gerewrite.transforms.batch import set_batch

                set_batch(graph, self.batch, verify=self.verify, require_verified=self.require_verified)
            input_shapes.set_input_shapes(graph, shapes)
