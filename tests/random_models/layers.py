"""Steps that spell the layers of a network, and lookalikes that must not be fused."""

import math

from .builder import FLOAT, INT64, most, replaced
from .sizes import read_dim


def show(b, x):
    """Make an output of a tensor that may not be finite, and pass on only a size of it."""
    b.outputs.append(x)
    if x.rank:
        b.sizes.append(read_dim(b, x, b.axis(x)))


def is_width(dim):
    return isinstance(dim, int) and 1 <= dim <= 8


def rows(b, ranks, fits=lambda x: True):
    """A tensor whose last dim is a number."""
    x = b.tensor(lambda x: x.rank in ranks and is_width(x.dims[-1]) and fits(x))
    return x or b.input([*(b.any_dim() for _ in range(b.pick(*ranks) - 1)), b.pick(2, 3, 4)])


def image(b):
    x = b.tensor(lambda x: x.rank in (3, 4) and is_width(x.dims[1]) and all(most(dim) >= 4 for dim in x.dims[2:]))
    spatial = [b.symbol() if b.chance(0.4) else b.pick(4, 5, 6, 8, 12) for _ in range(b.pick(1, 2))]
    return x or b.input([b.any_dim(), b.pick(1, 2, 4), *spatial])


def batch_norm(b, x):
    channels = x.dims[1]
    statistics = [b.weights(channels), b.weights(channels), b.weights(channels), b.weights(channels, low=0.25)]
    return b.add("BatchNormalization", x, *statistics, epsilon=b.pick(None, 0.1), rounded=True)


def by_channel(b, x, axis):
    """Scale or shift by channel, or by a constant of a shape that is nearly that."""
    dims = [x.dims[axis]] + [1] * (x.rank - axis - 1)
    result = x.dims
    if b.chance(0.15):
        dims = []
    elif b.chance(0.15):
        dims = [b.pick(1, 2)] + [1] * axis + dims
        result = [dims[0], *x.dims]
    elif is_width(x.dims[-1]) and b.chance(0.2):
        dims = [x.dims[-1]]
    operands = b.rng.sample([x, b.weights(*dims)], 2)
    return b.add(b.pick("Add", "Add", "Mul", "Mul", "Sub"), *operands, dims=result, rounded=True)


def tail(b, x, axis):
    """What follows a product or a convolution, and might be folded into it."""
    rank = x.rank
    for _ in range(b.pick(0, 1, 1, 2)):
        if b.chance(0.1):
            b.outputs.append(x)
        x = batch_norm(b, x) if axis == 1 and b.chance(0.35) else by_channel(b, x, axis)
        if x.rank != rank:
            break
    return x


def matmul(b, _):
    x = rows(b, (1, 2, 2, 3))
    products = []
    for _ in range(b.pick(1, 1, 1, 2)):
        width = b.pick(1, 2, 3, 4)
        product = b.add("MatMul", x, b.weights(x.dims[-1], width), dims=[*x.dims[:-1], width], rounded=True)
        products.append(tail(b, product, x.rank - 1))
    for product in products:
        b.keep(product)


def gram(b, _):
    """A product of two computed matrices, whose inner size may be 0."""
    x = b.tensor(lambda x: x.rank == 2 and most(x.dims[1]) <= 16) or b.input([b.any_dim(), b.any_dim()])
    flipped = b.add("Transpose", x, dims=x.dims[::-1])
    product = b.add("MatMul", flipped, x, dims=[x.dims[1]] * 2, rounded=True)
    if b.chance(0.3):
        return product
    return b.add("Add", product, b.input(b.pick(product.dims, product.dims[1:], [1])))


def gemm(b, _):
    x = rows(b, (2,))
    height, depth = x.dims
    width = b.pick(1, 2, 3)
    flip_x, flip_weights = b.chance(0.3), b.chance(0.4)
    if flip_x:
        x = b.add("Transpose", x, perm=[1, 0], dims=[depth, height])
    weights = b.weights(width, depth) if flip_weights else b.weights(depth, width)
    bias = None if b.opset >= 11 and b.chance(0.3) else b.weights(*b.pick([width], [1, width], [1], []))
    attributes = {"transA": int(flip_x), "transB": int(flip_weights)}
    attributes |= {"alpha": b.pick(None, 0.5), "beta": b.pick(None, None, 2.0, 0.0)}
    return tail(b, b.add("Gemm", x, weights, bias, dims=[height, width], rounded=True, **attributes), 1)


def window(b, spatial, dilated):
    """The attributes that convolutions and poolings share."""
    kernel = [b.pick(1, 2, 2, 3) for _ in range(spatial)]
    attributes = {"kernel_shape": kernel, "strides": [b.pick(1, 1, 2, 2, 3, 4) for _ in kernel]}
    if b.chance(0.45):
        attributes["auto_pad"] = b.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    elif b.chance(0.6):
        attributes["pads"] = [b.rng.randrange(length) for length in kernel * 2]
    if dilated and b.chance(0.2):
        attributes["dilations"] = [2] * spatial
    return attributes


