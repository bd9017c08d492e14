"""The forms of the norms that work channel by channel. The others have bodies."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.ir.dims import Dim
from gerewrite.verify.reals.forms import Form
from gerewrite.verify.reals.functions import divide, mean, power, root
from gerewrite.verify.reals.theory import RealTheory, attribute, means
from gerewrite.verify.solver.logic import UndecidedError
from gerewrite.verify.solver.operations import Operation
from gerewrite.verify.solver.tensors import Index, SymbolicTensor

# Before this opset, a GroupNormalization has one scale for each group.
_SCALES_BY_CHANNEL = 21


@means("BatchNormalization", "epsilon momentum spatial training_mode")
def _batch_norm(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x, scale, bias, average, variance = _with_vectors(operation)
    if operation.attrs.get("training_mode") or not operation.attrs.get("spatial", 1):
        raise UndecidedError("a BatchNormalization trains, or has statistics for each element")

    def element(index: Index) -> Form:
        channel = index[1:2]
        centred = theory.reals.subtract(x.at(index), average.at(channel))
        return _normalized(operation, theory, centred, variance.at(channel), scale.at(channel), bias.at(channel))

    return operation.tensor(x.dtype, x.shape, element)


@means("InstanceNormalization GroupNormalization", "epsilon num_groups stash_type")
def _group_norm(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    (x, scale, bias), reals, integers = _with_vectors(operation), theory.reals, theory.integers
    members: Dim = 1
    if operation.type == "GroupNormalization":
        groups = operation.attrs["num_groups"]
        members = integers.floor_divide(x.shape[1], groups)
        operation.scope.restrict(operation.scope.opset >= _SCALES_BY_CHANNEL and members * groups == x.shape[1])
    if x.rank < 3:
        raise UndecidedError("a norm has no image")
    lengths = (members, *x.shape[2:])

    def element(index: Index) -> Form:
        image, channel, *_ = index
        first = integers.floor_divide(channel, members) * members

        def member(offset: Dim, *place: Dim) -> Form:
            form: Form = x.at((image, first + offset, *place))
            return form

        average = mean(reals, lengths, member)
        variance = mean(reals, lengths, lambda *place: power(reals, reals.subtract(member(*place), average), 2))
        centred = reals.subtract(x.at(index), average)
        return _normalized(operation, theory, centred, variance, scale.at([channel]), bias.at([channel]))

    return operation.tensor(x.dtype, x.shape, element)


def _with_vectors(operation: Operation) -> Sequence[SymbolicTensor]:
    """The operands, all but the first of which have an element for each channel."""
    x, *vectors = operands = operation.all_operands()
    if x.rank < 2 or any(each.rank != 1 for each in vectors):
        raise UndecidedError(f"a {operation.type} has operands of other ranks than it takes")
    for vector in vectors:
        operation.scope.restrict(operation.same_shapes(vector.shape, x.shape[1:2]))
    return operands


def _normalized(
    operation: Operation, theory: RealTheory, centred: Form, variance: Form, scale: Form, bias: Form
) -> Form:
    reals = theory.reals
    deviation = root(reals, reals.add(variance, attribute(operation, theory, "epsilon", 1e-5)))
    return reals.add(reals.multiply(divide(reals, centred, deviation), scale), bias)
