"""What atc's ONNX importer refuses, and what it takes but reads as something else.

All of this goes by the published source of its plugins. Nothing has run on CANN, and a plugin may have further limits.
`check --target ascend` lists these objections, and a translation to GE warns of the nodes that are misread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gerewrite.ir.internals import attrs_of, dialect_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call
from gerewrite.rewrite.target import Objection

# The standard's operators that have a plugin. Each has it at all of these opsets that define the operator.
OPSETS = range(8, 19)
_STANDARD = """
    Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Clip CumSum Det Div Einsum Equal Erf Exp Floor
    Gemm Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Log MatMul Max Mean Min Mod Mul Neg Not Or Pow Reciprocal
    Round Sign Sqrt Sub Sum Where Xor Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh
    Celu Elu Hardmax HardSigmoid HardSwish LeakyRelu LogSoftmax Mish PRelu Relu Selu Shrink Sigmoid Softmax Softplus
    Softsign ThresholdedRelu SoftmaxCrossEntropyLoss Dropout GRU LSTM TfIdfVectorizer
    BatchNormalization InstanceNormalization LayerNormalization LpNormalization LRN MeanVarianceNormalization
    AveragePool Col2Im Conv ConvTranspose GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample LpPool MaxPool
    MaxRoiPool MaxUnpool NonMaxSuppression Resize RoiAlign Upsample
    ArgMax ArgMin NonZero TopK Unique ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare
    Cast CastLike Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity OneHot Pad Reshape
    ReverseSequence Scatter ScatterElements ScatterND Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Trilu
    Unsqueeze Constant ConstantOfShape EyeLike Range If
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SplitToSequence
"""
_OPSETS_BY_TYPE = {
    **dict.fromkeys(_STANDARD.split(), OPSETS),
    **dict.fromkeys(("ReduceL1", "ReduceL2"), range(8, 18)),
    # It had a plugin before the standard had the operator.
    "AffineGrid": range(8, 17),
}
# Before the Ascend 950, a MaxPool with more cells or a longer stride goes to the AI CPU.
_MAX_CELLS, _MAX_STRIDE = 255, 63

Attrs = Mapping[str, Any]
# Takes a node of its types, and the attributes that the node states.
Limit = Callable[[Node, Attrs], Iterator[Objection]]
_LIMITS: dict[str, list[Limit]] = {}


def importer_objections(node: Node) -> list[Objection]:
    """What atc's importer, by its published source, has against a node of an ONNX model. The gravest comes first."""
    # Importing ONNX takes long, and a run on a GE graph may not need it.
    from gerewrite.dialects.onnx import ascend_opsets, ascend_types
    from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of

    dialect = onnx_dialect_of(node.graph)
    opset = dialect.version_of(node.domain) or 1
    found = []
    if dialect.is_ascend_type(node):
        if ascend_opsets.why_refused(node.type, node.domain, opset):
            found.append(_refused(f"has no plugin for it at opset {opset}"))
        if ignored := ascend_types.ignored_attributes(node):
            found.append(_misread(ignored))
        if missing := ascend_types.missing_attributes(node):
            found.append(_advice(f"needs the attributes {' and '.join(missing)}"))
    elif node.domain or node.type not in _OPSETS_BY_TYPE:
        found.append(_refused(f"has no plugin for {f'{node.domain}::' if node.domain else ''}{node.type}"))
    else:
        if opset not in (opsets := _OPSETS_BY_TYPE[node.type]) and node.type != "Constant":
            found.append(_refused(f"has a plugin for it only at opsets {opsets[0]} to {opsets[-1]}"))
        if not dialect.table.declarations.is_malformed(node):
            found += [each for limit in _LIMITS.get(node.type, ()) for each in limit(node, attrs_of(node))]
    return sorted(found, key=lambda each: ("misread", "refused", "advice").index(each.kind))


def _refused(what: str) -> Objection:
    return Objection(f"atc's importer {what}")


def _misread(what: str) -> Objection:
    return Objection(f"atc's importer {what}", "misread")


def _advice(what: str) -> Objection:
    return Objection(f"atc's importer {what}", "advice")


