"""What a meaning gets: one ONNX node with symbolic operands, and ways to say when that node runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Dim, Shape, Symbol
from gerewrite.verify.solver.logic import Truth, UndecidedError, all_of, any_of, implies
from gerewrite.verify.solver.tensors import Element, Index, SymbolicTensor, Theory


@dataclass
class Scope:
    """Where a node stands: on which side, and under which conditions of enclosing Ifs."""

    theory: Theory
    is_original: bool
    opset: int
    path: Truth = True
    # What a proof has to show besides equal results. Both sides share the list.
    obligations: list[Truth] = field(default_factory=list)

    def require(self, condition: Truth) -> None:
        """The runtime fails unless this holds. So it is known of the original, and must be shown of the replacement."""
        if self.is_original:
            self.theory.logic.assume(implies(self.path, condition))
        else:
            self.restrict(condition)

    def restrict(self, condition: Truth) -> None:
        """The meaning is right only where this holds. Elsewhere the runtime may fail or not, so it must be shown."""
        if condition is not True:
            self.obligations.append(implies(self.path, condition))


class Operation(NamedTuple):
    """`attrs` has only the attributes that the node states."""

    type: str
    operands: Sequence[SymbolicTensor | None]
    attrs: Mapping[str, Any]
    outputs: int
    scope: Scope

    @property
    def theory(self) -> Theory:
        """The numbers of the proof."""
        return self.scope.theory

    def optional(self, port: int) -> SymbolicTensor | None:
        """An operand that may be left out."""
        return self.operands[port] if port < len(self.operands) else None

    def operand(self, port: int) -> SymbolicTensor:
        """An operand that must be there."""
        tensor = self.optional(port)
        if tensor is None:
            raise UndecidedError(f"{self.type} lacks an operand")
        return tensor

    def all_operands(self) -> list[SymbolicTensor]:
        """Every operand, where none may be left out."""
        return [self.operand(port) for port in range(len(self.operands))]

    def numbers(self, port: int, attribute: str) -> list[Dim] | None:
        """A list of integers that is an operand at newer opsets, and an attribute at older ones."""
        tensor = self.optional(port)
        if tensor is not None:
            return tensor.listed()
        return list(self.attrs[attribute]) if attribute in self.attrs else None

    def axis(self, axis: Dim, rank: int) -> int:
        """An axis, counted from the front."""
        if isinstance(axis, Symbol) or not -rank <= axis < rank:
            raise UndecidedError(f"an axis of {self.type} is not fixed, or is out of range")
        return axis % rank

    def axes(self, axes: Sequence[Dim], rank: int) -> list[int]:
        """Distinct axes, counted from the front."""
        counted = [self.axis(axis, rank) for axis in axes]
        if len(set(counted)) < len(counted):
            raise UndecidedError(f"{self.type} names an axis twice")
        return counted

    def tensor(self, dtype: DType, shape: Sequence[Dim], element: Callable[[Index], Element]) -> SymbolicTensor:
        """A result."""
        return SymbolicTensor(self.theory, dtype, shape, element)

    def require_each(self, shape: Shape, condition: Callable[[Index], Truth]) -> None:
        """`Scope.require`, at every index of a shape."""
        for index, is_inside in self.theory.positions(shape):
            self.scope.require(implies(is_inside, condition(index)))

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """The shape that these broadcast to, as they must."""
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, dim in enumerate(shape, rank - len(shape)):
                result[axis] = self._broadcast_dim(result[axis], dim)
        return tuple(result)

    def mapped(
        self, operands: Sequence[SymbolicTensor], dtype: DType, function: Callable[..., Element]
    ) -> SymbolicTensor:
        """Apply a function to the elements of operands that are broadcast against each other."""
        shape = self.broadcast([each.shape for each in operands])

        def element(index: Index) -> Element:
            return function(*(each.at(self.theory.broadcast_index(each, index, shape)) for each in operands))

        return self.tensor(dtype, shape, element)

    def same_shapes(self, a: Sequence[Dim], b: Sequence[Dim]) -> Truth:
        """Whether two shapes are equal."""
        return len(a) == len(b) and all_of(map(self.theory.integers.equal, a, b))

    def _broadcast_dim(self, a: Dim, b: Dim) -> Dim:
        integers, logic = self.theory.integers, self.theory.logic
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        are_equal = integers.equal(a, b)
        self.scope.require(any_of([are_equal, integers.equal(a, 1), integers.equal(b, 1)]))
        if not isinstance(a, Symbol) or not isinstance(b, Symbol):
            return b if isinstance(a, Symbol) else a
        if logic.resolve(are_equal) is True:
            return a
        return integers.choose(logic.resolve(integers.equal(a, 1)), b, a)


Meaning: TypeAlias = Callable[[Operation], SymbolicTensor | list[SymbolicTensor]]
M = TypeVar("M", bound=Meaning)


class Known(NamedTuple):
    """A meaning, and the attributes that it takes into account. A node with any other is not understood."""

    meaning: Meaning
    attributes: frozenset[str]


MEANINGS: dict[str, Known] = {}


def means(types: str, attributes: str = "") -> Callable[[M], M]:
    """Register a function as the meaning of some ONNX operators. Both lists are words with spaces between."""

    def register(meaning: M) -> M:
        MEANINGS.update(dict.fromkeys(types.split(), Known(meaning, frozenset(attributes.split()))))
        return meaning

    return register
