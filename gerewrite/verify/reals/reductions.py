"""The forms of the operators that sum along whole axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gerewrite.ir.dims import Dim
from gerewrite.verify.reals.arithmetic import Arithmetic, negated
from gerewrite.verify.reals.forms import ZERO, Form
from gerewrite.verify.reals.functions import divide, exp, largest, log, maximum, mean, power, root
from gerewrite.verify.reals.theory import RealTheory, means
from gerewrite.verify.solver.logic import UndecidedError
from gerewrite.verify.solver.operations import Operation
from gerewrite.verify.solver.tensors import Index, SymbolicTensor

# The elements that are reduced, by their index along the reduced axes.
Row: TypeAlias = Callable[..., Form]
# Before this opset, a Softmax takes in all the axes from the one that it names.
_SOFTMAX_ALONG_ONE_AXIS = 13


def _sum_of(function: Callable[[Arithmetic, Form], Form]) -> Callable[[Arithmetic, Sequence[Dim], Row], Form]:
    return lambda reals, lengths, row: reals.total(lengths, lambda *index: function(reals, row(*index)))


_sum_of_squares = _sum_of(lambda reals, x: power(reals, x, 2))
_REDUCTIONS: dict[str, Callable[[Arithmetic, Sequence[Dim], Row], Form]] = {
    "ReduceSum": Arithmetic.total,
    "ReduceMean": mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": _sum_of(lambda reals, x: maximum(reals, x, negated(x))),
    "ReduceL2": lambda reals, lengths, row: root(reals, _sum_of_squares(reals, lengths, row)),
    "ReduceLogSum": lambda reals, lengths, row: log(reals, reals.total(lengths, row)),
    "ReduceLogSumExp": lambda reals, lengths, row: log(reals, _sum_of(exp)(reals, lengths, row)),
    "ReduceMax": largest,
    "ReduceMin": lambda reals, lengths, row: negated(largest(reals, lengths, lambda *index: negated(row(*index)))),
}


@means(" ".join(_REDUCTIONS), "axes keepdims noop_with_empty_axes")
def _reduction(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x, listed = operation.operand(0), operation.numbers(1, "axes")
    if not listed and operation.attrs.get("noop_with_empty_axes"):
        raise UndecidedError("runtimes differ on a reduction over no axes")
    axes = sorted(operation.axes(listed or range(x.rank), x.rank))
    result = _reduced(operation, theory, axes, _REDUCTIONS[operation.type])
    if operation.attrs.get("keepdims", 1):
        return result
    return theory.reshaped(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


@means("GlobalAveragePool GlobalMaxPool")
def _global_pool(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    axes = range(2, operation.operand(0).rank)
    if not axes:
        raise UndecidedError("a pool has no image")
    return _reduced(operation, theory, axes, mean if operation.type == "GlobalAveragePool" else largest)


@means("Softmax LogSoftmax", "axis")
def _softmax(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    """No row is taken to be wholly masked, so the divisor is positive."""
    x, reals = operation.operand(0), theory.reals
    theory.has_premises = True
    is_along_one = operation.scope.opset >= _SOFTMAX_ALONG_ONE_AXIS
    axis = operation.axis(operation.attrs.get("axis", -1 if is_along_one else 1), x.rank)
    sums = _reduced(operation, theory, [axis] if is_along_one else range(axis, x.rank), _sum_of(exp))

    def element(score: Form, total: Form) -> Form:
        weight = divide(reals, exp(reals, score), total, is_positive=True)
        return weight if operation.type == "Softmax" else log(reals, weight)

    return operation.mapped([x, sums], x.dtype, element)


@means("CumSum", "exclusive reverse")
def _cumulative_sum(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    (x, listed), reals = operation.all_operands(), theory.reals
    axis = operation.axis(listed.listed()[0], x.rank)

    def element(index: Index) -> Form:
        def summand(place: Dim) -> Form:
            first, second = (index[axis], place) if operation.attrs.get("reverse") else (place, index[axis])
            counts = theory.integers.less(first, second + (not operation.attrs.get("exclusive")))
            return reals.choose(counts, lambda: x.at((*index[:axis], place, *index[axis + 1 :])), lambda: ZERO)

        return reals.total([x.shape[axis]], summand)

    return operation.tensor(x.dtype, x.shape, element)


def _reduced(
    operation: Operation,
    theory: RealTheory,
    axes: Sequence[int],
    reduce: Callable[[Arithmetic, Sequence[Dim], Row], Form],
) -> SymbolicTensor:
    """The first operand, with some axes reduced to one element."""
    x = operation.operand(0)

    def element(index: Index) -> Form:
        def row(*inner: Dim) -> Form:
            places = dict(zip(axes, inner, strict=True))
            form: Form = x.at([places.get(axis, place) for axis, place in enumerate(index)])
            return form

        return reduce(theory.reals, [x.shape[axis] for axis in axes], row)

    return operation.tensor(x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape)], element)
