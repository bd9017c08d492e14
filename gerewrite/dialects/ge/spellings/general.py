"""The portable operators in GE. A reader that raises on a malformed node has found no instance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.declarations import GeDeclarations
from gerewrite.dialects.ge.nodes import add, add_one, attr, ints, is_quantised, named_dtype, operand
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.dialects.ge.spellings import images
from gerewrite.dialects.table import Table, split_parts
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import is_float
from gerewrite.ir.internals import attrs_of, dialect_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value, detached_const
from gerewrite.ops import OPERATORS
from gerewrite.ops.abstract import Input, shape_of
from gerewrite.ops.portable import Inapplicable


def _native_traits(type: str) -> Trait:
    """GE has many operators that draw random numbers, most of them without a prototype here. Their names tell."""
    return Trait.RANDOM if type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")) else Trait.NONE


TABLE = Table(GeDeclarations(), native_traits=_native_traits)
images.register(TABLE)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
Operand = Value | None

# Operators that differ in their name at most. The first name is the one written.
_PLAIN = {
    **{name: name for name in (
        "Identity", "Abs", "Neg", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid", "Relu", "Exp", "Log", "Sin", "Cos",
        "Tan", "Atan", "Floor", "Ceil", "Round", "Sign", "Softplus", "Softsign", "HardSwish", "Mish", "Add", "Sub",
        "Mul", "Pow", "Equal", "Less", "Greater", "Range", "Tile",
    )},
    "Div": "Div RealDiv", "GreaterOrEqual": "GreaterEqual", "LessOrEqual": "LessEqual", "And": "LogicalAnd",
    "Or": "LogicalOr", "Not": "LogicalNot", "Where": "SelectV2", "Sum": "AddN AccumulateNV2",
    "Expand": "Expand BroadcastTo", "IsNaN": "IsNan", "BitwiseNot": "Invert", "Det": "MatrixDeterminant",
}  # fmt: skip
# Operators whose attributes correspond one to one: the native type, and its name for each.
_RENAMED = {
    "LeakyRelu": ("LeakyRelu", {"alpha": "negative_slope"}),
    "Gelu": ("GeluV2", {"approximate": "approximate"}),
    "Flatten": ("Flatten", {"axis": "axis"}),
    "GatherElements": ("GatherElements", {"axis": "dim"}),
    "CumSum": ("Cumsum", {"exclusive": "exclusive", "reverse": "reverse"}),
    "Einsum": ("Einsum", {"equation": "equation"}),
    "Trilu": ("Trilu", {"upper": "upper"}),
    "ScatterElements": ("ScatterElements", {"axis": "axis", "reduction": "reduction"}),
}


def _has_defaults(node: Node, *names: str) -> bool:
    """Whether the named attributes, or else all, have their defaults."""
    defaults = PROTOTYPES[node.type].defaults
    return all(attr(node, name) == defaults[name] for name in names or defaults if name in defaults and name != "N")


def _only_first_output(node: Node) -> bool:
    return not any(value.is_read for value in node.outputs[1:])


def _require(condition: object, what: str) -> None:
    if not condition:
        raise SpellingError(f"GE has no spelling of {what}")


def _plain(name: str, types: str) -> None:
    TABLE.reads(name, types)(lambda node: Call(inputs_of(node), {}) if _has_defaults(node) else None)
    TABLE.writes(name)(lambda b, *inputs: add_one(b, types.split()[0], *inputs))
    TABLE.aliases.update(dict.fromkeys(types.split(), OPERATORS[name]))


def _renamed(name: str, type: str, keys: dict[str, str]) -> None:
    @TABLE.reads(name, type)
    def read(node: Node) -> Call | None:
        attrs = {ours: attr(node, theirs) for ours, theirs in keys.items()}
        return Call(inputs_of(node), attrs) if OPERATORS[name].allows(attrs) else None

    TABLE.writes(name)(lambda b, *inputs, **attrs: add_one(b, type, *inputs, **{keys[k]: v for k, v in attrs.items()}))


def _extreme(name: str, type: str) -> None:
    @TABLE.writes(name)
    def write(b: GraphBuilder, *xs: Operand) -> Value:
        if len(xs) < 2:
            return add_one(b, "Identity" if xs else type, *xs)
        result = add_one(b, type, *xs[:2])
        for x in xs[2:]:
            result = add_one(b, type, result, x)
        return result

    TABLE.reads(name, type)(lambda node: Call(inputs_of(node), {}))
    TABLE.aliases[type] = OPERATORS[name]


for _name, _types in _PLAIN.items():
    _plain(_name, _types)
for _name, (_type, _keys) in _RENAMED.items():
    _renamed(_name, _type, _keys)
_extreme("Max", "Maximum")
_extreme("Min", "Minimum")

TABLE.reads("Const", "Const Constant")(lambda node: Call((), {"value": dialect_of(node.graph).tensor(node)}))
TABLE.writes("Const")(lambda b, *, value: b.const(value))
TABLE.reads("Data", "Data RefData AippData")(lambda node: Call((), attrs_of(node)))
TABLE.writes("Data")(lambda b, *, index: add_one(b, "Data", **{} if index is None else {"index": index}))

# Elementwise

TABLE.reads("Gelu", "Gelu")(lambda node: Call(inputs_of(node), {"approximate": "tanh"}))
TABLE.reads("Mul", "Square", indirect=True)(lambda node: Call([inputs_of(node)[0]] * 2, {}))
TABLE.reads("Clip", "ClipByValue ClipByValueV2")(lambda node: Call(inputs_of(node), {}))
TABLE.reads("Where", "MaskedFill", indirect=True)(lambda node: Call([inputs_of(node)[port] for port in (1, 2, 0)], {}))
TABLE.reads("Cast", "Cast")(lambda node: Call(inputs_of(node), {"to": named_dtype(attr(node, "dst_type"))}))
TABLE.writes("Cast")(lambda b, x, *, to: add_one(b, "Cast", x, dst_type=to))
TABLE.reads("Mod", "Mod")(lambda node: Call(inputs_of(node), {"fmod": 1}))
TABLE.writes("Mod")(lambda b, x, y, *, fmod: add_one(b, "Mod" if fmod else "FloorMod", x, y))
# Only a conversion writes these two.
TABLE.reads("HardSigmoid", "HardSigmoid")(
    lambda node: Call(inputs_of(node), {"alpha": attr(node, "alpha"), "beta": attr(node, "beta")})
)


@TABLE.reads("Elu", "Elu")
def _read_elu(node: Node) -> Call | None:
    is_plain = _has_defaults(node, "scale", "input_scale")
    return Call(inputs_of(node), {"alpha": attr(node, "alpha")}) if is_plain else None


@TABLE.reads("Mod", "FloorMod")
def _read_floor_mod(node: Node) -> Call | None:
    """ONNX has this remainder for integers only."""
    x = inputs_of(node)[0]
    return None if x is None or is_float(x.dtype) else Call(inputs_of(node), {"fmod": 0})


def _with_numbers(node: Node, *numbers: float) -> Call | None:
    x = inputs_of(node)[0]
    if x is None or x.dtype is None or (x.dtype.kind in "biu" and any(n != int(n) for n in numbers)):
        return None
    return Call([x, *(detached_const(node.graph, number, x.dtype) for number in numbers)], {})


TABLE.reads("Add", "Adds", indirect=True)(lambda node: _with_numbers(node, attr(node, "value")))
TABLE.reads("Mul", "Muls", indirect=True)(lambda node: _with_numbers(node, attr(node, "value")))
TABLE.reads("Clip", "Relu6", indirect=True)(lambda node: _with_numbers(node, 0, 6))


@TABLE.writes("Clip")
def _write_clip(b: GraphBuilder, x: Operand, low: Operand, high: Operand) -> Value:
    if x is None or (low is not None and high is not None):
        return add_one(b, "ClipByValue", x, low, high)
    if low is None and high is None:
        return add_one(b, "Identity", x)
    return add_one(b, "Maximum" if high is None else "Minimum", x, low or high)


@TABLE.reads("PRelu", "PRelu")
def _read_prelu(node: Node) -> Call | None:
    """A vector of slopes goes by channel in GE, and by the last axis in ONNX."""
    slope = inputs_of(node)[1]
    return (
        Call(inputs_of(node), {})
        if slope and slope.shape is not None and (slope.rank != 1 or slope.shape == (1,))
        else None
    )


@TABLE.writes("PRelu")
def _write_prelu(b: GraphBuilder, x: Operand, slope: Operand) -> Value:
    _require(slope is None or slope.rank not in (None, 1) or slope.shape == (1,), "PRelu with a vector of slopes")
    return add_one(b, "PRelu", x, slope)


# Matrix products

_MATMULS = "MatMul MatMulV2 MatMulV3"


def transposes(node: Node) -> tuple[bool, bool]:
    """Whether a product swaps the last two axes of each operand."""
    first, second = [key for key in PROTOTYPES[node.type].defaults if key.startswith(("adj_", "transpose_"))]
    return bool(attr(node, first)), bool(attr(node, second))


@TABLE.reads("MatMul", f"{_MATMULS} BatchMatMul BatchMatMulV2")
def _read_matmul(node: Node) -> Call | None:
    return None if any(transposes(node)) or is_quantised(node) else Call(inputs_of(node), {})


@TABLE.writes("MatMul")
def _write_matmul(b: GraphBuilder, x: Operand, y: Operand) -> Value:
    return add_one(b, "MatMulV2" if x and y and x.rank == y.rank == 2 else "BatchMatMulV2", x, y)


@TABLE.reads("Linear", _MATMULS)
def _read_linear(node: Node) -> Call | None:
    return _read_matmul(node) if operand(node, 2) else None


@TABLE.writes("Linear")
def _write_linear(b: GraphBuilder, x: Operand, w: Operand, bias: Operand) -> Value | Sequence[Value]:
    return _write_gemm(b, x, w, bias, alpha=1.0, beta=1.0, transA=0, transB=0)


@TABLE.reads("Gemm", _MATMULS, indirect=True)
def _read_matmul_as_gemm(node: Node) -> Call | None:
    flags = dict(zip(("transA", "transB"), map(int, transposes(node)), strict=True))
    return None if is_quantised(node) else Call(inputs_of(node), flags)


@TABLE.reads("Gemm", "GEMM")
def _read_gemm(node: Node) -> Call | None:
    alpha, beta = (float(value.const.item()) for value in inputs_of(node)[3:5])  # type: ignore[union-attr]
    flags = dict(zip(("transA", "transB"), map(int, transposes(node)), strict=True))
    return Call(inputs_of(node)[:3], {"alpha": alpha, "beta": beta, **flags})


@TABLE.writes("Gemm")
def _write_gemm(
    b: GraphBuilder, x: Operand, w: Operand, c: Operand, *, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    column_axis = 0 if transB else -1
    columns = w.shape[column_axis] if w and w.shape else None
    is_bias = c is not None and beta == 1 and c.rank == 1 and (c.shape != (1,) or columns == 1)
    if c is None or (is_bias and alpha == 1):
        y = add_one(b, "MatMulV2", x, w, c, transpose_x1=bool(transA), transpose_x2=bool(transB))
        return y if alpha == 1 else add_one(b, "Muls", y, value=alpha)
    _require(c.dtype is not None, "Gemm on operands of unknown dtype")
    scales = [b.const(scale, c.dtype) for scale in (alpha, beta)]
    return add_one(b, "GEMM", x, w, c, *scales, transpose_a=bool(transA), transpose_b=bool(transB))


# Normalisation


@TABLE.reads("LayerNormalization", "LayerNorm LayerNormV3")
def _read_layer_norm(node: Node) -> Call | None:
    attrs = {"axis": attr(node, "begin_norm_axis"), "epsilon": attr(node, "epsilon")}
    return Call(inputs_of(node), attrs) if _only_first_output(node) else None


@TABLE.reads("LayerNormalization", "LayerNormV4")
def _read_layer_norm_v4(node: Node) -> Call | None:
    attrs = {"axis": -len(ints(node, 1)), "epsilon": attr(node, "epsilon")}
    return Call([inputs_of(node)[0], operand(node, 2), operand(node, 3)], attrs) if _only_first_output(node) else None


@TABLE.writes("LayerNormalization")
def _write_layer_norm(
    b: GraphBuilder, x: Operand, scale: Operand, bias: Operand, *, axis: int, epsilon: float, stash_type: int
) -> Value:
    params = axis
    if x is not None and scale is not None:
        _require(
            scale.shape and x.shape and x.shape[-len(scale.shape) :] == scale.shape,
            "LayerNormalization with a scale that broadcasts",
        )
        _require(bias is None or bias.shape == scale.shape, "LayerNormalization with a bias that broadcasts")
        params = -(scale.rank or 0)
        bias = bias or add_one(b, "ZerosLike", scale)
    return add_one(b, "LayerNorm", x, scale, bias, begin_norm_axis=axis, begin_params_axis=params, epsilon=epsilon)


@TABLE.reads("RMSNormalization", "RmsNorm")
def _read_rms_norm(node: Node) -> Call | None:
    x, gamma = inputs_of(node)
    if x is None or gamma is None or not _only_first_output(node):
        return None
    if x.dtype is not None and gamma.dtype is not None and x.dtype != gamma.dtype:
        return None
    return Call(inputs_of(node), {"axis": spanned_axes(x, gamma)[0], "epsilon": attr(node, "epsilon")})


def spanned_axes(x: Input, gamma: Input) -> list[int]:
    """The last axes of `x`, which a norm's `gamma` spans. One that is broadcast along them leaves that in doubt."""
    sizes = shape_of(gamma)
    pairs = zip(reversed(sizes), reversed(x.shape or ()), strict=False)
    if not sizes or any(size == 1 and size != other for size, other in pairs):
        raise Inapplicable("its gamma does not span the last axes")
    return list(range(-len(sizes), 0))


