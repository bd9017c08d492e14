"""Operators that work element by element, and the sources: Const and Data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gerewrite.ir.desc import UNKNOWN, DType, Facts, tracks_data
from gerewrite.ir.dims import Dim, lower_bound
from gerewrite.ir.tensor import Tensor
from gerewrite.ops import algebra
from gerewrite.ops.algebra import at_most, broadcast, common_dtype, with_data
from gerewrite.ops.portable import REQUIRED, Mismatch, portable

BOOL = np.dtype(bool)


@portable("Const", "", value=REQUIRED)
def _const(*, value: Any) -> Facts:
    return Tensor.of(value).facts()


@portable("Data", "", index=None)
def _data(*, index: int | None) -> Facts:
    return UNKNOWN


@portable("Identity", "x", elementwise=True)
def _identity(x: Facts) -> Facts:
    return x


@portable("Sqrt Reciprocal Erf Exp Log Sin Cos Tan Atan Floor Ceil Round Sign", "x", elementwise=True)
@portable("Relu Sigmoid Tanh Softplus Softsign HardSwish Mish", "x", elementwise=True)
@portable("LeakyRelu", "x", elementwise=True, alpha=0.01)
@portable("Elu", "x", elementwise=True, alpha=1.0)
@portable("HardSigmoid", "x", elementwise=True, alpha=0.2, beta=0.5)
@portable("Gelu", "x", elementwise=True, approximate="none")
def _unary(x: Facts, **attrs: Any) -> Facts:
    return Facts(x.dtype, x.shape)


@portable("Clip", "x min? max?", elementwise=True)
def _clip(x: Facts, low: Facts | None, high: Facts | None) -> Facts:
    return Facts(common_dtype(x, low, high), x.shape)


@portable("PRelu", "x slope")
def _prelu(x: Facts, slope: Facts) -> Facts:
    # By the specification only the slope is broadcast, but onnxruntime broadcasts `x` too.
    return Facts(common_dtype(x, slope), broadcast([x.shape, slope.shape]))


@portable("Pow", "x y", elementwise=True)
def _pow(x: Facts, y: Facts) -> Facts:
    return Facts(x.dtype, broadcast([x.shape, y.shape]))


@portable("Cast", "x", elementwise=True, to=REQUIRED)
def _cast(x: Facts, *, to: DType) -> Facts:
    if x.data is None or to.kind not in "iu":
        return Facts(to, x.shape)
    return with_data(to, x.shape, [int(item) if isinstance(item, bool) else item for item in x.data])


@portable("Where", "condition:bool x y", elementwise=True)
def _where(condition: Facts, x: Facts, y: Facts) -> Facts:
    if condition.dtype is not None and condition.dtype != BOOL:
        raise Mismatch(f"the condition is {condition.dtype.name}, not bool")
    return _map(
        lambda c, a, b: (a if a == b else None) if c is None else a if c else b, common_dtype(x, y), [condition, x, y]
    )


def _map(function: Callable[..., Any], dtype: DType | None, inputs: Sequence[Facts]) -> Facts:
    """Broadcast the inputs, and apply `function` to their elements where those are tracked."""
    shape = broadcast([facts.shape for facts in inputs])
    if all(facts.data is None for facts in inputs) or not tracks_data(dtype, shape):
        return Facts(dtype, shape)
    arrays = [array for facts in inputs if (array := algebra.as_array(facts)) is not None]
    if len(arrays) < len(inputs):
        return Facts(dtype, shape)
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    return with_data(dtype, shape, list(map(function, *columns)))


def _define(name: str, ports: str, function: Callable[..., Any], result: DType | None = None) -> None:
    """Define an operator whose operands share a dtype. `function` computes one element."""

    def element(*items: Dim | None) -> Any:
        if any(item is None for item in items):
            return None
        return functools.reduce(function, items) if ports == "xs*" else function(*items)

    def infer(*inputs: Facts) -> Facts:
        dtype = common_dtype(*inputs)
        return _map(element, dtype if result is None else result, inputs)

    commutative = name in ("Add", "Mul", "Max", "Min", "Sum", "Equal", "And", "Or")
    portable(name, ports, commutative=commutative, elementwise=True)(infer)


def _truncating_divide(a: Dim, b: Dim) -> Dim | None:
    if isinstance(a, int) and isinstance(b, int):
        return None if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return a // b if lower_bound(a) >= 0 and lower_bound(b) >= 0 and b != 0 else None


def _less(a: Dim, b: Dim) -> bool | None:
    return True if at_most(a + 1, b) else False if at_most(b, a) else None


def _at_least(a: Dim, b: Dim) -> bool | None:
    return None if (less := _less(a, b)) is None else not less


def _equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


_define("Abs", "x", lambda a: a if lower_bound(a) >= 0 else -a if isinstance(a, int) else None)
_define("Neg", "x", operator.neg)
_define("Add", "x y", operator.add)
_define("Sub", "x y", operator.sub)
_define("Mul", "x y", operator.mul)
_define("Div", "x y", _truncating_divide)
_define("Sum", "xs*", operator.add)
_define("Max", "xs*", algebra.maximum)
_define("Min", "xs*", algebra.minimum)
_define("Not", "x:bool", operator.not_)
_define("And", "x:bool y:bool", operator.and_)
_define("Or", "x:bool y:bool", operator.or_)
_define("Equal", "x y", _equal, BOOL)
_define("Less", "x y", _less, BOOL)
_define("Greater", "x y", lambda a, b: _less(b, a), BOOL)
_define("GreaterOrEqual", "x y", _at_least, BOOL)
_define("LessOrEqual", "x y", lambda a, b: _at_least(b, a), BOOL)
