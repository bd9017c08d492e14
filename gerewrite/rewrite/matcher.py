"""Finds the ways in which a pattern matches at a node.

The search works off a list of goals. Each is a step and its arguments, and a step returns the goals that are left.
Where there are alternatives, a step notes the others, so that a later failure, or a guard that declines, goes back to
them. Nothing recurses, since a Concat may have thousands of operands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gerewrite.errors import plural
from gerewrite.ir import order
from gerewrite.ir.attrs import plain
from gerewrite.ir.builder import ROLES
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
    Ordering,
    Output,
    Pattern,
    Plan,
    Term,
    heads,
    plan_of,
)

# A linked list, of which None is the end. A link has a method of `Matcher`, its three arguments, and the rest.
Goals: TypeAlias = "tuple[Callable[..., Goals], Any, Any, Any, Goals] | None"
# A port as the pattern sees it: the node, its operands, and the number among those, or -1 for its attributes.
Port = tuple[Node, Sequence[Value | None], int]
# A node, and the call that the pattern takes it for.
Instance = tuple[Node, Call]
_UNBOUND: Any = object()
_NO_WAY_LEFT: Any = object()
# The key under which the length of a `*xs` is bound. No parameter can have this name.
_REPEATS = "the number of repeated inputs"
# Likewise for the outputs of a pattern that has several.
_ROOTS = "the values to replace"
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
        self._types: dict[Term | None, set[str] | None] = {}
        # The state of a search. To go back is to drop the latest entries of the first two.
        self._bound: dict[Key, Any] = {}
        self._nodes: dict[Apply, Node] = {}
        self._alternatives: list[tuple[Goals, int, int]] = []
        # Alternatives ask the same of a node many times in one search.
        self._calls: dict[tuple[Node, Operator], Call | None] = {}
        # How far it has got: 2 for each operator, and 1 for a constant that only has the wrong value.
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
        self.miss, self._best_score, self._graph, self._calls = None, -1, node.graph, {}
        terms = self.pattern.roots
        for value in node.outputs:
            self._bound, self._nodes, self._alternatives = {}, {}, []
            rest: Goals = (Matcher._further_root, 1, (value,), None, None) if len(terms) > 1 else None
            goals = self._term(terms[0], value, None, rest)
            while goals is not _NO_WAY_LEFT:
                if goals is None:
                    yield self._match(value)
                    goals = self._fail()
                else:
                    step, first, second, third, rest = goals
                    goals = step(self, first, second, third, rest)

    def _match(self, root: Value) -> Match:
        bound, pattern = self._bound, self.pattern
        captures: dict[Any, Any] = pattern.no_captures | bound
        if len(captures) > len(pattern.captures):
            # The search has bound more than names: further roots, or the elements of a `*xs`.
            captures = {name: captures[name] for name in pattern.captures}
        for name in pattern.lists:
            if name not in bound:
                captures[name] = [bound.get((name, k)) for k in range(bound.get(_REPEATS, 0))]
        return Match([*bound.get(_ROOTS, (root,))], [*dict.fromkeys(self._nodes.values())], captures)

    def _first_of(self, ways: Sequence[Goals]) -> Goals:
        """Go on in the first of some ways, and keep the others for later."""
        for goals in ways[:0:-1]:
            self._alternatives.append((goals, len(self._bound), len(self._nodes)))
        return ways[0] if ways else self._fail()

    def _fail(self, why: str | bool = False, bonus: int = 0) -> Goals:
        """Go back to the latest alternative. A caller puts the reason in words only when explaining."""
        if isinstance(why, str):
            self._note_miss(why, bonus)
        if not self._alternatives:
            return _NO_WAY_LEFT  # type: ignore[no-any-return]
        goals, bindings, operators = self._alternatives.pop()
        while len(self._bound) > bindings:
            self._bound.popitem()
        while len(self._nodes) > operators:
            self._nodes.popitem()
        return goals

    def _note_miss(self, why: str, bonus: int = 0) -> None:
        """Keep the reason, if the search has never failed further on."""
        if (score := 2 * len(self._nodes) + bonus) > self._best_score:
            self._best_score = score
            self.miss = len(self._nodes), why

    def _further_root(self, number: int, found: tuple[Value, ...], _: None, rest: Goals) -> Goals:
        if number == len(self.pattern.roots):
            return self._bind(_ROOTS, found, None, rest)
        term = self.pattern.roots[number]
        if self.explaining:
            self._note_miss(f"nothing nearby matches output {number} of the pattern, {term}")
        ways: list[Goals] = []
        for node in self._candidates(term, number):
            for value in node.outputs:
                if value not in found:
                    further = Matcher._further_root, number + 1, (*found, value), None, rest
                    ways.append((Matcher._term, term, value, None, further))
        return self._first_of(ways)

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

    def _term(self, term: Term | None, value: Value | None, port: Port | None, rest: Goals) -> Goals:
        if type(term) is Apply and value is not None:
            return self._apply(term, value, 0, port, rest)
        if type(term) is Capture and (value is not None or term.optional):
            return self._bind(term.key, value, port, rest)
        if isinstance(term, OneOf):
            options = [option for option in term.parts if self._may_be(option, value)]
            return self._first_of([(Matcher._term, option, value, port, rest) for option in options])
        if isinstance(term, Named):
            return self._term(term.parts[0], value, port, (Matcher._bind, term.key, value, port, rest))
        if isinstance(term, Keyword) and (value is None or value.const is not None):
            return self._bind(term.key, _as_attribute(value), port, rest)
        if term is None or (isinstance(term, Literal) and term.value is None):
            if value is None:
                return rest
            return self._fail(self.explaining and f"{_place(port)} is connected, and the pattern leaves it out")
        if value is None:
            return self._fail(self.explaining and f"{_place(port)} is not connected")
        if isinstance(term, Output):
            return self._apply(term.apply, value, term.index, port, rest)
        if isinstance(term, Literal) and port is not None:
            return self._literal(term, value, port, rest)
        return self._fail(self.explaining and f"{_place(port)} is not a constant whose value is known")

    def _literal(self, term: Literal, value: Value, port: Port, rest: Goals) -> Goals:
        node, operands, index = port
        why = sameness.why_not_literal(term.value, value, node, [*operands[:index], *operands[index + 1 :]])
        if why is None:
            return rest
        return self._fail(self.explaining and f"{_place(port)} {why}; the pattern has {term}", int(value.is_const))

    def _bind(self, key: Key, value: object, port: Port | None, rest: Goals) -> Goals:
        earlier = self._bound.setdefault(key, value)
        if earlier is value or _equal(earlier, value):
            return rest
        why = self.explaining and f"{_place(port)} is {_shown(value)}, but {key} is already {_shown(earlier)}"
        return self._fail(why)

    def _apply(self, term: Apply, value: Value, index: int, port: Port | None, rest: Goals) -> Goals:
        node = value.producer
        if term in self._nodes:
            if node is self._nodes[term] and value.index == index:
                return rest
            why = self.explaining and f"{_place(port)} is not the same {term} that the pattern has elsewhere"
            return self._fail(why)
        if node is None or (node.graph is not self._graph and not node.is_const):
            return self._fail(self.explaining and f"{_place(port)} comes from outside this subgraph")
        call = self._calls.get((node, term.op), _UNBOUND)
        if call is _UNBOUND:
            call = self._calls[node, term.op] = dialect_of(self._graph).view(node, term.op)
        if call is None or value.index != index or (term.count is not None and term.count != len(node.outputs)):
            # A search tries each output of its first node, and a wrong one is no miss.
            is_miss = self.explaining and (port is not None or (call is None and value.index == index))
            return self._fail(is_miss and _not_an_instance(term, value, call, port))
        self._nodes[term] = node
        if call.attrs or term.attrs or term.rest is not None:
            return self._attributes(term, (node, call), (Matcher._operands, term, node, call.inputs, rest))
        return self._operands(term, node, call.inputs, rest)

    def _operands(self, term: Apply, node: Node, operands: Sequence[Value | None], rest: Goals) -> Goals:
        if term.variadic is not None:
            return self._variadic(term, term.variadic, node, operands, rest)
        count = len(term.inputs)
        if len(operands) != count:
            takes_any_number = isinstance(term.op, Portable) and term.op.variadic and not term.op.domain
            if takes_any_number or any(operands[count:]):
                connected = plural(sum(map(bool, operands)), "input")
                return self._fail(self.explaining and f"{node.label} has {connected}, and the pattern {count}")
            # Optional inputs at the end may be left out of the node, or of the pattern.
            operands = [*operands, *[None] * count][:count]
        plan = self.pattern.plans.get(term)
        # An element of a `*xs` has no plan yet, and an unconnected port does not fit every capture.
        if plan is None or (None in operands and _may_meet_no_operand(plan, operands)):
            plan = plan_of(term)
        if len(plan) > 1 and (count > 2 or operands[0] is not operands[1]):
            for ordering in plan[:0:-1]:
                goals = Matcher._in_order, ordering, node, operands, rest
                self._alternatives.append((goals, len(self._bound), len(self._nodes)))
        return self._in_order(plan[0], node, operands, rest)

    def _in_order(self, ordering: Ordering, node: Node, operands: Sequence[Value | None], rest: Goals) -> Goals:
        for index, term in reversed(ordering.tested):
            if not self._may_be(term, operands[index]):
                return self._fail()
            rest = Matcher._term, term, operands[index], (node, operands, index), rest
        for index, key in ordering.free:
            self._bound[key] = operands[index]
        return rest

    def _may_be(self, term: Term | None, value: Value | None) -> bool:
        """Whether the value comes from a type that the term can stand for. Most ways end here, unless explaining."""
        types = self._types.get(term, _UNBOUND)
        if types is _UNBOUND:
            types = self._types[term] = None if self.explaining else _producer_types(term, self._graph)
        return types is None or value is None or (value.producer is not None and value.producer.type in types)

    def _variadic(self, term: Apply, at: int, node: Node, operands: Sequence[Value | None], rest: Goals) -> Goals:
        each, count = term.inputs[at], len(operands) - len(term.inputs) + 1
        assert each is not None
        if count < 0:
            return self._fail(self.explaining and f"{node.label} has too few inputs")
        terms = [*term.inputs[:at], *map(each.instance, range(count)), *term.inputs[at + 1 :]]
        rest = Matcher._in_order, Ordering(list(enumerate(terms)), ()), node, operands, rest
        # All the repeated parts of a pattern have one length, which is bound like a capture.
        return self._bind(_REPEATS, count, (node, operands, at), rest)

    def _attributes(self, term: Apply, instance: Instance, rest: Goals) -> Goals:
        node, call = instance
        attrs, unnamed = _attributes_and_defaults(term, node, call)
        if term.rest is None:
            for key, default in unnamed.items():
                if not _may_be_left_out(key, default, attrs[key], term, node, call):
                    return self._fail(self.explaining and _not_the_default(node, key, attrs[key]))
        else:
            others = {key: plain(attrs[key]) for key in unnamed if attrs[key] is not None}
            rest = Matcher._bind, term.rest.key, others, (node, call.inputs, -1), rest
        for key, wanted in reversed([*term.attrs.items()]):
            rest = Matcher._attribute, wanted, (term, key, attrs.get(key)), instance, rest
        return rest

    def _attribute(self, wanted: Term, attribute: tuple[Apply, str, Any], instance: Instance, rest: Goals) -> Goals:
        """`attribute` has the operator's term, the attribute's name, and its value in the node."""
        term, key, found = attribute
        node, call = instance
        if isinstance(wanted, OneOf):
            return self._first_of([(Matcher._attribute, option, attribute, instance, rest) for option in wanted.parts])
        if isinstance(wanted, Named):
            rest = Matcher._bind, wanted.key, plain(found), None, rest
            return self._attribute(wanted.parts[0], attribute, instance, rest)
        if isinstance(wanted, Capture) and wanted.key not in self._bound:
            follows_shape = isinstance(term.op, Portable) and callable(term.op.defaults.get(key))
            if found is None and follows_shape and not wanted.optional:
                why = self.explaining and f"the {key} of {node.label} follows from a shape that is not known"
                return self._fail(why)
            is_operand = found is not None and key in term.positional
            return self._bind(wanted.key, detached_const(node.graph, found) if is_operand else plain(found), None, rest)
        if not isinstance(wanted, Capture | Literal):
            why = f"{key} is an attribute of {node.label}, and the pattern computes it with {wanted}"
            return self._fail(self.explaining and why)
        expected = wanted.value if isinstance(wanted, Literal) else self._bound[wanted.key]
        held = expected.const if isinstance(expected, Value) else expected
        if sameness.same_attribute(key, held, found, node, call.inputs):
            return rest
        why = self.explaining and f"{node.label} has {key}={_shown(found)}, and the pattern has {_shown(expected)}"
        return self._fail(why)


def _producer_types(term: Term | None, graph: Graph) -> set[str] | None:
    """The types of the nodes whose outputs a term can stand for; None if it can be any."""
    if isinstance(term, Literal):
        return {type for type, role in ROLES.items() if role.is_const}
    if isinstance(term, Apply):
        return set(dialect_of(graph).native_types(term.op, indirect=True))
    if not isinstance(term, OneOf | Named | Output):
        return None
    options = [_producer_types(part, graph) for part in term.parts]
    return None if None in options else set().union(*filter(None, options))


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
    return any(operands[index] is None for ordering in plan for index, _ in ordering.free)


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
