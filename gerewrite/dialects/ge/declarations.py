"""Compares a GE node with its prototype. What GE's own compiler leaves behind is no fault.

Real nodes carry many attributes beyond the prototype, most of them harmless.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from gerewrite.dialects.declarations import Declarations
from gerewrite.dialects.ge import attributes, ports
from gerewrite.dialects.ge.prototypes.catalog import Prototype, expand, known_prototype_of, prototype_of
from gerewrite.dialects.ge.schema import AttrDef, OpDef, recast
from gerewrite.errors import plural
from gerewrite.ir.desc import Facts
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    dialect_of,
    file_attrs_of,
    inputs_of,
    message_of,
    stored_name_of,
    subgraphs_in,
)
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

# What the compiler and the front ends record of scheduling, memory, kernels and provenance.
_NOTES = frozenset(
    "INPUT_IS_VAR OUTPUT_IS_VAR LxFusionOptimized OwnerGraphIsUnknown continuous_input continuous_output "
    "fusion_scope imply_type isCheckSupported is_atomic_node is_first_node is_input_const is_last_node op_para_size "
    "pass_name ub_atomic_params reference input_format output_format input_layout_info output_layout_info "
    "original_type node_def op_def func_def use_cudnn_on_gpu has_bias DstT SrcT Index name onnx enable_uncache".split()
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
# Attributes beyond the prototype that change nothing as long as they have one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "is_closed": (False,),
    "decimals": (0,),
    "truncate": (False,),
    # The ONNX importer puts 42 on every product.
    "fixed_shift_value": (0, 42),
    "auto_pad": ("NOTSET",),
    "batch_dims": (0,),
    "quant_sqrt_mode": (False,),
    "dequant_sqrt_mode": (False,),
}
# TensorFlow's own name for an attribute stays beside GE's.
_ALIASES = {"transpose_a": "transpose_x1", "transpose_b": "transpose_x2", "adj_x": "adj_x1", "adj_y": "adj_x2"}
# Files and passes hold flags and dtypes as plain integers too.
_STAND_INS = {"i": ("b", "dt"), "b": ("i",), "dt": ("i",), "f": ("i",)}
# A code, the input port if the fault is of one, and a message.
Fault: TypeAlias = tuple[str, int | None, str]
# Attributes that the compiler gives a node once it has chosen its kernel, or has fused or inserted it.
_COMPILER_MARKS = ("imply_type", "_fe_imply_type", "tvm_magic", "fusion_scope", "_datadump_original_op_names")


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
            if not _is_accounted_for(node, known, name, value) and not is_default(declared, name, value):
                return True
        return False

    def is_malformed(self, node: Node) -> bool:
        prototype = known_prototype_of(node) or prototype_of(node)
        if prototype is None:
            return False
        slots = expand(prototype.inputs, len(inputs_of(node)))
        if len(inputs_of(node)) > len(slots) or _open_slots(slots, inputs_of(node)):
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
        return isinstance(value, int | float | str) and value in _NEUTRAL[name]
    own = _ALIASES.get(name)
    if own is None or own not in prototype.defaults:
        return False
    return bool(value == attrs_of(node).get(own, prototype.defaults[own]))


def is_default(prototype: Prototype, name: str, value: object) -> bool:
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


def faults_of(node: Node, inputs: Sequence[Facts | None], unstated: Collection[str]) -> Iterator[Fault]:
    """`unstated` has the kinds of attribute that the node's file format leaves out."""
    prototype = prototype_of(node)
    if not stored_name_of(node):
        yield "name", None, "a node of a GE graph needs a name"
    if not node.is_output and (inputs or prototype is None or prototype.inputs):
        yield from _faults_of_ports(node, inputs, prototype)
    if prototype is not None:
        yield from _faults_of_missing_attributes(node, prototype, unstated)
    if attrs_of(node) is not file_attrs_of(node):
        yield from _faults_of_new_attributes(node, prototype)
    if message_of(node) is None:
        if node.is_const and "value" not in attrs_of(node):
            yield "constant", None, "it has no value"
        return
    if not (named := message_of(node).subgraph_name):
        return
    held = {message_of(graph).name for graph in file_attrs_of(node).values() if isinstance(graph, Graph)}
    for name in named:
        if name and name not in held:
            yield "subgraph", None, f"the file does not hold its subgraph {name!r}"


