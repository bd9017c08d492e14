"""Arithmetic on sizes, and the steps that feed it to operators.

A step takes a builder and a float tensor of rank 1 or more. It returns a finite float tensor, or None if it has
nothing to offer to later steps.
"""

import math

from onnx import TensorProto, helper

from .builder import BOOL, FLOAT, INT64, LARGEST_SYMBOL, most, replaced

INT_MAX, INT_MIN = 2**63 - 1, -(2**63)
WIDE = (INT_MIN, INT_MAX)
LARGEST_COUNT = 16
NARROW_TYPES = [getattr(TensorProto, name) for name in "INT32 INT32 UINT32 UINT64 INT16 UINT16 INT8 UINT8".split()]


def read_dim(b, x, axis):
    """One dim of x, in any of the ways that exporters spell it."""
    span = (0, most(x.dims[axis]))
    if b.opset >= 15 and b.chance(0.3):
        end = None if axis == x.rank - 1 and b.chance(0.5) else axis + 1
        return b.add("Shape", x, start=b.either_sign(axis, x.rank), end=end, dims=[1], dtype=INT64, span=span)
    shape = b.shape(x)
    index = b.either_sign(axis, x.rank)
    if b.chance(0.25):
        return b.add_with("Slice", shape, {"starts": [index], "ends": [axis + 1]}, dims=[1], span=span)
    if b.chance(0.25):
        return b.vector(b.add("Gather", shape, b.const(index), dims=[], span=span))
    return b.add("Gather", shape, b.const([index]), dims=[1], span=span)


def dim_or_number(b, x, axis):
    dim = x.dims[axis]
    return dim if isinstance(dim, int) and b.chance(0.7) else read_dim(b, x, axis)


def any_size(b):
    if b.sizes and b.chance(0.45):
        return b.rng.choice(b.sizes)
    if not b.in_function and b.chance(0.05):
        return b.input([1], INT64, span=(0, LARGEST_SYMBOL))
    x = b.tensor()
    if b.chance(0.1):
        return b.vector(b.add("Size", x, dims=[], dtype=INT64, span=(0, math.prod(map(most, x.dims)))))
    return read_dim(b, x, b.axis(x))


def operand(b):
    return any_size(b) if b.chance(0.4) else b.const([b.pick(-3, -1, 0, 0, 1, 1, 1, 2, 2, 3, 5)])


def arithmetic(b, size):
    functions = {"Add": int.__add__, "Sub": int.__sub__, "Mul": int.__mul__}
    if b.opset >= 12:
        functions |= {"Min": min, "Max": max}
    op = b.pick(*functions)
    left, right = b.rng.sample([size, operand(b)], 2)
    corners = [functions[op](p, q) for p in left.span for q in right.span]
    span = (min(corners), max(corners))
    return b.add(op, left, right, span=span if max(map(abs, span)) < INT_MAX else WIDE)


def division(b, size):
    """Div truncates and Mod floors, which shows on negative numbers. No divisor is 0 or -1: those trap."""
    if size.span != WIDE and b.chance(0.4):
        size = b.add("Sub", size, b.const([3]), span=(size.span[0] - 3, size.span[1] - 3))
    divisor = b.const([b.pick(1, 2, 2, 3, 4, -2)])
    if b.opset >= 10 and b.chance(0.4):
        # onnxruntime takes fmod through double, which is not exact on large integers.
        return b.add("Mod", size, divisor, fmod=int(size.span != WIDE and b.chance(0.3)), span=(-3, 3))
    reach = max(map(abs, size.span))
    quotient = b.add("Div", size, divisor, span=WIDE if size.span == WIDE else (-reach, reach))
    return b.add("Mul", quotient, divisor, span=quotient.span) if b.chance(0.3) else quotient


def cancelling(b, size):
    """Expressions that tempt an algebra: (n + m) - m, and n * m / m for an m of at least 1."""
    other = any_size(b)
    if b.chance(0.5) or WIDE in (size.span, other.span) or other.span[0] < 0:
        return b.add("Sub", b.add("Add", size, other), other, span=size.span)
    positive = b.add("Add", other, b.const([1]))
    return b.add("Div", b.add("Mul", size, positive), positive, span=size.span)


def narrowed(b, size):
    """A trip through a type that the size may overflow."""
    dtype = b.pick(*NARROW_TYPES)
    op, number = b.pick(("Sub", 2), ("Sub", 5), ("Mul", 50), ("Add", 125), ("Mul", 2**14), ("Mul", 2**30), ("Add", 0))
    if dtype == TensorProto.INT32 or (b.opset >= 14 and b.chance(0.4)):
        narrow = b.add(op, b.cast(size, dtype), b.const([number], dtype))
    else:
        narrow = b.cast(b.add(op, size, b.const([number])), dtype)
    return b.cast(narrow, INT64, span=WIDE)


def scaled_in_float(b, size):
    if size.span == WIDE:
        return size
    scaled = b.add("Mul", b.cast(size, FLOAT), b.const([b.pick(0.5, 0.7, 1.0, 1.5)], FLOAT))
    if b.chance(0.5):
        scaled = b.add(b.pick("Floor", "Ceil"), scaled)
    return b.cast(scaled, INT64, span=(min(0, 2 * size.span[0]), max(0, 2 * size.span[1])))