@TABLE.writes("RMSNormalization")
def _write_rms_norm(
    b: GraphBuilder, x: Operand, scale: Operand, *, axis: int, epsilon: float, stash_type: int
) -> Value:
    _require(
        not (x and scale) or (x.shape and x.shape[axis:] == scale.shape),
        "RMSNormalization with a scale that broadcasts",
    )
    return add_one(b, "RmsNorm", x, scale, epsilon=epsilon)


def _softmax(name: str) -> None:
    @TABLE.reads(name, f"{name}V2")
    def read(node: Node) -> Call | None:
        (axis,), x = attr(node, "axes"), inputs_of(node)[0]
        # `need_fusion` marks the Softmax of ONNX's early opsets, which flattens from its axis on.
        flattens = attrs_of(node).get("need_fusion") and axis != -1 and not (x and x.rank == axis + 1)
        return Call(inputs_of(node), {"axis": axis}) if _has_defaults(node, "half_to_float") and not flattens else None

    TABLE.writes(name)(lambda b, x, *, axis: add_one(b, f"{name}V2", x, axes=[axis]))


_softmax("Softmax")
_softmax("LogSoftmax")

# Shapes and data movement


@TABLE.reads("Reshape", "Reshape")
def _read_reshape(node: Node) -> Call | None:
    return Call(inputs_of(node), {"allowzero": attrs_of(node).get("allowzero")}) if _has_defaults(node) else None


