"""Other ways to repeat, cut, reshape and make tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from gerewrite import (
    Application,
    Node,
    Value,
    as_ints,
    as_scalar,
    can_stand_for,
    decline,
    is_float,
    is_replaceable,
    named,
    node_rule,
    op,
    require,
)
from gerewrite_passes._values import Array
from gerewrite_passes.lower._rules import cast, lowers
from gerewrite_passes.lower._sizes import (
    END,
    Size,
    as_value,
    asked_size,
    dtype_of,
    fixed_size,
    one_if_equal,
    positions,
    product,
    reshaped,
    shape_of,
    size_of,
    size_value,
    sizes_of,
    sliced,
    unsqueezed,
    vector,
)

# Backends limit the operands of a Concat.
_MAX_JOINED = 32


@lowers(lambda x: named("y", op.Identity(x)))
def lower_identity(x: Value, y: Value) -> Value:
    """Leave an Identity out. Where its result needs a name of its own, write a Reshape that changes nothing."""
    return x if can_stand_for(x, y) else op.Reshape(x, np.zeros(len(shape_of(x)), np.int64))


def _repeats_of_expand(x: Value, shape: Value, y: Value) -> tuple[Value, list[Size]]:
    """`x` at the rank of the result, and how often it is repeated along each axis."""
    rank = len(shape_of(y))
    x, skipped = unsqueezed(x, range(rank - len(shape_of(x)))), rank - fixed_size(shape, 0)
    repeats: list[Size] = []
    for axis, (before, after) in enumerate(zip(shape_of(x), shape_of(y), strict=True)):
        if axis < skipped or before == after or (isinstance(before, int) and before != 1):
            repeats.append(1)
        elif before == 1:
            repeats.append(asked_size(shape, axis - skipped))
        else:
            repeats.append(one_if_equal(size_value(x, axis), 1) * (asked_size(shape, axis - skipped) - 1) + 1)
    return x, repeats


@lowers(lambda x, shape: named("y", op.Expand(x, shape)))
def lower_expand_by_tile(x: Value, shape: Value, y: Value) -> Value:
    """Write an Expand as a Tile."""
    x, repeats = _repeats_of_expand(x, shape, y)
    return op.Tile(x, vector(*repeats)) if any(count != 1 for count in repeats) else x


@lowers(lambda x, shape: named("y", op.Expand(x, shape)))
def lower_expand_by_mul(x: Value, shape: Value, y: Value) -> Value:
    """Write an Expand as a product with ones, which broadcasts."""
    require(dtype_of(x).kind != "O", "its operand is text")
    if x.rank is not None and y.rank is not None and as_ints(shape.shape):
        shape = as_value(x, *_repeats_of_expand(x, shape, y)[1])
    sizes = as_ints(shape.elements)
    ones = op.ConstantOfShape(shape, value=np.ones(1, x.dtype)) if sizes is None else np.ones(sizes, x.dtype)
    return op.And(x, ones) if x.dtype == bool else x * ones


def _repeated_axes(x: Value, repeats: Value) -> list[tuple[int, Size]]:
    counts = ((axis, asked_size(repeats, axis)) for axis in range(len(shape_of(x))))
    return [(axis, count) for axis, count in counts if count != 1]


@lowers(lambda x, repeats: op.Tile(x, repeats))
def lower_tile_by_concat(x: Value, repeats: Value) -> Value:
    """Write a Tile as a Concat for each axis."""
    for axis, count in _repeated_axes(x, repeats):
        if not isinstance(count, int) or not 0 < count <= _MAX_JOINED:
            decline("the repeats are not small fixed numbers")
        x = op.Concat(*[x] * count, axis=axis)
    return x


@lowers(lambda x, repeats: op.Tile(x, repeats))
def lower_tile_by_gather(x: Value, repeats: Value) -> Value:
    """Write a Tile as a Gather for each axis."""
    for axis, count in _repeated_axes(x, repeats):
        rows = unsqueezed(positions(count), [1]) * 0 + positions(size_of(x, axis))
        x = op.Gather(x, op.Reshape(rows, [-1]), axis=axis)
    return x


@lowers(lambda x, repeats: op.Tile(x, repeats))
def lower_tile_by_expand(x: Value, repeats: Value) -> Value:
    """Write a Tile as an Expand of a further axis, for each axis."""
    for axis, count in _repeated_axes(x, repeats):
        sizes = sizes_of(x)
        spread = op.Expand(unsqueezed(x, [axis]), vector(count, *[1] * (len(sizes) - axis)))
        x = reshaped(spread, [*sizes[:axis], product([count, sizes[axis]]), *sizes[axis + 1 :]])
    return x


def resized_axes(call: Application, sizes: Sequence[Size]) -> list[Size]:
    """The sizes that a Flatten, a Squeeze or an Unsqueeze makes of these."""
    if call.op is op.Flatten:
        return [product(sizes[: call.attrs["axis"]]), product(sizes[call.attrs["axis"] :])]
    if call.op is op.Squeeze:
        gone = {axis % len(sizes) for axis in call.attrs["axes"]}
        return [size for axis, size in enumerate(sizes) if axis not in gone]
    rank, others = len(sizes) + len(call.attrs["axes"]), iter(sizes)
    added = {axis % rank for axis in call.attrs["axes"]}
    return [1 if axis in added else next(others) for axis in range(rank)]


@node_rule(op.Flatten, op.Squeeze, op.Unsqueeze, only=is_replaceable)
def lower_to_reshape(node: Node) -> Value | None:
    """Write a Flatten, a Squeeze or an Unsqueeze as a Reshape."""
    call = node.portable()
    if call is None or node.outputs[0].rank is None:
        return None
    return reshaped(call.inputs[0], resized_axes(call, sizes_of(call.inputs[0])))


@node_rule(op.Split, only=is_replaceable)
def lower_split(node: Node) -> tuple[Value, ...] | None:
    """Write a Split as Slices."""
    if (call := node.portable()) is None:
        return None
    x, axis, count = call.inputs[0], call.attrs["axis"], len(node.outputs)
    if call.attrs["split"]:
        starts = [0, *itertools.accumulate(call.attrs["split"][:-1])]
    else:
        # Only the last part may be shorter.
        size = size_of(x, axis) + (count - 1)
        starts = [product([size // count if isinstance(size, int) else size / count, part]) for part in range(count)]
    return tuple(sliced(x, start, end, axis) for start, end in itertools.pairwise([*starts, END]))


@lowers(lambda x, index, axis: op.Gather(x, index, axis=axis))
def lower_gather_by_slice(x: Value, index: Value, axis: int) -> Value:
    """Write a Gather of one fixed place as a Slice."""
    place = as_scalar(index)
    require(place is not None and len(shape_of(index)) < 2, "it does not take one fixed place")
    part = sliced(x, int(place or 0), int(place or 0) + 1 or END, axis)
    return part if index.rank else op.Squeeze(part, axes=[axis % len(shape_of(x))])


@lowers(lambda x, indices, axis: op.GatherElements(x, indices, axis=axis))
def lower_gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """Write a GatherElements as a Gather from the flattened tensor."""
    sizes, indices = sizes_of(x), cast(indices, np.int64)
    places = indices + cast(op.Less(indices, 0), np.int64) * vector(sizes[axis])
    places = places * vector(product(sizes[axis % len(sizes) + 1 :]))
    for other in (each for each in range(len(sizes)) if each != axis % len(sizes)):
        offsets = positions(size_of(indices, other)) * vector(product(sizes[other + 1 :]))
        places = places + unsqueezed(offsets, range(1, len(sizes) - other))
    return op.Gather(op.Reshape(x, [-1]), places)


@lowers(lambda x, block, mode: op.DepthToSpace(x, blocksize=block, mode=mode))
def lower_depth_to_space(x: Value, block: int, mode: str) -> Value:
    """Write a DepthToSpace as a Transpose between Reshapes."""
    batch, _, height, width = sizes_of(x)
    channels = fixed_size(x, 1) // block**2
    if mode == "DCR":
        blocks = op.Transpose(reshaped(x, [batch, block, block, channels, height, width]), perm=[0, 3, 4, 1, 5, 2])
    else:
        blocks = op.Transpose(reshaped(x, [batch, channels, block, block, height, width]), perm=[0, 1, 4, 2, 5, 3])
    return reshaped(blocks, [batch, channels, product([height, block]), product([width, block])])


@lowers(lambda shape, value: op.ConstantOfShape(shape, value=value))
def lower_constant_of_shape(shape: Value, value: Array) -> Value:
    """Write a ConstantOfShape as an Expand."""
    return op.Expand(np.reshape(value, ()), shape)


@lowers(lambda start, limit, step: op.Range(start, limit, step))
def lower_range(start: Value, limit: Value, step: Value) -> Value:
    """Write a Range as a running sum, which rounds floats as onnxruntime's kernel does."""
    if is_float(start):
        require(start.dtype in (np.float32, np.float64), "its floats have too few digits for a running sum")
        # In float32, the quotient may round to the other side of a whole number.
        span = cast(limit, np.float64) - cast(start, np.float64)
        count = cast(op.Relu(op.Ceil(span / cast(step, np.float64))), np.int64)
        shape = op.Reshape(count, [1])
        terms = op.Concat(op.Reshape(start, [1]), op.Expand(op.Reshape(step, [1]), shape), axis=0)
        return op.CumSum(op.Slice(terms, [0], shape), 0)
    count = _count_of_range(cast(start, np.int64), cast(limit, np.int64), cast(step, np.int64), as_scalar(step))
    counting = np.promote_types(dtype_of(start), np.int32)
    places = op.CumSum(op.ConstantOfShape(op.Reshape(count, [1]), value=np.ones(1, counting)), 0) - 1
    # A product that wraps comes back with the start.
    offsets = places if as_scalar(step) == 1 else places * cast(step, counting)
    return cast(offsets + cast(start, counting), dtype_of(start))


def _count_of_range(start: Value, limit: Value, step: Value, fixed_step: float | None) -> Value:
    """How many elements a Range of int64 has. The distance between its ends need not fit in that dtype."""
    if fixed_step in (1, -1):
        low, high = (start, limit) if fixed_step == 1 else (limit, start)
        return (high - low) * cast(op.Less(low, high), np.int64)
    # A falling range is mirrored by `-1 - x`, which never overflows.
    falls = cast(op.Less(step, 0), np.int64)
    sign = 1 - 2 * falls
    low, high, stride = start * sign - falls, limit * sign - falls, step * sign
    (low_steps, low_rest), (high_steps, high_rest) = _floor_divmod(low, stride), _floor_divmod(high, stride)
    count = high_steps - low_steps + cast(op.Less(low_rest, high_rest), np.int64)
    return count * cast(op.Less(low, high), np.int64)


def _floor_divmod(x: Value, divisor: Value) -> tuple[Value, Value]:
    """Python's `divmod`, for a positive divisor."""
    quotient = x / divisor
    rest = x - quotient * divisor
    borrowed = cast(op.Less(rest, 0), np.int64)
    return quotient - borrowed, rest + borrowed * divisor
