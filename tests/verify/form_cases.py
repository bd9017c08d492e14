"""Hypothesis strategies for single nodes with small operands, for each operator that has a form over the reals."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st


class Call(NamedTuple):
    """A shape stands for an input of floats, with symbolic sizes unless its port is `fixed`. An array is a constant."""

    type: str
    operands: list
    attrs: dict
    opset: int = 23
    fixed: tuple = ()


class Mask(NamedTuple):
    """An input of bools."""

    shape: list


def pick(draw, *options):
    return draw(st.sampled_from(options))


def numbers(draw, count, least=1, most=3):
    return [draw(st.integers(least, most)) for _ in range(count)]


def shape(draw, least=0, most=3):
    return numbers(draw, draw(st.integers(least, most)))


def narrowed(draw, full):
    """A shape that broadcasts to another."""
    return [pick(draw, size, size, 1) for size in full[draw(st.integers(0, len(full))) :]]


def some(draw, **attrs):
    return {name: value for name, value in attrs.items() if draw(st.booleans())}


def unary(draw, type):
    options = {
        "LeakyRelu": {"alpha": 0.3},
        "HardSigmoid": {"alpha": 0.4, "beta": 0.25},
        "Gelu": {"approximate": "tanh"},
        "Elu": {"alpha": 0.7},
        "Selu": {"alpha": 0.7, "gamma": 1.3},
        "ThresholdedRelu": {"alpha": 0.2},
        "Shrink": {"bias": 0.3, "lambd": 0.4},
    }
    return Call(type, [shape(draw)], some(draw, **options.get(type, {})))


def broadcasting(draw, type):
    full = shape(draw)
    count = draw(st.integers(1, 3)) if type in ("Sum", "Mean", "Max", "Min") else 2
    return Call(
        type, [full if type == "PRelu" else narrowed(draw, full), *(narrowed(draw, full) for _ in range(count - 1))], {}
    )


def power(draw, type):
    exponent = pick(draw, *map(np.float32, (2, 3, 1, -1, -2, 0.5, -0.5, 1.5, 7)), np.int64(2))
    return Call(type, [shape(draw), np.asarray(exponent)], {})


def clip(draw, type):
    low, high = (pick(draw, None, [], np.asarray(np.float32(bound))) for bound in (-0.3, pick(draw, 0.5, -0.5)))
    return Call(type, [shape(draw), low, high], {})


def where(draw, type):
    full = shape(draw)
    return Call(type, [Mask(narrowed(draw, full)), narrowed(draw, full), narrowed(draw, full)], {})


def cast(draw, type):
    return Call(type, [pick(draw, list, Mask)(shape(draw))], {"to": pick(draw, 1, 11, 9)})


def matmul(draw, type):
    batch, (rows, inner, columns) = shape(draw, most=2), numbers(draw, 3)
    a = pick(draw, [*narrowed(draw, batch), rows, inner], [inner])
    other = pick(draw, inner, inner, inner, 1)
    return Call(type, [a, pick(draw, [*narrowed(draw, batch), other, columns], [other])], {})


def gemm(draw, type):
    rows, inner, columns = numbers(draw, 3)
    attrs = some(draw, transA=1, transB=1, alpha=0.3, beta=pick(draw, 2.5, 0.0))
    a, b = [rows, inner][:: -1 if "transA" in attrs else 1], [inner, columns][:: -1 if "transB" in attrs else 1]
    return Call(type, [a, b, pick(draw, None, narrowed(draw, [rows, columns]), shape(draw, most=2))], attrs)


def einsum(draw, type):
    equation = pick(
        draw,
        "ij,jk->ik",
        "bij,bkj->bki",
        "ii->i",
        "ii",
        "ji",
        "i,j",
        "ij,ij->",
        "...i,...i->...",
        "...ji,jk",
        "ab,bc,cd->ad",
    )
    sizes, batch = dict(zip("abcdijk", numbers(draw, 7), strict=True)), shape(draw, most=2)
    operands = []
    for text in equation.split("->")[0].split(","):
        own = {label: pick(draw, size, size, size, 1) for label, size in sizes.items()}
        operands.append([*(batch if "..." in text else []), *(own[label] for label in text.removeprefix("..."))])
    return Call(type, operands, {"equation": equation})


def reduction(draw, type):
    x, opset = shape(draw, least=1), pick(draw, 11, 18)
    axes = draw(st.lists(st.integers(0, len(x) - 1), unique=True))
    axes, attrs = [axis - len(x) * draw(st.booleans()) for axis in axes], some(draw, keepdims=0)
    if opset < 18:
        return Call(type, [x], attrs | ({"axes": axes} if axes else {}), opset)
    return Call(type, [x, np.int64(axes) if axes else None], attrs, opset)


def softmax(draw, type):
    x = shape(draw, least=2)
    return Call(type, [x], some(draw, axis=draw(st.integers(-len(x), len(x) - 1))), pick(draw, 11, 13))


def cumulative_sum(draw, type):
    x = shape(draw, least=1)
    axis = np.asarray(draw(st.integers(-len(x), len(x) - 1)))
    return Call(type, [x, axis], some(draw, exclusive=1, reverse=1))


def global_pool(draw, type):
    return Call(type, [shape(draw, 3, 4)], {}, 22)


def window(draw):
    """The sizes of an image, a kernel and its attributes."""
    count = pick(draw, 1, 1, 2)
    attrs = some(draw, strides=numbers(draw, count), dilations=numbers(draw, count, 1, 2))
    mode = pick(draw, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    attrs |= some(draw, pads=numbers(draw, 2 * count, 0, 2)) if mode == "NOTSET" else {"auto_pad": mode}
    return numbers(draw, count, 2, 8), numbers(draw, count, 1, 4), attrs


def conv(draw, type):
    (image, kernel, attrs), (batch, groups, channels, filters) = window(draw), numbers(draw, 4, 1, 2)
    weights = [groups * filters, channels] if type == "Conv" else [groups * channels, filters]
    if type == "ConvTranspose":
        strides = attrs.get("strides", [1] * len(image))
        attrs |= some(draw, output_padding=[draw(st.integers(0, stride - 1)) for stride in strides])
        if draw(st.integers(0, 3)) == 1:
            attrs["output_shape"] = [
                size * stride + pick(draw, 0, -1, 1) for size, stride in zip(image, strides, strict=True)
            ]
    operands = [[batch, groups * channels, *image], [*weights, *kernel], pick(draw, None, [groups * filters])]
    return Call(type, operands, {**attrs, "group": groups}, 22, fixed=(1, 2))


def pool(draw, type):
    image, kernel, attrs = window(draw)
    attrs |= some(draw, ceil_mode=1, **{"count_include_pad": 1} if type == "AveragePool" else {})
    return Call(type, [[*numbers(draw, 2, 1, 2), *image]], {**attrs, "kernel_shape": kernel}, 22)


def channel_norm(draw, type):
    groups, members = numbers(draw, 2, 1, 2)
    x = [*numbers(draw, 1), groups * members, *shape(draw, 1, 2)]
    statistics = [[x[1]], np.linspace(0.5, 2, x[1], dtype="f")] if type == "BatchNormalization" else []
    attrs = some(draw, epsilon=0.25) | ({"num_groups": groups} if type == "GroupNormalization" else {})
    return Call(type, [x, [x[1]], [x[1]], *statistics], attrs, 21, fixed=(0, 1, 2) * (type == "GroupNormalization"))


def layer_norm(draw, type):
    x = shape(draw, least=1)
    axis = draw(st.integers(-len(x), len(x) - 1))
    bias = [pick(draw, None, x[axis:])] if type == "LayerNormalization" else []
    return Call(type, [x, x[axis:], *bias], {"axis": axis, **some(draw, epsilon=0.25)})


def attention(draw, type):
    batch, shared, group, cached = numbers(draw, 4, 1, 2)
    queries, keys, width = numbers(draw, 3)
    attrs, is_flat, has_cache = some(draw, scale=0.3, softcap=2.0, is_causal=1), *numbers(draw, 2, 0, 1)
    keys = queries if has_cache else keys
    sizes = [(shared * group, queries), (shared, keys), (shared, keys)]
    operands = [[batch, tokens, heads * width] if is_flat else [batch, heads, tokens, width] for heads, tokens in sizes]
    attrs |= {"q_num_heads": shared * group, "kv_num_heads": shared} if is_flat else {}
    mask = [pick(draw, batch, 1), 1, queries, keys + cached * has_cache]
    caches = [[batch, shared, cached, width]] * 2 * has_cache
    return Call(type, [*operands, pick(draw, None, mask, Mask(mask)), *caches], attrs, fixed=range(6))


def rotary(draw, type):
    (batch, heads, tokens), half = numbers(draw, 3), draw(st.integers(1, 2))
    width, attrs = 2 * half + pick(draw, 0, 2), some(draw, interleaved=1)
    attrs |= {"rotary_embedding_dim": 2 * half} if width > 2 * half else {}
    is_flat = draw(st.booleans())
    x = [batch, tokens, heads * width] if is_flat else [batch, heads, tokens, width]
    positions = pick(draw, None, np.int64(numbers(draw, batch * tokens, 0, 4)).reshape(batch, tokens))
    cache = [batch, tokens, half] if positions is None else [5, half]
    return Call(type, [x, cache, cache, positions], attrs | ({"num_heads": heads} if is_flat else {}), fixed=range(3))


_MAKERS = {
    unary: "Identity Neg Reciprocal Sqrt Exp Log Abs Relu Sigmoid Softplus Softsign Mish HardSwish LeakyRelu"
    " HardSigmoid Gelu Elu Selu ThresholdedRelu Shrink Tanh Erf Sin Cos IsNaN IsInf",
    broadcasting: "Add Sub Mul Div Sum Mean Max Min PRelu Equal Less LessOrEqual Greater GreaterOrEqual CastLike",
    power: "Pow",
    clip: "Clip",
    where: "Where",
    cast: "Cast",
    matmul: "MatMul",
    gemm: "Gemm",
    einsum: "Einsum",
    reduction: "ReduceSum ReduceMean ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp"
    " ReduceMax ReduceMin",
    softmax: "Softmax LogSoftmax",
    cumulative_sum: "CumSum",
    global_pool: "GlobalAveragePool GlobalMaxPool",
    conv: "Conv ConvTranspose",
    pool: "AveragePool MaxPool",
    channel_norm: "BatchNormalization InstanceNormalization GroupNormalization",
    layer_norm: "LayerNormalization RMSNormalization",
    attention: "Attention",
    rotary: "RotaryEmbedding",
}
CALLS = {type: st.composite(maker)(type) for maker, types in _MAKERS.items() for type in types.split()}
# These have many attributes that bear on one another.
INTRICATE = {"Conv", "ConvTranspose", "AveragePool", "MaxPool", "Einsum", "MatMul", "Gemm", "Attention"}
