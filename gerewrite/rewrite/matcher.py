"""Finds the ways in which a pattern matches at a node.

Each step is a generator that binds, yields, and unbinds, so that a later failure, or a guard that
declines, goes back to the next alternative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gerewrite.errors import plural
from gerewrite.ir import order
from gerewrite.ir.attrs import plain
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, inputs_of, nodes_by_type, position_of, readers_of, subgraphs_in
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, Operator
from gerewrite.ir.value import Value, detached_const, is_detached
from gerewrite.ops.portable import REQUIRED, Portable
from gerewrite.rewrite import sameness
from gerewrite.rewrite.terms import (
    Apply,
    Capture,
    Key,
    Keyword,
    Literal,
    Named,
    OneOf,
    Output,
    Pattern,
    Plan,
    Term,
    heads,
    plan_of,
)

Steps = Iterator[None]
# A port as the pattern sees it: the node, its operands, and the number among those, or -1 for its attributes.
Port = tuple[Node, Sequence[Value | None], int]
_UNBOUND: Any = object()
# The steps of something that matches in just one way.
_ONCE = (None,)
# The key under which the length of a `*xs` is bound. No parameter can have this name.
_REPEATS = "the number of repeated inputs"
# Attributes that say nothing of what a node computes.
_FREE = frozenset({"index", "num_outputs"})


class Match(NamedTuple):
    """`roots` are the values to replace, and `nodes` all that the pattern's operators matched."""

    roots: list[Value]
    nodes: list[Node]
    captures: dict[str, Any]


