"""Runs a function of portable operators on types alone, to learn the types of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gerewrite.ir import protocols
from gerewrite.ir.desc import UNKNOWN, DType, Facts
from gerewrite.ir.dims import Shape
from gerewrite.ir.operator import Operand, Operator, building
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.ops.calls import infer_call, literals, plain_attrs
from gerewrite.ops.portable import Inapplicable, Portable


class NativeOperatorError(Exception):
    """The function used a native operator, whose types only its dialect can tell."""


class Abstract(Operand):
    """Stands for any value that has these facts."""

    __slots__ = ("facts",)
    is_const = False
    const = None

    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    @property
    def dtype(self) -> DType | None:
        """As on a value."""
        return self.facts.dtype

    @property
    def shape(self) -> Shape | None:
        """As on a value."""
        return self.facts.shape

    @property
    def rank(self) -> int | None:
        """As on a value."""
        return None if self.facts.shape is None else len(self.facts.shape)

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder:
        return _INFERRING


def _abstract_constant(array: object) -> Abstract:
    return Abstract(Tensor.of(array).facts())


class _Inferring:
    def call(self, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        if not isinstance(op, Portable):
            raise NativeOperatorError
        operands, given = op.bind(args, {key: value for key, value in attrs.items() if key not in ("name", "outputs")})
        op.require_operands(operands)
        inputs = literals(operands, lambda index: op.port(index).dtype, _abstract_constant)
        complete = op.complete(inputs, plain_attrs(op, given))
        results = infer_call(op, [operand and operand.facts for operand in inputs], complete)
        results = results[: op.output_count(complete, attrs.get("outputs"))]
        return Abstract(results[0]) if len(results) == 1 else tuple(map(Abstract, results))


_INFERRING = _Inferring()


# What a meaning is run on: stand-ins to infer types, and values to build nodes.
Input = Abstract | Value


def shape_of(operand: Input) -> Shape:
    """The shape of an operand, for a meaning that cannot be written without it."""
    if operand.shape is None:
        raise Inapplicable("the rank of an operand is not known")
    return operand.shape


def rank_of(operand: Input) -> int:
    """The rank of an operand, for a meaning that cannot be written without it."""
    return len(shape_of(operand))


def dtype_of(operand: Input) -> DType:
    """The dtype of an operand, for a meaning that cannot be written without it."""
    dtype = operand.dtype
    if dtype is None:
        raise Inapplicable("the dtype of an operand is not known")
    return dtype


def run(function: Callable[..., Any], inputs: Sequence[Facts | None]) -> list[Facts]:
    """The facts of what `function` returns for operands that have these. May raise `Mismatch`."""
    with building(_INFERRING):
        results = function(*(facts and Abstract(facts._replace(format=None)) for facts in inputs))
    listed = results if isinstance(results, tuple | list) else (results,)
    return [UNKNOWN if result is None else result.facts for result in listed]
