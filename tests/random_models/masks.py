"""Steps that put a mask's large number among small values.

What is masked only becomes an output. Later steps could cancel one mask with another, and leave mere rounding.
"""

import numpy as np

from . import layers, layout
from .builder import BOOL, FLOAT, is_small

NUMBERS = (-1e4, -1e9, -1e9, float(np.finfo(np.float32).min), -np.inf)


def scores(b):
    """Small values: an input, or a product or a convolution into which what follows might be folded."""
    kind = b.pick("input", "MatMul", "MatMul", "Gemm", "Conv")
    depth, width = b.pick(2, 3), b.pick(2, 3, 4)
    if kind == "Conv":
        x = b.input([b.any_dim(), depth, b.symbol()])
        return b.add("Conv", x, b.weights(width, depth, 1), dims=[x.dims[0], width, x.dims[2]], rounded=True), 1
    batch = [b.any_dim() for _ in range(1 if kind == "Gemm" else b.pick(1, 1, 2))]
    if kind == "input":
        return b.input([*batch, width]), len(batch)
    bias = b.weights(width) if kind == "Gemm" else None
    operands = b.input([*batch, depth]), b.weights(depth, width), bias
    return b.add(kind, *operands, dims=[*batch, width], rounded=True), len(batch)


def masked(b, x, axis):
    """Hide some channels, but never the first, in one of the ways that exporters spell it."""
    dims = [x.dims[axis]] + [1] * (x.rank - axis - 1)
    hidden = np.reshape([False, True, *(b.chance(0.5) for _ in range(dims[0] - 2))], dims)
    number = b.pick(*NUMBERS)
    if b.chance(0.5):
        mask = b.const(np.where(hidden, number, [b.pick(0, 0.25)]), FLOAT)
    else:
        negative = b.add("Less", b.input(dims), b.const(0, FLOAT), dtype=BOOL)
        flags = b.add("And", negative, b.const(hidden, BOOL))
        if b.chance(0.4):
            return b.add("Where", flags, b.const(number, FLOAT), x, dims=x.dims, dtype=FLOAT)
        if np.isfinite(number) and b.chance(0.5):
            mask = b.add("Mul", b.cast(flags, FLOAT), b.const(number, FLOAT))
        else:
            mask = b.add("Where", flags, b.const(number, FLOAT), b.const(0, FLOAT), dtype=FLOAT)
    return b.add("Add", *b.rng.sample([x, mask], 2), dims=x.dims, rounded=True)


def mask(b, _):
    x, axis = scores(b)
    rank = x.rank
    if b.chance(0.5) and (scaled := layers.by_channel(b, x, axis)).rank == rank:
        x = scaled
    x = masked(b, x, axis)
    if axis == rank - 1 and b.chance(0.3):
        x = b.add("Softmax", x, axis=axis, rounded=True)
    elif b.chance(0.6):
        x = layers.tail(b, x, axis)
    for _ in range(b.pick(0, 1, 2)):
        if is_small(x):
            x = b.pick(layout.transpose, layout.reshape, layout.slice_constant, layout.unsqueeze)(b, x)
    layers.show(b, x)


STEPS = [mask]
