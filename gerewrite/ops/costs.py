"""What the `macs=` of a declaration works with, and the counts that several operators share.

A multiply-add is one term of a sum of products, as in a matrix product or a convolution. A bias is not counted.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gerewrite.ir.dims import Shape


class UncountableError(Exception):
    """The multiply-adds of a node cannot be told. The message says why."""


class SizedCall(NamedTuple):
    """A node's attributes, and the shape at each of its ports that is connected."""

    attrs: Mapping[str, Any]
    inputs: Mapping[int, Shape | None]
    outputs: Sequence[Shape | None]

    def input(self, port: int) -> tuple[int, ...]:
        """The sizes of an operand. Raises `UncountableError` unless all are known."""
        return _fixed(self.inputs.get(port))

    def output(self, port: int = 0) -> tuple[int, ...]:
        """The sizes of a result. Raises `UncountableError` unless all are known."""
        return _fixed(self.outputs[port])

    def cached(self, port: int) -> int:
        """The number of tokens in the attention cache at a port, which may be left out."""
        return self.input(port)[-2] if port in self.inputs else 0


def _fixed(shape: Shape | None) -> tuple[int, ...]:
    sizes = tuple(dim for dim in shape or () if isinstance(dim, int))
    if sizes != shape:
        raise UncountableError("its sizes are not known")
    return sizes


def matmul(call: SizedCall) -> int:
    """Each element of the result sums over the last axis of the first operand."""
    return math.prod(call.output()) * call.input(0)[-1]


def gemm(call: SizedCall) -> int:
    """Each element of the first matrix goes into each column, whether it is stored transposed or not."""
    return math.prod(call.input(0)) * call.output()[1]


def conv(call: SizedCall, weight_port: int = 1) -> int:
    """Each element of the result sums over one filter. Terms that fall on padding count too."""
    return math.prod(call.output()) * math.prod(call.input(weight_port)[1:])


def conv_transpose(call: SizedCall) -> int:
    """Each element of the operand is spread by one filter."""
    return math.prod(call.input(0)) * math.prod(call.input(1)[1:])


def recurrence(call: SizedCall) -> int:
    """Each step of each sequence uses every weight once: those for the input, and those for the state."""
    steps = math.prod(call.input(0)[:2])
    return steps * (math.prod(call.input(1)) + math.prod(call.input(2)))


def attention(query_elements: int, keys: int, result_elements: int) -> int:
    """The scores, and the weighted values. Keys that a mask hides count too."""
    return (query_elements + result_elements) * keys


def by_algorithm(call: SizedCall) -> int:
    """For an operator such as a Fourier transform, whose sizes do not settle its work."""
    raise UncountableError("its work depends on the runtime's algorithm")
