"""Builds a GE model from the IR. What nobody edited is a copy of the message it came from."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from gerewrite.dialects.ge import attributes, descs, ports
from gerewrite.dialects.ge.declarations import is_default
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, ORIGIN_KEYS, GeDialect
from gerewrite.dialects.ge.formats import edges
from gerewrite.dialects.ge.prototypes.catalog import Prototype, expand, known_prototype_of, prototype_of
from gerewrite.dialects.ge.schema import (
    Attribute,
    GraphDef,
    ModelDef,
    OpDef,
    PackedGraph,
    PackedModel,
    PackedOp,
    TensorDescriptor,
    recast,
    unpacked,
)
from gerewrite.errors import WriteError
from gerewrite.files.wire import Blobs
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    control_inputs_of,
    decoded_attrs_of,
    definition_of,
    desc_of,
    dialect_of,
    file_attrs_of,
    graph_attrs_of,
    graphs_in,
    input_descs_of,
    input_nodes_of,
    is_edited,
    is_implicit,
    journal_of,
    message_of,
    new_origin_of,
    output_node_of,
    stored_name_of,
    stream_of,
    subgraphs_in,
)
from gerewrite.ir.memo import Memo
from gerewrite.ir.node import Node
from gerewrite.ir.shared_attrs import SharedAttrs
from gerewrite.ops.portable import Port

_PARENT_PORT = "_parent_node_index"


def build_model(graph: Graph) -> tuple[Any, Blobs]:
    """The model's message, and the bytes that it only points to."""
    model, blobs = build_packed_model(graph)
    return recast(model, ModelDef), blobs


def build_packed_model(graph: Graph) -> tuple[Any, Blobs]:
    """The same with its nodes packed, which is all that a binary file needs."""
    dialect = dialect_of(graph)
    if not isinstance(dialect, GeDialect):
        raise WriteError("an ONNX graph cannot be written in a GE format; write .onnx or .onnxtxt")
    model, writer = PackedModel(), _Writer(dialect)
    model.CopyFrom(dialect.header)
    if message_of(graph) is not None and not journal_of(graph).revision:
        return model, writer.blobs
    graphs = graphs_in(graph)
    by_source = {id(message_of(each)): each for each in graphs}
    gone = []
    for position, stored in enumerate(dialect.header.graph):
        if id(stored) in by_source:
            writer.graph(by_source[id(stored)], model.graph[position])
        elif position not in dialect.orphans:
            gone.append(position)
    for position in reversed(gone):
        del model.graph[position]
    for each in graphs:
        if message_of(each) is None:
            writer.graph(each, model.graph.add())
    return model, writer.blobs


