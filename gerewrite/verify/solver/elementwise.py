"""The meanings of arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx

from gerewrite.analysis.input_bounds import range_of
from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Symbol, bounds_of
from gerewrite.ir.traits import Trait
from gerewrite.ops.declaration import ONNX, declared_behavior
from gerewrite.verify.solver import floats
from gerewrite.verify.solver.logic import Truth, UndecidedError, all_of, any_of, implies, negation, same_truth
from gerewrite.verify.solver.operations import Operation, means
from gerewrite.verify.solver.tensors import BOOL, Element, SymbolicTensor, Theory, is_supported

# Kernels overshoot the ends of a range by an ulp or two.
_OVERSHOOT = 1.001
# An integer with no more possible values than this is cast to a float case by case.
_MAX_CASES = 8


@means("Identity")
def _identity(operation: Operation) -> SymbolicTensor:
    return operation.operand(0)


@means("Add Sub Mul Sum")
def _arithmetic(operation: Operation) -> SymbolicTensor:
    operands, theory = operation.all_operands(), operation.theory
    dtype = operands[0].dtype
    name = "Mul" if operation.type == "Mul" else "Add"
    if operation.type == "Sum" and len(operands) > 2:
        # The order in which a kernel adds them is its own.
        return any_function(operation)

    wrap = functools.partial(theory.integers.wrap, must_fit=operation.scope.is_original)

    def combine(a: Element, b: Element) -> Element:
        if dtype.kind == "f":
            return theory.floats.arithmetic(name, [a, theory.floats.negate(b) if operation.type == "Sub" else b])
        if name == "Mul":
            return wrap(theory.integers.multiply(a, b), dtype)
        return wrap(a - b if operation.type == "Sub" else a + b, dtype)

    return operation.mapped(operands, dtype, lambda *elements: functools.reduce(combine, elements))


@means("Div Mod", "fmod")
def _division(operation: Operation) -> SymbolicTensor:
    (x, y), theory = operation.all_operands(), operation.theory
    integers = theory.integers
    if operation.type == "Mod" and (x.dtype.kind == "f" or operation.attrs.get("fmod")):
        # onnxruntime computes this one in floats even for integers.
        return any_function(operation)
    if x.dtype.kind == "f":
        return operation.mapped([x, y], x.dtype, lambda a, b: theory.floats.arithmetic("Div", [a, b]))

    def is_defined(a: Element, b: Element) -> Truth:
        overflows = all_of([integers.equal(a, range_of(x.dtype).least), integers.equal(b, -1)])
        return negation(any_of([integers.equal(b, 0), overflows]))

    def quotient(a: Element, b: Element) -> Element:
        return integers.truncated_divide(a, b) if operation.type == "Div" else integers.modulo(a, b)

    defined = operation.mapped([x, y], BOOL, is_defined)
    # The processor traps on both. Narrower integers are widened first, and then the least one does not overflow.
    insist = operation.scope.require if x.dtype.itemsize >= 4 and operation.type == "Div" else operation.scope.restrict
    for index, is_inside in theory.positions(defined.shape):
        insist(implies(is_inside, defined.at(index)))
    return operation.mapped([x, y], x.dtype, quotient)


@means("Neg Abs")
def _sign_change(operation: Operation) -> SymbolicTensor:
    x, theory = operation.operand(0), operation.theory
    if x.dtype.kind == "f":
        return operation.mapped(
            [x], x.dtype, theory.floats.negate if operation.type == "Neg" else theory.floats.absolute
        )

    def element(a: Element) -> Element:
        exact = -a if operation.type == "Neg" else theory.integers.maximum(a, -a)
        return theory.integers.wrap(exact, x.dtype, must_fit=operation.scope.is_original)

    return operation.mapped([x], x.dtype, element)


@means("Floor Ceil Round")
def _to_whole(operation: Operation) -> SymbolicTensor:
    x, numbers = operation.operand(0), operation.theory.floats
    return operation.mapped([x], x.dtype, lambda a: numbers.to_whole(operation.type, a))


@means("Max Min Relu")
def _extreme(operation: Operation) -> SymbolicTensor:
    operands, theory = operation.all_operands(), operation.theory
    dtype = operands[0].dtype
    if operation.type == "Relu":
        operands.append(theory.array(np.zeros((), dtype)))
    combine = functools.partial(_larger_or_smaller, theory, operation.type, dtype, operation.type != "Min")
    return operation.mapped(operands, dtype, lambda *elements: functools.reduce(combine, elements))


@means("Clip", "min max")
def _clip(operation: Operation) -> SymbolicTensor:
    """A bound that is left out is the type's own, which turns an infinity into a finite number."""
    x, theory = operation.operand(0), operation.theory
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    bounds = []
    for port, name in ((1, "min"), (2, "max")):
        bound = operation.optional(port)
        if bound is None:
            bounds.append(theory.constant(operation.attrs.get(name, getattr(limits, name)), x.dtype))
        elif bound.shape in ((), (1,)):
            bounds += bound.listed()
        else:
            raise UndecidedError("a bound of Clip is no scalar")
    low, high = bounds

    def element(a: Element) -> Element:
        raised = _larger_or_smaller(theory, "Clip from below", x.dtype, True, a, low)
        return _larger_or_smaller(theory, "Clip from above", x.dtype, False, raised, high)

    return operation.mapped([x], x.dtype, element)


