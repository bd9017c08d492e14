"""`ge.graph`: graphs and nodes. Each is a handle, and two handles of one node compare unequal, as in GE."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Self

from gerewrite.compat.tensors import TensorDesc, Uncopyable, expect, from_ge, to_ge
from gerewrite.dialects import formats
from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.prototypes import prototype_of
from gerewrite.dialects.ge.schema import TensorDescriptor
from gerewrite.dialects.wire import Blobs
from gerewrite.errors import GerewriteError
from gerewrite.ir import edits, graph, node
from gerewrite.ir.attrs import freeze
from gerewrite.ir.graph import DumpFormat
from gerewrite.ir.model import Model
from gerewrite.ir.value import Value


class Node(Uncopyable):
    """A node of a graph."""

    _node: node.Node

    def __init__(self) -> None:
        raise RuntimeError("a Node comes from a Graph, and cannot be constructed")

    @classmethod
    def _of(cls, inner: node.Node) -> Self:
        wrapper = cls.__new__(cls)
        wrapper._node = inner
        return wrapper

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def type(self) -> str:
        return self._node.type

    def get_inputs_size(self) -> int:
        return len(self._node.in_ports)

    def get_outputs_size(self) -> int:
        return len(self._node.outputs)

    def get_in_data_nodes_and_port_indexes(self, in_index: int) -> tuple[Node, int]:
        self._node.check_port(in_index, len(self._node.operands), "input")
        value = node.InPort(self._node, in_index).value
        return Node._of(value.live_producer()), value.index

    def get_out_data_nodes_and_port_indexes(self, out_index: int) -> list[tuple[Node, int]]:
        return [(Node._of(use.node), use.index) for use in self._output(out_index).uses]

    def get_in_control_nodes(self) -> list[Node]:
        return list(map(Node._of, self._node.get_in_control_nodes()))

    def get_out_control_nodes(self) -> list[Node]:
        return list(map(Node._of, self._node.get_out_control_nodes()))

    def has_attr(self, attr_name: str) -> bool:
        return expect(attr_name, str, "a name") in self._node.attrs

    def get_attr(self, key: str) -> Any:
        if not self.has_attr(key):
            raise RuntimeError(f"{self._node.label} has no attribute {key!r}")
        return to_ge(self._node.frozen_attrs()[key])

    def set_attr(self, key: str, value: Any) -> None:
        prototype = prototype_of(self._node)
        self._node.attrs[key] = from_ge(value, prototype.kinds.get(key) if prototype else None)

    def get_input_desc(self, index: int) -> TensorDesc:
        desc, (value,) = self._node.get_input_desc(index), self._node.operands[index : index + 1]
        # A desc that GE had not inferred yet, or that holds only a format, has its producer's type.
        if value is not None and (desc.shape is None or desc.dtype is None):
            desc = desc.replace(dtype=value.dtype, shape=value.shape)
        return TensorDesc._of(desc)

    def get_output_desc(self, index: int) -> TensorDesc:
        return TensorDesc._of(self._node.get_output_desc(index))

    def update_input_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        self._node.update_input_desc(index, expect(tensor_desc, TensorDesc, "tensor_desc")._desc)

    def update_output_desc(self, index: int, tensor_desc: TensorDesc) -> None:
        self._node.update_output_desc(index, expect(tensor_desc, TensorDesc, "tensor_desc")._desc)

    def get_input_attr(self, attr_name: str, input_index: int) -> Any:
        return _port_attr(self.get_input_desc(input_index), attr_name)

    def get_output_attr(self, attr_name: str, output_index: int) -> Any:
        return _port_attr(self.get_output_desc(output_index), attr_name)

    def set_input_attr(self, attr_name: str, input_index: int, value: Any) -> None:
        self.update_input_desc(input_index, _with_attr(self.get_input_desc(input_index), attr_name, value))

    def set_output_attr(self, attr_name: str, output_index: int, value: Any) -> None:
        self.update_output_desc(output_index, _with_attr(self.get_output_desc(output_index), attr_name, value))

    def _output(self, index: int) -> Value:
        self._node.check_port(index, len(self._node.outputs), "output")
        return self._node.outputs[index]

    def __repr__(self) -> str:
        return repr(self._node)


def inner(handle: Any) -> node.Node:
    """Our node behind a handle."""
    found: node.Node = expect(handle, Node, "a node")._node
    return found


def _port_attr(desc: TensorDesc, name: str) -> Any:
    stored = desc._desc.source
    if stored is None or expect(name, str, "a name") not in stored.attr:
        raise RuntimeError(f"the port has no attribute {name!r}")
    return to_ge(attributes.decode(stored.attr[name], Blobs()))


def _with_attr(desc: TensorDesc, name: str, value: Any) -> TensorDesc:
    message = TensorDescriptor()
    descs.write_desc(message, desc._desc)
    attributes.encode(message.attr[name], from_ge(value), None, Blobs())
    return desc._set(source=message)


class Graph(Uncopyable):
    """A GE graph."""

    def __init__(self, name: str = "graph") -> None:
        self._graph = graph.Graph(expect(name, str, "a name"), "ge")
        # Subgraphs that no node runs. As in GE, they are gone once the graph is saved and loaded.
        self._loose: list[Graph] = []

    @classmethod
    def _of(cls, inner: graph.Graph) -> Self:
        wrapper = cls.__new__(cls)
        wrapper._graph, wrapper._loose = inner, []
        return wrapper

    @property
    def name(self) -> str:
        return self._graph.name

    def get_all_nodes(self) -> list[Node]:
        return [Node._of(each) for each in self._graph.get_all_nodes() if not each.is_implicit]

    def get_direct_nodes(self) -> list[Node]:
        return [Node._of(each) for each in self._graph.get_direct_nodes() if not each.is_implicit]

    def find_node_by_name(self, name: str) -> Node:
        return Node._of(self._graph.find_node_by_name(name))

    def add_data_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        self._graph.add_data_edge(inner(src_node), src_port_index, inner(dst_node), dst_port_index)

    def add_control_edge(self, src_node: Node, dst_node: Node) -> None:
        self._graph.add_control_edge(inner(src_node), inner(dst_node))

    def remove_edge(self, src_node: Node, src_port_index: int, dst_node: Node, dst_port_index: int) -> None:
        self._graph.remove_edge(inner(src_node), src_port_index, inner(dst_node), dst_port_index)

    def remove_node(self, node: Node) -> None:
        self._graph.remove_node(inner(node))

    def get_all_subgraphs(self) -> list[Graph]:
        return [*map(Graph._of, self._graph.get_all_subgraphs()), *self._loose]

    def get_subgraph(self, name: str) -> Graph | None:
        expect(name, str, "a name")
        return next((each for each in self.get_all_subgraphs() if each.name == name), None)

    def add_subgraph(self, subgraph: Graph) -> None:
        if self.get_subgraph(expect(subgraph, Graph, "subgraph").name) is not None:
            raise RuntimeError(f"graph {self.name!r} has a subgraph {subgraph.name!r} already")
        self._loose.append(subgraph)

    def remove_subgraph(self, name: str) -> None:
        if (found := self.get_subgraph(name)) is None:
            raise RuntimeError(f"graph {self.name!r} has no subgraph {name!r}")
        if (owner := found._graph.parent) is None:
            self._loose.remove(found)
        else:
            del owner.attrs[next(key for key, held in owner.attrs.items() if held is found._graph)]

    def get_attr(self, key: str) -> Any:
        own, stored = self._graph.held_attrs, self._graph.source
        if expect(key, str, "a name") not in own and (stored is None or key not in stored.attr):
            raise RuntimeError(f"graph {self.name!r} has no attribute {key!r}")
        return to_ge(own[key] if key in own else attributes.decode(stored.attr[key], Blobs()))

    def set_attr(self, key: str, value: Any) -> None:
        attrs = {**self._graph.held_attrs, expect(key, str, "a name"): freeze(from_ge(value))}
        edits.set_graph_attrs(self._graph, attrs)

    def dump_to_file(self, format: DumpFormat = DumpFormat.kReadable, suffix: str = "") -> None:
        self._graph.dump_to_file(format, suffix)

    def dump_to_stream(self, format: DumpFormat = DumpFormat.kReadable) -> str:
        from gerewrite.dialects.dumps import dump

        with tempfile.TemporaryDirectory() as folder:
            return dump(self._graph, expect(format, DumpFormat, "format"), "", base=folder).read_text(encoding="utf-8")

    def save_to_air(self, file_path: str) -> None:
        try:
            Model(self._graph.root()).save(expect(file_path, str, "file_path"), "air")
        except GerewriteError as error:
            raise RuntimeError(str(error)) from None

    def load_from_air(self, file_path: str) -> None:
        try:
            self._graph = formats.read(Path(expect(file_path, str, "file_path")))
        except GerewriteError as error:
            raise RuntimeError(str(error)) from None

    def __str__(self) -> str:
        return str(self._graph)
