"""The forms of matrix products."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gerewrite.ir.dims import Dim
from gerewrite.verify.reals.forms import ONE, Form
from gerewrite.verify.reals.theory import RealTheory, attribute, means
from gerewrite.verify.solver.logic import UndecidedError, any_of
from gerewrite.verify.solver.operations import Operation
from gerewrite.verify.solver.tensors import Index, SymbolicTensor

_EQUATION = re.compile(r"[a-zA-Z,.]*(->[a-zA-Z.]*)?")


@means("MatMul")
def _matmul(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    a, b = operation.all_operands()
    if not a.rank or not b.rank:
        raise UndecidedError("a MatMul has a scalar")
    rows, columns = "i" * (a.rank > 1), "j" * (b.rank > 1)
    operation.scope.require(theory.integers.equal(a.shape[-1], b.shape[-1 - len(columns)]))
    return _contraction(operation, theory, [a, b], f"...{rows}k,...k{columns}->...{rows}{columns}")


@means("Gemm", "alpha beta transA transB")
def _gemm(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    a, b, c = operation.operand(0), operation.operand(1), operation.optional(2)
    reals, equal = theory.reals, theory.integers.equal
    if a.rank != 2 or b.rank != 2 or (c is not None and c.rank > 2):
        raise UndecidedError("a Gemm has operands of other ranks than it takes")
    left = "ki" if operation.attrs.get("transA") else "ik"
    right = "jk" if operation.attrs.get("transB") else "kj"
    operation.scope.require(equal(a.shape[left.index("k")], b.shape[right.index("k")]))
    product = _contraction(operation, theory, [a, b], f"{left},{right}->ij")
    for own, full in zip(reversed(c.shape if c else ()), reversed(product.shape), strict=False):
        operation.scope.require(any_of([equal(own, 1), equal(own, full)]))
    alpha, beta = (attribute(operation, theory, name, 1) for name in ("alpha", "beta"))

    def element(index: Index) -> Form:
        addends = [reals.multiply(beta, c.at(theory.broadcast_index(c, index, product.shape)))] if c else []
        return reals.add(reals.multiply(alpha, product.at(index)), *addends)

    return operation.tensor(a.dtype, product.shape, element)


@means("Einsum", "equation")
def _einsum(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    equation = operation.attrs["equation"].replace(" ", "")
    if not _EQUATION.fullmatch(equation):
        raise UndecidedError("the equation of an Einsum is none")
    if "->" not in equation:
        once = sorted(letter for letter in equation if letter.isalpha() and equation.count(letter) == 1)
        if not ("".join(once).islower() or "".join(once).isupper() or not once):
            raise UndecidedError("runtimes differ on the order of small and capital letters")
        equation += f"->{'...' * ('...' in equation)}{''.join(once)}"
    return _contraction(operation, theory, operation.all_operands(), equation)


def _contraction(
    operation: Operation, theory: RealTheory, operands: Sequence[SymbolicTensor], equation: str
) -> SymbolicTensor:
    """Axes with one label are broadcast against each other. Those that the result lacks are summed over."""
    left, right = equation.split("->")
    if left.count(",") + 1 != len(operands):
        raise UndecidedError("an equation has too few or too many operands")
    labelled = [(each, _labels(text, each.rank)) for each, text in zip(operands, left.split(","), strict=True)]
    sizes: dict[str, Dim] = {}
    for operand, labels in labelled:
        for label, size in zip(labels, operand.shape, strict=True):
            operation.scope.restrict(theory.integers.equal(size, operand.shape[labels.index(label)]))
            (sizes[label],) = operation.broadcast([(sizes.get(label, 1),), (size,)])
    unnamed = sum(label.isdigit() for label in sizes)
    kept = _labels(right, len(right.replace("...", "")) + unnamed)
    if len(set(kept)) < len(kept) or not sizes.keys() >= set(kept):
        raise UndecidedError("the result of an equation has axes that its operands lack")
    summed = [label for label in sizes if label not in kept]

    def element(index: Index) -> Form:
        def summand(*inner: Dim) -> Form:
            places = dict(zip((*kept, *summed), (*index, *inner), strict=True))
            factors = []
            for operand, labels in labelled:
                own, shape = tuple(places[label] for label in labels), tuple(sizes[label] for label in labels)
                factors.append(operand.at(theory.broadcast_index(operand, own, shape)))
            return theory.reals.multiply(ONE, *factors)

        return theory.reals.total([sizes[label] for label in summed], summand)

    return operation.tensor(operands[0].dtype, [sizes[label] for label in kept], element)


def _labels(text: str, rank: int) -> list[str]:
    """One for each axis. Those of an ellipsis are numbered from its end."""
    before, ellipsis, after = text.partition("...")
    unnamed = rank - len(before) - len(after)
    if "." in before + after or unnamed < 0 or (unnamed and not ellipsis):
        raise UndecidedError("an equation does not fit the rank of an operand")
    return [*before, *map(str, reversed(range(unnamed))), *after]
