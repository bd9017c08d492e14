"""An ONNX or Caffe graph in GE's messages, under its own operator names. That is for dumps: GE could not compile it."""

from __future__ import annotations

import contextlib
from typing import Any

from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, ORIGIN_KEYS, TENSORS_KEY
from gerewrite.dialects.ge.schema import ModelDef
from gerewrite.errors import SpellingError
from gerewrite.files.wire import Blobs
from gerewrite.ir import order
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, attrs_of, dialect_of, graphs_in, role_of, stored_name_of, stream_of
from gerewrite.ir.node import Node
from gerewrite.ir.state import Names
from gerewrite.ir.value import Value

_TYPES = {Role.INPUT: "Data", Role.CONST: "Const", Role.OUTPUT: "NetOutput"}


def build_model(root: Graph, *, weights: bool) -> tuple[Any, Blobs]:
    """The message, and the bytes that it only points to."""
    model, blobs = ModelDef(), Blobs()
    graphs = graphs_in(root)
    taken = Names[object]()
    titles = {graph: _claim(taken, graph.name or "graph") for graph in graphs}
    for graph in graphs:
        _Writer(graph, titles, blobs, weights).write(model.graph.add(name=titles[graph]))
    return model, blobs


def _claim(taken: Names[object], stem: str) -> str:
    name = taken.fresh(stem)
    taken.add(name, object())
    return name


def _captured(node: Node) -> list[Value]:
    """What a node's subgraphs read from outside. In GE those are further inputs."""
    return list(dict.fromkeys(order.reads(node)[len(node.in_ports) :]))


class _Writer:
    def __init__(self, graph: Graph, titles: dict[Graph, str], blobs: Blobs, weights: bool) -> None:
        self.graph = graph
        self.titles = titles
        self.blobs = blobs
        self.weights = weights
        self.taken = Names[object]()
        self.names: dict[Node, str] = {}
        self.entries: dict[Value | None, str] = {}

    def write(self, proto: Any) -> None:
        nodes, parent = order.sort(self.graph)[0], self.graph.parent
        # Nodes that have a name get it before a nameless one can take it.
        for node in sorted(nodes, key=lambda node: not stored_name_of(node)):
            stem = node.name or (node.outputs[0].name if node.outputs else "Node_Output") or node.type
            name = self.names[node] = _claim(self.taken, stem)
            self.entries.update({value: f"{name}:{value.index}" for value in node.outputs})
        for index, value in enumerate(_captured(parent) if parent else ()):
            op = proto.op.add(name=_claim(self.taken, value.name), type="Data", id=len(proto.op))
            op.attr["index"].i = len(self.graph.inputs) + index
            op.attr["_parent_node_index"].i = len(parent.inputs if parent else ()) + index
            _write_desc(op.output_desc.add(), value)
            self.entries[value] = f"{op.name}:0"
        for node in nodes:
            op = proto.op.add(name=self.names[node], type=_TYPES.get(role_of(node), node.type), id=len(proto.op))
            self._node(node, op)
        proto.input.extend(self.entries[value] for value in self.graph.inputs)
        proto.output.extend(self.entries[value] for value in self.graph.outputs if value in self.entries)

    def _node(self, node: Node, op: Any) -> None:
        dialect = dialect_of(self.graph)
        op.has_out_attr = True
        op.stream_id = dialect.stream_id(node) if stream_of(node) is None else stream_of(node)
        for value in (*node.inputs, *(_captured(node) if node.subgraphs else ())):
            op.input.append(self.entries.get(value, ""))
            _write_desc(op.input_desc.add(), value)
        op.input.extend(f"{self.names[before]}:-1" for before in node.get_in_control_nodes())
        for value in node.outputs:
            _write_desc(op.output_desc.add(), value)
        op.subgraph_name.extend(self.titles[subgraph] for subgraph in node.subgraphs)
        if node.is_operator:
            attrs = {
                **attrs_of(node),
                DOMAIN_KEY: node.domain or ("ai.onnx" if dialect.name == "onnx" else dialect.name),
            }
            attrs = {key: held for key, held in attrs.items() if self.weights or key != "blobs"}
            attrs |= {key: list(listed) for key, listed in zip(ORIGIN_KEYS, node.origin or (), strict=False)}
        elif node.is_const:
            attrs = {"value": dialect.tensor(node)} if self.weights else {}
        else:
            attrs = {key: value for key, value in attrs_of(node).items() if key == "index"}
        tensors = [value.name for value in node.outputs]
        if dialect.names_values and tensors not in ([], [op.name]):
            attrs[TENSORS_KEY] = tensors
        for key, held in attrs.items():
            if attributes.kind_of(held) is not None:
                try:
                    attributes.encode(op.attr[key], held, None, self.blobs)
                except SpellingError:
                    del op.attr[key]


def _write_desc(proto: Any, value: Value | None) -> None:
    descs.write_unconnected(proto)
    if value is not None:
        # A dtype that is unknown, or that GE lacks, is DT_UNDEFINED.
        descs.write_desc(proto, TensorDesc(None, value.shape, "ND"))
        if value.dtype is not None:
            with contextlib.suppress(SpellingError):
                proto.dtype = descs.wire_code(value.dtype)
