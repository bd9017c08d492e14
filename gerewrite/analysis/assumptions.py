"""What `--assume` says of the sizes of a model's inputs.

A name in a shape is only a claim, which no runtime enforces. So each dynamic dim of an input is a size of its own. The
first dim that has some name keeps it, and any other is called by its place, as in `mask[1]`.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.analysis.input_bounds import InputBound, read_bound
from gerewrite.analysis.samples import Sample
from gerewrite.errors import UsageError, printable, suggest
from gerewrite.ir import dim_syntax
from gerewrite.ir.desc import is_float, stated_facts
from gerewrite.ir.dims import (
    ANY_SIZE,
    SYMBOLIC_FUNCTIONS,
    Bounds,
    Dim,
    Symbol,
    atom,
    bounds_of,
    replace_atoms,
    substitute,
    terms_of,
    unknown_dim,
)
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import InputDim, NamedSizes
from gerewrite.ir.internals import desc_of

USUAL = ("nonempty", "matching", "finite")
WORDS = ("usual", *USUAL, "names")
_EXAMPLES = f"such as 'seq>=1', 'total==past+seq' or '0<=input_ids<1000', or one of {', '.join(WORDS)}"


class Assumption(NamedTuple):
    """It holds where each of `zero` is 0, and none of `not_negative` is below 0.

    `text` is the `--assume` that it comes from, or is empty if the model itself enforces it.
    """

    text: str
    zero: Sequence[Dim] = ()
    not_negative: Sequence[Dim] = ()

    def names(self) -> set[Symbol]:
        """The sizes that it is about."""
        return atoms_in([*self.zero, *self.not_negative])

    def broken_by(self, sizes: Mapping[Symbol, int]) -> Dim | None:
        """The first of its expressions that these sizes are enough to refute."""
        for dim in (*self.zero, *self.not_negative):
            try:
                number = substitute(dim, sizes)
            except KeyError:
                continue
            except ZeroDivisionError:
                return dim
            if number < 0 or (number and dim in self.zero):
                return dim
        return None


def own_sizes(graph: Graph) -> dict[InputDim, Symbol]:
    """A symbol for each dynamic dim of the model's inputs."""
    sizes: dict[InputDim, Symbol] = {}
    taken: set[Symbol] = set()
    for value in graph.inputs:
        for axis, dim in enumerate(stated_facts(desc_of(value)).shape or ()):
            if isinstance(dim, Symbol):
                place = InputDim(value.name, axis, dim)
                keeps_name = dim.is_plain and not dim.is_unknown and dim not in taken
                size = atom(dim if keeps_name else str(place))
                sizes[place] = unknown_dim() if size in taken else size
                taken.add(sizes[place])
    return sizes


def words_in(texts: Iterable[str]) -> set[str]:
    """The assumptions that are one word, with `usual` spelled out."""
    words = {str(text).strip() for text in texts}.intersection(WORDS)
    return words.union(USUAL) if "usual" in words else words


def read_assumptions(
    texts: Iterable[str], graph: Graph, own: Mapping[InputDim, Symbol]
) -> tuple[list[Assumption], list[InputBound]]:
    """The comparisons of sizes among the texts, with `names`; and the bounds on elements.

    Raises `UsageError` for a text that cannot be assumed.
    """
    names = {name for name in atoms_in(place.stated for place in own) if not name.is_unknown}
    meanings: dict[str, Symbol] = {str(name): name for name in sorted(names, key=str)}
    places = {str(place): size for place, size in own.items()}
    # A name that an input and a size both have means the size.
    inputs = {value.name: value for value in graph.inputs if value.name not in meanings}
    found, bounds = [], []
    for text in (str(each).strip() for each in texts):
        if text == "names":
            found.append(Assumption(text, _as_named(own, names)))
        elif bound := read_bound(text, inputs):
            bounds.append(bound)
        elif text not in WORDS:
            found.append(_for_each_dim(_read(text, meanings, places), own))
    return found, bounds


