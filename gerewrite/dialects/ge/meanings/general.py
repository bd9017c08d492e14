"""The meanings of GE's basic operators, and the types that can be told without one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from gerewrite.dialects.ge.meanings.registry import means, swap_last_axes
from gerewrite.dialects.ge.nodes import attr, ints, is_quantised, layout, named_dtype
from gerewrite.dialects.ge.spellings.general import INT32, INT64, transposes
from gerewrite.ir.desc import UNKNOWN, Facts, is_float
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of
from gerewrite.ir.node import Node
from gerewrite.ops import OPERATORS, op
from gerewrite.ops.abstract import Input, dtype_of, rank_of
from gerewrite.ops.algebra import UNBOUNDED, axis_of
from gerewrite.ops.portable import Inapplicable, Mismatch

# Operators whose first output has the type of their first input, whatever they compute.
_SAME_TYPE = frozenset(
    "Assign AssignAdd BNInference BatchNorm BiasAdd Exp FastGelu Log LogSoftmaxV2 MatrixInverse PRelu "
    "Relu6 Rsqrt ScatterUpdate SoftmaxV2 Swish TensorMove ZerosLike Adds Muls "
    "HcomAllReduce InstanceNorm Scatter ScatterNdAdd ScatterNdMax ScatterNdMin ScatterNdUpdate".split()
)


def infer_in_any_format(node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
    """What can be told without knowing what the axes mean."""
    if node.subgraphs:
        return _returned(node)
    first = next(iter(inputs), None) or UNKNOWN
    recognized = dialect_of(node.graph).recognize(node)
    if recognized and recognized[0].elementwise and len({facts.format for facts in inputs if facts}) == 1:
        try:
            return dialect_of(node.graph).infer_recognized(node, inputs) or ()
        except Mismatch:
            return ()
    if node.type == "FileConstant":
        dtype, shape = (attrs_of(node).get(key) for key in ("dtype", "shape"))
        return [Facts(dtype, tuple(shape))] if isinstance(dtype, np.dtype) and isinstance(shape, list) else ()
    changes_dtype = attrs_of(node).get("half_to_float")
    return [Facts(first.dtype, first.shape)] if node.type in _SAME_TYPE and not changes_dtype else ()


def _returned(node: Node) -> list[Facts]:
    """What all the branches of an If, a Case or a call agree on."""
    if node.type not in ("If", "Case", "PartitionedCall"):
        return []
    branches = [[facts_of(value) for value in subgraph.outputs] for subgraph in node.subgraphs]
    return [
        Facts(first.dtype, first.shape if all(other.shape == first.shape for other in others) else None)
        for first, *others in zip(*branches, strict=False)
    ]


means("TensorMove StopGradient End")(lambda node, x: op.Identity(x))
means("IdentityN")(lambda node, *xs: tuple(map(op.Identity, xs)))
means("Rsqrt")(lambda node, x: op.Reciprocal(op.Sqrt(x)))
means("FastGelu")(lambda node, x: x * op.Sigmoid(x * 1.702))
means("Swish")(lambda node, x: x * op.Sigmoid(x * attr(node, "scale")))
means("ZerosLike")(lambda node, x: op.ConstantOfShape(op.Shape(x), value=np.zeros(1, dtype_of(x))))
means("Pack")(
    lambda node, *xs: op.Concat(*(op.Unsqueeze(x, axes=[attr(node, "axis")]) for x in xs), axis=attr(node, "axis"))
)


@means("FileConstant")
def _file_constant(node: Node) -> object:
    span = dialect_of(node.graph).outside[node]  # type: ignore[attr-defined]
    return op.Const(value=np.frombuffer(span.read(), attr(node, "dtype")).reshape(attr(node, "shape")))


@means("SoftmaxV2 LogSoftmaxV2")
def _softmax(node: Node, x: Input) -> object:
    """`need_fusion` marks the Softmax of ONNX's early opsets, which flattens from its axis on."""
    if len(attr(node, "axes")) != 1:
        raise Inapplicable("it is not over one axis")
    (axis,), function = attr(node, "axes"), OPERATORS[node.type.removesuffix("V2")]
    if attrs_of(node).get("half_to_float"):
        raise Inapplicable("it changes the dtype")
    flattens = attrs_of(node).get("need_fusion") and axis != -1 and axis + 1 != rank_of(x)
    return op.Reshape(function(op.Flatten(x, axis=axis), axis=-1), op.Shape(x)) if flattens else function(x, axis=axis)


@means("FloorDiv")
def _floor_div(node: Node, x: Input, y: Input) -> object:
    if dtype_of(x).kind not in "iu":
        return op.Floor(x / y)
    return op.Cast(op.Floor(op.Cast(x, to=np.float64) / op.Cast(y, to=np.float64)), to=x.dtype)


@means("FloorMod")
def _floor_mod(node: Node, x: Input, y: Input) -> object:
    if not is_float(dtype_of(x)):
        return op.Mod(x, y)
    remainder = op.Mod(x, y, fmod=1)
    return op.Where(op.Less(op.Sign(remainder) * op.Sign(y), 0), remainder + y, remainder)


@means("NonZero")
def _non_zero(node: Node, x: Input) -> object:
    indices = op.NonZero(x) if attr(node, "transpose") else op.Transpose(op.NonZero(x), perm=[1, 0])
    return op.Cast(indices, to=named_dtype(attrs_of(node).get("dtype", INT64)))


@means("PlaceHolder")
def _placeholder(node: Node, x: Input | None = None) -> object:
    """It is where a tensor enters a part of a graph. In a dump of that part alone, nothing feeds it."""
    if x is None:
        raise Inapplicable("its value comes from another part of the graph")
    return op.Identity(x)