def padded(b, x):
    spatial = x.rank - 2
    pads = [amount for _ in range(2) for amount in [0, 0, *(b.pick(0, 1, 1, 2) for _ in range(spatial))]]
    dims = [*x.dims[:2], *(b.unknown(most(dim) + 4) for dim in x.dims[2:])]
    if b.opset >= 11 and b.chance(0.3):
        return b.add("Pad", x, b.const(pads), b.const(b.pick(0, 1), FLOAT), dims=dims)
    is_static = all(isinstance(dim, int) for dim in x.dims)
    return b.add_with("Pad", x, {"pads": pads}, dims=dims, mode=b.pick(None, "edge") if is_static else None)


def conv(b, _):
    x = image(b)
    channels = x.dims[1]
    if b.chance(0.25):
        x = b.add(b.pick("Mul", "Add"), x, b.weights(channels, *[1] * (x.rank - 2)))
    if b.chance(0.4):
        x = padded(b, x)
    group = b.pick(1, 1, channels)
    filters = group * b.pick(1, 2)
    attributes = window(b, x.rank - 2, dilated=True)
    if "auto_pad" in attributes:
        attributes.pop("dilations", None)  # onnxruntime refuses the two together.
    weights = b.weights(filters, channels // group, *attributes["kernel_shape"])
    bias = b.weights(filters) if b.chance(0.5) else None
    dims = [x.dims[0], filters, *(b.unknown(most(dim) + 2) for dim in x.dims[2:])]
    return tail(b, b.add("Conv", x, weights, bias, group=group, dims=dims, rounded=True, **attributes), 1)


def pool(b, _):
    x = image(b)
    if b.chance(0.3):
        x = padded(b, x)
    op = b.pick("MaxPool", "AveragePool")
    attributes = window(b, x.rank - 2, dilated=b.opset >= (10 if op == "MaxPool" else 19))
    if b.opset >= 10:
        attributes["ceil_mode"] = b.pick(0, 1)
    if op == "AveragePool":
        attributes["count_include_pad"] = b.pick(0, 1)
    dims = [*x.dims[:2], *(b.unknown(most(dim) + 3) for dim in x.dims[2:])]
    show(b, b.add(op, x, dims=dims, rounded=True, **attributes))


def reduce(b, x):
    op = b.pick("ReduceSum", "ReduceSum", "ReduceL1", "ReduceMean", "ReduceMax", "ReduceMin")
    axis = b.axis(x)
    keepdims = b.pick(0, 1)
    if b.chance(0.2):
        show(b, b.add(op, x, keepdims=keepdims, dims=[1] * x.rank * keepdims, rounded=True))
        return
    dims = replaced(x.dims, axis, *[1] * keepdims)
    result = b.add_with(op, x, {"axes": [axis]}, keepdims=keepdims, dims=dims, rounded=True)
    if op in ("ReduceSum", "ReduceL1"):
        b.keep(result)
    else:
        show(b, result)


def rank_along_axis(b, x):
    axis = b.axis(x)
    if x.rounded or not is_width(x.dims[axis]):
        show(b, b.add("Softmax", b.add("Tanh", x), axis=axis, rounded=True))
    else:
        show(b, b.add("ArgMax", x, axis=axis, dims=replaced(x.dims, axis, 1), dtype=INT64))


def norm(b, _):
    """LayerNorm or RMSNorm. It would magnify the rounding of a nearly constant row, so its input is exact."""
    x = rows(b, (2, 3), lambda x: not x.rounded)
    axis = x.rank - 1
    if is_width(x.dims[0]) and b.chance(0.3):
        axis = 0

    def mean(value):
        axes = [b.either_sign(axis, x.rank)]
        return b.add_with("ReduceMean", value, {"axes": axes}, dims=replaced(x.dims, axis, 1), rounded=True)

    centred = b.add("Sub", x, mean(x)) if b.chance(0.6) else x
    square = (
        b.add("Pow", centred, b.const(b.pick(2, 2, 2, 4), FLOAT)) if b.chance(0.6) else b.add("Mul", centred, centred)
    )
    deviation = b.add("Sqrt", b.add("Add", mean(square), b.const(b.pick(1e-3, 0.1), FLOAT)))
    if b.chance(0.7):
        result = b.add("Div", centred, deviation)
    else:
        result = b.add("Mul", centred, b.add("Reciprocal", deviation))
    if b.chance(0.6):
        result = b.add("Mul", result, b.weights(x.dims[-1]))
    return by_channel(b, result, x.rank - 1) if b.chance(0.6) else result


def gelu(b, x):
    def number(usual):
        return b.const(usual * 1.25 if b.chance(0.07) else usual, FLOAT)

    if b.chance(0.6):
        curve = b.add("Erf", b.add("Div", x, number(math.sqrt(2))), rounded=True)
    else:
        cubic = b.add("Mul", b.add("Pow", x, b.const(3, FLOAT)), number(0.044715))
        curve = b.add("Tanh", b.add("Mul", b.add("Add", x, cubic), number(math.sqrt(2 / math.pi))), rounded=True)
    gate = b.add("Add", curve, number(1))
    if b.chance(0.5):
        return b.add("Mul", b.add("Mul", x, gate), number(0.5))
    return b.add("Mul", b.add("Mul", x, number(0.5)), gate)


STEPS = [matmul, matmul, gram, gemm, conv, conv, pool, reduce, reduce, rank_along_axis, norm, gelu]
