"""Cuts a model down to a region. It edits the model, so the nodes that stay are as they were."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

import numpy as np

from gerewrite.errors import EditError, GerewriteWarning
from gerewrite.ir import edits, order, surgery
from gerewrite.ir.clone import clone
from gerewrite.ir.desc import Array, TensorDesc
from gerewrite.ir.dims import Shape, format_dim, is_unknown, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    desc_of,
    dialect_of,
    facts_of,
    input_descs_of,
    live_producer,
    output_node_of,
    readers_of,
    state_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms.step import check_step, refuse_unverified
from gerewrite.verify import CheckSettings, Relation
from gerewrite.verify.models.relations import Arrays, RunGraph


def keep_nodes(graph: Graph, nodes: Sequence[Node], checks: CheckSettings) -> ModelCheck:
    """Keep these nodes. What they read becomes inputs or stays constant, and what others read of them, outputs."""
    kept = dict.fromkeys(node for node in nodes if not node.is_output)
    outputs = []
    for node in kept:
        is_unread = not any(value.is_read for value in node.outputs)
        for value in node.outputs:
            is_read_outside = any(order.enclosing(user, graph) not in kept for user, _ in readers_of(value))
            if is_read_outside or (is_unread and value.index == 0):
                outputs.append(value)
    return _checked_cut(graph, kept, (), outputs, checks)


def keep_between(graph: Graph, sources: Sequence[Value], targets: Sequence[Value], checks: CheckSettings) -> ModelCheck:
    """Keep what computes `targets` from `sources`, and from any other inputs of the model that they need."""
    kept: dict[Node, None] = {}
    reached = set()
    stack = list(targets)
    while stack:
        value = stack.pop()
        reached.add(value)
        node = value.producer
        if value not in sources and node is not None and node not in kept and not _is_known(value):
            kept[node] = None
            stack += order.reads(node)
    if unused := [value.name for value in sources if value not in reached]:
        raise EditError(f"{[value.name for value in targets]} cannot be computed from {unused[0]!r}")
    return _checked_cut(graph, kept, sources, targets, checks)


def _is_known(value: Value) -> bool:
    """Whether a computed shape is fixed, so that a constant can stand for it."""
    return not value.is_const and value.elements is not None and all(isinstance(each, int) for each in value.elements)


def _checked_cut(
    graph: Graph, kept: dict[Node, None], sources: Collection[Value], outputs: Sequence[Value], checks: CheckSettings
) -> ModelCheck:
    """Fed what the model computes at its inputs, the region must give what the model computes at its outputs."""
    if not outputs:
        raise EditError("the region has no output; name one with --to")
    model = clone(graph)
    up_to_outputs = _up_to(model, [value.name for value in outputs])
    old_names = _cut(graph, kept, sources, outputs)
    fed = {value.name: name for value, name in old_names.items() if not value.is_const}
    up_to_inputs = _up_to(model, list(fed.values()))

    def compute(run: RunGraph, inputs: Arrays) -> list[Array]:
        inner = run(up_to_inputs, inputs) if fed else []
        return run(graph, {**inputs, **dict(zip(fed, inner, strict=True))})

    region = Relation([up_to_inputs, graph] if fed else [graph], compute)
    check = check_step(up_to_outputs, region, checks, "the region does not give what it gives in the model")
    # Its nodes are the model's own. Only a constant that comes from inference could make it wrong.
    if check.verdict == "unverified" and len(fed) < len(old_names):
        refuse_unverified("the region", check.detail, checks)
    return check


def _up_to(model: Graph, names: Sequence[str]) -> Graph:
    """A copy that has these tensors as its outputs."""
    copy = clone(model)
    return copy.set_outputs([copy.value(name) for name in names])


def _cut(
    graph: Graph, kept: dict[Node, None], sources: Collection[Value], outputs: Sequence[Value]
) -> dict[Value, str]:
    """Returns the new inputs and constants, each with the name of the tensor that it stands for."""
    read = [value for node in kept for value in order.reads(node)]
    names_values = dialect_of(graph).names_values
    needed = dict.fromkeys((*sources, *read, *outputs))
    # Types are inferred now, while all that they follow from is still there.
    for value in needed:
        facts_of(value)

    # What is needed and not computed in the region gets a stand-in: an input, or a constant.
    stand_ins: dict[Value, Value] = {}
    for value in needed:
        node = value.producer
        if node is None:
            continue
        stays = value not in sources and (node in kept or value.is_const)
        if stays or node.is_input:
            kept[node] = None
        else:
            stand_ins[value] = _stand_in(graph, value, is_input=value in sources)
    names = {value: value.name for value in stand_ins}
    descs = [TensorDesc(value.dtype, _shape_of(value)) for value in outputs]
    for value, new in stand_ins.items():
        for user, port in list(readers_of(value)):
            if order.enclosing(user, graph) in kept:
                edits.set_input(user, port, new)
        kept[live_producer(new)] = None
    graph.set_outputs([stand_ins.get(value, value) for value in outputs])
    for node in reversed(graph.topological_order()):
        if node not in kept and not node.is_output:
            surgery.drop(node)

    # With the originals gone, the stand-ins can take their names.
    for value, new in stand_ins.items():
        name = names[value]
        if names_values and value.producer in kept:
            value.name = f"{name}_unused"
        new.name = name if names_values else state_of(graph).node_names.fresh(name.replace(":", "_"))
    inputs = [stand_ins.get(value, value) for value in sources]
    graph.set_inputs(dict.fromkeys((*inputs, *graph.inputs)))
    if names_values and (output := output_node_of(graph)):
        edits.set_input_descs(output, {**dict(enumerate(descs)), **input_descs_of(output)})
    for value in (*graph.inputs, *graph.outputs):
        if _shape_of(value) is None:
            warnings.warn(f"the rank of {value.name!r} is not known; --shape may help", GerewriteWarning, 2)
    return {new: names[value] for value, new in stand_ins.items()}


def _shape_of(value: Value) -> Shape | None:
    """An input or an output needs a rank. If inference has none, the file's will do, but its sizes may be stale."""
    desc = desc_of(value)
    stated = None if desc is None else desc.shape
    if value.shape is None and stated is not None:
        return tuple(unknown_dim() for _ in stated)
    return value.shape


def _stand_in(graph: Graph, value: Value, *, is_input: bool) -> Value:
    name = f"\0cut {state_of(graph).tick()}"
    if not is_input and _is_known(value):
        return graph.add_const(np.array(value.elements, value.dtype).reshape(value.shape), name)
    if value.dtype is None and dialect_of(graph).names_values:
        raise EditError(f"the dtype of {value.name!r} is not known, so it cannot become an input")
    desc = live_producer(value).get_output_desc(value.index)
    # In a file of its own, an expression over sizes is just a name.
    dims = _shape_of(value)
    shape = dims and [dim if isinstance(dim, int) or is_unknown(dim) else format_dim(dim) for dim in dims]
    return graph.add_input(name, desc.replace(shape=shape))
