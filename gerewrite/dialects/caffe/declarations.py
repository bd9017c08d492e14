"""The parameters that the meanings of Caffe's layers know. Caffe has many forks, and each adds its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gerewrite.dialects.declarations import Declarations
from gerewrite.ir.internals import attrs_of, inputs_of
from gerewrite.ir.node import Node


def _is_integer(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or _is_integer(value)


def _repeated(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A repeated field that is given once is held as that one item."""
    return lambda value: all(map(is_item, value)) if isinstance(value, list) else is_item(value)


_KINDS: dict[str, Callable[[Any], bool]] = {
    "int": _is_integer,
    "ints": _repeated(_is_integer),
    "float": _is_number,
    "floats": _repeated(_is_number),
    "enum": lambda value: isinstance(value, int | str),
    "shape": lambda value: isinstance(value, list) and len(value) == 1 and _repeated(_is_integer)(value[0]),
}
_WINDOW = "kernel_size:ints kernel_h kernel_w stride:ints stride_h stride_w pad:ints pad_h pad_w"
# Layer types: the block of their parameters, then each parameter with its kind, which is `int` for a flag too.
_TABLE = {
    "AbsVal BNLL Split": "none",
    "Sigmoid": "sigmoid",
    "TanH": "tanh",
    "ReLU6": "relu6",
    "Dropout": "dropout dropout_ratio:float",
    "ELU": "elu alpha:float",
    "ReLU": "relu negative_slope:float",
    "PReLU": "prelu channel_shared",
    "Softmax": "softmax axis",
    "Concat": "concat axis concat_dim",
    "Power": "power power:float scale:float shift:float",
    "Convolution Deconvolution ConvolutionDepthwise": (
        f"convolution num_output bias_term group axis dilation:ints force_nd_im2col {_WINDOW}"
    ),
    "Pooling": f"pooling pool:enum global_pooling ceil_mode round_mode:enum {_WINDOW}",
    "InnerProduct": "inner_product num_output bias_term axis transpose",
    "BatchNorm": "batch_norm use_global_stats moving_average_fraction:float eps:float",
    "Scale": "scale axis num_axes bias_term",
    "Bias": "bias axis num_axes",
    "Eltwise": "eltwise operation:enum coeff:floats stable_prod_grad",
    "Flatten": "flatten axis end_axis",
    "Reshape": "reshape shape:shape axis num_axes",
    "Permute": "permute order:ints",
    "Slice": "slice axis slice_dim slice_point:ints",
    "Crop": "crop axis offset:ints",
    "LRN": "lrn local_size alpha:float beta:float k:float norm_region:enum",
}
# The least and the most inputs of the layers that do not take exactly one.
_ARITY = {"Concat": (1, None), "Eltwise": (1, None), "Scale": (1, 2), "Bias": (1, 2), "Crop": (2, 2)}
# Fields that hold the weights, or say how to train them and in which phase the layer is present.
_TRAINING = frozenset(
    "blobs blobs_lr blob_share_mode exclude include loss_weight param propagate_down weight_decay".split()
)


def _parse(row: str) -> dict[str, Callable[[Any], bool]]:
    block, *words = row.split()
    parameters = {}
    for word in words:
        name, _, kind = word.partition(":")
        parameters[f"{block}_param.{name}"] = _KINDS[kind or "int"]
    return parameters


_PARAMETERS = {type: _parse(row) for types, row in _TABLE.items() for type in types.split()}
BLOCKS = {type: f"{row.split()[0]}_param" for types, row in _TABLE.items() for type in types.split()}


class CaffeDeclarations(Declarations):
    """The layers that have a meaning."""

    def is_note(self, node: Node, name: str) -> bool:
        if name == "phase":
            return attrs_of(node)[name] in ("TEST", 1)
        fields = name.split(".")
        # A layer reads no block of parameters but its own, and in the forks that have one, that of quantisation.
        if fields[0].endswith("_param") and fields[0] != BLOCKS.get(node.type):
            return "quant" not in fields[0]
        is_filler = any(field.endswith("filler") for field in fields)
        return is_filler or name.startswith("_") or fields[0] in _TRAINING or fields[-1] == "engine"

    def has_unknown_attribute(self, node: Node) -> bool:
        known = _PARAMETERS.get(node.type)
        return known is not None and not all(name in known or self.is_note(node, name) for name in attrs_of(node))

    def is_malformed(self, node: Node) -> bool:
        known = _PARAMETERS.get(node.type)
        if known is None:
            return False
        least, most = _ARITY.get(node.type, (1, 1))
        count = len(inputs_of(node))
        if None in inputs_of(node) or count < least or (most is not None and count > most):
            return True
        return not all(known[name](value) for name, value in attrs_of(node).items() if name in known)
