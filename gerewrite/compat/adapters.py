"""A class of GE's as one of our passes, run in GE's way and checked in ours."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gerewrite.compat import ge_modules, graphs, passes, rewriter
from gerewrite.compat.es import GraphBuilder
from gerewrite.compat.matcher import Matcher, relatives, why_illegal
from gerewrite.compat.passes import (
    DecomposePass,
    FusionBasePass,
    MatchResult,
    PassContext,
    PassStage,
    Pattern,
    PatternFusionPass,
)
from gerewrite.errors import ArgumentError, EditError
from gerewrite.ir import builder
from gerewrite.ir.graph import Graph
from gerewrite.ir.journal import Site
from gerewrite.ir.node import Node, Role
from gerewrite.ir.operator import active_builder
from gerewrite.rewrite import splice
from gerewrite.rewrite.checked_edit import raised
from gerewrite.rewrite.driver import Driver
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.passes import STAGES, Context, GraphPass, Pass
from gerewrite.rewrite.replacement import Rewrite
from gerewrite.rewrite.rules import Declined, Rule


@functools.cache
def adapt(cls: type) -> tuple[Pass, str]:
    """The pass, and its stage. A class may state `preserves` and `tolerance`, which GE ignores."""
    if not issubclass(cls, FusionBasePass):
        raise ArgumentError(f"{cls.__name__} is not a pass; it is no subclass of gerewrite's ge.passes.FusionBasePass")
    descriptor = vars(cls).get("_ge_descriptor")
    options = {key: getattr(cls, key) for key in ("preserves", "tolerance") if hasattr(cls, key)}
    item = (GeRule if issubclass(cls, PatternFusionPass | DecomposePass) else GeGraphPass)(cls, options)
    item.name, item.dialect = descriptor.pass_name if descriptor else cls.__name__, "ge"
    code = next((each.__code__ for each in vars(cls).values() if inspect.isfunction(each)), None)
    item.site = code and Site(code.co_filename, code.co_firstlineno)
    return item, STAGES[list(PassStage).index(descriptor.stage) if descriptor else 0]


class GeGraphPass(GraphPass):
    """A `FusionBasePass`. One instance serves the root graph and its subgraphs."""

    def __init__(self, cls: type, options: dict[str, Any]) -> None:
        Pass.__init__(self, cls, options)
        self._instance: Any = None

    def run(self, graph: Graph, context: Context) -> None:
        own = PassContext(self.name, context.options)
        with ge_modules.as_ge():
            if graph.parent is None:
                self._instance = self.function()
            result = self._instance.run(graphs.Graph._of(graph), own)
        if result is False or not (
            result is None
            or result is True
            or (type(result) is int and result in (rewriter.SUCCESS, rewriter.NOT_CHANGED))
        ):
            causes = "".join(f": {each}" for each in (own.get_error_message(), *graph.state.notes) if each)
            raise EditError(f"its run returned {result!r}, which is a failure to GE{causes}")


class GeSearch:
    """One run of a pattern or decompose pass: its instance, and the pattern whose turn it is."""

    def __init__(self, rule: GeRule, explaining: bool) -> None:
        self.miss: tuple[int, str] | None = None
        self.problems: list[str] = []
        self.matchers: list[Matcher] = []
        self.current: Matcher | None = None
        self._explaining = explaining
        with ge_modules.as_ge():
            try:
                self.instance = rule.function()
            except Exception as error:
                raise raised(rule, error) from error
            if isinstance(self.instance, PatternFusionPass):
                self._collect(rule)

    def _collect(self, rule: GeRule) -> None:
        try:
            found = [each if isinstance(each, Pattern) else Pattern(each) for each in self.instance.patterns()]
        except Exception as error:
            found = []
            self.problems.append(
                f"{rule.name}: patterns raised {type(error).__name__}: {error}; GE swallows the exception, "
                "and has no patterns"
            )
        for each in found:
            if reason := why_illegal(each):
                self.problems.append(f"{rule.name}: GE cannot match the pattern {each._graph.name!r}, because {reason}")
            else:
                self.matchers.append(Matcher(each, self.instance._matcher_config))
        rule.size = max(
            (sum(node.role in (Role.OP, Role.CONST) for node in each.pattern._graph.members) for each in self.matchers),
            default=1,
        )

    def root_types(self, graph: Graph) -> list[str]:
        """While explaining, also those that a user may have meant."""
        types = [each.root_type for each in ([self.current] if self.current else self.matchers)] or list(
            getattr(self.instance, "op_types", ())
        )
        return list(
            dict.fromkeys(other for type in types for other in (relatives(type) if self._explaining else [type]))
        )

    def may_match(self, node: Node) -> bool:
        return True

    def matches(self, node: Node) -> Iterable[Match]:
        self.miss = None
        if self.current is not None:
            match, self.miss = self.current.match(node), self.current.miss
        elif node.type in self.instance.op_types and node.outputs:
            match = Match(
                list(node.outputs), [node], {"subject": graphs.Node._of(node), "inputs": rewriter.inputs_of(node)}
            )
        else:
            match, self.miss = None, (0, f"GE compares type names, and {node.type} is not among its op_types")
        return [match._replace(captures={**match.captures, "instance": self.instance})] if match else []


class GeDriver(Driver):
    """Sweeps once with each pattern. New nodes join the sweep of a pattern, and nothing is tried twice."""

    _turns: Iterator[tuple[Graph, Matcher | None]] | None = None

    def _sweep(self) -> bool:
        (run,) = self.runs
        search: Any = run.matcher
        if self._turns is None:
            self._graph.state.notes.update(dict.fromkeys(search.problems))
            matchers = search.matchers if isinstance(search.instance, PatternFusionPass) else [None]
            self._turns = ((graph, matcher) for graph in self._graph.graphs() for matcher in matchers)
        graph, search.current = next(self._turns, (None, None))
        if graph is not None:
            run.queue.extend(
                sorted(
                    (node for type in search.root_types(graph) for node in graph.find(type)),
                    key=lambda node: node.position,
                )
            )
            run.spent.clear()
        self._next = 0
        return graph is not None

    def _requeue(self, rewrite: Rewrite) -> None:
        search: Any = self.runs[0].matcher
        self.runs[0].queue.extend(
            node for node in rewrite.added if search.current and node.type == search.current.root_type
        )


class GeRule(Rule):
    """A `PatternFusionPass` or a `DecomposePass`."""

    # GE's matcher has its own rule for shared values.
    shared = True
    driver = GeDriver

    def search(self, *, explaining: bool) -> GeSearch:
        return GeSearch(self, explaining)

    def build(self, match: Match, context: Context) -> Any:
        instance, subject, own = (
            match.captures["instance"],
            match.captures["subject"],
            PassContext(self.name, context.options),
        )
        target = active_builder.get()
        assert isinstance(target, builder.GraphBuilder)
        try:
            with ge_modules.as_ge():
                self._require(instance.meet_requirements, subject, own, target.graph)
                if around := match.captures.get("around"):
                    raise Declined(f"merging its nodes would make a cycle through {around.label}")
                replacement = _replacement(instance.replacement, subject, own, len(match.captures["inputs"]))
        finally:
            if isinstance(subject, MatchResult):
                subject._is_valid = False
        try:
            splice.scope_of(node for node in match.nodes if node.role is Role.OP)
        except Declined as reason:
            raise EditError(f"{reason}, which fails a replacement in GE") from None
        return tuple(rewriter.instantiate(target, replacement._graph, match.captures["inputs"], len(match.roots)))

    def _require(self, hook: Callable[..., Any], subject: Any, context: PassContext, graph: Graph) -> None:
        try:
            is_met = hook(*(subject, context)[: len(inspect.signature(hook).parameters)])
        except Exception as error:
            reason = (
                f"meet_requirements raised {type(error).__name__}: {error}; GE swallows the exception, "
                "and takes it for false"
            )
            graph.state.note(f"{self.name}: {reason}")
            raise Declined(reason) from None
        if not is_met:
            raise Declined(f"meet_requirements returned {is_met!r}")


def _replacement(hook: Callable[..., Any], subject: Any, context: PassContext, count: int) -> graphs.Graph:
    names = list(inspect.signature(hook).parameters)
    if names[0] != "inputs":
        return passes.create_replacement(hook(*(subject, context)[: len(names)]))
    es = GraphBuilder("replacement")
    inputs = passes.PatternInputs(es)
    result = hook(inputs, *([context] if names[1:] == ["context"] else [subject, context][: len(names) - 1]))
    if not isinstance(result, graphs.Graph):
        inputs[:count]
    return passes.graph_of(result, es)
