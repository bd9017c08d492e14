"""The meanings of the operators that read a shape, change one, or make a tensor of one."""

from __future__ import annotations

import numpy as np

from gerewrite.ir import dims
from gerewrite.ir.dims import ANY_SIZE, Dim, Symbol
from gerewrite.verify.solver.integers import exact_quotient
from gerewrite.verify.solver.logic import UndecidedError, all_of, any_of, either, negation
from gerewrite.verify.solver.operations import Operation, means
from gerewrite.verify.solver.tensors import BOOL, INT64, SymbolicTensor, is_supported

# onnxruntime counts the elements of a Range in float64, which is exact up to here.
_EXACT_IN_FLOAT64 = 2**52


@means("Shape", "start end")
def _shape(operation: Operation) -> SymbolicTensor:
    sizes = operation.operand(0).shape[operation.attrs.get("start", 0) : operation.attrs.get("end")]
    return operation.theory.table(sizes, INT64, [len(sizes)])


@means("Size")
def _size(operation: Operation) -> SymbolicTensor:
    theory = operation.theory
    return theory.table([theory.integers.product(operation.operand(0).shape)], INT64, [])


@means("Reshape", "allowzero")
def _reshape(operation: Operation) -> SymbolicTensor:
    x, theory = operation.operand(0), operation.theory
    integers = theory.integers
    shape = _sizes(operation, 1)
    open_axes = [axis for axis, size in enumerate(shape) if size == -1]
    if len(open_axes) > 1:
        raise UndecidedError("a Reshape has two open dims")
    for axis, size in enumerate(shape):
        if axis in open_axes:
            continue
        # A computed size might be -1 too.
        operation.scope.restrict(negation(integers.less(size, 0)))
        if operation.attrs.get("allowzero"):
            continue
        if axis >= x.rank:
            operation.scope.require(negation(integers.equal(size, 0)))
        elif size != x.shape[axis]:
            shape[axis] = integers.choose(theory.logic.resolve(integers.equal(size, 0)), x.shape[axis], size)
    if open_axes:
        shape[open_axes[0]] = _open_dim(operation, x, shape)
    else:
        operation.scope.require(integers.equal(integers.product(shape), integers.product(x.shape)))
    return theory.reshaped(x, shape)


def _open_dim(operation: Operation, x: SymbolicTensor, target: list[Dim]) -> Dim:
    """The size that a -1 stands for.

    Beside a 0 no size follows, and versions of onnxruntime differ in what they do. Whether it runs then,
    and with which size, is only taken to depend on the two shapes.
    """
    theory = operation.theory
    integers = theory.integers
    total = integers.product(x.shape)
    others = integers.product(size for size in target if size != -1)
    is_ambiguous = theory.logic.resolve(integers.equal(others, 0))
    # Common factors may be cancelled, since this result is used only where `others` is not 0.
    quotient = 0 if others == 0 else exact_quotient(total, others) or dims.floor_divide(total, others)
    divides = integers.equal(integers.multiply(quotient, others), total)
    if is_ambiguous is False:
        operation.scope.require(divides)
        return quotient
    name = f"Reshape from rank {x.rank}, allowzero={operation.attrs.get('allowzero', 0)}"
    shapes = [integers.term(size) for size in (*x.shape, *target)]
    operation.scope.require(either(is_ambiguous, theory.unknown(f"{name} runs", shapes, BOOL), divides))
    return integers.choose(is_ambiguous, integers.unknown(name, shapes, ANY_SIZE), quotient)


@means("Flatten", "axis")
def _flatten(operation: Operation) -> SymbolicTensor:
    x, product = operation.operand(0), operation.theory.integers.product
    axis = operation.attrs.get("axis", 1)
    if axis != x.rank:
        axis = operation.axis(axis, x.rank)
    return operation.theory.reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@means("Squeeze", "axes")
def _squeeze(operation: Operation) -> SymbolicTensor:
    x, theory = operation.operand(0), operation.theory
    are_ones = [theory.integers.equal(size, 1) for size in x.shape]
    listed = operation.numbers(1, "axes")
    if listed:
        axes = operation.axes(listed, x.rank)
        operation.scope.require(all_of(are_ones[axis] for axis in axes))
    elif listed is None and all(isinstance(each, bool) for each in are_ones):
        axes = [axis for axis, is_one in enumerate(are_ones) if is_one]
    else:
        raise UndecidedError("the rank of a Squeeze is not fixed")
    return theory.reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@means("Unsqueeze", "axes")
def _unsqueeze(operation: Operation) -> SymbolicTensor:
    x, listed = operation.operand(0), operation.numbers(1, "axes") or []
    shape = list(x.shape)
    for axis in sorted(operation.axes(listed, x.rank + len(listed))):
        shape.insert(axis, 1)
    return operation.theory.reshaped(x, shape)


@means("Expand")
def _expand(operation: Operation) -> SymbolicTensor:
    x, theory = operation.operand(0), operation.theory
    target = _sizes(operation, 1)
    operation.scope.restrict(negation(any_of(theory.integers.less(size, 0) for size in target)))
    shape = operation.broadcast([x.shape, tuple(target)])
    if shape == x.shape:
        return x
    return operation.tensor(x.dtype, shape, lambda index: x.at(theory.broadcast_index(x, index, shape)))


@means("ConstantOfShape", "value")
def _constant_of_shape(operation: Operation) -> SymbolicTensor:
    theory, shape = operation.theory, _sizes(operation, 0)
    value = operation.attrs.get("value", np.zeros(1, np.float32))
    if not is_supported(value.dtype) or value.size != 1:
        raise UndecidedError("the value of a ConstantOfShape is of no type that the solver has")
    operation.scope.require(negation(any_of(theory.integers.less(size, 0) for size in shape)))
    element = theory.constant(value.flat[0], value.dtype)
    return operation.tensor(value.dtype, shape, lambda index: element)


@means("Range")
def _range(operation: Operation) -> SymbolicTensor:
    integers, operands = operation.theory.integers, operation.all_operands()
    dtype = operands[0].dtype
    if dtype.kind == "f" or any(each.shape not in ((), (1,)) for each in operands):
        raise UndecidedError("a Range of floats rounds as it goes")
    (start,), (limit,), (delta,) = (each.listed() for each in operands)
    if isinstance(delta, Symbol) or delta == 0:
        raise UndecidedError("the step of a Range is not fixed")
    reach = min(_EXACT_IN_FLOAT64, int(np.iinfo(dtype).max))
    for number in (start, limit, limit - start):
        operation.scope.restrict(integers.within(number, -reach, reach + 1))
    length = integers.maximum(-integers.floor_divide(start - limit, delta), 0)
    return operation.tensor(dtype, [length], lambda index: start + index[0] * delta)


def _sizes(operation: Operation, port: int) -> list[Dim]:
    tensor = operation.operand(port)
    if tensor.rank != 1:
        raise UndecidedError(f"the shape of a {operation.type} is no list")
    return tensor.listed()
