"""Runs a model on the user's samples: in float32 for the ranges, and in true float16 for the error."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite import EvaluationError, Graph, Node, Trait, Value, evaluate
from gerewrite_passes._values import Array
from gerewrite_passes.float16 import conversion, risks

Sample = Mapping[str, Array]
# All the values of a model would not fit in memory, so it is run in slices whose results take about this much.
_SLICE_BYTES = 256 << 20
_FIRST_SLICE, _LONGEST_SLICE = 32, 512


class Error(NamedTuple):
    """The largest difference in an output, as a share of that output's largest magnitude."""

    share: float
    output: str | None = None

    def __str__(self) -> str:
        if not self.share:
            return "the outputs on the samples are unchanged"
        return f"the largest error on the samples is {self.share:.2g} of an output's largest number, in {self.output!r}"


NO_ERROR = Error(0.0)


class _UndoError(Exception):
    """Ends the transaction of a trial."""


class Baseline:
    """What a model computes in float32. Raises `EvaluationError` if it cannot be run."""

    def __init__(self, graph: Graph, samples: Sequence[Sample]) -> None:
        self._graph = graph
        self._samples = samples
        self._names = [value.name for value in graph.outputs]
        self._results = [evaluate(graph, sample) for sample in samples]
        # The largest magnitude of each float32 value of the main graph, but for constants.
        self.ranges: dict[Value, float] = {}
        for sample in samples:
            for value, array in _all_values(graph, sample):
                if array.dtype == np.float32:
                    self.ranges[value] = max(self.ranges.get(value, 0), risks.magnitude(array))
        may_be_random = any(Trait.RANDOM in node.traits for node in graph.get_all_nodes())
        self.is_repeatable = not may_be_random or not self._error_now().share

    def error_with(self, halved: Sequence[Node]) -> Error:
        """The error if these nodes computed in float16. The graph is left as it was."""
        error = Error(math.inf)
        with contextlib.suppress(_UndoError, EvaluationError), self._graph.transaction():
            conversion.halve(halved)
            error = self._error_now()
            raise _UndoError
        return error

    def _error_now(self) -> Error:
        errors = [NO_ERROR]
        for sample, expected in zip(self._samples, self._results, strict=True):
            actual = evaluate(self._graph, sample)
            errors += map(Error, map(_difference, expected, actual), self._names)
        return max(errors, key=lambda error: error.share)


def _difference(expected: Array, actual: Array) -> float:
    """For an output that is not floating-point, the share of its elements that differ."""
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind in "biuO":
        return float(np.count_nonzero(expected != actual) / max(expected.size, 1))
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    expected, actual = (array[finite].astype(np.float64) for array in (expected, actual))
    gap = risks.magnitude(expected - actual)
    # A mask's number, such as the least float, would dwarf every error beside it.
    ordinary = expected[abs(expected) <= risks.LARGEST]
    if 0 < ordinary.size < expected.size:
        scale = np.maximum(abs(expected), risks.magnitude(ordinary) or 1)
        return risks.magnitude((expected - actual) / scale)
    return gap / (risks.magnitude(expected) or 1)


def _all_values(graph: Graph, sample: Sample) -> Iterator[tuple[Value, Array]]:
    """The inputs and the computed tensors of the main graph. Each slice starts from what the earlier ones left."""
    inputs = [value for value in graph.inputs if value.name in sample]
    yield from ((value, sample[value.name]) for value in inputs)
    nodes = [node for node in graph.topological_order() if _computes_tensors(node)]
    position = {node: index for index, node in enumerate(nodes)}
    alive: dict[Node, dict[str, Array]] = {}
    start, length = 0, _FIRST_SLICE
    while start < len(nodes):
        values = [value for node in nodes[start : start + length] for value in node.outputs if value.uses]
        given = {name: array for arrays in alive.values() for name, array in arrays.items()}
        arrays = evaluate(values, {**sample, **given})
        for value, array in zip(values, arrays, strict=True):
            assert value.producer is not None
            alive.setdefault(value.producer, {})[value.name] = array
            yield value, array
        start += length
        # A reader that has no position is in a subgraph, or is run as part of a later node.
        alive = {
            node: results
            for node, results in alive.items()
            if any(position.get(use.node, start) >= start for value in node.outputs for use in value.uses)
        }
        fitting = length * _SLICE_BYTES // max(sum(array.nbytes for array in arrays), 1)
        length = max(1, min(fitting, 2 * length, _LONGEST_SLICE))


def _computes_tensors(node: Node) -> bool:
    """Whether all that is read of it are tensors that a runtime can hand over. A sequence has no dtype."""
    dtypes = [value.dtype for value in node.outputs if value.uses]
    are_tensors = all(dtype is not None and issubclass(dtype.type, np.number | np.bool_) for dtype in dtypes)
    return bool(node.in_ports) and bool(dtypes) and are_tensors
