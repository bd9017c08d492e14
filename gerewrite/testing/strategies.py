"""The kit's graphs as Hypothesis strategies, for an author's own `@given` tests."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from hypothesis import assume
from hypothesis import strategies as st

from gerewrite.ir.model import Model
from gerewrite.ir.operator import Operator
from gerewrite.ops import OPERATORS
from gerewrite.ops.sites import Unbuildable
from gerewrite.plugins.selection import choose
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.rules import PatternRule
from gerewrite.rewrite.terms import Apply
from gerewrite.testing import generators
from gerewrite.testing.choices import Choices
from gerewrite.testing.generators import Generator
from gerewrite.testing.graph_sources import dialects_of

_ATTEMPTS = 10


def models(
    ops: Iterable[Operator] = (), *, dialects: str | Iterable[str] | None = None, opset: int | None = None
) -> st.SearchStrategy[Model]:
    """Small valid models, in which the operators `ops` are frequent."""
    return _strategy([generators.from_operators(list(ops), dialects_of(dialects), opset)])


def models_for(
    item: Pass | type,
    *,
    examples: Iterable[Any] = (),
    ops: Iterable[Operator] = (),
    dialects: str | Iterable[str] | None = None,
    opset: int | None = None,
) -> st.SearchStrategy[Model]:
    """The valid models that `check_pass` would try on a pass. A rule's guards may still decline them."""
    chosen = choose([item])[0].item
    return _strategy(generators_for(chosen, list(examples), list(ops), dialects_of(chosen.dialect or dialects), opset))


def generators_for(
    item: Pass, examples: Sequence[Any], ops: Sequence[Operator], dialects: Sequence[str], opset: int | None
) -> list[Generator]:
    """One generator for each example, and one that builds blind."""
    if item.dialect:
        from gerewrite.testing import ge_classes

        blind = ge_classes.generators_for_class(item, ops, _words_in(*vars(item.function).values()))
    elif isinstance(item, PatternRule):
        terms = [term for root in item.pattern.roots for term in root.walk() if isinstance(term, Apply)]
        native = {term.op.dialect for term in terms} - {None}
        usable = [each for each in dialects if not native or each in native] or dialects
        blind = [generators.from_pattern(item.pattern.roots, usable, opset)]
        if ops:
            blind.append(generators.from_operators(ops, usable, opset))
    else:
        roots = [op for op in getattr(item, "ops", ()) if op in OPERATORS.values()]
        blind = [generators.from_operators(ops or [*roots, *_operators_in(item.function)], dialects, opset)]
    return [*(generators.from_example(example, dialects, opset) for example in examples), *blind]


def _operators_in(function: Any) -> list[Operator]:
    return [OPERATORS[name] for name in sorted(_words_in(function) & OPERATORS.keys())]


def _words_in(*functions: Any) -> set[str]:
    """The names and strings in some functions, and in the helpers and constants of their module that they use."""
    words: list[Any] = []
    scope: dict[str, Any] = next((each.__globals__ for each in functions if hasattr(each, "__globals__")), {})
    stack, seen = [getattr(function, "__code__", None) for function in functions], set()
    while stack:
        if (code := stack.pop()) is not None and code not in seen:
            seen.add(code)
            words += [*code.co_names, *code.co_consts, *map(scope.get, code.co_names)]
            helpers = (scope.get(name) for name in code.co_names)
            stack += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            stack += [
                each.__code__ for each in helpers if isinstance(each, types.FunctionType) and each.__globals__ is scope
            ]
    flat = itertools.chain.from_iterable(
        each if isinstance(each, tuple | frozenset | set | list) else [each] for each in words
    )
    return {word for word in flat if isinstance(word, str)}


def _strategy(generators: Sequence[Generator]) -> st.SearchStrategy[Model]:
    @st.composite
    def graphs(draw: st.DrawFn) -> Model:
        def source(weights: Sequence[float]) -> int:
            # Hypothesis draws evenly, so each option is listed as often as its weight says, and a rare one once.
            shares = [max(round(20 * weight / sum(weights)), 1) if weight else 0 for weight in weights]
            return draw(st.sampled_from([index for index, share in enumerate(shares) for _ in range(share)]))

        for _ in range(_ATTEMPTS):
            try:
                choices = Choices(source)
                return choices.pick("generator", generators)(choices)
            except Unbuildable:
                continue
        assume(False)
        raise AssertionError

    return graphs()
