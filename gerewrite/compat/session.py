"""`ge.session` and `ge.ge_global`, with which GE's graph-building scripts end. Graphs run on the CPU, uncompiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gerewrite.compat.graphs import Graph
from gerewrite.compat.handles import expect, unwrap
from gerewrite.compat.rewriter import SUCCESS
from gerewrite.compat.tensors import Tensor, tensor_of
from gerewrite.errors import GerewriteError, plural
from gerewrite.ir.desc import Array, TensorDesc
from gerewrite.verify.runtime.evaluation import evaluate


class GeApi:
    """Starts and ends GE. Here there is no device to set up, so the options have no effect."""

    @staticmethod
    def ge_initialize(config: Mapping[str, str]) -> int:
        expect(config, dict, "config")
        return SUCCESS

    @staticmethod
    def ge_finalize() -> int:
        return SUCCESS


class Session:
    """Holds graphs by number, and computes their outputs."""

    def __init__(self, options: Mapping[str, str] | None = None) -> None:
        expect(options, dict | None, "options")
        self._graphs: dict[int, Graph] = {}

    def add_graph(self, graph_id: int, add_graph: Graph, options: Mapping[str, str] | None = None) -> int:
        if expect(graph_id, int, "graph_id") in self._graphs:
            raise RuntimeError(f"the session has a graph {graph_id} already")
        self._graphs[graph_id] = expect(add_graph, Graph, "a graph")
        return SUCCESS

    def remove_graph(self, graph_id: int) -> None:
        self._graph(graph_id)
        del self._graphs[graph_id]

    def run_graph(self, graph_id: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = unwrap(self._graph(graph_id))
        if len(expect(inputs, list, "inputs")) != len(graph.inputs):
            raise RuntimeError(f"graph {graph.name!r} takes {plural(len(graph.inputs), 'input')}, not {len(inputs)}")
        feeds = {value.name: _array_of(tensor) for value, tensor in zip(graph.inputs, inputs, strict=True)}
        try:
            results = evaluate(graph, feeds)
        except GerewriteError as error:
            raise RuntimeError(str(error)) from None
        return [tensor_of(array, TensorDesc(array.dtype, array.shape)) for array in results]

    def _graph(self, graph_id: int) -> Graph:
        if graph_id not in self._graphs:
            raise RuntimeError(f"the session has no graph {graph_id}")
        return self._graphs[graph_id]


def _array_of(tensor: Tensor) -> Array:
    array = unwrap(expect(tensor, Tensor, "an input")).array
    if array is None:
        raise RuntimeError("an input has no data")
    return array
