"""Rules: a pattern, and a function that builds what replaces it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Unpack

from gerewrite.analysis.implied import bounds_for_positive
from gerewrite.errors import GerewriteError, suggest
from gerewrite.ir.desc import is_float
from gerewrite.ir.dims import Dim, lower_bound
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import state_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value
from gerewrite.rewrite.matcher import Match, Matcher
from gerewrite.rewrite.passes import Context, Pass, RuleOptions
from gerewrite.rewrite.report import advice_to_assume
from gerewrite.rewrite.terms import Pattern, heads, needed

if TYPE_CHECKING:
    from gerewrite.rewrite.driver import Driver


class Declined(GerewriteError):
    """A rule does not apply at this site. The message says why."""

    def __init__(self, reason: str = "", *, matched: bool = True, assume: Sequence[str] = ()) -> None:
        super().__init__(reason + advice_to_assume(assume))
        # The assumptions that would rule the reason out.
        self.assume = assume
        # False where a node rule says that the node is not of its kind at all.
        self.matched = matched


# While `explain` runs a rule, this collects the reasons of the guards that have held. They tell a near miss.
guards_passed: ContextVar[list[str] | None] = ContextVar("gerewrite.guards_passed", default=None)


def require(condition: object, reason: str = "a require() failed", *, matched: bool = True) -> None:
    """In a rule: decline this match unless `condition` holds. `explain` shows `reason`.

    A node rule says `matched=False` in the test that stands for its pattern. A node that fails it does not count as a
    match, and is no near miss.
    """
    if not condition:
        decline(reason, matched=matched)
    if (passed := guards_passed.get()) is not None:
        passed.append(reason)


def decline(reason: str, *, matched: bool = True, assume: Sequence[str] = ()) -> NoReturn:
    """In a rule: decline this match, as a `require` that fails does. Type checkers know that it does not return.

    `assume` has the assumptions that would rule the reason out. `explain` and the closing lines offer them.
    """
    raise Declined(reason, matched=matched, assume=[assume] if isinstance(assume, str) else assume)


def require_positive(dims: Iterable[Dim], reason: str = "a size may be 0") -> None:
    """In a rule: decline unless these sizes are certainly not 0, and name the bounds that would make them so."""
    doubtful = [dim for dim in dims if lower_bound(dim) < 1]
    if doubtful:
        decline(reason, assume=bounds_for_positive(doubtful))


def require_finite(value: Value, reason: str = "a value may be NaN or infinite") -> None:
    """In a rule: decline unless the user has assumed that the model's values, such as this one, are `finite`."""
    assumed = state_of(value.graph).types.inference_context.words
    # Asking for the rank also notes the value among those that the rewrite relies on.
    if (value.rank is None or is_float(value.dtype)) and "finite" not in assumed:
        decline(reason, assume=["finite"])


class Search(Protocol):
    """Finds a rule's sites. `miss` has how far the last search got, and why no further."""

    miss: tuple[int, str] | None

    def root_types(self, graph: Graph) -> list[str] | None:
        """The node types at which a search can start; None for all."""

    def may_match(self, node: Node) -> bool:
        """A quick test. A node that fails it has no match, and no more in common with one than its type."""

    def matches(self, node: Node) -> Iterable[Match]:
        """Each match that ends at `node`."""


class Rule(Pass):
    """A pass that the driver runs site by site. `size` and `depth` count the operators of a match."""

    _OPTIONS = RuleOptions.__annotations__
    size = 1
    depth = 1
    # Whether it fires where an inner value has other readers; or else, whether its replacement might keep that value.
    shared = False
    may_keep_inner = False
    # Whether sites are visited from the outputs back.
    backwards = False
    # The operators without which it cannot match.
    needs: Collection[Operator] = ()
    # A subclass of `Driver` that runs it alone, if the usual one does not.
    driver: type[Driver] | None = None

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        self.only: Callable[[Node], bool] | None = options.get("only")
        self.when: Callable[[Graph, Context], None] | None = options.get("when")

    def why_idle(self, graph: Graph, context: Context) -> str | None:
        """Why the rule has nothing to do in this whole run, if its `when=` declines."""
        try:
            if self.when is not None:
                self.when(graph, context)
        except Declined as declined:
            return str(declined)
        return None

    def search(self, *, explaining: bool) -> Search:
        """A new search for its sites."""
        raise NotImplementedError

    def build(self, match: Match, context: Context) -> object:
        """Call the function, which builds what replaces the match's roots."""
        raise NotImplementedError


class PatternRule(Rule):
    """A rule that replaces each match of a pattern."""

    def __init__(
        self, pattern: Callable[..., Any], function: Callable[..., Any], shared: bool, options: Mapping[str, Any]
    ) -> None:
        super().__init__(function, options)
        self.shared = shared
        try:
            self.pattern = Pattern(pattern)
        except (GerewriteError, TypeError) as error:
            raise self._error(f"in its pattern, {error}") from error
        self.size, self.depth = self.pattern.size, self.pattern.depth
        self.needs = set().union(*map(needed, self.pattern.roots))
        # Among alternatives the larger one should win, and it ends later.
        self.backwards = len(heads(self.pattern.roots[0])) > 1
        self._sort_parameters()
        self.may_keep_inner = not self.pattern.inner.isdisjoint(self.parameters)

    def _sort_parameters(self) -> None:
        """Work out how each capture reaches the function: by position, by keyword, or spread into `*` or `**`."""
        captures, parameters = self.pattern.captures, self.parameters.values()
        self._variadic = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
        self._spreads = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._positional: list[str] = []
        self._keywords: list[str] = []
        for name, each in self.parameters.items():
            if each.kind is each.VAR_KEYWORD:
                continue
            is_given = name in captures or name == "context"
            if not is_given and each.default is each.empty:
                raise self._error(f"its pattern captures no {name!r}{suggest(name, captures)}")
            if each.kind is each.POSITIONAL_ONLY or (self._variadic and each.kind is each.POSITIONAL_OR_KEYWORD):
                self._positional.append(name)
            elif is_given and name != self._variadic:
                self._keywords.append(name)
        self._takes_the_captures = set(self._keywords) == captures.keys() == self.parameters.keys()

    def search(self, *, explaining: bool) -> Search:
        return Matcher(self.pattern, explaining=explaining)

    def build(self, match: Match, context: Context) -> object:
        captures = match.captures
        if self._takes_the_captures:
            return self.function(**captures)
        keywords = {name: captures.get(name, context) for name in self._keywords}
        if self._spreads and self.pattern.rest is not None:
            keywords = {**(captures[self.pattern.rest] or {}), **keywords}
        if not self._positional and not self._variadic:
            return self.function(**keywords)
        args = [captures.get(name, context) for name in self._positional]
        return self.function(*args, *captures.get(self._variadic or "", ()), **keywords)


def rule(
    pattern: Callable[..., Any], /, *, shared: bool = False, **options: Unpack[RuleOptions]
) -> Callable[[Callable[..., Any]], Pass]:
    """Make a pass that replaces each match of `pattern` with what the decorated function returns.

    The function takes the captures that it needs, by name. With `shared=True` the rule also fires
    where an inner value has other readers, for which it then stays.
    """
    if not callable(pattern) or isinstance(pattern, Pass):
        raise TypeError("rule takes a pattern, as in @rule(lambda x: op.Relu(x))")
    return lambda function: PatternRule(pattern, function, shared, options)