def _larger_or_smaller(theory: Theory, name: str, dtype: DType, is_largest: bool, a: Element, b: Element) -> Element:
    if dtype.kind == "f":
        return theory.floats.extreme(name, a, b, is_largest=is_largest)
    return theory.integers.maximum(a, b) if is_largest else theory.integers.minimum(a, b)


@means("Equal Less LessOrEqual Greater GreaterOrEqual")
def _comparison(operation: Operation) -> SymbolicTensor:
    operands, theory = operation.all_operands(), operation.theory
    kind = operands[0].dtype.kind
    if operation.type.startswith("Greater"):
        operands.reverse()

    def element(a: Element, b: Element) -> Truth:
        if kind == "b":
            return same_truth(a, b)
        numbers = theory.floats if kind == "f" else theory.integers
        if operation.type == "Equal":
            return numbers.equal(a, b)
        if not operation.type.endswith("OrEqual"):
            return numbers.less(a, b)
        return theory.floats.at_most(a, b) if kind == "f" else theory.integers.less(a, b + 1)

    return operation.mapped(operands, BOOL, element)


@means("Not And Or Xor")
def _connective(operation: Operation) -> SymbolicTensor:
    def element(*truths: Truth) -> Truth:
        if operation.type == "Not":
            return negation(truths[0])
        if operation.type == "Xor":
            return negation(same_truth(*truths))
        return all_of(truths) if operation.type == "And" else any_of(truths)

    return operation.mapped(operation.all_operands(), BOOL, element)


@means("IsNaN IsInf")
def _classification(operation: Operation) -> SymbolicTensor:
    numbers = operation.theory.floats
    test = numbers.is_nan if operation.type == "IsNaN" else numbers.is_infinite
    return operation.mapped([operation.operand(0)], BOOL, test)


@means("Where")
def _where(operation: Operation) -> SymbolicTensor:
    operands, theory = operation.all_operands(), operation.theory
    dtype = operands[1].dtype

    def element(condition: Truth, a: Element, b: Element) -> Element:
        chosen = theory.choose(condition, lambda: a, lambda: b, dtype)
        if dtype.kind != "f":
            return chosen
        # onnxruntime merges two masked copies, and may lose the sign of a zero in doing so.
        unsigned = theory.unknown("Where keeps no sign", [theory.logic.term(condition), chosen], BOOL)
        is_lost = all_of([theory.floats.is_zero(chosen), unsigned])
        return floats.choose(is_lost, theory.constant(0, dtype), chosen)

    return operation.mapped(operands, dtype, element)


