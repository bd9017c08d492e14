"""What `--assume` says of a model's named sizes, and what a user's samples show of them."""

from __future__ import annotations

import ast
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gerewrite.analysis.samples import Sample
from gerewrite.errors import GerewriteWarning, UsageError, suggest
from gerewrite.ir import dim_syntax
from gerewrite.ir.beliefs import NamedSizes
from gerewrite.ir.desc import facts_of
from gerewrite.ir.dims import (
    ANY_SIZE,
    SYMBOLIC_FUNCTIONS,
    Bounds,
    Dim,
    Shape,
    Symbol,
    atom,
    bounds_of,
    replace_atoms,
    substitute,
    terms_of,
)
from gerewrite.ir.graph import Graph

_EXAMPLES = "such as 'seq>=1' or 'total==past+seq'"


class Assumption(NamedTuple):
    """One `--assume`. It holds where each of `zero` is 0, and none of `not_negative` is below 0."""

    text: str
    zero: Sequence[Dim]
    not_negative: Sequence[Dim]

    def names(self) -> set[Symbol]:
        """The sizes that it is about."""
        return _atoms([*self.zero, *self.not_negative])

    def is_broken_by(self, sizes: Mapping[Symbol, int]) -> bool:
        """Whether these sizes are enough to tell that it does not hold."""
        if not self.names() <= sizes.keys():
            return False
        try:
            return any(substitute(dim, sizes) != 0 for dim in self.zero) or any(
                substitute(dim, sizes) < 0 for dim in self.not_negative
            )
        except ZeroDivisionError:
            return True


def stated_shapes(graph: Graph) -> dict[str, Shape]:
    """The shape of each input as the model states it."""
    return {value.name: facts_of(value.desc).shape or () for value in graph.inputs}


def read_assumptions(texts: Iterable[str], graph: Graph) -> list[Assumption]:
    """Raises `UsageError` for a text that is no fact about the sizes that the graph's inputs name."""
    named = _atoms(itertools.chain.from_iterable(stated_shapes(graph).values()))
    return [_read(text, sorted(str(name) for name in named if not name.is_unknown)) for text in texts]


def _read(text: str, names: Sequence[str]) -> Assumption:
    def size_named(name: str) -> Symbol:
        if name not in names:
            hint = suggest(name, names) or f"; they name {', '.join(names) or 'none'}"
            raise UsageError(f"--assume {text!r}: the model's inputs name no size {name!r}{hint}")
        return atom(name)

    try:
        tree = dim_syntax.parse(_with_odd_names_quoted(str(text), names))
        if not isinstance(tree, ast.Compare):
            raise dim_syntax.NotArithmeticError
        sides = [dim_syntax.compute(side, size_named, SYMBOLIC_FUNCTIONS) for side in (tree.left, *tree.comparators)]
    except dim_syntax.NotArithmeticError:
        raise UsageError(f"--assume {text!r}: it is not a comparison of sizes, {_EXAMPLES}") from None
    zero = []
    not_negative = []
    for sign, (left, right) in zip(tree.ops, itertools.pairwise(sides), strict=True):
        match sign:
            case ast.Eq():
                zero.append(left - right)
            case ast.GtE():
                not_negative.append(left - right)
            case ast.Gt():
                not_negative.append(left - right - 1)
            case ast.LtE():
                not_negative.append(right - left)
            case ast.Lt():
                not_negative.append(right - left - 1)
            case ast.NotEq() if right == 0 and bounds_of(left).least >= 0:
                not_negative.append(left - 1)
            case _:
                raise UsageError(f"--assume {text!r}: only bounds and equations can be assumed, {_EXAMPLES}")
    return Assumption(text.strip(), zero, not_negative)


def _with_odd_names_quoted(text: str, names: Sequence[str]) -> str:
    """Let `batch size>=1` be written for a dim that is called `batch size`."""
    odd = sorted((name for name in names if not dim_syntax.PLAIN_NAME.fullmatch(name)), key=len, reverse=True)
    if not odd:
        return text
    return re.sub(rf"(?<![\w'\"])({'|'.join(map(re.escape, odd))})(?![\w'\"])", lambda found: repr(found[0]), text)


