"""`ge.graph`: graphs and nodes. Each is a handle, and two handles of one node compare unequal, as in GE."""

from __future__ import annotations

import tempfile
from pathlib import Path

from gerewrite.compat.handles import Handle, Uncopyable, expect, unwrap, wrap
from gerewrite.compat.tensors import TensorDesc, from_ge, to_ge
from gerewrite.dialects import dumps, formats
from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.prototypes.catalog import prototype_of
from gerewrite.dialects.ge.schema import TensorDescriptor
from gerewrite.errors import GerewriteError
from gerewrite.files.wire import Blobs
from gerewrite.ir import edits, graph, node
from gerewrite.ir.attrs import freeze
from gerewrite.ir.graph import DumpFormat
from gerewrite.ir.internals import (
    attrs_of,
    check_port,
    graph_attrs_of,
    inputs_of,
    is_implicit,
    live_producer,
    message_of,
)
from gerewrite.ir.model import Model
from gerewrite.ir.value import Value


class Node(Handle[node.Node], Uncopyable):
    """A node of a graph."""

    def __init__(self) -> None:
        raise RuntimeError("a Node comes from a Graph, and cannot be constructed")

    @property
    def name(self) -> str:
        return self._target.name

    @property
    def type(self) -> str:
        return self._target.type

    def get_inputs_size(self) -> int:
        return len(self._target.in_ports)

    def get_outputs_size(self) -> int:
        return len(self._target.outputs)

    def get_in_data_nodes_and_port_indexes(self, in_index: int) -> tuple[Node, int]:
        check_port(self._target, in_index, len(inputs_of(self._target)), "input")
        value = node.InPort(self._target, in_index).value
        return wrap(Node, live_producer(value)), value.index

    def get_out_data_nodes_and_port_indexes(self, out_index: int) -> list[tuple[Node, int]]:
        return [(wrap(Node, use.node), use.index) for use in output_of(self, out_index).uses]

    def get_in_control_nodes(self) -> list[Node]:
        return [wrap(Node, each) for each in self._target.get_in_control_nodes()]

    def get_out_control_nodes(self) -> list[Node]:
        return [wrap(Node, each) for each in self._target.get_out_control_nodes()]

    def has_attr(self, attr_name: str) -> bool:
        return expect(attr_name, str, "a name") in self._target.attrs

    def get_attr(self, key: str) -> object:
        if not self.has_attr(key):
            raise RuntimeError(f"{self._target.label} has no attribute {key!r}")
        return to_ge(attrs_of(self._target)[key])

    def set_attr(self, key: str, value: object) -> None:
        prototype = prototype_of(self._target)
        self._target.attrs[key] = from_ge(value, prototype.kinds.get(key) if prototype else None)

    def get_input_desc(self, index: int) -> TensorDesc:
        desc = self._target.get_input_desc(index)
        value = inputs_of(self._target)[index]
        # A desc that GE had not inferred yet, or that holds only a format, has its producer's type.
        if value is not None and (desc.shape is None or desc.dtype is None):
            desc = desc.replace(dtype=value.dtype, shape=value.shape)
        return wrap(TensorDesc, desc)

    def get_output_desc(self, index: int) -> TensorDesc:
        return wrap(TensorDesc, self._target.get_output_desc(index))

    def update_input_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        self._target.update_input_desc(index, unwrap(expect(tensor_desc, TensorDesc, "tensor_desc")))

    def update_output_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        self._target.update_output_desc(index, unwrap(expect(tensor_desc, TensorDesc, "tensor_desc")))

    def get_input_attr(self, attr_name: str, input_index: int) -> object:
        return _port_attr(self.get_input_desc(input_index), attr_name)

    def get_output_attr(self, attr_name: str, output_index: int) -> object:
        return _port_attr(self.get_output_desc(output_index), attr_name)

    def set_input_attr(self, attr_name: str, input_index: int, value: object) -> None:
        self.update_input_desc(input_index, _with_attr(self.get_input_desc(input_index), attr_name, value))

    def set_output_attr(self, attr_name: str, output_index: int, value: object) -> None:
        self.update_output_desc(output_index, _with_attr(self.get_output_desc(output_index), attr_name, value))

    def __repr__(self) -> str:
        return repr(self._target)


def node_of(handle: Node) -> node.Node:
    """Our node behind a handle that a pass has given."""
    return unwrap(expect(handle, Node, "a node"))


def output_of(handle: Node, index: int) -> Value:
    """An output of the node behind a handle."""
    producer = node_of(handle)
    check_port(producer, index, len(producer.outputs), "output")
    return producer.outputs[index]


class Operator(Uncopyable):
    """What GE hands to the callbacks of an ONNX plugin. Those do not run here, so only annotations use this class."""

    def __init__(self) -> None:
        raise RuntimeError("an Operator is given to a callback by GE's ONNX parser, and cannot be constructed")


