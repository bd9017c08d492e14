"""Steps that move or pass on data: what an optimiser merges or drops, and what only looks so."""

import math
from dataclasses import replace

from onnx import TensorProto

from .builder import BOOL, FLOAT, INT64, Size, is_small, most, replaced
from .sizes import INT_MAX, INT_MIN, read_dim


def product(b, dims):
    bound = math.prod(map(most, dims))
    return bound if all(isinstance(dim, int) for dim in dims) else b.unknown(bound)


def reshape(b, x):
    """A constant target that copies the first dims with 0, and gathers the others with -1."""
    kept = b.rng.randrange(x.rank)
    rest = product(b, x.dims[kept:])
    target = [dim if isinstance(dim, int) and b.chance(0.5) else 0 for dim in x.dims[:kept]]
    if isinstance(rest, int) and rest % 2 == 0 and rest and b.chance(0.6):
        return b.add("Reshape", x, b.const([*target, 2, b.pick(-1, rest // 2)]), dims=[*x.dims[:kept], 2, rest // 2])
    ones = [1] * b.pick(0, 0, 1)
    last = rest if isinstance(rest, int) and rest and b.chance(0.6) else -1
    return b.add("Reshape", x, b.const([*target, *ones, last]), dims=[*x.dims[:kept], *ones, rest])


def flatten(b, x):
    axis = b.rng.randint(0, x.rank)
    return b.add("Flatten", x, axis=axis, dims=[product(b, x.dims[:axis]), product(b, x.dims[axis:])])


def unsqueeze(b, x):
    axis = b.rng.randint(0, x.rank)
    dims = [*x.dims[:axis], 1, *x.dims[axis:]]
    return b.add_with("Unsqueeze", x, {"axes": [b.either_sign(axis, x.rank + 1)]}, dims=dims)


def squeeze(b, x):
    if 1 not in x.dims or x.rank == 1:
        x = unsqueeze(b, x)
    axis = b.pick(*[axis for axis, dim in enumerate(x.dims) if dim == 1])
    return b.add_with("Squeeze", x, {"axes": [b.either_sign(axis, x.rank)]}, dims=replaced(x.dims, axis))


def squeeze_all(b, x):
    """The rank of the result depends on which sizes are 1, so only its shape and its elements are passed on."""
    axes = b.const([]) if b.opset >= 13 and b.chance(0.3) else None
    squeezed = b.add("Squeeze", x, axes)
    del b.shared.values[squeezed.name]
    b.outputs.append(b.add("Shape", squeezed, dims=[b.unknown(x.rank)], dtype=INT64))
    return b.add("Reshape", squeezed, b.const([-1]), dims=[product(b, x.dims)])


def transpose(b, x):
    if b.chance(0.25):
        return b.add("Transpose", x, dims=x.dims[::-1])
    perm = b.rng.sample(range(x.rank), x.rank)
    return b.add("Transpose", x, perm=perm, dims=[x.dims[axis] for axis in perm])


def transposed_pair(b, x):
    perm = b.rng.sample(range(x.rank), x.rank)
    dims = [x.dims[axis] for axis in perm]
    left = b.add("Transpose", x, perm=perm, dims=dims)
    right = b.add("Transpose", b.tensor(lambda y: y.dims == x.dims) or x, perm=perm, dims=dims)
    result = b.add(b.pick("Add", "Sub"), left, right)
    return b.add("Transpose", result, perm=[perm.index(axis) for axis in range(x.rank)], dims=x.dims)


def slice_constant(b, x):
    axis = b.pick(0, b.axis(x))
    step = b.pick(1, 1, 1, 1, 2, 3, -1, -1, -2) if b.opset >= 10 else 1
    if step > 0:
        start, end = b.pick(0, 0, 1, 1, 2, -1, -2, INT_MIN), b.pick(INT_MAX, INT_MAX, 2**31 - 1, 5, 3, 1, -1)
    else:
        start, end = b.pick(-1, -1, -2, 2, INT_MAX, -9), b.pick(INT_MIN, INT_MIN, -INT_MAX, 0, -4, INT_MAX)
    bounds = {"starts": [start], "ends": [end], "axes": [b.either_sign(axis, x.rank)]}
    if step != 1:
        bounds["steps"] = [step]
    return b.add_with("Slice", x, bounds, dims=replaced(x.dims, axis, b.unknown(most(x.dims[axis]))))


def concat(b, x):
    axis = b.pick(0, b.axis(x))
    others = replaced(x.dims, axis)
    other = b.tensor(lambda y: y.rank == x.rank and replaced(y.dims, axis) == others) or x
    if all(isinstance(dim, int) for dim in others) and b.chance(0.4):
        other = b.weights(*replaced(x.dims, axis, b.pick(0, 1)))
    parts = b.rng.sample([x, other], 2)
    length = b.unknown(sum(most(part.dims[axis]) for part in parts))
    return b.add("Concat", *parts, axis=b.either_sign(axis, x.rank), dims=replaced(x.dims, axis, length))


def concat_empty(b, x):
    """onnxruntime passes over an empty operand, whatever its other sizes."""
    if b.in_function:
        return None
    axis = b.axis(x)
    nothing = b.pick(0, Size(b.name("empty"), 0, b.pick("past", "N", None)))
    empty = b.input(replaced([b.symbol() for _ in x.dims], axis, nothing))
    parts = b.pick([empty, x], [empty, x], [x, empty], [empty, x, x])
    # Where x is empty too, the result has the sizes of the first operand.
    dims = [b.unknown(max(2 * most(dim), most(other))) for dim, other in zip(x.dims, empty.dims, strict=True)]
    result = b.add("Concat", *parts, axis=b.either_sign(axis, x.rank), dims=dims)
    if parts[0] is x or all(isinstance(dim, int) and dim for dim in replaced(x.dims, axis)):
        return result
    # It may then have elements that no operand gave it, and that are left unwritten.
    b.sizes.append(read_dim(b, result, b.axis(result)))
    b.outputs.append(b.shape(result))
    return None


def gather(b, x):
    """Take an axis apart, in order or not."""
    axes = [axis for axis, dim in enumerate(x.dims) if isinstance(dim, int) and 1 <= dim <= 3]
    if not axes:
        return None
    axis = b.pick(*axes)
    length = x.dims[axis]
    if b.chance(0.5):
        indices = b.rng.sample(range(length), length)
        return b.add("Gather", x, b.const(indices), axis=axis)
    for index in range(length):
        b.keep(b.add("Gather", x, b.const(b.either_sign(index, length)), axis=axis, dims=replaced(x.dims, axis)))
    return None


def casts(b, x):
    types = [TensorProto.DOUBLE, FLOAT]
    if not x.rounded:
        types += [TensorProto.INT32, INT64, BOOL]
    result = x
    for _ in range(b.pick(1, 2)):
        result = b.cast(result, b.pick(*types))
    if result.dtype in (TensorProto.INT32, INT64) and b.chance(0.5):
        result = b.cast(result, b.pick(TensorProto.UINT8, TensorProto.INT8))
    if b.opset >= 15 and b.chance(0.3):
        return b.add("CastLike", result, x, dtype=FLOAT)
    return b.cast(result, FLOAT)


def clip(b, x):
    """The bounds may be missing or crossed."""
    if b.chance(0.25):
        return b.add("Relu", x)
    low, high = b.pick(None, -1.0, 0.0, 0.5, 1.5), b.pick(None, -0.5, 0.0, 1.0, 6.0)
    if b.opset < 11 and None not in (low, high):
        low, high = sorted([low, high])  # Crossed attributes do not load.
    return b.add_with("Clip", x, {"min": low, "max": high})


def expand(b, x):
    dims = [b.pick(0, 1, 2, 2, 3) if dim == 1 else dim for dim in x.dims]
    target = [
        dim if isinstance(dim, int) and (old == 1 or b.chance(0.5)) else 1
        for old, dim in zip(x.dims, dims, strict=True)
    ]
    new = [b.pick(1, 2)] * b.pick(0, 1)
    return b.add("Expand", x, b.const(new + target), dims=new + dims)


def pad(b, x):
    pads = [b.pick(0, 0, 0, 1) for _ in range(2 * x.rank)]
    dims = [b.unknown(most(dim) + 2) if pads[axis] or pads[axis + x.rank] else dim for axis, dim in enumerate(x.dims)]
    return b.add_with("Pad", x, {"pads": pads}, dims=dims)


def unary(b, x):
    if b.chance(0.25):
        return b.add(b.pick("Tanh", "Sigmoid"), x, rounded=True)
    return b.add(b.pick("Relu", "Neg", "Abs"), x)


def binary(b, x):
    other = b.tensor(lambda y: y.dims == x.dims[-y.rank :]) or x
    return b.add(b.pick("Add", "Sub", "Mul", "Max", "Min"), *b.rng.sample([x, other], 2), dims=x.dims)


def broadcast(b, x):
    """Add a vector of another size, which runs where the two are equal or one is 1."""
    if b.in_function or isinstance(x.dims[-1], int):
        return None
    other = b.input([b.symbol()])
    return b.add("Add", x, other, dims=[*x.dims[:-1], b.unknown(max(most(x.dims[-1]), most(other.dims[0])))])


def stretched(b, x):
    """An input with x's names of dims, of which some are 1 in some runs, and are broadcast."""
    is_of_input = [isinstance(dim, Size) and dim.label is not None for dim in x.dims]
    if b.in_function or not any(is_of_input):
        return None
    dims = [replace(dim, stretches=True) if named else 1 for dim, named in zip(x.dims, is_of_input, strict=True)]
    other = b.input(dims)
    b.keep(other)
    if b.chance(0.4):
        other = b.add("Expand", other, b.shape(x), dims=x.dims)
        b.keep(other)
    return b.add(b.pick("Add", "Mul", "Max"), *b.rng.sample([x, other], 2), dims=x.dims)


def no_op(b, x):
    """A neutral constant, which may still add a dim or stand on the wrong side."""
    if b.chance(0.25):
        return b.add(b.pick("Identity", "Dropout", "Sum"), x)
    op, number = b.pick(("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1), ("Mul", 0))
    if b.chance(0.25):
        length = b.pick(0, 1, 1, 2)
        constant = b.add(
            "Reshape", b.const([number] * length, FLOAT), b.const([-1] + [1] * x.rank), dims=[length] + [1] * x.rank
        )
        return b.add(op, x, constant, dims=[length, *x.dims])
    operands = [x, b.const(b.pick(number, [number]), FLOAT)]
    if op != "Div":
        b.rng.shuffle(operands)
    return b.add(op, *operands, dims=x.dims)


def near_no_op(b, x):
    op, number = b.pick(("Add", 1e-9), ("Mul", 1.00005), ("Div", 0.99995), ("Pow", 1.0))
    b.outputs.append(b.add(op, x, b.const(number, FLOAT)))


def twins(b, x):
    """Take a step twice: with the same random choices, or with others."""
    step = b.pick(slice_constant, transpose, clip, flatten, reshape, no_op, pad)
    state = b.rng.getstate()
    first = step(b, x)
    if b.chance(0.6):
        b.rng.setstate(state)
    second = step(b, x)
    b.keep(b.add("Neg", first))
    return b.add("Abs", second)


RESHAPES = [reshape, flatten, squeeze, unsqueeze]
MOVES = [*RESHAPES, transpose, slice_constant, concat, casts, clip, expand, pad, unary, binary, no_op]
FAMILIES = [RESHAPES, RESHAPES, [*RESHAPES, unary], [transpose, transpose, unary], [slice_constant], [slice_constant]]
FAMILIES += [[concat], [concat, slice_constant], [clip], [expand], [expand, binary], MOVES, MOVES]


def chain(b, x):
    family = b.pick(*FAMILIES)
    for _ in range(b.pick(2, 2, 3)):
        x = b.pick(*family)(b, x)
        if not is_small(x):
            break
        if b.chance(0.1):
            b.keep(x)
    return x


def constant_subgraph(b, x):
    return chain(b, b.weights(*[b.pick(0, 1, 1, 2, 2, 3, 3, 4) for _ in range(b.pick(1, 2, 3))]))


STEPS = [chain] * 9 + [no_op] * 2 + [constant_subgraph] * 2
STEPS += [squeeze_all, transposed_pair, gather, casts, binary, broadcast, near_no_op, twins]
STEPS += [concat_empty, stretched, stretched]
