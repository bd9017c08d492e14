"""The arguments of a call of a portable operator: literals, attributes, and the types that result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.errors import ArgumentError, SpellingError
from gerewrite.ir.attrs import freeze
from gerewrite.ir.desc import MAX_DATA, DType, Facts, as_dtype, is_float
from gerewrite.ir.dims import Symbol
from gerewrite.ir.internals import tensor_of
from gerewrite.ir.operator import Operand
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Content, Portable

# What malformed attributes and operands make a reader raise. It includes `Inapplicable`.
MALFORMED = (TypeError, ValueError, IndexError, KeyError, AttributeError, ArithmeticError)


def infer_call(op: Portable, inputs: Sequence[Facts | None], attrs: Mapping[str, Any]) -> Sequence[Facts]:
    """Run an operator's inference. May raise `Mismatch`."""
    result = op.infer(*inputs, **attrs)
    return (result,) if isinstance(result, Facts) else result


def with_scales(op: Portable, operands: Sequence[Value | None], inputs: Sequence[Facts | None]) -> list[Facts | None]:
    """`inputs`, with the elements of each constant at a port that takes scales. Facts carry only integers otherwise."""
    known = list(inputs)
    for index, (value, facts) in enumerate(zip(operands, inputs, strict=True)):
        if value is None or facts is None or op.port(index).content is not Content.SCALES:
            continue
        tensor = tensor_of(value)
        if tensor is not None and len(tensor.shape) == 1 and tensor.shape[0] <= MAX_DATA:
            array = tensor.array()
            known[index] = facts if array is None else facts._replace(data=tuple(array.tolist()))
    return known


def plain_attrs(op: Portable, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as given in a call, in the forms that readers produce."""
    plain = {}
    for key, value in attrs.items():
        if isinstance(value, Value):
            if value.const is None:
                raise SpellingError(f"{key}= of {op!r} must be constant, and {value.name!r} is not")
            value = value.const
        if key == "to":
            value = as_dtype(value)
        elif key != "value":
            value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            if key in ("axes", "perm", "split") and isinstance(value, int):
                value = [value]
            value = freeze(value)
            _require_numbers(value, f"{key}= of {op!r}")
        plain[key] = value
    return plain


def literals(
    operands: Sequence[Any], fixed_dtype: Callable[[int], DType | None], constant: Callable[[Any], Any]
) -> list[Any]:
    """The operands, with a `constant` made of each number, list and array among them."""
    values: list[Any] = list(operands)
    for index, operand in enumerate(operands):
        if operand is not None and not isinstance(operand, Operand):
            siblings = [o for i, o in enumerate(operands) if isinstance(o, Operand) and fixed_dtype(i) is None]
            values[index] = constant(literal(operand, fixed_dtype(index), siblings))
    return values


def literal(operand: Any, dtype: DType | None, siblings: Sequence[Any]) -> Any:
    """An array keeps its dtype. A number or a list takes `dtype`, or else that of its siblings."""
    if isinstance(operand, np.ndarray):
        return operand
    _require_numbers(operand, "a constant")
    exact = np.asarray(operand)
    if exact.dtype.kind not in "biuf" and not is_float(exact.dtype):
        raise ArgumentError(f"an operand is a value, a number or an array, not {operand!r:.80}")
    if dtype is None:
        if not siblings:
            return operand
        dtype = next((sibling.dtype for sibling in siblings if sibling.dtype is not None), None)
        if dtype is None:
            raise SpellingError(f"{operand!r} takes the dtype of the other operand, which is unknown")
    with np.errstate(all="ignore"):
        array = exact.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(array, exact):
        raise SpellingError(f"{operand!r} is not a value of {dtype.name}, the dtype it must have here")
    return array


def _require_numbers(value: object, what: str) -> None:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, Symbol):
            raise SpellingError(f"{what} cannot hold the symbolic dim {item}")
