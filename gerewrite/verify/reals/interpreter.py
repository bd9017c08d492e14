"""Runs the exported graphs of two regions on tensors of forms."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.ir.attrs import plain
from gerewrite.ir.desc import Array, Facts, is_float
from gerewrite.ir.dims import Bounds, Dim, Symbol, bounds_of
from gerewrite.ir.internals import attrs_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify.reals import elementwise, norms, products, reductions, windows  # noqa: F401  (they register)
from gerewrite.verify.reals.bodies import body_of
from gerewrite.verify.reals.equality import Case, Equality
from gerewrite.verify.reals.theory import REAL_MEANINGS, RealTheory
from gerewrite.verify.solver.interpreter import Interpreter, can_write_down
from gerewrite.verify.solver.logic import Truth, UndecidedError, all_of, negation
from gerewrite.verify.solver.operations import Meaning, Operation, Scope
from gerewrite.verify.solver.tensors import Element, SymbolicTensor, is_supported

# Bodies may call one another so deeply.
_MAX_DEPTH = 8


class RealInterpreter(Interpreter):
    """`constants` are taken at their values, and the elements of `weights` are only read to compare coefficients."""

    theory: RealTheory

    def __init__(
        self, theory: RealTheory, facts: Sequence[Facts], constants: Mapping[int, Array], weights: Mapping[int, Array]
    ) -> None:
        super().__init__(theory, facts, constants)
        self.equality = Equality(theory.reals, theory.comparisons, theory.logic, theory.arrays)
        self._weights = weights
        self._depth = 0
        variables = (each for number, each in enumerate(facts) if number not in {*constants, *weights})
        floats = (each.dtype for each in variables if each.dtype is not None and each.dtype.kind == "f")
        theory.working_type = min(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float64))

    def round_as(self, results: Sequence[Value]) -> None:
        """Let no Cast and no constant round more coarsely than these results do."""
        theory = self.theory
        floats = (value.dtype for value in results if value.dtype is not None and value.dtype.kind == "f")
        theory.result_type = max(floats, key=lambda dtype: dtype.itemsize, default=theory.result_type)
        theory.working_type = np.promote_types(theory.working_type, theory.result_type)

    def are_equal(self, a: SymbolicTensor, b: SymbolicTensor, *, is_exact: bool = False) -> bool:
        """Whether two tensors are proved to have one type and equal elements."""
        equality, indices = self.equality, self.theory.indices
        if a.dtype.kind != "f" or a.dtype != b.dtype or a.rank != b.rank:
            return equality.is_impossible(Case(), super().difference(a, b, any_zero=True))
        if not equality.is_impossible(Case(), negation(all_of(map(indices.equal, a.shape, b.shape)))):
            return False
        if a.base is b.base or 0 in a.shape:
            return True

        def elements(*index: Dim) -> tuple[Element, Element]:
            return a.at(index), b.at(index)

        variables, (old, new) = indices.over(a.shape, elements)
        return equality.holds(old, new, Case(indices.guards(all_of(map(indices.is_in_range, variables))), is_exact))

    def difference(self, a: SymbolicTensor, b: SymbolicTensor, *, any_zero: bool) -> Truth:
        """This is asked of the operands of an operator without a form, which may jump."""
        return not self.are_equal(a, b, is_exact=True)

    def _assume_sizes(self) -> None:
        """And that no input is empty."""
        indices = self.theory.indices
        sizes = dict.fromkeys(dim for each in self._facts for dim in each.shape or () if isinstance(dim, Symbol))
        for size in sizes:
            if size.is_plain:
                least, most = bounds_of(size)
                indices.sizes[size] = indices.variable(f"size{len(indices.sizes)}", Bounds(max(least, 1), most))
        super()._assume_sizes()
        for size in sizes:
            self.theory.logic.assume(indices.less(0, indices.size(size)))

    def _meaning_of(self, node: Node, attrs: Mapping[str, Any]) -> Meaning | None:
        dtypes = [value.dtype for value in (*inputs_of(node), *node.outputs) if value is not None]
        if any(dtype is None for dtype in dtypes):
            raise UndecidedError(f"the types of a {node.type} are not known")
        general = super()._meaning_of(node, attrs)
        if all(dtype is not None and dtype.kind != "f" for dtype in dtypes):
            return general
        if not node.domain and (known := REAL_MEANINGS.get(node.type)) is not None:
            is_covered = known.attributes.issuperset(attrs) and len(node.outputs) == 1
            return known.meaning if is_covered else None
        # What only moves elements about, or reads a shape, is the same for forms as for floats.
        return None if Trait.ELEMENTWISE in node.traits else general

    def _without_meaning(
        self, node: Node, recipe: Hashable, operands: list[SymbolicTensor | None], scope: Scope
    ) -> list[SymbolicTensor]:
        body = (
            body_of(node, [None if each is None else each.shape for each in operands])
            if self._depth < _MAX_DEPTH
            else None
        )
        if body is not None and len(body.graph.outputs) >= len(node.outputs):
            inputs = {value: operands[port] for value, port in zip(body.graph.inputs, body.ports, strict=True)}
            values = {value: tensor for value, tensor in inputs.items() if tensor is not None}
            self.theory.has_premises |= not scope.is_original
            self._depth += 1
            results = self._run(body.graph, values, dataclasses.replace(scope, opset=body.graph.opset or 0))
            self._depth -= 1
            return results
        dtypes = {None if value is None else value.dtype for value in (*inputs_of(node), *node.outputs)}
        are_floats = len(dtypes) == 1 and all(map(is_float, dtypes))
        if not node.domain and Trait.ELEMENTWISE in node.traits and are_floats and len(node.outputs) == 1:
            return [
                elementwise.any_function(Operation(node.type, operands, plain(attrs_of(node)), 1, scope), self.theory)
            ]
        return super()._without_meaning(node, recipe, operands, scope)

    def _any_result(self, node: Node, facts: Facts, operand: SymbolicTensor | None) -> SymbolicTensor:
        result = super()._any_result(node, facts, operand)
        if result.dtype.kind != "f":
            return result
        return self.theory.tensor(f"tensor{self._unknown_tensors}", result.dtype, result.shape, is_total=False)

    def _constant(self, value: Value) -> SymbolicTensor:
        array = value.const
        if array is not None and is_supported(array.dtype) and array.dtype.kind == "f" and not can_write_down(array):
            return self.theory.array(array)
        return super()._constant(value)

    def _free_leaf(self, number: int) -> SymbolicTensor:
        name, free, array = f"leaf{number}", super()._free_leaf(number), self._weights.get(number)
        if free.dtype.kind == "f":
            del self.free_elements[number]
            return (
                self.theory.tensor(name, free.dtype, free.shape) if array is None else self.theory.weight(name, array)
            )
        if array is not None:
            del self.free_elements[number]
            self.theory.add_arrays({name: array})
        return free