@means("Cast CastLike", "to saturate round_mode")
def _cast(operation: Operation) -> SymbolicTensor:
    x, like = operation.operand(0), operation.optional(1)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(operation.attrs["to"]) if like is None else like.dtype
    if not is_supported(dtype):
        raise UndecidedError(f"the solver has no {dtype}")
    if dtype == x.dtype:
        return x
    return operation.mapped([x], dtype, functools.partial(_converted, operation.theory, x.dtype, dtype))


def _converted(theory: Theory, source: DType, target: DType, a: Element) -> Element:
    if source.kind == "b":
        return theory.choose(a, lambda: theory.constant(1, target), lambda: theory.constant(0, target), target)
    if target.kind == "b":
        return negation(theory.floats.is_zero(a) if source.kind == "f" else theory.integers.equal(a, 0))
    if source.kind != "f" and target.kind != "f":
        return theory.integers.wrap(a, target, must_fit=False)
    # onnxruntime goes to float16 by way of float32, and so may round twice.
    rounds_twice = target == np.float16 and source != np.float32
    if source.kind == "f" and target.kind == "f" and not rounds_twice:
        return theory.floats.convert(a, target)
    if source.kind != "f":
        least, most = bounds_of(a)
        if most - least < _MAX_CASES and (not rounds_twice or max(-least, most) < 2**24):
            cases = np.array(range(least, most + 1), source).astype(target)
            return theory.array(cases).at([a - least if isinstance(a, Symbol) else 0])
    elif target.kind != "f":
        number, (least, most) = theory.floats.number(a), range_of(target)
        if number is not None and least <= number <= most:
            return int(number)
    return theory.unknown(f"Cast from {source} to {target}", [theory.term(a, source)], target)


@means("PRelu")
def any_function(operation: Operation) -> SymbolicTensor:
    """An operator of which the solver knows only that it works element by element, and perhaps its range."""
    operands, theory = operation.all_operands(), operation.theory
    dtype = operands[0].dtype
    behavior = declared_behavior(ONNX, operation.type)
    name = f"{operation.type}{sorted(operation.attrs.items())} of {[each.dtype.name for each in operands]}"

    def element(*elements: Element) -> Element:
        terms = [theory.term(each, operand.dtype) for each, operand in zip(elements, operands, strict=True)]
        result = theory.unknown(name, terms, dtype)
        if dtype.kind != "f":
            return result
        is_nan = theory.floats.is_nan
        if behavior.result_range is not None:
            assume_range(theory, result, dtype, behavior.result_range)
        if Trait.KEEPS_NAN in behavior.traits:
            theory.logic.assume(same_truth(is_nan(elements[0]), is_nan(result)))
        if _is_a_square(operation, elements):
            theory.logic.assume(negation(theory.floats.is_negative(result)))
        return result

    return operation.mapped(operands, dtype, element)


def _is_a_square(operation: Operation, elements: Sequence[Element]) -> bool:
    if operation.type != "Pow":
        return False
    is_float = operation.operand(1).dtype.kind == "f"
    return bool((operation.theory.floats.number(elements[1]) if is_float else elements[1]) == 2)


def assume_range(theory: Theory, number: Element, dtype: DType, ends: tuple[float, float]) -> None:
    """Take a float to be NaN or within an operator's declared range."""
    least, most = ends
    low = theory.constant(min(least * _OVERSHOOT, least / _OVERSHOOT), dtype)
    high = theory.constant(max(most * _OVERSHOOT, most / _OVERSHOOT), dtype)
    is_within = all_of([theory.floats.at_most(low, number), theory.floats.at_most(number, high)])
    theory.logic.assume(any_of([is_within, theory.floats.is_nan(number)]))