@TABLE.writes("Reshape")
def _write_reshape(b: GraphBuilder, x: Operand, shape: Operand, *, allowzero: int) -> Value:
    return add_one(b, "Reshape", x, shape, **{"allowzero": 1} if allowzero else {})


for _name in ("Shape", "Size"):
    TABLE.reads(_name, _name)(
        lambda node: Call(inputs_of(node), {}) if named_dtype(attr(node, "dtype")) == INT64 else None
    )
TABLE.writes("Size")(lambda b, x: add_one(b, "Size", x, dtype=INT64))


@TABLE.writes("Shape")
def _write_shape(b: GraphBuilder, x: Operand, *, start: int, end: int | None) -> Value:
    shape = add_one(b, "Shape", x, dtype=INT64)
    if start == 0 and end is None:
        return shape
    return add_one(b, "StridedSliceV2", shape, b.const([start]), b.const([2**31 - 1 if end is None else end]))


TABLE.reads("Squeeze", "Squeeze")(lambda node: Call(inputs_of(node), {"axes": attr(node, "axis") or None}))
TABLE.reads("Squeeze", "SqueezeV3")(
    lambda node: Call(inputs_of(node)[:1], {"axes": operand(node, 1) and (ints(node, 1) or None)})
)
TABLE.writes("Squeeze")(lambda b, x, *, axes: add_one(b, "Squeeze", x, axis=axes or []))
TABLE.reads("Unsqueeze", "Unsqueeze")(lambda node: Call(inputs_of(node), {"axes": attr(node, "axes")}))
TABLE.reads("Unsqueeze", "UnsqueezeV3 ExpandDims")(lambda node: Call(inputs_of(node)[:1], {"axes": ints(node, 1)}))
TABLE.writes("Unsqueeze")(lambda b, x, *, axes: add_one(b, "Unsqueeze", x, axes=axes))
TABLE.reads("Transpose", "Transpose TransposeD")(
    lambda node: Call(inputs_of(node)[:1], {"perm": ints(node, 1, "perm")})
)
TABLE.reads("Concat", "Concat")(lambda node: Call(inputs_of(node)[1:], {"axis": ints(node, 0)[0]}))
TABLE.reads("Concat", "ConcatV2")(lambda node: Call(inputs_of(node)[:-1], {"axis": ints(node, -1)[0]}))
TABLE.reads("Concat", "ConcatD ConcatV2D")(lambda node: Call(inputs_of(node), {"axis": attr(node, "concat_dim")}))
TABLE.writes("Concat")(lambda b, *xs, axis: add_one(b, "ConcatD", *xs, concat_dim=axis))
TABLE.reads("Tile", "TileD")(
    lambda node: Call([inputs_of(node)[0], detached_const(node.graph, attr(node, "multiples"), INT64)], {})
)
TABLE.reads("GatherND", "GatherNd")(lambda node: Call(inputs_of(node), {}))


