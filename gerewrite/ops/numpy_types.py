"""Learns the result types of a NumPy function by running it on a few inputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import Dim, Symbol, substitute, unknown_dim

# Each probe gives the first symbol a size, the step to the next one's, and the number that fills the inputs.
# The small ones expose clamps and special cases, and the zeros a size that follows the elements.
_PROBES = ((7, 4, 1), (12, 12, 1), (7, 4, 0), (1, 0, 1), (0, 0, 1))

Sizes = Mapping[Symbol, int]


def probe(function: Callable[..., Any], inputs: Sequence[Facts | None]) -> list[Facts]:
    """A dim is a number, or one of the inputs' dims, if it is that in every run. Raises if no run succeeds."""
    given = [facts for facts in inputs if facts is not None]
    if any(facts.dtype is None or facts.shape is None for facts in given):
        return [Facts()]
    symbols = list(dict.fromkeys(dim for facts in given for dim in facts.shape or () if isinstance(dim, Symbol)))
    atoms = sorted({atom for symbol in symbols for atom in symbol.atoms()}, key=str)
    trials = [({atom: first + step * k for k, atom in enumerate(atoms)}, fill) for first, step, fill in _PROBES]
    sizes: list[Sizes] = []
    runs: list[list[Array]] = []
    failures: list[Exception] = []
    for index, (each, fill) in enumerate(trials):
        if (each, fill) in trials[:index]:
            continue
        try:
            runs.append(_run(function, inputs, each, fill))
            sizes.append(each)
        except Exception as error:
            # An operator need not take every size.
            failures.append(error)
    if not runs:
        raise failures[0]
    if atoms and all(each == sizes[0] for each in sizes):
        return [Facts(result.dtype) for result in runs[0]]
    follows: dict[tuple[int, ...], Dim] = {tuple(substitute(s, each) for each in sizes): s for s in symbols}
    return [_common(results, follows) for results in zip(*runs, strict=True)]


def _run(function: Callable[..., Any], inputs: Sequence[Facts | None], sizes: Sizes, fill: int) -> list[Array]:
    arrays = [None if facts is None else _filled(facts, sizes, fill) for facts in inputs]
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = function(*arrays)
    return [np.asarray(result) for result in (results if isinstance(results, tuple | list) else [results])]


def _filled(facts: Facts, sizes: Sizes, fill: int) -> Array:
    shape = [substitute(dim, sizes) for dim in facts.shape or ()]
    if facts.data is not None and all(isinstance(element, int) for element in facts.data):
        return np.array(facts.data, facts.dtype).reshape(shape)
    return np.full(shape, fill, facts.dtype)


def _common(results: Sequence[Array], follows: Mapping[tuple[int, ...], Dim]) -> Facts:
    """What one output has in all the runs."""
    if len({result.ndim for result in results}) > 1:
        return Facts(results[0].dtype)
    dims: list[Dim] = []
    for seen in zip(*(result.shape for result in results), strict=True):
        if len(set(seen)) == 1:
            dims.append(seen[0])
        else:
            dims.append(follows.get(seen) or unknown_dim())
    return Facts(results[0].dtype, tuple(dims))
