"""Runs the exported graphs of two regions on symbolic tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gerewrite.dialects.namespace import behavior_of
from gerewrite.ir.attrs import hashable, plain
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import MAX_ELEMENTS, conditions_among, lower_bound
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, definition_of, facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.behavior import NOTHING_KNOWN
from gerewrite.verify.inputs.sizes import atoms_of
from gerewrite.verify.solver import elementwise, movement, shapes  # noqa: F401  (they register the meanings)
from gerewrite.verify.solver.logic import Truth, UndecidedError, all_of, any_of, negation
from gerewrite.verify.solver.operations import MEANINGS, Meaning, Operation, Scope
from gerewrite.verify.solver.tensors import INT64, Element, Index, SymbolicTensor, Theory, is_supported, is_uniform

# A constant with more elements than this is taken to be any tensor of its type, unless they are all the same.
_MAX_TABLE = 256
# Before this opset, operators broadcast by other rules.
_FIRST_OPSET = 7


def can_write_down(array: Array) -> bool:
    """Whether the solver can take a constant at its value."""
    return is_supported(array.dtype) and (array.size <= _MAX_TABLE or is_uniform(array))


class Interpreter:
    """`facts` has the type of each input by number, and `constants` the elements of some of them."""

    def __init__(self, theory: Theory, facts: Sequence[Facts], constants: Mapping[int, Array]) -> None:
        self.theory = theory
        self.obligations: list[Truth] = []
        # For each input, the elements that the solver has been free to choose.
        self.free_elements: dict[int, dict[Index, Element]] = {}
        # Ways in which the operands of an operator without a meaning may differ between the sides.
        self.suspicions: list[Truth] = []
        # Whether some operator jumps or bends at a value of a float.
        self.has_float_steps = False
        self._facts = facts
        self._constants = constants
        self._leaves: dict[int, SymbolicTensor] = {}
        self._arrays: dict[Hashable, SymbolicTensor] = {}
        self._results: dict[Hashable, list[SymbolicTensor]] = {}
        self._opaque: dict[Hashable, list[tuple[list[SymbolicTensor | None], list[SymbolicTensor]]]] = {}
        self._unknown_tensors = 0
        self._assume_sizes()

    def run(self, graph: Graph, *, is_original: bool) -> list[SymbolicTensor]:
        """A graph's outputs. The original must be run first."""
        opset = graph.opset or 0
        if opset < _FIRST_OPSET:
            raise UndecidedError("the opset is too old")
        if not all(value.name.startswith("leaf") for value in graph.inputs):
            raise UndecidedError("a subgraph has weights")
        values = {value: self.leaf(int(value.name.removeprefix("leaf"))) for value in graph.inputs}
        return self._run(graph, values, Scope(self.theory, is_original, opset, obligations=self.obligations))

    def leaf(self, number: int) -> SymbolicTensor:
        """The input of that number, which both sides share."""
        if number not in self._leaves:
            known = self._constants.get(number)
            self._leaves[number] = self._free_leaf(number) if known is None else self._array(known)
        return self._leaves[number]

    def difference(self, a: SymbolicTensor, b: SymbolicTensor, *, any_zero: bool) -> Truth:
        """That two tensors differ in their type or in some element."""
        if a.dtype != b.dtype or a.rank != b.rank:
            return True
        theory = self.theory
        ways = [negation(all_of(map(theory.integers.equal, a.shape, b.shape)))]
        if a.base is not b.base and ways[0] is not True:
            for index, is_inside in theory.positions(a.shape):
                same = theory.same(a.at(index), b.at(index), a.dtype, any_zero=any_zero)
                ways.append(all_of([is_inside, negation(same)]))
        return any_of(ways)

    def _assume_sizes(self) -> None:
        integers, logic = self.theory.integers, self.theory.logic
        atoms = atoms_of(self._facts)
        for atom in atoms:
            integers.size(atom)
        never_negative = [dim for each in self._facts for dim in each.shape or ()]
        never_negative += conditions_among(atoms)
        for dim in dict.fromkeys(never_negative):
            logic.assume(negation(integers.less(integers.size(dim), 0)))
        # A product of sizes may be any number, but no tensor has an axis that long.
        for dim in dict.fromkeys(dim for each in self._facts for dim in each.shape or ()):
            logic.assume(integers.less(integers.size(dim), MAX_ELEMENTS + 1))

    def _run(self, graph: Graph, values: dict[Value, SymbolicTensor], scope: Scope) -> list[SymbolicTensor]:
        for node in graph.topological_order():
            if node.is_const:
                values[node.outputs[0]] = self._constant(node.outputs[0])
            elif node.is_operator:
                values.update(zip(node.outputs, self._apply(node, values, scope), strict=False))
        return [values[value] for value in graph.outputs]

    def _apply(self, node: Node, values: dict[Value, SymbolicTensor], scope: Scope) -> list[SymbolicTensor]:
        operands = [None if value is None else values[value] for value in inputs_of(node)]
        if node.type == "If" and not node.domain:
            return self._branch(node, operands[0], values, scope)
        if node.subgraphs or definition_of(node) is not None:
            raise UndecidedError(f"the solver has no {node.type}")
        reads_floats = any(each and each.dtype.kind == "f" for each in operands)
        self.has_float_steps |= reads_floats and behavior_of(node).has_steps
        attrs = {name: value for name, value in attrs_of(node).items() if not name.startswith("_")}
        recipe = (node.domain, node.type, node.overload, scope.opset, _key(attrs), len(node.outputs))
        # What the original has computed, the replacement can too: the same node adds no obligations.
        key = (recipe, tuple(operands))
        if key in self._results:
            return self._results[key]
        meaning = self._meaning_of(node, attrs)
        if meaning is None:
            results = self._without_meaning(node, recipe, operands, scope)
        else:
            made = meaning(Operation(node.type, operands, plain(attrs), len(node.outputs), scope))
            results = made if isinstance(made, list) else [made]
        if scope.path is True:
            self._results[key] = results
        return results

    def _meaning_of(self, node: Node, attrs: Mapping[str, Any]) -> Meaning | None:
        """The node's own formula; or for any other function of elements that keeps their dtype, the general one."""
        if node.domain:
            return None
        if (known := MEANINGS.get(node.type)) is not None:
            return known.meaning if known.attributes.issuperset(attrs) else None
        operands = inputs_of(node)
        if Trait.ELEMENTWISE not in node.traits or len(node.outputs) != 1 or not operands or None in operands:
            return None
        before, after = node.in_ports[0].value.dtype, node.outputs[0].dtype
        return elementwise.any_function if before is not None and after is not None and before == after else None

    def _branch(
        self, node: Node, condition: SymbolicTensor | None, values: dict[Value, SymbolicTensor], scope: Scope
    ) -> list[SymbolicTensor]:
        theory = self.theory
        if condition is None or any(dim != 1 for dim in condition.shape):
            raise UndecidedError("the condition of an If is no scalar")
        truth = theory.logic.resolve(condition.listed()[0])

        def results(name: str, taken: Truth) -> list[SymbolicTensor]:
            inner = dataclasses.replace(scope, path=all_of([scope.path, taken]))
            return self._run(attrs_of(node)[name], values, inner)

        if isinstance(truth, bool):
            return results("then_branch" if truth else "else_branch", True)

        def merged(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
            if a.rank != b.rank or a.dtype != b.dtype:
                raise UndecidedError("the branches of an If differ in rank")

            def element(index: Index) -> Element:
                return theory.choose(truth, lambda: a.at(index), lambda: b.at(index), a.dtype)

            shape = [theory.integers.choose(truth, x, y) for x, y in zip(a.shape, b.shape, strict=True)]
            return SymbolicTensor(theory, a.dtype, shape, element)

        return list(map(merged, results("then_branch", truth), results("else_branch", negation(truth))))

    def _without_meaning(
        self, node: Node, recipe: Hashable, operands: list[SymbolicTensor | None], scope: Scope
    ) -> list[SymbolicTensor]:
        """A MatMul, say, gives any tensor in the original. The replacement must apply it to the same operands."""
        if scope.is_original:
            results = [
                self._any_result(node, facts_of(value), operands[0] if operands else None) for value in node.outputs
            ]
            if scope.path is True:
                self._opaque.setdefault(recipe, []).append((operands, results))
            return results
        suspicions = []
        for theirs, results in self._opaque.get(recipe, ()):
            if [each is None for each in theirs] != [each is None for each in operands]:
                continue
            pairs = [(a, b) for a, b in zip(theirs, operands, strict=True) if a and b and a is not b]
            differs = any_of(self.difference(a, b, any_zero=False) for a, b in pairs)
            if not self.theory.logic.is_possible(differs):
                return results
            suspicions.append(differs)
        self.suspicions += suspicions
        raise UndecidedError(f"the solver has no {node.type}")

    def _any_result(self, node: Node, facts: Facts, operand: SymbolicTensor | None) -> SymbolicTensor:
        theory, dtype = self.theory, facts.dtype
        if dtype is None or not is_supported(dtype) or facts.shape is None:
            raise UndecidedError(f"the type of a result of {node.type} is not known")
        self._unknown_tensors += 1
        name = f"tensor{self._unknown_tensors}"
        behavior = NOTHING_KNOWN if node.domain else behavior_of(node)

        @functools.cache
        def is_never_negative() -> bool:
            if Trait.KEEPS_SIGN not in behavior.traits or dtype.kind != "f" or operand is None:
                return False
            if behavior.empty_result < 0:
                pooled = Counter(operand.shape) - Counter(map(theory.integers.size, facts.shape or ()))
                return all(lower_bound(dim) > 0 for dim in pooled) and self._is_never_negative(operand)
            return self._is_never_negative(operand)

        @functools.cache
        def is_a_count() -> bool:
            """A sum of ones and zeros. No tensor has so many elements that it overflows int64."""
            is_a_sum = Trait.SUMS in behavior.traits and dtype == INT64
            return is_a_sum and operand is not None and self._is_binary(operand)

        def element(index: Index) -> Element:
            result = theory.unknown(name, map(theory.integers.term, index), dtype)
            if behavior.result_range is not None and dtype.kind == "f":
                elementwise.assume_range(theory, result, dtype, behavior.result_range)
            if is_never_negative():
                theory.logic.assume(negation(theory.floats.is_negative(result)))
            if is_a_count():
                theory.logic.assume(theory.integers.within(result, 0, MAX_ELEMENTS + 1))
            return result

        return SymbolicTensor(theory, dtype, [theory.integers.size(dim) for dim in facts.shape], element)

    def _is_never_negative(self, tensor: SymbolicTensor) -> bool:
        theory = self.theory
        places = theory.positions(tensor.shape)
        is_negative = any_of(
            all_of([is_inside, theory.floats.is_negative(tensor.at(index))]) for index, is_inside in places
        )
        return not theory.logic.may_hold(is_negative)

    def _is_binary(self, tensor: SymbolicTensor) -> bool:
        theory = self.theory
        is_other = any_of(
            all_of([is_inside, negation(theory.integers.within(tensor.at(index), 0, 2))])
            for index, is_inside in theory.positions(tensor.shape)
        )
        return not theory.logic.may_hold(is_other)

    def _constant(self, value: Value) -> SymbolicTensor:
        array = value.const
        if array is None or not can_write_down(array):
            raise UndecidedError("a constant is too large to write down")
        return self._array(array)

    def _array(self, array: Array) -> SymbolicTensor:
        key = (array.dtype, array.shape, array.reshape(-1)[:_MAX_TABLE].tobytes())
        if key not in self._arrays:
            self._arrays[key] = self.theory.array(array)
        return self._arrays[key]

    def _free_leaf(self, number: int) -> SymbolicTensor:
        theory, (dtype, shape, data, _, bounds) = self.theory, self._facts[number]
        if dtype is None or not is_supported(dtype) or shape is None:
            raise UndecidedError(f"the solver has no {dtype}")
        chosen = self.free_elements.setdefault(number, {})

        def element(index: Index) -> Element:
            name, place = f"leaf{number}", map(theory.integers.term, index)
            chosen[index] = (
                theory.integers.unknown(name, place, bounds) if bounds else theory.unknown(name, place, dtype)
            )
            return chosen[index]

        free = SymbolicTensor(theory, dtype, [theory.integers.size(dim) for dim in shape], element)
        if data is None:
            return free
        elements = []
        for (index, _), known in zip(theory.positions(free.shape), data, strict=True):
            if known is None:
                elements.append(free.at(index))
            elif dtype.kind == "b":
                elements.append(negation(theory.integers.equal(theory.integers.size(known), 0)))
            else:
                elements.append(theory.integers.size(known))
        return theory.table(elements, dtype, [dim for dim in shape if isinstance(dim, int)])


def _key(attrs: Mapping[str, Any]) -> Hashable:
    return tuple((name, hashable(value)) for name, value in sorted(attrs.items()))
