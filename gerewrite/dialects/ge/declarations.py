"""Compares a GE node with its prototype. Real nodes carry many attributes beyond it, most of them harmless."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from gerewrite.dialects.declarations import Declarations
from gerewrite.dialects.ge import attributes
from gerewrite.dialects.ge.prototypes.catalog import Prototype, expand, known_prototype_of, prototype_of
from gerewrite.dialects.ge.schema import AttrDef
from gerewrite.ir.internals import attrs_of, dialect_of, inputs_of, subgraphs_in
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

# What the compiler and the front ends record of scheduling, memory, kernels and provenance.
_NOTES = frozenset(
    "INPUT_IS_VAR OUTPUT_IS_VAR LxFusionOptimized OwnerGraphIsUnknown continuous_input continuous_output "
    "fusion_scope imply_type isCheckSupported is_atomic_node is_first_node is_input_const is_last_node op_para_size "
    "pass_name ub_atomic_params reference input_format output_format input_layout_info output_layout_info "
    "original_type node_def op_def func_def use_cudnn_on_gpu has_bias DstT SrcT Index".split()
)
# Private attributes, families of the compiler's, and TensorFlow's names for the dtypes of operands, such as `Tidx`.
_NOTE_PATTERN = re.compile(r"(_|tvm_|tbe_|atomic_|ref_var_).*|T[a-z]*", re.DOTALL)
# The compiler puts the name of a node before these. The node may have been renamed since.
_KERNEL_SUFFIXES = ("_kernelname", "_pattern")

_PADDING = {"auto_pad": "s", "pad_mode": "s", "padding": "s"}
# Attributes beyond the prototype that the readers and meanings take into account, with their kinds.
_UNDERSTOOD: dict[str, dict[str, str]] = {
    "Reshape": {"allowzero": "i"},
    "SoftmaxV2": {"need_fusion": "i"},
    "LogSoftmaxV2": {"need_fusion": "i"},
    "TopKV2": {"indices_dtype": "dt"},
    "FileConstant": {"location": "s", "offset": "i", "length": "i"},
    # It has an effect only in training, and a node that trains has no meaning here.
    "BatchNorm": {"exponential_avg_factor": "f"},
    "Conv2D": _PADDING,
    "Conv2DV2": _PADDING,
    "Conv2DTranspose": _PADDING,
    "Conv2DBackpropInputD": _PADDING,
    # TensorFlow's name for `dtype`.
    "ArgMaxD": {"output_type": "dt"},
    "ArgMaxV2": {"output_type": "dt"},
    # Where in the whole graph a part's boundary was.
    "PlaceHolder": {"parentNodeName": "s"},
}
# Attributes beyond the prototype that change nothing as long as they have this value.
_NEUTRAL = {
    "is_closed": False,
    "decimals": 0,
    "truncate": False,
    "fixed_shift_value": 0,
    "quant_sqrt_mode": False,
    "dequant_sqrt_mode": False,
}
# TensorFlow's own name for an attribute stays beside GE's.
_ALIASES = {"transpose_a": "transpose_x1", "transpose_b": "transpose_x2", "adj_x": "adj_x1", "adj_y": "adj_x2"}
# Files and passes hold flags and dtypes as plain integers too.
_STAND_INS = {"i": ("b", "dt"), "b": ("i",), "dt": ("i",), "f": ("i",)}


class GeDeclarations(Declarations):
    """GE's prototypes."""

    def is_note(self, node: Node, name: str) -> bool:
        return name in _NOTES or name.endswith(_KERNEL_SUFFIXES) or _NOTE_PATTERN.fullmatch(name) is not None

    def has_unknown_attribute(self, node: Node) -> bool:
        """Meanings are written against our own prototype, so what only the user's release declares is unknown too."""
        declared = prototype_of(node)
        if declared is None or not node.is_operator:
            return False
        if is_fused_kernel(node):
            return True
        known = known_prototype_of(node) or declared
        if declared is not known and not _has_known_ports(node, known, declared):
            return True
        for name, value in attrs_of(node).items():
            if name in known.kinds or self.is_note(node, name) or subgraphs_in(node, {name: value}):
                continue
            if not _is_accounted_for(node, known, name, value) and not _is_default(declared, name, value):
                return True
        return False

    def is_malformed(self, node: Node) -> bool:
        prototype = known_prototype_of(node) or prototype_of(node)
        if prototype is None:
            return False
        ports = expand(prototype.inputs, len(inputs_of(node)))
        connected = {index for index, value in enumerate(inputs_of(node)) if value is not None}
        required = {index for index, port in enumerate(ports) if not port.optional}
        if len(inputs_of(node)) > len(ports) or not required <= connected:
            return True
        attrs = attrs_of(node)
        kinds = {**_UNDERSTOOD.get(node.type, {}), **prototype.kinds}
        if any(name not in attrs for name in prototype.required):
            return True
        return not all(_is_of_kind(attrs[name], kind) for name, kind in kinds.items() if name in attrs)


def is_fused_kernel(node: Node) -> bool:
    """Whether the compiler may have made one node of several. That has the type of one, and no attributes."""
    scope = attrs_of(node).get("fusion_scope")
    if isinstance(scope, int):
        return scope > 0
    # The barest dumps have no attributes at all.
    return "i" in dialect_of(node.graph).unstated and node.has_device_format  # type: ignore[attr-defined]


def takes_attribute(type: str, prototype: Prototype, name: str) -> bool:
    """Whether an operator has this attribute, in its prototype or in another release's."""
    return name in prototype.kinds or name in _UNDERSTOOD.get(type, ()) or name in _NEUTRAL


def _has_known_ports(node: Node, known: Prototype, declared: Prototype) -> bool:
    """Whether the node uses only ports that mean the same in both prototypes. Releases add ports at the end."""
    if not _ports_agree(known.inputs, declared.inputs) or not _ports_agree(known.outputs, declared.outputs):
        return False
    added = declared.inputs[len(known.inputs) :]
    if not all(port.optional for port in added):
        return False
    slots = expand(declared.inputs, len(inputs_of(node)))
    return all(value is None for value, port in zip(inputs_of(node), slots, strict=False) if port in added)


def _ports_agree(ours: Sequence[Port], theirs: Sequence[Port]) -> bool:
    """Of the ports that both have, one may have been renamed, but none moved or made dynamic."""
    names = {port.name for port in ours}
    for our, their in zip(ours, theirs, strict=False):
        is_moved = their.name != our.name and their.name in names
        if is_moved or our.variadic != their.variadic:
            return False
    return True


def _is_accounted_for(node: Node, prototype: Prototype, name: str, value: object) -> bool:
    if name in _UNDERSTOOD.get(node.type, ()):
        return True
    if name in _NEUTRAL:
        return bool(value == _NEUTRAL[name])
    own = _ALIASES.get(name)
    if own is None or own not in prototype.defaults:
        return False
    return bool(value == attrs_of(node).get(own, prototype.defaults[own]))


def _is_default(prototype: Prototype, name: str, value: object) -> bool:
    """An attribute that has its default says no more than its absence would."""
    default = prototype.defaults.get(name)
    if isinstance(default, float) and isinstance(value, float):
        return bool(np.float32(default) == np.float32(value))
    return type(default) is type(value) and default == value


def _is_of_kind(value: object, kind: str) -> bool:
    # An attribute that could not be decoded is held as its message.
    if isinstance(value, AttrDef):
        return False
    return attributes.kind_of(value, kind) in (kind, *_STAND_INS.get(kind, ()))