def is_complete(node: Node) -> bool:
    """Whether it has all that its prototype requires. What is lacking is judged by the node's message and descs."""
    prototype = prototype_of(node)
    if prototype is None or sum(port.variadic for port in prototype.inputs) > 1:
        return False
    has_attributes = all(name in attrs_of(node) for name in prototype.required)
    return has_attributes and not _open_slots(ports.input_ports(node), inputs_of(node))


def has_lost_an_input(node: Node) -> bool:
    """Whether the file has the node without a required input, so that it is not the operator that we know."""
    prototype = known_prototype_of(node)
    if message_of(node) is None or prototype is None:
        return False
    operands = inputs_of(node)
    if len(operands) >= len(prototype.inputs) and None not in operands:
        return False
    open_slots = _open_slots(ports.input_ports(node), operands)
    return any(not _is_connected_in_file(node, slot) for slot in open_slots)


def _open_slots(declared: Sequence[Port], inputs: Sequence[object]) -> list[int]:
    """The required ports that nothing feeds."""
    required = [slot for slot, port in enumerate(declared) if not port.optional]
    return [slot for slot in required if slot >= len(inputs) or inputs[slot] is None]


def _file_slots(node: Node) -> list[bool]:
    """For each input that the file has for the node, whether it is connected."""
    entries = () if message_of(node) is None else message_of(node).input
    return [":" in entry for entry in entries if ":-" not in entry]


def _is_connected_in_file(node: Node, slot: int) -> bool:
    return any(_file_slots(node)[slot : slot + 1])


def _is_compiled(node: Node) -> bool:
    """Compiling a node strips the attributes and the constant inputs that went into its kernel."""
    if message_of(node) is None:
        return False
    is_marked = any(mark in file_attrs_of(node) for mark in _COMPILER_MARKS)
    return is_marked or node.has_device_format


def _faults_of_ports(node: Node, inputs: Sequence[Facts | None], prototype: Prototype | None) -> Iterator[Fault]:
    if prototype is None:
        # Of an unknown operator we know only what it had when it was loaded.
        optional = attrs_of(node).get("_opt_input", ())
        declared = [
            Port("", optional=not is_connected or ports.input_name(node, slot) in optional)
            for slot, is_connected in enumerate(_file_slots(node))
        ]
    else:
        declared = ports.input_ports(node)
        if node.is_input or node.type == "Variable":
            # Headers declare an input for these, which is never connected.
            declared = [port._replace(optional=True) for port in declared]
        if message_of(node) is None and not prototype.is_variadic and len(inputs) > len(declared):
            yield "arity", None, f"it has {plural(len(inputs), 'input')}, but takes at most {len(declared)}"
    for slot in _open_slots(declared, inputs):
        if not _is_left_open_by_ge(node, slot):
            yield "unconnected", slot, "it is required, but has no producer"


def _is_left_open_by_ge(node: Node, slot: int) -> bool:
    if message_of(node) is None or _is_connected_in_file(node, slot):
        return False
    # The Reshapes that the compiler inserts have their shape in the output's desc alone.
    return slot > 0 and (node.type == "Reshape" or _is_compiled(node))


def _faults_of_missing_attributes(node: Node, prototype: Prototype, unstated: Collection[str]) -> Iterator[Fault]:
    attrs = attrs_of(node)
    for name in prototype.required:
        if name in attrs:
            continue
        if message_of(node) is not None and name not in file_attrs_of(node):
            # The Casts that the compiler inserts or fuses have their dtype in the output's desc alone.
            is_in_desc = node.type == "Cast" and any(desc.dtype for desc in recast(message_of(node), OpDef).output_desc)
            if is_in_desc or prototype.kinds[name] in unstated or _is_compiled(node):
                continue
        elif message_of(node) is None and node.has_device_format:
            # It is the copy of a compiled node.
            continue
        yield f"attribute {name}", None, f"the attribute {name!r} is required"


def _faults_of_new_attributes(node: Node, prototype: Prototype | None) -> Iterator[Fault]:
    for name, value in attrs_of(node).items():
        if value is file_attrs_of(node).get(name) or subgraphs_in(node, {name: value}):
            continue
        expected = prototype.kinds.get(name) if prototype else None
        kind = attributes.kind_of(value, expected)
        if kind is None:
            yield f"attribute {name}", None, f"GE cannot store {value!r:.60} as the attribute {name!r}"
        elif expected and kind != expected:
            yield f"attribute {name}", None, f"the attribute {name!r} is of kind {expected}, not {value!r:.60}"
