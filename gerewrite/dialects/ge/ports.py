"""The names of a GE node's ports: those that the node states, or else those of its prototype. None is made up."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.dialects.ge.descs import read_desc
from gerewrite.dialects.ge.prototypes.catalog import expand, prototype_of
from gerewrite.ir.internals import attrs_of, inputs_of, message_of
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

INPUT_NAMES, OUTPUT_NAMES = "_input_name", "_output_name"
# Releases until 2020 keep the names of inputs under this prefix.
OLD_INPUT_NAMES = "_input_name_idx"


def name_lists(prefix: str, ports: Sequence[Port]) -> dict[str, list[str] | list[int]]:
    """The two attributes in which GE stores the names of ports. They are sorted by name, not by slot."""
    slots = sorted((port.name, slot) for slot, port in enumerate(ports))
    return {f"{prefix}_key": [name for name, _ in slots], f"{prefix}_value": [slot for _, slot in slots]}


def stated_input_names(node: Node) -> dict[int, str]:
    """The names that the node itself has, by slot."""
    attrs = attrs_of(node)
    for prefix in (INPUT_NAMES, OLD_INPUT_NAMES):
        names, slots = attrs.get(f"{prefix}_key"), attrs.get(f"{prefix}_value")
        if isinstance(names, list) and isinstance(slots, list):
            return {slot: str(name) for name, slot in zip(names, slots, strict=False) if isinstance(slot, int)}
    # TorchAir names the ports in their descs. In GE's own files a desc's name is a tensor's, if it has one.
    stored = () if message_of(node) is None else message_of(node).packed_input_desc
    descs = [message_of(read_desc(each)) for each in stored]
    if not all(desc.name and not desc.has_out_attr for desc in descs):
        return {}
    return {slot: desc.name for slot, desc in enumerate(descs)}


def input_ports(node: Node) -> list[Port]:
    """The ports of the node's prototype, one for each slot. None of them if it has no prototype, or they are unclear.

    They are unclear if several ports are dynamic, and nothing tells how many slots each has.
    """
    prototype = prototype_of(node)
    if prototype is None:
        return []
    dynamic = [port.name for port in prototype.inputs if port.variadic]
    if len(dynamic) > 1 and (stated := set(stated_input_names(node).values())):
        return repeat(prototype.inputs, [_count_named(name, stated) for name in dynamic])
    return expand(prototype.inputs, len(inputs_of(node)))


def repeat(ports: Sequence[Port], counts: Sequence[int]) -> list[Port]:
    """One port for each slot, given how many slots each dynamic port has."""
    remaining = iter(counts)
    return [each for port in ports for each in (expand([port], next(remaining)) if port.variadic else [port])]


def _count_named(stem: str, names: set[str]) -> int:
    count = 0
    while f"{stem}{count}" in names:
        count += 1
    return count


def input_name(node: Node, slot: int) -> str | None:
    """The name of an input; "" if that is unknown, and None if the operator can have no such input."""
    stated = stated_input_names(node)
    if slot in stated:
        return stated[slot]
    prototype = prototype_of(node)
    if prototype is None:
        return ""
    ports = expand(prototype.inputs, max(len(inputs_of(node)), slot + 1))
    if slot < len(ports):
        return ports[slot].name
    return "" if prototype.is_variadic else None


def shown_input_names(node: Node) -> list[str]:
    """The names as the readable dump has them, where a dynamic `x0` is `x_0`, and those of a For count from 1."""
    prototype, stated = prototype_of(node), stated_input_names(node)
    stems = [port.name for port in prototype.inputs if port.variadic] if prototype else []
    fixed = {port.name for port in prototype.inputs if not port.variadic} if prototype else set()
    declared = {slot: port.name for slot, port in enumerate(input_ports(node))}
    first_number = 1 if node.type == "For" else 0

    def shown(name: str) -> str:
        for stem in stems:
            number = name.removeprefix(stem)
            if name not in fixed and name.startswith(stem) and number.isdecimal():
                return f"{stem}_{int(number) + first_number}"
        return name

    return [shown(stated.get(slot) or declared.get(slot, "")) for slot in range(len(inputs_of(node)))]