def compare(b, size):
    ops = ["Equal", "Less", "Greater"] + ["LessOrEqual", "GreaterOrEqual"] * (b.opset >= 12)
    test = b.add(b.pick(*ops), size, operand(b), dtype=BOOL)
    return b.add("Not", test) if b.chance(0.15) else test


def choice(b, size):
    test = compare(b, size)
    if b.chance(0.25):
        return b.cast(test, INT64, span=(0, 1))
    first, second = b.rng.sample([size, operand(b)], 2)
    ends = first.span + second.span
    span = WIDE if WIDE in (first.span, second.span) else (min(ends), max(ends))
    return b.add("Where", test, first, second, dtype=INT64, span=span)


def signed(b, size):
    reach = max(map(abs, size.span))
    op = b.pick("Abs", "Neg")
    return b.add(op, size, span=WIDE if size.span == WIDE else (0 if op == "Abs" else -reach, reach))


def expression(b):
    size = any_size(b)
    for _ in range(b.pick(0, 1, 1, 2, 3)):
        size = b.pick(*[arithmetic] * 4, division, cancelling, narrowed, scaled_in_float, choice, signed)(b, size)
    b.sizes.append(size)
    return size


def count(b, limit=LARGEST_COUNT):
    """A computed size from 0 to the limit, which is safe to allocate by."""
    size = expression(b)
    low, high = size.span
    if low >= 0 and high <= limit:
        return size
    if b.opset >= 10 and b.chance(0.3):
        modulus = min(limit, 4) + 1
        return b.add("Mod", size, b.const([modulus]), span=(0, modulus - 1))
    if high > limit:
        size = clamp(b, size, "Min", limit)
    return clamp(b, size, "Max", 0, span=(0, max(0, min(high, limit))))


def clamp(b, size, op, bound, **facts):
    bound = b.const([bound])
    if b.opset >= 12:
        return b.add(op, size, bound, **facts)
    within = b.add("Less" if op == "Min" else "Greater", size, bound, dtype=BOOL)
    return b.add("Where", within, size, bound, dtype=INT64, **facts)


def compute_size(b, x):
    expression(b)


def compute_shape(b, x):
    """Arithmetic on a whole shape."""
    shape = b.shape(x)
    if b.opset >= 10 and b.chance(0.4):
        bounds = {"starts": [b.pick(-1, INT_MAX)], "ends": [INT_MIN], "axes": [0], "steps": [-1]}
        shape = b.add_with("Slice", shape, bounds)
    result = b.add(b.pick("Add", "Sub", "Mul"), shape, operand(b))
    if b.chance(0.3):
        result = b.add("ReduceProd", shape, dims=[1])
    elif b.chance(0.3):
        result = b.add("Equal", result, shape, dtype=BOOL)
    b.outputs.append(result)


def reshape_computed(b, x):
    """Reshape to x's own dims, shuffled or merged. A computed 0 copies a dim, unless allowzero is set."""
    axes = list(range(x.rank))
    if b.chance(0.4):
        b.rng.shuffle(axes)
    parts = [dim_or_number(b, x, axis) for axis in axes]
    dims = [x.dims[axis] for axis in axes]
    if x.rank > 1 and b.chance(0.5):
        at = b.rng.randrange(x.rank - 1)
        product = b.add("Mul", b.join([parts[at]]), b.join([parts[at + 1]]))
        parts[at : at + 2] = [product]
        dims[at : at + 2] = [b.unknown(most(dims[at]) * most(dims[at + 1]))]
    if b.chance(0.3):
        at = b.rng.randint(0, len(parts))
        parts.insert(at, 1)
        dims.insert(at, 1)
    allowzero = 1 if b.opset >= 14 and b.chance(0.35) else None
    if not allowzero and b.chance(0.3):
        parts[b.rng.randrange(len(parts))] = -1
    return b.add("Reshape", x, b.join(parts), dims=dims, allowzero=allowzero)


def reshape_back(b, x):
    """Flatten or transpose, perhaps work on each element, and restore the shape."""
    if b.chance(0.3):
        moved = b.add("Transpose", x, dims=x.dims[::-1])
    else:
        moved = b.add("Reshape", x, b.const([-1]), dims=[b.unknown(math.prod(map(most, x.dims)))])
    if b.chance(0.6):
        moved = b.add(b.pick("Relu", "Neg"), moved)
    return b.add("Reshape", moved, b.shape(x), dims=x.dims)


def expand_computed(b, x):
    size = count(b, 6)
    target = [1 if b.chance(0.6) else dim_or_number(b, x, axis) for axis in range(x.rank)]
    dim = b.unknown(size.span[1])
    if 1 in x.dims:
        axis = x.dims.index(1)
        return b.add("Expand", x, b.join(replaced(target, axis, size)), dims=replaced(x.dims, axis, dim))
    return b.add("Expand", x, b.join([size, *target]), dims=[dim, *x.dims])


