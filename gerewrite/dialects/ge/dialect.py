"""The GE dialect of one model."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge import attributes, descs, meanings, nodes, ports
from gerewrite.dialects.ge.declarations import faults_of, has_lost_an_input, is_complete
from gerewrite.dialects.ge.meanings.device_formats import ThroughPlain, formats_of, has_tiled_port, is_laid_out_alike
from gerewrite.dialects.ge.prototypes import catalog, prototype_files
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES, STATEFUL, declared, known_prototype_of, prototype_of
from gerewrite.dialects.ge.schema import Attribute, PackedModel, recast
from gerewrite.dialects.ge.spellings.general import TABLE
from gerewrite.dialects.table import TableDialect
from gerewrite.errors import suggest
from gerewrite.files.reading import Span
from gerewrite.files.wire import Blobs, size_of
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import PLAIN_FORMATS, DType, Facts
from gerewrite.ir.internals import (
    attrs_of,
    decoded_attrs_of,
    definition_of,
    desc_of,
    facts_of,
    file_attrs_of,
    format_of,
    input_descs_of,
    inputs_of,
    is_implicit,
    message_of,
    state_of,
    stored_name_of,
)
from gerewrite.ir.node import Node, Origin
from gerewrite.ir.operator import Operator
from gerewrite.ir.shared_attrs import SharedAttrs, is_plain_data, shareable
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ir.type_state import ports_add_nothing
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Inapplicable, Portable

# Ports where a literal is an index or a size, whatever the other operands are.
_INDEX_PORTS = frozenset(
    "axes axis begin concat_dim depth dimension dims end index indices input_size k multiples "
    "normalized_shape offsets paddings perm shape size size_splits split_dim strides".split()
)
# Operators after which the axes of a format such as NCHW no longer mean the same.
_REARRANGING = frozenset(
    "ExpandDims Fill Flatten FlattenV2 Pack Range Reshape Shape Size Squeeze SqueezeV3 Transpose "
    "TransposeD Unpack Unsqueeze UnsqueezeV3".split()
)


# Marks a custom operator in a file, so that it is never taken for GE's operator of the same name.
DOMAIN_KEY = "_gerewrite_domain"
# GE names only nodes. In a dump of a graph that also names its tensors, this has those of a node.
TENSORS_KEY = "_gerewrite_tensors"
# Where GE records the fields of an `Origin`.
ORIGIN_KEYS = ("pass_name", "_datadump_original_op_names", "_datadump_original_op_types")
# How the attribute `value` starts on the wire.
_VALUE_ENTRY = b"\n\x05value"


class GeDialect(TableDialect):
    """Implements `Dialect`. `header` is the model's message, packed, of which the graphs are not consulted."""

    name = "ge"
    names_values = False
    table = TABLE
    # GE has no opsets.
    opset = None
    ir_version = None

    def __init__(self, header: Any = None, blobs: Blobs | None = None) -> None:
        super().__init__()
        prototype_files.follow_install()
        self.header = header if isinstance(header, PackedModel) else recast(header or PackedModel(), PackedModel)
        self.blobs = Blobs() if blobs is None else blobs
        # The names of all the attributes that the file's nodes have.
        self.stored_names: set[str] = set()
        # Weights that are not in their node's message, by node; and the files that hold them, by location.
        self.outside: dict[Node, Span] = {}
        self.side_files: dict[str, Span] = {}
        # The graphs of the file that no node names. They are written back as they are.
        self.orphans: set[int] = set()
        # The messages of the static parts of a dynamic `.om`.
        self.parts: list[Any] = []
        # The kinds of attribute that the file's format leaves out, so that their absence says nothing.
        self.unstated: frozenset[str] = frozenset()
        # What the file had, or should have had, that writing the graph does not give.
        self.losses: list[str] = []

    def scratch(self) -> GeDialect:
        dialect = GeDialect(None, self.blobs)
        dialect.is_scratch = True
        return dialect

    def stored_origin(self, node: Node) -> Origin | None:
        lists = [*map(attrs_of(node).get, ORIGIN_KEYS)]
        return Origin(*(tuple(each) if isinstance(each, list) else () for each in lists)) if any(lists) else None

    def decode_attrs(self, node: Node) -> dict[str, Any]:
        return self.attrs_of_message(message_of(node))

    def attrs_of_message(self, op: Any) -> dict[str, Any]:
        """The attributes of a packed node. Raises `DecodeError`."""
        entries = op.packed_attr[:]
        if op.type not in ("Const", "Constant"):
            return self._shared_attrs(entries)
        # Constants have all but their values in common.
        values = [entry for entry in entries if entry.startswith(_VALUE_ENTRY)]
        for entry in values:
            entries.remove(entry)
        attrs = {**self._shared_attrs(entries), **dict(map(self._decoded, values))}
        return attrs if max(attrs, default="") <= "value" else dict(sorted(attrs.items()))

    def _shared_attrs(self, entries: Sequence[bytes]) -> dict[str, Any]:
        attrs: dict[str, Any] | None = self.decoded.get(key := tuple(entries))
        if attrs is None:
            by_name = dict([self.decoded.get(entry) or self._decoded(entry) for entry in entries])
            attrs = shareable({name: by_name[name] for name in sorted(by_name)})
            if isinstance(attrs, SharedAttrs):
                self.decoded.keep(key, attrs)
        return attrs

    def _decoded(self, entry: bytes) -> tuple[str, Any]:
        message = Attribute.FromString(entry)
        name, value = message.key, attributes.decode(message.value, self.blobs)
        self.stored_names.add(name)
        return self.decoded.keep(entry, (name, value)) if is_plain_data(value) else (name, value)

    def tensor(self, node: Node) -> Tensor | None:
        value = attrs_of(node).get("value")
        if isinstance(value, Tensor):
            return value
        desc = desc_of(node.outputs[0]) if node.outputs else None
        if desc is None:
            return Tensor(None, ())
        return Tensor(desc.dtype, tuple(descs.stored_dims(desc.shape)))

    def stream_id(self, node: Node) -> int:
        return 0 if message_of(node) is None else int(message_of(node).stream_id)

    def input_name(self, node: Node, index: int) -> str | None:
        return ports.input_name(node, index)

    def is_stateful(self, node: Node) -> bool:
        if node.domain and (custom := self.custom_operator(node)) is not None and Trait.RANDOM in custom.traits:
            return True
        if not node.is_operator or definition_of(node) is not None:
            return node.type == "RefData"
        if node.type in STATEFUL:
            return True
        # A loaded prototype does not say whether its operator draws random numbers, prints, or talks to other devices.
        is_unknown = known_prototype_of(node) is None or self.is_opaque(node)
        return is_unknown and not self.recognize(node)

    def meaning(self, node: Node) -> Callable[..., Any] | None:
        if _goes_through_plain(node):
            return self._through_plain(node)
        meaning = meanings.MEANINGS.get(node.type)
        is_tiled = node.has_device_format and node.type != "TransData"
        if meaning is None or node.domain or is_tiled or self.is_opaque(node):
            return None
        known = known_prototype_of(node)
        if known is None or known.is_variadic:
            return meaning
        # A later release may have further optional inputs, which change nothing while they are unconnected.
        count = len(known.inputs)
        if len(inputs_of(node)) > count and all(value is None for value in inputs_of(node)[count:]):
            return lambda node, *operands: meaning(node, *operands[:count])
        return meaning

    def _through_plain(self, node: Node) -> ThroughPlain | None:
        if self.is_opaque(node):
            return None
        try:
            return ThroughPlain(node)
        except Inapplicable:
            return None

    def infer(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
        if node.domain or self.is_opaque(node):
            results = self.infer_recognized(node, inputs) or ()
        elif node.type == "TransData":
            results = [facts._replace(format=formats_of(node)[1]) for facts in self.infer_by_meaning(node, inputs)]
        elif node.subgraphs or node.has_device_format or any(f and f.format not in PLAIN_FORMATS for f in inputs):
            results = meanings.infer_in_any_format(node, inputs)
            # The descs of a compiled node state its types.
            if not results and message_of(node) is None and _goes_through_plain(node):
                results = plain.types() if (plain := self._through_plain(node)) else ()
        else:
            results = (
                self.infer_by_meaning(node, inputs)
                or self.infer_recognized(node, inputs)
                or meanings.infer_in_any_format(node, inputs)
            )
        return [facts._replace(format=facts.format or _format(node, inputs, facts)) for facts in results]

    def form_details(self, node: Node) -> Hashable:
        stated = input_descs_of(node)
        is_new = message_of(node) is None
        return is_new, _is_ordinary(node), ports_add_nothing(node), *stated, *map(format_of, stated.values())

    def has_form(self, node: Node) -> bool:
        is_tiled = any(value is not None and facts_of(value).format not in PLAIN_FORMATS for value in inputs_of(node))
        is_from_plugin = ("", node.type) in self.table.foreign
        # A TransData goes by its output's desc.
        return _is_ordinary(node) and is_complete(node) and not (is_tiled or is_from_plugin or node.type == "TransData")

    def definition(self, node: Node) -> Mapping[str, Any] | None:
        prototype = prototype_of(node)
        return None if prototype is None else {name: prototype.defaults.get(name) for name in prototype.kinds}

    def required(self, node: Node) -> Sequence[str]:
        # N only repeats the number of inputs.
        return (*prototype.required, "N", "value") if (prototype := prototype_of(node)) else ()

    def dtype_code(self, dtype: DType) -> int:
        return descs.api_code(dtype)

    def dtype_name(self, dtype: DType) -> str:
        return descs.dtype_name(dtype)

    def printed(self, node: Node) -> tuple[list[str], dict[str, Any]]:
        prototype, attrs = prototype_of(node), attrs_of(node)
        keys: Iterable[str]
        if prototype is not None:
            keys = prototype.kinds
        elif attrs.get("_ir_attr_names"):
            keys = attrs["_ir_attr_names"]
        else:
            # In a file, the operator's own attributes cannot be told from the compiler's.
            keys = attrs if message_of(node) is None or node.domain else ()
        shown = {key: attrs[key] for key in keys if key in attrs and not key.startswith("_") and key != "pass_name"}
        if node.is_const:
            shown["value"] = self.tensor(node)
        return ports.shown_input_names(node), shown

    def reads_constants(self, node: Node) -> bool:
        return node.type == "Resize"

    def check(self, node: Node, inputs: Sequence[Facts | None]) -> Iterable[tuple[str, int | None, str]]:
        return () if is_implicit(node) else faults_of(node, inputs, self.unstated)

    def weight_fault(self, node: Node) -> str | None:
        tensor = attrs_of(node).get("value")
        if not isinstance(tensor, Tensor):
            return None
        if tensor.dtype is None or tensor.dtype.kind not in "biufc" or tensor.source is None:
            return None
        size = size_of(self.blobs.resolve(tensor.source.data))
        needed = math.prod(tensor.shape) * tensor.dtype.itemsize
        return None if size in (0, needed) else f"it has {size:,} bytes, but its type needs {needed:,}"

    def _added_custom(self, node: Node) -> None:
        if node.type in PROTOTYPES:
            state_of(node.graph).note(f"GE has a {node.type} of its own, and will take this custom operator for it")

    def _is_readable(self, node: Node, op: Portable) -> bool:
        if node.domain or has_lost_an_input(node):
            return False
        if not node.is_operator:
            return True
        if op.elementwise:
            return not node.has_device_format or is_laid_out_alike(node)
        return not node.has_device_format and not _goes_through_plain(node)

    def _literal_dtype(self, op: Operator, index: int) -> DType | None:
        prototype = declared(op.name)
        inputs = prototype.inputs if prototype else ()
        is_index = index < len(inputs) and inputs[index].name in _INDEX_PORTS
        return np.dtype(np.int64) if is_index and not any(port.variadic for port in inputs[:index]) else None

    def _has_native(self, op: Operator) -> bool:
        return declared(op.name) is not None

    def _native(self, builder: GraphBuilder, op: Operator, inputs: list[Value | None], attrs: dict[str, Any]) -> Node:
        if declared(op.name) is None and (hint := suggest(op.name, catalog.declared_types(), cutoff=0.8)):
            state_of(builder.graph).note(f"GE's {op.name} is not an operator that gerewrite knows{hint}")
        if op.name in ("Const", "Constant") and "value" in attrs:
            attrs = {**attrs, "value": Tensor.of(attrs["value"])}
        return nodes.add_as_declared(builder, op.name, inputs, builder.outputs, attrs)


def _is_ordinary(node: Node) -> bool:
    """Whether it has a name and plain formats, and any attributes that it is to have from the file are unedited.

    A node that names subgraphs in the file has no form at all, since the reader does not share its attributes.
    """
    is_as_stored = message_of(node) is None or decoded_attrs_of(node) is file_attrs_of(node)
    return is_as_stored and stored_name_of(node) != "" and not node.has_device_format


def _goes_through_plain(node: Node) -> bool:
    """Whether a node in a device format computes what it would of the plain tensors."""
    if not node.is_operator or node.domain or node.type == "TransData" or node.type in _REARRANGING:
        return False
    return has_tiled_port(node)


def _format(node: Node, inputs: Sequence[Facts | None], result: Facts) -> str:
    """A result is laid out like the first operand that has its rank."""
    if node.type in _REARRANGING:
        return "ND"
    # This operator takes its filter first.
    for facts in inputs[1:] if node.type == "Conv2DBackpropInputD" else inputs:
        if facts is None or not facts.format:
            continue
        if facts.shape is None or result.shape is None or len(facts.shape) == len(result.shape):
            return facts.format
    return "ND"
