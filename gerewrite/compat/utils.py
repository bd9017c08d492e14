"""`ge.utils`."""

from __future__ import annotations

from gerewrite.compat.graphs import Graph, Node, node_of
from gerewrite.compat.handles import expect, unwrap
from gerewrite.compat.tensors import dims_of
from gerewrite.errors import plural
from gerewrite.ir.internals import facts_of, type_fault_of


class GeUtils:
    """Helpers for passes."""

    @staticmethod
    def infer_shape(graph: Graph, input_shapes: list[list[int]]) -> None:
        """Give the graph's inputs these shapes. Its other descs follow, and nothing is folded."""
        target = unwrap(expect(graph, Graph, "graph"))
        listed = expect(input_shapes, list, "input_shapes")
        shapes = [dims_of(expect(shape, list, "a shape")) for shape in listed]
        if len(shapes) != len(target.inputs):
            has = plural(len(target.inputs), "input")
            raise RuntimeError(f"graph {target.name!r} has {has}, and is given {plural(len(shapes), 'shape')}")
        with target.transaction():
            for value, shape in zip(target.inputs, shapes, strict=True):
                value.shape = shape
            for node in target.get_all_nodes():
                for value in node.outputs:
                    facts_of(value)
                if type_fault_of(node) is not None:
                    raise RuntimeError(f"the shapes of {node.label} cannot be inferred: {type_fault_of(node)}")

    @staticmethod
    def check_node_support_on_aicore(node: Node) -> tuple[bool, str]:
        """Only the vendor's kernels can tell, and an unknown answer must not read as yes."""
        return False, f"without CANN it is not known whether an AI Core runs {node_of(node).label}"