def still_about(graph: Graph, texts: Iterable[str]) -> list[str]:
    """The texts whose sizes the inputs still have. A pass with a weaker claim may have changed those."""
    own = own_sizes(graph)
    readable = []
    for text in texts:
        with contextlib.suppress(UsageError):
            read_assumptions([text], graph, own)
            readable.append(text)
    return readable


def _as_named(own: Mapping[InputDim, Symbol], names: set[Symbol]) -> list[Dim]:
    """The equations which say that each dim is what these names make it."""
    claimed = (place for place in own if not place.stated.is_unknown and place.stated.atoms() & names)
    return [own[place] - place.stated for place in claimed if own[place] != place.stated]


def _for_each_dim(assumption: Assumption, own: Mapping[InputDim, Symbol]) -> Assumption:
    """What is said of a name is said of every dim that has it. An equation thereby makes those dims equal."""
    stated = {place.stated for place in own}
    # Of a name that stands only in expressions, such as `2*half`, nothing can be said but through those.
    zero = [*assumption.zero, *_as_named(own, assumption.names() - stated - set(own.values()))]
    not_negative = list(assumption.not_negative)
    for place, size in own.items():
        if size == place.stated or size in assumption.names():
            continue
        if place.stated in atoms_in(assumption.zero):
            zero.append(size - place.stated)
        elif place.stated in assumption.names():
            not_negative += [replace_atoms(dim, {place.stated: size}) for dim in assumption.not_negative]
    return Assumption(assumption.text, zero, not_negative)


def _read(text: str, names: Mapping[str, Symbol], places: Mapping[str, Symbol]) -> Assumption:
    known = {**places, **names}

    def size_named(name: str) -> Symbol:
        if name not in known:
            hint = suggest(name, known) or f"; they have {printable(', '.join(names or places)) or 'none'}"
            raise UsageError(f"--assume {text!r}: the model's inputs name no size {name!r}{hint}")
        return known[name]

    try:
        tree = dim_syntax.parse(dim_syntax.with_odd_names_quoted(text, list(known)))
        if not isinstance(tree, ast.Compare):
            raise dim_syntax.NotArithmeticError
        sides = [dim_syntax.compute(side, size_named, SYMBOLIC_FUNCTIONS) for side in (tree.left, *tree.comparators)]
    except dim_syntax.NotArithmeticError:
        message = f"--assume {text!r}: it is not a comparison of sizes, {_EXAMPLES}{suggest(text, WORDS)}"
        raise UsageError(message) from None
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
    return Assumption(text, zero, not_negative)


def sizes_under(assumptions: Sequence[Assumption], own: Mapping[InputDim, Symbol]) -> NamedSizes | None:
    """What each dim of the inputs is under the assumptions; None if they cannot all hold."""
    ranks = {size: rank for rank, size in enumerate(own.values())}
    solved: dict[Symbol, Dim] = {}
    conditions = [dim for each in assumptions for dim in each.not_negative]
    for difference in (dim for each in assumptions for dim in each.zero):
        difference = replace_atoms(difference, solved)
        if (solution := solved_for_one(difference, ranks)) is None:
            conditions += [difference, -difference]
            continue
        name, meaning = solution
        solved = {earlier: replace_atoms(dim, {name: meaning}) for earlier, dim in solved.items()} | {name: meaning}
        conditions.append(name)
    conditions = list(dict.fromkeys(replace_atoms(dim, solved) for dim in conditions))
    bounds = _bounds(conditions)
    if bounds is None:
        return None
    # A condition on one name alone is mostly a bound, which says it all.
    further = [dim for dim in conditions if isinstance(dim, Symbol) and _lower_bound(dim, bounds) < 0]
    bounded: dict[Symbol, Dim] = {}
    for name, (least, most) in bounds.items():
        involving = [dim for dim in further if name in dim.atoms()]
        bounded[name] = least if least == most else atom(name, Bounds(least, most), involving)
    meanings = bounded | {name: replace_atoms(dim, bounded) for name, dim in solved.items()}
    return NamedSizes({place: replace_atoms(size, meanings) for place, size in own.items()}, own)


