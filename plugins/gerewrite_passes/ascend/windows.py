"""Opt-in passes that split windows which are too large for the AI Core."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gerewrite import Application, Node, Value, as_ints, decline, is_replaceable, node_rule, op, require, rule
from gerewrite_passes._values import Attrs

# By published source, a larger MaxPool goes to the AI CPU before the Ascend 950.
MAX_CELLS, MAX_STRIDE = 255, 63
# msit's surgeon splits a convolution with a longer side than this.
_MAX_SIDE = 192
_END = 2**63 - 1


class Window(NamedTuple):
    """Of one pooling. `pads` has those before each axis, and then those after."""

    kernel_shape: list[int]
    strides: list[int]
    pads: list[int]

    @property
    def fits(self) -> bool:
        """Whether the AI Core takes it."""
        return math.prod(self.kernel_shape) <= MAX_CELLS and max(self.strides) <= MAX_STRIDE


@node_rule(op.MaxPool, op.AveragePool, opt_in=True, only=is_replaceable)
def split_large_pools(node: Node) -> Value:
    """Run a pooling of over 255 cells, or with a stride over 63, as several small ones in a row."""
    call = node.portable()
    if call is None or call.attrs["strides"] is None:
        decline("it is not a plain pooling of known rank", matched=False)
    window = Window(*(call.attrs[key] for key in Window._fields))
    require(not window.fits, "its window is small enough", matched=False)
    require(set(call.attrs["dilations"]) == {1}, "its window is dilated")
    result: Value = call.inputs[0]
    for step in _steps(window, call):
        result = call.op(result, **{**call.attrs, **step._asdict()})
    return result


def _steps(window: Window, call: Application) -> Iterator[Window]:
    """Windows that fit, and that together pool what this one does."""
    kernel, strides, pads = window
    rank = len(kernel)
    is_padded = any(pads) or call.attrs["ceil_mode"] or call.attrs["auto_pad"].startswith("SAME")
    axes = [axis for axis in range(rank) if kernel[axis] > 1 or strides[axis] > 1]
    longest = min(int(MAX_CELLS ** (1 / max(len(axes), 1))), MAX_STRIDE)
    tile = [_largest_divisor(math.gcd(size, stride), longest) for size, stride in zip(kernel, strides, strict=True)]
    if window.fits:
        yield window
    elif not is_padded and max(tile) > 1:
        # Each window is made of whole tiles, which are pooled first.
        yield Window(tile, tile, pads)
        rest = (list(map(operator.floordiv, sizes, tile)) for sizes in (kernel, strides))
        yield from _steps(Window(next(rest), next(rest), pads), call)
    elif len(axes) > 1:
        for axis in axes:
            alone = Window(_only(kernel, axis, 1), _only(strides, axis, 1), _only(pads, axis, 0, period=rank))
            yield from _steps(alone, call)
    elif call.op is op.MaxPool and not is_padded and max(strides) <= MAX_STRIDE:
        # A maximum may take an element twice, so the smaller windows may overlap.
        first = [min(size, MAX_CELLS) for size in kernel]
        yield Window(first, [1] * rank, pads)
        yield from _steps(
            Window([size - part + 1 for size, part in zip(kernel, first, strict=True)], strides, pads), call
        )
    else:
        decline(f"no smaller windows make up {kernel} with the strides {strides} and this padding")


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def _only(numbers: list[int], axis: int, other: int, period: int | None = None) -> list[int]:
    """Those of one axis, and `other` for the rest."""
    return [number if place % (period or len(numbers)) == axis else other for place, number in enumerate(numbers)]


@rule(lambda x, w, b=None, **attrs: op.Conv(x, w, b, **attrs), opt_in=True, only=is_replaceable)
def split_large_kernels(x: Value, w: Value, b: Value | None, attrs: Attrs) -> Value:
    """Run a convolution with a side over 192 as the sum of short ones, each on a slice of the input."""
    kernel = attrs.get("kernel_shape") or [0]
    require(max(kernel) > _MAX_SIDE, f"no side of its kernel is over {_MAX_SIDE}")
    require(not attrs["auto_pad"].startswith("SAME"), "its padding is automatic")
    if w.const is None:
        decline("its weights are not constant")
    pads, rank = attrs["pads"], len(kernel)
    if any(pads):
        x = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    side = kernel.index(max(kernel))
    axis, size, dilation = 2 + side, kernel[side], attrs["dilations"][side]
    length = x.shape[axis] if x.shape else None
    require(not isinstance(length, int) or length > (size - 1) * dilation, "its kernel is longer than its input")
    terms: list[Value] = []
    for taps in np.array_split(np.arange(size), math.ceil(size / _MAX_SIDE)):
        # What only the earlier and the later taps reach is cut off.
        before, after = int(taps[0]) * dilation, int(size - 1 - taps[-1]) * dilation
        part = op.Slice(x, [before], [-after or _END], [axis])
        bias = None if terms else b
        terms.append(op.Conv(part, w.const.take(taps, axis), bias, **{**attrs, "kernel_shape": None, "pads": None}))
    total: Value = functools.reduce(operator.add, terms)
    return total


@rule(lambda x, pads: op.Pad(x, pads, mode="reflect"), opt_in=True, only=is_replaceable)
def reflecting_pad_to_slices(x: Value, pads: Value) -> Value:
    """Pad by reflection with reversed Slices and a Concat, which msit's surgeon takes to be faster."""
    amounts = as_ints(pads.elements)
    if not amounts or min(amounts) < 0 or not any(amounts):
        decline("its amounts are not constant, or do not add anything")
    rank = len(amounts) // 2
    for axis, (before, after) in enumerate(zip(amounts[:rank], amounts[rank:], strict=True)):
        size = x.shape[axis] if x.shape else None
        require(not isinstance(size, int) or max(before, after) < max(size, 1), "it reflects more than once")
        front = [op.Slice(x, [before], [0], [axis], [-1])] if before else []
        back = [op.Slice(x, [-2], [-2 - after], [axis], [-1])] if after else []
        if front or back:
            x = op.Concat(*front, x, *back, axis=axis)
    return x