@means("Eltwise")
def _eltwise(node: Node, *xs: Input) -> object:
    mode, factors = attr(node, "mode"), attrs_of(node).get("coeff")
    combine = {0: op.Mul, 1: op.Add, 2: op.Max}.get(mode)
    if combine is None or not xs or (factors and (combine is not op.Add or len(factors) != len(xs))):
        raise Inapplicable(f"its mode is {mode}, with the coefficients {factors}")
    terms = [x * factor for x, factor in zip(xs, factors, strict=True)] if factors else xs
    return functools.reduce(combine, terms) if len(terms) > 1 else op.Identity(terms[0])


@means("Select")
def _select(node: Node, condition: Input, x: Input, y: Input) -> object:
    if rank_of(condition) not in (0, rank_of(x)):
        raise Inapplicable("the condition picks rows")
    return op.Where(condition, x, y)


@means("BiasAdd")
def _bias_add(node: Node, x: Input, bias: Input) -> object:
    trailing = rank_of(x) - 2 if layout(node).startswith("NC") else 0
    return x + (op.Unsqueeze(bias, axes=list(range(1, trailing + 1))) if trailing > 0 else bias)


@means("Shape Size")
def _measure(node: Node, x: Input) -> object:
    return op.Cast(OPERATORS[node.type](x), to=named_dtype(attr(node, "dtype")))


@means("MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2")
def _product(node: Node, x: Input, w: Input, bias: Input | None = None, offset: Input | None = None) -> object:
    if is_quantised(node):
        raise Inapplicable("it is quantised")
    if node.type.startswith("MatMul"):
        first, second = transposes(node)
        return op.Gemm(x, w, bias, transA=int(first), transB=int(second))
    x, w = (swap_last_axes(side) if swapped else side for side, swapped in zip((x, w), transposes(node), strict=True))
    return x @ w if bias is None else x @ w + bias


@means("LayerNorm LayerNormV3")
def _layer_norm(node: Node, x: Input, scale: Input, bias: Input) -> object:
    axes = list(range(axis_of(attr(node, "begin_norm_axis"), rank_of(x)), rank_of(x)))
    mean = op.ReduceMean(x, axes=axes)
    centred = x - mean
    variance = op.ReduceMean(centred * centred, axes=axes)
    y = op.LayerNormalization(x, scale, bias, axis=axes[0], epsilon=attr(node, "epsilon"))
    return (y, mean, variance if node.type == "LayerNorm" else op.Reciprocal(op.Sqrt(variance + attr(node, "epsilon"))))


@means("FlattenV2")
def _flatten(node: Node, x: Input) -> object:
    first, last = (axis_of(attr(node, key), rank_of(x)) for key in ("axis", "end_axis"))
    return op.Reshape(x, op.Concat(op.Shape(x, end=first), np.array([-1]), op.Shape(x, start=last + 1), axis=0))


@means("Unpack")
def _unpack(node: Node, x: Input) -> object:
    axis, parts = attr(node, "axis"), op.Split(x, split=[1] * len(node.outputs), axis=attr(node, "axis"))
    return tuple(op.Squeeze(part, axes=[axis]) for part in (parts if isinstance(parts, tuple) else [parts]))


@means("Slice SliceD")
def _slice(node: Node, x: Input, *bounds: Input) -> object:
    offsets, sizes = ints(node, 1, "offsets"), ints(node, 2, "size")
    if len(offsets) != len(sizes):
        raise Mismatch("offsets and size differ in length")
    return op.Slice(
        x, offsets, [UNBOUNDED if size < 0 else start + size for start, size in zip(offsets, sizes, strict=True)]
    )


@means("StridedSlice StridedSliceD")
def _strided_slice(node: Node, x: Input, *bounds: Input) -> object:
    if attr(node, "ellipsis_mask") or attr(node, "new_axis_mask"):
        raise Inapplicable("it adds axes")
    begin, end, strides = (ints(node, port, name) for port, name in enumerate(("begin", "end", "strides"), 1))
    if not len(begin) == len(end) == len(strides):
        raise Mismatch("begin, end and strides differ in length")
    dropped = [axis for axis in range(len(begin)) if attr(node, "shrink_axis_mask") >> axis & 1]
    for axis, stride in enumerate(strides):
        if axis in dropped:
            end[axis], strides[axis] = begin[axis] + 1 or UNBOUNDED, 1
            continue
        if attr(node, "begin_mask") >> axis & 1:
            begin[axis] = 0 if stride > 0 else -1
        if attr(node, "end_mask") >> axis & 1:
            end[axis] = UNBOUNDED if stride > 0 else -UNBOUNDED
    y = op.Slice(x, begin, end, list(range(len(begin))), strides)
    return op.Squeeze(y, axes=dropped) if dropped else y


@means("TopK TopKV2")
def _top_k(node: Node, x: Input, k: Input) -> object:
    flags = {"axis": attr(node, "dim"), "largest": int(attr(node, "largest")), "sorted": int(attr(node, "sorted"))}
    values, indices = op.TopK(x, op.Reshape(op.Cast(k, to=np.int64), [1]), **flags)
    return values, op.Cast(indices, to=named_dtype(attrs_of(node).get("indices_dtype", INT32)))


@means("ArgMaxV2 ArgMaxD")
def _arg_max(node: Node, x: Input, *axis: Input) -> object:
    axes, stored = ints(node, 1, "dimension"), attrs_of(node)
    if len(axes) != 1:
        raise Mismatch(f"dimension {axes} is not one axis")
    dtype = named_dtype(stored.get("dtype", stored.get("output_type", INT64)))
    return op.Cast(op.ArgMax(x, axis=axes[0], keepdims=0), to=dtype)
