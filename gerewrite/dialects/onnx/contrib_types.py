"""The declarations of onnxruntime's own operators, which ONNX has no schema for.

Each function takes a node's attributes and its `_Inputs`, and gives the facts of its first outputs.

Only what a test compares with onnxruntime is stated. Nothing here calls a node wrong: one that does not fit has no
types, and so has one with an attribute that is not listed, since a later release may give that any meaning.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gerewrite.dialects.onnx.ambiguities import is_window_ambiguous
from gerewrite.dialects.onnx.natives import Attrs, shape_like
from gerewrite.ir.desc import UNKNOWN, Facts
from gerewrite.ir.dims import Dim, Shape, unknown_dim
from gerewrite.ir.internals import attrs_of
from gerewrite.ir.node import Node
from gerewrite.ops import costs
from gerewrite.ops.algebra import axis_of, broadcast, demand, unknown_shape
from gerewrite.ops.behavior import CachePorts
from gerewrite.ops.calls import MALFORMED
from gerewrite.ops.declaration import MICROSOFT, ONNX, Function, Native, declare
from gerewrite.ops.portable import Mismatch

_FLOAT32 = np.dtype(np.float32)
_INT32 = np.dtype(np.int32)
_WINDOW = "auto_pad dilations kernel_shape pads strides"


class _Inputs(NamedTuple):
    """The facts at a node's ports."""

    facts: Sequence[Facts | None]

    def at(self, port: int) -> Facts:
        """Nothing is known of an operand that is left out."""
        return (self.facts[port] if port < len(self.facts) else None) or UNKNOWN

    def has(self, port: int) -> bool:
        return port < len(self.facts) and self.facts[port] is not None

    def dims(self, port: int, rank: int) -> Shape:
        """The shape at a port that takes only one rank."""
        shape = self.at(port).shape
        if shape is not None and len(shape) != rank:
            raise Mismatch(f"input {port} is not of rank {rank}")
        return shape or unknown_shape(rank) or ()

    def size(self, port: int, axis: int) -> Dim | None:
        """The size of an axis at a port, if it has that axis."""
        shape = self.at(port).shape or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def expect(self, size: Dim | None, axis: int, *ports: int) -> None:
        """Note that these operands usually have that size on an axis, so that the checks draw inputs which fit."""
        for port in ports:
            if size is not None and (own := self.size(port, axis)) is not None:
                demand(size, own, is_enforced=False)


