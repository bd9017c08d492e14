"""A class of GE's as one of our passes, run in GE's way and checked in ours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from gerewrite.compat import graphs, importing, patterns, rewriter
from gerewrite.compat.es import GraphBuilder
from gerewrite.compat.handles import unwrap, wrap
from gerewrite.compat.matcher import Matcher, relatives, why_illegal
from gerewrite.compat.passes import (
    DecomposePass,
    FusionBasePass,
    PassContext,
    PassStage,
    PatternFusionPass,
    descriptor_of,
    matcher_options,
)
from gerewrite.compat.patterns import MatchResult, Pattern
from gerewrite.errors import ArgumentError, EditError, RuntimeUnavailableError
from gerewrite.ir import builder
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, graphs_in, members_of, position_of, role_of, state_of
from gerewrite.ir.journal import SourceLine
from gerewrite.ir.node import Node
from gerewrite.ir.operator import active_builder
from gerewrite.ir.value import Value
from gerewrite.rewrite import splice
from gerewrite.rewrite.driver import Driver
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.pass_frame import raised
from gerewrite.rewrite.passes import STAGES, Context, GraphPass, Pass
from gerewrite.rewrite.replacement import Rewrite
from gerewrite.rewrite.rules import Declined, Rule


@functools.cache
def adapt(cls: type) -> tuple[Pass, str]:
    """The pass, and its stage. A class may state `preserves` and `tolerance`, which GE ignores."""
    if not issubclass(cls, FusionBasePass):
        raise ArgumentError(f"{cls.__name__} is not a pass; it is no subclass of gerewrite's ge.passes.FusionBasePass")
    descriptor = descriptor_of(cls)
    options = {key: getattr(cls, key) for key in ("preserves", "tolerance") if hasattr(cls, key)}
    item = GeRule(cls, options) if issubclass(cls, PatternFusionPass | DecomposePass) else GeGraphPass(cls, options)
    item.name = descriptor.pass_name if descriptor else cls.__name__
    item.dialect = "ge"
    # A class does not know its line, but its first method does.
    code = next((each.__code__ for each in vars(cls).values() if inspect.isfunction(each)), None)
    item.site = None if code is None else SourceLine(code.co_filename, code.co_firstlineno)
    stage = descriptor.stage if descriptor else PassStage.BEFORE_INFER_SHAPE
    return item, STAGES[list(PassStage).index(stage)]


class GeGraphPass(GraphPass):
    """A `FusionBasePass`. One instance serves the root graph and its subgraphs."""

    _instance: FusionBasePass

    def __init__(self, cls: type, options: Mapping[str, object]) -> None:
        # `GraphPass` would check the parameters of a function, which a class does not have.
        Pass.__init__(self, cls, options)

    def run(self, graph: Graph, context: Context) -> None:
        pass_context = PassContext(self.name, context.options)
        with importing.as_ge():
            if graph.parent is None:
                self._instance = self.function()
            result = self._instance.run(wrap(graphs.Graph, graph), pass_context)
        if not _is_success(result):
            causes = "".join(f": {each}" for each in (pass_context.get_error_message(), *state_of(graph).notes) if each)
            raise EditError(f"its run returned {result!r}, which is a failure to GE{causes}")


def _is_success(result: object) -> bool:
    """An int is a status, so 1 fails though True succeeds."""
    if result is None or result is True:
        return True
    return type(result) is int and result in (rewriter.SUCCESS, rewriter.NOT_CHANGED)


class Candidate(NamedTuple):
    """What the hooks of a pass need at one site. It travels as the only capture of a `Match`."""

    instance: PatternFusionPass | DecomposePass
    # What the hooks are given.
    subject: MatchResult | graphs.Node
    inputs: list[Value | None]


class GeSearch:
    """One run of a pattern or decompose pass: its instance, and the pattern whose turn it is."""

    def __init__(self, rule: GeRule, explaining: bool) -> None:
        self.miss: tuple[int, str] | None = None
        # What GE would log and then ignore.
        self.problems: list[str] = []
        self.matchers: list[Matcher] = []
        self.current: Matcher | None = None
        self._explaining = explaining
        with importing.as_ge():
            try:
                self.instance: PatternFusionPass | DecomposePass = rule.function()
            except Exception as error:
                raise raised(rule, error) from error
            if isinstance(self.instance, PatternFusionPass):
                self._collect_patterns(rule.name, self.instance)
                rule.size = max((_size(matcher.pattern.graph) for matcher in self.matchers), default=1)

    def _collect_patterns(self, name: str, instance: PatternFusionPass) -> None:
        try:
            found = [each if isinstance(each, Pattern) else Pattern(each) for each in instance.patterns()]
        except Exception as error:
            cause = f"patterns raised {type(error).__name__}: {error}"
            self.problems.append(f"{name}: {cause}; GE swallows the exception, and has no patterns")
            return
        for pattern in map(unwrap, found):
            if reason := why_illegal(pattern):
                self.problems.append(f"{name}: GE cannot match the pattern {pattern.graph.name!r}, because {reason}")
            else:
                self.matchers.append(Matcher(pattern, matcher_options(instance)))

    def root_types(self, graph: Graph) -> list[str]:
        """The types at which a match can end. While explaining, also those that a user may have meant."""
        matchers = [self.current] if self.current else self.matchers
        types = [matcher.root_type for matcher in matchers] or self._op_types()
        if self._explaining:
            types = [other for type in types for other in relatives(type)]
        return list(dict.fromkeys(types))

    def may_match(self, node: Node) -> bool:
        return True

    def matches(self, node: Node) -> Iterable[Match]:
        self.miss = None
        if self.current is not None:
            found = self.current.match(node)
            self.miss = self.current.miss
            if found is None:
                return []
            candidate = Candidate(self.instance, wrap(MatchResult, found), found.inputs)
            return [Match(found.outputs, found.nodes, {"candidate": candidate})]
        if node.type not in self._op_types() or not node.outputs:
            self.miss = 0, f"GE compares type names, and {node.type} is not among its op_types"
            return []
        candidate = Candidate(self.instance, wrap(graphs.Node, node), rewriter.connected_inputs(node))
        return [Match(list(node.outputs), [node], {"candidate": candidate})]

    def _op_types(self) -> list[str]:
        return list(self.instance.op_types) if isinstance(self.instance, DecomposePass) else []


def _size(pattern: Graph) -> int:
    return sum(role_of(node) in (Role.OP, Role.CONST) for node in members_of(pattern))


class GeDriver(Driver):
    """Sweeps once with each pattern. New nodes join the sweep of a pattern, and nothing is tried twice."""

    # The sweeps that are left: a graph, and a pattern unless the pass decomposes.
    _turns: Iterator[tuple[Graph, Matcher | None]] | None = None

    @property
    def _search(self) -> GeSearch:
        search = self.runs[0].matcher
        assert isinstance(search, GeSearch)
        return search

    def _sweep(self) -> bool:
        (run,) = self.runs
        search = self._search
        if self._turns is None:
            for problem in search.problems:
                state_of(self._graph).note(problem)
            matchers = search.matchers if isinstance(search.instance, PatternFusionPass) else [None]
            self._turns = ((graph, matcher) for graph in graphs_in(self._graph) for matcher in matchers)
        graph, search.current = next(self._turns, (None, None))
        self._next = 0
        if graph is None:
            return False
        roots = [node for type in search.root_types(graph) for node in graph.find(type)]
        run.queue.extend(sorted(roots, key=position_of))
        run.spent.clear()
        return True

    def _requeue(self, rewrite: Rewrite) -> None:
        matcher = self._search.current
        if matcher is not None:
            self.runs[0].queue.extend(node for node in rewrite.added if node.type == matcher.root_type)


class GeRule(Rule):
    """A `PatternFusionPass` or a `DecomposePass`."""

    # GE's matcher has its own rule for shared values.
    shared = True
    driver = GeDriver

    def search(self, *, explaining: bool) -> GeSearch:
        return GeSearch(self, explaining)

    def build(self, match: Match, context: Context) -> tuple[Value, ...]:
        candidate: Candidate = match.captures["candidate"]
        pass_context = PassContext(self.name, context.options)
        target = active_builder.get()
        assert isinstance(target, builder.GraphBuilder)
        try:
            with importing.as_ge():
                self._require_met(candidate, pass_context, target.graph)
                if len(match.nodes) > 1 and (between := rewriter.way_around(match.nodes)):
                    raise Declined(f"merging its nodes would make a cycle through {between.label}")
                replacement = _replacement(candidate, pass_context)
        finally:
            if isinstance(candidate.subject, MatchResult):
                unwrap(candidate.subject).is_valid = False
        try:
            splice.scope_of(node for node in match.nodes if node.is_operator)
        except Declined as reason:
            raise EditError(f"{reason}, which fails a replacement in GE") from None
        return tuple(rewriter.instantiate(target, unwrap(replacement), candidate.inputs, len(match.roots)))

    def _require_met(self, candidate: Candidate, context: PassContext, graph: Graph) -> None:
        try:
            is_met = _call(candidate.instance.meet_requirements, candidate.subject, context)
        except RuntimeUnavailableError:
            raise
        except Exception as error:
            cause = f"meet_requirements raised {type(error).__name__}: {error}"
            reason = f"{cause}; GE swallows the exception, and takes it for false"
            state_of(graph).note(f"{self.name}: {reason}")
            raise Declined(reason) from None
        if not is_met:
            raise Declined(f"meet_requirements returned {is_met!r}")


def _call(hook: Callable[..., object], *arguments: object) -> object:
    """Call a hook with as many of the arguments as it takes."""
    return hook(*arguments[: len(inspect.signature(hook).parameters)])


def _replacement(candidate: Candidate, context: PassContext) -> graphs.Graph:
    hook = candidate.instance.replacement
    parameters = list(inspect.signature(hook).parameters)
    if parameters[0] != "inputs":
        result = _call(hook, candidate.subject, context)
        if not isinstance(result, graphs.Graph):
            raise TypeError(f"a replacement cannot be {result!r:.60}")
        return result
    # It has the form of an expression.
    graph_builder = GraphBuilder("replacement")
    inputs = patterns.PatternInputs(graph_builder)
    if parameters[1:] == ["context"]:
        result = _call(hook, inputs, context)
    else:
        result = _call(hook, inputs, candidate.subject, context)
    if not isinstance(result, graphs.Graph):
        # It need not have used its last inputs, but the graph must have them all.
        for index in range(len(unwrap(graph_builder).graph.inputs), len(candidate.inputs)):
            graph_builder.create_input(index)
    return patterns.graph_of(result, graph_builder)
