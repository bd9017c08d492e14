"""Builds a GE model from the IR. What nobody edited is a copy of the message it came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gerewrite.dialects.ge import attributes, descs, ports
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, ORIGIN_KEYS, GeDialect
from gerewrite.dialects.ge.formats import edges
from gerewrite.dialects.ge.prototypes.catalog import Prototype, expand, prototype_of
from gerewrite.dialects.ge.schema import GraphDef, ModelDef
from gerewrite.errors import WriteError
from gerewrite.files.wire import Blobs
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ops.portable import Port

_PARENT_PORT = "_parent_node_index"


def build_model(graph: Graph) -> tuple[Any, Blobs]:
    """The model's message, and the bytes that it only points to."""
    dialect = graph.state.dialect
    if not isinstance(dialect, GeDialect):
        raise WriteError("an ONNX graph cannot be written in a GE format; write .onnx or .onnxtxt")
    model, writer = ModelDef(), _Writer(dialect)
    model.CopyFrom(dialect.header)
    if graph.source is not None and not graph.state.journal.revision:
        return model, writer.blobs
    del model.graph[:]
    graphs = graph.graphs()
    by_source = {id(each.source): each for each in graphs}
    for position, stored in enumerate(dialect.header.graph):
        if position in dialect.orphans:
            model.graph.append(stored)
        elif id(stored) in by_source:
            writer.graph(by_source[id(stored)], model.graph.add())
    for each in graphs:
        if each.source is None:
            writer.graph(each, model.graph.add())
    return model, writer.blobs


class _Writer:
    def __init__(self, dialect: GeDialect) -> None:
        self.dialect = dialect
        self.blobs = dialect.blobs.copy()
        # Releases until 2020 look for port names under other keys.
        self.old_port_names = any("_input_name_idx_key" in op.attr for graph in dialect.header.graph for op in graph.op)

    def graph(self, graph: Graph, proto: Any) -> None:
        source = GraphDef() if graph.source is None else graph.source
        proto.CopyFrom(source)
        proto.name = graph.name
        for key, value in graph.held_attrs.items():
            attributes.encode(proto.attr[key], value, None, self.blobs)
        del proto.op[:]
        next_id = max((op.id for op in source.op), default=-1) + 1
        nodes = [node for node in graph.get_direct_nodes() if not node.is_implicit]
        rewired = set()
        for position, node in enumerate(nodes):
            op = proto.op.add()
            if node.source is None:
                op.id = next_id
                next_id += 1
                self._start_new_node(node, op)
            else:
                op.CopyFrom(node.source)
            if node.is_edited or node.subgraphs or node.stream is not None:
                self._node(node, op)
            if _write_edges(node, op):
                rewired.add(position)
        edges.refresh(source, proto, rewired)
        _write_boundary(graph, nodes, proto)

    def _start_new_node(self, node: Node, op: Any) -> None:
        op.type = node.type
        op.has_out_attr = True
        for key, listed in zip(ORIGIN_KEYS, node.new_origin or (), strict=False):
            if listed:
                attributes.encode(op.attr[key], list(listed), "[s]", self.blobs)
        if node.domain:
            op.attr[DOMAIN_KEY].s = node.domain.encode()
        self._port_names(node, op)

    def _node(self, node: Node, op: Any) -> None:
        op.name = node.stored_name
        if node.stream is not None:
            op.stream_id = node.stream
        if node.held_attrs is not node.file_attrs and node.held_attrs is not None:
            self._attributes(node, op)
        self._subgraph_names(node, op)
        stored = node.source
        inputs = [_input_desc(node, index) for index in range(len(node.operands))]
        outputs = [value.desc or node.get_output_desc(value.index) for value in node.outputs]
        is_source = node.role in (Role.INPUT, Role.CONST)
        _write_descs(op.input_desc, inputs, stored.input_desc if stored else (), is_source)
        _write_descs(op.output_desc, outputs, stored.output_desc if stored else (), is_source)
        if node.role is Role.INPUT and node.graph.parent is None and outputs and outputs[0] is not None:
            descs.write_size_names(op.output_desc[0], outputs[0].shape)
        if node.graph.parent is not None:
            _link_to_parent(node, node.graph.parent, op)

    def _attributes(self, node: Node, op: Any) -> None:
        attrs, prototype = node.frozen_attrs(), prototype_of(node)
        for name in node.file_attrs.keys() - attrs.keys():
            op.attr.pop(name, None)
        for name, value in attrs.items():
            if value is node.file_attrs.get(name) or node.subgraphs_in({name: value}):
                continue
            expected = prototype.kinds.get(name) if prototype else None
            if expected is None and name in op.attr:
                expected = attributes.stored_kind(op.attr[name])
            if attributes.kind_of(value, expected) is None:
                raise WriteError(f"GE cannot store {value!r:.60} as the attribute {name!r} of {node.label}")
            attributes.encode(op.attr[name], value, expected, self.blobs)
            if name == "value" and node.role is Role.CONST:
                op.attr[name].t.desc.layout = node.outputs[0].format or "ND"
                for key in ("location", "offset", "length"):
                    op.attr.pop(key, None)

    def _subgraph_names(self, node: Node, op: Any) -> None:
        stored = [value for value in node.file_attrs.values() if isinstance(value, Graph)]
        if tuple(stored) == node.subgraphs:
            renamed = {graph.source.name: graph.name for graph in stored}
            op.subgraph_name[:] = [renamed.get(name, name) for name in op.subgraph_name]
            return
        attrs, prototype = node.frozen_attrs(), prototype_of(node)
        roles = {port.name: attrs.get(port.name) for port in prototype.subgraphs} if prototype else {}
        op.subgraph_name[:] = [graph.name for graph in dict.fromkeys((*node.subgraphs_in(roles), *node.subgraphs))]

    def _port_names(self, node: Node, op: Any) -> None:
        """Name the ports of a new node, and restate its prototype, as GE's own builders do.

        Without a prototype the names are not known, and GE takes them from its own. Made-up ones would mislead it.
        """
        prototype = prototype_of(node)
        lists: dict[str, list[str] | list[int]] = {}
        if prototype is not None:
            inputs = (Port("x"),) if node.role is Role.INPUT else prototype.inputs
            lists |= _prototype_lists(inputs, prototype)
            lists |= ports.name_lists(ports.OUTPUT_NAMES, expand(prototype.outputs, len(node.outputs)))
        elif node.definition is not None:
            inputs = node.definition.ports
        else:
            return
        lists["_opt_input"] = sorted(port.name for port in inputs if port.optional)
        slots = ports.input_ports(node) if prototype and prototype.is_variadic else expand(inputs, len(node.operands))
        lists |= ports.name_lists(ports.INPUT_NAMES, slots)
        if self.old_port_names:
            lists |= ports.name_lists(ports.OLD_INPUT_NAMES, slots)
        for name, value in lists.items():
            if value:
                attributes.encode(op.attr[name], value, None, self.blobs)


