"""The attributes that a new node states although they have their default.

To ONNX that is the same node. But importers are written against what exporters produce: Ascend's fails on a Transpose
without `perm`, and others take a default of their own.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gerewrite.dialects.onnx.schemas import Schema
from gerewrite.ir.attrs import freeze
from gerewrite.ir.internals import attrs_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ops import OPERATORS
from gerewrite.ops.portable import Derived

_WINDOW = "kernel_shape pads strides"
# What both of PyTorch's exporters write on every such node.
_STATED_BY_TYPES = {
    "Conv ConvTranspose": f"{_WINDOW} dilations group",
    "MaxPool": f"{_WINDOW} dilations ceil_mode",
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    "Transpose": "perm",
    "Gemm": "alpha beta transB",
    "Flatten Gather GatherElements ScatterElements OneHot Split Softmax LogSoftmax": "axis",
    "ArgMax ArgMin": "axis keepdims",
    "TopK": "axis largest sorted",
    "ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum": "keepdims",
    "BatchNormalization InstanceNormalization GroupNormalization": "epsilon",
    "LayerNormalization RMSNormalization": "axis epsilon",
    "Elu LeakyRelu": "alpha",
    "HardSigmoid": "alpha beta",
    "DepthToSpace Pad": "mode",
    "Resize": "mode coordinate_transformation_mode nearest_mode cubic_coeff_a",
    "Reshape": "allowzero",
    "Mod": "fmod",
}
_ALWAYS_STATED = {type: names.split() for types, names in _STATED_BY_TYPES.items() for type in types.split()}


def states_the_usual(node: Node) -> bool:
    """Whether a node has all the attributes that exporters state."""
    return all(map(attrs_of(node).__contains__, _ALWAYS_STATED.get(node.type, ())))


def defaults_to_state(node: Node, schema: Schema, replaced: Iterable[Node] = ()) -> dict[str, Any]:
    """What a new node lacks of the attributes that exporters state, and of those on replaced nodes of its type."""
    attrs = attrs_of(node)
    namesakes = (old for old in replaced if (old.domain, old.type) == (node.domain, node.type))
    had = {name: value for old in namesakes for name, value in attrs_of(old).items()}
    names = (name for name in (*_ALWAYS_STATED.get(node.type, ()), *had) if name in schema.kinds and name not in attrs)
    if node.type == "Shape":
        # A whole shape is no rewritten part of one, and importers that ignore `start` may object to it.
        return {}
    defaults = {name: _default(node, schema, name) for name in names}
    if "momentum" in defaults and len(node.outputs) == 1:
        # It has no effect outside training, so the portable operator cannot hand it on.
        defaults["momentum"] = had["momentum"]
    return {name: value for name, value in defaults.items() if value is not None}


def _default(node: Node, schema: Schema, name: str) -> Any:
    """The value with which the node stays the same, or None if there is none or it is not known."""
    if name in schema.defaults:
        return schema.defaults[name]
    op, attrs = OPERATORS.get(node.type), attrs_of(node)
    if op is None or not isinstance(op.defaults.get(name), Derived):
        return None
    if name == "pads" and (attrs.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in attrs):
        return None
    operands = [*inputs_of(node), *[None] * len(op.ports)][: len(op.ports)]
    default = op.default(name, operands)
    # Runtimes differ on what an empty list means.
    return freeze(default) if default else None
