"""The tensors that a model computes, as real numbers: read through quantisation, and kept on disk."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gerewrite.dialects.namespace import behavior_of, has_trait
from gerewrite.errors import EvaluationError
from gerewrite.ir import order
from gerewrite.ir.desc import Array, DType, is_float
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import inputs_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.measuring.counting import macs_of
from gerewrite.ops.costs import UncountableError
from gerewrite.verify import regions
from gerewrite.verify.runtime.evaluation import evaluate_region
from gerewrite.verify.runtime.mapped import Feed, Mapped, in_memory

# Exporters hide a score from a Softmax with anything from -10,000 to -inf. Which of those it is makes no difference.
MASKED = -9000
# One step of a run gives this many tensors, or fewer if those of the last step would have filled that many bytes.
_STEP_TENSORS, _STEP_BYTES = 64, 128 << 20
_finfo: Any = ml_dtypes.finfo
_iinfo: Any = ml_dtypes.iinfo

# Gives the array for a value that need not be computed.
Fetch = Callable[[Value], Feed | None]


class Quantisation(NamedTuple):
    """The integer q stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: DType


class Tensors:
    """Those values of a model's main graph that stand for real numbers and depend on its inputs, in running order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = regions.collect(graph.outputs, lambda node: True).nodes
        # How a value is quantised; or for a float, how it was, if it has only been dequantised or moved since.
        self.quantisations: dict[Value, Quantisation] = {}
        # All the values that are no constants.
        self.variables: set[Value] = set(graph.inputs)
        self.positions: dict[Value, int] = {}
        self.products = set(filter(_has_products, self.nodes))
        # Why each node that has failed did so.
        self.failures: dict[Node, str] = {}
        for node in self.nodes:
            if node.is_stateful or not self.variables.isdisjoint(order.reads(node)):
                self.variables.update(node.outputs)
                for value in node.outputs:
                    self._note(node, value)

    def _note(self, node: Node, value: Value) -> None:
        operand = next(iter(inputs_of(node)), None)
        port = behavior_of(node).scale_port
        if port is not None and not is_float(value.dtype):
            quantisation = _stated_quantisation(value, inputs_of(node)[port : port + 2])
        elif operand and (is_conversion(node) or (value.dtype == operand.dtype and not is_float(value.dtype))):
            quantisation = self.quantisations.get(operand)
        else:
            quantisation = None
        if quantisation:
            self.quantisations[value] = quantisation
        # An integer that is cast to a float is a size, a mask, or a sum that has yet to be scaled.
        is_from_integer = has_trait(node, Trait.CASTS) and operand is not None and _is_integer(operand.dtype)
        is_untyped = value.dtype is None and not any(word in node.type for word in ("Sequence", "Optional", "ZipMap"))
        if value.is_read and not is_from_integer and (quantisation or is_float(value.dtype) or is_untyped):
            self.positions[value] = len(self.positions)

    def real(self, value: Value, feed: Feed) -> Array:
        """The numbers that a value's array stands for."""
        array = in_memory(feed)
        if _is_integer(array.dtype) and (quantisation := self.quantisations.get(value)):
            return _dequantised(array, quantisation)
        return array if array.dtype.itemsize >= 4 else array.astype(np.float32)

    def stored(self, value: Value, real: Array, *, exactly: bool = False) -> Array:
        """The array in which a value would hold these numbers: rounded to its dtype, or to its quantisation.

        With `exactly`, a float that has been dequantised takes numbers that its quantisation could not give.
        """
        with np.errstate(all="ignore"):
            quantisation = self.quantisations.get(value)
            if quantisation and not (exactly and is_float(value.dtype)):
                scale, zero_point, dtype = quantisation
                limits = _iinfo(dtype)
                steps = np.rint(np.nan_to_num(real / np.float32(scale)))
                integers = np.asarray(np.clip(steps + zero_point, limits.min, limits.max)).astype(dtype)
                if _is_integer(value.dtype):
                    return integers
                real = _dequantised(integers, quantisation)
            if is_float(value.dtype) and value.dtype != real.dtype and is_float(real.dtype):
                # A finite mask stays finite.
                real = np.where(np.isinf(real), real, np.maximum(real, float(_finfo(value.dtype).min)))
            return np.asarray(real, value.dtype)

    def region(self, outputs: Sequence[Value], is_known: Callable[[Value], bool]) -> regions.Region:
        """What computes the outputs from the known values."""
        region = regions.collect(outputs, lambda node: not all(is_known(each) for each in node.outputs if each.is_read))
        # A node may have to run for one of its results, although another is known.
        read = dict.fromkeys([*region.leaves, *(value for node in region.nodes for value in order.reads(node))])
        leaves = set(region.leaves)
        return region._replace(leaves=[value for value in read if value in leaves or is_known(value)])

    def data_operands(self, node: Node) -> list[Value]:
        """Those that are no constants, unless only their shape is read."""
        if has_trait(node, Trait.READS_SHAPE):
            return []
        return [value for value in order.reads(node) if value in self.variables]

    def on_data_path(self, region: regions.Region) -> list[Node]:
        """A region's nodes, without those that work only on weights or sizes."""
        reached = {leaf for leaf in region.leaves if leaf in self.variables}
        nodes = []
        for node in region.nodes:
            if not reached.isdisjoint(self.data_operands(node)) or any(each in self.positions for each in node.outputs):
                reached.update(node.outputs)
                nodes.append(node)
        return nodes

    def compute(self, region: regions.Region, fetch: Fetch) -> list[Array]:
        """Raises `EvaluationError`."""
        given = {}
        for leaf in region.leaves:
            if not leaf.is_const and (feed := fetch(leaf)) is not None:
                given[leaf] = feed
        return evaluate_region(region, given)

    def stream(
        self, values: Sequence[Value], is_known: Callable[[Value], bool], fetch: Fetch
    ) -> Iterator[tuple[Value, Array]]:
        """Compute some values, a few at a time. Those that fail, or follow one that does, are left out."""
        failed: set[Node] = set()
        start, count = 0, _STEP_TENSORS // 8
        while start < len(values):
            step = values[start : start + count]
            region = self.region(step, lambda value: is_known(value) or value.producer in failed)
            results = []
            if all(is_known(leaf) or leaf.producer not in failed for leaf in region.leaves):
                try:
                    results = self.compute(region, fetch)
                except EvaluationError as error:
                    if len(step) == 1:
                        self.failures.setdefault(live_producer(step[0]), str(error))
            if results:
                yield from (
                    (value, each)
                    for value, each in zip(step, results, strict=True)
                    if is_float(each.dtype) or value in self.quantisations
                )
                largest = max(1, *(result.nbytes for result in results))
                count = max(min(_STEP_BYTES // largest, 2 * count, _STEP_TENSORS), 1)
            elif len(step) > 1:
                count = len(step) // 2
                continue
            else:
                failed.add(live_producer(step[0]))
            start += len(step)

    def record(self, given: Mapping[Value, Feed], path: Path) -> dict[Value, Feed]:
        """Run the model, and write each tensor to that file. Returns where each is, and what was given."""
        feeds = dict(given)
        wanted = [value for value in self.positions if value not in given]
        with path.open("wb", buffering=0) as file:
            for value, array in self.stream(wanted, feeds.__contains__, feeds.get):
                # Kernels may rely on the alignment of what is mapped.
                offset = file.seek(-file.tell() % 64, 1)
                array.tofile(file)
                feeds[value] = Mapped(path, offset, array.dtype, array.shape) if array.size else array
        return feeds


def is_conversion(node: Node) -> bool:
    """Whether its result stands for the same numbers as its first operand."""
    return len(node.outputs) == 1 and (has_trait(node, Trait.CASTS | Trait.QUANTIZES) or node.type == "Identity")


def _has_products(node: Node) -> bool:
    """Whether it is a matrix product or a convolution in any form, or may have one within."""
    try:
        return bool(node.subgraphs) or macs_of(node) > 0
    except UncountableError:
        return True


def _is_integer(dtype: DType | None) -> bool:
    return dtype is not None and "int" in dtype.name


def _stated_quantisation(value: Value, operands: Sequence[Value | None]) -> Quantisation | None:
    """Only one constant scale for the whole tensor is understood."""
    arrays = [each.const for each in operands if each is not None]
    numbers = [float(array.flat[0]) for array in arrays if array is not None and array.size == 1]
    if value.dtype is None or not numbers or len(numbers) < len(arrays):
        return None
    return Quantisation(numbers[0], int(numbers[1]) if numbers[1:] else 0, value.dtype)


def _dequantised(integers: Array, quantisation: Quantisation) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((integers.astype(np.float32) - quantisation.zero_point) * np.float32(quantisation.scale))


def relative_error(expected: Array, found: Array, original: Array) -> float:
    """The norm of the difference, over that of the original. It is infinite where only one side is finite."""
    squared_error = squared_size = 0.0
    # In parts, since float64 copies of a whole tensor would take several times its memory.
    parts = expected.size // (1 << 20) + 1
    for arrays in zip(*(np.array_split(each.ravel(), parts) for each in (expected, found, original)), strict=True):
        old, new, size = (array.astype(np.float64) for array in arrays)
        differs = ~((old == new) | (np.isnan(old) & np.isnan(new)) | ((old < MASKED) & (new < MASKED)))
        with np.errstate(all="ignore"):
            squared_error += np.square(new[differs] - old[differs]).sum()
            squared_size += np.square(unmasked(size)).sum()
    if not math.isfinite(squared_error):
        return math.inf
    # Where the original is all 0, any other result is wholly wrong.
    return math.sqrt(squared_error / squared_size) if squared_size else float(squared_error > 0)


def unmasked(array: Array) -> Array:
    """With 0 for each element that is masked or not finite."""
    return np.where(np.isfinite(array) & (array >= MASKED), array, 0)
