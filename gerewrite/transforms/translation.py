"""A graph in another dialect, by way of the portable operators."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence

from gerewrite.analysis.signature import output_names
from gerewrite.dialects.ge.spellings import onnx_importer
from gerewrite.dialects.onnx import ascend_types
from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.errors import GerewriteError, GerewriteWarning, SpellingError, WriteError, plural
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, attrs_of, dialect_of, inputs_of, is_implicit, live_producer, role_of, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import building
from gerewrite.ir.replay import counterparts, emit_portable, replay
from gerewrite.ir.value import Value
from gerewrite.ops import op
from gerewrite.ops.calls import MALFORMED
from gerewrite.ops.portable import Mismatch
from gerewrite.transforms.importer_limits import importer_objections

# A warning names this many inputs.
_NAMED = 4


def translate(source: Graph, dialect: str) -> Graph:
    """A new graph that computes the same. Raises `WriteError`, which lists every operator that has no mapping."""
    if source.dialect == dialect:
        return source
    if dialect == "onnx" and state_of(source).control_edges:
        raise WriteError("ONNX cannot store this graph's control edges")
    target = Graph(source.name or "graph", dialect)
    inputs = [_translated_input(value, target) for value in source.inputs]
    if fixed := [repr(value.name) for value, new in zip(source.inputs, inputs, strict=True) if new.is_const]:
        named = ", ".join(fixed[:_NAMED]) + (" and others" if len(fixed) > _NAMED else "")
        warnings.warn(f"GE has no optional inputs, so the default of {named} is now a constant", GerewriteWarning, 3)
    translator = _Translator()
    outputs = translator.graph(source, target, dict(zip(source.inputs, inputs, strict=True)))
    if translator.failures:
        lines = "".join(
            f"\n  {type} ({plural(count, 'node')}): {cause}"
            for (type, cause), count in sorted(translator.failures.items())
        )
        raise WriteError(f"these operators have no known mapping to the {dialect} dialect:{lines}")
    for (type, caveat), nodes in translator.caveats.items():
        where = nodes[0].label if len(nodes) == 1 else f"{type} ({plural(len(nodes), 'node')})"
        message = f"{where}: the conversion keeps the meaning, but by its published source {caveat}"
        warnings.warn(message, GerewriteWarning, 3)
    for value, name in zip(outputs, output_names(source), strict=True):
        if dialect == "onnx" and value not in inputs and name not in state_of(target).value_names:
            value.name = name
    return target.set_outputs(outputs)


def _translated_input(value: Value, target: Graph) -> Value:
    name = _name(value.name, target)
    default = attrs_of(live_producer(value)).get("value")
    if default is not None:
        # To GE an input that has an initializer is a constant.
        return target.add_const(default, name)
    return target.add_input(name, TensorDesc(value.dtype, value.shape))


def _name(stem: str, graph: Graph) -> str:
    names = state_of(graph).value_names if graph.dialect == "onnx" else state_of(graph).node_names
    return names.fresh(stem)


class _Translator:
    """`failures` counts the nodes that could not be translated, by type and cause.

    `caveats` has the nodes that GE's own importer would treat differently, by type and difference.
    """

    def __init__(self) -> None:
        self.failures: Counter[tuple[str, str]] = Counter()
        self.caveats: dict[tuple[str, str], list[Node]] = {}

    def graph(self, source: Graph, target: Graph, values: dict[Value, Value]) -> list[Value]:
        """Translate the nodes, and return the outputs. `values` has the inputs already."""
        names = _node_names(source, target)

        def emit(node: Node) -> Sequence[Value]:
            if node.is_input:
                return []
            builder = GraphBuilder(target, None, names[node])
            results = self._node_or_stand_ins(builder, node, values)
            last = results[0].producer if results else None
            if last in builder.created and not last.is_removed:
                _rename(last, names[node])
            return results

        return replay(source, values, emit)

    def _node_or_stand_ins(self, builder: GraphBuilder, node: Node, values: dict[Value, Value]) -> Sequence[Value]:
        target = builder.graph
        try:
            with target.transaction(), building(builder):
                results = self._node(builder, node, values)
                pairs = itertools.zip_longest(node.outputs, results[: len(node.outputs)])
                if any(old.is_read for old, new in pairs if new is None):
                    raise SpellingError("not all of its outputs have a counterpart")
                return results
        except GerewriteError as error:
            self.failures[node.type, str(error)] += 1
        except (Mismatch, *MALFORMED):
            self.failures[node.type, "its attributes or inputs have no counterpart"] += 1
        # Stand-ins let the walk go on, to find the other such operators.
        descs = [TensorDesc(value.dtype, value.shape) for value in node.outputs]
        return [target.add_input(f"\0{state_of(target).tick()}", desc) for desc in descs]

    def _node(self, builder: GraphBuilder, node: Node, values: dict[Value, Value]) -> Sequence[Value]:
        dialect = dialect_of(node.graph)
        if node.is_const:
            tensor = dialect.tensor(node)
            if tensor is None or tensor.array() is None:
                raise SpellingError("the file does not hold its value")
            return [builder.const(tensor.detached())]
        results: Sequence[Value] | Value | None = None
        if isinstance(dialect, OnnxDialect) and dialect.is_ascend_type(node):
            results = ascend_types.add_in_ge(node, builder, counterparts(builder, inputs_of(node), values)).outputs
            self._note(node)
        elif node.graph.dialect == "onnx" and not node.domain:
            results = onnx_importer.build(
                builder, node, dialect.recognize(node), lambda inputs: counterparts(builder, inputs, values), self.graph
            )
            self._note(node)
        elif node.graph.dialect == "ge" and node.type == "If" and not node.domain:
            results = self._branches(builder, node, values)
        if results is None:
            results = emit_portable(builder, node, values)
        if results is None:
            raise SpellingError("its counterpart is not known")
        return [results] if isinstance(results, Value) else list(results)

    def _note(self, node: Node) -> None:
        """atc reports what it refuses. But quantisation comes out here as arithmetic, which needs a word."""
        for reason, kind in importer_objections(node):
            if kind == "misread" or node.type in ("QuantizeLinear", "DequantizeLinear"):
                self.caveats.setdefault((node.type, reason), []).append(node)

    def _branches(self, builder: GraphBuilder, node: Node, values: dict[Value, Value]) -> Sequence[Value]:
        """GE's If passes its further inputs to the branches. In ONNX the branches capture them."""
        operands = counterparts(builder, inputs_of(node), values)
        condition = operands[0]
        if condition is None or condition.shape != ():
            raise SpellingError("its condition is not known to be a scalar")
        branches = {}
        for role in ("then_branch", "else_branch"):
            source = attrs_of(node)[role]
            captured = {}
            for position, value in enumerate(source.inputs, 1):
                port = attrs_of(live_producer(value)).get("_parent_node_index", position)
                captured[value] = values[inputs_of(node)[port]]
            branch = builder.graph.new_subgraph(source.name or role)
            results = self.graph(source, branch, captured)
            # Each output of an ONNX subgraph needs a node of that graph, and of its own.
            for position, value in enumerate(results):
                if value.graph is not branch or value.is_const or value in results[:position]:
                    results[position] = GraphBuilder(branch).call(op.Identity, [value], {})
            branches[role] = branch.set_outputs(results)
        flag = condition if condition.dtype == bool else op.Cast(condition, to=bool)
        return builder.node("If", [flag], branches, len(node.outputs)).outputs


def _node_names(source: Graph, target: Graph) -> dict[Node, str]:
    """The name of each operator and constant in the translation. They are those that GE's ONNX parser gives."""
    nodes = [node for node in source.topological_order() if role_of(node) in (Role.OP, Role.CONST)]
    initializers = sorted(node.name for node in nodes if is_implicit(node))
    ranks = {name: rank for rank, name in enumerate(initializers)}
    unnamed = itertools.count()
    names = {}
    for node in nodes:
        if is_implicit(node) and target.dialect == "ge":
            names[node] = f"{node.name}_Initializer_{ranks[node.name]}"
        else:
            names[node] = node.name or f"{node.type}_{next(unnamed)}"
    return names


def _rename(node: Node, name: str) -> None:
    if is_implicit(node):
        node.name = _name(name, node.graph)
    else:
        edits.set_node_name(node, state_of(node.graph).node_names.fresh(name))