def tile(b, x):
    axis = b.axis(x)
    times = count(b, 3) if b.chance(0.6) else b.pick(0, 1, 1, 2)
    dims = replaced(x.dims, axis, b.unknown(3 * most(x.dims[axis])))
    return b.add("Tile", x, b.join(replaced([1] * x.rank, axis, times)), dims=dims)


def fill(b, x):
    """A fill or an Expand whose reader would broadcast anyway, or would not."""
    target, dims = b.shape(x), x.dims
    if b.chance(0.4):
        size = count(b, 4)
        target = b.join([size] + [1] * x.rank)
        dims = [b.unknown(size.span[1]), *x.dims]
    number = b.pick(0.0, 1.0, 0.5)
    if b.chance(0.6):
        value = helper.make_tensor("value", FLOAT, [1], [number])
        filled = b.add("ConstantOfShape", target, value=value, dims=dims, dtype=FLOAT)
    else:
        filled = b.add("Expand", b.const(number, FLOAT), target, dims=dims)
    return b.add(b.pick("Add", "Mul", "Sub"), *b.rng.sample([x, filled], 2), dims=dims)


def arange(b, x):
    if b.opset < 11:
        return None
    start = b.scalar(count(b)) if b.chance(0.4) else b.const(b.pick(0, 0, 1, 3, -2))
    limit = b.scalar(count(b))
    step = b.pick(1, 1, 1, 2, 3, -1, -2)
    if step < 0:
        start, limit = limit, start
    return b.cast(b.add("Range", start, limit, b.const(step), dims=[b.unknown(LARGEST_COUNT + 2)]), FLOAT)


def slice_computed(b, x):
    if b.opset < 10:
        return None
    axis = b.axis(x)
    step = b.pick(1, 1, 1, 2, -1, -2)
    bounds = [b.pick(0, 1, -1), b.pick(INT_MAX if step > 0 else INT_MIN, -1, 2)]
    bounds[b.pick(0, 1)] = read_dim(b, x, axis) if b.chance(0.3) else expression(b)
    operands = [b.join([part]) for part in [*bounds, axis, step]]
    return b.add("Slice", x, *operands, dims=replaced(x.dims, axis, b.unknown(most(x.dims[axis]))))


def pad_computed(b, x):
    if b.opset < 11:
        return None
    axis = b.axis(x)
    pads = replaced([0] * 2 * x.rank, axis + b.pick(0, x.rank), count(b, 4))
    return b.add("Pad", x, b.join(pads), dims=replaced(x.dims, axis, b.unknown(most(x.dims[axis]) + 4)))


def split_computed(b, x):
    axis = b.axis(x)
    dims = [replaced(x.dims, axis, b.unknown(most(x.dims[axis]))) for _ in range(2)]
    parts = [b.value("v", each, rounded=x.rounded) for each in dims]
    if b.opset >= 18 and b.chance(0.3):
        b.node("Split", [x], parts, axis=axis, num_outputs=2)
    elif b.opset >= 13:
        whole = read_dim(b, x, axis)
        first = b.add("Div", whole, b.const([b.pick(1, 2, 3)]))
        b.node("Split", [x, b.join([first, b.add("Sub", whole, first)])], parts, axis=axis)
    elif isinstance(x.dims[axis], int) and x.dims[axis] > 1:
        b.node("Split", [x], parts, axis=axis, split=[1, x.dims[axis] - 1])
    else:
        return None
    if b.chance(0.5):
        return b.add("Concat", *b.rng.sample(parts, 2), axis=axis, dims=x.dims)
    b.keep(parts[0])
    return parts[1]


def top_k(b, x):
    if b.opset < 10 or x.rounded:
        return None
    axis = b.axis(x)
    k = clamp(b, read_dim(b, x, axis), "Min", b.pick(1, 2, 3))
    dims = replaced(x.dims, axis, b.unknown(3))
    values = b.value("v", dims)
    b.node("TopK", [x, k], [values, b.value("v", dims, INT64)], axis=axis)
    return values


def resize(b, x):
    if b.opset < 10:
        return None
    axis = x.rank - 1
    dims = replaced(x.dims, axis, b.unknown(3 * most(x.dims[axis]) + 1))
    unused = b.const([], FLOAT) if b.opset in (11, 12) else None
    if b.opset >= 11 and b.chance(0.3):
        grown = b.add("Add", read_dim(b, x, axis), b.const([b.pick(0, 1)]))
        target = b.join([*(dim_or_number(b, x, other) for other in range(axis)), grown])
        return b.add("Resize", x, unused, unused, target, dims=dims)
    scales = b.const([1] * axis + [b.pick(0.5, 0.7, 1, 1.1, 1.5, 2, 1 / 3, 5 / 3)], FLOAT)
    return b.add("Resize", x, *([scales] if b.opset == 10 else [unused, scales]), dims=dims)


STEPS = [compute_size] * 4 + [reshape_computed] * 3 + [slice_computed] * 2
STEPS += [compute_shape, reshape_back, expand_computed, tile, fill, arange, pad_computed, split_computed, top_k, resize]