def _port_attr(desc: TensorDesc, name: str) -> object:
    stored = message_of(unwrap(desc))
    if stored is None or expect(name, str, "a name") not in stored.attr:
        raise RuntimeError(f"the port has no attribute {name!r}")
    return to_ge(attributes.decode(stored.attr[name], Blobs()))


def _with_attr(desc: TensorDesc, name: str, value: object) -> TensorDesc:
    message = TensorDescriptor()
    descs.write_desc(message, unwrap(desc))
    attributes.encode(message.attr[name], from_ge(value), None, Blobs())
    return wrap(TensorDesc, unwrap(desc).replace(_source=message))


class Graph(Handle[graph.Graph], Uncopyable):
    """A GE graph."""

    # Subgraphs that no node runs. As in GE, they are gone once the graph is saved and loaded.
    _unattached: tuple[Graph, ...] = ()

    def __init__(self, name: str = "graph") -> None:
        self._target = graph.Graph(expect(name, str, "a name"), "ge")

    @property
    def name(self) -> str:
        return self._target.name

    def get_all_nodes(self) -> list[Node]:
        return [wrap(Node, each) for each in self._target.get_all_nodes() if not is_implicit(each)]

    def get_direct_nodes(self) -> list[Node]:
        return [wrap(Node, each) for each in self._target.get_direct_nodes() if not is_implicit(each)]

    def find_node_by_name(self, name: str) -> Node:
        return wrap(Node, self._target.find_node_by_name(name))

    def add_data_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        self._target.add_data_edge(node_of(src_node), src_port_index, node_of(dst_node), dst_port_index)

    def add_control_edge(self, src_node: Node, dst_node: Node) -> None:
        self._target.add_control_edge(node_of(src_node), node_of(dst_node))

    def remove_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        self._target.remove_edge(node_of(src_node), src_port_index, node_of(dst_node), dst_port_index)

    def remove_node(self, node: Node) -> None:
        self._target.remove_node(node_of(node))

    def get_all_subgraphs(self) -> list[Graph]:
        attached = [wrap(Graph, each) for each in self._target.get_all_subgraphs()]
        return [*attached, *self._unattached]

    def get_subgraph(self, name: str) -> Graph | None:
        expect(name, str, "a name")
        return next((each for each in self.get_all_subgraphs() if each.name == name), None)

    def add_subgraph(self, subgraph: Graph) -> None:
        if self.get_subgraph(expect(subgraph, Graph, "subgraph").name) is not None:
            raise RuntimeError(f"graph {self.name!r} has a subgraph {subgraph.name!r} already")
        self._unattached = (*self._unattached, subgraph)

    def remove_subgraph(self, name: str) -> None:
        if (found := self.get_subgraph(name)) is None:
            raise RuntimeError(f"graph {self.name!r} has no subgraph {name!r}")
        subgraph = unwrap(found)
        # One that was added may have a parent too, in another graph, which keeps it.
        if any(each is found for each in self._unattached) or subgraph.parent is None:
            self._unattached = tuple(each for each in self._unattached if each is not found)
            return
        attrs = subgraph.parent.attrs
        role = next(key for key, held in attrs.items() if held is subgraph)
        del attrs[role]

    def get_attr(self, key: str) -> object:
        own, stored = graph_attrs_of(self._target), message_of(self._target)
        if expect(key, str, "a name") in own:
            return to_ge(own[key])
        if stored is None or key not in stored.attr:
            raise RuntimeError(f"graph {self.name!r} has no attribute {key!r}")
        return to_ge(attributes.decode(stored.attr[key], Blobs()))

    def set_attr(self, key: str, value: object) -> None:
        attrs = {**graph_attrs_of(self._target), expect(key, str, "a name"): freeze(from_ge(value))}
        edits.set_graph_attrs(self._target, attrs)

    def dump_to_file(self, format: DumpFormat = DumpFormat.kReadable, suffix: str = "") -> None:
        self._target.dump_to_file(format, suffix)

    def dump_to_stream(self, format: DumpFormat = DumpFormat.kReadable) -> str:
        with tempfile.TemporaryDirectory() as folder:
            path = dumps.dump(self._target, expect(format, DumpFormat, "format"), "", base=folder)
            return path.read_text(encoding="utf-8")

    def save_to_air(self, file_path: str) -> None:
        try:
            Model(self._target.root()).save(expect(file_path, str, "file_path"), "air")
        except GerewriteError as error:
            raise RuntimeError(str(error)) from None

    def load_from_air(self, file_path: str) -> None:
        try:
            self._target = formats.read(Path(expect(file_path, str, "file_path")))
        except GerewriteError as error:
            raise RuntimeError(str(error)) from None

    def __str__(self) -> str:
        return str(self._target)