@TABLE.reads("Range", "Range")
def _read_range(node: Node) -> Call | None:
    """GE's may mix dtypes, as TorchAir does with int32 and int64."""
    dtypes = {value.dtype for value in inputs_of(node) if value is not None and value.dtype is not None}
    return Call(inputs_of(node), {}) if len(dtypes) <= 1 else None


@TABLE.reads("Expand", "BroadcastTo")
def _read_broadcast_to(node: Node) -> Call | None:
    """TorchAir passes on PyTorch's -1, which keeps a size. Expand says that with a 1."""
    x, shape = inputs_of(node)
    if shape is None or -1 not in (shape.elements or ()):
        return Call(inputs_of(node), {})
    return Call([x, detached_const(node.graph, [1 if size == -1 else size for size in ints(node, 1)], INT64)], {})


@TABLE.reads("Trilu", "Triu Tril", indirect=True)
def _read_triangle(node: Node) -> Call | None:
    diagonal = detached_const(node.graph, attr(node, "diagonal"), INT64)
    return Call([inputs_of(node)[0], diagonal], {"upper": int(node.type == "Triu")})


@TABLE.writes("Transpose")
def _write_transpose(b: GraphBuilder, x: Operand, *, perm: Sequence[int] | None) -> Value:
    _require(perm is not None, "Transpose without a perm, on an input of unknown rank")
    return add_one(b, "Transpose", x, b.const(perm, INT64))


