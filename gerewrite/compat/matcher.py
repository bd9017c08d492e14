"""GE's matcher, which is stricter than ours in some ways and laxer in others. What fires here fires there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from gerewrite.analysis.attribute_text import text_of
from gerewrite.compat.patterns import MatchedRegion, MatcherOptions, PatternGraph
from gerewrite.dialects.ge.prototypes.catalog import prototype_of
from gerewrite.errors import plural
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, control_inputs_of, live_producer, readers_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value

_FAMILIES = [
    ("MatMul", "MatMulV2", "MatMulV3", "BatchMatMul", "BatchMatMulV2"),
    ("Conv2D", "Conv2DV2"),
    ("Div", "RealDiv"),
    ("Gather", "GatherV2", "GatherV2D"),
    ("Transpose", "TransposeD"),
    ("Softmax", "SoftmaxV2"),
    ("Gelu", "GeluV2"),
    ("Const", "Constant"),
]


@dataclass
class _Binding:
    """What has matched so far: the graph's node for each of the pattern's, and its value for each input."""

    nodes: dict[Node, Node] = field(default_factory=dict)
    inputs: dict[Value, Value] = field(default_factory=dict)

    def copy(self) -> _Binding:
        return _Binding(dict(self.nodes), dict(self.inputs))

    def counterpart(self, value: Value) -> Value | None:
        if value.producer in self.nodes:
            return self.nodes[value.producer].outputs[value.index]
        return self.inputs.get(value)


class _Miss(Exception):
    """The pattern does not match. `reached` counts the nodes that did."""

    def __init__(self, reason: str, bound: _Binding) -> None:
        super().__init__(reason)
        self.reached = len(bound.nodes)


class _RelatedTypeMiss(_Miss):
    """The graph has a type that users take for the pattern's, such as MatMulV2 for MatMul."""


def relatives(type: str) -> tuple[str, ...]:
    """The type, and those that users take for it."""
    return next((family for family in _FAMILIES if type in family), (type,))


def why_illegal(pattern: PatternGraph) -> str | None:
    """Why GE cannot match a pattern, if it cannot. GE then logs that, finds no match, and goes on."""
    graph = pattern.graph
    if not graph.outputs or any(value.producer and value.producer.is_input for value in graph.outputs):
        return "it has no output, or returns an input"
    for node in graph.get_direct_nodes():
        prototype = prototype_of(node)
        if prototype is not None and any(port.variadic for port in (*prototype.inputs, *prototype.outputs)):
            return f"{node.type} has a dynamic input or output"
        if control_inputs_of(node) or node.subgraphs:
            return "it has a control edge or a subgraph"
    return None


