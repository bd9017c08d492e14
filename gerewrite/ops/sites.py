"""What an operator's declaration is given to choose operands and attributes for `check_pass`.

A graph is grown from its result backwards. An operator is asked for a result of some type; it asks
for the operands that would give it, and fits the rest to the types that they really get.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gerewrite.ir.desc import Array, DType
from gerewrite.ir.dims import Dim, Shape
from gerewrite.ops.algebra import broadcast

T = TypeVar("T")
F16, F32, F64, I32, I64, BOOL = map(np.dtype, ("float16", "float32", "float64", "int32", "int64", "bool"))


class Unbuildable(Exception):
    """These decisions give no valid graph."""


class Type(NamedTuple):
    """The type that a value should have, or has."""

    dtype: DType
    shape: Shape


class OperandSource(Protocol):
    """One operator of a graph that is being grown.

    Each decision has a name, and its first option is the simplest, so that a failing graph can be
    shrunk one decision at a time. Ports and attributes that the pattern fixes keep their values.
    """

    # What earlier operators of this graph chose, by attribute or by any other name, to be echoed or undone.
    earlier: dict[str, Any]
    # The ports that the pattern mentions, and the number of outputs that it asks for, if it does.
    ports: range
    output_count: int | None

    def pick(self, name: str, options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        """One of `options`."""

    def weighted(self, name: str, options: Mapping[T, float], *, shared: bool = False) -> T:
        """One of the keys of `options`. A `shared` decision is the same at every operator of the graph."""

    def maybe(self, name: str, chance: float) -> bool:
        """True with that probability."""

    def some_dtype(self) -> DType:
        """The dtype of the graph's data, for an operator whose result does not tell its operands'."""

    def dim(self, name: str, *, least: int = 0, shared: bool = False) -> Dim:
        """A size, which may be 0 or symbolic. It is a number if it must be at least something."""

    def shape(self, name: str, rank: int) -> Shape:
        """A shape of that rank."""

    def with_rank(self, shape: Shape, least: int, most: int | None = None) -> Shape:
        """`shape` with dims added or dropped at the front, until its rank is in range and fits the pattern's axes."""

    def broadcastable(self, name: str, shape: Shape, *, may_widen: bool = True) -> Shape:
        """A shape that broadcasts with `shape`; without `may_widen`, to it."""

    def array(self, name: str, type: Type) -> Array:
        """The elements of a constant."""

    def has(self, port: int) -> bool:
        """Whether a port is connected in this graph."""

    def is_free(self, port: int) -> bool:
        """Whether an operand can be given any type."""

    def rigid_first(self, ports: Sequence[int]) -> list[int]:
        """The ports, ordered so that those which can adapt to the others come last."""

    def literal(self, port: int) -> Any:
        """The number or the list that the pattern fixes an operand to, or None."""

    def operand(
        self, port: int, dtype: DType, shape: Sequence[Dim], *, positive: bool = False, const: float = 0.35
    ) -> Type:
        """Grow an operand if its port is connected, and return the type that it got.

        `const` is the chance that it is a constant, and `positive` keeps such a constant above 0.
        """

    def constant(self, port: int, numbers: Any, dtype: DType = I64) -> None:
        """Give a connected port these numbers, unless the pattern says what it reads."""

    def omit(self, port: int) -> None:
        """Leave an optional port open, unless the pattern needs it connected."""

    def fixed(self, key: str) -> Any:
        """The value that an attribute must have, if that is known before the operands are."""

    def attr(self, key: str, options: Callable[[], Any] | Sequence[Any], default: Any = None) -> Any:
        """Settle an attribute: as the pattern fixes it, or from `options` if it is left open. Else return `default`."""

    def set_attr(self, key: str, value: Any) -> None:
        """Give the node an attribute, whatever the pattern says."""

    def axis(self, key: str, rank: int, default: int | None = None) -> int:
        """Settle an attribute that is an axis, and return it counted from the front."""

    def some_axis(self, name: str, rank: int) -> int:
        """Any axis, counted from either end; often the one that the previous operator had."""

    def some_axes(self, name: str, among: Sequence[int], rank: int) -> list[int]:
        """One or more distinct axes, in any order."""


# Grows the operands of one node, given the type that its result should have.
Operands = Callable[[OperandSource, Type], object]


def static(dim: Dim) -> int:
    """A dim that has to be a number here."""
    if not isinstance(dim, int):
        raise Unbuildable
    return dim


def numbers_of(shape: Shape) -> list[int]:
    """A shape with 1 for each symbolic dim."""
    return [dim if isinstance(dim, int) else 1 for dim in shape]


def broadcast_operands(site: OperandSource, want: Type, ports: Sequence[int]) -> Type:
    """Grow operands that broadcast together. The first has the wanted shape, unless it is the one that is broadcast."""
    ports = site.rigid_first([port for port in ports if site.has(port)])
    if not ports:
        return want
    may_swap = len(ports) > 1 and all(map(site.is_free, ports)) and site.literal(ports[-1]) is None
    if may_swap and site.maybe("swap", 0.15):
        ports.reverse()
    if len(ports) > 1 and want.shape and site.maybe("narrow", 0.12):
        axis = len(want.shape) - 1 - site.pick("narrow.axis", range(len(want.shape)))
        dtype, shape = site.operand(ports[0], want.dtype, (*want.shape[:axis], 1, *want.shape[axis + 1 :]))
        shape = broadcast([shape, want.shape]) or ()
    else:
        dtype, shape = site.operand(ports[0], *want)
    for port in ports[1:]:
        other = shape
        if site.is_free(port) or site.maybe(f"{port}.other", 0.25):
            other = site.broadcastable(str(port), shape)
        shape = broadcast([shape, site.operand(port, dtype, other).shape]) or ()
    return Type(dtype, shape)


def along_an_axis(default: int, least_rank: int = 1) -> Callable[[OperandSource, Type], Type]:
    """Grows one operand and settles `axis`. The function returns the dtype, and the dims from that axis on."""

    def grow(site: OperandSource, want: Type) -> Type:
        dtype, shape = site.operand(0, want.dtype, site.with_rank(want.shape, least_rank))
        return Type(dtype, shape[site.axis("axis", len(shape), default) :])

    return grow