def solved_for_one(difference: Dim, ranks: Mapping[Symbol, int]) -> tuple[Symbol, Dim] | None:
    """An equation as one size and what it equals. `total == past + seq` gives `total`, whichever side it is on.

    Where there is a choice, the size of the highest rank is expressed by the others.
    """
    solutions = []
    for factors, scale in terms_of(difference).items():
        if len(factors) == 1 and factors[0].is_plain and abs(scale) == 1:
            meaning = factors[0] - difference * scale
            if factors[0] not in atoms_in([meaning]):
                solutions.append((factors[0], meaning))
    return max(solutions, key=lambda each: (bounds_of(each[1]).least >= 0, ranks.get(each[0], -1)), default=None)


def _bounds(conditions: Sequence[Dim]) -> dict[Symbol, Bounds] | None:
    """The bounds of each name that follow from expressions which are not negative; None if they contradict."""
    bounds = dict.fromkeys(sorted(atoms_in(conditions), key=str), ANY_SIZE)
    # One bound may tighten another, as `seq>=1` does that of `past` in `past+seq<=4096`.
    for _ in conditions:
        before = dict(bounds)
        for condition in conditions:
            if _lower_bound(-condition, bounds) > 0:
                return None
            for factors, scale in terms_of(condition).items():
                if len(factors) != 1 or not (name := factors[0]).is_plain:
                    continue
                room = -_lower_bound(name * scale - condition, bounds)
                least, most = bounds[name]
                if scale > 0:
                    bounds[name] = Bounds(max(least, -(room // scale)), most)
                else:
                    bounds[name] = Bounds(least, min(most, room // -scale))
        if bounds == before:
            break
    return bounds if all(least <= most for least, most in bounds.values()) else None


def _lower_bound(dim: Dim, bounds: Mapping[Symbol, Bounds]) -> int:
    return bounds_of(replace_atoms(dim, {name: atom(name, bounds[name]) for name in atoms_in([dim])})).least


def require_met(assumptions: Sequence[Assumption], sample: Sample, own: Mapping[InputDim, Symbol]) -> None:
    """Raise `UsageError` for a sample that contradicts an assumption."""
    arrays = sample.arrays
    sizes = {size: arrays[place.input].shape[place.axis] for place, size in own.items() if place.input in arrays}
    for assumption in assumptions:
        if (broken := assumption.broken_by(sizes)) is not None:
            where = ", ".join(f"{printable(name)}={sizes[name]}" for name in sorted(atoms_in([broken]), key=str))
            raise UsageError(f"{sample.label} has {where}, which --assume {assumption.text!r} rules out")


def require_finite_sample(sample: Sample) -> None:
    """Raise `UsageError` for a sample that breaks `finite`. It may have -inf, which is what a mask holds."""
    for name, array in sample.arrays.items():
        if is_float(array.dtype) and not (array < np.inf).all():
            raise UsageError(f"{sample.label} has a NaN or an infinity in {name!r}, which --assume 'finite' rules out")


def without_repeats(texts: Sequence[str], own: Mapping[InputDim, Symbol]) -> list[str]:
    """Leave out `mask[0]>=1` beside `batch>=1`, if that is its name. A bound on a name holds for all its dims."""
    renamed = ((place, size) for place, size in own.items() if size != place.stated)
    covered = {f"{size}>=1" for place, size in renamed if f"{place.stated}>=1" in texts}
    return [text for text in dict.fromkeys(texts) if text not in covered]


def atoms_in(dims: Iterable[Dim | None]) -> set[Symbol]:
    """The plain symbols in some dims."""
    return {each for dim in dims if isinstance(dim, Symbol) for each in dim.atoms()}
