"""Writes a graph as a builder function, for a regression test."""

from __future__ import annotations

import keyword
import math
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

from gerewrite.analysis.attribute_text import attributes_of
from gerewrite.ir import order
from gerewrite.ir.desc import Array
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, definition_of, facts_of, inputs_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value


def regression_test(graph: Graph, pass_name: str, options: dict[str, str], target: str = "onnx") -> str:
    """A test that fails as long as the pass is wrong on this graph."""
    writer = _Writer()
    body = [*writer.graph(graph), f"return {', '.join(map(writer.names.__getitem__, graph.outputs))}"]
    name = pass_name if _is_name(pass_name) else "the_pass"
    keywords = f'dialects=["{graph.dialect}"]'
    if graph.opset:
        keywords += f", opset={graph.opset}"
    if options:
        keywords += f", options={options!r}"
    if target != "onnx":
        keywords += f", target={target!r}"
    imports = ["    import numpy as np"] if any("np." in line for line in body) else []
    return "\n".join(
        [
            f"def test_{name}_regression():",
            *imports,
            "    from gerewrite import op",
            "    from gerewrite.testing import assert_sound",
            "",
            "    def graph(b):",
            *(f"        {line}" for line in body),
            "",
            f"    assert_sound({name}, graph, {keywords})",
        ]
    )


class _Writer:
    def __init__(self) -> None:
        self.names: dict[Value | Graph, str] = {}
        self._taken = {"b", "op", "np", "graph", "getattr", "float"}

    def graph(self, graph: Graph) -> Iterator[str]:
        for node in order.sort(graph)[0]:
            for subgraph in node.subgraphs:
                yield f"with b.subgraph({subgraph.name!r}) as {self._name(subgraph, 'branch')}:"
                yield from (f"    {line}" for line in self.graph(subgraph))
                results = ", ".join(self.names[value] for value in subgraph.outputs)
                yield f"    {self.names[subgraph]}.set_outputs([{results}])"
            if not node.is_output and node.outputs:
                call = self._call(node)
                stem = node.name if not node.is_operator else node.type
                yield f"{', '.join(self._name(value, stem) for value in node.outputs)} = {call}"
        for node in graph.get_direct_nodes():
            for before in node.get_in_control_nodes():
                ends = (f"{self.names[each.outputs[0]]}.producer" for each in (before, node))
                yield f"b.graph.add_control_edge({', '.join(ends)})"

    def _call(self, node: Node) -> str:
        value = node.outputs[0]
        if node.is_input:
            default = attrs_of(node).get("value")
            rest = "" if default is None else f", default={self._literal(default)}"
            return f"b.input({node.name!r}, {str(facts_of(value))!r}{rest})"
        if node.is_const:
            return f"b.const({self._literal(tensor_of(value))})"
        inputs = ["None" if each is None else self.names[each] for each in inputs_of(node)]
        while inputs and inputs[-1] == "None":
            inputs.pop()
        attrs = {key: self._literal(each) for key, each in attributes_of(node).items()}
        arguments = [*inputs, *(f"{key}={text}" for key, text in attrs.items() if _is_name(key))]
        if odd := [f"{key!r}: {text}" for key, text in attrs.items() if not _is_name(key)]:
            arguments.append(f"**{{{', '.join(odd)}}}")
        if len(node.outputs) > 1:
            arguments.append(f"outputs={len(node.outputs)}")
        return f"{_operator(node)}({', '.join(arguments)})"

    def _literal(self, value: object) -> str:
        if isinstance(value, Graph):
            return self.names[value]
        if isinstance(value, np.dtype):
            return f'np.dtype("{value.name}")'
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, Tensor) and (array := value.array()) is not None:
            return _array(array)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        # Anything else has no literal, and its `repr` may hold a model's text as it is.
        return repr(value if isinstance(value, int | float | str | bytes | None) else str(value))

    def _name(self, thing: Value | Graph, stem: str) -> str:
        name = re.sub(r"\W+", "_", str(stem), flags=re.ASCII).strip("_").lower()
        name = name if _is_name(name) else f"v_{name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self.names[thing] = name
        return name


def _operator(node: Node) -> str:
    if definition_of(node) and _is_name(node.type):
        return node.type
    home = f"op.{node.graph.dialect}"
    if node.domain:
        home += f".domain({node.domain!r})"
    return f"{home}.{node.type}" if _is_name(node.type) else f"getattr({home}, {node.type!r})"


def _array(array: Array) -> str:
    if not array.size:
        return f'np.zeros({array.shape}, "{array.dtype.name}")'
    if array.dtype == object:
        return f'np.array({array.tolist()!r}, "object")'
    text = np.array2string(array, 10**6, separator=", ", threshold=10**6, floatmode="unique")
    elements = re.sub(r"\b(nan|inf)\b", r"np.\1", " ".join(text.split()))
    return f'np.array({elements}, "{array.dtype.name}")'


def _is_name(text: object) -> bool:
    """Whether text can stand in code as a name, and is then that very name. Python normalises names."""
    if not isinstance(text, str) or keyword.iskeyword(text) or text == "__debug__":
        return False
    return text.isidentifier() and unicodedata.is_normalized("NFKC", text)