def assumed_sizes(assumptions: Sequence[Assumption], refuted: frozenset[Symbol] = frozenset()) -> NamedSizes:
    """What each name means under the assumptions. Raises `UsageError` if they cannot all hold."""
    solved: dict[Symbol, Dim] = {}
    conditions = [dim for each in assumptions for dim in each.not_negative]
    for difference in (dim for each in assumptions for dim in each.zero):
        difference = replace_atoms(difference, solved)
        if (solution := _solved(difference)) is None:
            conditions += [difference, -difference]
            continue
        name, meaning = solution
        solved = {earlier: replace_atoms(dim, {name: meaning}) for earlier, dim in solved.items()} | {name: meaning}
        conditions.append(name)
    conditions = [replace_atoms(dim, solved) for dim in conditions]
    bounds = _bounds(conditions)
    if bounds is None:
        raise UsageError(f"--assume: no sizes satisfy {' and '.join(repr(each.text) for each in assumptions)}")
    bounded: dict[Symbol, Dim] = {}
    for name, (least, most) in bounds.items():
        own = [dim for dim in conditions if isinstance(dim, Symbol) and name in dim.atoms()]
        bounded[name] = least if least == most else atom(name, Bounds(least, most), own)
    return NamedSizes(bounded | {name: replace_atoms(dim, bounded) for name, dim in solved.items()}, refuted)


def _solved(difference: Dim) -> tuple[Symbol, Dim] | None:
    """An equation as one name and what it equals. `total == past + seq` gives `total`, whichever side it is on."""
    solutions = []
    for factors, scale in terms_of(difference).items():
        if len(factors) == 1 and factors[0].is_plain and abs(scale) == 1:
            meaning = factors[0] - difference * scale
            if factors[0] not in _atoms([meaning]):
                solutions.append((factors[0], meaning))
    return min(solutions, key=lambda solution: bounds_of(solution[1]).least < 0, default=None)


def _bounds(conditions: Sequence[Dim]) -> dict[Symbol, Bounds] | None:
    """The bounds of each name that follow from expressions which are not negative; None if they contradict."""
    bounds = dict.fromkeys(sorted(_atoms(conditions), key=str), ANY_SIZE)
    # One bound may tighten another, as `seq>=1` does that of `past` in `past+seq<=4096`.
    for _ in conditions:
        for condition in conditions:
            current = {name: atom(name, each) for name, each in bounds.items()}
            if bounds_of(replace_atoms(condition, current)).most < 0:
                return None
            for factors, scale in terms_of(condition).items():
                if len(factors) != 1 or not (name := factors[0]).is_plain:
                    continue
                room = bounds_of(replace_atoms(condition - name * scale, current)).most
                least, most = bounds[name]
                if scale > 0:
                    bounds[name] = Bounds(max(least, -(room // scale)), most)
                else:
                    bounds[name] = Bounds(least, min(most, room // -scale))
    return bounds if all(least <= most for least, most in bounds.values()) else None


def refuted_by(samples: Sequence[Sample], graph: Graph, assumptions: Sequence[Assumption]) -> frozenset[Symbol]:
    """The names and expressions in the inputs' shapes that a sample contradicts.

    Raises `UsageError` for a sample that contradicts an assumption.
    """
    shapes = stated_shapes(graph)
    refuted: set[Symbol] = set()
    for sample in samples:
        dims = [
            (dim, size)
            for name, array in sample.arrays.items()
            for dim, size in zip(shapes.get(name, ()), array.shape, strict=False)
            if isinstance(dim, Symbol)
        ]
        sizes = {dim: size for dim, size in reversed(dims) if dim.is_plain}
        for dim, size in dims:
            if dim not in refuted and not _may_be(dim, size, sizes):
                refuted.add(dim)
                message = (
                    f"{sample.label} does not fit the name {str(dim)!r} in the model's inputs, so nothing relies on it"
                )
                warnings.warn(message, GerewriteWarning, 2)
        for assumption in assumptions:
            if assumption.is_broken_by(sizes):
                where = ", ".join(f"{name}={sizes[name]}" for name in sorted(assumption.names(), key=str))
                raise UsageError(f"{sample.label} has {where}, which --assume {assumption.text!r} rules out")
    return frozenset(refuted)


def _may_be(dim: Symbol, size: int, sizes: Mapping[Symbol, int]) -> bool:
    try:
        least, most = bounds_of(replace_atoms(dim, sizes))
    except ZeroDivisionError:
        return False
    return least <= size <= most


def _atoms(dims: Iterable[Dim]) -> set[Symbol]:
    return {each for dim in dims if isinstance(dim, Symbol) for each in dim.atoms()}