def _prototype_lists(inputs: Sequence[Port], prototype: Prototype) -> dict[str, list[str] | list[int]]:
    """The attributes that restate a prototype. An input is 0 if required, 1 if optional and 2 if dynamic."""
    return {
        "_ir_attr_names": list(prototype.kinds),
        "_ir_inputs_key": [port.name for port in inputs],
        "_ir_inputs_value": [2 if port.variadic else int(port.optional) for port in inputs],
        "_ir_outputs_key": [port.name for port in prototype.outputs],
        "_ir_outputs_value": [int(port.variadic) for port in prototype.outputs],
    }


def _input_desc(node: Node, index: int) -> TensorDesc | None:
    """The desc to write for a port; None for one that is unconnected and has none."""
    if index in node.input_descs:
        return node.input_descs[index]
    if node.role is Role.INPUT:
        return node.get_output_desc(0)
    return None if node.operands[index] is None else node.get_input_desc(index)


def _link_to_parent(node: Node, parent: Node, op: Any) -> None:
    """The inputs and outputs of a subgraph state which port of the parent node each stands for."""
    is_new = node.source is None
    if node.role is Role.INPUT and is_new:
        # The first input of a branching node chooses the branch, and is not passed on.
        first = 1 if parent.type in ("If", "Case") else 0
        op.attr[_PARENT_PORT].i = node.frozen_attrs().get(_PARENT_PORT, first + op.attr["index"].i)
    if node.is_output:
        for index, desc in enumerate(op.input_desc):
            if is_new or _PARENT_PORT not in desc.attr:
                desc.attr[_PARENT_PORT].i = index


def _write_edges(node: Node, op: Any) -> bool:
    """Make `op.input` state the node's edges. Returns whether it had to change."""
    slots = [(value.producer.stored_name, value.index) if value and value.producer else None for value in node.operands]
    controls = [(before.stored_name, -1) for before in node.get_in_control_nodes()] if node.control_inputs else []
    stored = edges.canonical(op.input)
    # Old files leave out the entries of trailing slots that are unconnected.
    stored_slots = [edge for edge in stored if edge is None or edge[1] >= 0]
    kept = len(slots) if node.source is None else len(stored_slots)
    while len(slots) > kept and slots[-1] is None:
        slots.pop()
    if stored == [*slots, *controls]:
        return False
    op.input[:] = ["" if edge is None else f"{edge[0]}:{edge[1]}" for edge in (*slots, *controls)]
    return True


def _write_descs(protos: Any, wanted: Sequence[TensorDesc | None], stored: Sequence[Any], is_source: bool) -> None:
    del protos[:]
    for index, desc in enumerate(wanted):
        if desc is None:
            descs.write_unconnected(protos.add())
        else:
            borrowed = index >= len(stored) or desc.source is not stored[index]
            descs.write_desc(protos.add(), desc, borrowed=borrowed, is_source=is_source)


def _write_boundary(graph: Graph, nodes: list[Node], proto: Any) -> None:
    """Keep `GraphDef.input` and `output`, which must name existing nodes, in step."""
    source, output = graph.source, graph.output_node()
    names = {node.source.name: node.stored_name for node in nodes if node.source is not None}

    def followed(entries: Iterable[str]) -> list[str]:
        """The entries under the nodes' present names, without those of removed nodes."""
        parts = (entry.rpartition(":") for entry in entries)
        return [f"{names[name]}:{port}" for name, _, port in parts if name in names]

    inputs = graph.input_nodes()
    has_new_inputs = any(node.source is None or node.held_attrs is not node.file_attrs for node in inputs)
    # A file that leaves the lists empty keeps them so.
    if source is None or (source.input and has_new_inputs):
        proto.input[:] = [f"{node.stored_name}:0" for node in inputs]
    else:
        proto.input[:] = followed(source.input)
    returned = [f"{value.producer.stored_name}:{value.index}" for value in graph.outputs if value.producer]
    if source is None or (output is not None and output.is_implicit):
        is_outdated = True
    elif output is None or not source.output:
        is_outdated = False
    else:
        is_outdated = output.source is None or followed(_data_edges(output.source)) != returned
    proto.output[:] = returned if is_outdated else followed(source.output)


def _data_edges(op: Any) -> list[str]:
    return [entry for entry in op.input if ":-" not in entry]
