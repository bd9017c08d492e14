"""From one of z3's models to a sample that a runtime can try."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import z3

from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.dims import MAX_SIZE, Dim, Symbol, bounds_of
from gerewrite.verify.inputs import sampler
from gerewrite.verify.inputs.plans import Draw, Pinned
from gerewrite.verify.inputs.sizes import atoms_of
from gerewrite.verify.solver.logic import Term, Truth, UndecidedError, all_of
from gerewrite.verify.solver.tensors import Element, Index, Theory

# The number of an input, its type, and those of its elements that a model has chosen.
Chosen: TypeAlias = tuple[int, DType, Mapping[Index, Element]]
# Sizes up to this need no shrinking.
_SMALL = 4


def smallest_example(theory: Theory, facts: Sequence[Facts], wanted: Sequence[Truth]) -> Term | None:
    """A model of what is wanted, in which the sizes of the inputs are as small as can be."""
    logic, integers = theory.logic, theory.integers
    sizes = [integers.sizes[atom] for atom in atoms_of(facts)]
    # Other samples try the empty tensors anyway.
    not_empty = all_of(integers.less(0, size) for size in sizes if bounds_of(size).most > 0)
    small = all_of(integers.less(size, max(bounds_of(size).least, 0) + _SMALL + 1) for size in sizes)
    for preference in ([not_empty, small], [not_empty], []) if sizes else ([],):
        model = logic.example(*wanted, *preference)
        if model is not None:
            return _shrunk(theory, model, [*wanted, *preference], sizes)
    return None


def integer_in(theory: Theory, model: Term, number: Dim) -> int:
    """The value that a model gives it."""
    return int(model.eval(theory.integers.term(number), model_completion=True).as_long())


def sample_of(theory: Theory, model: Term, facts: Sequence[Facts], chosen: Iterable[Chosen]) -> Draw:
    """The model's sizes, and its values for the chosen elements."""

    def number(element: Element, dtype: DType) -> float:
        value = model.eval(theory.term(element, dtype), model_completion=True)
        if dtype.kind == "f":
            found = theory.floats.number(value)
            return 0.0 if found is None else found
        return bool(z3.is_true(value)) if dtype.kind == "b" else int(value.as_long())

    sizes = {atom: integer_in(theory, model, theory.integers.sizes[atom]) for atom in atoms_of(facts)}
    pinned = [
        Pinned(leaf, tuple(integer_in(theory, model, place) for place in index), number(element, dtype))
        for leaf, dtype, elements in chosen
        for index, element in elements.items()
    ]
    return Draw(sampler.SOLVED, sizes, pinned=pinned)


def _shrunk(theory: Theory, model: Term, wanted: list[Truth], sizes: Sequence[Symbol]) -> Term:
    """A model in which each large size in turn is as small as it can be, by bisection."""
    logic, integers = theory.logic, theory.integers
    if all(integer_in(theory, model, size) <= _SMALL for size in sizes):
        return model
    with contextlib.suppress(UndecidedError):
        for size in sizes:
            too_small = 0
            while too_small + 1 < (found := integer_in(theory, model, size)):
                # Most sizes play no part, so 1 is tried first.
                middle = (too_small + found) // 2 if too_small else 1
                smaller = logic.example(*wanted, integers.less(size, middle + 1))
                if smaller is None:
                    too_small = middle
                else:
                    model = smaller
            wanted.append(integers.less(size, min(integer_in(theory, model, size), MAX_SIZE) + 1))
    return model
