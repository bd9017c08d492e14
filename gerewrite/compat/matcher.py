"""GE's matcher, which is stricter than ours in some ways and laxer in others. What fires here fires there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gerewrite.analysis.attribute_text import text_of
from gerewrite.compat.passes import MatchResult, Pattern, PatternMatcherConfig
from gerewrite.compat.rewriter import way_around
from gerewrite.dialects.ge.prototypes import prototype_of
from gerewrite.errors import plural
from gerewrite.ir.node import Node, Role
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.rewrite.matcher import Match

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
Bound = dict[Any, Any]


class _Miss(Exception):
    """`bound` has what had matched so far."""

    def __init__(self, reason: str, bound: Bound) -> None:
        super().__init__(reason)
        self.reached = sum(isinstance(key, Node) for key in bound)


def relatives(type: str) -> tuple[str, ...]:
    """The type, and those that users take for it."""
    return next((family for family in _FAMILIES if type in family), (type,))


def why_illegal(pattern: Pattern) -> str | None:
    """GE logs this, finds no match, and goes on."""
    graph = pattern._graph
    if not graph.outputs or any(value.producer and value.producer.role is Role.INPUT for value in graph.outputs):
        return "it has no output, or returns an input"
    for node in graph.get_direct_nodes():
        prototype = prototype_of(node)
        if prototype is not None and any(port.variadic for port in (*prototype.inputs, *prototype.outputs)):
            return f"{node.type} has a dynamic input or output"
        if node.control_inputs or node.subgraphs:
            return "it has a control edge or a subgraph"
    return None


class Matcher:
    """Matches one pattern. `miss` has how far the last search got, and why no further."""

    def __init__(self, pattern: Pattern, config: PatternMatcherConfig | None) -> None:
        self.pattern = pattern
        self.config = config or PatternMatcherConfig()
        self.miss: tuple[int, str] | None = None
        self.graph = pattern._graph
        self.outputs = self.graph.outputs
        self.compares_constants = self.config._const_values
        self.compares_attributes = self.config._attributes
        self._roots = [value.live_producer() for value in self.outputs]
        self.root_type = self._roots[0].type

    def match(self, node: Node) -> Match | None:
        """The match whose first output comes from `node`."""
        self.miss = None
        try:
            bound: Bound = {}
            self._node(self._roots[0], node, bound)
            for complete in self._further(1, bound, node):
                try:
                    return self._result(complete)
                except _Miss as miss:
                    self.miss = miss.reached, str(miss)
        except _Miss as miss:
            self.miss = miss.reached, str(miss)
        return None

    def _further(self, index: int, bound: Bound, first: Node) -> Iterator[Bound]:
        if index == len(self._roots):
            yield bound
            return
        root = self._roots[index]
        self.miss = self.miss or (len(bound), f"no {root.type} matches output {index} of the pattern")
        for candidate in [bound[root]] if root in bound else first.graph.find(root.type):
            try:
                self._node(root, candidate, attempt := dict(bound))
            except _Miss:
                continue
            yield from self._further(index + 1, attempt, first)

    def _node(self, wanted: Node, node: Node, bound: Bound) -> None:
        if wanted in bound or any(
            each is node and isinstance(key, Node) and key.role is Role.OP for key, each in bound.items()
        ):
            if bound.get(wanted) is not node:
                raise _Miss(f"{node.label} is not the same {wanted.type} that the pattern has elsewhere", bound)
            return
        if wanted.role is Role.CONST:
            self._const(wanted, node, bound)
            bound[wanted] = node
            return
        # With attributes compared, GE forgets to compare the type of an inner node.
        if node.type != wanted.type and not (
            self.config._attributes
            and wanted not in self._roots
            and _attributes(wanted) == _attributes(node) is not None
        ):
            trap = f"; GE compares type names, so {wanted.type} never matches {node.type}" * (
                node.type in relatives(wanted.type)
            )
            raise _Miss(f"the pattern has {wanted.type}, and the graph {node.label}{trap}", bound)
        if self.config._attributes and (ours := _attributes(wanted) or {}) != (theirs := _attributes(node) or {}):
            key = next(key for key in ours if ours[key] != theirs.get(key))
            raise _Miss(f"{node.label} has {key}={theirs.get(key)}, and the pattern {ours[key]}", bound)
        operands, found = ([port.value for port in each.in_ports] for each in (wanted, node))
        bound[wanted] = node
        if len(operands) != len(found):
            raise _Miss(
                f"{node.label} has {plural(len(found), 'connected input')}, and the pattern {len(operands)}; "
                "in GE an optional input, such as a bias, counts",
                bound,
            )
        before = dict(bound)
        try:
            self._operands(operands, found, bound)
        except _Miss as miss:
            if Trait.COMMUTATIVE not in node.traits or not self._fits(operands, found[::-1], before):
                raise
            raise _Miss(
                f"the operands of {node.label} are swapped: GE matches them only in the pattern's order, "
                "so add a pattern for the other",
                before,
            ) from miss

    def _fits(self, operands: list[Value], found: list[Value], bound: Bound) -> bool:
        """Whether they match, or would but for a related type."""
        try:
            self._operands(operands, found, bound)
        except _Miss as miss:
            if "compares type names" in str(miss):
                raise _Miss(f"{miss}; and the operands are swapped, which GE does not allow for", bound) from None
            return False
        return True

    def _operands(self, operands: list[Value], found: list[Value], bound: Bound) -> None:
        for wanted, value in zip(operands, found, strict=True):
            source, producer = wanted.live_producer(), value.live_producer()
            if source.role is Role.INPUT:
                # For an input that is used twice, GE compares the node and not its port.
                if bound.setdefault(wanted, value).producer is not producer:
                    raise _Miss(
                        f"the pattern uses {wanted.name} twice, and the graph has {value.name!r} and "
                        f"{bound[wanted].name!r} there",
                        bound,
                    )
            elif wanted.index != value.index:
                raise _Miss(
                    f"the graph reads output {value.index} of {producer.label}, and the pattern output {wanted.index}",
                    bound,
                )
            else:
                self._node(source, producer, bound)

    def _const(self, wanted: Node, node: Node, bound: Bound) -> None:
        if node.role is not Role.CONST:
            raise _Miss(f"the pattern has a Const, and the graph {node.label}", bound)
        if self.config._const_values and (ours := text_of(wanted.outputs[0].tensor())) != (
            theirs := text_of(node.outputs[0].tensor())
        ):
            raise _Miss(
                f"{node.label} is {theirs}, and the pattern's {ours}; GE compares dtype, shape and bytes", bound
            )

    def _result(self, bound: Bound) -> Match:
        nodes = list(dict.fromkeys(node for key, node in bound.items() if isinstance(key, Node)))
        exempt = [bound[root] for root in self._roots]
        for node in (node for node in nodes if node not in exempt):
            if outside := [user for value in node.outputs for user, _ in value.readers if user not in nodes]:
                trap = "; GE rejects a match even for a shared Const" * (node.role is Role.CONST)
                raise _Miss(f"{node.label} is also read by {outside[0].label}, outside the match{trap}", bound)
        if any(value.index >= len(bound[root].outputs) for root, value in zip(self._roots, self.outputs, strict=True)):
            raise _Miss(f"{nodes[0].label} lacks an output that the pattern returns", bound)

        def counterpart(value: Value) -> Any:
            return bound[value.producer].outputs[value.index] if value.producer in bound else bound.get(value)

        graph = self.pattern._graph
        result = MatchResult(
            graph.name, nodes, list(map(counterpart, graph.inputs)), list(map(counterpart, self.pattern._captured))
        )
        return Match(
            list(map(counterpart, self.outputs)),
            nodes,
            {"subject": result, "inputs": result._inputs, "around": way_around(nodes)},
        )


def _attributes(node: Node) -> dict[str, str] | None:
    """Those of its prototype, with the defaults filled in."""
    prototype, attrs = prototype_of(node), node.frozen_attrs()
    if prototype is None or node.role is not Role.OP:
        return None
    return {key: text_of(attrs.get(key, prototype.defaults.get(key))) for key in prototype.kinds}
