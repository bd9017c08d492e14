"""Checks a transformed model against what it should compute, where that is not simply another model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gerewrite.errors import EvaluationError
from gerewrite.ir.desc import Array, is_float
from gerewrite.ir.dims import Symbol, format_shape, substitute
from gerewrite.ir.graph import Graph
from gerewrite.ir.value import Value

Feeds: TypeAlias = dict[str, Array]
Run: TypeAlias = Callable[[Feeds], Sequence[Array]]
_MAX_ELEMENTS = 1 << 26
# Both sides do the same arithmetic, at most in another order. So they agree to within these parts of a typical
# element: for 32 bits, and for a model that rounds to fewer somewhere.
_TOLERANCE = 3e-4
_COARSE_TOLERANCE = 3e-2


class _Draw(NamedTuple):
    size: int
    integers: range
    is_positive: bool = False


# Tried in turn until the model runs: a convolution needs a larger image, and an index may have to be 0 or 1.
_DRAWS = (
    _Draw(5, range(8)),
    _Draw(5, range(2), is_positive=True),
    _Draw(32, range(2)),
    _Draw(1, range(1, 2), is_positive=True),
    _Draw(224, range(1)),
)


class Finding(NamedTuple):
    """Why the results are wrong, or why they could not be compared. Neither, if they are as expected."""

    different: str = ""
    unverified: str = ""


def probe(graph: Graph, expected: Run, actual: Run, fixed: Mapping[Symbol, int] | None = None) -> Finding:
    """Compare two computations of the graph's outputs, on inputs drawn for it. `fixed` has some named sizes."""
    names = output_names(graph)
    tolerance = _tolerance(graph)
    failures = []
    try:
        samples = list(_samples(graph, fixed or {}))
    except EvaluationError as error:
        return Finding(unverified=str(error))
    for draw in samples:
        feeds = draw()
        try:
            wanted = expected(feeds)
        except EvaluationError as error:
            failures.append(str(error))
            continue
        if any(is_float(array.dtype) and array.size and not np.isfinite(array).any() for array in wanted):
            failures.append("no result is finite on the inputs that were drawn")
            continue
        try:
            gap = _gap(names, actual(feeds), wanted, tolerance)
        except EvaluationError as error:
            return Finding(different=f"it does not run: {error}")
        if gap and _gap(names, expected(feeds), wanted, tolerance):
            return Finding(unverified="the model is random: two runs of it differ")
        return Finding(different=gap)
    return Finding(unverified=failures[0] if failures else "its inputs are too large to draw")


def required_inputs(graph: Graph) -> list[Value]:
    """The inputs that have no default."""
    return [value for value in graph.inputs if value.producer and "value" not in value.producer.attrs]


def output_names(graph: Graph) -> list[str]:
    """The names under which a graph returns its outputs."""
    return list(graph.output_names) or [value.name for value in graph.outputs]


def _samples(graph: Graph, fixed: Mapping[Symbol, int]) -> Iterator[Callable[[], Feeds]]:
    """Each draws one set of inputs. The types are read at once, since the graph may be edited before the draw."""
    inputs = {value.name: (value.dtype, value.shape) for value in required_inputs(graph)}
    for name, (dtype, shape) in inputs.items():
        if dtype is None or shape is None:
            raise EvaluationError(f"the type of the input {name!r} is not known")
    atoms = {
        atom for _, shape in inputs.values() for dim in shape or () if isinstance(dim, Symbol) for atom in dim.atoms()
    }
    seen = []
    for draw in _DRAWS:
        # With an empty cache, a total length that has a name of its own equals the new length.
        for past in (draw.size, 0):
            sizes = {atom: past if "past" in atom.lower() else draw.size for atom in atoms} | dict(fixed)
            shapes = {name: [substitute(dim, sizes) for dim in shape or ()] for name, (_, shape) in inputs.items()}
            is_possible = all(size >= 0 for shape in shapes.values() for size in shape)
            if is_possible and sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS and (shapes, draw) not in seen:
                seen.append((shapes, draw))
                yield functools.partial(_feeds, {name: (inputs[name][0], shapes[name]) for name in inputs}, draw)


def _feeds(types: Mapping[str, tuple[Any, Sequence[int]]], draw: _Draw) -> Feeds:
    rng = np.random.default_rng(0)
    feeds = {}
    for name, (dtype, shape) in types.items():
        array: Any
        if dtype.kind == "O":
            array = rng.choice(np.array(["a", "B", "1"], object), shape)
        elif dtype.kind == "b":
            array = rng.random(shape) < 0.7
        elif is_float(dtype):
            array = rng.uniform(0.5, 1.5, shape) if draw.is_positive else rng.standard_normal(shape)
        else:
            array = rng.integers(draw.integers.start, draw.integers.stop, shape)
        feeds[name] = np.asarray(array, dtype)
    return feeds


def _tolerance(graph: Graph) -> float:
    dtypes = {value.dtype for node in graph.get_all_nodes() for value in node.outputs if not value.is_const}
    is_coarse = any(is_float(dtype) and dtype.itemsize < 4 for dtype in dtypes if dtype is not None)
    return _COARSE_TOLERANCE if is_coarse or graph.find("QuantizeLinear") else _TOLERANCE


def _gap(names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array], tolerance: float) -> str:
    """How the first output that differs does so."""
    for name, got, wanted in zip(names, actual, expected, strict=True):
        if not isinstance(wanted, np.ndarray):
            # A sequence of tensors.
            if len(got) != len(wanted):
                return f"output {name!r} has {len(got)} tensors, and should have {len(wanted)}"
            if gap := _gap([name] * len(wanted), got, wanted, tolerance):
                return gap
        elif (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return (
                f"output {name!r} is {got.dtype}{format_shape(got.shape)}, "
                f"and should be {wanted.dtype}{format_shape(wanted.shape)}"
            )
        elif (wrong := np.argwhere(~_is_close(got, wanted, tolerance))).shape[0]:
            index = tuple(wrong[0].tolist())
            return f"output {name!r} has {got[index]!s} at {list(index)}, and should have {wanted[index]!s}"
    return ""


def _is_close(got: Array, wanted: Array, tolerance: float) -> Array:
    if not is_float(wanted.dtype):
        return np.asarray(got == wanted)
    got = got.astype(np.float64)
    wanted = wanted.astype(np.float64)
    # The median, since a mask's huge numbers would hide any difference from a mean.
    sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return np.asarray(np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True))