class Matcher:
    """With `explaining` set, `miss` holds how far the last search got, and why no further."""

    def __init__(self, pattern: Pattern, *, explaining: bool = False) -> None:
        self.pattern = pattern
        self.explaining = explaining
        self.miss: tuple[int, str] | None = None
        self._feeders: dict[str, set[str] | None] | None = None

    def _start(self, graph: Graph) -> None:
        """Begin a search."""
        self.miss = None
        self._graph = graph
        self._bound: dict[Key, Any] = {}
        self._nodes: dict[Apply, Node] = {}
        # Alternatives ask the same of a node many times in one search.
        self._calls: dict[tuple[Node, Operator], Call | None] = {}
        # How far the search is: 2 for each operator, and 1 for a constant that only has the wrong value.
        self._score = 0
        self._best_score = -1

    def root_types(self, graph: Graph, root: int = 0) -> list[str]:
        """The node types at which a search can start."""
        dialect = dialect_of(graph)
        types = (
            type for head in heads(self.pattern.roots[root]) for type in dialect.native_types(head.op, indirect=True)
        )
        return list(dict.fromkeys(types))

    def may_match(self, node: Node) -> bool:
        """Whether an operand of `node` comes from a type that the pattern has there. Most searches end at that."""
        if self._feeders is None:
            self._feeders = _feeder_types(self.pattern.roots[0], node.graph)
        feeders = self._feeders.get(node.type)
        if feeders is None:
            return True
        for value in inputs_of(node):
            if value is not None and value.producer is not None and value.producer.type in feeders:
                return True
        return False

    def matches(self, node: Node) -> Iterator[Match]:
        """Each match whose first root is an output of `node`. The graph must not change between them."""
        self._start(node.graph)
        has_more_roots = len(self.pattern.roots) > 1
        for value in node.outputs:
            for _ in self._term(self.pattern.roots[0], value, None):
                for roots in self._further_roots([value]) if has_more_roots else ([value],):
                    yield Match(roots, list(dict.fromkeys(self._nodes.values())), self._captures())

    def _captures(self) -> dict[str, Any]:
        bound = self._bound
        captures: dict[str, Any] = {}
        for name, repeated in self.pattern.captures.items():
            if repeated and name not in bound:
                captures[name] = [bound.get((name, k)) for k in range(bound.get(_REPEATS, 0))]
            else:
                captures[name] = bound.get(name)
        return captures

    def _further_roots(self, found: list[Value]) -> Iterator[list[Value]]:
        if len(found) == len(self.pattern.roots):
            yield found
            return
        term = self.pattern.roots[len(found)]
        self._missed(lambda: f"nothing nearby matches output {len(found)} of the pattern, {term}")
        for node in self._candidates(term, len(found)):
            for value in node.outputs:
                if value not in found:
                    for _ in self._term(term, value, None):
                        yield from self._further_roots([*found, value])

    def _candidates(self, term: Term, root: int) -> list[Node]:
        """The nodes that may give another output: those at or shortly after what it shares with the match."""
        graph = self._graph
        types, layer = self.root_types(graph, root), set[Node]()
        for part in term.walk():
            if isinstance(part, Apply) and part in self._nodes:
                layer.add(self._nodes[part])
            elif isinstance(part, Capture) and isinstance(value := self._bound.get(part.key), Value):
                layer.update(user for user, _ in readers_of(value))
        near = set(layer) if layer else {node for type in types for node in nodes_by_type(graph).get(type, ())}
        for _ in range(self.pattern.depth - 1):
            layer = {after for node in layer for after in order.successors(node)} - near
            near |= layer
        return sorted((node for node in near if node.type in types), key=position_of)

    def _term(self, term: Term | None, value: Value | None, port: Port | None) -> Steps:
        if type(term) is Capture and (value is not None or term.optional):
            return self._bind(term.key, value, port)
        if type(term) is Apply and value is not None:
            return self._apply(term, value, 0, port)
        return self._other(term, value, port)

    def _other(self, term: Term | None, value: Value | None, port: Port | None) -> Steps:
        if isinstance(term, OneOf):
            for option in term.parts:
                yield from self._term(option, value, port)
        elif isinstance(term, Named):
            for _ in self._term(term.parts[0], value, port):
                yield from self._bind(term.key, value, port)
        elif isinstance(term, Keyword) and (value is None or value.const is not None):
            yield from self._bind(term.key, _as_attribute(value), port)
        elif term is None or (isinstance(term, Literal) and term.value is None):
            if value is None:
                yield
            else:
                self._missed(lambda: f"{_place(port)} is connected, and the pattern leaves it out")
        elif value is None:
            self._missed(lambda: f"{_place(port)} is not connected")
        elif isinstance(term, Output):
            yield from self._apply(term.apply, value, term.index, port)
        elif isinstance(term, Literal) and port is not None:
            yield from self._literal(term, value, port)
        else:
            self._missed(lambda: f"{_place(port)} is not a constant whose value is known")

    def _literal(self, term: Literal, value: Value, port: Port) -> Steps:
        node, operands, index = port
        why = sameness.why_not_literal(term.value, value, node, [*operands[:index], *operands[index + 1 :]])
        if why is None:
            yield
        else:
            self._missed(lambda: f"{_place(port)} {why}; the pattern has {term}", bonus=int(value.is_const))

    def _bind(self, key: Key, value: object, port: Port | None) -> Steps:
        earlier = self._bound.get(key, _UNBOUND)
        if earlier is _UNBOUND:
            self._bound[key] = value
            yield
            del self._bound[key]
        elif earlier is value or _equal(earlier, value):
            yield
        else:
            self._missed(lambda: f"{_place(port)} is {_shown(value)}, but {key} is already {_shown(earlier)}")

    def _apply(self, term: Apply, value: Value, index: int, port: Port | None) -> Steps:
        node = value.producer
        if term in self._nodes:
            if node is self._nodes[term] and value.index == index:
                yield
            else:
                self._missed(lambda: f"{_place(port)} is not the same {term} that the pattern has elsewhere")
            return
        if node is None or (node.graph is not self._graph and not node.is_const):
            self._missed(lambda: f"{_place(port)} comes from outside this subgraph")
            return
        call = self._calls.get((node, term.op), _UNBOUND)
        if call is _UNBOUND:
            call = self._calls[node, term.op] = dialect_of(node.graph).view(node, term.op)
        if call is None or value.index != index or term.count not in (None, len(node.outputs)):
            # A search tries each output of its first node, and a wrong one is no miss.
            if port is not None or (call is None and value.index == index):
                self._missed(lambda: _not_an_instance(term, value, call, port))
            return
        self._nodes[term] = node
        self._score += 2
        if call.attrs or term.attrs or term.rest is not None:
            for _ in self._attributes(term, node, call):
                yield from self._operands(term, node, call.inputs)
        else:
            yield from self._operands(term, node, call.inputs)
        self._score -= 2
        del self._nodes[term]

    def _operands(self, term: Apply, node: Node, operands: Sequence[Value | None]) -> Steps:
        terms = term.inputs
        if term.variadic is not None:
            yield from self._variadic(term, term.variadic, node, operands)
            return
        if len(operands) != len(terms):
            takes_any_number = isinstance(term.op, Portable) and term.op.variadic and not term.op.domain
            if takes_any_number or any(operands[len(terms) :]):
                count = sum(map(bool, operands))
                self._missed(lambda: f"{node.label} has {plural(count, 'input')}, and the pattern {len(terms)}")
                return
            # Optional inputs at the end may be left out of the node, or of the pattern.
            operands = [*operands, *[None] * len(terms)][: len(terms)]
        plan = self.pattern.plans.get(term)
        # An element of a `*xs` has no plan yet, and an unconnected port does not fit every capture.
        if plan is None or (None in operands and _may_meet_no_operand(plan, operands)):
            plan = plan_of(term)
        bound = self._bound
        is_symmetric = len(operands) == 2 and operands[0] is operands[1]
        for ordering in plan.orderings[:1] if is_symmetric else plan.orderings:
            for _ in self._tested(plan.tested, node, operands, ordering) if plan.tested else _ONCE:
                for port, key in plan.free:
                    bound[key] = operands[ordering[port]]
                yield
                for _, key in plan.free:
                    del bound[key]

    def _tested(
        self,
        terms: Sequence[tuple[int, Term | None]],
        node: Node,
        operands: Sequence[Value | None],
        ordering: Sequence[int],
    ) -> Steps:
        def step(k: int) -> Steps:
            port, term = terms[k]
            return self._term(term, operands[ordering[port]], (node, operands, ordering[port]))

        if len(terms) == 1:
            return step(0)
        # Few operators have more than two operands, and this is quicker than the general way.
        return (None for _ in step(0) for _ in step(1)) if len(terms) == 2 else _all(len(terms), step)

    def _variadic(self, term: Apply, at: int, node: Node, operands: Sequence[Value | None]) -> Steps:
        each, count = term.inputs[at], len(operands) - len(term.inputs) + 1
        assert each is not None
        if count < 0:
            self._missed(lambda: f"{node.label} has too few inputs")
            return
        terms = [*term.inputs[:at], *(each.instance(k) for k in range(count)), *term.inputs[at + 1 :]]
        # All the repeated parts of a pattern have one length, which is bound like a capture.
        for _ in self._bind(_REPEATS, count, (node, operands, at)):
            yield from _all(len(terms), lambda k: self._term(terms[k], operands[k], (node, operands, k)))

    def _attributes(self, term: Apply, node: Node, call: Call) -> Steps:
        attrs, unnamed = _attributes_and_defaults(term, node, call)
        if term.rest is None:
            for key, default in unnamed.items():
                if not _may_be_left_out(key, default, attrs[key], term, node, call):
                    self._missed(functools.partial(_not_the_default, node, key, attrs[key]))
                    return
        keys = list(term.attrs)

        def step(k: int) -> Steps:
            return self._attribute(term.attrs[keys[k]], keys[k], attrs.get(keys[k]), term, node, call)

        for _ in _all(len(keys), step):
            if term.rest is None:
                yield
            else:
                rest = {key: plain(attrs[key]) for key in unnamed if attrs[key] is not None}
                yield from self._bind(term.rest.key, rest, (node, call.inputs, -1))

    def _attribute(self, wanted: Term, key: str, found: Any, term: Apply, node: Node, call: Call) -> Steps:
        if isinstance(wanted, OneOf):
            for option in wanted.parts:
                yield from self._attribute(option, key, found, term, node, call)
        elif isinstance(wanted, Named):
            for _ in self._attribute(wanted.parts[0], key, found, term, node, call):
                yield from self._bind(wanted.key, plain(found), None)
        elif isinstance(wanted, Capture) and wanted.key not in self._bound:
            follows_shape = isinstance(term.op, Portable) and callable(term.op.defaults.get(key))
            if found is None and follows_shape and not wanted.optional:
                self._missed(lambda: f"the {key} of {node.label} follows from a shape that is not known")
            elif found is not None and key in term.positional:
                yield from self._bind(wanted.key, detached_const(node.graph, found), None)
            else:
                yield from self._bind(wanted.key, plain(found), None)
        elif isinstance(wanted, Capture | Literal):
            expected = wanted.value if isinstance(wanted, Literal) else self._bound[wanted.key]
            held = expected.const if isinstance(expected, Value) else expected
            if sameness.same_attribute(key, held, found, node, call.inputs):
                yield
            else:
                self._missed(lambda: f"{node.label} has {key}={_shown(found)}, and the pattern has {_shown(expected)}")
        else:
            self._missed(lambda: f"{key} is an attribute of {node.label}, and the pattern computes it with {wanted}")

    def _missed(self, why: Callable[[], str], bonus: int = 0) -> None:
        """Keep the reason, if the search has never failed further on."""
        if self.explaining and self._score + bonus > self._best_score:
            self._best_score = self._score + bonus
            self.miss = len(self._nodes), why()


