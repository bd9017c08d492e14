"""The multiply-adds of GE nodes that have no meaning here, as compiled ones often do: quantised, or with fused parts.

They are counted on the plain tensors that the descs record, so the padding of a device format is left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from gerewrite.ir.desc import PLAIN_FORMATS, TensorDesc
from gerewrite.ir.dims import Shape
from gerewrite.ir.internals import attrs_of, desc_of, input_descs_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ops.costs import SizedCall


def _filtered(call: SizedCall) -> int:
    """Each weight is used once at each place of the result."""
    batch, _, *image = call.output()
    return math.prod(call.input(1)) * batch * math.prod(image)


def _spread(call: SizedCall, image_port: int, filter_port: int) -> int:
    """Each weight is used once at each place of the operand."""
    batch, _, *image = call.input(image_port)
    return math.prod(call.input(filter_port)) * batch * math.prod(image)


def _fully_connected(call: SizedCall) -> int:
    weights = call.input(1)
    features = weights[1] if call.attrs.get("transpose") else weights[0]
    return math.prod(call.output()) * math.prod(weights) // features


def _product(call: SizedCall) -> int:
    is_transposed = call.attrs.get("transpose_x1") or call.attrs.get("adj_x1")
    return math.prod(call.output()) * call.input(0)[-2 if is_transposed else -1]


_COUNTS: dict[str, Callable[[SizedCall], int]] = {
    "Conv2D Conv2DV2 Conv3D DepthwiseConv2D": _filtered,
    "Conv2DTranspose": partial(_spread, image_port=1, filter_port=2),
    "Conv2DBackpropInputD": partial(_spread, image_port=1, filter_port=0),
    "FullyConnection": _fully_connected,
    "MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 QuantBatchMatmulV3 WeightQuantBatchMatmulV2": _product,
    "Assign Pooling RandomUniform TransData AscendQuant AscendDequant AscendRequant": lambda call: 0,
}
_BY_TYPE = {type: count for types, count in _COUNTS.items() for type in types.split()}


def macs_by_descs(node: Node) -> int | None:
    """None for an operator that is not listed here. Raises `UncountableError`."""
    if node.domain or node.type not in _BY_TYPE:
        return None
    descs = input_descs_of(node)
    inputs = {port: _plain(descs.get(port), value.shape) for port, value in enumerate(inputs_of(node)) if value}
    outputs = [_plain(desc_of(value), value.shape) for value in node.outputs]
    if _BY_TYPE[node.type] in (_product, _fully_connected):
        # The format that is recorded for a matrix says nothing of its axes.
        return _BY_TYPE[node.type](SizedCall(attrs_of(node), inputs, outputs))
    inputs = {port: _channels_first(descs.get(port), shape) for port, shape in inputs.items()}
    outputs = [_channels_first(desc_of(value), shape) for value, shape in zip(node.outputs, outputs, strict=True)]
    return _BY_TYPE[node.type](SizedCall(attrs_of(node), inputs, outputs))


def _plain(desc: TensorDesc | None, inferred: Shape | None) -> Shape | None:
    return inferred if desc is None or desc.format in PLAIN_FORMATS else desc.origin_shape


def _channels_first(desc: TensorDesc | None, shape: Shape | None) -> Shape | None:
    format = desc and (desc.format if desc.format in PLAIN_FORMATS else desc.origin_format)
    if shape and format in ("NHWC", "NDHWC"):
        return shape[0], shape[-1], *shape[1:-1]
    return shape if format in ("NCHW", "NCDHW", "HWCN", "DHWCN") else None
