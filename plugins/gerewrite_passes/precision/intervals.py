"""Interval arithmetic on int64 tensors: which of them certainly fit in int32, and can be computed in it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from gerewrite import Application, Operator, Trait, Value, as_scalar, behavior_of, bounds_of, is_positive, op

INT32 = np.iinfo(np.int32)
Interval = tuple[int, int]
# How the interval of a result follows from the call, and from the intervals of its operands; None if it does not.
Bounder = Callable[[Application, Sequence[Interval]], Interval | None]


def _hull(call: Application, operands: Sequence[Interval]) -> Interval:
    return min(least for least, _ in operands), max(most for _, most in operands)


def _at_corners(function: Callable[[int, int], int]) -> Bounder:
    """A sum, a difference, a product and an extreme have their own extremes at the ends of their operands."""

    def bound(call: Application, operands: Sequence[Interval]) -> Interval:
        result, *others = operands
        for other in others:
            corners = [function(a, b) for a in result for b in other]
            result = min(corners), max(corners)
        return result

    return bound


def _no_larger(call: Application, operands: Sequence[Interval]) -> Interval:
    """Of a result that is no larger in size than the first operand, and negative only if some operand is."""
    size = max(map(abs, operands[0]))
    return (-size if _hull(call, operands)[0] < 0 else 0), size


def _remainder(call: Application, operands: Sequence[Interval]) -> Interval | None:
    # The least int32 over -1 overflows, and traps.
    may_trap = operands[0][0] <= INT32.min and operands[1][0] < 0
    return None if may_trap else _no_larger(call, operands[::-1])


def _range(call: Application, operands: Sequence[Interval]) -> Interval | None:
    least, most = _hull(call, operands[:2])
    # A kernel takes the start from the limit, and may step once past that.
    step = max(map(abs, operands[2]))
    return (least, most) if max(most - least, most + step - 1, -least + step) <= INT32.max else None


def _sum(call: Application, operands: Sequence[Interval]) -> Interval | None:
    shape = call.inputs[0].shape
    axes = call.attrs["axes"] if call.op is op.ReduceSum else [as_scalar(call.inputs[1])]
    if not shape or not axes or None in axes:
        return None
    count = math.prod(bounds_of(shape[axis])[1] for axis in axes)
    least, most = operands[0]
    return count * min(least, 0), count * max(most, 0)


def _extreme(call: Application, operands: Sequence[Interval]) -> Interval | None:
    """That of no elements is an end of the dtype's range."""
    shape = call.inputs[0].shape
    return operands[0] if shape is not None and all(map(is_positive, shape)) else None


_EVERY = slice(None)
_FIRST = slice(1)
# For each operator that computes: the ports of its data, and the interval of its result.
ARITHMETIC: dict[Operator, tuple[slice, Bounder]] = {
    op.Add: (_EVERY, _at_corners(operator.add)),
    op.Sub: (_EVERY, _at_corners(operator.sub)),
    op.Mul: (_EVERY, _at_corners(operator.mul)),
    op.Max: (_EVERY, _at_corners(max)),
    op.Min: (_EVERY, _at_corners(min)),
    op.Neg: (_EVERY, lambda call, operands: (-operands[0][1], -operands[0][0])),
    op.Abs: (_EVERY, lambda call, operands: (0, max(map(abs, operands[0])))),
    op.Div: (_EVERY, _no_larger),
    op.Mod: (_EVERY, _remainder),
    op.Clip: (_EVERY, lambda call, operands: _hull(call, operands[1:] if len(operands) == 3 else operands)),
    op.Where: (slice(1, None), _hull),
    op.CumSum: (_FIRST, _sum),
    op.ReduceSum: (_FIRST, _sum),
    op.ReduceMax: (_FIRST, _extreme),
    op.ReduceMin: (_FIRST, _extreme),
}
# The same for those that only make or move elements, and are worth narrowing for the sake of their readers.
_SOURCES: dict[Operator, tuple[slice, Bounder]] = {
    op.Range: (_EVERY, _range),
    op.Concat: (_EVERY, _hull),
    op.ConstantOfShape: (slice(0), lambda call, operands: (call.attrs["value"].item(),) * 2),
}


class Intervals:
    """Is told of each value in running order. `data_ports` has those that can be computed in int32 themselves."""

    def __init__(self) -> None:
        self._known: dict[Value, Interval] = {}
        # With each, the ports of its call that then need int32 operands.
        self.data_ports: dict[Value, list[int]] = {}

    def note(self, value: Value, call: Application) -> None:
        """Work out the interval of a call's result from those of its operands."""
        # The elements of a shape are inferred, which says more than intervals can.
        if value.dtype != np.int64 or value.is_const or holds_sizes(value):
            return
        declared = value.producer and behavior_of(value.producer).result_range
        if declared and max(map(abs, declared)) <= INT32.max:
            self._known[value] = int(declared[0]), int(declared[1])
        elif call.op is op.Cast:
            source = call.inputs[0]
            if source.dtype is not None and np.can_cast(source.dtype, np.int32):
                self._known[value], self.data_ports[value] = self._of(source), []
        elif way := _way_to_bound(call):
            data, bound = way
            ports = [port for port in range(len(call.inputs))[data] if call.inputs[port] is not None]
            operands = [self._of(call.inputs[port]) for port in ports]
            if (interval := bound(call, operands)) and _fits(interval):
                self._known[value] = interval
                if all(map(_fits, operands)):
                    self.data_ports[value] = ports

    def fits(self, value: Value) -> bool:
        """Whether all its elements are certainly in the range of int32."""
        return _fits(self._of(value))

    def _of(self, value: Value) -> Interval:
        if value not in self._known:
            self._known[value] = bounds_of(value) if value.dtype is not None else (INT32.min - 1, INT32.max + 1)
        return self._known[value]


def holds_sizes(value: Value) -> bool:
    """Whether all its elements are inferred, as those of a shape are."""
    return value.elements is not None and None not in value.elements


def _way_to_bound(call: Application) -> tuple[slice, Bounder] | None:
    if call.op.traits & (Trait.COPIES | Trait.LOOKS_UP):
        return _FIRST, _hull
    return ARITHMETIC.get(call.op) or _SOURCES.get(call.op)


def _fits(interval: Interval) -> bool:
    return bool(INT32.min <= interval[0] and interval[1] <= INT32.max)
