"""Runs a model on the user's samples: in float32 for the ranges, and in true float16 for the error."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite import EvaluationError, Graph, InPort, Node, Trait, Value, evaluate
from gerewrite_passes._values import Array
from gerewrite_passes.precision.float16 import conversion, scales
from gerewrite_passes.precision.float16.constants import magnitude

Sample = Mapping[str, Array]
# All the values of a model would not fit in memory, so it is run in slices whose results take about this much.
_SLICE_BYTES = 256 << 20
_FIRST_SLICE, _LONGEST_SLICE = 32, 512


class Error(NamedTuple):
    """The largest difference in an element of an output, as a share of that element's scale."""

    share: float
    output: str | None = None

    def __str__(self) -> str:
        if not self.share:
            return "the outputs on the samples are unchanged"
        return f"the largest error on the samples is {self.share:.2g} of an element's scale, in {self.output!r}"


NO_ERROR = Error(0.0)


class _UndoError(Exception):
    """Ends the transaction of a trial."""


class Baseline:
    """What a model computes in float32. Raises `EvaluationError` if that can be no measure of an error."""

    def __init__(self, graph: Graph, samples: Sequence[Sample]) -> None:
        self._graph = graph
        self._names = [value.name for value in graph.outputs]
        self._feeds = [_with_noise(graph, sample) for sample in samples]
        # For each sample, each output.
        self._results = self._run()
        self._scales: list[list[Array | None]] = []
        self._require_telling()
        # The largest magnitude of each float32 value that a sample gives elements to, but for constants.
        self.ranges: dict[Value, float] = {}
        for feeds in self._feeds:
            for value, array in _all_values(graph, feeds):
                if array.dtype == np.float32 and array.size:
                    self.ranges[value] = max(self.ranges.get(value, 0), magnitude(array))

    def find_scales(self, candidates: Sequence[Node]) -> None:
        """Prepare for `error_with` on any of these nodes."""
        by_factors = self._runs_rounding(scales.factors_of(candidates))
        by_sources = self._runs_rounding(scales.sources_of(candidates))

        def scales_at(sample: int, port: int) -> Array | None:
            expected = self._results[sample][port]
            perturbed = ([run[sample][port] for run in runs] for runs in (by_factors, by_sources))
            return None if _is_discrete(expected) else scales.scales_of(expected, *perturbed)

        ports = range(len(self._names))
        self._scales = [[scales_at(sample, port) for port in ports] for sample in range(len(self._feeds))]

    def error_with(self, halved: Sequence[Node]) -> Error:
        """The error if these nodes computed in float16."""
        results = self._run_after(functools.partial(conversion.halve, halved))
        if results is None:
            return Error(math.inf)
        errors = [NO_ERROR]
        for expected, actual, scale in zip(self._results, results, self._scales, strict=True):
            errors += map(Error, map(_difference, expected, actual, scale), self._names)
        return max(errors, key=lambda error: error.share)

    def _run(self) -> list[list[Array]]:
        return [evaluate(self._graph, _by_name(feeds)) for feeds in self._feeds]

    def _run_after(self, edit: Callable[[], None]) -> list[list[Array]] | None:
        """The results of the edited model, if it runs. The graph is left as it was."""
        results = None
        with contextlib.suppress(_UndoError, EvaluationError), self._graph.transaction():
            edit()
            results = self._run()
            raise _UndoError
        return results

    def _runs_rounding(self, ports: Sequence[InPort]) -> list[list[list[Array]]]:
        """The results for each way to round what these ports read. An infinity would not survive that."""
        given = [pair for feeds in self._feeds for pair in feeds.items()]
        infinite = {value for value, array in given if array.dtype == np.float32 and not np.isfinite(array).all()}
        finite = [port for port in ports if port.value not in infinite]
        edits = [functools.partial(scales.round_operands, finite, factor) for factor in scales.FACTORS if finite]
        return [results for edit in edits if (results := self._run_after(edit))]

    def _require_telling(self) -> None:
        for port, name in enumerate(self._names):
            arrays = [outputs[port] for outputs in self._results if outputs[port].size]
            if arrays and not any(_is_discrete(array) or np.isfinite(array).any() for array in arrays):
                raise EvaluationError(f"the output {name!r} has no finite number on any sample")
        first = [array for outputs in self._results for array in outputs]
        if not any(array.size for array in first):
            raise EvaluationError("no output has an element on any sample")
        if any(node.is_stateful for node in self._graph.get_all_nodes()):
            second = [array for outputs in self._run() for array in outputs]
            if not all(np.array_equal(a, b, equal_nan=not _is_discrete(a)) for a, b in zip(first, second, strict=True)):
                raise EvaluationError("the model is random, and two runs on one sample differ")


def _with_noise(graph: Graph, sample: Sample) -> dict[Value, Array]:
    """A sample, and one draw of the model's noise."""
    # Noise does not depend on the values of an operand, so one draw can stand in every run.
    noise = [node.outputs[0] for node in graph.get_direct_nodes() if Trait.NOISE in node.traits]
    inputs = {value: sample[value.name] for value in graph.inputs if value.name in sample}
    return inputs | dict(zip(noise, evaluate(noise, sample), strict=True))


def _by_name(feeds: Mapping[Value, Array]) -> Sample:
    return {value.name: array for value, array in feeds.items()}


def _is_discrete(array: Array) -> bool:
    return array.dtype.kind in "biuOSU"


def _difference(expected: Array, actual: Array, scale: Array | None) -> float:
    """For an output that is not floating-point, the share of its elements that differ."""
    if expected.shape != actual.shape:
        return math.inf
    if scale is None:
        return float(np.count_nonzero(expected != actual) / max(expected.size, 1))
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    differs = finite & (expected != actual)
    gaps = abs(expected[differs].astype(np.float64) - actual[differs].astype(np.float64))
    with np.errstate(divide="ignore"):
        return float((gaps / scale[differs]).max(initial=0))


def _all_values(graph: Graph, feeds: Mapping[Value, Array]) -> Iterator[tuple[Value, Array]]:
    """The feeds, and the tensors that are computed from them in the main graph and in the branches that it takes."""
    yield from feeds.items()
    sample = _by_name(feeds)
    fed = {value.producer for value in feeds}
    graphs = [graph]
    while graphs:
        current = graphs.pop()
        nodes = [node for node in current.topological_order() if _computes_tensors(node) and node not in fed]
        yield from _results_of(nodes, sample)
        # A branch in GE has inputs of its own, and cannot be run apart from its If.
        for node in current.find("If") if graph.dialect == "onnx" else ():
            (condition,) = evaluate([node.in_ports[0].value], sample)
            graphs.append(node.attrs["then_branch" if condition.all() else "else_branch"])


def _results_of(nodes: Sequence[Node], sample: Sample) -> Iterator[tuple[Value, Array]]:
    """Run the nodes of one graph in slices. Each starts from what the earlier ones left."""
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
