"""The one loop that goes through a graph and builds its counterpart in another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping, Sequence

from gerewrite.ir.attrs import plain
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, inputs_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value, is_detached

# For each value of the original that has been replayed, what stands for it.
Counterparts = MutableMapping[Value, Value]
# Builds what stands for one node, and returns its outputs. One that nothing reads may be None, or left off the end.
Emit = Callable[[Node], Sequence[Value | None]]


def replay(original: Graph, values: Counterparts, emit: Emit, inputs: Sequence[Value] | None = None) -> list[Value]:
    """Emit the nodes of a graph in running order, and return what stands for its outputs.

    `inputs` stand for the graph's own. Without them, its input nodes are emitted like any other.
    A value that has no counterpart, as one of an outer graph, stands for itself.
    """
    nodes = [node for node in original.topological_order() if not node.is_output]
    if inputs is not None:
        values.update(zip(original.inputs, inputs, strict=True))
        nodes = [node for node in nodes if not node.is_input]
    replay_nodes(nodes, values, emit)
    return [values.get(value, value) for value in original.outputs]


def replay_nodes(nodes: Iterable[Node], values: Counterparts, emit: Emit) -> None:
    """Emit nodes that are in running order."""
    for node in nodes:
        pairs = zip(node.outputs, emit(node), strict=False)
        values.update((old, new) for old, new in pairs if new is not None)


def counterparts(builder: GraphBuilder, operands: Sequence[Value | None], values: Counterparts) -> list[Value | None]:
    """What stands for some operands. One that the dialect keeps as an attribute becomes a constant."""
    found: list[Value | None] = []
    for value in operands:
        if value is None:
            found.append(None)
        elif is_detached(value):
            found.append(builder.const(tensor_of(value)))
        else:
            found.append(values[value])
    return found


def emit_portable(builder: GraphBuilder, node: Node, values: Counterparts) -> list[Value] | None:
    """Build what a node computes from portable operators, in any dialect. Returns None if that is not known.

    `builder` must be the one that is `building`. A node may be one portable operator, or have a meaning that is written
    in several, or both. The meaning then has the further outputs, which the operator may lack.
    """
    dialect = dialect_of(node.graph)
    recognized = dialect.recognize(node)
    needs_further_outputs = any(value.is_read for value in node.outputs[1:])
    # The portable RMSNormalization would need a later opset than its parts do, and so may a Gelu.
    needs_later_opset = node.type == "RmsNorm" or (recognized is not None and not builder.graph.has(recognized[0]))
    prefers_meaning = needs_further_outputs or needs_later_opset
    if (recognized is None or prefers_meaning) and (meaning := dialect.meaning(node)) is not None:
        results = meaning(node, *counterparts(builder, inputs_of(node), values))
    elif recognized is not None:
        op, call = recognized
        count = op.asking_for(len(node.outputs))
        results = op(*counterparts(builder, call.inputs, values), **{**count, **plain(call.attrs)})
    else:
        return None
    if results is None:
        return None
    return list(results) if isinstance(results, tuple | list) else [results]