@TABLE.reads("Split", "Split SplitD")
def _read_split(node: Node) -> Call | None:
    x = inputs_of(node)[0 if node.type == "SplitD" else 1]
    return Call([x], {"axis": ints(node, 0, "split_dim")[0], "num_outputs": len(node.outputs)})


@TABLE.reads("Split", "SplitV SplitVD")
def _read_split_v(node: Node) -> Call | None:
    sizes, axis = ints(node, 1, "size_splits"), ints(node, 2, "split_dim")[0]
    x = inputs_of(node)[0]
    # One part may be -1, for all that the others leave.
    if sizes.count(-1) == 1 and x is not None and isinstance(total := shape_of(x)[axis], int):
        rest = total - sum(size for size in sizes if size != -1)
        sizes = [rest if size == -1 else size for size in sizes]
    return Call([x], {"axis": axis, "split": sizes}) if min(sizes) >= 0 else None


@TABLE.writes("Split")
def _write_split(
    b: GraphBuilder, x: Operand, *, split: Sequence[int] | None, axis: int, num_outputs: int | None
) -> Sequence[Value]:
    count, split = split_parts(b, x, split, axis, num_outputs)
    if split is None:
        return add(b, "Split", [b.const(axis, INT32), x], num_split=count).outputs
    return add(b, "SplitV", [x, b.const(split, INT64), b.const(axis, INT32)], num_split=count).outputs


