"""A graph in another dialect, by way of the portable operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from gerewrite.dialects.ge import onnx_importer
from gerewrite.errors import GerewriteError, SpellingError, WriteError, plural
from gerewrite.ir import edits, order
from gerewrite.ir.attrs import plain
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.operator import building
from gerewrite.ir.value import Value, is_detached
from gerewrite.ops.calls import MALFORMED
from gerewrite.ops.portable import Mismatch


def translate(source: Graph, dialect: str) -> Graph:
    """A new graph that computes the same. Raises `WriteError`, which lists every operator that has no mapping."""
    if source.dialect == dialect:
        return source
    if dialect == "onnx" and source.state.control_edges:
        raise WriteError("ONNX cannot store this graph's control edges")
    target, translator = Graph(source.name or "graph", dialect), _Translator()
    inputs = []
    for value in source.inputs:
        default = value.live_producer().frozen_attrs().get("value")
        # To GE an input that has an initializer is a constant.
        inputs.append(
            target.add_input(_name(value.name, target), TensorDesc(value.dtype, value.shape))
            if default is None
            else target.add_const(default, _name(value.name, target))
        )
    outputs = translator.graph(source, target, dict(zip(source.inputs, inputs, strict=True)))
    if translator.failures:
        lines = "".join(
            f"\n  {type} ({plural(count, 'node')}): {cause}"
            for (type, cause), count in sorted(translator.failures.items())
        )
        raise WriteError(f"these operators have no known mapping to the {dialect} dialect:{lines}")
    for value, name in zip(outputs, source.output_names or [each.name for each in source.outputs], strict=True):
        if dialect == "onnx" and value not in inputs and name not in target.state.value_names:
            value.name = name
    return target.set_outputs(outputs)


def _name(stem: str, graph: Graph) -> str:
    names = graph.state.value_names if graph.dialect == "onnx" else graph.state.node_names
    return names.fresh(stem)


class _Translator:
    def __init__(self) -> None:
        self.failures: Counter[tuple[str, str]] = Counter()

    def graph(self, source: Graph, target: Graph, values: dict[Value, Value]) -> list[Value]:
        """Translate the nodes. Returns the outputs."""
        nodes = order.sort(source)[0]
        initializers = {
            name: k
            for k, name in enumerate(
                sorted(node.name for node in nodes if node.is_implicit and node.role is Role.CONST)
            )
        }
        unnamed = 0
        for node in (node for node in nodes if node.role in (Role.OP, Role.CONST)):
            name = node.name
            if node.is_implicit and target.dialect == "ge":
                name = f"{name}_Initializer_{initializers[name]}"
            elif not name:
                name, unnamed = f"{node.type}_{unnamed}", unnamed + 1
            builder = GraphBuilder(target, None, name)
            try:
                with target.transaction(), building(builder):
                    results = self._node(builder, node, values)
                    if any(value.readers for value in node.outputs[len(results) :]):
                        raise SpellingError("not all of its outputs have a counterpart")
            except (GerewriteError, Mismatch, *MALFORMED) as error:
                cause = (
                    str(error) if isinstance(error, GerewriteError) else "its attributes or inputs have no counterpart"
                )
                self.failures[node.type, cause] += 1
                # Stand-ins let the walk go on, to find the other such operators.
                results = [
                    target.add_input(f"\0{target.state.tick()}", TensorDesc(each.dtype, each.shape))
                    for each in node.outputs
                ]
            values.update(zip(node.outputs, results, strict=False))
            last = results[0].producer if results else None
            if last in builder.created and last.is_present:
                if last.is_implicit:
                    last.name = _name(name, target)
                else:
                    edits.set_node_name(last, target.state.node_names.fresh(name))
        return [values[value] for value in source.outputs]

    def _node(self, builder: GraphBuilder, node: Node, values: dict[Value, Value]) -> Sequence[Value]:
        dialect = node.graph.state.dialect

        def operands(inputs: Sequence[Value | None]) -> list[Any]:
            return [
                None if value is None else builder.const(value.tensor()) if is_detached(value) else values[value]
                for value in inputs
            ]

        if node.role is Role.CONST:
            tensor = dialect.tensor(node)
            if tensor is None or tensor.array() is None:
                raise SpellingError("the file does not hold its value")
            return [builder.const(tensor.detached())]
        lifted, meaning, results = dialect.lift(node), dialect.meaning(node), None
        if node.graph.dialect == "onnx" and not node.domain:
            results = onnx_importer.build(builder, node, lifted, operands, self.graph)
        if (
            results is None
            and meaning is not None
            and (lifted is None or any(value.readers for value in node.outputs[1:]))
        ):
            results = meaning(node, *operands(node.operands))
        elif results is None and lifted is not None:
            count = {"outputs": len(node.outputs)} if lifted[0].name == "Split" else {}
            results = lifted[0](*operands(lifted[1].inputs), **plain(lifted[1].attrs), **count)
        if results is None:
            raise SpellingError("its counterpart is not known")
        return list(results) if isinstance(results, tuple | list) else [results]
