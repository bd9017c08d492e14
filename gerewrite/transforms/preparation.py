"""What a user may ask of a model before anything else is done with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gerewrite.analysis.samples import Sample
from gerewrite.ir.graph import Graph
from gerewrite.transforms import input_shapes

# The shape of each input, by name: a sequence of sizes and names, or text such as "N,128".
Shapes = Mapping[str, Any]
# For each named size, the number or the name that takes its place.
Dims = Mapping[str, int | str]


@dataclass(frozen=True)
class Preparation:
    """The options that prepare a model, in the order in which they take effect."""

    opset: int | None = None
    dims: Dims | None = None
    batch: int | str | None = None
    shapes: Shapes | None = None
    verify: bool = True
    require_verified: bool = True
    samples: Sequence[Sample] = ()

    @property
    def is_idle(self) -> bool:
        """Whether nothing has been asked for."""
        return self.opset is None and self.batch is None and not self.dims and not self.shapes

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
