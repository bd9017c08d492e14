"""The scale of each element of an output, against which its error is taken.

An element's own size will not do, since a sum of ordinary terms may be near 0 by chance. Nor will the largest in the
output, since logits hold -1e9 beside 0.3. So it is the size of the terms that made the element. Where those cancel
throughout, as in a difference of large numbers, it is no more than the largest of the like elements beside it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gerewrite import InPort, Node, Value, op
from gerewrite_passes._values import Array
from gerewrite_passes.precision.float16.constants import magnitude
from gerewrite_passes.precision.float16.operators import float_ports, is_product, name_of

# A number rounds in another way after each of these factors.
FACTORS = (1.0931, 1.2173, 1.3709, 1.5331, 1.7117, 1.8913)
# Veltkamp's splitting with this number leaves the 11 bits of a float16, in the range of a float32.
_SPLITTER = 2.0**13 + 1
# A typical share by which that moves a number.
_ROUNDING = 2.0**-12
# The largest of many sums is about this many standard deviations.
_DEVIATIONS = 4
# Sorted elements are of another kind after a step by this factor, if chance gives such a step once in so many rows.
_STEP, _ROWS = 8, 64


def factors_of(nodes: Sequence[Node]) -> list[InPort]:
    """The ports at which these nodes take the factors of products."""
    return [port for node in nodes if is_product(node) for port in float_ports(node) if port.index < 2]


def sources_of(nodes: Sequence[Node]) -> list[InPort]:
    """The ports at which those that are no products read the model's inputs, or rows of a table."""
    ports = [port for node in nodes if not is_product(node) for port in float_ports(node)]
    return [port for port in ports if port.value.producer and name_of(port.value.producer) in ("Data", "Gather")]


def round_operands(ports: Sequence[InPort], factor: float) -> None:
    """Have these ports read their values with the digits of a float16, but in the range of a float32."""
    rounded = {value: _rounded(value, factor) for value in dict.fromkeys(port.value for port in ports)}
    for port in ports:
        port.node.graph.reconnect(port, rounded[port.value])


def _rounded(value: Value, factor: float) -> Value:
    scaled = op.Mul(value, factor)
    spread = op.Mul(scaled, _SPLITTER)
    return op.Div(op.Sub(spread, op.Sub(spread, scaled)), factor)


def scales_of(expected: Array, by_factors: Sequence[Array], by_sources: Sequence[Array]) -> Array:
    """For a floating-point output, given what it is after each rounding of the factors, and of the sources."""
    exact = np.atleast_1d(_finite(expected))
    sizes = abs(exact)
    in_row = _largest_alike(sizes, -1)
    # A column of a product may be near 0 in every row by chance, since the rows are often much alike.
    of_products = np.minimum(_terms(exact, by_factors), in_row)
    of_sources = np.minimum(_terms(exact, by_sources), in_row)
    for axis in range(sizes.ndim - 1) if by_sources else ():
        if sizes.shape[axis] > 1:
            of_sources = np.minimum(of_sources, _largest_alike(sizes, axis))
    scales: Array = np.maximum(sizes, np.maximum(of_products, of_sources))
    return scales.reshape(expected.shape)


def _terms(exact: Array, perturbed: Sequence[Array]) -> Array:
    moves = [_finite(each) - exact for each in map(np.atleast_1d, perturbed) if each.shape == exact.shape]
    variance = sum(move**2 for move in moves) / max(len(moves), 1)
    terms: Array = _DEVIATIONS * np.sqrt(variance) / _ROUNDING
    return terms


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0)


def _largest_alike(sizes: Array, axis: int) -> Array:
    """For each element, the largest along an axis that no great step parts from it.

    Below 1 there are no steps: probabilities have any magnitude, and only their terms say how exact they can be.
    """
    if not sizes.size:
        return sizes
    floor = min(magnitude(sizes), 1) or 1
    moved = np.moveaxis(np.maximum(sizes, floor), axis, -1)
    rows = moved.reshape(-1, moved.shape[-1])
    order = rows.argsort()
    ascending = np.take_along_axis(rows, order, 1)
    # Of numbers that scatter around 0, the k smallest lie a factor r below the next with a probability of r ** -k.
    least_steps = np.maximum(_STEP, _ROWS ** (1 / np.arange(1, rows.shape[1])))
    is_last_alike = np.ones(rows.shape, bool)
    is_last_alike[:, :-1] = ascending[:, 1:] > least_steps * ascending[:, :-1]
    tops = np.where(is_last_alike, ascending, np.inf)
    next_tops = np.minimum.accumulate(tops[:, ::-1], 1)[:, ::-1]
    np.put_along_axis(rows, order, next_tops, 1)
    return np.moveaxis(rows.reshape(moved.shape), -1, axis)