@TABLE.reads("Gather", "Gather GatherV2 GatherV2D")
def _read_gather(node: Node) -> Call | None:
    axis = 0 if node.type == "Gather" else ints(node, 2, "axis")[0]
    return Call(inputs_of(node)[:2], {"axis": axis}) if _has_defaults(node, "batch_dims", "is_preprocessed") else None


@TABLE.writes("Gather")
def _write_gather(b: GraphBuilder, x: Operand, indices: Operand, *, axis: int) -> Value:
    return add_one(b, "GatherV2", x, indices, b.const([axis], INT64), negative_index_support=True)


@TABLE.writes("GatherND")
def _write_gather_nd(b: GraphBuilder, x: Operand, indices: Operand, *, batch_dims: int) -> Value:
    _require(not batch_dims, "GatherND with batch_dims")
    return add_one(b, "GatherNd", x, indices, negative_index_support=True)


TABLE.reads("ScatterND", "TensorScatterUpdate")(
    lambda node: Call(inputs_of(node), {}) if inputs_of(node)[1].dtype == INT64 else None  # type: ignore[union-attr]
)
# The operators that scatter into their first input, by ONNX's name for the reduction.
SCATTERS_IN_PLACE = {"none": "ScatterNdUpdate", "add": "ScatterNdAdd", "max": "ScatterNdMax", "min": "ScatterNdMin"}


@TABLE.writes("ScatterND")
def _write_scatter_nd(b: GraphBuilder, *inputs: Operand, reduction: str) -> Value:
    if reduction == "none":
        return add_one(b, "TensorScatterUpdate", *inputs)
    return scatter_into_copy(b, inputs, reduction)


def scatter_into_copy(b: GraphBuilder, inputs: Sequence[Operand], reduction: str) -> Value:
    """ScatterND, as GE's importer writes it."""
    _require(reduction in SCATTERS_IN_PLACE, f"ScatterND with the reduction {reduction}")
    return add_one(b, SCATTERS_IN_PLACE[reduction], add_one(b, "TensorMove", inputs[0]), *inputs[1:])


@TABLE.reads("NonZero", "NonZero")
def _read_non_zero(node: Node) -> Call | None:
    is_wide = named_dtype(attrs_of(node).get("dtype", INT64)) == INT64
    return Call(inputs_of(node), {}) if is_wide and attr(node, "transpose") else None


TABLE.writes("NonZero")(lambda b, x: add_one(b, "NonZero", x, transpose=True, dtype=INT64))
TABLE.writes("Slice")(lambda b, *inputs: add_one(b, "StridedSliceV2", *inputs))


@TABLE.reads("Slice", "StridedSliceV2")
def _read_strided_slice_v2(node: Node) -> Call | None:
    """For one axis TorchAir writes scalars, where Slice takes vectors."""
    x, *bounds = inputs_of(node)
    vectors = [
        detached_const(node.graph, value.const.reshape(1)) if value and value.rank == 0 else value  # type: ignore[union-attr]
        for value in bounds
    ]
    return Call([x, *vectors], {}) if _has_defaults(node) else None


@TABLE.reads("Slice", "StridedSlice")
def _read_strided_slice(node: Node) -> Call | None:
    x, begin, end, strides = inputs_of(node)[:4]
    return Call([x, begin, end, None, strides], {}) if _has_defaults(node) else None


@TABLE.reads("ConstantOfShape", "Fill")
def _read_fill(node: Node) -> Call | None:
    sizes = inputs_of(node)[0]
    if sizes is not None and (sizes.dtype == INT32 or sizes.rank == 0):
        return None
    return Call(inputs_of(node)[:1], {"value": Tensor.of(inputs_of(node)[1].const.reshape(1))})  # type: ignore[union-attr]


@TABLE.writes("ConstantOfShape")
def _write_fill(b: GraphBuilder, shape: Operand, *, value: object) -> Value:
    return add_one(b, "Fill", shape, b.const(np.reshape(Tensor.of(value).array(), ())))  # type: ignore[arg-type]


