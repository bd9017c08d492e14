"""What most rules ask of the values that they have matched."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gerewrite.analysis.input_bounds import bounded_facts, range_of
from gerewrite.errors import ArgumentError
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.ir.dims import bounds_of as bounds_of_dim
from gerewrite.ir.node import Application
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value
from gerewrite.rewrite.guards import has_one_reader
from gerewrite.rewrite.rules import require


def call_of(value: Value | None) -> Application | None:
    """The portable operator that makes a value, with its operands and attributes; None if there is none."""
    return None if value is None or value.producer is None else value.producer.portable()


def as_scalar(value: Value | None) -> float | None:
    """The number that a constant of one element holds, or None."""
    if value is None or not value.is_const or any(dim != 1 for dim in value.shape or ()) or value.const is None:
        return None
    number: float = value.const.item()
    return number


def as_ints(dims: Sequence[Dim | None] | None) -> list[int] | None:
    """A value's `shape` or `elements` as a list of numbers; None if any is a symbol or is unknown."""
    numbers = [dim for dim in dims or () if isinstance(dim, int)]
    return numbers if dims is not None and len(numbers) == len(dims) else None


def is_float(value: Value) -> bool:
    """Whether a value has a floating-point dtype of at least 16 bits."""
    return value.dtype is not None and (value.dtype.kind == "f" or value.dtype.name == "bfloat16")


def is_positive(dim: Dim) -> bool:
    """Whether a size is certainly not 0."""
    return dim.is_positive if isinstance(dim, Symbol) else dim > 0


def bounds_of(number: Value | Dim) -> tuple[int, int]:
    """The least and the most that a size can be, or an element of an integer or bool value.

    It goes by `--assume`, by constants and inferred elements, and else by the dtype. It does not look at operators.
    """
    if not isinstance(number, Value):
        return bounds_of_dim(number)
    dtype = number.dtype
    if dtype is None or dtype.kind not in "iub":
        raise ArgumentError(f"bounds_of takes integers, and not {number!r}")
    limits = (0, 1) if dtype.kind == "b" else range_of(dtype)
    if (array := number.const) is not None:
        return (int(array.min()), int(array.max())) if array.size else (0, 0)
    if not (elements := number.elements) or None in elements:
        return bounded_facts(number).bounds or limits
    ends = [end for element in elements if element is not None for end in bounds_of_dim(element)]
    # What does not fit its dtype wraps round.
    return (min(ends), max(ends)) if limits[0] <= min(ends) and max(ends) <= limits[1] else limits


def size_in_bytes(value: Value) -> int | None:
    """The size of a tensor, or None unless its dtype and all its dims are known."""
    shape = as_ints(value.shape)
    return None if shape is None or value.dtype is None else math.prod(shape) * value.dtype.itemsize


def require_one_reader(value: Value) -> None:
    """In a rule: decline if a value that the rewrite should save would still have to be computed."""
    require(has_one_reader(value), f"{value.name!r} has other readers")


def first_opset(op: Operator) -> int | None:
    """The opset that brought ONNX's operator of the same name; None if the installed ONNX has none."""
    # Importing ONNX takes long, and a run on a GE graph may not need it.
    from gerewrite.dialects.onnx import schemas

    return schemas.first_opsets(op.domain).get(op.name)
