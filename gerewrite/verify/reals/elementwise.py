"""The forms of the operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import onnx

from gerewrite.ir.desc import DType
from gerewrite.ir.dims import bounds_of
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.arithmetic import Arithmetic, alone, negated
from gerewrite.verify.reals.evaluation import FUNCTIONS
from gerewrite.verify.reals.forms import ONE, ZERO, Form, exactly
from gerewrite.verify.reals.functions import divide, exp, log, maximum, minimum, power, root, unmasked
from gerewrite.verify.reals.theory import RealTheory, attribute, means
from gerewrite.verify.solver.logic import Truth, UndecidedError, negation
from gerewrite.verify.solver.operations import Operation
from gerewrite.verify.solver.tensors import BOOL, Element, SymbolicTensor, is_supported

# Functions that are defined for every real number, and do not jump.
_SMOOTH = frozenset("Asinh Atan Cos Cosh Erf Sin Sinh Tanh".split())


def _clipped(reals: Arithmetic, x: Form, low: Form, high: Form) -> Form:
    return minimum(reals, maximum(reals, x, low), high)


def _leaky(reals: Arithmetic, x: Form, slope: Form) -> Form:
    return reals.add(maximum(reals, x, ZERO), reals.multiply(slope, minimum(reals, x, ZERO)))


def _hard_sigmoid(reals: Arithmetic, x: Form, slope: Form, middle: Form) -> Form:
    return _clipped(reals, reals.add(reals.multiply(slope, x), middle), ZERO, ONE)


def _sigmoid(reals: Arithmetic, x: Form) -> Form:
    return divide(reals, ONE, reals.add(ONE, exp(reals, negated(x))))


def _softplus(reals: Arithmetic, x: Form) -> Form:
    return log(reals, reals.add(ONE, exp(reals, x)))


def _smooth(reals: Arithmetic, name: str, x: Form) -> Form:
    return alone(reals.function(name, x, is_computable=name in FUNCTIONS))


_FORMULAS: dict[str, Callable[..., Form]] = {
    "Add": Arithmetic.add,
    "Sum": Arithmetic.add,
    "Mean": lambda reals, *xs: divide(reals, reals.add(*xs), exactly(len(xs))),
    "Sub": Arithmetic.subtract,
    "Mul": Arithmetic.multiply,
    "Div": divide,
    "Neg": lambda reals, x: negated(x),
    "Reciprocal": lambda reals, x: divide(reals, ONE, x),
    "Sqrt": root,
    "Exp": exp,
    "Log": log,
    "Max": lambda reals, *xs: functools.reduce(functools.partial(maximum, reals), xs),
    "Min": lambda reals, *xs: functools.reduce(functools.partial(minimum, reals), xs),
    "Abs": lambda reals, x: maximum(reals, x, negated(x)),
    "Relu": lambda reals, x: maximum(reals, x, ZERO),
    "PRelu": _leaky,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Softsign": lambda reals, x: divide(reals, x, reals.add(ONE, maximum(reals, x, negated(x)))),
    "Mish": lambda reals, x: reals.multiply(x, _smooth(reals, "Tanh", _softplus(reals, x))),
    "HardSwish": lambda reals, x: reals.multiply(
        x, _hard_sigmoid(reals, x, exactly(Fraction(1, 6)), exactly(Fraction(1, 2)))
    ),
}


@means(" ".join(_FORMULAS))
def _by_formula(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    operands = operation.all_operands()
    return operation.mapped(operands, operands[0].dtype, functools.partial(_FORMULAS[operation.type], theory.reals))


@means("Identity")
def _identity(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    return operation.operand(0)


@means("LeakyRelu", "alpha")
def _leaky_relu(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x, slope = operation.operand(0), attribute(operation, theory, "alpha", 0.01)
    return operation.mapped([x], x.dtype, lambda a: _leaky(theory.reals, a, slope))


@means("HardSigmoid", "alpha beta")
def _hard_sigmoid_of(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x = operation.operand(0)
    slope, middle = attribute(operation, theory, "alpha", 0.2), attribute(operation, theory, "beta", 0.5)
    return operation.mapped([x], x.dtype, lambda a: _hard_sigmoid(theory.reals, a, slope, middle))


@means("Clip", "min max")
def _clip(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x = operation.operand(0)
    bounds: list[Form] = []
    for port, name, missing in ((1, "min", -math.inf), (2, "max", math.inf)):
        bound = operation.optional(port)
        if bound is not None and bound.shape not in ((), (1,)):
            raise UndecidedError("a bound of Clip is no scalar")
        bounds += [attribute(operation, theory, name, missing)] if bound is None else bound.listed()
    return operation.mapped([x], x.dtype, lambda a: _clipped(theory.reals, a, *bounds))


@means("Pow")
def _power(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    (x, y), reals = operation.all_operands(), theory.reals
    if x.dtype.kind != "f":
        raise UndecidedError("a power of an integer is rounded")

    def element(base: Form, exponent: Element) -> Form:
        exponent = exponent if y.dtype.kind == "f" else reals.number(exponent)
        number = forms.as_scale(exponent)
        if number is None or not number.value:
            return alone(reals.function("Pow", base, exponent, is_total=False, jumps=True))
        return power(reals, base, number.value)

    return operation.mapped([x, y], x.dtype, element)


@means("Equal Less LessOrEqual Greater GreaterOrEqual")
def _comparison(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    operands, comparisons = operation.all_operands(), theory.comparisons
    if operation.type.startswith("Greater"):
        operands.reverse()
    ordering = comparisons.at_most if operation.type.endswith("OrEqual") else comparisons.less
    return operation.mapped(operands, BOOL, comparisons.equal if operation.type == "Equal" else ordering)


@means("IsNaN IsInf")
def _classification(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    def element(a: Form) -> Truth:
        is_nan = theory.comparisons.is_nan(a)
        return is_nan if operation.type == "IsNaN" else unmasked(theory.reals, a)[1]

    return operation.mapped([operation.operand(0)], BOOL, element)


@means("Where")
def _where(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    operands = operation.all_operands()
    return operation.mapped(
        operands, operands[1].dtype, lambda condition, a, b: theory.reals.choose(condition, lambda: a, lambda: b)
    )


@means("Cast CastLike", "to saturate round_mode")
def _cast(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x, like = operation.operand(0), operation.optional(1)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(operation.attrs["to"]) if like is None else like.dtype
    if not is_supported(dtype) or dtype.kind in "iu":
        raise UndecidedError(f"a Cast to {dtype} is not real arithmetic")
    if x.dtype.kind == dtype.kind == "f" and dtype.itemsize >= min(x.dtype.itemsize, theory.working_type.itemsize):
        return operation.mapped([x], dtype, lambda a: a)
    return operation.mapped([x], dtype, functools.partial(_converted, theory, x.dtype, dtype))


def _converted(theory: RealTheory, source: DType, target: DType, a: Element) -> Element:
    reals = theory.reals
    if source.kind == "b":
        return a if target.kind == "b" else reals.choose(a, lambda: ONE, lambda: ZERO)
    form = a if source.kind == "f" else reals.number(a)
    if target.kind == "b":
        return negation(theory.comparisons.equal(form, ZERO))
    # Sizes and positions outgrow float16, which counts only to 2,048.
    if source.kind != "f" and (target.itemsize >= 4 or max(map(abs, bounds_of(a))) <= 2**11):
        return form
    return alone(reals.function(f"Cast to {target}", form, jumps=True))


def any_function(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    """An operator of which only this is known: it works element by element, on floats of one type."""
    operands = operation.all_operands()
    attrs = sorted((name, value) for name, value in operation.attrs.items() if not name.startswith("_"))
    name = f"{operation.type}{attrs or ''}"

    def element(*elements: Form) -> Form:
        if operation.type in _SMOOTH:
            return _smooth(theory.reals, name, *elements)
        return alone(theory.reals.function(name, *elements, is_total=False, jumps=True))

    return operation.mapped(operands, operands[0].dtype, element)