def _feeder_types(root: Term, graph: Graph) -> dict[str, set[str] | None]:
    """For each type that the root can have, the types of which one must feed it; None where any may."""
    native_types = dialect_of(graph).native_types
    feeders: dict[str, set[str] | None] = {}
    for head in heads(root):
        required = (heads(term) for term in head.inputs if term is not None and not term.repeated)
        # A reader may make a constant of an attribute, which is then no operand of the node.
        computed = next((each for each in required if each and all(one.op.name != "Const" for one in each)), [])
        wanted = {type for one in computed for type in native_types(one.op, indirect=True)}
        for type in native_types(head.op, indirect=True):
            so_far = feeders.get(type, set())
            feeders[type] = so_far | wanted if computed and so_far is not None else None
    return feeders


def _may_meet_no_operand(plan: Plan, operands: Sequence[Value | None]) -> bool:
    return any(operands[ordering[port]] is None for ordering in plan.orderings for port, _ in plan.free)


def _all(count: int, start: Callable[[int], Steps]) -> Steps:
    """Yield for each way in which all `count` steps succeed. It does not recurse: a Concat may have thousands."""
    stack: list[Steps] = []
    while True:
        if len(stack) == count:
            yield
        else:
            stack.append(start(len(stack)))
        # Advance the last step. One that has no more ways is dropped, and the one before it advances.
        while stack and next(stack[-1], _UNBOUND) is _UNBOUND:
            stack.pop()
        if not stack:
            return


