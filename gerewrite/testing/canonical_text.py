"""A graph as text that depends on neither the names nor the stored order of its nodes."""

from __future__ import annotations

import difflib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gerewrite.analysis.attribute_text import attributes_of, derived_defaults, text_of
from gerewrite.dialects.table import constant_ints
from gerewrite.errors import printable
from gerewrite.ir import order
from gerewrite.ir.desc import is_float
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    control_inputs_of,
    facts_of,
    inputs_of,
    message_of,
    outer_of,
    output_node_of,
    readers_of,
    subgraphs_in,
    tensor_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value


class Listing:
    """Constants are written where they are read. Those close to one of `like` are written as that one."""

    def __init__(self, graph: Graph, like: Listing | None = None) -> None:
        self.tensors: list[Tensor] = []
        self._like = like.tensors if like else []
        self._names: dict[Value | Node, str] = {}
        self._counts: dict[str, Iterator[int]] = {}
        # By the name of a node: the operands and attributes that its line leaves out, as they have their defaults.
        self._left_out: dict[str, list[str]] = {}
        self.lines = [printable(line) for line in self._graph(graph, "")]

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def matches(self, text: str) -> bool:
        """Whether a stored listing is this one. It may spell out the defaults that follow from shapes."""
        lines = []
        for line in text.splitlines():
            left_out = self._left_out.get(line.partition(" = ")[0].strip(), ())
            lines.append(functools.reduce(lambda rest, part: rest.replace(f", {part}", "", 1), left_out, line))
        return lines == self.lines

    def _graph(self, graph: Graph, indent: str) -> Iterator[str]:
        is_root = outer_of(graph) is None
        for value in sorted(graph.inputs, key=lambda each: each.name) if is_root else graph.inputs:
            self._names[value] = value.name if is_root else self._fresh("arg")
            if value.is_read or not is_root:
                yield f"{indent}{self._names[value]}: {facts_of(value)}"
        for node in _canonical_order(graph):
            if _only_names_an_output(node) and (source := inputs_of(node)[0]) is not None:
                self._names[node.outputs[0]] = self._operand(source)
                continue
            name = self._names[node] = self._fresh(node.type.lower())
            self._names.update({value: f"{name}.{value.index}" if value.index else name for value in node.outputs})
            inputs = list(itertools.dropwhile(lambda value: value is None, reversed(inputs_of(node))))[::-1]
            derived = derived_defaults(node)
            self._left_out[name] = [f"{key}={text_of(value)}" for key, value in derived.items()]
            # In later opsets the axes are the second operand.
            if "axes" in derived and len(inputs) == 2 and constant_ints(inputs[1]) == derived["axes"]:
                self._left_out[name].append(text_of(Tensor.of(derived["axes"], np.dtype(np.int64))))
                inputs.pop()
            attrs = {key: value for key, value in attributes_of(node).items() if not subgraphs_in(node, {key: value})}
            parts = [*map(self._operand, inputs), *(f"{key}={self._text(value)}" for key, value in attrs.items())]
            after = sorted(
                self._names.get(before) or self._operand(before.outputs[0]) for before in control_inputs_of(node)
            )
            line = f"{indent}{name} = {'.'.join(filter(None, (node.domain, node.type)))}({', '.join(parts)})"
            yield f"{line} after {', '.join(after)}" if after else line
            for key, value in sorted(attrs_of(node).items(), key=lambda item: item[0]):
                for subgraph in subgraphs_in(node, {key: value}):
                    yield f"{indent}  {key}:"
                    yield from self._graph(subgraph, f"{indent}    ")
        yield f"{indent}return {', '.join(map(self._operand, graph.outputs))}".rstrip()

    def _fresh(self, stem: str) -> str:
        number = next(self._counts.setdefault(stem, itertools.count()))
        return f"%{stem}{number or ''}"

    def _operand(self, value: Value | None) -> str:
        if value is None:
            return "_"
        return self._text(tensor_of(value)) if value.is_const else self._names.get(value, value.name)

    def _text(self, attribute: Any) -> str:
        if isinstance(attribute, Tensor):
            nearby = (*self._like[len(self.tensors) :][:1], *self._like[:200])
            self.tensors.append(attribute)
            attribute = next((other for other in nearby if _are_close(attribute, other)), attribute)
        return text_of(attribute)


def difference(expected: str, actual: str) -> str:
    """A unified diff of two listings."""
    return "\n".join(
        difflib.unified_diff(expected.splitlines(), actual.splitlines(), "expected", "actual", lineterm="", n=5)
    )


def _are_close(a: Tensor, b: Tensor) -> bool:
    """Whether two constants differ by no more than the rounding of computing them in another order."""
    if a.shape != b.shape or not is_float(a.dtype) or b.dtype is None or a.dtype != b.dtype:
        return False
    x, y = a.array(), b.array()
    rtol = 2e-3 if b.dtype.itemsize < 4 else 1e-6
    return x is not None and y is not None and np.allclose(x.astype("d"), y.astype("d"), rtol, 0, equal_nan=True)


def _only_names_an_output(node: Node) -> bool:
    """ONNX needs an Identity to return an input, or to return one value twice. The IR does not."""
    if node.type != "Identity" or node.graph.dialect != "onnx" or (source := inputs_of(node)[0]) is None:
        return False
    is_taken = (
        source.is_output or source.graph is not node.graph or (source.producer is not None and source.producer.is_input)
    )
    return is_taken and message_of(node) is not None and all(user.is_output for user, _ in readers_of(node.outputs[0]))


def _canonical_order(graph: Graph) -> list[Node]:
    """The operators, depth first from the outputs, and then from what nothing reads."""
    operators = [node for node in graph.get_direct_nodes() if node.is_operator]
    ends = sorted(
        (node for node in operators if next(order.successors(node), None) is None), key=lambda node: node.type
    )
    done: dict[Node, None] = {}
    opened: set[Node] = set()
    stack = [*filter(None, [output_node_of(graph)]), *ends, *operators][::-1]
    while stack:
        if (node := stack[-1]) in opened:
            done[stack.pop()] = None
        else:
            opened.add(node)
            stack += [before for before in reversed(order.predecessors(node)) if before not in opened]
    return [node for node in done if node.is_operator]