class _Writer:
    def __init__(self, dialect: GeDialect) -> None:
        self.dialect = dialect
        self.blobs = dialect.blobs.copy()
        # Releases until 2020 look for port names under other keys.
        self.old_port_names = f"{ports.OLD_INPUT_NAMES}_key" in dialect.stored_names
        # Encoded descs and origins, and the starts of new nodes, for those that come again.
        self._encoded = Memo()
        unconnected = TensorDescriptor()
        descs.write_unconnected(unconnected)
        self._unconnected: bytes = unconnected.SerializeToString(deterministic=True)

    def graph(self, graph: Graph, proto: Any) -> None:
        """`proto` starts as a copy of the graph's message, if it has one."""
        source = PackedGraph() if message_of(graph) is None else message_of(graph)
        proto.name = graph.name
        for key, value in graph_attrs_of(graph).items():
            attributes.encode(proto.attr[key], value, None, self.blobs)
        del proto.op[:]
        next_id = max((op.id for op in source.op[:]), default=-1) + 1
        nodes = [node for node in graph.get_direct_nodes() if not is_implicit(node)]
        rewired = set()
        for position, node in enumerate(nodes):
            op = proto.op.add()
            if message_of(node) is None:
                self._start_new_node(node, op)
                op.id = next_id
                next_id += 1
            else:
                op.CopyFrom(message_of(node))
            if is_edited(node) or node.subgraphs or stream_of(node) is not None:
                self._node(node, op)
            if _write_edges(node, op):
                rewired.add(position)
        edges.refresh(proto, rewired)
        if edges.PEER_INDEX in self.dialect.stored_names:
            with unpacked(proto, GraphDef) as whole:
                edges.rank_readers(recast(source, GraphDef), whole, rewired)
        _write_boundary(graph, nodes, proto)

    def _start_new_node(self, node: Node, op: Any) -> None:
        attrs = attrs_of(node)
        if isinstance(attrs, SharedAttrs) and not node.domain:
            key = node.type, attrs.text, len(node.outputs), *[value is None for value in node.inputs]
            op.CopyFrom(self._encoded.get(key) or self._encoded.keep(key, self._operator(node)))
        else:
            op.CopyFrom(self._operator(node))
        for listing in zip(ORIGIN_KEYS, new_origin_of(node) or (), strict=False):
            name, listed = listing
            if listed and name not in attrs:
                entry = self._encoded.get(listing) or self._encoded.keep(listing, attributes.entry_of_strings(*listing))
                op.packed_attr.append(entry)

    def _operator(self, node: Node) -> Any:
        """A packed message with the type, the attributes and the port names of a new node."""
        op = OpDef(type=node.type, has_out_attr=True)
        if node.domain:
            op.attr[DOMAIN_KEY].s = node.domain.encode()
        self._port_names(node, op)
        self._attributes(node, op)
        return recast(op, PackedOp)

    def _node(self, node: Node, op: Any) -> None:
        op.name = stored_name_of(node)
        if stream_of(node) is not None:
            op.stream_id = stream_of(node)
        stored = message_of(node)
        if stored is not None and attrs_of(node) is not file_attrs_of(node):
            # protobuf keeps an entry with an unknown field out of the map, where it would outlast an edit.
            entries = map(Attribute.FromString, op.packed_attr[:])
            op.packed_attr[:] = [Attribute(key=each.key, value=each.value).SerializeToString() for each in entries]
            with unpacked(op, OpDef) as whole:
                self._attributes(node, whole)
        if node.subgraphs or op.subgraph_name:
            self._subgraph_names(node, op)
        inputs = [_input_desc(node, index) for index in range(len(node.inputs))]
        outputs = [desc_of(value) or node.get_output_desc(value.index) for value in node.outputs]
        is_source = node.is_input or node.is_const
        op.packed_input_desc[:] = self._descs(inputs, stored.packed_input_desc[:] if stored else (), is_source)
        op.packed_output_desc[:] = self._descs(outputs, stored.packed_output_desc[:] if stored else (), is_source)
        if node.is_input or node.is_output:
            with unpacked(op, OpDef) as whole:
                if node.graph.parent is not None:
                    _link_to_parent(node, node.graph.parent, whole)
                elif node.is_input and outputs:
                    descs.write_size_names(whole.output_desc[0], outputs[0].shape)

    def _descs(self, wanted: Sequence[TensorDesc | None], stored: Sequence[bytes], is_source: bool) -> list[bytes]:
        encoded = []
        for index, desc in enumerate(wanted):
            if desc is None:
                encoded.append(self._unconnected)
                continue
            borrowed = index >= len(stored) or message_of(desc) != message_of(descs.read_desc(stored[index], is_source))
            key = descs.written_key(desc), borrowed, is_source
            if (known := self._encoded.get(key)) is None:
                proto = TensorDescriptor()
                descs.write_desc(proto, desc, borrowed=borrowed, is_source=is_source)
                known = self._encoded.keep(key, (proto.SerializeToString(deterministic=True), desc))
            encoded.append(known[0])
        return encoded

    def _attributes(self, node: Node, op: Any) -> None:
        attrs, prototype = attrs_of(node), prototype_of(node)
        for name in file_attrs_of(node).keys() - attrs.keys():
            op.attr.pop(name, None)
        for name, value in attrs.items():
            if value is file_attrs_of(node).get(name) or subgraphs_in(node, {name: value}):
                continue
            expected = prototype.kinds.get(name) if prototype else None
            if expected is None and name in op.attr:
                expected = attributes.stored_kind(op.attr[name])
            if attributes.kind_of(value, expected) is None:
                raise WriteError(f"GE cannot store {value!r:.60} as the attribute {name!r} of {node.label}")
            attributes.encode(op.attr[name], value, expected, self.blobs)
            if name == "value" and node.is_const:
                op.attr[name].t.desc.layout = node.outputs[0].format or "ND"
                for key in ("location", "offset", "length"):
                    op.attr.pop(key, None)

    def _subgraph_names(self, node: Node, op: Any) -> None:
        stored = [value for value in file_attrs_of(node).values() if isinstance(value, Graph)]
        if tuple(stored) == node.subgraphs:
            renamed = {message_of(graph).name: graph.name for graph in stored}
            op.subgraph_name[:] = [renamed.get(name, name) for name in op.subgraph_name]
            return
        attrs, prototype = attrs_of(node), prototype_of(node)
        roles = {port.name: attrs.get(port.name) for port in prototype.subgraphs} if prototype else {}
        op.subgraph_name[:] = [graph.name for graph in dict.fromkeys((*subgraphs_in(node, roles), *node.subgraphs))]

    def _port_names(self, node: Node, op: Any) -> None:
        """Name the ports of a new node, and copy in its prototype, as GE's own builders do.

        Without a prototype the names are not known, and GE takes them from its own. Made-up ones would mislead it.
        """
        prototype = prototype_of(node)
        lists: dict[str, list[str] | list[int]] = {}
        if prototype is not None:
            # Headers declare a required input for these, although it is never connected.
            inputs = (Port("x"),) if node.is_input or node.type == "Variable" else prototype.inputs
            lists |= _prototype_lists(node, inputs, prototype)
            lists |= ports.name_lists(ports.OUTPUT_NAMES, expand(prototype.outputs, len(node.outputs)))
        elif definition_of(node) is not None:
            inputs = definition_of(node).ports
        else:
            return
        lists["_opt_input"] = sorted(port.name for port in inputs if port.optional)
        slots = ports.input_ports(node) if prototype and prototype.is_variadic else expand(inputs, len(node.inputs))
        lists |= ports.name_lists(ports.INPUT_NAMES, slots)
        if self.old_port_names:
            lists |= ports.name_lists(ports.OLD_INPUT_NAMES, slots)
        for name, value in lists.items():
            if value:
                attributes.encode(op.attr[name], value, None, self.blobs)


