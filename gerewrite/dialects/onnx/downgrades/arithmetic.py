"""Steps for the operators that work element by element, and for the dtypes that they have gained."""

from __future__ import annotations

import functools

import numpy as np

from gerewrite.dialects.onnx import schemas
from gerewrite.dialects.onnx.downgrades.calls import (
    FLOAT32,
    INT64,
    Downgrade,
    Results,
    at_least_float32,
    cast,
    changed,
    known,
)
from gerewrite.dialects.onnx.tensors import code_of
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import DType
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import dtype_of
from gerewrite.ops.portable import op

_FLOAT64 = np.dtype(np.float64)
_MOST_FACTORS = 16
_WHOLE_IN_FLOAT32 = 2**24


def _is_integer(x: Value) -> bool:
    return x.dtype is not None and x.dtype.kind in "iu"


def _comparable(x: Value) -> Value:
    """Runtimes compare, select and divide only 32-bit and 64-bit signed integers."""
    dtype = dtype_of(x)
    if dtype == np.uint64:
        raise SpellingError("no signed dtype holds uint64")
    return cast(x, np.promote_types(dtype, np.int32))


@changed("Cast CastLike", 19, 24)
def _cast(call: Downgrade) -> None:
    """These attributes count only for dtypes that came with them."""
    schema = schemas.require("Cast", call.new)
    for name in {"saturate", "round_mode"} - schema.kinds.keys():
        call.take(name)


@changed("CastLike", 15)
def _cast_like(call: Downgrade) -> Results:
    x, like = call.inputs
    if x.dtype is not None and x.dtype == dtype_of(like):
        return [x]
    return [call.add("Cast", x, to=code_of(dtype_of(like)))]


@changed("Max Min", 12)
def _extreme(call: Downgrade) -> Results | None:
    if not _is_integer(call.inputs[0]):
        return None
    wins = op.Greater if call.type == "Max" else op.Less
    extreme = functools.reduce(lambda a, b: op.Where(wins(a, b), a, b), map(_comparable, call.inputs))
    return [cast(extreme, call.inputs[0].dtype)]


@changed("Clip", 12)
def _clip(call: Downgrade) -> Results | None:
    x, least, most = call.operands(3)
    # The schema has float64 before that opset too, but onnxruntime has no kernel for it.
    if not _is_integer(x) and x.dtype is not _FLOAT64:
        return None
    for type, bound in (("Max", least), ("Min", most)):
        if bound is not None:
            x = call.add(type, x, bound if bound.rank == 0 else op.Reshape(bound, []))
    return [x]


@changed("Relu", 14)
def _relu(call: Downgrade) -> Results | None:
    (x,) = call.inputs
    if not _is_integer(x):
        return None
    wide = _comparable(x)
    return [cast(call.add("Max", wide, call.builder.const(0, wide.dtype)), x.dtype)]


@changed("Pow", 12)
def _power(call: Downgrade) -> Results | None:
    """Both operands were floats, of one dtype."""
    x, exponent = call.inputs
    if not _is_integer(x):
        if _is_integer(exponent):
            # The last digit of the exponent decides the sign of the result.
            numbers = known(exponent)
            is_small = numbers is not None and all(abs(number) <= _WHOLE_IN_FLOAT32 for number in numbers)
            holding = FLOAT32 if is_small else np.promote_types(dtype_of(exponent), FLOAT32)
            call.inputs[1] = cast(exponent, np.promote_types(dtype_of(x), holding))
        return None
    listed = known(exponent) if exponent.rank == 0 or (exponent.rank == 1 and x.rank) else None
    if listed is not None and len(listed) == 1 and listed[0] in range(1, _MOST_FACTORS):
        return [functools.reduce(op.Mul, [x] * int(listed[0]))]
    # onnxruntime too computes a power of integers in float64.
    return [cast(op.Pow(cast(x, _FLOAT64), cast(exponent, _FLOAT64)), x.dtype)]


@changed("GreaterOrEqual LessOrEqual", 12)
def _at_least(call: Downgrade) -> Results | None:
    """Floats take ONNX's function, which is right for NaN too."""
    if not _is_integer(call.inputs[0]):
        return None
    opposite = op.Less if call.type == "GreaterOrEqual" else op.Greater
    return [op.Not(opposite(*call.inputs))]


@changed("ReduceMax ReduceMin", 12, 20)
def _reduce_narrow(call: Downgrade) -> Results | None:
    """Booleans and bytes are reduced as floats. The result over no elements is the end of their own range."""
    x, *axes = call.inputs
    if x.dtype is None or x.dtype.itemsize > 1 or x.dtype in schemas.require(call.type, call.new).input_types[0][1]:
        return None
    y = Downgrade(call.builder, call.type, [cast(x, FLOAT32), *axes], call.attrs, [True], call.old).write()[0]
    least, most = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return [cast(op.Clip(y, least, most), x.dtype)]


@changed("Mod", 28)
def _modulo(call: Downgrade) -> Results | None:
    """Floats had only the remainder with the sign of the dividend."""
    x, divisor = call.inputs
    if call.get("fmod") or dtype_of(x).kind in "iu":
        return None
    remainder = op.Mod(x, divisor, fmod=1)
    sign = op.Sign(divisor)
    return [op.Abs(op.Where(op.Less(remainder * sign, 0), remainder + divisor, remainder)) * sign]


