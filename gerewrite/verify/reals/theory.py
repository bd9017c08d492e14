"""The solver's tensors, with forms in the place of floats. So its meanings of shapes and of movement serve here too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gerewrite.ir.desc import Array, DType
from gerewrite.ir.dims import Dim, Shape
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.arithmetic import Arithmetic, alone
from gerewrite.verify.reals.comparisons import Comparisons
from gerewrite.verify.reals.forms import Form
from gerewrite.verify.reals.indices import Indices
from gerewrite.verify.solver.logic import Truth, UndecidedError, Workspace
from gerewrite.verify.solver.operations import Known, Operation
from gerewrite.verify.solver.tensors import BOOL, Element, Index, SymbolicTensor, Theory, is_uniform

_MASK = " is -inf"
# So many elements of a weight are looked at together.
_SLAB = 1 << 22


class RealTheory(Theory):
    """`arrays` has the elements of the weights, by the names that their atoms have."""

    def __init__(self, workspace: Workspace, *, expands: bool) -> None:
        super().__init__(workspace, exact_floats=False)
        self.integers = self.indices = Indices(self.logic)
        self.reals = Arithmetic(self.indices, expands=expands)
        self.comparisons = Comparisons(self.reals, self.logic)
        self.arrays: dict[str, Array] = {}
        self.is_in_original = True
        # Whether something is taken for granted that may depend on sizes: that no row is wholly masked, that a window
        # fits, that a kernel takes all that its body does, or that no row of a table overflows or loses digits.
        self.has_premises = False
        # The narrowest type of the inputs, or that of the results if it is wider. A Cast to it rounds no more than any
        # operator does.
        self.working_type: DType = np.dtype(np.float64)
        # The widest type of the results. To round a constant to a narrower one is to change it.
        self.result_type: DType = np.dtype(np.float16)

    def constant(self, number: Any, dtype: DType) -> Element:
        if dtype.kind != "f":
            return super().constant(number, dtype)
        return self.reals.constant(number, np.promote_types(dtype, self.result_type))

    def choose(
        self, condition: Truth, then: Callable[[], Element], otherwise: Callable[[], Element], dtype: DType
    ) -> Element:
        if dtype.kind == "f":
            return self.reals.choose(condition, then, otherwise)
        return super().choose(condition, then, otherwise, dtype)

    def array(self, array: Array) -> SymbolicTensor:
        if array.dtype.kind != "f" or not array.size or is_uniform(array):
            return super().array(array)
        return self.weight(f"constant{len(self.arrays)}", array)

    def flattened(self, index: Index, shape: Shape) -> Dim:
        """A polynomial, which `Indices.floor_divide` can take apart again."""
        place: Dim = 0
        for coordinate, dim in zip(index, shape, strict=True):
            place = place * dim + coordinate
        return place

    def tensor(self, name: str, dtype: DType, shape: Sequence[Dim], **facts: Any) -> SymbolicTensor:
        """One whose elements are atoms."""

        def element(index: Index) -> Form:
            # Where there is only one place, z3 need not be asked whether two indices are that one.
            places = (0 if dim == 1 else place for place, dim in zip(index, shape, strict=True))
            return alone(self.reals.atom(name, list(places), **facts))

        return SymbolicTensor(self, dtype, shape, element)

    def weight(self, name: str, array: Array) -> SymbolicTensor:
        """A constant of floats. Its elements are only read where two sides have different ones."""
        self.add_arrays(arrays := arrays_of(name, array))
        # The original's weights are what they are. Whoever computes with them does so in float32 at least.
        dtype = np.result_type(array.dtype, self.result_type, np.float32 if self.is_in_original else np.float16)
        finite = self.tensor(name, array.dtype, array.shape, is_known=True, error=forms.rounding_of(dtype))

        def element(index: Index) -> Form:
            self.has_premises |= any(map(self._follows_from_sizes, index))
            if len(arrays) == 1:
                form: Form = finite.at(index)
                return form
            is_hidden = self.unknown(name + _MASK, map(self.integers.term, index), BOOL)
            return self.reals.choose(is_hidden, lambda: self.constant(-np.inf, array.dtype), lambda: finite.at(index))

        return SymbolicTensor(self, array.dtype, array.shape, element)

    def _follows_from_sizes(self, place: Dim) -> bool:
        """Whether an index goes as far as the sizes take it, so that a small sample reads only the first rows."""
        names = self.indices.names(place) - self.indices.ranges.keys() - self.arrays.keys()
        return bool(names) and not any(name.startswith("leaf") for name in names)

    def add_arrays(self, arrays: dict[str, Array]) -> None:
        """Let coefficients and conditions be computed from these."""
        self.arrays.update(arrays)
        self.reals.tables.update(arrays)


def arrays_of(name: str, array: Array) -> dict[str, Array]:
    """A weight by its name. One with -inf in it, as a mask has, comes as its numbers and as where it has none."""
    flat = array.ravel("K")
    slabs = (flat[start : start + _SLAB] for start in range(0, flat.size, _SLAB))
    if array.dtype.kind != "f" or all(np.isfinite(slab).all() for slab in slabs):
        return {name: array}
    is_hidden = np.isneginf(array)
    if not (is_hidden | np.isfinite(array)).all():
        raise UndecidedError("a weight is NaN or +inf")
    return {name: np.where(is_hidden, array.dtype.type(0), array), name + _MASK: is_hidden}


RealMeaning: TypeAlias = Callable[[Operation, RealTheory], SymbolicTensor]
M = TypeVar("M", bound=RealMeaning)
# The meanings for nodes that read or give floats. Other nodes, and those that only move floats, have the solver's.
REAL_MEANINGS: dict[str, Known] = {}


def means(types: str, attributes: str = "") -> Callable[[M], M]:
    """As the solver's `means`."""

    def register(meaning: M) -> M:
        def with_theory(operation: Operation) -> SymbolicTensor:
            assert isinstance(operation.theory, RealTheory)
            return meaning(operation, operation.theory)

        REAL_MEANINGS.update(dict.fromkeys(types.split(), Known(with_theory, frozenset(attributes.split()))))
        return meaning

    return register


def attribute(operation: Operation, theory: RealTheory, name: str, default: float) -> Form:
    """An attribute that is a float. It has 32 bits, whatever the operands have."""
    return theory.reals.constant(np.float32(operation.attrs.get(name, default)).item(), np.dtype(np.float32))
