"""`ge.passes`: patterns, their matches, and the options of the matcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeVar

from gerewrite.compat.es import GraphBuilder, TensorHolder, producer_of
from gerewrite.compat.es_operators import Outputs
from gerewrite.compat.graphs import Graph, Node, node_of, output_of
from gerewrite.compat.handles import Handle, expect, unwrap, wrap
from gerewrite.ir import graph as ir_graph
from gerewrite.ir import node as ir_node
from gerewrite.ir.internals import live_producer, position_of
from gerewrite.ir.value import Value

F = TypeVar("F", bound=Callable[..., object])
_PATTERN_MARK = "_is_ge_pattern"


@dataclass(frozen=True)
class NodeIo:
    """One output of a node."""

    node: Node
    index: int = 0


def _node_io(value: Value) -> NodeIo:
    return NodeIo(wrap(Node, live_producer(value)), value.index)


@dataclass
class PatternGraph:
    """What a `Pattern` holds."""

    graph: ir_graph.Graph
    captured: list[Value] = field(default_factory=list)


class Pattern(Handle[PatternGraph]):
    """A graph to look for, and the tensors of it that a match reports."""

    def __init__(self, graph: Graph) -> None:
        self._target = PatternGraph(unwrap(expect(graph, Graph, "a pattern's graph")))

    def capture_tensor(self, source: TensorHolder | Node | NodeIo, index: int | None = None) -> Self:
        if isinstance(source, TensorHolder):
            source = NodeIo(producer_of(source), unwrap(source).value.index)
        elif not isinstance(source, NodeIo):
            source = NodeIo(expect(source, Node, "what is captured"))
        if node_of(source.node).graph is not self._target.graph:
            raise RuntimeError(f"{source.node.name!r} is not in the pattern")
        self._target.captured.append(output_of(source.node, source.index if index is None else index))
        return self

    def get_captured_tensors(self) -> list[NodeIo]:
        return [_node_io(value) for value in self._target.captured]


create_pattern = Pattern


def create_replacement(graph: Graph) -> Graph:
    """Check that it is a graph, and return it."""
    return expect(graph, Graph, "a replacement")


@dataclass
class MatchedRegion:
    """What a `MatchResult` holds. An input or a capture is None if the match never reached it."""

    pattern_name: str
    nodes: list[ir_node.Node]
    inputs: list[Value | None]
    outputs: list[Value]
    captured: list[Value | None]
    is_valid: bool = True


class MatchResult(Handle[MatchedRegion]):
    """One match. It is valid during the hook only."""

    def get_matched_nodes(self) -> list[Node]:
        return [wrap(Node, node) for node in sorted(self._region().nodes, key=position_of)]

    def get_captured_tensor(self, index: int) -> NodeIo:
        captured = self._region().captured
        value = captured[index] if 0 <= expect(index, int, "an index") < len(captured) else None
        if value is None:
            raise RuntimeError(f"the pattern captures no tensor {index}")
        return _node_io(value)

    def get_pattern_graph_name(self) -> str:
        return self._region().pattern_name

    def _region(self) -> MatchedRegion:
        if not self._target.is_valid:
            raise RuntimeError("a MatchResult is valid only during the hook that was given it")
        return self._target

    def __repr__(self) -> str:
        return f"MatchResult({self._target.pattern_name}: {', '.join(node.label for node in self._target.nodes)})"


class MatcherOptions(NamedTuple):
    """What the matcher compares besides types and edges."""

    const_values: bool = False
    attributes: bool = False


class PatternMatcherConfig(Handle[MatcherOptions]):
    """The options of the matcher."""

    def __init__(self) -> None:
        self._target = MatcherOptions()

    def is_enable_const_value_match(self) -> bool:
        return self._target.const_values

    def is_enable_ir_attr_match(self) -> bool:
        return self._target.attributes


class PatternMatcherConfigBuilder:
    """Makes a `PatternMatcherConfig`."""

    _options = MatcherOptions()

    def enable_const_value_match(self) -> Self:
        self._options = self._options._replace(const_values=True)
        return self

    def enable_ir_attr_match(self) -> Self:
        self._options = self._options._replace(attributes=True)
        return self

    def build(self) -> PatternMatcherConfig:
        return wrap(PatternMatcherConfig, self._options)


class PatternInputs:
    """The `inputs` of a pattern or a replacement. Asking for one creates it, and all before it."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._created: list[TensorHolder] = []

    def __getitem__(self, index: int | slice) -> TensorHolder | list[TensorHolder]:
        if isinstance(index, slice):
            count = index.stop
            is_allowed = count is not None and count >= 0 and (index.start or 0) >= 0 and index.step in (None, 1)
        else:
            count = expect(index, int, "an index") + 1
            is_allowed = index >= 0
        if not is_allowed:
            raise ValueError("inputs take an index from 0, or a slice with an end and no step")
        self._created += [self._builder.create_input(k) for k in range(len(self._created), count)]
        return self._created[index]

    def __iter__(self) -> Iterator[TensorHolder]:
        raise TypeError("inputs have no end to iterate to; take inputs[:n]")


def graph_of(result: object, builder: GraphBuilder) -> Graph:
    """What a pattern or a replacement in the form of an expression returns, as a graph."""
    if isinstance(result, Graph):
        return result
    given = list(result) if isinstance(result, list | tuple | Outputs) else [result]
    outputs = [each for each in given if isinstance(each, TensorHolder)]
    if not outputs or len(outputs) < len(given):
        raise TypeError(f"expected a TensorHolder, a list of them or a Graph, not {result!r:.60}")
    return builder.build_and_reset(outputs)


def pattern(method: F) -> F:
    """Mark `method(self, inputs)` as a pattern. It captures every input, and then its outputs."""
    setattr(method, _PATTERN_MARK, True)
    return method


def pattern_methods(cls: type) -> dict[str, Callable[..., object]]:
    """The marked methods of the class itself, in the order of their definition."""
    return {name: member for name, member in vars(cls).items() if hasattr(member, _PATTERN_MARK)}