def _limit(types: str) -> Callable[[Limit], Limit]:
    def register(limit: Limit) -> Limit:
        for type in types.split():
            _LIMITS.setdefault(type, []).append(limit)
        return limit

    return register


def _others(attrs: Attrs, defaults: Attrs) -> list[str]:
    """Those of these attributes that a node has with another value, as they are written."""
    return [f"{name}={attrs[name]}" for name, default in defaults.items() if attrs.get(name, default) != default]


def _fails_without(type: str, *names: str) -> None:
    @_limit(type)
    def limit(node: Node, attrs: Attrs) -> Iterator[Objection]:
        if attrs.keys().isdisjoint(names):
            yield _refused(f"fails unless it has the attribute {' or '.join(names)}")


def _fails_unless(types: str, **defaults: object) -> None:
    _limit(types)(lambda node, attrs: (_refused(f"fails with {each}") for each in _others(attrs, defaults)))


def _ignores(types: str, **defaults: object) -> None:
    _limit(types)(lambda node, attrs: (_misread(f"ignores {each}") for each in _others(attrs, defaults)))


_fails_without("Constant", "value")
_fails_without("Conv", "kernel_shape", "pads", "strides", "dilations")
_fails_without("ConvTranspose", "kernel_shape")
_fails_without("Transpose", "perm")
_fails_unless("ArgMax ArgMin", select_last_index=0)
_fails_unless("GatherND", batch_dims=0)
_fails_unless("MaxPool", storage_order=0)
_ignores("GRU", linear_before_reset=0)
_ignores("GRU LSTM", layout=0, clip=None, input_forget=0)
_ignores("LpPool", ceil_mode=0)
_ignores("RoiAlign", mode="avg")
_ignores("Unique", axis=None)
_ignores("Resize", antialias=0, axes=None, keep_aspect_ratio_policy="stretch")


