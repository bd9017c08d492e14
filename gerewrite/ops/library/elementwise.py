"""Operators that work element by element, and the sources: Const and Data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from gerewrite.ir.desc import UNKNOWN, DType, Facts, tracks_data
from gerewrite.ir.dims import Dim, lower_bound
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import algebra
from gerewrite.ops.algebra import at_most, broadcast, common_dtype, with_data
from gerewrite.ops.declaration import Condition, Flag, declare
from gerewrite.ops.portable import Mismatch, op
from gerewrite.ops.sites import BOOL, F16, F32, F64, I32, I64, OperandSource, Type, broadcast_operands

ELEMENTWISE, COMMUTATIVE, CONFINES = Trait.ELEMENTWISE, Trait.COMMUTATIVE, Trait.CONFINES
NAN_UNSPECIFIED = Trait.NAN_UNSPECIFIED


@declare("Const", onnx=None)
def _const(*, value: object) -> Facts:
    return Tensor.of(value).facts()


@declare("Data", onnx=None)
def _data(*, index: int | None = None) -> Facts:
    return UNKNOWN


@declare("Identity", ELEMENTWISE | CONFINES | Trait.REARRANGES)
def _identity(x: Facts) -> Facts:
    return x


@declare("Log Tan Atan Mish", ELEMENTWISE)
@declare("Sqrt Reciprocal Erf Exp Sin Cos Floor Ceil Round Sigmoid Tanh Softplus Softsign", ELEMENTWISE | CONFINES)
@declare("Relu Sign", ELEMENTWISE | CONFINES | NAN_UNSPECIFIED)
@declare("HardSwish", ELEMENTWISE | NAN_UNSPECIFIED | Trait.FLOAT32_CONSTANTS)
def _same_type(x: Facts) -> Facts:
    return Facts(x.dtype, x.shape)


@declare("LeakyRelu", ELEMENTWISE)
def _leaky_relu(x: Facts, *, alpha: float = 0.01) -> Facts:
    return _same_type(x)


@declare("Elu", ELEMENTWISE | NAN_UNSPECIFIED)
def _elu(x: Facts, *, alpha: float = 1.0) -> Facts:
    return _same_type(x)


@declare("HardSigmoid", ELEMENTWISE | CONFINES | NAN_UNSPECIFIED)
def _hard_sigmoid(x: Facts, *, alpha: float = 0.2, beta: float = 0.5) -> Facts:
    return _same_type(x)


@declare("Gelu", ELEMENTWISE | Trait.FLOAT32_CONSTANTS)
def _gelu(x: Facts, *, approximate: Literal["none", "tanh"] = "none") -> Facts:
    return _same_type(x)


def _swish_body(x: Value, *, alpha: float) -> list[Value]:
    return [x * op.Sigmoid(x if alpha == 1 else x * alpha)]


@declare("Swish", ELEMENTWISE, body=_swish_body)
def _swish(x: Facts, *, alpha: float = 1.0) -> Facts:
    return _same_type(x)


@declare("IsNaN", ELEMENTWISE, operands=lambda site, want: site.operand(0, site.pick("of", (F32, F16)), want.shape))
def _is_nan(x: Facts) -> Facts:
    return Facts(BOOL, x.shape)


@declare(
    "BitwiseNot", ELEMENTWISE, operands=lambda site, want: site.operand(0, site.pick("of", (I32, I64)), want.shape)
)
def _bitwise_not(x: Facts) -> Facts:
    return _same_type(x)


def _mod_operands(site: OperandSource, want: Type) -> None:
    dtype = site.operand(0, site.pick("of", (I64, I32)), want.shape).dtype
    site.constant(1, site.pick("divisor", (3, -2, 1)), dtype)


@declare("Mod", ELEMENTWISE, operands=_mod_operands)
def _mod(a: Facts, b: Facts, *, fmod: Flag = 0) -> Facts:
    """The remainder has the sign of `b`, or with `fmod` that of `a`."""
    return Facts(common_dtype(a, b), broadcast([a.shape, b.shape]))


def _clip_operands(site: OperandSource, want: Type) -> None:
    dtype = site.operand(0, *want).dtype
    low = site.pick("low", (0, -1, 1, -3, 4))
    high = low + site.pick("width", (6, 1, 2, 0))
    for port, bound in ((1, low), (2, high)):
        if site.has(port) and site.maybe(f"{port}.variable", 0.1):
            site.operand(port, dtype, (), const=0)
        else:
            site.constant(port, bound, dtype)


@declare("Clip", ELEMENTWISE | CONFINES | NAN_UNSPECIFIED, operands=_clip_operands)
def _clip(x: Facts, min: Facts | None = None, max: Facts | None = None) -> Facts:
    return Facts(common_dtype(x, min, max), x.shape)


def _prelu_operands(site: OperandSource, want: Type) -> None:
    dtype, shape = site.operand(0, *want)
    site.operand(1, dtype, site.broadcastable("slope", shape, may_widen=False))


@declare("PRelu", operands=_prelu_operands)
def _prelu(x: Facts, slope: Facts) -> Facts:
    # By the specification only the slope is broadcast, but onnxruntime broadcasts `x` too.
    return Facts(common_dtype(x, slope), broadcast([x.shape, slope.shape]))


@declare("Pow", ELEMENTWISE | CONFINES)
def _pow(x: Facts, y: Facts) -> Facts:
    return Facts(x.dtype, broadcast([x.shape, y.shape]))


def grow_cast(site: OperandSource, want: Type, key: str = "to") -> None:
    """A Cast gives the wanted dtype, or goes back to where the first one began, or changes nothing."""
    sources = {F32: 5, F16: 3, F64: 3, I32: 3, I64: 3, BOOL: 1, np.dtype("int8"): 1, np.dtype("uint8"): 1}
    source = site.operand(0, site.weighted("from", sources), want.shape).dtype
    first = site.earlier.setdefault("first dtype", source)
    site.attr(key, lambda: site.pick("which", (want.dtype, first, source), (5, 3, 1)))


@declare("Cast", ELEMENTWISE | CONFINES, operands=grow_cast)
def _cast(x: Facts, *, to: DType) -> Facts:
    if x.data is None or to.kind not in "iu":
        return Facts(to, x.shape)
    return with_data(to, x.shape, [int(item) if isinstance(item, bool) else item for item in x.data])


def _where_operands(site: OperandSource, want: Type) -> None:
    shape = broadcast_operands(site, want, [1, 2]).shape
    site.operand(0, BOOL, site.broadcastable("condition", shape))


@declare("Where", ELEMENTWISE | CONFINES, operands=_where_operands)
def _where(condition: Condition, x: Facts, y: Facts) -> Facts:
    if condition.dtype is not None and condition.dtype != BOOL:
        raise Mismatch(f"the condition is {condition.dtype.name}, not bool")
    return _map(_choose, common_dtype(x, y), [condition, x, y])


def _choose(condition: Dim | None, x: Dim | None, y: Dim | None) -> Dim | None:
    if condition is None:
        return x if x == y else None
    return x if condition else y


def _map(function: Callable[..., Dim | None], dtype: DType | None, inputs: Sequence[Facts]) -> Facts:
    """Broadcast the inputs, and apply `function` to their elements where those are tracked."""
    shape = broadcast([facts.shape for facts in inputs])
    if all(facts.data is None for facts in inputs) or not tracks_data(dtype, shape):
        return Facts(dtype, shape)
    arrays = [array for facts in inputs if (array := algebra.as_array(facts)) is not None]
    if len(arrays) < len(inputs):
        return Facts(dtype, shape)
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    return with_data(dtype, shape, list(map(function, *columns)))


def _compute(function: Callable[..., Dim | None], *inputs: Facts, result: DType | None = None) -> Facts:
    """The result of an operator whose operands share a dtype. `function` computes one element from known ones."""

    def element(*items: Dim | None) -> Dim | None:
        return None if any(item is None for item in items) else function(*items)

    dtype = common_dtype(*inputs)
    return _map(element, dtype if result is None else result, inputs)


def _unary(name: str, function: Callable[[Dim], Dim | None], traits: Trait) -> None:
    @declare(name, ELEMENTWISE | traits)
    def infer(x: Facts) -> Facts:
        return _compute(function, x)


def _binary(name: str, function: Callable[[Dim, Dim], Dim | None], traits: Trait = Trait.NONE) -> None:
    @declare(name, ELEMENTWISE | traits)
    def infer(x: Facts, y: Facts) -> Facts:
        return _compute(function, x, y)


def _variadic(name: str, function: Callable[[Dim, Dim], Dim], traits: Trait = Trait.NONE) -> None:
    @declare(name, ELEMENTWISE | COMMUTATIVE | traits)
    def infer(*xs: Facts) -> Facts:
        return _compute(lambda *items: functools.reduce(function, items), *xs)


def _compared_operands(site: OperandSource, want: Type) -> None:
    broadcast_operands(site, Type(site.some_dtype(), want.shape), site.ports)


def _comparison(name: str, function: Callable[[Dim, Dim], bool | None], traits: Trait = Trait.NONE) -> None:
    @declare(name, ELEMENTWISE | traits, operands=_compared_operands)
    def infer(x: Facts, y: Facts) -> Facts:
        return _compute(function, x, y, result=BOOL)


def _logical_operands(site: OperandSource, want: Type) -> None:
    broadcast_operands(site, Type(BOOL, want.shape), site.ports)


@declare("Not", ELEMENTWISE, operands=_logical_operands)
def _not(x: Condition) -> Facts:
    return _compute(operator.not_, x)


@declare("And", ELEMENTWISE | COMMUTATIVE, operands=_logical_operands)
def _and(x: Condition, y: Condition) -> Facts:
    return _compute(operator.and_, x, y)


@declare("Or", ELEMENTWISE | COMMUTATIVE, operands=_logical_operands)
def _or(x: Condition, y: Condition) -> Facts:
    return _compute(operator.or_, x, y)


def _absolute(a: Dim) -> Dim | None:
    if lower_bound(a) >= 0:
        return a
    return -a if isinstance(a, int) else None


def _truncating_divide(a: Dim, b: Dim) -> Dim | None:
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        quotient = abs(a) // abs(b)
        return quotient if (a < 0) == (b < 0) else -quotient
    return a // b if lower_bound(a) >= 0 and lower_bound(b) >= 0 else None


def _less(a: Dim, b: Dim) -> bool | None:
    if at_most(a + 1, b):
        return True
    return False if at_most(b, a) else None


def _at_least(a: Dim, b: Dim) -> bool | None:
    less = _less(a, b)
    return None if less is None else not less


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if _less(a, b) or _less(b, a) else None


_unary("Abs", _absolute, CONFINES)
_unary("Neg", lambda a: -a, CONFINES)
_binary("Add", operator.add, COMMUTATIVE)
_binary("Sub", operator.sub)
_binary("Mul", operator.mul, COMMUTATIVE | CONFINES)
_binary("Div", _truncating_divide, CONFINES)
_variadic("Sum", operator.add)
_variadic("Max", algebra.maximum, CONFINES | NAN_UNSPECIFIED)
_variadic("Min", algebra.minimum, CONFINES | NAN_UNSPECIFIED)
_comparison("Equal", _equal, COMMUTATIVE)
_comparison("Less", _less)
_comparison("Greater", lambda a, b: _less(b, a))
_comparison("GreaterOrEqual", _at_least)
_comparison("LessOrEqual", lambda a, b: _at_least(b, a))
