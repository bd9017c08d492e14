"""Sizes that may be known only at run time, and the shapes and positions that are made of them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from gerewrite import Value, decline, is_positive, op
from gerewrite_passes._values import DType, Shape

# A number, or an int64 vector of one element.
Size: TypeAlias = int | Value
# A Slice to here goes to the end of any axis.
END = 2**63 - 1


def shape_of(x: Value) -> Shape:
    """Declines if not even the rank is known."""
    if x.shape is None:
        decline(f"the rank of {x.name!r} is not known")
    return x.shape


def dtype_of(x: Value) -> DType:
    """Declines if it is not known."""
    if x.dtype is None:
        decline(f"the dtype of {x.name!r} is not known")
    return x.dtype


def fixed_size(x: Value, axis: int) -> int:
    """Declines unless the size of this axis is a number."""
    size = shape_of(x)[axis]
    if not isinstance(size, int):
        decline(f"axis {axis} of {x.name!r} has no fixed size")
    return size


def size_of(x: Value, axis: int) -> Size:
    """The size of one axis."""
    shape = shape_of(x)
    size = shape[axis]
    return size if isinstance(size, int) else op.Gather(op.Shape(x), [axis % len(shape)])


def sizes_of(x: Value) -> list[Size]:
    """The size of each axis."""
    return [size_of(x, axis) for axis in range(len(shape_of(x)))]


def product(sizes: Iterable[Size]) -> Size:
    """The product, with no node for what is known now."""
    sizes = list(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    dynamic = [size for size in sizes if isinstance(size, Value)]
    if not dynamic or not fixed:
        return fixed
    total: Value = functools.reduce(operator.mul, dynamic)
    return total if fixed == 1 else total * fixed


def vector(*sizes: Size) -> Value | list[int]:
    """The sizes as one operand, such as a shape."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) == len(sizes):
        return numbers
    parts = [[size] if isinstance(size, int) else size for size in sizes]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def as_value(beside: Value, *sizes: Size) -> Value:
    """The sizes as a vector in the graph of another value, even if all are numbers."""
    joined = vector(*sizes)
    return joined if isinstance(joined, Value) else beside.graph.add_const(np.array(joined, np.int64))


def size_value(x: Value, axis: int) -> Value:
    """The size of one axis, as a vector even if it is fixed."""
    return as_value(x, size_of(x, axis))


def positions(count: Size) -> Value:
    """0, 1, 2 and so on."""
    if isinstance(count, int):
        return op.Const(value=np.arange(count))
    return op.Range(0, op.Squeeze(count, axes=[0]), 1)


def reshaped(x: Value, sizes: Sequence[Size]) -> Value:
    """`x` with these sizes, any of which may be 0. A Reshape would read that as "the same as before"."""
    dims = [size if isinstance(size, int) else (size.elements or (None,))[0] for size in sizes]
    if tuple(dims) == x.shape:
        return x
    kept = {axis for axis, (new, old) in enumerate(zip(dims, x.shape or (), strict=False)) if new == old}
    dynamic = {axis for axis, size in enumerate(sizes) if isinstance(size, Value)}
    may_be_empty = {axis for axis, dim in enumerate(dims) if dim is None or not is_positive(dim)}
    if len(dynamic) == 1 and may_be_empty <= dynamic:
        return op.Reshape(x, [size if isinstance(size, int) else -1 for size in sizes])
    if may_be_empty <= kept:
        return op.Reshape(x, vector(*(0 if axis in kept & dynamic else size for axis, size in enumerate(sizes))))
    shape = as_value(x, *sizes)
    if (x.graph.opset or 0) >= 14:
        return op.Reshape(x, shape, allowzero=1)
    # Without `allowzero`, the operand is first given a 0 wherever the result has one.
    ends = (1 - one_if_equal(shape, 0)) * END
    return op.Reshape(op.Slice(op.Reshape(x, [-1, *[1] * (len(sizes) - 1)]), [0] * len(sizes), ends), shape)


def unsqueezed(x: Value, axes: Iterable[int]) -> Value:
    """`x` with these further axes, if there are any."""
    axes = list(axes)
    return op.Unsqueeze(x, axes=axes) if axes else x


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """`x` with its axes in this order, if they are in another."""
    return x if list(perm) == sorted(perm) else op.Transpose(x, perm=list(perm))


def sliced(x: Value, start: Size, end: Size, axis: int) -> Value:
    """A part of one axis."""
    return op.Slice(x, vector(start), vector(end), [axis])


def one_if_equal(size: Value, number: int) -> Value:
    """1 if a size is that number, and else 0."""
    return op.Cast(op.Equal(size, number), to=np.int64)


def asked_size(shape: Value, axis: int) -> Size:
    """One element of an operand that holds sizes."""
    element = shape.elements[axis] if shape.elements else None
    return element if isinstance(element, int) else op.Gather(shape, [axis])