@_limit("Shape")
def _whole_shapes(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if _others(attrs, {"start": 0, "end": None}):
        yield _misread("ignores start and end, and gives the whole shape")


@_limit("GRU LSTM")
def _usual_activations(node: Node, attrs: Attrs) -> Iterator[Objection]:
    usual = ["sigmoid", "tanh", "tanh"] if node.type == "LSTM" else ["sigmoid", "tanh"]
    if [str(name).lower() for name in attrs.get("activations", usual)] not in (usual, usual * 2):
        yield _misread(f"ignores activations={list(attrs['activations'])}")


@_limit("Clip DepthToSpace LRN ScatterND Upsample")
def _odd_settings(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if node.type == "Clip" and (node.graph.opset or 0) >= 11 and not any(inputs_of(node)[1:]):
        yield _refused("fails with neither bound")
    if attrs.get("blocksize", 2) < 2:
        yield _refused("fails with a blocksize below 2")
    if attrs.get("size", 1) % 2 == 0:
        yield _refused("needs an odd size")
    if attrs.get("reduction") == "mul":
        yield _refused("fails with reduction=mul")
    if node.type == "Upsample" and attrs.get("mode", "nearest") not in ("nearest", "linear"):
        yield _refused("takes only the modes nearest and linear")


@_limit("RandomNormalLike RandomUniformLike")
def _plain_floats(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if (dtype := node.outputs[0].dtype) is not None and dtype.name not in ("float16", "float32", "float64"):
        yield _refused(f"draws no {dtype.name}")


@_limit("Conv")
def _volumes(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if node.outputs[0].rank == 5 and str(attrs.get("auto_pad")).startswith("SAME"):
        yield _refused(f"fails with auto_pad={attrs['auto_pad']} in three dimensions")


@_limit("AveragePool MaxPool LpPool")
def _pool_windows(node: Node, attrs: Attrs) -> Iterator[Objection]:
    axes = len(attrs["kernel_shape"])
    if axes > 3:
        yield _refused("pools over at most three axes")
    if node.type != "LpPool" and attrs.get("auto_pad") == "SAME_LOWER":
        yield _misread("reads SAME_LOWER as SAME_UPPER")
    if set(attrs.get("dilations", ())) - {1} and (node.type != "MaxPool" or axes < 3):
        yield _misread("ignores dilations")


@_limit("MaxPool")
def _max_pools(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if any(value.name for value in node.outputs[1:]):
        yield _refused("fails with an output of indices")
    if math.prod(attrs["kernel_shape"]) <= _MAX_CELLS and max(attrs.get("strides") or [1]) <= _MAX_STRIDE:
        return
    sends = f"sends a window of over {_MAX_CELLS} cells or a stride over {_MAX_STRIDE} to the AI CPU before Ascend 950"
    if attrs.get("ceil_mode") or str(attrs.get("auto_pad")).startswith("SAME"):
        yield _misread(f"{sends}, and then ignores ceil_mode and auto_pad")
    else:
        yield _advice(f"{sends}, and pads it with -65504; see --pass split_large_pools")


@_limit("GlobalMaxPool")
def _global_pools(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if (node.outputs[0].rank or 0) > 4:
        yield _misread("reduces only two of the spatial axes")


@_limit("Gemm")
def _scaled_products(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if attrs.get("alpha", 1) != 1 and not any(inputs_of(node)[2:]):
        yield _misread("ignores alpha where there is no C")


@_limit("Mod")
def _remainders(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if not attrs.get("fmod") and np.dtype(node.outputs[0].dtype).kind != "u":
        yield _misread("ignores fmod=0, and gives a remainder the sign of the dividend and not of the divisor")


@_limit("Pad")
def _padded_axes(node: Node, attrs: Attrs) -> Iterator[Objection]:
    if any(inputs_of(node)[3:]):
        yield _refused("has no port for axes")


@_limit("LogSoftmax")
def _early_log_softmax(node: Node, attrs: Attrs) -> Iterator[Objection]:
    rank = node.outputs[0].rank
    if (node.graph.opset or 0) < 13 and attrs.get("axis", 1) not in (-1, rank and rank - 1):
        yield _misread("takes one axis, by default the last, where before opset 13 all from `axis` on count as one")


@_limit("Split")
def _even_splits(node: Node, attrs: Attrs) -> Iterator[Objection]:
    x, axis = inputs_of(node)[0], attrs.get("axis", 0)
    sizes = x.shape[axis:][:1] if x and x.shape else ()
    if attrs.get("num_outputs", 1) > 1 and not (sizes and sizes[0] % attrs["num_outputs"] == 0):
        yield _refused("fails with num_outputs unless that divides the axis")


@_limit("Resize")
def _resizes(node: Node, attrs: Attrs) -> Iterator[Objection]:
    from gerewrite.dialects.ge.spellings.images import nearest_flags

    if attrs.get("mode", "nearest") != "nearest":
        defaults = {"exclude_outside": 0, "extrapolation_value": 0.0}
        defaults |= {"cubic_coeff_a": -0.75} if attrs["mode"] == "cubic" else {}
        yield from (_misread(f"ignores {each}") for each in _others(attrs, defaults))
    elif (node.graph.opset or 0) >= 11:
        _, call = dialect_of(node.graph).recognize(node) or (None, Call((), attrs))
        if not call.inputs or not nearest_flags(call.inputs, {**call.attrs, "axes": None}):
            modes = (
                f"nearest_mode={call.attrs.get('nearest_mode')} with {call.attrs.get('coordinate_transformation_mode')}"
            )
            yield _misread(
                f"ignores nearest_mode and resizes only the height and width; for {modes} it may pick other pixels"
            )


@_limit("ReduceSum")
def _listed_axes(node: Node, attrs: Attrs) -> Iterator[Objection]:
    has_axes = attrs.get("axes") or any(value and value.shape != (0,) for value in inputs_of(node)[1:])
    if not has_axes and not attrs.get("noop_with_empty_axes"):
        yield _advice("hands on empty axes, which GE's ReduceSum advises against")


@_limit("ArgMin")
def _narrow_indices(node: Node, attrs: Attrs) -> Iterator[Objection]:
    yield _advice("gives its result as int32 before Ascend 950")