@TABLE.reads("Pad", "Pad PadV3")
def _read_pad(node: Node) -> Call | None:
    x, pads = inputs_of(node)[:2]
    if node.type == "Pad" or attr(node, "paddings_contiguous"):
        pairs = ints(node, 1)
        pads = detached_const(node.graph, pairs[::2] + pairs[1::2], INT64)
    mode = str(attrs_of(node).get("mode", "constant")).lower()
    return (
        Call([x, pads, operand(node, 2)], {"mode": mode}) if mode in ("constant", "reflect", "edge", "wrap") else None
    )


@TABLE.writes("Pad")
def _write_pad(b: GraphBuilder, *inputs: Operand, mode: str) -> Value:
    return add_one(b, "PadV3", *inputs, mode=mode, paddings_contiguous=False)


@TABLE.reads("OneHot", "OneHot")
def _read_one_hot(node: Node) -> Call | None:
    on, off = (value.const.reshape(()) for value in inputs_of(node)[2:4])  # type: ignore[union-attr]
    return Call([*inputs_of(node)[:2], detached_const(node.graph, np.stack([off, on]))], {"axis": attr(node, "axis")})


@TABLE.writes("OneHot")
def _write_one_hot(b: GraphBuilder, indices: Operand, depth: Operand, values: Operand, *, axis: int) -> Value:
    pair: Any = values and values.const
    _require(pair is not None, "OneHot with values that are not constant")
    return add_one(b, "OneHot", indices, depth, b.const(pair[1]), b.const(pair[0]), axis=axis)


# Reductions


def _reduction(name: str) -> None:
    @TABLE.reads(name, f"{name} {name}D" if f"{name}D" in PROTOTYPES else name)
    def read(node: Node) -> Call | None:
        axes = ints(node, 1, "axes")
        noop = not axes and node.type != "ReduceSumD" and attr(node, "noop_with_empty_axes")
        attrs = {"axes": axes if axes or noop else None, "noop_with_empty_axes": int(noop)}
        return Call(inputs_of(node)[:1], {**attrs, "keepdims": int(attr(node, "keep_dims"))})

    @TABLE.writes(name)
    def write(
        b: GraphBuilder, x: Operand, *, axes: Sequence[int] | None, keepdims: int, noop_with_empty_axes: int
    ) -> Value:
        flags = {"keep_dims": bool(keepdims), "noop_with_empty_axes": bool(axes or noop_with_empty_axes)}
        return add_one(b, name, x, b.const(axes or [], INT64), **flags)


for _name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
    _reduction(_name)


@TABLE.writes("ReduceL2")
def _write_l2(b: GraphBuilder, x: Operand, **attrs: Any) -> Value:
    total: Any = TABLE.writers[OPERATORS["ReduceSum"]](b, add_one(b, "Square", x), **attrs)
    return add_one(b, "Sqrt", total)


@TABLE.reads("ArgMax", "ArgMaxV2")
def _read_arg_max(node: Node) -> Call | None:
    attrs = {"axis": ints(node, 1)[0], "keepdims": 0}
    return Call(inputs_of(node)[:1], attrs) if named_dtype(attrs_of(node).get("dtype", INT64)) == INT64 else None


@TABLE.writes("ArgMax")
def _write_arg_max(b: GraphBuilder, x: Operand, *, axis: int, keepdims: int, select_last_index: int) -> Value:
    _require(not select_last_index, "ArgMax with select_last_index")
    y = add_one(b, "ArgMaxV2", x, b.const(axis, INT32), dtype=INT64)
    return add_one(b, "ExpandDims", y, b.const(axis, INT32)) if keepdims else y


@TABLE.writes("TopK")
def _write_top_k(b: GraphBuilder, x: Operand, k: Operand, *, axis: int, largest: int, sorted: int) -> Sequence[Value]:
    count = None if k is None else k.const
    k = k if count is None else b.const(count.reshape(()), INT32)
    values, indices = add(b, "TopKV2", [x, k], dim=axis, largest=bool(largest), sorted=bool(sorted)).outputs
    return values, add_one(b, "Cast", indices, dst_type=INT64)
