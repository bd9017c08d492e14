"""When two nodes compute the same from the same operands."""

from __future__ import annotations

from collections.abc import Hashable

from gerewrite.ir import forms
from gerewrite.ir.attrs import hashable
from gerewrite.ir.internals import attrs_of, definition_of, desc_of, input_descs_of, inputs_of
from gerewrite.ir.node import Node


def fingerprint(node: Node) -> Hashable:
    """A key for what a node does, apart from its name and from what it reads.

    Nodes with equal keys compute the same function, unless they are stateful. The converse need not hold: an
    attribute that spells out its default counts, and large tensors and subgraphs are equal only to themselves.
    """
    return forms.shared(node, "fingerprint", _fingerprint)


def _fingerprint(node: Node) -> Hashable:
    operator = (node.type, node.domain, definition_of(node), node.overload)
    formats: Hashable = tuple([desc.format for desc in input_descs_of(node).values()])
    if node.has_device_format:
        # Tensors of one stored shape may differ in how much of it is padding.
        descs = [*input_descs_of(node).values(), *(desc_of(value) for value in node.outputs)]
        formats = tuple([desc and (desc.format, desc.shape, desc.origin_format, desc.origin_shape) for desc in descs])
    open_ports = tuple([value is None for value in inputs_of(node)])
    # GE keeps its own notes on a node in attributes that start with an underscore.
    attrs = frozenset([(name, hashable(value)) for name, value in attrs_of(node).items() if name[:1] != "_"])
    return operator, attrs, formats, open_ports, len(node.outputs)


def attributes_key(node: Node) -> Hashable:
    """A key for all the attributes of a call, any of which the body that it calls may read."""
    return frozenset([(name, hashable(value)) for name, value in attrs_of(node).items()])