def _as_attribute(constant: Value | None) -> object:
    """A constant input as an attribute would hold it: scalars and integers in Python's own types."""
    array = None if constant is None else constant.const
    if array is not None and (array.ndim == 0 or array.dtype.kind in "iu"):
        return array.tolist()
    return array


def _attributes_and_defaults(term: Apply, node: Node, call: Call) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The node's attributes with their defaults filled in, and the default of each that the pattern does not name."""
    op = term.op
    if isinstance(op, Portable):
        unnamed = [key for key in call.attrs if key not in term.attrs]
        return call.attrs, {key: op.default(key, call.inputs) if key in op.defaults else None for key in unnamed}
    definition = dialect_of(node.graph).definition(node)
    if definition is not None:
        defaults = {key: each for key, each in definition.items() if not subgraphs_in(node, {key: call.attrs.get(key)})}
    elif term.rest is not None:
        # Of an opaque operator nothing can be left to a default, but everything can be passed on.
        defaults = {key: None for key in call.attrs if not key.startswith("_")}
    else:
        defaults = {}
    return {**defaults, **call.attrs}, {key: default for key, default in defaults.items() if key not in term.attrs}


def _may_be_left_out(key: str, default: object, found: object, term: Apply, node: Node, call: Call) -> bool:
    """Whether a node with this attribute matches a pattern that does not name it."""
    if default is REQUIRED or key in _FREE or (default is None and _is_implied(term.op, key, node, call)):
        return True
    return sameness.same_attribute(key, default, found, node, call.inputs)


def _is_implied(op: Operator, key: str, node: Node, call: Call) -> bool:
    """Whether an attribute that has no default here may be left out of a pattern all the same."""
    if isinstance(op, Portable):
        return key == "kernel_shape"
    twin = dialect_of(node.graph).recognize(node)
    if twin is None or key not in twin[0].defaults:
        return key in dialect_of(node.graph).required(node)
    default = twin[0].default(key, twin[1].inputs)
    return default is REQUIRED or sameness.same_attribute(key, default, twin[1].attrs[key], node, call.inputs)


def _equal(a: Any, b: Any) -> bool:
    """Whether two captured things that are not one object are the same all the same."""
    if isinstance(a, Value) or isinstance(b, Value):
        # A constant that a reader has made of an attribute is a new object each time.
        is_comparable = isinstance(a, Value) and isinstance(b, Value) and (is_detached(a) or is_detached(b))
        return is_comparable and a.const is not None and a.dtype == b.dtype and _equal(a.const, b.const)
    return np.array_equal(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else bool(a == b)


def _place(port: Port | None) -> str:
    if port is None:
        return "it"
    node, _, index = port
    return node.label if index < 0 else f"input {index} of {node.label}"


def _shown(thing: object) -> str:
    return repr(thing.name) if isinstance(thing, Value) else f"{plain(thing)!r:.60}"


def _not_an_instance(term: Apply, value: Value, call: Call | None, port: Port | None) -> str:
    node = value.producer
    assert node is not None
    if call is not None:
        return f"{_place(port)} is output {value.index} of the {len(node.outputs)} that {node.label} has"
    if node.type in dialect_of(node.graph).native_types(term.op, indirect=True):
        return f"{node.label} is not a plain {term.op!r}: its attributes, layout or inputs give it another meaning"
    return f"{_place(port)} comes from {node.label}, not from {term}"


def _not_the_default(node: Node, key: str, found: object) -> str:
    return f"{node.label} has {key}={_shown(found)}, and the pattern leaves it at its default"