def _prototype_lists(node: Node, inputs: Sequence[Port], prototype: Prototype) -> dict[str, list[str] | list[int]]:
    """The attributes that describe a prototype. An input is 0 if required, 1 if optional and 2 if dynamic."""
    names = list(prototype.kinds)
    if prototype is known_prototype_of(node):
        # The user's release is not known. Releases add attributes and inputs at the end. GE completes lists that are
        # shorter than its own, but refuses longer ones, and also a shorter beside a longer. So both end with the last
        # entry that the node makes use of.
        attrs = attrs_of(node)
        while names and (names[-1] not in attrs or is_default(prototype, names[-1], attrs[names[-1]])):
            names.pop()
        slots = ports.input_ports(node)
        unused = {port for port, value in itertools.zip_longest(slots, node.inputs) if value is None}
        while inputs and inputs[-1].optional and inputs[-1] in unused:
            inputs = inputs[:-1]
    return {
        "_ir_attr_names": names,
        "_ir_inputs_key": [port.name for port in inputs],
        "_ir_inputs_value": [2 if port.variadic else int(port.optional) for port in inputs],
        "_ir_outputs_key": [port.name for port in prototype.outputs],
        "_ir_outputs_value": [int(port.variadic) for port in prototype.outputs],
    }


def _input_desc(node: Node, index: int) -> TensorDesc | None:
    """The desc to write for a port; None for one that is unconnected and has none."""
    if index in input_descs_of(node):
        return input_descs_of(node)[index]
    if node.is_input:
        return node.get_output_desc(0)
    return None if node.inputs[index] is None else node.get_input_desc(index)


def _link_to_parent(node: Node, parent: Node, op: Any) -> None:
    """The inputs and outputs of a subgraph state which port of the parent node each stands for."""
    is_new = message_of(node) is None
    if node.is_input and is_new:
        # The first input of a branching node chooses the branch, and is not passed on.
        first = 1 if parent.type in ("If", "Case") else 0
        op.attr[_PARENT_PORT].i = attrs_of(node).get(_PARENT_PORT, first + op.attr["index"].i)
    if node.is_output:
        for index, desc in enumerate(op.input_desc):
            if is_new or _PARENT_PORT not in desc.attr:
                desc.attr[_PARENT_PORT].i = index


def _write_edges(node: Node, op: Any) -> bool:
    """Make `op.input` state the node's edges. Returns whether it had to change."""
    if not node.inputs and not op.input and not control_inputs_of(node):
        return False
    slots = [
        (stored_name_of(value.producer), value.index) if value and value.producer else None for value in node.inputs
    ]
    controls = [(stored_name_of(before), -1) for before in node.get_in_control_nodes()]
    stored = edges.canonical(op.input[:]) if op.input else []
    # Old files leave out the entries of trailing slots that are unconnected.
    stored_slots = [edge for edge in stored if edge is None or edge[1] >= 0]
    kept = len(slots) if message_of(node) is None else len(stored_slots)
    while len(slots) > kept and slots[-1] is None:
        slots.pop()
    if stored == [*slots, *controls]:
        return False
    op.input[:] = ["" if edge is None else f"{edge[0]}:{edge[1]}" for edge in (*slots, *controls)]
    return True


def _write_boundary(graph: Graph, nodes: list[Node], proto: Any) -> None:
    """Keep `GraphDef.input` and `output`, which must name existing nodes, in step."""
    source, output = message_of(graph), output_node_of(graph)
    names = {message_of(node).name: stored_name_of(node) for node in nodes if message_of(node) is not None}

    def followed(entries: Iterable[str]) -> list[str]:
        """The entries under the nodes' present names, without those of removed nodes."""
        parts = (entry.rpartition(":") for entry in entries)
        return [f"{names[name]}:{port}" for name, _, port in parts if name in names]

    inputs = input_nodes_of(graph)
    has_new_inputs = any(
        message_of(node) is None or decoded_attrs_of(node) is not file_attrs_of(node) for node in inputs
    )
    # A file that leaves the lists empty keeps them so.
    if source is None or (source.input and has_new_inputs):
        proto.input[:] = [f"{stored_name_of(node)}:0" for node in inputs]
    else:
        proto.input[:] = followed(source.input)
    returned = [f"{stored_name_of(value.producer)}:{value.index}" for value in graph.outputs if value.producer]
    if source is None or (output is not None and is_implicit(output)):
        is_outdated = True
    elif output is None or not source.output:
        is_outdated = False
    else:
        is_outdated = message_of(output) is None or followed(_data_edges(message_of(output))) != returned
    proto.output[:] = returned if is_outdated else followed(source.output)


def _data_edges(op: Any) -> list[str]:
    return [entry for entry in op.input if ":-" not in entry]
