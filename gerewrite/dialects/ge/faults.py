"""What is wrong with a GE node, compared with its prototype. What GE's own compiler leaves behind is no fault."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from gerewrite.dialects.ge import attributes, ports
from gerewrite.dialects.ge.prototypes.catalog import Prototype, known_prototype_of, prototype_of
from gerewrite.errors import plural
from gerewrite.ir.desc import Facts
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, file_attrs_of, inputs_of, message_of, stored_name_of, subgraphs_in
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

# A code, the input port if the fault is of one, and a message.
Fault: TypeAlias = tuple[str, int | None, str]
# Attributes that the compiler gives a node once it has chosen its kernel, or has fused or inserted it.
_COMPILER_MARKS = ("imply_type", "_fe_imply_type", "tvm_magic", "fusion_scope", "_datadump_original_op_names")


def of_node(node: Node, inputs: Sequence[Facts | None], unstated: Collection[str]) -> Iterator[Fault]:
    """`unstated` has the kinds of attribute that the node's file format leaves out."""
    prototype = prototype_of(node)
    if not stored_name_of(node):
        yield "name", None, "a node of a GE graph needs a name"
    if not node.is_output:
        yield from _of_ports(node, inputs, prototype)
    if prototype is not None:
        yield from _of_missing_attributes(node, prototype, unstated)
    yield from _of_new_attributes(node, prototype)
    if message_of(node) is None:
        if node.is_const and "value" not in attrs_of(node):
            yield "constant", None, "it has no value"
        return
    held = {message_of(graph).name for graph in file_attrs_of(node).values() if isinstance(graph, Graph)}
    for name in message_of(node).subgraph_name:
        if name and name not in held:
            yield "subgraph", None, f"the file does not hold its subgraph {name!r}"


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
    is_marked = any(mark in message_of(node).attr for mark in _COMPILER_MARKS)
    return is_marked or node.has_device_format


def _of_ports(node: Node, inputs: Sequence[Facts | None], prototype: Prototype | None) -> Iterator[Fault]:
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


def _of_missing_attributes(node: Node, prototype: Prototype, unstated: Collection[str]) -> Iterator[Fault]:
    attrs = attrs_of(node)
    for name in prototype.required:
        if name in attrs:
            continue
        if message_of(node) is not None and name not in file_attrs_of(node):
            # The Casts that the compiler inserts or fuses have their dtype in the output's desc alone.
            is_in_desc = node.type == "Cast" and any(desc.dtype for desc in message_of(node).output_desc)
            if is_in_desc or prototype.kinds[name] in unstated or _is_compiled(node):
                continue
        elif message_of(node) is None and node.has_device_format:
            # It is the copy of a compiled node.
            continue
        yield f"attribute {name}", None, f"the attribute {name!r} is required"


def _of_new_attributes(node: Node, prototype: Prototype | None) -> Iterator[Fault]:
    for name, value in attrs_of(node).items():
        if value is file_attrs_of(node).get(name) or subgraphs_in(node, {name: value}):
            continue
        expected = prototype.kinds.get(name) if prototype else None
        kind = attributes.kind_of(value, expected)
        if kind is None:
            yield f"attribute {name}", None, f"GE cannot store {value!r:.60} as the attribute {name!r}"
        elif expected and kind != expected:
            yield f"attribute {name}", None, f"the attribute {name!r} is of kind {expected}, not {value!r:.60}"
