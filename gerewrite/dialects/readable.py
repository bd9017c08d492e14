"""GE's readable dump, for both dialects: one line per node, without descs or control edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from gerewrite.errors import printable
from gerewrite.ir.desc import is_float
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, graphs_in, readers_of, subgraphs_in
from gerewrite.ir.node import Node
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value

_SHOWN_ELEMENTS = 6


def render(graph: Graph) -> str:
    """The graph, then its subgraphs depth first."""
    return "\n\n".join("\n".join(map(printable, _lines(each))) for each in graphs_in(graph))


def _lines(graph: Graph) -> Iterator[str]:
    nodes = [node for node in graph.get_direct_nodes() if not node.is_output]
    parts = [value for node in nodes if len(node.outputs) > 1 for value in node.outputs]
    elements = {value: f"ret_{count}" if count else "ret" for count, value in enumerate(parts)}

    def name(value: Value) -> str:
        if value in elements:
            return f"%{elements[value]}"
        if value.producer is not None and len(value.producer.outputs) == 1:
            return f"%{_node_name(value.producer)}"
        return f"%{value.name}"

    yield f'graph("{graph.name}"):'
    for node in nodes:
        own = _node_name(node)
        yield f"  %{own} : [#users={len(node.outputs)}] = Node[type={node.type}] ({_details(node, name)})"
        if len(node.outputs) > 1:
            for value in node.outputs:
                yield f"  {name(value)} : [#users={len(readers_of(value))}] = get_element[node=%{own}]({value.index})"
    if outputs := [name(value) for value in graph.outputs]:
        numbered = (f"output_{index}={output}" for index, output in enumerate(outputs))
        yield ""
        yield f"  return ({outputs[0] if len(outputs) == 1 else ', '.join(numbered)})"


def _details(node: Node, name: Callable[[Value], str]) -> str:
    """A node's inputs and attributes, if it has any."""
    dialect = dialect_of(node.graph)
    ports, attrs = dialect.printed(node)
    inputs = []
    for index, value in enumerate(node.inputs):
        if value is not None:
            port = ports[index] if index < len(ports) and ports[index] else f"_input_{index}"
            inputs.append(f"{port}={name(value)}")
    subgraphs = {key: value for key, value in attrs_of(node).items() if subgraphs_in(node, {key: value})}
    texts = {key: _text(value, dialect) for key, value in {**subgraphs, **attrs}.items()}
    shown = [f"{key}: {text}" for key, text in texts.items() if text not in ('""', "{}")]
    details = []
    if inputs:
        details.append(f"inputs = ({', '.join(inputs)})")
    if shown:
        details.append(f"attrs = {{{', '.join(shown)}}}")
    return ", ".join(details)


def _node_name(node: Node) -> str:
    return str(node.name or (node.outputs[0].name if node.outputs else node.type))


def _text(value: object, dialect: Dialect) -> str:
    if isinstance(value, list):
        return f"{{{', '.join(_text(item, dialect) for item in value)}}}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:.6f}" if isinstance(value, float) else str(value)
    if isinstance(value, str | bytes):
        return f'"{value if isinstance(value, str) else value.decode(errors="backslashreplace")}"'
    if isinstance(value, np.dtype):
        return dialect.dtype_name(value)
    if isinstance(value, Graph):
        return f"%{value.name}"
    return _elements(value, dialect) if isinstance(value, Tensor) else "<not_supported>"


def _elements(tensor: Tensor, dialect: Dialect) -> str:
    array = tensor.array()
    if array is None or not array.size:
        return "<empty>"
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        return "<not_supported>"
    flat = array.reshape(-1)
    half = _SHOWN_ELEMENTS // 2
    ends = [flat] if flat.size <= _SHOWN_ELEMENTS else [flat[:half], flat[-half:]]
    items = [(end.astype(float) if is_float(end.dtype) else end).tolist() for end in ends]
    return f"[{' ... '.join(' '.join(_text(item, dialect) for item in end) for end in items)}]"
