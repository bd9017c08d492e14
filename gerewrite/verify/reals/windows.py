"""The forms of convolutions and pools. A window is taken to fit into its padded input at least once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gerewrite.ir.dims import Dim
from gerewrite.verify.reals.forms import ONE, ZERO, Form
from gerewrite.verify.reals.functions import divide, largest
from gerewrite.verify.reals.theory import RealTheory, means
from gerewrite.verify.solver.logic import Truth, UndecidedError, all_of, negation
from gerewrite.verify.solver.operations import Operation
from gerewrite.verify.solver.tensors import Index, SymbolicTensor

_ATTRIBUTES = "auto_pad dilations kernel_shape pads strides"


class _Axis(NamedTuple):
    """How a kernel slides along one axis of an image."""

    size: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def reach(self) -> int:
        """How far the kernel extends."""
        return (self.kernel - 1) * self.dilation + 1

    def place(self, window: Dim, tap: Dim) -> Dim:
        """Where a tap of a window lies in the image."""
        return window * self.stride + tap * self.dilation - self.before


@means("Conv", f"{_ATTRIBUTES} group")
def _conv(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x, w, reals = operation.operand(0), operation.operand(1), theory.reals
    axes, windows = _sliding(operation, theory, w.shape[2:])
    groups = operation.attrs.get("group", 1)
    filters = _per_group(operation, theory, w.shape[0])
    operation.scope.require(theory.integers.equal(x.shape[1], w.shape[1] * groups))

    def element(index: Index) -> Form:
        image, output, *window = index
        first = theory.integers.floor_divide(output, filters) * w.shape[1] if groups > 1 else 0

        def summand(channel: Dim, *taps: Dim) -> Form:
            places = list(map(_Axis.place, axes, window, taps))
            return reals.choose(
                _is_inside(theory, axes, places),
                lambda: reals.multiply(w.at((output, channel, *taps)), x.at((image, first + channel, *places))),
                lambda: ZERO,
            )

        return reals.total(w.shape[1:], summand)

    return _with_bias(operation, theory, operation.tensor(x.dtype, (x.shape[0], w.shape[0], *windows), element))


@means("ConvTranspose", f"{_ATTRIBUTES} group output_padding output_shape")
def _conv_transpose(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    """Each element of the input is a window on the result."""
    x, w, reals, integers = operation.operand(0), operation.operand(1), theory.reals, theory.integers
    axes, sizes = _spreading(operation, theory, w.shape[2:])
    groups = operation.attrs.get("group", 1)
    channels = _per_group(operation, theory, w.shape[0])
    operation.scope.require(integers.equal(x.shape[1], w.shape[0]))

    def element(index: Index) -> Form:
        image, output, *places = index
        group = integers.floor_divide(output, w.shape[1]) if groups > 1 else 0

        def summand(channel: Dim, *taps: Dim) -> Form:
            windows, conditions = [], []
            for axis, place, tap in zip(axes, places, taps, strict=True):
                windows.append(window := integers.floor_divide(place - axis.place(0, tap), axis.stride))
                conditions += [integers.equal(axis.place(window, tap), place), integers.within(window, 0, axis.size)]
            row, column = group * channels + channel, output - group * w.shape[1]
            return reals.choose(
                all_of(conditions),
                lambda: reals.multiply(w.at((row, column, *taps)), x.at((image, row, *windows))),
                lambda: ZERO,
            )

        return reals.total((channels, *w.shape[2:]), summand)

    return _with_bias(operation, theory, operation.tensor(x.dtype, (x.shape[0], w.shape[1] * groups, *sizes), element))


@means("AveragePool MaxPool", f"{_ATTRIBUTES} ceil_mode count_include_pad storage_order")
def _pool(operation: Operation, theory: RealTheory) -> SymbolicTensor:
    x, kernel, reals = operation.operand(0), operation.attrs["kernel_shape"], theory.reals
    axes, windows = _sliding(operation, theory, kernel)
    theory.has_premises = True
    for axis in axes:
        operation.scope.restrict(all_of(theory.integers.less(pad, axis.kernel) for pad in (axis.before, axis.after)))
        if axis.dilation > 1 and (axis.before, axis.after) != (0, 0):
            raise UndecidedError("a dilated window may hold nothing but padding")
    may_overhang = bool(operation.attrs.get("ceil_mode"))

    def element(index: Index) -> Form:
        def places(taps: Sequence[Dim]) -> list[Dim]:
            return list(map(_Axis.place, axes, index[2:], taps))

        def is_inside(*taps: Dim) -> Truth:
            return _is_inside(theory, axes, places(taps), may_overhang=may_overhang)

        def value(*taps: Dim) -> Form:
            form: Form = x.at((*index[:2], *places(taps)))
            return form

        def counts(*taps: Dim) -> Truth:
            if not operation.attrs.get("count_include_pad"):
                return is_inside(*taps)
            ends = (axis.size + axis.after for axis in axes)
            return not may_overhang or all_of(map(theory.integers.less, places(taps), ends))

        if operation.type == "MaxPool":
            return largest(reals, kernel, value, is_inside)
        total = reals.total(kernel, lambda *taps: reals.choose(is_inside(*taps), lambda: value(*taps), lambda: ZERO))
        count = reals.total(kernel, lambda *taps: reals.choose(counts(*taps), lambda: ONE, lambda: ZERO))
        return divide(reals, total, count, is_positive=True)

    return operation.tensor(x.dtype, (*x.shape[:2], *windows), element)


def _stated_axes(operation: Operation, kernel: Sequence[Dim]) -> list[_Axis]:
    """With the padding that `pads` has."""
    sizes, attrs = operation.operand(0).shape[2:], operation.attrs
    count = len(sizes)
    taps = [each for each in kernel if isinstance(each, int)]
    strides, dilations = (attrs.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = attrs.get("pads", [0] * 2 * count)
    are_whole = 0 < count == len(kernel) == len(taps) == len(strides) == len(dilations) and len(pads) == 2 * count
    if not are_whole or min(*taps, *strides, *dilations) < 1 or min(pads) < 0:
        raise UndecidedError(f"the kernel of a {operation.type} is not fixed, or does not fit its input")
    mode = attrs.get("auto_pad", "NOTSET")
    if list(attrs.get("kernel_shape", taps)) != taps or mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UndecidedError(f"a {operation.type} has an attribute that it cannot have")
    if mode != "NOTSET" and any(pads):
        raise UndecidedError("runtimes differ on `pads` beside `auto_pad`")
    return list(map(_Axis, sizes, taps, strides, dilations, pads, pads[count:]))


def _sliding(operation: Operation, theory: RealTheory, kernel: Sequence[Dim]) -> tuple[list[_Axis], list[Dim]]:
    """The axes of a Conv or a pool, and how many windows each has."""
    integers, mode = theory.integers, operation.attrs.get("auto_pad", "NOTSET")
    axes, counts = [], []
    for stated in _stated_axes(operation, kernel):
        axis = stated
        if mode.startswith("SAME"):
            if axis.dilation > 1 or axis.kernel < axis.stride:
                raise UndecidedError("runtimes differ on the same padding for such a window")
            last = integers.floor_divide(axis.size - 1, axis.stride)
            axis = _padded(theory, axis, last * axis.stride + axis.reach - axis.size, mode)
        room = axis.size + axis.before + axis.after - axis.reach
        operation.scope.require(negation(integers.less(room, 0)))
        last = integers.floor_divide(room, axis.stride)
        if operation.attrs.get("ceil_mode"):
            if mode != "NOTSET":
                raise UndecidedError("runtimes differ on `ceil_mode` beside `auto_pad`")
            # A window that would start in the padding is dropped.
            further = integers.floor_divide(room + axis.stride - 1, axis.stride)
            last = integers.minimum(further, integers.floor_divide(axis.size + axis.before - 1, axis.stride))
        axes.append(axis)
        counts.append(last + 1)
    return axes, counts


def _spreading(operation: Operation, theory: RealTheory, kernel: Sequence[Dim]) -> tuple[list[_Axis], list[Dim]]:
    """The axes of a ConvTranspose, whose padding is cut off the result; and the sizes of that."""
    stated, attrs = _stated_axes(operation, kernel), operation.attrs
    mode = attrs.get("auto_pad", "NOTSET")
    extras = attrs.get("output_padding", [0] * len(stated))
    wanted = attrs.get("output_shape", [None] * len(stated))[-len(stated) :]
    if not len(extras) == len(wanted) == len(stated):
        raise UndecidedError("the lists of a ConvTranspose differ in length")
    axes, sizes = [], []
    for axis, extra, size in zip(stated, extras, wanted, strict=True):
        operation.scope.restrict(0 <= extra < axis.stride)
        uncut = (axis.size - 1) * axis.stride + axis.reach + extra
        if size is None and not mode.startswith("SAME"):
            axes.append(axis)
        else:
            cut = uncut - (axis.size * axis.stride if size is None else size)
            operation.scope.restrict(negation(theory.integers.less(cut, 0)))
            axes.append(_padded(theory, axis, cut, mode))
        sizes.append(uncut - axes[-1].before - axes[-1].after)
        operation.scope.require(theory.integers.less(0, sizes[-1]))
    return axes, sizes


def _padded(theory: RealTheory, axis: _Axis, padding: Dim, mode: str) -> _Axis:
    """With so much padding in all. An odd element goes to the end only for SAME_UPPER."""
    before = theory.integers.floor_divide(padding + (mode != "SAME_UPPER"), 2)
    return axis._replace(before=before, after=padding - before)


def _is_inside(
    theory: RealTheory, axes: Sequence[_Axis], places: Sequence[Dim], *, may_overhang: bool = False
) -> Truth:
    pairs = zip(axes, places, strict=True)
    padded = ((axis, place) for axis, place in pairs if may_overhang or (axis.before, axis.after) != (0, 0))
    return all_of(theory.integers.within(place, 0, axis.size) for axis, place in padded)


def _per_group(operation: Operation, theory: RealTheory, count: Dim) -> Dim:
    groups = operation.attrs.get("group", 1)
    if groups < 1:
        raise UndecidedError("a convolution has no groups")
    share = theory.integers.floor_divide(count, groups)
    operation.scope.require(theory.integers.equal(share * groups, count))
    return share


def _with_bias(operation: Operation, theory: RealTheory, y: SymbolicTensor) -> SymbolicTensor:
    bias = operation.optional(2)
    if bias is None:
        return y
    # Not every runtime looks at its length.
    operation.scope.restrict(operation.same_shapes(bias.shape, y.shape[1:2]))
    if bias.rank != 1:
        raise UndecidedError("a bias is no vector")
    return operation.tensor(y.dtype, y.shape, lambda index: theory.reals.add(y.at(index), bias.at(index[1:2])))
