"""Results that no single model gives, such as those of two models in turn."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from gerewrite.ir.desc import Array, DType
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.verify.models.leaves import Leaves
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime.mapped import Feeds
from gerewrite.verify.runtime.runtimes import Outcome
from gerewrite.verify.sides import Side
from gerewrite.verify.worker import Limits

Arrays = Mapping[str, Array]
# Runs one of a relation's graphs on some inputs by name, and gives its outputs. It raises `RunError`.
RunGraph = Callable[[Graph, Arrays], list[Array]]


class Relation(NamedTuple):
    """How to compute one side of a check from runs of `graphs`, given the other side's inputs by name.

    `compute` may also run the other side's graph.
    """

    graphs: Sequence[Graph]
    compute: Callable[[RunGraph, Arrays], list[Array]]
    # Whether the graphs run on parts of the inputs. No other numbers can then be shared with the other side.
    splits_inputs: bool = False
    # For nodes of the other side, those of these graphs that they are copies of, where their names would not tell.
    copies: Mapping[Node, Node] = {}


class Part(NamedTuple):
    """One graph of a relation, ready to load. Its results are its outputs, and then the values in `operands`."""

    side: Side
    leaves: Leaves
    operands: Sequence[Value]


class RelationSide(Side):
    """A relation as one side of a trial. It takes the feeds of the other side, which is `subject` among the `parts`.

    Its results are those of the relation, and then the values in `operands`.
    """

    def __init__(
        self, relation: Relation, parts: Mapping[Graph, Part], subject: Graph, operands: Sequence[Value]
    ) -> None:
        super().__init__(parts[subject].side.exported)
        self._relation = relation
        self._parts = parts
        self._subject = subject
        self._leaves = parts[subject].leaves
        self._operands = operands

    def with_sides(self, reloaded: Callable[[Side], Side]) -> RelationSide:
        """The same relation, with each of its graphs loaded in another way."""
        parts = {graph: part._replace(side=reloaded(part.side)) for graph, part in self._parts.items()}
        return RelationSide(self._relation, parts, self._subject, self._operands)

    def load(self, *, in_onnxruntime: bool, threads: int = 1, true_float16: bool = False) -> None:
        for graph in self._relation.graphs:
            self._parts[graph].side.load(in_onnxruntime=in_onnxruntime, threads=threads, true_float16=true_float16)

    def run_each(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        return [self._outcome(feeds, limits) for feeds in batch]

    def run_in(self, dtype: DType, feeds: Feeds, kept: Collection[str], limits: Limits) -> None:
        """It has no wider form."""

    def run_unrounded(self, feeds: Feeds, limits: Limits) -> None:
        """It has no wider form."""

    def _outcome(self, feeds: Feeds, limits: Limits) -> Outcome:
        # The weights are the other side's too, so that moving them by an ulp shows this side's rounding.
        shared = {key: feeds[f"leaf{number}"] for key, number in self._leaves.keys.items()}
        inputs = self._leaves.named({number: feeds[f"leaf{number}"] for number in self._leaves.inputs})
        operands: dict[Value, Array] = {}

        def run(graph: Graph, arrays: Arrays) -> list[Array]:
            side, leaves, own_operands = self._parts[graph]
            own = leaves.stored | {number: shared[key] for key, number in leaves.keys.items() if key in shared}
            own |= {number: arrays[name] for number, name in leaves.inputs.items() if name in arrays}
            results = side.run({f"leaf{number}": feed for number, feed in own.items()}, limits)
            count = len(results) - len(own_operands)
            operands.update(zip(own_operands, results[count:], strict=True))
            return results[:count]

        try:
            return [*self._relation.compute(run, inputs), *(operands[value] for value in self._operands)]
        except RunError as error:
            return error
