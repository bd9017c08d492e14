"""Operators that work element by element, and the sources: Const and Data."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gerewrite.ir.desc import UNKNOWN, DType, Facts, tracks_data
from gerewrite.ir.dims import Dim, lower_bound
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import algebra
from gerewrite.ops.algebra import at_most, broadcast, common_dtype, with_data
from gerewrite.ops.declaration import GE, Condition, Flag, declare
from gerewrite.ops.library.movement import RESHAPING
from gerewrite.ops.portable import Mismatch, op
from gerewrite.ops.sites import BOOL, F16, F32, F64, I32, I64, OperandSource, Type, broadcast_operands

# A function of one number, with a range that random inputs cover.
CURVE = Trait.ELEMENTWISE | Trait.CONFINES | Trait.REACHES_ENDS
UP_TO_ONE, NEVER_NEGATIVE = (-1, 1), (0, math.inf)
# Where rounding to a whole number jumps, in one mode or another.
HALVES = (0.5, 1.5, 2.5, -0.5, 1.0)

# GE has these besides, and they tell 0 from -0 as Reciprocal does.
declare("Inv Rsqrt", native=GE, signed_zero_ports=(0,))
declare("Atan2", native=GE, signed_zero_ports=(0, 1))


@declare("Const", Trait.OWN_DTYPE, in_onnx=False)
def _const(*, value: object) -> Facts:
    return Tensor.of(value).facts()


@declare("Data", Trait.OWN_DTYPE, in_onnx=False)
def _data(*, index: int | None = None) -> Facts:
    return UNKNOWN


@declare("Identity", Trait.ELEMENTWISE | RESHAPING)
def _identity(x: Facts) -> Facts:
    return x


@declare("Atan", Trait.ELEMENTWISE)
@declare("Tan", Trait.ELEMENTWISE | Trait.PERIODIC)
@declare("Sin", CURVE | Trait.PERIODIC | Trait.ROUNDS_ALIKE, result_range=UP_TO_ONE)
@declare("Cos", CURVE | Trait.PERIODIC | Trait.IGNORES_ZERO_SIGN | Trait.ROUNDS_ALIKE, result_range=UP_TO_ONE)
@declare("Floor Ceil Round", CURVE | Trait.JUMPS | Trait.EXACT, steps_at=HALVES)
@declare("Sign", CURVE | Trait.JUMPS | Trait.NAN_UNSPECIFIED, steps_at=(0.0,), result_range=UP_TO_ONE)
@declare("Sqrt", CURVE | Trait.ROUNDS_ALIKE, inverse=lambda y: y * y, result_range=NEVER_NEGATIVE)
@declare(
    "Reciprocal",
    Trait.ELEMENTWISE | Trait.CONFINES | Trait.POLE | Trait.ROUNDS_ALIKE,
    inverse=lambda y: 1 / y,
    signed_zero_ports=(0,),
)
@declare("Log", Trait.ELEMENTWISE | Trait.POLE | Trait.IGNORES_ZERO_SIGN | Trait.ROUNDS_ALIKE, inverse=math.exp)
@declare(
    "Exp",
    CURVE | Trait.EXPONENTIAL | Trait.SATURATES | Trait.IGNORES_ZERO_SIGN | Trait.KEEPS_NAN | Trait.ROUNDS_ALIKE,
    inverse=math.log,
    result_range=NEVER_NEGATIVE,
)
@declare("Erf", CURVE | Trait.SATURATES | Trait.ROUNDS_ALIKE, result_range=UP_TO_ONE)
@declare(
    "Tanh", CURVE | Trait.SATURATES | Trait.KEEPS_NAN | Trait.ROUNDS_ALIKE, inverse=math.atanh, result_range=UP_TO_ONE
)
@declare(
    "Sigmoid",
    CURVE | Trait.SATURATES | Trait.IGNORES_ZERO_SIGN | Trait.KEEPS_NAN | Trait.ROUNDS_ALIKE,
    inverse=lambda y: math.log(y / (1 - y)),
    result_range=(0, 1),
)
@declare("Softplus", CURVE | Trait.SATURATES | Trait.IGNORES_ZERO_SIGN | Trait.KEEPS_NAN, result_range=NEVER_NEGATIVE)
@declare("Softsign", CURVE, result_range=UP_TO_ONE)
@declare("Relu", CURVE | Trait.EXACT | Trait.NAN_UNSPECIFIED, steps_at=(0.0,))
@declare("Mish", Trait.ELEMENTWISE | Trait.SATURATES)
@declare("HardSwish", Trait.ELEMENTWISE | Trait.NAN_UNSPECIFIED | Trait.FLOAT32_CONSTANTS)
def _same_type(x: Facts) -> Facts:
    return Facts(x.dtype, x.shape)


@declare("LeakyRelu", Trait.ELEMENTWISE, steps_at=(0.0,))
def _leaky_relu(x: Facts, *, alpha: float = 0.01) -> Facts:
    return _same_type(x)


@declare("Elu", Trait.ELEMENTWISE | Trait.NAN_UNSPECIFIED | Trait.SATURATES)
def _elu(x: Facts, *, alpha: float = 1.0) -> Facts:
    return _same_type(x)


@declare("HardSigmoid", CURVE | Trait.IGNORES_ZERO_SIGN | Trait.NAN_UNSPECIFIED, result_range=(0, 1))
def _hard_sigmoid(x: Facts, *, alpha: float = 0.2, beta: float = 0.5) -> Facts:
    return _same_type(x)


@declare("Gelu", Trait.ELEMENTWISE | Trait.FLOAT32_CONSTANTS | Trait.SATURATES)
def _gelu(x: Facts, *, approximate: Literal["none", "tanh"] = "none") -> Facts:
    return _same_type(x)


def _swish_body(x: Value, *, alpha: float) -> list[Value]:
    return [x * op.Sigmoid(x if alpha == 1 else x * alpha)]


@declare("Swish", Trait.ELEMENTWISE | Trait.SATURATES, body=_swish_body)
def _swish(x: Facts, *, alpha: float = 1.0) -> Facts:
    return _same_type(x)


@declare(
    "IsNaN",
    Trait.ELEMENTWISE | Trait.OWN_DTYPE,
    operands=lambda site, want: site.operand(0, site.pick("of", (F32, F16)), want.shape),
)
def _is_nan(x: Facts) -> Facts:
    return Facts(BOOL, x.shape)


@declare(
    "BitwiseNot",
    Trait.ELEMENTWISE,
    operands=lambda site, want: site.operand(0, site.pick("of", (I32, I64)), want.shape),
)
def _bitwise_not(x: Facts) -> Facts:
    return _same_type(x)


def _mod_operands(site: OperandSource, want: Type) -> None:
    dtype = site.operand(0, site.pick("of", (I64, I32)), want.shape).dtype
    site.constant(1, site.pick("divisor", (3, -2, 1)), dtype)


@declare(
    "Mod",
    Trait.ELEMENTWISE | Trait.DIVIDES | Trait.THRESHOLD | Trait.PERIODIC | Trait.KEEPS_MAGNITUDE,
    operands=_mod_operands,
    period_port=1,
)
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


@declare("Clip", CURVE | Trait.THRESHOLD | Trait.EXACT | Trait.NAN_UNSPECIFIED, operands=_clip_operands)
def _clip(x: Facts, min: Facts | None = None, max: Facts | None = None) -> Facts:
    return Facts(common_dtype(x, min, max), x.shape)


def _prelu_operands(site: OperandSource, want: Type) -> None:
    dtype, shape = site.operand(0, *want)
    site.operand(1, dtype, site.broadcastable("slope", shape, may_widen=False))


@declare("PRelu", Trait.KEEPS_MAGNITUDE, operands=_prelu_operands, steps_at=(0.0,))
def _prelu(x: Facts, slope: Facts) -> Facts:
    # By the specification only the slope is broadcast, but onnxruntime broadcasts `x` too.
    return Facts(common_dtype(x, slope), broadcast([x.shape, slope.shape]))


@declare("Pow", CURVE | Trait.ROUNDS_ALIKE, inverses=(lambda y, exponent: math.pow(y, 1 / exponent),))
def _pow(x: Facts, y: Facts) -> Facts:
    return Facts(x.dtype, broadcast([x.shape, y.shape]))


def grow_cast(site: OperandSource, want: Type, key: str = "to") -> None:
    """A Cast gives the wanted dtype, or goes back to where the first one began, or changes nothing."""
    sources = {F32: 5, F16: 3, F64: 3, I32: 3, I64: 3, BOOL: 1, np.dtype("int8"): 1, np.dtype("uint8"): 1}
    source = site.operand(0, site.weighted("from", sources), want.shape).dtype
    first = site.earlier.setdefault("first dtype", source)
    site.attr(key, lambda: site.pick("which", (want.dtype, first, source), (5, 3, 1)))


@declare(
    "Cast",
    CURVE | Trait.CASTS | Trait.LINEAR | Trait.KEEPS_MASK | Trait.OWN_DTYPE,
    operands=grow_cast,
    steps_at=HALVES,
    int32_ports=(0,),
)
def _cast(x: Facts, *, to: DType) -> Facts:
    if x.data is None or to.kind not in "iu":
        return Facts(to, x.shape)
    return with_data(to, x.shape, [int(item) if isinstance(item, bool) else item for item in x.data])


def _where_operands(site: OperandSource, want: Type) -> None:
    shape = broadcast_operands(site, want, [1, 2]).shape
    site.operand(0, BOOL, site.broadcastable("condition", shape))


@declare(
    "Where",
    Trait.ELEMENTWISE | Trait.CONFINES | Trait.SELECTS | Trait.KEEPS_MASK | Trait.COMPUTES_NOTHING,
    operands=_where_operands,
)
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


def _unary(name: str, function: Callable[[Dim], Dim | None], traits: Trait, **known: Any) -> None:
    @declare(name, CURVE | Trait.EXACT | traits, **known)
    def infer(x: Facts) -> Facts:
        return _compute(function, x)


def _arithmetic(name: str, function: Callable[[Dim, Dim], Dim | None], traits: Trait, **known: Any) -> None:
    @declare(name, Trait.ELEMENTWISE | Trait.LINEAR | Trait.REACHES_ENDS | Trait.EXACT | traits, **known)
    def infer(x: Facts, y: Facts) -> Facts:
        return _compute(function, x, y)


def _variadic(name: str, function: Callable[[Dim, Dim], Dim], traits: Trait) -> None:
    @declare(name, Trait.ELEMENTWISE | Trait.COMMUTATIVE | traits)
    def infer(*xs: Facts) -> Facts:
        return _compute(lambda *items: functools.reduce(function, items), *xs)


def _compared_operands(site: OperandSource, want: Type) -> None:
    broadcast_operands(site, Type(site.some_dtype(), want.shape), site.ports)


def _comparison(name: str, function: Callable[[Dim, Dim], bool | None], traits: Trait = Trait.NONE) -> None:
    traits |= Trait.ELEMENTWISE | Trait.COMPARES | Trait.THRESHOLD | Trait.EXACT

    @declare(name, traits, operands=_compared_operands, int32_ports=(0, 1))
    def infer(x: Facts, y: Facts) -> Facts:
        return _compute(function, x, y, result=BOOL)


def _logical_operands(site: OperandSource, want: Type) -> None:
    broadcast_operands(site, Type(BOOL, want.shape), site.ports)


@declare("Not", Trait.ELEMENTWISE | Trait.EXACT, operands=_logical_operands)
def _not(x: Condition) -> Facts:
    return _compute(operator.not_, x)


@declare("And", Trait.ELEMENTWISE | Trait.COMMUTATIVE | Trait.EXACT, operands=_logical_operands)
def _and(x: Condition, y: Condition) -> Facts:
    return _compute(operator.and_, x, y)


@declare("Or", Trait.ELEMENTWISE | Trait.COMMUTATIVE | Trait.EXACT, operands=_logical_operands)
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


_unary("Abs", _absolute, Trait.IGNORES_ZERO_SIGN, steps_at=(0.0,))
_unary("Neg", lambda a: -a, Trait.LINEAR, inverse=operator.neg)
_arithmetic("Add", operator.add, Trait.COMMUTATIVE | Trait.ADDS | Trait.KEEPS_MASK, inverses=(operator.sub,) * 2)
_arithmetic("Sub", operator.sub, Trait.ADDS, inverses=(operator.add, lambda y, first: first - y))
_arithmetic("Mul", operator.mul, Trait.COMMUTATIVE | Trait.CONFINES, inverses=(operator.truediv,) * 2)
_arithmetic(
    "Div",
    _truncating_divide,
    Trait.DIVIDES | Trait.CONFINES,
    inverses=(operator.mul, lambda y, first: first / y),
    period_port=1,
    signed_zero_ports=(1,),
)
_variadic("Sum", operator.add, Trait.ADDS | Trait.ROUNDS_ALIKE)
_variadic("Max", algebra.maximum, CURVE | Trait.THRESHOLD | Trait.EXACT | Trait.NAN_UNSPECIFIED)
_variadic("Min", algebra.minimum, CURVE | Trait.THRESHOLD | Trait.EXACT | Trait.NAN_UNSPECIFIED)
_comparison("Equal", _equal, Trait.COMMUTATIVE)
_comparison("Less", _less)
_comparison("Greater", lambda a, b: _less(b, a))
_comparison("GreaterOrEqual", _at_least)
_comparison("LessOrEqual", lambda a, b: _at_least(b, a))
