"""Cuts a model down while a finding stays."""

import copy
from dataclasses import replace

from .builder import FLOAT, declare


def shrink(case, still_fails):
    """Take each edit that makes the model smaller and keeps it failing, until none does."""
    while True:
        smaller = (replace(case, model=model) for model in edits(case) if weight(model) < weight(case.model))
        better = next(filter(still_fails, smaller), None)
        if better is None:
            return case
        case = better


def weight(model):
    nodes = sum(len(graph.node) for graph in graphs(model.graph))
    return nodes, len(model.graph.output), model.ByteSize()


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def edits(case):
    """Copies of the model, each with one edit. The boldest come first."""
    graph = case.model.graph
    for output in graph.output:
        yield with_outputs(case.model, [output])
    for output in graph.output:
        if others := [other for other in graph.output if other.name != output.name]:
            yield with_outputs(case.model, others)
    for node in graph.node:
        if value := case.values.get(node.output[0]):
            yield with_outputs(case.model, [declare(value)])
    for inner in graphs(graph):
        for node in inner.node:
            for name in node.input:
                if is_same_type(case.values.get(node.output[0]), case.values.get(name)):
                    yield with_bypass(case.model, node.output[0], name)
    for index in range(len(graph.value_info)):
        model = copy.deepcopy(case.model)
        del model.graph.value_info[index]
        yield model


def is_same_type(first, second):
    if not first or not second or first.dtype != second.dtype:
        return False
    # Subgraphs state the length of their integer outputs.
    return first.rank == second.rank if first.dtype == FLOAT else first.dims == second.dims


def with_outputs(model, outputs):
    model = copy.deepcopy(model)
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    return prune(model)


def with_bypass(model, old, new):
    model = copy.deepcopy(model)
    for graph in graphs(model.graph):
        for node in graph.node:
            node.input[:] = [new if name == old else name for name in node.input]
    return prune(model)


def prune(model):
    """Drop what no output needs. Names are unique across the graphs of a generated model."""
    size = None
    while size != model.ByteSize():
        size = model.ByteSize()
        everything = list(graphs(model.graph))
        read = {name for graph in everything for node in graph.node for name in node.input}
        read |= {output.name for graph in everything for output in graph.output}
        called = {node.op_type for graph in everything for node in graph.node}
        for graph in everything:
            retain(graph.node, [not read.isdisjoint(node.output) for node in graph.node])
        for entries in [model.graph.input, model.graph.value_info, *(graph.initializer for graph in everything)]:
            retain(entries, [entry.name in read for entry in entries])
        retain(model.functions, [function.name in called for function in model.functions])
    return model


def retain(entries, wanted):
    for index in reversed(range(len(entries))):
        if not wanted[index]:
            del entries[index]