class Matcher:
    """Matches one pattern. `miss` has how far the last search got, and why no further."""

    def __init__(self, pattern: PatternGraph, options: MatcherOptions) -> None:
        self.pattern = pattern
        self.options = options
        self.miss: tuple[int, str] | None = None
        self.outputs = pattern.graph.outputs
        self._roots = [live_producer(value) for value in self.outputs]
        self.root_type = self._roots[0].type

    def match(self, node: Node) -> MatchedRegion | None:
        """The match whose first output comes from `node`."""
        self.miss = None
        bound = _Binding()
        try:
            self._match_node(self._roots[0], node, bound)
        except _Miss as miss:
            self.miss = miss.reached, str(miss)
            return None
        for complete in self._match_outputs(1, bound, node.graph):
            try:
                return self._result(complete)
            except _Miss as miss:
                self.miss = miss.reached, str(miss)
        return None

    def _match_outputs(self, index: int, bound: _Binding, graph: Graph) -> Iterator[_Binding]:
        """Each way to match the pattern's outputs from `index` on, by backtracking."""
        if index == len(self._roots):
            yield bound
            return
        root = self._roots[index]
        if self.miss is None:
            self.miss = len(bound.nodes) + len(bound.inputs), f"no {root.type} matches output {index} of the pattern"
        candidates = [bound.nodes[root]] if root in bound.nodes else graph.find(root.type)
        for candidate in candidates:
            attempt = bound.copy()
            try:
                self._match_node(root, candidate, attempt)
            except _Miss:
                continue
            yield from self._match_outputs(index + 1, attempt, graph)

    def _match_node(self, wanted: Node, node: Node, bound: _Binding) -> None:
        # One Const of the graph may stand for several of the pattern, but an operator only for one.
        is_taken = any(found is node and other.is_operator for other, found in bound.nodes.items())
        if wanted in bound.nodes or is_taken:
            if bound.nodes.get(wanted) is not node:
                raise _Miss(f"{node.label} is not the same {wanted.type} that the pattern has elsewhere", bound)
            return
        if wanted.is_const:
            self._compare_const(wanted, node, bound)
            bound.nodes[wanted] = node
            return
        self._compare_type(wanted, node, bound)
        if self.options.attributes:
            _compare_attributes(wanted, node, bound)
        bound.nodes[wanted] = node
        operands = [port.value for port in wanted.in_ports]
        found = [port.value for port in node.in_ports]
        if len(operands) != len(found):
            counts = f"{node.label} has {plural(len(found), 'connected input')}, and the pattern {len(operands)}"
            raise _Miss(f"{counts}; in GE an optional input, such as a bias, counts", bound)
        before = bound.copy()
        try:
            self._match_operands(operands, found, bound)
        except _Miss:
            if Trait.COMMUTATIVE in node.traits:
                self._blame_swapped_operands(node, operands, found, before)
            raise

    def _blame_swapped_operands(self, node: Node, operands: list[Value], found: list[Value], bound: _Binding) -> None:
        """Raise a miss that says more, if the operands match in the other order, or would but for a related type."""
        try:
            self._match_operands(operands, found[::-1], bound)
        except _RelatedTypeMiss as miss:
            reason = f"{miss}; and the operands are swapped, which GE does not allow for"
            raise _RelatedTypeMiss(reason, bound) from None
        except _Miss:
            return
        advice = "GE matches them only in the pattern's order, so add a pattern for the other"
        raise _Miss(f"the operands of {node.label} are swapped: {advice}", bound)

    def _match_operands(self, operands: list[Value], found: list[Value], bound: _Binding) -> None:
        for wanted, value in zip(operands, found, strict=True):
            source, producer = live_producer(wanted), live_producer(value)
            if source.is_input:
                # For an input that is used twice, GE compares the node and not its port.
                first = bound.inputs.setdefault(wanted, value)
                if first.producer is not producer:
                    both = f"{value.name!r} and {first.name!r}"
                    raise _Miss(f"the pattern uses {wanted.name} twice, and the graph has {both} there", bound)
            elif wanted.index != value.index:
                read = f"output {value.index} of {producer.label}"
                raise _Miss(f"the graph reads {read}, and the pattern output {wanted.index}", bound)
            else:
                self._match_node(source, producer, bound)

    def _compare_type(self, wanted: Node, node: Node, bound: _Binding) -> None:
        if node.type == wanted.type:
            return
        # With attributes compared, GE forgets to compare the type of an inner node.
        if self.options.attributes and wanted not in self._roots:
            attributes = _attributes(node)
            if attributes is not None and attributes == _attributes(wanted):
                return
        reason = f"the pattern has {wanted.type}, and the graph {node.label}"
        if node.type in relatives(wanted.type):
            trap = f"GE compares type names, so {wanted.type} never matches {node.type}"
            raise _RelatedTypeMiss(f"{reason}; {trap}", bound)
        raise _Miss(reason, bound)

    def _compare_const(self, wanted: Node, node: Node, bound: _Binding) -> None:
        if not node.is_const:
            raise _Miss(f"the pattern has a Const, and the graph {node.label}", bound)
        if not self.options.const_values:
            return
        ours, theirs = text_of(tensor_of(wanted.outputs[0])), text_of(tensor_of(node.outputs[0]))
        if ours != theirs:
            rule = "GE compares dtype, shape and bytes"
            raise _Miss(f"{node.label} is {theirs}, and the pattern's {ours}; {rule}", bound)

    def _result(self, bound: _Binding) -> MatchedRegion:
        nodes = list(dict.fromkeys(bound.nodes.values()))
        roots = [bound.nodes[root] for root in self._roots]
        for node in nodes:
            outside = [reader for value in node.outputs for reader, _ in readers_of(value) if reader not in nodes]
            if outside and node not in roots:
                trap = "; GE rejects a match even for a shared Const" if node.is_const else ""
                raise _Miss(f"{node.label} is also read by {outside[0].label}, outside the match{trap}", bound)
        outputs = []
        for root, value in zip(roots, self.outputs, strict=True):
            if value.index >= len(root.outputs):
                raise _Miss(f"{root.label} lacks an output that the pattern returns", bound)
            outputs.append(root.outputs[value.index])
        inputs = [bound.counterpart(value) for value in self.pattern.graph.inputs]
        captured = [bound.counterpart(value) for value in self.pattern.captured]
        return MatchedRegion(self.pattern.graph.name, nodes, inputs, outputs, captured)


def _compare_attributes(wanted: Node, node: Node, bound: _Binding) -> None:
    ours, theirs = _attributes(wanted) or {}, _attributes(node) or {}
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key):
            raise _Miss(f"{node.label} has {key}={theirs.get(key)}, and the pattern {ours.get(key)}", bound)


def _attributes(node: Node) -> dict[str, str] | None:
    """The text of each attribute of the node's prototype, with the defaults filled in."""
    prototype, attrs = prototype_of(node), attrs_of(node)
    if prototype is None or not node.is_operator:
        return None
    return {key: text_of(attrs.get(key, prototype.defaults.get(key))) for key in prototype.kinds}
