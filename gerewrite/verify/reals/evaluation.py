"""Computes a form with NumPy, at all the values of its variables at once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import z3

from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.forms import Atom, Form, Guard, Term
from gerewrite.verify.reals.indices import Indices
from gerewrite.verify.solver import logic
from gerewrite.verify.solver.logic import UndecidedError

# No one factor is computed at more points.
_MAX_POINTS = 1 << 27
FUNCTIONS: dict[str, Callable[..., Any]] = {
    forms.BRACKET: lambda x: x,
    forms.EXP: np.exp,
    forms.LOG: np.log,
    forms.MAX: np.maximum,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
}


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _on_integers(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return _folded(lambda a, b: function(_as_int64(a), _as_int64(b)))


# z3 divides so that the remainder is never negative.
_OPERATORS: dict[int, Callable[..., Any]] = {
    z3.Z3_OP_ADD: _on_integers(operator.add),
    z3.Z3_OP_SUB: _on_integers(operator.sub),
    z3.Z3_OP_MUL: _on_integers(operator.mul),
    z3.Z3_OP_IDIV: _on_integers(lambda a, b: a // abs(b) * np.sign(b)),
    z3.Z3_OP_MOD: _on_integers(lambda a, b: a % abs(b)),
    z3.Z3_OP_UMINUS: operator.neg,
    z3.Z3_OP_ITE: np.where,
    z3.Z3_OP_EQ: np.equal,
    z3.Z3_OP_DISTINCT: np.not_equal,
    z3.Z3_OP_LT: np.less,
    z3.Z3_OP_LE: np.less_equal,
    z3.Z3_OP_GT: np.greater,
    z3.Z3_OP_GE: np.greater_equal,
    z3.Z3_OP_NOT: np.logical_not,
    z3.Z3_OP_AND: _folded(np.logical_and),
    z3.Z3_OP_OR: _folded(np.logical_or),
    z3.Z3_OP_TRUE: lambda: True,
    z3.Z3_OP_FALSE: lambda: False,
}
# Two integers that are no larger have a sum and a product that int64 holds.
_MAX_INTEGER = 2**31


class Grid:
    """Some integers, each of which runs along an axis of its own. Every result broadcasts to the grid's shape.

    Raises `UndecidedError` for whatever does not follow from those integers and the `arrays`.
    """

    def __init__(
        self, indices: Indices, arrays: Mapping[str, Array], axes: Mapping[Dim, range], aliases: Mapping[Dim, Dim]
    ) -> None:
        """The first of the `axes` is the last of NumPy's. `aliases` has the integers that equal one of them."""
        self.indices = indices
        self.arrays = arrays
        self.aliases = aliases
        self.axes = axes
        # By the id of their terms: the integers of the axes, and what has been computed from them.
        self._values: dict[int, Any] = {
            indices.term(number).get_id(): np.arange(values.start, values.stop).reshape(-1, *[1] * depth)
            for depth, (number, values) in enumerate(axes.items())
        }

    def extended(self, axes: Mapping[Dim, range]) -> Self:
        """With more axes in front. A sum within another may use the same variable, which then hides the outer one."""
        outer = {self.indices.fresh() if number in axes else number: values for number, values in self.axes.items()}
        return type(self)(self.indices, self.arrays, {**outer, **axes}, self.aliases)

    def integer(self, number: Dim) -> Any:
        """An integer or a condition."""
        number = self.aliases.get(number, number)
        return self.formula(self.indices.term(number)) if isinstance(number, Symbol) else number

    def holds(self, guard: Guard) -> Any:
        """Where a guard does."""
        return np.equal(self.integer(guard.condition), guard.holds)

    def formula(self, term: logic.Term) -> Any:
        """An expression of z3's."""
        key = term.get_id()
        if key not in self._values:
            kind = term.decl().kind()
            if kind == z3.Z3_OP_ANUM:
                value = term.as_long()
            elif kind == z3.Z3_OP_UNINTERPRETED:
                value = self.element(term.decl().name(), list(map(self.formula, term.children())))
                value = value if z3.is_bool(term) else _as_int64(value)
            elif kind in _OPERATORS:
                value = _OPERATORS[kind](*map(self.formula, term.children()))
            else:
                raise UndecidedError(f"{term.decl().name()} cannot be computed")
            self._values[key] = value
        return self._values[key]

    def element(self, name: str, index: Sequence[Any]) -> Any:
        """An index may lie outside the array where a guard does not hold. Any element will do there."""
        if name not in self.arrays or not self.arrays[name].size:
            raise UndecidedError(f"{name} is not known")
        array = self.arrays[name]
        _require_affordable(index)
        return array[tuple(np.clip(place, 0, size - 1) for place, size in zip(index, array.shape, strict=True))]

    def form(self, form: Form) -> Any:
        """Its value, in float64."""
        values = [self.term(term)[0] for term in form]
        _require_affordable(values)
        return sum(values, np.float64(0))

    def term(self, term: Term) -> tuple[Any, Any]:
        """Its value, and the sum of the sizes of its summands."""
        grid = self.extended({variable: self.range_of(variable) for variable in term.bound}) if term.bound else self
        factors: list[Any] = [np.float64(term.scale.value)]
        for atom, power in term.factors:
            value = np.asarray(grid.atom(atom), np.float64)
            factors.append(value if power == 1 else value ** float(power))
        guards = [grid.holds(guard) for guard in term.guards]
        if term.bound:
            operands = [*factors, *(np.asarray(guard, np.float64) for guard in guards)]
            return self._contracted(operands), self._contracted(list(map(abs, operands)))
        _require_affordable([*factors, *guards])
        value = functools.reduce(operator.mul, sorted(factors, key=np.size))
        for guard in guards:
            value = np.where(guard, value, 0)
        return value, abs(value)

    def range_of(self, variable: Symbol) -> range:
        """The values over which a sum runs."""
        if variable not in self.indices.ranges:
            raise UndecidedError("the length of a sum is not fixed")
        return self.indices.ranges[variable]

    def atom(self, atom: Atom) -> Any:
        """Its value."""
        index = list(map(self.integer, atom.index))
        if atom.name == forms.NUMBER:
            return index[0]
        if atom.name in FUNCTIONS:
            return FUNCTIONS[atom.name](*map(self.form, atom.arguments))
        return self.element(atom.name, index)

    def _contracted(self, operands: Sequence[Any]) -> Any:
        """The product, summed over the axes in front of this grid's. As matrix products, that never fills a grid."""
        labelled: list[Any] = []
        sizes = {}
        for operand in operands:
            axes = {depth: size for depth, size in enumerate(reversed(operand.shape)) if size != 1}
            labelled += [operand.squeeze(), list(reversed(axes))]
            sizes.update(axes)
        kept = range(len(self.axes))[::-1]
        total = np.einsum(*labelled, [depth for depth in kept if depth in sizes], optimize=True)
        return np.reshape(total, [sizes.get(depth, 1) for depth in kept])


def _as_int64(numbers: Any) -> Any:
    if np.max(numbers, initial=0) > _MAX_INTEGER or np.min(numbers, initial=0) < -_MAX_INTEGER:
        raise UndecidedError("an integer is too large to compute with")
    return np.asarray(numbers, np.int64)


def _require_affordable(operands: Sequence[Any]) -> None:
    if math.prod(np.broadcast_shapes(*map(np.shape, operands))) > _MAX_POINTS:
        raise UndecidedError("a coefficient has too many elements")