def infer(native: Native, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
    """The facts of the first outputs of a node whose operator is declared here."""
    attrs = {name: value for name, value in attrs_of(node).items() if not name.startswith("__")}
    if native.infer is None or native.attributes is None or not attrs.keys() <= native.attributes:
        return ()
    try:
        results: Sequence[Facts] = native.infer(attrs, _Inputs(inputs))
    except (Mismatch, *MALFORMED):
        return ()
    return results


def _microsoft(types: str, attributes: str = "", **known: Any) -> Callable[[Function], Function]:
    """Declare operators of the domain `com.microsoft`, with all the attributes that they may have."""
    return declare(types, native=MICROSOFT, attributes=attributes, **known)


def _count(value: object) -> int:
    if not isinstance(value, int) or value <= 0:
        raise Mismatch(f"{value!r} is not a count")
    return value


def _share(width: Dim, parts: int) -> Dim:
    """The size of one of a width's equal parts."""
    return width // parts if isinstance(width, int) and width % parts == 0 else unknown_dim()


def _with_width(x: Facts, width: Dim) -> Shape | None:
    return (*x.shape[:-1], width) if x.shape else None


# Activations and normalisations


@_microsoft("BiasGelu FastGelu Gelu")
@_microsoft("QLinearSigmoid", scale_port=3)
@_microsoft("QuickGelu", "alpha")
@_microsoft("QLinearLeakyRelu", "alpha", scale_port=3)
@_microsoft("QLinearSoftmax", "axis opset", scale_port=3)
def _same_type(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    return [Facts(inputs.at(0).dtype, inputs.at(0).shape)]


@_microsoft("RotaryEmbedding", "interleaved is_packed_batching num_heads rotary_embedding_dim scale")
def _rotary_embedding(attrs: Attrs, inputs: _Inputs) -> Sequence[Facts]:
    if len(inputs.at(1).shape or ()) == 2:
        inputs.expect(inputs.size(0, 0), 0, 1)
        inputs.expect(inputs.size(0, -2), 1, 1)
    inputs.expect(inputs.size(2, 0), 0, 3)
    return _same_type(attrs, inputs)


@_microsoft("DequantizeLinear", "axis")
@declare("LayerNormalization SimplifiedLayerNormalization", native=ONNX, attributes="axis epsilon stash_type")
def _dtype_of_scale(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """onnxruntime has the two norms in the standard's domain, at every opset."""
    return [Facts(inputs.at(1).dtype, inputs.at(0).shape)]


@_microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization", "epsilon")
def _skip_normalization(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """The fourth result is the sum that was normalised."""
    inputs.expect(inputs.size(0, -2), -2, 1)
    inputs.expect(inputs.size(0, -3), -3, 1)
    result = Facts(inputs.at(0).dtype, inputs.at(0).shape)
    return [result, UNKNOWN, UNKNOWN, result]


@_microsoft("EmbedLayerNormalization", "epsilon mask_index_type")
def _embed_normalization(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    batch, length = inputs.dims(0, rank=2)
    _, width = inputs.dims(2, rank=2)
    inputs.expect(batch, 0, 1, 7, 8)
    inputs.expect(length, 1, 1, 7, 8)
    result = Facts(inputs.at(2).dtype, (batch, length, width))
    masks, _ = inputs.dims(7 if inputs.has(7) else 0, rank=2)
    return [result, Facts(_INT32, (masks,)), result]


# These have no products. Their types are not inferred.
_microsoft("BiasAdd BiasSoftmax BiasSplitGelu GroupNorm QEmbedLayerNormalization SkipGroupNorm")


# Products


@_microsoft("MatMulNBits", "K N accuracy_level bits block_size", macs=costs.matmul)
def _packed_product(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    x = inputs.at(0)
    return [Facts(x.dtype, _with_width(x, _count(attrs["N"])))]


@_microsoft("MatMulBnb4", "K N block_size quant_type training_mode transB", macs=costs.matmul)
def _bnb4_product(attrs: Attrs, inputs: _Inputs) -> Sequence[Facts]:
    return _packed_product(attrs, inputs) if attrs.get("transB", 1) == 1 else [Facts(inputs.at(0).dtype)]


@_microsoft("DynamicQuantizeMatMul MatMulIntegerToFloat", macs=costs.matmul)
def _integer_product(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """The result has the dtype of the first scale."""
    return [Facts(inputs.at(2).dtype, shape_like("MatMul", {}, inputs.at(0), inputs.at(1)))]


def _fused_product_macs(call: costs.SizedCall) -> int:
    first = _transposed(call.input(0), call.attrs, "A") or call.input(0)
    return costs.matmul(call._replace(inputs={0: first}))


@_microsoft("FusedMatMul", "alpha transA transB transBatchA transBatchB", macs=_fused_product_macs)
def _fused_product(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    factors = [_transposed(inputs.at(port).shape, attrs, letter) for port, letter in enumerate("AB")]
    return [Facts(inputs.at(0).dtype, shape_like("MatMul", {}, *(Facts(None, shape) for shape in factors)))]


def _transposed(shape: Shape | None, attrs: Attrs, letter: str) -> Shape | None:
    if shape is None or len(shape) < 2:
        return None
    if attrs.get(f"transBatch{letter}"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], shape[-1], shape[-2]) if attrs.get(f"trans{letter}") else shape


def _gemm_shape(attrs: Attrs, a: Facts, b: Facts) -> Shape | None:
    return shape_like("Gemm", {flag: attrs.get(flag, 0) for flag in ("transA", "transB")}, a, b, None)


@_microsoft(
    "FusedGemm",
    "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    macs=costs.gemm,
)
def _fused_gemm(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    return [Facts(inputs.at(0).dtype, _gemm_shape(attrs, inputs.at(0), inputs.at(1)))]


@_microsoft("QGemm", "alpha transA transB", scale_port=7, macs=costs.gemm)
def _quantized_gemm(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """The result is quantised only if it has a zero point."""
    dtype = inputs.at(8).dtype if inputs.has(8) else _FLOAT32
    return [Facts(dtype, _gemm_shape(attrs, inputs.at(0), inputs.at(3)))]


@_microsoft("FusedConv", f"{_WINDOW} activation activation_params group", macs=costs.conv)
def _fused_conv(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    window = {name: value for name, value in attrs.items() if not name.startswith("activation")}
    shape = None if is_window_ambiguous(window) else shape_like("Conv", window, inputs.at(0), inputs.at(1), None)
    for axis, size in enumerate(shape or ()):
        inputs.expect(size, axis, 3)
    return [Facts(inputs.at(0).dtype, shape)]


# Attention


def _expect_masks(inputs: _Inputs, keys: Dim | None, *, mask: int, bias: int) -> None:
    """A mask of ones and zeros, and a bias, have a column for each key, and may have a row for each query."""
    rank = len(inputs.at(mask).shape or ())
    inputs.expect(inputs.size(0, 0), 0, bias, *[mask] * (rank > 1))
    inputs.expect(inputs.size(0, 1), -2, bias, *[mask] * (rank > 2))
    inputs.expect(keys, -1, bias, *[mask] * (rank > 1))


def _projecting_macs(call: costs.SizedCall, past_port: int = 4) -> int:
    batch, length, width = call.input(0)
    projected = call.input(1)[1]
    query_width = call.attrs.get("qkv_hidden_sizes", [projected // 3])[0]
    keys = call.cached(past_port) + length
    projection = batch * length * width * projected
    return projection + costs.attention(batch * length * query_width, keys, math.prod(call.output()))


def _multi_head_macs(call: costs.SizedCall) -> int:
    result = math.prod(call.output())
    if 1 not in call.inputs:
        # The first operand holds the query, the key and the value.
        return costs.attention(result, call.cached(6) + call.input(0)[1], result)
    key = call.input(1)
    # A key of rank 4 has its heads before its tokens.
    keys = key[2] if len(key) == 4 else key[1]
    return costs.attention(math.prod(call.input(0)), call.cached(6) + keys, result)


def _group_query_macs(call: costs.SizedCall) -> int:
    result = math.prod(call.output())
    return costs.attention(result, call.cached(3) + call.input(0)[1], result)


@_microsoft(
    "Attention",
    "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes "
    "rotary_embedding_dim scale unidirectional",
    mask_port=5,
    macs=_projecting_macs,
)
def _float_attention(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    batch, length, _ = inputs.dims(0, rank=3)
    inputs.expect(batch, 1, 4)
    _expect_masks(inputs, length + (inputs.size(4, 3) or 0), mask=3, bias=5)
    return _projecting_attention(attrs, inputs)


def _projecting_attention(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """It computes the query, the key and the value itself, with one matrix."""
    batch, length, _ = inputs.dims(0, rank=3)
    sizes = attrs.get("qkv_hidden_sizes")
    width = _count(sizes[2]) if sizes else _share(inputs.dims(1, rank=2)[1], 3)
    dtype = inputs.at(0).dtype
    return [Facts(dtype, (batch, length, width)), Facts(dtype)]


@_microsoft(
    "QAttention",
    "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional",
    macs=partial(_projecting_macs, past_port=8),
)
def _quantized_attention(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """The results have the dtype of the bias."""
    return [facts._replace(dtype=inputs.at(2).dtype) for facts in _projecting_attention(attrs, inputs)]


@_microsoft(
    "MultiHeadAttention", "mask_filter_value num_heads scale unidirectional", mask_port=5, macs=_multi_head_macs
)
def _multi_head_attention(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    query, value = inputs.at(0), inputs.at(2).shape
    other = Facts(query.dtype)
    if query.shape is None or len(query.shape) != 3 or value is None or len(value) not in (3, 4):
        return [other, other, other]
    batch, length, _ = query.shape
    heads = _count(attrs["num_heads"])
    inputs.expect(batch, 0, 1, 2, 6, 7)
    inputs.expect(value[-2], -2, 1)
    inputs.expect(inputs.size(6, 2), 2, 7)
    _expect_masks(inputs, value[-2] + (inputs.size(6, 2) or 0), mask=4, bias=5)
    # A value of rank 4 is already split into heads.
    width = value[2] if len(value) == 3 else heads * value[3]
    keys, values = (Facts(query.dtype, (batch, heads, unknown_dim(), unknown_dim())) for _ in range(2))
    return [Facts(query.dtype, (batch, length, width)), keys, values]


@_microsoft(
    "GroupQueryAttention",
    "causal do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale smooth_softmax "
    "softcap",
    mask_port=10,
    cache_ports=CachePorts(past=3, last_places=5, total=6, bias=10),
    macs=_group_query_macs,
)
def _group_query_attention(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    batch, length, width = inputs.dims(0, rank=3)
    heads, shared = _count(attrs["num_heads"]), _count(attrs["kv_num_heads"])
    inputs.expect(batch, 0, 1, 2, 3, 4, 5, 9, 10)
    inputs.expect(length, 1, 1, 2, 9)
    inputs.expect(length, 2, 10)
    inputs.expect(inputs.size(3, 2), 2, 4)
    if inputs.has(1):
        head_size = _share(width, heads)
    else:
        # The first operand holds the query, the key and the value.
        head_size = _share(width, heads + 2 * shared)
        width = heads * head_size
    dtype = inputs.at(0).dtype
    # How long the cache is depends on whether the caller shares its buffer with the past.
    cache = Facts(inputs.at(3).dtype, (batch, shared, unknown_dim(), head_size))
    return [Facts(dtype, (batch, length, width)), cache, cache]


# Quantised tensors


@_microsoft("QuantizeLinear", "axis")
def _quantize(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    return [Facts(inputs.at(2).dtype, inputs.at(0).shape)]


@_microsoft("GatherBlockQuantized", "bits block_size gather_axis quantize_axis")
def _gather_quantized(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    table, indices, dtype = inputs.at(0), inputs.at(1).shape, inputs.at(2).dtype
    if table.dtype is None or table.shape is None or indices is None:
        return [Facts(dtype)]
    axis = axis_of(attrs.get("gather_axis", 0), len(table.shape))
    shape = [*table.shape[:axis], *indices, *table.shape[axis + 1 :]]
    if table.dtype == np.uint8:
        # Each byte packs several numbers of the last axis.
        if axis == len(table.shape) - 1 or attrs.get("bits", 4) not in (2, 4, 8):
            return [Facts(dtype)]
        shape[-1] *= 8 // attrs.get("bits", 4)
    return [Facts(dtype, tuple(shape))]


@_microsoft("QLinearAdd QLinearMul", scale_port=6)
def _quantized_arithmetic(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    return [Facts(inputs.at(0).dtype, broadcast([inputs.at(0).shape, inputs.at(3).shape]))]


@_microsoft("QLinearWhere", scale_port=7)
def _quantized_where(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    return [Facts(inputs.at(1).dtype, broadcast([inputs.at(port).shape for port in (0, 1, 4)]))]


@_microsoft("QLinearConcat", "axis", scale_port=0)
def _quantized_concat(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    """The result's scale and zero point come first, and then each part with its own."""
    return [Facts(inputs.at(1).dtype, shape_like("Concat", attrs, *inputs.facts[2::3]))]


@_microsoft("QLinearGlobalAveragePool", "channels_last", scale_port=3)
def _quantized_global_pool(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    x = inputs.at(0)
    if x.shape is None or len(x.shape) < 3:
        return [Facts(x.dtype)]
    ones = (1,) * (len(x.shape) - 2)
    shape = (x.shape[0], *ones, x.shape[-1]) if attrs.get("channels_last") else (*x.shape[:2], *ones)
    return [Facts(x.dtype, shape)]


@_microsoft(
    "QLinearAveragePool", "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides", scale_port=3
)
def _quantized_pool(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    x = inputs.at(0)
    window = {name: value for name, value in attrs.items() if name != "channels_last"}
    if attrs.get("channels_last") or attrs.get("ceil_mode") or is_window_ambiguous(window):
        return [Facts(x.dtype, None if x.shape is None else unknown_shape(len(x.shape)))]
    return [Facts(x.dtype, shape_like("AveragePool", window, x))]


@_microsoft(
    "DynamicQuantizeLSTM",
    "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    batch_axes={0: 1, 4: 0, 5: 1, 6: 1},
    macs=costs.recurrence,
)
def _quantized_lstm(attrs: Attrs, inputs: _Inputs) -> list[Facts]:
    length, batch, _ = inputs.dims(0, rank=3)
    directions = {"forward": 1, "reverse": 1, "bidirectional": 2}[attrs.get("direction", "forward")]
    state = (directions, batch, _count(attrs["hidden_size"]))
    dtype = inputs.at(0).dtype
    return [Facts(dtype, (length, *state)), Facts(dtype, state), Facts(dtype, state)]