@changed("Celu", 12)
def _celu(call: Downgrade) -> Results:
    """ONNX's function makes a vector of a scalar."""
    (x,), alpha = call.inputs, call.get("alpha")
    return [op.Where(op.Greater(x, 0), x, (op.Exp(x / alpha) - 1) * alpha)]


@changed("Log1p", 29)
def _log1p(call: Downgrade) -> Results:
    """`1 + x` is rounded. The logarithm of that is scaled by how much of `x` is left in it."""
    x = at_least_float32(call.inputs[0])
    rounded = 1 + x
    kept = rounded - 1
    is_own_result = op.Or(op.Equal(kept, 0), op.Equal(x, np.inf))
    return [cast(x * op.Where(is_own_result, 1, op.Log(rounded) / kept), call.inputs[0].dtype)]


@changed("Expm1", 29)
def _expm1(call: Downgrade) -> Results:
    """Near 0, `exp(x) - 1` is scaled by how much of `x` is left in the rounded power."""
    x = at_least_float32(call.inputs[0])
    power = op.Exp(x)
    rough = power - 1
    near_zero = x * op.Where(op.Equal(rough, 0), 1, rough / op.Log(power))
    return [cast(op.Where(op.Greater(op.Abs(x), 0.5), rough, near_zero), call.inputs[0].dtype)]


@changed("BitShift", 28)
def _shift(call: Downgrade) -> Results | None:
    """Signed integers are new, and so is a result for shifting all bits out."""
    x, amount = call.inputs
    dtype = dtype_of(x)
    bits = 8 * dtype.itemsize
    listed = known(amount)
    if dtype.kind == "u" and listed is not None and max(listed, default=0) < bits:
        return None
    places = cast(amount, INT64)
    is_inside = op.And(op.Greater(places, -1), op.Less(places, bits))
    unsigned = np.dtype(np.uint64)

    def shifted(value: Value) -> Value:
        moved = call.add(
            "BitShift", cast(value, unsigned), cast(op.Where(is_inside, places, 0), unsigned), **call.attrs
        )
        inside: Value = op.Where(is_inside, cast(moved, INT64), 0)
        return inside

    wide = cast(x, INT64)
    if dtype.kind == "u" or call.get("direction") == "LEFT":
        return [cast(shifted(wide), dtype)]
    # The complement of a negative number is filled with zeros where the number is filled with ones.
    is_negative = op.Less(wide, 0)
    y = shifted(op.Where(is_negative, -1 - wide, wide))
    return [cast(op.Where(is_negative, -1 - y, y), dtype)]


@changed("BitwiseNot", 18)
def _bitwise_not(call: Downgrade) -> Results:
    (x,) = call.inputs
    return [cast(-1 - cast(x, _signed(dtype_of(x))), x.dtype)]


def _signed(dtype: DType) -> DType:
    """A Cast between integers keeps the low bits, and so do sums and products. So the sign need not be right."""
    return np.dtype(f"int{max(32, 8 * dtype.itemsize)}")


@changed("BitwiseAnd BitwiseOr BitwiseXor", 18)
def _bitwise(call: Downgrade) -> Results:
    dtype = dtype_of(call.inputs[0])
    a, b = (cast(x, INT64) for x in call.inputs)
    if dtype.itemsize < 8:
        both = _and(a, b, 8 * dtype.itemsize)
    else:
        high_a, high_b = ((x - op.Mod(x, 2**32)) / 2**32 for x in (a, b))
        both = _and(high_a, high_b, 32) * 2**32 + _and(a, b, 32)
    if call.type == "BitwiseAnd":
        return [cast(both, dtype)]
    either = a + b - both
    return [cast(either if call.type == "BitwiseOr" else either - both, dtype)]


def _and(a: Value, b: Value, bits: int) -> Value:
    """The low bits that both have. Each bit gets a place along a new last axis."""
    weights = 2 ** np.arange(bits, dtype=INT64)
    first, second = (op.Mod(op.Unsqueeze(op.Mod(x, 2**bits), axes=[-1]) / weights, 2) for x in (a, b))
    terms = first * second * weights
    total: Value = op.ReduceSum(terms, axes=[-1 if terms.rank is None else terms.rank - 1], keepdims=0)
    return total


@changed("Dropout", 12)
def _dropout(call: Downgrade) -> Results:
    x, ratio, trains = call.operands(3)
    if trains is not None and known(trains) != [False] and known(ratio) != [0]:
        raise SpellingError("it may train, which the older operator leaves to the runtime")
    return [x, op.Expand(np.array(True), op.Shape(x))]


@changed("Bernoulli", 15)
def _bernoulli(call: Downgrade) -> Results:
    raise SpellingError("ONNX's function for it gives 1 with the opposite probability, so runtimes differ")


@changed("Max Min Sum Mean", 8)
def _without_broadcasting(call: Downgrade) -> None:
    if any(x.shape is None or x.shape != call.inputs[0].shape for x in call.inputs[1:]):
        raise SpellingError("its operands may differ in shape, and it does not broadcast there")
