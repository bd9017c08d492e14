"""The scale of each element of an output, against which its error is taken.

An element's own size will not do, since a sum of ordinary terms may be near 0 by chance. Nor will the largest in the
output, since logits hold -1e9 beside 0.3. So it is the size of the terms that made the element. Where those cancel
throughout, as in a difference of large numbers, it is no more than the largest of the like elements in its row.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gerewrite import Node, Value, op
from gerewrite_passes._values import Array
from gerewrite_passes.float16.constants import magnitude
from gerewrite_passes.float16.operators import PRODUCTS, name_of

# A number rounds in another way after each of these factors.
FACTORS = (1.0931, 1.2173, 1.3709, 1.5331, 1.7117, 1.8913)
# Veltkamp's splitting with this number leaves the 11 bits of a float16, in the range of a float32.
_SPLITTER = 2.0**13 + 1
# A typical share by which that moves a number.
_ROUNDING = 2.0**-12
# The largest of many sums is about this many standard deviations.
_DEVIATIONS = 4
# Sorted elements are of another kind after a step by this factor, if chance gives such a step once in so many rows.
_STEP, _ROWS = 8, 1000


def round_terms(nodes: Sequence[Node], exempt: set[Value], factor: float) -> None:
    """Round the factors of these nodes' products, and what they take from inputs and tables, without overflow."""
    rounded: dict[Value, Value] = {}
    for node in nodes:
        for port in node.in_ports:
            value = port.value
            is_factor = name_of(node) in PRODUCTS and port.index < 2
            is_source = value.producer is not None and name_of(value.producer) in ("Data", "Gather")
            if (is_factor or is_source) and value.dtype == np.float32 and value not in exempt:
                if value not in rounded:
                    rounded[value] = _rounded(value, factor)
                node.graph.reconnect(port, rounded[value])


def _rounded(value: Value, factor: float) -> Value:
    scaled = op.Mul(value, factor)
    spread = op.Mul(scaled, _SPLITTER)
    return op.Div(op.Sub(spread, op.Sub(spread, scaled)), factor)


def scales_of(expected: Array, perturbed: Sequence[Array]) -> Array:
    """For a floating-point output. `perturbed` has it after `round_terms`, once for each factor."""
    exact = _finite(expected)
    moves = [_finite(each) - exact for each in perturbed if each.shape == expected.shape]
    variance = sum(move**2 for move in moves) / max(len(moves), 1)
    terms = _DEVIATIONS * np.sqrt(variance) / _ROUNDING
    scales: Array = np.maximum(abs(exact), np.minimum(terms, _largest_alike(abs(exact))))
    return scales


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0)


def _largest_alike(sizes: Array) -> Array:
    """For each element, the largest in its row that no great step parts from it.

    Below 1 there are no steps: probabilities have any magnitude, and only their terms say how exact they can be.
    """
    if not sizes.size:
        return sizes
    floor = min(magnitude(sizes), 1) or 1
    rows = np.maximum(sizes, floor).reshape(-1, sizes.shape[-1] if sizes.ndim else 1)
    order = rows.argsort()
    ascending = np.take_along_axis(rows, order, 1)
    # Of numbers that scatter around 0, the k smallest lie a factor r below the next with a probability of r ** -k.
    least_steps = np.maximum(_STEP, _ROWS ** (1 / np.arange(1, rows.shape[1])))
    is_last_alike = np.ones(rows.shape, bool)
    is_last_alike[:, :-1] = ascending[:, 1:] > least_steps * ascending[:, :-1]
    tops = np.where(is_last_alike, ascending, np.inf)
    next_tops = np.minimum.accumulate(tops[:, ::-1], 1)[:, ::-1]
    np.put_along_axis(rows, order, next_tops, 1)
    return rows.reshape(sizes.shape)
