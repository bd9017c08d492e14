"""Lines up the variables of several sums, so that the sums can be compared summand by summand.

A variable is named after the axis of the input that it runs along, and counted from where that axis starts. Any way
of lining them up is sound, since each is a change of variables. A poor one only fails to find a proof.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from gerewrite.ir import dims
from gerewrite.ir.dims import Dim, Symbol, bounds_of
from gerewrite.verify.reals.arithmetic import Arithmetic, guarded
from gerewrite.verify.reals.forms import NUMBER, Factor, Form, Term
from gerewrite.verify.reals.indices import summands

# The name of an input, and one of its axes.
Axis: TypeAlias = tuple[str, int]
# An axis, and which of the variables that run along it.
Slot: TypeAlias = tuple[Axis, int]
_NO_AXIS = ("", 0)
_MAX_COORDINATE = 1 << 13


class _Use(NamedTuple):
    """The index at which a term reads an axis."""

    axis: Axis
    place: Dim


class _Opened(NamedTuple):
    """A summand, and where each of its variables starts and stops."""

    term: Term
    spans: dict[Slot, tuple[Dim, Dim]]


def summands_in_line(reals: Arithmetic, terms: Sequence[Term]) -> list[Form]:
    """The terms as sums over the same variables and over all integers, but without the sign of summation.

    The range of each sum becomes a guard. A sum of weights alone stays a sum, since it is a coefficient.
    """
    indices = reals.indices
    shared: dict[Slot, Symbol] = {}
    opened = [_opened(reals, _with_merged_variables(reals, term), shared) for term in terms]
    for slot, variable in shared.items():
        model = next(each.term for each in opened if slot in each.spans)
        for term, spans in opened:
            if slot not in spans:
                # It is a sum of one summand, as a residual beside a product is.
                only = _meeting_point(reals, term, model, slot[0], variable)
                spans[slot] = (only, only + 1)
        starts, stops = zip(*(each.spans[slot] for each in opened), strict=True)
        if all(indices.names(end) <= indices.ranges.keys() for end in (*starts, *stops)):
            least = min(bounds_of(start).least for start in starts)
            indices.ranges[variable] = range(least, max(bounds_of(stop).most for stop in stops))
    lined_up = []
    for term, spans in opened:
        within = (indices.within(shared[slot], *span) for slot, span in spans.items())
        lined_up.append(guarded((term,), [guard for truth in within for guard in indices.guards(truth)]))
    return lined_up


def over_coordinates(reals: Arithmetic, term: Term) -> Term:
    """The same sum, over the places of an input that it reads in another order, with gaps, or group by group.

    Which summand reads which place becomes part of the coefficient.
    """
    indices, factors, guards, bound = reals.indices, [], list(term.guards), list(term.bound)
    of_weights = set[str]().union(term.bound, *(atom.variables for atom, _ in term.known()))
    for atom, power in term.factors:
        index = list(atom.index)
        for axis, place in enumerate(() if atom.is_known else atom.index):
            parts = (part for part in summands(place) if reals.is_computable(part))
            part = sum(each for each in parts if of_weights & indices.variables(each))
            least, most = bounds_of(part)
            if indices.variables(part) & set(term.bound) and part not in term.bound and most - least < _MAX_COORDINATE:
                bound.append(coordinate := indices.fresh(most - least + 1))
                index[axis] += coordinate + least - part
                guards += indices.guards(indices.term(part) == indices.term(coordinate + least))
        factors.append((reals.moved(atom, index), power))
    return Term(term.scale, tuple(factors), tuple(guards), tuple(bound))


def _opened(reals: Arithmetic, term: Term, shared: dict[Slot, Symbol]) -> _Opened:
    indices = reals.indices
    uses = {variable: _uses(term.unknown(), reals, variable) for variable in _of_the_inputs(reals, term)}

    def order(variable: Symbol) -> tuple[list[Axis], list[str]]:
        strides = (str(indices.stride(use.place, variable)) for use in uses[variable])
        return sorted({use.axis for use in uses[variable]}), sorted(set(strides))

    taken: Counter[Axis] = Counter()
    values: dict[Symbol, Dim] = {}
    spans = {}
    for variable in sorted(uses, key=order):
        axis = min((use.axis for use in uses[variable]), default=_NO_AXIS)
        slot = (axis, taken[axis])
        if slot not in shared:
            shared[slot] = indices.fresh()
        places = [use.place for use in uses[variable] if use.axis == axis]
        direction, start = _origin(reals, variable, places) if not taken[axis] else (1, 0)
        taken[axis] += 1
        length = indices.lengths[variable]
        values[variable] = (shared[slot] - start) * direction
        spans[slot] = (start, start + length) if direction > 0 else (start - length + 1, start + 1)
    return _Opened(reals.substituted(term, values), spans)


def _of_the_inputs(reals: Arithmetic, term: Term) -> list[Symbol]:
    """The bound variables that more than the weights depend on."""
    open_guards = (condition for condition, _ in term.guards if not reals.is_computable(condition))
    needed = set[str]().union(*map(reals.indices.variables, open_guards), *(a.variables for a, _ in term.unknown()))
    return [variable for variable in term.bound if variable in needed or not reals.is_computable(variable)]


def _origin(reals: Arithmetic, variable: Symbol, places: Sequence[Dim]) -> tuple[int, Dim]:
    """Whether a variable runs with the axis or against it, and what its 0 should be called."""
    indices = reals.indices
    options: list[tuple[int, Dim]] = []
    for place in places:
        stride = indices.stride(place, variable)
        if isinstance(stride, int) and stride:
            fixed = [part for part in summands(place) if not indices.variables(part)]
            offset = sum(part for part in fixed if isinstance(part, int)) // abs(stride)
            # The weights of a variable with a fixed range could not be read at a symbolic offset.
            is_symbolic = abs(stride) == 1 and variable not in indices.ranges
            options.append((1 if stride > 0 else -1, sum(fixed) if is_symbolic else offset))
    return min(options, key=lambda option: bounds_of(option[1]), default=(1, 0))


def _meeting_point(reals: Arithmetic, term: Term, model: Term, axis: Axis, variable: Symbol) -> Dim:
    """The value of a variable at which the model reads an axis where the term does."""
    theirs = [use.place for use in _uses(model.unknown(), reals, variable) if use.axis == axis]
    own = [use.place for use in _reads(term.unknown()) if use.axis == axis]
    if not own or not theirs or reals.indices.stride(theirs[0], variable) != 1:
        return 0
    point = own[0] - theirs[0] + variable
    # Variables of other sums have no place in it, or two points could each depend on the other.
    is_free = reals.indices.variables(point) <= reals.variables(term) & reals.indices.lengths.keys()
    return point if is_free else 0


def _with_merged_variables(reals: Arithmetic, term: Term) -> Term:
    """Two variables become one, if the inputs are only read at the number of which they are the digits."""
    indices = reals.indices
    for high, low in itertools.permutations(_of_the_inputs(reals, term), 2):
        base = indices.lengths[low]
        places = [use.place for each in (high, low) for use in _uses(term.unknown(), reals, each)]
        strides = [(indices.stride(place, high), indices.stride(place, low)) for place in places]
        if strides and all(small and large == small * base for large, small in strides):
            whole = indices.fresh(indices.lengths[high] * base)
            quotient = dims.floor_divide(whole, base)
            merged = reals.substituted(term, {high: quotient, low: whole - quotient * base})
            return _with_merged_variables(reals, merged._replace(bound=(*merged.bound, whole)))
    return term


def _uses(factors: Iterable[Factor], reals: Arithmetic, variable: Symbol) -> list[_Use]:
    return [use for use in _reads(factors, variable) if variable in reals.indices.names(use.place)]


def _reads(factors: Iterable[Factor], variable: Symbol | None = None) -> Iterator[_Use]:
    """Where the inputs are read, in all the factors or in those that depend on a variable."""
    for atom, _ in factors:
        if variable is None or variable in atom.variables:
            if atom.name != NUMBER:
                yield from (_Use((atom.name, axis), place) for axis, place in enumerate(atom.index))
            for term in itertools.chain(*atom.arguments):
                yield from _reads(term.unknown(), variable)
